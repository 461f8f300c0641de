//! Puts what was assumed about sizes into words: notes, run-time conditions, and the error for a
//! range that the model cannot cover.

use super::signature::Signature;
use super::{Dimensions, Imported, Note};
use crate::error::{Result, refuse};
use crate::graph::Found;
use crate::size::{Assumptions, Dim, MAX_DIM, Size, Variable, View, Wanted};

/// Completes a model that was imported with the sizes of `view`.
pub(super) fn describe(
    mut imported: Imported,
    signature: &Signature,
    options: &Dimensions,
    assumed: &Assumptions,
    view: &View,
) -> Result<Imported> {
    let mut notes = signature.guesses(assumed);
    let of_inputs = assumed.variables.iter().take_while(|it| it.wanted.is_none());
    for (position, (variable, &size)) in of_inputs.zip(&view.sizes).enumerate() {
        if let Some(range) = options.ranges.get(&variable.dim.name) {
            let guesses: String = notes
                .iter()
                .filter(|it| {
                    matches!(it, Note::DefaultDimension { .. } | Note::DefaultShape { .. })
                })
                .map(|note| format!("; {note}"))
                .collect();
            check_range(variable, size, [*range.start() as i64, *range.end() as i64], &guesses)?;
        }
        let is_declared =
            |(own, formula): &(usize, _)| *own == position && view.size(formula) == size;
        if !signature.formulas.iter().any(is_declared) {
            notes.extend(note(variable, size));
        }
    }
    for (position, &variable) in view.free.iter().enumerate() {
        let Variable { dim, low_cause, high_cause, .. } = &assumed.variables[variable];
        if options.ranges.contains_key(&dim.name) {
            continue;
        }
        let size = view.dims.plain(position);
        let low = low_cause
            .as_ref()
            .filter(|_| dim.low > 0 || dim.found.is_some())
            .map(|cause| (size - dim.low, cause));
        let high = high_cause.as_ref().map(|cause| (Size::from(dim.high) - size, cause));
        let ends = low.into_iter().chain(high);
        imported.conditions.extend(
            ends.map(|(end, cause)| (end, format!("{}, because of {cause}", inequality(end)))),
        );
    }
    for (fact, node) in &view.facts {
        let note = Note::Assumed { condition: inequality(*fact), node: node.clone() };
        imported.conditions.push((*fact, note.to_string()));
        // No tensor is large enough to break a limit of this size.
        notes.extend((fact.polynomial().constant() < MAX_DIM && !fact.is_found()).then_some(note));
    }
    let control = &mut imported.graph.control;
    control.conditions = imported.conditions.extract_if(.., |it| it.0.is_found()).collect();
    control.found = assumed
        .found()
        .map(|(at, wanted)| found(&assumed.variables[at], at, wanted, view))
        .collect();
    imported.notes.splice(0..0, notes);
    imported.dims =
        signature.named.iter().map(|(name, &it)| (name.clone(), view.sizes[it])).collect();
    imported.open_dims = view.dims;
    Ok(imported)
}

fn found(variable: &Variable, position: usize, wanted: &Wanted, view: &View) -> Found {
    let Variable { dim, definition, fixed_by, step_cause, .. } = variable;
    Found {
        name: dim.name.clone(),
        origin: wanted.origin.clone(),
        range: [dim.low, dim.high],
        dim: view.free.binary_search(&position).ok(),
        size: view.sizes[position],
        cause: definition
            .as_ref()
            .map(|it| &it.1)
            .or(fixed_by.as_ref())
            .or(step_cause.as_ref())
            .cloned(),
    }
}

/// Refuses a dimension that could not keep the range that the user asked for.
fn check_range(
    variable: &Variable,
    size: Size,
    [low, high]: [i64; 2],
    guesses: &str,
) -> Result<()> {
    let Variable { dim, low_cause, high_cause, fixed_by, definition, .. } = variable;
    let mut asked = Dim { low, high, ..dim.clone() };
    asked.align();
    let start = format!("dimension `{}` was given the range {low}..{high}", dim.name);
    if !size.is_open() && low < high {
        let cause = fixed_by.as_ref().or(definition.as_ref().map(|it| &it.1));
        let cause = cause.map_or(String::new(), |node| format!(", because of {node}"));
        refuse!("{start}, but it can only be {size}{cause}{guesses}");
    }
    let ends = [(dim.low > asked.low, low_cause), (dim.high < asked.high, high_cause)];
    let mut causes: Vec<_> =
        ends.into_iter().filter_map(|(is_cut, cause)| cause.clone().filter(|_| is_cut)).collect();
    causes.dedup();
    if !causes.is_empty() {
        let (low, high, causes) = (dim.low, dim.high, causes.join(" and "));
        refuse!("{start}, but the model works only in {low}..{high}, because of {causes}{guesses}");
    }
    Ok(())
}

fn note(variable: &Variable, size: Size) -> Option<Note> {
    let Variable { dim: Dim { name, step, residue, .. }, definition, .. } = variable;
    let assumption = |what: String, node: &String| Note::Assumed {
        condition: format!("{name} must be {what}"),
        node: node.clone(),
    };
    match (definition, size.known()) {
        (Some((_, node)), _) => Some(assumption(size.to_string(), node)),
        (None, Some(size)) => {
            let node = variable.fixed_by.clone().filter(|_| variable.stays_open)?;
            Some(Note::FixedDimension { name: name.clone(), size, node })
        }
        (None, None) => {
            let more = if *residue == 0 { String::new() } else { format!("{residue} more than ") };
            Some(assumption(format!("{more}a multiple of {step}"), variable.step_cause.as_ref()?))
        }
    }
}

/// Says that `size` is not negative, as in "past + seq must be at most 2048".
fn inequality(size: Size) -> String {
    let (added, taken) = size.sides();
    if added.is_open() {
        format!("{added} must be at least {taken}")
    } else {
        format!("{taken} must be at most {added}")
    }
}
