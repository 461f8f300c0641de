//! One session's provider, which is offered the model's graphs.

use std::ffi::c_char;
use std::sync::{Mutex, OnceLock};

use kernym::client::{CompileError, on_new_threads};
use kernym::{Dimensions, Symbol};
use ort_sys::{OrtGraph, OrtNode, OrtRunOptions, OrtStatusPtr};

use crate::abi::{ComputeTable, FusionOptions, GraphSupport, ProviderTable, VERSION};
use crate::api::{
    Failure, Log, NAME, Result, array, check, failure, guard, invalid, list, plugin_api, release,
};
use crate::cancel;
use crate::claim::{all_for, claim};
use crate::compute::FusedNode;
use crate::graph::{Graph, names};
use crate::layers::{self, FileNodes};
use crate::options::Options;
use crate::part::Part;
use crate::program::{Program, lock};
use crate::report::Report;

/// ONNX Runtime sees only the table.
#[repr(C)]
pub struct Provider {
    table: ProviderTable,
    options: Options,
    log: Log,
    file: OnceLock<FileNodes>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// The parts of the last graph that was offered, each under the name of one of its outputs.
    /// ONNX Runtime carries on after an error in an offer, so one is kept until it asks to compile.
    claimed: Vec<(String, Result<Program>)>,
    is_main: bool,
    /// The symbols of the parts that have been handed over.
    symbols: Vec<Symbol>,
    report: Report,
}

impl Provider {
    pub fn new(options: Options, log: Log) -> Self {
        let table = ProviderTable {
            version: VERSION,
            name,
            capability,
            compile,
            release_computes,
            layouts_and_dynamic_options: [0; _],
            on_run_start,
            on_run_end,
            rest: [0; _],
        };
        Self { table, options, log, file: OnceLock::new(), state: Mutex::default() }
    }

    /// Compiles what it can of `graph`, and gives the positions of each part's nodes. Parts are
    /// compiled now, because this is the last chance to leave one that the compiler refuses.
    fn offer(&self, graph: &mut Graph) -> Result<Vec<Vec<usize>>> {
        let dimensions = &self.options.settings.dimensions;
        let file = self.file.get_or_init(|| self.read_file(graph));
        let misspelled = graph.is_main.then(|| unknown_name(graph, dimensions)).flatten();
        let (mut parts, mut left) = on_new_threads(
            &Default::default(),
            || false,
            || {
                layers::record(graph, file)?;
                Ok(claim(graph, dimensions))
            },
        )?;

        let mut state = lock(&self.state);
        let mut symbols = state.symbols.clone();
        (state.claimed, state.is_main) = (Vec::new(), graph.is_main);
        parts.retain(|positions| {
            let part = Part::new(graph, positions);
            let output = part.graph().output[0].name.clone();
            let compile = || Program::new(part, &self.options, &symbols, self.log);
            let program = match &misspelled {
                Some(failure) => Err(failure.clone()),
                None => match kernym::catch_panic(compile).flatten() {
                    Err(error) if is_about_the_model(&error) => {
                        left.extend(all_for(positions, &Failure::from(error).message));
                        return false;
                    }
                    result => result.map_err(Failure::from),
                },
            };
            symbols.extend(program.iter().flat_map(Program::symbols));
            state.claimed.push((output, program));
            true
        });
        state.report.set(graph, left);
        Ok(parts)
    }

    fn read_file(&self, graph: &Graph) -> FileNodes {
        let Some(path) = self.options.model_path.as_ref().or(graph.path.as_ref()) else {
            return FileNodes::default();
        };
        let read = on_new_threads(&Default::default(), || false, || Ok(FileNodes::read(path)?));
        read.unwrap_or_else(|error| {
            let path = path.display();
            self.log.warn(&format!("kernym cannot read the names of layers from {path}: {error}"));
            FileNodes::default()
        })
    }

    /// # Safety
    ///
    /// `node` must be valid.
    unsafe fn hand_over(&self, node: *const OrtNode) -> Result<FusedNode> {
        // SAFETY: the caller's promise.
        let outputs = unsafe { names(&list!(Node_GetNumOutputs, Node_GetOutputs, node)?) }?;
        let mut state = lock(&self.state);
        let position = state.claimed.iter().position(|(output, _)| outputs.contains(output));
        let position = position.ok_or_else(|| failure(format!("no part computes {outputs:?}")))?;
        let program = state.claimed.swap_remove(position).1?;
        state.symbols.extend(program.symbols());
        // SAFETY: the caller's promise.
        unsafe { FusedNode::new(node, program, std::ptr::from_ref(self).addr()) }
    }

    fn say_what_was_left(&self) {
        lock(&self.state).report.take().inspect(|message| self.log.warn(message));
    }
}

/// Whether ONNX Runtime might run what we could not. Any other error is about an option or the machine.
fn is_about_the_model(error: &kernym::Error) -> bool {
    error.is_bug() || matches!(error, kernym::Error::Compile(CompileError::Invalid(_)))
}

/// The error for a name in the option `dim` or `shape` that the model does not have.
fn unknown_name(graph: &Graph, given: &Dimensions) -> Option<Failure> {
    let dims = || graph.types.values().flat_map(|ty| &ty.shape).flat_map(|shape| &shape.dim);
    let mut named = given.named.keys().chain(given.ranges.keys());
    let dim = named.find(|name| dims().all(|dim| dim.dim_param != **name));
    let input = given.shapes.keys().find(|name| !graph.types.contains_key(*name));
    let dim = dim.map(|name| format!("open dimension `{name}`"));
    let what = dim.or(input.map(|name| format!("input `{name}`")))?;
    Some(invalid(format!("the model has no {what}")))
}

/// # Safety
///
/// `table` must be the start of a live `Provider`.
unsafe fn own<'a>(table: *mut ProviderTable) -> &'a Provider {
    // SAFETY: the caller's promise.
    unsafe { &*table.cast() }
}

extern "C" fn name(_table: *const ProviderTable) -> *const c_char {
    NAME.as_ptr()
}

unsafe extern "C" fn capability(
    table: *mut ProviderTable,
    graph: *const OrtGraph,
    support: *mut GraphSupport,
) -> OrtStatusPtr {
    // SAFETY: the interface.
    let provider = unsafe { own(table) };
    let drop_constant_initializers = provider.options.has_file_weights;
    let fusion = FusionOptions { version: VERSION, drop_constant_initializers };
    // SAFETY: the interface, and the handles are those of the graph that was offered.
    guard(|| unsafe {
        let mut graph = Graph::read(graph)?;
        provider.offer(&mut graph)?.iter().try_for_each(|positions| {
            let nodes = Vec::from_iter(positions.iter().map(|&at| graph.nodes[at].handle));
            check((plugin_api().fuse_nodes)(support, nodes.as_ptr(), nodes.len(), &fusion))
        })
    })
}

unsafe extern "C" fn compile(
    table: *mut ProviderTable,
    _graphs: *const *const OrtGraph,
    nodes: *const *const OrtNode,
    count: usize,
    computes: *mut *mut ComputeTable,
    _context_nodes: *mut *mut OrtNode,
) -> OrtStatusPtr {
    // SAFETY: the interface, which has room for a table for each node.
    guard(|| unsafe {
        let provider = own(table);
        let fused = array(nodes, count).iter().map(|&node| provider.hand_over(node));
        for (index, node) in fused.collect::<Result<Vec<_>>>()?.into_iter().enumerate() {
            computes.add(index).write(Box::into_raw(Box::new(node)).cast());
        }
        // Subgraphs come before the graph that holds them.
        if lock(&provider.state).is_main {
            provider.say_what_was_left();
        }
        Ok(())
    })
}

unsafe extern "C" fn release_computes(
    _table: *mut ProviderTable,
    computes: *mut *mut ComputeTable,
    count: usize,
) {
    // SAFETY: the interface, and `compile` boxed each.
    unsafe { array(computes, count).iter().for_each(|node| release(node.cast::<FusedNode>())) }
}

unsafe extern "C" fn on_run_start(
    table: *mut ProviderTable,
    options: *const OrtRunOptions,
) -> OrtStatusPtr {
    // SAFETY: the interface, by which the options last until the run ends.
    guard(|| unsafe {
        // If we took nothing of the main graph, we were never asked to compile it.
        own(table).say_what_was_left();
        cancel::enter_run(table.addr(), options);
        Ok(())
    })
}

extern "C" fn on_run_end(_: *mut ProviderTable, _: *const OrtRunOptions, _: bool) -> OrtStatusPtr {
    cancel::leave_run();
    OrtStatusPtr::default()
}
