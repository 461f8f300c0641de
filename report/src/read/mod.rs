//! Telling a profile's format from its content, and reading it once from start to end.

mod chrome;
mod json;
mod ncu;
mod nsys;
mod number;
mod perf;
mod self_time;

use std::fs::{self, File};
use std::io::{self, BufReader, Cursor, Read};
use std::path::Path;

use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::read::MultiGzDecoder;
use indicatif::ProgressBar;

use crate::error::Flaw;
use crate::tool::progress;
use crate::{Profile, Result};

/// How much of a file is looked at to tell its format.
const HEAD: u64 = 4096;
const KNOWN: &str = "kernym reads Kineto, Chrome and ONNX Runtime JSON, nsys's SQLite, ncu's CSV, \
    perf.data, .nsys-rep and .ncu-rep";

/// The formats that are read by path, since they are not streams.
type PathReader = fn(&Path) -> Result<Profile, Flaw>;
const BY_PATH: [(&[u8], PathReader); 4] = [
    (b"SQLite format 3\0", nsys::read),
    (b"NVIDIA Tegra Profiler Report", nsys::read_report),
    (b"NVR\0", ncu::read_report),
    (b"PERFILE2", perf::read),
];

impl Profile {
    /// Reads a profiler's file, which may be gzipped, or all those in a folder. Traces in a
    /// folder are kept apart by their rank. Progress is shown if stderr is a terminal.
    pub fn read(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        if path.is_dir() { folder(path) } else { file(path).map_err(|flaw| flaw.at(path)) }
    }

    /// Reads Kineto's, Chrome's or ONNX Runtime's JSON from memory.
    pub fn from_json(json: &[u8]) -> Result<Self> {
        text(json).map_err(|flaw| flaw.at("the trace"))
    }
}

fn folder(path: &Path) -> Result<Profile> {
    let entries = fs::read_dir(path).and_then(|entries| entries.collect::<io::Result<Vec<_>>>());
    let entries = entries.map_err(|error| Flaw::from(error).at(path))?;
    let mut files: Vec<_> = entries.iter().map(|entry| entry.path()).collect();
    let is_hidden =
        |path: &Path| path.file_name().is_some_and(|name| name.as_encoded_bytes()[0] == b'.');
    // `nsys stats` leaves such a copy beside a report.
    let is_export = |path: &Path| {
        path.extension() == Some("sqlite".as_ref()) && path.with_extension("nsys-rep").is_file()
    };
    files.retain(|path| path.is_file() && !is_hidden(path) && !is_export(path));
    files.sort();
    let (mut all, mut passed_over) = (None, Vec::new());
    for path in &files {
        let profile = match file(path) {
            Err(Flaw::Foreign(_)) => {
                passed_over.push(format!("{} is not a profile, and is left out", path.display()));
                continue;
            }
            read => read.map_err(|flaw| flaw.at(path))?,
        };
        let all = all.get_or_insert_with(|| Profile {
            runs: Some(0),
            files: 0,
            ..Profile::new(profile.format)
        });
        if all.format != profile.format {
            let [first, this] = [all.format, profile.format].map(|format| format.name());
            let reason = format!("it is from {this}, but the rest of its folder is from {first}");
            return Err(Flaw::Damaged(reason).at(path));
        }
        all.absorb(profile);
    }
    let none = || Flaw::Foreign(format!("the folder holds no profile; {KNOWN}")).at(path);
    let mut all = all.ok_or_else(none)?;
    if all.ranks.len() == 1 {
        all.ranks.clear();
    }
    all.notes.extend(passed_over);
    Ok(all)
}

fn file(path: &Path) -> Result<Profile, Flaw> {
    let file = File::open(path)?;
    let metadata = file.metadata()?;
    let template = "{msg} {bar:30} {bytes}/{total_bytes}";
    let bar = progress(ProgressBar::new(metadata.len()), template, "reading".into());
    let (mut head, stream) = peek(BufReader::with_capacity(1 << 20, bar.wrap_read(file)))?;
    let (mut stream, is_gzip): (Box<dyn Read>, _) =
        (Box::new(stream), head.starts_with(b"\x1f\x8b"));
    if is_gzip {
        let unpacked;
        (head, unpacked) = peek(MultiGzDecoder::new(stream))?;
        stream = Box::new(unpacked);
    }
    let Some((_, read)) = BY_PATH.iter().find(|(magic, _)| head.starts_with(magic)) else {
        return text(stream);
    };
    let mut copy = None;
    if is_gzip || !metadata.is_file() {
        io::copy(&mut stream, copy.insert(tempfile::NamedTempFile::new()?))?;
    }
    bar.finish_and_clear();
    let _busy = crate::spinner("reading");
    read(copy.as_ref().map_or(path, |copy| copy.path()))
}

fn text(stream: impl Read) -> Result<Profile, Flaw> {
    let mut decoder = DecodeReaderBytesBuilder::new();
    let (head, stream) = peek(decoder.utf8_passthru(true).strip_bom(true).build(stream))?;
    let stream = BufReader::with_capacity(1 << 16, stream);
    let unknown = || Flaw::Foreign(format!("it is not a profile; {KNOWN}"));
    let mut marks = head.iter().filter(|byte| !byte.is_ascii_whitespace());
    match [marks.next(), marks.next()] {
        [None, _] if head.len() < HEAD as usize => Err(Flaw::damaged("it is empty")),
        // A program's log may start with a bracket too.
        [Some(b'{'), _] | [Some(b'['), None | Some(b'{' | b']')] => chrome::read(stream),
        _ if head.contains(&0) => Err(unknown()),
        _ => ncu::read(stream)?.ok_or_else(unknown),
    }
}

/// The first bytes of `stream`, and the whole of it.
fn peek(mut stream: impl Read) -> io::Result<(Vec<u8>, impl Read)> {
    let mut head = Vec::new();
    stream.by_ref().take(HEAD).read_to_end(&mut head)?;
    Ok((head.clone(), Cursor::new(head).chain(stream)))
}

/// Refuses a profile with no kernels, and says what to do when graph launches hid some.
fn require_kernels(mut profile: Profile, hidden: Option<String>) -> Result<Profile, Flaw> {
    if profile.kernels.is_empty() {
        return Err(Flaw::Damaged(hidden.unwrap_or("it records no kernels".into())));
    }
    profile.notes.extend(hidden);
    Ok(profile)
}

fn hidden_by_graphs(launches: u64, flag: &str) -> Option<String> {
    let graphs = match launches {
        0 => return None,
        1 => "a CUDA graph launch hides its".into(),
        _ => format!("{launches} CUDA graph launches hide their"),
    };
    Some(format!("{graphs} kernels; record with {flag}"))
}
