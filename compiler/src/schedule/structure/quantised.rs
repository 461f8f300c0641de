//! Recognises a factor that is dequantised: `(level - zero) * scale`, where the zero point and the
//! scale are the same throughout each group of consecutive steps of the depth.

use kernym_format::DType;

use super::declined::{Declined, decline};
use super::space::{LANE, SEGMENT};
use crate::dsl::{BinaryOp, Expr, Index, Kind, TensorId, Var};
use crate::size::Size;

/// A longer group, such as a whole channel, is cut into groups of at most this many steps.
const MAX_GROUP: usize = 256;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Quantised {
    /// An `i32` that fits `bits` bits, with no sign.
    level: Expr,
    /// In the narrowest type that holds it.
    pub zero: Expr,
    pub scale: Expr,
    /// 2, 4 or 8.
    pub bits: usize,
    /// The levels of this many steps fill whole words of 32 bits.
    pub group: usize,
    depth: Var,
}

#[derive(Clone)]
struct Parts {
    level: Expr,
    /// None if any will do, because the scale is zero.
    zero: Option<Expr>,
    scale: Expr,
}

impl Quantised {
    /// A group must divide `run`, which divides the depth.
    pub fn find(factor: &Expr, depth: Var, run: Size) -> Result<Self, Declined> {
        let Some(Parts { level, zero: Some(zero), scale }) = parts(factor) else {
            return Err(Declined::NoMatch);
        };
        let (low, high) = range(&level).ok_or(Declined::NoMatch)?;
        let bits = [2, 4, 8].into_iter().find(|bits| high - low < 1 << bits);
        let (Some(bits), Some((least, most))) = (bits, range(&zero)) else {
            decline!("the weights are expanded: their levels or zero points are wider than a byte");
        };
        let zero_type = if least >= low && most - low < 256 { DType::U8 } else { DType::I16 };
        let is_uniform = |&group: &usize| {
            let first = Index::from(Var::new(SEGMENT, depth.extent / group)) * group;
            let step = [(depth, first + Var::new(LANE, group))];
            run.is_multiple_of(group)
                && [&zero, &scale].iter().all(|it| !it.substitute(&step).free().has(LANE))
        };
        let per_word = u32::BITS as usize / bits;
        let Some(group) =
            (per_word..=MAX_GROUP).rev().filter(|it| it % per_word == 0).find(is_uniform)
        else {
            decline!(
                "the weights are expanded: the depth cannot be cut into groups that share a scale \
                 and are a multiple of {per_word} long"
            );
        };
        let unsigned = |x: Expr| if low == 0 { x } else { x - low };
        Ok(Self {
            level: unsigned(level),
            zero: unsigned(zero).cast(zero_type),
            scale,
            bits,
            group,
            depth,
        })
    }

    /// The type that holds the scales exactly. `stored` gives each tensor's type.
    pub fn scale_type(&self, stored: impl Fn(TensorId) -> DType) -> DType {
        let mut loads = self.scale.loads().map(|load| stored(load.tensor));
        let is_plain = |part: &&Expr| {
            !matches!(part.kind(), Kind::Unary(..) | Kind::Binary(..) | Kind::Bitcast { .. })
                && !part.dtype().is_narrow()
        };
        let own_type = loads.next().filter(|&first| loads.all(|it| it == first));
        own_type.filter(|_| self.scale.parts().iter().all(is_plain)).unwrap_or(DType::F32)
    }

    /// The byte at `position` of a column's levels, when they are packed from the low bits up.
    pub fn byte(&self, position: &Index) -> Expr {
        let per_byte = 8 / self.bits;
        let level =
            |n: usize| self.level.substitute(&[(self.depth, position * per_byte + n as i64)]);
        self.joined(&Vec::from_iter((0..per_byte).map(level)))
    }

    /// Files usually pack levels in the same way. Packing is then a copy, which is much faster.
    fn joined(&self, levels: &[Expr]) -> Expr {
        if let Kind::Select(condition, ..) = levels[0].kind() {
            let branches = levels.iter().map(|level| match level.kind() {
                Kind::Select(own, a, b) if own == condition => Some((a.clone(), b.clone())),
                _ => None,
            });
            if let Some((a, b)) = branches.collect::<Option<(Vec<_>, Vec<_>)>>() {
                let (a, b) = (self.joined(&a), self.joined(&b));
                let is_padded = b.as_const().is_some_and(|it| it.int() == 0)
                    && a.as_load().is_some_and(|it| Expr::inside(it.guards.clone()) == *condition);
                return if is_padded { a } else { condition.select(a, b) };
            }
        }
        if levels.iter().all(|level| level.folded().is_some_and(|it| it.int() == 0)) {
            return Expr::constant(0.0, DType::U8);
        }
        let shifts = (0..).step_by(self.bits);
        let mut fields = levels.iter().map(|level| self.field(level)).zip(shifts.clone());
        match self.field(&levels[0]) {
            Some((byte, _)) if fields.all(|(field, shift)| field == Some((byte, shift))) => {
                byte.clone()
            }
            _ => {
                let moved = levels.iter().zip(shifts).map(|(level, shift)| level << shift);
                moved.reduce(|a, b| a | b).expect("a byte has a level").cast(DType::U8)
            }
        }
    }

    /// The byte that `level` is some bits of, and the lowest of those.
    fn field<'a>(&self, level: &'a Expr) -> Option<(&'a Expr, i64)> {
        let number = |x: &Expr| x.folded().map(|it| it.int());
        let unmasked = match level.as_binary(BinaryOp::And) {
            Some((x, mask)) if number(mask)? == (1 << self.bits) - 1 => x,
            _ => Some(level).filter(|_| self.bits == 8)?,
        };
        let (wide, shift) = match unmasked.as_binary(BinaryOp::Shr) {
            Some((x, shift)) => (x, number(shift)?),
            None => (unmasked, 0),
        };
        let Kind::Cast(_, byte) = wide.kind() else { return None };
        (byte.dtype() == DType::U8).then_some((byte, shift))
    }
}

/// Looks through casts, and into each part of a concatenation.
fn parts(value: &Expr) -> Option<Parts> {
    match value.kind() {
        Kind::Cast(_, inner) if inner.dtype().is_float() && !inner.dtype().is_narrow() => {
            parts(inner)
        }
        Kind::Const(number) if number.float() == 0.0 => {
            let [level, scale] = [DType::I32, DType::F32].map(|dtype| Expr::constant(0.0, dtype));
            Some(Parts { level, zero: None, scale })
        }
        Kind::Select(condition, a, b) if matches!(condition.kind(), Kind::InBounds(_)) => {
            let (a, b) = (parts(a)?, parts(b)?);
            let zero = match (a.zero, b.zero) {
                (Some(a), Some(b)) if a != b => Some(condition.select(a, b)),
                (a, b) => a.or(b),
            };
            let [level, scale] =
                [(a.level, b.level), (a.scale, b.scale)].map(|(a, b)| condition.select(a, b));
            Some(Parts { level, zero, scale })
        }
        Kind::Binary(BinaryOp::Mul, a, b) if value.dtype() == DType::F32 => {
            [(a, b), (b, a)].into_iter().find_map(|(steps, scale)| {
                let steps = integer(steps)?;
                let (level, zero) = match steps.as_binary(BinaryOp::Sub) {
                    Some((level, zero)) => (level.clone(), zero.clone()),
                    None => (steps, Expr::constant(0.0, DType::I32)),
                };
                Some(Parts { level, zero: Some(zero), scale: scale.clone() })
            })
        }
        _ => None,
    }
}

/// A float as an `i32`, if it is made from narrow integers.
fn integer(value: &Expr) -> Option<Expr> {
    let found = match value.kind() {
        Kind::Cast(_, inner) if !inner.dtype().is_float() => {
            range(inner).map(|_| inner.cast(DType::I32))?
        }
        Kind::Const(number) if number.float().fract() == 0.0 && number.float().abs() < 256.0 => {
            Expr::constant(number.float(), DType::I32)
        }
        Kind::Binary(BinaryOp::Sub, a, b) => integer(a)? - integer(b)?,
        _ => return None,
    };
    Some(found)
}

/// The least and the greatest value of an integer that is made from bytes.
fn range(value: &Expr) -> Option<(i64, i64)> {
    let of_type = match value.dtype() {
        DType::U8 => Some((0, u8::MAX.into())),
        DType::I8 => Some((i8::MIN.into(), i8::MAX.into())),
        DType::I32 => None,
        narrow @ (DType::I4 | DType::U4 | DType::I2 | DType::U2) => {
            let (least, most) = narrow.limits();
            Some((least as i64, most as i64))
        }
        _ => return None,
    };
    let found = || match value.kind() {
        Kind::Const(number) => Some((number.int(), number.int())),
        Kind::Cast(_, inner) => range(inner),
        Kind::Binary(BinaryOp::And, _, mask) => {
            Some((0, mask.as_const()?.int())).filter(|it| it.1 >= 0)
        }
        Kind::Binary(BinaryOp::Xor, a, b) => range(a).zip(range(b)).and_then(|(a, b)| {
            let bound = || (a.1.max(b.1) as u64 + 1).next_power_of_two() as i64;
            (a.0.min(b.0) >= 0).then(|| (0, bound() - 1))
        }),
        Kind::Binary(BinaryOp::Sub, a, b) => {
            range(a).zip(range(b)).map(|(a, b)| (a.0 - b.1, a.1 - b.0))
        }
        Kind::Select(_, a, b) => range(a).zip(range(b)).map(|(a, b)| (a.0.min(b.0), a.1.max(b.1))),
        _ => None,
    };
    let is_exact = |&(low, high): &(i64, i64)| of_type.is_none_or(|it| it.0 <= low && high <= it.1);
    found().filter(is_exact).or(of_type)
}
