//! The template for any sort: a team sorts a whole row.

use std::fmt;

use super::Keys;
use crate::dsl::{Expr, TensorId};
use crate::schedule::template::launch::{Launch, Teams};
use crate::schedule::template::{Built, Emitter, Request, Template, tensors_of};
use crate::size::Size;

/// Roughly the operations that a merge spends on one element in one pass.
const MERGE_WORK: usize = 12;

#[derive(Debug, PartialEq, Eq, Hash)]
struct Sort {
    keys: Keys,
    teams: Teams,
}

pub(crate) fn build(request: &mut Request) -> Built {
    let keys = Keys::new(request)?;
    let length = keys.position.extent;
    // A merge sort needs a second list to merge into.
    let lists = if request.device.max_block_threads > 1 { 1 } else { 2 };
    let pairs = Size::of(length.example().next_power_of_two() / 2);
    let bytes = length * lists * keys.entry_bytes();
    Ok(Box::new(Sort { teams: Teams::new(&request.device, keys.row.extent, pairs, bytes), keys }))
}

impl Template for Sort {
    fn reads(&self) -> Vec<TensorId> {
        tensors_of(self.values())
    }

    fn workspace_bytes(&self) -> Size {
        self.teams.workspace_bytes()
    }

    fn values(&self) -> Vec<&Expr> {
        vec![&self.keys.value]
    }

    fn emit<'b>(&self, kernel: &'b Emitter<'b>) -> Launch {
        let (keys, length) = (&self.keys, self.keys.position.extent);
        let passes = length.example().next_power_of_two().ilog2() as usize;
        self.teams.launch(kernel, MERGE_WORK * length.example() * passes, |team| {
            let (row, list) = (kernel.scope().with(keys.row, team.item), keys.list(team.memory));
            team.share(length, |position| list.set(position, &keys.entry(&row, position)));
            keys.store_ranks(&row, list.sort(kernel.builder.index(length), team), team);
        })
    }
}

impl fmt::Display for Sort {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "sort, a row to a {}", self.teams.word())
    }
}
