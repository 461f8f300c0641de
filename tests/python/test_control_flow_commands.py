"""The commands on a model whose launches are repeated or skipped."""

import numpy as np
import pytest
from command import KERNYM, kernym_json, output_of
from onnx_harness import TARGETS

PROGRAM = """
task is_small(x: f32[n]) -> out { out = max[i](x[i]) < 1.0 }
graph halving(start: f32[4096]) -> y {
    loop t with x = start {
        layer step { half = x / 2 }
    } next x = half until is_small(half)
    if is_small(start) -> y {
        layer small { y = exp(x) }
    } else {
        layer large { y = x + random_uniform(shape = [4096]) }
    }
}
"""

pytestmark = pytest.mark.parametrize("target", TARGETS)


@pytest.fixture
def arguments(tmp_path, target):
    (tmp_path / "halving.kn").write_text(PROGRAM)
    np.savez(tmp_path / "in.npz", start=np.full(4096, 20, np.float32))
    return tmp_path / "halving.kn", "--inputs", tmp_path / "in.npz", "--target", target


def test_a_trace_and_its_report_count_each_launch(arguments, tmp_path, target):
    traced = kernym_json("trace", *arguments, "--runs=4", "-o", tmp_path / "trace.json")
    report = kernym_json("report", tmp_path / "trace.json")
    for kernels in (traced["kernels"], report["kernels"]):
        counts = {kernel["symbol"]: kernel["count"] for kernel in kernels}
        assert counts["step_compute_div"] == 4 * 5
        assert counts["large_compute_random_uniform_add"] == 4
        assert "small_compute_exp" not in counts
    assert traced["launched"].count("step_compute_div") == 5
    waits = {wait["wait"]: wait["count"] for wait in traced["waits"]}
    assert target == "cpu" or waits["the host waited for is_small_compute_out"] == 4 * 5
    assert "step_compute_div (20 launches in 4 runs)" in output_of(
        KERNYM, "trace", *arguments, "--runs=4"
    )


def test_the_other_commands_take_it(arguments, tmp_path):
    assert kernym_json("verify", *arguments, "--seed=3")["first_departure"] is None
    assert kernym_json("bench", *arguments, "--runs=3")["median_us"] > 0
    assert "small_compute_exp" in output_of(KERNYM, "explain", *arguments, "small")

    def result(*options):
        output_of(KERNYM, "run", *arguments, *options, "--outputs", tmp_path / "out.npz")
        return np.load(tmp_path / "out.npz")["y"]

    first = result("--seed=1")
    assert np.array_equal(first, result("--seed=1", "--tune"))
    assert not np.array_equal(first, result("--seed=2"))
