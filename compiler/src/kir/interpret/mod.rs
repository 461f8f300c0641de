//! Interprets kernel IR, so that GPU schedules can be tested on a machine with no GPU.
//!
//! All threads of a block execute each statement in lockstep. That would hide races, so [`memory`]
//! reports every access that would race on real hardware, or that is out of bounds or misaligned.
//! The blocks of a cluster run together in the same way. Warps that have different [`roles`] do not.
//! The kernel must have passed the verifier.

mod cluster;
mod evaluate;
mod execute;
mod memory;
mod ordering;
mod pipeline;
mod roles;
mod warp;
mod wgmma;

use self::cluster::{Cluster, Grid};
use super::{Function, Problem};

/// Runs one launch. `arguments` holds the bytes that each argument points to.
pub(crate) fn run<'f>(
    function: &'f Function,
    arguments: &mut [Vec<u8>],
) -> Result<(), Problem<'f>> {
    let grid = Grid::new(function);
    let calls = grid.blocks + usize::from(function.directives.merges);
    for first_block in (0..calls).step_by(grid.cluster_blocks) {
        let mut cluster = Cluster::new(function, &grid, first_block, arguments);
        let outcome = cluster.execute(&function.body, &vec![true; grid.cluster_threads()]);
        let outcome = outcome.and_then(|()| cluster.memory.exit().map_err(Problem::in_kernel));
        outcome.map_err(|problem| Problem {
            message: format!("{} in block {first_block}", problem.message),
            ..problem
        })?;
    }
    Ok(())
}
