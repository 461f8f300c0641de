//! Unpacks tensors of 4 or 2 bits, which ONNX stores several to a byte, from the low bits up.
//!
//! Each becomes a constant that is computed from the packed bytes, so a product can still find those.

use kernym_format::DType;

use crate::constant::Constant;
use crate::dsl::{Expr, Index, TensorType};
use crate::error::Result;
use crate::ops::{Class, Op};

/// The type of the bytes that hold a tensor of `ty`.
pub(super) fn bytes_type(ty: &TensorType) -> TensorType {
    TensorType::new(DType::U8, &[ty.elements().get().div_ceil(8 / ty.dtype.bits())])
}

pub(super) fn unpack(bytes: Constant, ty: &TensorType) -> Result<Constant> {
    let (bits, per_byte) = (ty.dtype.bits() as i64, 8 / ty.dtype.bits() as i64);
    let unpack = Op::defined("unpack", Class::Indexing, &[bytes.ty()], |task, x| {
        Ok(task.map("levels", &ty.shape, |i| {
            let position = Index::flatten(i, &ty.shape);
            let shift = Expr::from(&position % per_byte * bits).cast(DType::I32);
            let code = x[0].at([&position / per_byte]).cast(DType::I32) >> shift;
            match ty.dtype.is_float() {
                true => code.cast(DType::U4).bitcast(DType::U4, ty.dtype),
                false => code.cast(ty.dtype),
            }
        }))
    })?;
    Constant::computed(unpack.define(&[bytes.ty()])?, vec![bytes])
}
