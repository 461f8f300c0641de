//! The common form that every profiler's file is read into.

pub(crate) mod phase;
pub(crate) mod site;
pub(crate) mod sizes;
pub(crate) mod tally;
pub(crate) mod timeline;

use std::collections::{BTreeMap, HashMap, HashSet};

use indexmap::IndexMap;
use kernym_naming::Symbol;
use kernym_runtime::trace::Workload;
use phase::RunSize;
use site::{Place, Site};
use sizes::{Size, Sizes};
use tally::{Estimate, Estimator, Tally};
use timeline::{Kind, Timeline, Track};

/// Time by kernel, and a timeline, from any profiler.
#[derive(Debug)]
pub struct Profile {
    pub(crate) format: Format,
    /// In the order in which they first appear.
    pub(crate) kernels: IndexMap<String, Tally>,
    /// The same launches, by their index in `kernels` and where they were launched from. It is
    /// empty unless the profile has ranges that name layers.
    pub(crate) sites: IndexMap<(usize, Site), Tally>,
    pub(crate) copies: IndexMap<String, Tally>,
    pub(crate) sizes: Sizes,
    pub(crate) timeline: Timeline,
    /// How often the model ran, in all ranks together.
    pub(crate) runs: Option<u64>,
    /// For a folder, the runs in each of its files; 0 where they are not counted.
    pub(crate) file_runs: Vec<u64>,
    /// The rank of the process that wrote a trace.
    pub(crate) rank: Option<u64>,
    /// For a folder of several ranks, the runs of each.
    pub(crate) ranks: BTreeMap<u64, Option<u64>>,
    pub(crate) is_gpu: bool,
    /// Whether our kernels ran on the GPU as they do with no profiler, and not one after another.
    pub(crate) is_real_run: bool,
    pub(crate) gpu_name: Option<String>,
    pub(crate) multiprocessors: Option<u32>,
    /// The same launches again, if the runs do different work. Phases have no timeline or notes.
    pub(crate) phases: Vec<Profile>,
    /// For a phase, or a profile that is all one phase: the user's name for it, and its size.
    pub(crate) label: Option<String>,
    pub(crate) run_size: Option<RunSize>,
    /// For a phase, when one of its runs began and ended.
    pub(crate) example_run: Option<(i64, i64)>,
    /// The operator of each of ONNX Runtime's nodes.
    pub(crate) operators: HashMap<String, String>,
    pub(crate) notes: Vec<String>,
    /// Those of the notes which say that launches are missing.
    pub(crate) missing_launch_notes: Vec<String>,
}

/// One launch of a kernel, or one copy.
pub(crate) struct Launch<'a> {
    pub kind: Kind,
    pub name: &'a str,
    pub site: Option<&'a Site>,
    pub ns: f64,
    pub size: Option<Size>,
    pub blocks: u32,
}

/// The position of a tally in [`Profile::kernels`] or in [`Profile::sites`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) enum TallyId {
    Kernel(usize),
    Site(usize),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Format {
    Kernym,
    Chrome,
    OnnxRuntime,
    Nsys,
    Ncu,
    Perf,
}

impl Format {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Kernym => "kernym",
            Self::Chrome => "Chrome trace",
            Self::OnnxRuntime => "ONNX Runtime",
            Self::Nsys => "Nsight Systems",
            Self::Ncu => "Nsight Compute",
            Self::Perf => "perf",
        }
    }
}

impl Profile {
    /// Whether its kernels ran on a GPU.
    pub fn is_gpu(&self) -> bool {
        self.is_gpu
    }

    /// The name of that GPU, where the profiler recorded it.
    pub fn gpu_name(&self) -> Option<&str> {
        self.gpu_name.as_deref()
    }

    /// Whether it holds samples of each thread's time, and not launches.
    pub fn is_sampled(&self) -> bool {
        self.format == Format::Perf
    }

    /// The names of its kernels.
    pub fn symbols(&self) -> impl Iterator<Item = &str> {
        self.kernels.keys().map(String::as_str)
    }

    /// The workloads that it records for its kernels.
    #[doc(hidden)]
    pub fn workloads(&self) -> impl Iterator<Item = &Workload> {
        self.symbols().flat_map(|name| self.sizes.of(name)).filter_map(|(recorded, _)| recorded)
    }

    /// Whether it records the shapes, FLOPs and bytes of every launch of `symbol`.
    pub fn has_figures_for(&self, symbol: &str) -> bool {
        self.sizes.of(symbol).all(|(recorded, _)| recorded.is_some())
    }

    pub(crate) fn new(format: Format) -> Self {
        Self {
            format,
            kernels: IndexMap::new(),
            sites: IndexMap::new(),
            copies: IndexMap::new(),
            sizes: Sizes::default(),
            timeline: Timeline::default(),
            runs: None,
            file_runs: Vec::new(),
            rank: None,
            ranks: BTreeMap::new(),
            is_gpu: false,
            is_real_run: false,
            gpu_name: None,
            multiprocessors: None,
            phases: Vec::new(),
            label: None,
            run_size: None,
            example_run: None,
            operators: HashMap::new(),
            notes: Vec::new(),
            missing_launch_notes: Vec::new(),
        }
    }

    /// A profile that files can be merged into.
    pub(crate) fn empty_folder(format: Format) -> Self {
        Self { runs: Some(0), ..Self::new(format) }
    }

    /// A profile of the same job, with no launches yet.
    pub(crate) fn empty_phase(&self) -> Self {
        let Self { rank, is_gpu, multiprocessors, .. } = *self;
        let gpu_name = self.gpu_name.clone();
        let mut phase = Self { rank, is_gpu, gpu_name, multiprocessors, ..Self::new(self.format) };
        phase.sizes.workloads.clone_from(&self.sizes.workloads);
        phase
    }

    pub(crate) fn has_sites(&self) -> bool {
        !self.sites.is_empty()
    }

    /// Keeps its sites only if they name layers. One range around everything says less than the
    /// kernels' own names do.
    pub(crate) fn settle_sites(&mut self) {
        let places = || self.sites.keys().map(|(_, site)| &site.place);
        let ranges: HashSet<_> = places().filter(|it| matches!(it, Place::Range(_))).collect();
        if ranges.len() < 2 && !places().any(|place| matches!(place, Place::Module(_))) {
            self.sites.clear();
            self.phases.iter_mut().for_each(|phase| phase.sites.clear());
        }
    }

    pub(crate) fn tally(&self, id: TallyId) -> &Tally {
        match id {
            TallyId::Kernel(index) => &self.kernels[index],
            TallyId::Site(index) => &self.sites[index],
        }
    }

    /// Says that launches are missing, so that totals are too low.
    pub(crate) fn note_missing_launches(&mut self, note: String) {
        self.missing_launch_notes.push(note.clone());
        self.notes.push(note);
    }

    /// Counts a kernel or a copy, and puts anything on the timeline.
    pub(crate) fn add(&mut self, track: Track, kind: Kind, name: &str, start_ns: i64, ns: f64) {
        self.count(kind, name, ns);
        self.timeline.add(track, kind, name, start_ns, ns);
    }

    /// Returns the index of its tally.
    pub(crate) fn count(&mut self, kind: Kind, name: &str, ns: f64) -> Option<usize> {
        let tallies = match kind {
            Kind::Kernel => &mut self.kernels,
            Kind::Copy => &mut self.copies,
            Kind::Wait | Kind::Run => return None,
        };
        let known = tallies.get_index_of(name);
        let index = known.unwrap_or_else(|| tallies.insert_full(name.into(), Tally::default()).0);
        tallies[index].add(ns);
        Some(index)
    }

    pub(crate) fn count_launch(&mut self, &Launch { kind, name, site, ns, size, blocks }: &Launch) {
        let (Some(index), Kind::Kernel) = (self.count(kind, name, ns), kind) else { return };
        self.sizes.add(name, size, ns);
        let tally = &mut self.kernels[index];
        tally.max_blocks = tally.max_blocks.max(blocks);
        if let Some(site) = site {
            let tally = self.sites.entry((index, site.clone())).or_default();
            tally.add(ns);
            tally.max_blocks = tally.max_blocks.max(blocks);
        }
    }

    /// Each symbol is launched once in a run, so the most common count is the number of runs.
    pub(crate) fn runs_by_symbols(&self) -> Option<u64> {
        let mut votes = BTreeMap::<u64, usize>::new();
        for (_, tally) in self.kernels.iter().filter(|(name, _)| Symbol::parse(name).is_ok()) {
            *votes.entry(tally.count).or_default() += 1;
        }
        votes.into_iter().max_by_key(|&(_, votes)| votes).map(|(count, _)| count)
    }

    /// How many times the job was profiled. Its ranks are not repeats.
    pub(crate) fn repeats(&self) -> usize {
        self.file_runs.len().max(1) / self.ranks.len().max(1)
    }

    pub(crate) fn per_run(&self, tally: &Tally, runs: u64, estimator: Estimator) -> Estimate {
        if self.is_sampled() { tally.per_sampled_run(runs) } else { tally.per_run(runs, estimator) }
    }

    /// Adds a file of a folder to those before it.
    pub(crate) fn merge(&mut self, other: Self) {
        self.merge_totals(&other);
        self.merge_phases(&other);
        self.timeline.merge(&other.timeline, other.rank);
        for (all, more) in [
            (&mut self.notes, other.notes),
            (&mut self.missing_launch_notes, other.missing_launch_notes),
        ] {
            for note in more {
                if !all.contains(&note) {
                    all.push(note);
                }
            }
        }
    }

    fn merge_totals(&mut self, other: &Self) {
        // If only some files have layers, the launches of the others have an unknown site.
        let unplaced = |(index, tally)| ((index, Site::default()), tally);
        if other.has_sites() && !self.has_sites() {
            self.sites = self.kernels.values().cloned().enumerate().map(unplaced).collect();
        }
        let pairs = [(&mut self.kernels, &other.kernels), (&mut self.copies, &other.copies)];
        for (all, more) in pairs {
            for (name, tally) in more {
                all.entry(name.clone()).or_default().merge(tally, other.rank);
            }
        }
        let indices: Vec<_> =
            other.symbols().flat_map(|it| self.kernels.get_index_of(it)).collect();
        for ((index, site), tally) in &other.sites {
            self.sites.entry((indices[*index], site.clone())).or_default().merge(tally, other.rank);
        }
        if self.has_sites() && !other.has_sites() {
            for (&index, tally) in indices.iter().zip(other.kernels.values()) {
                self.sites.entry((index, Site::default())).or_default().merge(tally, other.rank);
            }
        }
        let sum = |a: Option<u64>| Some(a? + other.runs?);
        self.runs = sum(self.runs);
        self.file_runs.push(other.runs.unwrap_or(0));
        if let Some(rank) = other.rank {
            let runs = self.ranks.entry(rank).or_insert(Some(0));
            *runs = sum(*runs);
        }
        self.sizes.merge(&other.sizes);
        self.is_gpu |= other.is_gpu;
        self.is_real_run |= other.is_real_run;
        self.gpu_name = self.gpu_name.take().or(other.gpu_name.clone());
        self.multiprocessors = self.multiprocessors.or(other.multiprocessors);
        self.example_run = self.example_run.or(other.example_run);
        self.operators.extend(other.operators.clone());
    }
}
