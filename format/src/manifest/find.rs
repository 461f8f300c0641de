//! Brings a run's [`Sizes`] up to date as its steps find them, and checks each before it is used.

use std::collections::BTreeSet;
use std::ops::Range;

use super::{Formula, FoundSize, Manifest, Open, SizeError, SizeId, Sizes};

type Result<T = ()> = std::result::Result<T, SizeError>;

/// Each method needs a valid manifest that has [steps](Self::steps), and its own `sizes`.
impl Manifest {
    /// Gives found sizes their `values`, and checks the conditions that this completes.
    /// `last_found` is that of [`Open::last_found`].
    pub fn set_found(
        &self,
        sizes: &mut Sizes,
        values: &[(usize, i64)],
        last_found: &[Option<usize>],
    ) -> Result {
        let open = self.open.as_ref().expect("it has steps");
        values.iter().for_each(|&(found, value)| sizes.found[found] = value);
        open.evaluate_into(&sizes.dims, &sizes.found, &mut sizes.values);
        let is_new = |found: usize| values.iter().any(|it| it.0 == found);
        for condition in &open.conditions {
            if sizes.values[condition.size.0] < 0
                && last_found[condition.size.0].is_some_and(is_new)
            {
                return Err(refusal(
                    open,
                    sizes,
                    condition.message.clone(),
                    &[condition.size],
                    None,
                ));
            }
        }
        for &(found, value) in values {
            let FoundSize { name, low, high, size, cause, .. } = &open.found[found];
            let message = if value != sizes.values[size.0] {
                let cause = cause.as_ref().map_or(String::new(), |it| format!(", because of {it}"));
                format!("{name} must be {}{cause}", open.formula_text(*size))
            } else if !(*low..=*high).contains(&value) {
                format!("{name} must be in {low}..{high}")
            } else {
                continue;
            };
            return Err(refusal(open, sizes, message, &[*size], Some(found)));
        }
        Ok(())
    }

    /// Works out the launches of `kernels`, and the bytes of their buffers.
    pub fn size_kernels(&self, sizes: &mut Sizes, kernels: Range<usize>) -> Result {
        let open = self.open.as_ref().expect("it has steps");
        let sized = kernels.into_iter().try_for_each(|step| {
            let kernel = &self.kernels[step];
            sizes.launches[step] = sizes.launch(self, kernel, &open.kernels[step], true)?;
            kernel
                .reads
                .iter()
                .chain(&kernel.writes)
                .try_for_each(|&it| sizes.size_buffer(self, open, it))
        });
        sized.map_err(|reason| impossible(open, sizes, reason))
    }

    /// Works out the shapes of the outputs, once the last step is done.
    pub fn size_outputs(&self, sizes: &mut Sizes) -> Result {
        let open = self.open.as_ref().expect("it has steps");
        let sized =
            self.outputs.iter().zip(&open.outputs).enumerate().try_for_each(|(at, (port, ids))| {
                sizes.size_buffer(self, open, port.buffer)?;
                sizes.outputs[at] = sizes.shape(port, ids, true)?;
                Ok(())
            });
        sized.map_err(|reason| impossible(open, sizes, reason))
    }
}

fn impossible(open: &Open, sizes: &Sizes, reason: String) -> SizeError {
    SizeError::Impossible { dims: open.dims_text(&sizes.dims), reason }
}

/// The error for `message`, with the value of `own` and of each size that `formulas` mention.
fn refusal(
    open: &Open,
    sizes: &Sizes,
    message: String,
    formulas: &[SizeId],
    own: Option<usize>,
) -> SizeError {
    let (mut pending, mut seen) = (formulas.to_vec(), BTreeSet::new());
    let (mut dims, mut found) = (BTreeSet::new(), BTreeSet::from_iter(own));
    while let Some(id) = pending.pop() {
        match open.formulas[id.0] {
            Formula::Dim(dim) => dims.extend([dim]),
            Formula::Found(position) => found.extend([position]),
            formula if seen.insert(id.0) => pending.extend(formula.operands()),
            _ => {}
        }
    }
    let found = found.into_iter().map(|position| {
        let FoundSize { name, origin, .. } = &open.found[position];
        format!("{name}, {origin}, is {}", sizes.found[position])
    });
    let dims =
        dims.into_iter().map(|dim| format!("{} is {}", open.dims[dim].name, sizes.dims[dim]));
    SizeError::Found { message, values: Vec::from_iter(found.chain(dims)).join(", and ") }
}
