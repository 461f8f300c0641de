//! `kernym profile`.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read, Seek};
use std::num::NonZeroUsize;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, fs};

use clap::{Args, ValueEnum};
use kernym::{Artifact, Purpose, Request};
use kernym_format::files::{Staging, replace_file};
use kernym_report::{Tool, shell_line, spinner};

use super::perf_fifos::{PERF_FIFOS, PerfFifos};
use crate::cli::args::forward::Forwarded;
use crate::cli::args::generation::{Generation, GenerationArgs, Lengths, Phase};
use crate::cli::args::profiled_model::{CPU_OPTIONS, ProfiledModel};
use crate::cli::args::report::ShowArgs;
use crate::cli::args::session::SessionArgs;
use crate::cli::args::sizes::given_sizes;
use crate::cli::failure::{Failure, Outcome};
use crate::cli::output::say;

const NSYS_RUNS: usize = 20;
/// At perf's 4,000 samples a second, a kernel with 1% of the time is measured to within a ninth.
const PERF_TIME: Duration = Duration::from_secs(2);

/// Run the model under nsys, ncu or perf with the right flags, keep its file, and report it
#[derive(Args)]
#[command(
    after_help = "Example: kernym profile model.onnx --with ncu --layer encoder.layer.3 -- --set full",
    mut_arg("focus", |focus| focus.hide(true))
)]
pub struct Profile {
    /// The profiler; nsys and ncu imply --target cuda
    #[arg(long, value_name = "PROFILER")]
    with: With,
    /// How many runs to profile, after a warm-up [default: 20 for nsys, 1 for ncu, 2 s for perf]
    #[arg(long, value_name = "N")]
    runs: Option<NonZeroUsize>,
    /// Where to keep the profiler's own file; in a folder, it gets a new name [default: here]
    #[arg(short, long, value_name = "PATH")]
    output: Option<PathBuf>,
    #[command(flatten)]
    show: ShowArgs,
    #[command(flatten, next_help_heading = "Model")]
    session: Forwarded<SessionArgs>,
    #[command(flatten)]
    generation: Forwarded<GenerationArgs>,
    /// More flags for the profiler
    #[arg(last = true, value_name = "FLAGS", help_heading = None)]
    flags: Vec<OsString>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum With {
    Nsys,
    Ncu,
    Perf,
}

impl Profile {
    pub fn execute(mut self) -> Outcome {
        let (tool, needs_cuda) = (self.with.tool(), self.with != With::Perf);
        let lengths = self.generation.apply(&mut self.session);
        let outputs = self.outputs(lengths)?;
        self.session.model.protect_from(outputs.iter().map(|it| &it.1).chain(&self.show.html))?;
        let program = tool.find()?;
        if self.session.has_focus() {
            return Err(Failure::Refused(
                "`profile` picks kernels with --layer, not --focus".into(),
            ));
        }
        if needs_cuda {
            self.session.model.default_to_cuda();
        }
        let (request, opened) = self.session.open(Purpose::Compile)?;
        let mut model = ProfiledModel::new(&request, &opened, self.session.words(&CPU_OPTIONS))?;
        if model.is_cuda != needs_cuda {
            let (sees, other) = if needs_cuda { ("CUDA", "perf") } else { ("CPU", "nsys") };
            return Err(Failure::Refused(format!(
                "{tool} sees only {sees} kernels; use --with {other} for this target"
            )));
        }
        let picked = self
            .show
            .rows
            .layer
            .as_deref()
            .map(|pattern| model.origins.pick(pattern))
            .transpose()?;

        // The profiled process then finds it in the cache.
        let busy = spinner("compiling");
        let artifact = opened.into_artifact(&request.cache)?;
        drop(busy);
        let fifos =
            (self.with == With::Perf).then(|| PerfFifos::take(&request.cache)).transpose()?;
        let fifos = fifos.as_ref().map(PerfFifos::folder);
        for (phase, output) in &outputs {
            let runs = match (self.runs, self.with, lengths.zip(*phase)) {
                (Some(runs), ..) => runs.get(),
                (None, With::Nsys, None) => NSYS_RUNS,
                (None, With::Nsys, Some((it, phase))) => NSYS_RUNS.div_ceil(it.runs(phase).len()),
                (None, With::Ncu, _) => 1,
                (None, With::Perf, phase) => self.runs_for_perf(&request, &artifact, phase)?,
            };
            let command = |output: &Path| {
                let mut words = vec![program.clone().into()];
                words.extend(self.with.flags(output, picked.as_deref(), fifos));
                words.extend(self.flags.iter().cloned());
                words.extend(self.replay(runs, fifos));
                words.extend(self.generation.words(&[]));
                words.extend(phase.map(|phase| format!("--phase={}", phase.name()).into()));
                words
            };
            say(format_args!("$ {}", shell_line(command(output))));
            keeping_previous(output, |file| record(tool, &command(file), file))?;
            let viewer = self.with.viewer(output);
            say(format_args!("kept {}, which opens with: {viewer}", output.display()));
        }

        let (manifest, given) = (artifact.manifest(), &request.settings.dimensions);
        if manifest.open.is_some() {
            model.origins = kernym_report::Origins::default();
            match (lengths, &outputs[..]) {
                (None, _) => model.origins.add_run(manifest, &given_sizes(manifest, given)?.0),
                (Some(lengths), [(Some(phase), _)]) => {
                    let runs = lengths.runs(*phase);
                    let middle = lengths.sizes(manifest, given, runs.start + runs.len() / 2)?;
                    model.origins.add_run(manifest, &middle);
                }
                _ => model.origins.add_manifest(manifest),
            }
        }
        let profile = self.show.rows.select(read(&outputs)?)?;
        self.show.show(&outputs[0].1, &profile, model)
    }

    /// The files to make. Not every profiler can mark phases, so each phase has a file of its own.
    fn outputs(&self, lengths: Option<Lengths>) -> Outcome<Vec<(Option<Phase>, PathBuf)>> {
        let phases = match (lengths, &self.show.rows.phase) {
            (None, _) => vec![None],
            (_, None) => Phase::ALL.map(Some).into(),
            (_, Some(name)) => vec![Some(Phase::from_str(name, false).map_err(|_| {
                Failure::Refused(format!("no phase is called `{name}`; choose prompt or decode"))
            })?)],
        };
        let for_phases = |path: PathBuf| {
            let with_phase = |&phase: &Option<Phase>| (phase, self.with.file_for(&path, phase));
            Vec::from_iter(phases.iter().map(with_phase))
        };
        let is_free = |path: &Path| for_phases(path.into()).iter().all(|it| !it.1.exists());
        Ok(for_phases(self.output_path(is_free)))
    }

    fn runs_for_perf(
        &self,
        request: &Request,
        artifact: &Artifact,
        phase: Option<(Lengths, Phase)>,
    ) -> Outcome<usize> {
        if let Some((lengths, phase)) = phase {
            let (seed, now) = (self.session.seed(), Instant::now());
            let mut generation = Generation::new(request, artifact, lengths, seed, now)?;
            return runs_in_perf_time(|| {
                lengths.runs(phase).try_for_each(|run| generation.run(run, None))
            });
        }
        let mut session = request.load_artifact(artifact)?.session()?;
        self.session.set_inputs(&mut session, request)?;
        session.run()?;
        runs_in_perf_time(|| session.launch())
    }

    /// The file that was asked for, with the extension that the profiler requires. If none was
    /// asked for, or a folder was, it is a name that is not in use yet.
    fn output_path(&self, is_free: impl Fn(&Path) -> bool) -> PathBuf {
        let extension = self.with.extension();
        let Some(asked) = self.output.as_ref().filter(|path| !path.is_dir()) else {
            let folder = Path::new(".").join(self.output.clone().unwrap_or_default());
            let stem =
                self.session.model.path().file_stem().unwrap_or("model".as_ref()).to_string_lossy();
            let numbered = (2..).map(|number| format!("{stem}-{number}"));
            let mut paths = [stem.to_string()]
                .into_iter()
                .chain(numbered)
                .map(|name| folder.join(format!("{name}.{extension}")));
            return paths.find(|path| is_free(path)).expect("numbers do not run out");
        };
        // perf takes `-` for stdout, and all take a leading dash for an option.
        let path = Path::new(".").join(asked);
        let is_complete =
            self.with == With::Perf || path.extension().is_some_and(|given| given == extension);
        if is_complete { path } else { path.with_added_extension(extension) }
    }

    /// The command line that runs `kernym replay`. It repeats every word before `profile`, because
    /// the Python package's command is started as an interpreter and a script.
    fn replay(&self, runs: usize, fifos: Option<&Path>) -> Vec<OsString> {
        let mut started = env::args_os();
        let mut words = Vec::from_iter(started.next());
        words.extend(started.take_while(|word| word != "profile"));
        words.extend(["replay".into(), format!("--runs={runs}").into()]);
        match self.with {
            With::Perf => {
                words.extend(fifos.iter().flat_map(|it| ["--perf-control".into(), it.into()]))
            }
            With::Nsys => words.push("--target=cuda".into()),
            // ncu runs each kernel alone anyway, and not all its metrics work inside a graph.
            With::Ncu => words.extend(["--target=cuda", "--no-graph"].map(OsString::from)),
        }
        words.extend(self.session.words(if self.with == With::Ncu {
            &["target", "no_graph"]
        } else {
            &["target"]
        }));
        words
    }
}

fn runs_in_perf_time(mut run: impl FnMut() -> kernym_runtime::Result<()>) -> Outcome<usize> {
    let (start, mut runs) = (Instant::now(), 0_u32);
    while start.elapsed() < PERF_TIME / 20 {
        run()?;
        runs += 1;
    }
    Ok(PERF_TIME.div_duration_f64(start.elapsed() / runs.max(1)).ceil() as usize)
}

fn read(outputs: &[(Option<Phase>, PathBuf)]) -> Outcome<kernym_report::Profile> {
    let mut phases = Vec::new();
    for (phase, path) in outputs {
        let profile = kernym_report::Profile::read(path)?;
        let Some(phase) = phase else { return Ok(profile) };
        phases.push((phase.name().into(), profile));
    }
    Ok(kernym_report::Profile::of_phases(phases).expect("there is a phase"))
}

impl With {
    /// `path`, with the name of `phase` before the extension.
    fn file_for(self, path: &Path, phase: Option<Phase>) -> PathBuf {
        let Some(phase) = phase else { return path.into() };
        let (whole, ending) =
            (path.as_os_str().as_encoded_bytes(), format!(".{}", self.extension()));
        let stem = whole.strip_suffix(ending.as_bytes()).unwrap_or(whole);
        let name = [stem, b".", phase.name().as_bytes(), &whole[stem.len()..]].concat();
        OsString::from_vec(name).into()
    }

    fn tool(self) -> Tool {
        match self {
            Self::Nsys => Tool::Nsys,
            Self::Ncu => Tool::Ncu,
            Self::Perf => Tool::Perf,
        }
    }

    fn extension(self) -> &'static str {
        match self {
            Self::Nsys => "nsys-rep",
            Self::Ncu => "ncu-rep",
            Self::Perf => "perf.data",
        }
    }

    fn viewer(self, output: &Path) -> String {
        let program = match self {
            Self::Nsys => "nsys-ui",
            Self::Ncu => "ncu-ui",
            Self::Perf => "perf report -i",
        };
        format!("{program} {}", shell_line([output]))
    }

    /// Each profiler starts switched off, and `replay` switches it on after the warm-up.
    fn flags(self, output: &Path, picked: Option<&[&str]>, fifos: Option<&Path>) -> Vec<OsString> {
        let fixed = match self {
            Self::Nsys => {
                "profile --trace=cuda --cuda-graph-trace=node --sample=none --cpuctxsw=none \
                 --capture-range=cudaProfilerApi --capture-range-end=stop --force-overwrite=true"
            }
            // By default ncu lowers the clocks and empties the caches, as no real run does.
            Self::Ncu => {
                "--profile-from-start off --clock-control none --cache-control none --force-overwrite"
            }
            // A timer works in virtual machines too, and user time needs no privilege.
            Self::Perf => "record -e cpu-clock:u --no-buildid-cache --delay=-1",
        };
        let mut flags: Vec<OsString> = fixed.split(' ').map(OsString::from).collect();
        if self == Self::Ncu {
            flags.extend(["-k".into(), kernel_filter(picked).into()]);
        }
        if let Some(fifos) = fifos {
            let [control, ack] = PERF_FIFOS.map(|name| fifos.join(name));
            flags.push(format!("--control=fifo:{},{}", control.display(), ack.display()).into());
        }
        // NVIDIA's tools expand `%h` and the like in a file's name.
        let bytes = output.as_os_str().as_encoded_bytes().iter();
        let escaped =
            bytes.flat_map(|&byte| vec![byte; 1 + usize::from(byte == b'%' && self != Self::Perf)]);
        flags.extend(["-o".into(), OsString::from_vec(escaped.collect())]);
        flags
    }
}

/// ncu is given the symbols that matched, never the user's pattern. Symbols have no characters that
/// are special in a regular expression, so they need no escaping.
fn kernel_filter(picked: Option<&[&str]>) -> String {
    match picked {
        None => "regex:_compute_".into(),
        Some([symbol]) => (*symbol).into(),
        Some(symbols) => format!("regex:^({})$", symbols.join("|")),
    }
}

/// A profiler empties its file as it starts. So if `output` exists, `record` is given a file in a
/// staging folder, which takes its place only on success.
fn keeping_previous(output: &Path, record: impl FnOnce(&Path) -> Outcome) -> Outcome {
    let Some((folder, name)) = output.parent().zip(output.file_name()).filter(|_| output.is_file())
    else {
        return record(output);
    };
    let failed = |error| Failure::Refused(format!("cannot write {}: {error}", output.display()));
    let staging =
        Staging::new(folder).or_else(|_| Staging::new(&env::temp_dir())).map_err(failed)?;
    record(&staging.path().join(name))?;
    // A user's flags may have it write more files beside its own.
    let install = |entry: io::Result<fs::DirEntry>| {
        let (name, made) = entry.map(|entry| (entry.file_name(), entry.path()))?;
        replace_file(&folder.join(name), |mut file| {
            io::copy(&mut File::open(made)?, &mut file).map(drop)
        })
    };
    fs::read_dir(staging.path()).and_then(|mut made| made.try_for_each(install)).map_err(failed)
}

/// Runs the profiler. Its output is shown only if it fails, or writes no file.
fn record(tool: Tool, words: &[OsString], output: &Path) -> Outcome {
    let mut log = tempfile::tempfile()?;
    let busy = spinner(format!("running {tool}"));
    let mut command = Command::new(&words[0]);
    command
        .args(&words[1..])
        .stdin(Stdio::null())
        .stdout(log.try_clone()?)
        .stderr(log.try_clone()?);
    let status = command.status().map_err(|error| tool.failure(error, ""))?;
    drop(busy);
    let mut printed = Vec::new();
    log.rewind().and_then(|()| log.read_to_end(&mut printed))?;
    let printed = String::from_utf8_lossy(&printed);
    if !status.success() {
        Err(tool.failure(status, &printed).into())
    } else if !output.exists() {
        Err(tool.failure(format_args!("it wrote no {}", output.display()), &printed).into())
    } else {
        Ok(())
    }
}
