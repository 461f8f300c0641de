//! Module paths.

/// The deepest module that contains all of the dot-separated `paths`; empty for the root.
///
/// ```
/// # use kernym_naming::common_layer;
/// assert_eq!(common_layer(["layer.1.query", "layer.1.key"]), "layer.1");
/// assert_eq!(common_layer(["layer.1", "layer.12"]), "layer");
/// assert_eq!(common_layer(["encoder", "pooler"]), "");
/// ```
pub fn common_layer(paths: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    let mut paths = paths.into_iter();
    let Some(first) = paths.next() else { return String::new() };
    let mut common: Vec<&str> = first.as_ref().split('.').collect();
    for path in paths {
        let shared = path.as_ref().split('.').zip(&common).take_while(|(a, b)| a == *b).count();
        common.truncate(shared);
    }
    common.join(".")
}
