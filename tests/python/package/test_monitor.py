"""A monitor gives time by layer, with percentiles, while models keep running."""

from concurrent.futures import ThreadPoolExecutor

import command
import kernym
import numpy as np
import pytest
import torch

TINY = command.ROOT / "examples" / "tiny_encoder.onnx"


@pytest.fixture
def call(device):
    model = kernym.compile(TINY, target=device, threads=1)
    return lambda tokens=16: model(*np.ones([2, 1, tokens], np.int64))


def test_it_agrees_with_a_trace_of_the_same_runs(call, device, tmp_path):
    call(128)
    with kernym.Monitor() as monitor, kernym.trace(tmp_path / "trace.json", alone=True):
        for _ in range(21):
            call(128)
        rows = monitor.read()
    report = command.kernym_json(
        "report", tmp_path / "trace.json", "--model", TINY, "--target", device
    )
    traced = {layer["layer"]: layer for layer in report["layers"]}
    assert {row.layer for row in rows} == traced.keys()
    assert [row.p50_us for row in rows] == sorted((row.p50_us for row in rows), reverse=True)
    for row in rows:
        assert row.runs == 21 and 0 < row.p50_us <= row.p90_us <= row.p99_us <= row.max_us
    assert rows[0].p50_us == pytest.approx(traced[rows[0].layer]["typical_us"], rel=0.05)


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{"no_graph": True}, {"streams": 3}, {"focus": "*"}], ids=str)
def test_kernels_that_do_not_run_as_one_chain_are_timed_too(options):
    model = kernym.compile(TINY, target="cuda", **options)
    for _ in range(2):
        model(*np.ones([2, 1, 16], np.int64))
        with kernym.Monitor() as monitor:
            for _ in range(5):
                model(*np.ones([2, 1, 16], np.int64))
            rows = monitor.read()
        assert len(rows) > 4 and all(row.runs == 5 and row.total_us > 0 for row in rows)


def test_each_run_is_in_one_reading_whatever_its_thread(call):
    with kernym.Monitor() as monitor, kernym.Monitor() as whole, ThreadPoolExecutor(3) as pool:
        futures, readings = [pool.submit(call) for _ in range(300)], []
        for future in futures:
            future.result()
            readings.append({row.runs for row in monitor.read(reset=True)})
        assert all(len(counts) <= 1 for counts in readings)
        assert sum(map(sum, readings)) == whole.read()[0].runs == 300


def test_phases_stay_apart_and_belong_to_their_thread(call):
    with kernym.Monitor() as monitor, ThreadPoolExecutor(1) as pool:
        with monitor.phase("prompt"):
            call(128)
            with monitor.phase("decode"):
                call(1), call(1), call(1)
            call(128)
            pool.submit(call).result()
        runs = {(row.phase, row.runs) for row in monitor.read()}
    assert runs == {("prompt", 2), ("decode", 3), (None, 1)}
    with pytest.raises(kernym.Error, match="closed"):
        monitor.read()
    with pytest.raises(kernym.Error, match="not int"), monitor.phase(1):
        pass


def test_it_sees_torch_compile_and_works_beside_torchs_profiler(device):
    layers = {"up": torch.nn.Linear(8, 32), "down": torch.nn.Linear(32, 8)}
    network = torch.nn.Sequential()
    for name, layer in layers.items():
        network.add_module(name, layer)
    compiled, x = torch.compile(network.to(device), backend="kernym"), torch.ones(4, 8).to(device)
    with torch.no_grad():
        compiled(x)
        with kernym.Monitor() as monitor, torch.profiler.profile():
            compiled(x).cpu()
            assert {row.layer: row.runs for row in monitor.read()} == dict.fromkeys(layers, 1)
