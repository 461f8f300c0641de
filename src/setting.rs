//! The names of a request's settings, so that each client can spell them its own way in messages.

use std::fmt;
use std::str::FromStr;

/// A setting that an [`Error`](crate::Error) refers to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Setting {
    Target,
    Arch,
    Isa,
    Precision,
    Schedule,
    Winograd,
    Quantize,
    Tune,
    Rename,
    /// The sizes of named dimensions.
    Dims,
    /// The shapes of inputs.
    Shapes,
    /// The arrays that are given for inputs.
    Inputs,
}

impl Setting {
    /// Its path in [`Settings`](crate::Settings), such as `arch` or `dimensions.named`.
    pub fn field(self) -> &'static str {
        match self {
            Self::Target => "target",
            Self::Arch => "arch",
            Self::Isa => "isa",
            Self::Precision => "precision",
            Self::Schedule => "schedule",
            Self::Winograd => "winograd",
            Self::Quantize => "quantize",
            Self::Tune => "tune",
            Self::Rename => "rename",
            Self::Dims => "dimensions.named",
            Self::Shapes => "dimensions.shapes",
            Self::Inputs => "dimensions.inputs",
        }
    }
}

/// How the users of one client write a setting. See [`Error::message`](crate::Error::message).
pub trait Spelling {
    /// The setting by itself, such as `--dim` or `dims=`.
    fn setting(&self, setting: Setting) -> String;

    /// The choice of a target, such as `--target cuda` or `target="cuda"`.
    fn target(&self, target: TargetKind) -> String;
}

/// The spelling for Rust programs.
pub(crate) struct FieldNames;

impl Spelling for FieldNames {
    fn setting(&self, setting: Setting) -> String {
        format!("`{}`", setting.field())
    }

    fn target(&self, target: TargetKind) -> String {
        format!("`TargetKind::{target:?}`")
    }
}

/// The kind of device that kernels run on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum TargetKind {
    /// An x86-64 processor.
    #[default]
    Cpu,
    /// An NVIDIA GPU.
    Cuda,
}

impl TargetKind {
    /// Every kind.
    pub const ALL: &[Self] = &[Self::Cpu, Self::Cuda];

    /// `cpu` or `cuda`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Cpu => "cpu",
            Self::Cuda => "cuda",
        }
    }
}

impl fmt::Display for TargetKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl FromStr for TargetKind {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let found = Self::ALL.iter().copied().find(|kind| kind.name() == text);
        found.ok_or_else(|| {
            let names: Vec<_> = Self::ALL.iter().map(|kind| kind.name()).collect();
            format!("`{text}` is not a target; choose {}", names.join(" or "))
        })
    }
}
