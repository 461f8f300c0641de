//! Picking kernels and layers by name.

/// Whether all of `text` matches `pattern`, in which `*` stands for any text.
pub fn matches(pattern: &str, text: &str) -> bool {
    let Some((head, rest)) = pattern.split_once('*') else { return pattern == text };
    let (middle, tail) = rest.rsplit_once('*').unwrap_or(("", rest));
    let between = text.strip_prefix(head).and_then(|text| text.strip_suffix(tail));
    let after = |text| middle.split('*').try_fold(text, |t: &str, p| Some(t.split_once(p)?.1));
    between.and_then(after).is_some()
}

/// The modules that enclose a kernel of `layer`, outermost first: `a`, `a.b`, `a.b.c`.
pub(crate) fn modules(layer: &str) -> impl Iterator<Item = &str> {
    let outer = layer.match_indices('.').map(|(dot, _)| &layer[..dot]);
    outer.chain([layer]).filter(|module| !module.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pattern_covers_the_whole_text() {
        for pattern in ["abc", "*", "a*", "*c", "a*c", "*b*", "a**b*c", "abc*"] {
            assert!(matches(pattern, "abc"), "{pattern}");
        }
        for pattern in ["", "ab", "b*", "*b", "ab*bc", "*c*a*", "*b*b*"] {
            assert!(!matches(pattern, "abc"), "{pattern}");
        }
    }

    #[test]
    fn the_root_is_in_no_module() {
        assert!(modules("a.0.b").eq(["a", "a.0", "a.0.b"]));
        assert_eq!(modules("").count(), 0);
    }
}
