//! A model that has been scheduled and named.

use std::ops::Range;
use std::path::Path;
use std::sync::OnceLock;

use kernym_format::manifest::Launch;
use kernym_naming::Removed;
use rayon::prelude::*;

use crate::dsl::TensorType;
use crate::error::Result;
use crate::fuse::TaskGraph;
use crate::kir::Function;
use crate::llvm;
use crate::model::Model;
use crate::name::KernelInfo;
use crate::options::Options;
use crate::schedule::{Body, BufferId, Decision, Lowered, Scheduled};
use crate::size::Size;

/// A model's kernels, scheduled and named, before any code is generated or any weight is read.
pub struct Plan<'m> {
    pub(crate) model: &'m Model,
    pub(crate) options: Options,
    pub(crate) tasks: TaskGraph,
    pub(crate) scheduled: Scheduled,
    pub(crate) names: Vec<KernelInfo>,
    pub(crate) lowered: OnceLock<Vec<Lowered>>,
}

/// A buffer that callers can see, as an input or an output.
pub(crate) struct Exposed {
    pub name: String,
    pub ty: TensorType,
    pub buffer: BufferId,
}

impl Plan<'_> {
    /// The kernels, in launch order.
    pub fn kernels(&self) -> &[KernelInfo] {
        &self.names
    }

    /// The task of each of [`kernels`](Self::kernels), as [`Stage::Tasks`] shows it.
    #[doc(hidden)]
    pub fn task_texts(&self) -> impl Iterator<Item = String> {
        self.scheduled.kernels.iter().map(|kernel| self.tasks.tasks[kernel.task].task.to_string())
    }

    /// The size of the launch of each of [`kernels`](Self::kernels).
    #[doc(hidden)]
    pub fn launches(&self) -> Result<Vec<Launch>> {
        let lowered = self.lower()?;
        Ok(self
            .scheduled
            .kernels
            .iter()
            .map(|kernel| lowered[kernel.body(Size::at_example)].function.launch)
            .collect())
    }

    /// The schedule of each body of each of [`kernels`](Self::kernels).
    #[doc(hidden)]
    pub fn bodies(&self) -> Vec<Vec<String>> {
        let text = |&body: &usize| self.scheduled.bodies[body].to_string();
        self.scheduled.kernels.iter().map(|it| it.bodies.iter().map(text).collect()).collect()
    }

    /// Where its templates had a choice.
    #[doc(hidden)]
    pub fn decisions(&self) -> &[Decision] {
        &self.scheduled.decisions
    }

    /// The source nodes that no kernel computes.
    pub fn removed(&self) -> Vec<Removed> {
        let sources = &self.tasks.graph.sources;
        let removed = self.tasks.removed.iter();
        removed
            .map(|(source, reason)| Removed {
                source: sources[source.0].clone(),
                reason: reason.to_string(),
            })
            .collect()
    }

    /// The kernels that are launched just before the step at this position.
    pub(crate) fn kernels_of_stage(&self, stage: usize) -> Range<usize> {
        let start = |stage| {
            self.scheduled.kernels.partition_point(|it| self.tasks.stages[it.task.index()] < stage)
        };
        start(stage)..start(stage + 1)
    }

    /// The file that line tables refer to.
    pub(crate) fn program(&self) -> Option<&Path> {
        self.model.listing.as_ref().map(|listing| listing.path.as_path())
    }

    pub(crate) fn generate(&self, function: &Function) -> Result<llvm::Code> {
        self.model.check_interrupt()?;
        llvm::generate(function, self.options.target, self.program())
    }

    pub(crate) fn lower(&self) -> Result<&[Lowered]> {
        if let Some(lowered) = self.lowered.get() {
            return Ok(lowered);
        }
        let bodies: Vec<&Body> = self.scheduled.bodies.iter().collect();
        let device = self.options.target.device();
        let lowered = bodies.par_iter().map(|body| body.lower(device)).collect::<Result<_>>()?;
        Ok(self.lowered.get_or_init(|| lowered))
    }
}
