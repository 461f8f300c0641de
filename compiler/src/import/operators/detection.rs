//! The operators of object detectors: NonMaxSuppression and RoiAlign.

use kernym_format::DType;

use super::reduce::cumsum;
use crate::dsl::{Expr, Order, Reduction};
use crate::error::{Result, refuse};
use crate::graph::{Build, Steer, ValueId};
use crate::import::node::{Node, size};
use crate::ops::roi_align::RoiAlign;
use crate::ops::{Class, suppression};
use crate::size::{Size, same_shape};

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
    let ranking = node.define("nms_sort", Class::Ordered, &[scores], |task, x| {
        Ok(task.sort("ranking", &shape, 2, Order::Descending, |i| x[0].at(i)))
    })?;
    let (passing, count) = candidates(node, scores)?;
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
    let chosen = node.nonzero("nms", chosen)?;
    node.define("nms_indices", Class::Indexing, &[chosen, ranking], |task, x| {
        Ok(task.map("indices", &[x[0].shape()[1], 3.into()], |i| {
            let along = |axis: usize| {
                x[0].at([(axis as i64).into(), i[0].clone()])
                    .into_checked_index(shape[axis], "a kept box")
            };
            Expr::from(i[1].clone())
                .equals(2)
                .select(x[1].at([0, 1, 2].map(along)), x[0].at([&i[1], &i[0]]))
        }))
    })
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
