//! The template for the first few ranks of a long row, which sorts only some candidates.
//!
//! A first pass deals the keys into groups, and finds the least ordinal of each. If `k` ranks are
//! wanted, the `k`th least of those is a threshold that at least `k` keys reach, and seldom many more.
//! A second pass collects them.

use std::fmt;

use kernym_format::DType;

use crate::dsl::{Expr, TensorId};
use crate::kir::Val;
use crate::schedule::common::sort::{Keys, entry};
use crate::schedule::structure::Declined;
use crate::schedule::structure::space::Strip;
use crate::schedule::template::launch::{ALIGNMENT, Launch, Teams};
use crate::schedule::template::{Built, Emitter, Request, Scope, Template, tensors_of};
use crate::size::Size;

/// With this many groups for each rank, there are about 15% more candidates than ranks.
const GROUPS_PER_RANK: usize = 4;
/// Up to this many ranks, finding one at a time takes fewer passes over the groups.
const FEW_RANKS: usize = 16;
/// Roughly the operations that both passes spend on a vector.
const VECTOR_WORK: usize = 24;

#[derive(Debug, PartialEq, Eq, Hash)]
struct TopK {
    keys: Keys,
    strip: Strip,
    /// The keys, a vector at a time.
    vector: Expr,
    /// How many vectors the groups take. Each lane is a group.
    groups: Size,
    teams: Teams,
}

pub(super) fn build(request: &mut Request) -> Built {
    let keys = Keys::new(request)?;
    let (length, count) = (keys.position.extent, keys.rank.extent);
    if length.is_at_most(count * 2) {
        return Err(Declined::NoMatch);
    }
    let strip = Strip::new(keys.position, request.device.lanes);
    let groups = (count * GROUPS_PER_RANK).div_ceil(strip.lanes).min(strip.steps());
    // At worst every key is a candidate. Memory that is not needed is never touched.
    let bytes = (groups * strip.lanes * keys.ordinal_type().size()).next_multiple_of(ALIGNMENT)
        + (length + 1) * 2 * keys.entry_bytes();
    let teams = Teams::new(&request.device, keys.row.extent, Size::ONE, bytes);
    Ok(Box::new(TopK { vector: strip.apply(&keys.value), keys, strip, groups, teams }))
}

impl Template for TopK {
    fn reads(&self) -> Vec<TensorId> {
        tensors_of(self.values())
    }

    fn values(&self) -> Vec<&Expr> {
        vec![&self.keys.value]
    }

    fn emit<'b>(&self, kernel: &'b Emitter<'b>) -> Launch {
        let keys = &self.keys;
        self.teams.launch(kernel, VECTOR_WORK * self.strip.steps().example(), |team| {
            let row = kernel.scope().with(keys.row, team.item);
            let group_bytes = self.groups * self.strip.lanes * keys.ordinal_type().size();
            let list =
                keys.list(team.memory.offset(group_bytes.next_multiple_of(ALIGNMENT), DType::U8));
            self.find_least(&row, team.memory);
            let threshold = match keys.rank.extent.is_at_most(FEW_RANKS) {
                true => self.threshold_by_ranks(team.memory),
                false => self.threshold_by_bits(team.memory),
            };

            let (builder, lanes) = (kernel.builder, self.strip.lanes);
            let [found, ties] = [0, 0].map(|start| builder.variable(builder.index(start)));
            self.for_each_vector(&row, &mut |step, ordinals| {
                // Of the keys that equal the threshold, only the first `k` can matter.
                let takes_ties = ties.get().lt(keys.rank.extent);
                let least = ordinals.fold_lanes(Val::min);
                builder.when(least.lt(threshold) | (least.eq(threshold) & takes_ties), || {
                    let left = step.like(keys.position.extent) - step * lanes;
                    // The groups are no longer needed, so their place can hold the vector.
                    team.memory.write(ordinals);
                    builder.for_range(builder.index(0), left.min(lanes), |lane| {
                        let dtype = ordinals.dtype();
                        let ordinal = team.memory.offset(lane, dtype).read(dtype, 1);
                        list.set(found.get(), &entry(ordinal, step * lanes + lane));
                        found.set(ordinal.gt(threshold).select(found.get(), found.get() + 1));
                        ties.set(ordinal.eq(threshold).select(ties.get() + 1, ties.get()));
                    });
                });
            });
            keys.store_ranks(&row, list.sort(found.get(), team), team);
        })
    }
}

impl TopK {
    /// Gives `body` each step along the row, and its ordinals. Lanes past the end have the greatest.
    fn for_each_vector<'b>(&self, row: &Scope<'b>, body: &mut dyn FnMut(Val<'b>, Val<'b>)) {
        row.for_each_vector(self.strip, &mut |mut scope, step| {
            let ordinals = self.keys.ordinal(scope.value(&self.vector));
            body(step, scope.or_else(ordinals, ordinals.like(usize::MAX)));
        });
    }

    fn group<'b>(&self, groups: Val<'b>, vector: Val<'b>) -> Val<'b> {
        groups.offset(vector * self.strip.lanes, self.keys.ordinal_type())
    }

    fn find_least<'b>(&self, row: &Scope<'b>, groups: Val<'b>) {
        let (builder, dtype, lanes) = (groups.builder, self.keys.ordinal_type(), self.strip.lanes);
        let greatest = builder.index(0).to(dtype).like(usize::MAX).splat(lanes);
        builder.repeat(self.groups, 0, |vector| self.group(groups, vector).write(greatest));
        let next = builder.variable(builder.index(0));
        self.for_each_vector(row, &mut |_, ordinals| {
            let (place, after) = (self.group(groups, next.get()), next.get() + 1);
            place.write(place.read(dtype, lanes).min(ordinals));
            next.set(after.lt(self.groups).select(after, 0));
        });
    }

    /// The `k`th least of the groups' different ordinals, or the greatest number if there are fewer.
    fn threshold_by_ranks<'b>(&self, groups: Val<'b>) -> Val<'b> {
        let (builder, dtype, lanes) = (groups.builder, self.keys.ordinal_type(), self.strip.lanes);
        let greatest = builder.index(0).to(dtype).like(usize::MAX);
        let threshold = builder.variable(greatest);
        builder.repeat(self.keys.rank.extent, 0, |rank| {
            let next = builder.variable(greatest.splat(lanes));
            builder.repeat(self.groups, 0, |vector| {
                let least = self.group(groups, vector).read(dtype, lanes);
                let is_later = least.gt(threshold.get()) | rank.eq(0);
                next.set(is_later.select(next.get().min(least), next.get()));
            });
            threshold.set(next.get().fold_lanes(Val::min));
        });
        threshold.get()
    }

    /// The greatest number that fewer than `k` groups are below, found a bit at a time.
    fn threshold_by_bits<'b>(&self, groups: Val<'b>) -> Val<'b> {
        let (builder, dtype, lanes) = (groups.builder, self.keys.ordinal_type(), self.strip.lanes);
        let (zero, bits) = (builder.index(0).to(dtype).like(0), 8 * dtype.size());
        let threshold = builder.variable(zero);
        builder.repeat(bits, 0, |done| {
            let trial = threshold.get() | (zero.like(1) << (done.like(bits - 1) - done).to(dtype));
            let below = builder.variable(zero.splat(lanes));
            builder.repeat(self.groups, 0, |vector| {
                let least = self.group(groups, vector).read(dtype, lanes);
                below.set(least.lt(trial).select(below.get() + 1, below.get()));
            });
            let below = below.get().fold_lanes(|a, b| a + b);
            threshold.set(below.lt(self.keys.rank.extent).select(trial, threshold.get()));
        });
        threshold.get()
    }
}

impl fmt::Display for TopK {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "top-k by a threshold, a row to a thread")
    }
}
