//! The body of a branch or a loop, which has its own variables and dimensions for all that it uses.

use std::collections::HashMap;

use indexmap::{IndexMap, IndexSet};

use super::{Assignment, Host, Step};
use crate::constant::Constant;
use crate::dsl::TensorType;
use crate::error::{Error, Result};
use crate::graph::{Graph, ValueId};
use crate::size::{MAX_DIM, Question, Size};

pub(crate) struct Region {
    /// The body's own value for each that it was given.
    values: HashMap<ValueId, ValueId>,
    /// By the position of each of its first dimensions, the size outside that it stands for.
    outside: HashMap<usize, Size>,
    /// The host's place and random numbers in the code around it.
    around: (String, Option<[Size; 2]>),
}

impl Region {
    /// Adds the step that starts a body, and gives it `values`.
    pub(super) fn enter(
        host: &mut Host,
        graph: &mut Graph,
        values: impl IntoIterator<Item = ValueId>,
    ) -> Result<Self> {
        let values = IndexSet::<ValueId>::from_iter(values);
        // A shape stays a list of formulas, and any other constant that is open becomes data.
        let listed = |value: ValueId| graph.constant(value).and_then(Constant::as_sizes);
        let used = |&value: &ValueId| listed(value).unwrap_or(&graph[value].ty.shape);
        let open: IndexSet<Size> =
            values.iter().flat_map(used).copied().filter(|it| it.is_open()).collect();
        let wanted = |(position, size): (usize, &Size)| {
            let what = format!("size {} of {} in the body", position + 1, open.len());
            host.wanted(&what, if size.is_at_least(0) { 0 } else { -MAX_DIM }, MAX_DIM)
        };
        let wanted = open.iter().enumerate().map(wanted).collect();
        let own: IndexMap<_, _> = open.into_iter().zip(host.take(wanted)?).collect();
        let renamed = |sizes: &[Size]| {
            Vec::from_iter(sizes.iter().map(|it| own.get(it).map_or(*it, |own| own.1)))
        };

        let sizes = own.iter().map(|(&outer, own)| (own.0, outer)).collect();
        let (mut assignment, mut inner) =
            (Assignment { sizes, tensors: Vec::new() }, HashMap::new());
        for value in values {
            let (ty, constant) = (graph[value].ty.clone(), graph.constant(value));
            let own = match constant.and_then(Constant::as_sizes) {
                _ if constant.is_some_and(|it| !it.is_open()) => value,
                Some(sizes) => graph.add_constant(Constant::from_sizes(&ty, renamed(sizes))),
                None => {
                    assignment.add(graph, TensorType { shape: renamed(&ty.shape), ..ty }, value)
                }
            };
            inner.insert(value, own);
        }
        graph.add_step(Step::Assign(assignment));
        let outside =
            own.iter().filter_map(|(&outer, own)| Some((own.1.as_dim()?, outer))).collect();
        Ok(Self { values: inner, outside, around: (host.place.clone(), host.drawn.take()) })
    }

    pub(super) fn leave(&self, host: &mut Host) {
        (host.place, host.drawn) = self.around.clone();
    }

    pub fn inside(&self, value: ValueId) -> ValueId {
        self.values[&value]
    }

    /// A size of the body's as the code around it writes it, unless the body itself finds it.
    pub(super) fn outside(&self, size: Size) -> Option<Size> {
        let is_given = size.polynomial().dims().iter().all(|dim| self.outside.contains_key(dim));
        is_given.then(|| size.substitute(&|dim| self.outside[&dim]))
    }

    /// A size that the body needs to be fixed must be fixed where it comes from.
    pub fn passed_on(&self, error: Error) -> Error {
        match error {
            Error::Undecided { question: Question::Value(size), place } => Error::Undecided {
                question: Question::Value(self.outside(size).unwrap_or(size)),
                place,
            },
            other => other,
        }
    }
}

impl Assignment {
    /// Gives a new variable of type `ty`, which this step makes `value`.
    pub(super) fn add(&mut self, graph: &mut Graph, ty: TensorType, value: ValueId) -> ValueId {
        let (variable, own) = graph.add_variable(ty);
        self.tensors.push((variable, graph.add_operand(value)));
        own
    }
}
