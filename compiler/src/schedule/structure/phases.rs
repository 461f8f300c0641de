//! Recognises a transposed convolution, and splits its outputs by phase.
//!
//! An output's phase is its position modulo the stride. It decides which taps reach the output, so
//! the outputs of one phase are a plain convolution.

use super::formula::Formula;
use super::product::sum_of_products;
use super::space::{Bindings, REDUCTION_IDS, fixed_stride};
use crate::dsl::{Atom, Expr, Guard, Index, Var, VarSet};

pub(crate) struct Phases {
    /// Its axes are the phases, and then the original axes, each divided by its stride and rounded up.
    pub formula: Formula,
    /// The original axes that were split, in terms of the new ones.
    pub axes: Bindings,
    /// They hold for the elements that the original has. Elsewhere the sum can be computed, but not
    /// what follows it.
    pub exists: Vec<Guard>,
    /// Whether an axis was rounded up, or a dilation hid its phases.
    pub is_irregular: bool,
}

impl Phases {
    pub fn find(formula: &Formula) -> Option<Self> {
        let [sum] = formula.value.reductions()[..] else { return None };
        let (taps, a, b) = sum_of_products(sum)?;
        [(a, b), (b, a)]
            .into_iter()
            .find_map(|(image, weight)| Self::of(formula, taps, image, weight))
    }

    fn of(formula: &Formula, taps: &[Var], image: &Expr, weight: &Expr) -> Option<Self> {
        let load = image.as_load().filter(|load| !load.index[0].reads_data())?;
        // A reshape divides an axis too. Here the phase picks the weight or, under a dilation, a guard
        // asks for a remainder of zero.
        let is_window = |axis: Var| {
            let is_remainder = |guard: &Guard| guard.bound == 1 && guard.index.free().has(axis.id);
            weight.free().has(axis.id) || load.guards.iter().any(is_remainder)
        };
        let used = VarSet::of(taps);
        let mut ids = REDUCTION_IDS.rev().filter(|&id| !used.has(id));
        let (mut phases, mut wholes, mut axes) = (Vec::new(), Vec::new(), Bindings::new());
        let mut is_irregular = false;
        for &axis in &formula.axes {
            let Some((by, is_plain)) = stride(&load.index[0], axis).filter(|_| is_window(axis))
            else {
                wholes.push(axis);
                continue;
            };
            let (whole, phase) =
                (Var::new(ids.next()?, axis.extent.div_ceil(by)), Var::new(ids.next()?, by));
            // A grouped convolution's filter is divided too, but its weight follows the quotient.
            if weight.substitute(&[(axis, Index::from(whole) * by + phase)]).free().has(whole.id) {
                wholes.push(axis);
                continue;
            }
            is_irregular |= !is_plain || !axis.extent.is_multiple_of(by);
            phases.push(phase);
            wholes.push(whole);
            axes.push((axis, Index::from(whole) * by + phase));
        }
        if axes.is_empty() {
            return None;
        }
        let exists =
            axes.iter().map(|(axis, index)| Guard { index: index.clone(), bound: axis.extent });
        let exists: Vec<_> = exists.filter(|guard| !guard.index.within(guard.bound)).collect();
        let (value, image) = (formula.value.substitute(&axes), image.substitute(&axes));
        let value = value.replace(&mut [(image.clone(), image.guarded(exists.clone()))].into());
        let formula = Formula { axes: [phases, wholes].concat(), value, nodes: Default::default() };
        Some(Self { formula, axes, exists, is_irregular })
    }
}

/// If `offset` grows with the quotient of `axis` by a number, that number, and whether nothing is added
/// to the axis before it is divided.
fn stride(offset: &Index, axis: Var) -> Option<(usize, bool)> {
    offset.terms().iter().find_map(|(atom, _)| match atom {
        Atom::Div(inner, by) if fixed_stride(inner, axis.id) == Some(1) => {
            Some((by.known()?, *inner == axis.into()))
        }
        _ => None,
    })
}
