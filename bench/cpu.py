"""kernym beside ONNX Runtime and OpenVINO, at batch 1."""

import argparse
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from pathlib import Path

import models
import onnxruntime
from side_by_side import ROUNDS, Peer, Table, processor, take_turns
from zoo import Arrays


def onnx_runtime(model: Path, inputs: Arrays, threads: int) -> Peer:
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = threads, 3
    return partial(onnxruntime.InferenceSession(model, settings).run, None, inputs)


def open_vino(precision: str, model: Path, inputs: Arrays, threads: int) -> Peer:
    # Where this package is installed, importing OpenVINO reports to its makers.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    import openvino

    core = openvino.Core()
    graph = core.read_model(model)
    graph.reshape({name: list(array.shape) for name, array in inputs.items()})
    # Unasked, it picks bf16 wherever the processor has it.
    settings = {"INFERENCE_PRECISION_HINT": precision, "INFERENCE_NUM_THREADS": threads}
    request = core.compile_model(graph, "CPU", settings).create_infer_request()
    return partial(request.infer, inputs, share_inputs=True, share_outputs=True)


@dataclass(frozen=True)
class Comparison:
    models: list[str]
    peers: dict[str, Callable[[Path, Arrays, int], Peer]]
    options: tuple[str, ...] = ()


VARIANTS = ["--tune", "--winograd"]
PACKAGES = {"ONNX Runtime": "onnxruntime", "OpenVINO": "openvino"}
DENSE = ["minilm-hub", "bert-base", "distilgpt2", "vit-base", "resnet18", "resnet50"]
ONNX_RUNTIME = {"ONNX Runtime": onnx_runtime}
TABLES = {
    "f32": Comparison(DENSE, {**ONNX_RUNTIME, "OpenVINO": partial(open_vino, "f32")}),
    "bf16": Comparison(DENSE, {"OpenVINO": partial(open_vino, "bf16")}, ("--precision", "bf16")),
    "light": Comparison(
        ["minilm-quantized-hub", "mobilenetv2", "mobilenetv3", "smollm2-step"], {**ONNX_RUNTIME}
    ),
    "threads": Comparison(["minilm-hub", "bert-base", "resnet50"], {**ONNX_RUNTIME}),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.epilog = "Any other option, such as --isa avx2, is passed on to kernym."
    parser.add_argument("table", choices=TABLES)
    parser.add_argument("--folder", type=Path, default=Path("models"), help="of tools/models.py")
    parser.add_argument("--models", nargs="+", choices=models.NAMES, metavar="NAME")
    parser.add_argument("--threads", type=int, nargs="+", default=[2], help="a row for each")
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    for option in VARIANTS:
        parser.add_argument(option, action="store_true", help="another table, from the same rounds")
    parser.add_argument("--chart", type=Path, help="an SVG file to draw")
    arguments, passed_on = parser.parse_known_args()
    comparison, counts = TABLES[arguments.table], arguments.threads
    paths = [arguments.folder / f"{name}.onnx" for name in arguments.models or comparison.models]
    if missing := " ".join(path.stem for path in paths if not path.exists()):
        parser.error(f"first run: python tools/models.py --out {arguments.folder} {missing}")

    options = [*comparison.options, *passed_on]
    asked = [option for option in VARIANTS if getattr(arguments, option.removeprefix("--"))]
    variants = [options, *([*options, option] for option in asked)]
    rows = {}
    for path in paths:
        inputs = models.inputs(path.stem)
        for threads in counts:
            label = f"{path.stem} on {threads}" if len(counts) > 1 else path.stem
            print(f"timing {label}", file=sys.stderr)
            peers = [load(path, inputs, threads) for load in comparison.peers.values()]
            ours = [["--threads", str(threads), *variant] for variant in variants]
            rows[label] = take_turns(path, inputs, ours, peers, arguments.rounds)

    versions = [f"{peer} {version(PACKAGES[peer])}" for peer in comparison.peers]
    facts = [processor(), f"{', '.join(map(str, counts))} threads", *versions]
    for number, variant in enumerate(variants):
        table = Table("; ".join(filter(None, [*facts, " ".join(variant)])), list(comparison.peers))
        for label, times in rows.items():
            table.add_times(label, [times[number], *times[len(variants) :]])
        table.finish(arguments.chart if variant is options else None)


if __name__ == "__main__":
    main()
