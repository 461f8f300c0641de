//! A plugin execution provider for ONNX Runtime. The Python package's library exports it.
//!
//! ONNX Runtime offers each graph of a model, after its own basic optimisations. `graph` copies it,
//! `layers` names its nodes after the model's file, and `claim` cuts it into the parts that the
//! compiler accepts. Each `part` is written as a model of its own, and becomes a `program`.
//!
//! It is a thin client of [`kernym::Request`], and must never call Python.
//!
//! # Safety
//!
//! A function that ONNX Runtime calls relies on what `onnxruntime_ep_c_api.h` promises of its
//! arguments. Comments call that "the interface".

mod abi;
mod api;
mod cancel;
mod claim;
mod compute;
mod factory;
mod gpu;
mod graph;
mod layers;
mod options;
mod part;
mod program;
mod provider;
mod report;
mod stages;
mod tensor;

pub use api::NAME;
pub use program::set_tracer;
