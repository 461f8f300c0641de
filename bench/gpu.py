"""kernym in f16 beside torch.compile with max-autotune, replayed in a CUDA graph.

Every case has a process of its own, so that they all compile side by side. One that is ready is
timed at once, in alternating rounds, while the others are stopped.
"""

import argparse
import multiprocessing
import os
import signal
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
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
RUNS = 100
EAGER, COMPILED = "Eager", "torch.compile"

# A model and a batch size.
Case = tuple[Path, int]
# Each round's time, for each of kernym's variants and then for the peer.
Times = list[list[float]]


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


def load_peer(name: str, model: Path, x: torch.Tensor) -> Peer:
    """The peer is spared the mask, and gets images as halves, channels last."""
    torch.set_grad_enabled(False)
    torch.backends.cudnn.benchmark = True
    inductor.freezing = True
    module, x = models.load(model).cuda().half(), x.cuda()
    if x.is_floating_point():
        module = module.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        x = x.half().contiguous(memory_format=torch.channels_last)
    if name == EAGER:
        return graphed(module, x)
    return graphed(torch.compile(module, mode="max-autotune-no-cudagraphs", dynamic=False), x)


def run_case(case: Case, variants: list[str], peer: str, rounds: int, parent: Connection) -> None:
    # In a group of their own, its compilers stop and go on with it.
    os.setpgid(0, 0)
    model, batch = case
    inputs: dict[str, Any] = models.inputs(model.stem, batch)
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(1) as background:
        given = Path(folder, "inputs.npz")
        np.savez(given, **inputs)

        def compile_with(variant: str) -> Path:
            artifact = Path(folder, f"artifact{variant}")
            options = ["--target", "cuda", "--precision", "f16", *variant.split()]
            command.kernym_json("compile", model, "--inputs", given, *options, "-o", artifact)
            return artifact

        compiling = background.map(compile_with, variants)
        replay = load_peer(peer, model, torch.from_numpy(next(iter(inputs.values()))))
        artifacts, options = list(compiling), ["--inputs", str(given), "--runs", str(RUNS)]
        parent.send("ready")
        parent.recv()
        times = []
        for _ in range(rounds):
            ours = [command.kernym_json("bench", artifact, *options) for artifact in artifacts]
            times.append([*(timed["median_us"] for timed in ours), median_us(replay)])
    parent.send([list(side) for side in zip(*times, strict=True)])


def signal_all(processes: Iterable[BaseProcess], number: signal.Signals) -> None:
    for process in processes:
        with suppress(ProcessLookupError):
            if process.pid:
                os.killpg(process.pid, number)


def run_cases(cases: list[Case], variants: list[str], peer: str, rounds: int) -> dict[Case, Times]:
    """Leaves out a case that fails, which prints its own error."""
    running: dict[Any, tuple[Case, BaseProcess]] = {}
    results = {}
    try:
        for case in cases:
            ours, theirs = multiprocessing.Pipe()
            settings = (case, variants, peer, rounds, theirs)
            worker = multiprocessing.get_context("spawn").Process(target=run_case, args=settings)
            worker.start()
            theirs.close()
            running[ours] = case, worker
        while running:
            ready: Any = wait(list(running))[0]
            case, process = running[ready]
            others = [other for _, other in running.values() if other is not process]
            with suppress(EOFError):
                ready.recv()
                signal_all(others, signal.SIGSTOP)
                ready.send("go")
                results[case] = ready.recv()
                print(f"{case[0].stem}, batch {case[1]}: {results[case]}", file=sys.stderr)
            signal_all([running.pop(ready)[1]], signal.SIGKILL)
            signal_all(others, signal.SIGCONT)
    finally:
        signal_all((process for _, process in running.values()), signal.SIGKILL)
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path("models"), help="of tools/models.py")
    parser.add_argument("--models", nargs="+", choices=models.NAMES, metavar="NAME")
    parser.add_argument("--batches", type=int, nargs="+", default=list(TABLES), help="a table each")
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    parser.add_argument("--quick", action="store_true", help="no --tune, and eager as the peer")
    parser.add_argument("--charts", type=Path, help="a folder for SVG files")
    arguments = parser.parse_args()
    cases = [
        (arguments.folder / f"{name}.onnx", batch)
        for batch in arguments.batches
        for name in arguments.models or TABLES.get(batch, TABLES[1])
    ]
    if missing := " ".join({model.stem for model, _ in cases if not model.exists()}):
        parser.error(f"first run: python tools/models.py --out {arguments.folder} {missing}")

    variants, peer = ([""], EAGER) if arguments.quick else (["", "--tune"], COMPILED)
    results = run_cases(cases, variants, peer, arguments.rounds)
    machine = f"{torch.cuda.get_device_name()}; PyTorch {torch.__version__}; f16"
    for batch in sorted({size for _, size in results}):
        for number, variant in enumerate(variants):
            table = Table("; ".join(filter(None, [machine, f"batch {batch}", variant])), [peer])
            for case in (case for case in cases if case[1] == batch and case in results):
                table.add_times(case[0].stem, [results[case][number], results[case][-1]])
            chart = arguments.charts and arguments.charts / f"gpu-batch-{batch}.svg"
            table.finish(None if variant else chart)
    if failed := [f"{model.stem} at batch {n}" for model, n in cases if (model, n) not in results]:
        sys.exit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
