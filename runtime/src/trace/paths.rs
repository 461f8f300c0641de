//! Checks launches against a manifest that has steps, where kernels may be skipped or repeated.

use std::collections::{BTreeSet, HashMap};

use kernym_format::manifest::{Manifest, Step};

use super::Trace;
use super::check::Difference;

/// What can come next at some point of a run.
#[derive(Default)]
struct Next {
    kernels: BTreeSet<usize>,
    may_end: bool,
}

impl Next {
    fn at_step(steps: &[Step], first: usize) -> Self {
        let (mut next, mut pending, mut seen) = (Self::default(), vec![first], BTreeSet::new());
        while let Some(position) = pending.pop() {
            match steps.get(position) {
                _ if !seen.insert(position) => {}
                None => next.may_end = true,
                Some(Step::Launch { kernels }) => next.kernels.extend([kernels.start]),
                Some(Step::Jump { to }) => pending.push(*to),
                Some(Step::JumpUnless { to, .. }) => pending.extend([*to, position + 1]),
                Some(_) => pending.push(position + 1),
            }
        }
        next
    }

    /// One for each kernel.
    fn after_kernels(steps: &[Step]) -> Vec<Self> {
        let mut all = Vec::new();
        for (position, step) in steps.iter().enumerate() {
            if let Step::Launch { kernels } = step {
                all.extend(
                    kernels.clone().skip(1).map(|it| Self { kernels: [it].into(), may_end: false }),
                );
                all.push(Self::at_step(steps, position + 1));
            }
        }
        all
    }
}

impl Trace {
    /// The first way in which the launches are not so many paths through the steps as there were runs.
    pub(super) fn departure_from_steps(&self, manifest: &Manifest) -> Option<Difference> {
        let (start, after) =
            (Next::at_step(manifest.steps(), 0), Next::after_kernels(manifest.steps()));
        let symbol = |kernel: usize| manifest.kernels[kernel].symbol.as_str();
        let positions: HashMap<_, _> = (0..after.len()).map(|it| (symbol(it), it)).collect();
        let departure = |position: usize, next: &Next, launched: &str| {
            let names =
                next.kernels.iter().map(|&it| symbol(it)).chain(next.may_end.then_some("the end"));
            let planned = Vec::from_iter(names).join(" or ");
            Some(Difference::Order { position, planned, launched: launched.into() })
        };
        // The fewest and the most runs that can have begun.
        let (mut next, mut runs) = (&Next { may_end: true, ..Next::default() }, [0, 0]);
        for (position, name) in self.names().enumerate() {
            let kernel = positions.get(name);
            let goes_on = kernel.is_some_and(|it| next.kernels.contains(it));
            let begins = next.may_end && kernel.is_some_and(|it| start.kernels.contains(it));
            let Some(&kernel) = kernel.filter(|_| goes_on || begins) else {
                return departure(
                    position,
                    if next.kernels.is_empty() { &start } else { next },
                    name,
                );
            };
            (next, runs) =
                (&after[kernel], [runs[0] + usize::from(!goes_on), runs[1] + usize::from(begins)]);
        }
        if !next.may_end {
            return departure(self.launches.len(), next, "the end");
        }
        let most = if start.may_end { usize::MAX } else { runs[1] };
        let launched = self.runs.clamp(runs[0], most);
        (launched != self.runs).then(|| Difference::Count {
            name: "runs".into(),
            planned: self.runs,
            launched,
        })
    }
}
