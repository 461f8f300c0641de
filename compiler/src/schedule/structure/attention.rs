//! Recognises attention: a softmax of one product, inside another.

use std::fmt;

use super::declined::{Declined, decline};
use super::digits::Digits;
use super::formula::{Formula, with_hole};
use super::mask::{self, Mask};
use super::product::factors;
use super::space::{BATCH, Bindings, COLUMN, DEPTH, KEY, ROW, in_memory_order, main_offset};
use crate::dsl::{BinaryOp, Expr, Kind, Reduction, UnaryOp, Var};
use crate::ops::ZeroedRows;
use crate::size::Size;

/// `epilogue(sum over key of softmax(score(sum over depth of queries * keys)) * values)`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Attention {
    pub batch: Var,
    pub row: Var,
    pub key: Var,
    pub depth: Var,
    pub column: Var,
    /// The rows are those of this many heads, one after another, which share their keys and their mask.
    pub grouped_heads: usize,
    /// Of batch, row and depth.
    pub queries: Expr,
    /// Of batch, key and depth.
    pub keys: Expr,
    /// Of batch, key and column.
    pub values: Expr,
    /// Scales and masks the first product.
    pub score: Expr,
    /// The keys that the score does not hide, if they are known to be a range.
    pub mask: Option<Mask>,
    pub zeroed: Option<ZeroedRows>,
    pub epilogue: Expr,
    /// The formula's axes in terms of the variables above.
    pub axes: Bindings,
    /// The order of the result's axes in memory. It is that of the queries, so that the heads are
    /// adjacent again, as the next product wants them.
    pub memory_order: Vec<Var>,
}

/// The sizes that a cost model works with.
#[derive(Clone, Copy, Debug, Hash)]
pub(crate) struct AttentionExtents {
    pub batch: usize,
    pub rows: usize,
    pub keys: usize,
}

/// A sum of `values` that is weighted by a softmax of `score`.
struct WeightedSum<'a> {
    key: Var,
    score: &'a Expr,
    values: &'a Expr,
    zeroed: Option<ZeroedRows>,
}

/// What `expr` reduces by `op` over `key` alone.
fn reduced(expr: &Expr, op: Reduction, key: Var) -> Option<&Expr> {
    expr.as_reduce()
        .filter(|reduce| reduce.op == op && reduce.vars == [key])
        .map(|reduce| &reduce.body)
}

/// The `s` of `exp(s - max s)`, if `total` is that exponential's sum.
fn softmax_score<'a>(exponential: &'a Expr, total: &Expr, key: Var) -> Option<&'a Expr> {
    let Kind::Unary(UnaryOp::Exp, shifted) = exponential.kind() else { return None };
    let (score, max) = shifted.as_binary(BinaryOp::Sub)?;
    let matches = reduced(max, Reduction::Max, key)? == score
        && reduced(total, Reduction::Sum, key)? == exponential;
    matches.then_some(score)
}

/// The division by the total may come before the sum or after it.
fn weighted_sum(expr: &Expr) -> Option<WeightedSum<'_>> {
    let (sum, total) =
        expr.as_binary(BinaryOp::Div).map_or((expr, None), |(sum, total)| (sum, Some(total)));
    let (&[key], a, b) = factors(sum)? else { return None };
    [(a, b), (b, a)].into_iter().find_map(|(weight, values)| {
        let (weight, test) = match weight.kind() {
            Kind::Select(test, zero, kept)
                if total.is_none() && zero.as_const()?.float() == 0.0 =>
            {
                (kept, Some(test))
            }
            _ => (weight, None),
        };
        let (exponential, total) =
            total.map(|total| (weight, total)).or(weight.as_binary(BinaryOp::Div))?;
        let score = softmax_score(exponential, total, key)?;
        let max = Expr::reduce(Reduction::Max, vec![key], score.clone());
        let zeroed = match test {
            None => None,
            Some(test) if *test == weight.is_nan() => Some(ZeroedRows::Nan),
            Some(test) if *test == max.equals(f64::NEG_INFINITY) => Some(ZeroedRows::Masked),
            Some(_) => return None,
        };
        Some(WeightedSum { key, score, values, zeroed })
    })
}

impl Attention {
    /// Its extents, when each open one has the `value` of a sample.
    pub fn extents_at(&self, value: &dyn Fn(Size) -> usize) -> AttentionExtents {
        let [batch, rows, keys] = [self.batch, self.row, self.key].map(|axis| value(axis.extent));
        AttentionExtents { batch, rows, keys }
    }

    /// The score of a key that the mask leaves visible.
    pub fn visible_score(&self) -> &Expr {
        self.mask.as_ref().map_or(&self.score, |mask| &mask.visible_score)
    }

    /// The factor from the first product to a visible key's score, if that is all that the score does.
    pub fn scale(&self) -> Option<f64> {
        mask::scale(self.visible_score())
    }

    /// Whether different rows see different ranges of keys.
    pub fn is_masked_by_row(&self) -> bool {
        self.mask.iter().flat_map(|mask| &mask.bounds).any(|bound| bound.free().has(self.row.id))
    }

    pub fn find(formula: &Formula) -> Result<Self, Declined> {
        let parts = formula.value.parts_within(&|part| part.as_reduce().is_none());
        let (whole, WeightedSum { key, score, values, zeroed }) = parts
            .into_iter()
            .find_map(|part| Some((part, weighted_sum(part)?)))
            .ok_or(Declined::NoMatch)?;
        let epilogue = with_hole(&formula.value, whole);
        let [first] = score.reductions()[..] else {
            let count = score.reductions().len();
            decline!(
                "attention is not fused: its scores hold {count} reductions, and not one product"
            )
        };
        let Some((summed, a, b)) = factors(first) else {
            decline!("attention is not fused: its scores are not a sum of products")
        };
        let (queries, keys) = if a.free().has(key.id) { (b, a) } else { (a, b) };
        if queries.free().has(key.id) {
            decline!("attention is not fused: both factors of its scores depend on the key");
        }
        if [&epilogue, values].iter().any(|e| !e.reductions().is_empty()) {
            decline!("attention is not fused: its values or its epilogue hold another reduction");
        }

        let digits = Digits::new(&[&formula.axes, summed, &[key]].concat(), &[score, values]);
        let [in_score, in_keys, in_values] =
            [score, keys, values].map(|expr| digits.apply(expr).free());
        let select = |keep: &dyn Fn(u8) -> bool| digits.select(&formula.axes, keep);
        let batches = select(&|id| in_keys.has(id) || (in_score.has(id) && in_values.has(id)));
        let rows = select(&|id| in_score.has(id) && !in_keys.has(id) && !in_values.has(id));
        let columns = select(&|id| !in_score.has(id) && in_values.has(id));
        let unused = select(&|id| !in_score.has(id) && !in_values.has(id));
        let [key_digits, depths] = [&[key], summed].map(|axes| digits.select(axes, |_| true));
        let ([batch, row, key, depth, column], axes) = digits.regroup([
            (&batches, BATCH),
            (&rows, ROW),
            (&key_digits, KEY),
            (&depths, DEPTH),
            (&columns, COLUMN),
        ]);

        let column_axes = digits.axes_of(&columns);
        let others: Vec<_> =
            formula.axes.iter().copied().filter(|axis| !column_axes.contains(axis)).collect();
        if !unused.is_empty() {
            decline!("attention is not fused: its result is repeated along an axis");
        }
        let score = with_hole(score, first);
        let in_mask = digits.apply(&score).free();
        let heads = rows.iter().map_while(|it| it.extent.known().filter(|_| !in_mask.has(it.id)));
        let (grouped_heads, score) = (heads.product::<usize>().max(1), score.substitute(&axes));
        Ok(Self {
            batch,
            row,
            key,
            depth,
            column,
            grouped_heads,
            queries: queries.substitute(&axes),
            keys: keys.substitute(&axes),
            values: values.substitute(&axes),
            mask: Mask::find(&score, key),
            score,
            zeroed,
            epilogue: epilogue.substitute(&axes),
            memory_order: [in_memory_order(&others, main_offset(queries, &others)), column_axes]
                .concat(),
            axes,
        })
    }
}

impl fmt::Display for Attention {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [heads, rows, keys, depth] =
            [self.batch, self.row, self.key, self.depth].map(|var| var.extent.grouped());
        write!(f, "attention of {heads} x {rows} queries on {keys} keys of {depth}")?;
        if self.mask.is_some() { f.write_str(", skipping hidden keys") } else { Ok(()) }
    }
}
