"""How a case is built, checked and written."""

import sys
import zipfile
import zlib
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator

RTOL, ATOL = 1e-3, 1e-4
NAN, INF = np.nan, np.inf
INT64_MIN, INT64_MAX = -(2**63), 2**63 - 1


def f32(values):
    return np.array(values, np.float32)


def i64(values):
    return np.array(values, np.int64)


def value_info(name, dtype, dims):
    return helper.make_tensor_value_info(
        name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), dims
    )


def save_npz(path, arrays):
    """Like numpy.savez, but with fixed timestamps and no reserved keys."""
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in arrays.items():
            with archive.open(zipfile.ZipInfo(name + ".npy"), "w") as member:
                np.lib.format.write_array(member, np.array(array, order="C"))


class Case:
    """A model under construction, its inputs, and the outcome expected of it."""

    def __init__(self, name):
        self.rng = np.random.RandomState(zlib.crc32(name.encode()))
        self.opsets = {"": 18}
        self.graph = onnx.GraphProto(name="main")
        self.functions = []
        self.inputs = {}
        self.outputs = {}  # name -> (expected value or None, declared dims or None)
        self.files = {}  # path relative to the case folder -> bytes
        self.refusal = None
        self.refusal_needs_inputs = False

    def random(self, *shape):
        return f32(self.rng.uniform(-1, 1, shape))

    def input(self, name, value, dims=None):
        self.inputs[name] = value
        self.graph.input.append(value_info(name, value.dtype, dims or value.shape))
        return name

    def const(self, value, name=None):
        name = name or f"c{len(self.graph.initializer)}"
        self.graph.initializer.append(numpy_helper.from_array(value, name))
        return name

    def ints(self, *values):
        return self.const(i64(values))

    def external(self, name, shape, location, offset=0):
        """Declare a float32 initializer stored in another file."""
        tensor = self.graph.initializer.add(
            name=name, data_type=TensorProto.FLOAT, dims=shape, data_location=TensorProto.EXTERNAL
        )
        for key, value in dict(location=location, offset=offset, length=4 * np.prod(shape)).items():
            tensor.external_data.add(key=key, value=str(value))
        return name

    def op(self, op_type, *inputs, name=None, out=None, **attributes):
        """Append a node and return `out`: its output name, or list of output names."""
        index = len(self.graph.node)
        name = f"{op_type}_{index}" if name is None else name
        out = out or f"t{index}"
        outputs = [out] if isinstance(out, str) else out
        self.graph.node.append(helper.make_node(op_type, inputs, outputs, name, **attributes))
        return out

    def output(self, name, expected=None, dims=None):
        """Declare a graph output. Without `expected`, onnx.reference supplies the value."""
        self.outputs[name] = (expected, dims)

    def refuse(self, *words, needs_inputs=False):
        self.refusal = [word.lower() for word in words]
        self.refusal_needs_inputs = needs_inputs

    def model(self, output_infos):
        opsets = [helper.make_opsetid(*item) for item in self.opsets.items()]
        model = helper.make_model(
            self.graph, ir_version=8, opset_imports=opsets, functions=self.functions
        )
        model.graph.output.extend(output_infos)
        return model

    def unchecked_bytes(self):
        """Serialise without evaluating; outputs are float32 with their declared dims."""
        infos = [value_info(name, np.float32, dims) for name, (_, dims) in self.outputs.items()]
        return self.model(infos).SerializeToString()

    def expected(self):
        values = {name: value for name, (value, _) in self.outputs.items()}
        missing = [name for name, value in values.items() if value is None]
        if missing:
            model = self.model(map(helper.make_empty_tensor_value_info, missing))
            values.update(
                zip(missing, ReferenceEvaluator(model).run(missing, self.inputs), strict=True)
            )
        return {name: np.asarray(value) for name, value in values.items()}

    def write(self, folder):
        folder.mkdir(parents=True, exist_ok=True)
        for name, data in self.files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(data)
        if self.refusal is None:
            self.write_valid(folder)
        else:
            self.write_invalid(folder)

    def write_valid(self, folder):
        expected = self.expected()
        infos = [value_info(k, v.dtype, self.outputs[k][1] or v.shape) for k, v in expected.items()]
        (folder / "model.onnx").write_bytes(self.model(infos).SerializeToString())
        onnx.checker.check_model(onnx.load(folder / "model.onnx"), full_check=True)
        save_npz(folder / "inputs.npz", self.inputs)
        save_npz(folder / "expected.npz", expected)

    def write_invalid(self, folder):
        assert not any(word in folder.name for word in self.refusal), "echoing the path would pass"
        if "model.onnx" not in self.files:
            (folder / "model.onnx").write_bytes(self.unchecked_bytes())
        if self.refusal_needs_inputs:
            save_npz(folder / "inputs.npz", self.inputs)
        (folder / "refuse.txt").write_bytes("".join(word + "\n" for word in self.refusal).encode())


class Corpus(list):
    """Case functions. `def bad_empty_file(c)` becomes the folder bad-empty-file."""

    def case(self, build):
        self.append(build)
        return build

    def main(self):
        if len(sys.argv) != 2:
            sys.exit(f"usage: python {Path(sys.argv[0]).name} OUT_DIR")
        for build in self:
            name = build.__name__.replace("_", "-")
            c = Case(name)
            with np.errstate(all="ignore"):
                build(c)
                c.write(Path(sys.argv[1]) / name)
            print(f"{name:36} {build.__doc__}")


corpus = Corpus()
case = corpus.case


def matmuls(c, *names):
    """One MatMul per name. They share no input, weight or output, so none can be fused."""
    for i, name in enumerate(names):
        x = c.input(f"x{i}", c.random(4, 8))
        c.output(c.op("MatMul", x, c.const(c.random(8, 8)), name=name, out=f"y{i}"))


def linear(c, weight):
    """y = x @ weight, for an 8 x 8 weight."""
    c.output(c.op("MatMul", c.input("x", c.random(4, 8)), weight, out="y"), dims=[4, 8])


def softmax(x, axis):
    e = np.exp(x - x.max(axis, keepdims=True))
    return e / e.sum(axis, keepdims=True)
