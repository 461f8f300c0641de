use std::fs;
use std::path::Path;

use prost::Message;

use super::{Dimensions, FLOAT, Imported, Result, TensorProto};
use super::{assert_fails, entry, graph, import_onnx};

/// A model whose output is two floats at offset 4 of the file `location`.
fn external_model(location: &str) -> Vec<u8> {
    let external_data = vec![entry("location", location), entry("offset", "4")];
    let weight =
        TensorProto { data_type: FLOAT, is_external: true, external_data, ..Default::default() };
    graph([]).stored("y", &[2], weight).at_opset(20).encode_to_vec()
}

fn data() -> Vec<u8> {
    [1f32, 2.0, 3.0].iter().flat_map(|value| value.to_le_bytes()).collect()
}

fn open(folder: &Path, model: &[u8]) -> Result<Imported> {
    fs::write(folder.join("model.onnx"), model).unwrap();
    import_onnx(&folder.join("model.onnx"), &Dimensions::default())
}

#[test]
fn files_that_are_not_models_are_told_apart() {
    let folder = tempfile::tempdir().unwrap();
    for (bytes, expected) in [
        (&b""[..], "model.onnx: not an ONNX model: the file is empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (b"\n<!DOCTYPE html>", "web page"),
        (&external_model("data")[..20], "cut short"),
    ] {
        assert_fails(open(folder.path(), bytes), expected);
    }
}

#[test]
fn external_data_is_read_at_its_offset_and_must_be_long_enough() {
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    fs::write(folder.join("whole"), data()).unwrap();
    fs::write(folder.join("short"), &data()[..11]).unwrap();
    let imported = open(folder, &external_model("whole")).unwrap();
    assert_eq!(imported.graph.evaluate(&[]).unwrap()[0].to_vec(), Some(vec![2f32, 3.0]));
    let paths: Vec<_> = imported.files.iter().map(|file| file.path.clone()).collect();
    assert_eq!(paths, [folder.join("model.onnx"), folder.join("whole")]);
    assert_fails(open(folder, &external_model("short")), "8 bytes at offset 4 of `short`");
    assert_fails(open(folder, &external_model("absent")), "absent");
}

#[test]
fn a_weight_is_read_late_and_only_as_it_was_when_the_file_was_hashed() {
    let folder = tempfile::tempdir().unwrap();
    let model = |value: f32| {
        let raw_data = value.to_le_bytes().repeat(100_000).into();
        let weight = TensorProto { data_type: FLOAT, raw_data, ..Default::default() };
        graph([]).stored("y", &[100_000], weight).at_opset(20).encode_to_vec()
    };
    let [hashed, unhashed] = [(); 2].map(|()| open(folder.path(), &model(1.0)).unwrap());
    hashed.files[0].digest().unwrap();
    assert_eq!(hashed.graph.evaluate(&[]).unwrap()[0].to_vec(), Some(vec![1f32; 100_000]));

    let mut changed = model(1.0);
    changed[200_000] ^= 1;
    fs::write(folder.path().join("model.onnx"), changed).unwrap();
    assert!(matches!(hashed.graph.evaluate(&[]), Err(crate::Error::Changed { .. })));
    // Importing did not read that part, so there is nothing for it to differ from.
    assert_ne!(unhashed.graph.evaluate(&[]).unwrap()[0].to_vec(), Some(vec![1f32; 100_000]));
}

#[cfg(unix)]
#[test]
fn external_data_stays_in_the_folder_or_beside_the_linked_model() {
    use std::os::unix::fs::symlink;

    let root = tempfile::tempdir().unwrap();
    let (blobs, snapshot) = (root.path().join("blobs"), root.path().join("snapshot"));
    fs::create_dir(&blobs).unwrap();
    fs::create_dir(&snapshot).unwrap();
    fs::write(blobs.join("1f"), data()).unwrap();
    symlink("../blobs/1f", snapshot.join("link")).unwrap();
    for location in ["../blobs/1f", blobs.join("1f").to_str().unwrap(), "link"] {
        assert_fails(open(&snapshot, &external_model(location)), "outside the model's folder");
    }
    fs::write(blobs.join("2e"), external_model("link")).unwrap();
    symlink("../blobs/2e", snapshot.join("cached.onnx")).unwrap();
    let imported = import_onnx(&snapshot.join("cached.onnx"), &Dimensions::default()).unwrap();
    assert_eq!(imported.files[1].path, snapshot.join("link"));
}
