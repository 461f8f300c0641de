"""kernym beside eager PyTorch replayed in a CUDA graph, in f16."""

import argparse
from collections.abc import Callable
from pathlib import Path

import models
import side_by_side
import torch
from zoo import Arrays


def graphed(model: Path, inputs: Arrays) -> Callable[[], object]:
    """One replay and a wait. The peer is spared the mask, and gets images channels-last."""
    module = models.load(model).cuda().half()
    x = torch.from_numpy(next(iter(inputs.values()))).cuda()
    if x.is_floating_point():
        module = module.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        x = x.half().contiguous(memory_format=torch.channels_last)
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path, help="files from tools/models.py")
    parser.add_argument("--batch", type=int, default=1)
    arguments = parser.parse_args()

    torch.set_grad_enabled(False)
    torch.backends.cudnn.benchmark = True
    print(f"{torch.cuda.get_device_name()}, batch {arguments.batch}, PyTorch {torch.__version__}\n")
    side_by_side.print_header(["Eager in a graph"])
    for model in arguments.models:
        inputs = models.inputs(model.stem, arguments.batch)
        options = ["--target", "cuda", "--precision", "f16"]
        side_by_side.print_row(model.stem, model, inputs, options, [graphed(model, inputs)])


if __name__ == "__main__":
    main()
