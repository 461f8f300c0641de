//! The graph's operators, each defined once, in the compute DSL.
//!
//! An operator has a variant of its own only if a rewrite looks for it or makes it. Any other is
//! a [`Defined`], which holds its task, its word in symbols, its class and its cost.
//!
//! Passes decide by an operator's variant, [`class`](Op::class) and [`cost`](Op::cost). Its word
//! only spells it, in symbols and in rewrite patterns.

pub(crate) mod activation;
mod attention;
mod class;
pub(crate) mod contraction;
pub(crate) mod cumulative;
pub(crate) mod determinant;
mod elementwise;
pub(crate) mod gather;
pub(crate) mod gguf;
mod layout;
pub(crate) mod linear_attention;
pub(crate) mod math;
pub(crate) mod narrow;
pub(crate) mod nonzero;
mod norm;
pub(crate) mod packing;
pub(crate) mod pad;
pub(crate) mod pool;
pub(crate) mod position;
mod product;
pub(crate) mod quantize;
pub(crate) mod random;
pub(crate) mod recurrent;
mod reduce;
pub(crate) mod resize;
pub(crate) mod roi_align;
pub(crate) mod sample;
pub(crate) mod scatter;
pub(crate) mod signal;
pub(crate) mod special;
pub(crate) mod statistics;
pub(crate) mod suppression;
mod window;

use std::fmt;
use std::sync::Arc;

pub(crate) use attention::{Attention, ZeroedRows};
pub(crate) use class::Class;
pub(crate) use elementwise::{Function, broadcast};
pub(crate) use layout::SliceAxis;
pub(crate) use reduce::{Reduce, ReduceKind, Reduced};
pub(crate) use window::{Window, WindowAxis};

use crate::constant::Constant;
use crate::dsl::{BinaryOp, Scalar, Task, TaskBuilder, TensorRef, TensorType};
use crate::error::{Error, Result, refuse};
use crate::size::Size;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Op {
    Input(usize),
    Constant(Constant),
    /// A tensor that a [step](crate::graph::Step) assigns.
    Variable(usize),
    /// Broadcasts its operands, as NumPy does.
    Elementwise(Function),
    Reshape(Vec<Size>),
    /// Axis `i` of the result is axis `permutation[i]` of the operand.
    Transpose(Vec<usize>),
    /// Broadcasts the operand and this shape together.
    Expand(Vec<Size>),
    /// One entry for every axis.
    Slice(Vec<SliceAxis>),
    Concat(usize),
    /// NumPy's `matmul`.
    MatMul,
    /// Takes `[batch, channels, ..]`, weights `[filters, channels / groups, ..]` and maybe a bias.
    Conv {
        window: Window,
        groups: usize,
    },
    Reduce(Reduce),
    /// Normalises over these axes together.
    Softmax(Vec<usize>),
    /// Takes the tensor, then maybe a scale, then maybe a bias.
    LayerNorm {
        axes: Vec<usize>,
        epsilon: Scalar,
    },
    /// Takes the tensor, then maybe a scale.
    RmsNorm {
        axes: Vec<usize>,
        epsilon: Scalar,
    },
    /// Takes the tensor, and the scale, bias, mean and variance of each channel along axis 1.
    BatchNorm {
        epsilon: Scalar,
    },
    Attention(Attention),
    /// A cache of this many positions. Takes the new entries, where each sequence ends, and maybe
    /// the past.
    Append(Size),
    /// Takes a cache, its new entries, and maybe where each sequence's start along `axis`.
    UpdateCache {
        axis: usize,
        circular: bool,
    },
    Defined(Defined),
    /// A user's task, whose kernels are named for its nodes. Its value is the first output.
    Call(Arc<Task>),
    /// A later output of the call that is its operand.
    Result(usize),
}

/// An operator with one output that no rewrite needs to look into.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Defined {
    class: Class,
    cost: u64,
    is_attention: bool,
    /// Whether it is computed in every run, even from constants.
    varies: bool,
    /// The task's name is the operator's word.
    task: Arc<Task>,
}

impl Op {
    /// An operator whose `body` builds its result from operands of the given types.
    pub fn defined(
        word: &str,
        class: Class,
        operands: &[&TensorType],
        body: impl FnOnce(&mut TaskBuilder, &[TensorRef]) -> Result<TensorRef>,
    ) -> Result<Self> {
        let task = build_task(word, operands, body)?;
        Ok(Self::Defined(Defined {
            class,
            cost: class.cost(),
            is_attention: false,
            varies: false,
            task,
        }))
    }

    /// An operator with this one's word, class and cost, but with `body` as its definition.
    ///
    /// A rewrite uses it to build more work into an operator, such as a batch norm into a
    /// convolution.
    pub fn redefined(
        &self,
        operands: &[&TensorType],
        body: impl FnOnce(&mut TaskBuilder, &[TensorRef]) -> Result<TensorRef>,
    ) -> Result<Self> {
        let task = build_task(&self.word(), operands, body)?;
        let (class, cost, is_attention) = (self.class(), self.cost(), self.is_attention());
        Ok(Self::Defined(Defined { class, cost, is_attention, varies: self.varies(), task }))
    }

    /// The same defined operator, which is never folded into a constant.
    pub fn in_every_run(self) -> Self {
        let Self::Defined(defined) = self else { unreachable!("only a defined operator can vary") };
        Self::Defined(Defined { varies: true, ..defined })
    }

    /// Whether it has no value at compile time, even if its operands have.
    pub fn varies(&self) -> bool {
        matches!(self, Self::Variable(_) | Self::Defined(Defined { varies: true, .. }))
    }

    pub fn is_leaf(&self) -> bool {
        self.class() == Class::Leaf
    }

    pub fn binary(op: BinaryOp) -> Self {
        Self::Elementwise(Function::Binary(op))
    }

    /// The task that computes it from operands of these types. Refuses types that do not suit it.
    pub fn define(&self, operands: &[&TensorType]) -> Result<Arc<Task>> {
        let (Self::Defined(Defined { task, .. }) | Self::Call(task)) = self else {
            return build_task(&self.word(), operands, |task, operands| self.build(task, operands));
        };
        let expected: Vec<_> = task.inputs().map(|input| &task.tensor(input).ty).collect();
        if expected != operands {
            let list = |types: &[&TensorType]| {
                types.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ")
            };
            refuse!("`{}` takes ({}), not ({})", task.name(), list(&expected), list(operands));
        }
        Ok(task.clone())
    }

    /// Its result on constants.
    pub fn compute(&self, operands: Vec<Constant>) -> Result<Constant> {
        let task = self.define(&operands.iter().map(Constant::ty).collect::<Vec<_>>())?;
        Constant::computed(task, operands)
    }

    /// Adds its nodes to `task`, so that one operator can be defined by others.
    pub fn build(&self, task: &mut TaskBuilder, operands: &[TensorRef]) -> Result<TensorRef> {
        match (self, operands) {
            (Self::Elementwise(function), _) => elementwise::apply(task, *function, operands),
            (Self::Reshape(shape), [x]) => layout::reshape(task, x, shape),
            (Self::Transpose(permutation), [x]) => layout::transpose(task, x, permutation),
            (Self::Expand(shape), [x]) => layout::expand(task, x, shape),
            (Self::Slice(axes), [x]) => layout::slice(task, x, axes),
            (Self::Concat(axis), [_, ..]) => layout::concat(task, operands, *axis),
            (Self::MatMul, [a, b]) => product::matmul(task, a, b),
            (Self::Conv { window, groups }, [x, weights, bias @ ..]) if bias.len() <= 1 => {
                product::conv(task, x, weights, bias.first(), window, *groups)
            }
            (Self::Reduce(reduction), [x]) => reduction.build(task, x),
            (Self::Softmax(axes), [x]) => norm::softmax(task, x, axes).map(|[_, result]| result),
            (Self::LayerNorm { axes, epsilon }, [x, affine @ ..]) if affine.len() <= 2 => {
                norm::layer_norm(task, x, affine, axes, epsilon.float())
            }
            (Self::RmsNorm { axes, epsilon }, [x, scale @ ..]) if scale.len() <= 1 => {
                norm::rms_norm(task, x, scale, axes, epsilon.float())
            }
            (Self::BatchNorm { epsilon }, [x, statistics @ ..]) if statistics.len() == 4 => {
                norm::batch_norm(task, x, statistics, epsilon.float())
            }
            (Self::Attention(attention), [query, keys, values, mask @ ..]) if mask.len() <= 1 => {
                attention.build(task, [query, keys, values], None, mask.first())
            }
            (Self::Append(capacity), [new, ends, past @ ..]) if past.len() <= 1 => {
                position::append(task, past.first(), new, ends, *capacity)
            }
            (&Self::UpdateCache { axis, circular }, [cache, new, starts @ ..])
                if starts.len() <= 1 =>
            {
                scatter::update_cache(task, [cache, new], starts.first(), axis, circular)
            }
            (Self::Defined(_) | Self::Call(_), _) => {
                let types: Vec<_> = operands.iter().map(|operand| &operand.ty).collect();
                Ok(task.call(&*self.define(&types)?, operands).swap_remove(0))
            }
            (Self::Input(_) | Self::Constant(_) | Self::Variable(_) | Self::Result(_), _) => {
                Err(Error::bug("ops", format!("`{self}` has no definition")))
            }
            _ => refuse!("`{}` cannot take {} operands", self.word(), operands.len()),
        }
    }

    pub fn class(&self) -> Class {
        match self {
            Self::Input(_) | Self::Constant(_) | Self::Variable(_) => Class::Leaf,
            Self::Reshape(_) | Self::Transpose(_) | Self::Expand(_) | Self::Slice(_) => Class::View,
            Self::Elementwise(_) | Self::BatchNorm { .. } => Class::Elementwise,
            Self::Concat(_) | Self::Append(_) | Self::UpdateCache { .. } => Class::Indexing,
            Self::Reduce(_) | Self::Softmax(_) | Self::LayerNorm { .. } | Self::RmsNorm { .. } => {
                Class::Reduction
            }
            Self::MatMul | Self::Conv { .. } | Self::Attention(_) => Class::Product,
            Self::Defined(defined) => defined.class,
            Self::Call(_) | Self::Result(_) => Class::Opaque,
        }
    }

    /// Whether its first three operands are attention's queries, keys and values.
    pub fn is_attention(&self) -> bool {
        matches!(self, Self::Attention(_) | Self::Defined(Defined { is_attention: true, .. }))
    }

    /// Its cost relative to other operators, by which rewriting chooses among equivalent graphs.
    pub fn cost(&self) -> u64 {
        match self {
            Self::Attention(_) => Attention::COST,
            Self::Defined(defined) => defined.cost,
            _ => self.class().cost(),
        }
    }

    /// Its word in symbols and in rewrite patterns.
    pub fn word(&self) -> String {
        match self {
            Self::Elementwise(function) => return function.word(),
            Self::Reduce(reduction) => reduction.kind.word(),
            Self::Defined(Defined { task, .. }) | Self::Call(task) => task.name(),
            Self::Input(_) => "input",
            Self::Constant(_) => "constant",
            Self::Variable(_) => "variable",
            Self::Reshape(_) => "reshape",
            Self::Transpose(_) => "transpose",
            Self::Expand(_) => "expand",
            Self::Slice(_) => "slice",
            Self::Concat(_) => "concat",
            Self::MatMul => "matmul",
            Self::Conv { .. } => "conv",
            Self::Softmax(_) => "softmax",
            Self::LayerNorm { .. } => "layer_norm",
            Self::RmsNorm { .. } => "rms_norm",
            Self::BatchNorm { .. } => "batch_norm",
            Self::Attention(_) => "attention",
            Self::Append(_) => "append",
            Self::UpdateCache { .. } => "scatter",
            Self::Result(_) => "result",
        }
        .into()
    }

    /// Whether a symbol leaves out its word, unless the task has no other operators. That is so
    /// for layout changes and casts.
    pub fn is_silent(&self) -> bool {
        self.class() == Class::View
            || matches!(
                self,
                Self::Concat(_) | Self::Elementwise(Function::Cast(_) | Function::Narrow(_))
            )
    }
}

fn build_task(
    word: &str,
    operands: &[&TensorType],
    body: impl FnOnce(&mut TaskBuilder, &[TensorRef]) -> Result<TensorRef>,
) -> Result<Arc<Task>> {
    let mut task = TaskBuilder::new(word);
    let inputs: Vec<_> = operands.iter().map(|ty| task.input("x", ty.dtype, &ty.shape)).collect();
    let output = body(&mut task, &inputs)?;
    Ok(Arc::new(task.finish_builtin(&[&output])?.with_wide_intermediates()))
}

impl fmt::Display for Op {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.word())?;
        match self {
            Self::Transpose(axes)
            | Self::Softmax(axes)
            | Self::LayerNorm { axes, .. }
            | Self::RmsNorm { axes, .. }
            | Self::Reduce(Reduce { axes, .. }) => write!(f, "{axes:?}"),
            Self::Concat(number) | Self::Result(number) | Self::Variable(number) => {
                write!(f, "[{number}]")
            }
            Self::UpdateCache { axis, circular } => write!(f, "[{axis}, circular: {circular}]"),
            Self::Slice(axes) => {
                write!(f, "{:?}", axes.iter().map(|a| a.start).collect::<Vec<_>>())
            }
            _ => Ok(()),
        }
    }
}
