//! Nsight Systems' SQLite export, and its own report by way of that.

use std::collections::{HashMap, HashSet};
use std::ffi::OsStr;
use std::path::Path;

use rusqlite::{Connection, ErrorCode, OpenFlags};

use super::require_kernels;
use crate::Tool;
use crate::error::Flaw;
use crate::profile::{Format, Profile};
use crate::timeline::{Kind, Track};
use crate::tool::as_argument;

const KERNELS: &str = "CUPTI_ACTIVITY_KIND_KERNEL";
const GRAPHS: &str = "CUPTI_ACTIVITY_KIND_GRAPH_TRACE";
/// Each table of spans, what they are, and the column that names them.
const SPANS: [(&str, Kind, &str); 4] = [
    (KERNELS, Kind::Kernel, "demangledName"),
    ("CUPTI_ACTIVITY_KIND_MEMCPY", Kind::Copy, "copyKind"),
    ("CUPTI_ACTIVITY_KIND_MEMSET", Kind::Copy, "-1"),
    ("CUPTI_ACTIVITY_KIND_SYNCHRONIZATION", Kind::Wait, "syncType"),
];
const STREAM_WAIT: i64 = 2;

pub(super) fn read_report(path: &Path) -> Result<Profile, Flaw> {
    let folder = tempfile::tempdir()?;
    // nsys goes by a file's extension.
    let [report, export] = ["run.nsys-rep", "run.sqlite"].map(|name| folder.path().join(name));
    std::os::unix::fs::symlink(std::path::absolute(path)?, &report)?;
    let flags = ["export", "--type", "sqlite", "--output"].map(OsStr::new);
    Tool::Nsys.stream(&[&flags[..], &[export.as_ref(), report.as_ref()]].concat(), |_| ())?;
    read(&export)
}

pub(super) fn read(path: &Path) -> Result<Profile, Flaw> {
    let database =
        Connection::open_with_flags(as_argument(path), OpenFlags::SQLITE_OPEN_READ_ONLY)?;
    let tables: HashSet<String> = database
        .prepare("SELECT name FROM sqlite_master WHERE type = 'table'")?
        .query_map([], |row| row.get(0))?
        .collect::<Result<_, _>>()?;
    if !tables.contains("StringIds") {
        return Err(Flaw::Foreign(
            "it is an SQLite database, but not one that nsys exported".into(),
        ));
    }
    let mut profile = Profile { is_gpu: true, ..Profile::new(Format::Nsys) };
    for spans in SPANS.into_iter().filter(|(table, ..)| tables.contains(*table)) {
        read_spans(&database, spans, &mut profile)?;
    }
    let name = database.query_row("SELECT name FROM TARGET_INFO_GPU", [], |row| row.get(0));
    (profile.gpu_name, profile.runs) = (name.ok(), profile.runs_by_symbols());

    let mut graphs = 0_i64;
    if tables.contains(GRAPHS) {
        graphs =
            database.query_row(&format!("SELECT count(*) FROM {GRAPHS}"), [], |row| row.get(0))?;
    }
    if graphs == 0 && profile.kernels.is_empty() {
        let reason = "it records no CUDA kernels; record with `-t cuda --cuda-graph-trace=node`";
        return Err(Flaw::damaged(reason));
    }
    let hidden = (graphs > 0).then(|| {
        format!(
            "{graphs} CUDA graph launches hide their kernels; record with --cuda-graph-trace=node"
        )
    });
    require_kernels(profile, hidden)
}

fn read_spans(
    database: &Connection,
    (table, kind, column): (&str, Kind, &str),
    profile: &mut Profile,
) -> rusqlite::Result<()> {
    let mut string = database.prepare("SELECT value FROM StringIds WHERE id = ?")?;
    let query = format!("SELECT start, end, {column}, deviceId, streamId FROM {table}");
    let (mut query, mut names) = (database.prepare(&query)?, HashMap::<i64, String>::new());
    let mut rows = query.query([])?;
    while let Some(row) = rows.next()? {
        let (start, end, code): (i64, i64, i64) = (row.get(0)?, row.get(1)?, row.get(2)?);
        let (device, stream) = (row.get(3)?, row.get(4)?);
        let name = match names.get(&code) {
            Some(name) => name,
            None => names.entry(code).or_insert(match kind {
                Kind::Kernel => string.query_row([code], |row| row.get(0))?,
                _ => name_of(kind, code).into(),
            }),
        };
        let track = match kind {
            Kind::Wait if code != STREAM_WAIT => Track::Host,
            _ => Track::Stream { device, stream, waits: kind == Kind::Wait },
        };
        profile.add(track, kind, name, start, end.saturating_sub(start).max(0) as f64);
    }
    Ok(())
}

/// CUPTI's kinds of copy and of wait, as Kineto names them.
fn name_of(kind: Kind, code: i64) -> &'static str {
    match (kind, code) {
        (Kind::Copy, -1) => "Memset",
        (Kind::Copy, 1) => "Memcpy HtoD",
        (Kind::Copy, 2) => "Memcpy DtoH",
        (Kind::Copy, 8) => "Memcpy DtoD",
        (Kind::Copy, 10) => "Memcpy PtoP",
        (Kind::Copy, _) => "Memcpy",
        (_, 1) => "Event Sync",
        (_, STREAM_WAIT) => "Stream Wait Event",
        (_, 3) => "Stream Sync",
        _ => "Context Sync",
    }
}

impl From<rusqlite::Error> for Flaw {
    fn from(error: rusqlite::Error) -> Self {
        match error.sqlite_error_code() {
            Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase) => {
                Self::cut_off(format_args!("or damaged ({error})"))
            }
            _ => Self::damaged(format_args!("it is not laid out as nsys's exports are: {error}")),
        }
    }
}
