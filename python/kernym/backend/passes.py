"""What is done to the exporter's graph in place of its optimiser, which changes values."""

import ast
import math
from collections.abc import Sequence

from onnx_ir.passes import common
from onnxscript import ir, rewriter
from onnxscript.rewriter.rules.common import _fuse_batchnorm

# The compiler folds a batch norm only into a convolution.
FOLDS = (_fuse_batchnorm.FuseBatchNormIntoGemm, _fuse_batchnorm.FuseBatchNormIntoConvTranspose)
HALVES = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
SCOPES = "pkg.torch.onnx.name_scopes"
# What the compiler reads of a node's metadata.
ORIGINS = (SCOPES, "pkg.torch.onnx.stack_trace", "pkg.onnxscript.rewriter.rule_name")
# The optimiser stores what an operator makes of constants that are no larger than this.
FOLDED_ELEMENTS = 8192


def finish(model: ir.Model, inputs: Sequence[str]) -> None:
    """Makes the weights that `inputs` names the last inputs, and drops nodes that do nothing."""
    graph = model.graph
    weights = [graph.initializers.pop(name) for name in inputs]
    for weight in weights:
        weight.const_value = None
    graph.inputs.extend(weights)
    ir.passes.Sequential(
        common.InlinePass(),
        common.IdentityEliminationPass(),
        common.RemoveUnusedNodesPass(),
        common.DeduplicateInitializersPass(),
        common.CommonSubexpressionEliminationPass(),
        common.NameFixPass(),
    )(model)
    # These rules compute in the weights' own type, in which halves would overflow.
    if not any(weight.dtype in HALVES for weight in graph.initializers.values()):
        # A rule keeps the last graph that it saw, and so that graph's weights, so each is new.
        rewriter.RewritePass([fold().rule() for fold in FOLDS])(model)
    for node in graph:
        bias = node.inputs[2] if node.op_type == "Gemm" and len(node.inputs) == 3 else None
        if bias is not None and bias.const_value is not None and not bias.const_value.numpy().any():
            node.resize_inputs(2)
        # The rest holds memory addresses, which would give every process its own key in the cache.
        for key in node.metadata_props.keys() - ORIGINS:
            del node.metadata_props[key]
    _separate_calls(graph, weights)


def _separate_calls(graph: ir.Graph, weights: Sequence[ir.Value]) -> None:
    """Gives `_call2` to the same layers as in an ONNX file that the optimiser has been over.

    The importer starts a new call when a module applies a stored tensor again, or after a node of
    another module. Here, weights may be inputs, and small tables that are made from them are not
    stored. So where a module applies one of those again, an unused node of another is put in.
    """
    stored = {value: value for value in [*weights, *graph.initializers.values()]}
    running: dict[str, set[object]] = {}
    for node in list(graph):
        inputs = [x for x in node.inputs if x is not None]
        if all(x in stored for x in inputs):
            if node.op_type == "Transpose":
                stored[node.outputs[0]] = stored[inputs[0]]
            elif len(node.outputs) == 1 and all(_size(x) <= FOLDED_ELEMENTS for x in inputs):
                stored[node.outputs[0]] = node.outputs[0]
        elif SCOPES in node.metadata_props:
            path = ["", *ast.literal_eval(node.metadata_props[SCOPES])][-2]
            tables = (x for x in inputs if x in stored and x.dtype != ir.DataType.INT64)
            uses = {(node.op_type, stored[x]) for x in tables if _size(stored[x]) > 1}
            running = {m: used for m, used in running.items() if f"{path}.".startswith(f"{m}.")}
            if path and uses & running.get(path, set()):
                variable = [x for x in inputs if x not in stored][:1]
                scopes = {SCOPES: repr([f"{path} again", ""])}
                graph.insert_before(node, ir.Node("", "Identity", variable, metadata_props=scopes))
                running[path].clear()
            running.setdefault(path, set()).update(uses)


def _size(value: ir.Value) -> int:
    """The steps inside one operator have no shapes, and count as numbers."""
    return 1 if value.shape is None else math.prod(value.shape.numpy())
