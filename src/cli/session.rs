//! The arguments of the commands that run a model.

use std::num::NonZeroUsize;
use std::time::{Duration, Instant};

use clap::Args;
use kernym::{Artifact, Cache, LoadedModel, Session, SessionOptions};

use super::inputs::Inputs;
use super::model::{GpuNeed, ModelArgs, Opened};
use super::{Failure, Outcome, say};

#[derive(Args)]
pub struct SessionArgs {
    #[command(flatten)]
    pub model: ModelArgs,
    /// Launch CUDA kernels one by one, not as a graph
    #[arg(long)]
    no_graph: bool,
    /// How many CUDA streams may run independent branches at once
    #[arg(long, default_value = "1", value_name = "N")]
    streams: NonZeroUsize,
    /// Show profilers and tools only the kernels with this symbol or layer; * stands for any text
    #[arg(long, value_name = "PATTERN")]
    focus: Option<String>,
    /// The seed of the inputs that are not given [default: 0]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
}

/// A model that is ready to run.
pub struct Loaded {
    pub session: Session,
    /// From the model's file to loaded kernels, through the cache.
    pub compile_time: Duration,
}

impl SessionArgs {
    pub fn seed(&self) -> u64 {
        self.seed.unwrap_or(0)
    }

    pub fn load(&self) -> Outcome<Loaded> {
        self.load_checked(|_, _| Ok(()))
    }

    /// For results that are saved, which would pass for those of the inputs that were given.
    pub fn load_with_all_inputs(&self) -> Outcome<Loaded> {
        self.load_checked(|opened, inputs| {
            let needed = opened.free_inputs();
            let missing = needed.iter().filter(|name| !inputs.contains_key(**name));
            let missing: Vec<_> = missing.collect();
            if missing.is_empty() || self.seed.is_some() || !self.model.has_input_files() {
                return Ok(());
            }
            Err(Failure::Refused(format!(
                "missing inputs: {missing:?}, as --inputs gives only {:?}; give them too, or have \
                 them made up with --seed",
                Vec::from_iter(inputs.keys())
            )))
        })
    }

    fn load_checked(&self, check: impl FnOnce(&Opened, &Inputs) -> Outcome) -> Outcome<Loaded> {
        let (start, cache) = (Instant::now(), Cache::default());
        let (opened, inputs) = self.model.open(GpuNeed::Required)?;
        check(&opened, &inputs)?;
        let artifact = opened.into_artifact(&cache)?;
        let mut session = self.start(&artifact, &cache)?;
        let compile_time = start.elapsed();
        self.feed(&mut session, &inputs)?;
        Ok(Loaded { session, compile_time })
    }

    pub fn start(&self, artifact: &Artifact, cache: &Cache) -> Outcome<Session> {
        Ok(self.load_artifact(artifact, cache)?.session()?)
    }

    pub fn load_artifact(&self, artifact: &Artifact, cache: &Cache) -> Outcome<LoadedModel> {
        let model = LoadedModel::load(artifact, &self.options(cache))?;
        cache.evict_after_load();
        Ok(model)
    }

    fn options(&self, cache: &Cache) -> SessionOptions {
        let mut options = SessionOptions::default();
        options.threads = self.model.threads;
        options.graph = !self.no_graph;
        options.streams = self.streams;
        options.focus = self.focus.clone();
        options.cache_dir = Some(cache.folder().into());
        options
    }

    /// Sets the given inputs, and makes up the others.
    pub fn feed(&self, session: &mut Session, inputs: &Inputs) -> Outcome {
        for (name, tensor) in inputs {
            if let Some(conversion) = session.set_input(name, tensor)? {
                say(format_args!("note: {conversion}"));
            }
        }
        let seeded = session.seed_missing_inputs(self.seed())?;
        if !seeded.is_empty() {
            say(format_args!("note: made from seed {}: {}", self.seed(), seeded.join(", ")));
        }
        Ok(())
    }
}
