//! Which operators can be imported from the oldest opsets.

use crate::error::{Result, refuse};

/// Earlier opsets broadcast by other rules, and many operators had other attributes.
const OLDEST_OPSET: i64 = 7;

/// These meant the same in every earlier opset.
const UNCHANGED: &str = "Abs AveragePool Ceil Constant Conv Exp Flatten Floor Gather \
    GlobalAveragePool GlobalMaxPool Identity LeakyRelu Log LogSoftmax LRN MatMul MaxPool Neg Not \
    Reciprocal Relu Shape Sigmoid Size Softmax Softplus Softsign Sqrt Squeeze Tanh Transpose \
    Unsqueeze";

pub(in crate::import) fn check_opset(op_type: &str, opset: i64) -> Result<()> {
    if opset < OLDEST_OPSET && !UNCHANGED.split(' ').any(|name| name == op_type) {
        refuse!(
            "opset {opset} is older than {OLDEST_OPSET}; upgrade it with onnx.version_converter"
        );
    }
    Ok(())
}
