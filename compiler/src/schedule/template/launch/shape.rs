//! The size of a launch, as a formula of the open sizes.

use kernym_format::manifest;

use crate::size::Size;

/// A [`manifest::Launch`] whose counts may be open.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Launch {
    Cpu { units: Size, scratch_bytes: Size },
    Cuda { blocks: Size, threads: usize, shared_bytes: usize },
}

impl Launch {
    /// A launch is never empty, so that a run has the same launches at every size.
    pub fn at_least(self, count: usize) -> Self {
        self.with_count(self.count().max(count))
    }

    /// Its units of work, or its blocks.
    pub fn count(self) -> Size {
        let (Self::Cpu { units: count, .. } | Self::Cuda { blocks: count, .. }) = self;
        count
    }

    pub fn with_count(mut self, count: Size) -> Self {
        let (Self::Cpu { units: own, .. } | Self::Cuda { blocks: own, .. }) = &mut self;
        *own = count;
        self
    }

    pub fn evaluate(self, value: impl Fn(Size) -> i64) -> manifest::Launch {
        match self {
            Self::Cpu { units, scratch_bytes } => manifest::Launch::Cpu {
                units: value(units) as u64,
                scratch_bytes: value(scratch_bytes) as u64,
            },
            Self::Cuda { blocks, threads, shared_bytes } => manifest::Launch::Cuda {
                blocks: value(blocks) as u32,
                threads: threads as u32,
                shared_bytes: shared_bytes as u32,
            },
        }
    }
}
