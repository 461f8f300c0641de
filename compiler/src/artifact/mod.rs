//! Writes an artifact: the manifest, the code and the weights.

mod describe;
mod open;
mod steps;
mod weights;

use std::fs;
use std::path::Path;

use kernym_format::files::{ArtifactFolder, WeightStore};
use kernym_format::manifest::{self, CPU_LIBRARY_FILE, MANIFEST_FILE, Manifest};
use weights::{Weights, write_weights};

use crate::device::Target;
use crate::error::{Error, Result};
use crate::llvm;
use crate::plan::{Exposed, Plan};
use crate::schedule::Lowered;
use describe::describe;

/// Nothing in `folder` is touched until the whole artifact has been made. Returns how many large
/// weights had to be packed.
pub(crate) fn write(
    plan: &Plan,
    lowered: &[Lowered],
    code: &[llvm::Code],
    more_outputs: Vec<Exposed>,
    folder: &Path,
    store: Option<&mut WeightStore>,
) -> Result<usize> {
    let destination = ArtifactFolder::prepare(folder).map_err(Error::io(folder))?;
    let staging = destination.staging();
    let Weights { buffers, mut digests, packed } = write_weights(plan, staging, folder, store)?;
    plan.model.check_files()?;
    let mut add = |name: String, bytes: &[u8]| {
        fs::write(staging.join(&name), bytes).map_err(Error::io(folder.join(&name)))?;
        digests.insert(name, blake3::hash(bytes).to_string());
        Ok::<(), Error>(())
    };
    match plan.options.target {
        Target::Cpu(_) => {
            let kernels = plan.kernels().iter().zip(&plan.scheduled.kernels);
            let functions: Vec<_> = kernels
                .map(|(name, kernel)| (name.symbol.as_str(), &code[kernel.bodies[0]]))
                .collect();
            add(CPU_LIBRARY_FILE.into(), &llvm::write_library(&functions, plan.program())?)?;
        }
        Target::Cuda(_) => code
            .iter()
            .enumerate()
            .try_for_each(|(body, ptx)| add(manifest::ptx_file(body), &ptx.bytes))?,
    }
    let manifest = Manifest { digests, ..describe(plan, lowered, buffers, more_outputs) };
    fs::write(staging.join(MANIFEST_FILE), manifest.to_json())
        .map_err(Error::io(folder.join(MANIFEST_FILE)))?;
    destination.install().map_err(Error::io(folder))?;
    Ok(packed)
}
