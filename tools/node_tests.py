"""Write ONNX's backend node tests from the `onnx` package, for tests/product/conformance/.

Each case is a folder of model.onnx, inputs.npz and expected.npz. cases.json gives every case's
operator and tolerances.
"""

import argparse
import json
import warnings
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx.backend.test.case.node import collect_testcases

# An .npz file cannot name the types of ml_dtypes, so it holds their values in wider ones.
WIDENED = {"int4": "int8", "int2": "int8", "uint4": "uint8", "uint2": "uint8"} | dict.fromkeys(
    ["bfloat16", "float4_e2m1fn"]
    + [f"float8_{form}" for form in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")],
    "float32",
)


def as_array(value: object) -> np.ndarray | None:
    """Converts a value for an .npz file. Gives None for a type that kernym does not support."""
    if isinstance(value, onnx.TensorProto):
        value = onnx.numpy_helper.to_array(value)
    if not isinstance(value, (np.ndarray, np.generic, int, float)):
        return None
    array = np.asarray(value)
    if array.dtype.name in WIDENED:
        return array.astype(WIDENED[array.dtype.name])
    return array if array.dtype.kind in "biuf" and array.dtype.isbuiltin == 1 else None


def save(path: Path, ports: Sequence[onnx.ValueInfoProto], values: Sequence[object]) -> None:
    # np.savez takes the names as keywords, and so cannot hold every name.
    with zipfile.ZipFile(path, "w") as archive:
        for port, value in zip(ports, values, strict=False):
            if (array := as_array(value)) is not None:
                with archive.open(f"{port.name}.npy", "w") as member:
                    np.lib.format.write_array(member, array)


def operator(model: onnx.ModelProto) -> str:
    """The operator under test, which is the last node. Any others prepare its operands."""
    node = model.graph.node[-1]
    return f"{node.domain}.{node.op_type}" if node.domain else node.op_type


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, metavar="OUT_DIR")
    out = parser.parse_args().out
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Cases overflow and divide by zero on purpose.
        cases: dict[str, Any] = {case.name: case for case in collect_testcases(None)}

    index = {}
    for name, case in sorted(cases.items()):
        folder, graph = out / name, case.model.graph
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "model.onnx").write_bytes(case.model.SerializeToString())
        inputs, expected = case.data_sets[0]
        save(folder / "inputs.npz", graph.input, inputs)
        save(folder / "expected.npz", graph.output, expected)
        # An `_expanded` case is another case with its operator's function body inlined.
        original = cases.get(name.partition("_expanded")[0], case)
        index[name] = {"operator": operator(original.model), "rtol": case.rtol, "atol": case.atol}
    listing = {"onnx": onnx.__version__, "cases": index}
    (out / "cases.json").write_text(json.dumps(listing, indent=1) + "\n")


if __name__ == "__main__":
    main()
