"""Other people's profilers show exactly the symbols of `kernym names`."""

import csv
import glob
import io
import shutil
import subprocess

import command
import pytest

CUDA = ["--target", "cuda", "--precision", "f16"]

two_models = pytest.mark.parametrize("model", ["minilm", "resnet50"], indirect=True)


def find(program):
    inside_ncu = glob.glob(f"/opt/nvidia/nsight-compute/*/host/target-linux-x64/{program}")
    return shutil.which(program) or max(inside_ncu, default=None) or pytest.skip(f"no {program}")


def rows(text, first_column):
    return list(csv.DictReader(io.StringIO(text[text.index(first_column) :])))


@pytest.mark.gpu
@two_models
def test_ncu(model):
    ncu = [find("ncu"), "--clock-control", "none", "--csv", "--metrics", "gpu__time_duration.sum"]
    report = command.output_of(*ncu, command.KERNYM, "run", model, *CUDA)
    assert [row["Kernel Name"] for row in rows(report, '"ID"')] == command.symbols(model, *CUDA)


@pytest.mark.gpu
@two_models
def test_nsys(model, tmp_path):
    nsys, profile = find("nsys"), tmp_path / "run.nsys-rep"
    flags = ["-t", "cuda", "--cuda-graph-trace=node", "-s", "none", "--cpuctxsw=none"]
    command.output_of(nsys, "profile", *flags, "-o", profile, command.KERNYM, "run", model, *CUDA)
    report = command.output_of(nsys, "stats", "-r", "cuda_gpu_kern_sum", "-f", "csv", profile)
    launches = {row["Name"]: row["Instances"] for row in rows(report, "Time (%)")}
    assert launches == dict.fromkeys(command.symbols(model, *CUDA), "1")


@pytest.mark.gpu
@two_models
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
def test_compute_sanitizer(model, tool):
    sanitizer = [find("compute-sanitizer"), "--tool", tool, "--error-exitcode", "9"]
    sizes = ["--dim", "batch=3", "--dim", "seq=37"] if model.stem == "minilm" else []
    report = command.output_of(*sanitizer, command.KERNYM, "run", model, *CUDA, *sizes)
    assert "0 errors" in report


@two_models
def test_perf(model, tmp_path):
    perf, profile = find("perf"), tmp_path / "perf.data"
    record = [perf, "record", "-N", "-e", "cpu-clock:u", "-o", profile]
    if subprocess.run([*record, "true"], capture_output=True).returncode:
        pytest.skip("perf may not record here")
    kernels = command.kernym_json("trace", model, "--threads", "1")["kernels"]
    command.output_of(*record, command.KERNYM, "bench", model, "--threads", "1", "--runs", "100")
    report = command.output_of(perf, "report", "-i", profile, "-F", "sample,sym", "--stdio")
    lines = [line.split(maxsplit=2) for line in report.splitlines() if "[.]" in line]
    samples = [(name.strip(), int(count)) for count, _, name in lines]

    total_us = sum(kernel["median_us"] for kernel in kernels)
    large = {kernel["symbol"] for kernel in kernels if kernel["median_us"] > total_us / 100}
    assert large and large <= dict(samples).keys()
    ours = {kernel["symbol"] for kernel in kernels}
    share = sum(n for name, n in samples if name in ours) / sum(n for _, n in samples)
    print(f"{model.stem}: {share:.1%} of all samples, loading included, are in kernels")
    assert share >= 0.95
