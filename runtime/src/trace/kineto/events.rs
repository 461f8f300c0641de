//! The JSON of Chrome's trace events, written as it is made.

use std::io::{self, Write};
use std::ops::Range;

use serde_json::{Value, json};

/// A row in a viewer: a process and a thread. The ids are ours, and say nothing of the host.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Track {
    Runs,
    SyntheticLaunches,
    Thread(u32),
    Stream(u32),
    /// For waits that belong to no one stream.
    Device,
}

impl Track {
    fn ids(self) -> (u32, i64) {
        const DEVICE: u32 = 0;
        const HOST: u32 = 1;
        match self {
            Self::Runs => (HOST, 1),
            Self::SyntheticLaunches => (HOST, 2),
            Self::Thread(thread) => (HOST, 3 + i64::from(thread)),
            Self::Stream(stream) => (DEVICE, stream.into()),
            Self::Device => (DEVICE, -1),
        }
    }

    fn names(self) -> (&'static str, String) {
        match self {
            Self::Runs => ("host", "runs".into()),
            Self::SyntheticLaunches => ("host", "synthetic launches".into()),
            Self::Thread(thread) => ("host", format!("thread {thread}")),
            Self::Stream(stream) => ("device", format!("stream {stream}")),
            Self::Device => ("device", "all streams".into()),
        }
    }
}

pub(super) struct Events<W> {
    writer: W,
    separator: &'static str,
    tracks: std::collections::BTreeSet<Track>,
}

impl<W: Write> Events<W> {
    /// `header` has the fields that stand before the events.
    pub(super) fn begin(mut writer: W, rank: u32, header: &[(&str, Value)]) -> io::Result<Self> {
        // Holistic Trace Analysis finds the rank with a pattern that needs the space.
        write!(writer, r#"{{"schemaVersion": 1, "distributedInfo": {{"rank": {rank}}}, "#)?;
        header.iter().try_for_each(|(key, value)| write!(writer, r#""{key}": {value}, "#))?;
        write!(writer, r#""traceEvents": ["#)?;
        Ok(Self { writer, separator: "\n", tracks: Default::default() })
    }

    pub(super) fn span(
        &mut self,
        track: Track,
        category: &str,
        name: &str,
        Range { start, end }: Range<u64>,
        args: Value,
    ) -> io::Result<()> {
        let event = json!({"ph": "X", "cat": category, "name": name, "ts": start, "dur": end - start, "args": args});
        self.write(track, event)
    }

    /// An arrow between the spans that are open at two points.
    pub(super) fn flow(
        &mut self,
        category: &str,
        id: u64,
        from: (Track, u64),
        to: (Track, u64),
    ) -> io::Result<()> {
        for (phase, (track, ts)) in [("s", from), ("f", to)] {
            let mut event =
                json!({"ph": phase, "cat": category, "name": category, "id": id, "ts": ts});
            if phase == "f" {
                event["bp"] = "e".into();
            }
            self.write(track, event)?;
        }
        Ok(())
    }

    pub(super) fn finish(mut self) -> io::Result<()> {
        for track in self.tracks.clone() {
            let (process, thread) = track.names();
            for (key, name) in [("process_name", process), ("thread_name", &thread)] {
                self.write(
                    track,
                    json!({"ph": "M", "name": key, "ts": 0, "args": {"name": name}}),
                )?;
            }
        }
        writeln!(self.writer, "\n]}}")?;
        self.writer.flush()
    }

    fn write(&mut self, track: Track, mut event: Value) -> io::Result<()> {
        self.tracks.insert(track);
        let (pid, tid) = track.ids();
        (event["pid"], event["tid"]) = (pid.into(), tid.into());
        write!(self.writer, "{}{event}", std::mem::replace(&mut self.separator, ",\n"))
    }
}
