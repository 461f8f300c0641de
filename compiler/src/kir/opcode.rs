//! The list of instructions, with the mnemonic that each has in the text form.
//!
//! The parser matches on [`Opcode`], and a test requires a file test for each, so a new instruction
//! cannot be forgotten in either.

use std::fmt;

use super::hopper::Hopper;
use super::pipeline::Pipeline;
use super::{Builtin, Collective, Dot, Op, Statement};
use crate::dsl::{BinaryOp, UnaryOp};

macro_rules! opcodes {
    ($($name:ident $mnemonic:literal,)*) => {
        /// An instruction without its operands.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub(crate) enum Opcode {
            Unary(UnaryOp),
            Binary(BinaryOp),
            $($name,)*
        }

        #[cfg(test)]
        impl Opcode {
            pub fn all() -> impl Iterator<Item = Self> {
                let (unary, binary) = (Self::UNARY.map(Self::Unary), Self::BINARY.map(Self::Binary));
                unary.into_iter().chain(binary).chain([$(Self::$name),*])
            }
        }

        impl fmt::Display for Opcode {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                match self {
                    Self::Unary(op) => op.fmt(f),
                    Self::Binary(op) => op.fmt(f),
                    $(Self::$name => f.write_str($mnemonic),)*
                }
            }
        }
    };
}

opcodes! {
    Argument "argument",
    Size "size",
    Scratch "scratch",
    FirstUnit "first_unit",
    EndUnit "end_unit",
    BlockId "block_id",
    ThreadId "thread_id",
    Get "get",
    MulAdd "mul_add",
    DotAddBf16 "dot_add.bf16",
    DotAddI16 "dot_add.i16",
    DotAddU8I8 "dot_add.u8.i8",
    DotAddU8I8Pairs "dot_add.u8.i8.pairs",
    MaxNum "max_num",
    Exp2Approx "exp2_approx",
    RcpApprox "rcp_approx",
    OptimizationBarrier "optimization_barrier",
    Select "select",
    Cast "cast",
    Bitcast "bitcast",
    Shuffle "shuffle",
    Permute "permute",
    Pack "pack",
    Offset "offset",
    Load "load",
    LoadCluster "load_cluster",
    ShuffleXor "shuffle_xor",
    VoteAny "vote_any",
    ReduxMin "redux_min",
    ReduxMax "redux_max",
    LdMatrix "ldmatrix",
    Mma "mma",
    Set "set",
    Store "store",
    For "for",
    If "if",
    Raise "raise",
    Prefetch "prefetch",
    Barrier "barrier",
    CpAsync "cp_async",
    CpAsyncCommit "cp_async_commit",
    CpAsyncWait "cp_async_wait",
    GridDependencyWait "grid_dependency_wait",
    LaunchDependents "launch_dependents",
    ClusterBarrier "cluster_barrier",
    StoreCluster "store_cluster",
    FenceProxyAsync "fence_proxy_async",
    Wgmma "wgmma",
    WgmmaWait "wgmma_wait",
    Role "role",
    MbarrierInit "mbarrier_init",
    MbarrierArrive "mbarrier_arrive",
    MbarrierExpect "mbarrier_expect",
    MbarrierWait "mbarrier_wait",
    CopyTile "copy_tile",
    Line "line",
}

impl Opcode {
    /// The DSL's operations that are instructions. [`math`](super::math) expands the others.
    pub const UNARY: [UnaryOp; 4] = [UnaryOp::Neg, UnaryOp::Abs, UnaryOp::Not, UnaryOp::Sqrt];
    pub const BINARY: [BinaryOp; 15] = {
        use BinaryOp::*;
        [Add, Sub, Mul, Div, Rem, Max, Min, And, Or, Xor, Shl, Shr, Eq, Lt, Le]
    };
}

impl Op {
    pub fn opcode(&self) -> Opcode {
        match self {
            Self::Builtin(Builtin::Argument(_)) => Opcode::Argument,
            Self::Builtin(Builtin::Size(_)) => Opcode::Size,
            Self::Builtin(Builtin::Scratch) => Opcode::Scratch,
            Self::Builtin(Builtin::FirstUnit) => Opcode::FirstUnit,
            Self::Builtin(Builtin::EndUnit) => Opcode::EndUnit,
            Self::Builtin(Builtin::Block) => Opcode::BlockId,
            Self::Builtin(Builtin::Thread) => Opcode::ThreadId,
            Self::Get(_) => Opcode::Get,
            Self::Unary(op, _) => Opcode::Unary(*op),
            Self::Binary(op, ..) => Opcode::Binary(*op),
            Self::MulAdd(..) => Opcode::MulAdd,
            Self::DotAdd(Dot::Bf16Pairs, ..) => Opcode::DotAddBf16,
            Self::DotAdd(Dot::ShortPairs, ..) => Opcode::DotAddI16,
            Self::DotAdd(Dot::ByteQuads, ..) => Opcode::DotAddU8I8,
            Self::DotAdd(Dot::BytePairs, ..) => Opcode::DotAddU8I8Pairs,
            Self::MaxNum(..) => Opcode::MaxNum,
            Self::FastExp2(_) => Opcode::Exp2Approx,
            Self::FastReciprocal(_) => Opcode::RcpApprox,
            Self::OptimizationBarrier(_) => Opcode::OptimizationBarrier,
            Self::Select(..) => Opcode::Select,
            Self::Cast(_) => Opcode::Cast,
            Self::Bitcast(_) => Opcode::Bitcast,
            Self::Shuffle(..) => Opcode::Shuffle,
            Self::Permute(..) => Opcode::Permute,
            Self::Pack(_) => Opcode::Pack,
            Self::Offset(..) => Opcode::Offset,
            Self::Load { .. } => Opcode::Load,
            Self::LoadCluster(..) => Opcode::LoadCluster,
            Self::ShuffleXor(..) => Opcode::ShuffleXor,
            Self::Collective(Collective::Any, _) => Opcode::VoteAny,
            Self::Collective(Collective::Min, _) => Opcode::ReduxMin,
            Self::Collective(Collective::Max, _) => Opcode::ReduxMax,
            Self::LoadFragments { .. } => Opcode::LdMatrix,
            Self::MatrixMulAdd { .. } => Opcode::Mma,
        }
    }
}

impl Statement {
    pub fn opcode(&self) -> Opcode {
        match self {
            Self::Let(_, op) => op.opcode(),
            Self::Set(..) => Opcode::Set,
            Self::Store(..) => Opcode::Store,
            Self::For { .. } => Opcode::For,
            Self::If(..) => Opcode::If,
            Self::Raise { .. } => Opcode::Raise,
            Self::Prefetch(_) => Opcode::Prefetch,
            Self::Barrier => Opcode::Barrier,
            Self::CopyAsync { .. } => Opcode::CpAsync,
            Self::CommitCopies => Opcode::CpAsyncCommit,
            Self::WaitCopies(_) => Opcode::CpAsyncWait,
            Self::Hopper(Hopper::GridDependencyWait { .. }) => Opcode::GridDependencyWait,
            Self::Hopper(Hopper::LaunchDependents) => Opcode::LaunchDependents,
            Self::Hopper(Hopper::ClusterBarrier) => Opcode::ClusterBarrier,
            Self::Hopper(Hopper::StoreCluster { .. }) => Opcode::StoreCluster,
            Self::Hopper(Hopper::FenceProxyAsync) => Opcode::FenceProxyAsync,
            Self::Hopper(Hopper::Wgmma(_)) => Opcode::Wgmma,
            Self::Hopper(Hopper::WgmmaWait { .. }) => Opcode::WgmmaWait,
            Self::Role { .. } => Opcode::Role,
            Self::Pipeline(Pipeline::Init { .. }) => Opcode::MbarrierInit,
            Self::Pipeline(Pipeline::Arrive { .. }) => Opcode::MbarrierArrive,
            Self::Pipeline(Pipeline::Expect { .. }) => Opcode::MbarrierExpect,
            Self::Pipeline(Pipeline::Wait { .. }) => Opcode::MbarrierWait,
            Self::Pipeline(Pipeline::CopyTile { .. }) => Opcode::CopyTile,
            Self::Line(_) => Opcode::Line,
        }
    }
}
