//! Turns stored tensors into constants. A large one is read from its file only when it is needed.

use std::ops::Range;
use std::path::{Component, Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use indexmap::{IndexMap, IndexSet};
use kernym_format::{DType, Tensor};

use super::decode::SMALL_BYTES;
use super::file::ModelFile;
use super::packed;
use super::proto::{ModelProto, TensorProto, lookup};
use crate::constant::{Constant, Source, SourcesBy};
use crate::dsl::TensorType;
use crate::error::{Error, Result, refuse};

/// A model may have a file for each tensor, and a process may open only so many at once.
const MAX_OPEN_FILES: usize = 32;
/// A weight that is read more often than this is kept in memory. An example is one that every layer
/// takes a slice of.
const MAX_READS: usize = 4;

/// The element type for a value of ONNX's `TensorProto.DataType`.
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
        17 => return Ok(DType::F8E4M3Fn),
        18 => return Ok(DType::F8E4M3Fnuz),
        19 => return Ok(DType::F8E5M2),
        20 => return Ok(DType::F8E5M2Fnuz),
        21 => return Ok(DType::U4),
        22 => return Ok(DType::I4),
        23 => return Ok(DType::F4E2M1),
        24 => return Ok(DType::F8E8M0),
        25 => return Ok(DType::U2),
        26 => return Ok(DType::I2),
        8 => "string",
        14 | 15 => "complex",
        27 | 28 => "float6",
        _ => refuse!("the element type numbered {code} is not supported"),
    };
    refuse!("the element type {name} is not supported")
}

/// Reads the tensors of one model, and opens each of its external data files once.
pub(super) struct TensorReader {
    model: Arc<ModelFile>,
    external: IndexMap<PathBuf, Arc<ModelFile>>,
}

impl TensorReader {
    pub fn new(model: Arc<ModelFile>) -> Self {
        Self { model, external: IndexMap::new() }
    }

    /// The model, then each external file that was opened.
    pub fn into_files(self) -> Vec<Arc<ModelFile>> {
        [self.model].into_iter().chain(self.external.into_values()).collect()
    }

    pub fn read(&mut self, proto: &TensorProto) -> Result<Constant> {
        if proto.dims.iter().any(|&size| size < 0) {
            refuse!("the shape {:?} has a negative size", proto.dims);
        }
        let ty = TensorType::new(dtype(proto.data_type.into())?, &proto.dims);
        ty.check()?;
        match ty.dtype.bits() {
            8.. => self.read_as(proto, ty),
            _ => packed::unpack(self.read_as(proto, packed::bytes_type(&ty))?, &ty),
        }
    }

    fn read_as(&mut self, proto: &TensorProto, ty: TensorType) -> Result<Constant> {
        let needed = ty.bytes().get();
        let (file, range) = match proto.raw_range[..] {
            _ if proto.is_external => self.external_range(proto, needed)?,
            [.., start, end] if start <= end && end <= self.model.length as u64 => {
                (Arc::clone(&self.model), start as usize..end as usize)
            }
            _ if proto.raw_data.is_empty() => {
                return Ok(tensor(&ty, listed_bytes(proto, ty.dtype).into())?.into());
            }
            _ => return Ok(tensor(&ty, proto.raw_data.clone())?.into()),
        };
        in_file(file, range, ty)
    }

    fn external_range(
        &mut self,
        proto: &TensorProto,
        needed: usize,
    ) -> Result<(Arc<ModelFile>, Range<usize>)> {
        let Some(location) = lookup(&proto.external_data, "location") else {
            refuse!("its external data has no location");
        };
        let number = |key, default| match lookup(&proto.external_data, key) {
            None => Ok(default),
            Some(text) => text.parse::<usize>().or_else(|_| refuse!("its {key} is `{text}`")),
        };
        let (offset, length) = (number("offset", 0)?, number("length", needed)?);
        let file = self.open(location)?;
        match offset.checked_add(length).filter(|&end| end <= file.length) {
            Some(end) => Ok((file, offset..end)),
            None => refuse!(
                "it needs {length} bytes at offset {offset} of `{location}`, which has {}{}",
                file.length,
                file.recognise().map_or(String::new(), |what| format!(": {what}"))
            ),
        }
    }

    fn open(&mut self, location: &str) -> Result<Arc<ModelFile>> {
        let folder = folder_of(&self.model.path);
        let path = folder.join(location);
        if let Some(file) = self.external.get(&path) {
            return Ok(Arc::clone(file));
        }
        if let Some(file) = self.model.external_data_in_memory(location)? {
            return Ok(Arc::clone(self.external.entry(path).or_insert(Arc::new(file))));
        }
        let descends = |part| matches!(part, Component::Normal(_) | Component::CurDir);
        if !Path::new(location).components().all(descends) || !self.owns(folder, &path)? {
            refuse!("its external data `{location}` is outside the model's folder");
        }
        let mut file = ModelFile::open(&path)?;
        if self.external.len() >= MAX_OPEN_FILES {
            file.close();
        }
        Ok(Arc::clone(self.external.entry(path).or_insert(Arc::new(file))))
    }

    /// Whether `path`, with links followed, is under `folder` or beside the model's real file.
    /// In the Hugging Face cache, a model and its data are both links into one folder of blobs.
    fn owns(&self, folder: &Path, path: &Path) -> Result<bool> {
        let real = |path: &Path| path.canonicalize().map_err(Error::io(path));
        let data = real(path)?;
        Ok(data.starts_with(real(folder)?) || data.parent() == real(&self.model.path)?.parent())
    }
}

/// The paths of the external data files that `model` names. `path` is the model's own path.
pub(super) fn external_files(model: &ModelProto, path: &Path) -> Vec<PathBuf> {
    let mut graphs: Vec<_> = model.graph.iter().collect();
    let mut attributes = Vec::new();
    for function in &model.functions {
        attributes.extend(&function.attribute_proto);
        attributes.extend(function.node.iter().flat_map(|node| &node.attribute));
    }
    let mut tensors = Vec::new();
    while !(graphs.is_empty() && attributes.is_empty()) {
        for graph in graphs.drain(..) {
            tensors.extend(&graph.initializer);
            attributes.extend(graph.node.iter().flat_map(|node| &node.attribute));
        }
        for attribute in attributes.drain(..) {
            tensors.extend(attribute.t.as_deref());
            graphs.extend(attribute.g.as_deref());
        }
    }
    let locations: IndexSet<_> =
        tensors.iter().filter_map(|tensor| lookup(&tensor.external_data, "location")).collect();
    locations.iter().map(|location| folder_of(path).join(location)).collect()
}

fn folder_of(model: &Path) -> &Path {
    model.parent().filter(|folder| *folder != Path::new("")).unwrap_or(Path::new("."))
}

/// A tensor that stays in its file until it is needed.
#[derive(Debug)]
struct FileTensor {
    file: Arc<ModelFile>,
    range: Range<usize>,
    reads: AtomicUsize,
    /// The tensor, once it has been read more than [`MAX_READS`] times.
    kept: OnceLock<Tensor>,
}

impl Source for FileTensor {
    fn read(&self, ty: &TensorType) -> Result<Tensor> {
        if let Some(kept) = self.kept.get() {
            return Ok(kept.clone());
        }
        let read = tensor(ty, self.file.read(self.range.clone())?)?;
        let is_often = self.reads.fetch_add(1, Ordering::Relaxed) >= MAX_READS;
        Ok(if is_often { self.kept.get_or_init(|| read).clone() } else { read })
    }

    fn identity(&self, by: SourcesBy) -> Result<blake3::Hash> {
        match by {
            SourcesBy::Location => {
                let range = format!("{:?}", self.range);
                Ok(blake3::keyed_hash(self.file.digest()?.as_bytes(), range.as_bytes()))
            }
            SourcesBy::Contents => self.file.digest_of(self.range.clone()),
        }
    }
}

/// The tensor that is all of `file`.
pub(crate) fn whole_file(file: &Arc<ModelFile>, ty: TensorType) -> Result<Constant> {
    in_file(Arc::clone(file), 0..file.length, ty)
}

fn in_file(file: Arc<ModelFile>, range: Range<usize>, ty: TensorType) -> Result<Constant> {
    if range.len() != ty.bytes().get() {
        let TensorType { dtype, shape } = ty;
        refuse!("{} bytes do not make a {dtype} tensor of shape {shape:?}", range.len());
    }
    if range.len() <= SMALL_BYTES {
        // The bytes are copied, because a slice would keep the whole block that was read alive.
        return Ok(tensor(&ty, Bytes::copy_from_slice(&file.read(range)?))?.into());
    }
    let source = FileTensor { file, range, reads: AtomicUsize::new(0), kept: OnceLock::new() };
    Ok(Constant::deferred(ty, source))
}

fn tensor(ty: &TensorType, mut bytes: Bytes) -> Result<Tensor> {
    if ty.dtype == DType::Bool {
        // Kernels rely on true being 1.
        bytes = bytes.iter().map(|&byte| u8::from(byte != 0)).collect();
    }
    Tensor::from_bytes(ty.dtype, &ty.fixed_shape(), bytes)
        .map_err(|e| Error::Invalid(e.to_string()))
}

/// The bytes of a tensor that is stored in a typed field, such as `float_data`, and not `raw_data`.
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
