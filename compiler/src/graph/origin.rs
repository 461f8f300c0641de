//! What each node stands for in the model as its author wrote it.

use std::fmt;

use kernym_naming::Source;

/// A position in [`Graph::sources`](super::Graph::sources).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct SourceId(pub usize);

/// One call of a module.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Layer {
    /// Dot-separated, as the author wrote it; empty for the root.
    pub path: String,
    /// Counted from 1.
    pub call: u32,
}

/// The source nodes that a node stands for, and its layer.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Origins {
    /// The layer that a kernel is named for when this node is its anchor.
    pub layer: Layer,
    /// In ascending order.
    pub sources: Vec<SourceId>,
}

/// Why a source node needs no kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Removal {
    Folded,
    Unused,
    /// Its result is its operand, perhaps with another shape.
    Identity,
    Duplicate,
    /// It is a branch, a loop or a size that is read.
    Control,
    Rewritten(&'static str),
}

impl Layer {
    pub fn new(path: impl Into<String>) -> Self {
        Self { path: path.into(), call: 1 }
    }

    /// The deepest module that holds all of `layers`.
    pub fn common(layers: &[&Self]) -> Self {
        let paths: Vec<&str> = layers.iter().map(|layer| layer.path.as_str()).collect();
        let call = layers.iter().map(|layer| layer.call).min().unwrap_or(1);
        Self { path: kernym_naming::common_layer(paths), call }
    }

    /// The path of the module that holds this one.
    pub fn parent(&self) -> &str {
        self.path.rsplit_once('.').map_or("", |(parent, _)| parent)
    }
}

impl Default for Layer {
    fn default() -> Self {
        Self::new("")
    }
}

impl Origins {
    pub fn new(layer: Layer, source: SourceId) -> Self {
        Self { layer, sources: vec![source] }
    }

    /// Adds the sources of `other`. The layer does not change.
    pub fn absorb(&mut self, other: &Self) {
        self.sources.extend(&other.sources);
        self.sources.sort_unstable();
        self.sources.dedup();
    }

    /// How a remark refers to a node with these origins, whose operator has the given `word`.
    ///
    /// It names a source node, by a name or a number that `explain` accepts.
    pub fn describe(&self, word: &str, sources: &[Source]) -> String {
        let source_text = |source: &SourceId| match &sources[source.0] {
            Source { op, name, index, .. } if name.is_empty() => format!("{op} #{index}"),
            Source { op, name, .. } => format!("{op} `{name}`"),
        };
        let letters = |name: &str| name.replace('_', "").to_lowercase();
        match &self.sources[..] {
            [] => format!("a {word} that a rewrite added"),
            [only] if letters(&sources[only.0].op).starts_with(&letters(word)) => source_text(only),
            // One source node, such as an Attention, may have become several operators.
            [only] => format!("the {word} in {}", source_text(only)),
            [first, ..] => format!("the {word} that starts at {}", source_text(first)),
        }
    }
}

impl fmt::Display for Removal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Folded => f.write_str("computed at compile time"),
            Self::Unused => f.write_str("no output needs its values"),
            Self::Identity => f.write_str("leaves its input's values as they are"),
            Self::Duplicate => f.write_str("another node computes the same"),
            Self::Control => f.write_str("the host does it, between kernels"),
            Self::Rewritten(rule) => write!(f, "removed by the rewrite {rule}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_description_names_a_source_and_adds_the_word_if_that_says_more() {
        let source = |index, op: &str, name: &str| Source {
            index,
            name: name.into(),
            op: op.into(),
            layer: String::new(),
            location: None,
        };
        let sources = [source(3, "BatchNormalization", "bn1"), source(7, "Attention", "")];
        for (word, ids, expected) in [
            ("batch_norm", &[0][..], "BatchNormalization `bn1`"),
            ("softmax", &[1], "the softmax in Attention #7"),
            ("conv", &[0, 1], "the conv that starts at BatchNormalization `bn1`"),
            ("slice", &[], "a slice that a rewrite added"),
        ] {
            let ids = ids.iter().copied().map(SourceId).collect();
            let origins = Origins { sources: ids, ..Origins::default() };
            assert_eq!(origins.describe(word, &sources), expected);
        }
    }
}
