//! The caller's tensors, and their checks against a model's ports.

use std::ffi::c_void;

use kernym_runtime::manifest::Port;
use kernym_runtime::{Address, DType, LoadedModel};

use crate::status::{Failure, Result, invalid, kernym_status};

/// The most axes that an input or an output can have.
pub const KERNYM_MAX_RANK: usize = 16;

/// The type of a tensor's elements. The numbers are those of ONNX. An element of 4 or 2 bits has a
/// byte to itself, and is in its low bits.
pub type kernym_dtype = u32;
pub const KERNYM_F32: kernym_dtype = 1;
pub const KERNYM_U8: kernym_dtype = 2;
pub const KERNYM_I8: kernym_dtype = 3;
pub const KERNYM_U16: kernym_dtype = 4;
pub const KERNYM_I16: kernym_dtype = 5;
pub const KERNYM_I32: kernym_dtype = 6;
pub const KERNYM_I64: kernym_dtype = 7;
pub const KERNYM_BOOL: kernym_dtype = 9;
pub const KERNYM_F16: kernym_dtype = 10;
pub const KERNYM_F64: kernym_dtype = 11;
pub const KERNYM_U32: kernym_dtype = 12;
pub const KERNYM_U64: kernym_dtype = 13;
pub const KERNYM_BF16: kernym_dtype = 16;
pub const KERNYM_F8E4M3FN: kernym_dtype = 17;
pub const KERNYM_F8E4M3FNUZ: kernym_dtype = 18;
pub const KERNYM_F8E5M2: kernym_dtype = 19;
pub const KERNYM_F8E5M2FNUZ: kernym_dtype = 20;
pub const KERNYM_U4: kernym_dtype = 21;
pub const KERNYM_I4: kernym_dtype = 22;
pub const KERNYM_F4E2M1: kernym_dtype = 23;
pub const KERNYM_F8E8M0: kernym_dtype = 24;
pub const KERNYM_U2: kernym_dtype = 25;
pub const KERNYM_I2: kernym_dtype = 26;

/// A dense, row-major tensor in the caller's memory.
#[repr(C)]
pub struct kernym_tensor {
    /// Where it starts. It may be null if the tensor has no elements.
    pub data: *mut c_void,
    /// The size of the memory at `data`, which may be more than the tensor needs.
    pub bytes: usize,
    /// The type of its elements.
    pub dtype: kernym_dtype,
    /// Whether `data` is in the memory of the model's GPU.
    pub on_gpu: bool,
    /// How many axes it has.
    pub rank: usize,
    /// The length of each axis.
    pub shape: [i64; KERNYM_MAX_RANK],
}

pub(crate) fn dtype_code(dtype: DType) -> kernym_dtype {
    match dtype {
        DType::F32 => KERNYM_F32,
        DType::U8 => KERNYM_U8,
        DType::I8 => KERNYM_I8,
        DType::U16 => KERNYM_U16,
        DType::I16 => KERNYM_I16,
        DType::I32 => KERNYM_I32,
        DType::I64 => KERNYM_I64,
        DType::Bool => KERNYM_BOOL,
        DType::F16 => KERNYM_F16,
        DType::F64 => KERNYM_F64,
        DType::U32 => KERNYM_U32,
        DType::U64 => KERNYM_U64,
        DType::Bf16 => KERNYM_BF16,
        DType::F8E4M3Fn => KERNYM_F8E4M3FN,
        DType::F8E4M3Fnuz => KERNYM_F8E4M3FNUZ,
        DType::F8E5M2 => KERNYM_F8E5M2,
        DType::F8E5M2Fnuz => KERNYM_F8E5M2FNUZ,
        DType::U4 => KERNYM_U4,
        DType::I4 => KERNYM_I4,
        DType::F4E2M1 => KERNYM_F4E2M1,
        DType::F8E8M0 => KERNYM_F8E8M0,
        DType::U2 => KERNYM_U2,
        DType::I2 => KERNYM_I2,
    }
}

/// `shape` must have at most `KERNYM_MAX_RANK` axes, which loading checks.
pub(crate) fn shape_array(shape: &[usize]) -> [i64; KERNYM_MAX_RANK] {
    std::array::from_fn(|axis| shape.get(axis).map_or(0, |&length| length as i64))
}

pub(crate) fn bytes_needed(port: &Port, shape: &[usize]) -> Result<usize> {
    port.dtype.bytes_for(shape).ok_or_else(|| bad_shape(port, format!("the shape {shape:?}")))
}

fn bad_shape(port: &Port, what: String) -> Failure {
    Failure(kernym_status::KERNYM_INVALID_SHAPE, format!("{:?} cannot have {what}", port.name))
}

impl kernym_tensor {
    /// The shape of an input, if it has the port's type.
    pub(crate) fn shape_for(&self, port: &Port) -> Result<Vec<usize>> {
        let (name, expected) = (&port.name, dtype_code(port.dtype));
        if self.dtype != expected {
            return Err(invalid(format!(
                "input {name:?} has the type {}, but the model takes {expected} ({})",
                self.dtype, port.dtype
            )));
        }
        let too_many = || bad_shape(port, format!("{} axes", self.rank));
        let shape = self.shape.get(..self.rank).ok_or_else(too_many)?;
        let lengths = shape.iter().map(|&length| usize::try_from(length).ok());
        lengths
            .collect::<Option<_>>()
            .ok_or_else(|| bad_shape(port, format!("the shape {shape:?}")))
    }

    /// Its address and the bytes that are used, if it has room for the port's tensor of `shape`.
    pub(crate) fn memory_for(
        &self,
        model: &LoadedModel,
        port: &Port,
        shape: &[usize],
    ) -> Result<(Address, usize)> {
        let (name, needed) = (&port.name, bytes_needed(port, shape)?);
        if self.data.is_null() && needed > 0 {
            return Err(invalid(format!("the data of {name:?} is null")));
        }
        if self.bytes < needed {
            return Err(invalid(format!(
                "{name:?} needs {needed} bytes for the shape {shape:?}, but has {}",
                self.bytes
            )));
        }
        if self.on_gpu && model.gpu().is_none() {
            return Err(invalid(format!("{name:?} is on a GPU, but the model is for the CPU")));
        }
        let start = self.data.expose_provenance() as u64;
        Ok((if self.on_gpu { Address::Gpu(start) } else { Address::Host(start) }, needed))
    }
}
