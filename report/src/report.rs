//! A profile's time by kernel, by layer and by module.

use std::hash::Hash;

use indexmap::IndexMap;
use kernym_naming::Symbol;

use crate::error::Result;
use crate::kernel::limit::Limit;
use crate::kernel::work::{self, Launches, Throughput};
use crate::kernel::{self, Kernel};
use crate::layer::Layer;
use crate::options::{Options, View};
use crate::profile::{Format, Profile};

/// A profile, joined to its model.
pub struct Report<'a> {
    pub(crate) profile: &'a Profile,
    pub(crate) options: &'a Options,
    /// Slowest first.
    pub(crate) kernels: Vec<Kernel<'a>>,
    /// A report of each of the profile's phases, with its name.
    pub(crate) phases: Vec<(String, Report<'a>)>,
    notes: Vec<String>,
}

/// Kernels that are reported together.
pub(crate) struct Row<'r> {
    pub name: String,
    /// How deep it is in the tree of modules.
    pub depth: usize,
    pub kernels: Vec<&'r Kernel<'r>>,
}

impl<'a> Report<'a> {
    /// Fails only if [`Options::layer`] matches nothing.
    pub fn new(profile: &'a Profile, options: &'a Options) -> Result<Self> {
        let mut notes = Vec::new();
        let mut kernels = kernel::kernels(profile, None, options, &mut notes)?;
        work::assign(&mut kernels, profile, &options.origins, &mut notes);
        kernels.sort_by(|a, b| b.typical_ns.total_cmp(&a.typical_ns));
        // The pattern has matched, but it need not match in every phase.
        let phases = profile.part_names().into_iter().zip(&profile.phases);
        let phases =
            phases.filter_map(|(name, phase)| Some((name, Self::new(phase, options).ok()?)));
        Ok(Self { profile, options, kernels, phases: phases.collect(), notes })
    }

    /// What a reader should know, such as a flag that the profile lacked.
    pub fn notes(&self) -> &[String] {
        &self.notes
    }

    pub(crate) fn total(&self) -> Row<'_> {
        Row { name: "total".into(), depth: 0, kernels: self.kernels.iter().collect() }
    }

    pub(crate) fn rows(&self, view: View) -> Vec<Row<'_>> {
        match view {
            View::Kernel => {
                let row = |(name, kernels): (&str, _)| Row { name: name.into(), depth: 0, kernels };
                group(&self.kernels, |kernel| Some(kernel.name)).into_iter().map(row).collect()
            }
            View::Layer => {
                let groups = group(&self.kernels, |kernel| Some(kernel.layer.clone()));
                let row = |(layer, kernels): (Layer, _)| Row {
                    name: layer.name().into(),
                    depth: 0,
                    kernels,
                };
                groups.into_iter().map(row).collect()
            }
            View::Module => self.modules(Layer::clone),
        }
    }

    /// The tree of modules in pre-order, slowest first. A module that only wraps one child is left
    /// out.
    pub(crate) fn modules(&self, roll: impl Fn(&Layer) -> Layer) -> Vec<Row<'_>> {
        let (mut rows, mut pending) = (Vec::new(), vec![(None, 0, self.total().kernels)]);
        while let Some((module, depth, kernels)) = pending.pop() {
            let level = module.as_ref().map_or(0, |module: &Layer| module.ancestry().len());
            let child = |kernel: &Kernel| roll(&kernel.layer).ancestry().into_iter().nth(level);
            let children = group(kernels.iter().copied(), child);
            let only_wraps_child = children.len() == 1 && children[0].len() == kernels.len();
            let shown = module.filter(|_| !only_wraps_child);
            let below = depth + usize::from(shown.is_some());
            rows.extend(shown.map(|module| Row { name: module.name().into(), depth, kernels }));
            pending.extend(
                children.into_iter().rev().map(|(child, kernels)| (Some(child), below, kernels)),
            );
        }
        rows
    }

    /// The throughput of our kernels in the row. `None` if it has none, or if the work of one is
    /// unknown.
    pub(crate) fn throughput(&self, row: &Row) -> Option<Throughput> {
        let ours = row.kernels.iter().filter(|kernel| kernel.is_ours());
        let groups: Vec<_> = ours.map(|kernel| &kernel.launches[..]).collect();
        groups.iter().all(|group| !group.is_empty()).then(|| self.throughput_of(&groups))?
    }

    pub(crate) fn throughput_of(&self, groups: &[&[Launches]]) -> Option<Throughput> {
        Throughput::of(groups, self.profile, self.options.roofline.as_ref())
    }

    /// What limits a kernel, if that can be told.
    pub(crate) fn limit(&self, kernel: &Kernel) -> Option<Limit> {
        let throughput = self.throughput_of(&[&kernel.launches]);
        Limit::of(kernel, throughput, self.profile, self.options.roofline.as_ref())
    }

    pub(crate) fn has_backward(&self) -> bool {
        self.kernels.iter().any(Kernel::is_backward)
    }

    /// The row's total time in each rank.
    pub(crate) fn by_rank_ns(&self, row: &Row) -> Vec<f64> {
        let of = |rank| {
            row.kernels.iter().fold(0.0, |sum, k| sum + k.tally.rank_ns.get(rank).unwrap_or(&0.0))
        };
        self.profile.ranks.keys().map(of).collect()
    }

    /// The row's time in a run of each rank, or its total if some rank's runs were not counted.
    pub(crate) fn per_rank_run_ns(&self, row: &Row) -> Vec<f64> {
        let runs =
            self.profile.ranks.values().map(|runs| self.profile.runs.and(*runs).unwrap_or(1));
        self.by_rank_ns(row).into_iter().zip(runs).map(|(ns, runs)| ns / runs as f64).collect()
    }

    /// Such as `Nsight Systems: 10 runs, 440 launches of 44 kernels on NVIDIA H200`.
    pub(crate) fn headline(&self) -> String {
        let place = self.profile.gpu_name.as_ref().map(|name| format!(" on {name}"));
        let kind = match self.is_real_run() {
            Some(true) => "; the real run, with overlap taken out",
            Some(false) => "; a serial run, with no early starts",
            None => "",
        };
        let (format, place) = (self.profile.format.name(), place.unwrap_or_default());
        format!("{format}: {}{place}{kind}", self.counts())
    }

    /// The two kinds of run differ only for our own kernels on a GPU.
    pub(crate) fn is_real_run(&self) -> Option<bool> {
        let has_ours = || self.kernels.iter().any(|kernel| Symbol::parse(kernel.name).is_ok());
        (self.profile.is_gpu && has_ours()).then_some(self.profile.is_real_run)
    }

    /// How to get layers, if the profile could have had them and has none.
    pub(crate) fn hint(&self) -> Option<&'static str> {
        let could = matches!(self.profile.format, Format::Chrome | Format::Nsys);
        let is_pytorch = |name: &str| name.starts_with("aten::") || name.contains("at::native::");
        let lacks_layers = self.kernels.iter().all(|kernel| kernel.layer.is_foreign());
        (could && lacks_layers && self.profile.symbols().any(is_pytorch))
            .then_some("for time by layer, profile inside `with kernym.annotate(model):`")
    }

    /// Such as `10 runs, 440 launches of 44 kernels`.
    pub(crate) fn counts(&self) -> String {
        let profile = self.profile;
        let counted = |count: u64, one: &str, many: &str| {
            format!("{count} {}", if count == 1 { one } else { many })
        };
        let ranks = (!profile.ranks.is_empty()).then(|| format!("{} ranks, ", profile.ranks.len()));
        let runs = profile.runs.map(|runs| counted(runs, "run, ", "runs, "));
        let (count, names) = (self.total().count(), self.rows(View::Kernel).len() as u64);
        let work = if profile.is_sampled() {
            [counted(count, "sample", "samples"), counted(names, "symbol", "symbols")].join(" in ")
        } else {
            [counted(count, "launch", "launches"), counted(names, "kernel", "kernels")].join(" of ")
        };
        let [ranks, runs] = [ranks, runs].map(Option::unwrap_or_default);
        format!("{ranks}{runs}{work}")
    }
}

impl Row<'_> {
    pub(crate) fn count(&self) -> u64 {
        self.kernels.iter().map(|kernel| kernel.tally.count).sum()
    }

    pub(crate) fn total_ns(&self) -> f64 {
        self.kernels.iter().fold(0.0, |sum, kernel| sum + kernel.tally.total_ns)
    }

    /// The time that rows are ranked by. It is a sum over kernels, so that rows add up.
    pub(crate) fn typical_ns(&self) -> f64 {
        typical_ns(&self.kernels)
    }

    /// Its parts in the forward pass and in the backward pass.
    pub(crate) fn passes(&self) -> [Self; 2] {
        [Kernel::is_forward, Kernel::is_backward].map(|is_in| {
            let kernels = self.kernels.iter().copied().filter(|kernel| is_in(kernel)).collect();
            Self { name: String::new(), depth: self.depth, kernels }
        })
    }
}

fn typical_ns(kernels: &[&Kernel]) -> f64 {
    kernels.iter().fold(0.0, |sum, kernel| sum + kernel.typical_ns)
}

/// Groups the kernels by `key`, slowest group first. Kernels with no key are left out.
fn group<'r, K: Hash + Eq>(
    kernels: impl IntoIterator<Item = &'r Kernel<'r>>,
    key: impl Fn(&'r Kernel<'r>) -> Option<K>,
) -> IndexMap<K, Vec<&'r Kernel<'r>>> {
    let mut groups = IndexMap::<_, Vec<_>>::new();
    for (key, kernel) in kernels.into_iter().filter_map(|kernel| Some((key(kernel)?, kernel))) {
        groups.entry(key).or_default().push(kernel);
    }
    groups.sort_by(|_, a, _, b| typical_ns(b).total_cmp(&typical_ns(a)));
    groups
}
