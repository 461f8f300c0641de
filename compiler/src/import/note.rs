//! What the importer decided or noticed on the user's behalf.

use std::fmt;

/// Something about a model that is not an error, but that its user may want to know.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Note {
    /// No size was given for a named dimension, so it has the default size.
    DefaultDimension {
        /// The dimension's name.
        name: String,
        /// The size that it was given.
        size: usize,
    },
    /// No shape was given for an input with unnamed dimensions, so those have the default sizes.
    DefaultShape {
        /// The input's name.
        input: String,
        /// The shape that it was given.
        shape: Vec<usize>,
    },
    /// A dimension could not stay open, so the compiled model accepts only one size for it.
    FixedDimension {
        /// The dimension's name.
        name: String,
        /// The size that it has.
        size: usize,
        /// The node that needs it to be fixed.
        node: String,
    },
    /// The model works only at sizes that meet a condition: a relation, a multiple or a joint limit.
    Assumed {
        /// The condition, such as "total must be past + seq".
        condition: String,
        /// The node that needs it.
        node: String,
    },
    /// An input's values decide a shape, so the compiled model accepts only those values.
    ValuesCompiledIn {
        /// The input's name.
        input: String,
    },
    /// Not all the weights were quantised when that was asked for.
    WeightsLeftAsFloats {
        /// How many products have weights that were quantised.
        quantised: usize,
        /// How many have weights that are still floats.
        left: usize,
    },
    /// A program defines a task that it never calls, so errors in that task go unreported.
    UncalledTask {
        /// The task's name.
        name: String,
        /// The file and line of its definition.
        location: String,
    },
}

impl fmt::Display for Note {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::DefaultDimension { name, size } => {
                write!(f, "dimension `{name}` is open and was set to {size}")
            }
            Self::DefaultShape { input, shape } => {
                write!(f, "the shape of input `{input}` is open and was set to {shape:?}")
            }
            Self::FixedDimension { name, size, node } => {
                write!(
                    f,
                    "dimension `{name}` cannot stay open and was fixed at {size}, because of {node}"
                )
            }
            Self::Assumed { condition, node } => write!(f, "{condition}, because of {node}"),
            Self::ValuesCompiledIn { input } => {
                write!(f, "the values of input `{input}` are compiled in")
            }
            Self::WeightsLeftAsFloats { quantised: 0, left: 0 } => {
                write!(f, "nothing was quantised, since no product has constant weights of floats")
            }
            Self::WeightsLeftAsFloats { quantised, left } => write!(
                f,
                "{left} of {} products keep their float weights; only matrices of at least 16 \
                 columns, whose depth is a multiple of 32, are quantised",
                quantised + left
            ),
            Self::UncalledTask { name, location } => {
                write!(f, "{location}: `{name}` is never called, so it is not checked")
            }
        }
    }
}
