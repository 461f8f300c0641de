"""Single operators in f32: on the CPU beside ONNX Runtime, and on the GPU beside PyTorch.

Each result is first compared with ONNX Runtime's. The CPU needs the wheel, and the GPU the command.
"""

import argparse
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import command
import numpy as np
import onnx
import onnxruntime
from operator_cases import CASES, Array, Case
from side_by_side import ROUNDS, Peer, Table, median_us, processor

TOLERANCE = 1e-4
ROUND_SECONDS = 0.1

Times = list[Sequence[float]]


def onnx_runtime(case: Case, threads: int) -> Callable[[], list[Array]]:
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = threads, 3
    session = onnxruntime.InferenceSession(case.model.SerializeToString(), settings)
    return partial(session.run, None, {"x": case.x})


def check(ours: Sequence[Array], expected: Sequence[Array]) -> None:
    for got, wanted in zip(ours, expected, strict=True):
        bound = TOLERANCE * np.abs(wanted).max() if wanted.dtype.kind == "f" else 0
        np.testing.assert_allclose(got, wanted, rtol=0, atol=bound)


def on_cpu(case: Case, threads: int) -> list[Peer]:
    import kernym

    ours = partial(kernym.compile(case.model, threads=threads), case.x)
    theirs, outputs = onnx_runtime(case, threads), ours()
    check(outputs if isinstance(outputs, tuple) else [outputs], theirs())
    return [ours, theirs]


def cpu_times(case: Case, threads: int, rounds: int) -> Times:
    sides = on_cpu(case, threads)
    times = [[median_us(side, ROUND_SECONDS) for side in sides] for _ in range(rounds)]
    return list(zip(*times, strict=True))


def in_pytorch(case: Case) -> Callable[..., Any]:
    """The same work, with weights of its own. cuDNN may use `tf32`, as it does by default."""
    import torch

    node, width = case.model.graph.node[0], case.x.shape[-1]
    if node.op_type == "TopK":
        count = onnx.numpy_helper.to_array(case.model.graph.initializer[0])
        return partial(torch.topk, k=int(count[0]))
    is_bidirectional = any(attribute.s == b"bidirectional" for attribute in node.attribute)
    layer = getattr(torch.nn, node.op_type)(width, width, bidirectional=is_bidirectional)
    return layer.eval().cuda()


def gpu_times(case: Case, rounds: int) -> Times:
    import gpu
    import torch

    torch.set_grad_enabled(False)
    peer = gpu.graphed(in_pytorch(case), [torch.from_numpy(case.x).cuda()])
    with tempfile.TemporaryDirectory() as folder:
        model, given = Path(folder, "model.onnx"), Path(folder, "inputs.npz")
        onnx.save(case.model, model)
        np.savez(given, x=case.x)
        outputs = command.run(model, {"x": case.x}, "--target", "cuda")
        check([outputs[output.name] for output in case.model.graph.output], onnx_runtime(case, 2)())
        options = ["--inputs", str(given), "--target", "cuda", "--runs", str(gpu.RUNS)]
        times = [
            [command.kernym_json("bench", model, *options)["median_us"], gpu.median_us(peer)]
            for _ in range(rounds)
        ]
    return list(zip(*times, strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "cases", nargs="*", metavar="CASE", help="a label, or how some labels start"
    )
    parser.add_argument("--target", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    arguments = parser.parse_args()

    def matching(start: str) -> list[str]:
        return [start] if start in CASES else [label for label in CASES if label.startswith(start)]

    if unknown := [start for start in arguments.cases if not matching(start)]:
        parser.error(f"there is no case {', '.join(unknown)}")
    labels = [label for start in arguments.cases or [""] for label in matching(start)]
    if arguments.target == "cuda":
        import torch

        labels = [
            it for it in labels if it.startswith(("LSTM", "GRU", "TopK")) and "open" not in it
        ]
        table = Table(f"{torch.cuda.get_device_name()}; PyTorch {torch.__version__}", ["PyTorch"])
        times = partial(gpu_times, rounds=arguments.rounds)
    else:
        title = (
            f"{processor()}; {arguments.threads} threads; ONNX Runtime {onnxruntime.__version__}"
        )
        table = Table(title, ["ONNX Runtime"])
        times = partial(cpu_times, threads=arguments.threads, rounds=arguments.rounds)
    for label in labels:
        table.add_times(label, times(CASES[label]()))
    table.finish()


if __name__ == "__main__":
    main()
