//! The arguments that make a command run a decoder: a prompt, and then steps of one token each.

use std::num::NonZeroUsize;
use std::ops::Range;
use std::time::{Duration, Instant};

use clap::{Args, ValueEnum};
use kernym::{
    Artifact, DType, Dimensions, KeyValueCache, Purpose, Request, Session, Sizes, Tensor,
};
use kernym_runtime::manifest::{CachePorts, Manifest, Port};
use kernym_runtime::trace::SharedTracer;

use super::session::SessionArgs;
use crate::cli::failure::{Failure, Outcome};
use crate::cli::output::note;

/// Long enough for clocks and caches to settle.
const WARM_UP: Duration = Duration::from_millis(200);

#[derive(Args)]
pub struct GenerationArgs {
    /// Run an ONNX decoder with its cache in place, first on a prompt of N tokens
    #[arg(long, value_name = "N", requires = "steps")]
    prompt: Option<NonZeroUsize>,
    /// After the prompt, run M steps of one token
    #[arg(long, value_name = "M", requires = "prompt")]
    steps: Option<NonZeroUsize>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Phase {
    Prompt,
    Decode,
}

#[derive(Clone, Copy)]
pub struct Lengths {
    pub prompt: usize,
    pub steps: usize,
}

/// A decoder with the inputs of each run. Run 0 is the prompt.
pub struct Generation {
    pub session: Session,
    pub lengths: Lengths,
    pub batch: usize,
    /// The time to read the model, compile it or find it in the cache, and load it.
    pub compile_time: Duration,
    cache: KeyValueCache,
    inputs: Vec<Vec<Tensor>>,
}

impl Phase {
    pub const ALL: [Self; 2] = [Self::Prompt, Self::Decode];

    pub fn name(self) -> &'static str {
        match self {
            Self::Prompt => "prompt",
            Self::Decode => "decode",
        }
    }
}

impl GenerationArgs {
    /// If these arguments were given, has `session` compile its model with room for every token.
    pub fn apply(&self, session: &mut SessionArgs) -> Option<Lengths> {
        let (prompt, steps) = (self.prompt?.get(), self.steps?.get());
        session.model.keep_cache(prompt.saturating_add(steps));
        Some(Lengths { prompt, steps })
    }

    /// If these arguments were given, loads the decoder and warms it up.
    pub fn load(&self, session: &mut SessionArgs) -> Outcome<Option<Generation>> {
        let Some(lengths) = self.apply(session) else { return Ok(None) };
        let start = Instant::now();
        let (request, opened) = session.open(Purpose::Run)?;
        let artifact = opened.into_artifact(&request.cache)?;
        Generation::new(&request, &artifact, lengths, session.seed(), start).map(Some)
    }
}

impl Lengths {
    pub fn runs(self, phase: Phase) -> Range<usize> {
        match phase {
            Phase::Prompt => 0..1,
            Phase::Decode => 1..self.steps + 1,
        }
    }

    /// The positions that `run` adds to the cache.
    pub fn positions(self, run: usize) -> Range<usize> {
        if run == 0 { 0..self.prompt } else { self.prompt + run - 1..self.prompt + run }
    }

    /// The sizes of `run`. The dimensions that neither it nor `given` decides keep their examples.
    pub fn sizes(self, manifest: &Manifest, given: &Dimensions, run: usize) -> Outcome<Sizes> {
        let (ports, positions) = (cache_ports(manifest)?, self.positions(run));
        let before = if ports.writes.is_appended() { positions.start } else { 0 };
        let (past, present) = ([before, 0], [before + positions.len(), 0, positions.len()]);
        let shape_of = |port: &Port| {
            let stated = given.shapes.get(&port.name).map(Vec::as_slice);
            stated.or_else(|| Some(given.inputs.get(&port.name)?.shape()))
        };
        let mut shapes = Vec::from_iter(manifest.inputs.iter().map(shape_of));
        (shapes[ports.past_length], shapes[ports.present_length]) =
            (Some(&past[..]), Some(&present[..]));
        let complete = |named| manifest.complete_sizes(&shapes, &named).map(|(sizes, _)| sizes);
        // GroupQueryAttention takes the whole length from a dimension of its own, such as its mask's.
        let as_total = |name: &String| {
            let mut named = given.named.clone();
            named.entry(name.clone()).or_insert(positions.end);
            complete(named).ok()
        };
        complete(given.named.clone()).or_else(|error| {
            let mut dims = manifest.open.iter().flat_map(|open| &open.dims);
            dims.find_map(|dim| as_total(&dim.name)).ok_or_else(|| {
                let (added, past) = (positions.len(), positions.start);
                Failure::Refused(format!(
                    "the model cannot take {added} tokens after {past}: {error}"
                ))
            })
        })
    }
}

impl Generation {
    /// `start` is when compiling began.
    pub fn new(
        request: &Request,
        artifact: &Artifact,
        lengths: Lengths,
        seed: u64,
        start: Instant,
    ) -> Outcome<Self> {
        let (model, given) = (request.load_artifact(artifact)?, &request.settings.dimensions);
        let (manifest, compile_time) = (model.manifest(), start.elapsed());
        let [first, last] = [0, lengths.steps].map(|run| lengths.sizes(manifest, given, run));
        let (first, last, mut cache) = (first?, last?, KeyValueCache::default());
        let sized = |port: &Port, sizes: &Sizes| {
            let position = manifest.inputs.iter().position(|it| it.name == port.name);
            Port { shape: sizes.inputs[position.expect("it is an input")].clone(), ..port.clone() }
        };
        let [ports, _] = manifest.callers_ports();
        if let Some(name) =
            given.inputs.keys().find(|name| ports.iter().all(|it| it.name != **name))
        {
            return Err(Failure::Refused(format!(
                "--inputs gives `{name}`, which a step does not take"
            )));
        }
        let value = |port: &Port, run: usize| -> Outcome<Tensor> {
            Ok(match given.inputs.get(&port.name) {
                Some(tensor) => kernym_runtime::accept_input(port, tensor)?.0,
                None => counts(port, lengths.positions(run))
                    .unwrap_or_else(|| port.seeded(seed.wrapping_add(run as u64))),
            })
        };
        // Such an input is an encoder's result, which a real decoder does not copy at each step.
        for port in ports.iter().filter(|port| port.dtype.is_float() && !port.shape.is_empty()) {
            if sized(port, &first).shape == sized(port, &last).shape {
                cache.hold(&model, &port.name, &value(&sized(port, &first), 0)?)?;
            }
        }
        let inputs_of = |run| -> Outcome<Vec<Tensor>> {
            let sizes = lengths.sizes(manifest, given, run)?;
            cache.step_inputs(manifest).iter().map(|it| value(&sized(it, &sizes), run)).collect()
        };
        let inputs = (0..=lengths.steps).map(inputs_of).collect::<Outcome<_>>()?;
        let made = ports.iter().map(|it| &*it.name).filter(|it| !given.inputs.contains_key(*it));
        note(format_args!("made from seed {seed}: {}", Vec::from_iter(made).join(", ")));

        let batch = first.inputs[cache_ports(manifest)?.tensors[0].input][0];
        let session = model.session_for_lending()?;
        let mut generation = Self { session, lengths, batch, compile_time, cache, inputs };
        let start = Instant::now();
        while generation.cache.length() == 0 || start.elapsed() < WARM_UP {
            (0..=lengths.steps).try_for_each(|run| generation.run(run, None))?;
        }
        Ok(generation)
    }

    /// Takes the cache back to where `run` starts, and runs it. The runs before it must have run.
    pub fn run(&mut self, run: usize, tracer: Option<&SharedTracer>) -> kernym_runtime::Result<()> {
        self.cache.truncate(self.lengths.positions(run).start);
        let mut step =
            |session: &mut Session| self.cache.step_without_outputs(session, &self.inputs[run]);
        match tracer {
            Some(tracer) => tracer.record(&mut self.session, step),
            None => step(&mut self.session),
        }
    }
}

fn cache_ports(manifest: &Manifest) -> Outcome<&CachePorts> {
    let missing = || Failure::Refused("--prompt needs an ONNX decoder that has a cache".into());
    manifest.cache.as_ref().ok_or_else(missing)
}

/// The value of an input that says where the new `positions` are, going by the names that ONNX's and
/// ONNX Runtime's operators give such inputs. With a seeded value, attention would skip its keys.
fn counts(port: &Port, positions: Range<usize>) -> Option<Tensor> {
    let has = |words: &[&str]| words.iter().any(|word| port.name.contains(word));
    let values = match () {
        _ if port.fixed_bytes.is_some() => return None,
        _ if has(&["position"]) => positions,
        _ if has(&["write_indices", "past_seq"]) => positions.start..positions.start + 1,
        _ if has(&["seqlens_k"]) => positions.end - 1..positions.end,
        _ if has(&["nonpad_kv_seqlen", "total_seq"]) => positions.end..positions.end + 1,
        _ => return None,
    };
    let row = values.take(port.shape.last().map_or(1, |&it| it));
    let all = Vec::from_iter(row.cycle().take(port.shape.iter().product()).map(|it| it as i64));
    let tensor = Tensor::from_slice(&port.shape, &all).ok()?;
    match port.dtype {
        DType::I64 => Some(tensor),
        DType::I32 => Some(tensor.map(|it: i64| it as i32)),
        _ => None,
    }
}
