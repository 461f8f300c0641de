//! One session on the GPU: its arena, streams, events and graph.

use std::collections::HashMap;
use std::mem;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use cudarc::driver::sys;
use kernym_format::manifest::Launch;

use super::buffer::GpuBuffer;
use super::capture::RelaxedCapture;
use super::code::CudaCode;
use super::cupti::{self, Subscription};
use super::driver::During;
use super::fence::fence_for_tool;
use super::function::Call;
use super::graph::Graph;
use super::graphs::Graphs;
use super::stream::{Event, Memory, Stream};
use super::timing::Timing;
use crate::backend::{Backend, Code, ContextGuard};
use crate::buffer::Buffer;
use crate::error::Result;
use crate::order::StreamSchedule;
use crate::plan::Place;
use crate::record::{Recording, Scope};

impl Code for CudaCode {
    fn weights_address(&self, file: usize) -> u64 {
        let slice = &self.weights[file];
        slice.block.address(slice.offset, 0)
    }

    fn allocate(&self, bytes: u64) -> Result<Box<dyn Buffer>> {
        GpuBuffer::zeroed(&self.device, bytes)
    }

    fn backend(self: Arc<Self>, order: &StreamSchedule) -> Result<Box<dyn Backend>> {
        Ok(Box::new(CudaBackend::new(self, order.clone())?))
    }
}

/// Fields are dropped in order, so each comes before those that it refers to.
struct CudaBackend {
    subscription: Option<Subscription>,
    timing: Timing,
    /// By the first kernel of each stretch that has been committed.
    graphs: HashMap<usize, Graphs>,
    /// The [`cupti::epoch`] in which the graphs were made.
    graph_epoch: u64,
    calls: Vec<Call>,
    committed: Range<usize>,
    /// Whether those `calls` are complete, and have not changed since they were committed.
    is_committed: bool,
    order: StreamSchedule,
    /// For each kernel that another stream waits for, the event that is recorded after it.
    events: Vec<Option<Event>>,
    /// Copies and graph launches use the first stream.
    streams: Vec<Stream>,
    /// How many of the streams may have work.
    busy_streams: usize,
    /// Recorded after the last work that was submitted to a caller's stream.
    external_done: Event,
    arena: Memory,
    /// If it serves a caller's graph, the earlier arenas that the graph may still use.
    captured: Option<Vec<Memory>>,
    code: Arc<CudaCode>,
}

impl CudaBackend {
    fn new(code: Arc<CudaCode>, order: StreamSchedule) -> Result<Self> {
        let device = &code.device;
        let _context = device.bind()?;
        let events = order.slots.iter().map(|s| s.is_awaited.then(|| Event::new(device)));
        Ok(Self {
            subscription: None,
            timing: Timing::default(),
            graphs: HashMap::new(),
            graph_epoch: 0,
            calls: order.slots.iter().map(|_| Call::default()).collect(),
            committed: 0..0,
            is_committed: false,
            events: events.map(Option::transpose).collect::<Result<_>>()?,
            streams: order.streams.iter().map(|_| Stream::new(device)).collect::<Result<_>>()?,
            busy_streams: 0,
            external_done: Event::new(device)?,
            arena: Memory::new(device, 0)?,
            captured: None,
            order,
            code,
        })
    }

    /// Rebuilds the graph. CUPTI instruments graphs, so we rebuild when a trace starts, to have
    /// every node recorded, and when it ends, so that later runs do not pay for the
    /// instrumentation.
    fn renew_graph(&mut self) -> Result<()> {
        (self.graphs, self.graph_epoch) = (HashMap::new(), cupti::epoch());
        if self.is_committed { self.select_graph() } else { Ok(()) }
    }

    /// The context must be bound.
    fn select_graph(&mut self) -> Result<()> {
        let CudaCode { device, functions, use_graphs, .. } = &*self.code;
        if !use_graphs || self.captured.is_some() {
            return Ok(());
        }
        let first = self.committed.start;
        let (functions, calls) =
            (&functions[self.committed.clone()], &self.calls[self.committed.clone()]);
        self.graphs.entry(first).or_default().select(functions, calls, || {
            Graph::new(device, functions, calls, (&self.order, first), self.code.starts_early())
        })
    }

    /// The arguments that end every launch.
    fn instruments(&self, step: usize, body: usize) -> [u64; 3] {
        let [start, end] = self.timing.arguments(step);
        [start, end, if self.asserts() { self.code.messages.argument(step, body) } else { 0 }]
    }

    /// Turns the kernels' timestamps on or off for the next run. The context must be bound.
    fn begin_timing(&mut self, is_chain: bool) -> Result<()> {
        if self.timing.begin_run(&self.code, is_chain, self.captured.is_some())? {
            for step in 0..self.calls.len() {
                let instruments = self.instruments(step, self.calls[step].body);
                self.calls[step].set_last(instruments);
            }
            self.select_graph()?;
        }
        Ok(())
    }

    fn runs_as_one_chain(&self) -> bool {
        self.captured.is_some() || (self.code.use_graphs && self.streams.len() == 1)
    }

    /// Launches every kernel on the stream that is being captured, which turns the launches into
    /// nodes and edges. Launch order is valid for a plan of several streams too.
    fn enqueue_captured(&self) -> Result<()> {
        let starts_early = self.code.starts_early() && self.streams.len() == 1;
        for (step, (bodies, call)) in self.code.functions.iter().zip(&self.calls).enumerate() {
            let (function, stream) = (&bodies[call.body], &self.streams[0]);
            // SAFETY: the graph keeps this backend, and so the code and the memory.
            unsafe {
                if starts_early && step > 0 && function.placement.can_start_early {
                    function.launch_early(call, stream)
                } else {
                    function.launch(call, stream)
                }
            }?;
        }
        Ok(())
    }

    fn locate(&self, place: Place, bytes: usize) -> u64 {
        match place {
            Place::Weights { file, offset } => {
                let slice = &self.code.weights[file];
                slice.block.address(slice.offset + offset, bytes)
            }
            Place::Arena(offset) => self.arena.address(offset, bytes),
            Place::Address(address) => address,
        }
    }

    /// The context must be bound.
    fn enqueue(&mut self, step: usize) -> Result<()> {
        let (slot, call) = (&self.order.slots[step], &self.calls[step]);
        let stream = &self.streams[slot.stream];
        self.busy_streams = self.busy_streams.max(slot.stream + 1);
        self.timing.is_mid_run = true;
        for &awaited in &slot.awaits {
            stream.wait_for_event(
                self.events[awaited].as_ref().expect("an awaited step has an event"),
            )?;
        }
        // SAFETY: we keep the code and the memory until the `wait` that must follow.
        unsafe { self.code.functions[step][call.body].launch(call, stream) }?;
        self.timing.is_mid_run = step + 1 < self.calls.len();
        self.events[step].as_ref().map_or(Ok(()), |event| stream.record(event))
    }
}

impl Drop for CudaBackend {
    fn drop(&mut self) {
        let _relaxed = RelaxedCapture::enter();
        // This fails only if the context is lost, and then nothing is running.
        let _ = self.wait_for_external_stream();
    }
}

impl Backend for CudaBackend {
    fn bind(&self) -> Result<ContextGuard> {
        self.code.device.bind()
    }

    fn allocate_arena(&mut self, bytes: u64) -> Result<()> {
        let _context = self.bind()?;
        self.external_done.wait()?;
        self.is_committed = false;
        // The old arena goes first, so that there need not be room for both.
        let old = mem::replace(&mut self.arena, Memory::new(&self.code.device, 0)?);
        match &mut self.captured {
            Some(kept) => kept.push(old),
            None => drop(old),
        }
        self.arena = Memory::new(&self.code.device, bytes)?;
        Ok(())
    }

    fn address(&self, place: Place) -> u64 {
        self.locate(place, 0)
    }

    fn write(&mut self, offset: u64, bytes: &[u8]) -> Result<()> {
        let _context = self.bind()?;
        match self.captured {
            Some(_) => Stream::new(&self.code.device)?.upload(&self.arena, offset, bytes),
            None => self.streams[0].upload(&self.arena, offset, bytes),
        }
    }

    fn read(&self, place: Place, bytes: &mut [u8]) -> Result<()> {
        let _context = self.bind()?;
        // SAFETY: a session reads only its fault words, and buffers that it has found to be large enough.
        unsafe { self.streams[0].download_from(self.locate(place, bytes.len()), bytes) }
    }

    unsafe fn copy(&mut self, to: u64, from: u64, bytes: usize) -> Result<()> {
        let _context = self.bind()?;
        self.busy_streams = self.busy_streams.max(1);
        // SAFETY: the caller's promise.
        unsafe { self.streams[0].copy(to, from, bytes) }
    }

    fn set_launch(&mut self, step: usize, body: usize, launch: Launch, arguments: &[u64]) {
        let Launch::Cuda { blocks, .. } = launch else {
            unreachable!("validation matches launches to the machine");
        };
        let arguments = arguments.iter().copied().chain(self.instruments(step, body));
        self.calls[step].set(body, blocks, arguments);
        self.is_committed = false;
    }

    fn commit_launches(&mut self, kernels: Range<usize>) -> Result<()> {
        let _context = self.bind()?;
        if self.graph_epoch != cupti::epoch() {
            (self.graphs, self.graph_epoch) = (HashMap::new(), cupti::epoch());
        } else if self.is_committed && self.committed == kernels {
            return Ok(());
        }
        self.is_committed = false;
        for step in kernels.clone() {
            let call = &mut self.calls[step];
            call.encode_tensor_maps(&self.code.functions[step][call.body])?;
        }
        self.committed = kernels;
        self.select_graph()?;
        self.is_committed = true;
        Ok(())
    }

    /// A recording describes its launches by the calls that were last set.
    fn can_commit_ahead(&self) -> bool {
        self.subscription.is_none() && !self.timing.is_recording()
    }

    fn prepare_to_submit(&mut self) -> Result<()> {
        let _context = self.bind()?;
        let graph = self.graphs.get(&self.committed.start).and_then(Graphs::current);
        graph.map_or(Ok(()), |graph| graph.upload(&self.streams[0]))
    }

    unsafe fn enter_stream(&mut self, stream: Option<usize>) -> Result<()> {
        let _context = self.bind()?;
        self.streams[0].external = stream;
        if self.captured.is_some() {
            return Ok(());
        }
        self.busy_streams = 1;
        // The last run may have been on another stream, and may still be using the arena.
        self.streams[0].wait_for_event(&self.external_done)
    }

    fn leave_stream(&mut self) -> Result<()> {
        let record =
            || self.bind().and_then(|_context| self.streams[0].record(&self.external_done));
        let has_work = self.busy_streams > 0 && self.captured.is_none();
        let recorded = if has_work { record() } else { Ok(()) };
        (self.streams[0].external, self.busy_streams) = (None, 0);
        recorded
    }

    fn wait_for_external_stream(&mut self) -> Result<()> {
        let _context = self.bind()?;
        self.timing.wait(|| self.external_done.wait())
    }

    fn serve_capture(&mut self) {
        self.captured = Some(Vec::new());
    }

    fn asserts(&self) -> bool {
        self.code.is_instrumented && (self.code.asserts || self.captured.is_some())
    }

    fn submit(&mut self, step: usize) -> Result<()> {
        let _context = self.bind()?;
        if step == 0 {
            self.begin_timing(false)?;
        }
        self.enqueue(step)
    }

    fn submit_all(&mut self, _is_interrupted: &mut dyn FnMut() -> bool) -> Result<()> {
        let _context = self.bind()?;
        if self.graph_epoch != cupti::epoch() {
            self.renew_graph()?;
        }
        self.begin_timing(self.runs_as_one_chain())?;
        if self.captured.is_some() {
            return self.enqueue_captured();
        }
        let Some(graph) = self.graphs.get(&self.committed.start).and_then(Graphs::current) else {
            return self.committed.clone().try_for_each(|step| self.enqueue(step));
        };
        self.busy_streams = 1;
        // SAFETY: as in `enqueue`.
        self.timing.launch(|| unsafe { graph.launch(&self.streams[0]) })
    }

    fn wait(&mut self) -> Result<()> {
        let _context = self.bind()?;
        // Every stream is waited for, even after one has failed.
        let busy_streams = &self.streams[..mem::take(&mut self.busy_streams)];
        self.timing.wait(|| busy_streams.iter().map(Stream::wait).fold(Ok(()), Result::and))
    }

    fn finish(&mut self) -> Result<()> {
        let _context = self.bind()?;
        self.streams[0].wait()
    }

    fn set_profiling(&mut self, on: bool) -> Result<()> {
        let _context = self.bind()?;
        fence_for_tool()?;
        // SAFETY: neither call takes a pointer. With no profiler attached they do nothing.
        unsafe { if on { sys::cuProfilerStart() } else { sys::cuProfilerStop() } }
            .during("switch the profiler")
    }

    fn start_recording(&mut self, scope: Scope, limit: usize) -> Result<()> {
        let _context = self.bind()?;
        if scope == Scope::Session && self.runs_as_one_chain() && Timing::can_record(&self.code) {
            return self.timing.start_recording(&self.code, limit);
        }
        let subscription = Subscription::start(self.code.device.driver_version, limit)?;
        self.renew_graph()?;
        self.subscription = Some(subscription);
        Ok(())
    }

    fn now(&self) -> Result<Duration> {
        self.subscription.as_ref().map_or_else(|| Ok(self.timing.now()), Subscription::now)
    }

    fn stop_recording(&mut self) -> Result<Recording> {
        let _context = self.bind()?;
        let Some(subscription) = self.subscription.take() else {
            return self.timing.stop_recording(&self.code, &self.calls);
        };
        // Flushing does not wait for kernels, and others in the process may have launched some.
        fence_for_tool()?;
        let recording = subscription.stop()?;
        self.renew_graph()?;
        Ok(recording)
    }

    unsafe fn detach_recorder(&mut self) -> Result<()> {
        let _context = self.bind()?;
        // SAFETY: the caller's promise, and the recording ended by waiting for the GPU.
        unsafe { cupti::detach() }?;
        self.renew_graph()
    }
}
