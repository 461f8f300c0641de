"""`kernym.annotate` gives eager PyTorch's operators their layers, forward and backward."""

import pickle
import subprocess
import sys
from collections import Counter

import command
import kernym
import networks
import numpy as np
import pytest
import torch
from test_profilers import find
from torch import nn
from torch.profiler import profile, record_function
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint


def report(profiler, folder, *options):
    profiler.export_chrome_trace(str(folder / "eager.json"))
    return command.kernym_json("report", folder / "eager.json", *options)


def ranges(profiler):
    prefixes = ("module: ", "backward: ")
    return Counter(event.name for event in profiler.events() if event.name.startswith(prefixes))


def layers_of(read, operator):
    return {layer["layer"] for layer in read["layers"] if operator in layer["symbols"]}


def sum_of_means(outputs):
    return sum(x.mean() for x in outputs)


def operators_of_loss(outputs, folder):
    """How often the CPU runs each operator in both passes of the loss alone."""
    leaves = [x.detach().requires_grad_() for x in outputs]
    with profile() as profiler:
        torch.autograd.grad(sum_of_means(leaves), leaves)
    kernels = report(profiler, folder)["kernels"]
    # Only these leaves have an AccumulateGrad. A model's outputs do not.
    return {it["symbol"]: it["count"] for it in kernels if "AccumulateGrad" not in it["symbol"]}


def resnet50():
    from torchvision.models import resnet50

    return resnet50(num_classes=10), {"x": torch.randn(2, 3, 32, 32)}


@pytest.mark.parametrize("build", [resnet50, networks.bert])
def test_a_training_step_is_in_named_layers(build, device, tmp_path):
    model, inputs = build()
    model, inputs = model.to(device).train(), {key: x.to(device) for key, x in inputs.items()}
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)

    def step():
        optimizer.zero_grad()
        sum_of_means(tree_leaves(model(**inputs))).backward()
        optimizer.step()

    step()
    with kernym.annotate(model), profile() as profiler:
        for _ in range(3):
            step()
    read = report(profiler, tmp_path)
    rows = {layer["layer"]: layer for layer in read["layers"]}
    assert rows["(optimizer)"]["total_us"] > 0
    paths = {path for path, _ in model.named_modules()}
    assert rows.keys() - paths <= {"model", "(optimizer)", "(no layer)"}
    products = {it for it, m in model.named_modules() if isinstance(m, nn.Conv2d | nn.Linear)}
    assert all(min(rows[path]["forward_us"], rows[path]["backward_us"]) > 0 for path in products)
    if device == "cpu":
        assert (
            layers_of(read, "ConvolutionBackward0") | layers_of(read, "AddmmBackward0") == products
        )
        own = sum(row.self_cpu_time_total for row in profiler.key_averages())
        assert read["total_us"] == pytest.approx(own, rel=1e-3)
        # An operator's time includes its waits for a core, so its share would depend on the load.
        loss = operators_of_loss(tree_leaves(model(**inputs)), tmp_path)
        assert set(rows["(no layer)"]["symbols"]) == loss.keys()
        assert rows["(no layer)"]["count"] == 3 * sum(loss.values())
    else:
        assert rows["(no layer)"]["share"] < 0.05


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.act, self.down = nn.Linear(8, 32), nn.GELU(), nn.Linear(32, 8)

    def forward(self, x):
        return self.down(self.act(self.up(x * x))).sin()


TRAINER = """
import kernym, torch
from torch import nn

layers = [nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Flatten(), nn.Linear(3136, 8)]
model, x = nn.Sequential(*layers).cuda(), torch.randn(8, 3, 16, 16, device="cuda")
optimizer = torch.optim.SGD(model.parameters(), 1e-3)
with kernym.annotate(model):
    for step in range(2):
        if step:
            torch.cuda.profiler.start()
        model(x).sum().backward()
        optimizer.step()
torch.cuda.synchronize()
torch.cuda.profiler.stop()
"""
RECORDERS = {
    "nsys": "profile -t cuda,nvtx -s none --cpuctxsw=none -c cudaProfilerApi"
    " --capture-range-end=stop",
    "ncu": "--nvtx --clock-control none --profile-from-start off --metrics gpu__time_duration.sum",
}


@pytest.mark.gpu
@pytest.mark.parametrize("profiler", RECORDERS)
def test_nvidias_profilers_see_the_ranges(profiler, tmp_path):
    path, words = tmp_path / f"run.{profiler}-rep", RECORDERS[profiler].split()
    command.output_of(find(profiler), *words, "-o", path, sys.executable, "-c", TRAINER)
    rows = {it["layer"]: it for it in command.kernym_json("report", path)["layers"]}
    assert all(min(rows[it]["forward_us"], rows[it]["backward_us"]) > 0 for it in "0124"), rows
    assert rows.keys() <= {*"01234", "(optimizer)", "(no layer)"}, rows
    assert all("batch_norm" not in " ".join(rows[it]["symbols"]) for it in "024")


def test_the_backward_pass_has_ranges_and_may_run_after_the_block(tmp_path):
    model, x = nn.Sequential(Block()), torch.ones(4, 8, requires_grad=True)
    with profile() as profiler, kernym.annotate(model):
        model(x).sum().backward()
    nodes = {"backward: 0": 2, "backward: 0.up": 2, "backward: 0.act": 1, "backward: 0.down": 2}
    calls = [f"module: {path}" for path in ["model", "0", "0.up", "0.act", "0.down"]]
    assert ranges(profiler) == {**nodes, **dict.fromkeys(calls, 1)}

    with profile() as profiler:
        with kernym.annotate(model):
            loss = model(x).sum()
        loss.backward()
    read = report(profiler, tmp_path)
    assert layers_of(read, "aten::gelu_backward") == {"0.act"}
    assert layers_of(read, "MulBackward0") == layers_of(read, "SinBackward0") == {"0"}


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_checkpointed_block_keeps_its_layers(is_reentrant, tmp_path):
    model, x = nn.ModuleList([Block(), Block()]), torch.ones(4, 8, requires_grad=True)
    with kernym.annotate(model), profile() as profiler:
        for block in model:
            x = checkpoint(block, x, use_reentrant=is_reentrant)
        x.sum().backward()
    read = report(profiler, tmp_path)
    assert layers_of(read, "aten::gelu_backward") == {"0.act", "1.act"}
    [gelu] = [kernel for kernel in read["kernels"] if kernel["symbol"] == "aten::gelu"]
    assert gelu["count"] == 4 and min(gelu["forward_us"], gelu["backward_us"]) > 0


def test_without_annotate_the_profilers_own_modules_give_layers(tmp_path):
    model = nn.Sequential(Block(), Block())
    with profile(with_stack=True) as profiler:
        model(torch.ones(4, 8)).sum().backward()
    expected = {f"Sequential_0.Block_{number}.GELU_{number}" for number in range(2)}
    assert layers_of(report(profiler, tmp_path), "aten::gelu_backward") == expected


def test_it_leaves_the_model_alone_even_after_an_error():
    model, x = nn.TransformerEncoderLayer(8, 2, batch_first=True).eval(), torch.ones(1, 4, 8)
    pickled = pickle.dumps(model)
    with profile() as profiler, torch.no_grad():
        with kernym.annotate(model):
            with pytest.raises(RuntimeError, match="shapes"):
                model.linear1(torch.ones(3))
            model(x)
            nn.ReLU()(x)
            assert pickle.dumps(model) == pickled
        model(x)
    assert ranges(profiler) == {"module: linear1": 1, "module: model": 1}
    fused = [it for it in profiler.events() if it.name == "aten::_transformer_encoder_layer_fwd"]
    assert [it.cpu_parent and it.cpu_parent.cpu_parent for it in fused] == [None, None]
    with pytest.raises(kernym.Error, match="Module, not Tensor"), kernym.annotate(x):
        pass


def test_a_compiled_module_inside_still_compiles_whole():
    inner = Block()
    model = nn.Sequential(Block(), torch.compile(inner, backend="eager", fullgraph=True))
    x = torch.ones(4, 8)
    with kernym.annotate(model), profile() as profiler, pytest.warns(match="global hooks"):
        found = model(x)
    assert torch.equal(found, inner(model[0](x))) and ranges(profiler)["module: 0.up"] == 1


def test_importing_kernym_does_not_import_torch():
    program = "import sys; from kernym import *; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], check=True)


WORKER = """
import kernym, torch
from torch import distributed, nn

distributed.init_process_group("gloo")
layer = nn.TransformerEncoderLayer(128, 4, 512, batch_first=True)
model = nn.parallel.DistributedDataParallel(nn.Sequential(layer))
optimizer = torch.optim.SGD(model.parameters(), 1e-3)
x, schedule = torch.randn(8, 64, 128), torch.profiler.schedule(wait=0, warmup=2, active=5)
save = lambda profiler: profiler.export_chrome_trace(f"traces/{distributed.get_rank()}.json")
with kernym.annotate(model), torch.profiler.profile(schedule=schedule, on_trace_ready=save) as run:
    for _ in range(7):
        optimizer.zero_grad()
        model(x).mean().backward()
        optimizer.step()
        run.step()
distributed.destroy_process_group()
"""


def test_two_ddp_workers_by_rank(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    (tmp_path / "worker.py").write_text(WORKER)
    (tmp_path / "traces").mkdir()
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    words = [sys.executable, *torchrun, "--nproc-per-node=2", "worker.py"]
    result = subprocess.run(words, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    read = command.kernym_json("report", tmp_path / "traces")
    rows = {layer["layer"]: np.array(layer["by_rank_us"]) for layer in read["layers"]}
    assert (read["ranks"], read["runs"]) == ([0, 1], 10)
    [unplaced] = [layer["symbols"] for layer in read["layers"] if layer["layer"] == "(no layer)"]
    beyond_the_loss = set(unplaced) - operators_of_loss([torch.ones(8, 64, 128)], tmp_path).keys()
    assert beyond_the_loss == {"torch.distributed.ddp.reducer::copy_bucket_to_grad"}
    assert all(rows[it].min() > 0 for it in ["0.linear1", "(collectives)", "(optimizer)"])
    assert layers_of(read, "gloo:all_reduce") == {"(collectives)"}


def test_labels_in_eager_and_sizes_in_our_trace_give_phases_that_diff_can_pair(tmp_path):
    model = nn.Sequential()
    model.add_module("feed_forward", Block().eval())
    path, calls = tmp_path / "model.onnx", [("prompt", 256)] * 2 + [("decode", 2)] * 6
    torch.onnx.export(model.eval(), (torch.ones(4, 8),), path, dynamic_shapes=[{0: "rows"}])
    with kernym.annotate(model), profile() as profiler, torch.no_grad():
        for phase, rows in calls:
            with record_function(f"phase: {phase}"):
                model(torch.ones(rows, 8))
    eager = report(profiler, tmp_path)
    assert [(it["phase"], it["runs"]) for it in eager["phases"]] == [("prompt", 2), ("decode", 6)]

    compiled = kernym.compile(path)
    with kernym.trace(tmp_path / "ours.json"):
        for _, rows in calls:
            compiled(np.ones([rows, 8], np.float32))
    ours = command.kernym_json("report", tmp_path / "ours.json")
    assert [(it["phase"], it["runs"]) for it in ours["phases"]] == [("[256, 8]", 2), ("[2, 8]", 6)]

    sides = [tmp_path / "eager.json", tmp_path / "ours.json", "--label", "prompt,decode"]
    for options, is_fused in [([], False), (["--model", path], True)]:
        diff = command.kernym_json("diff", *sides, *options)
        rows = {row["name"]: row for row in diff["changes"] if row["phase"] == "decode"}
        assert all(rows[f"feed_forward.{it}"]["percent"] is not None for it in ["up", "down"])
        # Only the model says which of our kernels the activation is fused into.
        assert ("aten::gelu" in rows["feed_forward.up"]["old_symbols"]) == is_fused
