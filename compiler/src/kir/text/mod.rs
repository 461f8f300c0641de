//! The text form of kernel IR, which `--emit kernel` prints and the file tests are written in.
//!
//! ```text
//! kernel cpu arguments=2 units=4 scratch_bytes=0 {
//!   local $0: f32x8                        // A comment runs to the end of its line.
//!   %0: ptr = argument 0
//!   set $0, 0.0:f32x8
//!   for %1 in 0 to 4 {
//!     %2: ptr = offset %0, %1 * 32
//!     %3: f32x8 = load %2 align 4 invariant
//!     %4: f32x8 = get $0
//!     %5: f32x8 = add %4, %3
//!     set $0, %5
//!   }
//! }
//! ```
//!
//! - Each line has one instruction. [`Opcode`](super::Opcode) lists the mnemonics, and
//!   `compiler/filetests/` has an example of each.
//! - A type is a data type, `index`, `ptr` or `shared_ptr`. A vector adds `x` and its lanes.
//! - `%` marks a value and `$` a local. The printer numbers them, and the parser takes any name.
//!   `$0 to $7` stands for consecutive locals.
//! - A constant is a number and its type, as in `1.5:f32x8`; a bare integer is an `index`. A float
//!   that decimals cannot give exactly, such as a NaN with a payload, is the bits of an `f64` in
//!   hexadecimal.
//! - After `arguments`, a kernel has one `size=N` for each size that it takes at run time.
//! - A GPU kernel starts with `kernel cuda arguments=2 blocks=4 threads=32 shared_bytes=0`, which
//!   `cluster=2`, `min_blocks=2` and `nounroll` may follow, in that order.
//! - Tensor maps are declared before the locals, as in
//!   `tensor_map argument=0 rows=size 1 columns=64 pitch=64 box_rows=128`.
//!
//! Parsing the printed text gives the same kernel, apart from how its values are numbered.

#[cfg(test)]
mod parse;
mod print;
#[cfg(test)]
mod tokens;

#[cfg(test)]
pub(crate) use parse::{Parsed, parse};
pub(super) use print::Printer;
