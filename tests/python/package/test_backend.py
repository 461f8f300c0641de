"""torch.compile(model, backend="kernym")."""

import copy
import json
import sys
import warnings

import command
import kernym
import networks
import pytest
import torch
from networks import assert_same
from torch import nn

pytestmark = pytest.mark.filterwarnings("error::kernym.FallbackWarning")


@pytest.fixture(autouse=True)
def inference(monkeypatch):
    torch.compiler.reset()
    torch.manual_seed(0)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    with torch.no_grad():
        yield


def compiled(model, **options):
    return torch.compile(model, backend="kernym", options=options)


def launched(model, *arguments, freeze=False, **named):
    """Our kernels in one call, whose result is compared with PyTorch's."""
    ours = compiled(model, freeze=freeze)
    ours(*arguments, **named)
    with kernym.trace(alone=True) as trace:
        found = ours(*arguments, **named)
    assert_same(found, model(*arguments, **named))
    return trace.names


@pytest.mark.parametrize("name", ["resnet", "bert", "gpt2"])
def test_frozen_weights_give_pytorchs_results_with_the_symbols_of_the_onnx_export(name, device):
    model, inputs = networks.build(name, device)
    symbols = launched(model, freeze=True, **inputs)
    exported = torch.onnx.export(model, kwargs=inputs, dynamo=True, verbose=False)
    direct = kernym.compile(exported)
    assert_same(direct(**inputs), model(**inputs))
    assert symbols == direct.names


@pytest.mark.parametrize(
    "name, symbol",
    [
        ("resnet", "layer1_0_conv2_compute_conv_add_relu"),
        ("bert", "encoder_layer_1_attention_self_compute_attention"),
        ("gpt2", "transformer_h_1_mlp_c_fc_compute_matmul_add_gelu"),
    ],
)
def test_weights_that_are_read_in_place_give_pytorchs_results_and_stay_fused(name, symbol, device):
    model, inputs = networks.build(name, device)
    assert symbol in launched(model, **inputs)


@pytest.mark.parametrize("freeze", [False, True])
def test_a_module_that_runs_twice_in_a_row_has_two_calls(freeze):
    layer = nn.Linear(4, 4)
    symbols = launched(nn.Sequential(layer, layer), torch.randn(2, 3, 4), freeze=freeze)
    assert symbols == ["m0_compute_matmul_add", "m0_call2_compute_matmul_add"]


def test_steps_that_do_nothing_or_that_fold_have_no_word():
    class Padded(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.fc, self.norm = nn.Conv1d(2, 2, 3), nn.Linear(8, 4), nn.BatchNorm1d(4)

        def forward(self, x):
            y = sum([self.conv(nn.functional.pad(x, (0, 2))) * 1.0, x])
            return self.norm(self.fc(y.flatten(1)))

    model = Padded().eval()
    model.norm.running_mean.normal_()
    symbols = launched(model, torch.randn(3, 2, 4), freeze=True)
    assert symbols == ["conv_compute_conv_add", "fc_compute_matmul_add"]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x):
        return self.body(x)

    def body(self, x):
        y = self.up(x * x)
        torch._dynamo.graph_break()
        z = y * y
        torch._dynamo.graph_break()
        return self.down(z)


class Stack(nn.Module):
    def __init__(self, count):
        super().__init__()
        self.blocks, self.head = nn.ModuleList(Block() for _ in range(count)), nn.Linear(8, 2)

    def forward(self, x):
        for block in self.blocks:
            x = block(x).tanh()
        return self.head(x)


def block_symbols(path):
    tails = ["compute_mul", "up_compute_matmul_add", "compute_mul_2", "down_compute_matmul_add"]
    return [f"{path}_{tail}" for tail in tails]


def test_symbols_are_unique_across_breaks_and_stay_for_new_shapes(device):
    model = Stack(2).to(device)
    for rows in (4, 6):
        symbols = launched(model, torch.randn(rows, 8, device=device))
        assert [s for s in symbols if s.startswith("blocks")] == [
            *block_symbols("blocks_0"),
            *block_symbols("blocks_1"),
        ]
        assert len(set(symbols)) == len(symbols)


@pytest.mark.parametrize("freeze", [False, True])
def test_a_layer_that_is_entered_by_another_method_is_known_by_its_weights(freeze):
    class Direct(Stack):
        def forward(self, x):
            return self.blocks[1].body(self.blocks[0].body(x))

    symbols = launched(Direct(2), torch.randn(4, 8), freeze=freeze)
    assert {"blocks_0_down_compute_matmul_add", "blocks_1_down_compute_matmul_add"} <= set(symbols)


def test_paths_are_the_whole_models_however_it_is_compiled():
    def make():
        return nn.Sequential(nn.Linear(8, 8), nn.Sequential(nn.Linear(8, 4), nn.ReLU()))

    def function_of(model):
        return compiled(lambda x: model(x))

    def in_parts(model):
        return nn.Sequential(compiled(model[0]), compiled(model[1]))

    for way in (compiled, function_of, in_parts):
        model = way(make())
        with kernym.trace() as trace:
            model(torch.randn(2, 8))
        assert trace.names == ["m0_compute_matmul_add", "m1_0_compute_matmul_add_relu"], way


def test_writes_views_strides_and_numbers_are_as_in_pytorch(device):
    def function(x, cache, scale):
        cache[1] = x[0] * scale
        y = (x + cache[1]).t()
        return y, y[1:], x[1], x.shape[0] * 2

    ours = torch.compile(function, backend="kernym", dynamic=True)
    for rows, scale in ((3, 0.5), (5, 1.5)):
        x, cache = torch.randn(rows, 4, device=device), torch.zeros(2, 4, device=device)
        theirs = cache.clone()
        found, expected = ours(x, cache, scale), function(x, theirs, scale)
        assert_same([found, cache], [expected, theirs])
        assert found[0].stride() == expected[0].stride()
        assert found[1].data_ptr() == found[0][1].data_ptr()
        assert found[2].data_ptr() == x[1].data_ptr()


def test_inference_mode_and_half_precision(device):
    with torch.inference_mode():
        model = nn.Sequential(nn.Linear(64, 64), nn.GELU()).to(device)
        x = torch.randn(16, 64, device=device)
        exact = model(x)
        assert_same(compiled(model)(x), exact)
        allowed = 3 * (copy.deepcopy(model).half()(x.half()) - exact).norm()
        assert 0 < (compiled(model, precision="f16")(x) - exact).norm() < allowed
        with torch.autocast(device, torch.bfloat16):
            found, theirs = compiled(model)(x), model(x)
        assert found.dtype == theirs.dtype
        assert (found - exact).norm() < 3 * (theirs - exact).norm()


class Awkward(nn.Module):
    """kernym has no definition of `zeta` or of `det`."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.third = (nn.Linear(4, 4) for _ in range(3))

    def forward(self, x):
        x = torch.special.zeta(torch.full_like(x, 2), self.first(x))
        return self.third(torch.linalg.det(self.second(x)) * x)


def test_what_is_refused_runs_in_pytorch_with_one_warning(device):
    model = Awkward().to(device)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        symbols = [launched(model, torch.randn(4, 4, device=device)) for _ in range(2)]
    (warning,) = [w for w in caught if w.category is kernym.FallbackWarning]
    assert "`special_zeta` in the root module: kernym has no definition" in str(warning.message)
    assert "`linalg_det` in the root module: kernym has no definition" in str(warning.message)
    assert warning.filename == __file__
    for layer in ("first", "second", "third"):
        assert f"{layer}_compute_matmul_add" in symbols[1]


def test_kernels_read_the_complex_result_of_an_operator_that_was_left_to_pytorch():
    with pytest.warns(kernym.FallbackWarning, match="`linalg_eigvals`"):
        symbols = launched(lambda x: torch.linalg.eigvals(x + 1).abs() * 2, torch.randn(4, 4))
    assert symbols[0] == "model_compute_add" and symbols[-1].endswith("hypot_mul")


def test_a_spectrum_is_compiled_whole():
    symbols = launched(lambda x: torch.fft.rfft(x + 1).abs() * 2, torch.randn(3, 8))
    assert any("_compute_dft" in symbol for symbol in symbols)


def test_a_float_that_keeps_changing_is_not_compiled_for_ever():
    scale, x = torch.compile(lambda x, n: x * n, backend="kernym", dynamic=True), torch.ones(4)
    numbers = [n + 0.5 for n in range(2, 40)]
    with pytest.warns(kernym.FallbackWarning, match="keeps changing"), kernym.trace() as trace:
        assert [scale(x, n)[0].item() for n in numbers] == numbers
    assert len(trace.names) == 8


@pytest.mark.parametrize("norm_first", [False, True])
def test_pytorchs_own_encoder_compiles_with_the_paths_of_its_modules(norm_first, device):
    layer = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True, norm_first=norm_first)
    model = nn.TransformerEncoder(layer, 2, enable_nested_tensor=not norm_first).eval().to(device)
    x = torch.randn(2, 5, 32, device=device)
    causal = nn.Transformer.generate_square_subsequent_mask(5, device)
    for masks in ({}, {"mask": causal, "is_causal": True}):
        symbols = launched(model, x, **masks)
        assert "layers_1_self_attn_compute_attention" in symbols
        assert "layers_1_linear1_compute_matmul_add_relu" in symbols


def test_pytorchs_own_encoder_takes_padding(device):
    layer = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True)
    model, x = (
        nn.TransformerEncoder(layer, 2).eval().to(device),
        torch.randn(2, 5, 32, device=device),
    )
    is_padding = torch.arange(5, device=device) >= torch.tensor([[5], [3]], device=device)
    found = torch.compile(model, backend="kernym", fullgraph=True)(
        x, src_key_padding_mask=is_padding
    )
    assert_same(found[~is_padding], model(x, src_key_padding_mask=is_padding)[~is_padding])


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("need_weights", [False, True])
def test_pytorchs_own_attention_compiles(batch_first, need_weights, device):
    model = nn.MultiheadAttention(32, 2, batch_first=batch_first).eval().to(device)
    x, other = torch.randn(2, 4, 4, 32, device=device)
    is_padding = torch.rand(4, 4, device=device) > torch.tensor([1, 0.5, 0.5, 0.5], device=device)
    for keys in (x, other):
        symbols = launched(model, x, keys, keys, is_padding, need_weights)
        assert need_weights or "model_compute_attention" in symbols


def test_strict_mode_fails_instead():
    with pytest.raises(kernym.Error, match="cannot compile `linalg_det` in the root module"):
        compiled(lambda x: torch.linalg.det(x) + 1, strict=True)(torch.ones(2, 2))


def test_training_is_left_to_pytorch():
    model, x = Stack(1), torch.randn(4, 8)
    with torch.enable_grad(), pytest.warns(kernym.FallbackWarning, match="no_grad") as caught:
        compiled(model)(x.requires_grad_()).sum().backward()
    assert len([w for w in caught if w.category is kernym.FallbackWarning]) == 1
    assert model.blocks[0].up.weight.grad is not None


def test_modules_in_training_mode_keep_their_effects():
    norm, theirs, x = nn.BatchNorm1d(4), nn.BatchNorm1d(4), torch.randn(64, 4)
    assert_same([compiled(norm)(x), norm.state_dict()], [theirs(x), theirs.state_dict()])
    dropout = compiled(nn.Dropout())
    with pytest.warns(kernym.FallbackWarning, match="`dropout`"):
        assert not torch.equal(dropout(x), dropout(x))


def test_a_wrong_option_is_an_error():
    with pytest.raises(Exception, match="invalid value 'f17'"):
        compiled(nn.ReLU(), precision="f17")(torch.ones(2))


PROFILE = """
import json, torch
from torch import nn
torch.set_grad_enabled(False)
model = nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 8)).cuda()
model, x = torch.compile(model, backend="kernym"), torch.randn(4, 64, device="cuda")
model(x)
with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
    model(x)
    torch.cuda.synchronize()
events = [event for event in profile.events() if event.device_type.name == "CUDA"]
print(json.dumps([(e.name, e.time_range.start, e.time_range.end) for e in events]))
"""


@pytest.mark.gpu
def test_torch_profiler_shows_our_names_and_nothing_else():
    shown = json.loads(command.output_of(sys.executable, "-c", PROFILE))
    assert [name for name, *_ in shown] == ["m0_compute_matmul_add_gelu", "m2_compute_matmul_add"]
    (_, _, first_ended), (_, second_started, _) = shown
    assert second_started >= first_ended, "a kernel's time must not include waiting for the last"


def test_an_exported_program_is_copied_and_left_as_it_was():
    layer, x = nn.Linear(64, 64).eval(), torch.randn(2, 64)
    exported = torch.onnx.export(layer, (x,), dynamo=True, verbose=False)
    before, expected = exported.model_proto.SerializeToString(), layer(x)
    model = kernym.compile(exported)
    assert exported.model_proto.SerializeToString() == before
    layer.weight.zero_()
    assert_same(model(x), expected)


def test_a_bug_of_ours_is_raised_and_not_left_to_pytorch(monkeypatch):
    def fail(*_, **__):
        raise kernym.InternalError("a broken invariant")

    monkeypatch.setattr("kernym.backend.kernels.request", fail)
    with pytest.raises(kernym.InternalError, match="a broken invariant"):
        compiled(nn.Linear(4, 4))(torch.randn(2, 4))
