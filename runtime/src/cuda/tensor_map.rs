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

/// `pointers` and `sizes` are the launch's arguments. Validation has checked that `map` fits them.
pub(super) fn encode(
    map: &TensorMap,
    pointers: &[u64],
    sizes: &[u64],
) -> Result<CUtensorMap, DriverError> {
    let [rows, columns, pitch] = map.shape(|position| sizes[position]);
    let unit = TensorMap::UNIT_BYTES as u64;
    // The driver refuses an empty matrix, which no kernel copies from.
    let extents = [columns.max(1), rows.max(1), UNITS];
    let strides = [pitch.saturating_mul(TensorMap::ELEMENT_BYTES as u64).max(unit), unit];
    let tile = [TensorMap::BOX_COLUMNS as u32, map.box_rows as u32, 1];
    // SAFETY: each array has as many items as a map of rank three takes. The call writes the map, and
    // does not touch the tensor.
    unsafe {
        output(|encoded| {
            sys::cuTensorMapEncodeTiled(
                encoded,
                CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_UINT16,
                extents.len() as u32,
                ptr::without_provenance_mut(pointers[map.argument] as usize),
                extents.as_ptr(),
                strides.as_ptr(),
                tile.as_ptr(),
                [1; 3].as_ptr(),
                CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE,
                CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_128B,
                CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            )
        })
    }
}
