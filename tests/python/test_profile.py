"""`profile` with perf, with mocks of NVIDIA's profilers, and on a GPU with the real ones."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys

import command
import pytest
from reports import PROFILES, TINY, kernym, refusal, report, totals

F16 = ["--precision", "f16"]

# The mock logs its arguments and writes a file with the real profiler's magic number. When it is
# asked to convert that file, it gives a recorded profile.
MOCK_PROFILER = """#!{python}
import json, shutil, sys
words = sys.argv[1:]
after = lambda flag: words[words.index(flag) + 1]
if "export" in words:
    shutil.copy({profiles!r} + "/nsys-node.sqlite", after("--output"))
elif "--import" in words:
    print(open({profiles!r} + "/ncu-raw-base.csv").read())
else:
    json.dump(sys.argv, open("called.json", "w"))
    {record}
"""
MAGIC = {"nsys": b"NVIDIA Tegra Profiler Report 1.", "ncu": b"NVR\0"}


def mock_profiler(folder, tool, record=None):
    record = record or f"open(after('-o').replace('%%', '%'), 'wb').write({MAGIC[tool]})"
    program = folder / f"mock {tool}"
    program.write_text(
        MOCK_PROFILER.format(python=sys.executable, profiles=str(PROFILES), record=record)
    )
    program.chmod(0o755)
    return {"env": {tool.upper(): str(program)}, "cwd": folder}


def profile(tool, *arguments, **options):
    """The report, and the command that was printed."""
    result = kernym("profile", TINY, "--with", tool, "--json", *arguments, **options)
    return json.loads(result.stdout), shlex.split(re.search(r"^\$ (.*)", result.stderr, re.M)[1])


def test_nsys_gets_its_flags_and_keeps_its_file(tmp_path):
    options = mock_profiler(tmp_path, "nsys")
    read, printed = profile("nsys", *F16, "--dim", "tokens=128", "--", "--stats=true", **options)
    assert printed == json.loads((tmp_path / "called.json").read_text())
    flags, program = printed[: printed.index("replay")], printed[printed.index("replay") :]
    assert {"--cuda-graph-trace=node", "--capture-range=cudaProfilerApi", "--stats=true"} < {*flags}
    assert {str(TINY), "--target=cuda", "--precision=f16", "--dim=tokens=128"} < {*program}
    assert totals(read) == totals(report(PROFILES / "nsys-node.sqlite"))

    profile("nsys", **options)
    kept = {path.name for path in tmp_path.glob("*.nsys-rep")}
    assert kept == {"tiny_encoder.nsys-rep", "tiny_encoder-2.nsys-rep"}


def test_ncu_is_given_symbols_and_never_the_pattern(tmp_path):
    options, name = mock_profiler(tmp_path, "ncu"), "-50%h $(x) 'a'"
    read, printed = profile("ncu", "--layer", "layers.*.mlp", f"--output={name}", **options)
    assert printed == json.loads((tmp_path / "called.json").read_text())
    assert (tmp_path / f"{name}.ncu-rep").exists() and f"./{name}.ncu-rep".replace(
        "%", "%%"
    ) in printed
    pattern = printed[printed.index("-k") + 1].removeprefix("regex:")
    picked = {name for name in command.symbols(TINY) if re.search(pattern, name)}
    assert (
        picked == totals(read).keys() == {name for name in command.symbols(TINY) if "mlp" in name}
    )
    assert "matches `.+`" in refusal("profile", TINY, "--with", "ncu", "--layer", ".+", **options)


@pytest.mark.parametrize(
    "tool, record, remedy",
    [
        ("ncu", "sys.exit('==ERROR== ERR_NVGPUCTRPERM')", "NVreg_RestrictProfilingToAdminUsers=0"),
        ("nsys", "print('Generated: run.qdstrm')", "install libdw1"),
        ("perf", "sys.exit('perf_event_paranoid setting is 4')", "sysctl"),
    ],
)
def test_a_failure_gets_its_remedy(tool, record, remedy, tmp_path):
    options = mock_profiler(tmp_path, tool, record)
    assert remedy in refusal("profile", TINY, "--with", tool, "--runs", 1, **options)


def test_an_earlier_profile_is_replaced_only_by_a_complete_one(tmp_path):
    kept = tmp_path / "run.nsys-rep"
    kept.write_text("earlier")
    failing = mock_profiler(tmp_path, "nsys", "open(after('-o'), 'w'); sys.exit(1)")
    refusal("profile", TINY, "--with", "nsys", "-o", kept, **failing)
    assert kept.read_text() == "earlier"
    profile("nsys", "-o", kept, **mock_profiler(tmp_path, "nsys"))
    assert kept.read_bytes() == MAGIC["nsys"] and not list(tmp_path.glob(".tmp*"))


def test_a_missing_profiler_and_a_wrong_target(tmp_path):
    missing = {"NSYS": str(tmp_path / "nsys")}
    assert "$NSYS" in refusal("profile", TINY, "--with", "nsys", env=missing)
    options = mock_profiler(tmp_path, "ncu")
    assert "--with perf" in refusal("profile", TINY, "--with", "ncu", "--target", "cpu", **options)


def test_perf_matches_its_own_report_and_leaves_out_the_warm_up(tmp_path):
    probe = ["perf", "record", "-N", "-e", "cpu-clock:u", "-o", tmp_path / "probe", "true"]
    if not shutil.which("perf") or subprocess.run(probe, capture_output=True).returncode:
        pytest.skip("perf may not record here")
    data = tmp_path / "tiny_encoder.perf.data"
    options = {"env": {"TMPDIR": str(tmp_path)}}
    read, printed = profile("perf", "--threads", 1, "--runs", 500, "-o", tmp_path, **options)
    assert read["runs"] == 500
    # The samples name their artifact, so other sizes for the model change no figure.
    other = report(data, "--model", TINY, "--dim", "batch=7")
    rates = [[kernel.get("flops_per_s") for kernel in it["kernels"]] for it in (read, other)]
    assert rates[0] == rates[1] and any(rates[0])

    own = command.output_of("perf", "report", "-i", data, "-F", "sample,period,sym", "--stdio")
    rows = re.findall(r"^ +(\d+) +(\d+) +\[.\] (\S+)", own, re.M)
    assert read["total_us"] == pytest.approx(sum(int(period) for _, period, _ in rows) / 1e3)
    ours = {name: (int(n), int(period) / 1e3) for n, period, name in rows if "_compute_" in name}
    assert len(ours) > 4 and ours.items() <= totals(read).items()
    # Loading the model would show the dynamic linker, the importer and the hash of its files.
    assert not re.search("_dl_|import|blake3", own)

    assert sorted(os.listdir(tmp_path)) == ["probe", data.name]
    data.unlink()
    command.output_of(*printed)
    assert totals(report(data)).keys() & ours.keys()


def assert_the_model_fits(path, read):
    """The profiler's grids are the plan's, at the run's sizes and at no others."""
    for batch in [1, 8]:
        again = report(path, "--model", TINY, *F16, f"--dim=batch={batch}", "--dim=tokens=128")
        flops = [kernel["flops"] if batch == 1 else None for kernel in read["kernels"]]
        assert [kernel.get("flops") for kernel in again["kernels"]] == flops, again["notes"]


@pytest.mark.gpu
def test_nsys_on_the_gpu(tmp_path):
    read, _ = profile("nsys", *F16, "--runs", 7, cwd=tmp_path)
    counts = {name: count for name, (count, _) in totals(read).items()}
    assert counts == dict.fromkeys(command.symbols(TINY, "--target", "cuda", *F16), 7), read
    assert totals(report(tmp_path / "tiny_encoder.nsys-rep")) == totals(read)
    assert all(0 < layer["roofline_share"] < 1 for layer in read["layers"]), read
    assert_the_model_fits(tmp_path / "tiny_encoder.nsys-rep", read)


@pytest.mark.gpu
def test_nsys_can_see_the_real_run(tmp_path):
    serial, real = (profile("nsys", *F16, *it, cwd=tmp_path)[0] for it in ([], ["--real-run"]))
    assert totals(real).keys() == totals(serial).keys() and serial["is_real_run"] is False
    # Earlier GPUs have no early starts.
    assert real["is_real_run"] or not re.search("H[12]00", real["gpu"])


@pytest.mark.gpu
def test_ncu_on_the_gpu(tmp_path):
    read, _ = profile("ncu", *F16, "--layer", "layers.1.mlp", "-o", "100%", cwd=tmp_path)
    counts = {name: count for name, (count, _) in totals(read).items()}
    expected = [name for name in command.symbols(TINY, "--target", "cuda") if "1_mlp" in name]
    assert counts == dict.fromkeys(expected, 1), read
    assert totals(report(tmp_path / "100%.ncu-rep")) == totals(read)
    assert_the_model_fits(tmp_path / "100%.ncu-rep", read)


@pytest.mark.gpu
def test_the_roofline_and_diff_on_the_gpu(tmp_path):
    traces = [tmp_path / f"{number}.json" for number in range(3)]
    for trace, tokens in zip(traces, [32, 32, 128], strict=True):
        options = ["--target", "cuda", "--dim", "batch=64", "--dim", f"tokens={tokens}"]
        kernym("trace", TINY, *options, "--runs", 30, "-o", trace)
    assert "\n0 slower, 0 faster" in kernym("diff", traces[0], traces[1]).stdout
    # Some of these tiny kernels take either of two times, which leaves their own gates undecided.
    kernym("diff", traces[0], traces[1], "--all", "--depth", 2, "--fail-above", 10)
    kernym("diff", traces[0], traces[2], "--all", "--fail-above", 10, status=1)

    roofs = {}
    for precision in ["f32", "tf32", "f16", "bf16"]:
        kernym("trace", TINY, "--target", "cuda", "--precision", precision, "-o", traces[0])
        result = kernym("report", traces[0], "--model", TINY, "--json")
        roofs[precision] = json.loads(result.stdout)["roofline"]
        assert roofs[precision], result.stderr
    print(roofs)
    flops = {precision: roof["flops_per_s"] for precision, roof in roofs.items()}
    # Every GPU from sm_80 on lies between these.
    assert 1e12 < flops["f32"] < flops["f16"] < 5e15 and flops["tf32"] < flops["bf16"], roofs
    assert 5e10 < roofs["f32"]["bytes_per_s"] < 2e13, roofs
    if re.search("H[12]00", roofs["f16"]["origin"]):
        # wgmma gives 15 times the rate of f32 on halves, and mma.sync only 10 times.
        assert all(roofs[it]["origin"].endswith("wgmma") for it in ["tf32", "f16", "bf16"]), roofs
        assert min(flops["f16"], flops["bf16"], 2 * flops["tf32"]) > 12 * flops["f32"], roofs
