"""What is done to the exporter's graph in place of its optimiser, which changes values."""

import ast
from collections.abc import Sequence

from onnx_ir.passes import common
from onnxscript import ir, rewriter
from onnxscript.rewriter.rules.common import _fuse_batchnorm

# The compiler folds a batch norm only into a convolution.
FOLDS = (_fuse_batchnorm.FuseBatchNormIntoGemm, _fuse_batchnorm.FuseBatchNormIntoConvTranspose)
HALVES = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
SCOPES = "pkg.torch.onnx.name_scopes"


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
        common.CommonSubexpressionEliminationPass(),
        common.NameFixPass(),
    )(model)
    _separate_calls(graph, weights)
    # These rules compute in the weights' own type, in which halves would overflow.
    if not any(weight.dtype in HALVES for weight in graph.initializers.values()):
        # A rule keeps the last graph that it saw, and so that graph's weights, so each is new.
        rewriter.RewritePass([fold().rule() for fold in FOLDS])(model)


def _separate_calls(graph: ir.Graph, weights: Sequence[ir.Value]) -> None:
    """Keeps `_call2` in the symbols of a module that runs twice in a row.

    The importer starts a new call when a module applies a constant weight again, or after a node
    of another module. These weights are not constant, so an unused node of that kind is put in.
    """
    origins = {weight: weight for weight in weights if max(weight.shape or [1]) != 1}
    running: dict[str, set[object]] = {}
    for node in list(graph):
        uses = {(node.op_type, origins[x]) for x in node.inputs if x in origins}
        if node.op_type == "Transpose" and node.inputs[0] in origins:
            origins[node.outputs[0]] = origins[node.inputs[0]]
        elif node.inputs and SCOPES in node.metadata_props:
            path = ["", *ast.literal_eval(node.metadata_props[SCOPES])][-2]
            running = {m: used for m, used in running.items() if f"{path}.".startswith(f"{m}.")}
            if path and uses & running.get(path, set()):
                scopes = {SCOPES: repr([f"{path} again", ""])}
                between = ir.Node("", "Identity", node.inputs[:1], metadata_props=scopes)
                graph.insert_before(node, between)
                running[path].clear()
            running.setdefault(path, set()).update(uses)
