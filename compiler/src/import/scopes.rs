//! Reads what each exporter records about where one node or weight came from.

use kernym_naming::scope::{NAME_SCOPES, dynamo_module, legacy_module};

use super::operators;
use super::proto::{NodeProto, lookup};

/// Prefixes of the names of those TensorFlow operators that have no ONNX operator of the same name.
const TENSORFLOW_OPERATORS: &str = "AddN AddV2 AvgPool BatchMatMul BiasAdd ConcatV2 Conv1D Conv2D \
    Conv3D Depthwise ExpandDims FusedBatchNorm GatherV2 Maximum MaxPool Minimum ReadVariableOp \
    RealDiv Relu6 Resize ResourceGather Rsqrt Square StridedSlice Tensordot batchnorm concat \
    convolution depthwise embedding_lookup moments mul strided_slice truediv";

/// A module path, by the exporter that wrote it.
#[derive(Debug, PartialEq)]
pub(super) enum Scope {
    /// torch.onnx's default exporter, which does not tell the calls of a module apart.
    Dynamo(String),
    /// The TorchScript exporter, which appends `_1`, `_2` and so on for later calls.
    Legacy(String),
    TensorFlow(String),
}

impl Scope {
    pub fn of(node: &NodeProto) -> Option<Self> {
        if let Some(scopes) = lookup(&node.metadata_props, NAME_SCOPES) {
            return dynamo_module(scopes).map(Self::Dynamo);
        }
        // An optimiser may drop a node's name and keep its output's.
        let name = if node.name.is_empty() { node.output.first()? } else { &node.name };
        if name.starts_with('/') {
            legacy_module(name).map(Self::Legacy)
        } else {
            tensorflow_path(name, &node.op_type).map(Self::TensorFlow)
        }
    }

    pub fn into_path(self) -> String {
        let (Self::Dynamo(path) | Self::Legacy(path) | Self::TensorFlow(path)) = self;
        path
    }
}

/// `model/dense_1/BiasAdd:0` gives `model.dense_1`. Converters join fused names with `;`.
fn tensorflow_path(name: &str, op_type: &str) -> Option<String> {
    let mut segments: Vec<&str> = name.split(';').next()?.split('/').collect();
    let whole = segments.len();
    let is_operator = |segment: &str, last: bool| {
        let word = segment.split(['_', ':']).next().unwrap_or(segment);
        // Keras layers are often named like operators, as in `relu` or `depthwise_conv2d`. But a
        // layer is never the last segment.
        let known = |start| if last { segment.starts_with(start) } else { word == start };
        let lower_case_layer = !last && segment.contains('_');
        operators::standard(word).is_some()
            || (last && word.eq_ignore_ascii_case(op_type))
            || (!lower_case_layer && TENSORFLOW_OPERATORS.split(' ').any(known))
    };
    while segments.len() > 1 && is_operator(segments[segments.len() - 1], segments.len() == whole) {
        segments.pop();
    }
    (segments.len() < whole).then(|| segments.join("."))
}

/// Whether the exporter folded a batch norm into `node`, and left it the batch norm's scope.
pub(super) fn has_batch_norm_scope(node: &NodeProto) -> bool {
    let rules = lookup(&node.metadata_props, "pkg.onnxscript.rewriter.rule_name");
    rules.is_some_and(|rules| rules.contains("FuseBatchNormInto"))
}

/// The module that owns the parameter `name`, if the name says.
pub(super) fn weight_module(name: &str) -> Option<String> {
    if name.contains('/') {
        return tensorflow_path(name, "").filter(|_| !name.starts_with('/'));
    }
    let module = match name.rsplit_once('.') {
        // `input.1` is a counter, not a parameter.
        Some((module, own)) if own.starts_with(char::is_alphabetic) => module,
        _ => ["_weight", "_bias", "_gamma"].iter().find_map(|own| name.strip_suffix(own))?,
    };
    (!module.is_empty()).then(|| module.into())
}

/// Whether the name of `node` is empty or was made by a tool, like `node_add_3` or `Conv_12`.
pub(super) fn has_generated_name(node: &NodeProto) -> bool {
    let name = &node.name;
    let stem = name.trim_end_matches(|c: char| c.is_ascii_digit() || c == '_');
    name.is_empty()
        || name.starts_with("node_")
        || stem == node.op_type
        || ["QuantizeLinear", "DequantizeLinear", "_quant", "_cast"]
            .iter()
            .any(|s| name.contains(s))
}

/// The path, the line and the function of the innermost frame of the recorded Python stack that is
/// not PyTorch's own.
fn authors_frame(node: &NodeProto) -> Option<[&str; 3]> {
    let legacy_stack = str::from_utf8(&node.doc_string).unwrap_or_default();
    let frames: Vec<_> = match lookup(&node.metadata_props, "pkg.torch.onnx.stack_trace") {
        Some(stack) => stack.lines().rev().filter_map(traceback_frame).collect(),
        None => legacy_stack.lines().filter_map(torchscript_frame).collect(),
    };
    let is_authors = |path: &str| !path.split(['/', '\\']).any(|folder| folder == "torch");
    frames.iter().find(|[path, ..]| is_authors(path)).or(frames.first()).copied()
}

/// The author's `file:line`.
pub(super) fn location(node: &NodeProto) -> Option<String> {
    let [path, line, _] = authors_frame(node)?;
    // The folders are dropped, since they exist only on the machine that exported the model.
    Some(format!("{}:{}", path.rsplit(['/', '\\']).next()?, line.parse::<u32>().ok()?))
}

/// The function that holds that line.
pub(super) fn function(node: &NodeProto) -> Option<&str> {
    authors_frame(node).map(|[.., function]| function.trim_end())
}

/// Splits the recorded Python stack at its innermost `forward`, which is the node's own module's.
pub(super) fn split_stack(node: &NodeProto) -> (&str, &str) {
    let stack = lookup(&node.metadata_props, "pkg.torch.onnx.stack_trace").unwrap_or_default();
    let own = stack.rfind(", in forward").and_then(|end| stack[..end].rfind("File \""));
    stack.split_at(own.unwrap_or(0))
}

/// Splits `File "path", line 7, in forward`.
fn traceback_frame(text: &str) -> Option<[&str; 3]> {
    let (path, rest) = text.trim_start().strip_prefix("File \"")?.split_once("\", line ")?;
    let (line, function) = rest.split_once(", in ").unwrap_or((rest, ""));
    Some([path, line, function])
}

/// Splits `path(7): forward`.
fn torchscript_frame(text: &str) -> Option<[&str; 3]> {
    let (place, function) = text.split_once("): ")?;
    place.rsplit_once('(').map(|(path, line)| [path, line, function])
}
