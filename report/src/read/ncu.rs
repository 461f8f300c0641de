//! Nsight Compute's CSV, and its own report by way of that.
//!
//! The details page has a row for each metric of each launch. The raw page has a row of units, and
//! then a row for each launch.

use std::ffi::OsStr;
use std::io::{self, BufRead, Read};
use std::path::Path;

use super::{hidden_by_graphs, number, require_kernels};
use crate::Tool;
use crate::error::Flaw;
use crate::profile::{Format, Profile};
use crate::timeline::{Kind, Track};

const METRIC: &str = "gpu__time_duration.sum";
const NAME: &str = "Kernel Name";
/// A file with no line breaks is not read into memory in the search for a header.
const LONGEST_LINE: u64 = 1 << 20;

pub(super) fn read_report(path: &Path) -> Result<Profile, Flaw> {
    let folder = tempfile::tempdir()?;
    // ncu goes by a file's extension.
    let report = folder.path().join("run.ncu-rep");
    std::os::unix::fs::symlink(std::path::absolute(path)?, &report)?;
    let flags = ["--csv", "--page", "raw", "--print-units", "base", "--import"].map(OsStr::new);
    let read = Tool::Ncu.stream(&[&flags[..], &[report.as_ref()]].concat(), |csv| read(csv))?;
    read?.ok_or_else(|| Flaw::damaged("ncu finds no kernels in it"))
}

/// `None` if the text is not ncu's at all.
pub(super) fn read(mut text: impl BufRead) -> Result<Option<Profile>, Flaw> {
    // ncu's log and the program's own output come first.
    let (mut line, mut skipped, mut log) = (Vec::new(), 0, None);
    let header = loop {
        line.clear();
        if text.by_ref().take(LONGEST_LINE).read_until(b'\n', &mut line)? == 0 {
            return log.map_or(Ok(None), |log: String| Err(Flaw::Damaged(log)));
        }
        let line = String::from_utf8_lossy(&line);
        if let Some(header) = Header::parse(&line) {
            break header;
        }
        skipped += 1;
        if line.starts_with("==ERROR==") || line.starts_with("==WARNING==") {
            log = Some(Tool::Ncu.failure("it wrote no table", &line).to_string());
        } else if line.starts_with("==PROF==") {
            log.get_or_insert("it is ncu's log, with no table; record with --csv".into());
        }
    };
    let mut rows = csv::ReaderBuilder::new()
        .delimiter(header.delimiter)
        .has_headers(false)
        .flexible(true)
        .trim(csv::Trim::All)
        .from_reader(Quotes { text, count: 0 });
    let (mut table, mut row) = (Table::new(header)?, csv::ByteRecord::new());
    while rows.read_byte_record(&mut row)? {
        let line = skipped + 1 + row.position().map_or(0, csv::Position::line);
        let fields: Vec<_> = row.iter().map(String::from_utf8_lossy).collect();
        table.take(&fields.iter().map(|field| &**field).collect::<Vec<_>>(), line)?;
    }
    if rows.get_ref().count % 2 == 1 {
        return Err(Flaw::cut_off("in its last line"));
    }
    table.finish().map(Some)
}

impl From<csv::Error> for Flaw {
    fn from(error: csv::Error) -> Self {
        match error.kind() {
            csv::ErrorKind::Io(cause) => io::Error::new(cause.kind(), cause.to_string()).into(),
            _ => Self::damaged(error),
        }
    }
}

/// Counts quotes, since the CSV reader takes a field that is cut off for a whole one.
struct Quotes<R> {
    text: R,
    count: usize,
}

impl<R: Read> Read for Quotes<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.text.read(buffer)?;
        self.count += buffer[..length].iter().filter(|&&byte| byte == b'"').count();
        Ok(length)
    }
}

struct Header {
    delimiter: u8,
    columns: csv::StringRecord,
}

impl Header {
    fn parse(line: &str) -> Option<Self> {
        line.to_lowercase().contains(&NAME.to_lowercase()).then_some(())?;
        b",;\t".iter().find_map(|&delimiter| {
            let mut reader = csv::ReaderBuilder::new();
            let mut reader = reader.delimiter(delimiter).from_reader(line.as_bytes());
            let header = Self { delimiter, columns: reader.headers().ok()?.clone() };
            (header.columns.len() > 1 && header.find(NAME).is_some()).then_some(header)
        })
    }

    fn find(&self, name: &str) -> Option<usize> {
        self.columns.iter().position(|column| column.trim().eq_ignore_ascii_case(name))
    }
}

enum Page {
    Details { metric: usize, unit: usize },
    Raw { unit: Option<String> },
}

struct Table {
    page: Page,
    /// Columns.
    name: usize,
    value: usize,
    id: Option<usize>,
    gpu_name: Option<usize>,
    /// The launch whose time was taken last: two sections can both list it.
    last_id: Option<String>,
    /// The decimal mark, once any value has shown it.
    decimal: Option<char>,
    /// Launches that wait for that: a name, a value, its unit in ns, and a line.
    undecided: Vec<(String, String, f64, u64)>,
    untimed: u64,
    graphs: u64,
    clock_ns: i64,
    profile: Profile,
}

impl Table {
    fn new(header: Header) -> Result<Self, Flaw> {
        let details = ["Metric Name", "Metric Unit", "Metric Value"].map(|name| header.find(name));
        let (page, value) = match (details, header.find(METRIC)) {
            ([Some(metric), Some(unit), Some(value)], _) => (Page::Details { metric, unit }, value),
            (_, Some(value)) => (Page::Raw { unit: None }, value),
            _ if header.find("Invocations").is_some() => {
                return Err(Flaw::damaged("it is ncu's summary; leave out --print-summary"));
            }
            _ => return Err(no_durations()),
        };
        Ok(Self {
            page,
            name: header.find(NAME).expect("a header has it"),
            value,
            id: header.find("ID"),
            gpu_name: header.find("device__attribute_display_name"),
            last_id: None,
            decimal: None,
            undecided: Vec::new(),
            untimed: 0,
            graphs: 0,
            clock_ns: 0,
            profile: Profile { is_gpu: true, ..Profile::new(Format::Ncu) },
        })
    }

    fn take(&mut self, row: &[&str], line: u64) -> Result<(), Flaw> {
        let is_log = row[0].starts_with("==") || row.iter().all(|field| field.is_empty());
        // The program may print more after the table. A row of the table starts with its number.
        let is_prose = self.id == Some(0) && !row[0].bytes().all(|byte| byte.is_ascii_digit());
        if is_log || (is_prose && row.len() <= self.value) || row.get(self.name) == Some(&NAME) {
            return Ok(());
        }
        let field = |column: usize| {
            row.get(column).copied().ok_or_else(|| Flaw::cut_off(format_args!("in line {line}")))
        };
        let (name, value) = (field(self.name)?, field(self.value)?);
        if value.chars().all(|c| c.is_ascii_digit() || ".,".contains(c)) {
            self.decimal = self.decimal.or(number::decimal_mark(value));
        }
        let unit = match &mut self.page {
            Page::Details { metric, unit } if ["Duration", METRIC].contains(&field(*metric)?) => {
                field(*unit)?
            }
            Page::Details { .. } => return Ok(()),
            Page::Raw { unit } if name.is_empty() => {
                *unit = Some(value.into());
                return Ok(());
            }
            Page::Raw { unit } => unit.as_deref().unwrap_or(""),
        };
        let unknown = || Flaw::Damaged(format!("line {line} has a time whose unit is {unit:?}"));
        let scale = nanoseconds_in(unit).ok_or_else(unknown);
        let id = self.id.map(field).transpose()?.map(|id| format!("{id} {name}"));
        if id.is_some() && id == self.last_id {
            return Ok(());
        }
        self.last_id = id;
        if let (Some(column), None) = (self.gpu_name, &self.profile.gpu_name) {
            self.profile.gpu_name = Some(field(column)?.into());
        }
        if name == "graph" {
            self.graphs += 1;
        } else if value.is_empty() || value.eq_ignore_ascii_case("n/a") || value == "nan" {
            self.untimed += 1;
        } else {
            self.undecided.push((name.into(), value.into(), scale?, line));
        }
        self.decide()
    }

    /// Counts the launches that wait, if the last one's time can be read in only one way.
    fn decide(&mut self) -> Result<(), Flaw> {
        // Nanoseconds are whole, so a mark before three digits groups them.
        let is_clear = |(_, value, scale, _): &(_, String, f64, _)| {
            *scale == 1.0 || !value.contains(['.', ',']) || number::decimal_mark(value).is_some()
        };
        if self.decimal.is_none() && !self.undecided.first().is_some_and(is_clear) {
            return Ok(());
        }
        for (name, value, scale, line) in self.undecided.drain(..) {
            let decimal = number::decimal_mark(&value).or(self.decimal.filter(|_| scale > 1.0));
            let ns = number::parse(&value, decimal).map(|time| (time * scale).round());
            let wrong = || Flaw::Damaged(format!("line {line} has {value:?} for a time"));
            let ns = ns.filter(|&ns| ns < 1e18).ok_or_else(wrong)?;
            self.profile.add(Track::InOrder, Kind::Kernel, &name, self.clock_ns, ns);
            self.clock_ns = self.clock_ns.saturating_add(ns as i64);
        }
        Ok(())
    }

    fn finish(mut self) -> Result<Profile, Flaw> {
        self.decide()?;
        let Self { mut profile, undecided, untimed, graphs, .. } = self;
        if let Some((_, value, _, line)) = undecided.first() {
            return Err(Flaw::Damaged(format!(
                "the mark in {value:?}, in line {line}, could be a decimal point or a thousands \
                 separator; export it with --print-units base"
            )));
        }
        if profile.kernels.is_empty() && graphs == 0 {
            return Err(no_durations());
        }
        if untimed > 0 {
            profile.notes.push(format!("{untimed} launches have no time, and are left out"));
        }
        profile.runs = profile.runs_by_symbols();
        let hidden = hidden_by_graphs(graphs, "--graph-profiling node");
        require_kernels(profile, hidden)
    }
}

fn no_durations() -> Flaw {
    Flaw::Damaged(format!("it has no launch with a duration; record with --metrics {METRIC}"))
}

fn nanoseconds_in(unit: &str) -> Option<f64> {
    Some(match unit.to_lowercase().as_str() {
        "ns" | "nsecond" => 1.0,
        "us" | "µs" | "usecond" => 1e3,
        "ms" | "msecond" => 1e6,
        "s" | "second" => 1e9,
        _ => return None,
    })
}
