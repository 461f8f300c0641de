//! One kernel or copy, as a profiler recorded it.

use crate::profile::sizes::Size;
use crate::profile::timeline::{Kind, Track};

#[derive(Clone, Copy)]
pub(in crate::read) struct Logged<'n> {
    pub kind: Kind,
    pub name: &'n str,
    pub track: Track,
    pub start: i64,
    pub ns: f64,
    pub process: u32,
    /// The id of the call that launched it.
    pub correlation: Option<u32>,
    pub size: Option<Size>,
    /// The blocks in its grid, or 0 if they are not known.
    pub blocks: u32,
    /// Whether it is one of our kernels. The log fills this in.
    pub is_symbol: bool,
}
