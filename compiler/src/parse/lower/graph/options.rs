//! Reads the `name = value` options of a built-in operator.

use crate::dsl::Scalar;
use crate::graph::ValueId;
use crate::parse::diagnostic::{Checked, counted};
use crate::parse::lower::scope::Scope;
use crate::parse::syntax::{Form, Name, Term};

pub(super) struct Options<'a, 's> {
    function: Name<'s>,
    given: &'a [(Name<'s>, Term<'s>)],
    pub scope: &'a Scope<'s, ValueId>,
}

/// The items of a list, or a single value as a list of one.
pub(super) fn items<'a, 's>(term: &'a Term<'s>) -> &'a [Term<'s>] {
    if let Form::List(items) = &*term.form { items } else { std::slice::from_ref(term) }
}

impl<'a, 's> Options<'a, 's> {
    pub fn new(
        function: Name<'s>,
        given: &'a [(Name<'s>, Term<'s>)],
        known: &[&str],
        scope: &'a Scope<'s, ValueId>,
    ) -> Checked<Self> {
        for (position, (name, _)) in given.iter().enumerate() {
            if !known.contains(&name.text) {
                let mistake = name.span.mistake(format!("`{function}` has no option `{name}`"));
                return Err(mistake.suggest(name.text, known));
            }
            if given[..position].iter().any(|(earlier, _)| earlier.text == name.text) {
                return Err(name.span.mistake(format!("`{name}` is given twice")));
            }
        }
        Ok(Self { function, given, scope })
    }

    pub fn get(&self, name: &str) -> Option<&'a Term<'s>> {
        self.given.iter().find(|option| option.0.text == name).map(|option| &option.1)
    }

    pub fn required(&self, name: &str) -> Checked<&'a Term<'s>> {
        self.get(name).ok_or_else(|| {
            let mistake = self.function.span.mistake(format!("`{}` needs `{name}`", self.function));
            mistake.help(format!("add `{name} = …` after the operands"))
        })
    }

    pub fn real(&self, name: &str, default: f64) -> Checked<Scalar> {
        let given = self.get(name).map(|term| self.scope.required_number(term)).transpose()?;
        Ok(Scalar::Float(given.map_or(default, Scalar::float)))
    }

    pub fn size(&self, name: &str, least: i64, default: usize) -> Checked<usize> {
        self.get(name).map_or(Ok(default), |term| self.scope.size(term, least))
    }

    pub fn flag(&self, name: &str) -> Checked<bool> {
        match self.get(name).map(|term| (&*term.form, term.span)) {
            None => Ok(false),
            Some((Form::Truth(truth), _)) => Ok(*truth),
            Some((_, span)) => Err(span.mistake("expected `true` or `false`")),
        }
    }

    /// The required list of sizes `name`.
    pub fn sizes(&self, name: &str) -> Checked<Vec<usize>> {
        items(self.required(name)?).iter().map(|size| self.scope.size(size, 0)).collect()
    }

    /// A size for each of `count` axes, from a list or from one that serves for all.
    pub fn per_axis(&self, name: &str, count: usize, least: i64) -> Checked<Option<Vec<usize>>> {
        let Some(term) = self.get(name) else { return Ok(None) };
        let sizes = items(term).iter().map(|size| self.scope.size(size, least));
        match sizes.collect::<Checked<Vec<_>>>()? {
            sizes if sizes.len() == count => Ok(Some(sizes)),
            sizes if sizes.len() == 1 => Ok(Some(vec![sizes[0]; count])),
            _ => Err(term.span.mistake(format!("expected {}", counted(count, "size", "sizes")))),
        }
    }

    /// One axis of a tensor of `rank` axes; a negative one counts from the end.
    pub fn axis_at(&self, term: &Term, rank: usize) -> Checked<usize> {
        let axis = self.scope.whole_number(term)?;
        position(axis, rank).ok_or_else(|| {
            term.span.mistake(format!(
                "a tensor of {} has no axis {axis}",
                counted(rank, "axis", "axes")
            ))
        })
    }

    /// The option `axis` as one axis.
    pub fn axis(&self, rank: usize) -> Checked<usize> {
        self.axis_at(self.required("axis")?, rank)
    }

    /// The option `axis` as a set of axes.
    pub fn axes(&self, rank: usize) -> Checked<Option<Vec<usize>>> {
        let Some(term) = self.get("axis") else { return Ok(None) };
        let axes = items(term).iter().map(|axis| self.axis_at(axis, rank));
        let mut axes = axes.collect::<Checked<Vec<_>>>()?;
        axes.sort_unstable();
        Ok(Some(axes))
    }
}

fn position(axis: i64, rank: usize) -> Option<usize> {
    usize::try_from(if axis < 0 { axis + rank as i64 } else { axis })
        .ok()
        .filter(|&axis| axis < rank)
}
