"""What a call from Python adds to running an artifact. It needs the wheel to be installed."""

import argparse
import statistics
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import command
import kernym
import models
import side_by_side
import torch
from torch import fx, nn

ROUNDS = 3
COLUMNS = ["Artifact", "kernym.compile", "torch.compile", "With freeze", "Dynamo alone"]


def subjects() -> dict[str, tuple[nn.Module, list[torch.Tensor]]]:
    """Inputs are small, so that the difference is not lost in the kernels' own spread."""
    text = [torch.tensor(array) for array in models.inputs("minilm", tokens=8).values()]
    return {
        "One linear layer": (nn.Sequential(nn.Linear(64, 64)), [torch.randn(1, 64)]),
        "ResNet-18, 32 pixels": (models.build("resnet18", False), [torch.randn(1, 3, 32, 32)]),
        "MiniLM, 8 tokens": (models.build("minilm", False), text),
    }


def computes_nothing(graph: fx.GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
    """A backend that shows what any backend pays for dynamo's guards and wrappers."""
    results: list[Any] = []

    def run(*arguments: Any) -> Any:
        if not results:
            results.append(graph(*arguments))
        return results[0]

    return run


def measure(label: str, module: nn.Module, inputs: list[torch.Tensor], target: str) -> None:
    def timed(model: Callable[..., Any]) -> float:
        wait = torch.cuda.synchronize if target == "cuda" else lambda: None
        return side_by_side.median_us(lambda: (model(*inputs), wait()))  # type: ignore[func-returns-value]

    with tempfile.TemporaryDirectory() as folder:
        exported, artifact = Path(folder, "model.onnx"), Path(folder, "artifact")
        torch.onnx.export(module, tuple(inputs), exported, verbose=False)
        command.output_of(command.KERNYM, "compile", exported, "--target", target, "-o", artifact)
        threads = torch.get_num_threads()
        callers: list[Callable[..., Any]] = [
            kernym.compile(artifact, threads=threads),
            torch.compile(module, backend="kernym", options={"strict": True}),
            torch.compile(module, backend="kernym", options={"strict": True, "freeze": True}),
            torch.compile(module, backend=computes_nothing),
        ]
        for caller in callers:
            caller(*inputs)
        rounds = []
        for _ in range(ROUNDS):
            direct = command.kernym_json("bench", artifact, f"--threads={threads}")["median_us"]
            rounds.append([direct, *map(timed, callers)])
    times = [statistics.median(column) for column in zip(*rounds, strict=True)]
    added = [f"{time:,.1f} ({time - times[0]:+,.1f})" for time in times[1:-1]]
    side_by_side.print_cells([label, f"{times[0]:,.1f}", *added, f"{times[-1]:,.1f}"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--threads", type=int, default=1)
    arguments = parser.parse_args()
    torch.set_grad_enabled(False)
    torch.set_num_threads(arguments.threads)
    is_gpu = arguments.target == "cuda"
    machine = torch.cuda.get_device_name() if is_gpu else side_by_side.processor()
    print(f"{machine}, PyTorch {torch.__version__}; us for a call and a wait\n")
    side_by_side.print_cells(["Model", *COLUMNS], is_header=True)
    for label, (module, inputs) in subjects().items():
        torch.compiler.reset()
        moved = [tensor.to(arguments.target) for tensor in inputs]
        measure(label, module.eval().to(arguments.target), moved, arguments.target)


if __name__ == "__main__":
    main()
