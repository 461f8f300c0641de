//! Turns stored tensors into [`Tensor`]s that share the bytes of their file.

use std::path::{Component, Path, PathBuf};

use bytes::Bytes;
use indexmap::IndexMap;
use kernym_runtime::{DType, Tensor};

use super::file;
use super::proto::{TensorProto, lookup};
use crate::dsl::TensorType;
use crate::error::{Error, Result, refuse};

/// The element type that ONNX numbers `code`.
pub(super) fn dtype(code: i64) -> Result<DType> {
    let name = match code {
        1 => return Ok(DType::F32),
        2 => return Ok(DType::U8),
        3 => return Ok(DType::I8),
        4 => return Ok(DType::U16),
        5 => return Ok(DType::I16),
        6 => return Ok(DType::I32),
        7 => return Ok(DType::I64),
        9 => return Ok(DType::Bool),
        10 => return Ok(DType::F16),
        11 => return Ok(DType::F64),
        12 => return Ok(DType::U32),
        13 => return Ok(DType::U64),
        16 => return Ok(DType::Bf16),
        8 => "string",
        14 | 15 => "complex",
        17..=20 | 24 => "float8",
        21 | 22 => "int4",
        23 => "float4",
        25 | 26 => "int2",
        _ => refuse!("the element type numbered {code} is not supported"),
    };
    refuse!("the element type {name} is not supported")
}

/// Reads the tensors of one model, and maps each of its external data files once.
pub(super) struct TensorReader {
    model: PathBuf,
    external: IndexMap<PathBuf, Bytes>,
}

impl TensorReader {
    pub fn new(model: &Path) -> Self {
        Self { model: model.into(), external: IndexMap::new() }
    }

    /// The model, then each external file that was read.
    pub fn into_files(self) -> Vec<PathBuf> {
        [self.model].into_iter().chain(self.external.into_keys()).collect()
    }

    pub fn read(&mut self, proto: &TensorProto) -> Result<Tensor> {
        let Ok(shape) = proto.dims.iter().map(|&size| size.try_into()).collect() else {
            refuse!("the shape {:?} has a negative size", proto.dims);
        };
        let ty = TensorType { dtype: dtype(proto.data_type.into())?, shape };
        ty.check()?;
        let mut bytes = if proto.is_external {
            self.external_bytes(proto, ty.elements() * ty.dtype.size())?
        } else if proto.raw_data.is_empty() {
            listed_bytes(proto, ty.dtype).into()
        } else {
            proto.raw_data.clone()
        };
        if ty.dtype == DType::Bool {
            // Kernels rely on true being 1.
            bytes = bytes.iter().map(|&byte| u8::from(byte != 0)).collect();
        }
        Tensor::from_bytes(ty.dtype, &ty.shape, bytes).map_err(|e| Error::Invalid(e.to_string()))
    }

    fn external_bytes(&mut self, proto: &TensorProto, needed: usize) -> Result<Bytes> {
        let Some(location) = lookup(&proto.external_data, "location") else {
            refuse!("its external data has no location");
        };
        let number = |key, default| match lookup(&proto.external_data, key) {
            None => Ok(default),
            Some(text) => text.parse::<usize>().or_else(|_| refuse!("its {key} is `{text}`")),
        };
        let (offset, length) = (number("offset", 0)?, number("length", needed)?);
        let bytes = self.open(location)?;
        match offset.checked_add(length).filter(|&end| end <= bytes.len()) {
            Some(end) => Ok(bytes.slice(offset..end)),
            None => refuse!(
                "it needs {length} bytes at offset {offset} of `{location}`, which has {}{}",
                bytes.len(),
                file::recognise(&bytes).map_or(String::new(), |what| format!(": {what}"))
            ),
        }
    }

    fn open(&mut self, location: &str) -> Result<Bytes> {
        let folder = self.model.parent().filter(|folder| *folder != Path::new(""));
        let folder = folder.unwrap_or(Path::new("."));
        let path = folder.join(location);
        if let Some(bytes) = self.external.get(&path) {
            return Ok(bytes.clone());
        }
        let descends = |part| matches!(part, Component::Normal(_) | Component::CurDir);
        if !Path::new(location).components().all(descends) || !self.owns(folder, &path)? {
            refuse!("its external data `{location}` is outside the model's folder");
        }
        let bytes = file::map(&path)?;
        self.external.insert(path, bytes.clone());
        Ok(bytes)
    }

    /// Whether `path`, with links followed, is under `folder` or beside the model's real file.
    /// In the Hugging Face cache, a model and its data are both links into one folder of blobs.
    fn owns(&self, folder: &Path, path: &Path) -> Result<bool> {
        let real = |path: &Path| path.canonicalize().map_err(Error::io(path));
        let data = real(path)?;
        Ok(data.starts_with(real(folder)?) || data.parent() == real(&self.model)?.parent())
    }
}

/// The elements of a tensor that lists them in the field for their type.
fn listed_bytes(proto: &TensorProto, dtype: DType) -> Vec<u8> {
    let low = |bits: u64| bits.to_le_bytes().into_iter().take(dtype.size());
    match dtype {
        DType::F32 => proto.float_data.iter().flat_map(|value| value.to_le_bytes()).collect(),
        DType::F64 => proto.double_data.iter().flat_map(|value| value.to_le_bytes()).collect(),
        DType::I64 => proto.int64_data.iter().flat_map(|value| value.to_le_bytes()).collect(),
        DType::U32 | DType::U64 => proto.uint64_data.iter().flat_map(|&value| low(value)).collect(),
        _ => proto.int32_data.iter().flat_map(|&value| low(value as u64)).collect(),
    }
}
