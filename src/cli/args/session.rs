//! The arguments of the commands that run a model.

use std::num::NonZeroUsize;
use std::time::{Duration, Instant};

use clap::Args;
use kernym::{Opened, Purpose, Request, Session};

use super::model::ModelArgs;
use super::sizes::given_sizes;
use crate::cli::failure::{Failure, Outcome};
use crate::cli::output::note;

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
    /// Under a profiler, run just as with none: as a graph whose kernels start early, with no NVTX
    /// ranges
    #[arg(long)]
    real_run: bool,
    /// Show profilers and tools only the kernels with this symbol or layer; * stands for any text
    #[arg(long, value_name = "PATTERN")]
    focus: Option<String>,
    /// The seed of the inputs that are not given, and of random operators [default: 0]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
}

/// A model that is ready to run.
pub struct Loaded {
    pub session: Session,
    /// The time to read the model, compile it or find it in the cache, and load it.
    pub compile_time: Duration,
}

impl SessionArgs {
    pub fn seed(&self) -> u64 {
        self.seed.unwrap_or(0)
    }

    pub fn has_focus(&self) -> bool {
        self.focus.is_some()
    }

    /// As [`ModelArgs::open`], and the request also has the settings for running.
    pub fn open(&self, purpose: Purpose) -> Outcome<(Request, Opened)> {
        let (mut request, opened) = self.model.open(purpose)?;
        let session = &mut request.settings.session;
        session.graph = !self.no_graph;
        session.real_run = self.real_run;
        session.streams = self.streams;
        session.focus = self.focus.clone();
        session.seed = self.seed();
        Ok((request, opened))
    }

    pub fn load(&self) -> Outcome<Loaded> {
        self.load_checked(|_, _| Ok(()))
    }

    /// Refuses `--inputs` that give only some of the inputs, unless `--seed` is given too. It is for
    /// results that are saved, which would be mistaken for the results of the user's own data.
    pub fn load_with_all_inputs(&self) -> Outcome<Loaded> {
        self.load_checked(|request, opened| {
            let given = &request.settings.dimensions.inputs;
            let mut missing = required_inputs(opened);
            missing.retain(|name| !given.contains_key(*name));
            if missing.is_empty() || self.seed.is_some() || !self.model.has_input_files() {
                return Ok(());
            }
            Err(Failure::Refused(format!(
                "missing inputs: {missing:?}, as --inputs gives only {:?}; give them too, or have \
                 them made up with --seed",
                Vec::from_iter(given.keys())
            )))
        })
    }

    fn load_checked(&self, check: impl FnOnce(&Request, &Opened) -> Outcome) -> Outcome<Loaded> {
        let start = Instant::now();
        let (request, opened) = self.open(Purpose::Run)?;
        check(&request, &opened)?;
        let mut session =
            request.load_artifact(&opened.into_artifact(&request.cache)?)?.session()?;
        let compile_time = start.elapsed();
        self.set_inputs(&mut session, &request)?;
        Ok(Loaded { session, compile_time })
    }

    /// Sets the inputs that `request` has arrays for, and makes the others from the seed.
    pub fn set_inputs(&self, session: &mut Session, request: &Request) -> Outcome {
        let manifest = session.manifest();
        if manifest.open.is_some() {
            let (sizes, free) = given_sizes(manifest, &request.settings.dimensions)?;
            let remedy =
                if self.model.path().is_dir() { "--dim NAME=N or " } else { "--shape or " };
            for dim in free {
                let (name, size) = (&dim.name, sizes.inputs[dim.input][dim.axis]);
                note(format_args!(
                    "dimension `{name}` is open, and this run has the example size {size}; choose it with {remedy}--inputs"
                ));
            }
            session.set_input_shapes(&sizes.inputs)?;
        }
        for (name, tensor) in &request.settings.dimensions.inputs {
            if let Some(conversion) = session.set_input(name, tensor)? {
                note(conversion);
            }
        }
        let seeded = session.seed_missing_inputs(self.seed())?;
        if !seeded.is_empty() {
            note(format_args!("made from seed {}: {}", self.seed(), seeded.join(", ")));
        }
        Ok(())
    }
}

/// The inputs that a run needs values for. An artifact holds the values that were compiled in.
fn required_inputs(opened: &Opened) -> Vec<&str> {
    match opened {
        Opened::Model(model, _) => model.inputs().collect(),
        Opened::Artifact(artifact) => {
            let free = artifact.manifest().inputs.iter().filter(|port| port.fixed_bytes.is_none());
            free.map(|port| port.name.as_str()).collect()
        }
    }
}
