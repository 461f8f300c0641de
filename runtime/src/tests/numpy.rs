//! NumPy files, laid out here byte by byte as NumPy's format specifies.

use std::fs::{self, File};
use std::io::Write;

use indexmap::IndexMap;
use zip::write::SimpleFileOptions;

use super::fixture::port;
use crate::DType::*;
use crate::numpy::{read_npy, read_npz, write_npy, write_npz};
use crate::{Error, Result, Tensor};

fn npy(descr: &str, fortran_order: &str, shape: &str, data: &[u8]) -> Vec<u8> {
    let header =
        format!("{{'descr': '{descr}', 'fortran_order': {fortran_order}, 'shape': {shape}, }}");
    let header = format!("{header:117}\n");
    [b"\x93NUMPY\x01\x00\x76\x00", header.as_bytes(), data].concat()
}

fn read(bytes: &[u8]) -> Result<Tensor> {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, bytes).unwrap();
    read_npy(&file)
}

#[test]
fn every_type_shape_and_key_survives_an_archive() {
    let dtypes = [Bool, I8, I16, I32, I64, U8, U16, U32, U64, F16, F32, F64];
    let shapes: [&[usize]; 4] = [&[], &[5], &[2, 0], &[2, 3, 4]];
    let mut arrays = IndexMap::new();
    for (index, dtype) in dtypes.into_iter().enumerate() {
        for (shape, key) in shapes.iter().zip(["file", "/dense/BiasAdd:0", "../输出", "x.npy"]) {
            arrays.insert(format!("{key}{index}.npy"), port(key, dtype, shape, 0).seeded(0));
        }
    }
    let file = tempfile::NamedTempFile::new().unwrap();
    write_npz(&file, &arrays).unwrap();
    assert!(read_npz(&file).unwrap().iter().eq(&arrays));
}

#[test]
fn bfloat16_is_written_as_float32() {
    let file = tempfile::NamedTempFile::new().unwrap();
    write_npy(&file, &Tensor::from_slice(&[1], &[half::bf16::from_f32(-1.5)]).unwrap()).unwrap();
    assert_eq!(read_npy(&file).unwrap().to_vec(), Some(vec![-1.5_f32]));
}

#[test]
fn a_compressed_big_endian_fortran_array_is_put_in_order() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let mut archive = zip::ZipWriter::new(File::create(&file).unwrap());
    let deflated =
        SimpleFileOptions::default().compression_method(zip::CompressionMethod::Deflated);
    archive.start_file("x.npy", deflated).unwrap();
    archive
        .write_all(&npy(">i2", "True", "(2, 3)", &[0, 1, 0, 4, 0, 2, 0, 5, 0, 3, 0, 6]))
        .unwrap();
    archive.finish().unwrap();
    let expected = Tensor::from_slice(&[2, 3], &[1_i16, 2, 3, 4, 5, 6]).unwrap();
    assert_eq!(read_npz(&file).unwrap()["x"], expected);
}

#[test]
fn unusable_files_are_refused() {
    for bytes in [
        b"not NumPy".to_vec(),
        npy("<f4", "False", "(2,)", &[0; 7]),
        npy("<f4", "False", "(1000000000000,)", &[0; 4]),
        npy("<f4", "False", "(4294967296, 4294967296)", &[]),
        npy("<f4", "True", "(0x100000000, 0x100000000, 0)", &[]),
        b"\x93NUMPY\x02\x00\xff\xff\xff\xff".to_vec(),
        npy("<c8", "False", "(1,)", &[0; 8]),
        npy("|O", "False", "(1,)", &[0; 8]),
    ] {
        assert!(matches!(read(&bytes), Err(Error::Numpy { .. })), "{bytes:?}");
    }
}

#[test]
fn a_flipped_bit_in_an_archive_is_noticed() {
    let file = tempfile::NamedTempFile::new().unwrap();
    write_npz(&file, [("x", &Tensor::from_slice(&[4], b"data").unwrap())]).unwrap();
    let mut bytes = fs::read(&file).unwrap();
    let data = bytes.windows(4).position(|window| window == b"data").unwrap();
    bytes[data] ^= 1;
    fs::write(&file, bytes).unwrap();
    assert!(matches!(read_npz(&file), Err(Error::Numpy { .. })));
}
