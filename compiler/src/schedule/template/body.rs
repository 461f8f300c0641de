//! A kernel's body: a template with its parameters. Equal bodies are compiled once.

use std::any::Any;
use std::fmt;
use std::hash::{Hash, Hasher};

use super::emitter::{Emitter, Operand};
use super::launch::Launch;
use crate::device::Device;
use crate::dsl::{Expr, Line, TensorId};
use crate::error::{Result, refuse};
use crate::kir::{self, Builder, Function};
use crate::size::Size;

/// A template with all its parameters chosen. Its text names it and gives those parameters.
pub(crate) trait Template: fmt::Display + Key + Send + Sync {
    /// The tensors that it reads, in a fixed order.
    fn reads(&self) -> Vec<TensorId>;

    /// The expressions that it inlined for itself, because its request had no formula.
    fn values(&self) -> Vec<&Expr> {
        Vec::new()
    }

    /// How much global memory it needs for itself. It finds that under the workspace's tensor id.
    fn workspace_bytes(&self) -> Size {
        Size::ZERO
    }

    /// Whether it calls [`Emitter::await_inputs`] itself, after work that needs only weights.
    fn awaits_inputs_itself(&self) -> bool {
        false
    }

    /// For a product, a size that is not zero when it gains from starting long before its inputs are
    /// ready. The kernels since the previous product then let it.
    fn head_start(&self) -> Option<Size> {
        None
    }

    /// Whether it can be a part of another kernel. It then has no memory of its own and no barriers,
    /// and takes the blocks that [`for_each`](super::launch::for_each) gives teams of one thread.
    fn can_share_launch(&self) -> bool {
        false
    }

    /// Writes the kernel, and says how to launch it.
    fn emit<'b>(&self, kernel: &'b Emitter<'b>) -> Launch;
}

/// `Eq` and `Hash` for a trait object. A template only has to derive those two.
pub(crate) trait Key: Any {
    fn equals(&self, other: &dyn Any) -> bool;
    fn hash_into(&self, state: &mut dyn Hasher);
}

impl<T: Any + Eq + Hash> Key for T {
    fn equals(&self, other: &dyn Any) -> bool {
        other.downcast_ref() == Some(self)
    }

    fn hash_into(&self, mut state: &mut dyn Hasher) {
        self.hash(&mut state);
    }
}

pub(crate) struct Body {
    pub template: Box<dyn Template>,
    /// The tensor behind each argument. Those that are written come last.
    pub operands: Vec<Operand>,
    /// The program's line for the template's own loops, then the lines of its expressions.
    /// Expressions compare equal whatever their lines, so these tell apart bodies that differ only
    /// in their line tables.
    pub lines: Vec<Line>,
    /// The [`Template::head_start`] of the next product.
    pub next_head_start: Size,
}

/// A body in kernel IR.
pub(crate) struct Lowered {
    /// Its launch and its sizes are those of the example.
    pub function: Function,
    pub launch: Launch,
    /// The open sizes that it takes after its pointers.
    pub sizes: Vec<Size>,
    /// The message of each fault that it can raise.
    pub faults: Vec<String>,
}

impl Body {
    pub fn lower(&self, device: Device) -> Result<Lowered> {
        let builder = Builder::new(device);
        let _line = builder.on_line(self.lines.first().copied());
        let kernel = Emitter::new(&builder, &self.operands);
        kernel.give_head_start(self.next_head_start);
        if !self.template.awaits_inputs_itself() {
            kernel.await_inputs();
        }
        // A template may assume that it has something to write.
        let (has_work, mut launch) = (kernel.has_work(), None);
        builder.when(has_work, || launch = Some(self.template.emit(&kernel)));
        if has_work.known().is_none() && self.template.awaits_inputs_itself() {
            // The next kernel waits only for this one, so this one must not overtake the previous.
            builder.when(!has_work, || kernel.await_inputs());
        }
        let cluster = builder.directives.get().cluster.unwrap_or(1);
        let launch = launch.expect("the branch was written").at_least(cluster);
        let function = builder.finish(self.operands.len() + 1, launch.evaluate(Size::at_example));
        // Two sizes take the room of one pointer.
        let count = function.arguments + function.sizes.len().div_ceil(2);
        if count > device.max_arguments {
            refuse!(
                "a kernel would take {count} arguments, past a GPU's limit of {}",
                device.max_arguments
            );
        }
        kir::verify(&function, &device)?;
        Ok(Lowered { function, launch, sizes: builder.sizes(), faults: kernel.faults() })
    }
}

impl Lowered {
    /// The function for one launch, in which the open dimensions have these values.
    pub fn at(&self, dims: &[i64]) -> Function {
        let sizes = self.sizes.iter().map(|size| size.at(dims)).collect();
        Function {
            sizes,
            launch: self.launch.evaluate(|size| size.at(dims)),
            ..self.function.clone()
        }
    }
}

impl PartialEq for Body {
    fn eq(&self, other: &Self) -> bool {
        (&self.operands, &self.lines) == (&other.operands, &other.lines)
            && self.next_head_start == other.next_head_start
            && (*self.template).equals(&*other.template)
    }
}

impl Eq for Body {}

impl Hash for Body {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (*self.template).hash_into(state);
        (&self.operands, &self.lines, self.next_head_start).hash(state);
    }
}

impl fmt::Display for Body {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.template.fmt(f)
    }
}

pub(crate) fn tensors_of<'a>(exprs: impl IntoIterator<Item = &'a Expr>) -> Vec<TensorId> {
    exprs.into_iter().flat_map(Expr::loads).map(|load| load.tensor).collect()
}
