//! Adds a branch: a test, the side that is taken if it passes, and the other side.

use indexmap::IndexSet;

use super::{Assignment, Host, Region, Step};
use crate::dsl::TensorType;
use crate::error::{Result, refuse};
use crate::graph::{Graph, SourceId, ValueId};
use crate::size::Size;

/// Each of its two sides is [entered](Self::enter), built and [left](Self::leave). Then they are
/// [joined](Self::join).
pub(crate) struct Branch {
    condition: Size,
    /// For each side, the position of the jump before it, and its first source.
    starts: Vec<(usize, usize)>,
    sides: Vec<Side>,
}

struct Side {
    region: Region,
    results: Vec<ValueId>,
    /// The position of its last step, which is to assign the branch's results.
    last: usize,
}

impl Branch {
    /// The first side is taken if `condition` is positive.
    pub fn new(condition: Size) -> Self {
        Self { condition, starts: Vec::new(), sides: Vec::new() }
    }

    /// Starts the next side, which uses these `values`.
    pub fn enter(
        &mut self,
        host: &mut Host,
        graph: &mut Graph,
        values: impl IntoIterator<Item = ValueId>,
    ) -> Result<Region> {
        self.starts.push((graph.add_step(Step::Jump { to: 0 }), graph.sources.len()));
        Region::enter(host, graph, values)
    }

    pub fn leave(
        &mut self,
        host: &mut Host,
        graph: &mut Graph,
        region: Region,
        results: Vec<ValueId>,
    ) {
        region.leave(host);
        let side = self.sides.len();
        for source in self.starts[side].1..graph.sources.len() {
            graph.sides.entry(SourceId(source)).or_insert(["then", "else"][side]);
        }
        self.sides.push(Side {
            region,
            results,
            last: graph.add_step(Step::Assign(Assignment::default())),
        });
    }

    fn pairs(&self) -> impl Iterator<Item = [ValueId; 2]> {
        self.sides[0].results.iter().zip(&self.sides[1].results).map(|(&a, &b)| [a, b])
    }

    pub fn has_equal_ranks(&self, graph: &Graph) -> bool {
        self.pairs().all(|[a, b]| graph[a].ty.rank() == graph[b].ty.rank())
    }

    /// Gives the branch's results. An axis that the sides differ on gets a dimension of its own.
    pub fn join(self, host: &mut Host, graph: &mut Graph) -> Result<Vec<ValueId>> {
        // Each axis of each result: the size that the sides agree on, or else both sizes.
        let mut shapes: Vec<Vec<Result<Size, [Size; 2]>>> = Vec::new();
        for pair in self.pairs() {
            let [a, b] = pair.map(|it| &graph[it].ty);
            if (a.dtype, a.rank()) != (b.dtype, b.rank()) {
                refuse!("one side gives {a}, and the other {b}");
            }
            let common = |(&a, &b): (&Size, &Size)| {
                let other = self.sides[1].region.outside(b);
                self.sides[0].region.outside(a).filter(|&it| other == Some(it)).ok_or([a, b])
            };
            shapes.push(a.shape.iter().zip(&b.shape).map(common).collect());
        }
        let differing: IndexSet<_> = shapes.iter().flatten().filter_map(|it| it.err()).collect();
        let found = host.lengths("the length of a result", differing.len())?;
        let [mut then, mut otherwise] = [0, 1].map(|side| {
            let sizes =
                found.iter().zip(&differing).map(|(to, sizes)| (to.0, sizes[side])).collect();
            Assignment { sizes, tensors: Vec::new() }
        });
        let mut results = Vec::new();
        for ([a, b], shape) in self.pairs().zip(shapes) {
            let own = |sizes| found[differing.get_index_of(&sizes).expect("it was listed")].1;
            let ty = TensorType {
                dtype: graph[a].ty.dtype,
                shape: shape.into_iter().map(|it| it.unwrap_or_else(own)).collect(),
            };
            results.push(then.add(graph, ty, a));
            otherwise.tensors.push((graph.variables.len() - 1, graph.add_operand(b)));
        }
        let (steps, [test, skip]) =
            (&mut graph.control.steps, [0, 1].map(|side| self.starts[side].0));
        steps[test] = Step::JumpUnless { condition: self.condition, to: skip + 1 };
        steps[skip] = Step::Jump { to: steps.len() };
        (steps[self.sides[0].last], steps[self.sides[1].last]) =
            (Step::Assign(then), Step::Assign(otherwise));
        Ok(results)
    }
}
