//! Checks the `open` part of a manifest whose other parts are consistent.
//!
//! Afterwards every index in it is in range, each formula uses only earlier ones, and at the
//! example it gives the numbers that the rest of the manifest states.

use super::validate::{Checked, check_launch, ensure};
use super::{
    Formula, Kernel, Machine, Manifest, Open, OpenKernel, Port, Shaped, SizeId, Sizes, ptx_file,
};

pub(super) fn validate_open(manifest: &Manifest, open: &Open) -> Checked {
    check_formulas(open)?;
    let ranks = |ports: &[Port]| Vec::from_iter(ports.iter().map(|port| port.shape.len()));
    check_shapes(open, &open.inputs, ranks(&manifest.inputs), "inputs")?;
    check_shapes(open, &open.outputs, ranks(&manifest.outputs), "outputs")?;
    ensure!(open.buffers.len() == manifest.buffers.len(), "it has another number of buffers");
    ensure!(open.kernels.len() == manifest.kernels.len(), "it has another number of kernels");
    let has_names = open.named.len() == manifest.dims.len()
        && open.named.keys().all(|name| manifest.dims.contains_key(name));
    ensure!(has_names, "it names other dimensions");
    check_ids(open, open.buffers.iter().chain(open.named.values()))?;
    check_ids(open, open.conditions.iter().map(|condition| &condition.size))?;
    for (kernel, sized) in manifest.kernels.iter().zip(&open.kernels) {
        check_kernel(manifest, open, kernel, sized)
            .map_err(|why| format!("kernel {}: {why}", kernel.symbol))?;
    }

    let mut example = Vec::new();
    for dim in &open.dims {
        let name = &dim.name;
        let value = manifest.inputs.get(dim.input).and_then(|port| port.shape.get(dim.axis));
        let value =
            *value.ok_or_else(|| format!("dimension `{name}` is on no axis of an input"))?;
        ensure!((dim.low..=dim.high).contains(&value), "the example of `{name}` is out of range");
        example.push(value);
    }
    let values = open.evaluate(&example);
    check_example(manifest, &manifest.at(&Sizes::new(manifest, open, example, values)?))
}

fn check_formulas(open: &Open) -> Checked {
    for (position, formula) in open.formulas.iter().enumerate() {
        let is_valid = match *formula {
            Formula::Dim(dim) => dim < open.dims.len(),
            Formula::Found(found) => found < open.found.len(),
            _ => formula.operands().all(|id| id.0 < position),
        };
        ensure!(is_valid, "formula {position} refers to something that does not come before it");
    }
    Ok(())
}

pub(super) fn check_ids<'a>(open: &Open, ids: impl IntoIterator<Item = &'a SizeId>) -> Checked {
    match ids.into_iter().find(|id| id.0 >= open.formulas.len()) {
        Some(id) => Err(format!("there is no formula {}", id.0)),
        None => Ok(()),
    }
}

fn check_shapes(open: &Open, shapes: &[Vec<SizeId>], ranks: Vec<usize>, what: &str) -> Checked {
    ensure!(shapes.iter().map(Vec::len).eq(ranks), "its {what} differ in number or in rank");
    check_ids(open, shapes.iter().flatten())
}

fn check_kernel(manifest: &Manifest, open: &Open, kernel: &Kernel, sized: &OpenKernel) -> Checked {
    let ranks = |tensors: &[Shaped]| Vec::from_iter(tensors.iter().map(|it| it.shape.len()));
    check_shapes(open, &sized.reads, ranks(&kernel.work.reads), "reads")?;
    check_shapes(open, &sized.writes, ranks(&kernel.work.writes), "writes")?;
    check_ids(open, &[sized.selection, sized.flops, sized.bytes])?;
    let is_cpu = matches!(manifest.machine, Machine::Cpu { .. });
    ensure!(!is_cpu || sized.bodies.len() == 1, "on the CPU it must have one body");
    for body in &sized.bodies {
        check_ids(open, body.sizes.iter().chain([&body.count]).chain(&body.scratch_bytes))?;
        check_launch(&manifest.machine, body.launch)?;
        let file = ptx_file(body.body);
        ensure!(is_cpu || manifest.digests.contains_key(&file), "{file} has no digest");
    }
    Ok(())
}

fn check_example(stated: &Manifest, computed: &Manifest) -> Checked {
    let disagrees = |what: &str| format!("at the example it disagrees about {what}");
    ensure!(stated.dims == computed.dims, "{}", disagrees("the dimensions"));
    ensure!(stated.inputs == computed.inputs, "{}", disagrees("the inputs"));
    ensure!(stated.outputs == computed.outputs, "{}", disagrees("the outputs"));
    ensure!(stated.buffers == computed.buffers, "{}", disagrees("the buffers"));
    match stated.kernels.iter().zip(&computed.kernels).find(|(a, b)| a != b) {
        Some((kernel, _)) => Err(disagrees(kernel.symbol.as_str())),
        None => Ok(()),
    }
}
