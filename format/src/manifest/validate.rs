//! Checks that a manifest is consistent.
//!
//! The runtime relies on what is established here: indices are in range, sizes add up without
//! overflow, ports fit their buffers, and every launch suits the machine.

use std::collections::HashSet;

use super::{
    BUFFER_ALIGNMENT, Buffer, Formula, Kernel, Launch, Machine, Manifest, Port, Step,
    is_weight_file,
};
use crate::arch::Arch;

/// More than any machine has, and so far below `u64::MAX` that sums of sizes cannot overflow.
pub(super) const MAX_BYTES: u64 = 1 << 48;
const MAX_BLOCK_THREADS: u32 = 1024;
const MAX_BLOCKS: u32 = i32::MAX as u32;

pub(super) type Checked<T = ()> = Result<T, String>;

macro_rules! ensure {
    ($condition:expr, $($reason:tt)+) => {
        if !$condition {
            return Err(format!($($reason)+));
        }
    };
}
pub(super) use ensure;

/// Fails with a description of the first inconsistency in `manifest`.
pub(super) fn validate(manifest: &Manifest) -> Checked {
    if let Machine::Cuda { arch } = &manifest.machine {
        ensure!(Arch::parse(arch).is_some(), "{arch:?} is not an architecture such as sm_80");
    }
    check_buffers(&manifest.buffers)?;
    check_tensor_maps(manifest)?;

    let keeps_its_size = |index: usize| {
        manifest.open.as_ref().is_none_or(|open| {
            let formula = open.buffers.get(index).and_then(|id| open.formulas.get(id.0));
            matches!(formula, Some(Formula::Number(_)))
        })
    };
    let holds_data = |(index, buffer): (usize, &Buffer)| {
        buffer.weight_offset.is_some() || (buffer.bytes == 0 && keeps_its_size(index))
    };
    let mut filled: Vec<bool> = manifest.buffers.iter().enumerate().map(holds_data).collect();
    let mut names = HashSet::new();
    for input in &manifest.inputs {
        let name = &input.name;
        let buffer = check_port(manifest, input).map_err(|why| format!("input {name:?}: {why}"))?;
        ensure!(buffer.weight_offset.is_none(), "input {name:?} is stored in a weight");
        ensure!(names.insert(name), "two inputs are called {name:?}");
        filled[input.buffer] = true;
    }

    if let Some(cache) = &manifest.cache {
        let input =
            |position: usize| manifest.inputs.get(position).filter(|it| !it.shape.is_empty());
        let is_length = |position| input(position).is_some_and(|it| it.shape.get(1) == Some(&0));
        let is_pair = |it: &super::CacheTensor| {
            let ports = input(it.input).zip(manifest.outputs.get(it.output));
            ports.is_some_and(|(a, b)| {
                (a.dtype, &a.shape, a.buffer) == (b.dtype, &b.shape, b.buffer)
                    && it.axis > 0
                    && a.shape.get(it.axis) == Some(&cache.capacity)
            })
        };
        let has_lengths = is_length(cache.past_length) && is_length(cache.present_length);
        ensure!(has_lengths && cache.tensors.iter().all(is_pair), "its cache has the wrong ports");
    }

    // A run checks that these have been given memory by the time that they are read.
    for step in manifest.steps() {
        if let Step::Assign { buffers, .. } = step {
            buffers.iter().for_each(|&(to, _)| filled[to] = true);
        }
    }

    let mut symbols = HashSet::new();
    for kernel in &manifest.kernels {
        let symbol = &kernel.symbol;
        check_launch(&manifest.machine, kernel.launch)
            .and_then(|()| check_accesses(manifest, kernel, &mut filled))
            .map_err(|why| format!("kernel {symbol}: {why}"))?;
        ensure!(symbols.insert(symbol), "two kernels are called {symbol}");
    }

    for output in &manifest.outputs {
        let name = &output.name;
        check_port(manifest, output).map_err(|why| format!("output {name:?}: {why}"))?;
        ensure!(filled[output.buffer], "nothing writes output {name:?}");
    }
    Ok(())
}

fn check_buffers(buffers: &[Buffer]) -> Checked {
    let mut total = 0_u64;
    for (index, buffer) in buffers.iter().enumerate() {
        let offset = buffer.weight_offset.unwrap_or(0);
        total = total.saturating_add(buffer.bytes);
        ensure!(total.max(offset) <= MAX_BYTES, "buffer {index} is impossibly large");
        ensure!(offset.is_multiple_of(BUFFER_ALIGNMENT), "buffer {index} is not aligned");
        if let Some(name) = &buffer.weight_file {
            ensure!(buffer.weight_offset.is_some(), "buffer {index} has a file but no offset");
            ensure!(is_weight_file(name), "{name:?} is not the name of a weight's file");
        }
    }
    Ok(())
}

fn check_port<'m>(manifest: &'m Manifest, port: &Port) -> Checked<&'m Buffer> {
    let buffer = buffer(manifest, port.buffer)?;
    let fits = port.dtype.bytes_for(&port.shape).is_some_and(|bytes| bytes as u64 <= buffer.bytes);
    ensure!(fits, "{} {:?} does not fit in {} bytes", port.dtype, port.shape, buffer.bytes);
    let fills = |bytes: &Vec<u8>| port.dtype.bytes_for(&port.shape) == Some(bytes.len());
    ensure!(port.fixed_bytes.as_ref().is_none_or(fills), "its fixed values do not fill it");
    Ok(buffer)
}

pub(super) fn check_launch(machine: &Machine, launch: Launch) -> Checked {
    let possible = match (machine, launch) {
        (Machine::Cpu { .. }, Launch::Cpu { units, scratch_bytes }) => {
            units > 0 && scratch_bytes <= MAX_BYTES
        }
        (Machine::Cuda { .. }, Launch::Cuda { blocks, threads, .. }) => {
            (1..=MAX_BLOCKS).contains(&blocks) && (1..=MAX_BLOCK_THREADS).contains(&threads)
        }
        _ => false,
    };
    ensure!(possible, "its machine cannot launch {launch:?}");
    Ok(())
}

fn check_accesses(manifest: &Manifest, kernel: &Kernel, filled: &mut [bool]) -> Checked {
    for &index in &kernel.reads {
        buffer(manifest, index)?;
        ensure!(filled[index], "it reads buffer {index} before anything writes it");
    }
    for &index in &kernel.writes {
        ensure!(buffer(manifest, index)?.weight_offset.is_none(), "it writes weight {index}");
        filled[index] = true;
    }
    Ok(())
}

fn buffer(manifest: &Manifest, index: usize) -> Checked<&Buffer> {
    manifest.buffers.get(index).ok_or_else(|| format!("there is no buffer {index}"))
}

fn check_tensor_maps(manifest: &Manifest) -> Checked {
    for (step, kernel) in manifest.kernels.iter().enumerate() {
        let bodies = match manifest.open.as_ref().and_then(|open| open.kernels.get(step)) {
            Some(open) => open.bodies.iter().map(|it| (it.body, it.sizes.len())).collect(),
            None => vec![(kernel.body, 0)],
        };
        for (body, sizes) in bodies {
            let mut maps = manifest.tensor_maps.get(&body).into_iter().flatten();
            ensure!(
                maps.all(|map| map.fits(kernel.reads.len(), sizes)),
                "a tensor map of body {body} does not fit the arguments of {}",
                kernel.symbol
            );
        }
    }
    Ok(())
}
