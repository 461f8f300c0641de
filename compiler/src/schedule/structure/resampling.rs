//! Recognises a formula that reads its input along one axis at positions that depend only on that
//! axis, as a resize does. Every row then has the same positions and the same weights.

use std::collections::HashMap;

use kernym_format::DType;

use super::formula::{Formula, with_hole};
use super::space::{DEPTH, KEY, flatten};
use crate::dsl::{Atom, BinaryOp, Expr, Index, Reduction, Var, VarSet};

/// `epilogue(sum over tap of source(position(axis, tap)) * weight(axis, tap))`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Resampling {
    pub tap: Var,
    pub position: Expr,
    /// There is none if an output is a copy of one element.
    pub weight: Option<Expr>,
    /// A position along the source.
    pub along: Var,
    /// It depends on the other axes, and holds the sum over their taps.
    pub source: Expr,
    pub epilogue: Expr,
}

impl Resampling {
    /// `is_weight` says whether a load reads a constant.
    pub fn find(formula: &Formula, axis: Var, is_weight: &dyn Fn(&Expr) -> bool) -> Option<Self> {
        let (whole, vars, factors) = match formula.value.reductions()[..] {
            [] => {
                let gathers = formula.value.parts().into_iter().filter(|part| {
                    part.as_load().is_some_and(|load| load.index[0].stride(axis.id).is_none())
                });
                let [only] = gathers.collect::<Vec<_>>()[..] else { return None };
                (only, &[][..], vec![only])
            }
            [whole] => {
                let sum = whole.as_reduce().filter(|sum| sum.op == Reduction::Sum)?;
                (whole, &sum.vars[..], factors_of(&sum.body))
            }
            _ => return None,
        };
        let own = VarSet::of(vars).union(VarSet::of(&[axis]));
        let (weights, others): (Vec<_>, Vec<_>) = factors.into_iter().partition(|factor| {
            factor.free().has(axis.id) && factor.free().without(own) == VarSet::default()
        });
        let source = others.into_iter().cloned().reduce(|a, b| a * b)?;
        let index = source.loads().find_map(|load| position_in(&load.index[0], axis, vars))?;
        let position = match index.as_atom() {
            Some(Atom::Data(value, _)) => value.clone(),
            _ => index.clone().into(),
        };
        let (low, high) = index.range();
        let reads_data = |part: &&Expr| part.as_load().is_some() && !is_weight(part);
        if whole.dtype() != DType::F32
            || low != 0
            || index.free().without(own) != VarSet::default()
            || position.parts().iter().any(reads_data)
        {
            return None;
        }

        let along = Var::new(KEY, high + 1);
        let source = with_position(&source, &index, along);
        let weight = weights.into_iter().cloned().reduce(|a, b| a * b);
        let (taps, other_taps): (Vec<_>, Vec<_>) =
            vars.iter().partition(|var| index.free().has(var.id));
        let across = VarSet::of(&taps).union(VarSet::of(&[axis]));
        let is_separable = !source.free().intersects(across)
            && weight.iter().all(|weight| weight.free().without(across) == VarSet::default());
        let (tap, by_tap) = flatten(&taps, DEPTH);
        (is_separable && !tap.extent.is_open()).then(|| Self {
            tap,
            position: position.substitute(&by_tap),
            weight: weight.map(|weight| weight.substitute(&by_tap)),
            along,
            source: Expr::reduce(Reduction::Sum, other_taps, source),
            epilogue: with_hole(&formula.value, whole),
        })
    }
}

fn factors_of(product: &Expr) -> Vec<&Expr> {
    match product.as_binary(BinaryOp::Mul) {
        Some((a, b)) => [factors_of(a), factors_of(b)].concat(),
        None => vec![product],
    }
}

/// The position along `axis` in `offset`, unless it has a fixed stride. A position that needs no
/// clamping is a quotient plus a tap, and the two have the same stride.
fn position_in(offset: &Index, axis: Var, taps: &[Var]) -> Option<Index> {
    let is_position =
        |atom: &Atom| matches!(atom, Atom::Data(..) | Atom::Div(..)) && atom.free().has(axis.id);
    let (atom, stride) = offset.terms().iter().find(|term| is_position(&term.0))?;
    let taps = taps.iter().filter(|tap| offset.stride(tap.id) == Some(*stride));
    Some(taps.fold(atom.clone().into(), |sum: Index, &tap| sum + tap))
}

/// `source`, with `along` in place of `position` in each offset that has it.
fn with_position(source: &Expr, position: &Index, along: Var) -> Expr {
    let replace = |part: &Expr| {
        let (load, (main, _)) =
            (part.as_load()?, position.terms().iter().find(|it| !matches!(it.0, Atom::Var(_)))?);
        let stride = load.index[0].terms().iter().find(|term| term.0 == *main)?.1;
        let offset = &load.index[0] + (Index::from(along) - position) * stride;
        Some((
            part.clone(),
            Expr::load(load.tensor, part.dtype(), vec![offset], load.guards.clone()),
        ))
    };
    source.replace(&mut source.parts().into_iter().filter_map(replace).collect::<HashMap<_, _>>())
}
