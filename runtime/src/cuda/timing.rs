//! Decides which of a session's runs write timestamps: those that a monitor or a trace wants.

use std::time::Duration;

use super::code::CudaCode;
use super::cupti;
use super::function::{Call, Function};
use super::session_recorder::SessionRecorder;
use super::timer::Timer;
use super::timestamps::Row;
use crate::error::Result;
use crate::monitor;
use crate::record::Recording;

#[derive(Default)]
pub(super) struct Timing {
    /// It is made when it is first needed, and then kept.
    timer: Option<Timer>,
    /// Whether the kernels have been told to write timestamps.
    is_on: bool,
    recorder: Option<SessionRecorder>,
    /// The number of the current run, if it is to be recorded.
    recorded_run: Option<u64>,
    /// Whether only some kernels of the latest run were launched.
    pub(super) is_mid_run: bool,
}

impl Timing {
    pub(super) fn arguments(&self, step: usize) -> [u64; 2] {
        self.timer.as_ref().filter(|_| self.is_on).map_or([0; 2], |timer| timer.arguments(step))
    }

    /// Says whether the [`arguments`](Self::arguments) have changed. The context must be bound.
    pub(super) fn begin_run(
        &mut self,
        code: &CudaCode,
        is_chain: bool,
        is_captured: bool,
    ) -> Result<bool> {
        let row = Row { kernels: code.functions.len(), is_chain };
        let is_recorded = self.recorder.as_mut().is_some_and(SessionRecorder::admits_run);
        let is_wanted = (is_recorded || monitor::is_on()) && can_time(code, row);
        // A run that was cut short has left the kernels' cursors in different rows.
        let is_renewed = is_wanted && (self.timer.is_none() || (self.is_on && self.is_mid_run));
        if is_renewed {
            self.timer = Some(Timer::new(&code.device, row, code.meter.clone(), is_captured)?);
        } else if self.is_on && self.is_mid_run {
            self.timer = None;
        }
        let run = self.timer.as_mut().filter(|_| is_wanted).map(Timer::begin_run);
        self.recorded_run = run.filter(|_| is_recorded);
        Ok(std::mem::replace(&mut self.is_on, is_wanted) != is_wanted || is_renewed)
    }

    pub(super) fn is_recording(&self) -> bool {
        self.recorder.is_some()
    }

    /// Whether a session that runs as one chain can be traced by its timestamps. Under one of
    /// NVIDIA's tools it is not, so that every tracer refuses alike.
    pub(super) fn can_record(code: &CudaCode) -> bool {
        (code.functions.is_empty() || can_time(code, chain(code)))
            && code.device.has_cuda_12_3()
            && cupti::other_profiler().is_none()
    }

    /// The context must be bound.
    pub(super) fn start_recording(&mut self, code: &CudaCode, limit: usize) -> Result<()> {
        if self.timer.is_none() && !code.functions.is_empty() {
            self.timer = Some(Timer::new(&code.device, chain(code), code.meter.clone(), false)?);
        }
        self.timer.as_ref().map_or(Ok(()), Timer::keep_runs)?;
        self.recorder = Some(SessionRecorder::new(code.functions.len(), limit));
        Ok(())
    }

    /// The time on the recording's clock.
    pub(super) fn now(&self) -> Duration {
        self.recorder.as_ref().map(SessionRecorder::now).unwrap_or_default()
    }

    /// Makes the call that launches the current run.
    pub(super) fn launch(&mut self, launch: impl FnOnce() -> Result<()>) -> Result<()> {
        let start = self.now();
        launch()?;
        if let (Some(recorder), Some(run)) = (&mut self.recorder, self.recorded_run) {
            recorder.launched(run, start);
        }
        Ok(())
    }

    /// Makes a call that waits for the session's work.
    pub(super) fn wait(&mut self, wait: impl FnOnce() -> Result<()>) -> Result<()> {
        let start = self.now();
        wait()?;
        let ended = self.recorder.as_mut().and_then(|recorder| recorder.waited(start));
        ended.zip(self.timer.as_ref()).map_or(Ok(()), |(run, timer)| timer.make_room(run))
    }

    /// The recording is empty if none was started. Every run in it must have made these `calls`.
    pub(super) fn stop_recording(&mut self, code: &CudaCode, calls: &[Call]) -> Result<Recording> {
        let (Some(recorder), Some(timer)) = (self.recorder.take(), &self.timer) else {
            return Ok(Recording::default());
        };
        let timed = timer.take_kept()?;
        let describe = |(bodies, call): (&Vec<Function>, &Call)| bodies[call.body].describe(call);
        let kernels = code.functions.iter().zip(calls).map(describe).collect::<Result<Vec<_>>>()?;
        Ok(recorder.finish(&kernels, &timed))
    }
}

fn chain(code: &CudaCode) -> Row {
    Row { kernels: code.functions.len(), is_chain: true }
}

/// The log has a row for each run, in which every kernel must write exactly once.
fn can_time(code: &CudaCode, row: Row) -> bool {
    code.is_instrumented && !code.has_steps && row.kernels > 0 && row.capacity() > 1
}
