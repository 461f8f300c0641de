//! What names stand for. No name hides another, so each means one thing wherever it is seen.

use std::f64::consts::PI;

use indexmap::IndexMap;

use crate::dsl::Scalar;
use crate::parse::diagnostic::Checked;
use crate::parse::source::Span;
use crate::parse::syntax::{Constant, Name};

#[derive(Clone)]
pub(super) enum Meaning<T> {
    /// A size or a constant.
    Number(Scalar),
    Item(T),
}

/// The names in sight, in order, each with where the program declares it.
pub(super) struct Scope<'s, T>(IndexMap<&'s str, (Meaning<T>, Option<Span>)>);

impl<'s, T> Scope<'s, T> {
    pub fn predefined() -> Self {
        let numbers = [("pi", PI), ("inf", f64::INFINITY), ("nan", f64::NAN)];
        let entry = |(name, value)| (name, (Meaning::Number(Scalar::Float(value)), None));
        Self(numbers.into_iter().map(entry).collect())
    }

    /// A scope that starts with this one's numbers.
    pub fn numbers<U>(&self) -> Scope<'s, U> {
        let number = |(&name, (_, span)): (&&'s str, &(_, Option<Span>))| {
            Some((name, (Meaning::Number(self.number(name)?), *span)))
        };
        Scope(self.0.iter().filter_map(number).collect())
    }

    pub fn declare(&mut self, name: Name<'s>, meaning: Meaning<T>) -> Checked<()> {
        let Some((taken, first)) = self.0.get(name.text) else {
            self.0.insert(name.text, (meaning, Some(name.span)));
            return Ok(());
        };
        let what =
            if matches!(taken, Meaning::Number(_)) { "a size or constant" } else { "in use" };
        let mistake = name.span.mistake(format!("the name `{name}` is already {what}"));
        let mistake = first.iter().fold(mistake, |mistake, &at| mistake.see(at, "declared here"));
        Err(mistake.help("choose another name"))
    }

    pub fn define(&mut self, Constant { name, value }: &Constant<'s>) -> Checked<()> {
        self.declare(*name, Meaning::Number(self.required_number(value)?))
    }

    pub fn get(&self, name: Name) -> Checked<&Meaning<T>> {
        self.0.get(name.text).map(|entry| &entry.0).ok_or_else(|| {
            let declared = self.0.iter().filter(|(_, (_, span))| span.is_some());
            let mistake = name.span.mistake(format!("`{name}` is not defined here"));
            mistake.suggest(name.text, declared.map(|(name, _)| name))
        })
    }

    pub fn has(&self, name: &str) -> bool {
        self.0.contains_key(name)
    }

    pub fn number(&self, name: &str) -> Option<Scalar> {
        if let (Meaning::Number(number), _) = self.0.get(name)? { Some(*number) } else { None }
    }

    pub fn depth(&self) -> usize {
        self.0.len()
    }

    /// Forgets the names that were declared since [`depth`](Self::depth) gave `depth`.
    pub fn leave(&mut self, depth: usize) {
        self.0.truncate(depth);
    }
}
