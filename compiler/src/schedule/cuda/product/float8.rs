//! Products whose factors are both floats of 8 bits.
//!
//! Hopper's tensor cores multiply two of those types as they are stored. A half holds each of the
//! others exactly, and so stands in for them, and for all on other GPUs.

use kernym_format::DType;

use crate::device::Features;
use crate::dsl::{Expr, Kind};
use crate::schedule::cuda::stage::Source;
use crate::schedule::cuda::warp::Arithmetic;
use crate::schedule::structure::Product;
use crate::schedule::template::Request;

const FORMATS: [DType; 4] = [DType::F8E4M3Fn, DType::F8E5M2, DType::F8E4M3Fnuz, DType::F8E5M2Fnuz];

/// How to multiply such a product. The tensor cores for 8 bits make its factors those that are stored.
pub(super) fn arithmetic(shape: &mut Product, request: &mut Request) -> Option<Arithmetic> {
    let [left, right] = [stored(&shape.left)?, stored(&shape.right)?];
    let (types, device) = ([left.dtype(), right.dtype()], request.device);
    let halves = device.has(Features::MMA_F16).then_some(Arithmetic::Half(DType::F16));
    if !types.iter().all(|&it| Features::wgmma(it).is_some_and(|wgmma| device.has(wgmma))) {
        return halves;
    }
    if !shape.has_weights(|expr| request.tensors.is_constant(expr))
        && !Source::new(&right, shape.column, shape.depth).is_contiguous()
    {
        let cause = "its right factor is not contiguous along the depth";
        request.remarks.push(format!("the product of 8-bit floats is made on halves: {cause}"));
        return halves;
    }
    (shape.left, shape.right) = (left, right);
    Some(Arithmetic::Float8(types))
}

/// The value that `factor` widens, with the guards of its padding.
fn stored(factor: &Expr) -> Option<Expr> {
    match factor.kind() {
        Kind::Cast(_, narrow) => FORMATS.contains(&narrow.dtype()).then(|| narrow.clone()),
        Kind::Select(condition, inside, padding) if padding.as_const()?.float() == 0.0 => {
            let Kind::InBounds(guards) = condition.kind() else { return None };
            Some(stored(inside)?.guarded(guards.clone()))
        }
        _ => None,
    }
}
