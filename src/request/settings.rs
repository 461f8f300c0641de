//! The settings that a user can give with a model.

use std::ops::RangeInclusive;

use kernym_compiler::{Arch, Dimensions, Isa, Quantization, Target};
use kernym_format::manifest::{Machine, Manifest, Precision, Schedule};
use kernym_runtime::SessionOptions;

use crate::setting::{Setting, TargetKind};

/// How to compile and run a model.
///
/// A field that is `None` was left to its default. This matters for an artifact, which is refused
/// only if a setting that was given differs from what it was compiled with.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Settings {
    /// Where the kernels run. The default is the CPU.
    pub target: Option<TargetKind>,
    /// CUDA: the oldest architecture to run on, or one GPU. The default depends on the [`Purpose`](crate::Purpose).
    pub arch: Option<Arch>,
    /// CPU: the instruction set. The default is the best that this processor has.
    pub isa: Option<Isa>,
    /// How to store activations and round the operands of products. The default keeps the model's
    /// own types.
    pub precision: Option<Precision>,
    /// The family of schedules to use.
    pub schedule: Option<Schedule>,
    /// See [`Options::winograd`](crate::Options::winograd).
    pub winograd: bool,
    /// See [`Model::quantize`](crate::Model::quantize). The default keeps the model's own weights.
    pub quantize: Option<Quantization>,
    /// Whether to time schedules on this machine, as [`Cache::tune`](crate::Cache::tune) does.
    pub tune: bool,
    /// Patterns and their replacements, for [`Model::rename`](crate::Model::rename).
    pub rename: Vec<(String, String)>,
    /// The sizes or the ranges of the dimensions that the model leaves open.
    pub dimensions: Dimensions,
    /// How to run it. Its `cache_dir` defaults to the folder of the request's cache.
    pub session: SessionOptions,
}

impl Settings {
    /// The first setting that contradicts the artifact with `manifest`, and what that has instead.
    pub(super) fn first_difference(&self, manifest: &Manifest) -> Option<(Setting, String)> {
        let kind = match manifest.machine {
            Machine::Cpu { .. } => TargetKind::Cpu,
            Machine::Cuda { .. } => TargetKind::Cuda,
        };
        let machine = || json(&manifest.machine);
        let is_other_machine = |target: Target| target.machine() != manifest.machine;
        // With open dimensions, sizes and shapes are those of a run, which checks them.
        let open_dims = manifest.open.as_ref().map_or(&[][..], |open| &open.dims);
        let is_other_size = |(name, size)| {
            manifest.dims.get::<String>(name).is_none_or(|own| own != size && open_dims.is_empty())
        };
        let is_other_range = |(name, range): (&String, &RangeInclusive<usize>)| match open_dims
            .iter()
            .find(|dim| dim.name == *name)
        {
            Some(dim) => *range != (dim.low..=dim.high),
            None => manifest.dims.get(name).is_none_or(|&size| *range != (size..=size)),
        };
        let mut dims = serde_json::json!(manifest.dims);
        for dim in open_dims {
            dims[&dim.name] = format!("{}..{}", dim.low, dim.high).into();
        }
        let shapes: Vec<_> = manifest.inputs.iter().map(|port| (&port.name, &port.shape)).collect();
        let is_other_shape = |(name, shape)| {
            !shapes.iter().any(|own| own.0 == name && (own.1 == shape || !open_dims.is_empty()))
        };
        let Dimensions { named, ranges, shapes: given_shapes, .. } = &self.dimensions;
        let checks = [
            (Setting::Target, self.target.is_some_and(|given| given != kind), machine()),
            (Setting::Arch, self.arch.map(Target::Cuda).is_some_and(is_other_machine), machine()),
            (Setting::Isa, self.isa.map(Target::Cpu).is_some_and(is_other_machine), machine()),
            (
                Setting::Precision,
                self.precision.is_some() && self.precision != manifest.precision,
                manifest.precision.map_or("the model's own types".into(), json),
            ),
            (
                Setting::Schedule,
                self.schedule.is_some_and(|given| given != manifest.schedule),
                json(manifest.schedule),
            ),
            (Setting::Tune, self.tune, "schedules of its own".into()),
            (Setting::Winograd, self.winograd, "schedules of its own".into()),
            (Setting::Quantize, self.quantize.is_some(), "weights of its own".into()),
            (Setting::Rename, !self.rename.is_empty(), "names of its own".into()),
            (Setting::Dims, named.iter().any(is_other_size), json(&dims)),
            (Setting::Dims, ranges.iter().any(is_other_range), json(&dims)),
            (Setting::Shapes, given_shapes.iter().any(is_other_shape), json(&shapes)),
        ];
        checks.into_iter().find_map(|(setting, differs, own)| differs.then_some((setting, own)))
    }
}

fn json(value: impl serde::Serialize) -> String {
    serde_json::json!(value).to_string()
}
