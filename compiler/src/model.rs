//! A model or program with its graph and its sizes: what the compiler starts from.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use bytes::Bytes;
use indexmap::IndexMap;
use kernym_format::{DType, Tensor};
use kernym_naming::{Source, Symbol};

use crate::aten::AtenGraph;
use crate::dsl::{Task, TensorType};
use crate::error::{Error, Result, refuse};
use crate::graph::{Graph, Layer, Origins};
use crate::import::{
    Dimensions, Imported, ModelFile, Note, Quantization, external_files, import_onnx,
    import_onnx_file, quantize_weights,
};
use crate::ops::Op;
use crate::parse::{SourceFile, import_program, single_task_name};
use crate::rename::Renames;
use crate::schedule::Choices;
use crate::size::{MAX_DIM, OpenDims, Size};

/// A model or program. Its shapes are fixed, or are formulas of the dimensions that it leaves open.
#[derive(Debug)]
pub struct Model {
    pub(crate) graph: Graph,
    /// The size of each named dimension of the inputs.
    pub(crate) dims: IndexMap<String, Size>,
    /// The dimensions that are free at each call.
    pub(crate) open_dims: &'static OpenDims,
    /// For each of those, the input and the axis that it is read from.
    pub(crate) dim_axes: Vec<(usize, usize)>,
    /// Sizes that must not be negative, each with the error for a call at which it is.
    pub(crate) conditions: Vec<(Size, String)>,
    pub(crate) bound_inputs: IndexMap<String, Tensor>,
    pub(crate) renames: Renames,
    pub(crate) choices: Choices,
    quantization: Option<Quantization>,
    notes: Vec<Note>,
    files: Vec<Arc<ModelFile>>,
    /// Identifies a graph that was recorded, and so is in none of the files.
    recording: String,
    interrupt: Arc<AtomicBool>,
    pub(crate) listing: Option<Box<Listing>>,
}

/// The text that a program was read from.
#[derive(Debug)]
pub(crate) struct Listing {
    /// Absolute, so that a profiler finds the file from any folder.
    pub path: PathBuf,
    file: SourceFile,
    /// The program, formatted in the standard layout.
    pub printed: String,
}

impl Model {
    /// Reads a `.kn` program, or an ONNX model if the path has any other extension.
    ///
    /// A model's weights stay on disk until they are compiled. If its files are written to before
    /// then, compiling fails with [`Error::Changed`].
    pub fn open(path: impl AsRef<Path>, dimensions: &Dimensions) -> Result<Self> {
        let path = path.as_ref();
        if is_program(path) {
            Self::from_program(SourceFile::read(path)?, dimensions)
        } else {
            Ok(Self::from_imported(import_onnx(path, dimensions)?, None))
        }
    }

    /// Reads a serialised ONNX model from memory, without copying its weights. Error messages call
    /// the model `name`.
    ///
    /// `external_data` has the contents of each external data file that the model needs, by the
    /// `location` that its tensors give. Nothing is read from disk.
    pub fn from_onnx_bytes(
        name: impl AsRef<Path>,
        bytes: Bytes,
        external_data: IndexMap<String, Bytes>,
        dimensions: &Dimensions,
    ) -> Result<Self> {
        let file = ModelFile::in_memory(name.as_ref(), bytes, external_data);
        Ok(Self::from_imported(import_onnx_file(file, dimensions)?, None))
    }

    /// Imports a graph that the Python package recorded.
    #[doc(hidden)]
    pub fn from_aten(graph: &AtenGraph, dimensions: &Dimensions) -> Result<Self> {
        let model = Self::from_imported(graph.import(dimensions)?, None);
        Ok(Self { recording: graph.identity(), ..model })
    }

    /// The external data files that the model at `path` names; none if it cannot be read.
    #[doc(hidden)]
    pub fn external_files(path: &Path) -> Vec<PathBuf> {
        if is_program(path) { Vec::new() } else { external_files(path).unwrap_or_default() }
    }

    /// Reads a program from `text`. Error messages and line tables say that it is in the file `path`.
    ///
    /// ```
    /// use kernym_compiler::{Dimensions, Model, Options};
    ///
    /// let text = "task dot(a: f32[n], b: f32[n]) -> out { out = sum[i](a[i] * b[i]) }";
    /// let model = Model::from_text("dot.kn", text, &Dimensions::default())?;
    /// assert_eq!(model.plan(&Options::default())?.kernels()[0].symbol.as_str(), "dot_compute_out");
    /// # Ok::<(), kernym_compiler::Error>(())
    /// ```
    pub fn from_text(path: impl AsRef<Path>, text: &str, dimensions: &Dimensions) -> Result<Self> {
        Self::from_program(SourceFile::new(path.as_ref(), text)?, dimensions)
    }

    fn from_program(file: SourceFile, dimensions: &Dimensions) -> Result<Self> {
        let (imported, printed) = import_program(&file, dimensions)?;
        let path = std::path::absolute(&file.path).map_err(Error::io(&file.path))?;
        Ok(Self::from_imported(imported, Some(Box::new(Listing { path, file, printed }))))
    }

    fn from_imported(imported: Imported, listing: Option<Box<Listing>>) -> Self {
        let Imported { graph, dims, open_dims, conditions, notes, files, bound_inputs } = imported;
        Self {
            dim_axes: graph.dim_axes(),
            graph,
            dims,
            open_dims,
            conditions,
            bound_inputs,
            renames: Renames::default(),
            choices: Choices::new(),
            quantization: None,
            notes,
            files,
            recording: String::new(),
            interrupt: Arc::default(),
            listing,
        }
    }

    /// A program of one task, whose inputs and outputs keep their names.
    pub fn from_task(task: Task) -> Result<Self> {
        let (mut graph, task) = (Graph::default(), Arc::new(task));
        let name = task.name().to_string();
        let source = graph.add_source(Source {
            index: 0,
            name: name.clone(),
            op: name.clone(),
            layer: name.clone(),
            location: None,
        });
        let origins = Origins::new(Layer::new(name), source);
        let inputs = task
            .inputs()
            .map(|id| graph.add_input(&task.tensor(id).name, task.tensor(id).ty.clone()));
        let inputs = inputs.collect::<Result<Vec<_>>>()?;
        let call = graph.add(Op::Call(task.clone()), &inputs, origins.clone())?;
        for (position, &output) in task.outputs.iter().enumerate() {
            let value = if position == 0 {
                call
            } else {
                graph.add(Op::Result(position), &[call], origins.clone())?
            };
            graph.outputs.insert(task.tensor(output).name.clone(), value);
        }
        Ok(Self::from_graph(graph))
    }

    /// The names of its inputs.
    pub fn inputs(&self) -> impl Iterator<Item = &str> {
        self.graph.inputs.keys().map(String::as_str)
    }

    /// The element type of each of its [`inputs`](Self::inputs).
    #[doc(hidden)]
    pub fn input_types(&self) -> impl Iterator<Item = DType> {
        self.graph.inputs.values().map(|&value| self.graph[value].ty.dtype)
    }

    /// The names of its outputs.
    pub fn outputs(&self) -> impl Iterator<Item = &str> {
        self.graph.outputs.keys().map(String::as_str)
    }

    /// The element type and the shape of each input, and then of each output. Each length is a
    /// formula of the open dimensions, in which `/` rounds down.
    #[doc(hidden)]
    pub fn port_types(&self) -> Vec<(DType, Vec<String>)> {
        let ports = self.graph.inputs.values().chain(self.graph.outputs.values());
        let text = |ty: &TensorType| (ty.dtype, ty.shape.iter().map(Size::to_string).collect());
        ports.map(|&value| text(&self.graph[value].ty)).collect()
    }

    /// The task's name and the program's text, if it is a program of one task and no graph.
    #[doc(hidden)]
    pub fn single_task(&self) -> Option<(&str, &str)> {
        let file = &self.listing.as_ref()?.file;
        Some((single_task_name(file)?, &file.text))
    }

    /// What was decided on the user's behalf, such as the size of an open dimension.
    pub fn notes(&self) -> &[Note] {
        &self.notes
    }

    /// The name, the range and the example of each dimension that is given with each call.
    #[doc(hidden)]
    pub fn open_dimensions(&self) -> impl Iterator<Item = (&str, [usize; 3])> {
        let dims = self.open_dims.dims.iter().filter(|dim| dim.found.is_none());
        dims.map(|dim| (&*dim.name, [dim.low, dim.high, dim.example].map(|it| it as usize)))
    }

    /// What its nodes need of the dimensions, each as a sentence that names the node.
    #[doc(hidden)]
    pub fn assumptions(&self) -> Vec<String> {
        let is_assumed =
            |it: &&Note| matches!(it, Note::Assumed { .. } | Note::FixedDimension { .. });
        let notes = self.notes.iter().filter(is_assumed).map(Note::to_string);
        let binding = self.conditions.iter().filter(|it| it.0.polynomial().constant() < MAX_DIM);
        let all = notes.chain(binding.map(|it| it.1.clone()));
        all.collect::<indexmap::IndexSet<_>>().into_iter().collect()
    }

    /// Whether some of its dimensions are given with each call.
    pub fn is_open(&self) -> bool {
        !self.dim_axes.is_empty()
    }

    /// Whether a run has sizes that depend on data, branches, loops or random numbers.
    pub fn has_steps(&self) -> bool {
        !self.graph.control.steps.is_empty()
    }

    /// The value of each open dimension in `inputs`, which are in the model's order. Refuses inputs
    /// that do not have the model's types, or whose sizes it was not compiled for.
    pub(crate) fn dim_values(&self, inputs: &[Tensor]) -> Result<Vec<i64>> {
        let types = || self.graph.inputs.iter().map(|(name, &it)| (name, &self.graph[it].ty));
        let given = |tensor: &Tensor| TensorType::new(tensor.dtype(), tensor.shape());
        for ((name, expected), tensor) in types().zip(inputs) {
            let differs = |(size, &length): (&Size, &usize)| !size.is_open() && *size != length;
            if tensor.dtype() != expected.dtype
                || tensor.shape().len() != expected.rank()
                || expected.shape.iter().zip(tensor.shape()).any(differs)
            {
                refuse!("input `{name}` must be {expected}, not {}", given(tensor));
            }
        }
        let length =
            |&(input, axis): &(usize, usize)| Size::of(inputs[input].shape()[axis]).at(&[]);
        let values: Vec<_> = self.dim_axes.iter().map(length).collect();
        let dims = || self.open_dims.dims.iter().zip(&values);
        let sizes = || {
            dims()
                .map(|(dim, value)| format!("{} = {value}", dim.name))
                .collect::<Vec<_>>()
                .join(", ")
        };
        if let Some((_, condition)) = self.conditions.iter().find(|it| it.0.at(&values) < 0) {
            refuse!("{condition}; the inputs have {}", sizes());
        }
        if let Some((dim, value)) = dims().find(|&(dim, value)| *value > dim.high) {
            refuse!("{} must be at most {}, not {value}", dim.name, dim.high);
        }
        for ((name, expected), tensor) in types().zip(inputs) {
            if expected.at(&values) != given(tensor) {
                refuse!(
                    "input `{name}` must be {expected}, not {}; the inputs have {}",
                    given(tensor),
                    sizes()
                );
            }
        }
        Ok(values)
    }

    /// Computes the outputs with the reference interpreter: no rewrite, fusion or schedule.
    pub fn evaluate(&self, inputs: &IndexMap<String, Tensor>) -> Result<IndexMap<String, Tensor>> {
        let outputs = self.graph.evaluate(&in_order(self, inputs)?)?;
        self.check_files()?;
        Ok(self.graph.outputs.keys().cloned().zip(outputs).collect())
    }

    /// Names tasks by their layer's path with each match of the regular expression `pattern`
    /// replaced. `replacement` may use `${1}` for a group. Rules apply in the order they are added.
    ///
    /// Only symbols change. Layers that end up with one name are told apart by a hash of their paths.
    pub fn rename(&mut self, pattern: &str, replacement: &str) -> Result<()> {
        self.renames.add_rule(pattern, replacement)
    }

    /// Rounds the float weights of its matrix products to integers, with a scale for every 32. On the
    /// CPU those products then round their activations to 8 bits too, unless the precision is `f32`.
    pub fn quantize(&mut self, to: Quantization) -> Result<()> {
        let (graph, [quantised, left]) = quantize_weights(&self.graph, to)?;
        if quantised == 0 || left > 0 {
            self.notes.push(Note::WeightsLeftAsFloats { quantised, left });
        }
        self.graph = graph;
        // A second call finds nothing left to quantise.
        self.quantization.get_or_insert(to);
        Ok(())
    }

    /// Keeps its kernels from getting any of `symbols`, which other parts of the network use.
    #[doc(hidden)]
    pub fn reserve_symbols(&mut self, symbols: &[Symbol]) {
        self.renames.taken.extend_from_slice(symbols);
    }

    /// Makes later plans use the schedules in `choices` instead of those that the cost models pick.
    #[doc(hidden)]
    pub fn choose(&mut self, choices: Choices) {
        self.choices = choices;
    }

    /// Makes compiling stop with [`Error::Interrupted`] soon after `flag` is set.
    #[doc(hidden)]
    pub fn interrupt_on(&mut self, flag: Arc<AtomicBool>) {
        self.interrupt = flag;
    }

    /// Fails once the flag of [`interrupt_on`](Self::interrupt_on) is set.
    #[doc(hidden)]
    pub fn check_interrupt(&self) -> Result<()> {
        if self.interrupt.load(Ordering::Relaxed) { Err(Error::Interrupted) } else { Ok(()) }
    }

    /// Fails if one of its files has changed, since what was read could then mix two versions.
    pub(crate) fn check_files(&self) -> Result<()> {
        self.files.iter().try_for_each(|file| file.check_unchanged())
    }

    /// The text that the cache hashes for its key. It differs between any two models, or builds of
    /// the compiler, that could give different artifacts.
    #[doc(hidden)]
    pub fn identity(&self) -> Result<String> {
        let mut text = format!("{} {:?}\n{}", crate::SOURCE_HASH, self.dims, self.graph);
        text += &format!("{:?}{:?}{:?}", self.renames.rules(), self.renames.taken, self.choices);
        text += &format!("{:?}{:?}{}", self.open_dims, self.conditions, self.recording);
        text += &format!("{:?}{:?}{:?}", self.graph.cache, self.quantization, self.graph.control);
        for value in self.graph.values() {
            if let Op::Call(task) = &self.graph[value].op {
                text +=
                    &format!("{:x}", BuildHasherDefault::<DefaultHasher>::default().hash_one(task));
            }
        }
        text.extend(
            self.bound_inputs.iter().map(|(name, value)| format!("{name:?} {:?}", value.bytes())),
        );
        // Both paths end up in the artifact: source locations and run-time error messages have the
        // path as it was given, and line tables have the absolute one.
        if let Some(Listing { path, file, .. }) = self.listing.as_deref() {
            text += &format!("{path:?} {:?} {:?}", file.path, file.text);
        }
        for file in &self.files {
            self.check_interrupt()?;
            text += &file.digest()?.to_hex();
        }
        self.check_files()?;
        Ok(text)
    }

    pub(crate) fn from_graph(graph: Graph) -> Self {
        Self::from_imported(graph.into(), None)
    }
}

fn is_program(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("kn"))
}

/// A tensor for each of the model's inputs, in order. Each comes from `given` or from the values that
/// were compiled in, and is checked against the input's type.
pub(crate) fn in_order(model: &Model, given: &IndexMap<String, Tensor>) -> Result<Vec<Tensor>> {
    let mut inputs = Vec::new();
    for (name, &value) in &model.graph.inputs {
        let (expected, bound) = (&model.graph[value].ty, model.bound_inputs.get(name));
        match given.get(name).or(bound) {
            Some(tensor) => inputs.push(tensor.clone()),
            None => refuse!("input `{name}`, of {expected}, is missing"),
        }
    }
    model.dim_values(&inputs)?;
    for (name, tensor) in model.graph.inputs.keys().zip(&inputs) {
        if model.bound_inputs.get(name).is_some_and(|bound| bound != tensor) {
            refuse!("input `{name}` differs from the values that were compiled in");
        }
    }
    Ok(inputs)
}
