//! Samples an image or a volume at coordinates that another tensor holds.

use kernym_runtime::DType;

use super::pad::Border;
use super::resize::Filter;
use crate::dsl::{Expr, Index, Reduction, TaskBuilder, TensorRef};
use crate::error::{Result, refuse};

#[derive(Clone, Copy)]
pub(crate) struct Sampler {
    /// A nearest filter rounds ties to even.
    pub filter: Filter,
    pub border: Border,
    /// Whether -1 and 1 are the centres of the outermost elements, rather than their outer edges.
    pub align_corners: bool,
}

impl Sampler {
    /// `x` is `[batch, channels, ..]`. `grid` is `[batch, .., axes]`, with the last axis of `x`
    /// first among its coordinates.
    pub fn build(
        self,
        task: &mut TaskBuilder,
        x: &TensorRef,
        grid: &TensorRef,
    ) -> Result<TensorRef> {
        let ([batch, channels, space @ ..], [grids, points @ .., axes]) = (x.shape(), grid.shape())
        else {
            refuse!("cannot sample {} at {}", x.ty, grid.ty);
        };
        if batch != grids || *axes != space.len() || space.contains(&0) {
            refuse!("the grid {} does not suit {}", grid.ty, x.ty);
        }
        let taps = match self.filter {
            Filter::Nearest(_) => 1,
            filter => 2 * filter.radius() as usize,
        };
        let shape = [&[*batch, *channels], points].concat();
        let sum = task.reduce("sample", &shape, Reduction::Sum, &vec![taps; *axes], |i, k| {
            let (mut index, mut weights) = (i[..2].to_vec(), Vec::new());
            for (axis, &length) in space.iter().enumerate() {
                let which = Index::from((axes - 1 - axis) as i64);
                let unit = grid.at([&i[..1], &i[2..], &[which]].concat());
                let (position, weight) = self.tap(self.coordinate(unit, length), &k[axis]);
                index.push(self.locate(position, length));
                weights.push(weight);
            }
            let element = x.at_or(index, 0);
            let dtype = element.dtype();
            weights.into_iter().flatten().fold(element, |term, weight| term * weight.cast(dtype))
        });
        if taps > 1 && !x.dtype().is_float() {
            refuse!("cannot interpolate {}", x.ty);
        }
        Ok(task.stored_as(sum, x.dtype()))
    }

    fn coordinate(self, unit: Expr, length: usize) -> Expr {
        let length = length as f64;
        if self.align_corners {
            (unit + 1.0) * 0.5 * (length - 1.0)
        } else {
            ((unit + 1.0) * length - 1.0) * 0.5
        }
    }

    /// The position of one tap around `centre`, and its weight.
    fn tap(self, centre: Expr, tap: &Index) -> (Expr, Option<Expr>) {
        let offset = Expr::from(tap + 1 - self.filter.radius() as i64).cast(centre.dtype());
        let position = centre.floor() + offset;
        let x = (&position - &centre).abs();
        let weight = match self.filter {
            Filter::Nearest(_) => return (centre.round(), None),
            Filter::Linear => 1.0 - x,
            Filter::Cubic(a) => x.at_most(1.0).select(
                (&x * (a + 2.0) - (a + 3.0)) * &x * &x + 1.0,
                (((&x - 5.0) * &x + 8.0) * &x - 4.0) * a,
            ),
        };
        (position, Some(weight))
    }

    /// The element at `position`. With a constant border, it may be one step outside the axis.
    fn locate(self, position: Expr, length: usize) -> Index {
        let whole = position.cast(DType::I64);
        let last = length as i64 - 1;
        let within =
            |position: Expr, bound| position.into_checked_index(bound, "a sampled position");
        match self.border {
            Border::Constant => within(whole.max(-1).min(last + 1) + 1, length + 2) - 1,
            Border::Edge => within(whole.max(0).min(last), length),
            Border::Wrap => (whole % length as i64).as_index(length, "a sampled position"),
            Border::Reflect => {
                // Mirrored about an outer edge, the outermost element appears twice.
                let repeated = i64::from(!self.align_corners);
                let period = (2 * (last + repeated)).max(1);
                let phase = (whole % period + period) % period;
                within(phase.min(-&phase + (period - repeated)), length)
            }
        }
    }
}
