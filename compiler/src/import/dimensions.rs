//! Finds a value for each dimension of the inputs, from the user's options or by default.

use std::ops::RangeInclusive;

use indexmap::IndexMap;
use kernym_format::{DType, Tensor};

use super::note::Note;
use super::proto::{DimensionProto, ValueInfoProto};
use super::tensors::dtype;
use crate::error::{Error, Result, refuse};
use crate::size::{MAX_DIM, Polynomial};

const DEFAULT_LEADING: usize = 1;
const DEFAULT_INNER: usize = 128;

/// The user's choices for the sizes that a model leaves open.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Dimensions {
    /// The sizes of named dimensions.
    pub named: IndexMap<String, usize>,
    /// The shapes of inputs, by name.
    pub shapes: IndexMap<String, Vec<usize>>,
    /// Input arrays. Their shapes bind dimensions; their values are compiled in only where
    /// they decide a shape. Arrays that are not inputs of the model are ignored.
    pub inputs: IndexMap<String, Tensor>,
    /// Named dimensions that stay open within these ranges.
    pub ranges: IndexMap<String, RangeInclusive<usize>>,
    /// Whether every dimension that `named` and `shapes` do not fix stays open. The shapes in
    /// `inputs` and `examples` then fix nothing: the model only has to work at them.
    pub open: bool,
    /// The shapes of input arrays whose values are not at hand. They count as those of `inputs` do.
    pub examples: IndexMap<String, Vec<usize>>,
    /// Compiles an ONNX decoder to keep its key-value cache in place. It needs open dimensions.
    pub cache: Option<CacheSettings>,
    /// Whether another runtime holds the graph, and is to run the nodes that need steps.
    #[doc(hidden)]
    pub is_hosted: bool,
}

/// How to compile a decoder for a `KeyValueCache`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CacheSettings {
    /// The most positions that the cache can hold, unless the model fixes that.
    pub capacity: usize,
    /// The inputs that it holds. By default, that is each one that some output extends.
    pub inputs: Option<Vec<String>>,
}

impl CacheSettings {
    /// A cache of `capacity` positions, whose tensors are found by the compiler.
    pub fn new(capacity: usize) -> Self {
        Self { capacity, inputs: None }
    }

    pub(super) fn may_hold(&self, input: &String) -> bool {
        self.inputs.as_ref().is_none_or(|names| names.contains(input))
    }
}

impl Dimensions {
    /// The shape of the array that was given for `input`, or else its example.
    pub(super) fn array_shape(&self, input: &str) -> Option<&[usize]> {
        self.inputs.get(input).map(Tensor::shape).or_else(|| Some(self.examples.get(input)?))
    }
}

/// The sizes at which the model is compiled if nothing stays open.
#[derive(Default)]
pub(super) struct Resolved {
    pub shapes: IndexMap<String, Vec<usize>>,
    pub dims: IndexMap<String, usize>,
    pub notes: Vec<Note>,
}

/// An input as a model or a program declares it.
pub(crate) struct Declared<'a> {
    pub name: &'a str,
    pub dtype: DType,
    /// `None` if not even the rank is declared.
    pub sizes: Option<Vec<Axis<'a>>>,
}

#[derive(Clone, Copy)]
pub(crate) enum Axis<'a> {
    Fixed(usize),
    /// A name, or a sum of products of names and numbers.
    Named(&'a str),
    Unnamed,
    /// Its length follows from the other axes, and the importer works it out.
    Derived,
}

pub(super) fn resolve(inputs: &[Declared], options: &Dimensions) -> Result<Resolved> {
    refuse_unknown_names(inputs, options)?;
    let mut resolved = Resolved { dims: options.named.clone(), ..Resolved::default() };
    let given = inputs.iter().map(|input| resolved.bind_given_shape(input, options));
    let given = given.collect::<Result<Vec<_>>>()?;
    for (name, range) in &options.ranges {
        let (low, high) = (*range.start(), *range.end());
        if low > high || high > MAX_DIM as usize {
            refuse!(
                "dimension `{name}` cannot have the range {low}..{high}; it must rise, and end by {MAX_DIM}"
            );
        }
        let size = *resolved.dims.entry(name.clone()).or_insert(middle(range));
        if options.named.contains_key(name) {
            refuse!("dimension `{name}` was given both a size and a range");
        } else if !range.contains(&size) {
            refuse!("dimension `{name}` is {size} in an input, outside its range {low}..{high}");
        }
    }
    // Plain names go first, so that a formula can use a name from any input.
    for formulas in [false, true] {
        for (axis, name) in inputs.iter().flat_map(Declared::names) {
            if is_formula(name) == formulas {
                resolved.resolve_dimension(name, axis);
            }
        }
    }
    for (input, given) in inputs.iter().zip(given) {
        let shape = given.map_or_else(|| resolved.open_shape(input), Ok)?;
        if resolved.shapes.insert(input.name.into(), shape).is_some() {
            refuse!("there are two inputs named `{}`", input.name);
        }
    }
    Ok(resolved)
}

fn refuse_unknown_names(inputs: &[Declared], options: &Dimensions) -> Result<()> {
    let check = |what: &str, wanted: &String, mut known: Vec<&str>| {
        known.sort_unstable();
        known.dedup();
        if known.contains(&wanted.as_str()) {
            return Ok(());
        }
        let known = if known.is_empty() { "none".into() } else { known.join(", ") };
        refuse!("the model has no {what} `{wanted}`; it has {known}")
    };
    for name in options.named.keys().chain(options.ranges.keys()) {
        let names = inputs.iter().flat_map(Declared::names).map(|(_, name)| name);
        check("open dimension", name, names.collect())?;
    }
    for name in options.shapes.keys() {
        check("input", name, inputs.iter().map(|input| input.name).collect())?;
    }
    Ok(())
}

impl Resolved {
    /// The shape that the user gave for `input`, if any. It also binds the input's named
    /// dimensions.
    fn bind_given_shape(
        &mut self,
        input: &Declared,
        options: &Dimensions,
    ) -> Result<Option<Vec<usize>>> {
        let name = input.name;
        let shape = match (options.shapes.get(name), options.array_shape(name)) {
            (Some(stated), Some(held)) if stated != held => {
                refuse!("input `{name}` was given the shape {stated:?}, but its array has {held:?}")
            }
            (Some(shape), _) => &shape[..],
            (None, Some(shape)) => shape,
            (None, None) => return Ok(None),
        };
        let Some(sizes) = &input.sizes else { return Ok(Some(shape.to_vec())) };
        let fits = |(size, &given)| !matches!(size, &Axis::Fixed(fixed) if fixed != given);
        if sizes.len() != shape.len() || !sizes.iter().zip(shape).all(fits) {
            let sizes: Vec<_> = sizes.iter().map(|size| size.text()).collect();
            refuse!("input `{name}` must have the shape [{}], not {shape:?}", sizes.join(", "));
        }
        for (axis, dimension) in input.names() {
            let (size, bound) = (shape[axis], self.dims.entry(dimension.into()));
            let bound = *bound.or_insert(size);
            if bound != size {
                refuse!(
                    "dimension `{dimension}` is {size} in input `{name}` but {bound} elsewhere"
                );
            }
        }
        Ok(Some(shape.to_vec()))
    }

    /// Gives the dimension `name` a size: the one it is bound to, its formula's value, or a
    /// default.
    fn resolve_dimension(&mut self, name: &str, axis: usize) {
        let size = self.dims.get(name).copied().or_else(|| self.evaluate(name));
        let size = size.unwrap_or_else(|| {
            let size = default_size(axis);
            self.notes.push(Note::DefaultDimension { name: name.into(), size });
            size
        });
        self.dims.insert(name.into(), size);
    }

    /// The value of a sum of products, such as a decoder's `past_length + 1`.
    fn evaluate(&self, formula: &str) -> Option<usize> {
        let value =
            formula_in(formula, &|name| Some(Polynomial::from(*self.dims.get(name)? as i64)))?;
        value.constant().try_into().ok()
    }

    fn open_shape(&mut self, input: &Declared) -> Result<Vec<usize>> {
        let name = input.name;
        let Some(sizes) = &input.sizes else {
            return Err(Error::NeedsShape(format!("input `{name}` declares no shape")));
        };
        let size = |(axis, size): (usize, &Axis)| match *size {
            Axis::Fixed(size) => size,
            Axis::Named(dimension) => self.dims[dimension],
            Axis::Unnamed | Axis::Derived => default_size(axis),
        };
        let shape: Vec<_> = sizes.iter().enumerate().map(size).collect();
        if sizes.iter().any(|size| matches!(size, Axis::Unnamed)) {
            self.notes.push(Note::DefaultShape { input: name.into(), shape: shape.clone() });
        }
        Ok(shape)
    }
}

pub(super) fn is_formula(name: &str) -> bool {
    name.contains(['+', '*'])
}

/// Reads a sum of products of numbers and of the names that `dimension` knows.
pub(super) fn formula_in(
    formula: &str,
    dimension: &dyn Fn(&str) -> Option<Polynomial>,
) -> Option<Polynomial> {
    let factor =
        |text: &str| dimension(text).or_else(|| Some(i64::from(text.parse::<u32>().ok()?).into()));
    let product = |term: &str| {
        term.split('*')
            .try_fold(Polynomial::from(1), |all, text| Some(&all * &factor(text.trim())?))
    };
    formula.split('+').try_fold(Polynomial::from(0), |sum, term| Some(&sum + &product(term)?))
}

/// The geometric middle, which is as many times the lowest size as the highest is times it.
pub(super) fn middle(range: &RangeInclusive<usize>) -> usize {
    (*range.start().max(&1) * range.end()).isqrt()
}

pub(super) fn default_size(axis: usize) -> usize {
    if axis == 0 { DEFAULT_LEADING } else { DEFAULT_INNER }
}

impl<'a> Declared<'a> {
    pub(super) fn new(input: &'a ValueInfoProto) -> Result<Self> {
        let name = &input.name;
        let Some(ty) = input.ty.as_ref().and_then(|ty| ty.tensor_type.as_ref()) else {
            refuse!("input `{name}` is not a tensor; sequences and optionals are not supported");
        };
        let dtype = dtype(ty.elem_type.into()).map_err(|e| e.within(format!("input `{name}`")))?;
        let sizes = ty.shape.as_ref().map(|shape| shape.dim.iter().map(Axis::new).collect());
        Ok(Self { name, dtype, sizes })
    }

    /// The axis and the name of each named dimension.
    pub(super) fn names(&self) -> impl Iterator<Item = (usize, &'a str)> {
        self.sizes.iter().flatten().enumerate().filter_map(|(axis, size)| match *size {
            Axis::Named(name) => Some((axis, name)),
            _ => None,
        })
    }
}

impl<'a> Axis<'a> {
    fn new(dimension: &'a DimensionProto) -> Self {
        match (dimension.dim_value.map(usize::try_from), dimension.dim_param.as_str()) {
            (Some(Ok(size)), _) => Self::Fixed(size),
            // Converters write these for any unknown size, so two of them need not be equal.
            (_, "" | "?" | "None" | "-1") => Self::Unnamed,
            (_, name) => Self::Named(name),
        }
    }

    fn text(self) -> String {
        match self {
            Self::Fixed(size) => size.to_string(),
            Self::Named(name) => name.into(),
            Self::Unnamed | Self::Derived => "?".into(),
        }
    }
}
