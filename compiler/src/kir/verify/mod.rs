//! Checks a kernel before it is lowered or interpreted, so that a template's mistake is reported at
//! the instruction that has it.
//!
//! This runs on every compile, as one pass over the statements. A new instruction does not compile
//! until it has a rule in [`types`] and in [`features`].

mod addresses;
mod check;
mod features;
mod scope;
mod types;

use kernym_format::manifest::Launch;

use self::addresses::Addresses;
use self::check::{Check, require};
use self::scope::Scope;
use super::{Directives, Function, Problem, Statement};
use crate::device::{Device, Features};
use crate::error::{Error, Result};

/// The largest cluster that every GPU with clusters can launch.
const MAX_CLUSTER_BLOCKS: usize = 8;

pub(crate) fn verify(function: &Function, device: &Device) -> Result<()> {
    match problems(function, device).first() {
        Some(problem) => Err(Error::bug("kernel IR", problem.describe(function))),
        None => Ok(()),
    }
}

/// The first problem of the launch and of each statement, in order.
pub(crate) fn problems<'f>(function: &'f Function, device: &Device) -> Vec<Problem<'f>> {
    let mut verifier = Verifier {
        function,
        device: *device,
        scope: Scope::new(function),
        addresses: Addresses::new(function),
        problems: Vec::from_iter(check_launch(function, device).err().map(Problem::in_kernel)),
    };
    verifier.block(&function.body, false);
    verifier.problems
}

fn check_launch(function: &Function, device: &Device) -> Check {
    let Directives { cluster, resident, no_unroll, merges } = function.directives;
    match function.launch {
        Launch::Cpu { units, .. } => {
            features::is_cpu(device)?;
            require!(units > 0, "a launch needs at least one unit");
            let has_directives = cluster.is_some() || resident.is_some() || no_unroll;
            require!(!has_directives, "only a GPU kernel has directives");
        }
        Launch::Cuda { blocks, threads, shared_bytes } => {
            features::available(device, Features::THREAD_BLOCKS)?;
            require!(blocks > 0, "a launch needs at least one block");
            require!(!merges, "only a CPU kernel merges its units");
            let (most, room) = (device.max_block_threads, device.shared_bytes_per_block(1));
            require!((1..=most).contains(&(threads as usize)), "a block has 1 to {most} threads");
            require!(
                shared_bytes as usize <= room,
                "a block has at most {room} bytes of shared memory"
            );
            let (arguments, sizes) = (function.arguments, function.sizes.len());
            let maps_fit = function.tensor_maps.iter().all(|map| map.fits(arguments, sizes));
            require!(maps_fit, "a tensor map does not fit the kernel's arguments");
            require!(resident != Some(0), "`min_blocks` must be at least 1");
            if let Some(size) = cluster {
                features::available(device, Features::CLUSTERS)?;
                require!(
                    (1..=MAX_CLUSTER_BLOCKS).contains(&size),
                    "a cluster has 1 to {MAX_CLUSTER_BLOCKS} blocks"
                );
                require!(
                    (blocks as usize).is_multiple_of(size),
                    "{blocks} blocks do not make whole clusters of {size}"
                );
            }
        }
    }
    Ok(())
}

struct Verifier<'f> {
    function: &'f Function,
    device: Device,
    scope: Scope,
    addresses: Addresses<'f>,
    problems: Vec<Problem<'f>>,
}

impl<'f> Verifier<'f> {
    fn block(&mut self, block: &'f [Statement], is_in_branch: bool) {
        for statement in block {
            if let Err(message) = self.check(statement, is_in_branch) {
                self.problems.push(Problem::at(statement, message));
            }
            // A faulty statement still defines its result, so that its users are not reported too.
            self.scope.enter(statement);
            self.addresses.track(statement);
            if let Some(body) = statement.body() {
                self.block(body, is_in_branch || matches!(statement, Statement::If(..)));
                self.scope.leave(statement);
            }
        }
    }

    fn check(&self, statement: &Statement, is_in_branch: bool) -> Check {
        let operands = statement.operands();
        self.scope.check(statement, &operands)?;
        features::check(self.function, statement, &self.device)?;
        types::check(self.function, statement, &operands)?;
        // A template may guard an address that is out of range, such as one in a convolution's
        // padding, with a condition that is never true.
        if is_in_branch { Ok(()) } else { self.addresses.check(statement) }
    }
}
