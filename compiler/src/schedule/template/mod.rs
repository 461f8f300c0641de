//! What a template is, and the tools that it emits kernel IR with.
//!
//! A template is a loop nest with holes for a task's own expressions. It has two halves: a function
//! that takes a [`Request`] and picks the template's parameters or declines, and a value that
//! implements [`Template`] and emits the kernel. A target lists the functions as [`Entry`] values.

mod body;
mod choice;
mod either;
mod emitter;
pub(crate) mod launch;
mod problem;
mod request;
mod scope;
mod selection;
pub(crate) mod softmax;
mod tensors;

pub(crate) use body::{Body, Lowered, Template, tensors_of};
pub(crate) use choice::Chooser;
pub use choice::{Choices, Decision};
pub(crate) use either::Either;
pub(crate) use emitter::{Emitter, Operand, is_positive_when};
pub(crate) use problem::Problem;
pub(crate) use request::{Built, Entry, Layout, Output, Request};
pub(crate) use scope::Scope;
pub(crate) use selection::Selection;
pub(crate) use tensors::Tensors;
