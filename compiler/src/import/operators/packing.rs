//! Pack, Unpack and DequantizePacked.

use kernym_format::DType;

use crate::dsl::TensorType;
use crate::error::{Result, refuse};
use crate::graph::{Build, ValueId};
use crate::import::attributes::required;
use crate::import::node::{Node, extent, size, sizes};
use crate::ops::Class;
use crate::ops::gguf::Format;
use crate::ops::packing::Packing;

fn packing(node: &Node) -> Result<Packing> {
    let axis = node.axis_of(node.input(0)?, -1)?;
    let int = |name| node.attributes.int(name);
    match (int("bits")?, int("radix")?, int("group_size")?) {
        (Some(bits @ 1..=8), None, None) => Packing::new(1 << bits, 1, axis),
        (None, Some(radix), Some(group)) => {
            Packing::new(radix, size(group, 1, "`group_size`")?, axis)
        }
        _ => refuse!("it needs either `bits`, from 1 to 8, or both `radix` and `group_size`"),
    }
}

pub(super) fn pack(node: &mut Node) -> Result<ValueId> {
    let word = node.attributes.dtype("output_type")?.unwrap_or(DType::U8);
    let (packing, x) = (packing(node)?, node.input(0)?);
    node.define("pack", Class::Indexing, &[x], |task, x| packing.pack(task, &x[0], word))
}

pub(super) fn unpack(node: &mut Node) -> Result<ValueId> {
    let count = extent(required(node.known_size(1)?, "count")?, 0, "`count`")?;
    let (packing, x) = (packing(node)?, node.input(0)?);
    node.define("unpack", Class::Indexing, &[x], |task, x| packing.unpack(task, &x[0], count))
}

pub(super) fn dequantize(node: &mut Node) -> Result<ValueId> {
    let name = required(node.attributes.text("format")?, "format")?;
    let Some(format) = name.strip_prefix("gguf:").and_then(Format::named) else {
        refuse!("the format `{name}` is not supported");
    };
    let dtype = node.attributes.dtype("output_dtype")?.unwrap_or(DType::F32);
    if !dtype.is_float() || dtype.is_narrow() {
        refuse!("it cannot give {dtype}");
    }
    let shape = sizes(required(node.attributes.ints("shape")?, "shape")?, 0, "a length")?;
    node.define("dequantize", Class::Indexing, &[node.input(0)?], |task, x| {
        format.dequantize(task, &x[0], &TensorType::new(dtype, &shape))
    })
}
