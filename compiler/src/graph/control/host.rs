//! Adds the steps that give dimensions their values.
//!
//! A shape that depends on data becomes a constant of dimensions that the run finds. The host reads
//! the integers that it is computed from, and the arithmetic after those is done in formulas. So
//! all the shapes that follow from one number are known to be related.

use std::collections::{BTreeSet, HashMap};

use indexmap::IndexMap;
use kernym_format::manifest::{DRAWN_BITS, size_of_element};
use kernym_format::{DType, Tensor};

use super::{Assignment, Step};
use crate::constant::Constant;
use crate::error::{Result, refuse};
use crate::graph::{Graph, Origins, ValueId};
use crate::ops::{Class, Function, Op};
use crate::size::{FoundDims, MAX_DIM, Size, Wanted, fixed_shape};

/// The most integers that arithmetic is followed on. A shape has no more, and each needs a dimension.
const MAX_FOLLOWED: usize = 16;

/// What one attempt at an import has asked of the host.
pub(crate) struct Host<'a> {
    /// There are none if the graph may have no steps.
    found: Option<&'a mut FoundDims>,
    /// The values that the user gave for inputs.
    pub given: &'a IndexMap<String, Tensor>,
    /// The node or the line that is being imported.
    pub place: String,
    pub has_read: bool,
    /// Each value that it reads, as a constant of the dimensions that it gives.
    read_values: HashMap<ValueId, Constant>,
    /// The random numbers of the current branch or loop body, once an operator has needed them.
    pub(super) drawn: Option<[Size; 2]>,
    random_operators: u64,
}

type Leaf<'l, 'a> = dyn FnMut(&mut Host<'a>, &mut Graph, ValueId) -> Result<Constant> + 'l;

impl<'a> Host<'a> {
    pub fn new(found: Option<&'a mut FoundDims>, given: &'a IndexMap<String, Tensor>) -> Self {
        let (place, has_read, read_values, drawn, random_operators) = Default::default();
        Self { found, given, place, has_read, read_values, drawn, random_operators }
    }

    pub fn may_steer(&self) -> bool {
        self.found.is_some()
    }

    /// The integers of a short list.
    pub fn sizes(
        &mut self,
        graph: &mut Graph,
        mut value: ValueId,
        origins: &Origins,
    ) -> Result<Vec<Size>> {
        if graph[value].ty.dtype.is_float() && graph.constant(value).is_none() {
            value = graph.add(
                Op::Elementwise(Function::Cast(DType::I64)),
                &[value],
                origins.clone(),
            )?;
        }
        let constant = self.fold(graph, value, Graph::is_arithmetic, &mut Self::find)?;
        if !self.may_steer() {
            return constant.sizes();
        }
        let formulas = constant.formulas()?;
        if formulas.iter().all(Option::is_some) {
            return Ok(formulas.into_iter().flatten().collect());
        }
        // Formulas cannot follow all that exporters do in floats, so a kernel computes the rest.
        let (ty, value) = (constant.ty().clone(), graph.add_constant(constant));
        let op = Op::defined("size", Class::Indexing, &[&ty], |task, x| {
            Ok(task.map("size", &ty.shape, |i| x[0].at(i).cast(DType::I64)))
        })?;
        let computed = graph.add(op.in_every_run(), &[value], origins.clone())?;
        self.read(graph, computed, formulas, ("an argument", -MAX_DIM))
    }

    /// Has the host read the first element of `value`, which is never negative.
    pub fn count(&mut self, graph: &mut Graph, value: ValueId) -> Result<Size> {
        if let Some(constant) = graph.constant(value).filter(|it| !it.is_open()) {
            return Ok(constant.sizes()?[0]);
        }
        Ok(self.read(graph, value, vec![None], ("the count", 0))?[0])
    }

    /// Gives each of `sizes` a dimension of its own. They must never be negative. A long formula is
    /// then worked out once by the host, and the prover need not look into it.
    pub fn named(&mut self, graph: &mut Graph, sizes: &[Size]) -> Result<Vec<Size>> {
        let found = self.lengths("a size", sizes.len())?;
        let sizes = found.iter().zip(sizes).map(|(to, &size)| (to.0, size)).collect();
        graph.add_step(Step::Assign(Assignment { sizes, tensors: Vec::new() }));
        Ok(found.into_iter().map(|it| it.1).collect())
    }

    /// Random numbers that differ in each run and in each round of a loop, and a number that no
    /// other operator gets.
    pub fn drawn(&mut self, graph: &mut Graph) -> Result<([Size; 2], u64)> {
        self.random_operators += 1;
        if let Some(drawn) = self.drawn {
            return Ok((drawn, self.random_operators));
        }
        let found = self.take(vec![self.wanted("a random number", 0, (1 << DRAWN_BITS) - 1); 2])?;
        graph.add_step(Step::Draw { sizes: found.iter().map(|it| it.0).collect() });
        Ok((*self.drawn.insert([found[0].1, found[1].1]), self.random_operators))
    }

    /// `value`, and what it is computed from through the operators that are `followed`.
    pub fn needed(
        &self,
        graph: &Graph,
        value: ValueId,
        followed: fn(&Graph, ValueId) -> bool,
    ) -> BTreeSet<ValueId> {
        let (mut needed, mut stack) = (BTreeSet::new(), vec![value]);
        while let Some(value) = stack.pop() {
            if needed.insert(value)
                && !self.read_values.contains_key(&value)
                && followed(graph, value)
            {
                stack.extend(&graph[value].inputs);
            }
        }
        needed
    }

    /// Computes `value` through the operators that are `followed`, and takes any other from `leaf`.
    pub fn fold(
        &mut self,
        graph: &mut Graph,
        value: ValueId,
        followed: fn(&Graph, ValueId) -> bool,
        leaf: &mut Leaf<'_, 'a>,
    ) -> Result<Constant> {
        let mut known = HashMap::<ValueId, Constant>::new();
        for value in self.needed(graph, value, followed) {
            let node = &graph[value];
            let constant = match graph.constant(value).or(self.read_values.get(&value)) {
                Some(constant) => constant.clone(),
                None if node.op.is_leaf() || node.op.varies() || !followed(graph, value) => {
                    leaf(self, graph, value)?
                }
                None => {
                    node.op.compute(node.inputs.iter().map(|it| known[it].clone()).collect())?
                }
            };
            known.insert(value, constant);
        }
        Ok(known[&value].clone())
    }

    /// `what` a dimension is to the node that is being imported.
    pub(super) fn wanted(&self, what: &str, low: i64, high: i64) -> Wanted {
        Wanted { origin: format!("{what} of {}", self.place), low, high, given: None }
    }

    pub(super) fn take(&mut self, wanted: Vec<Wanted>) -> Result<Vec<(usize, Size)>> {
        Ok(self.found()?.take(wanted)?)
    }

    pub(super) fn lengths(&mut self, what: &str, count: usize) -> Result<Vec<(usize, Size)>> {
        self.take(vec![self.wanted(what, 0, MAX_DIM); count])
    }

    pub fn found(&mut self) -> Result<&mut FoundDims> {
        match &mut self.found {
            Some(found) => Ok(found),
            None => refuse!(
                "it has a size that depends on data, a loop or random numbers, which neither a model with a cache in place nor a part of another runtime's graph can have"
            ),
        }
    }

    fn find(&mut self, graph: &mut Graph, value: ValueId) -> Result<Constant> {
        let ty = graph[value].ty.clone();
        let (count, low) = (
            fixed_shape(&ty.shape)?.iter().product(),
            if ty.dtype.is_signed() { -MAX_DIM } else { 0 },
        );
        let constant = Constant::from_sizes(
            &ty,
            self.read(graph, value, vec![None; count], ("an argument", low))?,
        );
        self.read_values.insert(value, constant.clone());
        Ok(constant)
    }

    /// Fills the gaps in `sizes` with the elements of `value` at those positions.
    fn read(
        &mut self,
        graph: &mut Graph,
        value: ValueId,
        sizes: Vec<Option<Size>>,
        (what, low): (&str, i64),
    ) -> Result<Vec<Size>> {
        let high = if graph[value].ty.dtype == DType::Bool { 1 } else { MAX_DIM };
        let input = graph.inputs.iter().find(|it| *it.1 == value);
        let given =
            input.and_then(|(name, _)| self.given.get(name)).filter(|it| !it.dtype().is_float());
        let wanted = |position: usize| {
            let element = given.and_then(|it| {
                Some((it.bytes().chunks(it.dtype().size()).nth(position)?, it.dtype()))
            });
            let given = element
                .map(|it| size_of_element(it.0, it.1))
                .filter(|it| (low..=high).contains(it));
            Wanted { given, ..self.wanted(what, low, high) }
        };
        let wanted = (0..sizes.len()).filter(|&it| sizes[it].is_none()).map(wanted).collect();
        self.has_read = true;
        let mut found = self.take(wanted)?.into_iter();
        let fill = |size: Option<Size>| {
            size.map(|it| (None, it)).or_else(|| found.next().map(|it| (Some(it.0), it.1)))
        };
        let (targets, sizes) = sizes.into_iter().filter_map(fill).unzip();
        let operand = graph.add_operand(value);
        graph.add_step(Step::Read { operand, sizes: targets });
        Ok(sizes)
    }
}

impl Graph {
    /// Whether formulas can follow how `value` is computed from its operands.
    pub fn is_arithmetic(&self, value: ValueId) -> bool {
        let node = &self[value];
        let is_short = |&value: &ValueId| {
            let ty = &self[value].ty;
            fixed_shape(&ty.shape).is_ok()
                && ty.elements().is_at_most(MAX_FOLLOWED)
                && !ty.dtype.is_float()
        };
        let picks = matches!(node.inputs[..], [_, indices] if self.constant(indices).is_some());
        let is_simple = match node.op.class() {
            Class::View | Class::Elementwise => true,
            Class::Indexing => picks || matches!(node.op, Op::Concat(_)),
            _ => matches!(node.op, Op::Reduce(_)),
        };
        is_simple && !node.op.varies() && node.inputs.iter().chain([&value]).all(is_short)
    }
}
