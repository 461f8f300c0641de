//! Resize, and Upsample, which it replaced.

use kernym_format::DType;

use crate::constant::{Constant, short_fraction};
use crate::dsl::{Scalar, TensorType};
use crate::error::{Result, refuse};
use crate::graph::{Build, ValueId};
use crate::import::attributes::required;
use crate::import::node::{Node, axes, extent, size};
use crate::ops::Class;
use crate::ops::resize::{Coordinate, Filter, Resampling, Rounding, snap};
use crate::size::Size;

/// An `f32` holds every integer up to this one.
const MAX_EXACT: usize = 1 << 24;

/// How an output's position maps to a coordinate in the input.
#[derive(Clone, Copy, PartialEq)]
enum CoordinateMode {
    HalfPixel,
    HalfPixelSymmetric,
    PytorchHalfPixel,
    TensorFlowHalfPixel,
    AlignCorners,
    Asymmetric,
    /// Before opset 11 the rounding was unspecified. ONNX Runtime rounds up on an axis that
    /// shrinks.
    OldNearest,
    Crop,
}

const COORDINATE_MODES: [(&str, CoordinateMode); 7] = [
    ("half_pixel", CoordinateMode::HalfPixel),
    ("half_pixel_symmetric", CoordinateMode::HalfPixelSymmetric),
    ("pytorch_half_pixel", CoordinateMode::PytorchHalfPixel),
    ("tf_half_pixel_for_nn", CoordinateMode::TensorFlowHalfPixel),
    ("align_corners", CoordinateMode::AlignCorners),
    ("asymmetric", CoordinateMode::Asymmetric),
    ("tf_crop_and_resize", CoordinateMode::Crop),
];

/// How one axis is resized.
#[derive(Clone, Copy)]
struct AxisResize {
    length: Size,
    outputs: Size,
    /// The scale, unless it is the ratio of the two lengths.
    factor: Option<f64>,
    /// Whether the model gave the scale itself, and not a size.
    has_scale: bool,
    /// The part to crop, as fractions of the axis.
    region: [f64; 2],
}

impl AxisResize {
    fn by(length: Size, scale: f64, round: fn(f64) -> f64) -> Result<Self> {
        if !(scale > 0.0 && scale.is_finite()) {
            refuse!("a scale must be positive, not {scale}");
        }
        let limit = if reciprocal(scale).is_some() { MAX_EXACT / 4 } else { MAX_EXACT };
        let outputs = match fraction(scale) {
            Some((times, over))
                if length.is_open() && (scale == 1.0 || (length * times).at_most(limit)?) =>
            {
                length * times / over
            }
            // Scales are stored as f32, and 10 × 0.7 is 7 only if the product is rounded as one.
            _ => size(round((length.fixed()? as f64 * scale) as f32 as f64) as i64, 0, "a size")?
                .into(),
        };
        Ok(Self { length, outputs, factor: Some(scale), has_scale: true, region: [0.0, 1.0] })
    }

    fn is_unchanged(&self) -> bool {
        self.factor.map_or(self.length == self.outputs, |scale| scale == 1.0)
            && self.region == [0.0, 1.0]
    }

    /// It must not be open.
    fn scale(&self) -> f64 {
        self.factor.unwrap_or_else(|| self.outputs.get() as f64 / self.length.get() as f64)
    }

    /// The exact coordinate along an open axis, if the mode has one that a kernel can compute.
    fn open_coordinate(&self, mode: CoordinateMode) -> Result<Option<Coordinate>> {
        use CoordinateMode::{
            AlignCorners, Asymmetric, HalfPixel, HalfPixelSymmetric, OldNearest, PytorchHalfPixel,
        };
        let Self { length, outputs, .. } = *self;
        if !(length.is_open() || outputs.is_open()) || !length.at_least(1)? {
            return Ok(None);
        }
        let (times, over) = match self.factor.and_then(fraction) {
            Some((times, over)) => (times.into(), over.into()),
            None => {
                let common =
                    Some(outputs.gcd(length)).filter(|it| it.is_at_least(0)).unwrap_or(Size::ONE);
                ((outputs / common).nonzero(), length / common)
            }
        };
        let line = |slope, offset, divisor| Some(Coordinate { slope, offset, divisor });
        Ok(match mode {
            // A single output takes the first pixel.
            PytorchHalfPixel if outputs.is_found() => {
                let are_several = (outputs - 1).is_positive();
                line(over * 2, (over - times) * are_several, times * 2)
            }
            PytorchHalfPixel if !outputs.at_least(2)? => line(Size::ZERO, Size::ZERO, Size::ONE),
            HalfPixelSymmetric if outputs * over != length * times => None,
            HalfPixel | HalfPixelSymmetric | PytorchHalfPixel => {
                line(over * 2, over - times, times * 2)
            }
            AlignCorners => line(length - 1, Size::ZERO, (outputs - 1).max(1)),
            OldNearest if !over.at_most(times)? => line(over, times - 1, times),
            Asymmetric | OldNearest => line(over, Size::ZERO, times),
            CoordinateMode::TensorFlowHalfPixel | CoordinateMode::Crop => None,
        })
    }

    /// The input coordinate that the position `output` samples. It is `None` if a crop puts it
    /// outside the input.
    ///
    /// A scale such as 1/3, or the edge of a crop, was rounded when it was stored as an `f32`.
    /// Exact arithmetic on it would land just beside a pixel, and the nearest filter would take the
    /// wrong one. So for that filter each step is also rounded to `f32`, as in ONNX Runtime and
    /// PyTorch.
    fn coordinate(&self, mode: CoordinateMode, filter: Filter, output: f64) -> Option<f64> {
        let in_f32 = matches!(filter, Filter::Nearest(_))
            && (self.has_scale || mode == CoordinateMode::Crop);
        let round = |x: f64| if in_f32 { f64::from(x as f32) } else { x };
        let (length, outputs) = (self.length.get() as f64, self.outputs.get() as f64);
        let (corner, centre) = (round(output / self.scale()), (output + 0.5) / self.scale());
        let spread =
            |span: f64| round(round(round(output * span) * (length - 1.0)) / (outputs - 1.0));
        Some(round(match mode {
            CoordinateMode::PytorchHalfPixel | CoordinateMode::AlignCorners
                if self.outputs == 1 =>
            {
                0.0
            }
            CoordinateMode::HalfPixel | CoordinateMode::PytorchHalfPixel => round(centre) - 0.5,
            CoordinateMode::HalfPixelSymmetric => {
                let covered = round(outputs / round(self.scale() * length));
                round(length / 2.0 * round(1.0 - covered)) + centre - 0.5
            }
            CoordinateMode::TensorFlowHalfPixel => centre,
            CoordinateMode::AlignCorners => spread(1.0),
            CoordinateMode::OldNearest if self.scale() < 1.0 => corner.ceil(),
            CoordinateMode::Asymmetric | CoordinateMode::OldNearest => corner,
            CoordinateMode::Crop => {
                let [start, end] = self.region;
                let coordinate = snap(round(match self.outputs.get() {
                    1 => round(start + end) * (length - 1.0) / 2.0,
                    _ => round(start * (length - 1.0)) + spread(round(end - start)),
                }));
                return (0.0..=length - 1.0).contains(&coordinate).then_some(coordinate);
            }
        }))
    }
}

fn fraction(scale: f64) -> Option<(i64, i64)> {
    short_fraction(scale).or_else(|| Some((1, reciprocal(scale)?)))
}

/// `k`, if `scale` is `1 / k` rounded up to an `f32`. It then gives the same lengths as `1 / k` does.
fn reciprocal(scale: f64) -> Option<i64> {
    let k = scale.recip().round();
    (k <= MAX_EXACT as f64 && scale == f64::from(k.recip() as f32) && scale > k.recip())
        .then_some(k as i64)
}

/// Opset 11 has no optional inputs here, so an empty tensor stands for none.
fn given(node: &Node, position: usize) -> Option<ValueId> {
    node.optional(position).filter(|&value| !node.shape(value).contains(&Size::ZERO))
}

fn numbers(node: &mut Node, position: usize) -> Result<Option<Vec<f64>>> {
    let known = if given(node, position).is_some() { node.known(position)? } else { None };
    Ok(known.map(|all| all.into_iter().map(Scalar::float).collect()))
}

pub(super) fn upsample(node: &mut Node) -> Result<ValueId> {
    let shape = node.shape(node.input(0)?);
    let scales = match node.attributes.floats("scales")? {
        Some(list) => list.iter().map(|&scale| scale.into()).collect(),
        None => required(numbers(node, 1)?, "scales")?,
    };
    if scales.len() != shape.len() {
        refuse!("the scales {scales:?} do not suit {shape:?}");
    }
    let linear = (Filter::Linear, CoordinateMode::Asymmetric);
    let nearest = (Filter::Nearest(Rounding::Down), CoordinateMode::OldNearest);
    let modes = [("nearest", nearest), ("linear", linear), ("bilinear", linear)];
    let (filter, mode) = node.attributes.choice("mode", &modes)?;
    let resize = |(&length, scale)| AxisResize::by(length, scale, f64::floor);
    let axis_resizes = shape.iter().zip(scales).map(resize).collect::<Result<Vec<_>>>()?;
    resample(node, filter, mode, &axis_resizes)
}

pub(super) fn resize(node: &mut Node) -> Result<ValueId> {
    if node.opset < 11 {
        return upsample(node);
    }
    let roundings = [
        ("round_prefer_floor", Filter::Nearest(Rounding::TiesDown)),
        ("round_prefer_ceil", Filter::Nearest(Rounding::TiesUp)),
        ("floor", Filter::Nearest(Rounding::Down)),
        ("ceil", Filter::Nearest(Rounding::Up)),
    ];
    let filters = [
        ("nearest", node.attributes.choice("nearest_mode", &roundings)?),
        ("linear", Filter::Linear),
        ("cubic", Filter::Cubic(node.attributes.float_or("cubic_coeff_a", -0.75)?)),
    ];
    let mode = node.attributes.choice("coordinate_transformation_mode", &COORDINATE_MODES)?;
    let axis_resizes = axis_resizes(node, mode)?;
    resample(node, node.attributes.choice("mode", &filters)?, mode, &axis_resizes)
}

/// Works out how each axis is resized, from the node's region and its scales or sizes.
fn axis_resizes(node: &mut Node, mode: CoordinateMode) -> Result<Vec<AxisResize>> {
    type Choose = Option<fn(f64, f64) -> f64>;
    let policies: [(_, Choose); 3] =
        [("stretch", None), ("not_larger", Some(f64::min)), ("not_smaller", Some(f64::max))];
    let policy = node.attributes.choice("keep_aspect_ratio_policy", &policies)?;
    let shape = node.shape(node.input(0)?);
    let resized = match node.attributes.ints("axes")? {
        Some(list) => axes(list, shape.len())?,
        None => (0..shape.len()).collect(),
    };
    let (targets, are_sizes) = match (given(node, 2), given(node, 3)) {
        (Some(scales), None) => (scales, false),
        (None, Some(sizes)) => (sizes, true),
        _ => refuse!("it needs either `scales` or `sizes`"),
    };
    let region = if mode == CoordinateMode::Crop { numbers(node, 1)? } else { None };
    let count = resized.len();
    if !node.graph()[targets].ty.elements().equals(count)?
        || region.as_ref().is_some_and(|region| region.len() != 2 * count)
    {
        refuse!("its scales, sizes or region do not suit {count} axes");
    }
    // The scale of each resized axis, unless each goes to a size of its own.
    let scales = match policy {
        _ if !are_sizes => numbers(node, 2)?,
        Some(choose) => {
            let ratio = |(&axis, size): (&usize, f64)| Ok(size / shape[axis].fixed()? as f64);
            let ratios = resized
                .iter()
                .zip(required(numbers(node, 3)?, "sizes")?)
                .map(ratio)
                .collect::<Result<Vec<_>>>()?;
            ratios.into_iter().reduce(choose).map(|common| vec![common; count])
        }
        None => None,
    };
    let sizes = if scales.is_none() { required(node.sizes(3)?, "sizes")? } else { Vec::new() };
    let same = |&length: &Size| AxisResize {
        length,
        outputs: length,
        factor: Some(1.0),
        has_scale: false,
        region: [0.0, 1.0],
    };
    let mut axis_resizes: Vec<_> = shape.iter().map(same).collect();
    for (entry, axis) in resized.into_iter().enumerate() {
        let length = shape[axis];
        axis_resizes[axis] = match &scales {
            Some(scales) if !are_sizes => AxisResize::by(length, scales[entry], f64::floor)?,
            Some(scales) => AxisResize {
                has_scale: false,
                ..AxisResize::by(length, scales[entry], f64::round)?
            },
            None if sizes[entry] == length => axis_resizes[axis],
            None => AxisResize {
                outputs: extent(sizes[entry], 0, "a size")?,
                factor: None,
                ..axis_resizes[axis]
            },
        };
        if let Some(region) = &region {
            axis_resizes[axis].region = [region[entry], region[count + entry]];
        }
    }
    Ok(axis_resizes)
}

fn resample(
    node: &mut Node,
    filter: Filter,
    mode: CoordinateMode,
    axis_resizes: &[AxisResize],
) -> Result<ValueId> {
    let x = node.input(0)?;
    let antialias = node.attributes.flag("antialias", false)?;
    let fill = node.attributes.float_or("extrapolation_value", 0.0)?;
    let drops_outside = node.attributes.flag("exclude_outside", false)?;
    let mut resampling = Resampling::new(filter, drops_outside);
    for resize in axis_resizes {
        // The nearest pixel depends on how the scale was rounded.
        let is_rounded =
            matches!(filter, Filter::Nearest(_)) && resize.factor.and_then(reciprocal).is_some();
        let has_plain_taps = !drops_outside
            && !is_rounded
            && (!antialias || resize.length.is_at_most(resize.outputs));
        if resize.is_unchanged() {
            resampling.keep_axis(resize.length);
        } else if has_plain_taps && let Some(coordinate) = resize.open_coordinate(mode)? {
            resampling.compute_axis(resize.outputs, coordinate);
        } else {
            let (length, outputs) = (resize.length.fixed_count()?, resize.outputs.fixed_count()?);
            let sharpness = if antialias { resize.scale().min(1.0) } else { 1.0 };
            let coordinate = |output| resize.coordinate(mode, filter, output);
            resampling.resample_axis(length, outputs, sharpness, coordinate)?;
        }
    }
    let table = |dtype| TensorType::new(dtype, &[resampling.positions.len()]);
    let positions = resampling.positions.iter().map(|&position| Scalar::Int(position.into()));
    let positions = Constant::from_scalars(&table(DType::I32), positions);
    let mut operands = vec![x, node.builder.graph.add_constant(positions)];
    let mut class = Class::Indexing;
    if !matches!(filter, Filter::Nearest(_)) {
        let weights = resampling.weights.iter().map(|&weight| Scalar::Float(weight));
        let weights =
            Constant::from_scalars(&table(Resampling::weight_type(node.dtype(x))), weights);
        operands.push(node.builder.graph.add_constant(weights));
        class = Class::Reduction;
    }
    node.define("resize", class, &operands, |task, x| {
        Ok(resampling.build(
            task,
            &x[0],
            &x[1],
            x.get(2),
            (mode == CoordinateMode::Crop).then_some(fill),
        ))
    })
}
