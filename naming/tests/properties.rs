//! The contract, on seeded random models whose names are made to collide and to overflow.

use std::collections::HashSet;

use kernym_naming::{Assigned, MAX_SYMBOL_LEN, Site, assign};

const PIECES: [&str; 20] = [
    "a",
    "A",
    "b",
    "_",
    ".",
    "/",
    "0",
    "2",
    "17",
    "compute",
    "_compute_",
    "comp",
    "computer",
    "call2",
    "model",
    "layer",
    "层",
    "\0",
    "\u{212a}",
    "averyveryverylongwordindeed",
];

struct Random(u64);

impl Random {
    fn below(&mut self, bound: usize) -> usize {
        self.0 = self.0.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (self.0 >> 33) as usize % bound
    }

    fn text(&mut self) -> String {
        let longest = [2, 2, 3, 12, 80][self.below(5)];
        (0..self.below(longest)).map(|_| PIECES[self.below(PIECES.len())]).collect()
    }

    fn site(&mut self) -> Site {
        let helpers = (0..self.below(3)).map(|_| self.text()).collect();
        let layer = self.text();
        // Like any rule on paths, this gives one layer one alias, and many layers the same.
        let alias = layer.len().is_multiple_of(5).then(|| layer.chars().take(2).collect());
        Site { layer, alias, call: 1 + self.below(2) as u32, node: self.text(), helpers }
    }
}

fn for_random_models(check: impl Fn(Vec<Site>, Vec<Assigned>, &mut Random)) {
    for seed in 0..200 {
        let mut random = Random(seed);
        let sites: Vec<_> = (0..60).map(|_| random.site()).collect();
        let names = assign(&sites);
        check(sites, names, &mut random);
    }
}

#[test]
fn symbols_are_legal_and_unique_and_split_back() {
    for_random_models(|sites, names, _| {
        let mut seen = HashSet::new();
        for (site, name) in sites.iter().zip(&names) {
            assert_eq!(name.helpers.len(), site.helpers.len());
            for symbol in name.helpers.iter().chain([&name.symbol]) {
                let text = symbol.as_str();
                assert!(text.len() <= MAX_SYMBOL_LEN && text.as_bytes()[0].is_ascii_lowercase());
                assert!(text.bytes().all(|c| matches!(c, b'a'..=b'z' | b'0'..=b'9' | b'_')));
                assert_eq!(text.split('_').filter(|&word| word == "compute").count(), 1, "{text}");
                assert_eq!(text, format!("{}_compute_{}", symbol.task(), symbol.node()));
                assert!(seen.insert(text), "{text} is given twice");
            }
        }
    });
}

#[test]
fn order_matters_only_among_equal_sites() {
    for_random_models(|sites, names, _| {
        let mut pairs: Vec<_> = sites.into_iter().zip(names).collect();
        pairs.sort_by_key(|(site, _)| (site.node.clone(), site.call, site.layer.clone()));
        let (sites, names): (Vec<_>, Vec<_>) = pairs.into_iter().unzip();
        assert_eq!(assign(&sites), names);
    });
}

#[test]
fn an_unrelated_site_renames_nothing() {
    for_random_models(|mut sites, names, random| {
        let position = random.below(sites.len());
        sites.insert(position, Site { layer: "unrelated".into(), alias: None, ..random.site() });
        let mut after = assign(&sites);
        after.remove(position);
        assert_eq!(after, names);
    });
}

#[test]
fn helpers_rename_no_site() {
    for_random_models(|mut sites, names, _| {
        sites.iter_mut().for_each(|site| site.helpers.clear());
        assert!(assign(&sites).iter().map(|a| &a.symbol).eq(names.iter().map(|a| &a.symbol)));
    });
}
