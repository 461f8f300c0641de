//! Which operators take the narrow types.

use crate::error::{Result, refuse};
use crate::graph::Build;
use crate::import::node::Node;

/// These convert elements, or only move them. So do the operators on sequences and optionals.
const TAKERS: &str = "BitCast Cast CastLike Compress Concat DepthToSpace DequantizeLinear Expand \
    Flatten Gather GatherBlockQuantized GatherElements GatherND Identity If Loop Pad QuantizeLinear \
    Reshape Scan Shape Size Slice SpaceToDepth Split Squeeze TensorScatter Tile Transpose \
    Unsqueeze Where";

/// Refuses a narrow input of an operator that would compute with it.
pub(in crate::import) fn admit_narrow(node: &mut Node, op_type: &str) -> Result<()> {
    let mut types = node.inputs.iter().flatten().map(|&input| node.dtype(input));
    let Some(dtype) = types.find(|dtype| dtype.is_narrow()) else { return Ok(()) };
    let is_taker = TAKERS.split(' ').any(|name| name == op_type)
        || ["Sequence", "Optional"].iter().any(|word| op_type.contains(word));
    if matches!(op_type, "IsNaN" | "IsInf") {
        node.inputs[0] = Some(node.cast(node.input(0)?, dtype.widened())?);
    } else if !is_taker {
        refuse!("it does not take {dtype}; cast or dequantise that input first");
    }
    Ok(())
}
