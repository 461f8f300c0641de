//! Products of 8-bit floats.

use kernym::dsl::Reduction::Sum;
use kernym::{DType, Model, Stage};

use crate::persistent::check_persistent;
use crate::support::*;
use crate::tilings::check_candidates;

const E4M3: DType = DType::F8E4M3Fn;
const E5M2: DType = DType::F8E5M2;
/// The tensor cores keep about 14 bits of the sum of each 128 terms.
const TOLERANCE: f64 = 1.0 / 2048.0;

#[derive(Clone, Copy, PartialEq)]
enum Right {
    Weights,
    ByDepth,
    ByColumns,
}

/// It has a scale for each row and for each column.
fn product(
    [rows, depth, columns]: [usize; 3],
    types: [DType; 2],
    right: Right,
) -> (Model, Tensors) {
    let mut case = Case::new("product");
    let a = case.input("a", convert(&random(&[rows, depth], 1), types[0]));
    let shape = if right == Right::ByDepth { [columns, depth] } else { [depth, columns] };
    let b = if right == Right::Weights {
        let wide = weights(&mut case, "wide", DType::F32, &shape);
        case.task.map("b", &shape, |i| wide.at(i).cast(types[1]))
    } else {
        case.input("b", convert(&random(&shape, 2), types[1]))
    };
    let [down, across] = [case.random("down", &[rows]), case.random("across", &[columns])];
    let sum = case.task.reduce("sum", &[rows, columns], Sum, &[depth], |i, k| {
        let index = if right == Right::ByDepth { [&i[1], &k[0]] } else { [&k[0], &i[1]] };
        a.at([&i[0], &k[0]]).cast(DType::F32) * b.at(index).cast(DType::F32)
    });
    let out = case
        .task
        .map("out", &[rows, columns], |i| sum.at(i) * down.at([&i[0]]) * across.at([&i[1]]));
    case.finish(&[&out])
}

#[test]
fn tensor_cores_take_both_types_at_any_size() {
    for (sizes, types, right) in
        [([70, 1000, 44], [E4M3; 2], Right::Weights), ([5, 272, 70], [E5M2, E4M3], Right::ByDepth)]
    {
        let tried = check_candidates(|| product(sizes, types, right), HOPPER, None, TOLERANCE);
        assert!(tried.contains(&format!("{} tiles", types[0])), "{tried}");
    }
}

#[test]
fn large_products_are_persistent() {
    check_persistent(|| product([390, 400, 300], [E4M3, E5M2], Right::ByDepth), TOLERANCE);
    check_persistent(|| product([260, 144, 260], [E4M3; 2], Right::Weights), TOLERANCE);
}

#[test]
fn halves_hold_what_the_tensor_cores_do_not_take() {
    for (target, types, right) in [
        (CUDA, [E4M3; 2], Right::Weights),
        (HOPPER, [E4M3; 2], Right::ByColumns),
        (HOPPER, [DType::F8E5M2Fnuz, DType::F8E4M3Fnuz], Right::ByDepth),
    ] {
        let (model, inputs) = product([37, 150, 40], types, right);
        let schedule = model.plan(&tuned(target)).unwrap().text(Stage::Schedule).unwrap();
        assert!(schedule.contains("f16 tiles"), "{schedule}");
        for target in [target, targets()[0]] {
            check_with(&model, &inputs, &tuned(target), F32_TOLERANCE);
        }
    }
}
