"""Applies the rules to an exported program, with none of the exporter's rewrites that round."""

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from onnxscript import ir
from torch import Tensor, fx
from torch._export.utils import _is_cia_op
from torch.export import ExportedProgram
from torch.onnx._internal.exporter import _core, _dispatching, _registration

from ..static import Unsupported
from .nodes import HALVES, Value, cast, constant, emit, reshape, torch_type
from .rules import COMPLEX, DECOMPOSED, EVALUATED, RULES
from .tensors import filled

# They state what the graph was traced for, and test no values.
NOTES = ("_assert_tensor_metadata", "sym_constrain_range_for_size")
SUMS = ("add", "sub", "rsub")
SCALINGS = ("mul", "div")
PRODUCTS = ("matmul", "mm", "bmm", "einsum", "scaled_dot_product_attention")
# The compiler finds a spelled-out GELU by these, and then uses its own.
GELU_NUMBERS = (0.044715, math.sqrt(2 / math.pi), math.sqrt(2), math.sqrt(0.5))


def to_onnx(exported: ExportedProgram) -> torch.onnx.ONNXProgram:
    """Raises `Unsupported` for an operator that no rule covers."""
    exported = exported.run_decompositions(_decompositions())
    signature = exported.graph_signature
    if signature.buffers_to_mutate or signature.user_inputs_to_mutate:
        raise Unsupported("it updates running statistics; call model.eval() first")
    nodes = [n for n in exported.graph.nodes if n.op == "call_function"]
    calls = [Call(n) for n in nodes if n.target is not operator.getitem and _name(n) not in NOTES]
    for node in (node for node in nodes if _name(node) in NOTES):
        exported.graph.erase_node(node)
    for call in calls:
        arguments: Any = (call, *call.sources)
        call.node.target, call.node.args, call.node.kwargs = _translate, arguments, {}
    return _core._exported_program_to_onnx_program(exported, registry=_registry())


def _translate(call: Any, *values: Any) -> Any:
    """The one function that the exporter calls."""
    return call.translate(values)


@functools.cache
def _registry() -> _registration.ONNXRegistry:
    """Making it takes most of a small graph's time."""
    registry = _registration.ONNXRegistry.from_torchlib()
    for is_complex in (False, True):
        registry.register_op(_translate, _translate, is_complex)
    return registry


def _name(target: Any) -> str:
    """Such as `add.Tensor` or `relu`."""
    target = target.target if isinstance(target, fx.Node) else target
    return str(target).removeprefix("aten.").removesuffix(".default")


def _stem(node: fx.Node) -> str:
    return _name(node).partition(".")[0]


def _bind(target: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Every argument, in the schema's order."""
    bound = {}
    for position, formal in enumerate(target._schema.arguments):
        given = args[position] if position < len(args) else kwargs.get(formal.name)
        given = formal.default_value if given is None else given
        # One size stands for that of each axis.
        is_short = formal.N and isinstance(given, list | tuple) and len(given) == 1
        bound[formal.name] = list(given) * formal.N if is_short and formal.N else given
    return bound


def _decompositions() -> dict[Any, Callable[..., Any]]:
    """A composite operator's decomposition is what eager runs. Others have to be listed."""

    def unless_a_rule_holds(target: Any, decompose: Any, *args: Any, **kwargs: Any) -> Any:
        if RULES[_name(target)].holds(SimpleNamespace(**_bind(target, args, kwargs))):
            return NotImplemented
        return decompose(*args, **kwargs)

    usual = dict(torch.export.default_decompositions().items())
    table = {op: way for op, way in usual.items() if _is_cia_op(op) and _name(op) not in RULES}
    for op, way in (torch._decomp.decomposition_table | usual).items():
        if (name := _name(op)) in DECOMPOSED:
            table[op] = functools.partial(unless_a_rule_holds, op, way) if name in RULES else way
    # On a GPU this would become the fused operator, which has a kernel and so is not decomposed.
    table[torch.ops.aten.rms_norm.default] = _rms_norm
    return table


def _rms_norm(x: Tensor, shape: Sequence[int], weight: Any = None, eps: Any = None) -> Any:
    composite = torch._C.DispatchKey.CompositeImplicitAutograd
    return torch.ops.aten._fused_rms_norm.default._op_dk(composite, x, shape, weight, eps)[0]


def _fakes(arguments: Any) -> Any:
    return fx.map_arg(arguments, lambda node: node.meta["val"])


class Call:
    """One node's operator and arguments, from before the graph is changed for the exporter."""

    def __init__(self, node: fx.Node) -> None:
        self.node, self.sources = node, node.all_input_nodes
        self.result: Any = node.meta.get("val")
        self._name, self._stem = _name(node), _stem(node)
        self._target: Any = node.target
        self._args, self._kwargs = node.args, node.kwargs
        self._exporters, _ = _dispatching.dispatch(node, _registry())
        if self._name not in RULES:
            if self._exporters is None:
                raise Unsupported(f"PyTorch cannot export {node.target} to ONNX")
            raise Unsupported(f"the ONNX export of {node.target} is not known to match PyTorch")
        self._rule, self._bound = RULES[self._name], _bind(node.target, node.args, node.kwargs)
        if not self._rule.holds(SimpleNamespace(**_fakes(self._bound))):
            raise Unsupported(f"PyTorch's ONNX exporter would change what {node.target} does")
        self._given = _fakes(list(self._bound.values()))
        self._first: Any = self.result[0] if isinstance(self.result, Sequence) else self.result
        tensors = [self._first, *_fakes(self.sources)]
        self._is_complex = any(isinstance(x, Tensor) and x.is_complex() for x in tensors)
        if self._is_complex and self._name not in COMPLEX:
            raise Unsupported(f"kernym does not compile {node.target} for complex numbers")
        self._only_added = all(_stem(user) == "add" for user in node.users)
        self._only_multiplied = _is_only_multiplied(node)

    def translate(self, values: Sequence[Value]) -> Any:
        of_node = dict(zip(self.sources, values, strict=True))
        arguments = list(fx.map_arg(list(self._bound.values()), of_node.__getitem__))
        if isinstance(self.result, Sequence):
            return self._apply(arguments)
        if self.result.numel() == 0:
            result = filled(self.result, 0)
        elif self._name in EVALUATED:
            result = constant(self._target(*self._args, **self._kwargs), self.result.dtype)
        elif (position := self._unchanged()) is not None:
            result = arguments[position]
        else:
            result = cast(self._apply(arguments), self.result.dtype.to_real())
        # The exporter renames what it is given, and adds a complex axis only if that has no type.
        if self._is_complex or any(result is x for x in values):
            result = emit("Identity", result)
            result.type = None
        return result

    def _unchanged(self) -> int | None:
        """The position of the argument that it gives back, if it does nothing else."""
        at = int(self._name == "slice_scatter")
        x = self._given[at] if self._given else None
        if not isinstance(x, Tensor) or (x.shape, x.dtype) != (
            self.result.shape,
            self.result.dtype,
        ):
            return None
        if self._stem in ("slice", "slice_scatter"):
            return at
        if self._stem not in ("add", "sub", *SCALINGS) or self._bound.get("rounding_mode"):
            return None
        number = self._given[1]
        if isinstance(number, Tensor) or number != (self._stem in SCALINGS):
            return None
        # Adding zero to -0 changes its sign, but not that of a longer sum, as in `sum(tensors)`.
        return at if self._stem != "add" or self._only_added or not x.is_floating_point() else None

    def _apply(self, arguments: list[Any]) -> Any:
        dtype = self._convert_operands(arguments)
        translate = self._rule.translate
        if self._is_complex and (self._rule.operands or self._name == "_to_copy"):
            translate = None
        if translate:
            return translate(self.result, *arguments)
        assert self._exporters is not None
        named = dict(zip(self._bound, arguments, strict=True))
        if self._name == "_to_copy":
            return self._exporters(arguments[0], _core.torch_dtype_to_onnx_dtype(self.result.dtype))
        # Numbers have become tensors, and the operands have the type that `dtype` asks for.
        function = self._for_tensors() if self._stem.startswith("bitwise") else self._exporters
        positional = [named[name] for name in list(named)[: len(self._args)] if name != "dtype"]
        result = function(*positional, **{k: named[k] for k in self._kwargs if k != "dtype"})
        if isinstance(result, ir.Value) and result.dtype is None:
            is_bool = self._rule.compares or self._stem in ("all", "any")
            dtype = torch.bool if is_bool else dtype
            result.dtype = _core.torch_dtype_to_onnx_dtype(dtype.to_real())
        return result

    def _for_tensors(self) -> Any:
        packet = self._target.overloadpacket
        return _registry().get_decomps(getattr(packet, "Tensor", self._target))[0].onnx_function

    def _convert_operands(self, arguments: list[Any]) -> torch.dtype:
        """Gives the operands the type that PyTorch computes in, and says which that is."""
        rule, given = self._rule, self._given
        dtype = torch.result_type(*given[:2]) if rule.compares else self._first.dtype
        exact = [at for at in rule.operands if dtype in HALVES and self._stays_exact(at, dtype)]
        widens = exact or rule.widens or (self._stem in SUMS and self._bound["alpha"] != 1)
        wide = torch.float32 if dtype in HALVES and rule.operands and widens else dtype
        for at in rule.operands:
            own = wide if at in exact else dtype
            if isinstance(given[at], list | tuple):
                pairs = zip(arguments[at], given[at], strict=True)
                arguments[at] = [_operand(x, fake, own, wide) for x, fake in pairs]
            elif given[at] is not None:
                arguments[at] = _operand(arguments[at], given[at], own, wide)
        return wide

    def _stays_exact(self, at: int, half: torch.dtype) -> bool:
        """Whether an operand is a number that PyTorch does not round to the others' half type."""
        x, on_gpu = self._given[at], self._first.is_cuda
        if not (self._stem in SCALINGS and at == 1 or self._stem in SCALINGS + SUMS and on_gpu):
            return False
        if isinstance(x, Tensor):
            return x.dim() == 0 and x.is_cpu and x.dtype != half
        error = abs(torch.tensor(x, dtype=half, device="cpu").item() - x)
        # Casts would hide attention's scale and GELU from the compiler's rewrites.
        is_rewritten = self._stem in SCALINGS and (
            self._only_multiplied or any(math.isclose(x, n, rel_tol=1e-7) for n in GELU_NUMBERS)
        )
        return bool(error > (abs(x) * torch.finfo(half).eps / 2 if is_rewritten else 0))


def _is_only_multiplied(node: fx.Node) -> bool:
    """Whether nothing but matrix products reads it, directly or through views."""
    return bool(node.users) and all(
        _stem(user) in PRODUCTS
        or (getattr(user.target, "is_view", False) or _stem(user) in ("clone", "_unsafe_view"))
        and _is_only_multiplied(user)
        for user in node.users
    )


def _operand(x: Any, given: Any, dtype: torch.dtype, wide: torch.dtype) -> Value:
    """Rounds a tensor or a number to `dtype`, and then holds it in `wide`."""
    if not isinstance(given, Tensor):
        return cast(constant(x, dtype), wide.to_real())
    if given.is_complex() or not dtype.is_complex:
        return cast(cast(x, dtype.to_real()), wide.to_real())
    real = reshape(cast(x, dtype.to_real()), [*given.shape, 1])
    return emit("Concat", real, emit("Expand", constant(0, torch_type(real)), real.shape), axis=-1)
