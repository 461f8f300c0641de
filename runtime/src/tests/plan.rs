//! The memory plan.

use super::fixture::{buffer, empty_manifest, kernel, port};
use crate::DType;
use crate::manifest::{BUFFER_ALIGNMENT, Launch, Machine, Manifest};
use crate::plan::{FAULT_BYTES, Place, Plan};
use crate::random::Random;

/// Kernel `i` writes buffer `i`, of the given size, and reads the given earlier ones.
fn model(steps: &[(usize, Vec<usize>)]) -> Manifest {
    let mut manifest = empty_manifest(Machine::Cpu { features: vec![] });
    for (step, (bytes, reads)) in steps.iter().enumerate() {
        manifest.buffers.push(buffer(*bytes));
        manifest.kernels.push(kernel(
            "",
            reads,
            &[step],
            Launch::Cpu { units: 1, scratch_bytes: 0 },
        ));
    }
    manifest
}

#[test]
fn a_chain_alternates_between_two_places() {
    let steps: Vec<_> = (0..20_usize).map(|i| (4096, Vec::from_iter(i.checked_sub(1)))).collect();
    assert_eq!(Plan::new(&model(&steps)).arena_bytes, BUFFER_ALIGNMENT + 2 * 4096);
}

#[test]
fn the_space_freed_last_is_reused_first() {
    let steps = [vec![], vec![], vec![], vec![0], vec![2], vec![], vec![1, 3, 4]];
    let places = Plan::new(&model(&steps.map(|reads| (512, reads)))).places;
    assert_eq!((places[4], places[5]), (places[0], places[2]));

    let steps = [vec![], vec![], vec![0], vec![1], vec![]];
    let sizes = [512, 512, 0, 0, 512];
    let places = Plan::new(&model(&Vec::from_iter(sizes.into_iter().zip(steps)))).places;
    assert_eq!(places[4], places[1]);
}

#[test]
fn buffers_that_are_alive_together_never_overlap() {
    for seed in 0..200 {
        let mut random = Random::new(seed, "");
        let mut below = |bound: usize| random.below(bound as u64) as usize;
        let steps: Vec<_> =
            (0..40).map(|i| (below(3000), (0..i.min(2)).map(|_| below(i)).collect())).collect();
        let mut manifest = model(&steps);
        let output = below(steps.len());
        manifest.outputs.push(port("y", DType::U8, &[], output));
        let plan = Plan::new(&manifest);

        let range = |buffer: usize| {
            let Place::Arena(start) = plan.places[buffer] else { unreachable!() };
            start..start + manifest.buffers[buffer].bytes
        };
        let filled = (0..steps.len()).filter(|&buffer| !range(buffer).is_empty());
        for later in filled.clone() {
            let new = range(later);
            assert!(new.start.is_multiple_of(BUFFER_ALIGNMENT) && new.end <= plan.arena_bytes);
            assert!(new.start >= (steps.len() * FAULT_BYTES) as u64);
            let is_read = |buffer| steps[later..].iter().any(|(_, reads)| reads.contains(&buffer));
            for old in filled.clone().filter(|&b| b < later && (b == output || is_read(b))) {
                assert!(range(old).end <= new.start || new.end <= range(old).start, "seed {seed}");
            }
        }
    }
}
