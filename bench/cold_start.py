"""Seconds from a model to its first result, with every cache empty, beside torch.compile.

kernym's time is its whole process: it reads the ONNX file, compiles, loads, runs and saves the
outputs. The peer's clock starts only once PyTorch is imported and the module is built.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import command
import models
import numpy as np
import torch
from side_by_side import print_cells, processor, spread

# Inductor keeps its precompiled headers in the temporary folder, wherever its cache is.
CACHES = ["KERNYM_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH"]
EMPTIED = [*CACHES, "TMPDIR"]


def in_fresh_process(*arguments: str | Path) -> tuple[float, str]:
    """Its seconds and its output."""
    with tempfile.TemporaryDirectory() as empty:
        environment = os.environ | {name: tempfile.mkdtemp(dir=empty) for name in EMPTIED}
        start = time.perf_counter()
        result = subprocess.run(arguments, env=environment, capture_output=True, text=True)
        seconds = time.perf_counter() - start
    if result.returncode:
        sys.exit(f"{arguments} exited {result.returncode}:\n{result.stderr}")
    return seconds, result.stdout


def kernym_seconds(model: Path, target: str) -> float:
    options = ["--target", target, *(["--precision", "f16"] if target == "cuda" else [])]
    with tempfile.TemporaryDirectory() as folder:
        given, results = Path(folder, "in.npz"), Path(folder, "out.npz")
        inputs: dict[str, Any] = models.inputs(model.stem)
        np.savez(given, **inputs)
        files: list[str | Path] = ["--inputs", given, "--outputs", results]
        return in_fresh_process(command.KERNYM, "run", model, *files, *options)[0]


def peer_seconds(name: str, target: str) -> float:
    module = models.build(name, pretrained=False)
    inputs = [torch.from_numpy(array) for array in models.inputs(name).values()]
    dtype = torch.float16 if target == "cuda" else torch.float32
    start = time.perf_counter()
    with torch.no_grad():
        placed = [x.to(target, dtype if x.is_floating_point() else x.dtype) for x in inputs]
        torch.compile(module.to(target, dtype))(*placed).cpu()
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path, help="files from tools/models.py")
    parser.add_argument("--target", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--as-peer", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    target = arguments.target
    if arguments.as_peer:
        print(peer_seconds(arguments.models[0].stem, target))
        return

    gpu = f"{torch.cuda.get_device_name()}, f16; " if target == "cuda" else ""
    print(f"{gpu}{processor()}; PyTorch {torch.__version__}\n")
    header = ["Model", "kernym, s", "torch.compile, s", "Its time over ours"]
    print_cells(header, is_header=True)
    for model in arguments.models:
        ours, theirs = [], []
        for _ in range(arguments.rounds):
            ours.append(kernym_seconds(model, target))
            peer = in_fresh_process(
                sys.executable, __file__, model, "--as-peer", "--target", target
            )
            theirs.append(float(peer[1].split()[-1]))
        ratios = [other / mine for other, mine in zip(theirs, ours, strict=True)]
        print_cells([model.stem, spread(ours, 2), spread(theirs, 1), spread(ratios, 1)])


if __name__ == "__main__":
    main()
