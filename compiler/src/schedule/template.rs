//! A kernel's body: a template with its parameters. Equal bodies are compiled once.

use std::fmt;

use kernym_runtime::DType;
use kernym_runtime::manifest::Launch;

use super::emit::Emitter;
use super::inline::Formula;
use super::map::Map;
use super::ordered::OrderedTemplate;
use super::rows::Rows;
use super::space::Assignment;
use super::structure::Structure;
use super::task::Tensors;
use super::{cpu, cuda};
use crate::dsl::{Expr, TensorId};
use crate::error::Result;
use crate::kir::{self, Builder, Function};
use crate::target::Target;

#[derive(Debug, PartialEq, Eq, Hash)]
pub(super) enum Template {
    Map(Map),
    Rows(Rows),
    Ordered(OrderedTemplate),
    CpuProduct(cpu::Product),
    CpuAttention(cpu::Attention),
    CudaProduct(cuda::Product),
    CudaAttention(cuda::Attention),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Operand {
    pub tensor: TensorId,
    pub dtype: DType,
    pub elements: usize,
}

#[derive(Debug, PartialEq, Eq, Hash)]
pub(crate) struct Body {
    pub(super) template: Template,
    /// The tensor behind each argument; the last is written.
    pub(super) operands: Vec<Operand>,
}

impl Template {
    pub fn new(
        formula: &Formula,
        place: Expr,
        structure: Option<Structure>,
        target: Target,
        tensors: &mut Tensors,
    ) -> Result<Self> {
        let whole = Assignment { place, value: formula.value.clone() };
        let result = |axes: &[_], epilogue: &Expr| Assignment {
            place: whole.place.substitute(axes),
            value: epilogue.clone(),
        };
        Ok(match (structure, target) {
            (None, _) => Self::Map(Map::generic(formula, &whole)),
            (Some(Structure::Rows), _) => match Rows::new(formula, &whole, target) {
                Some(rows) => Self::Rows(rows),
                None => Self::Map(Map::new(formula, &whole, target, tensors)?),
            },
            (Some(Structure::Product(p)), Target::Cpu(isa)) => {
                Self::CpuProduct(cpu::Product::new(result(&p.axes, &p.epilogue), p, isa, tensors)?)
            }
            (Some(Structure::Product(p)), Target::Cuda(arch)) => Self::CudaProduct(
                cuda::Product::new(result(&p.axes, &p.epilogue), p, arch, tensors)?,
            ),
            (Some(Structure::Attention(a)), Target::Cpu(isa)) => {
                Self::CpuAttention(cpu::Attention::new(result(&a.axes, &a.epilogue), a, isa))
            }
            (Some(Structure::Attention(a)), Target::Cuda(arch)) => Self::CudaAttention(
                cuda::Attention::new(result(&a.axes, &a.epilogue), a, arch, tensors),
            ),
        })
    }

    pub fn reads(&self) -> Vec<TensorId> {
        self.emitter().reads()
    }

    fn emitter(&self) -> &dyn Emit {
        match self {
            Self::Map(template) => template,
            Self::Rows(template) => template,
            Self::Ordered(template) => template,
            Self::CpuProduct(template) => template,
            Self::CpuAttention(template) => template,
            Self::CudaProduct(template) => template,
            Self::CudaAttention(template) => template,
        }
    }
}

/// What every template does. Its text says which it is and with what parameters.
pub(super) trait Emit: fmt::Display {
    /// The tensors that it reads, in a fixed order.
    fn reads(&self) -> Vec<TensorId>;

    /// Writes the kernel, and says how to launch it.
    fn emit<'b>(&self, kernel: &'b Emitter<'b>) -> Launch;
}

pub(super) fn tensors_of<'a>(exprs: impl IntoIterator<Item = &'a Expr>) -> Vec<TensorId> {
    exprs.into_iter().flat_map(Expr::loads).map(|load| load.tensor).collect()
}

impl Body {
    /// Gives the kernel IR, and the message of each fault that it can raise.
    pub fn lower(&self, target: Target) -> Result<(Function, Vec<String>)> {
        let builder = Builder::new(target.dialect());
        let kernel = Emitter::new(&builder, &self.operands);
        let launch = self.template.emitter().emit(&kernel);
        let function = builder.finish(self.operands.len() + 1, launch);
        kir::verify(&function)?;
        Ok((function, kernel.faults()))
    }
}

impl fmt::Display for Body {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.template.emitter().fmt(f)
    }
}
