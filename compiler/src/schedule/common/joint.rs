//! One launch for several independent results. Each has its own template, which gets a range of the
//! launch's blocks or units of work.

use std::fmt;
use std::hash::{Hash, Hasher};

use crate::dsl::TensorId;
use crate::kir::Builtin;
use crate::schedule::template::launch::Launch;
use crate::schedule::template::{Emitter, Template};
use crate::size::Size;

/// Each template with the node that it writes. All must be [`Template::can_share_launch`].
pub(crate) struct Joint(pub Vec<(Box<dyn Template>, TensorId)>);

impl Template for Joint {
    fn reads(&self) -> Vec<TensorId> {
        self.0.iter().flat_map(|(part, _)| part.reads()).collect()
    }

    fn emit<'b>(&self, kernel: &'b Emitter<'b>) -> Launch {
        let (builder, mut whole, mut start) = (kernel.builder, None, Size::ZERO);
        for (part, node) in &self.0 {
            let launch = kernel.dry_run(*node, |kernel| part.emit(kernel));
            let own = |builtin| builder.builtin(builtin) - start;
            let (is_reached, position) = match launch {
                Launch::Cuda { blocks, .. } => {
                    let block = own(Builtin::Block);
                    (block.lt(blocks), vec![(Builtin::Block, block)])
                }
                Launch::Cpu { units, .. } => {
                    let range = [Builtin::FirstUnit, Builtin::EndUnit]
                        .map(|it| (it, own(it).max(0).min(units)));
                    (range[0].1.lt(range[1].1), range.into())
                }
            };
            builder.when(is_reached, || {
                builder.with_builtins(&position, || kernel.writing(*node, || part.emit(kernel)));
            });
            start += launch.count();
            whole = Some(launch);
        }
        whole.expect("there is a part").with_count(start)
    }
}

impl PartialEq for Joint {
    fn eq(&self, other: &Self) -> bool {
        self.0.len() == other.0.len()
            && self.0.iter().zip(&other.0).all(|(a, b)| a.1 == b.1 && (*a.0).equals(&*b.0))
    }
}

impl Eq for Joint {}

impl Hash for Joint {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.0.iter().for_each(|(part, _)| (**part).hash_into(state));
    }
}

impl fmt::Display for Joint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let parts: Vec<_> = self.0.iter().map(|(part, _)| part.to_string()).collect();
        f.write_str(&parts.join("; beside "))
    }
}
