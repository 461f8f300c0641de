//! A trace as the JSON that PyTorch's profiler, Kineto, writes.
//!
//! Perfetto reads any valid Chrome trace. Holistic Trace Analysis (HTA) is much stricter, and on
//! input that it does not expect it tends to report a wrong critical path rather than an error.

mod clock;
mod events;

use std::collections::{BTreeMap, HashMap};
use std::io::{self, BufWriter, Write};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use clock::Clock;
use events::{Events, Track};
use indexmap::IndexMap;
use kernym_format::manifest::Manifest;
use serde_json::json;

use super::rank::rank;
use super::{Trace, Wait};
use crate::pattern::modules;
use crate::record::{ApiCall, Detail, Launched, WaitKind, Workload};

/// HTA recognises these calls only by the name of their counterpart in CUDA's runtime, or of their
/// oldest variant.
const HTA_CALL_NAMES: [(&str, &str); 11] = [
    ("cuEventRecord", "cudaEventRecord"),
    ("cuEventRecordWithFlags", "cudaEventRecord"),
    ("cuStreamWaitEvent", "cudaStreamWaitEvent"),
    ("cuStreamSynchronize", "cudaStreamSynchronize"),
    ("cuEventSynchronize", "cudaEventSynchronize"),
    ("cuCtxSynchronize", "cudaDeviceSynchronize"),
    ("cuLaunchKernelEx", "cuLaunchKernel"),
    ("cuMemcpyAsync", "cudaMemcpyAsync"),
    ("cuMemcpyHtoDAsync", "cudaMemcpyAsync"),
    ("cuMemcpyDtoHAsync", "cudaMemcpyAsync"),
    ("cuMemcpyDtoDAsync", "cudaMemcpyAsync"),
];

impl Trace {
    /// Writes Kineto's JSON, for Perfetto and Holistic Trace Analysis. Kernels of `manifest` are
    /// enclosed in ranges for their layers.
    ///
    /// Times are whole microseconds. Each kernel's exact time is in its argument `duration_ns`,
    /// and `workload` is the index of its shapes, FLOPs and bytes in the file's `workloads`.
    /// The rank is the one that torchrun, Open MPI or Slurm gave this process.
    pub fn write_kineto(&self, manifest: &Manifest, writer: impl Write) -> io::Result<()> {
        self.write_kineto_of(std::slice::from_ref(manifest), writer)
    }

    /// As [`write_kineto`](Self::write_kineto), for a trace of several models.
    pub fn write_kineto_of(&self, manifests: &[Manifest], writer: impl Write) -> io::Result<()> {
        let calls: HashMap<_, _> = self.calls.iter().map(|c| (c.correlation, c)).collect();
        let work = || self.launches.iter().chain(&self.copies);
        let queued =
            work().map(|work| self.queued_span(work, calls.get(&work.correlation).copied()));
        let spans = (work().map(span).chain(queued))
            .chain(self.calls.iter().map(|call| call.span.clone()))
            .chain(self.run_spans.iter().cloned());
        let ids = work().map(|work| work.correlation).chain(calls.keys().copied());
        let workloads = self.launches.iter().filter_map(|launch| launch.workload.as_ref());
        let workloads: IndexMap<_, _> = workloads.map(|it| (Arc::as_ptr(it), &**it)).collect();
        let mut header = vec![
            ("droppedRecords", json!(self.dropped)),
            ("workloads", json!(Vec::from_iter(workloads.values()))),
        ];
        // Kernels start early only in a graph.
        if self.calls.iter().any(|call| call.name.contains("GraphLaunch")) {
            header.push(("realRun", json!(true)));
        }
        let devices = self.gpu_name.as_ref().map(|name| json!([{"id": 0, "name": name}]));
        header.extend(devices.map(|devices| ("deviceProperties", devices)));
        let mut timeline = Timeline {
            trace: self,
            events: Events::begin(BufWriter::new(writer), rank(), &header)?,
            clock: Clock::new(spans),
            last_id: ids.max().map_or(0, u64::from),
            calls,
            workloads,
        };
        // Runs come first, as HTA takes a link to the first event for no link at all.
        timeline.runs()?;
        timeline.calls()?;
        timeline.layers(manifests)?;
        timeline.work()?;
        self.waits.iter().try_for_each(|wait| timeline.wait(wait))?;
        timeline.events.finish()
    }

    /// The time from when `work` was submitted until it started. If its call was not recorded, it
    /// counts as submitted when its run began.
    fn queued_span(&self, work: &Launched, call: Option<&ApiCall>) -> Range<Duration> {
        let begun = self.run_spans.partition_point(|run| run.start <= work.start);
        let asked = call.map(|call| &call.span).or(self.run_spans[..begun].last());
        asked.map_or(work.start, |span| span.start.min(work.start))..work.start
    }
}

struct Timeline<'t, W> {
    trace: &'t Trace,
    events: Events<W>,
    clock: Clock,
    calls: HashMap<u32, &'t ApiCall>,
    workloads: IndexMap<*const Workload, &'t Workload>,
    /// The greatest id of a call or an arrow so far.
    last_id: u64,
}

impl<W: Write> Timeline<'_, W> {
    fn runs(&mut self) -> io::Result<()> {
        let runs = self.trace.run_spans.iter().map(|run| self.clock.round(run.clone()));
        // HTA drops the last step, so an empty one is added.
        let closing = self.clock.end() + 1..self.clock.end() + 2;
        runs.chain([closing]).enumerate().try_for_each(|(step, span)| {
            let name = format!("ProfilerStep#{step}");
            self.events.span(Track::Runs, "user_annotation", &name, span, json!({}))
        })?;
        self.trace.run_spans.iter().zip(&self.trace.run_labels).try_for_each(|(run, label)| {
            let (name, span) = (format!("phase: {label}"), self.clock.round(run.clone()));
            self.events.span(Track::Runs, "user_annotation", &name, span, json!({}))
        })
    }

    fn calls(&mut self) -> io::Result<()> {
        self.trace.calls.iter().try_for_each(|call| {
            let renamed = HTA_CALL_NAMES.iter().find(|(name, _)| **name == *call.name);
            let name = renamed.map_or(&*call.name, |(_, known)| known);
            let category = if name.starts_with("cuda") { "cuda_runtime" } else { "cuda_driver" };
            let args = json!({"correlation": call.correlation, "call": &*call.name});
            let span = self.clock.round(call.span.clone());
            self.events.span(Track::Thread(call.thread), category, name, span, args)
        })
    }

    /// A range for each module, around its consecutive kernels on one stream in one run.
    fn layers(&mut self, manifests: &[Manifest]) -> io::Result<()> {
        let kernels = manifests.iter().flat_map(|manifest| &manifest.kernels);
        let layers: HashMap<&str, &str> =
            kernels.map(|k| (k.symbol.as_str(), k.layer.as_str())).collect();
        let mut rows: BTreeMap<_, Vec<&Launched>> = BTreeMap::new();
        for launch in &self.trace.launches {
            let run = self.trace.run_spans.partition_point(|run| run.start <= launch.start);
            rows.entry((run, launch.stream)).or_default().push(launch);
        }
        for ((_, stream), launches) in rows {
            for depth in 0.. {
                let module = |launch: &Launched| modules(layers.get(&*launch.name)?).nth(depth);
                let groups = launches.chunk_by(|a, b| module(a) == module(b));
                let groups: Vec<_> = groups.filter_map(|g| Some((module(g[0])?, g))).collect();
                if groups.is_empty() {
                    break;
                }
                for (name, group) in groups {
                    let [first, last] = [0, group.len() - 1].map(|i| span(group[i]));
                    let range = self.clock.round(first).start..self.clock.round(last).end;
                    let track = Track::Stream(stream);
                    self.events.span(track, "gpu_user_annotation", name, range, json!({}))?;
                }
            }
        }
        Ok(())
    }

    fn work(&mut self) -> io::Result<()> {
        let mut next_synthetic = 0;
        for work in self.trace.launches.iter().chain(&self.trace.copies) {
            let (track, span) = (Track::Stream(work.stream), self.clock.round(span(work)));
            let call = self.calls.get(&work.correlation).copied();
            let asked = self.clock.round(self.trace.queued_span(work, call)).start;
            let (id, from) = match call.filter(|call| !call.name.contains("Graph")) {
                Some(call) => (call.correlation.into(), (Track::Thread(call.thread), asked)),
                // HTA needs a launch for each kernel, which neither a graph nor the CPU has.
                None => {
                    let start = asked.max(next_synthetic).min(span.start.saturating_sub(1));
                    next_synthetic = start + 1;
                    (self.synthetic_launch(start)?, (Track::SyntheticLaunches, start))
                }
            };
            let duration_ns = work.duration.as_nanos() as u64;
            let mut args = json!({"device": 0, "stream": work.stream, "correlation": id, "duration_ns": duration_ns});
            if let Some(workload) = &work.workload {
                args["workload"] = json!(self.workloads.get_index_of(&Arc::as_ptr(workload)));
            }
            let category = match work.detail {
                Detail::Cpu => "kernel",
                Detail::Grid { grid, block, registers, shared_bytes } => {
                    (args["grid"], args["block"]) = (json!(grid), json!(block));
                    args["registers per thread"] = registers.into();
                    args["shared memory"] = shared_bytes.into();
                    "kernel"
                }
                Detail::Bytes(bytes) => {
                    args["bytes"] = bytes.into();
                    let bandwidth = bytes as f64 / duration_ns.max(1) as f64;
                    args["memory bandwidth (GB/s)"] = bandwidth.into();
                    if work.name.starts_with("Memset") { "gpu_memset" } else { "gpu_memcpy" }
                }
            };
            self.events.span(track, category, &work.name, span.clone(), args)?;
            self.events.flow("ac2g", id, from, (track, span.start))?;
        }
        Ok(())
    }

    fn synthetic_launch(&mut self, start: u64) -> io::Result<u64> {
        self.last_id += 1;
        let args = json!({"correlation": self.last_id, "synthetic": true});
        let track = Track::SyntheticLaunches;
        self.events.span(track, "cuda_driver", "cuLaunchKernel", start..start + 1, args)?;
        Ok(self.last_id)
    }

    fn wait(&mut self, wait: &Wait) -> io::Result<()> {
        let Some(call) = self.calls.get(&wait.correlation) else { return Ok(()) };
        let name = match wait.kind {
            WaitKind::StreamForEvent => "Stream Wait Event",
            WaitKind::HostForEvent => "Event Sync",
            WaitKind::HostForStream => "Stream Sync",
            WaitKind::HostForDevice => "Context Sync",
        };
        let stream = wait.stream.map_or(-1, i64::from);
        let mut args =
            json!({"cuda_sync_kind": name, "stream": stream, "correlation": wait.correlation});
        if matches!(wait.kind, WaitKind::StreamForEvent | WaitKind::HostForEvent) {
            let ids = wait.record.map(|r| [r.stream, r.correlation, r.event].map(i64::from));
            let [stream, correlation, event] = ids.unwrap_or([-1; 3]);
            args["wait_on_stream"] = stream.into();
            args["wait_on_cuda_event_record_corr_id"] = correlation.into();
            args["wait_on_cuda_event_id"] = event.into();
        }
        if let Some(awaited) = &wait.awaited {
            args["awaited"] = (*awaited.name).into();
        }
        // On the stream's own row it would overlap kernels without nesting, which Perfetto drops.
        let blocked = self.clock.round(call.span.clone());
        self.events.span(Track::Device, "cuda_sync", name, blocked, args)?;

        if let (Some(awaited), Some(held)) = (&wait.awaited, &wait.held) {
            let at =
                |work: &Launched| (Track::Stream(work.stream), self.clock.round(span(work)).start);
            self.last_id += 1;
            self.events.flow("wait", self.last_id, at(awaited), at(held))?;
        }
        Ok(())
    }
}

fn span(work: &Launched) -> Range<Duration> {
    work.start..work.end()
}
