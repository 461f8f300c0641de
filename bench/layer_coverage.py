"""How much of an eager training step's time `kernym report` puts in a named layer.

    python bench/layer_coverage.py [resnet50] [bert-base] [--workers 2] [--device cuda]

With several workers, the script runs itself under torchrun, and the model is wrapped in DDP. With
`--device cuda`, the model `decoder` is a step of a Llama that is replayed from a CUDA graph.
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

import command
import gpu_cases
import kernym
import torch
from torch import distributed, nn

TRAINED = ["resnet50", "bert-base"]
MODELS = [*TRAINED, "decoder"]
WARM_UP_STEPS = 2
# "root" is the outermost module's own work, which has a name but says little.
KINDS = ["layer", "root", "optimizer", "collectives", "unplaced"]


def build(name: str, batch: int) -> tuple[nn.Module, torch.Tensor]:
    """A classifier with random weights, and its input."""
    if name == "resnet50":
        from torchvision.models import resnet50

        return resnet50(), torch.randn(batch, 3, 224, 224)
    from transformers import AutoModelForSequenceClassification, BertConfig

    model = AutoModelForSequenceClassification.from_config(BertConfig())
    return model, torch.randint(1000, (batch, 128))


def record(name: str, arguments: argparse.Namespace, folder: Path) -> None:
    """Writes this worker's trace into `folder`."""
    rank, device = int(os.environ.get("RANK", "0")), torch.device(arguments.device)
    # NCCL needs a GPU for each worker. Gloo lets workers share one.
    has_own_gpu = device.type == "cuda" and arguments.workers <= torch.cuda.device_count()
    if has_own_gpu:
        torch.cuda.set_device(rank)
    model, x = build(name, arguments.batch)
    model, x = model.to(device).train(), x.to(device)
    if arguments.workers > 1:
        distributed.init_process_group("nccl" if has_own_gpu else "gloo")
        model = nn.parallel.DistributedDataParallel(model)
    labels = torch.zeros(arguments.batch, dtype=torch.int64, device=device)
    optimizer = torch.optim.SGD(model.parameters(), 1e-4, momentum=0.9)
    profiler = torch.profiler.profile(
        schedule=torch.profiler.schedule(wait=0, warmup=WARM_UP_STEPS, active=arguments.steps),
        on_trace_ready=lambda done: done.export_chrome_trace(str(folder / f"{rank}.json")),
    )
    with kernym.annotate(model), profiler:
        for _ in range(WARM_UP_STEPS + arguments.steps):
            optimizer.zero_grad()
            output = model(x)
            nn.functional.cross_entropy(getattr(output, "logits", output), labels).backward()
            optimizer.step()
            profiler.step()
    if arguments.workers > 1:
        distributed.destroy_process_group()


@torch.no_grad()
def record_replays(_: str, arguments: argparse.Namespace, folder: Path) -> None:
    work = gpu_cases.CASES["decoder-135m-step-1x1024"]()
    step, given = work.call
    step, inputs = step.cuda().eval(), [x.cuda() for x in given]
    step(*inputs)
    graph = torch.cuda.CUDAGraph()
    with kernym.annotate(step), torch.profiler.profile() as profiler:
        with torch.cuda.graph(graph):
            step(*inputs)
        for _step in range(arguments.steps):
            graph.replay()
        torch.cuda.synchronize()
    profiler.export_chrome_trace(str(folder / "0.json"))


def run_workers(name: str, arguments: argparse.Namespace, folder: Path) -> None:
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    options = [f"--{it}={getattr(arguments, it)}" for it in ["workers", "device", "batch", "steps"]]
    script = [__file__, name, *options, f"--record-into={folder}"]
    command.output_of(sys.executable, *torchrun, f"--nproc-per-node={arguments.workers}", *script)


def print_shares(name: str, report: Any) -> None:
    for rank in range(max(1, len(report["ranks"]))):
        times = dict.fromkeys(KINDS, 0.0)
        for row in report["layers"]:
            kind = "root" if row["layer"] == "model" else row["kind"]
            times[kind] += row["by_rank_us"][rank] if report["ranks"] else row["total_us"]
        shares = [f"{time / sum(times.values()):.1%}" for time in times.values()]
        print("|", " | ".join([name, str(rank), *shares]), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "models", nargs="*", help=f"any of {', '.join(MODELS)}; by default the first two"
    )
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--keep", type=Path, help="a folder for the traces")
    parser.add_argument("--record-into", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if unknown := set(arguments.models) - set(MODELS):
        parser.error(f"no model is called {', '.join(sorted(unknown))}")
    if arguments.record_into:
        record(arguments.models[0], arguments, arguments.record_into)
        return
    print("|", " | ".join(["model", "rank", *KINDS]), "|")
    with tempfile.TemporaryDirectory() as scratch:
        for name in arguments.models or TRAINED:
            folder = Path(arguments.keep or scratch, f"{name}-{arguments.workers}")
            folder.mkdir(parents=True)
            train = run_workers if arguments.workers > 1 else record
            (train if name in TRAINED else record_replays)(name, arguments, folder)
            print_shares(name, command.kernym_json("report", folder))


if __name__ == "__main__":
    main()
