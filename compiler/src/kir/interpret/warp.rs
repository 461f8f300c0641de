//! The instructions that a warp executes together, with the layouts that the PTX manual specifies.

use kernym_format::DType;

use super::memory::Memory;
use crate::dsl::Scalar;
use crate::kir::WARP;

/// Whether some warp has both active and inactive threads.
pub(super) fn diverges(active: &[bool]) -> bool {
    active.chunks(WARP).any(|warp| warp.contains(&true) && warp.contains(&false))
}

/// `ldmatrix.x4`: thread `8f + r` points at row `r` of fragment `f`, and thread `4r + p` receives
/// pair `p` of row `r` of each fragment.
pub(super) fn ldmatrix(
    memory: &mut Memory,
    rows: &[Scalar],
    transposed: bool,
    dtype: DType,
    active: &[bool],
) -> Result<Vec<Scalar>, String> {
    let mut values = vec![Scalar::Float(0.0); rows.len() * 8];
    for (slot, value) in values.iter_mut().enumerate().filter(|(slot, _)| active[slot / 8]) {
        let (thread, fragment) = (slot / 8, slot % 8 / 2);
        let (row, column) = (thread % WARP / 4, thread % 4 * 2 + slot % 2);
        let (row, column) = if transposed { (column, row) } else { (row, column) };
        let start = rows[thread / WARP * WARP + fragment * 8 + row].int();
        *value = Scalar::read(memory.read_chunk(thread, start)?, column, dtype);
    }
    Ok(values)
}

/// `mma.m16n8k16`, `m16n8k8` for `f32` or `m16n8k32` for bytes, with a row-major `a` and a column-major `b`.
pub(super) fn mma(a: &[Scalar], b: &[Scalar], sums: &[Scalar], dtype: DType) -> Vec<Scalar> {
    // A register holds this many consecutive elements along the inner dimension. The registers of
    // a row are spread over four consecutive threads.
    let packed = size_of::<u32>() / dtype.size();
    let rounded =
        |x: Scalar| if dtype == DType::F32 { to_tf32(x.float() as f32) } else { x.float() };
    let element = |(slot, sum): (usize, &Scalar)| {
        let (thread, first) = (slot / 4, slot / 4 / WARP * WARP);
        let (row, column) = (thread % WARP / 4 + slot % 4 / 2 * 8, thread % 4 * 2 + slot % 2);
        let term = |k: usize| {
            let (holder, half, within) = (first + k / packed % 4, k / packed / 4, k % packed);
            let left = a[((holder + row % 8 * 4) * 4 + half * 2 + row / 8) * packed + within];
            let right = b[((holder + column * 4) * 2 + half) * packed + within];
            rounded(left) * rounded(right)
        };
        accumulate(*sum, (0..8 * packed).map(term).sum())
    };
    sums.iter().enumerate().map(element).collect()
}

/// Adds `terms` to a sum of `f32`, or to one of `i32`, which wraps.
pub(super) fn accumulate(sum: Scalar, terms: f64) -> Scalar {
    match sum {
        Scalar::Float(sum) => Scalar::Float(sum + terms).fit(DType::F32),
        Scalar::Int(sum) => Scalar::Int(sum + terms as i64).fit(DType::I32),
    }
}

/// Rounds to 10 bits of fraction, with ties away from zero.
fn to_tf32(x: f32) -> f64 {
    if x.is_finite() { f32::from_bits((x.to_bits() + 0x1000) & !0x1fff) } else { x }.into()
}
