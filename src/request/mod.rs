//! One typed request to describe, compile or load a model.
//!
//! Every client, such as the command line or Python, fills in a [`Request`] and does nothing else
//! to decide how a model is compiled. So a setting means the same in all of them.

mod opened;
pub mod parse;
mod settings;
mod source;
mod target;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use kernym_compiler::{Model, Note, Options};
use kernym_naming::Symbol;
use kernym_runtime::{Artifact, LoadedModel, SessionOptions};
pub use opened::Opened;
pub use settings::Settings;
pub use source::{EXPORT_READER, ModelSource};
use target::resolve_target;
pub use target::{Purpose, present_gpu};

use crate::cache::Cache;
use crate::description::Description;
use crate::error::{Conflict, Error};

/// A model, and how to compile and run it.
///
/// ```
/// use kernym::{ModelSource, Request};
///
/// let text = "task twice(x: f32[n]) -> y { y[i] = 2 * x[i] }";
/// let mut request = Request::new(ModelSource::program(text));
/// request.settings.dimensions.named.insert("n".into(), 1000);
/// # let folder = tempfile::tempdir()?;
/// # request.cache = kernym::Cache::at(folder.path());
/// assert_eq!(request.describe()?.kernels[0].symbol.as_str(), "twice_compute_y");
///
/// let mut session = request.load()?.session()?;
/// session.seed_missing_inputs(0)?;
/// session.run()?;
/// assert_eq!(session.outputs()?["y"].shape(), [1000]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
#[non_exhaustive]
pub struct Request {
    /// The model.
    pub source: ModelSource,
    /// The user's settings.
    pub settings: Settings,
    /// Where compiled models and the results of tuning are kept.
    pub cache: Cache,
    /// Symbols that no kernel may get. A framework that compiles a network in parts passes the
    /// symbols of the earlier parts, so that all are unique.
    pub reserved_symbols: Vec<Symbol>,
    /// Setting this from another thread makes compiling and tuning fail soon after.
    pub interrupt: Arc<AtomicBool>,
    /// Is told of notes and progress. By default they are dropped.
    pub on_event: Arc<dyn Fn(Event) + Send + Sync>,
}

/// Something that a client may show to its user while a request is carried out.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Event<'a> {
    /// The importer decided or noticed something.
    Note(&'a Note),
    /// A round of tuning is about to start.
    TuningRound {
        /// Its number, from 1.
        round: usize,
        /// How many rounds there are.
        rounds: usize,
    },
}

impl Request {
    /// A request with the default settings and the default cache.
    pub fn new(source: ModelSource) -> Self {
        Self {
            source,
            settings: Settings::default(),
            cache: Cache::default(),
            reserved_symbols: Vec::new(),
            interrupt: Arc::default(),
            on_event: Arc::new(|_| {}),
        }
    }

    /// Names the kernels. Unless it tunes, this needs no GPU and generates no code.
    pub fn describe(&self) -> Result<Description, Error> {
        self.open(Purpose::Describe)?.describe()
    }

    /// Compiles the model, unless the cache has it, and loads it.
    pub fn load(&self) -> Result<LoadedModel, Error> {
        self.load_artifact(&self.open(Purpose::Run)?.into_artifact(&self.cache)?)
    }

    /// The first step of [`describe`](Self::describe) and [`load`](Self::load). It reads the model,
    /// applies the settings, and tunes if they ask for that.
    pub fn open(&self, purpose: Purpose) -> Result<Opened, Error> {
        let settings = &self.settings;
        if let Some(folder) = self.source.artifact_folder() {
            let artifact = Artifact::open(folder)?;
            if let Some((setting, compiled_for)) = settings.first_difference(artifact.manifest()) {
                let path = folder.into();
                return Err(Conflict::DiffersFromArtifact { setting, path, compiled_for }.into());
            }
            return Ok(Opened::Artifact(Box::new(artifact)));
        }

        let mut model = self.source.import(&settings.dimensions)?;
        settings.quantize.map_or(Ok(()), |to| model.quantize(to))?;
        model.reserve_symbols(&self.reserved_symbols);
        model.interrupt_on(Arc::clone(&self.interrupt));
        settings.rename.iter().try_for_each(|(pattern, name)| model.rename(pattern, name))?;
        let mut options = Options::default();
        options.target =
            resolve_target(settings, if settings.tune { Purpose::Run } else { purpose })?;
        options.precision = settings.precision;
        options.schedule = settings.schedule.unwrap_or_default();
        options.winograd = settings.winograd;
        model.notes().iter().for_each(|note| (self.on_event)(Event::Note(note)));
        if settings.tune {
            self.tune(&mut model, &options)?;
        }
        Ok(Opened::Model(Box::new(model), options))
    }

    /// The last step of [`load`](Self::load). It loads `artifact` with the request's settings.
    pub fn load_artifact(&self, artifact: &Artifact) -> Result<LoadedModel, Error> {
        let model = LoadedModel::load(artifact, &self.session_options())?;
        self.cache.evict_after_load();
        Ok(model)
    }

    fn tune(&self, model: &mut Model, options: &Options) -> Result<(), Error> {
        // Tuning results are shared by every way of launching, so all are timed in a graph.
        let mut session = self.session_options();
        session.graph = true;
        self.cache.tune(model, options, &session, |done, rounds| {
            (self.on_event)(Event::TuningRound { round: done + 1, rounds });
        })
    }

    fn session_options(&self) -> SessionOptions {
        let mut options = self.settings.session.clone();
        options.cache_dir.get_or_insert_with(|| self.cache.folder().into());
        options
    }
}
