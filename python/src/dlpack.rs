//! Tensors in DLPack capsules.
//!
//! A capsule is only read, never consumed: its tensor lives for as long as the caller holds it.

use std::ffi::c_void;
use std::{ptr, slice};

use bytes::Bytes;
use kernym::{DType, Tensor};
use kernym_runtime::Address;
use kernym_runtime::manifest::Port;
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

use crate::error::{Error, raise};

const CPU: i32 = 1;
const CUDA: i32 = 2;
const PINNED: i32 = 3;

/// `DLTensor`, which is the first field of a `DLManagedTensor`.
#[repr(C)]
struct Raw {
    data: *mut c_void,
    device_type: i32,
    device_id: i32,
    rank: i32,
    type_code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
}

/// `DLManagedTensorVersioned`.
#[repr(C)]
struct Versioned {
    major: u32,
    minor: u32,
    manager: *mut c_void,
    deleter: *mut c_void,
    flags: u64,
    tensor: Raw,
}

/// A dense, row-major tensor in memory that the caller owns.
pub struct View {
    dtype: DType,
    shape: Vec<usize>,
    address: Address,
    /// The number of the GPU that it is on, if it is on one.
    gpu: Option<usize>,
}

impl View {
    /// Reads the capsule that was given for the port called `name`.
    pub fn new(name: &str, capsule: &Bound<'_, PyCapsule>) -> PyResult<Self> {
        let refuse = |problem: &str| Error::new_err(format!("input {name:?} {problem}"));
        // SAFETY: DLPack gives capsules of these names these contents, with `rank` sizes and strides.
        let (raw, sizes, strides) = unsafe {
            let raw = if capsule.is_valid_checked(Some(c"dltensor")) {
                capsule.pointer_checked(Some(c"dltensor"))?.cast::<Raw>().as_ref()
            } else {
                let versioned = capsule.pointer_checked(Some(c"dltensor_versioned"))?;
                match versioned.cast::<Versioned>().as_ref() {
                    Versioned { major: 1, tensor, .. } => tensor,
                    _ => return Err(refuse("comes in a newer DLPack than version 1")),
                }
            };
            let list = |first: *const i64| {
                if first.is_null() { &[] } else { slice::from_raw_parts(first, raw.rank as usize) }
            };
            (raw, list(raw.shape), list(raw.strides))
        };
        let mut dense_stride = 1;
        for (&size, &stride) in sizes.iter().zip(strides).rev() {
            if size > 1 && stride != dense_stride && !sizes.contains(&0) {
                return Err(refuse("is not contiguous"));
            }
            dense_stride *= size;
        }
        let start = raw.data.expose_provenance() as u64 + raw.byte_offset;
        let (address, gpu) = match raw.device_type {
            CPU | PINNED => (Address::Host(start), None),
            CUDA => (Address::Gpu(start), Some(raw.device_id as usize)),
            _ => return Err(refuse("is neither in host memory nor on an NVIDIA GPU")),
        };
        let dtype = dtype(raw).ok_or_else(|| refuse("has a type that kernym does not support"))?;
        Ok(Self { dtype, shape: sizes.iter().map(|&size| size as usize).collect(), address, gpu })
    }

    pub fn into_shape(self) -> Vec<usize> {
        self.shape
    }

    /// Its address, after checking its type against `port`, and its device against the model's `gpu`.
    pub fn address_for(&self, port: &Port, gpu: Option<usize>) -> PyResult<Address> {
        let name = || port.name.clone();
        if self.dtype != port.dtype {
            let (expected, found) = (port.dtype, self.dtype);
            Err(raise(kernym_runtime::Error::InputType { name: name(), expected, found }))
        } else if let Some(own) = self.gpu.filter(|&own| gpu != Some(own)) {
            let problem = match gpu {
                Some(gpu) => format!("is on GPU {own}, but the model runs on GPU {gpu}"),
                None => "is on the GPU, but the model was compiled for the CPU".into(),
            };
            Err(Error::new_err(format!("input {:?} {problem}", port.name)))
        } else {
            Ok(self.address)
        }
    }

    /// A copy of the tensor in `capsule`, which must be in host memory.
    pub fn copy(name: &str, capsule: &Bound<'_, PyCapsule>) -> PyResult<Tensor> {
        let view = Self::new(name, capsule)?;
        let bytes = view.host_bytes(name, capsule)?.as_ref().to_vec();
        Tensor::from_bytes(view.dtype, &view.shape, bytes)
            .map_err(|error| Error::new_err(error.to_string()))
    }

    /// The memory of the weight in `capsule`, which the result keeps alive.
    pub fn share(capsule: &Bound<'_, PyCapsule>) -> PyResult<Bytes> {
        Self::new("weight", capsule)?.host_bytes("weight", capsule).map(Bytes::from_owner)
    }

    fn host_bytes(&self, name: &str, capsule: &Bound<'_, PyCapsule>) -> PyResult<HostBytes> {
        let Address::Host(start) = self.address else {
            return Err(Error::new_err(format!("input {name:?} is not in host memory")));
        };
        let length = self.shape.iter().product::<usize>() * self.dtype.size();
        Ok(HostBytes { start: start as usize, length, _owner: capsule.clone().unbind() })
    }
}

struct HostBytes {
    start: usize,
    length: usize,
    _owner: Py<PyCapsule>,
}

impl AsRef<[u8]> for HostBytes {
    fn as_ref(&self) -> &[u8] {
        if self.length == 0 {
            return &[];
        }
        // SAFETY: the tensor is dense, and the capsule keeps it alive.
        unsafe { slice::from_raw_parts(ptr::with_exposed_provenance(self.start), self.length) }
    }
}

fn dtype(raw: &Raw) -> Option<DType> {
    const INT: u8 = 0;
    const UNSIGNED: u8 = 1;
    const FLOAT: u8 = 2;
    const BFLOAT: u8 = 4;
    const BOOL: u8 = 6;
    let candidates: &[DType] = match raw.type_code {
        INT => &[DType::I8, DType::I16, DType::I32, DType::I64],
        UNSIGNED => &[DType::U8, DType::U16, DType::U32, DType::U64],
        FLOAT => &[DType::F16, DType::F32, DType::F64],
        BFLOAT => &[DType::Bf16],
        BOOL => &[DType::Bool],
        _ => &[],
    };
    candidates
        .iter()
        .copied()
        .find(|dtype| raw.lanes == 1 && dtype.size() * 8 == usize::from(raw.bits))
}
