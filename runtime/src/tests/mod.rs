//! Tests of the whole crate, on small artifacts written without the compiler.
//!
//! They live inside the crate, because some must tamper with what users cannot reach.

mod allocations;
mod artifact;
mod binding;
mod context;
mod cpu;
mod cuda;
mod cupti;
mod files;
mod fixture;
mod guests;
mod inputs;
mod numpy;
mod once;
mod plan;
mod pool;
mod process;
mod recorded;
mod sizes;
mod streams;
mod tools;
mod trace;
mod weights;
