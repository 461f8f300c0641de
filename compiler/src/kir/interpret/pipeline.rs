//! Executes the instructions of [`Pipeline`].

use kernym_format::manifest::TensorMap;

use super::cluster::Cluster;
use super::memory::{aligned, argument_address};
use crate::kir::hopper::{SWIZZLE_ALIGNMENT, SWIZZLED_ROW_BYTES};
use crate::kir::pipeline::{MBARRIER_BYTES, Pipeline};
use crate::kir::{CHUNK_BYTES, Value};

impl Cluster<'_> {
    /// Whether the instruction is done. Only a wait may not be, and it is then tried again.
    pub fn pipeline(&mut self, instruction: &Pipeline, active: &[bool]) -> Result<bool, String> {
        for thread in (0..active.len()).filter(|&thread| active[thread]) {
            let values = &self.values;
            let get = |value: Value| values[value.0][thread].int();
            match *instruction {
                Pipeline::Init { barrier, arrivals } => {
                    let address = aligned(get(barrier), MBARRIER_BYTES)?;
                    self.memory.write(thread, address, &[0; MBARRIER_BYTES])?;
                    self.memory.ordering.init_barrier(address, arrivals);
                }
                Pipeline::Arrive { barrier, rank } => {
                    let (own, rank) = (get(barrier), rank.map(get));
                    let address = self.in_block(own, thread, rank)?;
                    self.memory.ordering.arrive(address, 0)?;
                }
                Pipeline::Expect { barrier, bytes } => {
                    self.memory.ordering.arrive(get(barrier), bytes)?
                }
                Pipeline::Wait { barrier, parity } => {
                    if !self.memory.ordering.try_wait(get(barrier), get(parity))? {
                        return Ok(false);
                    }
                }
                Pipeline::CopyTile { map, to, barrier, coordinates, is_multicast } => {
                    let ([to, barrier], coordinates) =
                        ([to, barrier].map(get), coordinates.map(get));
                    let panel =
                        self.read_box(thread, self.function.tensor_maps[map], coordinates)?;
                    let ranks = match is_multicast {
                        true => (0..self.grid.cluster_blocks as i64).map(Some).collect(),
                        false => vec![None],
                    };
                    for rank in ranks {
                        let to = aligned(self.in_block(to, thread, rank)?, SWIZZLE_ALIGNMENT)?;
                        let barrier = self.in_block(barrier, thread, rank)?;
                        self.memory.copy_tile(to, &panel, barrier)?;
                    }
                }
            }
        }
        Ok(true)
    }

    /// The same place as the thread's `address`, in the block that has this `rank` if there is one.
    fn in_block(&mut self, address: i64, thread: usize, rank: Option<i64>) -> Result<i64, String> {
        let own = (thread / self.grid.block_threads) as i64;
        let Some(rank) = rank.filter(|&rank| rank != own) else { return Ok(address) };
        if !(0..self.grid.cluster_blocks as i64).contains(&rank) {
            return Err(format!("the cluster has no block {rank}"));
        }
        self.memory.access_remotely()?;
        Ok(address + (rank - own) * self.grid.scratch_stride() as i64)
    }

    /// The swizzled panel that a copy gives.
    fn read_box(
        &mut self,
        thread: usize,
        map: TensorMap,
        [first_column, first_row, unit]: [i64; 3],
    ) -> Result<Vec<u8>, String> {
        const SIZE: usize = TensorMap::ELEMENT_BYTES;
        let sizes = &self.function.sizes;
        let [rows, columns, pitch] = map.shape(|at| sizes[at] as u64).map(|it| it as i64);
        let start = argument_address(map.argument) + unit * TensorMap::UNIT_BYTES as i64;
        aligned(pitch * SIZE as i64, TensorMap::UNIT_BYTES)?;
        let group = map.rows_per_thread.map(|count| 4 * count as i64);
        if group.is_some_and(|group| unit != 0 || rows % group != 0 || first_row % group != 0) {
            return Err("a copy that reorders rows does not take whole groups of them".into());
        }
        let mut panel = vec![0; map.box_rows * SWIZZLED_ROW_BYTES];
        for (line, bytes) in panel.chunks_mut(SWIZZLED_ROW_BYTES).enumerate() {
            for element in 0..TensorMap::BOX_COLUMNS {
                let (row, column) =
                    (first_row + map.source_row(line) as i64, first_column + element as i64);
                if (0..rows).contains(&row) && (0..columns).contains(&column) {
                    let address = start + (row * pitch + column) * SIZE as i64;
                    let place = (element * SIZE) ^ (line % 8 * CHUNK_BYTES);
                    bytes[place..][..SIZE]
                        .copy_from_slice(self.memory.read(thread, address, SIZE)?);
                }
            }
        }
        Ok(panel)
    }
}
