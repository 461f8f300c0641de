//! A decoder's key-value cache, which its kernels write in place.

use serde::{Deserialize, Serialize};

use super::{Manifest, Port};

/// Which of a model's ports are its cache. Each is a position among the inputs or the outputs.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CachePorts {
    /// The most positions that the cache can hold.
    pub capacity: usize,
    /// Its tensors.
    pub tensors: Vec<CacheTensor>,
    /// An input with no elements, whose first axis is as long as the cache is before a run.
    pub past_length: usize,
    /// The same for after the run. A third axis, if it has one, is the number of new entries.
    pub present_length: usize,
    /// Where a run puts its new entries.
    #[serde(default, skip_serializing_if = "CacheWrites::is_appended")]
    pub writes: CacheWrites,
}

/// Where a run puts its new entries in a cache.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CacheWrites {
    /// After the past.
    #[default]
    Appended,
    /// Where an input of the model says. Kernels then see the whole capacity, and the two lengths
    /// are zero and the number of new entries.
    Indexed,
    /// The same, but positions wrap round, so the cache is never full.
    Circular,
}

impl CacheWrites {
    /// Whether it is [`Appended`](Self::Appended).
    pub fn is_appended(&self) -> bool {
        *self == Self::Appended
    }
}

/// One tensor of a cache. Its first axis is the batch.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct CacheTensor {
    /// The past, whose axis of positions is as long as the capacity.
    pub input: usize,
    /// The present, which has the same buffer.
    pub output: usize,
    /// The axis of positions.
    pub axis: usize,
}

impl CachePorts {
    /// What a model's conditions give as the cause of the limit on its length.
    pub const LIMIT: &str = "the cache's capacity";

    /// Whether the cache gives this input, so that the caller does not.
    pub fn has_input(&self, input: usize) -> bool {
        [self.past_length, self.present_length].contains(&input)
            || self.tensors.iter().any(|tensor| tensor.input == input)
    }

    /// Whether the cache keeps this output.
    pub fn has_output(&self, output: usize) -> bool {
        self.tensors.iter().any(|tensor| tensor.output == output)
    }
}

impl Manifest {
    /// The inputs and the outputs that are no part of a cache.
    pub fn callers_ports(&self) -> [Vec<&Port>; 2] {
        let has: [fn(&CachePorts, usize) -> bool; 2] =
            [CachePorts::has_input, CachePorts::has_output];
        [(&self.inputs, has[0]), (&self.outputs, has[1])].map(|(ports, has)| {
            let is_callers = |at: &usize| self.cache.as_ref().is_none_or(|cache| !has(cache, *at));
            (0..ports.len()).filter(is_callers).map(|at| &ports[at]).collect()
        })
    }
}
