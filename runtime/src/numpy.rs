//! NumPy's `.npy` and `.npz` files.
//!
//! Reading takes either byte order, C or Fortran order, and plain or compressed archives. NumPy
//! has no bfloat16, so such a tensor is written as `float32`, which holds every value exactly.
//! A narrow type is written as `float32`, `int8` or `uint8` in the same way.
//! A write that fails leaves the file as it was.

use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Write};
use std::path::Path;

use half::{bf16, f16};
use indexmap::IndexMap;
use kernym_format::files::replace_file;
use kernym_format::{DType, Element, Tensor};
use npyz::{AutoSerialize, Endianness, NpyHeader, Order, TypeChar, WriteOptions, WriterBuilder};
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipArchive, ZipWriter};

use crate::error::{Error, Result};

/// NumPy itself refuses more.
const MAX_HEADER_BYTES: usize = 10_000;

/// Reads the array in an `.npy` file.
pub fn read_npy(path: impl AsRef<Path>) -> Result<Tensor> {
    let path = path.as_ref();
    decode(open(path)?).map_err(|error| unusable(path, error))
}

/// Reads the arrays in an `.npz` file, in the file's order.
pub fn read_npz(path: impl AsRef<Path>) -> Result<IndexMap<String, Tensor>> {
    let path = path.as_ref();
    let mut archive = ZipArchive::new(open(path)?).map_err(|error| unusable(path, error))?;
    let mut arrays = IndexMap::new();
    for index in 0..archive.len() {
        let member = archive.by_index(index).map_err(|error| unusable(path, error))?;
        let name = member.name().map_err(|error| unusable(path, error))?;
        let key = name.strip_suffix(".npy").unwrap_or(&name).to_owned();
        let array =
            decode(member).map_err(|why| unusable(path, format!("array {key:?}: {why}")))?;
        arrays.insert(key, array);
    }
    Ok(arrays)
}

/// Writes `tensor` as an `.npy` file.
pub fn write_npy(path: impl AsRef<Path>, tensor: &Tensor) -> Result<()> {
    let path = path.as_ref();
    replace_file(path, |file| encode(tensor, file)).map_err(Error::io(path))
}

/// Writes `arrays` as an uncompressed `.npz` file. Equal arrays give equal files.
pub fn write_npz<'t>(
    path: impl AsRef<Path>,
    arrays: impl IntoIterator<Item = (impl AsRef<str>, &'t Tensor)>,
) -> Result<()> {
    let path = path.as_ref();
    let write = |file: &File| {
        let options = SimpleFileOptions::DEFAULT.compression_method(CompressionMethod::Stored);
        // As a stream, so that the path may be a pipe.
        let mut archive = ZipWriter::new_stream(BufWriter::new(file));
        for (key, tensor) in arrays {
            archive.start_file(format!("{}.npy", key.as_ref()), options.large_file(true))?;
            encode(tensor, &mut archive)?;
        }
        archive.finish()?.flush()
    };
    replace_file(path, write).map_err(Error::io(path))
}

fn open(path: &Path) -> Result<impl Read + io::Seek> {
    File::open(path).map(BufReader::new).map_err(Error::io(path))
}

fn unusable(path: &Path, reason: impl ToString) -> Error {
    Error::Numpy { path: path.to_owned(), reason: reason.to_string() }
}

fn decode(mut reader: impl Read) -> io::Result<Tensor> {
    let header = read_header(&mut reader)?;
    let Some((dtype, endianness)) = element_type(&header.dtype()) else {
        return Err(io::Error::other(format!("unsupported type {}", header.dtype().descr())));
    };
    let shape: Vec<usize> = header.shape().iter().map(|&dim| dim as usize).collect();
    let expected = dtype.bytes_for(&shape).ok_or_else(|| io::Error::other("impossible shape"))?;

    // Memory grows with the data that is there, not with what the header claims. One byte more
    // is asked for, since an archive checks a member's CRC only at its end.
    let mut bytes = Vec::new();
    reader.take((expected as u64).saturating_add(1)).read_to_end(&mut bytes)?;
    if bytes.len() != expected {
        return Err(io::Error::other(format!("its data does not match {dtype} {shape:?}")));
    }
    if endianness == Endianness::Big {
        bytes.chunks_exact_mut(dtype.size()).for_each(<[u8]>::reverse);
    }
    if dtype == DType::Bool {
        bytes.iter_mut().for_each(|byte| *byte = u8::from(*byte != 0));
    }
    if header.order() == Order::Fortran {
        bytes = to_row_major(&bytes, &shape, header.strides(), dtype.size());
    }
    Tensor::from_bytes(dtype, &shape, bytes).map_err(io::Error::other)
}

/// npyz trusts a header's length, and multiplies its dimensions without checking for overflow. So
/// we check both first.
fn read_header(reader: &mut impl Read) -> io::Result<NpyHeader> {
    let mut header = vec![0; 8];
    reader.read_exact(&mut header)?;
    if !header.starts_with(b"\x93NUMPY") {
        return Err(io::Error::other("it does not start as one"));
    }
    let mut length = [0; 4];
    let field = &mut length[..if header[6] == 1 { 2 } else { 4 }];
    reader.read_exact(field)?;
    header.extend_from_slice(field);
    let (start, length) = (header.len(), u32::from_le_bytes(length) as usize);
    if length > MAX_HEADER_BYTES {
        return Err(io::Error::other("its header is too long"));
    }
    header.resize(start + length, 0);
    reader.read_exact(&mut header[start..])?;

    // The product of all the numbers in the text bounds any product of dimensions. Each number is
    // parsed as a whole word, so one in another base or with a suffix is refused rather than read
    // as a smaller one.
    let text = String::from_utf8_lossy(&header[start..]);
    // This is how NumPy saves the narrow arrays of ml_dtypes.
    if ["V1'", "f1'"].iter().any(|name| text.contains(name)) {
        let problem =
            "it does not say which type its bytes have; save it as float32, int8 or uint8";
        return Err(io::Error::other(problem));
    }
    let words = text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
    let mut numbers = words.filter(|word| word.starts_with(|c: char| c.is_ascii_digit()));
    numbers
        .try_fold(1_u64, |product, word| product.checked_mul(word.parse::<u64>().ok()?.max(1)))
        .ok_or_else(|| io::Error::other("impossible shape"))?;
    NpyHeader::from_reader(&header[..])
}

fn element_type(dtype: &npyz::DType) -> Option<(DType, Endianness)> {
    let npyz::DType::Plain(plain) = dtype else { return None };
    let candidates: &[DType] = match plain.type_char() {
        TypeChar::Bool => &[DType::Bool],
        TypeChar::Int => &[DType::I8, DType::I16, DType::I32, DType::I64],
        TypeChar::Uint => &[DType::U8, DType::U16, DType::U32, DType::U64],
        TypeChar::Float => &[DType::F16, DType::F32, DType::F64],
        _ => &[],
    };
    let dtype = candidates.iter().find(|dtype| dtype.size() as u64 == plain.size_field())?;
    Some((*dtype, plain.endianness()))
}

fn to_row_major(bytes: &[u8], shape: &[usize], strides: &[u64], size: usize) -> Vec<u8> {
    let mut ordered = Vec::with_capacity(bytes.len());
    for position in 0..bytes.len() / size {
        let (mut rest, mut source) = (position, 0);
        for (dim, &stride) in shape.iter().zip(strides).rev() {
            source += rest % dim * stride as usize;
            rest /= dim;
        }
        ordered.extend_from_slice(&bytes[source * size..][..size]);
    }
    ordered
}

fn encode(tensor: &Tensor, writer: impl Write) -> io::Result<()> {
    let (tensor, mut writer) = (&tensor.widened(), BufWriter::new(writer));
    match tensor.dtype() {
        DType::Bool => encode_as::<bool>(tensor, &mut writer),
        DType::I8 => encode_as::<i8>(tensor, &mut writer),
        DType::I16 => encode_as::<i16>(tensor, &mut writer),
        DType::I32 => encode_as::<i32>(tensor, &mut writer),
        DType::I64 => encode_as::<i64>(tensor, &mut writer),
        DType::U8 => encode_as::<u8>(tensor, &mut writer),
        DType::U16 => encode_as::<u16>(tensor, &mut writer),
        DType::U32 => encode_as::<u32>(tensor, &mut writer),
        DType::U64 => encode_as::<u64>(tensor, &mut writer),
        DType::F16 => encode_as::<f16>(tensor, &mut writer),
        DType::Bf16 => encode_as::<f32>(&tensor.map(bf16::to_f32), &mut writer),
        DType::F32 => encode_as::<f32>(tensor, &mut writer),
        DType::F64 => encode_as::<f64>(tensor, &mut writer),
        narrow => unreachable!("{narrow} was widened"),
    }?;
    writer.flush()
}

fn encode_as<T: Element + AutoSerialize>(
    tensor: &Tensor,
    writer: &mut dyn Write,
) -> io::Result<()> {
    let shape: Vec<u64> = tensor.shape().iter().map(|&dim| dim as u64).collect();
    let mut array =
        WriteOptions::<T>::new().default_dtype().shape(&shape).writer(writer).begin_nd()?;
    array.extend(tensor.elements::<T>())?;
    array.finish()
}
