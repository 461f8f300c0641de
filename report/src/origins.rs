//! What the compiler knows of each kernel.

use indexmap::IndexMap;
use kernym_naming::Source;
use kernym_runtime::manifest::{Launch, Manifest, Work};

use crate::Result;
use crate::layer::{self, Layer};

/// Where the kernels of one or more models came from.
#[derive(Clone, Debug, Default)]
pub struct Origins {
    /// By symbol, in launch order.
    pub(crate) kernels: IndexMap<String, Origin>,
    /// The source nodes that no kernel computes.
    pub(crate) removed: Vec<Source>,
    /// The options that would settle the sizes which were left to their defaults.
    pub(crate) guessed_sizes: Vec<String>,
    pub(crate) guesses_precision: bool,
}

/// Where one kernel came from, and how much it has to do.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Origin {
    /// The module path as the model's author wrote it; empty for the root.
    pub layer: String,
    /// The source nodes that it computes.
    pub sources: Vec<Source>,
    /// Its template and that template's parameters.
    pub schedule: String,
    /// Its tensors, operations and memory traffic.
    pub work: Work,
    /// How it is launched, which a profile's launches are checked against.
    pub launch: Option<Launch>,
    /// Its task in the compute language. An artifact does not keep this.
    pub task: Option<String>,
}

impl Origins {
    /// Adds the kernels of an artifact.
    pub fn add_manifest(&mut self, manifest: &Manifest) {
        for kernel in &manifest.kernels {
            let origin = Origin {
                layer: kernel.layer.clone(),
                sources: kernel.sources.clone(),
                schedule: kernel.schedule.clone(),
                work: kernel.work.clone(),
                launch: Some(kernel.launch),
                task: None,
            };
            self.add(&kernel.symbol, origin);
        }
        manifest.removed.iter().for_each(|node| self.add_removed(node.source.clone()));
    }

    /// Adds the next kernel in launch order.
    pub fn add(&mut self, symbol: &str, origin: Origin) {
        self.kernels.insert(symbol.into(), origin);
    }

    /// Adds a source node that has no kernel here, though another runtime may run it.
    pub fn add_removed(&mut self, source: Source) {
        self.removed.push(source);
    }

    /// Says that a size is a default, which `option` would settle. No figure then rests on it.
    pub fn guess_size(&mut self, option: &str) {
        self.guessed_sizes.push(option.into());
    }

    /// Says that the run may have had another precision. No figure then rests on it.
    pub fn guess_precision(&mut self) {
        self.guesses_precision = true;
    }

    /// The kernel with that symbol.
    pub fn get(&self, symbol: &str) -> Option<&Origin> {
        self.kernels.get(symbol)
    }

    /// The symbols that [`Options::layer`](crate::Options::layer) would keep.
    pub fn pick(&self, pattern: &str) -> Result<Vec<&str>> {
        let all =
            self.kernels.iter().map(|(symbol, origin)| (&**symbol, Layer::module(&origin.layer)));
        let picked = layer::pick(all.collect(), pattern, |(symbol, layer)| (symbol, layer))?;
        Ok(picked.into_iter().map(|(symbol, _)| symbol).collect())
    }

    /// Whether `symbol` is one of the kernels.
    pub fn contains(&self, symbol: &str) -> bool {
        self.kernels.contains_key(symbol)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.kernels.is_empty()
    }
}

impl Origin {
    /// The author's line for the kernel's own layer, or else for any of its sources.
    pub(crate) fn location(&self) -> Option<&str> {
        let own = self.sources.iter().filter(|source| source.layer == self.layer);
        own.chain(&self.sources).find_map(|source| source.location.as_deref())
    }
}
