//! What a template is asked to compute, and how a target lists its templates.

use kernym_format::DType;
use kernym_format::manifest::Schedule;

use super::body::Template;
use super::choice::Chooser;
use super::problem::Problem;
use super::tensors::Tensors;
use crate::device::Device;
use crate::dsl::{Expr, Index, Ordered, Task, TensorId, Var, VarSet};
use crate::options::Options;
use crate::schedule::storage;
use crate::schedule::structure::space::Assignment;
use crate::schedule::structure::{Declined, Formula, Product};
use crate::size::Size;

pub(crate) type Built = Result<Box<dyn Template>, Declined>;

/// A line in a target's list of templates.
pub(crate) struct Entry {
    pub build: fn(&mut Request) -> Built,
    /// Whether `--schedule generic` uses it too.
    pub is_basic: bool,
}

impl Entry {
    pub const fn basic(build: fn(&mut Request) -> Built) -> Self {
        Self { build, is_basic: true }
    }

    pub const fn tuned(build: fn(&mut Request) -> Built) -> Self {
        Self { build, is_basic: false }
    }
}

/// How a node may be stored.
#[derive(Clone, Copy)]
pub(crate) struct Output {
    pub dtype: DType,
    /// The type if a product or attention writes it, which `--precision` may make narrower.
    pub product_dtype: DType,
    /// Whether it must be row-major, as a model's output is.
    pub is_row_major: bool,
    /// Whether it is a scatter whose buffer already holds its base.
    pub is_in_place: bool,
}

/// How a template has chosen to store its node.
pub(crate) struct Layout {
    pub dtype: DType,
    /// The axes from the outermost in, or `None` for row-major.
    pub order: Option<Vec<usize>>,
    pub is_product: bool,
}

/// Asks a template for a kernel that writes one node of a task.
pub(crate) struct Request<'a, 'c> {
    pub task: &'a Task,
    pub node: TensorId,
    /// A scan, a scatter or a sort has no formula.
    pub formula: Option<&'a Formula>,
    pub options: Options,
    pub device: Device,
    pub output: Output,
    pub tensors: &'a mut Tensors,
    pub chooser: &'a mut Chooser<'c>,
    /// The node is stored row-major unless the template asks for its result in another order.
    pub layout: Option<Layout>,
    /// What the template left out although it applied, as sentences for `explain`.
    pub remarks: Vec<String>,
}

impl<'a> Request<'a, '_> {
    pub fn formula(&self) -> Result<&'a Formula, Declined> {
        self.formula.ok_or(Declined::NoMatch)
    }

    pub fn ordered(&self) -> Option<&'a Ordered> {
        self.task.ordered(self.node).filter(|_| self.formula.is_none())
    }

    pub fn shape(&self) -> &'a [Size] {
        &self.task.tensor(self.node).ty.shape
    }

    pub fn is_tuned(&self) -> bool {
        self.options.schedule == Schedule::Tuned
    }

    pub fn choose<P: Problem>(&mut self, problem: P) -> P::Candidate {
        self.chooser.choose(problem, self.device)
    }

    /// The product in `formula`. A convolution takes its columns from its filters even if they are
    /// not constant. Its result then has its channels last, where the next one can read it in place.
    pub fn product(&self, formula: &Formula) -> Result<Product, Declined> {
        let is_constant = |expr: &Expr| self.tensors.is_constant(expr);
        let shape = Product::find(formula, &is_constant)?;
        let has_pixels_as_columns = shape.column_axes.len() > 1 && shape.row_digits.len() == 1;
        if !has_pixels_as_columns || is_constant(&shape.right) || self.output.is_row_major {
            return Ok(shape);
        }
        let pixels = VarSet::of(&shape.column_axes);
        Ok(Product::find(formula, &|factor| !factor.free().intersects(pixels)).unwrap_or(shape))
    }

    /// The type that a product of `factors` rounds them to.
    pub fn operand_type(&self, factors: &[&Expr]) -> DType {
        let stored = |factor: &&Expr| {
            factor.as_load().map_or(DType::F32, |load| self.tensors.get(load.tensor).dtype)
        };
        storage::operand_type(
            self.options.precision,
            &factors.iter().map(stored).collect::<Vec<_>>(),
        )
    }

    /// Stores the node with the axes `innermost` last, if its order is free, and gives the
    /// assignment of `formula` to it.
    pub fn result(&mut self, formula: &Formula, innermost: &[Var]) -> Assignment {
        Assignment { place: self.place(formula, innermost, false), value: formula.value.clone() }
    }

    /// The same for a product or attention. `axes` gives the formula's axes in the template's own
    /// variables, and `epilogue` is applied to the template's sum.
    pub fn product_result(
        &mut self,
        formula: &Formula,
        innermost: &[Var],
        axes: &[(Var, Index)],
        epilogue: &Expr,
    ) -> Assignment {
        let place = self.place(formula, innermost, true).substitute(axes);
        Assignment { place, value: epilogue.clone() }
    }

    fn place(&mut self, formula: &Formula, innermost: &[Var], is_product: bool) -> Expr {
        let outer = formula.axes.iter().filter(|axis| !innermost.contains(axis));
        let order = outer.chain(innermost).map(|axis| usize::from(axis.id));
        let order: Option<Vec<_>> = (!self.output.is_row_major).then(|| order.collect());
        let dtype = if is_product { self.output.product_dtype } else { self.output.dtype };
        let axes: Vec<Index> = formula.axes.iter().map(|&axis| axis.into()).collect();
        let offset = Index::strided(&axes, &storage::strides(self.shape(), order.as_deref()));
        self.layout = Some(Layout { dtype, order, is_product });
        let line = self.task.tensor(self.node).body.as_ref().and_then(Expr::line);
        Expr::load(self.node, dtype, vec![offset], Vec::new()).or_line(line)
    }
}
