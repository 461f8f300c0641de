//! The classes of operators, which say how an operator reads its operands.

/// How an operator reads its operands. The fusion rules are written in these terms.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Class {
    /// An input, a constant or a variable.
    Leaf,
    /// Only rearranges its operand's elements, or masks them by position. Each reader applies it
    /// to its own indices, at no cost.
    View,
    /// Each element comes from the operands' elements at the same position.
    Elementwise,
    /// Each element comes from another position in the operands, as in a gather. It can fuse into
    /// the task that reads it, but not into the one that computes its operands.
    Indexing,
    /// Reads each operand element a few times. It can have a prologue and an epilogue.
    Reduction,
    /// Reads each operand element many times. It can have an epilogue.
    Product,
    /// A scan, scatter or sort that reads each operand element once. It can have a prologue.
    Ordered,
    /// Fuses with nothing.
    Opaque,
}

impl Class {
    /// The [cost](super::Op::cost) of an operator of this class that has none of its own.
    ///
    /// Costs ignore sizes, so that a model is rewritten in the same way at every size.
    pub(super) const fn cost(self) -> u64 {
        match self {
            Self::Leaf | Self::View => 10,
            Self::Elementwise | Self::Indexing | Self::Reduction | Self::Ordered | Self::Opaque => {
                100
            }
            Self::Product => 1000,
        }
    }
}
