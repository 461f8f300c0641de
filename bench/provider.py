"""Time the execution provider beside kernym.compile and ONNX Runtime's own provider, on the CPU.

Each round times one pass of each contender, in an order that changes, so that a busy machine
slows all three alike.
"""

import argparse
import itertools
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import kernym
import models
import onnxruntime
from side_by_side import REST_SECONDS, print_cells, processor
from zoo import Arrays

# Each model's batch sizes and lengths in one pass.
WORKLOADS = {
    "minilm-hub": [(1, tokens) for tokens in (9, 128, 23, 61, 14, 200, 37, 90)] + [(8, 20)],
    "resnet50": [(1, 0)] * 3,
}

Run = Callable[[Arrays], object]


def contenders(path: Path) -> list[Run]:
    providers = [kernym.onnxruntime.get_ep_name(), "CPUExecutionProvider"]
    ours, theirs = (onnxruntime.InferenceSession(path, providers=[it]) for it in providers)
    assert ours.get_providers() == providers
    direct = kernym.compile(path)
    return [lambda x: ours.run(None, x), lambda x: direct(**x), lambda x: theirs.run(None, x)]


def time_pass(run: Run, calls: list[Arrays]) -> float:
    """Milliseconds, once the previous contender's threads have stopped and this one's are awake."""
    time.sleep(REST_SECONDS)
    run(calls[0])
    start = time.perf_counter()
    for inputs in calls:
        run(inputs)
    return (time.perf_counter() - start) * 1e3


def quartiles(values: list[float], digits: int) -> str:
    low, middle, high = (f"{it:.{digits}f}" for it in statistics.quantiles(values))
    return f"{middle} ({low} to {high})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", type=Path, default=Path("models"), help="tools/models.py's")
    parser.add_argument("--rounds", type=int, default=48)
    arguments = parser.parse_args()
    library = kernym.onnxruntime.get_library_path()
    onnxruntime.register_execution_provider_library("kernym", library)

    print(f"{processor()}, ONNX Runtime {onnxruntime.__version__}; medians and quartiles\n")
    times = ["Provider, ms", "Direct, ms", "ONNX Runtime, ms"]
    print_cells(["Model", *times, "Provider over direct", "ONNX Runtime over provider"], True)
    for name, sizes in WORKLOADS.items():
        runs = contenders(arguments.models / f"{name}.onnx")
        calls = [models.inputs(name, *size) for size in sizes]
        for run in runs:
            time_pass(run, calls)
        timed: list[list[float]] = [[] for _ in runs]
        orders = itertools.cycle(itertools.permutations(range(len(runs))))
        for order in itertools.islice(orders, arguments.rounds):
            for index in order:
                timed[index].append(time_pass(runs[index], calls))
        ours, direct, theirs = timed
        pairs = (zip(ours, direct, strict=True), zip(theirs, ours, strict=True))
        ratios = [quartiles([a / b for a, b in pair], 3) for pair in pairs]
        print_cells([name, *(quartiles(it, 1) for it in timed), *ratios])


if __name__ == "__main__":
    main()
