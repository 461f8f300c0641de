//! Recognises a step that can be divided by units, the elements along the state's last axis.
//!
//! Each of its stages is either a product of a vector with weights, or a map. A product has one or
//! more sums for each unit, one for each gate, and only maps of that same unit may read them.

use kernym_format::DType;

use crate::dsl::{Expr, Index, Load, STEP, Var};
use crate::schedule::common::scan::memory::Memory;
use crate::schedule::common::scan::step::{Kept, Step};
use crate::schedule::structure::space::{
    Assignment, BATCH, COLUMN, DEPTH, ROW, Strip, fixed_stride, flatten,
};

/// A thread takes the depth in chunks of this many terms, which are one load.
pub(super) const CHUNK: usize = 4;
/// Each gate takes registers for its sums.
const MAX_GATES: usize = 8;

/// Both kinds are in terms of the entry, the unit and their own row.
#[derive(Debug, PartialEq, Eq, Hash)]
pub(super) enum Stage {
    Product(Product),
    Map(Map),
}

#[derive(Debug, PartialEq, Eq, Hash)]
pub(super) struct Product {
    pub gate: Var,
    pub depth: Strip,
    pub vector: Expr,
    /// It is the same for every entry and every step.
    pub weight: Expr,
    pub place: Expr,
}

#[derive(Debug, PartialEq, Eq, Hash)]
pub(super) struct Map {
    pub row: Var,
    pub kept: Assignment,
    /// Where the scan's node holds the value, if it does.
    pub result: Option<Expr>,
}

#[derive(Debug, PartialEq, Eq, Hash)]
pub(super) struct Stages {
    pub unit: Var,
    /// It gives the initial state.
    pub start: Map,
    pub step: Vec<Stage>,
}

impl Stages {
    pub fn find(step: &Step) -> Option<Self> {
        let (state, next) = (&step.state, &Memory::next_place(step));
        let unit = Var::new(COLUMN, state.axes.last()?.extent.known().filter(|&it| it > 0)?);
        let suits = |kept: &Kept| {
            kept.operand.dtype == DType::F32
                && kept.operand.elements.known().is_some_and(|it| it > 0)
        };
        if !step.nodes.iter().chain([state]).all(suits) {
            return None;
        }
        let node = |kept: &Kept| match kept.value.as_reduce() {
            Some(_) => Product::find(step, kept, unit).map(Stage::Product),
            None => Map::find(step, kept, unit, [&kept.place, &kept.value], None).map(Stage::Map),
        };
        let mut stages = step.nodes.iter().map(node).collect::<Option<Vec<_>>>()?;
        stages.push(Stage::Map(Map::find(
            step,
            state,
            unit,
            [next, &step.next],
            Some(&step.place),
        )?));
        let start = Map::find(step, state, unit, [next, &state.value], None)?;
        let found = Self { unit, start, step: stages };

        let is_sum = |load: &Load| {
            found.products().any(|it| it.place.as_load().is_some_and(|it| it.tensor == load.tensor))
        };
        let is_own = |load: &Load| {
            let offset = &load.index[0];
            load.guards.is_empty()
                && fixed_stride(offset, COLUMN) == Some(1)
                && offset.without(COLUMN).is_multiple_of(unit.extent)
        };
        let stays_local = found.products().all(|it| !it.vector.loads().any(is_sum))
            && found
                .maps()
                .all(|it| it.kept.value.loads().all(|load| !is_sum(load) || is_own(load)));
        (stays_local && found.products().count() > 0).then_some(found)
    }

    pub fn products(&self) -> impl Iterator<Item = &Product> {
        self.step.iter().filter_map(|it| if let Stage::Product(it) = it { Some(it) } else { None })
    }

    pub fn maps(&self) -> impl Iterator<Item = &Map> {
        self.step.iter().filter_map(|it| if let Stage::Map(it) = it { Some(it) } else { None })
    }
}

impl Product {
    fn find(step: &Step, kept: &Kept, unit: Var) -> Option<Self> {
        let &[column] = &kept.axes[..] else { return None };
        let gates = column.extent.exact_div(unit.extent)?.known().filter(|&it| it <= MAX_GATES)?;
        let (depth, by_depth) = flatten(&kept.value.as_reduce()?.vars, DEPTH);
        depth.extent.known()?;
        let (gate, depth) = (Var::new(ROW, gates), Strip::new(depth, CHUNK));
        let by_unit = vec![(column, Index::from(gate) * unit.extent + unit)];
        let bindings = [step.entries(kept).1, by_unit, by_depth].concat();
        let (a, b) = kept.value.as_product()?;
        let [a, b] = [a, b].map(|factor| factor.substitute(&bindings));
        let memory = Memory::new(step);
        let is_factorisation = |(vector, weight): &(&Expr, &Expr)| {
            ![ROW, COLUMN].iter().any(|&id| vector.free().has(id))
                && ![BATCH, STEP].iter().any(|&id| weight.free().has(id))
                && !weight.loads().any(|load| memory.holds(load.tensor))
                && [vector, weight].iter().all(|factor| factor.reductions().is_empty())
        };
        let (vector, weight) = [(&a, &b), (&b, &a)].into_iter().find(is_factorisation)?;
        let (vector, weight) = (depth.apply(vector), depth.apply(weight));
        Some(Self { gate, depth, vector, weight, place: kept.place.substitute(&bindings) })
    }
}

impl Map {
    fn find(
        step: &Step,
        kept: &Kept,
        unit: Var,
        [place, value]: [&Expr; 2],
        result: Option<&Expr>,
    ) -> Option<Self> {
        let (&last, outer) = kept.axes.split_last().filter(|it| it.0.extent == unit.extent)?;
        let (row, by_row) = flatten(outer, ROW);
        let bindings = [step.entries(kept).1, by_row, vec![(last, unit.into())]].concat();
        let kept = Assignment { place: place.clone(), value: value.clone() }.substitute(&bindings);
        Some(Self { row, kept, result: result.map(|place| place.substitute(&bindings)) })
    }
}
