//! Lists of entries in memory, and the two ways to sort one.

use kernym_format::DType;

use crate::kir::Val;
use crate::schedule::template::launch::Team;

const POSITION_BITS: usize = 32;

/// An entry takes one or two `u64`s, the most significant first.
#[derive(Clone, Copy)]
pub(crate) struct List<'b> {
    pub start: Val<'b>,
    pub words: usize,
}

impl<'b> List<'b> {
    pub fn skip(self, position: Val<'b>) -> Self {
        Self { start: self.start.offset(position * self.words, DType::U64), ..self }
    }

    pub fn get(self, position: Val<'b>) -> Vec<Val<'b>> {
        let start = self.skip(position).start;
        (0..self.words).map(|word| start.offset(word, DType::U64).read(DType::U64, 1)).collect()
    }

    pub fn set(self, position: Val<'b>, entry: &[Val<'b>]) {
        let start = self.skip(position).start;
        entry.iter().enumerate().for_each(|(n, &word)| start.offset(n, DType::U64).write(word));
    }

    /// Sorts the first `length` entries, of which there is at least one, and says where they then
    /// are. A lone thread needs room for as many again.
    pub fn sort(self, length: Val<'b>, team: Team<'b>) -> Self {
        if team.is_alone() { self.merge(length) } else { self.network(length, team) }
    }

    /// Merges back and forth between the list and the space after it, with no branch on the keys.
    fn merge(self, length: Val<'b>) -> Self {
        let (builder, levels) = (length.builder, levels(length));
        let half = |level: Val<'b>| self.skip(level % 2 * length);
        builder.for_range(builder.index(0), levels, |level| {
            let (from, to, run) = (half(level), half(level + 1), builder.index(1) << level);
            let pairs = ((length - 1) >> (level + 1)) + 1;
            builder.for_range(builder.index(0), pairs, |pair| {
                let start = pair * run * 2;
                let [middle, end] = [start + run, start + run * 2].map(|end| end.min(length));
                let next_left = builder.variable(start);
                builder.for_range(start, end, |rank| {
                    let left = next_left.get();
                    let right = middle + rank - left;
                    let [a, b] = [left, right].map(|position| from.get(position.min(length - 1)));
                    let take_left = left.lt(middle) & (!right.lt(end) | precedes(&a, &b));
                    to.set(rank, &choose(take_left, &a, &b));
                    next_left.set(take_left.select(left + 1, left));
                });
            });
        });
        half(levels)
    }

    /// A bitonic network whose levels start by comparing mirrored positions, so that every exchange
    /// moves the smaller entry down. Padding to a power of two would never move, so none is needed.
    fn network(self, length: Val<'b>, team: Team<'b>) -> Self {
        let (builder, levels) = (length.builder, levels(length));
        let pairs = (builder.index(1) << levels) / 2;
        builder.for_range(builder.index(0), levels, |level| {
            builder.for_range(builder.index(0), level + 1, |round| {
                let distance = builder.index(1) << (level - round);
                let flipped_bits = round.eq(0).select(distance * 2 - 1, distance);
                team.share_computed(pairs, |pair| {
                    let low = pair * 2 - (pair & (distance - 1));
                    let high = low ^ flipped_bits;
                    builder.when(high.lt(length), || {
                        let (a, b) = (self.get(low), self.get(high));
                        builder.when(precedes(&b, &a), || {
                            self.set(low, &b);
                            self.set(high, &a);
                        });
                    });
                });
            });
        });
        self
    }
}

/// How many times the length of the sorted runs must double.
fn levels(length: Val) -> Val {
    let builder = length.builder;
    if let Some(length) = length.known() {
        return builder.index((length.int() as usize).next_power_of_two().ilog2() as usize);
    }
    let count = builder.variable(builder.index(0));
    builder.repeat(POSITION_BITS - 1, 0, |level| {
        builder.when((builder.index(1) << level).lt(length), || count.set(level + 1));
    });
    count.get()
}

pub(crate) fn entry<'b>(ordinal: Val<'b>, position: Val<'b>) -> Vec<Val<'b>> {
    let position = position.to(DType::U64);
    match ordinal.dtype() {
        DType::U64 => vec![ordinal, position],
        _ => vec![(ordinal.to(DType::U64) << POSITION_BITS) | position],
    }
}

pub(crate) fn precedes<'b>(a: &[Val<'b>], b: &[Val<'b>]) -> Val<'b> {
    match (a, b) {
        ([a], [b]) => a.lt(*b),
        _ => a[0].lt(b[0]) | (a[0].eq(b[0]) & precedes(&a[1..], &b[1..])),
    }
}

pub(crate) fn choose<'b>(condition: Val<'b>, a: &[Val<'b>], b: &[Val<'b>]) -> Vec<Val<'b>> {
    a.iter().zip(b).map(|(&a, &b)| condition.select(a, b)).collect()
}
