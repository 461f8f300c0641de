"""Each launch in a trace counts the work of its own model and shape."""

from concurrent.futures import ThreadPoolExecutor

import command
import kernym
import numpy as np
import pytest

MATMUL = "task mul(a: f32[m, k], b: f32[k, n]) -> c { c[i, j] = sum[p](a[i, p] * b[p, j]) }"


@pytest.mark.parametrize("threads", [1, 3])
def test_one_symbol_at_several_shapes_and_from_several_models(device, threads, tmp_path):
    first, second = (kernym.compile(MATMUL, target=device, threads=1) for _ in range(2))
    # The depth changes the work, and need not change the grid.
    calls = [(first, 16)] * 30 + [(first, 24)] * 20 + [(second, 32)] * 10

    def call(model, depth):
        model(np.ones([8, depth], np.float32), np.ones([depth, 8], np.float32))

    for model, depth in dict.fromkeys(calls):
        call(model, depth)
    with kernym.trace(tmp_path / "trace.json") as trace, ThreadPoolExecutor(threads) as pool:
        list(pool.map(lambda it: call(*it), calls[::2] + calls[1::2]))

    read = command.kernym_json("report", tmp_path / "trace.json")
    (kernel,) = read["kernels"]
    counts = {size["flops"]: size["count"] for size in kernel["sizes"]}
    assert counts == {2 * 8 * 8 * depth: count for depth, count in [(16, 30), (24, 20), (32, 10)]}
    assert kernel["flops"] == round(sum(flops * n for flops, n in counts.items()) / read["runs"])
    assert "3 sizes" in trace.table() and "not the run" not in trace.html()
