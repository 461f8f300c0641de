"""A copy of each body under every name, beside the same bodies shared between layers.

kernym never shares them, so this script arranges it from outside, and checks with a trace that as
many functions ran as there are bodies.
"""

import argparse
import json
import math
import os
import shutil
import statistics
import struct
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import command
from side_by_side import print_cells, processor, spread

SECTION = struct.Struct("<IIQQQQIIQQ")
SYMBOL = struct.Struct("<IBBHQQ")
DYNAMIC_SYMBOLS = 11


def alias_symbols(library: bytearray, bodies: dict[str, int]) -> None:
    """Points each symbol of an ELF library at the first copy of its body."""
    (table,), (count,) = (
        struct.unpack_from("<Q", library, 40),
        struct.unpack_from("<H", library, 60),
    )
    sections = [SECTION.unpack_from(library, table + n * SECTION.size) for n in range(count)]
    start, size, link = next(s[4:7] for s in sections if s[1] == DYNAMIC_SYMBOLS)
    first: dict[int, int] = {}
    for place in range(start + SYMBOL.size, start + size, SYMBOL.size):
        name, *kind, address, length = SYMBOL.unpack_from(library, place)
        text = sections[link][4] + name
        body = bodies[library[text : library.index(0, text)].decode()]
        SYMBOL.pack_into(library, place, name, *kind, first.setdefault(body, address), length)


def share_on_cpu(artifact: Path, bodies: dict[str, int]) -> None:
    library = bytearray((artifact / "kernels.so").read_bytes())
    alias_symbols(library, bodies)
    (artifact / "kernels.so").write_bytes(library)
    manifest = json.loads((artifact / "manifest.json").read_text())
    del manifest["digests"]["kernels.so"], manifest["digest"], manifest["revision"]
    (artifact / "manifest.json").write_text(json.dumps(manifest))


def share_on_gpu(folder: Path, bodies: dict[str, int]) -> dict[str, str]:
    """Builds share_bodies.c, and gives the environment in which kernym loads it."""
    rows = ", ".join(f'{{"{symbol}", {body}}}' for symbol, body in bodies.items())
    (folder / "kernels.h").write_text(f"#define KERNELS {rows}\n")
    search = os.environ.get("LD_LIBRARY_PATH", "").split(":")
    link = ["-Wl,--no-as-needed", *(f"-L{path}" for path in search if path), "-l:libcuda.so.1"]
    source = Path(__file__).with_name("share_bodies.c")
    command.output_of(
        "cc", "-shared", "-fPIC", f"-I{folder}", source, *link, "-o", folder / "libcuda.so"
    )
    return {"LD_LIBRARY_PATH": ":".join(filter(None, [str(folder), *search]))}


def kernym(verb: str, artifact: Path, variables: dict[str, str]) -> Any:
    # A trace of shared bodies exits 1, since their names are not those of the plan.
    arguments: list[str | Path] = [command.KERNYM, verb, artifact, "--json"]
    result = subprocess.run(arguments, env=os.environ | variables, capture_output=True, text=True)
    if not result.stdout:
        sys.exit(f"{arguments} exited {result.returncode}:\n{result.stderr}")
    return json.loads(result.stdout)


def median_and_interval(values: list[float]) -> str:
    """The ranks that hold the true median with 95% confidence, whatever the distribution."""
    ordered = sorted(values)
    outside = max(int((len(ordered) - 1.96 * math.sqrt(len(ordered))) / 2) - 1, 0)
    return f"{statistics.median(ordered):.1f} ({ordered[outside]:.1f} to {ordered[~outside]:.1f})"


def measure(model: Path, target: str, rounds: int, folder: Path) -> list[str]:
    named, shared = folder / "named", folder / "shared"
    precision = ["--precision", "f16"] if target == "cuda" else []
    command.output_of(command.KERNYM, "compile", model, "--target", target, *precision, "-o", named)
    shutil.copytree(named, shared)
    kernels = json.loads((named / "manifest.json").read_text())["kernels"]
    bodies = {kernel["symbol"]: kernel["body"] for kernel in kernels}
    variables = {}
    if target == "cuda":
        variables = share_on_gpu(folder, bodies)
    else:
        share_on_cpu(shared, bodies)

    sides = {named: {}, shared: variables}
    counts = [len(set(kernym("trace", *side)["launched"])) for side in sides.items()]
    if counts != [len(bodies), len(set(bodies.values()))]:
        sys.exit(f"{counts} functions ran, not one for each kernel and one for each body")
    times: dict[Path, list[float]] = {named: [], shared: []}
    for number in range(rounds):
        for side in (shared, named) if number % 2 else (named, shared):
            times[side].append(kernym("bench", side, sides[side])["median_us"])
    slower = [100 * (a / b - 1) for a, b in zip(*times.values(), strict=True)]
    return [
        model.stem,
        *map(str, counts),
        *map(spread, times.values()),
        median_and_interval(slower),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path, help="files from tools/models.py")
    parser.add_argument("--target", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--rounds", type=int, default=10)
    arguments = parser.parse_args()
    if arguments.target == "cuda":
        print(command.output_of("nvidia-smi", "--query-gpu=name", "--format=csv,noheader"))
    else:
        print(f"{processor()}\n")
    header = ["Model", "Kernels", "Bodies", "Named, us", "Shared, us", "Named is slower by, %"]
    print_cells(header, is_header=True)
    for model in arguments.models:
        with tempfile.TemporaryDirectory() as folder:
            print_cells(measure(model, arguments.target, arguments.rounds, Path(folder)))


if __name__ == "__main__":
    main()
