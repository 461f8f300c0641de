//! Reads ONNX Runtime's tensors and their types.

use bytes::Bytes;
use kernym::Address;
use kernym::client::onnx::{self, DimensionProto, ShapeProto, TensorProto, TensorTypeProto};
use kernym_runtime::manifest::Port;
use ort_sys::{OrtTensorTypeAndShapeInfo, OrtValue};

use crate::abi::MemoryDevice;
use crate::api::{Result, api, array, failure, get, ort, plugin_api, result_of, text};

pub const NVIDIA: u32 = 0x10de;
const STRING: i32 = 8;

/// Where a tensor's memory is.
#[derive(Clone, Copy, PartialEq)]
pub enum Memory {
    Host,
    /// An NVIDIA GPU, by its number in CUDA.
    Gpu(usize),
    Other,
}

impl Memory {
    /// # Safety
    ///
    /// `device` must be valid.
    pub unsafe fn of(device: *const MemoryDevice) -> Self {
        const CPU: i32 = 0;
        const GPU: i32 = 1;
        const DEVICE_ONLY: i32 = 0;
        let api = plugin_api();
        // SAFETY: the caller's promise.
        unsafe {
            match ((api.device_type)(device), (api.memory_type)(device), (api.vendor_id)(device)) {
                (CPU, ..) => Self::Host,
                (GPU, DEVICE_ONLY, NVIDIA) => Self::Gpu((api.device_id)(device) as usize),
                // Pinned memory.
                (GPU, _, NVIDIA) => Self::Host,
                _ => Self::Other,
            }
        }
    }
}

/// A tensor of ONNX Runtime's. It does not keep that tensor alive.
pub struct View {
    /// A value of `TensorProto.DataType`.
    pub element: i32,
    pub shape: Vec<usize>,
    pub memory: Memory,
    pub start: u64,
    pub bytes: usize,
}

impl View {
    /// # Safety
    ///
    /// `value` must be null or valid.
    pub unsafe fn of(value: *const OrtValue) -> Result<Self> {
        if value.is_null() {
            return Err(failure("ONNX Runtime gave no tensor"));
        }
        // SAFETY: the caller's promise, and the information is released after its last use.
        unsafe {
            let info = get!(GetTensorTypeAndShape(value))?;
            let (element, lengths) = (element_type(info), lengths(info));
            (api().ReleaseTensorTypeAndShapeInfo)(info);
            Ok(Self {
                element: element?,
                shape: lengths?.into_iter().map(|length| length as usize).collect(),
                memory: Memory::of((plugin_api().device_of_value)(value)),
                start: get!(GetTensorData(value))?.expose_provenance() as u64,
                bytes: get!(GetTensorSizeInBytes(value))?,
            })
        }
    }

    /// Its contents, if they are plain data in the host's memory.
    ///
    /// # Safety
    ///
    /// The tensor must stay alive and unchanged while they are used.
    pub unsafe fn host_bytes<'a>(&self) -> Option<&'a [u8]> {
        let start = std::ptr::with_exposed_provenance(self.start as usize);
        let is_plain = self.element != STRING && self.memory == Memory::Host;
        // SAFETY: the caller's promise.
        is_plain.then(|| unsafe { array(start, self.bytes) })
    }

    /// Its address, if a model on `gpu` can use it as `port` at `shape`.
    pub fn address(&self, port: &Port, shape: &[usize], gpu: Option<usize>) -> Result<Address> {
        let name = &port.name;
        let fits = self.shape == shape && port.dtype.bytes_for(shape) == Some(self.bytes);
        if onnx::dtype(self.element).ok() != Some(port.dtype) || !fits {
            return Err(failure(format!(
                "`{name}` is {}{shape:?}, but ONNX Runtime's tensor has the type {} and the shape {:?}",
                port.dtype, self.element, self.shape
            )));
        }
        match self.memory {
            Memory::Host => Ok(Address::Host(self.start)),
            Memory::Gpu(number) if Some(number) == gpu => Ok(Address::Gpu(self.start)),
            _ => Err(failure(format!("`{name}` is on another device"))),
        }
    }
}

/// Copies a tensor that is in the host's memory.
///
/// # Safety
///
/// `value` must be null or valid.
pub unsafe fn copy_tensor(value: *const OrtValue) -> Result<TensorProto> {
    // SAFETY: the caller's promise.
    let view = unsafe { View::of(value) }?;
    // SAFETY: the caller's promise, and the bytes are copied at once.
    let Some(bytes) = (unsafe { view.host_bytes() }) else {
        return Err(failure("a constant of its holds strings, or is not in the host's memory"));
    };
    Ok(TensorProto {
        dims: view.shape.iter().map(|&length| length as i64).collect(),
        data_type: view.element,
        raw_data: Bytes::copy_from_slice(bytes),
        ..TensorProto::default()
    })
}

/// The type that ONNX Runtime has inferred for a value.
///
/// # Safety
///
/// `info` must be valid.
pub unsafe fn declared_type(info: *const OrtTensorTypeAndShapeInfo) -> Result<TensorTypeProto> {
    // SAFETY: the caller's promise, and there is room for a name for each axis.
    unsafe {
        let lengths = lengths(info)?;
        let mut names = vec![std::ptr::null(); lengths.len()];
        ort!(GetSymbolicDimensions(info, names.as_mut_ptr(), names.len()))?;
        let dim = lengths.into_iter().zip(names).map(|(length, name)| DimensionProto {
            dim_value: (length >= 0).then_some(length),
            dim_param: if length >= 0 { String::new() } else { text(name) },
        });
        let shape = (api().TensorTypeAndShape_HasShape)(info);
        let shape = shape.then(|| ShapeProto { dim: dim.collect() });
        Ok(TensorTypeProto { elem_type: element_type(info)?, shape })
    }
}

/// It is read as a number, since a later version may add types.
unsafe fn element_type(info: *const OrtTensorTypeAndShapeInfo) -> Result<i32> {
    // SAFETY: the callers' information is valid, and the enum is an `i32`.
    unsafe { result_of(|out: *mut i32| (api().GetTensorElementType)(info, out.cast())) }
}

unsafe fn lengths(info: *const OrtTensorTypeAndShapeInfo) -> Result<Vec<i64>> {
    // SAFETY: the callers' information is valid, and there is room for each axis.
    unsafe {
        let mut lengths = vec![0; get!(GetDimensionsCount(info))?];
        ort!(GetDimensions(info, lengths.as_mut_ptr(), lengths.len())).map(|()| lengths)
    }
}
