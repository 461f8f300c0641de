//! How quantised weights lie in a tile, and how a warp widens them in its registers.
//!
//! A tile has the levels of each of its panels, then their scales, and then perhaps their zero points.

use std::fmt;

use kernym_format::DType;

use crate::kir::hopper::TILE_DEPTH;
use crate::kir::{Builtin, CHUNK_BYTES, Val};
use crate::schedule::cuda::warp::FRAGMENT;

/// A chunk for each thread of a warp, which is two chunks of each column of a panel.
pub(super) const UNIT_BYTES: usize = 2 * FRAGMENT * CHUNK_BYTES;
/// The bits of a half's fraction.
const FRACTION_BITS: usize = 10;
const HALF_EXPONENT_BIAS: usize = 15;

/// How weights are quantised.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Packing {
    pub bits: usize,
    /// How many steps of the depth share a scale.
    pub group: usize,
    pub scale_type: DType,
    pub zeros: Zeros,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Zeros {
    All(i64),
    Stored(DType),
}

/// What a thread holds of one panel for one span of the depth. Pairs are for its two columns.
pub(super) struct Span<'b> {
    packing: Packing,
    words: Vec<Val<'b>>,
    scales: Vec<Val<'b>>,
    zeros: Vec<Val<'b>>,
}

impl Packing {
    /// The least depth that holds whole units and whole groups.
    pub fn span(self) -> usize {
        self.unit_depth().max(self.group).max(TILE_DEPTH)
    }

    /// The size of a tile of `columns` and `depth`.
    pub fn bytes(self, columns: usize, depth: usize) -> usize {
        columns / FRAGMENT * self.panel_bytes(depth).iter().sum::<usize>()
    }

    fn unit_depth(self) -> usize {
        UNIT_BYTES * 8 / self.bits / FRAGMENT
    }

    /// What `depth` steps of a panel take in levels, in scales and in zero points.
    pub fn panel_bytes(self, depth: usize) -> [usize; 3] {
        let zero_size = if let Zeros::Stored(dtype) = self.zeros { dtype.size() } else { 0 };
        let groups = depth / self.group * FRAGMENT;
        [FRAGMENT * depth * self.bits / 8, groups * self.scale_type.size(), groups * zero_size]
    }

    /// Reads the span at `depth` of `panel`, in the tile of so many columns and steps at `start`.
    pub fn read<'b>(
        self,
        [columns, tile_depth]: [usize; 2],
        start: Val<'b>,
        panel: Val<'b>,
        depth: Val<'b>,
    ) -> Span<'b> {
        let lane = start.builder.builtin(Builtin::Thread) % start.builder.device.warp_size;
        let (mut start, span) = (start, depth / self.span());
        let [levels, scales, zeros] = [0, 1, 2].map(|part| {
            let [in_stage, in_span] =
                [tile_depth, self.span()].map(|it| self.panel_bytes(it)[part]);
            let own = start.offset(panel * in_stage + span * in_span, DType::U8);
            start = start.offset(columns / FRAGMENT * in_stage, DType::U8);
            own
        });
        let levels = levels.offset(lane * CHUNK_BYTES, DType::U8);
        let units = (0..self.span() / self.unit_depth())
            .map(|unit| levels.offset(unit * UNIT_BYTES, DType::U8).read(DType::U32, 4));
        let pairs = |first: Val<'b>, dtype: DType| {
            let own = first.offset(lane / 4 * 2, dtype);
            let groups = 0..self.span() / self.group;
            groups.map(move |group| own.offset(group * FRAGMENT, dtype).read(dtype, 2))
        };
        Span {
            packing: self,
            words: units.flat_map(|unit| [0, 1, 2, 3].map(|word| unit.lane(word))).collect(),
            scales: pairs(scales, self.scale_type).collect(),
            zeros: match self.zeros {
                Zeros::All(_) => Vec::new(),
                Zeros::Stored(dtype) => pairs(zeros, dtype).map(|it| it.to(DType::F16)).collect(),
            },
        }
    }
}

impl<'b> Span<'b> {
    /// Which of a thread's two columns each lane of a fragment belongs to.
    const COLUMNS: [usize; 8] = [0, 0, 1, 1, 0, 0, 1, 1];

    /// The fragment at `depth` of the levels less their zero points. These are exact in `f16`.
    ///
    /// A level stays where it is in its byte. It becomes the low digits of a half whose exponent
    /// gives its lowest bit the value one, and that half's leading one goes with the zero point.
    pub fn centred(&self, depth: usize) -> Val<'b> {
        let (Packing { bits, group, zeros, .. }, builder) = (self.packing, self.words[0].builder);
        let in_both_halves = |half: usize| half << 16 | half;
        let (words, leading): (Vec<_>, Vec<_>) = (0..4)
            .map(|register| {
                let bit = (depth / 8 + register / 2) * bits;
                let (word, low) = (self.words[bit / 16 * 2 + register % 2], bit % 8);
                let field = (word >> (bit % 16 - low)) & in_both_halves(((1 << bits) - 1) << low);
                let exponent = FRACTION_BITS - low;
                let power = in_both_halves((exponent + HALF_EXPONENT_BIAS) << FRACTION_BITS);
                (field | power, word.like(power))
            })
            .unzip();
        let [biased, leading] = [words, leading].map(|it| builder.pack(&it).bitcast(DType::F16));
        match zeros {
            Zeros::All(zero) => biased - (leading + zero as f64),
            Zeros::Stored(_) => {
                biased - (leading + self.zeros[depth / group].shuffle(Self::COLUMNS))
            }
        }
    }

    /// The scales of a thread's two columns at `depth`, in their stored type.
    pub fn scales(&self, depth: usize) -> Val<'b> {
        self.scales[depth / self.packing.group]
    }

    /// The fragment at `depth` of the weights, each rounded once to `dtype`.
    pub fn widened(&self, depth: usize, dtype: DType) -> Val<'b> {
        let (centred, scales) = (self.centred(depth), self.scales(depth).shuffle(Self::COLUMNS));
        if dtype == DType::F16 && scales.dtype() == dtype {
            return centred * scales;
        }
        (centred.to(DType::F32) * scales.to(DType::F32)).encode(dtype)
    }
}

impl fmt::Display for Packing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "weights of {} bits in groups of {}", self.bits, self.group)
    }
}
