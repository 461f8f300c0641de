"""`bench`, `trace` and `profile` run a decoder's prompt and its steps, and report them apart."""

import json
import shutil

import decoders
import pytest
from onnx_harness import TARGETS
from reports import TINY, kernym, refusal, report

LENGTHS = ["--prompt", "20", "--steps", "3"]
FORMS = ["Concat", "Attention", "GroupQueryAttention", "TensorScatter"]


@pytest.fixture
def path(request, tmp_path):
    is_scatter = request.param == "TensorScatter"
    file = decoders.scattering_model("room") if is_scatter else decoders.model(request.param)
    (tmp_path / "model.onnx").write_bytes(file)
    return tmp_path / "model.onnx"


def phases(*arguments):
    found = json.loads(kernym(*arguments, "--json").stdout)["phases"]
    return {phase["phase"]: phase for phase in found}


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("path", FORMS, indirect=True)
def test_a_trace_has_the_real_lengths_in_two_phases(path, target):
    saved = path.with_name("trace.json")
    found = phases("trace", path, *LENGTHS, "--runs", "2", "--target", target, "-o", saved)
    assert {name: it["runs"] for name, it in found.items()} == {"prompt": 2, "decode": 6}
    for phase in found.values():
        assert {kernel["count"] for kernel in phase["kernels"]} == {phase["runs"]}
        assert sum(symbol.count("append") for symbol in phase["launched"]) == 2
    assert [(it["phase"], it["runs"]) for it in report(saved)["phases"]] == [
        ("prompt", 2),
        ("decode", 6),
    ]
    workloads = json.loads(saved.read_text())["workloads"]
    written = {tuple(it["writes"][0]["shape"]) for it in workloads if "attention" in it["schedule"]}
    assert {20 in shape for shape in written} == {True, False}


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("path", ["GroupQueryAttention"], indirect=True)
def test_bench_counts_the_tokens_of_the_whole_batch(path, target):
    found = phases("bench", path, *LENGTHS, "--runs", "4", "--dim", "batch=5", "--target", target)
    for name, runs, tokens in [("prompt", 4, 100), ("decode", 12, 5)]:
        assert found[name]["runs"] == runs
        assert found[name]["tokens_per_s"] * found[name]["median_us"] == pytest.approx(tokens * 1e6)


@pytest.mark.skipif(not shutil.which("perf"), reason="no perf")
@pytest.mark.parametrize("path", ["Attention"], indirect=True)
def test_profile_keeps_a_file_for_each_phase(path):
    options = ["--with", "perf", "--prompt", "200", "--steps", "50", "--runs", "50"]
    found = phases("profile", path, *options, "-o", path.parent)
    assert list(found) == ["prompt", "decode"]
    assert all(any("attention" in k["symbol"] for k in it["kernels"]) for it in found.values())
    kernym("profile", path, *options, "-o", path.parent, "--phase", "decode")
    assert {it.name for it in path.parent.glob("*.perf.data")} == {
        "model.prompt.perf.data",
        "model.decode.perf.data",
        "model-2.decode.perf.data",
    }


def test_what_cannot_generate_is_refused(tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(decoders.scattering_model(22))
    assert "the cache is full: it has 22 of its 22" in refusal("bench", path, *LENGTHS)
    assert "the model has no cache" in refusal("bench", TINY, *LENGTHS)
    assert "--steps" in refusal("bench", path, "--prompt", "4")
    assert "cannot take 20 tokens after 0" in refusal("bench", path, *LENGTHS, "--dim", "new=1")
