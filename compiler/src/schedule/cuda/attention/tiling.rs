//! How attention is divided among blocks and warps.

use std::fmt;

use crate::kir::hopper::{INSTRUCTION_DEPTH, TILE_DEPTH};
use crate::schedule::cuda::stage::TileShape;
use crate::schedule::cuda::tma::BARRIER_BYTES;
use crate::schedule::cuda::warp::{Arithmetic, FRAGMENT};
use crate::schedule::structure::Attention;
use crate::size::Size;

/// Two blocks with three such stages each fit on one of Hopper's multiprocessors.
const SMALL_STAGE_BYTES: usize = 32 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct AttentionTiling {
    pub engine: Engine,
    pub arithmetic: Arithmetic,
    pub row_warps: usize,
    /// Warps that share out each tile of keys, and merge their results at the end.
    pub key_warps: usize,
    pub keys_per_warp: usize,
    /// How many blocks, in one cluster, take alternate tiles of keys.
    pub split: usize,
    pub warp_size: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Engine {
    Warps,
    Warpgroups {
        /// How many blocks a multiprocessor holds at once.
        resident: usize,
    },
    Persistent {
        /// Of the queries, and of the keys and the values.
        stages: [usize; 2],
    },
}

impl AttentionTiling {
    pub fn threads(&self) -> usize {
        let producers = usize::from(matches!(self.engine, Engine::Persistent { .. }));
        (self.row_warps * self.key_warps + producers) * self.warp_size
    }

    /// The queries of one block.
    pub fn rows(&self) -> usize {
        self.row_warps * FRAGMENT
    }

    /// The keys of one tile.
    pub fn keys(&self) -> usize {
        self.key_warps * self.keys_per_warp
    }

    /// Whether it is for few queries in so many heads that their keys would crowd all else out of L2.
    pub fn streams_keys(&self) -> bool {
        self.row_warps == 1 && self.split == 1
    }

    pub fn row_tiles(&self, shape: &Attention) -> Size {
        shape.row.extent.div_ceil(self.rows())
    }

    pub fn key_tiles(&self, shape: &Attention) -> Size {
        shape.key.extent.div_ceil(self.keys())
    }

    /// The most tiles of keys that a block takes.
    pub fn steps(&self, shape: &Attention) -> Size {
        self.key_tiles(shape).div_ceil(self.split)
    }

    /// How many keys the tiles of all steps have room for.
    pub fn padded_keys(&self, shape: &Attention) -> Size {
        // After skipped tiles, a cluster's last step may start at any tile.
        let tiles = match shape.mask {
            Some(_) => self.key_tiles(shape) + self.split - 1,
            None => self.steps(shape) * self.split,
        };
        tiles * self.keys()
    }

    pub fn blocks(&self, shape: &Attention) -> Size {
        shape.batch.extent * self.row_tiles(shape) * self.split
    }

    /// One tile of keys is used while the next arrives. Keys that stream from memory need more in flight.
    pub fn stages(&self, shape: &Attention) -> usize {
        let [_, keys, values] = self.tiles(shape);
        let is_deep = self.streams_keys() && keys.bytes() + values.bytes() <= SMALL_STAGE_BYTES;
        let most = if is_deep { 3 } else { 2 };
        self.steps(shape).known().map_or(most, |steps| steps.clamp(1, most))
    }

    /// Of the queries, the keys and the values.
    pub fn tiles(&self, shape: &Attention) -> [TileShape; 3] {
        let multiple = if self.engine == Engine::Warps { FRAGMENT } else { TILE_DEPTH };
        let [depth, columns] =
            [shape.depth, shape.column].map(|axis| axis.extent.get().next_multiple_of(multiple));
        let keys = self.keys();
        [(self.rows(), depth), (keys, depth), (keys, columns)]
            .map(|(rows, width)| TileShape::new(rows, width, self.arithmetic.dtype()))
    }

    /// The depth of a warpgroup's first product and the columns of its second. Both may end within a panel.
    pub fn multiplied(shape: &Attention) -> [usize; 2] {
        [shape.depth, shape.column]
            .map(|axis| axis.extent.get().next_multiple_of(INSTRUCTION_DEPTH))
    }

    pub fn shared_bytes(&self, shape: &Attention) -> usize {
        let [queries, keys, values] = self.tiles(shape);
        if let Engine::Persistent { stages: [of_queries, stages] } = self.engine {
            return of_queries * queries.bytes()
                + stages * (keys.bytes() + values.bytes())
                + BARRIER_BYTES;
        }
        // To merge, each thread stores its sums, and its two rows' maxima and totals.
        let merged =
            self.threads() * (FRAGMENT * values.width / self.warp_size + 4) * size_of::<f32>();
        let staged = queries.bytes() + self.stages(shape) * (keys.bytes() + values.bytes());
        if self.key_warps > 1 { staged.max(merged) } else { staged }
    }
}

impl fmt::Display for AttentionTiling {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { arithmetic, row_warps, key_warps, keys_per_warp, split, .. } = self;
        let (rows, keys) = (row_warps * FRAGMENT, key_warps * keys_per_warp);
        write!(f, "{arithmetic} tiles of {rows} x {keys}, ")?;
        match self.engine {
            Engine::Warps => write!(f, "warps [{row_warps}, {key_warps}]")?,
            Engine::Warpgroups { resident } => write!(f, "warpgroups, {resident} resident")?,
            Engine::Persistent { stages: [_, stages] } => {
                write!(f, "persistent ping-pong, {stages} stages by TMA")?
            }
        }
        if *split > 1 { write!(f, ", keys split {split} ways") } else { Ok(()) }
    }
}
