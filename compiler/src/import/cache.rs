//! Makes a decoder write its key-value cache in place.
//!
//! A file takes a past and gives a longer present, which copies the whole cache at every step. Here
//! both become views of one input that has room for the whole capacity, and the new entries are
//! scattered into that. With TensorScatter, the file's own past has that room already.

use indexmap::IndexMap;
use kernym_format::DType;
use kernym_format::manifest::{CachePorts, CacheTensor, CacheWrites};

use super::CacheSettings;
use crate::dsl::{Expr, TensorType};
use crate::error::{Error, Result, refuse};
use crate::graph::{Graph, Origins, ValueId};
use crate::ops::{Class, Op, SliceAxis};
use crate::size::{MAX_DIM, Size};

/// An output that is an input with new entries.
struct Pair {
    ports: CacheTensor,
    past: ValueId,
    present: ValueId,
    writes: CacheWrites,
}

impl Pair {
    /// The number of new entries.
    fn added(&self, graph: &Graph) -> Size {
        let node = &graph[self.present];
        let new = node.inputs[usize::from(!matches!(node.op, Op::Append(_)))];
        graph[new].ty.shape[self.ports.axis]
    }
}

/// The inputs that are `required` must be among those that the cache holds.
pub(super) fn in_place(
    old: &Graph,
    settings: &CacheSettings,
    required: &[ValueId],
) -> Result<Graph> {
    if !(1..=MAX_DIM as usize).contains(&settings.capacity) {
        refuse!("a cache's capacity must be from 1 to {MAX_DIM}, not {}", settings.capacity);
    }
    // Some files give a cross-attention cache back unchanged, which would copy it at every step.
    let mut outputs = old.outputs.clone();
    outputs.retain(|_, output| !matches!(old[*output].op, Op::Input(_)));
    let pairs = pairs(old, &outputs, settings, required)?;
    let room = old[pairs[0].past].ty.shape[pairs[0].ports.axis].known();
    let room = room.filter(|_| !pairs[0].writes.is_appended()).unwrap_or(settings.capacity);
    let capacity = Size::of(room);
    let lengths = lengths(old, &pairs, capacity)?;
    for length in lengths.into_iter().rev() {
        if !length.at_most(capacity).map_err(|it| Error::from(it).within(CachePorts::LIMIT))? {
            refuse!("{length} positions are more than {}, {capacity}", CachePorts::LIMIT);
        }
    }

    let mut graph = Graph::default();
    (graph.sources, graph.removals) = (old.sources.clone(), old.removals.clone());
    for (name, &input) in &old.inputs {
        let mut ty = old[input].ty.clone();
        pairs
            .iter()
            .filter(|it| it.past == input)
            .for_each(|it| ty.shape[it.ports.axis] = capacity);
        graph.add_input(name, ty)?;
    }
    // Kernels take their sizes from the shapes of inputs.
    let ([past, present], added) = (lengths, pairs[0].added(old));
    graph.add_input("cache.past_length", TensorType::new(DType::Bool, &[past, Size::ZERO]))?;
    let shape = [present, Size::ZERO, added];
    graph.add_input("cache.present_length", TensorType::new(DType::Bool, &shape))?;

    let (mut values, mut written) = (Vec::<ValueId>::new(), vec![None; outputs.len()]);
    for value in old.values() {
        let node = &old[value];
        let operands: Vec<_> = node.inputs.iter().map(|input| values[input.0]).collect();
        let pair = pairs.iter().find(|it| it.past == value || it.present == value);
        let whole = match (&node.op, pair) {
            (Op::Input(position), _) => graph.inputs[*position],
            (Op::Constant(constant), _) => graph.add_constant(constant.clone()),
            (op, None) => graph.add(op.clone(), &operands, node.origins.clone())?,
            (_, Some(pair)) => {
                *written[pair.ports.output].insert(append(&mut graph, old, pair, &operands)?)
            }
        };
        let Some(pair) = pair.filter(|pair| pair.writes.is_appended()) else {
            values.push(whole);
            continue;
        };
        let mut view = |like: ValueId| {
            let axis = pair.ports.axis;
            let used = SliceAxis::along(&graph[whole].ty.shape, axis, 0, old[like].ty.shape[axis]);
            let origins = Origins { layer: node.origins.layer.clone(), sources: Vec::new() };
            graph.add(Op::Slice(used), &[whole], origins)
        };
        values.push(view(value)?);
        // A Concat leaves the past as it was, so later readers of that need no older version.
        if matches!(node.op, Op::Concat(_)) {
            values[pair.past.0] = view(pair.past)?;
        }
    }
    for ((name, output), written) in outputs.iter().zip(written) {
        graph.outputs.insert(name.clone(), written.unwrap_or(values[output.0]));
    }
    let name = |ports: &IndexMap<String, _>, at| ports.keys().nth(at).cloned();
    let names = |it: &Pair| name(&outputs, it.ports.output).zip(name(&old.inputs, it.ports.input));
    graph.updates = pairs.iter().filter_map(names).collect();
    graph.cache = Some(CachePorts {
        capacity: room,
        tensors: pairs.iter().map(|pair| pair.ports).collect(),
        past_length: old.inputs.len(),
        present_length: old.inputs.len() + 1,
        writes: pairs[0].writes,
    });
    Ok(graph)
}

fn pairs(
    graph: &Graph,
    outputs: &IndexMap<String, ValueId>,
    settings: &CacheSettings,
    required: &[ValueId],
) -> Result<Vec<Pair>> {
    let mut pairs: Vec<Pair> = Vec::new();
    for (output, &present) in outputs.values().enumerate() {
        let (past, axis, writes) = match (&graph[present].op, &graph[present].inputs[..]) {
            (&Op::Concat(axis @ 1..), &[past, _]) => (past, axis, CacheWrites::Appended),
            (Op::Append(_), &[_, _, past]) => (past, 2, CacheWrites::Appended),
            (&Op::UpdateCache { axis: axis @ 1.., circular }, &[past, ..]) => {
                (past, axis, if circular { CacheWrites::Circular } else { CacheWrites::Indexed })
            }
            _ => continue,
        };
        let Op::Input(input) = graph[past].op else { continue };
        let name = graph.inputs.keys().nth(input).expect("it is an input");
        if settings.may_hold(name) && pairs.iter().all(|pair| pair.past != past) {
            pairs.push(Pair { ports: CacheTensor { input, output, axis }, past, present, writes });
        }
    }
    let is_paired =
        |name: &&String| pairs.iter().any(|it| graph.inputs.get(*name) == Some(&it.past));
    let required = graph.inputs.iter().filter(|it| required.contains(it.1)).map(|it| it.0);
    if let Some(name) =
        settings.inputs.iter().flatten().chain(required).find(|name| !is_paired(name))
    {
        refuse!("`{name}` cannot be in the cache: it is not an input that some output extends");
    }
    if pairs.is_empty() {
        refuse!("the model has no cache: no output is an input with new entries after it");
    }
    Ok(pairs)
}

/// The cache's length before a run and after it.
fn lengths(graph: &Graph, pairs: &[Pair], capacity: Size) -> Result<[Size; 2]> {
    let are_equal =
        |a: Size, b: Size| a.equals(b).map_err(|it| Error::from(it).within("the cache"));
    let of = |pair: &Pair| {
        let length = |value: ValueId| graph[value].ty.shape[pair.ports.axis];
        if pair.writes.is_appended() {
            return Ok([pair.past, pair.present].map(length));
        }
        let room = length(pair.past);
        if !are_equal(room, capacity)? {
            refuse!("the cache's tensors have {room} and {capacity} positions; name those to keep");
        }
        Ok([Size::ZERO, pair.added(graph)])
    };
    let lengths = of(&pairs[0])?;
    for pair in pairs {
        if pair.writes != pairs[0].writes {
            refuse!("the cache's tensors are not all written in the same way; name those to keep");
        }
        let own = of(pair)?;
        if !(are_equal(own[0], lengths[0])? && are_equal(own[1], lengths[1])?) {
            refuse!("the cache's tensors grow as {lengths:?} and as {own:?}; name those to keep");
        }
    }
    Ok(lengths)
}

/// Adds the node that writes the new entries of `pair`. `operands` are those of its present.
///
/// A position that is out of range raises a fault, but kernels run on. So its entries go after those
/// that the cache holds, and the step that fails loses nothing.
fn append(graph: &mut Graph, old: &Graph, pair: &Pair, operands: &[ValueId]) -> Result<ValueId> {
    let (node, axis) = (&old[pair.present], pair.ports.axis);
    let own = if matches!(node.op, Op::Append(_)) { &operands[..2] } else { &operands[1..] };
    let operands = [&[graph.inputs[pair.ports.input]], own].concat();
    let op = Op::defined("append", Class::Ordered, &graph.types(&operands), |task, x| {
        let (capacity, added) = (x[0].shape()[axis], x[1].shape()[axis]);
        let what = "a position in the cache";
        Ok(task.scatter("append", &x[0], None, x[1].shape(), |i| {
            let mut target = i.to_vec();
            target[axis] = match (x.get(2).map(|given| given.at([&i[0]])), pair.writes) {
                (None, CacheWrites::Appended) => &i[axis] + old[pair.past].ty.shape[axis],
                (None, _) => i[axis].clone(),
                // An end that was out of range has become zero.
                (Some(end), CacheWrites::Appended) => {
                    let end = end.equals(0).select(Expr::from(node.ty.shape[axis]), &end);
                    (end + Expr::from(&i[axis] - added)).into_checked_index(capacity, what)
                }
                (Some(start), CacheWrites::Indexed) => {
                    let last = capacity - added;
                    let after = (Expr::from(last) - start).into_checked_index(last + 1, what);
                    &i[axis] + last - after
                }
                (Some(start), CacheWrites::Circular) => {
                    ((start % capacity).as_index(capacity, what) + &i[axis]) % capacity
                }
            };
            (target, x[1].at(i))
        }))
    })?;
    graph.add(op, &operands, node.origins.clone())
}
