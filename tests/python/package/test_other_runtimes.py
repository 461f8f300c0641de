"""Inductor's and ONNX Runtime's profiles get layers, and `diff` compares any two runtimes."""

import itertools

import command
import kernym
import onnx
import onnxruntime
import pytest
import torch
from torch import nn
from torch.profiler import profile, schedule

pytestmark = pytest.mark.filterwarnings("ignore:.*global hooks")

PRODUCTS = {f"{block}.{layer}" for block in range(2) for layer in ["up", "down"]}
RUNS = 6


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.act, self.down = nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 64)

    def forward(self, x):
        return self.down(self.act(self.up(x)))


@pytest.fixture
def model():
    torch.compiler.reset()
    return nn.Sequential(Block(), Block()).eval()


def record(step, path):
    def save(profiler):
        profiler.export_chrome_trace(str(path))

    with profile(schedule=schedule(wait=0, warmup=1, active=RUNS), on_trace_ready=save) as profiler:
        for _ in range(1 + RUNS):
            step()
            profiler.step()
    return path


def record_onnx_runtime(path, x, folder):
    options = onnxruntime.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(folder / "onnxruntime")
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    for _ in range(RUNS):
        session.run(None, {session.get_inputs()[0].name: x.numpy()})
    return session.end_profiling()


def layers_of(read, kernel):
    return {it["layer"] for it in read["layers"] if any(kernel in name for name in it["symbols"])}


@pytest.mark.parametrize("is_compiled_whole", [True, False])
def test_inductors_kernels_have_layers_in_both_passes(is_compiled_whole, model, device, tmp_path):
    model = model.to(device)
    model = torch.compile(model) if is_compiled_whole else nn.Sequential(*map(torch.compile, model))
    x = torch.randn(32, 64, requires_grad=True, device=device)
    with kernym.annotate(model, inductor=True):
        model(x).sum().backward()
    with kernym.annotate(model), torch.compiler.set_stance("fail_on_recompile"):
        trace = record(lambda: model(x).sum().backward(), tmp_path / "trace.json")
    read = command.kernym_json("report", trace)
    if device == "cpu":
        assert layers_of(read, "aten::addmm") == layers_of(read, "aten::mm") == PRODUCTS
        assert {"0.act", "1.act"} <= layers_of(read, "cpp_fused_relu")
    else:
        assert layers_of(read, "gemm") == PRODUCTS
        assert {"0.act", "1.act"} <= layers_of(read, "_relu")
    rows = {layer["layer"]: layer for layer in read["layers"]}
    assert all(min(rows[it]["forward_us"], rows[it]["backward_us"]) > 0 for it in PRODUCTS)
    assert not any("provenance" in note for note in read["notes"])


def test_diff_joins_any_two_runtimes_by_layer(model, tmp_path):
    x, path = torch.randn(32, 64), tmp_path / "model.onnx"
    torch.onnx.export(model, (x,), path)
    profiles = [record_onnx_runtime(path, x, tmp_path), tmp_path / "kernym.json"]
    command.kernym_json("trace", path, "--runs", str(RUNS), "-o", profiles[1])
    compiled = torch.compile(model)
    with torch.no_grad():
        with kernym.annotate(model):
            profiles.append(record(lambda: model(x), tmp_path / "eager.json"))
        with kernym.annotate(compiled, inductor=True):
            profiles.append(record(lambda: compiled(x), tmp_path / "inductor.json"))
    for old, new in itertools.combinations(profiles, 2):
        changes = command.kernym_json("diff", old, new, "--model", path)["changes"]
        on_both_sides = {it["layer"] for it in changes if it["old_symbols"] and it["new_symbols"]}
        assert on_both_sides >= PRODUCTS, (old, new)


@pytest.mark.parametrize("dynamo", [True, False])
def test_a_model_that_cannot_be_compiled_still_gives_layers(dynamo, tmp_path):
    class Positives(nn.Module):
        def forward(self, x):
            return x.nonzero()

    class Network(nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks, self.positives = nn.Sequential(Block(), Block()), Positives()

        def forward(self, x):
            return self.positives(self.blocks(x))

    x, path = torch.randn(32, 64), tmp_path / "model.onnx"
    torch.onnx.export(Network().eval(), (x,), path, dynamo=dynamo)
    assert "NonZero" in {node.op_type for node in onnx.load(path).graph.node}
    read = command.kernym_json("report", record_onnx_runtime(path, x, tmp_path), "--model", path)
    layers = {layer["layer"] for layer in read["layers"]}
    assert layers == {"positives", *(f"blocks.{product}" for product in PRODUCTS)}
