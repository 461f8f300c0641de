"""Shows that `kernym diff` finds one widened layer of BERT, and nothing between runs of one model.

    python bench/widened_layer.py bert-base.onnx [--keep FOLDER] [--target cuda --precision f16]

Any other options go to `kernym trace`.
"""

import argparse
import itertools
import tempfile
from pathlib import Path

import command
import numpy as np
import onnx
from onnx import numpy_helper

LAYER = "layer.1."
FACTOR = 1.5
REPEATS = 5


def widen(source: Path, target: Path) -> None:
    """Gives one feed-forward block more units, which changes two kernels."""
    model = onnx.load(source)
    weights = {tensor.name: tensor for tensor in model.graph.initializer}
    writers = {name: node for node in model.graph.node for name in node.output}

    def of_dense(module: str) -> list[onnx.TensorProto]:
        bias = next(name for name in weights if name.endswith(f"{LAYER}{module}.dense.bias"))
        add = next(node for node in model.graph.node if bias in node.input)
        product = next(writers[name] for name in add.input if name != bias)
        return [weights[product.input[1]], weights[bias]]

    (up, up_bias), (down, _) = of_dense("intermediate"), of_dense("output")
    for tensor, axis in [(up, 1), (up_bias, 0), (down, 0)]:
        values = numpy_helper.to_array(tensor)
        units = np.arange(int(values.shape[axis] * FACTOR))
        tensor.CopyFrom(numpy_helper.from_array(values.take(units, axis, mode="wrap"), tensor.name))
    del model.graph.value_info[:]
    onnx.save(model, target)


def changed(old: Path, new: Path) -> set[str]:
    changes = command.kernym_json("diff", old, new)["changes"]
    return {change["layer"] for change in changes if change["verdict"] != "same"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--keep", type=Path, help="a folder for the traces")
    arguments, options = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as scratch:
        wide, folder = Path(scratch, "wide.onnx"), arguments.keep or Path(scratch)
        widen(arguments.model, wide)
        old, new = (
            [folder / f"{name}-{n}.json" for n in range(REPEATS)] for name in ["old", "new"]
        )
        # A process that has just compiled is still writing its artifact to disk, so the first
        # pair is traced twice.
        for traces in [(old[0], new[0]), *zip(old, new, strict=True)]:
            for model, trace in zip([arguments.model, wide], traces, strict=True):
                command.output_of(command.KERNYM, "trace", model, "-o", trace, *options)

        print(command.output_of(command.KERNYM, "diff", old[0], new[0]))
        same = [changed(*pair) for side in [old, new] for pair in itertools.combinations(side, 2)]
        print(f"one model: nothing found in {same.count(set())} of {len(same)} pairs")
        task = LAYER.replace(".", "_")
        found = [changed(*pair) for pair in itertools.product(old, new)]
        both = [layers for layers in found if sum(task in layer for layer in layers) >= 2]
        exact = sum(len(layers) == 2 for layers in both)
        print(f"widened: both kernels found in {len(both)} of {len(found)} pairs, alone in {exact}")


if __name__ == "__main__":
    main()
