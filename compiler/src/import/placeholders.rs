//! Lets an input that only a branch reads break with the name of one of its dimensions.
//!
//! Optimum's merged decoders give the cross-attention cache the encoder's length, but get an empty one
//! in their first step. Each side of the branch still checks the sizes that its own nodes need.

use std::collections::{HashMap, HashSet};

use super::dimensions::{Axis, Declared, Dimensions};
use super::proto::{GraphProto, NodeProto};

/// New names for dimensions, by the position of the input and the axis.
pub(super) struct Placeholders(Vec<([usize; 2], String)>);

impl Placeholders {
    /// Finds the axes of such inputs whose arrays are shorter than the dimension is elsewhere.
    pub fn find(graph: &GraphProto, inputs: &[Declared], options: &Dimensions) -> Self {
        let mut axes = Vec::new();
        let mut longest: HashMap<_, _> = options.named.iter().map(|it| (&**it.0, *it.1)).collect();
        for (position, input) in inputs.iter().enumerate() {
            for (axis, name) in input.names() {
                let size = options.array_shape(input.name).and_then(|shape| shape.get(axis));
                let Some(&size) = size else { continue };
                longest.entry(name).and_modify(|it| *it = size.max(*it)).or_insert(size);
                axes.push(([position, axis], name, size));
            }
        }
        axes.retain(|&(_, name, size)| size < longest[name]);
        if !axes.is_empty() {
            let branched = read_only_by_branches(graph);
            axes.retain(|&([position, _], ..)| branched.contains(inputs[position].name));
        }
        Self(axes.into_iter().map(|(at, name, _)| (at, format!("{name}_2"))).collect())
    }

    pub fn rename<'a>(&'a self, mut inputs: Vec<Declared<'a>>) -> Vec<Declared<'a>> {
        for ([position, axis], name) in &self.0 {
            inputs[*position].sizes.as_mut().expect("its axis has a name")[*axis] =
                Axis::Named(name);
        }
        inputs
    }
}

fn read_only_by_branches(graph: &GraphProto) -> HashSet<&str> {
    let read = |by_branches: bool| -> HashSet<_> {
        let nodes = graph.node.iter().filter(|it| (it.op_type == "If") == by_branches);
        nodes.flat_map(NodeProto::reads).collect()
    };
    &read(true) - &read(false)
}
