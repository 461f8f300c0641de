//! Adds a loop.
//!
//! ```text
//!        state = initial values
//! test:  unless there is another round, jump to end
//!        the body's own values = state
//!        (the body)
//!        append what it collects; state = its results; jump to test
//! end:   results = state
//! ```
//!
//! The state's sizes are neither the body's nor the results', so that what those assume is not asked
//! of a loop that makes no round, or of one that has not ended.

use kernym_format::DType;

use super::{Assignment, Host, Region, Step};
use crate::constant::Constant;
use crate::dsl::TensorType;
use crate::error::{Result, refuse};
use crate::graph::{Graph, ValueId};
use crate::size::{MAX_DIM, Question, Size};

pub(crate) struct Loop {
    /// Tells it from the model's other loops, in every attempt at the import.
    pub site: usize,
    /// The most rounds, if there is a limit.
    pub limit: Option<Size>,
    /// Whether it makes a first round. With none, it makes all of them.
    pub condition: Option<Size>,
    pub carried: Vec<ValueId>,
}

/// A loop whose body is being built.
pub(crate) struct Round {
    pub region: Region,
    /// Its number, counted from 0, as a constant of the body's.
    pub number: ValueId,
    /// The body's own carried values.
    pub carried: Vec<ValueId>,
    looped: Loop,
    state: State,
    /// The position of the step before the test.
    start: usize,
}

/// How a loop puts together a value of each round.
#[derive(Clone, Copy)]
pub(crate) enum Collect {
    /// Along a new first axis.
    Stack(ValueId),
    /// Along its own first axis, whose length may differ from round to round.
    Join(ValueId),
}

/// What a loop keeps from one round to the next.
struct State {
    /// Gives the state its values before the first round, and after each.
    initial: Assignment,
    next: Assignment,
    /// The dimensions of how many rounds it has made, and of whether it goes on.
    rounds: (usize, Size),
    goes_on: (usize, Size),
    /// Each carried value and axis whose length changes, with its dimension.
    varying: Vec<([usize; 2], usize)>,
    /// What becomes the loop's results. Some sizes of their types are the state's `sizes`.
    values: Vec<ValueId>,
    sizes: Vec<Size>,
}

impl Loop {
    /// Starts the body, which also uses these `values`.
    pub fn enter(
        self,
        host: &mut Host,
        graph: &mut Graph,
        values: impl IntoIterator<Item = ValueId>,
    ) -> Result<Round> {
        // The last number is left out, so that a loop with no limit ends in an error and not silently.
        let counters = host.take(vec![
            host.wanted("the round", 0, MAX_DIM - 1),
            host.wanted("the condition", 0, 1),
        ])?;
        let (rounds, goes_on) = (counters[0], counters[1]);
        let learned = host.found()?.learned.iter().filter(|it| it[0] == self.site);
        let axes: Vec<_> = learned.map(|&[_, value, axis]| [value, axis]).collect();
        let wanted = |[value, axis]: &[usize; 2]| {
            host.wanted(&format!("axis {axis} of carried value {value}"), 0, MAX_DIM)
        };
        let lengths = host.take(axes.iter().map(wanted).collect())?;

        let mut types: Vec<_> = self.carried.iter().map(|&it| graph[it].ty.clone()).collect();
        let mut sizes =
            vec![(rounds.0, Size::ZERO), (goes_on.0, self.condition.unwrap_or(Size::ONE))];
        for (&[value, axis], &(to, size)) in axes.iter().zip(&lengths) {
            sizes.push((to, std::mem::replace(&mut types[value].shape[axis], size)));
        }
        let mut initial = Assignment { sizes, tensors: Vec::new() };
        let carried: Vec<_> = types
            .into_iter()
            .zip(&self.carried)
            .map(|(ty, &it)| initial.add(graph, ty, it))
            .collect();
        let [start, _test] = [(); 2].map(|()| graph.add_step(Step::Jump { to: 0 }));
        let number = graph
            .add_constant(Constant::from_sizes(&TensorType::scalar(DType::I64), vec![rounds.1]));
        let region =
            Region::enter(host, graph, [number].into_iter().chain(carried.clone()).chain(values))?;
        Ok(Round {
            number: region.inside(number),
            carried: carried.iter().map(|&it| region.inside(it)).collect(),
            region,
            looped: self,
            start,
            state: State {
                initial,
                next: Assignment::default(),
                rounds,
                goes_on,
                varying: axes.into_iter().zip(lengths.iter().map(|it| it.0)).collect(),
                values: carried,
                sizes: lengths.iter().map(|it| it.1).chain([rounds.1]).collect(),
            },
        })
    }
}

impl Round {
    /// Ends the body. It gives the `condition` for another round, the `next` of each carried value,
    /// and values to collect. The loop gives the last of each carried value, and then the collections.
    pub fn leave(
        mut self,
        host: &mut Host,
        graph: &mut Graph,
        condition: Size,
        next: &[ValueId],
        collected: &[Collect],
    ) -> Result<Vec<ValueId>> {
        self.region.leave(host);
        let ((round, rounds), (flag, goes_on)) = (self.state.rounds, self.state.goes_on);
        self.state.next.sizes = vec![(round, rounds + 1), (flag, condition)];
        self.carry(host, graph, next)?;
        collected.iter().try_for_each(|&it| self.collect(host, graph, it))?;

        let (State { initial, next, values, mut sizes, .. }, test) = (self.state, self.start + 1);
        graph.add_step(Step::Assign(next));
        let to = graph.add_step(Step::Jump { to: test }) + 1;
        let condition = self.looped.limit.map_or(goes_on, |limit| goes_on.min(limit - rounds));
        graph.control.steps[test] = Step::JumpUnless { condition, to };
        graph.control.steps[self.start] = Step::Assign(initial);

        sizes.retain(|size| values.iter().any(|&it| graph[it].ty.shape.contains(size)));
        let found = host.lengths("the length of a result", sizes.len())?;
        let own =
            |size: &Size| sizes.iter().position(|it| it == size).map_or(*size, |at| found[at].1);
        let mut last = Assignment {
            sizes: found.iter().map(|it| it.0).zip(sizes.clone()).collect(),
            tensors: Vec::new(),
        };
        let result = |value: ValueId| {
            let ty = &graph[value].ty;
            let ty = TensorType { dtype: ty.dtype, shape: ty.shape.iter().map(own).collect() };
            last.add(graph, ty, value)
        };
        let results = values.into_iter().map(result).collect();
        graph.add_step(Step::Assign(last));
        Ok(results)
    }

    /// Makes the body's `results` the next state. If one has changed along an axis that was taken to
    /// stay as it is, the import starts again.
    fn carry(&mut self, host: &mut Host, graph: &mut Graph, results: &[ValueId]) -> Result<()> {
        let (State { initial, next, varying, .. }, learned) =
            (&mut self.state, &mut host.found()?.learned);
        let known = learned.len();
        for (position, (&carried, &result)) in self.carried.iter().zip(results).enumerate() {
            let (old, new) = (&graph[carried].ty, &graph[result].ty);
            if (old.dtype, old.rank()) != (new.dtype, new.rank()) {
                refuse!("a round makes {new} of the carried value {old}");
            }
            let changed = (0..old.rank()).filter(|&axis| old.shape[axis] != new.shape[axis]);
            learned.extend(changed.map(|axis| [self.looped.site, position, axis]));
            next.tensors.push((initial.tensors[position].0, graph.add_operand(result)));
        }
        next.sizes.extend(
            varying.iter().map(|&([value, axis], to)| (to, graph[results[value]].ty.shape[axis])),
        );
        if learned.len() > known { Err(Question::Again.into()) } else { Ok(()) }
    }

    /// Adds to the state what the rounds so far have collected.
    fn collect(&mut self, host: &mut Host, graph: &mut Graph, how: Collect) -> Result<()> {
        let (Collect::Stack(value) | Collect::Join(value)) = how;
        let (Loop { limit, condition, .. }, state) = (&self.looped, &mut self.state);
        let (TensorType { dtype, shape: mut own }, rounds) =
            (graph[value].ty.clone(), state.rounds.1);
        let mut shape = vec![match how {
            Collect::Stack(_) => {
                limit.filter(|_| condition.is_none()).map_or(rounds, |it| it.max(0))
            }
            Collect::Join(_) => {
                let (to, total) = host.lengths("the length of a concatenated result", 1)?[0];
                state.initial.sizes.push((to, Size::ZERO));
                state.next.sizes.push((to, total + own.remove(0)));
                state.sizes.push(total);
                total
            }
        }];
        for size in own {
            if let Some(outer) =
                self.region.outside(size).filter(|it| it.last_found() < rounds.last_found())
            {
                shape.push(outer);
                continue;
            }
            let wanted = [
                ("a length of a stacked result", MAX_DIM),
                ("the change from round to round in the shape of a stacked result", 0),
            ];
            let found = host.take(wanted.map(|it| host.wanted(it.0, 0, it.1)).into())?;
            let ((to, latest), (change, _)) = (found[0], found[1]);
            state.initial.sizes.push((to, Size::ZERO));
            state.next.sizes.extend([(to, size), (change, (size - latest) * rounds.min(1))]);
            state.sizes.push(latest);
            shape.push(latest);
        }
        let empty = graph.add_constant(Constant::from_scalars(&TensorType::new(dtype, &[0]), []));
        state.values.push(state.initial.add(graph, TensorType { dtype, shape }, empty));
        let (variable, operand) = (graph.variables.len() - 1, graph.add_operand(value));
        graph.add_step(Step::Append { variable, operand });
        Ok(())
    }
}
