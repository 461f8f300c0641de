"""Install packages from conda-forge where there is no conda. Usage: PREFIX PACKAGE..."""

import asyncio
import sys

from rattler import VirtualPackage, install, solve


async def main(prefix: str, *packages: str) -> None:
    records = await solve(["conda-forge"], packages, virtual_packages=VirtualPackage.detect())
    await install(records, prefix, show_progress=sys.stderr.isatty())


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
