//! From a body's PTX to machine code under a kernel's name.
//!
//! Each body is assembled once, under a placeholder name. A profiler shows one name for each copy
//! of the code, so every kernel then gets its own copy, with its symbol patched in.

use std::collections::{BTreeSet, HashMap};
use std::ffi::CString;
use std::ops::Range;
use std::path::Path;

use kernym_format::manifest::{PTX_ENTRY, ptx_file};
use object::{Object, ObjectSection};

use super::assembler;
use super::cache::CubinCache;
use super::device::Device;
use super::parallel::map_in_parallel;
use crate::artifact::Artifact;
use crate::error::{Error, Result};

/// The code of one body as [`assembler::assemble`] gives it, still under the placeholder.
pub(super) struct Cubin {
    image: Vec<u8>,
    placeholders: Vec<usize>,
    /// The part of the image that is PTX. A cubin with line tables embeds its PTX for profilers to
    /// show.
    ptx_range: Range<usize>,
    pub(super) placement: Placement,
    /// Whether it takes the arguments for timestamps and assertions.
    pub(super) is_instrumented: bool,
}

/// How a body's blocks are started. A node of an executable graph cannot change this.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Placement {
    /// Whether it executes `griddepcontrol.wait`, which allows a programmatic dependent launch: it
    /// may start before the previous kernel has ended.
    pub(super) can_start_early: bool,
    /// The blocks in a cluster. The driver accepts an update that changes this, but it keeps the
    /// old size, and then launches only whole clusters.
    cluster: Option<u32>,
}

impl Placement {
    fn of(ptx: &str) -> Self {
        let shape = ptx.split_once(".reqnctapercluster").map(|(_, shape)| shape);
        Self {
            can_start_early: ptx.lines().any(|line| line.trim() == "griddepcontrol.wait;"),
            cluster: shape.and_then(|shape| shape.split([',', '\n']).next()?.trim().parse().ok()),
        }
    }
}

impl Cubin {
    fn new(image: Vec<u8>) -> Self {
        let windows = image.windows(PTX_ENTRY.len()).enumerate();
        let placeholders = windows.filter(|(_, text)| *text == PTX_ENTRY.as_bytes());
        let placeholders = placeholders.map(|(at, _)| at).collect();
        let ptx_range = match assembler::is_machine_code(&image) {
            true => find_embedded_ptx(&image).unwrap_or_default(),
            false => 0..image.len(),
        };
        Self {
            placeholders,
            ptx_range,
            image,
            placement: Placement::default(),
            is_instrumented: false,
        }
    }

    /// A copy whose kernel is called `symbol`. Padding with NULs keeps every offset valid.
    pub(super) fn with_symbol(&self, symbol: &str) -> Vec<u8> {
        let mut image = self.image.clone();
        for &at in &self.placeholders {
            // In embedded PTX a NUL ends a line, so there the name is padded with leading spaces.
            let spare = PTX_ENTRY.len() - symbol.len();
            let (padding, start) =
                if self.ptx_range.contains(&at) { (b' ', spare) } else { (0, 0) };
            image[at..][..PTX_ENTRY.len()].fill(padding);
            image[at + start..][..symbol.len()].copy_from_slice(symbol.as_bytes());
        }
        image
    }
}

fn find_embedded_ptx(image: &[u8]) -> Option<Range<usize>> {
    let file = object::File::parse(image).ok()?;
    let is_ptx = |name: &str| name.starts_with(".nv_debug_ptx_txt");
    let section = file.sections().find(|section| section.name().is_ok_and(is_ptx))?;
    section.file_range().map(|(start, length)| start as usize..(start + length) as usize)
}

/// Assembles, in parallel, every body that a kernel uses.
pub(super) fn assemble_bodies(
    device: &Device,
    artifact: &Artifact,
    cache_dir: Option<&Path>,
) -> Result<HashMap<usize, Cubin>> {
    let cache = cache_dir.map(|dir| CubinCache::new(dir, &device.gpu.arch, device.driver_version));
    let manifest = artifact.manifest();
    let bodies = (0..manifest.kernels.len()).flat_map(|step| manifest.bodies(step));
    let bodies = Vec::from_iter(bodies.map(|(body, _)| body).collect::<BTreeSet<_>>());
    let cubins =
        map_in_parallel(&bodies, |&body| load_body(device, artifact, body, cache.as_ref()))?;
    Ok(bodies.into_iter().zip(cubins).collect())
}

fn load_body(
    device: &Device,
    artifact: &Artifact,
    body: usize,
    cache: Option<&CubinCache>,
) -> Result<Cubin> {
    let file = ptx_file(body);
    let path = &artifact.dir().join(&file);
    let ptx = CString::new(artifact.files.code(&file))
        .map_err(|_| Error::damaged(path, "it is not text"))?;
    let text = ptx.to_string_lossy();
    let (placement, is_instrumented) = (Placement::of(&text), text.contains("%globaltimer"));
    if let Some(image) = cache.and_then(|cache| cache.get(ptx.as_bytes())) {
        return Ok(Cubin { placement, is_instrumented, ..Cubin::new(image) });
    }

    let _context = device.bind()?;
    let image = assembler::assemble(device, &ptx)
        .map_err(|reason| Error::Cuda { action: format!("assemble {}", path.display()), reason })?;
    if !text.contains(PTX_ENTRY) {
        return Err(Error::damaged(path, "its entry does not have the placeholder name"));
    }
    if let Some(cache) = cache {
        cache.put(ptx.as_bytes(), &image);
    }
    Ok(Cubin { placement, is_instrumented, ..Cubin::new(image) })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn patching_renames_every_occurrence_in_place() {
        let image = |name: &str| format!("\x7fELF.text.{name}\0{name}\0code").into_bytes();
        let padded = format!("{:\0<1$}", "a_compute_b", PTX_ENTRY.len());
        assert_eq!(Cubin::new(image(PTX_ENTRY)).with_symbol("a_compute_b"), image(&padded));
    }

    #[test]
    fn bodies_in_clusters_of_different_sizes_are_placed_differently() {
        let of = |directive| Placement::of(&format!(".entry a()\n{directive}\n{{\n}}")).cluster;
        assert_eq!([of(""), of(".reqnctapercluster 8, 1, 1")], [None, Some(8)]);
    }

    #[test]
    fn patching_adds_no_nul_to_ptx() {
        let image = |name: &str| format!("ld [{name}_param_0]\0ret\0").into_bytes();
        let padded = format!("{:>1$}", "a_compute_b", PTX_ENTRY.len());
        assert_eq!(Cubin::new(image(PTX_ENTRY)).with_symbol("a_compute_b"), image(&padded));
    }
}
