"""PyTorch's tensors are used where they lie, in order with its current stream."""

import json

import kernym
import pytest
import torch
from networks import assert_same
from onnx import parser

AXPY = "task axpy(x: f32[n], y: f32[n]) -> z { z[i] = 2 * x[i] + y[i] }"
# Its temporary is what two runs would share.
TWO_STEPS = """<ir_version: 9, opset_import: ["": 20]>
    steps (float[n, 64] x, float[64, 64] w) => (float[n, 64] z) {
        y = MatMul(x, w)
        z = MatMul(y, w)
    }"""
# About a tenth of a second.
CYCLES = 200_000_000


def test_results_come_on_the_inputs_device(device):
    model = kernym.compile(AXPY)
    for _ in range(3):
        x, y = torch.randn(2, 4096, device=device)
        assert_same(model(x, y), 2 * x + y)
    assert_same(model(x, y.double()), 2 * x + y)
    assert_same(model(x[1:], y[:-1]), 2 * x[1:] + y[:-1])
    assert_same(model(x[::2], y[:1].expand(2048)), 2 * x[::2] + y[0])
    assert_same(model(x, y.cpu().numpy()), 2 * x + y)


def test_gradients_are_not_lost_silently(device):
    model, x = kernym.compile(AXPY), torch.ones(4, device=device)
    for y in (torch.nn.Parameter(x), torch.nn.Parameter(x) * 1):
        with pytest.raises(kernym.Error, match='"y" requires gradients'):
            model(x, y)
        assert_same(model(x, y.detach()), 3 * x)
        for gradients_off in (torch.no_grad, torch.inference_mode):
            with gradients_off():
                assert_same(model(x, y), 3 * x)


def test_bf16(device):
    x, y = torch.randn(2, 256, device=device).bfloat16()
    found = kernym.compile(
        AXPY.replace("f32", "bf16").replace("2 * x[i] + y[i]", "bf16(2 * x[i] + y[i])")
    )(x, y)
    torch.testing.assert_close(found, 2 * x + y)


def test_a_bad_index_is_an_exception_and_the_next_call_works(device):
    model = kernym.compile("task pick(t: f32[n], at: i64[m]) -> y { y[i] = t[at[i]] }")
    table, good, bad = (torch.tensor(x, device=device) for x in ([1.0, 2.0], [1, 0], [1, 2]))
    with pytest.raises(kernym.Error, match="in kernel pick_compute_y"):
        model(table, bad)
    assert model(table, good).tolist() == [2, 1]


@pytest.mark.gpu
def test_tensors_on_the_gpu_are_not_copied(tmp_path):
    model = kernym.compile(AXPY)
    x, y = torch.randn(2, 4096, device="cuda")

    def work(x, y):
        model(x, y)
        with kernym.trace() as trace:
            model(x, y)
        events = json.loads(trace.save(tmp_path).read_text())["traceEvents"]
        return [e["name"] for e in events if e.get("cat") in ("kernel", "gpu_memcpy")]

    assert work(x, y) == ["axpy_compute_z"]
    assert work(x[1:], y[:-1]) == ["axpy_compute_z", "Memcpy DtoD"], "only the unaligned one"


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, {"no_graph": True}])
@pytest.mark.parametrize("on_default_stream", [True, False])
def test_a_call_follows_the_current_stream_and_does_not_wait(options, on_default_stream):
    model = kernym.compile(AXPY, **options)
    x, y = torch.zeros(2, 1 << 16, device="cuda")
    stream = torch.cuda.default_stream() if on_default_stream else torch.cuda.Stream()

    def chain(cycles):
        torch.cuda._sleep(cycles)
        x.fill_(1)
        z = y
        for _ in range(10):
            z = model(x, z) + 1
        x.fill_(0)
        return z

    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        # Loading a kernel or allocating may wait for the GPU, so both are done first.
        chain(1)
        stream.synchronize()
        z = chain(5 * CYCLES)
        assert not stream.query(), "the calls waited for the GPU"
        assert z.unique().tolist() == [30]


@pytest.mark.gpu
def test_calls_on_two_streams_do_not_share_working_memory_at_once():
    model = kernym.compile(parser.parse_model(TWO_STEPS))
    w, xs = 2 * torch.eye(64, device="cuda"), torch.randn(8, 1 << 15, 64, device="cuda")
    streams, results = [torch.cuda.Stream(), torch.cuda.Stream()], []
    model(xs[0], w)
    torch.cuda._sleep(CYCLES)
    for turn, x in enumerate(xs):
        streams[turn % 2].wait_stream(torch.cuda.default_stream())
        with torch.cuda.stream(streams[turn % 2]):
            results.append(model(x, w))
    del model
    torch.cuda.synchronize()
    assert_same(results, list(4 * xs))


@pytest.mark.gpu
def test_a_trace_shows_pytorchs_kernels_between_ours():
    model, x = kernym.compile(AXPY), torch.ones(256, device="cuda")
    model(x, x).sin()
    for _ in range(2):
        with kernym.trace() as trace:
            model(model(x, x).sin(), x)
        assert len(trace.names) == 3, trace.names
        trace.assert_ran("axpy_compute_z", "*sin*", "axpy_compute_z")
        assert "axpy" in trace.table()


@pytest.mark.gpu
def test_a_model_for_the_cpu_refuses_a_tensor_on_the_gpu():
    x = torch.ones(4, device="cuda")
    with pytest.raises(kernym.Error, match='"x" is on the GPU, but .* compiled for the CPU'):
        kernym.compile(AXPY, target="cpu")(x, x)
