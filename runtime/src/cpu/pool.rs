//! The threads that run CPU kernels.
//!
//! Kernels last microseconds, so a launch makes no system call and takes no lock while workers
//! are awake. It ends when its units are done, not when every worker has reported: one that is
//! asleep or has lost its core delays nobody, because the others steal its share.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, fence};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};
use std::{hint, io};

use super::region::Region;
use super::share::{Call, Chunk, End, Share, split};
use crate::manifest::BUFFER_ALIGNMENT;
use crate::{Error, Result};

/// How long a waiting thread keeps its core to itself, when there is one for every thread.
const SPIN: Duration = Duration::from_micros(50);
/// How long an idle worker stays awake: enough to outlast a kernel that runs on one thread.
const STAY_AWAKE: Duration = Duration::from_millis(1);
/// As much as the main thread usually has, since a kernel may run on either.
const STACK_BYTES: usize = 8 << 20;

/// Persistent workers. The thread that calls [`Pool::run`] is worker 0.
pub(super) struct Pool {
    shared: Arc<Shared>,
    /// Workers 1 and up.
    workers: Vec<JoinHandle<()>>,
    launches: u64,
}

struct Shared {
    shares: Box<[Share]>,
    unfinished: Unfinished,
    /// For each worker, the last launch that it worked on, and then its kernels' memory.
    scratch: Region,
    scratch_stride: u64,
    spin: Duration,
    closing: AtomicBool,
}

/// How many units of the present launch are not done, away from the fields that are only read.
#[repr(align(128))]
struct Unfinished(AtomicU64);

impl Pool {
    /// Starts a pool of `threads`, or of one for each core, each with its own scratch memory.
    pub(super) fn new(threads: Option<usize>, scratch_bytes: u64) -> Result<Self> {
        let cores = thread::available_parallelism().map_or(1, usize::from);
        let threads = threads.unwrap_or(cores);
        let cannot_start = |error| Error::Threads { threads, error };
        let mut shares = Vec::new();
        shares.try_reserve_exact(threads).map_err(|error| cannot_start(io::Error::from(error)))?;
        shares.resize_with(threads, Share::default);

        let scratch_stride =
            BUFFER_ALIGNMENT + scratch_bytes.max(1).next_multiple_of(BUFFER_ALIGNMENT);
        let shared = Shared {
            shares: shares.into(),
            unfinished: Unfinished(AtomicU64::new(0)),
            scratch: Region::new(scratch_stride.saturating_mul(threads as u64))?,
            scratch_stride,
            spin: if threads <= cores { SPIN } else { Duration::ZERO },
            closing: AtomicBool::new(false),
        };
        let mut pool = Self { shared: Arc::new(shared), workers: Vec::new(), launches: 0 };
        for worker in 1..threads {
            let shared = Arc::clone(&pool.shared);
            let builder = thread::Builder::new().name(format!("kernym-{worker}"));
            let spawned = builder.stack_size(STACK_BYTES).spawn(move || shared.serve(worker));
            pool.workers.push(spawned.map_err(cannot_start)?);
        }
        Ok(pool)
    }

    /// Computes units `0..units` of a kernel, each exactly once, and waits for them.
    ///
    /// # Safety
    ///
    /// `call` must be safe to make from several threads at once, for disjoint ranges of those
    /// units, with as much scratch memory as the pool was made with.
    pub(super) unsafe fn run(&mut self, call: Call, units: u64) {
        self.launches += 1;
        let (shared, launch) = (&*self.shared, self.launches);
        let active = units.min(shared.shares.len() as u64);
        if active <= 1 {
            // SAFETY: the caller's promise.
            return unsafe { shared.compute(0, Chunk { call, launch, units: 0..units }) };
        }

        shared.unfinished.0.store(units, Relaxed);
        for (worker, share) in (0..active).zip(&shared.shares) {
            let boundary = |worker| split(&(0..units), active, worker);
            let units = boundary(worker)..boundary(worker + 1);
            // SAFETY: the last launch ended by acquiring `unfinished` at zero.
            unsafe { share.offer(Chunk { call, launch, units }) };
        }
        // With the fence in `sleep`: either that worker sees its work, or we see it asleep.
        fence(SeqCst);
        for (share, worker) in shared.shares[1..active as usize].iter().zip(&self.workers) {
            if share.asleep.load(Relaxed) {
                worker.thread().unpark();
            }
        }

        shared.work(0);
        shared.wait(Duration::MAX, || shared.unfinished.0.load(Acquire) == 0);
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.shared.closing.store(true, Relaxed);
        self.workers.iter().for_each(|worker| worker.thread().unpark());
        for worker in self.workers.drain(..) {
            // Workers run no code that unwinds.
            let _ = worker.join();
        }
    }
}

impl Shared {
    fn serve(&self, worker: usize) {
        let share = &self.shares[worker];
        while !self.closing.load(Relaxed) {
            if self.wait(STAY_AWAKE, || share.has_work() || self.closing.load(Relaxed)) {
                self.work(worker);
            } else {
                sleep(share);
            }
        }
    }

    /// Works through the worker's own share, and then through what is left of the others'.
    fn work(&self, worker: usize) {
        for owner in (worker..self.shares.len()).chain(0..worker) {
            let end = if owner == worker { End::Front } else { End::Back };
            let mut done = 0;
            while let Some(chunk) = self.shares[owner].claim(end) {
                done += chunk.units.end - chunk.units.start;
                // SAFETY: only `Pool::run` offers work, and its caller vouches for the call until
                // it returns, which is after these units are reported below.
                unsafe { self.compute(worker, chunk) };
            }
            if done > 0 && self.unfinished.0.fetch_sub(done, Release) == done {
                return;
            }
        }
    }

    /// # Safety
    ///
    /// As for [`Pool::run`], and only the thread that is `worker` may call this.
    unsafe fn compute(&self, worker: usize, Chunk { call, launch, units }: Chunk) {
        let start = worker as u64 * self.scratch_stride;
        let [last_launch, scratch] =
            [0, BUFFER_ALIGNMENT].map(|at| self.scratch.pointer(start + at));
        // SAFETY: both words are aligned, inside the region, and this worker's alone.
        unsafe {
            if last_launch.cast::<u64>().replace(launch) != launch {
                scratch.cast::<u64>().write(0);
            }
        }
        // SAFETY: the caller's promise; the scratch memory is this worker's alone.
        unsafe { (call.function)(call.arguments, units.start, units.end, scratch) }
    }

    /// Polls until `ready` or for `patience`, and says whether it was ready.
    fn wait(&self, patience: Duration, ready: impl Fn() -> bool) -> bool {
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
            if waited >= patience {
                return false;
            }
            if waited >= self.spin {
                // The thread that we are waiting for may need this core.
                thread::yield_now();
            }
        }
    }
}

fn sleep(share: &Share) {
    share.asleep.store(true, Relaxed);
    fence(SeqCst);
    if !share.has_work() {
        thread::park();
    }
    share.asleep.store(false, Relaxed);
}
