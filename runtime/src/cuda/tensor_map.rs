//! Has the driver encode a [`TensorMap`] for the addresses and the sizes of one launch.

use std::ptr;

use cudarc::driver::DriverError;
use cudarc::driver::sys::{
    self, CUtensorMap, CUtensorMapDataType, CUtensorMapFloatOOBfill, CUtensorMapInterleave,
    CUtensorMapL2promotion, CUtensorMapSwizzle,
};
use kernym_format::manifest::TensorMap;

use super::driver::output;

/// More than any tensor has, since kernels index with 31 bits.
const UNITS: u64 = 1 << 28;
const MAX_RANK: usize = 5;

/// `pointers` and `sizes` are the launch's arguments. Validation has checked that `map` fits them.
pub(super) fn encode(
    map: &TensorMap,
    pointers: &[u64],
    sizes: &[u64],
) -> Result<CUtensorMap, DriverError> {
    let [rows, columns, pitch] = map.shape(|position| sizes[position]);
    let unit = TensorMap::UNIT_BYTES as u64;
    let pitch = pitch.saturating_mul(TensorMap::ELEMENT_BYTES as u64).max(unit);
    // The extent, the stride and the box of each axis outside the columns. The driver refuses an
    // empty matrix, which no kernel copies from.
    let box_rows = map.box_rows as u64;
    let axes: &[[u64; 3]] = match map.rows_per_thread.map(|count| count as u64) {
        None => &[[rows.max(1), pitch, box_rows], [UNITS, unit, 1]],
        Some(count) => &[
            [2, pitch, 2],
            [4, pitch.saturating_mul(count), 4],
            [count / 2, pitch.saturating_mul(2), count / 2],
            [(rows / (4 * count)).max(1), pitch.saturating_mul(4 * count), box_rows / (4 * count)],
        ],
    };
    let (mut extents, mut strides) = ([columns.max(1); MAX_RANK], [0; MAX_RANK]);
    let mut tile = [TensorMap::BOX_COLUMNS as u32; MAX_RANK];
    for (axis, &[extent, stride, taken]) in axes.iter().enumerate() {
        (extents[axis + 1], strides[axis], tile[axis + 1]) = (extent, stride, taken as u32);
    }
    // SAFETY: each array has at least as many items as a map of that rank takes. The call writes the
    // map, and does not touch the tensor.
    unsafe {
        output(|encoded| {
            sys::cuTensorMapEncodeTiled(
                encoded,
                CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_UINT16,
                axes.len() as u32 + 1,
                ptr::without_provenance_mut(pointers[map.argument] as usize),
                extents.as_ptr(),
                strides.as_ptr(),
                tile.as_ptr(),
                [1; MAX_RANK].as_ptr(),
                CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE,
                CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_128B,
                CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            )
        })
    }
}
