//! Products and convolutions on the CPU, either directly or by Winograd's method.

mod cost;
mod direct;
mod int8;
mod levels;
mod winograd;

use kernym_format::manifest::Precision;

use super::requantise;
use crate::dsl::{Expr, Index, VarSet};
use crate::schedule::structure::space::Strip;
use crate::schedule::structure::{Declined, Formula, Phases, Product, Quantised};
use crate::schedule::template::{Built, Request};
use crate::size::Size;
use cost::{Method, ProductProblem};
use direct::Direct;
use int8::Int8;
use winograd::Winograd;

/// In a shorter dot product, adding up the lanes takes longer than the product.
const MIN_DOT_VECTORS: usize = 16;

pub(super) fn build(request: &mut Request) -> Built {
    let formula = request.formula()?;
    let (shape, exists) = match by_phases(formula) {
        Some((shape, exists)) => (shape, Some(exists)),
        None => (request.product(formula)?, None),
    };
    let has_weights = shape.has_weights(|expr| request.tensors.is_constant(expr));
    if !has_weights && is_plain_dots(&shape, request.device.lanes) {
        return Err(Declined::NoMatch);
    }
    let (mut shape, quantised) = with_levels(shape, request);
    if shape.is_integer() {
        shape.epilogue = requantise::simplified(&shape.epilogue);
    }
    let result = request.product_result(formula, &shape.column_axes, &shape.axes, &shape.epilogue);
    if let Some(quantised) =
        quantised.as_ref().filter(|_| exists.is_none() && allows_int8(&shape, request))
        && let Some(group) = int8::group_for(quantised)
    {
        let (levels, device) = ((quantised, group), request.device);
        return Ok(Box::new(Int8::new(result, shape, levels, &device, request.tensors)?));
    }
    let operand = request.operand_type(&[&shape.left, &shape.right]);
    let dot = direct::dot(&shape, operand, request).filter(|_| quantised.is_none());
    let window = match quantised.is_some() || exists.is_some() {
        true => Err(Declined::NoMatch),
        false => winograd::find(&shape, operand, request),
    };
    if let Err(Declined::Because(sentence)) = &window {
        request.remarks.push(sentence.clone());
    }
    let problem = ProductProblem {
        shape: shape.clone(),
        sample: shape.extents_at(&Size::example),
        result: result.clone(),
        dot,
        weight_type: dot.map_or(operand, |dot| dot.types()[1]),
        has_weights,
        is_quantised: quantised.is_some(),
        window: window.ok(),
    };
    Ok(match request.choose(problem) {
        Method::Direct(blocking) => {
            let factors = (operand, quantised.as_ref());
            Box::new(Direct::new((result, exists), shape, factors, blocking, request.tensors)?)
        }
        Method::Winograd(window, patching) => {
            Box::new(Winograd::new(result, shape, *window, patching, request.tensors)?)
        }
    })
}

/// A transposed convolution that is a product only once it is split by phases, and the condition for
/// a row of that product to exist.
fn by_phases(formula: &Formula) -> Option<(Product, Expr)> {
    let phases = Phases::find(formula).filter(|phases| phases.is_irregular)?;
    let split = phases.axes.iter().fold(VarSet::default(), |all, it| all.union(it.1.free()));
    // The image is the factor that the last axis is in, whichever is constant.
    let pixel = phases.formula.axes.iter().rfind(|axis| split.has(axis.id) && axis.extent != 1)?;
    let mut shape = Product::find(&phases.formula, &|factor| !factor.free().has(pixel.id)).ok()?;
    let in_product = |index: &Index| Expr::from(index.clone()).substitute(&shape.axes).to_index();
    let axes: Vec<_> = phases.axes.iter().map(|(axis, index)| (*axis, in_product(index))).collect();
    let exists = Expr::inside(phases.exists).substitute(&shape.axes);
    shape.axes.extend(axes);
    let has_own_columns = shape.column_axes.iter().all(|axis| formula.axes.contains(axis));
    (has_own_columns && !exists.free().has(shape.column.id)).then_some((shape, exists))
}

/// Finds the levels of a right factor that is a quantised weight. The depth then has a fixed order.
fn with_levels(shape: Product, request: &mut Request) -> (Product, Option<Quantised>) {
    if shape.is_integer() || !shape.has_weights(|expr| request.tensors.is_constant(expr)) {
        return (shape, None);
    }
    let ordered = shape.in_memory_order();
    let factor = request.tensors.unfolded(&ordered.right).unwrap_or_else(|| ordered.right.clone());
    match Quantised::find(&factor, ordered.depth, ordered.inner_depth) {
        Ok(quantised) => return (ordered, Some(quantised)),
        Err(Declined::Because(sentence)) => request.remarks.push(sentence),
        Err(_) => {}
    }
    (shape, None)
}

/// Whether the weights let the activations be rounded to 8 bits, and the user has not asked for `f32`.
fn allows_int8(shape: &Product, request: &Request) -> bool {
    let weight = shape.right.as_load().and_then(|load| request.tensors.constant(load.tensor));
    weight.is_some_and(|it| it.allows_int8_activations())
        && request.options.precision != Some(Precision::F32)
}

/// Whether it has one row, and each column is a contiguous dot product with that. The rows template
/// then reads the right factor where it is, and packing it would only add a pass.
fn is_plain_dots(shape: &Product, lanes: usize) -> bool {
    let depth = Strip::new(shape.depth, lanes);
    shape.row.extent == 1
        && !shape.is_integer()
        && shape.depth.extent.is_at_least(MIN_DOT_VECTORS * lanes)
        && [&shape.left, &shape.right].into_iter().all(|factor| depth.is_contiguous(factor))
}
