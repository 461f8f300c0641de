//! Writes every open size of a plan as steps of arithmetic that the runtime can evaluate.

use std::collections::HashMap;

use indexmap::{IndexMap, IndexSet};
use kernym_format::manifest::{Condition, Formula, Open, OpenBody, OpenDim, OpenKernel, SizeId};

use super::steps::{describe_found, describe_steps};
use crate::dsl::{Atom, MAX_ELEMENTS, TensorType};
use crate::plan::Plan;
use crate::schedule::{Kernel, Launch, Lowered, Selection};
use crate::size::{Factor, Polynomial, Size};

/// Equal steps are kept once.
#[derive(Default)]
struct Formulas {
    /// For each dimension that a run finds, its number.
    found: Vec<Option<usize>>,
    steps: IndexSet<Formula>,
    known: HashMap<Size, SizeId>,
}

pub(super) fn describe_open(
    plan: &Plan,
    lowered: &[Lowered],
    [inputs, outputs]: [Vec<&TensorType>; 2],
) -> Open {
    let (model, control) = (plan.model, &plan.tasks.graph.control);
    let found = model.open_dims.dims.iter().map(|dim| dim.found).collect();
    let mut formulas = Formulas { found, ..Formulas::default() };
    let dims =
        model.open_dims.dims.iter().zip(&model.dim_axes).map(|(dim, &(input, axis))| OpenDim {
            name: dim.name.clone(),
            low: dim.low as usize,
            high: dim.high as usize,
            input,
            axis,
        });
    let conditions =
        model.conditions.iter().chain(&control.conditions).cloned().chain(limits(plan));
    Open {
        dims: dims.collect(),
        conditions: conditions
            .map(|(size, message)| Condition { size: formulas.size(size), message })
            .collect(),
        assumptions: model.assumptions(),
        named: model.dims.iter().map(|(name, &size)| (name.clone(), formulas.size(size))).collect(),
        inputs: formulas.shapes(inputs),
        outputs: formulas.shapes(outputs),
        buffers: plan.scheduled.buffers.iter().map(|buffer| formulas.size(buffer.bytes)).collect(),
        kernels: plan
            .scheduled
            .kernels
            .iter()
            .map(|it| formulas.kernel(plan, it, lowered))
            .collect(),
        found: describe_found(control, &mut |size| formulas.size(size)),
        steps: describe_steps(plan, &mut |size| formulas.size(size)),
        formulas: formulas.steps.into_iter().collect(),
    }
}

/// The limits that kernels' 32-bit indices set. For fixed sizes, they are checked on import.
fn limits(plan: &Plan) -> IndexMap<Size, String> {
    let (graph, mut limits) = (&plan.tasks.graph, IndexMap::new());
    let mut limit = |size: Size, message: &dyn Fn() -> String| {
        if size.is_open() && !size.is_at_most(MAX_ELEMENTS) {
            limits.entry(Size::of(MAX_ELEMENTS) - size).or_insert_with(message);
        }
    };
    let tasks = || plan.tasks.tasks.node_weights().map(|fused| &fused.task);
    let inputs = graph.inputs.values().map(|&input| &graph[input].ty);
    for ty in inputs.chain(tasks().flat_map(|task| &task.tensors).map(|tensor| &tensor.ty)) {
        limit(ty.elements(), &|| {
            format!("a tensor of {ty} must have at most {MAX_ELEMENTS} elements")
        });
    }
    for part in tasks().flat_map(|task| task.parts()) {
        if let Some(terms) = part.as_reduce().map(|reduce| reduce.terms()) {
            limit(terms, &|| {
                format!("a reduction of {terms} terms must have at most {MAX_ELEMENTS}")
            });
        }
        part.kind().for_each_atom(&mut |atom| {
            if let Atom::Div(dividend, _) | Atom::Mod(dividend, _) = atom {
                let high = dividend.range().1;
                limit(high + 1, &|| {
                    format!("an index that goes up to {high} must stay below {MAX_ELEMENTS}")
                });
            }
        });
    }
    limits
}

impl Formulas {
    fn kernel(&mut self, plan: &Plan, kernel: &Kernel, lowered: &[Lowered]) -> OpenKernel {
        let body = |&body: &usize| {
            let Lowered { function, launch, sizes, faults } = &lowered[body];
            let (count, scratch_bytes) = match *launch {
                Launch::Cpu { units, scratch_bytes } => (units, Some(scratch_bytes)),
                Launch::Cuda { blocks, .. } => (blocks, None),
            };
            OpenBody {
                body,
                schedule: plan.scheduled.bodies[body].to_string(),
                launch: function.launch,
                count: self.size(count),
                scratch_bytes: scratch_bytes.map(|bytes| self.size(bytes)),
                sizes: sizes.iter().map(|&size| self.size(size)).collect(),
                faults: faults.clone(),
            }
        };
        OpenKernel {
            bodies: kernel.bodies.iter().map(body).collect(),
            selection: self.selection(&kernel.selection),
            reads: self.shapes(&kernel.work.reads),
            writes: self.shapes(&kernel.work.writes),
            flops: self.size(kernel.work.flops),
            bytes: self.size(kernel.work.bytes),
        }
    }

    fn shapes<'t>(&mut self, types: impl IntoIterator<Item = &'t TensorType>) -> Vec<Vec<SizeId>> {
        types.into_iter().map(|ty| ty.shape.iter().map(|&size| self.size(size)).collect()).collect()
    }

    fn selection(&mut self, selection: &Selection) -> SizeId {
        let (size, cases) = match selection {
            Selection::Body(body) => return self.size(Size::of(*body)),
            Selection::By { size, cases } => (self.size(*size), cases),
        };
        let ((_, last), others) = cases.split_last().expect("there is a case");
        others.iter().rfold(self.selection(last), |otherwise, (limit, then)| {
            let (limit, then) = (self.size(Size::of(*limit)), self.selection(then));
            self.step(Formula::IfAtMost(size, limit, then, otherwise))
        })
    }

    fn size(&mut self, size: Size) -> SizeId {
        if let Some(&known) = self.known.get(&size) {
            return known;
        }
        let id = self.polynomial(&size.polynomial());
        *self.known.entry(size).or_insert(id)
    }

    fn polynomial(&mut self, polynomial: &Polynomial) -> SizeId {
        let mut terms = Vec::new();
        for (monomial, coefficient) in polynomial.terms() {
            let mut factors: Vec<_> = monomial.factors().iter().map(|it| self.factor(it)).collect();
            if *coefficient != 1 || factors.is_empty() {
                factors.push(self.step(Formula::Number(*coefficient)));
            }
            terms.extend(factors.into_iter().reduce(|a, b| self.step(Formula::Mul(a, b))));
        }
        let sum = terms.into_iter().reduce(|a, b| self.step(Formula::Add(a, b)));
        sum.unwrap_or_else(|| self.step(Formula::Number(0)))
    }

    fn factor(&mut self, factor: &Factor) -> SizeId {
        let formula = match factor {
            Factor::Dim(dim) => self.found[*dim].map_or(Formula::Dim(*dim), Formula::Found),
            Factor::Div(a, b) => Formula::Div(self.polynomial(a), self.polynomial(b)),
            Factor::Min(a, b) => Formula::Min(self.polynomial(a), self.polynomial(b)),
            Factor::Max(a, b) => Formula::Max(self.polynomial(a), self.polynomial(b)),
        };
        self.step(formula)
    }

    fn step(&mut self, formula: Formula) -> SizeId {
        SizeId(self.steps.insert_full(formula).0)
    }
}
