//! Legal, unique and stable kernel symbols that name their layer.

mod origin;

pub use origin::{Removed, Source};
