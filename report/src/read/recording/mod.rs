//! The events of a profiler that has a clock, which become a profile once they are all read.
//!
//! A file lists its events in any order. So a kernel's layer, its phase and the waits for it are
//! known only at the end.

mod graphs;
pub(super) mod host;
mod inductor;
pub(super) mod launches;
mod logged;
mod overlap;
mod phases;
mod ranges;
mod scope;
mod self_time;
mod sites;
pub(super) mod waits;

use graphs::Graphs;
use host::HostSpans;
use launches::LaunchLog;
pub(super) use phases::Interval;
use phases::Phases;
pub(super) use ranges::is_collective;
pub(super) use scope::site_within;
use sites::Sites;
use waits::Waits;

use super::tensorflow::RowNames;
use crate::error::ReadError;
use crate::profile::site::{Place, Site};
use crate::profile::timeline::{Kind, Label};
use crate::profile::{Format, Launch, Profile};

#[derive(Default)]
pub(super) struct Recording {
    pub launches: LaunchLog,
    pub host: HostSpans,
    pub waits: Waits,
    /// The runs that the profile marks.
    pub steps: Vec<Interval>,
}

impl Recording {
    /// Counts the kernels and copies into `profile`, whose header fields must be set.
    pub(super) fn count_launches(mut self, profile: &mut Profile) -> Result<(), ReadError> {
        if self.host.is_full() {
            self.host = HostSpans::default();
            let note =
                format!("it has over {} host events, so their ranges are not read", host::LIMIT);
            profile.notes.push(note);
        }
        // Our own tracer has done this already.
        if profile.format != Format::Kernym {
            profile.is_real_run = self.launches.remove_overlap()?;
        }
        let sites = Sites::new(&mut self.host, &mut profile.notes);
        let mut phases = match &sites.phases[..] {
            [] => Phases::by_size(&self.steps, &mut self.launches, profile)?,
            labelled => Phases::by_label(labelled, profile),
        };
        let calls = sites.calls(&self.host);
        let graphs = Graphs::new(&self.host, &sites, &calls, &mut self.launches)?;
        let unknown = Site::default();
        let collective = Site { place: Place::Collective, is_backward: false };
        let (mut unmatched, mut uncalled) = (0_u64, 0_u64);
        self.launches.replay(|logged| {
            let call = logged.correlation.and_then(|id| calls.get(&(logged.process, id)));
            let site = (sites.has_layers && logged.kind == Kind::Kernel).then(|| match call {
                _ if logged.is_symbol => &unknown,
                _ if is_collective(logged.name) => &collective,
                Some(call) if call.is_graph => graphs.site_of(&logged).unwrap_or_else(|| {
                    unmatched += 1;
                    call.site
                }),
                Some(call) => call.site,
                None => {
                    uncalled += 1;
                    &unknown
                }
            });
            let launches::Logged { kind, name, start, ns, size, blocks, .. } = logged;
            let launch = Launch { kind, name, site, ns, size, blocks };
            profile.count_launch(&launch);
            phases.count(&launch, logged.process, call.map_or(start, |call| call.start), start);
            profile.timeline.add_label(logged.track, Label::new(kind, name, site), start, ns, None);
        })?;
        self.waits.add_to(&mut profile.timeline, &mut self.launches)?;
        finish(profile, phases, &self.steps);
        if unmatched > 0 && profile.has_sites() {
            profile.notes.push(format!(
                "{unmatched} launches are from graphs that match no capture in the profile, so they \
                 have only the ranges around the replay; profile the capture too, or a step without graphs"
            ));
        }
        if uncalled > 0 && profile.has_sites() {
            profile.notes.push(format!(
                "{uncalled} launches have no layer, because the profile lacks their calls; \
                 were they queued before it began?"
            ));
        }
        Ok(())
    }

    /// For a trace with no kernels, counts the host's events in their place.
    pub(super) fn count_host_events(
        mut self,
        rows: &RowNames,
        profile: &mut Profile,
    ) -> Result<(), ReadError> {
        let mut host = std::mem::take(&mut self.host);
        host.keep_host_threads(rows);
        self.launches
            .replay(|copy| profile.add(copy.track, copy.kind, copy.name, copy.start, copy.ns))?;
        self.waits.add_to(&mut profile.timeline, &mut self.launches)?;
        let sites = Sites::new(&mut host, &mut profile.notes);
        let mut phases = Phases::by_label(&sites.phases, profile);
        self_time::count(&host, &sites, &mut phases, profile);
        finish(profile, phases, &self.steps);
        Ok(())
    }
}

fn finish(profile: &mut Profile, phases: Phases, steps: &[Interval]) {
    profile.runs = profile.runs.or(profile.runs_by_symbols());
    phases.finish(profile, steps);
    profile.settle_sites();
}
