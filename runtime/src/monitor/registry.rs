//! The monitors that are running, and each thread's phase.

use std::cell::RefCell;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use indexmap::IndexMap;

use super::histogram::Histogram;

/// The label from [`set_phase`], if there is one.
pub(crate) type Phase = Option<Arc<str>>;
/// Histograms by phase, and then by layer.
pub(super) type Table = IndexMap<Phase, IndexMap<Arc<str>, Histogram>>;

struct Registry {
    /// Each running monitor's id and table.
    tables: Vec<(u64, Table)>,
    last_id: u64,
}

static REGISTRY: Mutex<Registry> = Mutex::new(Registry { tables: Vec::new(), last_id: 0 });
/// Whether there are any tables. It lets a run with no monitor skip the lock.
static IS_ON: AtomicBool = AtomicBool::new(false);

thread_local! {
    static PHASE: RefCell<Phase> = const { RefCell::new(None) };
}

fn registry() -> MutexGuard<'static, Registry> {
    REGISTRY.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(super) fn register() -> u64 {
    let mut registry = registry();
    let id = registry.last_id + 1;
    registry.last_id = id;
    registry.tables.push((id, Table::new()));
    IS_ON.store(true, Ordering::Relaxed);
    id
}

pub(super) fn unregister(id: u64) {
    let mut registry = registry();
    registry.tables.retain(|(other, _)| *other != id);
    IS_ON.store(!registry.tables.is_empty(), Ordering::Relaxed);
}

pub(super) fn with_table(id: u64, read: impl FnOnce(&mut Table) -> Table) -> Table {
    let mut registry = registry();
    let table = registry.tables.iter_mut().find(|(other, _)| *other == id);
    read(&mut table.expect("a monitor is registered until it is dropped").1)
}

pub(crate) fn is_on() -> bool {
    IS_ON.load(Ordering::Relaxed)
}

/// Adds a whole run under one lock, so that a reader never sees a part of one.
pub(super) fn publish(phase: &Phase, layers: &[Arc<str>], times: &[Duration]) {
    for (_, table) in &mut registry().tables {
        let rows = table.entry(phase.clone()).or_default();
        for (layer, &time) in layers.iter().zip(times) {
            rows.entry(Arc::clone(layer)).or_default().add(time);
        }
    }
}

pub(crate) fn phase() -> Phase {
    PHASE.with_borrow(Clone::clone)
}

/// Labels the runs that this thread starts from now on, such as `prompt` or `decode`, so that
/// monitors keep them apart. Returns the previous label.
pub fn set_phase(phase: Option<&str>) -> Option<Arc<str>> {
    PHASE.replace(phase.map(Arc::from))
}
