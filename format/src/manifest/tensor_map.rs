//! The descriptors through which a CUDA kernel has the tensor memory accelerator (TMA) copy tiles.

use serde::{Deserialize, Serialize};

/// A set of equally shaped matrices of 16-bit elements, inside one of a kernel's arguments.
///
/// The host encodes it for each launch, and passes it by value after the kernel's
/// [`instrumentation`](super::instrumentation). A copy has three coordinates: the first column, the
/// first row, and where the matrix starts, in units of [`Self::UNIT_BYTES`]. It takes
/// [`Self::BOX_COLUMNS`] columns, with zeros for whatever is outside the matrix, and swizzles each
/// row's 128 bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TensorMap {
    /// The position of the argument, which the kernel only reads.
    pub argument: usize,
    /// The rows of a matrix.
    pub rows: Extent,
    /// The elements of a row, which are adjacent.
    pub columns: Extent,
    /// The elements from one row to the next. They make whole units.
    pub pitch: Extent,
    /// How many rows a copy takes.
    pub box_rows: usize,
    /// If present, a copy reorders each group of four times this many rows, as [`Self::source_row`]
    /// says. The matrix must be whole groups, and must start where the argument does.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rows_per_thread: Option<usize>,
}

/// A number in a [`TensorMap`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Extent {
    /// The same in every launch.
    Fixed(u64),
    /// The value at this position among the launch's [sizes](super::OpenBody::sizes).
    Size(usize),
}

impl TensorMap {
    /// The size of an element.
    pub const ELEMENT_BYTES: usize = 2;
    /// Matrices and rows start at multiples of this.
    pub const UNIT_BYTES: usize = 16;
    /// How many columns a copy takes.
    pub const BOX_COLUMNS: usize = 64;
    /// The most rows that a copy can take.
    pub const MAX_BOX_ROWS: usize = 256;

    /// Its rows, columns and pitch, given the launch's size at each position.
    pub fn shape(&self, size: impl Fn(usize) -> u64) -> [u64; 3] {
        [self.rows, self.columns, self.pitch].map(|extent| match extent {
            Extent::Fixed(number) => number,
            Extent::Size(position) => size(position),
        })
    }

    /// The row of a box that a copy puts at position `row`. Tensor cores give each of four threads two
    /// of every eight rows of a right factor. In this order, those of one thread are consecutive.
    pub fn source_row(&self, row: usize) -> usize {
        let Some(count) = self.rows_per_thread else { return row };
        let (group, fragment, thread) = (row / (4 * count), row / 8 % (count / 2), row / 2 % 4);
        (group * 4 + thread) * count + fragment * 2 + row % 2
    }

    /// Whether it suits a kernel that reads this many arguments and takes this many sizes.
    pub fn fits(&self, reads: usize, sizes: usize) -> bool {
        let exists = |extent| !matches!(extent, Extent::Size(position) if position >= sizes);
        let has_groups =
            |count: usize| [4, 8, 16].contains(&count) && self.box_rows.is_multiple_of(4 * count);
        self.argument < reads
            && self.rows_per_thread.is_none_or(has_groups)
            && [self.rows, self.columns, self.pitch].into_iter().all(exists)
            && (1..=Self::MAX_BOX_ROWS).contains(&self.box_rows)
    }
}
