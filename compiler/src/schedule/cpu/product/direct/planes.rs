//! Packs a left factor that is contiguous along its rows, as an image with its channels first is.
//!
//! Such a factor cannot be read in place if its stride along the depth is open, and should not be if
//! that stride maps every step to the same cache set. It is packed as `[step][row of the slab]`, which
//! takes only copies of whole vectors.

use kernym_format::DType;

use super::Direct;
use crate::dsl::{Expr, Guard, Index, Var, VarSet};
use crate::kir::Val;
use crate::schedule::cpu::block::largest_divisor;
use crate::schedule::cpu::scratch::odd_lines;
use crate::schedule::cpu::tile::Tile;
use crate::schedule::structure;
use crate::schedule::structure::space::{
    COLUMN, DEPTH, KEY, LANE, ROW, SEGMENT, Strip, fixed_stride,
};
use crate::schedule::template::Scope;
use crate::size::Size;

/// Elements that are a multiple of this apart share a set of L1, or one of two.
const ALIASING_STRIDE: usize = 512;
/// This many planes stay in L1 while all their taps are copied, even if they share a set.
const PLANES_AT_ONCE: usize = 8;

#[derive(Debug, PartialEq, Eq, Hash)]
pub(super) struct Planes {
    /// A row is a position along a line of adjacent elements.
    line: Var,
    position: Var,
    /// The load of a vector that starts at that position, at one step of a segment.
    pub vector: Expr,
    /// Whether a segment has anything but padding in this batch.
    is_needed: Expr,
    /// Whether a row has anything but padding in a segment.
    pub is_inside: Expr,
}

impl Planes {
    /// None unless it is the best way to read the factor, in segments of this `length`.
    pub fn new(shape: &structure::Product, tile: Tile, length: usize) -> Option<Self> {
        let width = *shape.row_digits.last().filter(|it| !it.is_less_than(tile.lanes))?;
        if tile.dot.is_some() || !shape.inner_depth.is_multiple_of(length) {
            return None;
        }
        let [segment, step] = depth_vars(shape, length);
        let factor = shape.left.substitute(&[(shape.depth, Index::from(segment) * length + step)]);
        let load = factor.as_load()?;
        let stride = load.index[0].stride(step.id).filter(|&it| it != 0)?;
        if !(stride.is_open() || stride.is_multiple_of(ALIASING_STRIDE))
            || load.guards.iter().any(|guard| guard.index.free().has(step.id))
        {
            return None;
        }
        let lines = shape.row_digits.iter().rev().skip(1).product::<Size>();
        let (line, position) = (Var::new(ROW, lines), Var::new(KEY, width));
        let by_line = factor.substitute(&[(shape.row, Index::from(line) * width + position)]);
        let vector =
            by_line.substitute(&[(position, Index::from(position) + Var::new(LANE, tile.lanes))]);
        let of_rows = |guard: &&Guard| guard.index.free().intersects(VarSet::of(&[shape.row]));
        let is_needed =
            Expr::inside(load.guards.iter().filter(|it| !of_rows(it)).cloned().collect());
        let is_inside = Expr::inside(load.guards.clone());
        (fixed_stride(&vector.as_load()?.index[0], LANE) == Some(1)).then_some(Self {
            line,
            position,
            vector,
            is_needed,
            is_inside,
        })
    }
}

/// The number of a segment, and a step within it.
fn depth_vars(shape: &structure::Product, length: usize) -> [Var; 2] {
    [Var::new(SEGMENT, shape.depth.extent / length), Var::new(DEPTH, length)]
}

impl Direct {
    /// The distance between packed steps. A vector may spill past the slab's last row.
    pub(super) fn plane_pitch(&self) -> Size {
        odd_lines(self.slab * self.tile.rows + self.tile.lanes)
    }

    /// Packs the tiles `first..end` of a slab.
    pub(super) fn pack_planes<'b>(
        &self,
        scope: &Scope<'b>,
        planes: &Planes,
        first_tile: Val<'b>,
        tiles: [Val<'b>; 2],
        to: Val<'b>,
    ) {
        let (builder, lanes, width) = (to.builder, self.tile.lanes, planes.position.extent);
        let [segment, step] = depth_vars(&self.shape, self.segment);
        let [first, end] =
            tiles.map(|it| ((first_tile + it) * self.tile.rows).min(self.shape.row.extent));
        let one_vector = Strip::new(Var::new(COLUMN, lanes), lanes);
        let planes_at_once = largest_divisor(self.segment, PLANES_AT_ONCE);
        let copy = |scope: &Scope<'b>, first_step: Val<'b>, to: Val<'b>| {
            builder.repeat(segment.extent, 0, |number| {
                let mut scope = scope.with(segment, number);
                let is_needed = if self.has_phases() {
                    scope.value(&planes.is_needed)
                } else {
                    builder.boolean(true)
                };
                builder.when(is_needed, || {
                    for within in (0..planes_at_once).map(|n| first_step + n) {
                        let values = scope.with(step, within).value(&planes.vector);
                        let place = (number * self.segment + within) * self.plane_pitch();
                        to.offset(place, DType::F32).store(values, size_of::<f32>(), None);
                    }
                });
            });
        };
        builder.repeat(self.segment / planes_at_once, 0, |part| {
            builder.for_range(first / width, (end + (width - 1)) / width, |line| {
                let (start, stop) = (first.max(line * width), end.min((line + 1) * width));
                let vectors = ((stop - start).max(0) + (lanes - 1)) / lanes;
                builder.for_range(builder.index(0), vectors, |vector| {
                    let row = start + vector * lanes;
                    let scope =
                        scope.with(planes.line, line).with(planes.position, row - line * width);
                    let scope =
                        scope.at_whole_vector(one_vector, builder.index(0)).first_lanes(stop - row);
                    copy(
                        &scope,
                        part * planes_at_once,
                        to.offset(row - first_tile * self.tile.rows, DType::F32),
                    );
                });
            });
        });
    }
}
