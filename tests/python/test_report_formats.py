"""Each profiler's real output gives that profiler's own totals, and a bad file gives its cause."""

import csv
import gzip
import json
import re
import sqlite3
import subprocess
import sys

import command
import numpy as np
import onnxruntime
import pytest
import torch
from reports import PROFILES, TINY, kernym, refusal, report, totals, write_trace

GATHER = "embedding_compute_gather"


def test_nsys_matches_its_own_summary():
    with open(PROFILES / "nsys-node.stats.csv") as file:
        rows = list(csv.DictReader(file))
    summary = {r["Name"]: (int(r["Instances"]), int(r["Total Time (ns)"]) / 1e3) for r in rows}
    read = report(PROFILES / "nsys-node.sqlite")
    assert totals(read) == summary and len(summary) == 16
    assert (read["runs"], read["gpu"]) == (1, "NVIDIA H100 80GB HBM3")
    assert {copy["name"] for copy in read["copies"]} == {"Memcpy HtoD", "Memcpy DtoH"}


def test_hidden_graph_kernels_get_a_note_with_the_flag(tmp_path):
    assert "--cuda-graph-trace=node" in refusal("report", PROFILES / "nsys-hidden.sqlite")

    mixed = tmp_path / "mixed.sqlite"
    mixed.write_bytes((PROFILES / "nsys-node.sqlite").read_bytes())
    with sqlite3.connect(mixed) as database:
        database.execute("CREATE TABLE CUPTI_ACTIVITY_KIND_GRAPH_TRACE AS SELECT 1 AS start")
    assert "--cuda-graph-trace=node" in kernym("report", mixed).stderr

    whole = tmp_path / "graph.csv"
    whole.write_text(re.sub(r"\w+_compute_\w+", "graph", (PROFILES / "ncu-live.csv").read_text()))
    assert "--graph-profiling node" in refusal("report", whole)


def test_ncu_pages_agree():
    raw, base, details = (
        totals(report(PROFILES / f"ncu-{page}.csv")) for page in ["raw", "raw-base", "details"]
    )
    assert raw == base and raw[GATHER] == (1, 2.976) and len(raw) == 16
    assert details == {name: (1, round(time, 2)) for name, (_, time) in raw.items()}
    assert totals(report(PROFILES / "ncu-live.csv"))["layers_1_norm2_compute_layer_norm"] == (
        1,
        3.488,
    )


@pytest.mark.parametrize("page", ["raw", "raw-base", "details", "live"])
@pytest.mark.parametrize(
    "group, decimal, encoding",
    [(".", ",", "utf-8"), ("\u202f", ",", "utf-16"), ("'", ".", "utf-8-sig")],
)
def test_ncu_in_other_locales(page, group, decimal, encoding, tmp_path):
    original, marks = PROFILES / f"ncu-{page}.csv", str.maketrans({",": group, ".": decimal})
    text = re.sub(r'"\d[\d.,]*"', lambda number: number[0].translate(marks), original.read_text())
    (tmp_path / "local").write_text(text, encoding=encoding, newline="\r\n")
    assert totals(report(tmp_path / "local")) == totals(report(original))


def test_ncu_units_and_an_ambiguous_number(tmp_path):
    def table(*times):
        rows = [f'{n},k{n},Duration,{unit},"{time}"' for n, (unit, time) in enumerate(times)]
        header = "ID,Kernel Name,Metric Name,Metric Unit,Metric Value"
        (tmp_path / "ncu.csv").write_text("\n".join([header, *rows]))
        return tmp_path / "ncu.csv"

    read = report(table(("ms", "1.250"), ("usecond", "1,002.5"), ("s", "2"), ("us", "n/a")))
    assert totals(read) == {"k0": (1, 1250), "k1": (1, 1002.5), "k2": (1, 2e6)}
    assert "1 launches have no time" in read["notes"][0]
    assert "--print-units base" in refusal("report", table(("us", "1.250")))
    assert "line 2" in refusal("report", table(("furlong", "3")))


def test_pytorch_on_the_gpu_keeps_a_row_for_each_kernel():
    read = report(PROFILES / "torch.json.gz")
    # From the profiler's own table, whose total is of kernels and fills.
    assert totals(read)["nvjet_sm90_hsh_64x8_64x16_1x4_h_bz_bias_TNT"] == (6, 14.08)
    assert read["total_us"] + read["copies"][0]["total_us"] == pytest.approx(94.143, abs=1e-6)
    assert [layer["foreign"] for layer in read["layers"]] == [True] * 9


def test_pytorch_on_the_cpu_gives_self_times(tmp_path):
    layer, x = torch.nn.Linear(64, 64), torch.ones(8, 64)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
        layer(layer(x).relu())
    profiler.export_chrome_trace(str(tmp_path / "cpu.json"))
    read = totals(report(tmp_path / "cpu.json"))
    for row in filter(lambda row: row.key.startswith("aten::"), profiler.key_averages()):
        assert read[row.key] == (row.count, pytest.approx(row.self_cpu_time_total, abs=0.1))
    assert read["aten::addmm"][0] == 2


def test_chrome_events_that_begin_and_end(tmp_path):
    edges = [("B", "outer", 0), ("B", "inner", 10), ("E", None, 40), ("E", None, 100)]
    events = [
        {"ph": ph, "name": name, "ts": ts, "pid": "p", "tid": "main"} for ph, name, ts in edges
    ]
    (tmp_path / "trace").write_text(json.dumps(events))
    assert totals(report(tmp_path / "trace")) == {"outer": (1, 70), "inner": (1, 30)}


def span(name, start, length, category="kernel", **more):
    return {"ph": "X", "cat": category, "name": name, "ts": start, "dur": length, **more}


def test_odd_events_lose_no_kernel_and_are_counted(tmp_path):
    events = [
        span("a", 0, 100, "KERNEL"),
        {"ph": "B", "cat": "kernel", "name": "b", "ts": 100},
        {"ph": "E", "ts": 400},
        {"ph": "i", "name": "mark", "ts": 0, "args": "__stripped__"},
        span("host", 0, -1, "cpu_op"),
        {"ph": "B", "cat": "kernel", "name": "endless", "ts": 500},
    ]
    (tmp_path / "trace").write_text(json.dumps(events))
    found = report(tmp_path / "trace")
    assert totals(found) == {"a": (1, 100), "b": (1, 300)}
    assert any("left out: 2" in note for note in found["notes"])


def test_a_branch_of_onnx_runtime_is_counted_once(tmp_path):
    nodes = [("before", 0, 5), ("inner", 12, 20), ("inner", 40, 20), ("loop", 10, 55)]
    events = [span(f"{name}_kernel_time", *times, "Node") for name, *times in nodes]
    (tmp_path / "trace").write_text(json.dumps(events))
    expected = {"before": (1, 5), "inner": (2, 40), "loop": (1, 15)}
    assert totals(report(tmp_path / "trace")) == expected


def test_ncu_amid_the_output_of_its_program(tmp_path):
    table = PROFILES / "ncu-details.csv"
    (tmp_path / "log").write_text(f"[INFO] loading\n{table.read_text()}done, in 2 s\n")
    assert totals(report(tmp_path / "log")) == totals(report(table))


def test_other_files_in_a_folder_are_skipped(tmp_path):
    write_trace(tmp_path / "trace.json", [{"a": 1}])
    for name, text in [(".gitkeep", ""), ("run.log", "[INFO] done"), ("sizes.json", "[1, 2]")]:
        (tmp_path / name).write_text(text)
    assert totals(report(tmp_path)) == {"a": (1, 1)}


def test_our_trace_keeps_its_nanoseconds(tmp_path):
    traced = command.kernym_json("trace", TINY, "--runs", "7", "-o", tmp_path / "trace.json")
    read = report(tmp_path / "trace.json")
    assert totals(read) == totals(traced) and read["runs"] == 7
    piped = report("/dev/stdin", input=(tmp_path / "trace.json").read_text())
    assert totals(piped) == totals(traced)


@pytest.mark.parametrize("model", ["minilm", "minilm-hub", "resnet18"], indirect=True)
def test_onnx_runtime_gets_our_layers(model, tmp_path):
    options = onnxruntime.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "ort")
    session = onnxruntime.InferenceSession(model, options)
    is_text = "minilm" in model.stem
    ones = np.ones([1, 128], np.int64) if is_text else np.ones([1, 3, 224, 224], np.float32)
    for _ in range(2):
        session.run(None, {port.name: ones for port in session.get_inputs()})
    profile = session.end_profiling()
    with open(profile) as file:
        events = [event for event in json.load(file) if event["name"].endswith("_kernel_time")]

    read = report(profile, "--model", model)
    assert (read["runs"], read["total_us"]) == (2, sum(event["dur"] for event in events))
    layers = {kernel["symbol"]: kernel["layer"] for kernel in read["kernels"]}
    heavy = set()
    for event in events:
        name, node = event["name"].removesuffix("_kernel_time"), event["args"]
        layer = layers[name]
        if re.search("Conv|Gemm|MatMul|Softmax|Gelu|LayerNorm", node["op_name"]):
            heavy.add(name)
        weight = next(iter(node["input_type_shape"][-2:][0].values()))
        if "Gelu" in node["op_name"]:
            assert layer.endswith("intermediate.dense")
        if "LayerNorm" in node["op_name"]:
            assert layer.endswith("LayerNorm")
        if node["op_name"] == "Conv":
            assert ("downsample" in layer) == (weight[2:] == [1, 1]), layer

    kernym("trace", model, "--runs", "2", "-o", tmp_path / "ours.json")
    diff = command.kernym_json("diff", profile, tmp_path / "ours.json", "--model", model)
    joined = {name for it in diff["changes"] if it["new_symbols"] for name in it["old_symbols"]}
    assert len(joined) > 0.8 * len(layers)
    # The time is in these, but one stall on a busy machine would outweigh them all.
    assert heavy and heavy <= joined


def test_a_folder_shows_each_layer_by_rank(tmp_path):
    for rank, time in [(0, 10), (1, 10), (10, 25)]:
        runs = [{"a_compute_x": time, "b_compute_x": 5, "ncclDevKernel": 30 - time}] * 4
        write_trace(tmp_path / f"{rank}.json", runs, distributedInfo={"rank": rank})
    (tmp_path / "README").write_text("three ranks")
    read = report(tmp_path)
    assert read["ranks"] == [0, 1, 10] and "README" in read["notes"][0]
    by_rank = {layer["layer"]: layer["by_rank_us"] for layer in read["layers"]}
    assert by_rank == {"a": [40, 40, 100], "b": [20, 20, 20], "ncclDevKernel": [80, 80, 20]}
    assert re.search(r"10.0 +10.0 +25.0 +10 \+150% .* a\n", kernym("report", tmp_path).stdout)


@pytest.mark.parametrize(
    "name", ["torch.json.gz", "nsys-node.sqlite", "ncu-details.csv", "ncu-raw-base.csv"]
)
def test_the_format_comes_from_the_content_and_truncation_is_noticed(name, tmp_path):
    data, path = (PROFILES / name).read_bytes(), tmp_path / "profile.txt"
    plain = gzip.decompress(data) if name.endswith(".gz") else data
    for form in [plain, gzip.compress(plain)]:
        path.write_bytes(form)
        assert totals(report(path)) == totals(report(PROFILES / name))
        path.write_bytes(form[:-4])
        assert "cut off" in refusal("report", path)


@pytest.mark.parametrize(
    "content, cause",
    [
        (b"", "empty"),
        (b"some notes\n", "not a profile"),
        (TINY.read_bytes()[:5000], "not a profile"),
        (b'{"kernels": []}', "traceEvents"),
        (b'{"traceEvents": []}', "no kernels"),
        (b'{"traceEvents": [1]}', "not a valid trace"),
        (b'[{"ph": "X", "cat": "kernel", "name": "k", "ts": 0, "dur": -1}]', "dur"),
        (b"==PROF== Connected\n", "--csv"),
        (b"==ERROR== ERR_NVGPUCTRPERM - no permission\n", "NVreg_RestrictProfiling"),
        (b"PERFILE2" + bytes(96), "cut off"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_with_the_cause(content, cause, tmp_path):
    (tmp_path / "bad").write_bytes(content)
    message = refusal("report", tmp_path / "bad")
    assert cause in message and str(tmp_path / "bad") in message


def test_a_million_launches_take_bounded_memory(tmp_path):
    event = '{"ph":"X","cat":"kernel","name":"layer_%d_compute_matmul","ts":%d,"dur":2},\n'
    with open(tmp_path / "long.json", "w") as file:
        file.writelines(["[", *(event % (n % 100, 3 * n) for n in range(1_000_000)), "{}]"])
    # In a small process of its own, since a child's peak starts at its parent's.
    measure = "import os, sys; print(os.wait4(os.spawnv(1, sys.argv[1], sys.argv[1:]), 0)[2][2])"
    words = [sys.executable, "-c", measure, command.KERNYM, "report", tmp_path / "long.json"]
    *table, peak_kb = subprocess.check_output(words, text=True).splitlines()
    assert table[-1].split() == ["2000000.0", "1000000", "200.0", "100.0%", "total"]
    assert int(peak_kb) < 80_000
