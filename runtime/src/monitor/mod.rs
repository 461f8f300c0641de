//! Time by layer in a process that keeps running, such as a server.
//!
//! A trace keeps every launch and is read when it ends. A [`Monitor`] keeps only a histogram for each
//! layer, and can be read at any moment.

mod histogram;
mod meter;
mod poll;
mod registry;

use std::cmp::Reverse;

pub use histogram::Histogram;
pub(crate) use meter::Meter;
pub(crate) use poll::{Polled, poll_regularly};
use registry::Table;
pub use registry::set_phase;
pub(crate) use registry::{Phase, is_on, phase};

/// Times every model that runs, on any thread and either target, until it is dropped.
///
/// ```
/// # use kernym_runtime::{Artifact, Monitor, Session, SessionOptions};
/// # let artifact = Artifact::open("../tests/formats/artifact-1/cpu")?;
/// let mut session = Session::new(&artifact, &SessionOptions::default())?;
/// session.seed_missing_inputs(0)?;
/// let monitor = Monitor::start();
/// session.run()?;
/// session.run()?;
/// for row in monitor.read() {
///     println!("{:>10.1?}  {}", row.times.percentile(99.0), row.layer);
/// }
/// assert_eq!(monitor.take()[0].times.count(), 2);
/// assert!(monitor.read().is_empty());
/// # Ok::<(), kernym_runtime::Error>(())
/// ```
#[derive(Debug)]
pub struct Monitor {
    id: u64,
}

/// The times of one layer in one phase.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct LayerTimes {
    /// The label from [`set_phase`], if the runs had one.
    pub phase: Option<String>,
    /// The module's path. Models that have the same path share a row.
    pub layer: String,
    /// For each run, the sum of the layer's kernels.
    pub times: Histogram,
}

impl Monitor {
    /// Starts to time the runs that begin from now on. Several monitors can run at once.
    pub fn start() -> Self {
        // Runs that ended earlier belong only to the monitors that were on then.
        poll::poll_now();
        let monitor = Self { id: registry::register() };
        poll::start_thread();
        monitor
    }

    /// The runs that have ended so far, phase by phase, with the slowest median first.
    pub fn read(&self) -> Vec<LayerTimes> {
        poll::poll_now();
        rows(registry::with_table(self.id, |table| table.clone()))
    }

    /// Reads and starts again from nothing, so that each run is in exactly one reading.
    pub fn take(&self) -> Vec<LayerTimes> {
        poll::poll_now();
        rows(registry::with_table(self.id, std::mem::take))
    }
}

impl Drop for Monitor {
    fn drop(&mut self) {
        registry::unregister(self.id);
    }
}

fn rows(table: Table) -> Vec<LayerTimes> {
    let mut rows = Vec::new();
    for (phase, mut layers) in table {
        layers.sort_by_cached_key(|_, times| Reverse(times.percentile(50.0)));
        rows.extend(layers.into_iter().map(|(layer, times)| LayerTimes {
            phase: phase.as_deref().map(String::from),
            layer: layer.to_string(),
            times,
        }));
    }
    rows
}
