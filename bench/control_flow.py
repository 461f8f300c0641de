"""Time the models whose sizes or branches depend on data beside ONNX Runtime, on the CPU.

Each is compiled once. A pass runs it at three sizes, and the two runtimes take turns.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import control_models
import kernym
import onnxruntime
from side_by_side import REST_SECONDS, ROUNDS, Table, processor
from zoo import Arrays

NAMES = ["piper", "kokoro", "faster-rcnn", "mask-rcnn", "ssdlite", "detr", "whisper-merged"]
PASS_SECONDS = 1.0


def pass_us(run: Callable[[Arrays], object], calls: list[Arrays]) -> float:
    """The mean of a second's passes, once the other runtime's threads have stopped spinning."""
    time.sleep(REST_SECONDS)
    start, passes = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < PASS_SECONDS:
        for inputs in calls:
            run(inputs)
        passes += 1
    return elapsed / passes * 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=NAMES, metavar="NAME")
    parser.add_argument("--models", type=Path, default=Path("models"), help="where they are kept")
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    arguments = parser.parse_args()
    onnxruntime.set_default_logger_severity(3)
    table = Table(f"{processor()}, ONNX Runtime {onnxruntime.__version__}", ["ONNX Runtime"])
    for name in arguments.names:
        path = control_models.provide(name, arguments.models)
        theirs = partial(onnxruntime.InferenceSession(path).run, None)
        runs: list[Callable[[Arrays], object]] = [kernym.compile(path), theirs]
        calls = [control_models.inputs(name, size) for size in range(3)]
        rounds = [[pass_us(run, calls) for run in runs] for _ in range(arguments.rounds + 1)]
        table.add_times(name, list(zip(*rounds[1:], strict=True)))
    table.finish()


if __name__ == "__main__":
    main()
