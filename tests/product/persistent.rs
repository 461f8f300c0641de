//! The persistent kernels that TMA feeds. They are compiled for a GPU of four multiprocessors, so that
//! each block takes several tiles of a problem that is small enough to interpret.

use kernym::{Arch, DType, Dimensions, GpuResources, Model, Target};
use kernym_compiler::Choices;

use crate::masks::{self, HALF_TOLERANCE};
use crate::support::*;
use crate::tilings::{check_candidates, check_choices, product};

/// The interpreter gets at most this many candidates, evenly spaced.
const INTERPRETED: usize = 6;

pub fn small_hopper() -> Target {
    let (multiprocessors, warp_size, registers) = (4, 32, 64 << 10);
    let (shared_bytes, l2_bytes) = (228 << 10, 50 << 20);
    let resources = GpuResources { multiprocessors, warp_size, registers, shared_bytes, l2_bytes };
    Target::Cuda(Arch::HOPPER.with_resources(resources).unwrap())
}

/// Checks the persistent candidates of the model's first choice, and gives their schedules.
pub fn check_persistent(build: impl Fn() -> (Model, Tensors) + Sync, tolerance: f64) -> String {
    let options = tuned(small_hopper());
    let decision = build().0.plan(&options).unwrap().decisions()[0].clone();
    let mut all = Vec::from_iter(decision.candidates.iter().filter(|it| it.contains("persistent")));
    all.sort();
    assert!(!all.is_empty(), "{decision:?}");
    let choices =
        all.iter().map(|&it| (Choices::from([(decision.problem.clone(), it.clone())]), it.clone()));
    let step = all.len().div_ceil(INTERPRETED) | 1;
    check_choices(build, &options, choices.collect(), step, tolerance)
}

fn program(text: &str, dimensions: &Dimensions, shapes: &[(&str, &[usize])]) -> (Model, Tensors) {
    let input = |(&(name, shape), seed): (&(&str, &[usize]), u64)| {
        (name.into(), convert(&random(shape, seed), DType::F16))
    };
    (
        Model::from_text("test.kn", text, dimensions).unwrap(),
        shapes.iter().zip(1..).map(input).collect(),
    )
}

#[test]
fn ragged_products_wrap_the_ring_over_several_tiles() {
    let tried = check_persistent(|| product([390, 200, 300], DType::F16, false), F32_TOLERANCE);
    for kind in ["ping-pong", "cooperative", "multicast"] {
        assert!(tried.contains(kind), "{tried}");
    }
    check_persistent(|| product([130, 72, 520], DType::Bf16, true), F32_TOLERANCE);
}

#[test]
fn copies_put_a_threads_columns_side_by_side() {
    let text =
        "task layer(a: f16[270, 72], b: f16[416, 72], bias: f16[416], x: f16[270, 416]) -> out {
        out[i, j] = f16(sum[k](f32(a[i, k]) * f32(b[j, k])) + f32(bias[j]) + f32(x[i, j]))
    }";
    let shapes: [(_, &[usize]); 4] =
        [("a", &[270, 72]), ("b", &[416, 72]), ("bias", &[416]), ("x", &[270, 416])];
    let tried = check_persistent(|| program(text, &Dimensions::default(), &shapes), HALF_TOLERANCE);
    assert!(tried.contains("reordered"), "{tried}");
}

#[test]
fn batches_and_open_sizes_reach_the_tensor_maps() {
    let text = "task product(a: f16[3, rows, 72], b: f16[3, columns, 72]) -> out {
        out[n, i, j] = sum[k](f32(a[n, i, k]) * f32(b[n, j, k]))
    }";
    let mut dimensions = Dimensions::default();
    dimensions.ranges = [("rows".into(), 1..=400), ("columns".into(), 1..=400)].into();
    let shapes: [(_, &[usize]); 2] = [("a", &[3, 131, 72]), ("b", &[3, 37, 72])];
    check_persistent(|| program(text, &dimensions, &shapes), F32_TOLERANCE);
}

#[test]
fn rows_that_tma_cannot_address_keep_the_other_kernel() {
    let (model, _) = product([390, 204, 300], DType::F16, false);
    let plan = model.plan(&tuned(small_hopper())).unwrap();
    assert!(plan.decisions()[0].candidates.iter().all(|it| !it.contains("persistent")));
}

#[test]
fn attention_takes_tiles_of_uneven_lengths() {
    for (sizes, masked) in [([330, 330, 24], masks::CAUSAL), ([70, 400, 72], "score[h, i, j]")] {
        check_persistent(|| masks::attention(DType::F16, sizes, masked, [0, 0]), HALF_TOLERANCE);
    }
}

#[test]
fn grouped_heads_that_end_within_a_tile_are_each_computed_once() {
    let text = "task attention(q: f16[3, 200, 16], k: f16[200, 16], v: f16[200, 16]) -> out {
        score[h, i, j] = if j <= i then sum[d](f32(q[h, i, d]) * f32(k[j, d])) else -inf
        weight[h, i, j] = exp(score[h, i, j] - max[l](score[h, i, l]))
        out[h, i, d] = sum[j](weight[h, i, j] * f32(v[j, d])) / sum[j](weight[h, i, j])
    }";
    let shapes: [(_, &[usize]); 3] = [("q", &[3, 200, 16]), ("k", &[200, 16]), ("v", &[200, 16])];
    let build = || program(text, &Dimensions::default(), &shapes);
    check_persistent(build, HALF_TOLERANCE);
    check_candidates(build, HOPPER, None, HALF_TOLERANCE);
}

/// The queries of a group's heads are rows of one matrix, but only those of one head are evenly spaced.
#[test]
fn grouped_queries_are_copied_a_tile_at_a_time() {
    let text = "task attention(q: f16[128, 4, 16], k: f16[128, 2, 16], v: f16[128, 2, 16]) -> out {
        score[h, i, j] = if j <= i then sum[d](f32(q[i, h, d]) * f32(k[j, h // 2, d])) else -inf
        weight[h, i, j] = exp(score[h, i, j] - max[l](score[h, i, l]))
        out[h, i, d] = sum[j](weight[h, i, j] * f32(v[j, h // 2, d])) / sum[j](weight[h, i, j])
    }";
    let shapes: [(_, &[usize]); 3] =
        [("q", &[128, 4, 16]), ("k", &[128, 2, 16]), ("v", &[128, 2, 16])];
    check_persistent(|| program(text, &Dimensions::default(), &shapes), HALF_TOLERANCE);
}
