//! Open sizes as text, for messages.

use super::{Formula, Open, SizeId};

/// A formula is cut short after this many steps. Steps are shared, so its full text may be huge.
const MAX_STEPS: usize = 64;

impl Open {
    /// Such as `batch = 2, tokens = 16`, given the value of each dimension.
    pub fn dims_text(&self, values: &[usize]) -> String {
        let pairs =
            self.dims.iter().zip(values).map(|(dim, value)| format!("{} = {value}", dim.name));
        pairs.collect::<Vec<_>>().join(", ")
    }

    /// The model's name for a size, if it has one.
    pub(super) fn name_of(&self, id: SizeId) -> Option<&str> {
        let own = match self.formulas[id.0] {
            Formula::Dim(dim) => Some(&*self.dims[dim].name),
            _ => None,
        };
        own.or_else(|| Some(self.named.iter().find(|(_, named)| **named == id)?.0))
    }

    /// Such as `past + seq`.
    pub(super) fn formula_text(&self, id: SizeId) -> String {
        self.text(id, &mut { MAX_STEPS })
    }

    fn text(&self, id: SizeId, steps: &mut usize) -> String {
        let Some(left) = steps.checked_sub(1) else { return "...".into() };
        *steps = left;
        let mut operand = |id: SizeId, binds_tightly: bool| {
            let is_loose = matches!(self.formulas[id.0], Formula::Add(..) | Formula::Div(..));
            let text = self.text(id, steps);
            if binds_tightly && is_loose { format!("({text})") } else { text }
        };
        match self.formulas[id.0] {
            Formula::Number(number) => number.to_string(),
            Formula::Dim(dim) => self.dims[dim].name.clone(),
            Formula::Found(found) => self.found[found].name.clone(),
            Formula::Add(a, b) => format!("{} + {}", operand(a, false), operand(b, false)),
            Formula::Mul(a, b) => format!("{} * {}", operand(a, true), operand(b, true)),
            Formula::Div(a, b) if matches!(self.formulas[b.0], Formula::Mul(..)) => {
                format!("{} // ({})", operand(a, true), operand(b, false))
            }
            Formula::Div(a, b) => format!("{} // {}", operand(a, true), operand(b, true)),
            Formula::Min(a, b) => format!("min({}, {})", operand(a, false), operand(b, false)),
            Formula::Max(a, b) => format!("max({}, {})", operand(a, false), operand(b, false)),
            Formula::IfAtMost(a, b, then, otherwise) => {
                let [a, b, then, otherwise] = [a, b, then, otherwise].map(|id| operand(id, false));
                format!("({then} if {a} <= {b} else {otherwise})")
            }
        }
    }
}
