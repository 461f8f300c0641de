//! `mbarrier`s, and the order that they give to the work of warps with different roles.
//!
//! Each agent has a vector clock. An access must be ordered after the conflicting ones by those
//! clocks, so a race is found even if the order in which agents happened to run hid it.

use std::collections::{BTreeMap, HashMap};

/// For each agent, how many of its arrivals are known to have happened, plus one. For each barrier,
/// how many of its phases are known to have ended.
#[derive(Clone, Default)]
struct Clock(BTreeMap<Source, u64>);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Source {
    Agent(usize),
    Barrier(i64),
}

type Event = (Source, u64);

impl Clock {
    fn has_seen(&self, (source, time): Event) -> bool {
        self.0.get(&source).is_some_and(|&seen| seen >= time)
    }

    fn join(&mut self, other: &Self) {
        for (&source, &time) in &other.0 {
            let own = self.0.entry(source).or_default();
            *own = time.max(*own);
        }
    }
}

struct Barrier {
    arrivals: usize,
    missing_arrivals: usize,
    /// It is negative while copies are ahead of the arrival that announces them.
    missing_bytes: i64,
    phase: u64,
    /// What those who have arrived knew, and the same when the last phase ended.
    arrived: Clock,
    ended: Clock,
}

/// 16 bytes of shared memory that a tile copy has written.
struct Chunk {
    written: Event,
    /// Each agent's latest read since then.
    reads: BTreeMap<Source, u64>,
}

#[derive(Default)]
pub(super) struct Ordering {
    /// The one that is running, while there are roles.
    pub agent: Option<usize>,
    clocks: Vec<Clock>,
    /// Both by address.
    barriers: HashMap<i64, Barrier>,
    chunks: HashMap<i64, Chunk>,
}

impl Ordering {
    pub fn init_barrier(&mut self, address: i64, arrivals: usize) {
        let (missing_arrivals, (arrived, ended)) = (arrivals, Default::default());
        let barrier =
            Barrier { arrivals, missing_arrivals, missing_bytes: 0, phase: 0, arrived, ended };
        self.barriers.insert(address, barrier);
    }

    pub fn begin_roles(&mut self, agents: usize) {
        self.clocks = (0..agents).map(|agent| Clock([(Source::Agent(agent), 1)].into())).collect();
    }

    pub fn end_roles(&mut self) -> Result<(), String> {
        self.agent = None;
        let is_awaited = |chunk: &Chunk| self.clocks.iter().any(|it| it.has_seen(chunk.written));
        match self.chunks.values().all(is_awaited) {
            true => Ok(()),
            false => Err("a tile copy is never waited for".into()),
        }
    }

    /// One arrival, which may announce `bytes`.
    pub fn arrive(&mut self, address: i64, bytes: usize) -> Result<(), String> {
        let agent = self.running()?;
        let barrier = find(&mut self.barriers, address)?;
        barrier.missing_arrivals =
            barrier.missing_arrivals.checked_sub(1).ok_or("a phase gets too many arrivals")?;
        barrier.arrived.join(&self.clocks[agent]);
        barrier.count(bytes as i64, address);
        *self.clocks[agent].0.entry(Source::Agent(agent)).or_default() += 1;
        Ok(())
    }

    /// Whether the wait is over.
    pub fn try_wait(&mut self, address: i64, parity: i64) -> Result<bool, String> {
        let agent = self.running()?;
        let barrier = find(&mut self.barriers, address)?;
        let is_over = barrier.phase % 2 != parity as u64;
        if is_over {
            self.clocks[agent].join(&barrier.ended);
        }
        Ok(is_over)
    }

    /// A copy writes these chunks, and delivers its `bytes` to the barrier at `address`.
    pub fn copy(
        &mut self,
        chunks: impl Iterator<Item = i64>,
        address: i64,
        bytes: usize,
    ) -> Result<(), String> {
        let clock = &self.clocks[self.running()?];
        let barrier = find(&mut self.barriers, address)?;
        let written = (Source::Barrier(address), barrier.phase + 1);
        for chunk in chunks {
            let old = self.chunks.insert(chunk, Chunk { written, reads: BTreeMap::new() });
            let mut earlier =
                old.into_iter().flat_map(|it| it.reads.into_iter().chain([it.written]));
            if !earlier.all(|event| clock.has_seen(event)) {
                return Err("a tile copy overwrites a stage that may still be in use".into());
            }
        }
        barrier.count(-(bytes as i64), address);
        Ok(())
    }

    /// Checks a read of the chunk at `address`, and says whether a tile copy wrote it.
    pub fn read(&mut self, address: i64) -> Result<bool, String> {
        let (Some(agent), Some(chunk)) = (self.agent, self.chunks.get_mut(&address)) else {
            return Ok(false);
        };
        let (clock, own) = (&self.clocks[agent], Source::Agent(agent));
        if !clock.has_seen(chunk.written) {
            return Err("a stage is read while a tile copy may still be writing it".into());
        }
        chunk.reads.insert(own, clock.0[&own]);
        Ok(true)
    }

    fn running(&self) -> Result<usize, String> {
        self.agent.ok_or_else(|| "this is modelled only inside a role".into())
    }
}

fn find(barriers: &mut HashMap<i64, Barrier>, address: i64) -> Result<&mut Barrier, String> {
    barriers.get_mut(&address).ok_or_else(|| "no barrier was initialised there".into())
}

impl Barrier {
    /// Adds to the missing bytes, and ends the phase if nothing is missing.
    fn count(&mut self, bytes: i64, address: i64) {
        self.missing_bytes += bytes;
        if (self.missing_arrivals, self.missing_bytes) == (0, 0) {
            (self.missing_arrivals, self.phase) = (self.arrivals, self.phase + 1);
            self.arrived.0.insert(Source::Barrier(address), self.phase);
            self.ended = self.arrived.clone();
        }
    }
}
