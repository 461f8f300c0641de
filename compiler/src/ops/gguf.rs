//! GGUF's formats of quantised blocks, as ONNX's DequantizePacked specifies them.

use kernym_format::DType;

use crate::dsl::{Expr, Index, TaskBuilder, TensorRef, TensorType};
use crate::error::{Result, refuse};
use crate::size::Size;

#[derive(Clone, Copy)]
pub(crate) struct Format {
    elements: usize,
    bytes: usize,
    /// The `f32` at a position in a block.
    decode: fn(&Block, &Index) -> Expr,
}

impl Format {
    /// None for an unknown name, and for the IQ formats of under 4 bits, which need large codebooks.
    pub fn named(name: &str) -> Option<Self> {
        let of = |elements, bytes, decode| Some(Self { elements, bytes, decode });
        match name {
            "q1_0" => of(128, 18, |b, j| scaled(b.plane(2, 1, 1, j) * 2 - 1, b.half(0))),
            "q2_0" => of(64, 18, |b, j| scaled(b.plane(2, 2, 1, j) - 1, b.half(0))),
            "q4_0" => of(32, 18, |b, j| scaled(b.plane(2, 4, 16, j) - 8, b.half(0))),
            "q4_1" => of(32, 20, |b, j| scaled(b.plane(4, 4, 16, j), b.half(0)) + b.half(2)),
            "q5_0" => of(32, 22, |b, j| scaled(five_bits(b, 2, j) - 16, b.half(0))),
            "q5_1" => of(32, 24, |b, j| scaled(five_bits(b, 4, j), b.half(0)) + b.half(2)),
            "q8_0" => of(32, 34, |b, j| scaled(b.signed(j + 2), b.half(0))),
            "q8_1" => of(32, 36, |b, j| scaled(b.signed(j + 4), b.half(0))),
            "q2_k" => of(256, 84, q2_k),
            "q3_k" => of(256, 110, q3_k),
            "q4_k" => of(256, 144, |b, j| with_six_bit_scales(b, j, b.plane(16, 4, 32, j))),
            "q5_k" => of(256, 176, |b, j| {
                with_six_bit_scales(b, j, b.plane(48, 4, 32, j) | b.plane(16, 1, 32, j) << 4)
            }),
            "q6_k" => of(256, 210, q6_k),
            "q8_k" => of(256, 292, |b, j| scaled(b.signed(j + 4), b.single(0))),
            "iq4_nl" => of(32, 18, |b, j| scaled(non_linear(b.plane(2, 4, 16, j)), b.half(0))),
            "iq4_xs" => of(256, 136, iq4_xs),
            "tq1_0" => of(256, 54, tq1_0),
            "tq2_0" => of(256, 66, |b, j| scaled(b.plane(0, 2, 32, j) - 1, b.half(64))),
            "mxfp4" => of(32, 17, mxfp4),
            "nvfp4" => of(64, 36, nvfp4),
            _ => None,
        }
    }

    pub fn dequantize(
        self,
        task: &mut TaskBuilder,
        bytes: &TensorRef,
        result: &TensorType,
    ) -> Result<TensorRef> {
        let (Self { elements, .. }, shape) = (self, &result.shape);
        result.check()?;
        if !shape.last().is_some_and(|length| length.is_multiple_of(elements)) {
            refuse!("the rows of {shape:?} are not whole blocks of {elements}");
        }
        let needed: Size = result.elements() / elements * self.bytes;
        if bytes.dtype() != DType::U8 || bytes.ty.rank() != 1 || !bytes.shape()[0].equals(needed)? {
            refuse!("{result} takes a list of {needed} bytes, not {}", bytes.ty);
        }
        Ok(task.map_as("dequantize", result.dtype, shape, |i| {
            let position = Index::flatten(i, shape);
            let block = Block { bytes, start: &position / elements * self.bytes };
            (self.decode)(&block, &(position % elements)).cast(result.dtype)
        }))
    }
}

/// The bytes of one block. Its integers are read as `i32`.
struct Block<'a> {
    bytes: &'a TensorRef,
    start: Index,
}

impl Block<'_> {
    fn byte(&self, offset: impl Into<Index>) -> Expr {
        self.bytes.at([&self.start + offset.into()]).cast(DType::I32)
    }

    fn signed(&self, offset: Index) -> Expr {
        self.byte(offset).cast(DType::I8).cast(DType::I32)
    }

    fn pair(&self, offset: i64) -> Expr {
        self.byte(offset) | self.byte(offset + 1) << 8
    }

    fn half(&self, offset: i64) -> Expr {
        self.pair(offset).cast(DType::U16).bitcast(DType::U16, DType::F16)
    }

    fn single(&self, offset: i64) -> Expr {
        (self.pair(offset) | self.pair(offset + 2) << 16).bitcast(DType::I32, DType::F32)
    }

    /// Field `j` of those from `offset` on. Each `run` of bytes gives all its lowest `bits`, then all
    /// its next ones, and so on.
    fn plane(&self, offset: i64, bits: i64, run: i64, j: &Index) -> Expr {
        let byte = self.byte(j / (run * 8 / bits) * run + j % run + offset);
        byte >> int(j / run % (8 / bits) * bits) & ((1 << bits) - 1)
    }
}

fn int(index: Index) -> Expr {
    Expr::from(index).cast(DType::I32)
}

fn scaled(level: Expr, scale: Expr) -> Expr {
    level.cast(DType::F32) * scale
}

fn five_bits(b: &Block, offset: i64, j: &Index) -> Expr {
    b.plane(offset + 4, 4, 16, j) | b.plane(offset, 1, 1, j) << 4
}

fn q2_k(b: &Block, j: &Index) -> Expr {
    let both = b.byte(j / 16);
    scaled(b.plane(16, 2, 32, j), scaled(&both & 15, b.half(80))) - scaled(both >> 4, b.half(82))
}

fn q3_k(b: &Block, j: &Index) -> Expr {
    let scale = b.plane(96, 4, 8, &(j / 16)) | b.plane(104, 2, 4, &(j / 16)) << 4;
    let level = b.plane(32, 2, 32, j) | b.plane(0, 1, 32, j) << 2;
    scaled(level - 4, scaled(scale - 32, b.half(108)))
}

/// Each 32 levels have a scale and a minimum of 6 bits. The first four of each have a byte each,
/// whose top bits belong to the last four.
fn with_six_bit_scales(b: &Block, j: &Index, level: Expr) -> Expr {
    let column = j / 32 % 4;
    let six_bits = |offset: i64, shift: i64| {
        let (own, shared) = (b.byte(&column + offset), b.byte(&column + 12));
        int(j.clone()).less_than(128).select(&own & 63, shared >> shift & 15 | &own >> 6 << 4)
    };
    scaled(level, scaled(six_bits(4, 0), b.half(0))) - scaled(six_bits(8, 4), b.half(2))
}

fn q6_k(b: &Block, j: &Index) -> Expr {
    let level = b.plane(0, 4, 64, j) | b.plane(128, 2, 32, j) << 4;
    scaled(level - 32, scaled(b.signed(j / 16 + 192), b.half(208)))
}

fn non_linear(code: Expr) -> Expr {
    const LEVELS: [i64; 16] =
        [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];
    let zero = Expr::constant(0.0, DType::I32);
    (0..)
        .zip(LEVELS)
        .fold(zero, |others, (n, level): (i64, _)| code.equals(n).select(level, others))
}

fn iq4_xs(b: &Block, j: &Index) -> Expr {
    let scale = b.plane(4, 4, 1, &(j / 32)) | b.plane(2, 2, 1, &(j / 32)) << 4;
    scaled(non_linear(b.plane(8, 4, 16, j)), scaled(scale - 32, b.half(0)))
}

/// A byte is a fraction in base 3. Runs of 32 and 16 bytes have five digits each, and then one of 4
/// has four.
fn tq1_0(b: &Block, j: &Index) -> Expr {
    let position = int(j.clone());
    let by_run = |[a, b, c]: [Expr; 3]| {
        position.less_than(160).select(a, position.less_than(240).select(b, c))
    };
    let byte = by_run([j % 32, j % 16 + 32, j % 4 + 48].map(|offset| b.byte(offset)));
    let digit = by_run([j / 32, j / 16 - 10, j / 4 - 60].map(int));
    let fraction = (byte * Expr::from(3).pow(digit)) & 255;
    scaled(((fraction * 3) >> 8) - 1, b.half(52))
}

/// Twice the `f4e2m1` that has this code. Adding zero drops the sign of -0.
fn doubled_float(code: Expr) -> Expr {
    code.cast(DType::U4).bitcast(DType::U4, DType::F4E2M1).cast(DType::F32) * 2.0 + 0.0
}

fn mxfp4(b: &Block, j: &Index) -> Expr {
    let exponent = b.byte(0);
    let half_scale =
        exponent.less_than(2).select(Expr::from(1 << 21) << &exponent, (&exponent - 1) << 23);
    doubled_float(b.plane(1, 4, 16, j)) * half_scale.bitcast(DType::I32, DType::F32)
}

/// The scale is an `f8e4m3fn` with no sign, in which the code of NaN means zero.
fn nvfp4(b: &Block, j: &Index) -> Expr {
    let code = b.byte(j / 16);
    let (exponent, fraction) = (&code >> 3 & 15, &code & 7);
    let steps = exponent.equals(0).select(&fraction * 2, (&fraction + 8) << &exponent);
    let half_scale = code.equals(127).select(0, steps).cast(DType::F32) / 2048.0;
    doubled_float(b.plane(4, 4, 8, j)) * half_scale
}
