//! Packs weights that stay quantised, and brings their tiles into shared memory.
//!
//! They are packed in panels of 16 columns, in the order that a warp's fragments take them. So a
//! stage of a panel is one contiguous copy, and a thread reads its levels 16 bytes at a time.

use kernym_format::{DType, Tensor};
use rayon::prelude::*;

use super::packing::{Packing, UNIT_BYTES, Zeros};
use super::tiling::{Position, Tiling};
use crate::dsl::{Expr, Index, TensorId, TensorType};
use crate::kir::{Builtin, CHUNK_BYTES, Val};
use crate::schedule::cuda::warp::FRAGMENT;
use crate::schedule::structure::{Declined, Product, Quantised, decline};
use crate::schedule::template::{Emitter, Tensors};
use crate::size::Size;

/// A longer group, such as a whole channel, repeats its scale this often, so that stages hold whole groups.
const MAX_GROUP: usize = 128;

#[derive(Debug, PartialEq, Eq, Hash)]
pub(super) struct Levels {
    pub packing: Packing,
    /// The levels, the scales and perhaps the zero points. Each is `[batch][panel][depth]`.
    pub tensors: Vec<TensorId>,
}

impl Levels {
    /// Packs the right factor of `shape`, which is constant, if it is quantised.
    pub fn find(shape: &Product, tensors: &mut Tensors) -> Result<Self, Declined> {
        let Product { batch, column, depth, .. } = *shape;
        let factor = tensors.unfolded(&shape.right).unwrap_or_else(|| shape.right.clone());
        let quantised = Quantised::find(&factor, depth, depth.extent)?;
        let (bits, group) = (quantised.bits, MAX_GROUP.min(1 << quantised.group.trailing_zeros()));
        if group < FRAGMENT {
            decline!(
                "the weights are expanded: their groups of {} are not a multiple of {FRAGMENT} long",
                quantised.group
            );
        }
        let zeros = match quantised.zero.folded() {
            Some(zero) => Zeros::All(zero.int()),
            None => Zeros::Stored(quantised.zero.dtype()),
        };
        let scale_type = quantised.scale_type(|tensor| tensors.get(tensor).dtype);
        let packing = Packing { bits, group, scale_type, zeros };

        let panels = [batch.extent, column.extent.div_ceil(FRAGMENT)];
        let padded = depth.extent.next_multiple_of(packing.span()).get();
        // Each tensor is first laid out by columns, which is usually a copy of the file's.
        let by_column = |tensors: &mut Tensors, dtype, length, at: &dyn Fn(&Index) -> Expr| {
            let ty = TensorType::new(dtype, &[batch.extent, column.extent, length]);
            tensors.add_weight(ty, |i| {
                at(&i[2]).substitute(&[(batch, i[0].clone()), (column, i[1].clone())])
            })
        };
        let in_panels = |dtype, length: usize| {
            TensorType::new(dtype, &[panels[0], panels[1], Size::of(length * FRAGMENT)])
        };
        let bytes =
            by_column(tensors, DType::U8, depth.extent * bits / 8, &|at| quantised.byte(at))?;
        let ty = in_panels(DType::U8, padded * bits / 8);
        let mut packed = vec![match bits {
            2 => tensors.derive_weight(ty, bytes, pack_levels::<2>),
            4 => tensors.derive_weight(ty, bytes, pack_levels::<4>),
            _ => tensors.derive_weight(ty, bytes, pack_levels::<8>),
        }?];
        let stored_zeros = matches!(zeros, Zeros::Stored(_)).then_some(&quantised.zero);
        let stored_zeros = stored_zeros.map(|zero| (zero, zero.dtype()));
        for (value, dtype) in [(&quantised.scale, scale_type)].into_iter().chain(stored_zeros) {
            let of_group = |at: &Index| value.substitute(&[(depth, at * group)]);
            let plain = by_column(tensors, dtype, depth.extent / group, &of_group)?;
            packed.push(tensors.derive_weight(
                in_panels(dtype, padded / group),
                plain,
                pack_groups,
            )?);
        }
        Ok(Self { packing, tensors: packed })
    }

    /// Starts to copy a block's tile number `along` the depth to `to`. Past the ends it has zeros.
    pub fn stage<'b>(
        &self,
        kernel: &Emitter<'b>,
        (shape, tiling, at): (&Product, &Tiling, Position<'b>),
        along: Val<'b>,
        mut to: Val<'b>,
    ) {
        let (builder, threads) = (kernel.builder, tiling.threads());
        let (panels, all_panels) =
            (tiling.columns / FRAGMENT, shape.column.extent.div_ceil(FRAGMENT));
        let padded = shape.depth.extent.next_multiple_of(self.packing.span()).get();
        for (part, &tensor) in self.tensors.iter().enumerate() {
            let [in_stage, in_all] = [tiling.depth, padded]
                .map(|depth| self.packing.panel_bytes(depth)[part] / CHUNK_BYTES);
            let chunks = panels * in_stage;
            for first in (0..chunks).step_by(threads) {
                let thread = builder.builtin(Builtin::Thread);
                // The constant part is kept separate where possible, so that it folds into the addresses.
                let (panel, chunk) =
                    if threads.is_multiple_of(in_stage) || in_stage.is_multiple_of(threads) {
                        (thread / in_stage + first / in_stage, thread % in_stage + first % in_stage)
                    } else {
                        ((thread + first) / in_stage, (thread + first) % in_stage)
                    };
                let (panel, chunk) = (at.across * panels + panel, along * in_stage + chunk);
                let is_below = |value: Val<'b>, end: usize, step: usize| match end % step {
                    0 => builder.boolean(true),
                    _ => value.lt(end),
                };
                let inside =
                    is_below(panel, all_panels.get(), panels) & is_below(chunk, in_all, in_stage);
                let number = inside.select((at.batch * all_panels + panel) * in_all + chunk, 0);
                let from = kernel.pointer(tensor).offset(number * CHUNK_BYTES, DType::U8);
                builder.when(is_below(thread, (chunks - first).min(threads), threads), || {
                    to.offset((thread + first) * CHUNK_BYTES, DType::U8).copy_async(
                        from,
                        inside,
                        tiling.streams_right(shape),
                    );
                });
            }
            to = to.offset(chunks * CHUNK_BYTES, DType::U8);
        }
    }
}

/// Calls `pack` with each panel of a tensor of type `ty`, and with the bytes of each of its columns
/// in `from`, which is `[batch][column][depth]`. What it does not write is zero.
fn by_panel(
    from: &Tensor,
    ty: &TensorType,
    pack: impl Fn(&mut [u8], usize, &[u8]) + Sync,
) -> Vec<u8> {
    let (&[_, columns, length], size) = (from.shape(), ty.dtype.size()) else {
        unreachable!("it was laid out by columns")
    };
    let (mut bytes, panels) = (vec![0; ty.bytes().get()], ty.shape[1].get());
    bytes.par_chunks_mut(ty.shape[2].get() * size).enumerate().for_each(|(number, panel)| {
        let first = number % panels * FRAGMENT;
        let lines = from.bytes()[(number / panels * columns + first) * length * size..]
            .chunks(length * size);
        lines
            .take(FRAGMENT.min(columns - first))
            .enumerate()
            .for_each(|(column, line)| pack(panel, column, line));
    });
    bytes
}

/// Thread `4g + t` has columns `g` and `g + 8`, and of every eight steps it has `2t` and `2t + 1`.
/// Those two go to the same place in the two halves of a word.
fn pack_levels<const BITS: usize>(from: &Tensor, ty: &TensorType) -> Vec<u8> {
    by_panel(from, ty, |panel, column, line| {
        for (number, chunk) in line.chunks(CHUNK_BYTES).enumerate() {
            let mut bytes = [0; CHUNK_BYTES];
            bytes[..chunk.len()].copy_from_slice(chunk);
            let (mut levels, mut words) = (u128::from_le_bytes(bytes), [0u32; 4]);
            for field in 0..16 / BITS {
                for word in &mut words {
                    let (pair, mask) = (levels as u32, (1 << BITS) - 1);
                    *word |= (pair & mask | (pair >> BITS & mask) << 16) << (field * BITS);
                    levels >>= 2 * BITS;
                }
            }
            let unit = panel[number / 2 * UNIT_BYTES..].as_chunks_mut().0;
            for (t, word) in words.iter().enumerate() {
                unit[(column % 8 * 4 + t) * 4 + number % 2 * 2 + column / 8] = word.to_le_bytes();
            }
        }
    })
}

/// For each group, puts the values of columns `g` and `g + 8` side by side.
fn pack_groups(from: &Tensor, ty: &TensorType) -> Vec<u8> {
    let size = ty.dtype.size();
    by_panel(from, ty, |panel, column, line| {
        for (value, group) in line.chunks(size).zip(panel.chunks_mut(FRAGMENT * size)) {
            group[(column % 8 * 2 + column / 8) * size..][..size].copy_from_slice(value);
        }
    })
}
