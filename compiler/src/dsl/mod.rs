//! The compute DSL. It says what a task computes, and leaves how to the schedule.
//!
//! A [`Task`] has inputs and named compute nodes. Each node gives one element of a tensor as an
//! [`Expr`] of its [`Index`]es, or is a scan, a scatter or a sort of such elements. Every operator
//! is defined this way, so [`Task::evaluate`] is the reference for all of them.
//!
//! Arithmetic on `f16` and `bf16` tensors is done in `f32` and rounded when a node is stored. There is
//! none on the [narrow](kernym_format::DType::is_narrow) types, which must be cast first.

mod builder;
mod expr;
mod inline;
mod interpret;
mod scalar;
mod specialise;
mod task;
mod tensor;
mod text;
mod var;

pub use builder::{Extent, TaskBuilder, TensorRef};
pub(crate) use expr::{Atom, Guard, Kind, Line, Load, Ordered, Reduce, STEP, Scan, Scatter, Sort};
pub use expr::{Expr, Index, Order};
pub use scalar::Reduction;
pub(crate) use scalar::{BinaryOp, Scalar, UnaryOp, compute_type};
pub use task::Task;
pub(crate) use task::TaskTensor;
pub(crate) use tensor::{MAX_ELEMENTS, MAX_RANK, TensorId, TensorType};
pub(crate) use var::{Var, VarSet};
