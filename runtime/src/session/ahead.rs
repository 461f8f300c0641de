//! Prepares a decoder's next step while the GPU runs the current one.
//!
//! Each step has a new length, so the host must work out its sizes and update two nodes of the graph
//! for each layer. That can take a fifth as long as the kernels do.

use std::sync::Arc;

use kernym_format::manifest::Sizes;

use super::Session;

impl Session {
    /// Guesses that the inputs will grow as they have since `previous`. A wrong guess costs nothing
    /// but the host's time, since every run still commits the launches that differ from it.
    pub(super) fn commit_ahead(&mut self, previous: &Sizes, current: &Sizes) {
        if !self.backend.can_commit_ahead() || self.has_steps() || self.model.0.hooks.is_some() {
            return;
        }
        let grown = |(&old, &new): (&usize, &usize)| new.checked_add(new.checked_sub(old)?);
        let shapes = previous.inputs.iter().zip(&current.inputs);
        let shapes: Option<Vec<Vec<_>>> =
            shapes.map(|(old, new)| old.iter().zip(new).map(grown).collect()).collect();
        let manifest = self.model.manifest();
        if let Some(Ok(next)) = shapes.map(|shapes| manifest.sizes_for(&shapes)) {
            self.launches.commit_ahead(&mut *self.backend, manifest, Arc::new(next));
        }
    }

    /// The sizes that the last run guessed for the next.
    pub(crate) fn sizes_ahead(&self) -> Option<Arc<Sizes>> {
        self.launches.sizes_ahead()
    }
}
