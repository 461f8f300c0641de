"""What is done to the exporter's graph in place of its optimiser, which changes values."""

from collections.abc import Sequence

from onnx_ir.passes import common
from onnxscript import ir, rewriter
from onnxscript.rewriter.rules import common as rules

# The compiler folds a batch norm only into a convolution.
FOLDS = [rules.fuse_batchnorm_into_gemm_rule, rules.fuse_batchnorm_into_conv_transpose_rule]
HALVES = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)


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
    # These rules compute in the weights' own type, in which halves would overflow.
    if not any(weight.dtype in HALVES for weight in graph.initializers.values()):
        rewriter.RewritePass(FOLDS)(model)
