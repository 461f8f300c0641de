//! Recurrent layers whose weights stay on a GPU's chip.

use crate::recurrent::{GRU, LSTM, layer, schedule};
use crate::support::*;

#[test]
fn a_block_holds_a_small_layers_weights() {
    let schedule = schedule(&layer(LSTM, [4, 3, 21]).0, CUDA);
    assert!(schedule.contains("persistent recurrence, 1 entries to 1 x"), "{schedule}");
}

#[test]
fn a_cluster_shares_a_layers_weights() {
    for (program, sizes, expected) in [
        (LSTM, [3, 1, 256], "1 entries to 8 x 256 threads, 100%"),
        (LSTM, [2, 17, 203], "2 entries to 8 x"),
        (GRU, [3, 2, 250], "to 8 x"),
        // Its weights fill the registers and shared memory, and the rest are read at every step.
        (LSTM, [2, 1, 512], "1 entries to 8 x 256 threads, 65%"),
    ] {
        let (model, inputs) = layer(program, sizes);
        let schedule = schedule(&model, HOPPER);
        assert!(schedule.contains(expected), "{schedule}");
        check_with(&model, &inputs, &tuned(HOPPER), F32_TOLERANCE);
    }
}
