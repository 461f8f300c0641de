//! Imports a model's nodes in order. It inlines functions, and a branch that is known to be taken.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use indexmap::IndexMap;
use kernym_naming::Source;

use super::attributes::{Attributes, required};
use super::node::CompiledIn;
use super::node::{Builder, Node, Value};
use super::operators::{self, Control, Importer};
use super::placeholders::Placeholders;
use super::proto::{FunctionProto, GraphProto, ModelProto, NodeProto, OpsetProto, is_standard};
use super::scopes::{self, Scope};
use super::sequence_uses::SequenceUses;
use super::tensors::TensorReader;
use super::{Declared, Dimensions, Imported, InputTypes, ModelFile, Note, Signature};
use super::{import_with_sizes, layers, order};
use crate::constant::Constant;
use crate::error::{Error, Result, refuse};
use crate::graph::{Build, Graph, Host, Layer, Origins, Removal, SourceId, ValueId};
use crate::size::same_shape;

/// How deeply functions and branches may nest.
const MAX_NESTING: usize = 32;
/// How many nodes a model may expand to. Functions that call each other twice grow exponentially.
const MAX_NODES: usize = 1 << 20;

/// A model's functions, by domain, name and overload.
type Functions<'m> = HashMap<(&'m str, &'m str, &'m str), &'m FunctionProto>;

pub(super) struct Walker<'m> {
    pub builder: Builder<'m>,
    functions: &'m Functions<'m>,
    nodes_left: usize,
    nesting: usize,
}

/// A node that has subgraphs.
pub(super) struct Owner<'a, 'm> {
    pub proto: &'m NodeProto,
    pub attributes: &'a Attributes<'m>,
    pub inputs: Vec<Option<ValueId>>,
    /// A loop's sequences, by their positions among its carried values.
    pub sequences: Vec<(usize, Value)>,
    pub origins: Origins,
}

/// The scope of the main graph, or of one call of a function.
pub(super) struct Frame<'m> {
    /// `None` for an optional input that the call skipped.
    pub values: HashMap<&'m str, Option<Value>>,
    call: Attributes<'m>,
    pub opset: i64,
}

pub(super) fn import_model(
    model: &ModelProto,
    file: Arc<ModelFile>,
    options: &Dimensions,
) -> Result<Imported> {
    let main = required(model.graph.as_ref(), "graph")?;
    let functions = model.functions.iter().map(|f| ((&*f.domain, &*f.name, &*f.overload), f));
    let functions = functions.collect();
    refuse_unsupported(main, &functions)?;
    let opset = required(standard_opset(&model.opset_import), "opset_import")?;

    // An input with an initializer is a constant, unless the user feeds it.
    let stored: HashSet<_> = main.initializer.iter().map(|tensor| &tensor.name).collect();
    let is_fed = |name| !stored.contains(name) || options.inputs.contains_key(name);
    let inputs = main.input.iter().filter(|input| is_fed(&input.name)).map(Declared::new);
    let inputs = inputs.collect::<Result<Vec<_>>>()?;
    let placeholders = Placeholders::find(main, &inputs, options);
    let signature = Signature::new(&placeholders.rename(inputs), options)?;

    let mut tensors = TensorReader::new(file);
    let (main, sequence_uses) = (MainGraph::new(main, &mut tensors)?, SequenceUses::of(model));
    let mut import = |compiled_in, has_read: &mut bool| {
        import_with_sizes(&signature, options, &mut |types, found| {
            let may_steer = options.cache.is_none() && !options.is_hosted;
            let builder = Builder {
                dequantised: Default::default(),
                graph: Graph::default(),
                tensors: &mut tensors,
                bound: IndexMap::new(),
                compiled_in,
                cache: options.cache.as_ref(),
                assumed_cached: Vec::new(),
                sequence_uses: &sequence_uses,
                host: Host::new(may_steer.then_some(found), &options.inputs),
            };
            let mut walker =
                Walker { builder, functions: &functions, nodes_left: MAX_NODES, nesting: 0 };
            let walked = walker.main_graph(&main, types, opset);
            *has_read |= walker.builder.host.has_read;
            walked.and_then(|()| finish(walker.builder, options))
        })
    };
    let compiled_in = if options.open { CompiledIn::Nothing } else { CompiledIn::Settings };
    let mut has_read = false;
    let imported = match import(compiled_in, &mut has_read) {
        // What cannot wait for a run may still be compiled for the values that the user gave.
        Err(error @ Error::Invalid(_)) if has_read && !options.inputs.is_empty() => {
            import(CompiledIn::Everything, &mut has_read).map_err(|_| error)
        }
        imported => imported,
    }?;
    Ok(Imported { files: tensors.into_files(), ..imported })
}

fn finish(
    Builder { mut graph, bound, assumed_cached, .. }: Builder,
    options: &Dimensions,
) -> Result<Imported> {
    if let Some(settings) = &options.cache {
        graph = super::cache::in_place(&graph, settings, &assumed_cached)?;
    }
    let notes = bound.keys().map(|name| Note::ValuesCompiledIn { input: name.clone() }).collect();
    Ok(Imported { notes, bound_inputs: bound, ..graph.into() })
}

/// What is the same in every attempt to import the main graph.
struct MainGraph<'m> {
    proto: &'m GraphProto,
    initializers: Vec<Constant>,
    order: Vec<usize>,
    sources: Vec<(Source, Layer)>,
}

impl<'m> MainGraph<'m> {
    fn new(proto: &'m GraphProto, tensors: &mut TensorReader) -> Result<Self> {
        let initializers = read_initializers(proto, tensors)?;
        if proto.output.is_empty() {
            refuse!("the graph has no outputs");
        }
        let order = order::topological(&proto.node)?;
        let sources = sources_of(proto, &order, 0, None);
        Ok(Self { proto, initializers, order, sources })
    }
}

/// Each node of `graph` as a source, numbered from `first`, with its layer.
pub(super) fn sources_of(
    graph: &GraphProto,
    order: &[usize],
    first: usize,
    owner: Option<&Layer>,
) -> Vec<(Source, Layer)> {
    let source = |(index, (node, layer)): (usize, (&NodeProto, Layer))| {
        let (name, op, location) =
            (node.name.clone(), node.op_type.clone(), scopes::location(node));
        (Source { index, name, op, layer: layer.path.clone(), location }, layer)
    };
    (first..).zip(graph.node.iter().zip(layers::assign(graph, order, owner))).map(source).collect()
}

pub(super) fn read_initializers(
    graph: &GraphProto,
    tensors: &mut TensorReader,
) -> Result<Vec<Constant>> {
    if !graph.sparse_initializer.is_empty() {
        refuse!("sparse initializers are not supported");
    }
    let all = graph.initializer.iter();
    all.map(|it| tensors.read(it).map_err(|error| error.within(format!("tensor `{}`", it.name))))
        .collect()
}

fn standard_opset(opsets: &[OpsetProto]) -> Option<i64> {
    opsets.iter().find(|opset| is_standard(&opset.domain)).map(|opset| opset.version)
}

fn callee<'m>(functions: &Functions<'m>, node: &'m NodeProto) -> Option<&'m FunctionProto> {
    functions.get(&(&*node.domain, &*node.op_type, &*node.overload)).copied()
}

/// Lists every operator that has no importer, so that the user learns of them all at once.
fn refuse_unsupported<'m>(main: &'m GraphProto, functions: &Functions<'m>) -> Result<()> {
    let mut unsupported: IndexMap<String, (usize, &NodeProto)> = IndexMap::new();
    let mut entered = HashSet::new();
    let mut bodies = vec![&main.node];
    while let Some(body) = bodies.pop() {
        for node in body {
            bodies.extend(node.subgraphs().map(|graph| &graph.node));
            if let Some(function) = callee(functions, node) {
                bodies.extend(entered.insert(&raw const *function).then_some(&function.node));
            } else if operators::find(node).is_none() {
                let domain = if is_standard(&node.domain) { "" } else { &node.domain };
                let name = [domain, &node.op_type].join(if domain.is_empty() { "" } else { "." });
                unsupported.entry(name).or_insert((0, node)).0 += 1;
            }
        }
    }
    let entry = |(op, (count, first)): (&String, &(usize, &NodeProto))| match (count, &*first.name)
    {
        (1, "") => op.clone(),
        (1, name) => format!("{op} (node `{name}`)"),
        (_, "") => format!("{op} ({count} nodes)"),
        (_, name) => format!("{op} ({count} nodes, the first `{name}`)"),
    };
    let entries: Vec<_> = unsupported.iter().map(entry).collect();
    if entries.is_empty() {
        Ok(())
    } else {
        refuse!("unsupported operators: {}", entries.join(", "))
    }
}

impl<'m> Walker<'m> {
    pub fn initializers(
        &mut self,
        graph: &'m GraphProto,
        constants: &[Constant],
        frame: &mut Frame<'m>,
    ) {
        for (proto, constant) in graph.initializer.iter().zip(constants) {
            let value = self.builder.graph.add_constant(constant.clone());
            frame.values.insert(&proto.name, Some(Value::Tensor(value)));
        }
    }

    fn main_graph(
        &mut self,
        main: &MainGraph<'m>,
        types: &'m InputTypes,
        opset: i64,
    ) -> Result<()> {
        let frame = &mut Frame { values: HashMap::new(), call: Attributes::default(), opset };
        let mut fed = Vec::new();
        for (name, ty) in types {
            let input = self.builder.graph.add_input(name, ty.clone())?;
            fed.push((name.as_str(), Some(Value::Tensor(input))));
        }
        self.initializers(main.proto, &main.initializers, frame);
        frame.values.extend(fed);
        for ((source, _), node) in main.sources.iter().zip(&main.proto.node) {
            self.builder.graph.add_source_in(source.clone(), scopes::function(node));
        }
        let origins =
            |position: usize| Origins::new(main.sources[position].1.clone(), SourceId(position));
        self.nodes(&main.proto.node, &main.order, frame, &origins)?;
        for output in &main.proto.output {
            let Value::Tensor(value) = frame.output(&output.name)? else {
                refuse!("output `{}` is a sequence; only tensors can be outputs", output.name);
            };
            self.builder.graph.outputs.insert(output.name.clone(), value);
        }
        Ok(())
    }

    fn nodes(
        &mut self,
        nodes: &'m [NodeProto],
        order: &[usize],
        frame: &mut Frame<'m>,
        origins: &dyn Fn(usize) -> Origins,
    ) -> Result<()> {
        for &position in order {
            let node = &nodes[position];
            self.builder.host.place = node.describe(position);
            let results = self.node(node, frame, origins(position));
            let defined = results.and_then(|results| frame.define(&node.output, &results));
            defined.map_err(|error| error.within(node.describe(position)))?;
        }
        Ok(())
    }

    /// Imports the body of a function or a branch in place of the node that contains it.
    pub fn nested(
        &mut self,
        nodes: &'m [NodeProto],
        frame: &mut Frame<'m>,
        origins: &dyn Fn(usize) -> Origins,
    ) -> Result<()> {
        if self.nesting == MAX_NESTING {
            refuse!("functions and branches nest more than {MAX_NESTING} deep");
        }
        self.nesting += 1;
        self.nodes(nodes, &order::topological(nodes)?, frame, origins)?;
        self.nesting -= 1;
        Ok(())
    }

    /// Applies `graph`, which takes one tensor and gives another of the same type, to `value`.
    fn modify(
        &mut self,
        value: ValueId,
        graph: &'m GraphProto,
        frame: &mut Frame<'m>,
        origins: &Origins,
    ) -> Result<ValueId> {
        let ([input], [output]) = (&graph.input[..], &graph.output[..]) else {
            refuse!("it must have one input and one output");
        };
        let outer = frame.values.clone();
        graph.definitions().for_each(|name| drop(frame.values.remove(name)));
        let constants = read_initializers(graph, self.builder.tensors)?;
        self.initializers(graph, &constants, frame);
        frame.values.insert(&input.name, Some(Value::Tensor(value)));
        self.nested(&graph.node, frame, &|_| origins.clone())?;
        let (result, built) = (frame.output(&output.name)?, &self.builder.graph);
        frame.values = outer;
        let ty = &built[value].ty;
        match result {
            Value::Tensor(result)
                if built[result].ty.dtype == ty.dtype
                    && same_shape(&built[result].ty.shape, &ty.shape)? =>
            {
                Ok(result)
            }
            _ => refuse!("its output must be {ty}, as its input is"),
        }
    }

    fn node(
        &mut self,
        proto: &'m NodeProto,
        frame: &mut Frame<'m>,
        origins: Origins,
    ) -> Result<Vec<Value>> {
        let Some(nodes_left) = self.nodes_left.checked_sub(1) else {
            refuse!("the model expands to more than {MAX_NODES} nodes");
        };
        self.nodes_left = nodes_left;
        let values = proto.input.iter().map(|name| frame.input(name));
        let mut values = values.collect::<Result<Vec<_>>>()?;
        let attributes = Attributes::new(&proto.attribute, &frame.call);
        if let Some(function) = callee(self.functions, proto) {
            return self.call(function, values, attributes, frame.opset, origins);
        }
        let importer = required(operators::find(proto), &proto.op_type)?;
        let takes_sequence = matches!(importer, Importer::OfSequence(_));
        let sequence = values.first_mut().filter(|_| takes_sequence).and_then(Option::take);
        let mut sequences = Vec::new();
        if matches!(importer, Importer::Control(Control::Loop)) {
            for (position, value) in values.iter_mut().skip(2).enumerate() {
                let sequence = value.take_if(|it| !matches!(it, Value::Tensor(_)));
                sequences.extend(sequence.map(|it| (position, it)));
            }
        }
        let tensor = |(value, name)| match value {
            Some(Value::Tensor(tensor)) => Ok(Some(tensor)),
            Some(_) => refuse!("its input `{name}` is a sequence, not a tensor"),
            None => Ok(None),
        };
        let inputs = values.into_iter().zip(&proto.input).map(tensor).collect::<Result<_>>()?;
        let (builder, outputs, opset) = (&mut self.builder, &proto.output[..], frame.opset);
        let mut node = Node { builder, attributes, inputs, outputs, opset, origins };
        operators::check_opset(&proto.op_type, opset)?;
        operators::admit_narrow(&mut node, &proto.op_type)?;
        let one = |tensor| vec![Value::Tensor(tensor)];
        let results = match importer {
            Importer::Function(function) => one(node.apply(function, &node.operands()?)?),
            Importer::Formula(word, formula) => {
                one(node.map(word, [node.input(0)?], |[x]| formula(x))?)
            }
            Importer::One(import) => one(import(&mut node)?),
            Importer::Many(import) => import(&mut node)?.into_iter().map(Value::Tensor).collect(),
            Importer::Steps(steps) => {
                let mut value = node.input(0)?;
                for &(step, modifier) in steps {
                    value = step(&mut node, value)?;
                    let Some(name) = modifier else { continue };
                    let Some(graph) = node.attributes.graph(name)? else { continue };
                    let Node { attributes, inputs, origins, .. } = node;
                    value = (self.modify(value, graph, frame, &origins))
                        .map_err(|error| error.within(format!("`{name}`")))?;
                    let builder = &mut self.builder;
                    node = Node { builder, attributes, inputs, outputs, opset, origins };
                }
                one(value)
            }
            Importer::ToSequence(import) => vec![import(&mut node)?],
            Importer::OfSequence(import) => match sequence {
                Some(Value::Tensor(_)) | None => refuse!("its first input is not a sequence"),
                Some(sequence) => vec![import(&mut node, &sequence)?],
            },
            Importer::Control(kind) => {
                let import = match kind {
                    Control::If => Self::branch,
                    Control::Loop => Self::repeat,
                    Control::Scan => Self::scan,
                };
                let Node { attributes, inputs, origins, .. } = node;
                let results = import(
                    self,
                    &Owner { proto, attributes: &attributes, inputs, sequences, origins },
                    frame,
                )?;
                return attributes.refuse_unread().map(|()| results);
            }
        };
        node.attributes.refuse_unread()?;
        Ok(results)
    }

    fn call(
        &mut self,
        function: &'m FunctionProto,
        mut arguments: Vec<Option<Value>>,
        attributes: Attributes<'m>,
        opset: i64,
        origins: Origins,
    ) -> Result<Vec<Value>> {
        if arguments.len() > function.input.len() {
            refuse!("the function takes {} inputs, not {}", function.input.len(), arguments.len());
        }
        arguments.resize(function.input.len(), None);
        let mut frame = Frame {
            values: function.input.iter().map(String::as_str).zip(arguments).collect(),
            call: attributes.with_defaults(&function.attribute_proto),
            opset: standard_opset(&function.opset_import).unwrap_or(opset),
        };
        if function.node.is_empty() {
            self.builder.graph.remove(&origins.sources, Removal::Identity);
        }
        self.nested(&function.node, &mut frame, &|_| origins.clone())?;
        function.output.iter().map(|name| frame.output(name)).collect()
    }

    /// Imports the side of a branch that is known to be taken.
    pub fn inline(
        &mut self,
        graph: &'m GraphProto,
        frame: &mut Frame<'m>,
        origins: Origins,
    ) -> Result<Vec<Value>> {
        self.builder.graph.remove(&origins.sources, Removal::Folded);
        // The branch's own names shadow the outer ones until it ends.
        let shadowed: Vec<_> =
            graph.definitions().map(|name| (name, frame.values.remove(name))).collect();
        let constants = read_initializers(graph, self.builder.tensors)?;
        self.initializers(graph, &constants, frame);
        self.nested(&graph.node, frame, &|position| match Scope::of(&graph.node[position]) {
            Some(scope) => Origins { layer: Layer::new(scope.into_path()), ..origins.clone() },
            None => origins.clone(),
        })?;
        let results = graph.output.iter().map(|output| frame.output(&output.name)).collect();
        for (name, outer) in shadowed {
            frame.values.remove(name);
            frame.values.extend(outer.map(|outer| (name, outer)));
        }
        results
    }
}

impl<'m> Frame<'m> {
    pub fn input(&self, name: &str) -> Result<Option<Value>> {
        match self.values.get(name) {
            _ if name.is_empty() => Ok(None),
            Some(value) => Ok(value.clone()),
            None => refuse!("nothing defines its input `{name}`"),
        }
    }

    pub fn output(&self, name: &str) -> Result<Value> {
        match self.values.get(name) {
            Some(Some(value)) => Ok(value.clone()),
            _ => refuse!("nothing defines the output `{name}`"),
        }
    }

    fn define(&mut self, names: &'m [String], results: &[Value]) -> Result<()> {
        for (position, name) in names.iter().enumerate().filter(|(_, name)| !name.is_empty()) {
            let Some(result) = results.get(position) else {
                refuse!("its output {position}, `{name}`, is not supported");
            };
            if self.values.insert(name, Some(result.clone())).is_some() {
                refuse!("its output `{name}` is already defined");
            }
        }
        Ok(())
    }
}
