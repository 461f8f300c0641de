//! Templates for the CPU.
//!
//! A kernel computes whatever range of its units it is given, so one artifact suits any number of
//! threads.

mod attention;
mod product;
mod tile;

use kernym_runtime::DType;
use kernym_runtime::manifest::Launch;

pub(super) use attention::Attention;
pub(super) use product::Product;

use crate::dsl::Expr;
use crate::kir::{Builder, Builtin, Val};

/// About a microsecond, in vector operations: less is not worth handing to another thread.
const UNIT_WORK: usize = 2048;
const CACHE_LINE: usize = 64;

/// Roughly how many operations one value of `expr` takes.
pub(super) fn work(expr: &Expr) -> usize {
    let own = |part: &&Expr| match part.as_reduce() {
        Some(reduce) => {
            reduce.vars.iter().fold(work(&reduce.body), |work, var| work.saturating_mul(var.extent))
        }
        None => 1,
    };
    expr.parts_within(&|part| part.as_reduce().is_none())
        .iter()
        .map(own)
        .fold(0, usize::saturating_add)
}

/// Runs `body` for each of `items`, which take `work` operations each, in units of a useful size.
pub(super) fn for_each_item<'b>(
    builder: &'b Builder,
    items: usize,
    work: usize,
    body: impl FnOnce(Val<'b>),
) -> Launch {
    let per_unit = (UNIT_WORK / work.max(1)).max(1);
    if items > 0 {
        let [first, end] =
            [Builtin::FirstUnit, Builtin::EndUnit].map(|unit| builder.builtin(unit) * per_unit);
        builder.for_range(first, end.min(items), body);
    }
    Launch::Cpu { units: items.div_ceil(per_unit).max(1) as u64, scratch_bytes: 0 }
}

/// Units come in groups of `size` that share their set-up. Runs `body` for each group that this
/// call has a part of, with the first and the end of that part.
fn for_each_group<'b>(
    builder: &'b Builder,
    size: usize,
    body: impl FnOnce(Val<'b>, Val<'b>, Val<'b>),
) {
    let [first, end] = [Builtin::FirstUnit, Builtin::EndUnit].map(|unit| builder.builtin(unit));
    builder.for_range(first / size, (end + (size - 1)) / size, |group| {
        body(group, (first - group * size).max(0), (end - group * size).min(size));
    });
}

/// Shares out a thread's scratch memory.
struct Scratch<'b> {
    start: Val<'b>,
    bytes: usize,
}

impl<'b> Scratch<'b> {
    fn new(builder: &'b Builder) -> Self {
        Self { start: builder.builtin(Builtin::Scratch), bytes: 0 }
    }

    fn floats(&mut self, count: usize) -> Val<'b> {
        let pointer = self.start.offset(self.bytes, DType::U8);
        self.bytes += (count * size_of::<f32>()).next_multiple_of(CACHE_LINE);
        pointer
    }

    fn launch(&self, units: usize) -> Launch {
        Launch::Cpu { units: units as u64, scratch_bytes: self.bytes as u64 }
    }
}
