//! The GPU's templates for many small reductions: sliding windows, and short rows.

use kernym::{Dimensions, Model, Stage};

use crate::persistent::small_hopper;
use crate::support::*;

fn check_schedule(
    text: &str,
    dimensions: &Dimensions,
    shapes: &[(&str, &[usize])],
    schedule: &str,
) {
    let model = Model::from_text("test.kn", text, dimensions).unwrap();
    let inputs = shapes.iter().zip(1..).map(|(it, seed)| (it.0.into(), random(it.1, seed)));
    let options = tuned(small_hopper());
    let found = model.plan(&options).unwrap().text(Stage::Schedule).unwrap();
    assert!(found.contains(schedule), "{found}");
    check_with(&model, &inputs.collect(), &options, F32_TOLERANCE);
}

#[test]
fn a_depthwise_convolution_shares_loads_between_pixels() {
    for (width, taps, stride) in [(14, 7, 1), (13, 3, 1), (23, 5, 2)] {
        let (outputs, padding) = (usize::div_ceil(width, stride), taps / 2);
        let text = format!(
            "task conv(x: f32[9, {width}, 128], w: f32[128, {taps}, {taps}]) -> out {{
                out[y < 9, i < {outputs}, c] =
                    max(sum[r, s](x[y + r - {padding}, {stride} * i + s - {padding}, c] ?? 0 * w[c, r, s]), 0)
            }}"
        );
        let shapes: [(_, &[usize]); 2] = [("x", &[9, width, 128]), ("w", &[128, taps, taps])];
        check_schedule(&text, &Dimensions::default(), &shapes, "window");
    }
}

#[test]
fn a_pool_with_no_padding_stays_inside_an_image_of_any_width() {
    let text = "task pool(x: f32[11, width, 128]) -> out {
        out[y < 9, i < width - 2, c] = max[r < 3, s < 3](x[y + r, i + s, c])
    }";
    let mut dimensions = Dimensions::default();
    dimensions.ranges = [("width".into(), 3..=64)].into();
    for width in [3, 13] {
        check_schedule(text, &dimensions, &[("x", &[11, width, 128])], "window");
    }
}

#[test]
fn short_rows_share_a_warp() {
    let text = "task centre(x: f32[4099, 44]) -> out { out[i, j] = x[i, j] - sum[k](x[i, k]) }";
    check_schedule(text, &Dimensions::default(), &[("x", &[4099, 44])], "one to 8 threads");
}
