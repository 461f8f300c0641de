"""The wheel as others meet it: its command, its pytest plugin, its types, and under torchrun."""

import json
import os
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import command
import pytest

ENCODER = command.ROOT / "examples" / "tiny_encoder.onnx"


def python(*arguments, folder=None):
    words = [sys.executable, *arguments]
    return subprocess.run(words, cwd=folder, capture_output=True, text=True)


@pytest.fixture(scope="module")
def wheel():
    return os.environ.get("KERNYM_TEST_WHEEL") or pytest.skip("scripts/test names the wheel")


def test_it_traces_in_a_clean_environment_with_nothing_else_on_the_path(wheel, tmp_path):
    venv.create(tmp_path / "env")
    programs = tmp_path / "env" / "bin"
    command.output_of("uv", "pip", "install", "-q", "-p", programs / "python", wheel)

    def output(*words):
        bare = {"PATH": str(programs), "HOME": str(tmp_path)}
        return subprocess.check_output(words, env=bare, cwd=tmp_path, text=True)

    symbols = command.symbols(ENCODER)
    assert json.loads(output("kernym", "trace", ENCODER, "--json"))["launched"] == symbols
    script = """if True:
        import kernym
        with kernym.trace() as trace:
            kernym.compile("task twice(x: f32[n]) -> y { y[i] = 2 * x[i] }")([1.0, 2.0])
        print(trace.names, "LLVM" in open("/proc/self/maps").read())"""
    assert output("python", "-c", script) == "['twice_compute_y'] False\n"


def test_the_wheel_is_abi3_and_typed_and_holds_the_compiler_once(wheel):
    files = {entry.filename: entry.file_size for entry in zipfile.ZipFile(wheel).infolist()}
    assert "-cp310-abi3-manylinux" in wheel and "kernym/py.typed" in files
    assert [name for name, size in files.items() if size > 5 << 20] == ["kernym/_native.abi3.so"]


def test_the_wheel_has_the_notices_of_what_it_holds(wheel):
    archive = zipfile.ZipFile(wheel)
    (name,) = [name for name in archive.namelist() if name.endswith("LICENSE-THIRD-PARTY")]
    titles = {line.partition(" ")[0] for line in archive.read(name).decode().splitlines()}
    assert {"LLVM", "libffi", "egg", "pyo3"} <= titles
    assert "insta" not in titles


def test_the_stub_describes_the_extension_module(tmp_path):
    result = python("-m", "mypy.stubtest", "kernym._native", folder=tmp_path)
    assert result.returncode == 0, result.stdout + result.stderr


def test_the_command_keeps_its_exit_statuses(tmp_path):
    (tmp_path / "old.names").write_text("gone_compute_add\n")
    checks = [[], ["--check", tmp_path / "old.names"], ["--dim", "nothing=1"], ["--colour"]]
    statuses = [python("-m", "kernym", "names", ENCODER, *more).returncode for more in checks]
    assert statuses == [0, 1, 2, 2]


def test_the_cuda_extras_cupti_is_found_beside_the_package(wheel, tmp_path):
    venv.create(tmp_path)
    command.output_of("uv", "pip", "install", "-q", "-p", tmp_path, f"{wheel}[cuda]")
    doctor = [tmp_path / "bin" / "kernym", "doctor", "--json"]
    findings = json.loads(subprocess.check_output(doctor, env={"HOME": tmp_path}))["findings"]
    (cupti,) = [finding for finding in findings if finding["name"] == "CUPTI"]
    assert cupti["remedy"] is None
    if not Path("/dev/nvidiactl").exists():
        assert Path(cupti["found"]).is_relative_to(tmp_path)


@pytest.mark.gpu
def test_doctor_finds_the_gpu_and_its_tools():
    result = python("-m", "kernym", "doctor", "--json")
    found = {finding["name"]: finding["found"] for finding in json.loads(result.stdout)["findings"]}
    assert all(found[name] for name in ("driver", "GPU", "CUPTI", "nsys", "ncu")), result.stdout
    assert found["GPU"].split(",")[0] in command.output_of("nvidia-smi", "-L")


USERS_TEST = """
import kernym

def test_names(kernym_snapshot):
    model = kernym.compile("task twice(x: f32[n]) -> NODE { NODE[i] = 2 * x[i] }")
    kernym_snapshot(model)
    with kernym.trace() as trace:
        model([1.0]), model([2.0])
    kernym_snapshot(trace, "launched")
"""


def test_the_snapshot_fixture_fails_until_it_is_updated(tmp_path):
    def run(node, *flags):
        (tmp_path / "test_mine.py").write_text(USERS_TEST.replace("NODE", node))
        result = python("-B", "-m", "pytest", *flags, folder=tmp_path)
        return result.returncode, result.stdout

    status, said = run("y")
    assert status == 1 and "pytest --kernym-update makes it" in said
    assert run("y", "--kernym-update")[0] == run("y")[0] == 0
    status, said = run("z")
    assert status == 1 and "renamed  twice_compute_y" in said and "to twice_compute_z" in said
    stored = {path.name: path.read_text() for path in tmp_path.glob("snapshots/test_mine/*")}
    names = ["test_names.names", "test_names-launched.names"]
    assert stored == dict.fromkeys(names, "twice_compute_y\n")


def test_two_workers_share_a_cache_and_their_traces_are_read_by_rank(tmp_path, monkeypatch):
    from hta.trace_analysis import TraceAnalysis

    monkeypatch.setenv("KERNYM_CACHE_DIR", str(tmp_path / "cache"))
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    example = command.ROOT / "examples" / "workers.py"
    result = python(*torchrun, "--nproc-per-node=2", example, folder=tmp_path)
    assert result.returncode == 0, result.stdout + result.stderr
    traces = tmp_path / "traces"
    assert sorted(os.listdir(traces)) == ["rank-0.json", "rank-1.json"]
    assert len(os.listdir(tmp_path / "cache" / "artifacts")) == 1

    symbols = {"m0_compute_matmul_add_gelu", "m2_compute_matmul_add"}
    _, kernels = TraceAnalysis(trace_dir=str(traces)).get_gpu_kernel_breakdown(visualize=False)
    assert [set(kernels[kernels["rank"] == rank]["name"]) for rank in (0, 1)] == [symbols] * 2
    report = command.kernym_json("report", traces)
    assert report["ranks"] == [0, 1] and len(report["layers"]) == 2
    assert all(min(layer["by_rank_us"]) > 0 for layer in report["layers"])
