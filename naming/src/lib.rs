//! Legal, unique and stable kernel symbols that name their layer.
//!
//! A symbol is `<task>_compute_<node>`: the task says *where* in a model a kernel belongs, and the
//! node says *what* it computes. Describe each launch as a [`Site`], and [`assign()`] gives symbols
//! that are
//!
//! - **legal** in PTX, ELF and C, short enough for every profiler, and split back by [`Symbol`];
//! - **unique**, one for each site;
//! - **stable**: there is no global counter, so a site is renamed only by another that would
//!   otherwise have the same symbol;
//! - **readable when shortened**: a long name loses its middle and keeps its indices. A name gets a
//!   short hash of its original only if it is shortened, or if it is empty or collides once its
//!   illegal characters are removed.
//!
//! This crate depends on no other part of kernym, so that any compiler can use it:
//!
//! ```
//! use kernym_naming::{Site, Symbol, assign, common_layer};
//!
//! // What some compiler has left after fusion: the modules and operators of each kernel.
//! let fused = [
//!     (vec!["layer1.0.conv2"], vec!["Conv", "Add", "Relu"]),
//!     (vec!["blocks.3.attn.q", "blocks.3.attn.k", "blocks.3.attn.v"], vec!["MatMul"]),
//!     (vec!["blocks.3.LayerNorm"], vec!["LayerNorm"]),
//! ];
//! let mut sites: Vec<Site> =
//!     fused.iter().map(|(modules, ops)| Site::new(common_layer(modules), ops.join("_"))).collect();
//! // Its scheduler splits the product in two launches.
//! sites[1].helpers.push("splitk".into());
//!
//! let names = assign(&sites);
//! assert_eq!(names[0].symbol, "layer1_0_conv2_compute_conv_add_relu");
//! assert_eq!(names[1].symbol, "blocks_3_attn_compute_matmul");
//! assert_eq!(names[1].helpers[0], "blocks_3_attn_compute_matmul_splitk");
//!
//! // Later, from a profiler's row:
//! let row = Symbol::parse("blocks_3_layernorm_compute_layernorm")?;
//! assert_eq!(row, names[2].symbol);
//! assert_eq!((row.task(), row.node()), ("blocks_3_layernorm", "layernorm"));
//! # Ok::<(), kernym_naming::IllegalSymbol>(())
//! ```

mod assign;
mod layer;
mod origin;
mod part;
pub mod scope;
mod symbol;
mod text;

pub use assign::{Assigned, Site, assign, assign_after};
pub use layer::common_layer;
pub use origin::{Origin, Removed, Source};
pub use symbol::{IllegalSymbol, MAX_SYMBOL_LEN, Symbol};
