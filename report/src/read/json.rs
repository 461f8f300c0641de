//! The JSON of Chrome's trace events, one event at a time.

use std::fmt;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io::{BufRead, BufReader};

use kernym_runtime::trace::Workload;
use serde::Deserialize;
use serde::de::value::MapAccessDeserializer;
use serde::de::{DeserializeSeed, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde_json::Value;
use serde_json::error::Category;

use super::repair::Repaired;
use crate::error::ReadError;
use crate::profile::sizes::{Geometry, Size};

/// A process id and a thread id.
pub(super) type Thread = (i64, i64);

/// Writers differ on what is a number and what a string, so most fields take either.
#[derive(Default, Deserialize)]
#[serde(default, expecting = "a trace event")]
pub(super) struct Event {
    pub ph: Option<char>,
    pub cat: Option<String>,
    pub name: Option<String>,
    pub pid: Value,
    pub tid: Value,
    pub ts: Value,
    pub dur: Value,
    #[serde(deserialize_with = "arguments")]
    pub args: Args,
}

/// Chrome writes a string instead of an object when it strips an event's arguments.
fn arguments<'de, D: Deserializer<'de>>(parser: D) -> Result<Args, D::Error> {
    struct Lenient;

    impl<'de> Visitor<'de> for Lenient {
        type Value = Args;

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str("an event's arguments")
        }

        fn visit_map<A: MapAccess<'de>>(self, fields: A) -> Result<Args, A::Error> {
            Args::deserialize(MapAccessDeserializer::new(fields))
        }

        fn visit_str<E>(self, _: &str) -> Result<Args, E> {
            Ok(Args::default())
        }

        fn visit_unit<E>(self) -> Result<Args, E> {
            Ok(Args::default())
        }
    }

    parser.deserialize_any(Lenient)
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Args {
    pub device: Value,
    pub stream: Value,
    pub grid: Value,
    pub block: Value,
    #[serde(rename = "shared memory")]
    pub shared_bytes: Value,
    /// What a metadata event calls its process or thread.
    pub name: Value,
    /// Written by kernym: the exact time, the index of the launch's workload, and the kernel that a
    /// wait was for.
    pub duration_ns: Value,
    pub workload: Value,
    pub awaited: Value,
    /// Also kernym's: one of these marks each of its calls.
    pub call: Value,
    pub synthetic: Value,
    /// Written by Kineto: the id that a call shares with its kernel, the number that a forward
    /// operator shares with its backward node, and the stream and the record of an awaited event.
    pub correlation: Value,
    #[serde(rename = "Sequence number")]
    pub sequence: Value,
    pub wait_on_stream: Value,
    #[serde(rename = "wait_on_cuda_event_record_corr_id")]
    pub event_record: Value,
    /// Written by ONNX Runtime.
    pub op_name: Value,
    pub provider: Value,
}

impl Args {
    pub(super) fn size(&self) -> Option<Size> {
        if let Some(index) = integer(&self.workload) {
            return Some(Size::Recorded(index as usize));
        }
        self.geometry().map(Size::Launched)
    }

    pub(super) fn geometry(&self) -> Option<Geometry> {
        let triple =
            |sizes: &Value| Some([integer(&sizes[0])?, integer(&sizes[1])?, integer(&sizes[2])?]);
        let (grid, block) = (triple(&self.grid)?, triple(&self.block)?);
        Some(Geometry { grid, block, shared_bytes: integer(&self.shared_bytes) })
    }
}

/// The top-level fields other than the events.
#[derive(Default)]
pub(super) struct Header {
    pub has_events: bool,
    pub rank: Option<u64>,
    pub gpu_name: Option<String>,
    pub multiprocessors: Option<u32>,
    /// Only kernym's traces have these.
    pub dropped: Option<u64>,
    pub is_real_run: bool,
    pub workloads: Vec<Workload>,
}

pub(super) fn number(value: &Value) -> Option<f64> {
    value.as_f64().or_else(|| value.as_str()?.trim().parse().ok()).filter(|x: &f64| x.is_finite())
}

fn integer(value: &Value) -> Option<u64> {
    number(value).map(|number| number as u64)
}

/// A process, thread or stream. Old versions of Kineto write `"stream 7"`.
pub(super) fn id(value: &Value) -> Option<i64> {
    let Some(text) = value.as_str() else { return number(value).map(|id| id as i64) };
    let hashed = || i64::from(BuildHasherDefault::<DefaultHasher>::default().hash_one(text) as u32);
    Some(text.rsplit(' ').next()?.parse().unwrap_or_else(|_| hashed()))
}

type Sink<'a> = &'a mut dyn FnMut(Event) -> Result<(), String>;

/// Gives each event to `sink`, which may refuse it.
pub(super) fn read(stream: impl BufRead, sink: Sink) -> Result<Header, ReadError> {
    let stream = BufReader::with_capacity(1 << 16, Repaired::new(stream));
    let mut parser = serde_json::Deserializer::from_reader(stream);
    let header = parser.deserialize_any(Document(sink));
    header.and_then(|header| parser.end().map(|()| header)).map_err(|error| {
        match error.classify() {
            Category::Eof => ReadError::cut_off(format_args!("at line {}", error.line())),
            Category::Io => std::io::Error::from(error).into(),
            Category::Syntax => ReadError::damaged(format_args!("it is not valid JSON: {error}")),
            Category::Data => ReadError::damaged(format_args!("it is not a valid trace: {error}")),
        }
    })
}

/// An object with `traceEvents`, or their array alone.
struct Document<'a>(Sink<'a>);

impl<'de> Visitor<'de> for Document<'_> {
    type Value = Header;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("trace events")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut events: A) -> Result<Header, A::Error> {
        while let Some(event) = events.next_element()? {
            self.0(event).map_err(serde::de::Error::custom)?;
        }
        Ok(Header { has_events: true, ..Header::default() })
    }

    fn visit_map<A: MapAccess<'de>>(self, mut fields: A) -> Result<Header, A::Error> {
        let mut header = Header::default();
        while let Some(key) = fields.next_key::<String>()? {
            match key.as_str() {
                "traceEvents" => header.has_events = fields.next_value_seed(Document(self.0))?,
                "distributedInfo" => header.rank = integer(&fields.next_value::<Value>()?["rank"]),
                "deviceProperties" => {
                    let devices: Value = fields.next_value()?;
                    header.gpu_name =
                        devices[0]["name"].as_str().filter(|it| !it.is_empty()).map(String::from);
                    header.multiprocessors = integer(&devices[0]["numSms"]).map(|it| it as u32);
                }
                "droppedRecords" => header.dropped = integer(&fields.next_value()?),
                "realRun" => header.is_real_run = fields.next_value::<Value>()? == true,
                // Another writer may mean something else by it.
                "workloads" => {
                    header.workloads =
                        serde_json::from_value(fields.next_value()?).unwrap_or_default();
                }
                _ => _ = fields.next_value::<IgnoredAny>()?,
            }
        }
        Ok(header)
    }
}

impl<'de> DeserializeSeed<'de> for Document<'_> {
    type Value = bool;

    fn deserialize<D: Deserializer<'de>>(self, parser: D) -> Result<bool, D::Error> {
        Ok(parser.deserialize_seq(self)?.has_events)
    }
}
