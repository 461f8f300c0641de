//! Recognises what a formula computes: a product, attention, reductions along rows, or a scan.
//!
//! A task's nodes are inlined into one [`Formula`], and the matchers here look only at that. They
//! know no operator, layer, model or device. One that does not match says why, with [`Declined`].

mod attention;
mod convolution;
mod declined;
mod digits;
mod formula;
mod long_reduction;
mod mask;
mod phases;
mod product;
mod quantised;
mod resampling;
mod rows;
pub(crate) mod scan;
pub(crate) mod space;

pub(crate) use attention::{Attention, AttentionExtents};
pub(crate) use convolution::{Convolution, TAPS};
pub(crate) use declined::{Declined, decline};
pub(crate) use formula::{Formula, hole, hole_for, inline, inline_operand};
pub(crate) use long_reduction::LongReduction;
pub(crate) use mask::slope;
pub(crate) use phases::Phases;
pub(crate) use product::{Product, ProductExtents, integer_range, unguarded};
pub(crate) use quantised::Quantised;
pub(crate) use resampling::Resampling;
pub(crate) use rows::Rows;
