//! Giving every launch site of a model its own symbol.

use std::collections::{HashMap, HashSet};
use std::hash::Hash;

use crate::Symbol;
use crate::part::{Part, join};

/// A place in a model where a kernel is launched.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Site {
    /// The module path as the model's author wrote it. Empty for the root, which is `model`.
    pub layer: String,
    /// A name of the user's to spell the task from instead. The layer still tells sites apart, so
    /// two layers with one alias collide and get hashes.
    pub alias: Option<String>,
    /// Which call of that module this is, from 1. The second adds `_call2` to the task.
    pub call: u32,
    /// What the kernel computes, such as `matmul_add_gelu`. Any text will do.
    pub node: String,
    /// The role of each further kernel that the schedule adds, such as `splitk`.
    pub helpers: Vec<String>,
}

impl Site {
    /// A site in a module's first call, with no helpers.
    pub fn new(layer: impl Into<String>, node: impl Into<String>) -> Self {
        Self { layer: layer.into(), alias: None, call: 1, node: node.into(), helpers: Vec::new() }
    }
}

/// The symbols of one [`Site`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Assigned {
    /// The symbol of the site's own kernel.
    pub symbol: Symbol,
    /// The symbol of each of its helpers, whose node is `<node>_<role>`.
    pub helpers: Vec<Symbol>,
}

/// Names all the sites of a model, giving one result for each.
///
/// Sites with the same layer, call and node are numbered in the order given: `add`, `add_2` and
/// so on. Nothing else depends on the order, and helpers never change a site's own symbol.
pub fn assign(sites: &[Site]) -> Vec<Assigned> {
    assign_after(sites, &[])
}

/// Names one part of a model that is compiled in parts. Numbering skips the symbols that the
/// `earlier` parts took, so that all are unique.
///
/// ```
/// # use kernym_naming::{Site, assign, assign_after};
/// let sites = [Site::new("block", "add")];
/// let first = assign(&sites).remove(0).symbol;
/// assert_eq!(assign_after(&sites, &[first])[0].symbol.as_str(), "block_compute_add_2");
/// ```
pub fn assign_after(sites: &[Site], earlier: &[Symbol]) -> Vec<Assigned> {
    let earlier: HashSet<_> = earlier.iter().collect();
    let mut repeats = Repeats::default();
    let drafts = sites.iter().map(|Site { layer, alias, call, node, .. }| {
        let call = (*call).max(1);
        let task = Part::task(alias.as_ref().unwrap_or(layer), call).standing_for(layer);
        loop {
            let node = Part::node(node, repeats.count((layer, call, node)));
            if !earlier.contains(&join(&task, &node)) {
                break Draft { task, node };
            }
        }
    });
    let symbols = make_unique(drafts.collect(), &earlier);

    // Helpers come and go with the schedule, so they choose among the symbols that are left.
    let mut repeats = Repeats::default();
    let mut drafts = Vec::new();
    for (site, symbol) in sites.iter().zip(&symbols) {
        for role in &site.helpers {
            let node = format!("{} {role}", symbol.node());
            let ordinal = repeats.count((symbol, role));
            drafts.push(Draft {
                task: Part::task(symbol.task(), 1),
                node: Part::node(&node, ordinal),
            });
        }
    }
    let mut helpers = make_unique(drafts, &symbols.iter().chain(earlier).collect()).into_iter();

    let assigned = sites.iter().zip(symbols).map(|(site, symbol)| Assigned {
        symbol,
        helpers: helpers.by_ref().take(site.helpers.len()).collect(),
    });
    assigned.collect()
}

/// A symbol that may still need a hash. No two drafts have the same originals in both parts.
struct Draft {
    task: Part,
    node: Part,
}

/// Hashes colliders until all symbols differ from each other and from those that are `taken`.
///
/// A round treats all members of a collision alike, which makes their order irrelevant.
fn make_unique(mut drafts: Vec<Draft>, taken: &HashSet<&Symbol>) -> Vec<Symbol> {
    loop {
        let symbols: Vec<_> = drafts.iter().map(|draft| join(&draft.task, &draft.node)).collect();
        let mut claims: HashMap<&Symbol, Vec<&mut Draft>> = HashMap::new();
        for (symbol, draft) in symbols.iter().zip(&mut drafts) {
            claims.entry(symbol).or_default().push(draft);
        }
        claims.retain(|symbol, claimants| claimants.len() > 1 || taken.contains(symbol));
        if claims.is_empty() {
            return symbols;
        }
        claims.into_values().for_each(separate);
    }
}

/// Hashes the part in which colliders differ, sparing those that have a hash if others have none.
fn separate(colliders: Vec<&mut Draft>) {
    let same_task = colliders.iter().all(|draft| draft.task.has_same_original(&colliders[0].task));
    let parts: Vec<&mut Part> = colliders
        .into_iter()
        .map(|draft| if same_task { &mut draft.node } else { &mut draft.task })
        .collect();
    let all_hashed = parts.iter().all(|part| part.is_hashed());
    parts.into_iter().filter(|part| all_hashed || !part.is_hashed()).for_each(Part::rehash);
}

/// Counts how often each key has been seen.
struct Repeats<K>(HashMap<K, u32>);

impl<K> Default for Repeats<K> {
    fn default() -> Self {
        Self(HashMap::new())
    }
}

impl<K: Eq + Hash> Repeats<K> {
    fn count(&mut self, key: K) -> u32 {
        *self.0.entry(key).and_modify(|count| *count += 1).or_insert(1)
    }
}
