//! The template for scatters. Every element is written by one thread, its owner, so no atomic or
//! barrier is needed and the result is the same in every run.
//!
//! An axis is aligned if every update keeps its own position along it, as a batch axis does. The
//! elements at one position along the aligned axes form a fibre, which is divided among owners. An
//! owner copies its share of the base. It then goes through all the fibre's updates in order, and
//! applies those that land in its share. A scatter that writes in place has no base to copy.
//! If its updates all land in different places, as those of a cache do, a GPU gives each a thread.

use std::fmt;

use super::ordered::{self, indices};
use crate::dsl::{Atom, Expr, Index, Kind, Ordered, Reduction, TensorId, Var};
use crate::kir::{Element, Val};
use crate::schedule::structure::space::{Assignment, COLUMN, DEPTH, KEY, ROW, Strip, flatten};
use crate::schedule::structure::{Declined, slope};
use crate::schedule::template::launch::Launch;
use crate::schedule::template::launch::{self, threads};
use crate::schedule::template::{Built, Emitter, Request, Scope, Template, tensors_of};
use crate::size::Size;

/// About as many threads as a GPU runs at once. More owners would only read the indices more often.
const INTERLEAVED_OWNERS: usize = 1 << 15;
/// A contiguous share has this many elements for each update, so that reading every update costs
/// little beside the copy.
const SHARE_PER_UPDATE: usize = 4;
const MIN_SHARE: usize = 64;

#[derive(Debug, PartialEq, Eq, Hash)]
struct Scatter {
    copy: Option<Assignment>,
    update: Assignment,
    combine: Option<Reduction>,
    /// Where in the fibre an update lands.
    landing: Expr,
    row: Var,
    /// The last axis, if it is aligned.
    strip: Strip,
    fibre: Var,
    updates: Var,
    shares: Size,
    /// Whether neighbouring owners have neighbouring elements, so that a warp's accesses coalesce.
    is_interleaved: bool,
    /// Whether each update has its own thread, and needs no owner.
    is_direct: bool,
}

pub(crate) fn build(request: &mut Request) -> Built {
    let Some(Ordered::Scatter(scatter)) = request.ordered() else { return Err(Declined::NoMatch) };
    let inline = |operand| ordered::inline(request, operand).map_err(Declined::StoreFirst);
    let target = scatter.target.iter().map(|index| Ok(inline(index)?.to_index()));
    let target: Vec<Index> = target.collect::<Result<_, Declined>>()?;
    let axes = Var::sequence(0, request.shape());
    let copy = Assignment {
        place: ordered::place(request, &indices(&axes)),
        value: inline(&scatter.base)?,
    };
    let update =
        Assignment { place: ordered::place(request, &target), value: inline(&scatter.update)? };

    // Pairs an axis of the node with the axis of the updates that is aligned with it.
    let (mut aligned, mut across, mut loose) = (Vec::new(), Vec::new(), scatter.axes());
    for (&axis, index) in axes.iter().zip(&target).filter(|(axis, _)| axis.extent != 1) {
        match loose.iter().position(|&own| own.extent == axis.extent && *index == own.into()) {
            Some(position) => aligned.push((axis, loose.remove(position))),
            None => across.push(axis),
        }
    }
    let is_last = |(axis, _): &(Var, Var)| across.iter().all(|other| other.id < axis.id);
    let split = aligned.len() - usize::from(aligned.last().is_some_and(is_last));
    let (of_node, of_updates): (Vec<_>, Vec<_>) = aligned.into_iter().unzip();
    let bind = |aligned: &[Var], others: &[Var], id| {
        let parts = [(&aligned[..split], ROW), (&aligned[split..], COLUMN), (others, id)];
        let [row, column, other] = parts.map(|(vars, id)| flatten(vars, id));
        ([row.0, column.0, other.0], [row.1, column.1, other.1].concat())
    };
    let ([row, column, fibre], by_element) = bind(&of_node, &across, KEY);
    let ([_, _, updates], by_update) = bind(&of_updates, &loose, DEPTH);

    let coordinate = |axis: &Var| (target[usize::from(axis.id)].clone(), axis.extent);
    let (coordinates, extents): (Vec<_>, Vec<_>) = across.iter().map(coordinate).unzip();
    let landing = Expr::from(Index::flatten(&coordinates, &extents)).substitute(&by_update);
    let lanes = if landing.free().has(COLUMN) { 1 } else { ordered::lanes(request, column.extent) };
    let strip = Strip::new(column, lanes);
    let is_interleaved = request.device.warp_size > 1;
    let shares = if is_interleaved {
        Size::of(INTERLEAVED_OWNERS) / (row.extent * column.extent)
    } else if request.output.is_in_place {
        Size::ONE
    } else {
        fibre.extent / (updates.extent * SHARE_PER_UPDATE).max(MIN_SHARE)
    };
    Ok(Box::new(Scatter {
        copy: (!request.output.is_in_place)
            .then(|| copy.substitute(&by_element).map(|expr| strip.apply(expr))),
        update: update.substitute(&by_update).map(|expr| strip.apply(expr)),
        combine: scatter.combine,
        is_direct: is_interleaved && request.output.is_in_place && is_injective(&landing, updates),
        landing: strip.apply(&landing),
        shares: shares.min(fibre.extent).max(1),
        row,
        strip,
        fibre,
        updates,
        is_interleaved,
    }))
}

/// Whether `position` is different for each of `updates`, as it is if they are counted from a start.
/// One that is out of range is a fault, after which the result does not matter.
fn is_injective(position: &Expr, updates: Var) -> bool {
    match position.kind() {
        _ if updates.extent == 1 => true,
        Kind::Checked { value, .. } => is_injective(value, updates),
        Kind::Index(index) if let Some(Atom::Data(value, _)) = index.as_atom() => {
            is_injective(value, updates)
        }
        _ => slope(position, updates).is_some_and(|slope| slope != 0),
    }
}

impl Template for Scatter {
    fn reads(&self) -> Vec<TensorId> {
        tensors_of(self.values())
    }

    fn values(&self) -> Vec<&Expr> {
        let written = self.update.place.kind().operands();
        self.copy.iter().chain([&self.update]).map(|it| &it.value).chain(written).collect()
    }

    fn can_share_launch(&self) -> bool {
        true
    }

    fn emit<'b>(&self, kernel: &'b Emitter<'b>) -> Launch {
        let (builder, steps) = (kernel.builder, self.strip.steps());
        let node = self.update.place.as_load().expect("a place is a load").tensor;
        kernel.read_back(node);
        if self.is_direct {
            let (row, updates) = (self.row, self.updates);
            return launch::for_each(
                builder,
                row.extent * updates.extent * steps,
                1,
                0,
                |item, _| {
                    let scope = kernel.scope().with(row, item / steps / updates.extent);
                    let scope = scope.with(updates, item / steps % updates.extent);
                    self.apply(scope.at_vector(self.strip, item % steps, steps));
                },
            );
        }
        let owners = self.row.extent * self.shares;
        if self.is_interleaved {
            return launch::for_each(builder, owners * steps, 1, 0, |owner, _| {
                self.own(kernel, owner / steps, Some(owner % steps));
            });
        }
        let copying = self.copy.as_ref().map_or(0, |copy| threads::work(&copy.value));
        let work = self.share().example() * copying
            + self.updates.extent.example() * threads::work(&self.landing);
        launch::for_each(builder, owners, 1, work * steps.example(), |owner, _| {
            self.own(kernel, owner, None)
        })
    }
}

impl Scatter {
    fn share(&self) -> Size {
        self.fibre.extent.div_ceil(self.shares)
    }

    /// Writes an owner's elements. An owner with an interleaved share has one `step` of the strip,
    /// and one with a contiguous share has every step.
    fn own<'b>(&self, kernel: &'b Emitter<'b>, owner: Val<'b>, step: Option<Val<'b>>) {
        let (builder, steps) = (kernel.builder, self.strip.steps());
        let (row, share) =
            (kernel.scope().with(self.row, owner / self.shares), owner % self.shares);
        let along_strip = |scope: Scope<'b>, body: &dyn Fn(Scope<'b>)| {
            let vector = |step| body(scope.at_vector(self.strip, step, steps));
            step.map_or_else(|| builder.repeat(steps, 0, vector), vector);
        };
        if let Some(copy) = &self.copy {
            builder.repeat(self.share(), 0, |n| {
                let position =
                    step.map_or_else(|| share * self.share() + n, |_| n * self.shares + share);
                builder.when(position.lt(self.fibre.extent), || {
                    along_strip(row.with(self.fibre, position), &|mut scope| scope.assign(copy));
                });
            });
        }
        builder.repeat(self.updates.extent, 0, |n| {
            along_strip(row.with(self.updates, n), &|mut scope| {
                let position = scope.value(&self.landing).cast(Element::Index);
                let hit = step.map_or_else(|| position / self.share(), |_| position % self.shares);
                builder.when(hit.eq(share), || self.apply(scope));
            });
        });
    }

    fn apply(&self, mut scope: Scope) {
        let Assignment { place, value } = &self.update;
        let value =
            self.combine.map_or(value.clone(), |op| place.binary(op.combiner(), value.clone()));
        scope.assign(&Assignment { place: place.clone(), value });
    }
}

impl fmt::Display for Scatter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_direct {
            return f.write_str("scatter in place, a thread for each update");
        }
        let place = if self.copy.is_some() { "" } else { " in place" };
        write!(f, "scatter{place}, {} owners to a fibre", self.shares.example())
    }
}
