//! The rows template on the GPU: a warp or a part of one takes a row, or a block takes a long one.

use crate::device::Device;
use crate::schedule::common::rows::{self, Extents, MAX_UNROLLED, MIN_LENGTH, Mapping};
use crate::schedule::template::{Built, Request};

const BLOCK_THREADS: usize = 256;
const SMALL_BLOCK: usize = 128;
const LANES: usize = 4;
/// Many short rows share a warp, so that each thread still has up to this many loads in flight.
const ROUNDS: usize = 4;
/// So many threads read a whole line of the cache.
const MIN_TEAM: usize = 8;
/// The map template has one thread for each row, so fewer rows than this leave most of a GPU idle.
const FEW_ROWS: usize = 1 << 12;

pub(super) fn build(request: &mut Request) -> Built {
    let Device { warp_size, cores, .. } = request.device;
    rows::build(request, |Extents { rows, length }| Mapping {
        team: match length {
            // A warp would wait for each round of loads in turn.
            _ if length > MAX_UNROLLED * LANES * warp_size => BLOCK_THREADS,
            // With multiprocessors to spare, one round of loads is quicker than several.
            _ if rows <= cores && length >= LANES * SMALL_BLOCK => SMALL_BLOCK,
            _ if rows >= FEW_ROWS => {
                length.div_ceil(LANES * ROUNDS).next_power_of_two().clamp(MIN_TEAM, warp_size)
            }
            _ => warp_size,
        },
        lanes: LANES,
        min_length: if rows < FEW_ROWS { MIN_LENGTH } else { warp_size },
        takes_strided: rows < FEW_ROWS && length >= warp_size,
    })
}
