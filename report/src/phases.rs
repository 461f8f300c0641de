//! Naming a profile's phases, and picking one.

use crate::error::{Error, Result};
use crate::profile::Profile;

impl Profile {
    /// Whether its runs fall into several phases, such as a prompt and its decode steps.
    pub fn has_phases(&self) -> bool {
        !self.phases.is_empty()
    }

    /// Joins profiles of one profiler that each hold one phase. `None` if there are none.
    pub fn of_phases(phases: Vec<(String, Self)>) -> Option<Self> {
        let mut all = Self::empty_folder(phases.first()?.1.format);
        for (label, phase) in phases {
            all.merge(Self { label: Some(label), phases: Vec::new(), ..phase });
        }
        all.settle_phases();
        Some(all)
    }

    /// Names its phases, in the order in which they first ran.
    pub fn label_phases(&mut self, labels: &[String]) -> Result<()> {
        if labels.len() != self.parts().len() {
            let problem = match labels.len() {
                1 => "there is 1 label".into(),
                count => format!("there are {count} labels"),
            };
            return Err(self.phase_error(problem));
        }
        let parts = if self.has_phases() { &mut self.phases } else { std::slice::from_mut(self) };
        parts.iter_mut().zip(labels).for_each(|(part, label)| part.label = Some(label.clone()));
        Ok(())
    }

    /// Only the phase with this name, or with this number from 1. It keeps the whole timeline.
    pub fn into_phase(mut self, name: &str) -> Result<Self> {
        let names = self.part_names();
        let numbered = || name.parse::<usize>().ok()?.checked_sub(1).filter(|&at| at < names.len());
        let index = names.iter().position(|known| known == name).or_else(numbered);
        let index =
            index.ok_or_else(|| self.phase_error(format!("no phase is called `{name}`")))?;
        if !self.has_phases() {
            return Ok(self);
        }
        let phase = self.phases.swap_remove(index);
        let Self { timeline, notes, missing_launch_notes, .. } = self;
        Ok(Self { timeline, notes, missing_launch_notes, ..phase })
    }

    fn phase_error(&self, problem: String) -> Error {
        let is_named = self.has_phases() || self.label.is_some() || self.run_size.is_some();
        Error::Phases { problem, phases: if is_named { self.part_names() } else { Vec::new() } }
    }
}
