//! A model's weights on a GPU. All the models on that GPU share one copy of each weight file.

use std::sync::Arc;

use kernym_format::files::WeightFile;

use super::device::Device;
use super::stream::{Memory, Stream};
use crate::artifact::Artifact;
use crate::error::Result;
use crate::weights::{Copies, Slice, share_copies};

/// The size of the host buffer through which the weights are uploaded.
const STAGING_BYTES: usize = 8 << 20;

/// A slice keeps its GPU's context alive, so one table serves the process.
static UPLOADED: Copies<Memory> = Copies::new();

/// Gives a slice for each of the manifest's weight files, and uploads those that the GPU lacks.
/// The context must be bound.
///
/// Every copy has been waited for before its slice is shared, so any stream may then read it.
pub(super) fn upload_weights(
    device: &Device,
    artifact: &Artifact,
) -> Result<Vec<Arc<Slice<Memory>>>> {
    let (stream, mut staging) = (Stream::new(device)?, vec![0; STAGING_BYTES]);
    let upload = |memory: &mut Memory, start: u64, file: &WeightFile| {
        let bytes = file.verified().bytes;
        for offset in (0..bytes).step_by(STAGING_BYTES) {
            let piece = &mut staging[..STAGING_BYTES.min((bytes - offset) as usize)];
            file.read_at(offset, piece)?;
            stream.upload(memory, start + offset, piece)?;
        }
        Ok(())
    };
    let files: Vec<_> = artifact.manifest().weight_files().into_keys().collect();
    let allocate = |bytes| Memory::new(device, bytes);
    share_copies((&UPLOADED, device.number), &artifact.files, &files, allocate, upload)
}
