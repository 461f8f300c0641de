//! Imports a model again and again, until what is assumed about its sizes settles every question.
//!
//! Each attempt either succeeds or stops at a [`Question`](crate::size::Question). The weakest
//! assumption that answers it is then added. Most questions come up in a model's first layer, so
//! the attempts that stop are short.

use super::conditions::describe;
use super::signature::{InputTypes, Signature};
use super::{Dimensions, Imported};
use crate::error::{Error, Result};
use crate::size::{Assumptions, FoundDims, Question, View};

/// The attempts that one search may make, and how many more each dimension allows.
const MAX_ATTEMPTS: usize = 48;
const MAX_ATTEMPTS_PER_DIM: usize = 8;
/// The most sizes that a run may find.
const MAX_FOUND: usize = 2048;
/// After a failed search, only this many dimensions are tried one by one.
const MAX_REOPENED: usize = 8;

type Import<'a> = dyn FnMut(&InputTypes, &mut FoundDims) -> Result<Imported> + 'a;

struct Search<'a> {
    signature: &'a Signature,
    import: &'a mut Import<'a>,
}

struct Success {
    imported: Imported,
    assumed: Assumptions,
    view: View,
}

/// Why a search ended with no model, and how far it had come.
struct Failure {
    error: Error,
    /// The messages of all the errors on the way.
    messages: Vec<String>,
    assumed: Assumptions,
}

/// Gives what `import` makes of the most general input types that it accepts.
pub(crate) fn import_with_sizes<'a>(
    signature: &'a Signature,
    options: &Dimensions,
    import: &'a mut Import<'a>,
) -> Result<Imported> {
    let mut search = Search { signature, import };
    let has_open = signature.start.variables.iter().any(|it| it.stays_open && it.is_free());
    let Success { imported, assumed, view } =
        if has_open { search.open()? } else { search.fixed()? };
    describe(imported, signature, options, &assumed, &view)
}

impl Search<'_> {
    /// Tries the default guesses. If they do not suit each other, the nodes say how they should.
    fn fixed(&mut self) -> Result<Success> {
        let start = &self.signature.start;
        let error = match self.at_values(start) {
            Err(error @ Error::Invalid(_)) if start.variables.iter().any(|it| it.is_free()) => {
                error
            }
            result => return result,
        };
        self.settle(start.clone())
            .map_err(|failure| self.blame_guesses(error, &failure.messages, start))
    }

    fn open(&mut self) -> Result<Success> {
        let Failure { error, messages, assumed } = match self.settle(self.signature.start.clone()) {
            Ok(success) => return Ok(success),
            Err(failure) => *failure,
        };
        let place = match &error {
            Error::Undecided { place, .. } => place_of(place).to_string(),
            Error::Invalid(_) | Error::Bug { .. } => {
                format!(
                    "an error at open sizes ({})",
                    error.to_string().lines().next().unwrap_or_default()
                )
            }
            _ => return Err(error),
        };
        let assumed = assumed.without_found();
        // The guesses may have been moved for the worse, so the defaults are the last resort.
        let (base, mut best) = match self.at_values(&assumed) {
            Ok(success) => (assumed, success),
            Err(_) => {
                let start = self.signature.start.clone();
                let success = self
                    .at_values(&start)
                    .map_err(|it| self.blame_guesses(it, &messages, &start))?;
                (start, success)
            }
        };
        let mut fixed: Vec<_> =
            base.view().free.into_iter().filter(|&it| base.variables[it].stays_open).collect();
        fixed.iter().for_each(|&it| best.assumed.variables[it].fixed_by = Some(place.clone()));
        for reopened in fixed.clone().into_iter().take(MAX_REOPENED) {
            let others: Vec<_> = fixed.iter().copied().filter(|&it| it != reopened).collect();
            let trial = others.iter().try_fold(base.clone(), |all, &it| all.fix(it, Some(&place)));
            if let Some(Ok(success)) = trial.map(|trial| self.settle(trial)) {
                (best, fixed) = (success, others);
            }
        }
        Ok(best)
    }

    /// Imports with every dimension of the inputs fixed at its value.
    fn at_values(&mut self, assumed: &Assumptions) -> Result<Success> {
        self.settle(assumed.all_fixed()).map_err(|failure| match failure.error {
            error @ Error::Undecided { .. } => {
                Error::Invalid(format!("{error}, which only a run can tell"))
            }
            error => error,
        })
    }

    /// If an answer leads straight to an error, the question's other answers are tried.
    fn settle(&mut self, mut assumed: Assumptions) -> Result<Success, Box<Failure>> {
        let (mut untried, mut messages) = (Vec::new().into_iter(), Vec::new());
        let (mut attempts, mut most_dims) = (0, 0);
        loop {
            let view = assumed.view();
            let mut found = assumed.offer(&view);
            (attempts, most_dims) = (attempts + 1, most_dims.max(assumed.variables.len()));
            let may_go_on = attempts <= MAX_ATTEMPTS + MAX_ATTEMPTS_PER_DIM * most_dims;
            let result = (self.import)(&self.signature.types(&view.sizes), &mut found);
            let wants_others = match &result {
                Ok(_) => found.has_spares(),
                Err(error) => {
                    matches!(error, Error::Undecided { question: Question::Again, .. }) && may_go_on
                }
            };
            if wants_others && assumed.found().count() <= MAX_FOUND {
                (assumed, untried) = (assumed.with_found(found), Vec::new().into_iter());
                continue;
            }
            let error = match result {
                Ok(imported) => match self.closed(&assumed) {
                    Some(next) => {
                        (assumed, untried) = (next, Vec::new().into_iter());
                        continue;
                    }
                    None => return Ok(Success { imported, assumed, view }),
                },
                Err(error) => error,
            };
            match &error {
                Error::Undecided { question, place } => {
                    let answers = assumed.answers(&view, *question, place_of(place));
                    untried = if answers.is_empty() { untried } else { answers.into_iter() };
                }
                Error::Invalid(message) => messages.push(message.clone()),
                _ => untried = Vec::new().into_iter(),
            }
            match untried.next().filter(|_| may_go_on) {
                Some(next) => assumed = next,
                None => return Err(Box::new(Failure { error, messages, assumed })),
            }
        }
    }

    /// Applies the declared formulas that the nodes left free, and fixes the dimensions that are
    /// not to stay open. Gives `None` if there are none of either.
    fn closed(&self, assumed: &Assumptions) -> Option<Assumptions> {
        let mut next = assumed.clone();
        for (variable, formula) in &self.signature.formulas {
            if next.variables[*variable].is_free() {
                next = next
                    .clone()
                    .define(*variable, formula, "the shapes that the inputs declare")
                    .unwrap_or(next);
            }
        }
        for variable in 0..next.variables.len() {
            if next.variables[variable].is_free() && !next.variables[variable].stays_open {
                next = next.clone().fix(variable, None).unwrap_or(next);
            }
        }
        Some(next).filter(|next| next != assumed)
    }

    /// Adds the guessed sizes to an `error` at fixed sizes, unless it is the same with them open.
    fn blame_guesses(&self, error: Error, open: &[String], assumed: &Assumptions) -> Error {
        let values = assumed.variables.iter().zip(assumed.values());
        let guesses = values.filter(|(it, _)| it.is_free() && !it.is_given);
        let guesses: Vec<_> =
            guesses.map(|(it, value)| format!("`{}` = {value}", it.dim.name)).collect();
        match error {
            Error::Invalid(message) if !guesses.is_empty() && !open.contains(&message) => {
                let separator = if message.contains('\n') { "\n" } else { "; " };
                Error::Invalid(format!(
                    "{message}{separator}these sizes were only guessed: {}",
                    guesses.join(", ")
                ))
            }
            error => error,
        }
    }
}

/// The node that an error's `place` names.
fn place_of(place: &str) -> &str {
    place.trim_end_matches(": ")
}
