//! Runs and traces kernym artifacts on the CPU and on CUDA.

mod dtype;
mod element;
pub mod manifest;
mod tensor;

pub use dtype::DType;
pub use element::Element;
pub use tensor::{SizeMismatch, Tensor};
