//! A sort's rows of keys, and the place for their ranks.

use kernym_format::DType;

use super::list::{List, entry};
use crate::dsl::{Expr, Order, Ordered, Var};
use crate::kir::Val;
use crate::schedule::common::ordered::{self, indices};
use crate::schedule::structure::Declined;
use crate::schedule::structure::space::{COLUMN, KEY, ROW, flatten};
use crate::schedule::template::launch::Team;
use crate::schedule::template::{Request, Scope};

#[derive(Debug, PartialEq, Eq, Hash)]
pub(crate) struct Keys {
    pub row: Var,
    /// A key's position in its row.
    pub position: Var,
    /// The ranks that the node holds, which may be fewer than the keys.
    pub rank: Var,
    pub value: Expr,
    place: Expr,
    order: Order,
    nan_first: bool,
}

impl Keys {
    pub fn new(request: &Request) -> Result<Self, Declined> {
        let Some(Ordered::Sort(sort)) = request.ordered() else { return Err(Declined::NoMatch) };
        let value = ordered::inline(request, &sort.key).map_err(Declined::StoreFirst)?;
        let mut axes = Var::sequence(0, request.shape());
        let place = ordered::place(request, &indices(&axes));
        let axis = axes.remove(sort.axis);
        let (rank, by_rank) = flatten(&[axis], COLUMN);
        let (position, by_position) = flatten(&[Var::new(axis.id, sort.length)], KEY);
        let (row, by_row) = flatten(&axes, ROW);
        Ok(Self {
            value: value.substitute(&[by_row.clone(), by_position].concat()),
            place: place.substitute(&[by_row, by_rank].concat()),
            order: sort.order,
            nan_first: sort.nan_first,
            row,
            position,
            rank,
        })
    }

    pub fn ordinal_type(&self) -> DType {
        if self.value.dtype().size() <= 4 { DType::U32 } else { DType::U64 }
    }

    pub fn entry_bytes(&self) -> usize {
        2 * self.ordinal_type().size()
    }

    pub fn list<'b>(&self, start: Val<'b>) -> List<'b> {
        List { start, words: self.entry_bytes() / size_of::<u64>() }
    }

    /// An unsigned number that ascends as `key` follows the order. Both zeros give the same one.
    pub fn ordinal<'b>(&self, key: Val<'b>) -> Val<'b> {
        let (dtype, unsigned) = (key.dtype(), self.ordinal_type());
        let sign = 1 << (8 * unsigned.size() - 1);
        let ascending = if dtype.is_float() {
            let magnitude = key.abs().bitcast(unsigned);
            key.lt(0.0).select(!magnitude ^ sign, magnitude | sign)
        } else {
            key.to(unsigned) ^ if dtype.is_signed() { sign } else { 0 }
        };
        let ordinal = if self.order == Order::Ascending { ascending } else { !ascending };
        key.eq(key).select(ordinal, if self.nan_first { 0 } else { usize::MAX })
    }

    pub fn entry<'b>(&self, row: &Scope<'b>, position: Val<'b>) -> Vec<Val<'b>> {
        entry(self.ordinal(row.with(self.position, position).value(&self.value)), position)
    }

    /// Writes the row's result from the first entries of `sorted`.
    pub fn store_ranks<'b>(&self, row: &Scope<'b>, sorted: List<'b>, team: Team<'b>) {
        team.share(self.rank.extent, |rank| {
            let position = sorted.get(rank)[sorted.words - 1].to(DType::U32).to(DType::I64);
            row.with(self.rank, rank).store(&self.place, position);
        });
    }
}
