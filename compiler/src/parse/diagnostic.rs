//! An error in a program: its position, its message and a hint on how to fix it.

use annotate_snippets::{AnnotationKind, Level, Renderer, Snippet};

use super::source::{SourceFile, Span};
use crate::error::Error;
use crate::size::Question;

/// With more choices than this, a list of them is no help.
const MAX_LISTED: usize = 12;

#[derive(Debug)]
pub(super) struct Diagnostic {
    span: Span,
    message: String,
    help: Option<String>,
    /// Other places that explain it, such as the call that gave a task its sizes.
    context: Vec<(Span, String)>,
    /// Set if the cause is no error in the program: a bug of ours, or a question about sizes.
    cause: Option<Box<Error>>,
}

pub(super) type ParseResult<T> = Result<T, Diagnostic>;

impl Span {
    pub fn error(self, message: impl ToString) -> Diagnostic {
        Diagnostic {
            span: self,
            message: message.to_string(),
            help: None,
            context: Vec::new(),
            cause: None,
        }
    }

    /// Gives this position to an error from another part of the compiler.
    pub fn wrap(self, error: Error) -> Diagnostic {
        let diagnostic = self.error(&error);
        let is_kept = matches!(error, Error::Bug { .. } | Error::Undecided { .. });
        Diagnostic { cause: is_kept.then(|| error.into()), ..diagnostic }
    }

    /// The answer to a question about sizes, or that question with this position.
    pub fn ask<T>(self, answer: Result<T, Question>) -> ParseResult<T> {
        answer.map_err(|question| self.wrap(question.into()))
    }
}

impl Diagnostic {
    pub fn help(self, help: impl Into<String>) -> Self {
        Self { help: Some(help.into()), ..self }
    }

    /// Changes the error from another part of the compiler that it carries, if there is one.
    pub fn map_cause(self, change: impl FnOnce(Error) -> Error) -> Self {
        Self { cause: self.cause.map(|cause| change(*cause).into()), ..self }
    }

    pub fn label(mut self, span: Span, label: impl Into<String>) -> Self {
        self.context.push((span, label.into()));
        self
    }

    /// Suggests the choice that `written` is probably a misspelling of. If none is close and there
    /// are only a few, it lists them all.
    pub fn suggest<S: AsRef<str>>(
        self,
        written: &str,
        choices: impl IntoIterator<Item = S>,
    ) -> Self {
        let choices: Vec<S> = choices.into_iter().collect();
        let choices: Vec<&str> = choices.iter().map(S::as_ref).collect();
        match nearest(written, &choices) {
            Some(nearest) => self.help(format!("did you mean `{nearest}`?")),
            None if (1..=MAX_LISTED).contains(&choices.len()) => {
                self.help(format!("choose from `{}`", choices.join("`, `")))
            }
            None => self,
        }
    }

    pub fn into_error(self, file: &SourceFile) -> Error {
        match self.cause {
            Some(cause) => cause.within(file.location(self.span)),
            None => Error::Invalid(self.render(file)),
        }
    }

    fn render(&self, file: &SourceFile) -> String {
        let path = file.path.to_string_lossy();
        let context = (self.context.iter())
            .map(|(span, label)| AnnotationKind::Context.span(span.start..span.end).label(label));
        let snippet = Snippet::source(&file.text)
            .path(path.as_ref())
            .annotation(AnnotationKind::Primary.span(self.span.start..self.span.end))
            .annotations(context);
        let report = (Level::ERROR.no_name().primary_title(&self.message).element(snippet))
            .elements(self.help.iter().map(|help| Level::HELP.message(help)));
        Renderer::plain().render(&[report])
    }
}

fn nearest<'a>(written: &str, choices: &[&'a str]) -> Option<&'a str> {
    let length = written.chars().count();
    let max_distance = length.div_ceil(3).min(length - 1);
    let distance =
        |choice: &str| strsim::osa_distance(&written.to_lowercase(), &choice.to_lowercase());
    let distances = choices.iter().map(|&choice| (distance(choice), choice));
    distances.filter(|near| near.0 <= max_distance).min_by_key(|near| near.0).map(|near| near.1)
}

/// `1 axis`, `2 axes`.
pub(super) fn pluralize(count: usize, one: &str, many: &str) -> String {
    format!("{count} {}", if count == 1 { one } else { many })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bug_stays_a_bug_when_it_is_given_a_position() {
        let file = SourceFile::new("f.kn".as_ref(), "task").unwrap();
        let wrapped = |error| Span { start: 0, end: 4 }.wrap(error).into_error(&file);
        assert!(matches!(wrapped(Error::bug("graph", "broken")), Error::Bug { .. }));
        let refusal = wrapped(Error::Invalid("too large".into()));
        assert!(matches!(refusal, Error::Invalid(text) if text.contains("f.kn:1")));
    }
}
