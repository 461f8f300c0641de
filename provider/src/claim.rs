//! Decides which nodes of a graph we take.
//!
//! The importer is the judge. Each part is imported, and if that stops at a node, the node is left
//! to ONNX Runtime and the parts are cut again.

use std::collections::{BTreeMap, HashSet};

use kernym::client::onnx::{self, DimensionProto, ShapeProto};
use kernym::{Dimensions, Model};

use crate::api::Failure;
use crate::graph::{Graph, Node};
use crate::part::{Part, tensor_type};
use crate::stages;

/// Why each node is left, by its position.
pub type Reasons = BTreeMap<usize, String>;

/// The positions of the nodes of each part that imports, and why the others are left.
pub fn claim(graph: &mut Graph, dimensions: &Dimensions) -> (Vec<Vec<usize>>, Reasons) {
    let unassigned = graph.nodes.iter().enumerate().filter(|(_, node)| !node.is_assigned);
    let mut left: Reasons = unassigned
        .filter_map(|(position, node)| Some((position, objection(graph, node)?)))
        .collect();
    let mut accepted = HashSet::new();
    loop {
        let is_taken = |at: usize| !graph.nodes[at].is_assigned && !left.contains_key(&at);
        let parts = stages::parts(graph, is_taken);
        let refusal = parts.iter().find_map(|positions| {
            if !accepted.contains(positions) {
                match try_part(graph, positions, dimensions) {
                    Ok(model) => learn_shapes(graph, &model),
                    Err(reasons) => return Some(reasons),
                }
                accepted.insert(positions.clone());
            }
            None
        });
        match refusal {
            Some(reasons) => left.extend(reasons),
            None => return (parts, left),
        }
    }
}

/// The same `reason` for each of `positions`.
pub fn all_for(positions: &[usize], reason: &str) -> Reasons {
    positions.iter().map(|&position| (position, reason.into())).collect()
}

/// What rules a node out, whichever part it would be in.
fn objection(graph: &Graph, node: &Node) -> Option<String> {
    // The types of 4 and 2 bits. Only a constant can have one, since kernym unpacks it.
    const PACKED: [i32; 5] = [21, 22, 23, 25, 26];
    let unsupported_type = |name: &String| match graph.constants.get(name) {
        Some(it) if PACKED.contains(&it.data_type) && node.proto.op_type == "DequantizeLinear" => {
            None
        }
        Some(constant) => onnx::dtype(constant.data_type).err(),
        None => onnx::dtype(graph.types.get(name)?.elem_type).err(),
    };
    if node.problem.is_some() {
        node.problem.clone()
    } else if !onnx::has_operator(&node.proto) {
        Some("kernym lacks this operator".into())
    } else {
        node.reads().chain(node.writes()).find_map(unsupported_type).map(|error| error.to_string())
    }
}

/// Imports a part, or gives at least one of its nodes to leave.
fn try_part(graph: &Graph, positions: &[usize], dimensions: &Dimensions) -> Result<Model, Reasons> {
    let part = Part::new(graph, positions);
    let own = part.graph();
    let mut unusable = Reasons::new();
    for input in &own.input {
        let problem = match tensor_type(input) {
            Some(ty) if ty.shape.is_some() => continue,
            Some(_) => format!("the rank of its input `{}` is unknown", input.name),
            None => format!("its input `{}` is not a tensor", input.name),
        };
        let is_reader = |at: &&usize| graph.nodes[**at].reads().any(|name| *name == input.name);
        unusable.extend(positions.iter().filter(is_reader).map(|&at| (at, problem.clone())));
    }
    for output in own.output.iter().filter(|output| tensor_type(output).is_none()) {
        let problem = format!("its output `{}` is not a tensor", output.name);
        unusable.insert(graph.producers[&output.name], problem);
    }
    if !unusable.is_empty() {
        return Err(unusable);
    }
    let whole = |error: kernym::Error| all_for(positions, &Failure::from(error).message);
    kernym::catch_panic(|| part.import(dimensions)).map_err(whole)?.map_err(|error| {
        match onnx::refused_node(own, &error) {
            Some((index, reason)) => Reasons::from([(positions[index], reason)]),
            None => whole(error.into()),
        }
    })
}

/// Adds the ranks and the fixed lengths of a part's outputs to what ONNX Runtime inferred, which is
/// often less. Later parts are compiled for those.
fn learn_shapes(graph: &mut Graph, model: &Model) {
    let types = model.port_types().into_iter().skip(model.inputs().count());
    for (name, (_, lengths)) in model.outputs().zip(types) {
        let Some(ty) = graph.types.get_mut(name) else { continue };
        let known = ty.shape.take().filter(|shape| shape.dim.len() == lengths.len());
        let mut dim = known.map_or(vec![DimensionProto::default(); lengths.len()], |it| it.dim);
        for (dim, length) in dim.iter_mut().zip(lengths) {
            if let Ok(length) = length.parse() {
                *dim = DimensionProto { dim_value: Some(length), ..DimensionProto::default() };
            }
        }
        ty.shape = Some(ShapeProto { dim });
    }
}
