//! TopK whose `k` and length are open, on both targets in the kernel IR's interpreter.

use indexmap::IndexMap;
use kernym_format::Tensor;

use super::open::{model, sketch};
use super::{FLOAT, ValueInfoProto};
use crate::testing::open::all_open;
use crate::{Arch, Isa, Options, Stage, Target};

#[test]
fn k_and_the_length_may_be_open() {
    let mut graph = sketch("Shape few > k; TopK x k > values y", "n").fed("few", FLOAT, "k");
    graph.output.push(ValueInfoProto { name: "values".into(), ..Default::default() });
    let model = model(&graph, &all_open()).unwrap();
    let mut random = fastrand::Rng::with_seed(0);
    for target in [Target::Cpu(Isa::Avx2), Target::Cuda(Arch::OLDEST)] {
        let plan = model.plan(&Options { target, ..Options::default() }).unwrap();
        assert!(plan.text(Stage::Schedule).unwrap().contains("top-k"));
        for [length, count] in [[4500, 7], [21, 21], [3, 0]] {
            let mut ties = |count: usize| {
                let values: Vec<_> = (0..count).map(|_| f32::from(random.i8(..))).collect();
                Tensor::from_slice(&[count], &values).unwrap()
            };
            let inputs = IndexMap::from([("x".into(), ties(length)), ("few".into(), ties(count))]);
            assert_eq!(plan.interpret(&inputs).unwrap(), model.evaluate(&inputs).unwrap());
        }
    }
}
