"""kernym in f16 beside the fastest of eager PyTorch, torch.compile, and its max-autotune.

Each peer is replayed in a CUDA graph. Every case has a process of its own, so that they all compile
side by side. One that is ready is timed at once, in alternating rounds, while the others are
stopped. max-autotune chooses worse kernels on a busy machine, so name one case to see its best.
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
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import command
import torch
import torch._inductor.config as inductor
from gpu_cases import CASES, Call, Work
from side_by_side import ROUNDS, WARM_UP_SECONDS, Peer, Table

RUNS = 50
# The mode of torch.compile for each peer.
PEERS = {"eager": None, "compile": "default", "max-autotune": "max-autotune-no-cudagraphs"}

# Each round's time, for kernym and then for each peer.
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


def graphed(module: Callable[..., Any], inputs: list[torch.Tensor]) -> Peer:
    """One replay and a wait."""
    for _ in range(3):
        module(*inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = module(*inputs)

    def replay() -> object:
        graph.replay()
        torch.cuda.synchronize()
        # The graph holds only addresses, so this keeps their tensors alive.
        return module, inputs, output

    return replay


def load_peers(names: list[str], call: Call) -> list[Peer]:
    """The peers get halves, and images with their channels last."""
    torch.backends.cudnn.benchmark = True
    inductor.freezing = True
    module = call[0].eval().cuda().half()
    inputs = [x.cuda().half() if x.is_floating_point() else x.cuda() for x in call[1]]
    if inputs[0].dim() == 4:
        module = module.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        inputs[0] = inputs[0].contiguous(memory_format=torch.channels_last)
    return [
        graphed(torch.compile(module, mode=mode, dynamic=False) if mode else module, inputs)
        for mode in map(PEERS.get, names)
    ]


def compile_ours(work: Work, folder: Path) -> Callable[[], float]:
    """Gives a function that times one round."""
    model, artifact = folder / "model.onnx", folder / "artifact"
    if work.step:
        work.step.write(model)
        # The first call compiles, and the others find that in the cache.
        work.step.median_us(model)
        return partial(work.step.median_us, model)
    torch.onnx.export(work.call[0].eval(), work.call[1], model, verbose=False)
    command.kernym_json("compile", model, "--target", "cuda", "--precision", "f16", "-o", artifact)
    for file in folder.glob("model.onnx*"):
        file.unlink()
    return lambda: command.kernym_json("bench", artifact, "--runs", str(RUNS))["median_us"]


def run_case(name: str, peers: list[str], rounds: int, parent: Connection) -> None:
    # In a group of their own, its compilers stop and go on with it.
    os.setpgid(0, 0)
    torch.set_grad_enabled(False)
    torch.set_num_threads(2)
    torch.manual_seed(0)
    work = CASES[name]()
    with tempfile.TemporaryDirectory() as folder:
        time_ours = compile_ours(work, Path(folder))
        replays = load_peers(peers, work.call)
        parent.send("ready")
        parent.recv()
        times = [[time_ours(), *map(median_us, replays)] for _ in range(rounds)]
    parent.send([list(side) for side in zip(*times, strict=True)])


def signal_all(processes: Iterable[BaseProcess], number: signal.Signals) -> None:
    for process in processes:
        with suppress(ProcessLookupError):
            if process.pid:
                os.killpg(process.pid, number)


def run_cases(cases: list[str], peers: list[str], rounds: int) -> dict[str, Times]:
    """Leaves out a case that fails, which prints its own error."""
    context = multiprocessing.get_context("spawn")
    running: dict[Any, tuple[str, BaseProcess]] = {}
    results = {}
    # A signal to our group does not reach the workers' groups, so it must reach the `finally`.
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, lambda number, _: sys.exit(128 + number))
    try:
        for case in cases:
            ours, theirs = multiprocessing.Pipe()
            worker = context.Process(target=run_case, args=(case, peers, rounds, theirs))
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
                print(f"{case}: {results[case]}", file=sys.stderr)
            signal_all([running.pop(ready)[1]], signal.SIGKILL)
            signal_all(others, signal.SIGCONT)
    finally:
        signal_all((process for _, process in running.values()), signal.SIGKILL)
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    parser.add_argument("--peers", nargs="+", choices=list(PEERS), default=list(PEERS))
    parser.add_argument("--chart", type=Path, help="an SVG file to write")
    arguments = parser.parse_args()
    cases = arguments.cases or list(CASES)
    if unknown := [case for case in cases if case not in CASES]:
        parser.error(f"there is no case {', '.join(unknown)}")

    peers = arguments.peers
    results = run_cases(cases, peers, arguments.rounds)
    if results:
        table = Table(f"{torch.cuda.get_device_name()}; PyTorch {torch.__version__}; f16", peers)
        for case in filter(results.__contains__, cases):
            table.add_times(case, results[case])
        table.finish(arguments.chart)
    if failed := [case for case in cases if case not in results]:
        sys.exit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
