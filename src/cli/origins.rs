//! What a report needs of a model, and of the machine that ran it.

use std::ffi::OsString;
use std::num::NonZeroUsize;
use std::path::PathBuf;

use clap::{ArgGroup, Args};
use kernym_report::{Origin, Origins, Profile, Roofline, spinner};
use kernym_runtime::Gpu;
use kernym_runtime::manifest::Machine;

use super::forward::Forwarded;
use super::model::{GpuNeed, ModelArgs, Opened};
use super::{Outcome, say};
use crate::{DType, Precision, Target, Work};

const MODEL_HELP: &str = "The model that ran, with the options that it ran with";

/// A model and its options, for a command that can do without.
#[derive(Args)]
#[command(
    mut_arg("path", |path| path.long("model").required(false).help(MODEL_HELP).display_order(0)),
    mut_group("ModelArgs", |group: ArgGroup| group.requires("path"))
)]
pub struct OptionalModel {
    #[command(flatten, next_help_heading = "Model")]
    model: Option<Forwarded<ModelArgs>>,
}

/// A model, as a report sees it.
#[derive(Default)]
pub struct Known {
    pub origins: Origins,
    /// The command that runs it on a GPU.
    pub command: Vec<String>,
    pub is_cuda: bool,
    /// That of its products.
    precision: Option<Precision>,
    threads: Option<NonZeroUsize>,
}

impl OptionalModel {
    pub fn protect_from(&self, output: Option<&PathBuf>) -> Outcome {
        self.model.as_ref().map_or(Ok(()), |model| model.protect_from(output))
    }

    /// Its target, unless one is given, is the profile's.
    pub fn open(self, profile: &Profile) -> Outcome<Known> {
        let Some(mut model) = self.model else { return Ok(Known::default()) };
        if profile.is_gpu() {
            model.default_to_cuda();
        }
        let _busy = spinner("reading the model");
        let (opened, _) = model.open(GpuNeed::IfPresent)?;
        Known::new(&opened, &model, model.words(&CPU_OPTIONS))
    }
}

/// The options that a command for the GPU leaves out.
pub const CPU_OPTIONS: [&str; 3] = ["target", "isa", "threads"];

impl Known {
    /// `words` are the model's arguments, less [`CPU_OPTIONS`].
    pub fn new(
        opened: &Opened,
        model: &ModelArgs,
        words: impl Iterator<Item = OsString>,
    ) -> Outcome<Self> {
        let mut known = Self { threads: model.threads, ..Self::default() };
        match opened {
            Opened::Source(model, options) => {
                (known.is_cuda, known.precision) =
                    (matches!(options.target, Target::Cuda(_)), options.precision);
                let plan = model.plan(options)?;
                for (kernel, task) in plan.kernels().iter().cloned().zip(plan.task_texts()) {
                    known.infer_precision(&kernel.work);
                    let mut origin = Origin::default();
                    (origin.layer, origin.sources) = (kernel.layer, kernel.sources);
                    (origin.schedule, origin.work, origin.task) =
                        (kernel.schedule, kernel.work, Some(task));
                    known.origins.add(kernel.symbol.as_str(), origin);
                }
                plan.removed().into_iter().for_each(|node| known.origins.add_removed(node.source));
            }
            Opened::Compiled(artifact) => {
                let manifest = artifact.manifest();
                (known.is_cuda, known.precision) =
                    (matches!(manifest.machine, Machine::Cuda { .. }), manifest.precision);
                manifest.kernels.iter().for_each(|kernel| known.infer_precision(&kernel.work));
                known.origins.add_manifest(manifest);
            }
        }
        if known.is_cuda || matches!(opened, Opened::Source(..)) {
            let words = words.map(|word| word.to_string_lossy().into_owned());
            let [program, target] =
                [["kernym", "run"], ["--target", "cuda"]].map(|words| words.map(String::from));
            known.command = program.into_iter().chain(words).chain(target).collect();
        }
        Ok(known)
    }

    fn infer_precision(&mut self, work: &Work) {
        self.precision =
            self.precision.or(work.reads.iter().find_map(|tensor| match tensor.dtype {
                DType::F16 => Some(Precision::F16),
                DType::Bf16 => Some(Precision::Bf16),
                _ => None,
            }));
    }

    /// Measures this machine, if the model's kernels are in the profile and it could be from here.
    pub fn roofline(&self, profile: &Profile) -> Option<Roofline> {
        profile.symbols().find(|name| self.origins.contains(name))?;
        let busy = spinner("measuring the roofline");
        if !profile.is_gpu() {
            // Samples add up the time of all threads, so they are set against one.
            let threads = self.threads.or(std::thread::available_parallelism().ok());
            return Some(Roofline::of_cpu(
                threads.filter(|_| !profile.is_sampled()).map_or(1, usize::from),
            ));
        }
        let measured = match (Gpu::detect(), profile.gpu_name()) {
            (Err(_), _) => Err("this machine has no GPU to measure".into()),
            (Ok(gpu), Some(name)) if gpu.name != name => Err(format!("this GPU is not an {name}")),
            _ => Roofline::of_gpu(self.precision.unwrap_or(Precision::F32))
                .map_err(|error| error.to_string()),
        };
        drop(busy);
        measured.map_err(|why| say(format_args!("note: {why}; --peak gives a roofline"))).ok()
    }
}
