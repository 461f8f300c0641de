"""Other libraries' kernels get the layer of the ranges that they were launched in."""

import csv
import gzip
import json
import shutil
import sqlite3

import command
import pytest
from reports import (
    PROFILES,
    host_event,
    kernym,
    launched,
    report,
    totals,
    training_step,
    write_events,
    write_trace,
)

NODE = "autograd::engine::evaluate_function: MmBackward0"


def times(read, key="total_us"):
    return {layer["layer"]: layer[key] for layer in read["layers"]}


def numbered(name, start, length, number, thread=1):
    return host_event(name, start, length, thread=thread, **{"Sequence number": number})


def test_a_training_step_by_layer_and_by_pass(tmp_path):
    read = report(trace := training_step(tmp_path / "step.json"))
    others = {"(collectives)": 7, "(optimizer)": 5, "(no layer)": 1}
    assert times(read) == {"blocks.1": 92, "blocks.0": 30, **others}
    assert times(read, "backward_us") == {
        "blocks.1": 62,
        "blocks.0": 20,
        **dict.fromkeys(others, 0),
    }
    assert list(times(read, "kind").values())[1:] == [
        "layer",
        "collectives",
        "optimizer",
        "unplaced",
    ]
    assert totals(read)["gemm"] == (4, 120) and read["total_us"] == 135
    assert times(report(trace, "--fold", "--layer", "blocks")) == {"blocks.*": 122}
    assert "in 2 layers, and slowest in blocks.1" in kernym("report", trace, "--by=kernel").stdout


def test_a_real_gpu_trace_agrees_with_kinetos_own_links(tmp_path):
    """Kineto also links a kernel to its operator by `External id`, which kernym does not read."""
    with gzip.open(PROFILES / "torch.json.gz") as file:
        events = json.load(file)["traceEvents"]
    operators = [event for event in events if event["cat"] == "cpu_op"]
    linears = [event for event in operators if event["name"] == "aten::linear"]
    starts = {event["args"]["External id"]: event["ts"] for event in operators}
    expected = {}
    for kernel in (event for event in events if event["cat"] == "kernel"):
        start = starts[kernel["args"]["External id"]]
        inside = [n for n, it in enumerate(linears) if it["ts"] <= start < it["ts"] + it["dur"]]
        layer = f"linear.{inside[0] % 4}" if inside else "(no layer)"
        expected[layer] = expected.get(layer, 0) + kernel["dur"]
    for number, linear in enumerate(linears):
        name = f"module: linear.{number % 4}"
        events.append({**linear, "cat": "user_annotation", "name": name, "args": {}})
    read = report(write_events(tmp_path / "ranges.json", events))
    assert times(read) == pytest.approx(expected) and len(expected) == 5
    assert totals(read) == totals(report(PROFILES / "torch.json.gz"))


def test_kinetos_modules_nest_and_a_recomputed_one_keeps_its_path(tmp_path):
    def module(name, start, length, thread=1):
        return host_event(f"nn.Module: {name}", start, length, "python_function", thread)

    events = [
        *[module("Net_0", 0, 50), module("Linear_0", 10, 9), module("Linear_1", 30, 9)],
        *[numbered("aten::mm", 11, 5, 0), *launched("gemm", 12, 1)],
        *[numbered("aten::mm", 31, 5, 1), *launched("gemm", 32, 2)],
        # The backward thread counts from zero too, and its operator is the latest with number 0.
        *[numbered(NODE, 60, 19, 1, thread=2), *launched("gemm", 75, 4, thread=2)],
        *[module("Linear_1", 61, 9, thread=2), numbered("aten::mm", 62, 5, 0, thread=2)],
        *launched("gemm", 63, 8, thread=2),
        *[numbered(NODE, 80, 9, 0, thread=2), *launched("gemm", 82, 16, thread=2)],
    ]
    read = report(trace := write_events(tmp_path / "trace.json", events))
    assert times(read) == {"Net_0.Linear_0": 17, "Net_0.Linear_1": 14}
    assert times(read, "forward_us") == {"Net_0.Linear_0": 1, "Net_0.Linear_1": 2}
    assert times(report(trace, "--fold")) == {"Net_*.Linear_*": 31}


@pytest.mark.parametrize(
    "ranges, layer",
    [
        (["block", "attention"], "block.attention"),
        (["step", "encoder", "encoder.0"], "step.encoder.0"),
        (["step", "module: encoder.0", "scores"], "encoder.0"),
        (["DistributedDataParallel.forward", "head", "FSDP::pre_forward"], "head"),
        (["Optimizer.step#LBFGS.step", "module: head"], "head"),
        (["module: head", "nccl:all_gather"], "(collectives)"),
    ],
)
def test_the_users_own_ranges(ranges, layer, tmp_path):
    events = [host_event(it, at, 40 - 2 * at, "user_annotation") for at, it in enumerate(ranges)]
    events += [host_event("module: other", 50, 9, "user_annotation"), *launched("k", 52, 1)]
    read = report(write_events(tmp_path / "trace.json", [*events, *launched("k", 20, 3)]))
    assert times(read) == {layer: 3, "other": 1}


def test_one_range_around_everything_leaves_the_kernels_their_rows(tmp_path):
    events = [host_event("inference", 0, 50, "user_annotation"), *launched("a", 5, 1)]
    read = report(write_events(tmp_path / "trace.json", [*events, *launched("b", 9, 2)]))
    assert times(read) == {"b": 2, "a": 1}
    assert "kernym.annotate" in kernym("report", PROFILES / "torch.json.gz").stdout


def test_our_symbols_keep_their_layers_and_a_replayed_graph_is_noted(tmp_path):
    events = [host_event("module: model", 0, 50, "user_annotation"), *launched("a_compute_x", 5, 1)]
    events += launched("gemm", 9, 2, call="cudaGraphLaunch")
    _, without_call = launched("gemm", 20, 4)
    read = report(write_events(tmp_path / "trace.json", [*events, without_call]))
    assert times(read) == {"model": 2, "a": 1, "(no layer)": 4}
    assert "match no capture" in read["notes"][0] and "lacks their calls" in read["notes"][1]


def capture(start, layers):
    """A graph's capture, with a launch in each of `layers`. Those launches run no kernel."""
    events = [host_event("cudaStreamBeginCapture", start, 1, "cuda_runtime")]
    for at, layer in enumerate(layers, start // 10 + 1):
        events.append(host_event(f"module: {layer}", 10 * at, 9, "user_annotation"))
        events.append(host_event("cudaLaunchKernel", 10 * at + 1, 5, "cuda_runtime"))
        events.append(host_event("cuLaunchKernel", 10 * at + 2, 1, "cuda_driver"))
    return [*events, host_event("cudaStreamEndCapture", start + 99, 1, "cuda_runtime")]


@pytest.mark.parametrize(
    "second, streams, expected",
    [
        (["up", "down"], [7, 7], {"up": 2, "down": 10}),
        (["up", "act", "down"], [7, 7], {"up": 2, "down": 10}),
        (["head", "down"], [7, 7], {"step": 12}),
        (["up", "down"], [7, 8], {"step": 12}),
    ],
)
def test_a_replayed_kernel_keeps_its_layer_if_the_capture_is_beyond_doubt(
    second, streams, expected, tmp_path
):
    events = [*capture(0, ["up", "down"]), *capture(200, second)]
    events.append(host_event("module: step", 400, 200, "user_annotation"))
    for at in [410, 510]:
        call, kernel = launched("gemm", at, 1, call="cudaGraphLaunch")
        first, last = ({**kernel, "args": {"correlation": at, "stream": it}} for it in streams)
        events += [call, {**last, "ts": kernel["ts"] + 1, "dur": 5}, first]
    read = report(write_events(tmp_path / "trace.json", events))
    assert times(read) == expected and bool(read["notes"]) == ("step" in expected)


def test_nvtx_ranges_are_kept_apart_by_process(tmp_path):
    export = shutil.copy(PROFILES / "nsys-node.sqlite", tmp_path / "export")
    ranges = [
        (1, 0, 9, "module: up"),
        (1, 1, 8, "aten::mm, seq = 7, op_id = 1"),
        (1, 20, 29, f"{NODE}, seq = 7, op_id = 2"),
        (2, 0, 9, "module: down, op_id = 1"),
        (2, 20, 29, "backward: down"),
    ]
    with sqlite3.connect(export) as database:
        database.executescript("""
            DELETE FROM CUPTI_ACTIVITY_KIND_KERNEL;
            INSERT INTO StringIds VALUES (900, 'cudaLaunchKernel_v7000'), (901, 'gemm');
            CREATE TABLE NVTX_EVENTS (globalTid, start, end, text, eventType DEFAULT 59, textId);
            CREATE TABLE k
                (start, end, correlationId, globalPid, demangledName, deviceId, streamId);
            DROP TABLE CUPTI_ACTIVITY_KIND_KERNEL;
            ALTER TABLE k RENAME TO CUPTI_ACTIVITY_KIND_KERNEL;
        """)
        for process, *rest in ranges:
            values = (process << 24 | 5, *rest)
            database.execute("INSERT INTO NVTX_EVENTS VALUES (?, ?, ?, ?, 59, NULL)", values)
        for process, at, us in [(1, 2, 1), (1, 22, 2), (2, 2, 4), (2, 22, 8)]:
            call = (at, at + 1, process << 24 | 5, at)
            kernel = (1000, 1000 + 1000 * us, at, process << 24, process)
            table = "INSERT INTO CUPTI_ACTIVITY_KIND_"
            database.execute(table + "RUNTIME VALUES (?, ?, 0, ?, ?, 900, 0, NULL)", call)
            database.execute(table + "KERNEL VALUES (?, ?, ?, ?, 901, ?, 7)", kernel)
    read = report(export)
    assert times(read, "forward_us") == {"down": 4, "up": 1}
    assert times(read, "backward_us") == {"down": 8, "up": 2}


def test_a_folder_keeps_the_time_of_a_file_with_no_ranges(tmp_path):
    training_step(tmp_path / "b.json")
    for name in ["a", "c"]:
        write_trace(tmp_path / f"{name}.json", [{"gemm": 100}])
    assert times(report(tmp_path))["(no layer)"] == 201


def test_a_diff_is_by_layer_if_both_sides_have_layers(tmp_path):
    old, new = (training_step(tmp_path / f"{time}.json", time) for time in [20, 45])

    def changed(old):
        changes = command.kernym_json("diff", old, new)["changes"]
        return {row["name"]: row["delta_us"] for row in changes if row["verdict"] == "slower"}

    assert changed(old) == {"blocks.0 (backward)": 25}
    assert changed(write_trace(tmp_path / "bare.json", [{"gemm": 120}])) == {"gemm": 25}


def test_a_short_launch_and_a_small_grid_are_named_as_limits(tmp_path):
    kernels = [("short", 1.5, 4), ("narrow", 50, 12), ("wide", 50, 4000)]
    events = []
    for at, (name, length, blocks) in enumerate(kernels):
        events += launched(name, at, length, grid=[blocks, 1, 1], block=[128, 1, 1])
    trace = write_events(tmp_path / "trace.json", events, deviceProperties=[{"numSms": 132}])
    limits = {kernel["symbol"]: kernel.get("limited_by") for kernel in report(trace)["kernels"]}
    assert limits == {"short": "launch latency", "narrow": "too few blocks", "wide": None}
    assert "fills 12 of 132" in kernym("report", trace, "--by", "kernel").stdout


def test_ncu_lists_the_ranges_around_each_launch(tmp_path):
    title = "thread Domain:Push/Pop_Range:PL_Type:PL_Value:CLR_Type:Color:Msg_Type:Msg"
    launches = [
        ("gemm", ["module: model", "module: blocks.0"], 1),
        ("gemm", ["module: model", "module: blocks.1", "aten::mm"], 2),
        ("gemm", ["backward: blocks.0"], 4),
        ("own_compute_matmul", ["module: model"], 8),
        ("ncclDevKernel_AllReduce", ["backward: blocks.0"], 16),
        ("loss", [], 32),
    ]
    with open(tmp_path / "run.csv", "w", newline="") as file:
        table = csv.writer(file, quoting=csv.QUOTE_ALL)
        table.writerow(["ID", "Process ID", title, "Kernel Name", "gpu__time_duration.sum"])
        table.writerow(["", "", "", "", "us"])
        for number, (kernel, ranges, us) in enumerate(launches):
            cell = "".join(f' "<default domain>:{name}{":none" * 6}" ' for name in ranges)
            table.writerow([number, 71, cell and f"71 {cell}", kernel, us])
    read = report(tmp_path / "run.csv")
    others = {"own": 8, "(collectives)": 16, "(no layer)": 32}
    assert times(read) == {"blocks.0": 5, "blocks.1": 2, **others}
    assert times(read, "backward_us")["blocks.0"] == 4


def test_a_gpu_kernel_of_inductor_takes_the_layer_of_the_marker_before_it(tmp_path):
    events = [host_event("Torch-Compiled Region: 0/0", 0, 90)]
    events.append(host_event("## Call CompiledFxGraph key ##", 1, 80))
    bare = write_events(tmp_path / "bare.json", events + launched("triton_0", 12, 1))
    assert "inductor=True" in report(bare)["notes"][0]
    for at, layer in enumerate(["blocks.0.act", "blocks.1.norm", ""], 1):
        events.append(host_event(f"inductor: triton_0 in {layer}", 10 * at, 0))
        events += launched("triton_0", 10 * at + 2, at, call="cuLaunchKernel")
    events += launched("after", 85, 9)
    read = report(write_events(tmp_path / "trace.json", events))
    layers = {"blocks.0.act": 1, "blocks.1.norm": 2, "model": 3, "(no layer)": 9}
    assert (times(read), read["notes"]) == (layers, [])
