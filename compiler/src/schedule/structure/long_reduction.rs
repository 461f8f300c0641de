//! Recognises a reduction that is better done in two kernels, and says where to cut it.
//!
//! One with few results would leave most of the machine idle. One whose terms are scattered, as a
//! group norm's are in an image with channels last, would read them one at a time. The first kernel
//! reduces pieces of the terms' longest run in memory, and the second what that leaves.

use super::Product;
use super::digits::Digits;
use crate::dsl::{Expr, Index, Var, VarSet};
use crate::schedule::inline::Formula;
use crate::schedule::space::{COLUMN, DEPTH, flatten, in_memory_order, main_offset};
use crate::target::Target;

/// A reduction of fewer terms gains less than another launch costs.
const MIN_TERMS: usize = 512;
/// The same over all its results.
const MIN_TOTAL: usize = 1 << 18;
const MIN_SCATTERED_TOTAL: usize = 1 << 15;
/// This many are windows rather than groups, and the map template takes them side by side.
const MANY_SCATTERED_RESULTS: usize = 1 << 12;
const MAX_PARTIAL_RESULTS: usize = 1 << 22;
/// A team gets through a shorter row about as fast as two launches.
const LONG_ROW: usize = 1 << 15;
/// With shorter pieces, the second kernel would do much of the work again.
const MIN_PIECE: usize = 8;

pub(in crate::schedule) struct LongReduction {
    /// The terms' longest run in memory, which is cut into pieces.
    pub run: Var,
    pub piece: usize,
    /// Tells the runs apart.
    pub rest: Var,
    /// Each of the reduction's variables in terms of those two.
    pub vars: Vec<Index>,
}

/// Whether one kernel would fill the machine, and else the length of piece that suits it. `stride` is
/// the run's: the rows template takes adjacent terms, and the map template any others.
fn suits(target: Target, stride: i64, results: usize, terms: usize) -> (bool, usize) {
    let total = results.saturating_mul(terms);
    match (target, stride) {
        (Target::Cpu(_), 1) => (results >= 8 || terms < LONG_ROW, 1 << 13),
        (Target::Cuda(_), 1) => (results >= 128 || terms < LONG_ROW, 1 << 12),
        (Target::Cpu(_), _) => (results >= 256, (total >> 13).clamp(32, 256)),
        (Target::Cuda(_), _) => (results >= 1 << 16, (total >> 17).max(MIN_PIECE)),
    }
}

impl LongReduction {
    /// `formula` is that of the reduction's own node.
    pub fn find(
        formula: &Formula,
        target: Target,
        is_constant: &dyn Fn(&Expr) -> bool,
    ) -> Option<Self> {
        let reduce = formula.value.as_reduce()?;
        let (summed, body) = (&reduce.vars, &reduce.body);
        let [results, terms] = [&formula.axes, summed].map(|vars| flatten(vars, DEPTH).0.extent);
        let has_reduced_terms =
            body.reductions().iter().any(|inner| inner.free().meets(VarSet::of(summed)));
        if terms < MIN_TERMS || has_reduced_terms || Product::find(formula, is_constant).is_some() {
            return None;
        }

        let digits = Digits::new(summed, &[body]);
        let (by_digit, all) = (digits.apply(body), digits.select(summed, |_| true));
        let offset = main_offset(&by_digit, &all)?;
        let stride = |digit: &Var| offset.stride(digit.id).filter(|&stride| stride > 0);
        all.iter().try_for_each(|digit| stride(digit).map(drop))?;
        let ordered = in_memory_order(&all, Some(offset));
        let adjoin = |a: &Var, b: &Var| stride(a) == stride(b).map(|by| by * b.extent as i64);
        let longest = ordered.chunk_by(adjoin).max_by_key(|run| flatten(run, DEPTH).0.extent)?;
        let others: Vec<_> = ordered.iter().copied().filter(|d| !longest.contains(d)).collect();
        let ([run, rest], bindings) = digits.regroup([(longest, DEPTH), (&others, COLUMN)]);

        // One kernel follows a single run through memory, but only by whole variables.
        let is_in_order = others.is_empty() && (all.len() == summed.len() || all == ordered);
        let (fills, wanted) = suits(target, stride(longest.last()?)?, results, terms);
        let least = if is_in_order { MIN_TOTAL } else { MIN_SCATTERED_TOTAL };
        let is_wide = if is_in_order { fills } else { results >= MANY_SCATTERED_RESULTS };
        let total = results.saturating_mul(terms);
        if is_wide || total < least {
            return None;
        }
        let piece = nearest_divisor(run.extent, wanted);
        // Overlapping windows, or terms that are computed, could leave far more than was read.
        let leaves_little = piece >= MIN_PIECE && total / piece <= MAX_PARTIAL_RESULTS;
        let vars = bindings.into_iter().map(|(_, index)| index).collect();
        (leaves_little && !(is_in_order && piece == run.extent)).then_some(Self {
            run,
            piece,
            rest,
            vars,
        })
    }
}

/// The divisor of `number` that is nearest to `wanted`, as a ratio. Short pieces come last.
fn nearest_divisor(number: usize, wanted: usize) -> usize {
    let small = (1..=number.isqrt()).filter(|&divisor| number.is_multiple_of(divisor));
    let distance =
        |&divisor: &usize| (divisor < MIN_PIECE, 256 * divisor.max(wanted) / divisor.min(wanted));
    small.flat_map(|divisor| [divisor, number / divisor]).min_by_key(distance).unwrap_or(number)
}
