//! Artifacts kept on disk, by the hash of all that they were compiled from.
//!
//! An entry is built beside its place and renamed into it, so no process sees half of one. It also
//! keeps a CPU library on disk after the run, which is what lets perf show its symbols.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};
use std::{env, io};

use crate::{Artifact, Error, Model, Options};

/// Past this, the entries that were used longest ago are deleted.
const SIZE_LIMIT: u64 = 8 << 30;
/// An entry that was used more recently may be about to be loaded, or still being written.
const GRACE: Duration = Duration::from_secs(600);

/// A folder of compiled models.
#[derive(Clone, Debug)]
pub struct Cache {
    folder: PathBuf,
}

impl Cache {
    /// The cache in `folder`, which is made when it is first needed.
    pub fn at(folder: impl Into<PathBuf>) -> Self {
        Self { folder: folder.into() }
    }

    /// Its folder, which suits [`SessionOptions::cache_dir`](crate::SessionOptions::cache_dir) too.
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// Gives the artifact of `model`, and compiles it if it is missing or damaged.
    pub fn compile(&self, model: &Model, options: &Options) -> Result<Artifact, Error> {
        let key = blake3::hash(format!("{options:?}{}", model.identity()?).as_bytes());
        let entries = self.entries();
        let entry = entries.join(&key.to_hex()[..32]);
        if let Ok(artifact) = Artifact::open(&entry) {
            // The time only orders evictions, so a cache that is read-only still serves.
            let _ = File::open(&entry).and_then(|folder| folder.set_modified(SystemTime::now()));
            return Ok(artifact);
        }

        let plan = model.plan(options)?;
        let (staging, failed) = (self.staging_folder()?, |source| self.failed(source));
        plan.write(staging.path())?;
        // Another process may have made the same entry meanwhile, and may be using it.
        if fs::rename(staging.path(), &entry).is_err() && Artifact::open(&entry).is_err() {
            fs::remove_dir_all(&entry)
                .and_then(|()| fs::rename(staging.path(), &entry))
                .map_err(failed)?;
        }
        evict(self.evictable(), SIZE_LIMIT, SystemTime::now() - GRACE);
        Ok(Artifact::open_just_written(&entry)?)
    }

    /// It lies among the entries, so that it is evicted if its process is killed.
    pub(crate) fn staging_folder(&self) -> Result<tempfile::TempDir, Error> {
        let entries = self.entries();
        let made = fs::create_dir_all(&entries).and_then(|()| tempfile::tempdir_in(&entries));
        made.map_err(|source| self.failed(source))
    }

    pub(crate) fn failed(&self, source: io::Error) -> Error {
        Error::Cache { path: self.folder.clone(), source }
    }

    fn entries(&self) -> PathBuf {
        self.folder.join("artifacts")
    }

    /// Artifacts, and what the runtime keeps in its `cache_dir`. A user's own files are spared.
    fn evictable(&self) -> impl Iterator<Item = PathBuf> {
        children(&self.entries()).chain(children(&self.folder.join("cubins")))
    }
}

/// `KERNYM_CACHE_DIR`, or else `kernym` in the user's cache folder.
impl Default for Cache {
    fn default() -> Self {
        let variable =
            |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
        let user_cache =
            || variable("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")));
        Self::at(
            variable("KERNYM_CACHE_DIR")
                .unwrap_or_else(|| user_cache().unwrap_or_else(env::temp_dir).join("kernym")),
        )
    }
}

/// Deletes the oldest entries that were last used before `cutoff`, until the rest fit in `limit`.
fn evict(entries: impl Iterator<Item = PathBuf>, limit: u64, cutoff: SystemTime) {
    let measure = |path: PathBuf| {
        let own = path.metadata().ok()?;
        let files = children(&path).filter_map(|file| file.metadata().ok());
        let size = if own.is_dir() { files.map(|file| file.len()).sum() } else { own.len() };
        Some((own.modified().ok()?, size, path))
    };
    let remove = |path: &Path| fs::remove_file(path).or_else(|_| fs::remove_dir_all(path));
    let mut found: Vec<_> = entries.filter_map(measure).collect();
    found.sort();
    let mut total: u64 = found.iter().map(|(_, size, _)| size).sum();
    for (used, size, path) in found {
        if total > limit && used < cutoff && remove(&path).is_ok() {
            total -= size;
        }
    }
}

/// None for a file, or for a folder that cannot be read.
fn children(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn eviction_takes_the_oldest_and_spares_the_recent() {
        let folder = tempfile::tempdir().unwrap();
        let at = |seconds| SystemTime::UNIX_EPOCH + Duration::from_secs(seconds);
        let files = ["own.cubin", "artifacts/old/w", "cubins/middle.cubin", "artifacts/new/w"]
            .map(|name| folder.path().join(name));
        for (file, used) in files.iter().zip([0, 10, 20, 30]) {
            let parent = file.parent().unwrap();
            fs::create_dir_all(parent).unwrap();
            fs::write(file, [0; 100]).unwrap();
            for path in [file, parent] {
                File::open(path).unwrap().set_modified(at(used)).unwrap();
            }
        }
        let (cache, left) = (Cache::at(folder.path()), || files.each_ref().map(|f| f.exists()));
        evict(cache.evictable(), 250, at(100));
        assert_eq!(left(), [true, false, true, true]);
        evict(cache.evictable(), 0, at(25));
        assert_eq!(left(), [true, false, false, true]);
    }
}
