//! The cache, and artifacts that are old, new or damaged.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use kernym::{
    Artifact, Cache, Dimensions, Isa, Model, Options, Precision, Schedule, Session, Target, Tensor,
    numpy,
};
use kernym_format::manifest::Manifest;

use crate::command_line::{MODEL, assert_refused, stdout};
use crate::support::*;

fn open(path: impl AsRef<Path>, tokens: usize) -> Model {
    let mut dimensions = Dimensions::default();
    dimensions.named.insert("tokens".into(), tokens);
    Model::open(path, &dimensions).unwrap()
}

pub fn outputs(artifact: &Artifact) -> Tensors {
    let mut session = Session::new(artifact, &Default::default()).unwrap();
    session.seed_missing_inputs(0).unwrap();
    session.run().unwrap();
    session.outputs().unwrap()
}

#[test]
fn the_key_covers_all_that_changes_an_artifact_and_no_more() {
    let folder = tempfile::tempdir().unwrap();
    let cache = Cache::at(folder.path().join("cache"));
    let entry = |model: &Model, options: Options| {
        let artifact = cache.compile(model, &options).unwrap();
        artifact.dir().join("manifest.json").metadata().unwrap().ino()
    };
    let (portable, model) = (tuned(Target::Cpu(Isa::Portable)), open(MODEL, 4));
    let first = entry(&model, portable);

    let (copy, mut bytes) = (folder.path().join("copy.onnx"), fs::read(MODEL).unwrap());
    fs::write(&copy, &bytes).unwrap();
    assert_eq!(entry(&open(&copy, 4), portable), first);

    let in_the_weights = bytes.len() - 5000;
    bytes[in_the_weights] ^= 1;
    fs::write(&copy, &bytes).unwrap();
    let mut renamed = open(MODEL, 4);
    renamed.rename("layers", "blocks").unwrap();
    let others = [
        entry(&open(&copy, 4), portable),
        entry(&open(MODEL, 5), portable),
        entry(&renamed, portable),
        entry(&model, tuned(CUDA)),
        entry(&model, options(portable.target, Some(Precision::F16), Schedule::Tuned)),
        entry(&model, options(portable.target, None, Schedule::Generic)),
    ];
    assert_eq!(others.iter().chain([&first]).collect::<std::collections::HashSet<_>>().len(), 7);
}

#[test]
fn a_model_that_is_saved_over_after_it_was_opened_is_refused_and_poisons_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let (cache, live) = (Cache::at(folder.path()), folder.path().join("live.onnx"));
    let (old, options) = (fs::read(MODEL).unwrap(), Options::default());
    for new in [[&old[..40_000], &[0; 20_000], &old[60_000..]].concat(), Vec::new()] {
        fs::write(&live, &old).unwrap();
        let model = open(&live, 4);
        model.identity().unwrap();
        fs::write(&live, new).unwrap();
        let written = model.plan(&options).and_then(|plan| plan.write(folder.path().join("art")));
        let cached = cache.compile(&model, &options);
        for message in [written.unwrap_err().to_string(), cached.unwrap_err().to_string()] {
            assert!(message.contains("live.onnx changed while"), "{message}");
        }
    }

    // A file that is renamed over it leaves the one that was opened whole.
    fs::write(&live, &old).unwrap();
    let model = open(&live, 4);
    tempfile::NamedTempFile::new_in(&folder).unwrap().persist(&live).unwrap();
    let expected = folder.path().join("expected");
    open(MODEL, 4).plan(&options).unwrap().write(&expected).unwrap();
    let artifact = cache.compile(&model, &options).unwrap();
    assert_eq!(artifact.manifest(), Artifact::open(expected).unwrap().manifest());
}

#[test]
fn a_damaged_entry_is_refused_as_an_artifact_and_rebuilt_by_the_cache() {
    let folder = tempfile::tempdir().unwrap();
    let (cache, model) = (Cache::at(folder.path()), open(MODEL, 4));
    let artifact = cache.compile(&model, &Options::default()).unwrap();
    let expected = outputs(&artifact);
    let flip: fn(&mut Vec<u8>) = |bytes| bytes[1] ^= 0x40;
    for file in ["manifest.json", "kernels.so", "weights.bin"] {
        for damage in [flip, |bytes| bytes.truncate(bytes.len() / 2), Vec::clear] {
            let mut bytes = fs::read(artifact.dir().join(file)).unwrap();
            damage(&mut bytes);
            fs::write(artifact.dir().join(file), bytes).unwrap();
            assert_refused(&["run", artifact.dir().to_str().unwrap()], &["damaged", file]);
            assert_eq!(outputs(&cache.compile(&model, &Options::default()).unwrap()), expected);
        }
    }
}

#[test]
fn a_kill_or_a_full_disk_leaves_nothing_half_written_in_use() {
    let cache = tempfile::tempdir().unwrap();
    let shell = |before: &str| {
        let mut command = Command::new("sh");
        command.arg("-c").arg(format!("{before} exec \"$0\" trace {MODEL}")).arg(program());
        command.env("KERNYM_CACHE_DIR", cache.path());
        command
    };
    // A limit on the size of files makes writes fail as a full disk does.
    let full = shell("trap '' XFSZ; ulimit -f 16;").output().unwrap();
    assert_eq!(full.status.code(), Some(2));
    assert!(String::from_utf8_lossy(&full.stderr).contains("weights.bin"));
    for milliseconds in (0..200).step_by(20) {
        let mut child = shell("").stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
        std::thread::sleep(Duration::from_millis(milliseconds));
        child.kill().and_then(|()| child.wait()).unwrap();
        for entry in fs::read_dir(cache.path().join("artifacts")).unwrap().map(Result::unwrap) {
            assert!(
                entry.file_name().as_encoded_bytes().starts_with(b".")
                    || Artifact::open(entry.path()).is_ok()
            );
        }
    }
    stdout(shell("").output().unwrap());
}

#[test]
fn an_artifact_from_a_later_release_or_another_processor_is_refused() {
    for (from, to, word) in
        [("\"format\": 2", "\"format\": 3", "format 3"), ("\"sse2\"", "\"avx1024\"", "avx1024")]
    {
        let folder = tempfile::tempdir().unwrap();
        let (artifact, manifest) =
            (folder.path().to_str().unwrap(), folder.path().join("manifest.json"));
        stdout(kernym(&["compile", MODEL, "--isa", "portable", "-o", artifact]));
        // The digest is computed again, so that the artifact is foreign but not damaged.
        let edited = fs::read_to_string(&manifest).unwrap().replace(from, to);
        fs::write(&manifest, serde_json::from_str::<Manifest>(&edited).unwrap().to_json()).unwrap();
        assert_refused(&["run", artifact], &[word]);
    }
}

/// These files are never written again: every later release must open them.
#[test]
fn artifacts_of_format_1_still_run() {
    let stored = Path::new("tests/formats/artifact-1");
    let expected = numpy::read_npz(stored.join("outputs.npz")).unwrap();
    for target in ["cpu", "cuda"] {
        let artifact = Artifact::open(stored.join(target)).unwrap();
        assert_eq!(artifact.manifest().kernels.len(), 16);
        if target == "cuda" && !has_gpu() {
            return skip("no GPU, so the CUDA artifact is only opened");
        }
        let mut session = Session::new(&artifact, &Default::default()).unwrap();
        for (name, tensor) in numpy::read_npz(stored.join("inputs.npz")).unwrap() {
            session.set_input(&name, &tensor).unwrap();
        }
        session.run().unwrap();
        assert_close(&session.outputs().unwrap(), &expected, F32_TOLERANCE, target);
    }
}

/// Nor are these: each program must open, and give the symbols that were pinned beside it.
#[test]
fn programs_and_name_snapshots_of_the_first_release_still_open() {
    let files = fs::read_dir("tests/formats/language-1").unwrap().map(|file| file.unwrap().path());
    let programs: Vec<_> = files.filter(|path| path.extension().unwrap() == "kn").collect();
    assert_eq!(programs.len(), 7);
    for program in programs {
        let names = program.with_extension("names");
        stdout(kernym(&["names", program.to_str().unwrap(), "--check", names.to_str().unwrap()]));
    }
}

/// These files are never written again: every later release must open them.
#[test]
fn a_stored_loop_and_branch_still_run() {
    let stored = Path::new("tests/formats/steps-2");
    let mut session =
        Session::new(&Artifact::open(stored.join("cpu")).unwrap(), &Default::default()).unwrap();
    for (start, expected) in [([6f32, 2.0, 0.0], [1.75f32, 1.25, 1.0]), ([0.5; 3], [-0.25; 3])] {
        session.set_input("start", &Tensor::from_slice(&[3], &start).unwrap()).unwrap();
        session.run().unwrap();
        assert_eq!(session.output("y").unwrap().to_vec::<f32>().unwrap(), expected);
    }
    let [program, names] = ["halving.kn", "halving.names"].map(|name| stored.join(name));
    let checked = kernym(&["names", program.to_str().unwrap(), "--check", names.to_str().unwrap()]);
    assert!(checked.status.success(), "{checked:?}");
}
