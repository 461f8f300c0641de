//! How long each buffer is needed in a run that has steps.

use kernym_format::manifest::{Manifest, Step};

#[derive(Default)]
pub(crate) struct Lifetimes {
    /// For each buffer, whether it is a temporary of a single [`Step::Launch`].
    pub(crate) is_local: Vec<bool>,
    /// For each step, the other temporaries that nothing needs after it.
    pub(crate) ending: Vec<Vec<usize>>,
}

impl Lifetimes {
    pub(crate) fn new(manifest: &Manifest) -> Self {
        let Some(open) = manifest.open.as_ref().filter(|open| !open.steps.is_empty()) else {
            return Self::default();
        };
        // The first and the last step that use each buffer.
        let mut uses: Vec<Option<[usize; 2]>> = vec![None; manifest.buffers.len()];
        for (position, step) in open.steps.iter().enumerate() {
            for buffer in step.buffers(manifest) {
                uses[buffer].get_or_insert([position; 2])[1] = position;
            }
        }
        manifest.inputs.iter().chain(&manifest.outputs).for_each(|port| uses[port.buffer] = None);

        let (mut is_local, mut ending) =
            (vec![false; uses.len()], vec![Vec::new(); open.steps.len() + 1]);
        let loops: Vec<_> = open.loops().collect();
        for (buffer, used) in uses.into_iter().enumerate() {
            let Some([first, last]) =
                used.filter(|_| manifest.buffers[buffer].weight_offset.is_none())
            else {
                continue;
            };
            if first == last && matches!(open.steps[first], Step::Launch { .. }) {
                is_local[buffer] = true;
                continue;
            }
            // What comes from outside a loop is needed by every round of it.
            let around = loops.iter().filter(|it| it.contains(&last) && !it.contains(&first));
            ending[around.map(|it| it.end).fold(last, usize::max)].push(buffer);
        }
        Self { is_local, ending }
    }
}
