//! Imports a graph's inputs, nodes and outputs in order.

use std::collections::HashMap;

use kernym_naming::Source;

use super::call::{Call, State};
use super::formula::{Formula, Symbols};
use super::schema::{Input, Node, Program, Tensor};
use super::{AtenGraph, operators};
use crate::dsl::TensorType;
use crate::error::{Result, refuse};
use crate::graph::{Build, Graph, Layer, Origins, Removal, SourceId, ValueId};
use crate::import::{
    Axis, Declared, Dimensions, Imported, InputTypes, Signature, import_with_sizes, whole_file,
};
use crate::size::same_shape;

/// Whether an error says which node it is about.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Places {
    Named,
    Omitted,
}

pub(super) fn import(graph: &AtenGraph, options: &Dimensions, places: Places) -> Result<Imported> {
    let program = &*graph.program;
    let declared: Vec<_> = program.inputs.iter().map(declare).collect();
    let mut signature = Signature::new(&declared, options)?;
    for (name, &[low, high]) in &program.dims {
        signature.limit(name, low..=high, "the sizes that PyTorch traced the graph for")?;
    }
    let no_symbols = Symbols::new();
    let weights = program.weights.iter().zip(&graph.weights);
    let weights = weights.map(|(weight, file)| whole_file(file, weight.ty(&no_symbols)?));
    let (weights, readers) = (weights.collect::<Result<Vec<_>>>()?, readers(program));

    import_with_sizes(&signature, options, &mut |types, _| {
        let mut state = State::new(program, symbols(program, types), &readers);
        add_inputs(&mut state)?;
        for (weight, constant) in program.weights.iter().zip(&weights) {
            state.values.insert(weight.value, state.graph.add_constant(constant.clone()));
        }
        add_sources(&mut state.graph, program);
        for node in &program.nodes {
            let source = &program.sources[node.source];
            add_node(&mut state, node).map_err(|error| match (places, &*source.layer) {
                (Places::Omitted, _) => error,
                (Places::Named, "") => error.within(format!("`{}`", source.op)),
                (Places::Named, layer) => error.within(format!("`{}` in {layer}", source.op)),
            })?;
        }
        for output in &program.outputs {
            let value = state.value(output.value)?;
            state.graph.outputs.insert(output.name.clone(), value);
            state.graph.updates.extend(output.updates.clone().map(|it| (output.name.clone(), it)));
        }
        Ok(state.graph.into())
    })
}

fn declare(Input { name, tensor }: &Input) -> Declared<'_> {
    let axes = tensor.shape.iter().map(|size| match size {
        Formula::Int(length) => Axis::Fixed(*length as usize),
        Formula::Dim { dim } => Axis::Named(dim),
        _ => Axis::Derived,
    });
    Declared { name, dtype: tensor.dtype, sizes: Some(axes.collect()) }
}

/// Reads each symbol's size from the axes that have it as their length.
fn symbols<'p>(program: &'p Program, types: &InputTypes) -> Symbols<'p> {
    let inputs = program.inputs.iter().zip(types.values());
    let axes = inputs.flat_map(|(input, ty)| input.tensor.shape.iter().zip(&ty.shape));
    let named = axes.filter_map(|(formula, &size)| match formula {
        Formula::Dim { dim } => Some((dim.as_str(), size)),
        _ => None,
    });
    named.collect()
}

/// For each value, the operators that read it. An output is read by the empty name.
fn readers(program: &Program) -> HashMap<usize, Vec<&str>> {
    let mut readers: HashMap<usize, Vec<&str>> = HashMap::new();
    for node in &program.nodes {
        for argument in node.arguments.values() {
            argument.for_each_value(&mut |value| readers.entry(value).or_default().push(&node.op));
        }
    }
    program.outputs.iter().for_each(|output| readers.entry(output.value).or_default().push(""));
    readers
}

fn add_inputs(state: &mut State) -> Result<()> {
    for Input { name, tensor } in &state.program.inputs {
        let value = state.graph.add_input(name, tensor.ty(&state.symbols)?)?;
        state.values.insert(tensor.value, value);
        if state.program.outputs.iter().any(|output| output.updates.as_ref() == Some(name)) {
            state.written.insert(value);
        }
    }
    Ok(())
}

fn add_sources(graph: &mut Graph, program: &Program) {
    for (index, source) in program.sources.iter().enumerate() {
        let added = Source {
            index,
            name: source.name.clone(),
            op: source.op.clone(),
            layer: source.layer.clone(),
            location: source.location.clone(),
        };
        graph.add_source_in(added, source.function.as_deref());
    }
}

fn add_node<'p>(state: &mut State<'p>, node: &'p Node) -> Result<()> {
    let Some(importer) = operators::find(&node.op) else {
        refuse!("kernym has no definition of `{}`", node.op);
    };
    let source = &state.program.sources[node.source];
    let layer = Layer { path: source.layer.clone(), call: source.call };
    let types = node.results.iter().map(|result| result.ty(&state.symbols));
    let results = types.collect::<Result<Vec<_>>>()?;
    let first_new = state.graph.values().len();
    let origins = Origins::new(layer, SourceId(node.source));
    let mut call = Call { state, node, results: results.clone(), origins };

    let values = if results.iter().all(|ty| ty.elements() == 0) {
        results.iter().map(|ty| call.full(0.0, ty)).collect::<Result<_>>()?
    } else {
        importer.import(&mut call)?
    };
    for ((result, ty), value) in node.results.iter().zip(&results).zip(values) {
        let value = conform(&mut call, value, ty)?;
        if call.graph().constant(value).is_some() {
            call.state.graph.remove(&call.origins.sources, Removal::Folded);
        } else if value.0 < first_new {
            call.unchanged(value);
        }
        call.state.values.insert(result.value, value);
    }
    Ok(())
}

/// Gives a result the type that PyTorch gave it. An operator may have computed in a wider type, or
/// have added axes of length one.
fn conform(call: &mut Call, mut value: ValueId, ty: &TensorType) -> Result<ValueId> {
    if call.rank(value) != ty.rank() {
        value = call.reshape(value, &ty.shape)?;
    }
    if !same_shape(&call.shape(value), &ty.shape)? {
        refuse!("its result would have the shape {:?}, and not {:?}", call.shape(value), ty.shape);
    }
    call.cast(value, ty.dtype)
}

impl Tensor {
    fn ty(&self, symbols: &Symbols) -> Result<TensorType> {
        let shape = self.shape.iter().map(|size| size.size(symbols));
        let ty = TensorType { dtype: self.dtype, shape: shape.collect::<Result<_>>()? };
        ty.check().map(|()| ty)
    }
}
