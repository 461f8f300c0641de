//! Maps files into memory, and says what a file is when it is not a model.

use std::fs::{self, File};
use std::path::Path;

use bytes::Bytes;
use memmap2::Mmap;
use prost::Message;

use super::proto::ModelProto;
use crate::error::{Error, Result, refuse};

pub(super) fn map(path: &Path) -> Result<Bytes> {
    // Asked before opening, because opening a pipe would wait for its writer.
    if !fs::metadata(path).map_err(Error::io(path))?.is_file() {
        refuse!("`{}` is not a regular file", path.display());
    }
    let file = File::open(path).map_err(Error::io(path))?;
    // SAFETY: the map is read-only. As with every loader of mapped weights, nobody may change or
    // shorten the file while it is being compiled.
    let map = unsafe { Mmap::map(&file) }.map_err(Error::io(path))?;
    Ok(Bytes::from_owner(map))
}

/// Decodes a model whose weights are slices of the mapped file.
pub(super) fn read_model(path: &Path) -> Result<ModelProto> {
    let bytes = map(path)?;
    let fault = match ModelProto::decode(bytes.clone()) {
        Ok(model) if model.graph.is_some() => return Ok(model),
        Ok(_) => "it holds no graph".into(),
        Err(error) => format!("it is cut short, damaged or of another format ({error})"),
    };
    refuse!("not an ONNX model: {}", recognise(&bytes).unwrap_or(&fault))
}

/// What people most often have in place of the file that they meant to download.
pub(super) fn recognise(bytes: &[u8]) -> Option<&'static str> {
    Some(match bytes.trim_ascii_start() {
        [] => "the file is empty",
        text if text.starts_with(b"version https://git-lfs") => {
            "it is a Git LFS pointer; fetch the real file with `git lfs pull`"
        }
        [b'<', ..] => "it looks like a web page; download the raw file",
        [b'P', b'K', 3, 4, ..] => "it is a zip archive, such as a PyTorch checkpoint",
        _ => return None,
    })
}
