"""torch.compile with kernym's backend, beside Inductor's default mode. It needs the wheel.

Models have random weights, and are in f32 on the CPU and in f16 on the GPU.
"""

import argparse
import itertools
import multiprocessing
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from threading import Barrier, Lock
from typing import Any

import gpu
import gpu_cases
import kernym.backend.kernels
import models
import numpy as np
import torch
import torch._inductor.config as inductor
from cold_start import in_fresh_process
from gpu_cases import Call
from side_by_side import ROUNDS, Peer, Table, median_us, print_cells, processor
from torch import fx

BACKENDS = ("kernym", "inductor")
STEADY = ["bert-base-1x128", "resnet50-1", "decoder-135m-step-1x1024"]
COLD = ["minilm", "smollm2"]
SENTENCES = 200


def placed(call: Call, target: str) -> Call:
    dtype = torch.float16 if target == "cuda" else torch.float32
    inputs = (x.to(target, dtype if x.is_floating_point() else x.dtype) for x in call[1])
    return call[0].eval().to(target, dtype), tuple(inputs)


def from_zoo(name: str, target: str, tokens: int = 128) -> Call:
    inputs = map(torch.from_numpy, models.inputs(name, tokens=tokens).values())
    return placed((models.build(name, pretrained=False), tuple(inputs)), target)


def finish(model: Callable[..., Any], inputs: Sequence[torch.Tensor]) -> None:
    model(*inputs)
    if inputs[0].is_cuda:
        torch.cuda.synchronize()


def first_result(name: str, backend: str, target: str) -> None:
    """Prints the seconds to the first result, without dynamo's part and with it."""
    (module, inputs), traced = from_zoo(name, target), []

    def noting(graph: fx.GraphModule, examples: list[Any]) -> Any:
        traced.append(time.perf_counter())
        compiled = torch._dynamo.lookup_backend(backend)(graph, examples)
        traced.append(time.perf_counter())

        def run(*arguments: Any) -> Any:
            traced.append(time.perf_counter())
            return compiled(*arguments)

        return run

    start = time.perf_counter()
    finish(torch.compile(module, backend=noting, fullgraph=True), inputs)
    end, (entered, left, called) = time.perf_counter(), traced
    # Between the backend's return and the call, dynamo builds its guards.
    print(left - entered + end - called, end - start)


def cold(arguments: argparse.Namespace) -> None:
    parts = [f"{backend}, {part}, s" for part in ("its part", "the whole") for backend in BACKENDS]
    print_cells(
        ["From empty caches", *parts, "Speedup of the part", "Of the whole"], is_header=True
    )
    for name in COLD:
        start = partial(in_fresh_process, sys.executable, __file__, "--target", arguments.target)
        outputs = [start("--first-result", name, backend)[1] for backend in BACKENDS]
        seconds = np.array([output.split()[-2:] for output in outputs], float).T
        ratios = [f"{theirs / ours:.1f}" for ours, theirs in seconds]
        print_cells([name, *(f"{it:.1f}" for it in seconds.flat), *ratios])
    print()


def sentences(arguments: argparse.Namespace) -> None:
    module, (ids, mask) = from_zoo("minilm", arguments.target)
    lengths = np.random.default_rng(0).lognormal(3.3, 0.7, SENTENCES).clip(4, 128).astype(int)
    requests, request = [], kernym.backend.kernels.request

    def counting(*args: Any, **kwargs: Any) -> Any:
        requests.append(args)
        return request(*args, **kwargs)

    kernym.backend.kernels.request = counting
    torch.compiler.reset()
    ours = torch.compile(module, backend="kernym", options={"strict": True})
    for length in lengths:
        finish(ours, [ids[:, :length].clone(), mask[:, :length].clone()])
    print(f"{SENTENCES} sentences of {len(set(lengths))} lengths: {len(requests)} compiles\n")


def steady_runs(name: str, freeze: bool, target: str) -> dict[str, list[Peer]]:
    """Compiles with both backends. On a GPU, each is also captured in a CUDA graph."""
    torch.set_grad_enabled(False)
    torch.compiler.reset()
    work = gpu_cases.CASES[name]()
    module, inputs = placed(work.call, target)
    if target == "cuda" and inputs[0].dim() == 4:
        torch.backends.cudnn.benchmark = True
        module = module.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        inputs = (inputs[0].contiguous(memory_format=torch.channels_last),)
    options: dict[str, Any] = {"freeze": freeze, "strict": True}
    callers = [torch.compile(module, backend="kernym", options=options), torch.compile(module)]
    finish(callers[0], inputs)
    with inductor.patch(freezing=freeze):
        finish(callers[1], inputs)
    label = name + ", frozen" * freeze
    runs: dict[str, list[Peer]] = {label: [partial(finish, it, inputs) for it in callers]}
    if target == "cuda":
        runs[f"{label}, in a CUDA graph"] = [gpu.graphed(it, list(inputs)) for it in callers]
    return runs


def steady_times(
    name: str, freeze: bool, arguments: argparse.Namespace, compiled: Barrier, turn: Lock
) -> dict[str, list[tuple[float, ...]]]:
    try:
        runs = steady_runs(name, freeze, arguments.target)
    finally:
        compiled.wait()
    timed = gpu.median_us if arguments.target == "cuda" else median_us
    with turn:
        rounds = {it: [[*map(timed, runs[it])] for _ in range(arguments.rounds)] for it in runs}
    return {label: list(zip(*times, strict=True)) for label, times in rounds.items()}


def steady(arguments: argparse.Namespace) -> None:
    """For a GPU, all the cases compile side by side, and are then timed one at a time."""
    table, context = Table("Steady state", ["Inductor"]), multiprocessing.get_context("spawn")
    cases = list(itertools.product(arguments.models, (False, True)))
    workers = len(cases) if arguments.target == "cuda" else 1
    with context.Manager() as manager, ProcessPoolExecutor(workers, context) as pool:
        shared = arguments, manager.Barrier(workers), manager.Lock()
        for future in [pool.submit(steady_times, name, freeze, *shared) for name, freeze in cases]:
            for label, times in future.result().items():
                table.add_times(label, times)
    table.finish()


ROWS = {"cold": cold, "sentences": sentences, "steady": steady}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--models", nargs="+", choices=gpu_cases.CASES, default=STEADY)
    parser.add_argument("--target", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    parser.add_argument("--first-result", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    torch.set_grad_enabled(False)
    if arguments.first_result:
        name, backend = arguments.first_result
        return first_result(name, backend, arguments.target)
    card = f"{torch.cuda.get_device_name()}; " if arguments.target == "cuda" else ""
    print(f"{card}{processor()}; PyTorch {torch.__version__}\n")
    for row in arguments.rows:
        ROWS[row](arguments)


if __name__ == "__main__":
    main()
