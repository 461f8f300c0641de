//! Recurrent layers, whose steps multiply the state by weights.

use kernym::{Model, Stage, Target};

use crate::support::*;

/// Part 0 of its state is the output, and part 1 the cell.
pub const LSTM: &str = "task lstm(x: f32[s, b, G4], r: f32[G4, G1]) -> h {
    scan h[t, p < 2, a, j < G1] = if p == 0 then sigmoid(gate[a, j + G1]) * tanh(cell[a, j]) else cell[a, j]
        from 0.5
    where {
        sums[a, g] = sum[k](h[t - 1, 0, a, k] * r[g, k])
        gate[a, g] = sums[a, g] * 0.2 + x[t, a, g]
        cell[a, j < G1] = sigmoid(gate[a, j + G2]) * h[t - 1, 1, a, j] + sigmoid(gate[a, j]) * tanh(gate[a, j + G3])
    }
}";

/// It runs backwards, and its second product reads the first through the reset gate.
pub const GRU: &str = "task gru(x: f32[s, b, G1], r: f32[G2, G1], w: f32[G1, G1]) -> h {
    scan h[t, a, j] = sigmoid(sums[a, j + G1] * 0.2) * h[t + 1, a, j] + tanh(mixed[a, j] * 0.2 + x[t, a, j])
        from x[0, a, j]
    where {
        sums[a, g] = sum[k](h[t + 1, a, k] * r[g, k])
        reset[a, j < G1] = sigmoid(sums[a, j] * 0.2) * h[t + 1, a, j]
        mixed[a, j] = sum[k](w[k, j] * reset[a, k])
    }
}";

/// `G1` to `G4` in `program` stand for multiples of the width.
pub fn layer(program: &str, [steps, batch, width]: [usize; 3]) -> (Model, Tensors) {
    let shapes: &[(&str, &[usize])] = match program {
        LSTM => &[("x", &[steps, batch, 4 * width]), ("r", &[4 * width, width])],
        _ => &[("x", &[steps, batch, width]), ("r", &[2 * width, width]), ("w", &[width, width])],
    };
    let input =
        |(seed, (name, shape)): (u64, &(&str, &[usize]))| (name.to_string(), random(shape, seed));
    let inputs: Tensors = (0..).zip(shapes).map(input).collect();
    let fill = |text: String, n: usize| text.replace(&format!("G{n}"), &(n * width).to_string());
    let dimensions = dimensions_of(&inputs);
    (
        Model::from_text("layer.kn", &(1..=4).fold(program.into(), fill), &dimensions).unwrap(),
        inputs,
    )
}

pub fn schedule(model: &Model, target: Target) -> String {
    model.plan(&tuned(target)).unwrap().text(Stage::Schedule).unwrap()
}

#[test]
fn small_layers_run_on_every_target() {
    for (program, sizes) in [(LSTM, [4, 3, 21]), (GRU, [3, 1, 36]), (GRU, [1, 7, 5])] {
        let (model, inputs) = layer(program, sizes);
        assert!(schedule(&model, Target::default()).contains("recurrence"));
        check(&model, &inputs);
    }
}

#[test]
fn the_entries_of_a_batch_share_constant_weights() {
    let program = "task layer(x: f32[3, b, 37]) -> h {
        r[j < 37, k < 37] = sin(f32(j * 37 + k))
        scan h[t, a, j] = tanh(x[t, a, j] + mixed[a, j]) from 0.5 where {
            mixed[a, j] = sum[k](h[t - 1, a, k] * r[j, k])
        }
    }";
    for batch in [1, 3, 19] {
        let inputs = Tensors::from([("x".into(), random(&[3, batch, 37], 0))]);
        let model = Model::from_text("layer.kn", program, &dimensions_of(&inputs)).unwrap();
        for target in targets().into_iter().filter(|target| matches!(target, Target::Cpu(_))) {
            assert!(schedule(&model, target).contains("tiled recurrence"));
            check_with(&model, &inputs, &tuned(target), F32_TOLERANCE);
        }
    }
}
