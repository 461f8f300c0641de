"""Decides what becomes of each operator that a graph calls: a node, other operators, or PyTorch's.

The graph runs in inference mode. Composite operators such as `linear` and `layer_norm` then arrive
whole, since it is autograd that would take them apart.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from .. import _native
from . import decompose
from .formulas import SYMBOLIC, Unsupported
from .nodes import Node, Value, mapped
from .serialise import refusal
from .tape import Tape, stored

aten = torch.ops.aten
Arguments = dict[str, Any]

# They state what the graph was traced for, and test no values.
NOTES = ("_assert_tensor_metadata", "_assert_scalar", "sym_constrain_range")
# Decompositions may lead round in a circle, as that of `prims.var` does if `var` is refused.
MAX_DEPTH = 24
MAX_CONSTANT_ELEMENTS = 1 << 22


@functools.cache
def name_of(operator: Any) -> str:
    """Such as `add.Tensor`, `relu` or `torchvision.nms`."""
    name = str(operator).removesuffix(".default")
    return name.removeprefix("aten.") if operator.namespace == "aten" else f"ops.{name}"


def bind(operator: Any, args: Sequence[Any], kwargs: Arguments) -> Arguments:
    """Every argument by its name, in the schema's order."""
    bound = {}
    for position, formal in enumerate(operator._schema.arguments):
        default = formal.default_value
        bound[formal.name] = (
            args[position] if position < len(args) else kwargs.get(formal.name, default)
        )
    return bound


def call(function: Callable[..., Any], operator: Any, arguments: Arguments) -> Any:
    """Calls `function` with the arguments of `operator`."""
    formals = operator._schema.arguments
    positional = [arguments[formal.name] for formal in formals if not formal.kwarg_only]
    named = {formal.name: arguments[formal.name] for formal in formals if formal.kwarg_only}
    defaults = {
        formal.name: formal.default_value for formal in formals if formal.has_default_value()
    }
    is_given = {k: k not in defaults or not _is_same(x, defaults[k]) for k, x in named.items()}
    return function(*positional, **{key: x for key, x in named.items() if is_given[key]})


def _is_same(a: Any, b: Any) -> bool:
    return type(a) is type(b) and a == b


def tensors_in(result: Any) -> list[Tensor]:
    found: list[Tensor] = []
    mapped(result, lambda x: found.append(x) if isinstance(x, Tensor) else None)
    return found


class Recorder(TorchDispatchMode):
    """While it handles an operator it is switched off, so calls reach the fake tensors directly."""

    def __init__(self, tape: Tape) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._tape, self._depth = tape, 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name, schema = kwargs or {}, name_of(func), func._schema
        if func.namespace == "prim":
            return func(*args, **kwargs)
        if name.startswith(NOTES):
            return None
        if (
            func.namespace == "aten"
            and schema.returns
            and "Tensor" not in str(schema.returns[0].type)
        ):
            return self._query(func, args, kwargs)
        arguments = bind(func, args, kwargs)
        # Views that are out of date are taken again now, and not in the middle of an attempt.
        self._tape.read(list(arguments.values()))

        def run() -> Any:
            return func(*args, **kwargs)

        if (own := decompose.transparent(func)) is not None:
            result = self._enter(lambda: own(self._tape, *arguments.values()))
            if result is not NotImplemented:
                return result
        if decompose.is_composite(func):
            return self._composite(func, arguments, lambda: func.decompose(*args, **kwargs), run)
        if schema.is_mutable:
            return self._mutation(func, arguments, run)
        if func.is_view or name == "_unsafe_view":
            return self._view(func, arguments, run())
        return self._functional(func, arguments, run())

    def _query(self, func: Any, args: Any, kwargs: Arguments) -> Any:
        """An operator that gives numbers. They may depend on sizes, but not on elements."""
        reads_elements = torch.Tag.data_dependent_output in func.tags or func in (
            aten.item.default,
            aten.is_nonzero.default,
        )
        if reads_elements and any(getattr(x, "constant", x) is None for x in tensors_in(args)):
            raise Unsupported("it reads a tensor's elements into a Python number")
        return func(*args, **kwargs)

    def _enter(self, work: Callable[[], Any]) -> Any:
        """Records the operators that `work` calls."""
        if self._depth == MAX_DEPTH:
            raise Unsupported("its decomposition does not end")
        self._depth += 1
        try:
            with self:
                return work()
        finally:
            self._depth -= 1

    def _node(self, func: Any, arguments: Arguments, result: Any) -> Node:
        read = {key: self._tape.read(argument) for key, argument in arguments.items()}
        values = [Value.like(tensor) for tensor in tensors_in(result)]
        node = Node(name_of(func), read, values, self._tape.source, func)
        if (task := decompose.task_of(func, read)) is not None:
            node.name, node.arguments, node.operator = "kernym.task", task, None
        # A kernel on any device can read a single number from the host.
        operands = [x for x in node.operands if x.shape or x.device.type != "cpu"]
        devices = {x.device for x in (*operands, *values)}
        is_transfer = len(devices) > 1 and node.name in ("_to_copy", "copy")
        node.refusal = "" if is_transfer else refusal(node)
        if torch.Tag.nondeterministic_seeded in func.tags and not _native.has_operator(node.name):
            node.refusal = "it is random"
        return node

    def _composite(
        self, func: Any, arguments: Arguments, expand: Callable[[], Any], run: Callable[[], Any]
    ) -> Any:
        """Keeps it whole if the compiler takes it, and else takes it apart as eager does."""
        if _native.has_operator(name_of(func)) and not func._schema.is_mutable:
            node = self._node(func, arguments, result := run())
            # The parts of attention would be slower than PyTorch's own kernel for it.
            is_attention = func is aten.scaled_dot_product_attention.default
            if node.refusal is None or is_attention or not decompose.is_exact(func):
                return self._keep(node, result)
        mark = len(self._tape.nodes)
        try:
            return self._enter(expand)
        except Unsupported as error:
            if any(formal.alias_info for formal in func._schema.arguments):
                raise
            del self._tape.nodes[mark:]
            result = run()
            return self._keep(
                replace(self._node(func, arguments, result), refusal=str(error)), result
            )

    def _keep(self, node: Node, result: Any) -> Any:
        node.results = [stored(value) for value in node.results]
        self._tape.add(node)
        for tensor, value in zip(tensors_in(result), node.results, strict=False):
            self._tape.bind(tensor, value)
        return result

    def _view(self, func: Any, arguments: Arguments, result: Any) -> Any:
        if not isinstance(result, Tensor):
            raise Unsupported(f"kernym has no definition of `{name_of(func)}`")
        node = replace(self._node(func, arguments, result), is_view=True)
        parent = self._tape.alias(next(iter(arguments.values())))
        self._tape.add(node)
        self._tape.bind(result, node.results[0], parent)
        return result

    def _functional(self, func: Any, arguments: Arguments, result: Any) -> Any:
        node = self._node(func, arguments, result)
        if not node.refusal:
            return self._keep(node, result)
        if _is_constant(node, arguments):
            make = functools.partial(call, func, func, arguments)
            constant = replace(node.results[0], constant=make)
            self._tape.bind(result, self._tape.copy(constant, constant))
            return result
        expand, mark = decompose.opaque(func, self._tape), len(self._tape.nodes)
        if expand is not None:
            try:
                if self._adopt(self._enter(lambda: call(expand, func, arguments)), result, mark):
                    return result
            except _native.InternalError:
                raise
            except Exception:
                # PyTorch's decompositions do not cover every argument that its kernels take.
                pass
            del self._tape.nodes[mark:]
        return self._keep(node, result)

    def _adopt(self, found: Any, result: Any, mark: int) -> bool:
        """Gives `result` the contents that its decomposition `found`, if all of that compiles."""
        if found is NotImplemented or any(node.refusal for node in self._tape.nodes[mark:]):
            return False
        for ours, theirs in zip(tensors_in(found), tensors_in(result), strict=True):
            if ours.shape != theirs.shape:
                return False
            self._tape.bind(theirs, self._tape.copy(self._tape.read(ours), Value.like(theirs)))
        return True

    def _mutation(self, func: Any, arguments: Arguments, run: Callable[[], Any]) -> Any:
        formals = func._schema.arguments
        written = [it.name for it in formals if it.alias_info and it.alias_info.is_write]
        targets = tensors_in([arguments[name] for name in written])
        twin = decompose.functional_twin(func)
        if torch.Tag.inplace_view in func.tags:
            return self._reshape_in_place(func, twin, arguments, run)
        if twin is None and (expand := decompose.opaque(func, self._tape)) is not None:
            return self._enter(lambda: call(expand, func, arguments))
        if twin is None:
            node = self._node(func, arguments, result := run())
            fresh = [x for x in tensors_in(result) if not any(x is target for target in targets)]
            node.results, node.written = [Value.like(x) for x in (*fresh, *targets)], written
            self._keep(node, fresh)
            contents = node.results[len(fresh) :]
        else:
            given = {
                it.name: arguments.get(it.name, it.default_value) for it in twin._schema.arguments
            }
            if "dtype" in given and given["dtype"] is None:
                given["dtype"] = targets[0].dtype
            contents = self._tape.read(tensors_in(self._enter(lambda: call(twin, twin, given))))
            result = run()
        for target, value in zip(targets, contents, strict=True):
            if tuple(target.shape) != self._tape.alias(target).value.shape:
                raise Unsupported("it resizes a tensor")
            self._tape.write(target, value)
        return result

    def _reshape_in_place(
        self, func: Any, twin: Any, arguments: Arguments, run: Callable[[], Any]
    ) -> Any:
        key, tensor = next(iter(arguments.items()))
        if twin is None or not twin.is_view or self._tape.alias(tensor) in self._tape.inputs:
            raise Unsupported(f"it changes a tensor's shape or memory with `{name_of(func)}`")
        self._tape.hand_over(tensor, before := aten.alias(tensor))
        view = self._tape.alias(self._enter(lambda: call(twin, twin, arguments | {key: before})))
        self._tape.bind(tensor, view.value, view.parent)
        return run()


def _is_constant(node: Node, arguments: Arguments) -> bool:
    """Whether PyTorch can compute it once and for all, as it can a window or `linspace`."""
    leaves: list[Any] = []
    mapped(list(arguments.values()), leaves.append)
    return (
        node.operator.namespace == "aten"
        and torch.Tag.nondeterministic_seeded not in node.operator.tags
        and not any(isinstance(leaf, (Tensor, *SYMBOLIC)) for leaf in leaves)
        and len(node.results) == 1
        and torch.Size(node.results[0].shape).numel() <= MAX_CONSTANT_ELEMENTS
    )
