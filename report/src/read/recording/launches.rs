//! A file's kernels and copies, kept until they can be counted. A long list goes to a temporary
//! file, so that memory stays bounded.

use std::io::{self, BufReader, BufWriter, Read, Seek, SeekFrom, Write};

use indexmap::{IndexMap, IndexSet};
use kernym_naming::Symbol;
use tempfile::SpooledTempFile;

pub(in crate::read) use super::logged::Logged;
use super::overlap::{Ends, OverlapCount};
use crate::profile::sizes::Size;
use crate::profile::timeline::{Kind, Track};

const MAX_BYTES_IN_MEMORY: usize = 8 << 20;
const RECORD_BYTES: usize = 32;

/// The fields that many launches have in common.
#[derive(PartialEq, Eq, Hash)]
struct Shared {
    kind: Kind,
    name: usize,
    track: Track,
    process: u32,
    size: Option<Size>,
}

pub(in crate::read) struct LaunchLog {
    /// Whether each is a symbol.
    names: IndexMap<String, bool>,
    shared: IndexSet<Shared>,
    records: BufWriter<SpooledTempFile>,
    count: u64,
    pub has_kernels: bool,
    overlaps: OverlapCount,
    /// If this is set, launches are replayed without their overlap.
    ends: Option<Ends>,
}

impl Default for LaunchLog {
    fn default() -> Self {
        Self {
            names: IndexMap::new(),
            shared: IndexSet::new(),
            records: BufWriter::new(SpooledTempFile::new(MAX_BYTES_IN_MEMORY)),
            count: 0,
            has_kernels: false,
            overlaps: OverlapCount::default(),
            ends: None,
        }
    }
}

impl LaunchLog {
    pub(in crate::read) fn add(&mut self, launch: Logged) -> io::Result<()> {
        let Logged { kind, name, track, process, .. } = launch;
        let known = self.names.get_index_of(name);
        let name = known
            .unwrap_or_else(|| self.names.insert_full(name.into(), Symbol::parse(name).is_ok()).0);
        let size = launch.size.filter(|_| self.names[name]);
        let shared = self.shared.insert_full(Shared { kind, name, track, process, size }).0 as u64;
        self.count += 1;
        self.overlaps.add(&Logged { is_symbol: self.names[name], ..launch });
        self.has_kernels |= kind == Kind::Kernel;
        let words = [
            shared << 32 | u64::from(launch.blocks),
            launch.start as u64,
            launch.ns.to_bits(),
            launch.correlation.map_or(u64::MAX, u64::from),
        ];
        self.records.write_all(words.map(u64::to_le_bytes).as_flattened()).map_err(explained)
    }

    /// Says whether our kernels started early. If so, their overlap is left out from now on.
    pub(super) fn remove_overlap(&mut self) -> io::Result<bool> {
        if !self.overlaps.is_common() {
            return Ok(false);
        }
        // The file may only be out of order, so the overlaps are counted again.
        let (mut ends, mut count) = (Ends::default(), OverlapCount::default());
        self.replay(|launch| ends.add(&launch))?;
        ends.sort();
        self.replay(|launch| count.add_exactly(&launch, &ends))?;
        self.ends = count.is_common().then_some(ends);
        Ok(self.ends.is_some())
    }

    /// Gives `visit` each launch, in the order in which they were added.
    pub(in crate::read) fn replay<'n>(
        &'n mut self,
        mut visit: impl FnMut(Logged<'n>),
    ) -> io::Result<()> {
        self.records.seek(SeekFrom::Start(0)).map_err(explained)?;
        let mut records = BufReader::with_capacity(1 << 16, self.records.get_mut());
        for _ in 0..self.count {
            let mut words = [[0; 8]; RECORD_BYTES / 8];
            records.read_exact(words.as_flattened_mut()).map_err(explained)?;
            let [indices, start, ns, correlation] = words.map(u64::from_le_bytes);
            let Shared { kind, name, track, process, size } = self.shared[(indices >> 32) as usize];
            let (name, &is_symbol) = self.names.get_index(name).expect("the name was added");
            let launch = Logged {
                kind,
                name,
                track,
                start: start as i64,
                ns: f64::from_bits(ns),
                process,
                correlation: correlation.try_into().ok(),
                size,
                blocks: indices as u32,
                is_symbol,
            };
            visit(self.ends.as_ref().map_or(launch, |ends| ends.trim(launch)));
        }
        Ok(())
    }
}

fn explained(error: io::Error) -> io::Error {
    io::Error::other(format!("its launches need a temporary file, in $TMPDIR: {error}"))
}
