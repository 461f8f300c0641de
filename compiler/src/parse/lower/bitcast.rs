//! `bitcast(x, type)`, whose second operand is not a value.

use kernym_format::DType;

use crate::parse::diagnostic::ParseResult;
use crate::parse::source::Span;
use crate::parse::syntax::{Name, Term, TermKind, dtype_named};

pub(super) const NAME: &str = "bitcast";

/// The value, and the type that it is to have.
pub(super) fn operands<'t, 's>(
    function: Name,
    operands: &'t [Term<'s>],
) -> ParseResult<(&'t Term<'s>, DType)> {
    let error = || function.span.error("`bitcast` takes a value and a type");
    match operands {
        [value, to] if let Some(to) = to.as_name().and_then(|name| dtype_named(name.text)) => {
            Ok((value, to))
        }
        _ => Err(error().help("write `bitcast(x, u32)`")),
    }
}

pub(super) fn check_widths(from: DType, to: DType, span: Span) -> ParseResult<()> {
    let (own, other) = (from.bits(), to.bits());
    if own == other {
        return Ok(());
    }
    let error = span.error(format!("cannot bitcast {from}, of {own} bits, to {to}, of {other}"));
    Err(match (from, other) {
        (DType::F32, 16) => error.help(format!("name the half, as in `bitcast(f16(x), {to})`")),
        _ => error.help("cast it first"),
    })
}

/// The type that `term` names, if it is a cast or a bitcast. A task computes halves as `f32`, so
/// only this says that a value is one.
pub(super) fn written_type(term: &Term) -> Option<DType> {
    let TermKind::Call { function, operands: all, .. } = &*term.kind else { return None };
    match function.text {
        NAME => operands(*function, all).ok().map(|(_, to)| to),
        name => dtype_named(name),
    }
}
