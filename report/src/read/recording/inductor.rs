//! The launches of graphs that Inductor compiled.
//!
//! Such a graph calls no modules. Under `kernym.annotate`, it records an instant before each launch.
//! That is called a marker, and has a name such as `inductor: triton_poi_fused_0 in blocks.1.act`.

use super::host::HostSpans;

/// The kernel and the layer that a span marks, if it is a marker. The layer is relative to the
/// module that was compiled, and is empty for that module itself.
pub(super) fn marked_launch(name: &str) -> Option<(&str, &str)> {
    let (kernel, layer) = name.strip_prefix("inductor: ")?.split_once(" in")?;
    Some((kernel, layer.trim()))
}

/// The name of a marker's kernel, or else `name` itself.
pub(super) fn kernel_name(name: &str) -> &str {
    marked_launch(name).map_or(name, |(kernel, _)| kernel)
}

/// Makes each marker last until the next one, or until its graph returns, so that it encloses its
/// launch. On the CPU, that is the only record of a generated kernel's time. The spans must be
/// sorted. Returns whether there were any markers.
pub(super) fn extend_markers(host: &mut HostSpans) -> bool {
    let is_marker: Vec<_> = host.names.iter().map(|name| marked_launch(name).is_some()).collect();
    if !is_marker.contains(&true) {
        return false;
    }
    // Each thread's open spans: when each ends, and the last marker directly inside it.
    let mut stacks = vec![Vec::<(i64, Option<usize>)>::new(); host.threads.len()];
    for index in 0..host.spans.len() {
        let span = &mut host.spans[index];
        let (stack, start) = (&mut stacks[span.thread as usize], span.start);
        while stack.pop_if(|(end, _)| *end <= start).is_some() {}
        if !is_marker[span.name as usize] {
            stack.push((span.end, None));
        } else if let Some((end, last)) = stack.last_mut() {
            span.end = *end;
            if let Some(previous) = last.replace(index) {
                host.spans[previous].end = start;
            }
        }
    }
    true
}
