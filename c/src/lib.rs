//! `libkernym`: the runtime's C interface. `scripts/header` turns these items and their comments
//! into `include/kernym.h`.
//!
//! This crate must never depend on the compiler or on LLVM.
//!
//! # Safety
//!
//! Every function has the same contract: a pointer is null, or else is valid for its type, and for
//! its count if it has one. An object must have come from this library and not have been freed.

#![allow(non_camel_case_types, reason = "these are the names that C sees")]
#![allow(clippy::missing_safety_doc, reason = "the contract above covers every function")]

mod cache;
mod call;
mod model;
mod monitor;
mod pointer;
mod session;
mod status;
mod tensor;

use std::ffi::c_char;

/// The version of the library that is loaded, such as "0.1.0".
#[unsafe(no_mangle)]
pub extern "C" fn kernym_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}
