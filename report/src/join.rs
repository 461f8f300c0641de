//! Which kernels of two profiles are compared as part of a layer, and not by their symbols.

use std::collections::{HashMap, HashSet};

use kernym_naming::Symbol;

use crate::Options;
use crate::layer::{Kernel, Layer};

/// For each kernel of each side, the layer whose row it belongs to, if it has no row of its own.
pub(crate) fn layers<'k>(
    sides: &'k [Vec<Kernel>; 2],
    options: &Options,
) -> [Vec<Option<&'k Layer>>; 2] {
    if options.fold || options.depth.is_some() {
        let own = |kernel: &'k Kernel| Some(&kernel.layer).filter(|layer| !layer.is_foreign());
        return sides.each_ref().map(|side| side.iter().map(own).collect());
    }
    let names = sides.each_ref().map(|side| side.iter().map(|k| k.name).collect::<HashSet<_>>());
    let words = sides.each_ref().map(|side| words_by_layer(side));
    let is_shared = |layer: &Layer| words.iter().all(|words| words.contains_key(layer));
    let unmatched = |kernel: &&Kernel| !names.iter().all(|names| names.contains(kernel.name));
    let changed = sides.iter().flatten().filter(unmatched).map(|kernel| &kernel.layer);
    let changed: HashSet<_> = changed.filter(|layer| is_shared(layer)).collect();

    [0, 1].map(|side| {
        let kernels = &sides[side];
        let mut rows: Vec<_> = kernels.iter().map(|k| changed.get(&k.layer).copied()).collect();
        // A layer that only one side has may be fused into a neighbour on the other side, whose
        // symbols then say so.
        let forwards = (1..kernels.len()).map(|position| (position, position - 1));
        for (position, neighbour) in forwards.clone().chain(forwards.rev().map(|(a, b)| (b, a))) {
            let kernel = &kernels[position];
            if rows[position].is_none() && !kernel.layer.is_foreign() && !is_shared(&kernel.layer) {
                let own = words_of(kernel);
                let took_it =
                    |layer: &&Layer| !own.is_empty() && own.is_subset(&words[1 - side][layer]);
                rows[position] = rows[neighbour].filter(took_it);
            }
        }
        rows
    })
}

/// The operators that a kernel's symbol names.
fn words_of(kernel: &Kernel) -> HashSet<String> {
    let symbol = Symbol::parse(kernel.name).ok();
    symbol.iter().flat_map(|symbol| symbol.node().split('_')).map(String::from).collect()
}

fn words_by_layer<'k>(kernels: &'k [Kernel]) -> HashMap<&'k Layer, HashSet<String>> {
    let mut words = HashMap::<_, HashSet<_>>::new();
    for kernel in kernels.iter().filter(|kernel| !kernel.layer.is_foreign()) {
        words.entry(&kernel.layer).or_default().extend(words_of(kernel));
    }
    words
}
