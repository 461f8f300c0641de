//! Operators whose results are known at compile time.

use std::f64::consts::TAU;

use kernym_format::DType;

use crate::constant::Constant;
use crate::dsl::{Expr, Scalar, TensorType, compute_type};
use crate::error::{Result, refuse};
use crate::graph::{Build, Steer, ValueId};
use crate::import::attributes::required;
use crate::import::node::{Node, extent, size};
use crate::ops::{Class, Op};
use crate::size::Size;

pub(super) fn integers(shape: &[usize], values: impl IntoIterator<Item = i64>) -> Constant {
    Constant::from_scalars(&TensorType::new(DType::I64, shape), values.into_iter().map(Scalar::Int))
}

fn floats(shape: &[usize], values: impl IntoIterator<Item = f64>) -> Constant {
    let values = values.into_iter().map(Scalar::Float);
    Constant::from_scalars(&TensorType::new(DType::F32, shape), values)
}

pub(super) fn constant(node: &mut Node) -> Result<ValueId> {
    let attributes = &node.attributes;
    let constant = if let Some(tensor) = attributes.tensor("value")? {
        node.builder.tensors.read(tensor)?
    } else if let Some(value) = attributes.int("value_int")? {
        integers(&[], [value])
    } else if let Some(values) = attributes.ints("value_ints")? {
        integers(&[values.len()], values.iter().copied())
    } else if let Some(value) = attributes.float("value_float")? {
        floats(&[], [value])
    } else if let Some(values) = attributes.floats("value_floats")? {
        floats(&[values.len()], values.iter().map(|&value| value.into()))
    } else {
        refuse!("only dense tensors of numbers are supported");
    };
    Ok(node.folded(constant))
}

pub(super) fn of_shape(node: &mut Node) -> Result<ValueId> {
    let shape = node.lengths("shape", 0, "a size")?;
    let value = match node.attributes.tensor("value")? {
        Some(tensor) => node.builder.tensors.read(tensor)?,
        None => floats(&[], [0.0]),
    };
    let value = node.folded(value);
    let scalar = node.reshape(value, &[])?;
    node.add(Op::Expand(shape), &[scalar])
}

pub(super) fn shape(node: &mut Node) -> Result<ValueId> {
    let shape = node.shape(node.input(0)?);
    let rank = shape.len() as i64;
    let clamp = |axis: i64| (if axis < 0 { axis + rank } else { axis }).clamp(0, rank) as usize;
    let start = clamp(node.attributes.int_or("start", 0)?);
    let end = clamp(node.attributes.int_or("end", rank)?).max(start);
    let ty = TensorType::new(DType::I64, &[end - start]);
    Ok(node.folded(Constant::from_sizes(&ty, shape[start..end].to_vec())))
}

pub(super) fn element_count(node: &mut Node) -> Result<ValueId> {
    let count = node.shape(node.input(0)?).iter().product();
    Ok(node.folded(Constant::from_sizes(&TensorType::scalar(DType::I64), vec![count])))
}

pub(super) fn range(node: &mut Node) -> Result<ValueId> {
    node.attributes.ignore(&["stash_type"]);
    let dtype = node.dtype(node.input(0)?);
    let given = [node.input(0)?, node.input(1)?, node.input(2)?];
    if !given.iter().all(|&it| node.builder.is_known(it)) {
        return found_range(node, given);
    }
    let operands = [node.constant(0)?, node.constant(1)?, node.constant(2)?];
    if let [Some(start), Some(limit), Some(delta)] = &operands
        && (start.is_open() || limit.is_open())
        && let [Some(start), Some(limit), Some(delta)] =
            [whole(start)?, whole(limit)?, whole(delta)?]
        && let delta @ (..=-1 | 1..) = delta.fixed()?
    {
        return whole_range(node, [start, limit], delta, dtype);
    }
    let start = required(node.known_scalar(0)?, "start")?;
    let limit = required(node.known_scalar(1)?, "limit")?;
    let delta = required(node.known_scalar(2)?, "delta")?;
    let length = match (start, limit, delta) {
        _ if delta.float() == 0.0 => refuse!("`delta` is zero"),
        (Scalar::Int(start), Scalar::Int(limit), Scalar::Int(delta)) => {
            let (span, step) = (i128::from(limit) - i128::from(start), i128::from(delta));
            ((span + step - step.signum()) / step).clamp(0, i64::MAX.into()) as i64
        }
        _ => ((limit.float() - start.float()) / delta.float()).ceil().max(0.0) as i64,
    };
    let length = size(length, 0, "the length")?;
    count_from(node, Expr::scalar(start.fit(dtype), dtype), delta, length.into(), dtype)
}

fn whole_range(
    node: &mut Node,
    [start, limit]: [Size; 2],
    delta: i64,
    dtype: DType,
) -> Result<ValueId> {
    let length = ((limit - start) * delta.signum()).div_ceil(delta.saturating_abs()).max(0);
    let start = Expr::from(start).cast(dtype).cast(compute_type(dtype));
    count_from(node, start, Scalar::Int(delta), extent(length, 0, "the length")?, dtype)
}

/// A range whose start, limit or step depends on data.
fn found_range(node: &mut Node, given @ [start, _, delta]: [ValueId; 3]) -> Result<ValueId> {
    let (dtype, step) =
        (node.dtype(start), node.graph().constant(delta).and_then(Constant::scalar));
    if let Some(Scalar::Int(step @ (..=-1 | 1..))) = step {
        let ends = [required(node.size(0)?, "start")?, required(node.size(1)?, "limit")?];
        return whole_range(node, ends, step, dtype);
    }
    let scalars = given.into_iter().map(|it| node.reshape(it, &[])).collect::<Result<Vec<_>>>()?;
    let length = node.define("range_length", Class::Indexing, &scalars, |task, x| {
        let [start, limit, delta] = [0, 1, 2].map(|it| x[it].broadcast_at(&[]).cast(DType::F64));
        // A step of zero gives a length that is past every limit.
        let steps = delta.equals(0.0).select(2f64.powi(62), ((limit - start) / delta).ceil());
        Ok(task.map("length", &[], |_| steps.max(0.0).min(2f64.powi(62)).cast(DType::I64)))
    })?;
    let length = node.count(length)?;
    node.define("range", Class::Indexing, &[scalars[0], scalars[2]], |task, x| {
        let [start, delta] = [0, 1].map(|it| x[it].broadcast_at(&[]));
        Ok(task.map_as("range", dtype, &[length], |i| {
            Expr::from(i[0].clone()).cast(delta.dtype()) * delta + start
        }))
    })
}

/// The only element of `constant`, if that is a whole number.
fn whole(constant: &Constant) -> Result<Option<Size>> {
    let is_fraction = constant.scalar().is_some_and(|number| number.float().fract() != 0.0);
    Ok(if let ([only], false) = (&constant.sizes()?[..], is_fraction) { Some(*only) } else { None })
}

fn count_from(
    node: &mut Node,
    start: Expr,
    delta: Scalar,
    length: Size,
    dtype: DType,
) -> Result<ValueId> {
    node.define("range", Class::Indexing, &[], |task, _| {
        let delta = Expr::scalar(delta.fit(dtype), dtype);
        Ok(task.map_as("range", dtype, &[length], |i| {
            Expr::from(i[0].clone()).cast(delta.dtype()) * delta + start
        }))
    })
}

pub(super) fn has_element(node: &mut Node) -> Result<ValueId> {
    let is_given = Scalar::Int(node.optional(0).is_some().into());
    Ok(node.folded(Constant::from_scalars(&TensorType::scalar(DType::Bool), [is_given])))
}

pub(super) fn eye(node: &mut Node) -> Result<ValueId> {
    let like = node.input(0)?;
    let dtype = node.attributes.dtype("dtype")?.unwrap_or(node.dtype(like));
    let (shape, diagonal) = (node.shape(like), node.attributes.int_or("k", 0)?);
    if shape.len() != 2 {
        refuse!("{shape:?} is not the shape of a matrix");
    }
    node.define("eye", Class::Indexing, &[], |task, _| {
        Ok(task.map_as("eye", dtype, &shape, |i| {
            Expr::from(&i[1] - &i[0]).equals(diagonal).cast(dtype)
        }))
    })
}

/// The window `a - b cos(x) + c cos(2x)`, for `x` from 0 to 2π.
pub(super) fn cosine_window(node: &mut Node, [a, b, c]: [f64; 3]) -> Result<ValueId> {
    let length = size(required(node.known_scalar(0)?, "size")?.int(), 0, "`size`")?;
    let period = length as f64 - f64::from(!node.attributes.flag("periodic", true)?);
    let dtype = node.attributes.dtype("output_datatype")?.unwrap_or(DType::F32);
    node.define("window", Class::Indexing, &[], |task, _| {
        Ok(task.map_as("window", dtype, &[length.into()], |i| {
            let x = Expr::from(i[0].clone()).cast(DType::F64) * (TAU / period);
            (a - x.cos() * b + (x * 2.0).cos() * c).cast(dtype)
        }))
    })
}

pub(super) fn hamming_window(node: &mut Node) -> Result<ValueId> {
    let (a, b) = if node.opset < 29 { (25.0 / 46.0, 21.0 / 46.0) } else { (0.54, 0.46) };
    let (a, b) = (node.attributes.float_or("alpha", a)?, node.attributes.float_or("beta", b)?);
    cosine_window(node, [a, b, 0.0])
}
