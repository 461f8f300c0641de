"""Print the licences of all the third-party code that is linked into a crate. Usage: CRATE"""

import html
import json
import os
import re
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
NOTICE_FILES = ("LICENSE", "LICENCE", "COPYING", "COPYRIGHT", "NOTICE", "UNLICENSE")
# LLVM and what it is linked with: each one's licence, and its packages in Debian and conda-forge.
# A distribution has no package if its LLVM does not bring that library into ours.
LIBRARIES = [
    ("LLVM", "Apache-2.0 WITH LLVM-exception", "llvm-22-dev", "llvmdev"),
    ("libffi", "MIT", "libffi8", None),
    ("zstd", "BSD-3-Clause", "libzstd1", "zstd-static"),
    ("zlib", "Zlib", None, "zlib"),
]
NO_TEXT = "These come with no text of their licence."

# A work's name with its licence, and the texts that come with it.
Work = tuple[str, list[str]]


def output_of(*command: str) -> str:
    return subprocess.check_output(command, cwd=ROOT, text=True)


def linked_crates(root: str) -> list[dict[str, Any]]:
    """The third-party crates in `root`, without dev-dependencies and build-dependencies."""
    platform = "--filter-platform=x86_64-unknown-linux-gnu"
    metadata = json.loads(output_of("cargo", "metadata", "--format-version=1", platform))
    packages = {package["id"]: package for package in metadata["packages"]}
    dependencies = {node["id"]: node["deps"] for node in metadata["resolve"]["nodes"]}
    linked = [key for key, package in packages.items() if package["name"] == root]
    for key in linked:
        for dependency in dependencies[key]:
            is_linked = any(kind["kind"] is None for kind in dependency["dep_kinds"])
            if is_linked and dependency["pkg"] not in linked:
                linked.append(dependency["pkg"])
    return [packages[key] for key in sorted(linked) if packages[key]["source"]]


def crate_notices(crate: dict[str, Any]) -> Work:
    files = sorted(Path(crate["manifest_path"]).parent.iterdir())
    notices = [f for f in files if f.is_file() and f.name.upper().startswith(NOTICE_FILES)]
    texts = [notice.read_text(errors="replace") for notice in notices]
    return f"{crate['name']} {crate['version']} ({crate['license']})", texts or standard_text(crate)


def standard_text(crate: dict[str, Any]) -> list[str]:
    """The licence of a crate that was published without its text."""
    offered = re.split(" OR |/", crate["license"])
    if "Apache-2.0" in offered:
        return [(ROOT / "LICENSE-APACHE").read_text()]
    if "MIT" in offered:
        owners = ", ".join(crate["authors"]) or f"the authors of {crate['name']}"
        terms = (ROOT / "LICENSE-MIT").read_text().partition("Permission")
        return [f"Copyright (c) {owners}\n\n{terms[1]}{terms[2]}"]
    return []


def standard_library() -> Work:
    """Rust's own list covers the crates that its standard library holds."""
    sysroot = output_of("rustc", "--print", "sysroot").strip()
    page = Path(sysroot, "share/doc/rust/COPYRIGHT-library.html")
    title = "Rust's standard library (MIT OR Apache-2.0)"
    if not page.exists():
        return title, [(ROOT / "LICENSE-APACHE").read_text()]
    text = html.unescape(re.sub(r"<[^>]*>", "", page.read_text()))
    return title, [re.sub(r"\n\s*\n", "\n\n", text)]


def conda_licences(prefix: Path, package: str) -> list[Path]:
    records = prefix.glob(f"conda-meta/{package}-[0-9]*.json")
    folders = [Path(json.loads(it.read_text())["extracted_package_dir"]) for it in records]
    return [file for folder in folders for file in sorted(folder.glob("info/licenses/**/*"))]


def llvm_prefix() -> Path | None:
    """Where the user or scripts/setup put LLVM, unless it is the system's."""
    if given := os.environ.get("LLVM_SYS_221_PREFIX"):
        return Path(given)
    return next(ROOT.glob(".toolchain/llvm"), None)


def libraries() -> Iterator[Work]:
    prefix = llvm_prefix() or Path("/usr")
    is_conda = (prefix / "conda-meta").is_dir()
    for name, licence, debian, conda in LIBRARIES:
        if package := conda if is_conda else debian:
            in_debian = [Path("/usr/share/doc", package, "copyright")]
            files = conda_licences(prefix, package) if is_conda else in_debian
            yield f"{name} ({licence})", [file.read_text() for file in files if file.is_file()]
    for file in prefix.glob("share/licenses/libstdc++/*"):
        yield "libstdc++ (GPL-3.0-or-later WITH GCC-exception-3.1)", [file.read_text()]


def notices(root: str) -> str:
    crates = linked_crates(root)
    native = libraries() if any(crate["name"] == "llvm-sys" for crate in crates) else []
    works_by_text = defaultdict(list)
    for title, texts in [*native, *map(crate_notices, crates), standard_library()]:
        for text in texts or [NO_TEXT]:
            works_by_text[text.strip()].append(title)
    if NO_TEXT in works_by_text:
        print(f"notices: found no text for {', '.join(works_by_text[NO_TEXT])}", file=sys.stderr)
    sections = (["=" * 80, *titles, "", text, ""] for text, titles in works_by_text.items())
    return "\n".join(line for section in sections for line in section)


if __name__ == "__main__":
    print(notices(sys.argv[1]))
