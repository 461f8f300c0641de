//! Codes of a few bits, packed into words from the low bits up.

use kernym_format::DType;

use crate::dsl::{Expr, Index, TaskBuilder, TensorRef};
use crate::error::{Result, refuse};
use crate::size::Size;

/// Each `group` of codes along `axis` makes one number in base `radix`, whose bits are packed.
#[derive(Clone, Copy)]
pub(crate) struct Packing {
    radix: i64,
    group: usize,
    axis: usize,
    /// How many bits a group takes.
    width: usize,
}

impl Packing {
    pub fn new(radix: i64, group: usize, axis: usize) -> Result<Self> {
        match radix.checked_pow(group as u32).filter(|_| (2..=256).contains(&radix)) {
            Some(count) => Ok(Self { radix, group, axis, width: (count - 1).ilog2() as usize + 1 }),
            None => refuse!(
                "cannot pack groups of {group} in base {radix}: the base must be between 2 and \
                 256, and a group must fit 63 bits"
            ),
        }
    }

    pub fn pack(self, task: &mut TaskBuilder, codes: &TensorRef, word: DType) -> Result<TensorRef> {
        if codes.dtype() != DType::U8 {
            refuse!("the codes must be u8, not {}", codes.dtype());
        }
        let count = codes.shape()[self.axis];
        let shape = self.resized(codes, self.words(count, word)?);
        let groups = task.map("groups", &self.resized(codes, count.div_ceil(self.group)), |i| {
            let first = &i[self.axis] * self.group;
            let digit = |n: usize| self.read(codes, i, &first + n as i64);
            (1..self.group).fold(digit(0), |sum, n| sum + digit(n) * self.radix.pow(n as u32))
        });
        Ok(task
            .map("pack", &shape, |i| self.field(&groups, i, [self.width, word.bits()]).cast(word)))
    }

    pub fn unpack(self, task: &mut TaskBuilder, x: &TensorRef, count: Size) -> Result<TensorRef> {
        let (given, needed) = (x.shape()[self.axis], self.words(count, x.dtype())?);
        if !given.equals(needed)? {
            refuse!("{count} codes take {needed} words, not {given}");
        }
        let groups = task.map("groups", &self.resized(x, count.div_ceil(self.group)), |i| {
            self.field(x, i, [x.dtype().bits(), self.width])
        });
        Ok(task.map("unpack", &self.resized(x, count), |i| {
            let number = self.read(&groups, i, &i[self.axis] / self.group);
            if self.group == 1 {
                return number.cast(DType::U8);
            }
            let place = Expr::from(&i[self.axis] % self.group).cast(number.dtype());
            (number / Expr::from(self.radix).pow(place) % self.radix).cast(DType::U8)
        }))
    }

    fn words(self, count: Size, word: DType) -> Result<Size> {
        if !matches!(word, DType::U8 | DType::U32) {
            refuse!("the words must be u8 or u32, not {word}");
        }
        Ok((count.div_ceil(self.group) * self.width).div_ceil(word.bits()))
    }

    fn resized(self, x: &TensorRef, length: Size) -> Vec<Size> {
        let mut shape = x.shape().to_vec();
        shape[self.axis] = length;
        shape
    }

    /// The element of `x` at `position` in the row of `index`, or zero past the row's end.
    fn read(self, x: &TensorRef, index: &[Index], position: Index) -> Expr {
        let mut index = index.to_vec();
        index[self.axis] = position;
        x.at_or(index, 0).cast(if self.width > 32 { DType::U64 } else { DType::U32 })
    }

    /// Takes each row of `x` for a stream with `from` bits in each element, and cuts that into fields
    /// of `to` bits. Gives the field at `index`.
    fn field(self, x: &TensorRef, index: &[Index], [from, to]: [usize; 2]) -> Expr {
        // `from` fields fill `to` elements. Counting bits only within those keeps indices small.
        let (period, bit) = (&index[self.axis] / from, &index[self.axis] % from * to);
        let first = period * to + &bit / from;
        let element = |n: usize| self.read(x, index, &first + n as i64);
        let skipped = Expr::from(bit % from).cast(element(0).dtype());
        let most_skipped = (0..from).map(|n| n * to % from).max().unwrap_or(0);
        let others = 1..(most_skipped + to).div_ceil(from);
        let bits = others.fold(element(0) >> &skipped, |bits, n| {
            bits | element(n) << (Expr::from((n * from) as i64) - &skipped)
        });
        bits & (u64::MAX >> (64 - to)) as i64
    }
}
