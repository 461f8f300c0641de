//! The arguments that choose a model, its target and its shapes. They become a [`Request`].

use std::path::{Path, PathBuf};
use std::sync::Arc;

use clap::Args;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use kernym::client::{ReadFiles, parse};
use kernym::{
    Arch, CacheSettings, Description, Event, Isa, Model, ModelSource, Opened, Precision, Purpose,
    Quantization, Request, Schedule, TargetKind,
};

use super::inputs;
use crate::cli::failure::{Failure, Outcome};
use crate::cli::output::{note, say};
use crate::cli::spelling::note_text;

#[derive(Args)]
pub struct ModelArgs {
    /// An .onnx model, a .kn program, or the folder of an artifact
    #[arg(value_name = "MODEL")]
    path: PathBuf,
    /// Where the kernels run [default: cpu]
    #[arg(long, value_parser = target_parser())]
    target: Option<TargetKind>,
    /// The oldest architecture to run on, such as sm_80, or one GPU, such as a100 or h100 [default: the
    /// GPU that is present, or sm_80]
    #[arg(long, value_name = "sm_NN|GPU")]
    arch: Option<Arch>,
    /// The CPU's instruction set: portable, avx2, avx512, avx512vnni or avx512bf16 [default: the best that this one has]
    #[arg(long)]
    isa: Option<Isa>,
    /// f32, tf32, f16 or bf16: storage and the operands of products [default: the model's types]
    #[arg(long, value_parser = parse::variant::<Precision>)]
    precision: Option<Precision>,
    /// tuned, or generic for plain loops [default: tuned]
    #[arg(long, value_parser = parse::variant::<Schedule>)]
    schedule: Option<Schedule>,
    /// Allow Winograd's method for 3x3 convolutions in f32 on the CPU: faster, but rounding error
    /// crosses between windows
    #[arg(long)]
    winograd: bool,
    /// Round the float weights of matrix products to int4 or int8; `verify` reports the error
    #[arg(long, value_name = "int4|int8")]
    quantize: Option<Quantization>,
    /// Time the likeliest schedules on this machine, and remember the fastest
    #[arg(long)]
    tune: bool,
    /// Name tasks by their layer's path with a regular expression replaced, as in '^model\.='
    #[arg(long, value_name = "PATTERN=NAME", value_parser = parse::rename_rule)]
    rename: Vec<(String, String)>,
    /// How many threads run CPU kernels [default: one for each core]
    #[arg(long, value_name = "N")]
    threads: Option<std::num::NonZeroUsize>,
    /// The size of a symbolic dimension, or a range in which it stays open, both ends included
    #[arg(long, value_name = "NAME=N|LOW..HIGH", value_parser = parse::named_dim)]
    dim: Vec<(String, parse::DimValue)>,
    /// The whole shape of an input
    #[arg(long, value_name = "INPUT=1x3x224x224", value_parser = parse::named_shape)]
    shape: Vec<(String, Vec<usize>)>,
    /// An .npz of arrays by input name, or an .npy named for its input. Their shapes are the
    /// run's. Missing ones are made from a seed, which `run --outputs` must then be given
    #[arg(long, value_name = "FILE")]
    inputs: Vec<PathBuf>,
    #[arg(skip)]
    cache: Option<CacheSettings>,
}

impl ModelArgs {
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Refuses an output that would replace one of the model's files, or one of its inputs.
    pub fn protect_from(&self, outputs: impl IntoIterator<Item = impl AsRef<Path>>) -> Outcome {
        // Finding the model's files takes a pass over its graph, which a new output does not need.
        let existing: Vec<_> = outputs.into_iter().filter(|path| path.as_ref().is_file()).collect();
        if existing.is_empty() {
            return Ok(());
        }
        let mut read = ReadFiles::of_model(&self.path);
        self.inputs.iter().for_each(|path| read.add(path, "an input"));
        Ok(existing.iter().try_for_each(|output| read.protect_from(output.as_ref()))?)
    }

    pub fn has_input_files(&self) -> bool {
        !self.inputs.is_empty()
    }

    /// Makes CUDA the target, unless an option or an artifact says what it is.
    pub fn default_to_cuda(&mut self) {
        if self.isa.is_none() && !self.path.is_dir() {
            self.target.get_or_insert(TargetKind::Cuda);
        }
    }

    /// Compiles the model as a decoder, with a cache of `capacity` positions and open dimensions.
    pub fn keep_cache(&mut self, capacity: usize) {
        self.cache = Some(CacheSettings::new(capacity));
    }

    /// Reads the model. The request that comes with it holds the arrays of `--inputs`.
    pub fn open(&self, purpose: Purpose) -> Outcome<(Request, Opened)> {
        let mut request = self.request()?;
        if self.path.is_dir() {
            // The arrays do not affect an artifact, so it is opened first and asked for its inputs.
            let opened = request.open(purpose)?;
            let names = || opened.describe().map_or(Vec::new(), |artifact| artifact.inputs);
            request.settings.dimensions.inputs = inputs::read(&self.inputs, names)?;
            return Ok((request, opened));
        }
        let dimensions = &mut request.settings.dimensions;
        let names = || {
            let model = Model::open(&self.path, dimensions);
            model.map_or(Vec::new(), |model| model.inputs().map(String::from).collect())
        };
        dimensions.inputs = inputs::read(&self.inputs, names)?;
        let opened = request.open(purpose)?;
        Ok((request, opened))
    }

    pub fn describe(&self) -> Outcome<Description> {
        Ok(self.open(Purpose::Describe)?.1.describe()?)
    }

    fn request(&self) -> Outcome<Request> {
        let refuse = |option| move |problem| Failure::Refused(format!("{option}: {problem}"));
        let mut request = Request::new(ModelSource::Path(self.path.clone()));
        request.on_event = Arc::new(show_event);
        let settings = &mut request.settings;
        settings.target = self.target;
        settings.arch = self.arch;
        settings.isa = self.isa;
        settings.precision = self.precision;
        settings.schedule = self.schedule;
        settings.winograd = self.winograd;
        settings.quantize = self.quantize;
        settings.tune = self.tune;
        settings.rename = self.rename.clone();
        parse::add_dims(&mut settings.dimensions, &self.dim).map_err(refuse("--dim"))?;
        settings.dimensions.shapes = parse::unique(&self.shape).map_err(refuse("--shape"))?;
        settings.dimensions.open = self.cache.is_some();
        settings.dimensions.cache = self.cache.clone();
        settings.session.threads = self.threads;
        Ok(request)
    }
}

/// It lists the possible values, so that help and shell completions can show them.
fn target_parser() -> impl TypedValueParser<Value = TargetKind> {
    PossibleValuesParser::new(TargetKind::ALL.iter().map(|kind| kind.name()))
        .try_map(|name| name.parse::<TargetKind>())
}

fn show_event(event: Event) {
    match event {
        Event::Note(text) => note(note_text(text)),
        Event::TuningRound { round, rounds } => {
            say(format_args!("tuning: round {round} of {rounds}"));
        }
    }
}
