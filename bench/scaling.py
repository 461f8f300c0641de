"""How compile time and memory grow with a model, and how quickly a cached one starts."""

import argparse
import os
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import command
import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper


def cold_start(model: Path) -> str:
    """Table cells: seconds to compile and run once, the model's MB, and the peak MB in memory."""
    size = sum(file.stat().st_size for file in model.parent.glob(f"{model.name}*"))
    with tempfile.TemporaryDirectory() as cache:
        peak = Path(cache, "peak")
        # A child of this large process would start with its peak, so GNU time is the parent.
        timed: list[str | Path] = ["/usr/bin/time", "-f", "%M", "-o", peak]
        environment = {**os.environ, "KERNYM_CACHE_DIR": cache}
        start = time.perf_counter()
        subprocess.run(
            [*timed, command.KERNYM, "run", model], env=environment, capture_output=True, check=True
        )
        seconds, used = time.perf_counter() - start, int(peak.read_text()) * 1024
    return f"{seconds:.2f} | {size / 1e6:,.0f} | {used / 1e6:,.0f}"


def write_layers(path: Path, layers: int, width: int) -> None:
    """Residual layers of five nodes, each with weights of its own."""
    random, nodes, weights = np.random.default_rng(0), [], []
    with open(f"{path}.data", "wb") as data:
        for n in range(layers):
            matrix = random.random((width, width), np.float32) / width
            weight = TensorProto(name=f"w{n}", data_type=TensorProto.FLOAT, dims=matrix.shape)
            weight.data_location = TensorProto.EXTERNAL
            place = {"location": f"{path.name}.data", "offset": data.tell()}
            for key, value in {**place, "length": data.write(matrix.data)}.items():
                weight.external_data.add(key=key, value=str(value))
            weights += [weight, numpy_helper.from_array(matrix[0], f"b{n}")]
            for op, inputs, output in [
                ("MatMul", [f"x{n}", f"w{n}"], f"product{n}"),
                ("Add", [f"product{n}", f"b{n}"], f"biased{n}"),
                ("Gelu", [f"biased{n}"], f"active{n}"),
                ("Add", [f"active{n}", f"x{n}"], f"sum{n}"),
                ("LayerNormalization", [f"sum{n}", f"b{n}"], f"x{n + 1}"),
            ]:
                nodes.append(helper.make_node(op, inputs, [output], f"/layers.{n}/{op}"))
    first, last = (
        helper.make_tensor_value_info(f"x{n}", TensorProto.FLOAT, [128, width]) for n in (0, layers)
    )
    graph = helper.make_graph(nodes, "layers", [first], [last], weights)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)]), path)


def print_warm_start(model: Path) -> None:
    ours, theirs = [], []
    for _ in range(6):
        ours.append(command.kernym_json("bench", model, "--runs", "1")["compile_s"])
        start = time.perf_counter()
        session = onnxruntime.InferenceSession(model)
        theirs.append(time.perf_counter() - start)
        del session
    # The first round fills the cache.
    mine, peer = (statistics.median(times[1:]) for times in (ours, theirs))
    print(f"{model.stem} starts from the cache in {mine:.2f} s; ONNX Runtime takes {peer:.2f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", type=Path, help="files from tools/models.py")
    models = parser.parse_args().models
    print(
        "| Model | Cold compile and first run, s | File, MB | Peak memory, MB |\n|---|---|---|---|"
    )
    for model in models:
        print(f"| {model.stem} | {cold_start(model)} |", flush=True)
    for layers, width in [(200, 32), (2000, 32), (12, 1024), (120, 1024), (36, 4096)]:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "layers.onnx")
            write_layers(path, layers, width)
            label = f"{layers:,} layers of {width:,} ({5 * layers:,} nodes)"
            print(f"| {label} | {cold_start(path)} |", flush=True)
    print()
    for model in models:
        print_warm_start(model)


if __name__ == "__main__":
    main()
