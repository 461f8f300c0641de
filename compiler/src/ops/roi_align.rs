//! Pools regions of images into grids of a fixed size, from bilinear samples.

use kernym_format::DType;

use crate::dsl::{Expr, Index, Reduction, TaskBuilder, TensorRef};
use crate::size::Size;

#[derive(Clone, Copy)]
pub(crate) struct RoiAlign {
    /// The height and the width of the result, in bins.
    pub bins: [usize; 2],
    /// The samples along each side of a bin. With none, there is about one for each pixel.
    pub samples: Option<usize>,
    /// From the regions' coordinates to the image's.
    pub scale: f64,
    /// Whether a pixel's centre is at a half. Otherwise a region is also at least one pixel wide.
    pub is_half_pixel: bool,
    /// Whether a bin is the greatest of its samples' weighted corners, and not their mean.
    pub takes_max: bool,
}

impl RoiAlign {
    /// The most samples that any of `regions` needs along a side of a bin. It is at least 1.
    pub fn most_samples(self, task: &mut TaskBuilder, regions: &TensorRef) -> TensorRef {
        task.reduce("samples", &[], Reduction::Max, &[regions.shape()[0] + 1], |_, k| {
            let [height, width] =
                [0, 1].map(|axis| self.samples_in(&self.span(regions, &k[0], axis)[1]));
            height.max(width).max(1.0).cast(DType::I64)
        })
    }

    /// `x` is `[batch, channels, height, width]`, `regions` has a row `x1, y1, x2, y2` for each, and
    /// `images` says which image each is in. No bin has more than `most` samples along a side.
    pub fn build(
        self,
        task: &mut TaskBuilder,
        [x, regions, images]: [&TensorRef; 3],
        most: Size,
    ) -> TensorRef {
        let shape = [regions.shape()[0], x.shape()[1], self.bins[0].into(), self.bins[1].into()];
        let op = if self.takes_max { Reduction::Max } else { Reduction::Sum };
        let pooled = task.reduce("roi_align", &shape, op, &[most, most], |i, k| {
            let image = images
                .at([&i[0]])
                .cast(DType::I64)
                .into_checked_index(x.shape()[0], "RoiAlign's batch index");
            let [rows, columns] =
                [0, 1].map(|axis| self.sample(regions, [&i[0], &i[2 + axis], &k[axis]], x, axis));
            let corners = rows.neighbours.iter().flat_map(|(row, down)| {
                let corner = |(column, across): &(Index, Expr)| {
                    x.at([&image, &i[1], row, column]) * (down * across)
                };
                columns.neighbours.each_ref().map(corner)
            });
            let value = corners.reduce(|a, b| a.binary(op.combiner(), b)).expect("there are four");
            let value = (rows.is_inside & columns.is_inside).select(value, 0.0);
            let (is_used, count) = (rows.is_used & columns.is_used, rows.count * columns.count);
            match self.takes_max {
                true => is_used.select(
                    value,
                    count.at_most(0.0).select(Expr::constant(0.0, x.dtype()), f64::NEG_INFINITY),
                ),
                false => is_used.select(value * (1.0 / count), 0.0),
            }
        });
        task.stored_as(pooled, x.dtype())
    }

    /// Where a region starts along the height or the width, and the length of its bins.
    fn span(self, regions: &TensorRef, region: &Index, axis: usize) -> [Expr; 2] {
        let offset = if self.is_half_pixel { 0.5 } else { 0.0 };
        let edge = |first: i64| {
            regions.at_or([region.clone(), (first - axis as i64).into()], 0.0) * self.scale - offset
        };
        let (start, length) = (edge(1), edge(3) - edge(1));
        [start, if self.is_half_pixel { length } else { length.max(1.0) } / self.bins[axis] as f64]
    }

    fn samples_in(self, bin: &Expr) -> Expr {
        self.samples
            .map_or_else(|| bin.ceil().max(0.0), |count| Expr::constant(count as f64, bin.dtype()))
    }

    fn sample(
        self,
        regions: &TensorRef,
        [region, bin, sample]: [&Index; 3],
        x: &TensorRef,
        axis: usize,
    ) -> Sample {
        let ([start, length], pixels) = (self.span(regions, region, axis), x.shape()[2 + axis]);
        let (count, dtype) = (self.samples_in(&length), length.dtype());
        let [bin, sample, size] =
            [bin.clone(), sample.clone(), pixels.into()].map(|it| Expr::from(it).cast(dtype));
        let position = start + bin * &length + (&sample + 0.5) * length / &count;
        let clamped = position.max(0.0).min(&size - 1.0);
        let (low, beyond) = (clamped.cast(DType::I64), &clamped - clamped.floor());
        let pixel = |at: Expr| at.min(pixels - 1).into_checked_index(pixels, "a sampled position");
        Sample {
            neighbours: [(pixel(low.clone()), 1.0 - beyond.clone()), (pixel(low + 1), beyond)],
            is_inside: Expr::from(-1.0).at_most(&position) & position.at_most(size),
            is_used: sample.less_than(&count),
            count,
        }
    }
}

/// One sample of a bin, along one axis.
struct Sample {
    /// The two pixels around it, each with its weight.
    neighbours: [(Index, Expr); 2],
    is_inside: Expr,
    /// Whether it is one of the `count` that its bin has.
    is_used: Expr,
    count: Expr,
}
