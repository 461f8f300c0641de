//! Loading an artifact, and describing it.

use std::ffi::{CStr, CString, OsStr, c_char};
use std::num::NonZeroUsize;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::ptr;

use kernym_runtime::manifest::{Formula, Manifest, Port};
use kernym_runtime::{Artifact, LoadedModel, SessionOptions};

use crate::pointer::{borrow, create, free, give, text};
use crate::status::{Failure, Result, c_string, guard, invalid, kernym_status};
use crate::tensor::{KERNYM_MAX_RANK, dtype_code, kernym_dtype, shape_array};

/// In the shape of a port, an axis whose length can change from call to call.
pub const KERNYM_OPEN: i64 = -1;

/// How to run a model. Zero is the default of every field, so start from
/// `kernym_options options = {sizeof options};`.
#[repr(C)]
pub struct kernym_options {
    /// `sizeof(kernym_options)`, which lets later versions add fields.
    pub size: usize,
    /// CPU: how many threads compute for each session, the caller included. The default is one for
    /// each core.
    pub threads: usize,
    /// CUDA: which of the visible GPUs to run on.
    pub gpu: usize,
    /// CUDA: how many independent branches may run at once. The default is 1.
    pub streams: usize,
    /// A folder in which to keep assembled CUDA kernels, and the copies of CPU kernels and weights
    /// that are mapped. By default the artifact's own files are mapped, so they must not be
    /// overwritten in place while the model is loaded.
    pub cache_dir: *const c_char,
    /// CUDA: launches kernel by kernel, and not as a graph.
    pub no_graph: bool,
    /// CUDA: makes a fault fail a device-side assertion, so that a run on a stream need not wait.
    pub device_asserts: bool,
    /// CUDA: runs under a profiler such as nsys just as it does with none.
    pub real_run: bool,
    /// Starts the numbers of the model's random operators.
    pub seed: u64,
}

/// An input or an output of a model.
#[repr(C)]
pub struct kernym_port {
    /// The model's name for it.
    pub name: *const c_char,
    /// The type of its elements.
    pub dtype: kernym_dtype,
    /// How many axes it has.
    pub rank: usize,
    /// The length of each axis, or `KERNYM_OPEN`.
    pub shape: [i64; KERNYM_MAX_RANK],
}

/// A dimension whose size each call chooses, through the shapes of its inputs.
#[repr(C)]
pub struct kernym_dim {
    /// The model's name for it.
    pub name: *const c_char,
    /// Its least size.
    pub low: usize,
    /// Its greatest size.
    pub high: usize,
}

/// What a model takes and gives. Its arrays and strings are valid until the model is freed.
#[repr(C)]
pub struct kernym_info {
    /// The inputs, without those that a cache gives.
    pub inputs: *const kernym_port,
    pub input_count: usize,
    /// The outputs, without those that a cache keeps.
    pub outputs: *const kernym_port,
    pub output_count: usize,
    /// The open dimensions.
    pub dims: *const kernym_dim,
    pub dim_count: usize,
    /// The symbols of the kernels, in launch order.
    pub symbols: *const *const c_char,
    pub symbol_count: usize,
    /// How many positions a cache can hold, or 0 if the model was compiled without one.
    pub capacity: usize,
    /// Whether it was compiled for a GPU.
    pub on_gpu: bool,
}

/// An artifact's code and weights in memory, which all its sessions share.
pub struct kernym_model {
    pub(crate) loaded: LoadedModel,
    ports: [Vec<kernym_port>; 2],
    dims: Vec<kernym_dim>,
    symbols: Vec<*const c_char>,
    /// The strings that the fields above point at.
    _strings: Strings,
}

#[derive(Default)]
struct Strings(Vec<CString>);

impl Strings {
    fn add(&mut self, text: &str) -> *const c_char {
        self.0.push(c_string(text));
        self.0[self.0.len() - 1].as_ptr()
    }
}

/// Checks and loads the artifact in `folder`. `options` may be null. An artifact holds machine
/// code, so load only those that you trust as you would a program.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kernym_model_load(
    folder: *const c_char,
    options: *const kernym_options,
    model: *mut *mut kernym_model,
) -> kernym_status {
    // SAFETY: the contract.
    guard(|| unsafe {
        create(model, "model", || {
            let (folder, options) = (path(text(folder, "folder")?), session_options(options)?);
            kernym_model::new(LoadedModel::load(&Artifact::open(folder)?, &options)?)
        })
    })
}

/// Describes a model.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kernym_model_info(
    model: *const kernym_model,
    info: *mut kernym_info,
) -> kernym_status {
    // SAFETY: the contract.
    guard(|| unsafe { give(info, "info", borrow(model, "model")?.info()) })
}

/// Frees a model, or does nothing if it is null. Its sessions can still run.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kernym_model_free(model: *mut kernym_model) {
    // SAFETY: the contract.
    unsafe { free(model) }
}

fn path(text: &CStr) -> PathBuf {
    OsStr::from_bytes(text.to_bytes()).into()
}

unsafe fn session_options(given: *const kernym_options) -> Result<SessionOptions> {
    let mut options = SessionOptions::default();
    // SAFETY: the contract. The size comes first in every version of the struct.
    let Some(&size) = (unsafe { given.cast::<usize>().as_ref() }) else { return Ok(options) };
    if size != size_of::<kernym_options>() {
        let own = size_of::<kernym_options>();
        return Err(invalid(format!("`options->size` is {size}, but this library's is {own}")));
    }
    // SAFETY: the contract, and the size shows that it is this version of the struct.
    let given = unsafe { &*given };
    options.threads = NonZeroUsize::new(given.threads);
    options.gpu = given.gpu;
    options.streams = NonZeroUsize::new(given.streams).unwrap_or(options.streams);
    // SAFETY: the contract.
    options.cache_dir = unsafe { text(given.cache_dir, "cache_dir") }.ok().map(path);
    options.graph = !given.no_graph;
    options.asserts = given.device_asserts;
    options.real_run = given.real_run;
    options.seed = given.seed;
    Ok(options)
}

impl kernym_model {
    fn new(loaded: LoadedModel) -> Result<Self> {
        let (manifest, mut strings) = (loaded.manifest(), Strings::default());
        let [inputs, outputs] = manifest.callers_ports().map(|ports| {
            ports
                .into_iter()
                .map(|port| describe(manifest, port, &mut strings))
                .collect::<Result<_>>()
        });
        let dims = manifest.open.iter().flat_map(|open| &open.dims);
        let dims = dims
            .map(|dim| kernym_dim { name: strings.add(&dim.name), low: dim.low, high: dim.high })
            .collect();
        let symbols = manifest.kernels.iter().map(|it| strings.add(it.symbol.as_str())).collect();
        Ok(Self { ports: [inputs?, outputs?], dims, symbols, _strings: strings, loaded })
    }

    fn info(&self) -> kernym_info {
        let [inputs, outputs] = &self.ports;
        kernym_info {
            inputs: inputs.as_ptr(),
            input_count: inputs.len(),
            outputs: outputs.as_ptr(),
            output_count: outputs.len(),
            dims: self.dims.as_ptr(),
            dim_count: self.dims.len(),
            symbols: self.symbols.as_ptr(),
            symbol_count: self.symbols.len(),
            capacity: self.loaded.manifest().cache.as_ref().map_or(0, |cache| cache.capacity),
            on_gpu: self.loaded.gpu().is_some(),
        }
    }
}

/// `port` must be one of `manifest`'s own.
fn describe(manifest: &Manifest, port: &Port, strings: &mut Strings) -> Result<kernym_port> {
    let rank = port.shape.len();
    if rank > KERNYM_MAX_RANK {
        let message = format!("{:?} has {rank} axes, and the most is {KERNYM_MAX_RANK}", port.name);
        return Err(Failure(kernym_status::KERNYM_UNSUPPORTED, message));
    }
    let mut shape = shape_array(&port.shape);
    if let Some(open) = &manifest.open {
        let ports = manifest.inputs.iter().chain(&manifest.outputs);
        let mut shapes = ports.zip(open.inputs.iter().chain(&open.outputs));
        let (_, sizes) = shapes.find(|(own, _)| ptr::eq(*own, port)).expect("it is the manifest's");
        for (length, size) in shape.iter_mut().zip(sizes) {
            if !matches!(open.formulas[size.0], Formula::Number(_)) {
                *length = KERNYM_OPEN;
            }
        }
    }
    Ok(kernym_port { name: strings.add(&port.name), dtype: dtype_code(port.dtype), rank, shape })
}
