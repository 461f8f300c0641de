//! The template for the first few ranks of a long row. A block takes a row, and sorts only some
//! candidates.
//!
//! The keys are dealt into groups, and each thread finds the least entry of its own groups. If `k`
//! ranks are wanted, the `k`th least of those is a threshold that at least `k` entries reach, and
//! seldom many more. The threads count those, and then write them side by side.

use std::fmt;

use kernym_format::DType;

use crate::dsl::{Expr, TensorId};
use crate::kir::{Builtin, Val};
use crate::schedule::common::sort::{Keys, List, choose, precedes};
use crate::schedule::structure::Declined;
use crate::schedule::template::launch::blocks::across_lanes;
use crate::schedule::template::launch::{Launch, Team, WORKSPACE};
use crate::schedule::template::{Built, Emitter, Request, Scope, Template, tensors_of};
use crate::size::Size;

const THREADS: usize = 1024;
/// The entries that shared memory holds, and so the most groups. More candidates than this are
/// sorted in global memory.
const CAPACITY: usize = 4 * THREADS;
/// A shorter row is sorted whole about as fast.
const LONG_ROW: usize = 2048;
/// A thread issues this many loads before it waits for the first.
const KEYS_IN_FLIGHT: usize = 8;

#[derive(Debug, PartialEq, Eq, Hash)]
struct TopK {
    keys: Keys,
    groups: usize,
}

pub(super) fn build(request: &mut Request) -> Built {
    let keys = Keys::new(request)?;
    let (length, count) = (keys.position.extent, keys.rank.extent);
    if length.is_at_most(count * 2) || length.is_less_than(LONG_ROW) || count.is_at_least(CAPACITY)
    {
        return Err(Declined::NoMatch);
    }
    // With two groups for each rank, there are about 40% more candidates than ranks.
    let groups = [THREADS, 2 * THREADS].into_iter().find(|&groups| (count * 2).is_at_most(groups));
    Ok(Box::new(TopK { keys, groups: groups.unwrap_or(CAPACITY) }))
}

impl Template for TopK {
    fn reads(&self) -> Vec<TensorId> {
        tensors_of(self.values())
    }

    fn values(&self) -> Vec<&Expr> {
        vec![&self.keys.value]
    }

    fn workspace_bytes(&self) -> Size {
        self.keys.row.extent * self.keys.position.extent * self.keys.entry_bytes()
    }

    fn emit<'b>(&self, kernel: &'b Emitter<'b>) -> Launch {
        let (builder, keys, count) = (kernel.builder, &self.keys, self.keys.rank.extent);
        let (team, thread) = (Team::of_block(builder, THREADS), builder.builtin(Builtin::Thread));
        let (row, shared) = (kernel.scope().with(keys.row, team.item), keys.list(team.memory));
        let greatest = vec![thread.to(DType::U64).like(usize::MAX); shared.words];

        let find_least = |round: usize| {
            let group = thread + round * THREADS;
            let least: Vec<_> = greatest.iter().map(|&word| builder.variable(word)).collect();
            let current = || least.iter().map(|word| word.get()).collect::<Vec<_>>();
            self.for_each_entry(&row, group, &|entry, exists| {
                let chosen = choose(exists & precedes(entry, &current()), entry, &current());
                least.iter().zip(chosen).for_each(|(word, value)| word.set(value));
            });
            shared.set(group, &current());
            (group, current())
        };
        let own: Vec<_> = (0..self.groups / THREADS).map(find_least).collect();
        builder.barrier();
        shared.sort(builder.index(self.groups), team);
        // With more ranks than groups, every entry is a candidate.
        let last = builder.index(count) - 1;
        let threshold =
            choose(last.lt(self.groups), &shared.get(last.min(self.groups - 1)), &greatest);

        let for_each_candidate = |body: &dyn Fn(&[Val<'b>])| {
            for (group, least) in &own {
                builder.when(!precedes(&threshold, least), || {
                    self.for_each_entry(&row, *group, &|entry, exists| {
                        builder.when(exists & !precedes(&threshold, entry), || body(entry));
                    });
                });
            }
        };
        let found = builder.variable(builder.index(0));
        for_each_candidate(&|_| found.set(found.get() + 1));
        // Its barrier also keeps the threshold from being overwritten before all have read it.
        let (before, total) = prefix_sum(found.get(), shared.skip(builder.index(CAPACITY)).start);

        let finish = |list: List<'b>| {
            let next = builder.variable(before);
            for_each_candidate(&|entry| {
                list.set(next.get(), entry);
                next.set(next.get() + 1);
            });
            builder.barrier();
            keys.store_ranks(&row, list.sort(total, team), team);
        };
        let global = keys.list(kernel.pointer(WORKSPACE)).skip(team.item * keys.position.extent);
        builder.when(!total.gt(CAPACITY), || finish(shared));
        builder.when(total.gt(CAPACITY), || finish(global));

        let warps = THREADS / builder.device.warp_size;
        let shared_bytes = CAPACITY * keys.entry_bytes() + warps * size_of::<u32>();
        Launch::Cuda { blocks: keys.row.extent, threads: THREADS, shared_bytes }
    }
}

impl TopK {
    /// Gives `body` each entry of `group`, and whether the row is long enough to have it.
    fn for_each_entry<'b>(
        &self,
        row: &Scope<'b>,
        group: Val<'b>,
        body: &dyn Fn(&[Val<'b>], Val<'b>),
    ) {
        let (builder, length) = (group.builder, self.keys.position.extent);
        let most = length.div_ceil(self.groups).known();
        let together = most.map_or(KEYS_IN_FLIGHT, |most| most.min(KEYS_IN_FLIGHT));
        builder.repeat(length.div_ceil(self.groups * together), 0, |batch| {
            let load = |n: usize| {
                let position = (batch * together + n) * self.groups + group;
                (self.keys.entry(row, position.min(length - 1)), position.lt(length))
            };
            let entries: Vec<_> = (0..together).map(load).collect();
            entries.iter().for_each(|(entry, exists)| body(entry, *exists));
        });
    }
}

/// The sum of `count` over the block's earlier threads, and over all of them. `totals` has room for
/// a word from each warp, and there are as many warps as a warp has threads.
fn prefix_sum<'b>(count: Val<'b>, totals: Val<'b>) -> (Val<'b>, Val<'b>) {
    let builder = count.builder;
    let (thread, warp_size) = (builder.builtin(Builtin::Thread), builder.device.warp_size);
    let (warp, lane) = (thread / warp_size, thread % warp_size);
    let mut total = count.to(DType::U32);
    let mut before = total.like(0);
    for bit in (0..warp_size.ilog2()).map(|bit| 1 << bit) {
        let other = total.shuffle_xor(bit);
        before = (lane & bit).eq(0).select(before, before + other);
        total = total + other;
    }
    builder.when(lane.eq(0), || totals.offset(warp, DType::U32).write(total));
    builder.barrier();
    let of_warp = totals.offset(lane, DType::U32).read(DType::U32, 1);
    let sum = |term| across_lanes(term, warp_size, |a, b| a + b);
    let index = |value: Val<'b>| value.cast(count.ty().element);
    (index(before + sum(lane.lt(warp).select(of_warp, 0))), index(sum(of_warp)))
}

impl fmt::Display for TopK {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "top-k by a threshold, a row to a block")
    }
}
