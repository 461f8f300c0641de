//! Mistakes in a task are errors that say what to mend.

use kernym::DType;
use kernym::dsl::{Expr, Index, TaskBuilder, TensorRef};

use crate::support::*;

fn mistake(element: impl FnOnce(&TensorRef, &[Index]) -> Expr) -> String {
    let mut task = TaskBuilder::new("demo");
    let x = task.input("x", DType::F32, &[4, 3]);
    let out = task.map("out", &[4, 3], |i| element(&x, i));
    task.finish(&[&out]).unwrap_err().to_string()
}

#[test]
fn mistakes_name_the_task_the_node_and_the_cause() {
    assert_eq!(
        mistake(|x, i| x.at(&i[..1]).exp() + 1.0),
        "task `demo`, `out`: `x` has 2 axes but is given 1 indices"
    );
    assert!(mistake(|x, i| x.at(i) + Expr::from(i[0].clone())).contains("mixes f32 and i64"));
    assert!(mistake(|x, i| x.at(i).select(1.0, 0.0)).contains("must be bool"));
    assert!(
        mistake(|x, i| x.at([x.at(i).as_index(4, "it"), 0.into()])).contains("must be an integer")
    );
}

#[test]
fn a_tensor_of_another_task_is_refused() {
    let foreign = TaskBuilder::new("other").input("big", DType::F32, &[400, 3]);
    assert!(mistake(|_, i| foreign.at([&i[0] * 100, i[1].clone()])).contains("another task"));
}

#[test]
fn a_tensor_past_the_limit_is_refused_before_it_is_allocated() {
    let mut task = TaskBuilder::new("huge");
    let out = task.map("out", &[1 << 20, 1 << 20], |_| 1.0.into());
    assert!(task.finish(&[&out]).unwrap_err().to_string().contains("past the limit"));
}

#[test]
fn an_index_that_may_be_out_of_range_is_checked() {
    let mut case = Case::new("shift");
    let x = case.random("x", &[6]);
    let out = case.task.map("out", &[6], |i| x.at([&i[0] + 1]));
    let (model, inputs) = case.finish(&[&out]);
    for result in targets().into_iter().flat_map(|target| run(&model, &inputs, &tuned(target))) {
        assert!(result.unwrap_err().contains("an index into `x` is out of range"));
    }
}
