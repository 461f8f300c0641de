//! A model's weights in host memory. All the models of a process share one copy of each weight file.
//!
//! A file is mapped, so that processes share its pages too. But a process crashes if a file that it
//! has mapped is overwritten, as `cp` does. So if there is a cache, we map a copy in the cache's
//! weight store, which is never written to. An artifact in the cache links to that copy already.

use std::path::Path;
use std::sync::Arc;

use blake3::Hash;
use kernym_format::WeakMap;
use kernym_format::files::{
    FileId, Lease, MIN_STORED_BYTES, StoredWeight, Verified, WeightFile, WeightStore,
};
use memmap2::{Advice, Mmap};

use super::region::Region;
use crate::artifact::Artifact;
use crate::error::Result;
use crate::weights::{Copies, Slice, share_copies};

/// The key has the file as well as its digest, so that a model never depends on a file that is
/// neither its own nor its cache's.
static MAPPED: WeakMap<(Hash, FileId), Mapping> = WeakMap::new();
static COPIED: Copies<Region> = Copies::new();

/// The contents of one weight file.
pub(super) enum HostWeights {
    Mapped { mapping: Arc<Mapping>, _lease: Option<Lease> },
    Copied(Arc<Slice<Region>>),
}

pub(super) struct Mapping {
    map: Mmap,
    /// Saves the next model that uses this file from hashing it.
    _verified: Arc<Verified>,
}

impl HostWeights {
    /// The file's contents, which other files may follow.
    pub(super) fn bytes(&self) -> &[u8] {
        match self {
            Self::Mapped { mapping, .. } => &mapping.map,
            Self::Copied(slice) => &slice.block.bytes()[slice.offset as usize..],
        }
    }
}

/// Gives the contents of each of the manifest's weight files.
pub(super) fn load_weights(
    artifact: &Artifact,
    cache_dir: Option<&Path>,
) -> Result<Vec<HostWeights>> {
    let files = artifact.manifest().weight_files();
    let mapped: Vec<_> = files.keys().map(|name| map(artifact, name, cache_dir)).collect();
    let rest = files.keys().zip(&mapped).filter(|(_, mapped)| mapped.is_none());
    let rest: Vec<_> = rest.map(|(&name, _)| name).collect();
    let read = |region: &mut Region, offset: u64, file: &WeightFile| {
        let place = &mut region.bytes_mut()[offset as usize..][..file.verified().bytes as usize];
        Ok(file.read_at(0, place)?)
    };
    let mut copies =
        share_copies((&COPIED, 0), &artifact.files, &rest, Region::new, read)?.into_iter();
    let mut next_copy = || HostWeights::Copied(copies.next().expect("each of the rest has a copy"));
    Ok(mapped.into_iter().map(|mapped| mapped.unwrap_or_else(&mut next_copy)).collect())
}

/// Gives `None` for a file that is small or is in memory already, and on any failure, such as a
/// cache that is full or read-only. The caller then reads the file instead, which reports the error
/// if the artifact is at fault.
fn map(artifact: &Artifact, name: &str, cache_dir: Option<&Path>) -> Option<HostWeights> {
    let &Verified { digest, bytes, .. } = artifact.files.weights(name);
    if bytes < MIN_STORED_BYTES || COPIED.get(&(0, digest)).is_some() {
        return None;
    }
    let own = || artifact.files.open_weights(name).ok();
    let StoredWeight { file, lease } = match cache_dir.map(WeightStore::in_cache) {
        Some(mut store) => store.get(digest).or_else(|| store.add_copy(own()?).ok())?,
        None => StoredWeight { file: own()?, lease: None },
    };
    let key = (digest, file.verified().id);
    let mapping = MAPPED.get(&key).or_else(|| {
        // SAFETY: nothing writes to a file of the store. With no cache, `SessionOptions::cache_dir`
        // requires the same of the artifact's own files.
        let map = unsafe { Mmap::map(file.file()) }.ok().filter(|map| map.len() as u64 == bytes)?;
        // Both are only advice. The second spares the first run its page faults.
        let _ = map.advise(Advice::HugePage);
        let _ = map.advise(Advice::PopulateRead);
        Some(MAPPED.share(key, Mapping { map, _verified: Arc::clone(file.verified()) }))
    })?;
    Some(HostWeights::Mapped { mapping, _lease: lease })
}
