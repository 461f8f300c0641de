//! The operators of object detectors: NonMaxSuppression and RoiAlign.

use kernym_format::DType;

use super::reduce::cumsum;
use crate::constant::Constant;
use crate::dsl::{Expr, Order, Reduction, TensorType};
use crate::error::{Result, refuse};
use crate::graph::{Build, Loop, Steer, ValueId};
use crate::import::node::{Node, size};
use crate::ops::roi_align::RoiAlign;
use crate::ops::{Class, suppression};
use crate::size::{MAX_DIM, Size, same_shape};

/// How many boxes of each class the first round compares, and how many times more each later one does.
const FIRST_TRIED: i64 = 128;
const GROWTH: i64 = 4;

pub(super) fn suppress(node: &mut Node) -> Result<ValueId> {
    let (boxes, scores) = (node.input(0)?, node.input(1)?);
    let shape = node.shape(scores);
    if shape.len() != 3 || !same_shape(&node.shape(boxes), &[shape[0], shape[2], 4.into()])? {
        refuse!(
            "the boxes {} do not suit the scores {}",
            node.graph()[boxes].ty,
            node.graph()[scores].ty
        );
    }
    let (most, threshold) = (scalar(node, 2, DType::I64)?, scalar(node, 3, node.dtype(boxes))?);
    let (passing, count) = candidates(node, scores)?;
    let inputs = [boxes, scores, passing, most, threshold];
    let limit = node.graph().constant(most).and_then(Constant::scalar);
    let [ranking, chosen] = if limit.is_some_and(|it| it.int() >= MAX_DIM) {
        let Choice { ranking, chosen, .. } = choose(node, inputs, count)?;
        [ranking, chosen]
    } else {
        choose_in_rounds(node, inputs, count)?
    };
    let chosen = node.nonzero("nms", chosen)?;
    node.define("nms_indices", Class::Indexing, &[chosen, ranking], |task, x| {
        Ok(task.map("indices", &[x[0].shape()[1], 3.into()], |i| {
            let along = |axis: usize| {
                x[0].at([(axis as i64).into(), i[0].clone()])
                    .into_checked_index(x[1].shape()[axis], "a kept box")
            };
            Expr::from(i[1].clone())
                .equals(2)
                .select(x[1].at([0, 1, 2].map(along)), x[0].at([&i[1], &i[0]]))
        }))
    })
}

/// Each is `[batch, classes, count]`, with the boxes in order of their scores.
struct Choice {
    ranking: ValueId,
    /// One for a box that no better one suppresses.
    kept: ValueId,
    /// Whether it is also within the limit on the number of results.
    chosen: ValueId,
}

/// Suppresses among the `count` best boxes of each class.
fn choose(
    node: &mut Node,
    [boxes, scores, passing, most, threshold]: [ValueId; 5],
    count: Size,
) -> Result<Choice> {
    let shape = node.shape(scores);
    let ranking = node.define("nms_sort", Class::Ordered, &[scores], |task, x| {
        // Unlike in TopK, NaN comes last.
        Ok(task
            .ranking("ranking", &shape, (2, Some(count)), Order::Descending, false, |i| x[0].at(i)))
    })?;
    let is_centred = node.attributes.flag("center_point_box", false)?;
    let corners = node.define("nms_boxes", Class::Indexing, &[boxes, ranking], |task, x| {
        Ok(suppression::corners(task, [&x[0], &x[1]], count, is_centred))
    })?;
    // It reads each box many times, so it takes no prologue.
    let overlaps =
        node.define("nms_overlap", Class::Opaque, &[corners, threshold], |task, x| {
            Ok(suppression::overlaps(task, &x[0], &x[1]))
        })?;
    let suppressed = node.define("nms_suppress", Class::Ordered, &[overlaps], |task, x| {
        Ok(suppression::suppressed(task, &x[0]))
    })?;
    let kept = node.define("nms_keep", Class::Indexing, &[suppressed, passing], |task, x| {
        Ok(task.map("kept", &[shape[0], shape[1], count], |i| {
            let passes = Expr::from(i[2].clone()).less_than(x[1].broadcast_at(&i[..2]));
            (passes & suppression::is_kept(&x[0], i)).cast(DType::I32)
        }))
    })?;
    let places = cumsum(node, kept, 2)?;
    let chosen = node.map("nms_limit", [kept, places, most], |[kept, place, most]| {
        kept.equals(1) & place.cast(DType::I64).at_most(most)
    })?;
    Ok(Choice { ranking, kept, chosen })
}

/// Gives the ranking and the chosen boxes. A box's fate depends only on better ones, so this tries the
/// best few, and then more until every class has its limit or has run out.
fn choose_in_rounds(node: &mut Node, inputs: [ValueId; 5], count: Size) -> Result<[ValueId; 2]> {
    let (site, (host, graph)) = (node.outputs.as_ptr().addr(), node.host());
    let count =
        graph.add_constant(Constant::from_sizes(&TensorType::scalar(DType::I64), vec![count]));
    let empty =
        |dtype| graph.add_constant(Constant::from_scalars(&TensorType::new(dtype, &[0; 3]), []));
    let carried = [DType::I64, DType::Bool].map(empty).into();
    let looped = Loop { site, limit: None, condition: Some(Size::ONE), carried };
    let round = looped.enter(host, graph, inputs.into_iter().chain([count]))?;

    let inputs @ [_, scores, passing, most, _] = inputs.map(|it| round.region.inside(it));
    let count = graph.constant(round.region.inside(count)).expect("it is a formula").sizes()?[0];
    let (count, before) = (count.min(node.shape(scores)[2]), node.shape(round.carried[0])[2]);
    let tried = (before * GROWTH).max(FIRST_TRIED).min(count);
    let Choice { ranking, kept, chosen } = choose(node, inputs, tried)?;
    let found = node.define("nms_found", Class::Reduction, &[kept], |task, x| {
        let (classes, boxes) = x[0].shape().split_at(2);
        Ok(task.reduce("found", classes, Reduction::Sum, boxes, |i, k| x[0].at([i, k].concat())))
    })?;
    let is_short =
        node.define("nms_short", Class::Reduction, &[found, passing, most], |task, x| {
            let any = task.reduce("any", &[], Reduction::Max, x[0].shape(), |_, k| {
                let wants = x[0].at(k).cast(DType::I64).less_than(x[2].broadcast_at(&[]));
                (wants & Expr::from(tried).less_than(x[1].broadcast_at(k))).cast(DType::I64)
            });
            Ok(task.map("is_short", &[], |i| any.at(i).max(0)))
        })?;
    let goes_on = node.count(is_short)?.min(count - tried).min(1);

    let (host, graph) = node.host();
    let results = round.leave(host, graph, goes_on, &[ranking, chosen], &[])?;
    Ok([results[0], results[1]])
}

/// The input at `position` as a scalar, which is zero by default.
fn scalar(node: &mut Node, position: usize, dtype: DType) -> Result<ValueId> {
    let value = node.optional(position).unwrap_or_else(|| node.scalar(0.0, dtype));
    let value = node.cast(value, dtype)?;
    node.reshape(value, &[])
}

/// How many scores of each class pass the threshold, and the most that any class has. The work grows
/// with the square of that, so it is worth a wait.
fn candidates(node: &mut Node, scores: ValueId) -> Result<(ValueId, Size)> {
    let shape = node.shape(scores);
    if node.optional(4).is_none() {
        return Ok((node.scalar(f64::from(i32::MAX), DType::I64), shape[2]));
    }
    let threshold = scalar(node, 4, node.dtype(scores))?;
    let passing =
        node.define("nms_threshold", Class::Reduction, &[scores, threshold], |task, x| {
            Ok(task.reduce("passing", &shape[..2], Reduction::Sum, &shape[2..], |i, k| {
                x[1].broadcast_at(&[]).less_than(x[0].at([i, k].concat())).cast(DType::I64)
            }))
        })?;
    let most = node.define("nms_candidates", Class::Reduction, &[passing], |task, x| {
        let most = task.reduce("most", &[], Reduction::Max, &shape[..2], |_, k| x[0].at(k));
        Ok(task.map("count", &[], |i| most.at(i).max(0)))
    })?;
    Ok((passing, node.count(most)?.min(shape[2])))
}

pub(super) fn roi_align(node: &mut Node) -> Result<ValueId> {
    let operands @ [x, regions, images] = [node.input(0)?, node.input(1)?, node.input(2)?];
    let (count, attributes) = (node.shape(images), &node.attributes);
    if node.rank(x) != 4
        || count.len() != 1
        || !same_shape(&node.shape(regions), &[count[0], 4.into()])?
    {
        let [x, regions, images] = operands.map(|it| &node.graph()[it].ty);
        refuse!("cannot pool the regions {regions} of {x} with the batch indices {images}");
    }
    let bins = |name| size(attributes.int_or(name, 1)?, 1, name);
    let modes = [("half_pixel", true), ("output_half_pixel", false)];
    let align = RoiAlign {
        bins: [bins("output_height")?, bins("output_width")?],
        samples: Some(size(attributes.int_or("sampling_ratio", 0)?, 0, "`sampling_ratio`")?)
            .filter(|&it| it > 0),
        scale: attributes.float_or("spatial_scale", 1.0)?,
        is_half_pixel: node.opset >= 16
            && attributes.choice("coordinate_transformation_mode", &modes)?,
        takes_max: attributes.choice("mode", &[("avg", false), ("max", true)])?,
    };
    let most = match align.samples {
        Some(samples) => samples.into(),
        None => {
            let most = node.define("roi_samples", Class::Reduction, &[regions], |task, x| {
                Ok(align.most_samples(task, &x[0]))
            })?;
            node.count(most)?
        }
    };
    // It reads each pixel many times, so it takes no prologue.
    node.define("roi_align", Class::Opaque, &operands, |task, x| {
        Ok(align.build(task, [&x[0], &x[1], &x[2]], most))
    })
}
