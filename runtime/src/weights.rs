//! Copies of weight files in a target's own memory, which all the models of a process share.

use std::sync::Arc;

use blake3::Hash;
use indexmap::IndexMap;
use kernym_format::WeakMap;
use kernym_format::files::{ArtifactReader, WeightFile};
use kernym_format::manifest::BUFFER_ALIGNMENT;

use crate::error::Result;

/// Files share allocations of up to this size. An allocation for each would waste memory, since
/// both a GPU and huge pages round it up to 2 MB. One for all would be kept whole by another model
/// that shares a single file.
const MAX_BLOCK_BYTES: u64 = 64 << 20;

/// The place of one file's contents in a block of memory. The block is freed with its last slice.
pub(crate) struct Slice<Block> {
    pub(crate) block: Arc<Block>,
    pub(crate) offset: u64,
}

/// The files that are in one kind of memory, by the number of their device and by digest.
pub(crate) type Copies<Block> = WeakMap<(usize, Hash), Slice<Block>>;

/// Gives a slice for each of the artifact's weight `files`, and adds those that `device` lacks.
///
/// `allocate` makes a block of some size, and `fill` copies a whole file to an offset in a block.
pub(crate) fn share_copies<Block>(
    (copies, device): (&Copies<Block>, usize),
    artifact: &ArtifactReader,
    files: &[&str],
    mut allocate: impl FnMut(u64) -> Result<Block>,
    mut fill: impl FnMut(&mut Block, u64, &WeightFile) -> Result<()>,
) -> Result<Vec<Arc<Slice<Block>>>> {
    let digest = |name: &str| (device, artifact.weights(name).digest);
    let (mut slices, mut missing) = (IndexMap::new(), IndexMap::new());
    for &name in files {
        if let Some(slice) = copies.get(&digest(name)) {
            slices.insert(digest(name), slice);
        } else {
            missing.insert(digest(name), name);
        }
    }
    let mut missing = missing.into_values().peekable();
    while missing.peek().is_some() {
        let (mut members, mut end) = (Vec::new(), 0_u64);
        while let Some(&name) = missing.peek() {
            let (offset, bytes) =
                (end.next_multiple_of(BUFFER_ALIGNMENT), artifact.weights(name).bytes);
            if !members.is_empty() && offset + bytes > MAX_BLOCK_BYTES {
                break;
            }
            members.push((name, offset));
            end = offset + bytes;
            missing.next();
        }
        let mut block = allocate(end)?;
        for &(name, offset) in &members {
            fill(&mut block, offset, &artifact.open_weights(name)?)?;
        }
        let block = Arc::new(block);
        for (name, offset) in members {
            let slice = Slice { block: Arc::clone(&block), offset };
            slices.insert(digest(name), copies.share(digest(name), slice));
        }
    }
    Ok(files.iter().map(|name| Arc::clone(&slices[&digest(name)])).collect())
}
