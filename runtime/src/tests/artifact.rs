//! A damaged artifact is refused with its reason.

use std::fs;

use super::fixture::*;
use crate::manifest::*;
use crate::{Artifact, Error};

#[test]
fn each_inconsistency_is_named() {
    type Damage = fn(&mut Manifest);
    const GPU_LAUNCH: Launch = Launch::Cuda { blocks: 1, threads: 1, shared_bytes: 0 };
    let cases: [(Damage, &str); 19] = [
        (|m| m.format = 99, "format 99"),
        (|m| m.kernels[1].reads[0] = 77, "kernel l_0_compute_add: there is no buffer 77"),
        (|m| m.kernels[1].reads[0] = 4, "reads buffer 4 before"),
        (|m| m.kernels[1].writes[0] = 1, "writes weight 1"),
        (|m| m.kernels[1].symbol = "../sgemm".into(), "not a kernel symbol"),
        (|m| m.kernels[1].symbol = SYMBOLS[2].into(), "two kernels"),
        (|m| m.kernels[1].launch = Launch::Cpu { units: 0, scratch_bytes: 0 }, "cannot launch"),
        (|m| m.kernels[1].launch = GPU_LAUNCH, "cannot launch"),
        (|m| m.kernels.truncate(2), "nothing writes output \"y\""),
        (|m| m.inputs[0].shape = vec![usize::MAX, 2], "does not fit"),
        (|m| m.inputs.push(m.inputs[0].clone()), "two inputs"),
        (|m| m.outputs[0].buffer = 5, "there is no buffer 5"),
        (|m| m.buffers[0].weight_offset = Some(0), "stored in a weight"),
        (|m| m.buffers[2].bytes = u64::MAX, "impossibly large"),
        (|m| m.buffers[1].weight_offset = Some(u64::MAX - 255), "impossibly large"),
        (|m| m.buffers[1].weight_offset = Some(4), "not aligned"),
        (|m| m.buffers[1].bytes += 1, "weights.bin: it has 296 bytes"),
        (|m| m.machine = Machine::Cpu { features: vec!["avx9".into()] }, "lacks avx9"),
        (|m| m.machine = Machine::Cuda { arch: "hopper".into() }, "not an architecture"),
    ];
    let mut fixture = Fixture::cpu();
    let sound = fixture.open().unwrap().manifest().clone();
    for (damage, expected) in cases {
        fixture.manifest = sound.clone();
        damage(&mut fixture.manifest);
        let message = fixture.open().unwrap_err().to_string();
        assert!(message.contains(expected), "{message}");
    }
}

#[test]
fn a_manifest_may_be_missing_garbled_or_from_the_future() {
    let dir = tempfile::tempdir().unwrap();
    assert!(matches!(Artifact::open(&dir), Err(Error::Io { .. })));
    fs::write(dir.path().join(MANIFEST_FILE), "{\"format\": 1,").unwrap();
    assert!(matches!(Artifact::open(&dir), Err(Error::Damaged { .. })));
    fs::write(dir.path().join(MANIFEST_FILE), "{\"format\": 2, \"kernels\": 0}").unwrap();
    assert!(matches!(Artifact::open(&dir), Err(Error::Format { found: 2 })));
}

#[test]
fn a_library_may_be_incomplete_truncated_or_missing() {
    let mut fixture = Fixture::cpu();
    fixture.manifest.kernels[2].symbol = "l_2_compute_add".into();
    let failure = || fixture.load(&threads(1)).unwrap_err().to_string();
    assert!(failure().contains("no kernel l_2_compute_add"));

    let path = fixture.dir.path().join(CPU_LIBRARY_FILE);
    fs::write(&path, &fs::read(&path).unwrap()[..2000]).unwrap();
    assert!(failure().contains("not a whole ELF library"));
    fs::remove_file(&path).unwrap();
    assert!(matches!(fixture.open(), Err(Error::Io { .. })));
}

#[test]
fn an_arena_that_cannot_be_had_is_an_error() {
    let mut fixture = Fixture::cpu();
    fixture.manifest.buffers[2].bytes = 1 << 47;
    assert!(matches!(fixture.load(&threads(1)), Err(Error::OutOfMemory { .. })));
}
