"""kernym beside PyTorch in f16: torch.compile with max-autotune and eager, each in a CUDA graph.

Every case has a process of its own, so that the peers compile side by side. They are then timed one
at a time, in alternating rounds.
"""

import argparse
import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from threading import Barrier, BrokenBarrierError, Lock
from typing import Any

import command
import models
import numpy as np
import torch
import torch._inductor.config as inductor
from side_by_side import ROUNDS, WARM_UP_SECONDS, Peer, Table

TABLES = {
    1: ["minilm", "bert-base", "gpt2", "vit-base", "resnet50"],
    32: ["minilm", "bert-base", "resnet50"],
}
RUNS = 200
EAGER, COMPILED = "Eager", "torch.compile"

Times = dict[str, list[float]]


@dataclass(frozen=True)
class Plan:
    """What is timed, and how the processes take turns."""

    variants: list[str]
    peers: list[str]
    rounds: int
    together: Barrier
    alone: Lock


def median_us(run: Peer) -> float:
    """Times single runs, as `kernym bench --runs` does."""
    first = time.perf_counter()
    while time.perf_counter() - first < WARM_UP_SECONDS:
        run()
    times = []
    for _ in range(RUNS):
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e6


def graphed(module: Callable[..., Any], x: torch.Tensor) -> Peer:
    """One replay and a wait."""
    for _ in range(3):
        module(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = module(x)

    def replay() -> object:
        graph.replay()
        torch.cuda.synchronize()
        # The graph holds only addresses, so this keeps their tensors alive.
        return module, x, output

    return replay


def load_peers(module: torch.nn.Module, x: torch.Tensor, names: list[str]) -> dict[str, Peer]:
    """A peer is spared the mask, and gets images as halves, channels last."""
    torch.set_grad_enabled(False)
    torch.backends.cudnn.benchmark = True
    module, x = module.cuda().half(), x.cuda()
    if x.is_floating_point():
        module = module.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        x = x.half().contiguous(memory_format=torch.channels_last)
    peers = {EAGER: graphed(module, x)}
    if COMPILED in names:
        inductor.freezing = True
        compiled = torch.compile(module, mode="max-autotune-no-cudagraphs", dynamic=False)
        peers[COMPILED] = graphed(compiled, x)
    return peers


def measure(model: Path, batch: int, plan: Plan, folder: Path) -> Times:
    inputs, given = models.inputs(model.stem, batch), folder / "inputs.npz"
    np.savez(given, **inputs)
    artifacts = {variant: folder / f"artifact{variant}" for variant in plan.variants}
    for variant, artifact in artifacts.items():
        options = ["--target", "cuda", "--precision", "f16", *variant.split()]
        command.output_of(
            command.KERNYM, "compile", model, "--inputs", given, *options, "-o", artifact
        )
    module = models.load(model)
    # Neither side's tuning is disturbed by the other's.
    plan.together.wait()
    peers = load_peers(module, torch.from_numpy(next(iter(inputs.values()))), plan.peers)
    plan.together.wait()
    times: Times = {name: [] for name in [*artifacts, *peers]}
    with plan.alone:
        for _ in range(plan.rounds):
            for variant, artifact in artifacts.items():
                timed = command.kernym_json("bench", artifact, "--inputs", given, f"--runs={RUNS}")
                times[variant].append(timed["median_us"])
            for name, peer in peers.items():
                times[name].append(median_us(peer))
    return times


def run_case(model: Path, batch: int, plan: Plan) -> Times:
    try:
        with tempfile.TemporaryDirectory() as folder:
            return measure(model, batch, plan, Path(folder))
    except BaseException:
        # The others would wait for ever.
        plan.together.abort()
        raise


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path("models"), help="of tools/models.py")
    parser.add_argument("--models", nargs="+", choices=models.NAMES, metavar="NAME")
    parser.add_argument("--batches", type=int, nargs="+", default=list(TABLES), help="a table each")
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    parser.add_argument("--quick", action="store_true", help="no --tune, and no torch.compile")
    parser.add_argument("--charts", type=Path, help="a folder for SVG files")
    arguments = parser.parse_args()
    cases = [
        (arguments.folder / f"{name}.onnx", batch)
        for batch in arguments.batches
        for name in arguments.models or TABLES.get(batch, TABLES[1])
    ]
    if missing := " ".join({model.stem for model, _ in cases if not model.exists()}):
        parser.error(f"first run: python tools/models.py --out {arguments.folder} {missing}")

    variants, peers = ([""], [EAGER]) if arguments.quick else (["", "--tune"], [COMPILED, EAGER])
    context = multiprocessing.get_context("spawn")
    with context.Manager() as shared, ProcessPoolExecutor(len(cases), context) as pool:
        plan = Plan(variants, peers, arguments.rounds, shared.Barrier(len(cases)), shared.Lock())
        futures = [pool.submit(run_case, *case, plan) for case in cases]
    for future in futures:
        # A failure stops the other cases too, and is what should be shown.
        if not isinstance(future.exception(), BrokenBarrierError):
            future.result()

    machine = f"{torch.cuda.get_device_name()}; PyTorch {torch.__version__}; f16"
    for batch in arguments.batches:
        for variant in variants:
            table = Table("; ".join(filter(None, [machine, f"batch {batch}", variant])), peers)
            for (model, size), future in zip(cases, futures, strict=True):
                if size == batch:
                    table.add_times(model.stem, [future.result()[n] for n in [variant, *peers]])
            chart = arguments.charts and arguments.charts / f"gpu-batch-{batch}.svg"
            table.finish(None if variant else chart)


if __name__ == "__main__":
    main()
