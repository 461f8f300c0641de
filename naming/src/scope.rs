//! Reads the module paths that PyTorch's ONNX exporters leave on a node.

/// The key of the node's metadata that [`dynamo_module`] reads.
pub const NAME_SCOPES: &str = "pkg.torch.onnx.name_scopes";

/// The scope that torch.export gives to nodes that its own passes add.
const NO_MODULE: &str = "_empty_nn_module_stack_from_metadata_hook";

/// `['', 'blocks.0', 'blocks.0.up', 'linear']` gives `blocks.0.up`. The last entry is the node itself.
pub fn dynamo_module(name_scopes: &str) -> Option<String> {
    python_strings(name_scopes).into_iter().nth_back(1).filter(|module| module != NO_MODULE)
}

/// TorchScript's `/layer1/layer1.0/conv2/Conv` gives `layer1.0.conv2`. A quantiser adds its suffix to
/// the last segment, which is dropped.
pub fn legacy_module(name: &str) -> Option<String> {
    let mut segments: Vec<&str> = name.strip_prefix('/')?.split('/').collect();
    let operator = segments.pop()?;
    if operator.len() < 2 || !operator.starts_with(|c: char| c.is_ascii_uppercase()) {
        return None;
    }
    // A child of a `Sequential` repeats its parent's name.
    let repeats = |child: &str, parent: &str| {
        let index = child.strip_prefix(parent).and_then(|rest| rest.strip_prefix('.'));
        index.is_some_and(|index| index.starts_with(|c: char| c.is_ascii_digit()))
    };
    let kept = segments.iter().enumerate().filter(|&(position, segment)| {
        !segments.get(position + 1).is_some_and(|child| repeats(child, segment))
    });
    Some(kept.map(|(_, segment)| *segment).collect::<Vec<_>>().join("."))
}

/// The strings in the `repr` of a Python list.
pub fn python_strings(list: &str) -> Vec<String> {
    let mut strings = Vec::new();
    let mut characters = list.chars();
    while let Some(quote) = characters.find(|c| matches!(c, '\'' | '"')) {
        let mut string = String::new();
        while let Some(c) = characters.next().filter(|&c| c != quote) {
            string.extend(if c == '\\' { characters.next() } else { Some(c) });
        }
        strings.push(string);
    }
    strings
}
