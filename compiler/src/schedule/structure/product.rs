//! Recognises a matrix product, however it is written.
//!
//! An axis that only the left factor uses is a row, one that only the right uses is a column, and
//! one that both use is a batch. So a convolution is a product too, with no code of its own.

use std::fmt;

use kernym_format::DType;

use super::declined::{Declined, decline};
use super::digits::Digits;
use super::formula::{Formula, with_hole};
use super::space::{
    BATCH, Bindings, COLUMN, DEPTH, DIGIT_IDS, ROW, flatten, in_memory_order, main_offset,
};
use crate::dsl::{BinaryOp, Expr, Guard, Index, Kind, Reduction, Var, VarSet};
use crate::size::Size;

/// For a single row with fewer columns than this, a dot product for each is faster.
const MIN_COLUMNS: usize = 4;

/// `epilogue(sum over depth of left(batch, row, depth) * right(batch, depth, column))`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Product {
    pub batch: Var,
    pub row: Var,
    pub column: Var,
    pub depth: Var,
    /// The extent of the depth's innermost digit, along which the left factor has a fixed stride.
    pub inner_depth: Size,
    /// The extents that the row and the depth were made of, outermost first.
    pub row_digits: Vec<Size>,
    pub depth_digits: Vec<Size>,
    pub left: Expr,
    pub right: Expr,
    pub epilogue: Expr,
    /// The formula's axes in terms of the variables above.
    pub axes: Bindings,
    pub column_axes: Vec<Var>,
}

/// The sizes that a cost model works with.
#[derive(Clone, Copy, Debug, Hash)]
pub(crate) struct ProductExtents {
    pub batch: usize,
    pub rows: usize,
    pub columns: usize,
    pub depth: usize,
}

/// The variables and the two factors of a sum of `f32` products.
pub(super) fn factors(expr: &Expr) -> Option<(&[Var], &Expr, &Expr)> {
    sum_of_products(expr).filter(|_| expr.dtype() == DType::F32)
}

/// The same for a sum in `i32` whose factors fit `i16`.
fn short_factors(expr: &Expr) -> Option<(&[Var], &Expr, &Expr)> {
    let fits = |factor| {
        integer_range(factor).is_some_and(|(low, high)| {
            [low, high].into_iter().all(|end| i16::try_from(end).is_ok())
        })
    };
    sum_of_products(expr).filter(|(_, a, b)| expr.dtype() == DType::I32 && fits(a) && fits(b))
}

pub(super) fn sum_of_products(expr: &Expr) -> Option<(&[Var], &Expr, &Expr)> {
    let sum = expr.as_reduce().filter(|sum| sum.op == Reduction::Sum)?;
    sum.body.as_binary(BinaryOp::Mul).map(|(a, b)| (&sum.vars[..], a, b))
}

/// The least and greatest values of a narrow integer, or of an `i32` that is made from such.
pub(crate) fn integer_range(expr: &Expr) -> Option<(i64, i64)> {
    let wide = |part| {
        integer_range(part).filter(|(low, high)| high - low < 1 << 16 && low.abs() < 1 << 16)
    };
    match (expr.dtype(), expr.kind()) {
        (DType::U8, _) => Some((0, u8::MAX.into())),
        (DType::I8, _) => Some((i8::MIN.into(), i8::MAX.into())),
        (DType::I16, _) => Some((i16::MIN.into(), i16::MAX.into())),
        (DType::I32, Kind::Const(value)) => Some((value.int(), value.int())),
        (DType::I32, Kind::Cast(_, inner)) => integer_range(inner),
        (DType::I32, Kind::Binary(BinaryOp::Sub, a, b)) => {
            wide(a).zip(wide(b)).map(|(a, b)| (a.0 - b.1, a.1 - b.0))
        }
        (DType::I32, Kind::Select(_, a, b)) => {
            wide(a).zip(wide(b)).map(|(a, b)| (a.0.min(b.0), a.1.max(b.1)))
        }
        _ => None,
    }
}

/// A single zero point is read under the guards of the padding, though it needs none.
pub(crate) fn unguarded(zero: &Expr, known: &[Guard]) -> Expr {
    let bare = zero.parts().into_iter().filter_map(|part| {
        let load = part.as_load()?;
        let is_implied = load.guards.iter().all(|guard| known.contains(guard));
        let bare = Expr::load(load.tensor, part.dtype(), load.index.clone(), Vec::new());
        (is_implied && load.index[0].range() == (Size::ZERO, Size::ZERO))
            .then(|| (part.clone(), bare))
    });
    zero.replace(&mut bare.collect())
}

/// Whether it is a sum of `f32` products in which each factor has an axis that the other lacks.
pub(super) fn is_matrix_product(expr: &Expr) -> bool {
    factors(expr).is_some_and(reuses_both_factors)
}

fn reuses_both_factors((vars, a, b): (&[Var], &Expr, &Expr)) -> bool {
    let own = |x: &Expr, other: &Expr| x.free().without(other.free()).without(VarSet::of(vars));
    own(a, b) != VarSet::default() && own(b, a) != VarSet::default()
}

impl Product {
    pub fn is_integer(&self) -> bool {
        !self.left.dtype().is_float()
    }

    /// The batch, the row, the column and the depth.
    pub fn axes(&self) -> [Var; 4] {
        [self.batch, self.row, self.column, self.depth]
    }

    /// Its extents, when each open one has the `value` of a sample.
    pub fn extents_at(&self, value: &dyn Fn(Size) -> usize) -> ProductExtents {
        let [batch, rows, columns, depth] = self.axes().map(|axis| value(axis.extent));
        ProductExtents { batch, rows, columns, depth }
    }

    /// Whether the right factor can be packed when the model is compiled.
    pub fn has_weights(&self, is_constant: impl Fn(&Expr) -> bool) -> bool {
        !self.depth.extent.is_open() && is_constant(&self.right)
    }

    /// The digits of the depth as variables, and `expr` in terms of those.
    pub fn by_depth_digits(&self, expr: &Expr) -> (Vec<Var>, Expr) {
        let digits = Var::sequence(DIGIT_IDS.start.into(), &self.depth_digits);
        let indices: Vec<_> = digits.iter().map(|&digit| Index::from(digit)).collect();
        (digits, expr.substitute(&[(self.depth, Index::flatten(&indices, &self.depth_digits))]))
    }

    /// The same product with the depth in the left factor's memory order, even if the innermost
    /// digit then crosses padding.
    pub fn in_memory_order(&self) -> Self {
        let (digits, left) = self.by_depth_digits(&self.left);
        let ordered = in_memory_order(&digits, main_offset(&left, &digits));
        let bindings = flatten(&ordered, DEPTH).1;
        Self {
            inner_depth: ordered.last().map_or(Size::ONE, |digit| digit.extent),
            depth_digits: ordered.iter().map(|digit| digit.extent).collect(),
            left: left.substitute(&bindings),
            right: self.by_depth_digits(&self.right).1.substitute(&bindings),
            ..self.clone()
        }
    }

    pub fn find(formula: &Formula, is_constant: &dyn Fn(&Expr) -> bool) -> Result<Self, Declined> {
        let [sum] = formula.value.reductions()[..] else { return Err(Declined::NoMatch) };
        let Some((summed, a, b)) = factors(sum).or_else(|| short_factors(sum)) else {
            if sum_of_products(sum).is_some_and(reuses_both_factors) {
                decline!(
                    "the product is not tiled: its factors are {}, and tiles take floats of up to \
                     32 bits or integers of up to 16",
                    sum.dtype()
                );
            }
            return Err(Declined::NoMatch);
        };
        // Columns are vectorised. They come from the weights if there are any, and otherwise from
        // the factor that has the result's last axis.
        let last = formula.axes.iter().rfind(|axis| axis.extent != 1).ok_or(Declined::NoMatch)?;
        let swap =
            if is_constant(a) != is_constant(b) { is_constant(a) } else { !b.free().has(last.id) };
        let (left, right) = if swap { (b, a) } else { (a, b) };

        let digits = Digits::new(&[&formula.axes, summed].concat(), &[left, right]);
        let (split_left, in_right) = (digits.apply(left), digits.apply(right).free());
        let role = |in_a, in_b| {
            digits.select(&formula.axes, |id| {
                split_left.free().has(id) == in_a && in_right.has(id) == in_b
            })
        };
        let (rows, columns) = (role(true, false), role(false, true));
        let depths = order_depths(&digits.select(summed, |_| true), &split_left);
        let ([batch, row, column, depth], axes) = digits.regroup([
            (&role(true, true), BATCH),
            (&rows, ROW),
            (&columns, COLUMN),
            (&depths, DEPTH),
        ]);
        let is_wide = !column.extent.is_less_than(if row.extent == 1 { MIN_COLUMNS } else { 2 });
        if !role(false, false).is_empty() || !is_wide {
            return Err(Declined::NoMatch);
        }
        Ok(Self {
            batch,
            row,
            column,
            depth,
            inner_depth: depths.last().map_or(Size::ONE, |digit| digit.extent),
            row_digits: rows.iter().map(|digit| digit.extent).collect(),
            depth_digits: depths.iter().map(|digit| digit.extent).collect(),
            left: left.substitute(&axes),
            right: right.substitute(&axes),
            epilogue: with_hole(&formula.value, sum).substitute(&axes),
            column_axes: digits.axes_of(&columns),
            axes,
        })
    }
}

/// Puts the digits in the left factor's memory order, except that the innermost is one that never
/// crosses padding.
fn order_depths(depths: &[Var], left: &Expr) -> Vec<Var> {
    let mut ordered = in_memory_order(depths, main_offset(left, depths));
    let guards = || left.loads().flat_map(|load| &load.guards);
    if let Some(position) =
        ordered.iter().rposition(|var| !guards().any(|g| g.index.free().has(var.id)))
    {
        ordered[position..].rotate_left(1);
    }
    ordered
}

impl fmt::Display for Product {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [batch, rows, columns, depth] = self.axes().map(|var| var.extent.grouped());
        write!(f, "product of {batch} x {rows} x {columns} over {depth}")
    }
}
