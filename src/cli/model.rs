//! The arguments that say which model, for what, and in what shapes.

use std::path::{Path, PathBuf};

use clap::{Args, ValueEnum};
use indexmap::IndexMap;
use kernym::{
    Arch, Artifact, Cache, Dimensions, Isa, KernelInfo, Model, Options, Precision, Removed,
    Schedule, SessionOptions, Target,
};
use kernym_runtime::Gpu;
use kernym_runtime::manifest::{Machine, Manifest};

use super::embed::{Description, Given};
use super::inputs::{self, Inputs};
use super::read_files::ReadFiles;
use super::{Failure, Outcome, say};

#[derive(Args)]
pub struct ModelArgs {
    /// An .onnx model, a .kn program, or the folder of an artifact
    #[arg(value_name = "MODEL")]
    path: PathBuf,
    /// Where the kernels run [default: cpu]
    #[arg(long)]
    target: Option<TargetName>,
    /// The oldest GPU to run on, or sm_90a for Hopper alone [default: the one that is present, or sm_80]
    #[arg(long, value_name = "sm_NN")]
    arch: Option<Arch>,
    /// The CPU's instruction set: portable, avx2, avx512, avx512vnni or avx512bf16 [default: the best that this one has]
    #[arg(long)]
    isa: Option<Isa>,
    /// f32, tf32, f16 or bf16: storage and the operands of products [default: the model's types]
    #[arg(long, value_parser = by_name::<Precision>)]
    precision: Option<Precision>,
    /// tuned, or generic for plain loops [default: tuned]
    #[arg(long, value_parser = by_name::<Schedule>)]
    schedule: Option<Schedule>,
    /// Allow Winograd's method for 3x3 convolutions in f32 on the CPU: faster, but rounding error
    /// crosses between windows
    #[arg(long)]
    winograd: bool,
    /// Time the likeliest schedules on this machine, and remember the fastest
    #[arg(long)]
    tune: bool,
    /// Name tasks by their layer's path with a regular expression replaced, as in '^model\.='
    #[arg(long, value_name = "PATTERN=NAME", value_parser = parse_rename)]
    rename: Vec<(String, String)>,
    /// How many threads run CPU kernels [default: one for each core]
    #[arg(long, value_name = "N")]
    pub threads: Option<std::num::NonZeroUsize>,
    /// The size of a symbolic dimension
    #[arg(long, value_name = "NAME=N", value_parser = parse_dim)]
    dim: Vec<(String, usize)>,
    /// The whole shape of an input
    #[arg(long, value_name = "INPUT=1x3x224x224", value_parser = parse_shape)]
    shape: Vec<(String, Vec<usize>)>,
    /// An .npz of arrays by input name, or an .npy named for its input. Their shapes fix the
    /// model's. Missing ones are made from a seed, which `run --outputs` must then be given
    #[arg(long, value_name = "FILE")]
    inputs: Vec<PathBuf>,
    /// What comes from a program that holds the command.
    #[arg(skip)]
    pub given: Option<Given>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum TargetName {
    Cpu,
    Cuda,
}

/// What the model argument turned out to be.
pub enum Opened {
    Source(Box<Model>, Options),
    Compiled(Box<Artifact>),
}

/// How much a command needs the GPU, if its target is CUDA.
#[derive(Clone, Copy, PartialEq)]
pub enum GpuNeed {
    None,
    /// Its architecture is the default.
    IfPresent,
    Required,
}

impl ModelArgs {
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Refuses an output that would replace a file of the model's, or one of its inputs.
    pub fn protect_from(&self, outputs: impl IntoIterator<Item = impl AsRef<Path>>) -> Outcome {
        // Finding the model's files takes a pass over its graph, which a new output does not need.
        let existing: Vec<_> = outputs.into_iter().filter(|path| path.as_ref().is_file()).collect();
        if existing.is_empty() {
            return Ok(());
        }
        let mut read = ReadFiles::of_model(&self.path);
        self.inputs.iter().for_each(|path| read.add(path, "an input"));
        existing.iter().try_for_each(|output| read.protect_from(output.as_ref()))
    }

    pub fn has_input_files(&self) -> bool {
        !self.inputs.is_empty()
    }

    /// Makes CUDA the target, unless an option or an artifact says what it is.
    pub fn default_to_cuda(&mut self) {
        if self.isa.is_none() && !self.path.is_dir() {
            self.target.get_or_insert(TargetName::Cuda);
        }
    }

    pub fn open(&self, gpu: GpuNeed) -> Outcome<(Opened, Inputs)> {
        if self.path.is_dir() {
            let artifact = Artifact::open(&self.path)?;
            self.check_against(artifact.manifest())?;
            let names =
                || artifact.manifest().inputs.iter().map(|port| port.name.clone()).collect();
            let inputs = inputs::read(&self.inputs, names)?;
            return Ok((Opened::Compiled(Box::new(artifact)), inputs));
        }
        let mut dimensions = Dimensions::default();
        dimensions.named = unique("--dim", &self.dim)?;
        dimensions.shapes = unique("--shape", &self.shape)?;
        let names = || {
            let model = Model::open(&self.path, &dimensions);
            model.map_or(Vec::new(), |model| model.inputs().map(String::from).collect())
        };
        dimensions.inputs = inputs::read(&self.inputs, names)?;
        let Given { inputs, text, taken, interrupt } = self.given.clone().unwrap_or_default();
        dimensions.inputs.extend(inputs);
        let mut model = match text {
            Some(text) => Model::from_text(&self.path, &text, &dimensions),
            None => Model::open(&self.path, &dimensions),
        }?;
        model.follow(&taken);
        model.interrupt_on(interrupt);
        self.rename.iter().try_for_each(|(pattern, name)| model.rename(pattern, name))?;
        let mut options = Options::default();
        options.target = self.target(if self.tune { GpuNeed::Required } else { gpu })?;
        options.precision = self.precision;
        options.schedule = self.schedule.unwrap_or_default();
        options.winograd = self.winograd;
        if self.given.is_none() {
            model.notes().iter().for_each(|note| say(format_args!("note: {note}")));
        }
        if self.tune {
            self.tune(&mut model, &options)?;
        }
        Ok((Opened::Source(Box::new(model), options), dimensions.inputs))
    }

    fn tune(&self, model: &mut Model, options: &Options) -> Outcome {
        let (cache, mut session) = (Cache::default(), SessionOptions::default());
        (session.threads, session.cache_dir) = (self.threads, Some(cache.folder().into()));
        let progress = |done, all| say(format_args!("tuning: round {} of {all}", done + 1));
        Ok(cache.tune(model, options, &session, progress)?)
    }

    /// The model's kernels, and its source nodes that need none.
    pub fn describe(&self) -> Outcome<(Vec<KernelInfo>, Vec<Removed>)> {
        let Description { kernels, removed, .. } = self.open(GpuNeed::None)?.0.describe()?;
        Ok((kernels, removed))
    }

    fn target(&self, gpu: GpuNeed) -> Outcome<Target> {
        let refuse = |message: &str| Err(Failure::Refused(message.into()));
        match (self.target.unwrap_or(TargetName::Cpu), self.arch, self.isa) {
            (TargetName::Cpu, None, isa) => Ok(Target::Cpu(isa.unwrap_or_else(Isa::host))),
            (TargetName::Cpu, Some(_), _) => refuse("--arch needs --target cuda"),
            (TargetName::Cuda, _, Some(_)) => refuse("--isa needs --target cpu"),
            (TargetName::Cuda, asked, None) => {
                let present = match gpu {
                    GpuNeed::Required => Some(Gpu::detect()?),
                    GpuNeed::IfPresent if asked.is_none() => Gpu::detect().ok(),
                    _ => None,
                };
                let present = present.map(|gpu| gpu.arch.parse()).transpose()?;
                Ok(Target::Cuda(asked.or(present).unwrap_or(Arch::OLDEST)))
            }
        }
    }

    /// An artifact is already compiled, so an option that asks for something else is refused.
    fn check_against(&self, manifest: &Manifest) -> Outcome {
        let is_cuda = matches!(manifest.machine, Machine::Cuda { .. });
        let other_machine = |target: Target| target.machine() != manifest.machine;
        let other_dim = |(name, size): &(String, usize)| manifest.dims.get(name) != Some(size);
        let other_shape = |(name, shape): &(String, Vec<usize>)| {
            !manifest.inputs.iter().any(|port| port.name == *name && port.shape == *shape)
        };
        let shapes: Vec<_> = manifest.inputs.iter().map(|port| (&port.name, &port.shape)).collect();
        let differences = [
            (
                "--target",
                self.target.is_some_and(|name| (name == TargetName::Cuda) != is_cuda),
                json(&manifest.machine),
            ),
            (
                "--arch",
                self.arch.map(Target::Cuda).is_some_and(other_machine),
                json(&manifest.machine),
            ),
            (
                "--isa",
                self.isa.map(Target::Cpu).is_some_and(other_machine),
                json(&manifest.machine),
            ),
            (
                "--precision",
                self.precision.is_some() && self.precision != manifest.precision,
                manifest.precision.map_or("the model's own types".into(), json),
            ),
            (
                "--schedule",
                self.schedule.is_some_and(|schedule| schedule != manifest.schedule),
                json(manifest.schedule),
            ),
            ("--tune", self.tune, "schedules of its own".into()),
            ("--winograd", self.winograd, "schedules of its own".into()),
            ("--rename", !self.rename.is_empty(), "names of its own".into()),
            ("--dim", self.dim.iter().any(other_dim), json(&manifest.dims)),
            ("--shape", self.shape.iter().any(other_shape), json(shapes)),
        ];
        match differences.into_iter().find(|(_, differs, _)| *differs) {
            Some((option, _, compiled)) => Err(Failure::Refused(format!(
                "{option} differs from the artifact {}, which was compiled for {compiled}",
                self.path.display()
            ))),
            None => Ok(()),
        }
    }
}

impl Opened {
    pub fn describe(&self) -> Outcome<Description> {
        match self {
            Self::Source(model, options) => {
                let plan = model.plan(options)?;
                Ok(Description {
                    inputs: model.inputs().map(String::from).collect(),
                    input_types: model.input_types().collect(),
                    outputs: model.outputs().map(String::from).collect(),
                    kernels: plan.kernels().to_vec(),
                    removed: plan.removed(),
                })
            }
            Self::Compiled(artifact) => Description::of(artifact.manifest()),
        }
    }

    /// The inputs that a run needs values for.
    pub fn free_inputs(&self) -> Vec<&str> {
        match self {
            Self::Source(model, _) => model.inputs().collect(),
            Self::Compiled(artifact) => {
                let free = artifact.manifest().inputs.iter().filter(|it| it.fixed_bytes.is_none());
                free.map(|port| port.name.as_str()).collect()
            }
        }
    }

    pub fn into_artifact(self, cache: &Cache) -> Outcome<Artifact> {
        match self {
            Self::Source(model, options) => Ok(cache.compile(&model, &options)?),
            Self::Compiled(artifact) => Ok(*artifact),
        }
    }
}

fn json(value: impl serde::Serialize) -> String {
    serde_json::json!(value).to_string()
}

fn unique<T: Clone + PartialEq>(
    option: &str,
    pairs: &[(String, T)],
) -> Outcome<IndexMap<String, T>> {
    let all: IndexMap<_, _> = pairs.iter().cloned().collect();
    match pairs.iter().find(|(name, value)| all[name] != *value) {
        Some((name, _)) => {
            Err(Failure::Refused(format!("{option} gives `{name}` two different values")))
        }
        None => Ok(all),
    }
}

/// Parses a variant by the name that it has in a manifest.
fn by_name<T: serde::de::DeserializeOwned>(text: &str) -> Result<T, serde_json::Error> {
    serde_json::from_value(text.into())
}

fn parse_dim(text: &str) -> Result<(String, usize), String> {
    let (name, size) = text.rsplit_once('=').ok_or("expected NAME=N, such as batch=4")?;
    Ok((name.into(), parse_size(size)?))
}

fn parse_shape(text: &str) -> Result<(String, Vec<usize>), String> {
    let (name, sizes) =
        text.rsplit_once('=').ok_or("expected INPUT=SIZES, such as x=1x3x224x224")?;
    Ok((name.into(), sizes.split_terminator('x').map(parse_size).collect::<Result<_, _>>()?))
}

fn parse_rename(text: &str) -> Result<(String, String), String> {
    let (pattern, name) =
        text.rsplit_once('=').ok_or("expected PATTERN=NAME; the name may be empty")?;
    Ok((pattern.into(), name.into()))
}

fn parse_size(text: &str) -> Result<usize, String> {
    text.parse().map_err(|_| format!("`{text}` is not a size"))
}
