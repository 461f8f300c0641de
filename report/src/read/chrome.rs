//! Chrome's trace events, as kernym, Kineto, ONNX Runtime and others write them.

use std::collections::HashMap;
use std::io::BufRead;
use std::iter;

use super::json::{self, Args, Event, Header, Thread, id, number};
use super::missing::{hidden_by_graphs, require_kernels};
use super::recording::host::Source;
use super::recording::launches::{LaunchLog, Logged};
use super::recording::waits::{Target, Wait, Waits};
use super::recording::{Interval, Recording};
use super::tensorflow::RowNames;
use crate::error::ReadError;
use crate::profile::timeline::{Kind, Track};
use crate::profile::{Format, Profile};

/// The most events of one thread that have begun and not ended.
const MAX_NESTING: usize = 1 << 16;
/// The categories whose times make up a report's totals.
const COUNTED: [&str; 6] = ["node", "kernel", "gpu_memcpy", "gpu_memset", "memcpy", "memset"];

struct Reader {
    profile: Profile,
    recording: Recording,
    /// The calls that block the host. They stand in for waits if the trace has no records of those.
    blocking_calls: Waits,
    rows: RowNames,
    /// Kernels that name an operator. Beside ONNX Runtime's nodes, they repeat those nodes' time.
    of_operators: LaunchLog,
    /// Each thread's events that have begun and not ended.
    open: HashMap<Thread, Vec<Event>>,
    /// The start and length of each thread's outermost nodes so far in ONNX Runtime's current run.
    nodes: HashMap<i64, Vec<(i64, f64)>>,
    untimed: usize,
    /// Whether one of the untimed events was a kernel or a copy.
    lacks_launches: bool,
    graph_launches: u64,
}

pub(super) fn read(stream: impl BufRead) -> Result<Profile, ReadError> {
    let mut reader = Reader {
        profile: Profile::new(Format::Chrome),
        recording: Recording::default(),
        blocking_calls: Waits::default(),
        rows: RowNames::default(),
        of_operators: LaunchLog::default(),
        open: HashMap::new(),
        nodes: HashMap::new(),
        untimed: 0,
        lacks_launches: false,
        graph_launches: 0,
    };
    let header = json::read(stream, &mut |event| reader.take(event))?;
    reader.finish(header)
}

impl Reader {
    fn take(&mut self, event: Event) -> Result<(), String> {
        let thread = (id(&event.pid).unwrap_or(0), id(&event.tid).unwrap_or(0));
        match event.ph {
            Some('X') => return self.span(thread, event),
            Some('B') => match self.open.entry(thread).or_default() {
                open if open.len() < MAX_NESTING => open.push(event),
                _ => return Err(format!("over {MAX_NESTING} events begin and do not end")),
            },
            Some('E') => {
                if let Some(begun) = self.open.get_mut(&thread).and_then(Vec::pop) {
                    let length =
                        number(&event.ts).zip(number(&begun.ts)).map(|(to, from)| to - from);
                    return self.span(thread, Event { dur: length.into(), ..begun });
                }
                self.skip_untimed(&event);
            }
            Some('M') => match (event.name.as_deref(), event.args.name.as_str()) {
                (Some("process_name"), Some(name)) => {
                    self.rows.processes.insert(thread.0, name.into());
                }
                (Some("thread_name"), Some(name)) => {
                    _ = self.rows.threads.insert(thread, name.into())
                }
                _ => {}
            },
            // Arrows, and the ends of asynchronous events, are not launches of their own.
            Some('s' | 't' | 'f' | 'e' | 'F') => {}
            _ if is_counted(&event) => self.skip_untimed(&event),
            _ => {}
        }
        Ok(())
    }

    fn skip_untimed(&mut self, event: &Event) {
        self.untimed += 1;
        self.lacks_launches |= is_counted(event);
    }

    fn span(&mut self, (process, thread): Thread, event: Event) -> Result<(), String> {
        let (name, args) = (event.name.unwrap_or_default(), event.args);
        let mut category = event.cat.unwrap_or_default();
        category.make_ascii_lowercase();
        let exact = number(&args.duration_ns).or(number(&event.dur).map(|us| (us * 1e3).round()));
        let times = number(&event.ts).zip(exact.filter(|ns| (0.0..1e18).contains(ns)));
        let Some((start, ns)) = times.map(|(us, ns)| ((us * 1e3).round() as i64, ns)) else {
            if COUNTED.contains(&category.as_str()) {
                return Err(format!("{name:?} has no `ts` or no `dur`, or an impossible one"));
            }
            self.untimed += 1;
            return Ok(());
        };

        let device = id(&args.device).unwrap_or(process);
        let stream = id(&args.stream).unwrap_or(thread);
        let launch = |kind| Logged {
            kind,
            name: &name,
            track: Track::stream(device, stream),
            start,
            ns,
            process: 0,
            correlation: id(&args.correlation).map(|id| id as u32),
            size: args.size(),
            blocks: args.geometry().map_or(0, |geometry| geometry.blocks()),
            is_symbol: false,
        };
        let wait =
            |track, target| Wait { name: name.clone(), track, start, ns, process: 0, target };
        let Recording { launches, host, waits, steps, .. } = &mut self.recording;
        let mut on_host =
            |source, id| host.add(((process, thread), source), &name, id, (start, ns as i64));
        match category.as_str() {
            "node" => self.node(&name, &args, thread, start, ns),
            "kernel" => {
                let log = if args.op_name.is_null() { launches } else { &mut self.of_operators };
                self.profile.is_gpu |= !args.grid.is_null() || args.duration_ns.is_null();
                log.add(launch(Kind::Kernel)).map_err(|error| error.to_string())?;
            }
            "gpu_memcpy" | "gpu_memset" | "memcpy" | "memset" => {
                launches.add(launch(Kind::Copy)).map_err(|error| error.to_string())?;
            }
            "cuda_sync" => {
                let track = match name.as_str() {
                    "Stream Wait Event" => Track::Stream { device, stream, waits: true },
                    _ => Track::Host,
                };
                waits.add(wait(track, wait_target(&name, &args)));
            }
            "python_function" if name.starts_with("nn.Module: ") => {
                on_host(Source::PythonModule, None)
            }
            "gpu_user_annotation" | "trace" | "overhead" | "python_function" => {}
            _ if name.starts_with("ProfilerStep#") || name == "model_run" => {
                steps.push(Interval { process: 0, start, end: start.saturating_add(ns as i64) });
                self.nodes.remove(&thread);
                self.profile.add(Track::Runs, Kind::Run, "run", start, ns);
            }
            "user_annotation" => on_host(Source::Annotation, None),
            _ => {
                self.graph_launches += u64::from(name.contains("GraphLaunch"));
                if !["cuda_runtime", "cuda_driver", "runtime"].contains(&category.as_str()) {
                    on_host(Source::Operator, id(&args.sequence));
                } else if args.call.is_null() && args.synthetic.is_null() {
                    on_host(Source::Call, id(&args.correlation));
                    if name.ends_with("Synchronize") {
                        // Such a call does not say which stream or event it waited for.
                        let is_all = name.contains("Device") || name.contains("Ctx");
                        let target =
                            if is_all { Target::Idle { stream: None } } else { Target::Unknown };
                        self.blocking_calls.add(wait(Track::Host, target));
                    }
                }
            }
        }
        Ok(())
    }

    /// Handles an event of one of ONNX Runtime's nodes. The events of its fences are ignored.
    fn node(&mut self, name: &str, args: &Args, thread: i64, start: i64, ns: f64) {
        let (profile, Some(node)) = (&mut self.profile, name.strip_suffix("_kernel_time")) else {
            return;
        };
        profile.format = Format::OnnxRuntime;
        profile.is_gpu |= args.provider == "CUDAExecutionProvider";
        if !profile.operators.contains_key(node) {
            profile.operators.insert(node.into(), args.op_name.as_str().unwrap_or("").into());
        }
        // The nodes of a branch or a loop's body come before the node that holds them.
        let earlier = self.nodes.entry(thread).or_default();
        let inner = iter::from_fn(|| earlier.pop_if(|node| node.0 > start)).map(|node| node.1);
        profile.count(Kind::Kernel, node, (ns - inner.sum::<f64>()).max(0.0));
        profile.timeline.add(Track::Thread(thread), Kind::Kernel, node, start, ns);
        earlier.push((start, ns));
    }

    fn finish(mut self, header: Header) -> Result<Profile, ReadError> {
        std::mem::take(&mut self.open)
            .values()
            .flatten()
            .for_each(|event| self.skip_untimed(event));
        let Self { mut profile, mut recording, rows, mut of_operators, graph_launches, .. } = self;
        if profile.format != Format::OnnxRuntime {
            let mut added = Ok(());
            of_operators.replay(|launch| {
                if added.is_ok() {
                    added = recording.launches.add(launch);
                }
            })?;
            added?;
        }
        if recording.waits.is_empty() {
            recording.waits = self.blocking_calls;
        }
        let mut steps = recording.steps.len() as u64;
        if !header.has_events {
            let reason =
                "it is JSON, but has no `traceEvents`; `kernym trace -o FILE` writes a trace";
            return Err(ReadError::NotAProfile(reason.into()));
        }
        if let Some(dropped) = header.dropped {
            // kernym's traces end with an empty step.
            (profile.format, steps) = (Format::Kernym, steps.saturating_sub(1));
            profile.is_real_run = header.is_real_run;
            if dropped > 0 {
                profile.note_missing_launches(format!(
                    "the tracer lost {dropped} records, so totals are short"
                ));
            }
        }
        let note = format!("events with no start or no end are left out: {}", self.untimed);
        if self.lacks_launches {
            profile.note_missing_launches(note);
        } else if self.untimed > 0 {
            profile.notes.push(note);
        }
        profile.runs = Some(steps).filter(|&steps| steps > 0);
        (profile.rank, profile.gpu_name) = (header.rank, header.gpu_name);
        profile.multiprocessors = header.multiprocessors;
        profile.sizes.workloads = header.workloads.into_iter().map(Into::into).collect();
        let mut hidden = None;
        if !recording.launches.has_kernels && profile.kernels.is_empty() {
            recording.host.count_streams(&rows, &mut profile)?;
        }
        if recording.launches.has_kernels || !profile.kernels.is_empty() {
            recording.count_launches(&mut profile)?;
        } else if graph_launches > 0 {
            hidden = hidden_by_graphs(graph_launches, "activities=[ProfilerActivity.CUDA]");
        } else {
            recording.count_host_events(&rows, &mut profile)?;
            profile
                .notes
                .push("the trace has no kernels, so each row is an event's own time".into());
        }
        if profile.format == Format::OnnxRuntime && profile.is_gpu {
            let note = "on a GPU, ONNX Runtime times the launch of a node and not its kernels";
            profile.notes.push(note.into());
        }
        require_kernels(profile, hidden)
    }
}

fn is_counted(event: &Event) -> bool {
    event.cat.as_ref().is_some_and(|cat| COUNTED.iter().any(|it| it.eq_ignore_ascii_case(cat)))
}

fn wait_target(name: &str, args: &Args) -> Target {
    let known = |value| id(value).filter(|&id| id >= 0);
    let record = known(&args.event_record).map(|id| id as u32);
    match (args.awaited.as_str(), known(&args.wait_on_stream).zip(record), name) {
        // A kernel in a graph has a made-up correlation id, but only the host waits for those.
        (Some(kernel), ..) => Target::Named {
            name: kernel.into(),
            correlation: record.filter(|_| name == "Stream Wait Event"),
        },
        (_, Some((stream, correlation)), _) => Target::Event { stream, correlation },
        (.., "Stream Sync") => Target::Idle { stream: known(&args.stream) },
        (.., "Context Sync") => Target::Idle { stream: None },
        _ => Target::Unknown,
    }
}
