"""Time the execution provider beside kernym.compile and ONNX Runtime's own provider, on the CPU.

Each round times one pass of each contender, in an order that changes, so that a busy machine
slows all three alike. A second row adds up the fastest time of each call, which is nearer to
what an idle machine gives.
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


def contenders(path: Path, threads: int | None) -> list[Run]:
    providers = [kernym.onnxruntime.get_ep_name(), "CPUExecutionProvider"]
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads or 0
    ours, theirs = (onnxruntime.InferenceSession(path, options, [it]) for it in providers)
    assert ours.get_providers() == providers
    direct = kernym.compile(path, threads=threads)
    return [lambda x: ours.run(None, x), lambda x: direct(**x), lambda x: theirs.run(None, x)]


def time_pass(run: Run, calls: list[Arrays]) -> list[float]:
    """Each call's milliseconds, once the others' threads are asleep and its own are awake."""
    time.sleep(REST_SECONDS)
    run(calls[0])
    times = []
    for inputs in calls:
        start = time.perf_counter()
        run(inputs)
        times.append((time.perf_counter() - start) * 1e3)
    return times


def quartiles(values: list[float], digits: int) -> str:
    low, middle, high = (f"{it:.{digits}f}" for it in statistics.quantiles(values))
    return f"{middle} ({low} to {high})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", type=Path, default=Path("models"), help="tools/models.py's")
    parser.add_argument("--rounds", type=int, default=48)
    parser.add_argument("--threads", type=int, help="the default is one for each core")
    arguments = parser.parse_args()
    library = kernym.onnxruntime.get_library_path()
    onnxruntime.register_execution_provider_library("kernym", library)

    print(f"{processor()}, ONNX Runtime {onnxruntime.__version__}; medians and quartiles\n")
    times = ["Provider, ms", "Direct, ms", "ONNX Runtime, ms"]
    print_cells(["Model", *times, "Provider over direct", "ONNX Runtime over provider"], True)
    for name, sizes in WORKLOADS.items():
        runs = contenders(arguments.models / f"{name}.onnx", arguments.threads)
        calls = [models.inputs(name, *size) for size in sizes]
        for run in runs:
            time_pass(run, calls)
        timed: list[list[list[float]]] = [[] for _ in runs]
        orders = itertools.cycle(itertools.permutations(range(len(runs))))
        for order in itertools.islice(orders, arguments.rounds):
            for index in order:
                timed[index].append(time_pass(runs[index], calls))
        ours, direct, theirs = totals = [list(map(sum, passes)) for passes in timed]
        pairs = (zip(ours, direct, strict=True), zip(theirs, ours, strict=True))
        ratios = [quartiles([a / b for a, b in pair], 2) for pair in pairs]
        print_cells([name, *(quartiles(it, 0) for it in totals), *ratios])
        best = [sum(map(min, zip(*passes, strict=True))) for passes in timed]
        ratios = [f"{it:.2f}" for it in (best[0] / best[1], best[2] / best[0])]
        print_cells([f"{name}, fastest calls", *(f"{it:.1f}" for it in best), *ratios])


if __name__ == "__main__":
    main()
