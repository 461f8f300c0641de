//! Checks that the device has each instruction.

use kernym_format::DType;

use super::check::{Check, require};
use crate::device::{Device, Features};
use crate::kir::hopper::Hopper;
use crate::kir::{Builtin, Function, Op, Statement, Value};

pub(super) fn available(device: &Device, features: Features) -> Check {
    let missing = features.difference(device.features).iter_names().next();
    missing.map_or(Ok(()), |(name, _)| Err(format!("this needs a device with {name}")))
}

pub(super) fn is_cpu(device: &Device) -> Check {
    require!(!device.has(Features::THREAD_BLOCKS), "this needs a CPU");
    Ok(())
}

pub(super) fn check(function: &Function, statement: &Statement, device: &Device) -> Check {
    let features = match statement {
        Statement::Let(result, op) => return check_op(function, *result, op, device),
        Statement::Set(..)
        | Statement::For { .. }
        | Statement::If(..)
        | Statement::Store(..)
        | Statement::Raise { .. }
        | Statement::Prefetch(_)
        | Statement::Line(_) => Features::empty(),
        Statement::Barrier | Statement::Role { .. } => Features::THREAD_BLOCKS,
        Statement::Pipeline(_) => Features::TMA,
        Statement::CopyAsync { evict_first: true, .. } => Features::EVICT_FIRST,
        Statement::CopyAsync { .. } | Statement::CommitCopies | Statement::WaitCopies(_) => {
            Features::ASYNC_COPY
        }
        Statement::Hopper(Hopper::ClusterBarrier | Hopper::StoreCluster { .. }) => {
            Features::CLUSTERS
        }
        Statement::Hopper(Hopper::GridDependencyWait { .. } | Hopper::LaunchDependents) => {
            Features::DEPENDENT_LAUNCH
        }
        Statement::Hopper(Hopper::FenceProxyAsync | Hopper::WgmmaWait { .. }) => {
            Features::WGMMA_F16
        }
        // A type that no device multiplies is reported by the check of types.
        Statement::Hopper(Hopper::Wgmma(product)) => {
            Features::wgmma(product.form.dtype).unwrap_or(Features::WGMMA_F16)
        }
    };
    available(device, features)
}

fn check_op(function: &Function, result: Value, op: &Op, device: &Device) -> Check {
    let features = match op {
        Op::Builtin(Builtin::Argument(_) | Builtin::Size(_) | Builtin::Scratch)
        | Op::Get(_)
        | Op::Unary(..)
        | Op::Binary(..)
        | Op::MulAdd(..)
        | Op::Select(..)
        | Op::Bitcast(_)
        | Op::Shuffle(..)
        | Op::Pack(_)
        | Op::Offset(..)
        | Op::Load { .. } => Features::empty(),
        // Without an instruction for a cast, LLVM would call a library, which a kernel cannot do.
        Op::Cast(operand) => {
            conversion(function.ty(result).dtype()) | conversion(function.ty(*operand).dtype())
        }
        Op::Builtin(Builtin::FirstUnit | Builtin::EndUnit) => return is_cpu(device),
        Op::Builtin(Builtin::Block | Builtin::Thread)
        | Op::OptimizationBarrier(_)
        | Op::ShuffleXor(..)
        | Op::Collective(..) => Features::THREAD_BLOCKS,
        Op::DotAdd(dot, ..) => {
            available(device, dot.feature())?;
            let lanes = function.ty(result).lanes;
            require!(lanes <= device.lanes, "this needs vector registers of {lanes} lanes");
            return Ok(());
        }
        Op::Permute(value, _) => {
            available(device, Features::PERMUTE)?;
            let lanes = function.ty(*value).lanes;
            require!(lanes == device.lanes, "a permutation takes {} lanes", device.lanes);
            return Ok(());
        }
        Op::MaxNum(..) => Features::MAX_NUM,
        Op::FastExp2(_) => Features::FAST_EXP2,
        Op::FastReciprocal(_) => Features::FAST_RECIPROCAL,
        Op::LoadFragments { .. } => Features::MMA_F16,
        Op::MatrixMulAdd { a, .. } => {
            Features::mma(function.ty(*a).dtype()).unwrap_or(Features::MMA_F16)
        }
        Op::LoadCluster(..) => Features::CLUSTERS,
    };
    available(device, features)
}

fn conversion(dtype: DType) -> Features {
    match dtype {
        DType::F16 => Features::F16_CONVERSION,
        DType::Bf16 => Features::BF16_CONVERSION,
        _ => Features::empty(),
    }
}
