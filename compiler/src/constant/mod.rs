//! Constants, computed only when they are needed.
//!
//! A constant is kept as the steps that compute it. So naming a model reads no weights, and
//! compiling it has only one derived weight in memory at a time.
//!
//! A constant is anything that does not depend on the values of inputs. It is *open* if it depends
//! on their sizes, as a shape or a causal mask does. Kernels compute those; see `fuse`.

mod flatten;
mod fold;
mod number;
mod recipe;
mod symbolic;

use std::any::TypeId;

use std::hash::{Hash, Hasher};
use std::sync::{Arc, OnceLock};

use kernym_format::Tensor;

use crate::dsl::{Expr, Scalar, Task, TensorType};
use crate::error::{Error, Result};
use crate::size::{Question, Size, fixed_shape};
pub(crate) use flatten::check_positions;
use fold::fold;
use number::Number;
pub(crate) use number::short_fraction;
pub(crate) use recipe::SourcesBy;

/// Constants up to this many elements, such as shapes, are computed at once.
const SMALL: usize = 64;
/// Longer chains are computed at once, which bounds the recursion that computes and drops them.
const MAX_DEPTH: usize = 32;
/// An open chain cannot be computed at once. A longer one has its sizes fixed.
const MAX_OPEN_DEPTH: usize = 128;

#[derive(Clone, Debug)]
pub(crate) struct Constant(Arc<Definition>);

#[derive(Debug)]
struct Definition {
    ty: TensorType,
    depth: usize,
    /// One of the open sizes that it depends on, if there are any.
    open: Option<Size>,
    value: Value,
    /// Whether it is a quantised weight whose products may round their other factor to 8 bits.
    allows_int8_activations: bool,
    /// The key for each of [`SourcesBy`], once it is known.
    recipe_keys: [OnceLock<blake3::Hash>; 2],
}

#[derive(Debug)]
enum Value {
    Stored(Tensor),
    /// A short list of whole numbers, of which some are open.
    Sizes(Vec<Size>),
    Deferred(Box<dyn Source>),
    Computed(Arc<Task>, Vec<Constant>),
    Derived {
        derive: Box<dyn Derive>,
        /// Identifies `derive` in a recipe's key.
        function: TypeId,
        from: Constant,
    },
}

/// A tensor in a model's file.
pub(crate) trait Source: std::fmt::Debug + Send + Sync {
    /// Reads it as a tensor of type `ty`.
    fn read(&self, ty: &TensorType) -> Result<Tensor>;

    /// A hash that is equal for two sources only if their bytes are.
    fn identity(&self, by: SourcesBy) -> Result<blake3::Hash>;
}

/// A function that computes the bytes of a tensor of the given type from another tensor. It is for
/// work, such as packing weights, at which the interpreter is too slow.
pub(crate) trait Derive:
    Fn(&Tensor, &TensorType) -> Vec<u8> + Send + Sync + 'static
{
}

impl<F: Fn(&Tensor, &TensorType) -> Vec<u8> + Send + Sync + 'static> Derive for F {}

impl std::fmt::Debug for dyn Derive {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Derive")
    }
}

impl Constant {
    fn new(ty: TensorType, depth: usize, value: Value) -> Self {
        let open = match &value {
            Value::Sizes(sizes) => sizes.iter().copied().find(|size| size.is_open()),
            Value::Computed(task, operands) => {
                operands.iter().find_map(|operand| operand.0.open).or_else(|| task.open_size())
            }
            _ => None,
        };
        // Such weights stay so when they are transposed, cast or joined with each other.
        let allows_int8_activations = matches!(&value, Value::Computed(_, operands)
            if !operands.is_empty() && operands.iter().all(Self::allows_int8_activations));
        let recipe_keys = Default::default();
        Self(Arc::new(Definition { ty, depth, open, value, allows_int8_activations, recipe_keys }))
    }

    /// The same dequantised weight, whose products may round their other factor to 8 bits.
    pub fn allowing_int8_activations(&self) -> Self {
        let Value::Computed(task, operands) = &self.0.value else { return self.clone() };
        Self(Arc::new(Definition {
            ty: self.0.ty.clone(),
            value: Value::Computed(Arc::clone(task), operands.clone()),
            allows_int8_activations: true,
            recipe_keys: Default::default(),
            ..*self.0
        }))
    }

    pub fn allows_int8_activations(&self) -> bool {
        self.0.allows_int8_activations
    }

    /// The first output of `task` on `operands`.
    pub fn computed(task: Arc<Task>, operands: Vec<Self>) -> Result<Self> {
        let ty = task.output_type(0).clone();
        let depth = 1 + operands.iter().map(|operand| operand.0.depth).max().unwrap_or(0);
        let is_small = fixed_shape(&ty.shape).is_ok() && ty.elements().is_at_most(SMALL);
        let constant = Self::new(ty, depth, Value::Computed(task, operands));
        match constant.0.open {
            None if (is_small && depth == 1) || depth > MAX_DEPTH => Ok(constant.tensor()?.into()),
            None => Ok(constant),
            Some(open) if depth > MAX_OPEN_DEPTH => Err(Question::Value(open).into()),
            Some(_) if is_small => constant.simplified(),
            Some(_) => Ok(constant),
        }
    }

    /// The same as a list of numbers, if that needs no assumption. Otherwise the question is asked
    /// again by whatever needs the values.
    fn simplified(self) -> Result<Self> {
        let numbers = match symbolic::elements(&self, symbolic::Weights::Unread)
            .collect::<Result<Vec<_>>>()
        {
            Err(Error::Undecided { .. }) => return Ok(self),
            numbers => numbers?,
        };
        if let Ok(scalars) = numbers.iter().map(Number::known).collect::<Result<Vec<_>, _>>() {
            return Ok(Self::from_scalars(self.ty(), scalars));
        }
        let sizes = numbers.iter().map(Number::whole).collect::<Result<_, _>>();
        Ok(sizes.map(|sizes| Self::from_sizes(self.ty(), sizes)).unwrap_or(self))
    }

    /// A tensor of `ty`, whose shape is fixed and whose element type must hold the `sizes`.
    pub fn from_sizes(ty: &TensorType, sizes: Vec<Size>) -> Self {
        if sizes.iter().any(|size| size.is_open()) {
            return Self::new(ty.clone(), 0, Value::Sizes(sizes));
        }
        Self::from_scalars(ty, sizes.iter().map(|size| Scalar::Int(size.at(&[]))))
    }

    /// A weight that stays in its file until it is needed.
    pub fn deferred(ty: TensorType, source: impl Source + 'static) -> Self {
        Self::new(ty, 0, Value::Deferred(Box::new(source)))
    }

    /// The result of `derive` on `from`. A recipe's key knows the function only by its type, so it
    /// cannot be a pointer or a closure that captures anything.
    pub fn derived<F: Derive>(ty: TensorType, from: Self, derive: F) -> Self {
        const { assert!(size_of::<F>() == 0, "the function's type must identify it") };
        let (depth, function) = (from.0.depth + 1, TypeId::of::<F>());
        Self::new(ty, depth, Value::Derived { derive: Box::new(derive), function, from })
    }

    /// A tensor of `ty` whose elements are `values`, which must fill it.
    pub fn from_scalars(ty: &TensorType, values: impl IntoIterator<Item = Scalar>) -> Self {
        let mut bytes = vec![0; ty.bytes().get()];
        for (position, value) in values.into_iter().take(ty.elements().get()).enumerate() {
            value.write(&mut bytes, position, ty.dtype);
        }
        Tensor::from_bytes(ty.dtype, &ty.fixed_shape(), bytes)
            .expect("the bytes fill the shape")
            .into()
    }

    pub fn ty(&self) -> &TensorType {
        &self.0.ty
    }

    pub fn is_open(&self) -> bool {
        self.0.open.is_some()
    }

    /// Its elements when the open dimensions have the values `dims`.
    pub fn tensor_at(&self, dims: &[i64]) -> Result<Tensor> {
        if !self.is_open() {
            return self.tensor();
        }
        let (task, operands) = self.flatten(&|_| true);
        fold(task.at(dims), &operands.iter().map(Self::tensor).collect::<Result<Vec<_>>>()?)
    }

    /// Its elements. It must not be open.
    pub fn tensor(&self) -> Result<Tensor> {
        match &self.0.value {
            Value::Stored(tensor) => Ok(tensor.clone()),
            Value::Deferred(source) => source.read(self.ty()),
            Value::Computed(..) if !self.is_open() => {
                let (task, operands) = self.flatten(&|_| true);
                fold(task, &operands.iter().map(Self::tensor).collect::<Result<Vec<_>>>()?)
            }
            Value::Computed(..) | Value::Sizes(_) => {
                Err(Error::bug("constant", "an open constant is needed at compile time"))
            }
            Value::Derived { derive, from, .. } => {
                let (ty, bytes) = (self.ty(), derive(&from.tensor()?, self.ty()));
                Tensor::from_bytes(ty.dtype, &ty.fixed_shape(), bytes)
                    .map_err(|error| Error::bug("a weight", error))
            }
        }
    }

    /// The last step of computing it, if it is computed by a task.
    pub fn definition(&self) -> Option<&Task> {
        if let Value::Computed(task, _) = &self.0.value { Some(task) } else { None }
    }

    /// Its elements, for a use that cannot take open sizes.
    pub fn scalars(&self) -> Result<Vec<Scalar>> {
        if self.is_open() {
            return self.numbers()?.iter().map(|number| Ok(number.known()?)).collect();
        }
        let tensor = self.tensor()?;
        let read = |position| Scalar::read(tensor.bytes(), position, tensor.dtype());
        Ok((0..self.ty().elements().get()).map(read).collect())
    }

    /// Its elements as sizes. A fraction that is fixed is truncated.
    pub fn sizes(&self) -> Result<Vec<Size>> {
        self.numbers()?.iter().map(|number| Ok(number.size()?)).collect()
    }

    /// The same, with a gap for each element that no formula can give.
    pub fn formulas(&self) -> Result<Vec<Option<Size>>> {
        if !self.is_open() {
            return Ok(self.sizes()?.into_iter().map(Some).collect());
        }
        fixed_shape(&self.ty().shape)?;
        let formula = |number: Result<Number>| match number.and_then(|it| Ok(it.size()?)) {
            Err(Error::Undecided { question: Question::Value(_), .. }) => Ok(None),
            size => size.map(Some),
        };
        symbolic::elements(self, symbolic::Weights::Read).map(formula).collect()
    }

    /// Its elements, if it is an open list whose formulas are at hand.
    pub fn as_sizes(&self) -> Option<&Vec<Size>> {
        if let Value::Sizes(sizes) = &self.0.value { Some(sizes) } else { None }
    }

    fn numbers(&self) -> Result<Vec<Number>> {
        if !self.is_open() {
            return Ok(self.scalars()?.into_iter().map(Number::Known).collect());
        }
        fixed_shape(&self.ty().shape)?;
        symbolic::elements(self, symbolic::Weights::Read).collect()
    }

    /// Its value, if it has one element and is not open.
    pub fn scalar(&self) -> Option<Scalar> {
        if self.ty().elements() == 1 && !self.is_open() { self.scalars().ok()?.pop() } else { None }
    }

    /// The number that all its elements are, if that can be told. It reads them all, unless it is open.
    pub fn uniform(&self) -> Option<Scalar> {
        match &self.0.value {
            _ if !self.is_open() => {
                let all = self.scalars().ok()?;
                all.first().copied().filter(|first| all.iter().all(|it| it == first))
            }
            Value::Computed(task, operands) => {
                let is_copy = |it: &Expr| it.as_load().is_some_and(|load| load.guards.is_empty());
                let [only] = &operands[..] else { return None };
                task.tensors.iter().flat_map(|it| &it.body).all(is_copy).then(|| only.uniform())?
            }
            _ => None,
        }
    }

    /// Its value, if it is a single number or a small table of integers, such as a shape.
    fn literal(&self) -> Option<&Tensor> {
        let limit = if self.ty().dtype.is_float() { 1 } else { SMALL };
        match &self.0.value {
            Value::Stored(tensor) if self.ty().elements().is_at_most(limit) => Some(tensor),
            _ => None,
        }
    }
}

impl From<Tensor> for Constant {
    fn from(tensor: Tensor) -> Self {
        let ty = TensorType::new(tensor.dtype(), tensor.shape());
        Self::new(ty, 0, Value::Stored(tensor))
    }
}

/// Two weights that happen to hold the same numbers stay two weights, so that symbols do not
/// depend on training. Only literals are compared by value.
impl PartialEq for Constant {
    fn eq(&self, other: &Self) -> bool {
        if let (Value::Sizes(a), Value::Sizes(b)) = (&self.0.value, &other.0.value) {
            return a == b && self.ty() == other.ty();
        }
        Arc::ptr_eq(&self.0, &other.0) || self.literal().is_some_and(|a| Some(a) == other.literal())
    }
}

impl Eq for Constant {}

impl Hash for Constant {
    fn hash<H: Hasher>(&self, state: &mut H) {
        match (self.literal(), &self.0.value) {
            (Some(tensor), _) => tensor.bytes().hash(state),
            (_, Value::Sizes(sizes)) => sizes.hash(state),
            _ => Arc::as_ptr(&self.0).hash(state),
        }
    }
}
