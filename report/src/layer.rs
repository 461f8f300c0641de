//! The layer of each row of a profile, and rolling layers up.

use std::collections::HashMap;

use kernym_naming::Symbol;
use kernym_runtime::pattern::matches;

use crate::profile::Format;
use crate::tally::Tally;
use crate::work::Launches;
use crate::{Error, Options, Origin, Profile, Result, onnx_runtime};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Layer {
    /// The author's path, whose parts dots divide.
    Module(String),
    /// All that a symbol alone tells: its task, whose words stand for the parts.
    Task(String),
    /// Someone else's kernel, which keeps its own row.
    Foreign(String),
}

impl Layer {
    pub(crate) fn module(path: &str) -> Self {
        Self::Module(if path.is_empty() { "model" } else { path }.into())
    }

    pub(crate) fn name(&self) -> &str {
        let (Self::Module(name) | Self::Task(name) | Self::Foreign(name)) = self;
        name
    }

    pub(crate) fn is_foreign(&self) -> bool {
        matches!(self, Self::Foreign(_))
    }

    fn map(&self, change: impl FnOnce(Vec<&str>) -> Vec<&str>) -> Self {
        let changed = |name: &str, mark| change(name.split(mark).collect()).join(mark);
        match self {
            Self::Module(name) => Self::Module(changed(name, ".")),
            Self::Task(name) => Self::Task(changed(name, "_")),
            Self::Foreign(_) => self.clone(),
        }
    }

    pub(crate) fn cut(&self, depth: usize) -> Self {
        self.map(|parts| parts.into_iter().take(depth.max(1)).collect())
    }

    /// With `*` for each index, so that repeated blocks are one.
    pub(crate) fn folded(&self) -> Self {
        let is_index = |part: &str| part.parse::<u32>().is_ok();
        self.map(|parts| {
            parts.into_iter().map(|part| if is_index(part) { "*" } else { part }).collect()
        })
    }

    /// The modules that enclose it, outermost first, and then itself.
    pub(crate) fn lineage(&self) -> Vec<Self> {
        let mut lineage = vec![self.cut(1)];
        while lineage.last() != Some(self) {
            lineage.push(self.cut(lineage.len() + 1));
        }
        lineage
    }
}

/// One name in a profile, joined to the model.
pub(crate) struct Kernel<'a> {
    pub name: &'a str,
    pub tally: &'a Tally,
    /// Rolled up as the options ask.
    pub layer: Layer,
    pub origin: Option<&'a Origin>,
    /// Whether its layer is a guess from its place in the run.
    pub is_guessed: bool,
    /// In a report, by size and slowest first. Empty if the work of any of them is not known.
    pub launches: Vec<Launches<'a>>,
}

/// The kernels that the options pick, in the profile's order.
pub(crate) fn kernels<'a>(
    profile: &'a Profile,
    options: &'a Options,
    notes: &mut Vec<String>,
) -> Result<Vec<Kernel<'a>>> {
    let origins = &options.origins;
    let task_of = |name: &str| Some(Symbol::parse(name).ok()?.task().to_owned());
    let layers_by_task: HashMap<_, _> =
        origins.kernels.iter().filter_map(|(name, k)| Some((task_of(name)?, &k.layer))).collect();
    let nodes = match profile.format {
        Format::OnnxRuntime => onnx_runtime::place(profile, origins),
        _ => HashMap::new(),
    };
    let join = |(name, tally): (&'a String, _)| {
        let (origin, node) = (origins.kernels.get(name), nodes.get(name.as_str()));
        let layer = match (origin, node, task_of(name)) {
            (Some(origin), ..) => Layer::module(&origin.layer),
            (_, Some(node), _) => Layer::module(node.layer),
            // Another target's helper is not in the model, but its task is.
            (_, _, Some(task)) => {
                layers_by_task.get(&task).map_or(Layer::Task(task), |l| Layer::module(l))
            }
            _ => Layer::Foreign(name.clone()),
        };
        let is_guessed = node.is_some_and(|node| node.is_guessed);
        Kernel { name, tally, layer, origin, is_guessed, launches: Vec::new() }
    };
    let mut kernels: Vec<_> = profile.kernels.iter().map(join).collect();

    notes.extend(profile.notes.iter().cloned());
    let count = |is: fn(&Kernel) -> bool| kernels.iter().filter(|kernel| is(kernel)).count();
    let known = count(|kernel| matches!(kernel.layer, Layer::Module(_)));
    let strangers = count(|kernel| matches!(kernel.layer, Layer::Task(_)));
    let guessed = count(|kernel| kernel.is_guessed);
    notes.extend(match (origins.is_empty(), known, strangers) {
        (true, ..) if profile.format == Format::OnnxRuntime => {
            Some("--model gives ONNX Runtime's nodes their layers".into())
        }
        (true, ..) | (_, 1.., 0) => None,
        (_, 0, _) => {
            Some("no kernel of the profile is in the model; is it the one that ran?".into())
        }
        _ => Some(format!("{strangers} of the profile's symbols are not in the model")),
    });
    if guessed > 0 {
        notes.push(format!("{guessed} nodes that ONNX Runtime renamed are placed by their order"));
    }

    if let Some(pattern) = &options.layer {
        kernels = pick(kernels, pattern, |kernel| (kernel.name, &kernel.layer))?;
    }
    for Kernel { layer, .. } in &mut kernels {
        *layer = options.depth.map_or(layer.clone(), |depth| layer.cut(depth));
        if options.fold {
            *layer = layer.folded();
        }
    }
    Ok(kernels)
}

/// As `--focus` does: those whose symbol or module matches, and failing that any that contain the pattern.
pub(crate) fn pick<T>(
    mut kernels: Vec<T>,
    pattern: &str,
    describe: impl Fn(&T) -> (&str, &Layer),
) -> Result<Vec<T>> {
    let is_in = |pattern: &str, kernel: &T| {
        let (symbol, layer) = describe(kernel);
        let as_task = pattern.to_lowercase().replace('.', "_");
        matches(pattern, symbol)
            || layer.lineage().iter().any(|layer| match layer {
                Layer::Foreign(_) => false,
                Layer::Module(path) if matches(pattern, path) => true,
                _ => matches(&as_task, &layer.name().to_lowercase().replace('.', "_")),
            })
    };
    let readings = [pattern.to_owned(), format!("*{pattern}*")];
    let reading = readings.iter().find(|reading| kernels.iter().any(|k| is_in(reading, k)));
    let reading = reading.ok_or_else(|| Error::NoMatch { pattern: pattern.into() })?;
    kernels.retain(|kernel| is_in(reading, kernel));
    Ok(kernels)
}
