//! Reads the provider's options. They have the names of the keywords of Python's `kernym.compile`.

use std::fmt::Display;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::ptr;

use kernym::client::parse;
use kernym::{Cache, Settings, TargetKind};
use ort_sys::OrtSessionOptions;

use crate::api::{NAME, Result, api, array, get, invalid, text};

#[derive(Clone, Default)]
pub struct Options {
    pub settings: Settings,
    pub cache: Cache,
    /// The file to read layers from, if ONNX Runtime does not know it.
    pub model_path: Option<PathBuf>,
    /// The user's promise that `AddInitializer` replaces no weight, so ONNX Runtime need not keep its own.
    pub has_file_weights: bool,
}

/// The error says what is wrong with a value. The caller adds its key.
type Parsed<T> = Result<T, String>;
type Setter = fn(&mut Options, &str) -> Parsed<()>;

const KEYS: &[(&str, Setter)] = &[
    ("target", |to, value| said(value.parse()).map(|it| to.settings.target = Some(it))),
    ("arch", |to, value| said(value.parse()).map(|it| to.settings.arch = Some(it))),
    ("isa", |to, value| said(value.parse()).map(|it| to.settings.isa = Some(it))),
    ("precision", |to, it| said(parse::variant(it)).map(|it| to.settings.precision = Some(it))),
    ("schedule", |to, it| said(parse::variant(it)).map(|it| to.settings.schedule = Some(it))),
    ("winograd", |to, value| flag(value).map(|it| to.settings.winograd = it)),
    ("quantize", |to, value| said(value.parse()).map(|it| to.settings.quantize = Some(it))),
    ("tune", |to, value| flag(value).map(|it| to.settings.tune = it)),
    ("rename", |to, value| items(value, parse::rename_rule).map(|it| to.settings.rename = it)),
    ("dim", |to, it| parse::add_dims(&mut to.settings.dimensions, &items(it, parse::named_dim)?)),
    ("shape", |to, value| {
        parse::unique(&items(value, parse::named_shape)?)
            .map(|it| to.settings.dimensions.shapes = it)
    }),
    ("threads", |to, value| count(value).map(|it| to.settings.session.threads = Some(it))),
    ("streams", |to, value| count(value).map(|it| to.settings.session.streams = it)),
    ("no_graph", |to, value| flag(value).map(|it| to.settings.session.graph = !it)),
    ("real_run", |to, value| flag(value).map(|it| to.settings.session.real_run = it)),
    ("gpu", |to, value| parse::size(value).map(|it| to.settings.session.gpu = it)),
    // This is how programs choose a GPU for ONNX Runtime's other providers.
    ("device_id", |to, value| {
        to.settings.target = Some(TargetKind::Cuda);
        parse::size(value).map(|it| to.settings.session.gpu = it)
    }),
    ("file_weights", |to, value| flag(value).map(|it| to.has_file_weights = it)),
    ("cache_dir", |to, value| path(value).map(|it| to.cache = Cache::at(it))),
    ("model_path", |to, value| path(value).map(|it| to.model_path = Some(it))),
];

impl Options {
    /// `gpu` is the device that the user chose, if that is not the CPU.
    ///
    /// # Safety
    ///
    /// `session` must be valid.
    pub unsafe fn read(session: *const OrtSessionOptions, gpu: Option<usize>) -> Result<Self> {
        let prefix = format!("ep.{}.", NAME.to_string_lossy().to_lowercase());
        let mut options = Self::default();
        options.settings.target = gpu.map(|_| TargetKind::Cuda);
        options.settings.session.gpu = gpu.unwrap_or(0);
        // SAFETY: the caller's promise.
        for (key, value) in unsafe { entries(session) }? {
            let Some(key) = key.strip_prefix(&prefix) else { continue };
            let Some((_, set)) = KEYS.iter().find(|(name, _)| *name == key) else {
                let known = Vec::from_iter(KEYS.iter().map(|(name, _)| *name)).join(", ");
                return Err(invalid(format!(
                    "there is no option `{key}`; the options are {known}"
                )));
            };
            set(&mut options, &value).map_err(|problem| {
                invalid(format!("invalid value {value:?} for `{key}`: {problem}"))
            })?;
        }
        match gpu {
            Some(gpu) if options.gpu() != Some(gpu) => Err(invalid(format!(
                "the option `target` or `gpu` contradicts the chosen device, which is GPU {gpu}"
            ))),
            _ => Ok(options),
        }
    }

    /// The GPU that kernels run on, if they do.
    pub fn gpu(&self) -> Option<usize> {
        (self.settings.target == Some(TargetKind::Cuda)).then_some(self.settings.session.gpu)
    }
}

unsafe fn entries(session: *const OrtSessionOptions) -> Result<Vec<(String, String)>> {
    // SAFETY: the options are valid, and the pairs are released once they have been copied.
    unsafe {
        let pairs = get!(GetSessionOptionsConfigEntries(session))?;
        let (mut keys, mut values, mut count) = (ptr::null(), ptr::null(), 0);
        (api().GetKeyValuePairs)(pairs, &mut keys, &mut values, &mut count);
        let both = array(keys, count).iter().zip(array(values, count));
        let entries = both.map(|(&key, &value)| (text(key), text(value))).collect();
        (api().ReleaseKeyValuePairs)(pairs);
        Ok(entries)
    }
}

fn said<T>(result: Result<T, impl Display>) -> Parsed<T> {
    result.map_err(|problem| problem.to_string())
}

fn flag(value: &str) -> Parsed<bool> {
    match &*value.to_lowercase() {
        "1" | "true" => Ok(true),
        "0" | "false" => Ok(false),
        _ => Err("expected 1, 0, true or false".into()),
    }
}

fn count(value: &str) -> Parsed<NonZeroUsize> {
    value.parse().map_err(|_| "expected a whole number of at least 1".into())
}

/// It is made absolute, since the working directory may change before it is used.
fn path(value: &str) -> Parsed<PathBuf> {
    said(std::path::absolute(value))
}

fn items<T>(value: &str, item: fn(&str) -> Parsed<T>) -> Parsed<Vec<T>> {
    value.split_terminator(';').map(str::trim).map(item).collect()
}
