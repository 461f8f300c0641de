//! The random operators.

use kernym_format::DType;

use super::reduce::cumsum;
use crate::dsl::{Expr, Index, Reduction, TensorType, compute_type};
use crate::error::{Result, refuse};
use crate::graph::{Build, Steer, ValueId};
use crate::import::attributes::required;
use crate::import::node::{Node, size, sizes};
use crate::ops::random::Generator;
use crate::ops::{Class, Op};
use crate::size::Size;

/// RandomUniform, and with an input RandomUniformLike.
pub(super) fn uniform(node: &mut Node) -> Result<ValueId> {
    let (low, high) =
        (node.attributes.float_or("low", 0.0)?, node.attributes.float_or("high", 1.0)?);
    let (shape, dtype) = result_type(node)?;
    draw(node, "random_uniform", (&shape, dtype), |it, position| {
        it.uniform(position, dtype) * (high - low) + low
    })
}

/// RandomNormal, and with an input RandomNormalLike.
pub(super) fn normal(node: &mut Node) -> Result<ValueId> {
    let (mean, scale) =
        (node.attributes.float_or("mean", 0.0)?, node.attributes.float_or("scale", 1.0)?);
    let (shape, dtype) = result_type(node)?;
    draw(node, "random_normal", (&shape, dtype), |it, position| {
        it.normal(position, dtype) * scale + mean
    })
}

pub(super) fn bernoulli(node: &mut Node) -> Result<ValueId> {
    let chances = node.input(0)?;
    let dtype = node.attributes.dtype("dtype")?.unwrap_or(node.dtype(chances));
    let drawn = fractions(node, &node.shape(chances), node.dtype(chances))?;
    let is_set =
        node.map("bernoulli", [drawn, chances], |[drawn, chance]| drawn.less_than(chance))?;
    node.cast(is_set, dtype)
}

pub(super) fn multinomial(node: &mut Node) -> Result<ValueId> {
    let (logits, samples) =
        (node.input(0)?, size(node.attributes.int_or("sample_size", 1)?, 0, "`sample_size`")?);
    let (&[batch, classes], dtype) =
        (&node.shape(logits)[..], node.attributes.dtype("dtype")?.unwrap_or(DType::I32))
    else {
        refuse!("its input must be [batch, classes], not {}", node.graph()[logits].ty);
    };
    let logits = node.cast(logits, compute_type(node.dtype(logits)))?;
    let chances = node.add(Op::Softmax(vec![1]), &[logits])?;
    let totals = cumsum(node, chances, 1)?;
    let drawn = fractions(node, &[batch, samples.into()], node.dtype(logits))?;
    let picked = node.define("multinomial", Class::Reduction, &[totals, drawn], |task, x| {
        Ok(task.reduce("class", x[1].shape(), Reduction::Sum, &[classes], |i, k| {
            // The last total may be rounded to less than 1, and no class lies beyond it.
            let whole = x[0].at_or([i[0].clone(), Index::from(classes - 1)], 0.0);
            x[0].at([&i[0], &k[0]]).at_most(x[1].at(i) * whole).cast(DType::I32)
        }))
    })?;
    node.cast(picked, dtype)
}

fn result_type(node: &Node) -> Result<(Vec<Size>, DType)> {
    let (like, dtype) = (node.optional(0), node.attributes.dtype("dtype")?);
    Ok(match like {
        Some(like) => (node.shape(like), dtype.unwrap_or(node.dtype(like))),
        None => {
            let shape = sizes(required(node.attributes.ints("shape")?, "shape")?, 0, "a size")?;
            (Size::list(&shape), dtype.unwrap_or(DType::F32))
        }
    })
}

/// Numbers in `0..1` that are as fine as `f32`, or as `like` if that is finer.
fn fractions(node: &mut Node, shape: &[Size], like: DType) -> Result<ValueId> {
    let dtype = compute_type(like);
    draw(node, "random_uniform", (shape, dtype), |it, position| it.uniform(position, dtype))
}

fn draw(
    node: &mut Node,
    word: &str,
    (shape, dtype): (&[Size], DType),
    element: impl FnOnce(Generator, &Index) -> Expr,
) -> Result<ValueId> {
    let seed = node.attributes.float("seed")?.map(f64::to_bits);
    node.random(word, &TensorType::new(dtype, shape), seed, element)
}
