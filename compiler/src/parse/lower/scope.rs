//! The symbol table. Shadowing is not allowed, so a name has one meaning wherever it is in scope.

use std::f64::consts::PI;

use indexmap::IndexMap;

use super::literal::Number;
use crate::dsl::Scalar;
use crate::parse::diagnostic::ParseResult;
use crate::parse::source::Span;
use crate::parse::syntax::Name;

#[derive(Clone)]
pub(super) enum Binding<T> {
    /// A size or a constant.
    Number(Number),
    Item(T),
}

/// The names in scope, in the order of their declarations, each with the span of its declaration.
pub(super) struct Scope<'s, T>(IndexMap<&'s str, (Binding<T>, Option<Span>)>);

impl<'s, T> Scope<'s, T> {
    pub fn predefined() -> Self {
        let numbers = [("pi", PI), ("inf", f64::INFINITY), ("nan", f64::NAN)];
        let entry =
            |(name, value)| (name, (Binding::Number(Number::Known(Scalar::Float(value))), None));
        Self(numbers.into_iter().map(entry).collect())
    }

    /// A new scope that holds only this one's sizes and constants.
    pub fn numbers<U>(&self) -> Scope<'s, U> {
        let number = |(&name, (_, span)): (&&'s str, &(_, Option<Span>))| {
            Some((name, (Binding::Number(self.number(name)?), *span)))
        };
        Scope(self.0.iter().filter_map(number).collect())
    }

    pub fn declare(&mut self, name: Name<'s>, binding: Binding<T>) -> ParseResult<()> {
        let Some((taken, first)) = self.0.get(name.text) else {
            self.0.insert(name.text, (binding, Some(name.span)));
            return Ok(());
        };
        let what =
            if matches!(taken, Binding::Number(_)) { "a size or constant" } else { "in use" };
        let error = name.span.error(format!("the name `{name}` is already {what}"));
        let error = first.iter().fold(error, |error, &at| error.label(at, "declared here"));
        Err(error.help("choose another name"))
    }

    pub fn get(&self, name: Name) -> ParseResult<&Binding<T>> {
        self.0.get(name.text).map(|entry| &entry.0).ok_or_else(|| {
            let declared = self.0.iter().filter(|(_, (_, span))| span.is_some());
            let error = name.span.error(format!("`{name}` is not defined here"));
            error.suggest(name.text, declared.map(|(name, _)| name))
        })
    }

    /// Gives a name another meaning, and returns the one that it had.
    pub fn rebind(&mut self, name: &str, binding: Binding<T>) -> Binding<T> {
        std::mem::replace(&mut self.0[name].0, binding)
    }

    pub fn has(&self, name: &str) -> bool {
        self.0.contains_key(name)
    }

    pub fn number(&self, name: &str) -> Option<Number> {
        if let (Binding::Number(number), _) = self.0.get(name)? {
            Some(number.clone())
        } else {
            None
        }
    }

    pub fn depth(&self) -> usize {
        self.0.len()
    }

    /// Forgets the names that were declared since [`depth`](Self::depth) gave `depth`.
    pub fn leave(&mut self, depth: usize) {
        self.0.truncate(depth);
    }
}
