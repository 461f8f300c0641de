"""Calls on the GPU do not wait for it, and can be captured in a CUDA graph."""

import gc
import subprocess
import sys

import kernym
import pytest
import torch
from torch import nn

pytestmark = pytest.mark.gpu

# About a second.
CYCLES = 2_000_000_000

BAD_INDEX = """
import kernym, sys, torch
torch.set_grad_enabled(False)
network = torch.nn.Sequential()
network.add_module("words", torch.nn.Embedding(10, 8))
model = torch.compile(network.cuda(), backend="kernym")
ids = torch.zeros(4096, dtype=torch.int64, device="cuda")
call = lambda: model(ids)
call()
if sys.argv[1] == "captured":
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        call()
    call = graph.replay
call()
ids += 10
torch.cuda.synchronize()
torch.cuda._sleep(200_000_000)
call()
print("returned", flush=True)
torch.cuda.synchronize()
print("unnoticed", flush=True)
"""


@pytest.fixture(autouse=True)
def inference():
    torch.compiler.reset()
    with torch.no_grad():
        yield


def network():
    layers = [nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64), nn.LayerNorm(64)]
    return nn.Sequential(nn.Embedding(100, 64), *layers).cuda().eval()


def compiled(module, **options):
    return torch.compile(
        module, backend="kernym", dynamic=True, options={"strict": True, **options}
    )


def tokens(count):
    return torch.randint(100, (count,), device="cuda")


def captured(call):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = call()
    return graph, result


def assert_close(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)


def test_a_call_that_checks_indices_returns_before_the_gpu_has_run_it():
    module, ids = network(), tokens(8)
    model = compiled(module)
    model(ids)
    torch.cuda._sleep(CYCLES)
    result = model(ids)
    assert not torch.cuda.current_stream().query()
    assert_close(result, module(ids))


@pytest.mark.parametrize("how", ["called", "captured"])
def test_a_bad_index_fails_the_next_wait_and_names_its_kernel(how):
    ran = subprocess.run([sys.executable, "-c", BAD_INDEX, how], capture_output=True, text=True)
    assert ran.stdout.split() == ["returned"], ran.stderr
    assert "device-side assert triggered" in ran.stderr
    (line,) = (line for line in ran.stderr.splitlines() if line.startswith("kernym:"))
    assert "words_compute_gather" in line and "out of range for an axis of length 10" in line


def test_without_device_asserts_the_call_raises_and_the_gpu_stays_usable():
    module, ids = network(), tokens(8)
    model = compiled(module, device_asserts=False)
    with pytest.raises(kernym.Error, match="out of range"):
        model(ids + 100)
    assert_close(model(ids), module(ids))


@pytest.mark.parametrize("options", [{}, {"freeze": True}, {"streams": 2}], ids=str)
def test_graphs_of_several_sizes_outlive_the_compiled_model(options):
    module, inputs = network(), [tokens(count) for count in (3, 700, 40)]
    model = compiled(module, **options)
    model(inputs[0])
    graphs = [captured(lambda ids=ids, model=model: model(ids)) for ids in inputs]
    # A larger call makes the model replace its own working memory.
    assert_close(model(ids := tokens(5000)), module(ids))
    del model
    torch.compiler.reset()
    gc.collect()
    for ids, (graph, result) in zip(inputs, graphs, strict=True):
        ids.copy_(tokens(len(ids)))
        graph.replay()
        assert_close(result, module(ids))


def test_one_graph_holds_calls_of_growing_sizes():
    module, inputs = network(), [tokens(count) for count in (3, 3, 9000)]
    model = compiled(module)
    model(inputs[0])
    graph, results = captured(lambda: [model(ids) for ids in inputs])
    graph.replay()
    assert_close(results, [module(ids) for ids in inputs])


def test_two_graphs_of_one_model_can_run_at_once():
    module, inputs = network(), [tokens(2000), tokens(2000)]
    model = compiled(module)
    model(inputs[0])
    graphs = [captured(lambda ids=ids: model(ids)) for ids in inputs]
    streams = [torch.cuda.Stream(), torch.cuda.Stream()]
    torch.cuda._sleep(CYCLES // 10)
    for stream, (graph, _) in zip(streams, graphs, strict=True):
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for _ in range(20):
                graph.replay()
    torch.cuda.synchronize()
    assert_close([result for _, result in graphs], [module(ids) for ids in inputs])


def test_a_destroyed_graph_gives_its_memory_back():
    model, ids = compiled(network()), tokens(1 << 18)
    model(ids)
    free = []
    for _ in range(12):
        graph, _ = captured(lambda: model(ids))
        graph.replay()
        torch.cuda.synchronize()
        free.append(torch.cuda.mem_get_info()[0])
    # Each graph has over 256 MB of activations. Other processes may allocate meanwhile.
    assert min(free[2:5]) - max(free[-3:]) < 512 << 20


def test_a_model_of_kernym_compile_is_captured_unless_it_reads_the_host():
    model = kernym.compile("task axpy(x: f32[n], y: f32[n]) -> z { z[i] = 2.0 * x[i] + y[i] }")
    x, y = torch.randn(2, 256, device="cuda")
    on_host = y.cpu()
    model(x, y)
    graph, result = captured(lambda: model(x, y))
    x += 1
    graph.replay()
    assert_close(result, 2 * x + y)
    with pytest.raises(kernym.Error, match='cannot be captured.*"y" is in host memory'):
        captured(lambda: model(x + 1, on_host))


def test_a_monitor_times_the_replays_of_a_graph_that_was_captured_under_it():
    model, ids = compiled(network()), tokens(8)
    model(ids)
    with kernym.Monitor() as monitor:
        graph, _ = captured(lambda: model(ids))
        # The log holds about 40,000 runs of this model.
        for _ in range(60_000):
            graph.replay()
        torch.cuda.synchronize()
        assert {row.layer: row.runs for row in monitor.read()} == dict.fromkeys("0134", 60_000)


def test_a_gpu_that_is_not_there_is_refused():
    count = torch.cuda.device_count()
    model = kernym.compile(
        "task twice(x: f32[n]) -> y { y[i] = 2.0 * x[i] }", target="cuda", gpu=count
    )
    with pytest.raises(kernym.Error, match=f"there is no GPU {count}; CUDA sees {count}"):
        model([1.0])


def test_each_gpu_of_the_process_runs_its_own_part():
    if torch.cuda.device_count() < 2:
        pytest.skip("there is one GPU")
    first, second = network(), nn.Linear(64, 8).to("cuda:1")
    model = torch.compile(lambda ids: second(first(ids).to("cuda:1")), backend="kernym")
    with kernym.trace() as trace:
        result = model(ids := tokens(8))
    assert_close(result, second(first(ids).to("cuda:1")))
    assert sum("_compute_matmul" in name for name in trace.names) == 3
