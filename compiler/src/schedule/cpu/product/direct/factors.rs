//! How a product reads each factor: in place, packed by the kernel, or packed at compile time.

use kernym_format::DType;

use super::planes::Planes;
use super::widen::Widened;
use crate::dsl::{Expr, Guard, Index, TensorId, TensorType, Var, VarSet};
use crate::error::Result;
use crate::schedule::cpu::interior::Interior;
use crate::schedule::cpu::tile::Tile;
use crate::schedule::cpu::transpose::Transposed;
use crate::schedule::structure;
use crate::schedule::structure::space::{
    DEPTH, LANE, SEGMENT, Strip, fixed_stride, flatten, lanes_for,
};
use crate::schedule::template::Tensors;
use crate::schedule::template::tensors_of;

/// A segment this short spends as long on testing its rows for padding as on multiplying them.
const SHORT_SEGMENT: usize = 16;

#[derive(Debug, PartialEq, Eq, Hash)]
pub(super) enum Left {
    InPlace {
        /// The load of a segment, whose elements are its lanes.
        load: Expr,
        /// Between steps, in bytes.
        stride: usize,
        /// For rows in the padding to point at.
        zeros: Option<TensorId>,
    },
    Packed(Spans),
    Planes(Planes),
}

/// A factor as spans of the depth, each of which is copied by whole vectors.
#[derive(Debug, PartialEq, Eq, Hash)]
pub(super) struct Spans {
    /// These number the spans. With none, the depth is one span.
    pub outer: Vec<Var>,
    pub strip: Strip,
    /// With the strip applied.
    pub factor: Expr,
}

impl Spans {
    /// Takes the longest spans that need no gathers.
    pub fn new(shape: &structure::Product, factor: &Expr, lanes: usize) -> Self {
        let (digits, by_digits) = shape.by_depth_digits(factor);
        let cut = |outer: usize| {
            let (span, bindings) = flatten(&digits[outer..], DEPTH);
            let strip = Strip::new(span, lanes_for(span.extent, lanes));
            let factor = by_digits.substitute(&bindings);
            let outer = digits[..outer].to_vec();
            strip.is_contiguous(&factor).then(|| Self {
                outer,
                strip,
                factor: strip.apply(&factor),
            })
        };
        let whole = Strip::new(shape.depth, lanes);
        let gathered = || Self { outer: Vec::new(), strip: whole, factor: whole.apply(factor) };
        (0..digits.len()).find_map(cut).unwrap_or_else(gathered)
    }
}

#[derive(Debug, PartialEq, Eq, Hash)]
pub(super) enum Right {
    /// `[batch][panel][step][columns of a tile][numbers of a lane]`
    Weights(TensorId),
    Packed(Expr),
    Transposed(Transposed),
    Levels(Widened),
}

impl Left {
    /// None unless the factor is stored as `tile` takes it, along each `segment` of steps. Where its
    /// guards fail, it is `padding`.
    pub fn in_place(
        shape: &structure::Product,
        (factor, padding): (Expr, i64),
        tile: Tile,
        segment: usize,
        tensors: &mut Tensors,
    ) -> Result<Option<Self>> {
        let (length, dtype) = (segment * tile.group(), tile.left_type());
        let number = Index::from(Var::new(SEGMENT, shape.depth.extent / length));
        let segmented =
            factor.substitute(&[(shape.depth, number * length + Var::new(LANE, length))]);
        let Some(load) = segmented.as_load() else { return Ok(None) };
        let padding_cuts_segments = load.guards.iter().any(|guard| guard.index.free().has(LANE));
        let suits = shape.inner_depth.is_multiple_of(length)
            && tensors.get(load.tensor).dtype == dtype
            && !padding_cuts_segments;
        let stride = match fixed_stride(&load.index[0], LANE) {
            Some(stride @ 0..) if suits && (stride == 1 || tile.group() == 1) => stride as usize,
            _ => return Ok(None),
        };
        let span = TensorType::new(dtype, &[(length - 1) * stride + 1]);
        let zeros = (!load.guards.is_empty())
            .then(|| tensors.add_weight(span, |_| Expr::constant(padding as f64, dtype)));
        let stride = stride * tile.group() * dtype.size();
        Ok(Some(Self::InPlace { stride, zeros: zeros.transpose()?, load: segmented }))
    }

    /// If it pays to treat them apart, the rows that never meet the padding.
    pub fn interior(&self, shape: &structure::Product, segment: usize) -> Option<Interior> {
        let Self::InPlace { load, .. } = self else { return None };
        Interior::of(load, VarSet::of(&[shape.batch, shape.row]))
            .filter(|_| segment < SHORT_SEGMENT)
    }

    pub fn reads(&self) -> Vec<TensorId> {
        match self {
            Self::InPlace { load, zeros, .. } => {
                [tensors_of([load]), Vec::from_iter(*zeros)].concat()
            }
            Self::Packed(spans) => tensors_of([&spans.factor]),
            Self::Planes(planes) => tensors_of([&planes.vector]),
        }
    }
}

impl Right {
    /// `factor` is `shape`'s, perhaps shifted, and is rounded to `dtype`.
    pub fn new(
        shape: &structure::Product,
        factor: &Expr,
        (tile, dtype): (Tile, DType),
        block: usize,
        tensors: &mut Tensors,
    ) -> Result<Self> {
        let structure::Product { batch, column, depth, .. } = *shape;
        if depth.extent.is_open() || !tensors.is_constant(factor) {
            let factor = if tile.dot.is_some() { factor.clone() } else { factor.cast(dtype) };
            let transposed =
                Transposed::new(&factor, (tile, column), (depth, &shape.depth_digits), block);
            return Ok(transposed.map_or(Self::Packed(factor), Self::Transposed));
        }
        let (group, panels) = (tile.group(), tile.panels(column));
        let packed = [
            batch.extent,
            panels,
            depth.extent.div_ceil(group),
            tile.columns().into(),
            group.into(),
        ];
        let weights = tensors.add_weight(TensorType::new(dtype, &packed), |i| {
            let place = &i[2] * group + &i[4];
            let bindings = [
                (batch, i[0].clone()),
                (column, tile.wrapped_column(column, &i[1], &i[3])),
                (depth, &place % depth.extent),
            ];
            factor.substitute(&bindings).guarded(vec![Guard { index: place, bound: depth.extent }])
        });
        weights.map(Self::Weights)
    }

    pub fn reads(&self) -> Vec<TensorId> {
        match self {
            Self::Weights(weights) => vec![*weights],
            Self::Levels(levels) => levels.reads(),
            Self::Packed(factor) => tensors_of([factor]),
            Self::Transposed(factor) => tensors_of([&factor.vector]),
        }
    }
}
