//! Joins the small tasks that lead up to attention on a cache that is written in place.
//!
//! A decoder's step rotates its queries, rotates its keys into the cache, and copies its values there.
//! These are independent, and each takes far less time than a launch. So they become one task with
//! several results.

use super::dataflow::Dataflow;
use super::partition::{Group, Partition};
use crate::graph::ValueId;
use crate::ops::Class;

/// The groups of each task, in an order that the tasks can run in. Most tasks have one.
pub(super) fn tasks<'a>(flow: &Dataflow, partition: &'a Partition) -> Vec<Vec<&'a Group>> {
    let attentions = flow.graph.values().filter(|&value| flow.graph[value].op.is_attention());
    let joined: Vec<_> =
        attentions.filter_map(|attention| parts(flow, partition, attention)).collect();
    let is_joined = |group: &Group| joined.iter().flatten().any(|part| part.result == group.result);
    let alone = partition.groups().iter().filter(|group| !is_joined(group));
    let mut tasks: Vec<_> = alone.map(|group| vec![group]).collect();
    tasks.extend(joined);
    tasks.sort_by_key(|groups| groups.iter().map(|group| group.result).max());
    tasks
}

/// The groups that compute the queries, keys and values of `attention`, and that nothing else reads.
/// They are joined only if one of them writes a cache.
fn parts<'a>(
    flow: &Dataflow,
    partition: &'a Partition,
    attention: ValueId,
) -> Option<Vec<&'a Group>> {
    let graph = flow.graph;
    let writes_cache = |group: &Group| {
        let is_update = |(name, value): (&String, &ValueId)| {
            *value == group.result && graph.updates.iter().any(|(output, _)| output == name)
        };
        flow.class(group.result) == Class::Ordered
            && graph.outputs.keys().zip(flow.outputs).any(is_update)
    };
    let mut parts: Vec<&Group> = Vec::new();
    for value in graph[attention].inputs[..3].iter().flat_map(|&input| flow.behind_views(input)) {
        let Some(group) = partition.group_of(value) else { continue };
        let is_small = group.anchor.is_none() || writes_cache(group);
        let is_new = parts.iter().all(|part| part.result != value);
        if is_small && is_new && flow.consumers(value).iter().all(|&reader| reader == attention) {
            parts.push(group);
        }
    }
    parts.iter().any(|group| writes_cache(group)).then_some(parts)
}
