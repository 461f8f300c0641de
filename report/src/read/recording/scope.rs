//! How ranges nest: which of them names the layer of the work inside.

use std::sync::Arc;

use super::host::Source;
use super::ranges::{Meaning, meaning};
use crate::profile::site::{Place, Site};

/// Bounds the length of a path, however deep the ranges nest.
const MAX_PATH_BYTES: usize = 1024;
/// What `kernym.annotate` calls the outermost module.
const ROOT: &str = "model";

/// What the ranges around a span add up to.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub(super) struct Scope {
    pub site: Site,
    /// Whether the place is a module's real path, which a class's name must not replace.
    pub has_path: bool,
    /// Where the innermost of the user's ranges begins in the place's name.
    pub innermost: usize,
    /// How many backward nodes enclose it. Checkpointing runs one backward pass inside another.
    pub backward_depth: u32,
}

/// The site of a launch inside the user's `ranges`, outermost first.
pub(in crate::read) fn site_within<'r>(ranges: impl Iterator<Item = &'r str>) -> Site {
    let enter =
        |scope: Scope, name| scope.inside(meaning(name, Source::Annotation)).unwrap_or(scope);
    ranges.fold(Scope::default(), enter).site
}

impl Scope {
    /// The scope within a range, if that differs.
    pub(super) fn inside(&self, range: Meaning) -> Option<Self> {
        let Site { place, is_backward } = &self.site;
        let at = |place, is_backward| Self {
            site: Site { place, is_backward },
            backward_depth: self.backward_depth,
            ..Self::default()
        };
        Some(match (range, place) {
            (Meaning::Module { path, is_backward: says_backward }, _) => Self {
                has_path: true,
                ..at(Place::Module(path.into()), *is_backward || says_backward)
            },
            (Meaning::Class(_), _) if self.has_path => return None,
            (Meaning::Class(class), Place::Module(outer)) => {
                at(Place::Module(joined(outer, class)?), *is_backward)
            }
            (Meaning::Class(class), _) => at(Place::Module(class.into()), *is_backward),
            (Meaning::Range(name), Place::Unknown) => at(Place::Range(name.into()), *is_backward),
            (Meaning::Range(name), Place::Range(outer)) => {
                // A range may have the whole path already, as `encoder.0` has inside `encoder`.
                let (before, last) = outer.split_at(self.innermost);
                let (path, innermost) = match name.strip_prefix(last) {
                    Some(rest) if rest.is_empty() || rest.starts_with('.') => {
                        (format!("{before}{name}").into(), self.innermost)
                    }
                    _ => (joined(outer, name)?, outer.len() + 1),
                };
                Self { innermost, ..at(Place::Range(path), *is_backward) }
            }
            (Meaning::Optimizer, _) => at(Place::Optimizer, false),
            (Meaning::Collective, _) => at(Place::Collective, false),
            _ => return None,
        })
    }

    /// The scope of a compiled graph's kernel. `layer` is relative to the module that was compiled.
    pub(super) fn inside_compiled(&self, layer: &str) -> Option<Self> {
        let path = match &self.site.place {
            Place::Module(_) | Place::Optimizer if layer.is_empty() => return None,
            Place::Module(outer) if self.has_path && **outer != *ROOT => joined(outer, layer)?,
            _ if layer.is_empty() => ROOT.into(),
            _ => layer.into(),
        };
        self.inside(Meaning::Module { path: &path, is_backward: false })
    }
}

fn joined(outer: &str, inner: &str) -> Option<Arc<str>> {
    (outer.len() < MAX_PATH_BYTES).then(|| format!("{outer}.{inner}").into())
}
