//! The instructions that came with sm_90: overlapping launches, clusters of blocks, and the
//! asynchronous products of warpgroups, which only sm_90a has.

use kernym_format::DType;

use super::{Builder, Local, Op, Statement, Type, Val, Value, Variable, WARP, matrix_types};

/// The threads that multiply a [`Slab`] together.
pub(crate) const WARPGROUP: usize = 4 * WARP;
pub(crate) const SLAB_ROWS: usize = 64;
/// A swizzled tile is made of panels with rows of this size. Chunk `c` of row `r` is stored in
/// place `c ^ (r % 8)` of its row, and a panel starts at a multiple of [`SWIZZLE_ALIGNMENT`].
pub(crate) const SWIZZLED_ROW_BYTES: usize = 128;
pub(crate) const SWIZZLE_ALIGNMENT: usize = 8 * SWIZZLED_ROW_BYTES;
/// How many halves a row of a swizzled panel holds.
pub(crate) const TILE_DEPTH: usize = SWIZZLED_ROW_BYTES / 2;
/// The inner dimension of one `wgmma` instruction on halves.
pub(crate) const INSTRUCTION_DEPTH: usize = 16;

#[derive(Clone, Debug)]
pub(crate) enum Hopper {
    /// Waits until the kernel before this one has finished. Until then only the arguments in
    /// `weights` may be touched.
    GridDependencyWait { weights: Vec<usize> },
    /// Lets the next kernel start, and run as far as its own `GridDependencyWait`.
    LaunchDependents,
    /// A barrier for the whole cluster. No block may leave until one has followed the last read
    /// of its shared memory.
    ClusterBarrier,
    /// Writes an `f32` to this place in the shared memory of every block of the cluster. Cluster
    /// barriers must separate it from their start, their end and their other uses of the place.
    StoreCluster { pointer: Value, value: Value },
    /// Shows the thread's writes to shared memory to the products that follow the next barrier.
    FenceProxyAsync,
    /// Starts a product. Its sums and its factors must be left alone until it is waited for.
    Wgmma(TileProduct),
    /// Waits until at most `unfinished` products are running, and hands `sums` back.
    WgmmaWait { unfinished: usize, sums: Vec<Local> },
}

/// Adds each slab's left factor times `right` to its sums. Factors in shared memory are swizzled
/// tiles of halves or of bytes, whose panels follow one another with no gaps.
#[derive(Clone, Debug)]
pub(crate) struct TileProduct {
    pub slabs: Vec<Slab>,
    pub right: Value,
    pub form: ProductForm,
}

/// Everything about a [`TileProduct`] but its operands.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ProductForm {
    /// That of the left factor. [`matrix_types`](super::matrix_types) gives the others.
    pub dtype: DType,
    /// That of the right factor. Only floats of 8 bits have a choice.
    pub right_type: DType,
    /// A whole number of instructions. It may end within a swizzled panel.
    pub depth: usize,
    /// Whether the right factor has a row for each step of the depth, rather than one for each column.
    pub transposed: bool,
    /// Whether the product replaces the sums instead of adding to them.
    pub overwrites: bool,
}

/// [`SLAB_ROWS`] rows of a product. Warp `w` has the 16 from `16w` on, as fragments of `mma`: four
/// `sums` for every eight columns.
#[derive(Clone, Debug)]
pub(crate) struct Slab {
    pub left: Left<Value>,
    pub sums: Vec<Local>,
}

#[derive(Clone, Debug)]
pub(crate) enum Left<V> {
    /// The address of a tile of [`SLAB_ROWS`] rows.
    Shared(V),
    /// For each [`INSTRUCTION_DEPTH`] steps of the depth, eight halves as `mma` takes them.
    Registers(Vec<V>),
}

impl ProductForm {
    /// One that adds to its sums, and whose right factor has a row for each column.
    pub fn new(dtype: DType, depth: usize) -> Self {
        let right_type = matrix_types(dtype)[0];
        Self { dtype, right_type, depth, transposed: false, overwrites: false }
    }
}

impl Hopper {
    pub fn operands(&self) -> Vec<Value> {
        match self {
            Self::Wgmma(TileProduct { slabs, right, .. }) => {
                slabs.iter().flat_map(|slab| slab.left.values()).chain([right]).copied().collect()
            }
            Self::StoreCluster { pointer, value } => vec![*value, *pointer],
            _ => Vec::new(),
        }
    }
}

impl<V> Left<V> {
    pub fn values(&self) -> &[V] {
        match self {
            Self::Shared(tile) => std::slice::from_ref(tile),
            Self::Registers(fragments) => fragments,
        }
    }
}

impl Slab {
    pub fn columns(&self) -> usize {
        self.sums.len() * WARPGROUP / SLAB_ROWS
    }
}

impl Builder {
    pub fn hopper(&self, instruction: Hopper) {
        self.push(Statement::Hopper(instruction));
    }

    /// Starts a product. `slabs` has each left factor with its sums.
    pub fn multiply_tiles<'a, 'b: 'a>(
        &self,
        slabs: impl IntoIterator<Item = (Left<Val<'b>>, &'a [Variable<'b>])>,
        right: Val<'b>,
        form: ProductForm,
    ) {
        let slab = |(left, sums): (Left<Val>, _)| {
            let left = match left {
                Left::Shared(tile) => Left::Shared(tile.id),
                Left::Registers(fragments) => {
                    Left::Registers(fragments.iter().map(|it| it.id).collect())
                }
            };
            Slab { left, sums: locals(sums) }
        };
        let slabs = slabs.into_iter().map(slab).collect();
        self.hopper(Hopper::Wgmma(TileProduct { slabs, right: right.id, form }));
    }

    pub fn wait_products(&self, unfinished: usize, sums: &[Variable]) {
        self.hopper(Hopper::WgmmaWait { unfinished, sums: locals(sums) });
    }
}

impl Val<'_> {
    /// Reads four words at this place in the shared memory of block `peer` of the cluster.
    pub fn read_cluster(self, dtype: DType, peer: usize) -> Self {
        self.builder.define(Type::data(dtype, 4), Op::LoadCluster(self.id, peer))
    }

    /// Writes `value` to this place in the shared memory of every block of the cluster.
    pub fn write_cluster(self, value: Self) {
        self.builder.hopper(Hopper::StoreCluster { pointer: self.id, value: value.id });
    }
}

fn locals(variables: &[Variable]) -> Vec<Local> {
    variables.iter().map(|variable| variable.local).collect()
}
