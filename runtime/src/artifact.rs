//! A compiled model on disk.

use std::fs;
use std::path::{Path, PathBuf};

use serde::Deserialize;

use crate::manifest::{
    CPU_LIBRARY_FILE, FORMAT, MANIFEST_FILE, Machine, Manifest, WEIGHTS_FILE, digest, ptx_file,
};
use crate::validate::validate;
use crate::{Error, Result, cpu};

/// A folder that the compiler wrote, with a manifest that is known to be consistent.
///
/// An artifact holds machine code, so run only those that you trust as you would a program.
#[derive(Clone, Debug)]
pub struct Artifact {
    dir: PathBuf,
    manifest: Manifest,
}

impl Artifact {
    /// Reads the manifest in `dir`, and checks it and the files. This runs none of the code, and needs no GPU.
    pub fn open(dir: impl AsRef<Path>) -> Result<Self> {
        let artifact = Self::open_just_written(dir.as_ref())?;
        let mut digests = artifact.manifest.digests.iter();
        digests.try_for_each(|(file, sum)| artifact.check_digest(file, sum))?;
        Ok(artifact)
    }

    /// Does not hash the files, since the compiler has just done so.
    #[doc(hidden)]
    pub fn open_just_written(dir: &Path) -> Result<Self> {
        let manifest = read_manifest(&dir.join(MANIFEST_FILE))?;
        let artifact = Self { dir: dir.canonicalize().map_err(Error::io(dir))?, manifest };
        artifact.check_length(WEIGHTS_FILE, artifact.weight_bytes())?;
        if let Machine::Cpu { features } = &artifact.manifest.machine {
            cpu::check_features(features)?;
        }
        for kernel in &artifact.manifest.kernels {
            match artifact.manifest.machine {
                Machine::Cpu { .. } => artifact.check_length(CPU_LIBRARY_FILE, 1)?,
                Machine::Cuda { .. } => artifact.check_length(&ptx_file(kernel.body), 1)?,
            }
        }
        Ok(artifact)
    }

    /// The folder, as an absolute path.
    pub fn dir(&self) -> &Path {
        &self.dir
    }

    /// What the artifact holds.
    pub fn manifest(&self) -> &Manifest {
        &self.manifest
    }

    /// How much of the weights file the buffers cover.
    pub(crate) fn weight_bytes(&self) -> u64 {
        let buffers = self.manifest.buffers.iter();
        buffers.filter_map(|buffer| Some(buffer.weight_offset? + buffer.bytes)).max().unwrap_or(0)
    }

    fn check_digest(&self, file: &str, expected: &str) -> Result<()> {
        let path = self.dir.join(file);
        if Path::new(file).file_name() != Some(file.as_ref()) {
            return Err(Error::damaged(
                &path,
                "the manifest lists it, but it is outside the folder",
            ));
        }
        if digest(&path).map_err(Error::io(&path))? != expected {
            return Err(Error::damaged(&path, "it has changed since it was written"));
        }
        Ok(())
    }

    fn check_length(&self, file: &str, needed: u64) -> Result<()> {
        if needed == 0 {
            return Ok(());
        }
        let path = self.dir.join(file);
        let length = fs::metadata(&path).map_err(Error::io(&path))?.len();
        if length < needed {
            let reason = format!("it has {length} bytes, but at least {needed} are needed");
            return Err(Error::damaged(&path, reason));
        }
        Ok(())
    }
}

fn read_manifest(path: &Path) -> Result<Manifest> {
    /// The one field that every version of the format has.
    #[derive(Deserialize)]
    struct Version {
        format: u64,
    }

    let json = fs::read(path).map_err(Error::io(path))?;
    let damaged = |error: serde_json::Error| Error::damaged(path, error);
    let Version { format } = serde_json::from_slice(&json).map_err(damaged)?;
    if format != u64::from(FORMAT) {
        return Err(Error::Format { found: format });
    }
    let manifest = serde_json::from_slice(&json).map_err(damaged)?;
    validate(&manifest).map_err(|reason| Error::damaged(path, reason))?;
    Ok(manifest)
}
