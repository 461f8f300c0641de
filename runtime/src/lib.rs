//! Runs and traces kernym artifacts on the CPU and on CUDA.

mod dtype;
pub mod manifest;
mod tensor;

pub use dtype::DType;
pub use tensor::{SizeMismatch, Tensor};
