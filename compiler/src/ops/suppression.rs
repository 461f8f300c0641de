//! Non-maximum suppression, on boxes that are in order of their scores.
//!
//! All pairs are compared at once, into a matrix of bits. Only the pass that applies those bits has to
//! go box by box. Box `j` is bit `j / words` of word `j % words`, so neighbouring words have
//! neighbouring boxes.

use kernym_format::DType;

use crate::dsl::{Expr, Index, Order, Reduction, TaskBuilder, TensorRef};
use crate::size::Size;

const WORD_BITS: usize = 32;

/// The least and greatest coordinates of the first `count` boxes of each `ranking`, as
/// `[batch, classes, 4, count]`. A box is two corners, or its centre and size if it `is_centred`.
pub(crate) fn corners(
    task: &mut TaskBuilder,
    [boxes, ranking]: [&TensorRef; 2],
    count: Size,
    is_centred: bool,
) -> TensorRef {
    task.map("corners", &[ranking.shape()[0], ranking.shape()[1], 4.into(), count], |i| {
        let chosen =
            ranking.at([&i[0], &i[1], &i[3]]).into_checked_index(boxes.shape()[1], "a box");
        let [a, b] = [0, 2].map(|pair| boxes.at([i[0].clone(), chosen.clone(), &i[2] % 2 + pair]));
        let [low, high] =
            if is_centred { [&a - &b / 2.0, &a + &b / 2.0] } else { [a.min(&b), a.max(&b)] };
        Expr::from(i[2].clone()).less_than(2).select(low, high)
    })
}

/// For each box, a bit for each later one whose intersection over union with it exceeds `threshold`.
pub(crate) fn overlaps(
    task: &mut TaskBuilder,
    corners: &TensorRef,
    threshold: &TensorRef,
) -> TensorRef {
    let &[batch, classes, _, count] = corners.shape() else {
        unreachable!("corners have four axes")
    };
    let words = count.div_ceil(WORD_BITS);
    task.reduce(
        "overlaps",
        &[batch, classes, count, words],
        Reduction::Sum,
        &[WORD_BITS.into()],
        |i, bit| {
            let later = &bit[0] * words + &i[3];
            // A box that is past the last has no area.
            let [a, b] = [&i[2], &later].map(|at| {
                [0, 1, 2, 3].map(|it| corners.at_or([&i[0], &i[1], &it.into(), at], 0.0))
            });
            let [height, width] =
                [0, 1].map(|it| (a[it + 2].min(&b[it + 2]) - a[it].max(&b[it])).max(0.0));
            let ([first, second], shared) =
                ([a, b].map(|it| (&it[2] - &it[0]) * (&it[3] - &it[1])), height * width);
            let exceeds =
                threshold.broadcast_at(&[]).less_than(&shared / (first + second - &shared));
            let counts = exceeds
                & Expr::from(0.0).less_than(shared)
                & Expr::from(i[2].clone()).less_than(later);
            counts.cast(DType::U32) << Expr::from(bit[0].clone()).cast(DType::U32)
        },
    )
}

/// The boxes that are suppressed once each has had its turn, in the shape of `overlaps`.
pub(crate) fn suppressed(task: &mut TaskBuilder, overlaps: &TensorRef) -> TensorRef {
    let (shape, none) = (overlaps.shape(), |_: &[Index]| Expr::constant(0.0, DType::U32));
    task.scan("suppressed", shape, 2, Order::Ascending, none, |task, t, earlier| {
        task.map("next", earlier.shape(), |i| {
            let is_out = bit(t, shape[3], |word| earlier.at([&i[0], &i[1], &word]));
            earlier.at(i) | is_out.select(0, overlaps.at([&i[0], &i[1], t, &i[2]]))
        })
    })
}

/// Whether the box at `index`, of `[batch, classes, count]`, was still there when its turn came.
pub(crate) fn is_kept(suppressed: &TensorRef, index: &[Index]) -> Expr {
    !bit(&index[2], suppressed.shape()[3], |word| suppressed.at([index, &[word]].concat()))
}

fn bit(position: &Index, words: Size, read: impl FnOnce(Index) -> Expr) -> Expr {
    let shift = Expr::from(position / words.nonzero()).cast(DType::U32);
    ((read(position % words.nonzero()) >> shift) & 1).equals(1)
}
