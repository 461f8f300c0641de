//! Checks that a manifest's steps refer only to what it has, and that each kernel is in one of them.

use super::validate::{Checked, ensure};
use super::validate_open::check_ids;
use super::{Manifest, Open, Step};

pub(super) fn validate_steps(manifest: &Manifest) -> Checked {
    let Some(open) = &manifest.open else { return Ok(()) };
    check_ids(open, open.found.iter().map(|it| &it.size))?;
    if open.steps.is_empty() {
        ensure!(open.found.is_empty(), "it has found sizes, but no step that finds them");
        return Ok(());
    }
    ensure!(manifest.cache.is_none(), "it has both steps and a cache");
    let mut launched = 0;
    for (position, step) in open.steps.iter().enumerate() {
        check_step(manifest, open, position, &mut launched)
            .map_err(|why| format!("step {position}: {why}"))?;
        ensure!(
            step.found().iter().all(|&it| it < open.found.len()),
            "step {position} finds an unknown size"
        );
        let has_buffers = step.buffers(manifest).iter().all(|&it| it < manifest.buffers.len());
        ensure!(has_buffers, "step {position} uses an unknown buffer");
    }
    ensure!(launched == manifest.kernels.len(), "no step launches kernel {launched}");
    Ok(())
}

fn check_step(manifest: &Manifest, open: &Open, position: usize, launched: &mut usize) -> Checked {
    let is_temporary = |buffer: usize| {
        manifest.buffers.get(buffer).is_some_and(|it| it.weight_offset.is_none())
            && manifest.inputs.iter().all(|input| input.buffer != buffer)
    };
    match &open.steps[position] {
        Step::Launch { kernels } => {
            let is_next = kernels.start == *launched && !kernels.is_empty();
            ensure!(
                is_next && kernels.end <= manifest.kernels.len(),
                "it launches the wrong kernels"
            );
            let mut written = manifest.kernels[kernels.clone()].iter().flat_map(|it| &it.writes);
            ensure!(written.all(|&it| is_temporary(it)), "it writes an input or a weight");
            *launched = kernels.end;
        }
        Step::Read { dtype, .. } => ensure!(!dtype.is_float(), "it reads sizes of {dtype}"),
        Step::Draw { .. } => {}
        Step::Assign { sizes, buffers } => {
            check_ids(open, sizes.iter().map(|it| &it.1))?;
            ensure!(
                buffers.iter().all(|it| is_temporary(it.0)),
                "it replaces an input or a weight"
            );
        }
        &Step::Append { to, from } => {
            ensure!(is_temporary(to) && to != from, "it cannot append to buffer {to}")
        }
        Step::JumpUnless { condition, to } => {
            check_ids(open, [condition])?;
            ensure!((position + 1..=open.steps.len()).contains(to), "it cannot jump to {to}");
        }
        Step::Jump { to } => ensure!(*to <= open.steps.len(), "it cannot jump to {to}"),
    }
    Ok(())
}
