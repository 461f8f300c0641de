//! The instructions that a warp carries out together, as the PTX manual lays them out.

use kernym_runtime::DType;

use super::memory::Memory;
use crate::dsl::Scalar;
use crate::kir::WARP;

pub(super) fn diverges(active: &[bool]) -> bool {
    active.chunks(WARP).any(|warp| warp.contains(&true) && warp.contains(&false))
}

/// `ldmatrix.x4`: thread `8f + r` points at row `r` of fragment `f`, and thread `4r + p` receives
/// pair `p` of row `r` of each fragment.
pub(super) fn load_fragments(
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

/// `mma.m16n8k16`, with `a` by rows and `b` by columns.
pub(super) fn matrix_mul_add(a: &[Scalar], b: &[Scalar], sums: &[Scalar]) -> Vec<Scalar> {
    let element = |(slot, sum): (usize, &Scalar)| {
        let (thread, first) = (slot / 4, slot / 4 / WARP * WARP);
        let (row, column) = (thread % WARP / 4 + slot % 4 / 2 * 8, thread % 4 * 2 + slot % 2);
        let term = |k: usize| {
            let left = a[(first + row % 8 * 4 + k % 8 / 2) * 8 + k / 8 * 4 + row / 8 * 2 + k % 2];
            let right = b[(first + column * 4 + k % 8 / 2) * 4 + k / 8 * 2 + k % 2];
            left.float() * right.float()
        };
        Scalar::Float(sum.float() + (0..16).map(term).sum::<f64>()).fit(DType::F32)
    };
    sums.iter().enumerate().map(element).collect()
}
