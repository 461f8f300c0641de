//! Attention on the GPU, in one kernel, in the manner of FlashAttention.
//!
//! Each warp takes 16 queries. Keys and values pass through shared memory a tile at a time, and an
//! online softmax keeps a running maximum and sum, so the scores never leave their registers. Tiles
//! that a mask hides from all of a block's queries are skipped.
//!
//! The products use `mma.sync` in [`warps`], and `wgmma` in [`warpgroups`] and [`persistent`].

mod block;
mod cost;
mod mask;
mod persistent;
mod softmax;
mod tiling;
mod warpgroups;
mod warps;

use std::fmt;

use kernym_format::DType;

use super::tma;
use super::warp::Arithmetic;
use crate::dsl::TensorId;
use crate::schedule::structure;
use crate::schedule::structure::space::Assignment;
use crate::schedule::template::launch::Launch;
use crate::schedule::template::softmax::fusable_attention;
use crate::schedule::template::{Built, Emitter, Request, Template, is_positive_when, tensors_of};
use crate::size::Size;
use block::Block;
use cost::AttentionProblem;
use tiling::{AttentionTiling, Engine};

/// A block's queries, and two stages of keys and values, must fit in shared memory.
const MAX_HEAD_BYTES: usize = 512;

#[derive(Debug, PartialEq, Eq, Hash)]
struct Attention {
    shape: structure::Attention,
    result: Assignment,
    tiling: AttentionTiling,
}

pub(super) fn build(request: &mut Request) -> Built {
    let formula = request.formula()?;
    let staged = |it: &structure::Attention| -> DType {
        request.operand_type(&[&it.queries, &it.keys, &it.values])
    };
    let shape = fusable_attention(formula, |it| MAX_HEAD_BYTES / staged(it).size())?;
    let arithmetic =
        Arithmetic::new(&[&shape.queries, &shape.keys, &shape.values], shape.row.extent, request)?;
    let result = request.product_result(formula, &shape.memory_order, &shape.axes, &shape.epilogue);
    let has_keys = is_positive_when(shape.key.extent, request.shape().iter().product());
    let sample = shape.extents_at(&Size::example);
    let is_stored = |source| tma::is_stored_as(source, arithmetic.dtype(), request.tensors);
    let is_stored = persistent::sources(&shape).iter().all(is_stored);
    let tiling = request.choose(AttentionProblem {
        shape: shape.clone(),
        sample,
        arithmetic,
        has_keys,
        is_stored,
    });
    Ok(Box::new(Attention { shape, result, tiling }))
}

impl Template for Attention {
    fn reads(&self) -> Vec<TensorId> {
        let shape = &self.shape;
        tensors_of([&shape.queries, &shape.keys, &shape.values, &shape.score, &self.result.value])
    }

    fn awaits_inputs_itself(&self) -> bool {
        true
    }

    fn emit<'b>(&self, kernel: &'b Emitter<'b>) -> Launch {
        let Self { shape, result, tiling } = self;
        let block = || Block::of_launch(kernel, shape, result, tiling);
        let mut blocks = tiling.blocks(shape);
        match tiling.engine {
            Engine::Warps => warps::emit(&block()),
            Engine::Warpgroups { resident } => warpgroups::emit(&block(), resident),
            Engine::Persistent { stages } => {
                persistent::emit(kernel, self, stages);
                blocks = blocks.min(kernel.builder.device.cores);
            }
        }
        Launch::Cuda { blocks, threads: tiling.threads(), shared_bytes: tiling.shared_bytes(shape) }
    }
}

impl fmt::Display for Attention {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, {}", self.shape, self.tiling)
    }
}
