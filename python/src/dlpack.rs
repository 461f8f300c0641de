//! Tensors in DLPack capsules.
//!
//! A capsule is never consumed: its tensor lives for as long as the caller holds it.

use std::ffi::c_void;
use std::mem::offset_of;
use std::ptr::{self, NonNull};
use std::slice;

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
        // SAFETY: the capsule keeps its tensor alive, and that has `rank` sizes and strides.
        let (raw, sizes, strides) = unsafe {
            let raw = raw_tensor(name, capsule)?.as_ref();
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

/// Each type with DLPack's code for its kind.
const TYPE_CODES: [(u8, &[DType]); 11] = [
    (0, &[DType::I2, DType::I4, DType::I8, DType::I16, DType::I32, DType::I64]),
    (1, &[DType::U2, DType::U4, DType::U8, DType::U16, DType::U32, DType::U64]),
    (2, &[DType::F16, DType::F32, DType::F64]),
    (4, &[DType::Bf16]),
    (6, &[DType::Bool]),
    (10, &[DType::F8E4M3Fn]),
    (11, &[DType::F8E4M3Fnuz]),
    (12, &[DType::F8E5M2]),
    (13, &[DType::F8E5M2Fnuz]),
    (14, &[DType::F8E8M0]),
    (17, &[DType::F4E2M1]),
];

/// An element of fewer than 8 bits has a byte to itself, since only [`retype`] gives such a type.
fn dtype(raw: &Raw) -> Option<DType> {
    let (_, types) = TYPE_CODES.iter().find(|(code, _)| *code == raw.type_code)?;
    types.iter().copied().find(|dtype| raw.lanes == 1 && dtype.bits() == usize::from(raw.bits))
}

/// Gives the integers in `capsule` the type called `name`, which NumPy cannot export by itself.
#[pyfunction]
pub fn retype(capsule: &Bound<'_, PyCapsule>, name: &str) -> PyResult<()> {
    let size = View::new(name, capsule)?.dtype.size();
    let mut all =
        TYPE_CODES.iter().flat_map(|(code, types)| types.iter().map(move |it| (*code, *it)));
    let Some((code, dtype)) = all.find(|(_, it)| it.size() == size && it.to_string() == name)
    else {
        return Err(Error::new_err(format!("elements of {size} bytes cannot be {name}")));
    };
    // SAFETY: the package made this capsule for one call, so nothing else reads it now. The size of
    // an element stays the same.
    let raw = unsafe { raw_tensor(name, capsule)?.as_mut() };
    (raw.type_code, raw.bits) = (code, dtype.bits() as u8);
    Ok(())
}

fn raw_tensor(name: &str, capsule: &Bound<'_, PyCapsule>) -> PyResult<NonNull<Raw>> {
    if capsule.is_valid_checked(Some(c"dltensor")) {
        return Ok(capsule.pointer_checked(Some(c"dltensor"))?.cast());
    }
    let versioned = capsule.pointer_checked(Some(c"dltensor_versioned"))?.cast::<Versioned>();
    // SAFETY: DLPack gives a capsule of this name these contents, of which `major` comes first in
    // every version.
    unsafe {
        if (*versioned.as_ptr()).major != 1 {
            let problem = format!("input {name:?} comes in a newer DLPack than version 1");
            return Err(Error::new_err(problem));
        }
        Ok(versioned.byte_add(offset_of!(Versioned, tensor)).cast())
    }
}
