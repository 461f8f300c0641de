//! How a backend hands the times of its kernels to the monitors.

use std::sync::Arc;
use std::time::Duration;

use indexmap::IndexSet;
use kernym_format::manifest::Manifest;

use super::registry::{self, Phase};

/// One session's times in its current run.
///
/// A backend calls [`begin`](Self::begin) when a run starts. If that says so, it then gives each
/// kernel's time to [`add`](Self::add), and calls [`end`](Self::end). One that learns the times only after the run
/// has ended calls [`add_run`](Self::add_run) instead.
#[derive(Clone)]
pub(crate) struct Meter {
    layers: Arc<[Arc<str>]>,
    /// For each kernel, the index of its layer.
    layer_of_step: Arc<[usize]>,
    times: Vec<Duration>,
    phase: Phase,
}

impl Meter {
    pub(crate) fn new(manifest: &Manifest) -> Self {
        let mut layers = IndexSet::<Arc<str>>::new();
        let paths = manifest.kernels.iter().map(|kernel| &*kernel.layer);
        let names = paths.map(|path| if path.is_empty() { "model" } else { path });
        let layer_of_step = names.map(|name| layers.insert_full(name.into()).0).collect();
        let times = vec![Duration::ZERO; layers.len()];
        Self { layers: layers.into_iter().collect(), layer_of_step, times, phase: None }
    }

    /// Whether this run is to be timed.
    pub(crate) fn begin(&mut self) -> bool {
        let is_on = registry::is_on();
        if is_on {
            self.times.fill(Duration::ZERO);
            self.phase = registry::phase();
        }
        is_on
    }

    pub(crate) fn add_run(&mut self, phase: &Phase, times: impl Iterator<Item = Duration>) {
        if self.begin() {
            self.phase.clone_from(phase);
            times.enumerate().for_each(|(step, time)| self.add(step, time));
            self.end();
        }
    }

    pub(crate) fn add(&mut self, step: usize, time: Duration) {
        self.times[self.layer_of_step[step]] += time;
    }

    /// A run that is interrupted never gets here, and so is not counted.
    pub(crate) fn end(&self) {
        if !self.layers.is_empty() {
            registry::publish(&self.phase, &self.layers, &self.times);
        }
    }
}
