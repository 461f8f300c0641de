//! Lowers the statements that a run steers: `size`, `if` and `loop`.

use indexmap::IndexMap;
use kernym_format::DType;

use super::GraphLowerer;
use crate::constant::Constant;
use crate::dsl::TensorType;
use crate::graph::{self, Collect, Loop, Region, Removal, ValueId};
use crate::parse::diagnostic::ParseResult;
use crate::parse::lower::literal::Number;
use crate::parse::lower::scope::Binding;
use crate::parse::syntax::{self, Branch, GraphStatement, Name, Repeat, Term};
use crate::size::{Question, Size};

/// The names that a body takes from around it, each with its value and whether that stands for a size.
type Captured<'s> = IndexMap<&'s str, (ValueId, bool)>;

impl<'s> GraphLowerer<'_, 's> {
    pub(super) fn size(
        &mut self,
        syntax::Constant { name, value }: &syntax::Constant<'s>,
    ) -> ParseResult<()> {
        self.assigned = name.text;
        let size = self.read(value, "size", DType::I64)?;
        self.scope.declare(*name, Binding::Number(size.into()))
    }

    pub(super) fn branch(
        &mut self,
        Branch { condition, results, sides }: &Branch<'s>,
    ) -> ParseResult<()> {
        let (span, mut branch) =
            (condition.span, graph::Branch::new(self.read(condition, "if", DType::Bool)?));
        if let Some(name) = results.iter().find(|name| self.scope.has(name.text)) {
            return Err(name
                .span
                .error(format!("the name `{name}` is already in use"))
                .help("choose another name"));
        }
        for side in sides {
            let captured = self.captured(side.iter().flat_map(GraphStatement::terms))?;
            let region =
                branch.enter(&mut self.host, &mut self.graph, captured.values().map(|it| it.0));
            let region = region.map_err(|error| span.wrap(error))?;
            let values = self.inside(&region, captured, |lowerer| {
                lowerer.block(side)?;
                results.iter().map(|&name| lowerer.tensor_named(name)).collect()
            })?;
            branch.leave(&mut self.host, &mut self.graph, region, values);
        }
        let values =
            branch.join(&mut self.host, &mut self.graph).map_err(|error| span.wrap(error))?;
        self.declare_all(results.iter().copied(), values)
    }

    pub(super) fn repeat(&mut self, repeat: &Repeat<'s>) -> ParseResult<()> {
        let Repeat { round: counter, carried, body, next, stacked, until } = repeat;
        let (span, names) = (counter.name.span, || carried.iter().map(|it| it.name));
        if !names().map(|it| it.text).eq(next.iter().map(|it| it.name.text)) {
            return Err(
                span.error("`next` must list the names that `with` does, in the same order")
            );
        } else if counter.length.is_none() && until.is_none() {
            return Err(span
                .error("this loop never ends")
                .help("give it a limit, as in `t < 10`, or end it with `until`"));
        }
        let limit = counter
            .length
            .as_ref()
            .map(|limit| self.read(limit, "loop", DType::I64))
            .transpose()?;
        let carried = self.values(carried)?;
        let looped =
            Loop { site: span.start, limit, condition: until.as_ref().map(|_| Size::ONE), carried };
        let captured = self.captured(repeat.inner_terms())?;
        self.host.place = self.globals.file.location(span);
        let round = looped.enter(&mut self.host, &mut self.graph, captured.values().map(|it| it.0));
        let round = round.map_err(|error| span.wrap(error))?;
        let (goes_on, next, stacks) = self.inside(&round.region, captured, |lowerer| {
            lowerer.scope.declare(counter.name, lowerer.as_size(round.number))?;
            lowerer.declare_all(names(), round.carried.clone())?;
            lowerer.block(body)?;
            let (next, stacks) = (lowerer.values(next)?, lowerer.values(stacked)?);
            let is_done =
                until.as_ref().map(|done| lowerer.read(done, "until", DType::Bool)).transpose()?;
            Ok((Size::ONE - is_done.unwrap_or_default(), next, stacks))
        })?;
        let stacks = Vec::from_iter(stacks.into_iter().map(Collect::Stack));
        let values = round.leave(&mut self.host, &mut self.graph, goes_on, &next, &stacks);
        self.declare_all(
            names().chain(stacked.iter().map(|it| it.name)),
            values.map_err(|error| span.wrap(error))?,
        )
    }

    /// The value of one integer, or of one boolean if that is the `dtype`, for the statement `keyword`.
    fn read(&mut self, term: &Term<'s>, keyword: &str, dtype: DType) -> ParseResult<Size> {
        let value = self.tensor_or_scalar(term, dtype)?;
        let ty = &self.graph[value].ty;
        if ty.elements() != 1
            || ty.dtype.is_float()
            || (ty.dtype == DType::Bool) != (dtype == DType::Bool)
        {
            let wanted = if dtype == DType::Bool { "bool" } else { "integer" };
            return Err(term.span.error(format!("`{keyword}` takes one {wanted}, not {ty}")));
        }
        let origins = self.source(Name { text: keyword, span: term.span });
        self.graph.remove(&origins.sources, Removal::Control);
        self.host.place = self.globals.file.location(term.span);
        Ok(self
            .host
            .sizes(&mut self.graph, value, &origins)
            .map_err(|error| term.span.wrap(error))?[0])
    }

    fn values(&mut self, definitions: &[syntax::Constant<'s>]) -> ParseResult<Vec<ValueId>> {
        let value = |it: &syntax::Constant<'s>| {
            self.assigned = it.name.text;
            match self.tensors(&it.value)?[..] {
                [only] => Ok(only),
                _ => Err(it.value.span.error("this gives several tensors").help("name them first")),
            }
        };
        definitions.iter().map(value).collect()
    }

    fn declare_all(
        &mut self,
        names: impl Iterator<Item = Name<'s>>,
        values: Vec<ValueId>,
    ) -> ParseResult<()> {
        names
            .zip(values)
            .try_for_each(|(name, value)| self.scope.declare(name, Binding::Item(value)))
    }

    fn tensor_named(&self, name: Name) -> ParseResult<ValueId> {
        match self.scope.get(name)? {
            Binding::Item(value) => Ok(*value),
            Binding::Number(_) => {
                Err(name.span.error(format!("`{name}` is a number, not a tensor")))
            }
        }
    }

    /// The tensors and the open sizes in scope that `terms` name.
    fn captured<'t>(
        &mut self,
        terms: impl IntoIterator<Item = &'t Term<'s>>,
    ) -> ParseResult<Captured<'s>>
    where
        's: 't,
    {
        let mut captured = Captured::new();
        let names = terms.into_iter().flat_map(Term::walk).filter_map(Term::as_name);
        for name in names.filter(|name| self.scope.has(name.text)) {
            let entry = match self.scope.get(name)? {
                Binding::Item(value) => (*value, false),
                Binding::Number(Number::Known(_)) => continue,
                Binding::Number(Number::Size(size)) => (
                    self.graph.add_constant(Constant::from_sizes(
                        &TensorType::scalar(DType::I64),
                        vec![*size],
                    )),
                    true,
                ),
                Binding::Number(Number::Real(_, open)) => {
                    return Err(name.span.wrap(Question::Value(*open).into()));
                }
            };
            captured.insert(name.text, entry);
        }
        Ok(captured)
    }

    /// Calls `body` with the `captured` names bound to the region's own values.
    fn inside<T>(
        &mut self,
        region: &Region,
        captured: Captured<'s>,
        body: impl FnOnce(&mut Self) -> ParseResult<T>,
    ) -> ParseResult<T> {
        let (depth, mut outer) = (self.scope.depth(), Vec::new());
        for (name, (value, is_size)) in captured {
            let own = if is_size {
                self.as_size(region.inside(value))
            } else {
                Binding::Item(region.inside(value))
            };
            outer.push((name, self.scope.rebind(name, own)));
        }
        let result = body(self).map_err(|error| error.map_cause(|it| region.passed_on(it)));
        self.scope.leave(depth);
        outer.into_iter().for_each(|(name, binding)| drop(self.scope.rebind(name, binding)));
        result
    }

    fn as_size(&self, value: ValueId) -> Binding<ValueId> {
        let sizes = self.graph.constant(value).and_then(|constant| constant.sizes().ok());
        Binding::Number(sizes.expect("a size stays a formula")[0].into())
    }
}
