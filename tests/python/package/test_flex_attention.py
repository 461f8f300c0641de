"""FlexAttention, whose subgraphs may read the model's other values."""

import kernym
import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose


def model(dtype: str, modifier: str) -> onnx.ModelProto:
    return onnx.parser.parse_model(f"""
        <ir_version: 13, opset_import: ["" : 26, "ai.onnx.preview" : 1]>
        flex ({dtype}[1,4,n,16] q, {dtype}[1,2,m,16] k, {dtype}[1,2,m,16] v, float[m] bias)
            => ({dtype}[1,4,n,16] y) {{
            y = ai.onnx.preview.FlexAttention (q, k, v) <
                score_mod = modify (float[a,b,c,d] q) => (float[a,b,c,d] out) {{ {modifier} }}
            >
        }}""")


@pytest.mark.parametrize(("dtype", "tolerance"), [("float", 1e-4), ("float16", 2e-3)])
def test_modified_scores_stay_in_one_kernel_at_any_length(dtype: str, tolerance: float) -> None:
    flex = kernym.compile(model(dtype, "capped = Tanh (q)\n out = Add (capped, bias)"))
    rng, stored = np.random.default_rng(0), np.float32 if dtype == "float" else np.float16
    for queries, keys in [(5, 37), (19, 3)]:
        q = rng.normal(size=(1, 4, queries, 16)).astype(stored)
        k, v = rng.normal(size=(2, 1, 2, keys, 16)).astype(stored)
        bias = rng.normal(size=keys).astype(np.float32)
        powers = np.exp(np.tanh(q.astype(float) @ k.repeat(2, 1).swapaxes(2, 3) / 4) + bias)
        expected = powers / powers.sum(-1, keepdims=True) @ v.repeat(2, 1)
        got = flex(q, k, v, bias)
        assert got.dtype == stored
        assert_allclose(got, expected, 0, tolerance * np.abs(expected).max())
    assert [name.partition("_compute_")[2] for name in flex.names] == ["attention"]


def test_a_subgraph_must_keep_the_shape() -> None:
    with pytest.raises(kernym.Error, match="`score_mod`: its output must be f32"):
        kernym.compile(model("float", "out = ReduceSum (q)"))
