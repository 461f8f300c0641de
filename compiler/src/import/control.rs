//! ONNX's If, Loop and Scan. See [`crate::graph::Control`] for what they become.

use std::{mem, ptr};

use kernym_format::DType;

use super::attributes::required;
use super::node::{Builder, Value, axis, single};
use super::operators::sequence;
use super::proto::GraphProto;
use super::walk::{Frame, Owner, Walker, read_initializers, sources_of};
use super::{order, scopes};
use crate::constant::Constant;
use crate::dsl::TensorType;
use crate::error::{Result, refuse};
use crate::graph::{Branch, Collect, Graph, Loop, Origins, Region, Removal, Round, ValueId};
use crate::ops::{Op, SliceAxis};
use crate::size::{MAX_DIM, Question, Size};

/// A sequence that a loop carries.
struct CarriedSequence<'n> {
    /// Its position among the carried values.
    at: usize,
    initial: &'n Value,
    /// What each round appends, if anything.
    part: Option<Collect>,
    /// The axis along which its readers concatenate it. Otherwise its parts are stacked.
    along: Option<usize>,
}

impl CarriedSequence<'_> {
    /// Its value after the loop, given the `parts` that were collected.
    fn with(&self, graph: &mut Graph, parts: Option<ValueId>, origins: &Origins) -> Result<Value> {
        match (parts, self.along) {
            (Some(rows), Some(along)) => {
                let part = sequence::moved(graph, rows, [0, along], origins)?;
                sequence::joined(graph, self.initial, (along, part), origins)
            }
            (Some(stack), None) => sequence::extended(graph, self.initial, stack, origins),
            (None, _) => Ok(self.initial.clone()),
        }
    }
}

impl<'m> Owner<'_, 'm> {
    fn site(&self) -> usize {
        ptr::from_ref(self.proto).addr()
    }

    fn graph(&self, name: &str) -> Result<&'m GraphProto> {
        required(self.attributes.graph(name)?, name)
    }

    fn operands(&self) -> Result<Vec<ValueId>> {
        self.inputs.iter().map(|&input| required(input, "an input")).collect()
    }
}

impl<'m> Walker<'m> {
    /// Only the side that is taken is imported, unless the condition depends on data.
    pub(super) fn branch(
        &mut self,
        node: &Owner<'_, 'm>,
        frame: &mut Frame<'m>,
    ) -> Result<Vec<Value>> {
        let sides = [node.graph("then_branch")?, node.graph("else_branch")?];
        let (condition, assumed) = (required(self.number(node, 0)?, "cond")?, [node.site(), 0, 0]);
        if !condition.is_found() || self.builder.host.found()?.learned.contains(&assumed) {
            return self.inline(
                sides[usize::from(condition.equals(0)?)],
                frame,
                node.origins.clone(),
            );
        }
        let (mut branch, mut forms) = (Branch::new(condition), Vec::new());
        for body in sides {
            let Builder { graph, host, .. } = &mut self.builder;
            let region = branch.enter(host, graph, captured(body, frame)?)?;
            let results = self.body(node, body, (&region, &[]), frame)?;
            let Builder { graph, host, .. } = &mut self.builder;
            branch.leave(host, graph, region, results.iter().flat_map(Value::tensors).collect());
            forms.push(results);
        }
        if forms[0].len() != forms[1].len()
            || !forms[0].iter().zip(&forms[1]).all(|(a, b)| a.has_form_of(b))
        {
            refuse!(
                "its sides differ in the number of their results, or in the length of a sequence"
            );
        }
        let Builder { graph, host, .. } = &mut self.builder;
        // Exporters write a squeeze like this. Ranks are fixed, so one side has to be assumed.
        if !branch.has_equal_ranks(graph) {
            host.found()?.learned.insert(assumed);
            return Err(Question::Again.into());
        }
        let mut results = branch.join(host, graph)?.into_iter();
        Ok(forms[0]
            .iter()
            .map(|form| form.map(|_| results.next().expect("one for each tensor")))
            .collect())
    }

    pub(super) fn repeat(
        &mut self,
        node: &Owner<'_, 'm>,
        frame: &mut Frame<'m>,
    ) -> Result<Vec<Value>> {
        let (limit, body) =
            (self.number(node, 0)?.filter(|it| !it.is_at_least(MAX_DIM)), node.graph("body")?);
        let condition = Some(self.number(node, 1)?.unwrap_or(Size::ONE));
        let is_tensor = |at: &usize| node.sequences.iter().all(|it| it.0 != *at);
        let count = node.inputs.len().saturating_sub(2);
        let carried =
            (0..count).filter(is_tensor).map(|at| required(node.inputs[2 + at], "an input"));
        let looped =
            Loop { site: node.site(), limit, condition, carried: carried.collect::<Result<_>>()? };
        let Builder { graph, host, .. } = &mut self.builder;
        let round = looped.enter(host, graph, captured(body, frame)?)?;
        let goes_on = graph
            .add_constant(Constant::from_sizes(&TensorType::scalar(DType::Bool), vec![Size::ONE]));
        let mut inputs = tensors(&[&[round.number, goes_on], &round.carried[..]].concat());
        for &(at, _) in &node.sequences {
            inputs.insert(2 + at, Value::Appended([node.site(), at], None));
        }
        let mut results = self.round(node, (&round, &inputs), 1, frame)?;
        let sequences = self.take_sequences(node, &mut results)?;
        let mut results = only_tensors(results)?;
        let condition = single(&self.builder.sizes(results.remove(0), &node.origins)?, 0)?;
        let Builder { graph, host, .. } = &mut self.builder;
        let (next, stacked) = results.split_at(round.carried.len());
        let collected = stacked.iter().copied().map(Collect::Stack);
        let collected = Vec::from_iter(collected.chain(sequences.iter().filter_map(|it| it.part)));
        let mut finals = round.leave(host, graph, condition, next, &collected)?;
        let mut parts = finals.split_off(results.len()).into_iter();
        let mut results = tensors(&finals);
        for sequence in sequences {
            let parts = sequence.part.and_then(|_| parts.next());
            results.insert(sequence.at, sequence.with(graph, parts, &node.origins)?);
        }
        Ok(results)
    }

    /// Removes a loop's sequences from the `results` of its body.
    fn take_sequences<'n>(
        &mut self,
        node: &'n Owner<'_, 'm>,
        results: &mut Vec<Value>,
    ) -> Result<Vec<CarriedSequence<'n>>> {
        let Builder { graph, sequence_uses, .. } = &mut self.builder;
        let take = |(number, (at, initial)): (usize, &'n (usize, Value))| {
            let tensor = match results.remove(1 + at - number) {
                Value::Appended(own, tensor) if own == [node.site(), *at] => tensor,
                _ => refuse!(
                    "its body can change a sequence that it carries only by appending to it"
                ),
            };
            let along = node.proto.output.get(*at).and_then(|it| sequence_uses.joining_axis(it));
            let along = along.zip(tensor).and_then(|(it, x)| axis(it, graph[x].ty.rank()).ok());
            let part = match (tensor, along) {
                (Some(tensor), Some(along)) => {
                    Some(Collect::Join(sequence::moved(graph, tensor, [along, 0], &node.origins)?))
                }
                _ => tensor.map(Collect::Stack),
            };
            Ok(CarriedSequence { at: *at, initial, part, along })
        };
        node.sequences.iter().enumerate().map(take).collect()
    }

    pub(super) fn scan(
        &mut self,
        node: &Owner<'_, 'm>,
        frame: &mut Frame<'m>,
    ) -> Result<Vec<Value>> {
        if frame.opset < 9 {
            refuse!("opset 8's form, with a batch axis, is not supported");
        }
        let (mut carried, count) = (
            node.operands()?,
            required(node.attributes.int("num_scan_inputs")?, "num_scan_inputs")?,
        );
        if !(1..=carried.len() as i64).contains(&count) {
            refuse!("it cannot scan {count} of its {} inputs", carried.len());
        }
        // The axis that a tensor is scanned or stacked along, and whether that is backwards.
        let way = |kind: &str, position: usize, rank: usize| -> Result<(usize, bool)> {
            let [along, direction] = ["axes", "directions"]
                .map(|list| node.attributes.ints(&format!("scan_{kind}_{list}")));
            let [along, direction] = [along?, direction?]
                .map(|list| list.and_then(|it| it.get(position)).map_or(0, |it| *it));
            Ok((axis(along, rank)?, direction != 0))
        };
        node.attributes.ignore(&["scan_output_axes", "scan_output_directions"]);
        let (scanned, Builder { graph, host, .. }) =
            (carried.split_off(carried.len() - count as usize), &mut self.builder);
        let (mut ways, mut limit) = (Vec::new(), None);
        for (position, &value) in scanned.iter().enumerate() {
            let shape = &graph[value].ty.shape;
            ways.push(way("input", position, shape.len())?);
            if !limit.get_or_insert(shape[ways[position].0]).equals(shape[ways[position].0])? {
                refuse!("the tensors that it scans differ in length");
            }
        }
        let used = captured(node.graph("body")?, frame)?.into_iter().chain(scanned.clone());
        let round =
            Loop { site: node.site(), limit, condition: None, carried }.enter(host, graph, used)?;
        let mut inputs = round.carried.clone();
        for (&value, way) in scanned.iter().zip(ways) {
            inputs.push(slice(
                graph,
                [round.region.inside(value), round.number],
                way,
                &node.origins,
            )?);
        }
        let (results, states) =
            (self.round(node, (&round, &tensors(&inputs)), 0, frame)?, round.carried.len());
        let results = only_tensors(results)?;
        let Builder { graph, host, .. } = &mut self.builder;
        let stacked = Vec::from_iter(results[states..].iter().copied().map(Collect::Stack));
        let mut results = round.leave(host, graph, Size::ONE, &results[..states], &stacked)?;
        for (position, stack) in results[states..].iter_mut().enumerate() {
            *stack = arrange(
                graph,
                *stack,
                way("output", position, graph[*stack].ty.rank())?,
                &node.origins,
            )?;
        }
        Ok(results.into_iter().map(Value::Tensor).collect())
    }

    /// An optional input of one integer or boolean.
    fn number(&mut self, node: &Owner, position: usize) -> Result<Option<Size>> {
        let input = node.inputs.get(position).copied().flatten();
        input.map(|it| single(&self.builder.sizes(it, &node.origins)?, position)).transpose()
    }

    /// Imports a loop's body. It must give its `first` results, and then each carried value.
    fn round(
        &mut self,
        node: &Owner<'_, 'm>,
        (round, inputs): (&Round, &[Value]),
        first: usize,
        frame: &mut Frame<'m>,
    ) -> Result<Vec<Value>> {
        let (results, least) = (
            self.body(node, node.graph("body")?, (&round.region, inputs), frame)?,
            first + round.carried.len() + node.sequences.len(),
        );
        if results.len() < least {
            refuse!("its body must give at least {least} results, not {}", results.len());
        }
        Ok(results)
    }

    /// Imports the nodes of a body that has been entered, and gives its outputs. `inputs` are the
    /// region's own values.
    fn body(
        &mut self,
        node: &Owner,
        body: &'m GraphProto,
        (region, inputs): (&Region, &[Value]),
        frame: &mut Frame<'m>,
    ) -> Result<Vec<Value>> {
        if inputs.len() != body.input.len() {
            refuse!("its body takes {} inputs, but is given {}", body.input.len(), inputs.len());
        }
        let captured =
            |name| Ok((name, frame.input(name)?.map(|value| value.map(|it| region.inside(it)))));
        let own = body.captures().map(captured).collect::<Result<_>>()?;
        let (outer, constants) =
            (mem::replace(&mut frame.values, own), read_initializers(body, self.builder.tensors)?);
        self.initializers(body, &constants, frame);
        let names = body.input.iter().map(|input| input.name.as_str());
        frame.values.extend(names.zip(inputs.iter().cloned().map(Some)));

        let (graph, order) = (&mut self.builder.graph, order::topological(&body.node)?);
        graph.remove(&node.origins.sources, Removal::Control);
        let sources =
            sources_of(body, &order, graph.sources.len(), Some(&node.origins.layer)).into_iter();
        let origins: Vec<_> = sources
            .zip(&body.node)
            .map(|((source, layer), node)| {
                Origins::new(layer, graph.add_source_in(source, scopes::function(node)))
            })
            .collect();
        self.nested(&body.node, frame, &|position| origins[position].clone())
            .map_err(|it| region.passed_on(it))?;
        let results = body.output.iter().map(|output| frame.output(&output.name)).collect();
        frame.values = outer;
        results
    }
}

fn tensors(values: &[ValueId]) -> Vec<Value> {
    values.iter().copied().map(Value::Tensor).collect()
}

fn only_tensors(results: Vec<Value>) -> Result<Vec<ValueId>> {
    let tensor = |result: Value| match result {
        Value::Tensor(tensor) => Ok(tensor),
        _ => refuse!("its body gives a sequence in place of a tensor"),
    };
    results.into_iter().map(tensor).collect()
}

/// The tensors that `body` takes from `frame`.
fn captured<'m>(body: &'m GraphProto, frame: &Frame<'m>) -> Result<Vec<ValueId>> {
    let values = body.captures().map(|name| frame.input(name)).collect::<Result<Vec<_>>>()?;
    Ok(values.iter().flatten().flat_map(Value::tensors).collect())
}

/// The part of `value` that the round with this `number` gets.
fn slice(
    graph: &mut Graph,
    [value, number]: [ValueId; 2],
    (axis, is_reversed): (usize, bool),
    origins: &Origins,
) -> Result<ValueId> {
    let (mut shape, number) = (
        graph[value].ty.shape.clone(),
        graph.constant(number).expect("it is a formula").sizes()?[0],
    );
    // No round is past the last, but the prover does not know the loop's limit.
    let number = number.min(shape[axis] - 1);
    let position = if is_reversed { shape[axis] - 1 - number } else { number };
    let slice = graph.add(
        Op::Slice(SliceAxis::along(&shape, axis, position, 1)),
        &[value],
        origins.clone(),
    )?;
    shape.remove(axis);
    graph.add(Op::Reshape(shape), &[slice], origins.clone())
}

/// Moves a stack's first axis to `axis`.
fn arrange(
    graph: &mut Graph,
    mut stack: ValueId,
    (axis, is_reversed): (usize, bool),
    origins: &Origins,
) -> Result<ValueId> {
    let shape = graph[stack].ty.shape.clone();
    if is_reversed {
        let mut axes = SliceAxis::along(&shape, 0, shape[0] - 1, shape[0]);
        axes[0].step = -1;
        stack = graph.add(Op::Slice(axes), &[stack], origins.clone())?;
    }
    sequence::moved(graph, stack, [0, axis], origins)
}
