//! Scans, scatters and sorts: the nodes whose elements cannot be computed one by one.
//!
//! The body of such a node is a single [`Kind::Ordered`], and is never part of a larger expression.
//!
//! The step of a scan is made of ordinary nodes, which come just before the scan in the task's
//! list. The first of them is an [`Ordered::Previous`]. Only the nodes of a step may use the
//! variable [`STEP`].

use std::ops::Range;

use kernym_format::DType;

use super::{Expr, Index, Kind};
use crate::dsl::{Reduction, TensorId, TensorType, Var};
use crate::size::Size;

/// The id of the variable that holds a scan's position along its axis.
pub(crate) const STEP: u8 = 126;

/// The direction of a sort's keys, or of a scan's steps.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Order {
    /// From the least to the greatest.
    Ascending,
    /// From the greatest to the least.
    Descending,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Ordered {
    /// The state at the start of a step. The expression gives the state before the first step.
    Previous(Expr),
    Scan(Scan),
    Scatter(Scatter),
    Sort(Sort),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Scan {
    pub axis: usize,
    pub order: Order,
    /// How many nodes its step has.
    pub nodes: usize,
    /// An element of the state after the step, in terms of the state's axes.
    pub next: Expr,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Scatter {
    pub base: Expr,
    /// How an update is combined with the old element. With `None`, it replaces the element.
    pub combine: Option<Reduction>,
    /// The shape of the updates. `target` and `update` are written in terms of its axes.
    pub extents: Vec<Size>,
    /// For each axis of the node, an index that is in range.
    pub target: Vec<Expr>,
    pub update: Expr,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Sort {
    pub axis: usize,
    pub order: Order,
    /// Whether NaN comes before every number, and not after.
    pub nan_first: bool,
    /// How many keys a row has. The node may be shorter, and then holds only the first ranks.
    pub length: Size,
    pub key: Expr,
}

impl Ordered {
    pub fn operands(&self) -> Vec<&Expr> {
        match self {
            Self::Previous(only)
            | Self::Scan(Scan { next: only, .. })
            | Self::Sort(Sort { key: only, .. }) => vec![only],
            Self::Scatter(Scatter { base, target, update, .. }) => {
                [base, update].into_iter().chain(target).collect()
            }
        }
    }

    /// For each operand, the variables that it may use. `ty` is the type of the node.
    pub(in crate::dsl) fn scopes(&self, ty: &TensorType) -> Vec<Vec<Var>> {
        match self {
            Self::Previous(_) => vec![ty.axes()],
            Self::Sort(sort) => vec![Var::sequence(0, &sort.key_shape(ty))],
            Self::Scan(scan) => vec![Var::sequence(0, &scan.state_shape(ty))],
            Self::Scatter(scatter) => {
                [vec![ty.axes()], vec![scatter.axes(); 1 + scatter.target.len()]].concat()
            }
        }
    }

    pub(super) fn map(
        &self,
        operand: &mut dyn FnMut(&Expr) -> Expr,
        size: &dyn Fn(Size) -> Size,
    ) -> Self {
        match self {
            Self::Previous(initial) => Self::Previous(operand(initial)),
            Self::Scan(scan) => Self::Scan(Scan { next: operand(&scan.next), ..*scan }),
            Self::Sort(sort) => {
                Self::Sort(Sort { key: operand(&sort.key), length: size(sort.length), ..*sort })
            }
            Self::Scatter(scatter) => Self::Scatter(Scatter {
                base: operand(&scatter.base),
                update: operand(&scatter.update),
                target: scatter.target.iter().map(operand).collect(),
                extents: scatter.extents.iter().map(|&extent| size(extent)).collect(),
                combine: scatter.combine,
            }),
        }
    }
}

impl From<Ordered> for Expr {
    fn from(ordered: Ordered) -> Self {
        let dtype = match &ordered {
            Ordered::Sort(_) => DType::I64,
            other => other.operands()[0].dtype(),
        };
        Self::new(Kind::Ordered(Box::new(ordered)), dtype)
    }
}

impl Scan {
    pub fn state_shape(&self, ty: &TensorType) -> Vec<Size> {
        [&ty.shape[..self.axis], &ty.shape[self.axis + 1..]].concat()
    }

    pub fn step(&self, ty: &TensorType) -> Var {
        Var::new(STEP, ty.shape[self.axis])
    }

    /// The positions in the task of the nodes of its step. `id` is the scan's own node.
    pub fn step_nodes(&self, id: TensorId) -> Range<usize> {
        id.0 - self.nodes..id.0
    }
}

impl Sort {
    pub fn key_shape(&self, ty: &TensorType) -> Vec<Size> {
        [&ty.shape[..self.axis], &[self.length], &ty.shape[self.axis + 1..]].concat()
    }
}

impl Scatter {
    pub fn axes(&self) -> Vec<Var> {
        Var::sequence(0, &self.extents)
    }
}

impl Expr {
    /// The inverse of [`Expr::from`] on an [`Index`].
    pub(crate) fn to_index(&self) -> Index {
        match self.kind() {
            Kind::Index(index) => index.clone(),
            Kind::Const(value) => value.int().into(),
            _ => unreachable!("{self} is not an index"),
        }
    }
}
