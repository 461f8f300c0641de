//! The threads that run CPU kernels.
//!
//! Kernels take microseconds, so a launch makes no system call and takes no lock while the workers
//! are awake. A launch ends when its units are done, and does not wait for every worker. A worker
//! that is parked or preempted delays nobody, because the others steal its work.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize, fence};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};
use std::{hint, io};

use kernym_format::manifest::BUFFER_ALIGNMENT;

use super::queue::{Chunk, End, KernelCall, WorkQueue, split};
use super::region::Region;
use crate::error::{Error, Result};

/// How long a waiting thread spins before it starts to yield, if every thread has a core.
const SPIN_TIME: Duration = Duration::from_micros(50);
/// How long an idle worker polls before it parks. It outlasts a kernel that runs on one thread.
const IDLE_TIMEOUT: Duration = Duration::from_millis(1);
/// As much as the main thread usually has, since a kernel may run on either.
const STACK_BYTES: usize = 8 << 20;

/// Persistent workers. The thread that calls [`Pool::launch`] is worker 0.
pub(super) struct Pool {
    shared: Arc<Shared>,
    /// Workers 1 and up.
    workers: Vec<JoinHandle<()>>,
    launches: u64,
    /// For each worker: the number of the last launch that it worked on, and then its scratch
    /// memory.
    scratch: Region,
}

struct Shared {
    queues: Box<[WorkQueue]>,
    unfinished: Unfinished,
    /// Where the pool's scratch memory starts, and each worker's share of it. They change only
    /// between launches, so publishing work orders them too.
    scratch: AtomicPtr<u8>,
    scratch_stride: AtomicU64,
    /// How many workers there are, the caller included. With guests, it may count some too many.
    present: AtomicUsize,
    spin: Duration,
    shutting_down: AtomicBool,
}

/// How many units of the current launch are not done. The alignment keeps it off the cache lines of
/// the read-only fields.
#[repr(align(128))]
struct Unfinished(AtomicU64);

impl Pool {
    /// Starts a pool of `threads`, or of one for each core. It has no scratch memory yet.
    pub(super) fn new(threads: Option<usize>) -> Result<Self> {
        let mut pool = Self::for_guests(threads)?;
        let threads = pool.shared.queues.len();
        for worker in 1..threads {
            let shared = Arc::clone(&pool.shared);
            let builder = thread::Builder::new().name(format!("kernym-{worker}"));
            let spawned = builder.stack_size(STACK_BYTES).spawn(move || shared.worker_loop(worker));
            pool.workers.push(spawned.map_err(|error| Error::Threads { threads, error })?);
        }
        pool.shared.present.store(threads, Relaxed);
        Ok(pool)
    }

    /// A pool that starts no threads, and has room for as many [`Guests`] instead.
    pub(super) fn for_guests(threads: Option<usize>) -> Result<Self> {
        let cores = thread::available_parallelism().map_or(1, usize::from);
        let threads = threads.unwrap_or(cores);
        let cannot_start = |error| Error::Threads { threads, error };
        let mut queues = Vec::new();
        queues.try_reserve_exact(threads).map_err(|error| cannot_start(io::Error::from(error)))?;
        queues.resize_with(threads, WorkQueue::default);

        let shared = Shared {
            queues: queues.into(),
            unfinished: Unfinished(AtomicU64::new(0)),
            scratch: AtomicPtr::default(),
            scratch_stride: AtomicU64::new(0),
            present: AtomicUsize::new(1),
            spin: if threads <= cores { SPIN_TIME } else { Duration::ZERO },
            shutting_down: AtomicBool::new(false),
        };
        let (shared, scratch) = (Arc::new(shared), Region::new(0)?);
        Ok(Self { shared, workers: Vec::new(), launches: 0, scratch })
    }

    /// The way in for other threads, unless the pool has its own.
    pub(super) fn guests(&self) -> Option<Guests> {
        self.workers.is_empty().then(|| Guests(Arc::clone(&self.shared)))
    }

    /// Gives each thread at least `bytes` of scratch memory. It at least doubles when it grows, so
    /// that sizes which rise slowly seldom allocate.
    pub(super) fn reserve_scratch(&mut self, bytes: u64) -> Result<()> {
        let old = self.shared.scratch_stride.load(Relaxed);
        let needed = BUFFER_ALIGNMENT + bytes.max(1).next_multiple_of(BUFFER_ALIGNMENT);
        if needed > old {
            let stride = needed.max(2 * old);
            self.scratch = Region::new(stride.saturating_mul(self.shared.queues.len() as u64))?;
            self.shared.scratch.store(self.scratch.pointer(0), Relaxed);
            self.shared.scratch_stride.store(stride, Relaxed);
        }
        Ok(())
    }

    /// Computes units `0..units` of a kernel, each exactly once, and waits for them.
    ///
    /// # Safety
    ///
    /// `call` must be safe to make from several threads at once, for disjoint ranges of those
    /// units, with as much scratch memory as has been reserved. Some must have been.
    pub(super) unsafe fn launch(&mut self, call: KernelCall, units: u64) {
        self.launches += 1;
        let (shared, launch) = (&*self.shared, self.launches);
        let active = units.min(shared.present.load(Relaxed).min(shared.queues.len()) as u64);
        if active <= 1 {
            // SAFETY: the caller's promise.
            return unsafe { shared.compute(0, Chunk { call, launch, units: 0..units }) };
        }

        shared.unfinished.0.store(units, Relaxed);
        for (worker, queue) in (0..active).zip(&shared.queues) {
            let boundary = |worker| split(&(0..units), active, worker);
            let units = boundary(worker)..boundary(worker + 1);
            // SAFETY: the last launch ended by acquiring `unfinished` at zero.
            unsafe { queue.publish(Chunk { call, launch, units }) };
        }
        // This pairs with the fence in `park`: either the worker sees its work, or we see it
        // parked.
        fence(SeqCst);
        for (queue, worker) in shared.queues[1..active as usize].iter().zip(&self.workers) {
            if queue.is_parked.load(Relaxed) {
                worker.thread().unpark();
            }
        }

        shared.work(0);
        shared.wait(Duration::MAX, || shared.unfinished.0.load(Acquire) == 0);
    }

    /// Makes the call that follows the last of a launch's `units`, for a kernel that merges them.
    ///
    /// # Safety
    ///
    /// That must have been the last [`launch`](Self::launch).
    pub(super) unsafe fn merge(&mut self, call: KernelCall, units: u64) {
        let chunk = Chunk { call, launch: self.launches, units: units..units };
        // SAFETY: the caller's promise, and the thread that launches is the first worker.
        unsafe { self.shared.compute(0, chunk) }
    }
}

/// Lets threads that belong to another pool work in this one for a while.
pub(crate) struct Guests(Arc<Shared>);

impl Guests {
    /// The most threads that can work at once, with the one that launches.
    pub(crate) fn room(&self) -> usize {
        self.0.queues.len()
    }

    /// Polls until `ready` or for `timeout`, and says whether it was ready.
    pub(crate) fn wait(&self, timeout: Duration, ready: impl Fn() -> bool) -> bool {
        self.0.wait(timeout, ready)
    }

    /// Works on launches until `is_done`, if there is room.
    pub(crate) fn work_until(&self, is_done: impl Fn() -> bool) {
        let worker = self.0.present.fetch_add(1, Relaxed);
        let Some(queue) = self.0.queues.get(worker) else { return };
        while !is_done() {
            self.0.wait(Duration::MAX, || queue.has_work() || is_done());
            self.0.work(worker);
        }
    }

    /// Frees the places of the guests, all of whom have left.
    pub(crate) fn reset(&mut self) {
        self.0.present.store(1, Relaxed);
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.shared.shutting_down.store(true, Relaxed);
        self.workers.iter().for_each(|worker| worker.thread().unpark());
        for worker in self.workers.drain(..) {
            // Workers run no code that unwinds.
            let _ = worker.join();
        }
    }
}

impl Shared {
    fn worker_loop(&self, worker: usize) {
        let queue = &self.queues[worker];
        while !self.shutting_down.load(Relaxed) {
            if self.wait(IDLE_TIMEOUT, || queue.has_work() || self.shutting_down.load(Relaxed)) {
                self.work(worker);
            } else {
                park(queue);
            }
        }
    }

    /// Empties the worker's own queue, and then steals from the others.
    fn work(&self, worker: usize) {
        for owner in (worker..self.queues.len()).chain(0..worker) {
            let end = if owner == worker { End::Front } else { End::Back };
            let mut done = 0;
            while let Some(chunk) = self.queues[owner].claim(end) {
                done += chunk.units.end - chunk.units.start;
                // SAFETY: only `Pool::launch` publishes work. Its caller promises that the call is
                // safe until it returns, which is after these units are reported below.
                unsafe { self.compute(worker, chunk) };
            }
            if done > 0 && self.unfinished.0.fetch_sub(done, Release) == done {
                return;
            }
        }
    }

    /// # Safety
    ///
    /// As for [`Pool::launch`], and only the thread that is `worker` may call this.
    unsafe fn compute(&self, worker: usize, Chunk { call, launch, units }: Chunk) {
        let start = worker * self.scratch_stride.load(Relaxed) as usize;
        let last_launch = self.scratch.load(Relaxed).wrapping_add(start);
        let scratch = last_launch.wrapping_add(BUFFER_ALIGNMENT as usize);
        // SAFETY: both words are aligned, inside the region, and this worker's alone.
        unsafe {
            if last_launch.cast::<u64>().replace(launch) != launch {
                scratch.cast::<u64>().write(0);
            }
        }
        // SAFETY: the caller's promise; the scratch memory is this worker's alone.
        unsafe { (call.function)(call.arguments, units.start, units.end, scratch) }
    }

    /// Polls until `ready` or for `timeout`, and says whether it was ready.
    fn wait(&self, timeout: Duration, ready: impl Fn() -> bool) -> bool {
        const POLLS_PER_CLOCK_READING: usize = 32;
        let mut since = None;
        loop {
            for _ in 0..POLLS_PER_CLOCK_READING {
                if ready() {
                    return true;
                }
                hint::spin_loop();
            }
            let waited = since.get_or_insert_with(Instant::now).elapsed();
            if waited >= timeout {
                return false;
            }
            if waited >= self.spin {
                // The thread that we are waiting for may need this core.
                thread::yield_now();
            }
        }
    }
}

fn park(queue: &WorkQueue) {
    queue.is_parked.store(true, Relaxed);
    fence(SeqCst);
    if !queue.has_work() {
        thread::park();
    }
    queue.is_parked.store(false, Relaxed);
}
