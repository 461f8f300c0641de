"""The ATen operators that are compiled. tests/python/package/operators.py compares them with eager.

An operator that is not here is still compiled if PyTorch itself defines it by others that are.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from . import pointwise, tensors
from .nodes import HALVES, Value, emit


@dataclass(frozen=True)
class Rule:
    # Takes the fake result and the arguments. With none, the exporter's translation is used.
    translate: Callable[..., Value] | None = None
    # The positions of the arguments that PyTorch converts to the type that it computes in.
    operands: tuple[int, ...] = ()
    # Whether that type is the operands' common one, as in a comparison, and not the result's.
    compares: bool = False
    # Whether it has several steps, between which PyTorch keeps halves in f32.
    widens: bool = False
    # Takes the arguments as attributes, and says whether the translation is right for them.
    holds: Callable[[Any], object] = lambda _: True


RULES: dict[str, Rule] = {}


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


def _rule(names: str, translate: Callable[..., Value] | None = None, *at: int, **how: Any) -> None:
    RULES.update(dict.fromkeys(_names(names), Rule(translate, at, **how)))


def _each(stems: str, overloads: str = "Tensor Scalar") -> str:
    return " ".join(
        f"{stem}.{overload}" for stem in stems.split() for overload in overloads.split()
    )


def _no_halves(a: Any) -> bool:
    return not any(getattr(x, "dtype", None) in HALVES for x in vars(a).values())


def _fits_f32(a: Any) -> bool:
    """The exporter writes the operator's constants as f32."""
    return bool(a.self.dtype != torch.float64)


def _has_plain_factors(a: Any) -> bool:
    """A `beta` of 0 hides NaN. The exporter rounds the factors to f32 or to the operands' type."""
    return a.alpha == a.beta == 1 or (a.beta != 0 and a.self.dtype == torch.float32)


def _moves_nothing(a: Any) -> bool:
    """Otherwise, what `as_strided` reads depends on a layout in memory, which ONNX lacks."""
    if a.storage_offset is not None or list(a.size) != list(a.self.shape):
        return False
    axes = zip(a.size, a.stride, a.self.stride(), strict=True)
    return all(size == 1 or new == old for size, new, old in axes)


def _has_integer_indices(a: Any) -> bool:
    return all(x is None or x.dtype in (torch.int32, torch.int64) for x in a.indices)


# Functions of single elements.
_rule("abs neg reciprocal sqrt rsqrt exp exp2 log erf sigmoid relu", None, 0)
_rule("sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh bitwise_not", None, 0)
_rule("silu mish hardswish relu6", None, 0)
_rule("selu celu leaky_relu hardsigmoid", None, 0, holds=_fits_f32)
_rule("deg2rad rad2deg", None, 0, widens=True, holds=_fits_f32)
_rule("frac glu", None, 0, widens=True)
_rule("maximum minimum pow.Tensor_Tensor prelu _prelu_kernel", None, 0, 1)
_rule("clamp_min.Tensor clamp_max.Tensor", None, 0, 1)
_rule("clamp.Tensor", None, 0, 1, 2)
_rule(_each("lerp"), None, 0, 1, 2, widens=True)
_rule("logical_not")
_rule("logical_and logical_or logical_xor", None, 0, 1, compares=True)
_rule(_each("eq ne lt le gt ge"), None, 0, 1, compares=True)
_rule(_each("bitwise_and bitwise_or bitwise_xor", "Tensor Scalar Scalar_Tensor"), None, 0, 1)
for _name, _direction in (("left", "LEFT"), ("right", "RIGHT")):
    _rule(
        _each(f"bitwise_{_name}_shift", "Tensor Tensor_Scalar Scalar_Tensor")
        + f" {_each(f'__{_name[0]}shift__')}",
        lambda _, a, b, way=_direction: emit("BitShift", a, b, direction=way),
        0,
        1,
    )
_rule(_each("add"), pointwise.add, 0, 1)
_rule(_each("sub"), pointwise.sub, 0, 1)
_rule(_each("rsub"), lambda out, a, b, alpha: pointwise.sub(out, b, a, alpha), 0, 1)
_rule(_each("mul"), pointwise.mul, 0, 1)
_rule(_each("div"), pointwise.divide, 0, 1)
_rule("prims.div", pointwise.divide, 0, 1, holds=lambda a: a.self.is_floating_point())
# PyTorch rounds the steps of these to halves on some devices, and not on others.
_rule("div.Tensor_mode div.Scalar_mode", pointwise.divide, 0, 1, holds=_no_halves)
_floor_divide = partial(pointwise.divide, mode="floor")
_rule("floor_divide floor_divide.Scalar", _floor_divide, 0, 1, holds=_no_halves)
_rule("round.decimals", pointwise.round_to, 0, holds=_no_halves)
_rule(_each("remainder", "Tensor Scalar Scalar_Tensor"), pointwise.remainder, 0, 1)
_rule(_each("fmod"), pointwise.fmod, 0, 1)
_rule("pow.Tensor_Scalar", pointwise.power, 0)
_rule("pow.Scalar", pointwise.function("Pow"), 0, 1)
_rule("log1p", pointwise.function("Log1p"), 0)
_rule("expm1", pointwise.function("Expm1"), 0)
_rule("log2", pointwise.logarithm(2), 0)
_rule("log10", pointwise.logarithm(10), 0)
_rule("floor", pointwise.rounding("Floor"))
_rule("ceil", pointwise.rounding("Ceil"))
_rule("round", pointwise.rounding("Round"))
_rule("trunc", pointwise.trunc)
_rule("isnan", pointwise.test("IsNaN"))
_rule("isinf", pointwise.test("IsInf"))
_rule("isfinite", holds=lambda a: a.self.is_floating_point())
_rule("sign sgn", pointwise.sign)
_rule("atan2", pointwise.atan2, 0, 1, widens=True)
_rule("gelu", lambda _, x, kind: emit("Gelu", x, approximate=kind))
_rule("elu", pointwise.elu, 0, widens=True)
_rule("softplus", pointwise.softplus, 0, widens=True)
_rule("log_sigmoid", pointwise.log_sigmoid)
_rule("clamp hardtanh", pointwise.function("Clip"), 0, 1, 2)
_rule("clamp_min", pointwise.function("Clip"), 0, 1)
_rule("clamp_max", lambda _, x, bound: emit("Clip", x, None, bound), 0, 1)
_rule(_each("where", "self Scalar ScalarSelf ScalarOther"), pointwise.function("Where"), 1, 2)
_rule(_each("masked_fill"), lambda _, x, mask, value: emit("Where", mask, value, x), 0, 2)
_rule("_to_copy prims.convert_element_type", pointwise.convert)
_rule("copy fill.Tensor", tensors.copy)

# Tensors that are made from numbers.
_rule("zeros zeros_like new_zeros zero", lambda out, *_: tensors.filled(out, 0))
_rule("empty.memory_format empty_like empty_strided", lambda out, *_: tensors.filled(out, 0))
_rule("empty_permuted new_empty new_empty_strided", lambda out, *_: tensors.filled(out, 0))
_rule("ones ones_like new_ones", lambda out, *_: tensors.filled(out, 1))
_rule("scalar_tensor", lambda out, number, *_: tensors.filled(out, number))
_rule("full full_like fill.Scalar", lambda out, _, number, *__: tensors.filled(out, number))
_rule("new_full", lambda out, _, __, number, *___: tensors.filled(out, number))
# PyTorch computes these at compile time.
EVALUATED = _names(
    """arange arange.start arange.start_step prims.iota linspace logspace eye eye.m tril_indices
    triu_indices fft_fftfreq fft_rfftfreq hann_window hann_window.periodic hamming_window
    hamming_window.periodic hamming_window.periodic_alpha hamming_window.periodic_alpha_beta
    blackman_window blackman_window.periodic bartlett_window bartlett_window.periodic kaiser_window
    kaiser_window.periodic kaiser_window.beta"""
)
_rule(" ".join(EVALUATED))

# Views, and copies that only move elements.
_rule("alias clone detach lift_fresh_copy prims.view_of view _unsafe_view view_copy", tensors.view)
_rule("unsqueeze squeeze squeeze.dim squeeze.dims prims.squeeze prims.split_dim", tensors.view)
_rule("prims.reshape prims.collapse_view view_as_real view_as_complex", tensors.view)
_rule("as_strided", tensors.restride, holds=_moves_nothing)
_rule("expand", tensors.expand)
_rule("prims.broadcast_in_dim", tensors.broadcast)
_rule("split.Tensor split_with_sizes unsafe_split.Tensor unsafe_split_with_sizes", tensors.split)
_rule("diagonal diagonal_copy", tensors.diagonal)
_rule("permute prims.transpose t transpose.int slice.Tensor select.int unbind.int unfold flip roll")
_rule("repeat repeat_interleave.self_int tril triu pixel_shuffle pixel_unshuffle")
_rule("cat stack", None, 0)
_rule("slice_scatter select_scatter", None, 0, 1)
_rule("im2col", holds=lambda a: a.self.dim() == 4)
_rule("col2im", holds=lambda a: a.self.dim() == 3)
_rule("constant_pad_nd", tensors.pad)
_rule("pad", holds=lambda a: a.mode == "circular" and min(a.pad) >= 0)
for _rank in "123":
    _rule(f"reflection_pad{_rank}d replication_pad{_rank}d", holds=lambda a: min(a.padding) >= 0)

# Look-ups and scatters.
_rule("embedding", tensors.embedding)
_rule("index_select", tensors.index_select)
_rule("gather", tensors.gather)
_rule("one_hot", tensors.one_hot)
_rule("index.Tensor _unsafe_index.Tensor index_put _unsafe_index_put", holds=_has_integer_indices)
_rule("scatter.src scatter.value", tensors.scatter)
_rule("index_copy", tensors.index_copy)
_rule("index_add", tensors.index_add)
_rule("index_fill.int_Scalar index_fill.int_Tensor", tensors.index_fill, 3)
_rule("scatter_add", partial(tensors.scatter, reduce="sum"))
_rule("scatter_reduce.two", tensors.scatter, holds=lambda a: a.reduce != "mean")

# Reductions, scans and sorts.
_rule("sum sum.dim_IntList", tensors.reduction("ReduceSum"), 0)
_rule("prims.sum", tensors.reduction("ReduceSum"), 0, holds=lambda a: a.dims or not a.inp.dim())
_rule("mean mean.dim", tensors.reduction("ReduceMean"), 0)
_rule("prod prod.dim_int", tensors.reduction("ReduceProd"), 0)
_rule("max amax", tensors.reduction("ReduceMax"))
_rule("min amin", tensors.reduction("ReduceMin"))
_rule("logsumexp", tensors.reduction("ReduceLogSumExp"), 0)
_rule("max.dim min.dim all all.dim any any.dim topk sort")
_rule("all.dims any.dims", holds=lambda a: a.dim is None or len(a.dim))
_rule("argmax argmin", holds=lambda a: a.dim is not None or not a.keepdim)
_rule("linalg_vector_norm", None, 0, widens=True, holds=lambda a: a.dim or not a.keepdim)
_rule(
    "prims.var", holds=lambda a: a.dims and math.prod(a.inp.shape[d] for d in a.dims) > a.correction
)
_rule("cumsum softmax.int log_softmax.int _softmax _log_softmax", None, 0)
_rule("cumprod", lambda _, x, axis, __: emit("CumProd", x, [axis]), 0)
_rule("logcumsumexp", lambda _, x, axis: emit("LogCumSumExp", x, axis=axis))

# Products and layers.
_rule("mm bmm mv dot matmul linear bilinear einsum linalg_cross linalg_det")
_rule("addmm baddbmm addbmm addmv", holds=_has_plain_factors)
_rule("convolution", tensors.convolution)
_rule("torchvision.deform_conv2d")
_rule(
    "scaled_dot_product_attention",
    tensors.attention,
    holds=lambda a: (
        not a.dropout_p
        and (a.attn_mask is None or a.attn_mask.dtype in (torch.bool, a.query.dtype))
    ),
)
for _rank in "123":
    _rule(f"max_pool{_rank}d max_pool{_rank}d_with_indices")
    _rule(f"avg_pool{_rank}d", holds=lambda a: getattr(a, "divisor_override", None) is None)
    _rule(f"upsample_nearest{_rank}d.vec", tensors.nearest("nearest"))
    _rule(f"_upsample_nearest_exact{_rank}d.vec", tensors.nearest("nearest-exact"))
for _stems, _filter in {
    "upsample_linear1d upsample_bilinear2d upsample_trilinear3d": tensors.interpolate("linear"),
    "upsample_bicubic2d": tensors.interpolate("cubic"),
    "_upsample_bilinear2d_aa": tensors.interpolate("linear", antialias=True),
    "_upsample_bicubic2d_aa": tensors.interpolate("cubic", antialias=True),
}.items():
    _rule(_each(_stems, "vec"), _filter, holds=lambda a: a.input.is_floating_point())
_rule("grid_sampler grid_sampler_2d")
_rule("layer_norm group_norm _native_batch_norm_legit_no_training")
_rule(
    "_native_batch_norm_legit _native_batch_norm_legit_functional", holds=lambda a: not a.training
)
_rule("_native_batch_norm_legit.no_stats", holds=_no_halves)
_rule("instance_norm", holds=lambda a: not a.use_input_stats or a.running_mean is None)
_rule("mse_loss", None, 0, 1, widens=True)
_rule("nll_loss", None, 0, 2, widens=True)
_rule(
    "cross_entropy_loss",
    None,
    0,
    2,
    widens=True,
    holds=lambda a: not a.label_smoothing and a.self.dim() > 1 and not a.target.is_floating_point(),
)
_rule("_fft_r2c _fft_c2c _fft_c2r polar complex _conj")
_rule("stft", holds=lambda a: not getattr(a, "align_to_window", None))

# The operators that may take or give complex numbers.
COMPLEX = _names(
    """_fft_r2c _fft_c2c _fft_c2r stft polar complex _conj abs neg add.Tensor sub.Tensor mul.Tensor
    matmul _to_copy alias clone view _unsafe_view unsqueeze squeeze.dim expand view_as_real
    view_as_complex slice.Tensor permute transpose.int t cat stack flip roll zeros"""
)

# Those for which PyTorch's decomposition matches eager. It is used where no rule holds.
DECOMPOSED = _names(
    """_adaptive_avg_pool2d adaptive_max_pool2d adaptive_max_pool3d addcdiv addcmul addmm addmv addr
    baddbmm affine_grid_generator aminmax binary_cross_entropy_with_logits
    block_diag channel_shuffle col2im im2col count_nonzero count_nonzero.dim_IntList
    cross_entropy_loss cudnn_batch_norm native_batch_norm _batch_norm_no_update instance_norm
    _native_batch_norm_legit.no_stats native_layer_norm native_group_norm diag_embed
    dist hardshrink softshrink threshold heaviside huber_loss smooth_l1_loss
    soft_margin_loss isfinite
    isneginf isposinf isin.Tensor_Tensor isin.Tensor_Scalar logaddexp logaddexp2 logit nan_to_num
    nansum nll_loss_forward nll_loss2d_forward norm.Scalar norm.ScalarOpt_dim pad renorm rot90 sinc
    special_entr special_xlog1py std.correction std_mean.correction var.correction
    var_mean.correction take trace vdot xlogy.Tensor xlogy.Scalar_Self xlogy.Scalar_Other
    _weight_norm_interface _euclidean_dist _safe_softmax _reshape_alias bucketize.Tensor
    max_unpool2d max_unpool3d alias_copy expand_copy narrow_copy permute_copy split_with_sizes_copy
    squeeze_copy squeeze_copy.dim squeeze_copy.dims t_copy transpose_copy.int unsqueeze_copy
    unfold_copy selu celu leaky_relu hardsigmoid deg2rad rad2deg"""
)
