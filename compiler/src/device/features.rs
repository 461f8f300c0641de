//! The capabilities that a device may have. None implies another.

use kernym_format::DType;

bitflags::bitflags! {
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub(crate) struct Features: u32 {
        /// Converts between `f16` and `f32`.
        const F16_CONVERSION = 1 << 0;
        /// Converts between `bf16` and `f32`.
        const BF16_CONVERSION = 1 << 1;
        /// Multiplies and adds in one instruction.
        const FMA = 1 << 2;
        /// Computes `2^x` to about 22 bits in one instruction.
        const FAST_EXP2 = 1 << 3;
        /// Computes `1/x` to about 22 bits in one instruction.
        const FAST_RECIPROCAL = 1 << 4;
        /// Loads and stores only some lanes of a vector.
        const VECTOR_MASKS = 1 << 5;
        /// Predicts branches and overlaps independent loads with no help from the compiler.
        const OUT_OF_ORDER = 1 << 6;
        /// Rearranges a vector's lanes in an order that is known only at run time.
        const PERMUTE = 1 << 30;

        /// Dot products of pairs of `i16`.
        const DOT_I16 = 1 << 7;
        /// Dot products of four unsigned bytes with four signed ones.
        const DOT_I8 = 1 << 8;
        /// Dot products of two such bytes, in 16 bits.
        const DOT_I8_PAIRS = 1 << 31;
        /// Dot products of pairs of `bf16`.
        const DOT_BF16 = 1 << 9;
        /// `mma.sync`: a warp multiplies matrices of `f16` from its registers.
        const MMA_F16 = 1 << 10;
        const MMA_BF16 = 1 << 11;
        const MMA_TF32 = 1 << 12;
        /// `wgmma`: four warps multiply matrices of `f16` from shared memory, asynchronously.
        const WGMMA_F16 = 1 << 13;
        const WGMMA_BF16 = 1 << 14;

        /// Runs a kernel as blocks of threads, with shared memory, barriers and warp shuffles.
        const THREAD_BLOCKS = 1 << 15;
        /// `cp.async`: copies to shared memory in the background.
        const ASYNC_COPY = 1 << 16;
        /// Groups blocks into clusters, which can read each other's shared memory.
        const CLUSTERS = 1 << 17;
        /// Programmatic dependent launch: a kernel starts while the previous one still runs.
        const DEPENDENT_LAUNCH = 1 << 18;
        /// Takes the greater of two floats, ignoring a NaN, in one instruction.
        const MAX_NUM = 1 << 19;
        /// `mma.sync` and `wgmma` on bytes, with sums in `i32`.
        const MMA_I8 = 1 << 20;
        const WGMMA_I8 = 1 << 21;
        /// `wgmma` on `f8e4m3fn` and `f8e5m2`.
        const WGMMA_F8 = 1 << 24;
        /// `cp.async` takes a hint that L2 should evict its source first.
        const EVICT_FIRST = 1 << 22;
        /// The tensor memory accelerator copies whole tiles, and tells an `mbarrier` when it has.
        const TMA = 1 << 23;
    }
}

impl Features {
    /// The `mma.sync` for operands that are staged as `dtype`, if any device has one.
    pub fn mma(dtype: DType) -> Option<Self> {
        match dtype {
            DType::F16 => Some(Self::MMA_F16),
            DType::Bf16 => Some(Self::MMA_BF16),
            DType::F32 => Some(Self::MMA_TF32),
            DType::U8 | DType::I8 => Some(Self::MMA_I8),
            _ => None,
        }
    }

    /// The same for `wgmma`.
    pub fn wgmma(dtype: DType) -> Option<Self> {
        match dtype {
            DType::F16 => Some(Self::WGMMA_F16),
            DType::Bf16 => Some(Self::WGMMA_BF16),
            DType::U8 | DType::I8 => Some(Self::WGMMA_I8),
            DType::F8E4M3Fn | DType::F8E5M2 => Some(Self::WGMMA_F8),
            _ => None,
        }
    }
}
