//! Detecting a profile's format from its content, and reading it in one pass.

mod chrome;
mod json;
mod missing;
mod ncu;
mod nsys;
mod number;
mod perf;
mod recording;
mod repair;
mod tensorflow;

use std::fs::{self, File};
use std::io::{self, BufReader, Cursor, Read};
use std::path::{Path, PathBuf};

use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::read::MultiGzDecoder;
use indicatif::ProgressBar;

use crate::error::{ReadError, Result};
use crate::profile::Profile;
use crate::progress::{progress, spinner};

/// How much of a file is read to detect its format.
const HEAD_BYTES: u64 = 4096;
const SUPPORTED_FORMATS: &str = "kernym reads Kineto, Chrome and ONNX Runtime JSON, nsys's SQLite, ncu's CSV, \
    perf.data, .nsys-rep, .ncu-rep and .ncu-repz";

/// The formats that are read by path, since they are not streams.
type PathReader = fn(&Path) -> Result<Profile, ReadError>;
const BY_PATH: [(&[u8], PathReader); 4] = [
    (b"SQLite format 3\0", nsys::read),
    (b"NVIDIA Tegra Profiler Report", nsys::read_report),
    (b"NVR\0", ncu::read_report),
    (b"PERFILE2", perf::read),
];

impl Profile {
    /// Reads a profiler's file, which may be compressed with gzip or zstd, or all those in a
    /// folder. Traces in a folder are kept apart by their rank. Progress is shown if stderr is a
    /// terminal.
    pub fn read(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        if path.is_dir() { folder(path) } else { file(path).map_err(|error| error.at(path)) }
    }

    /// Reads Kineto's, Chrome's or ONNX Runtime's JSON from memory.
    pub fn from_json(json: &[u8]) -> Result<Self> {
        text(json).map_err(|error| error.at("the trace"))
    }
}

fn folder(path: &Path) -> Result<Profile> {
    let entries = fs::read_dir(path).and_then(|entries| entries.collect::<io::Result<Vec<_>>>());
    let entries = entries.map_err(|error| ReadError::from(error).at(path))?;
    let mut files: Vec<_> = entries.iter().map(|entry| entry.path()).collect();
    let is_hidden =
        |path: &Path| path.file_name().is_some_and(|name| name.as_encoded_bytes()[0] == b'.');
    files.retain(|path| path.is_file() && !is_hidden(path));
    files.sort();
    let (mut all, mut skipped) = (None, Vec::new());
    for path in &files {
        if let Some(original) = original_of(path) {
            let [copy, original] = [path, &original].map(|path| path.display());
            skipped.push(format!("{copy} is taken for a copy of {original}, and is left out"));
            continue;
        }
        let profile = match file(path) {
            Err(ReadError::NotAProfile(_)) => {
                skipped.push(format!("{} is not a profile, and is left out", path.display()));
                continue;
            }
            read => read.map_err(|error| error.at(path))?,
        };
        let all = all.get_or_insert_with(|| Profile::empty_folder(profile.format));
        if all.format != profile.format {
            let [first, this] = [all.format, profile.format].map(|format| format.name());
            let reason = format!("it is from {this}, but the rest of its folder is from {first}");
            return Err(ReadError::Damaged(reason).at(path));
        }
        all.merge(profile);
    }
    let none = || {
        ReadError::NotAProfile(format!("the folder holds no profile; {SUPPORTED_FORMATS}")).at(path)
    };
    let mut all = all.ok_or_else(none)?;
    if all.ranks.len() == 1 {
        all.ranks.clear();
        all.phases.iter_mut().for_each(|phase| phase.ranks.clear());
    }
    all.settle_phases();
    all.notes.extend(skipped);
    Ok(all)
}

/// The file beside `path` that it was exported or compressed from, going by their names.
fn original_of(path: &Path) -> Option<PathBuf> {
    let extensions: &[&str] = match path.extension()?.to_str()? {
        "gz" | "zst" => &[""],
        "sqlite" => &["nsys-rep"],
        "csv" => &["ncu-rep", "ncu-repz"],
        "ncu-repz" => &["ncu-rep"],
        _ => &[],
    };
    // A compressed export, such as `run.sqlite.gz`, is two steps away from its original.
    let mut candidates = extensions.iter().map(|extension| path.with_extension(extension));
    candidates.find_map(|path| if path.is_file() { Some(path) } else { original_of(&path) })
}

fn file(path: &Path) -> Result<Profile, ReadError> {
    let file = File::open(path)?;
    let metadata = file.metadata()?;
    let template = "{msg} {bar:30} {bytes}/{total_bytes}";
    let bar = progress(ProgressBar::new(metadata.len()), template, "reading".into());
    let (mut head, stream) = peek(BufReader::with_capacity(1 << 20, bar.wrap_read(file)))?;
    let (mut stream, is_compressed): (Box<dyn Read>, _) = match head[..] {
        [0x1f, 0x8b, ..] => (Box::new(MultiGzDecoder::new(stream)), true),
        // An `.ncu-repz` is a zstd-compressed `.ncu-rep`. Decompressing it lets an older ncu read
        // it too.
        [0x28, 0xb5, 0x2f, 0xfd, ..] => (Box::new(zstd::Decoder::new(stream)?), true),
        _ => (Box::new(stream), false),
    };
    if is_compressed {
        let unpacked;
        (head, unpacked) = peek(stream)?;
        stream = Box::new(unpacked);
    }
    let Some((_, read)) = BY_PATH.iter().find(|(magic, _)| head.starts_with(magic)) else {
        return text(stream);
    };
    let mut copy = None;
    if is_compressed || !metadata.is_file() {
        io::copy(&mut stream, copy.insert(tempfile::NamedTempFile::new()?))?;
    }
    bar.finish_and_clear();
    let _busy = spinner("reading");
    read(copy.as_ref().map_or(path, |copy| copy.path()))
}

fn text(stream: impl Read) -> Result<Profile, ReadError> {
    let mut decoder = DecodeReaderBytesBuilder::new();
    // A byte that is not UTF-8 becomes U+FFFD.
    decoder.encoding(Some(encoding_rs::UTF_8)).bom_override(true).strip_bom(true);
    let (head, stream) = peek(decoder.build(stream))?;
    let stream = BufReader::with_capacity(1 << 16, stream);
    let unknown = || ReadError::NotAProfile(format!("it is not a profile; {SUPPORTED_FORMATS}"));
    let mut marks = head.iter().filter(|byte| !byte.is_ascii_whitespace());
    match [marks.next(), marks.next()] {
        [None, _] if head.len() < HEAD_BYTES as usize => Err(ReadError::damaged("it is empty")),
        // A program's log may start with a bracket too.
        [Some(b'{'), _] | [Some(b'['), None | Some(b'{' | b']')] => chrome::read(stream),
        _ if head.contains(&0) && !String::from_utf8_lossy(&head).contains("Kernel Name") => {
            Err(unknown())
        }
        _ => ncu::read(stream)?.ok_or_else(unknown),
    }
}

/// The first bytes of `stream`, and the whole of it.
fn peek(mut stream: impl Read) -> io::Result<(Vec<u8>, impl Read)> {
    let mut head = Vec::new();
    stream.by_ref().take(HEAD_BYTES).read_to_end(&mut head)?;
    Ok((head.clone(), Cursor::new(head).chain(stream)))
}
