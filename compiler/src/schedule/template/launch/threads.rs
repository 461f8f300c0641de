//! Spreads work over the threads of a CPU.
//!
//! A kernel's work is cut into numbered units, and a call computes whatever range of them it is
//! given. So one artifact suits any number of threads.

use super::Launch;
use crate::dsl::Expr;
use crate::kir::{Builder, Builtin, Directives, Val};
use crate::size::Size;

/// About a microsecond, in vector operations. Less is not worth handing to another thread.
const UNIT_WORK: usize = 2048;

/// Roughly how many operations one value of `expr` takes.
pub(crate) fn work(expr: &Expr) -> usize {
    let own = |part: &&Expr| match part.as_reduce() {
        Some(reduce) => reduce
            .vars
            .iter()
            .fold(work(&reduce.body), |work, var| work.saturating_mul(var.extent.example())),
        None => 1,
    };
    expr.parts_within(&|part| part.as_reduce().is_none())
        .iter()
        .map(own)
        .fold(0, usize::saturating_add)
}

/// Runs `body` for each of `items`, which take `work` operations each, in units of a useful size.
pub(crate) fn for_each_item<'b>(
    builder: &'b Builder,
    items: Size,
    work: usize,
    body: impl FnOnce(Val<'b>),
) -> Launch {
    for_each_range(builder, items, work, |[first, end]| builder.for_range(first, end, body))
}

/// The same for `rows` of `length` items. `body` gets a row, and the start and the end of the range
/// of its items that this call computes.
pub(crate) fn for_each_row<'b>(
    builder: &'b Builder,
    [rows, length]: [Size; 2],
    work: usize,
    body: impl FnOnce(Val<'b>, Val<'b>, Val<'b>),
) -> Launch {
    for_each_range(builder, rows * length, work, |[first, end]| match rows.known() {
        Some(1) => body(builder.index(0), first, end),
        _ => in_groups([first, end], length, body),
    })
}

fn for_each_range<'b>(
    builder: &'b Builder,
    items: Size,
    work: usize,
    body: impl FnOnce([Val<'b>; 2]),
) -> Launch {
    let per_unit = (UNIT_WORK / work.max(1)).max(1);
    if items != 0 {
        let [first, end] = units(builder).map(|unit| unit * per_unit);
        body([first, end.min(items)]);
    }
    Launch::Cpu { units: items.div_ceil(per_unit), scratch_bytes: Size::ZERO }
}

/// For units that come in groups of `size` and share some set-up. Runs `body` for each group that
/// this call overlaps, with the start and the end of the overlap.
pub(crate) fn for_each_group<'b>(
    builder: &'b Builder,
    size: Size,
    body: impl FnOnce(Val<'b>, Val<'b>, Val<'b>),
) {
    in_groups(units(builder), size, body);
}

/// Runs `body` for each of `items` on one thread, once all the units have been computed.
pub(crate) fn merge_units<'b>(builder: &'b Builder, items: Val<'b>, body: impl FnOnce(Val<'b>)) {
    builder.directives.set(Directives { merges: true, ..builder.directives.get() });
    let [first, end] = units(builder);
    builder.when(first.eq(end), || builder.for_range(builder.index(0), items, body));
}

fn units(builder: &Builder) -> [Val<'_>; 2] {
    [Builtin::FirstUnit, Builtin::EndUnit].map(|unit| builder.builtin(unit))
}

fn in_groups<'b>(
    [first, end]: [Val<'b>; 2],
    size: Size,
    body: impl FnOnce(Val<'b>, Val<'b>, Val<'b>),
) {
    first.builder.for_range(first / size, (end + (size - 1)) / size, |group| {
        body(group, (first - group * size).max(0), (end - group * size).min(size));
    });
}
