//! Checking a caller's tensor against an input, and converting its type.

use std::fmt;

use kernym_format::manifest::Port;
use kernym_format::{DType, Tensor};

use crate::error::{Error, Result};

/// A note that an input was converted to the type that the model takes.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Conversion {
    /// The input's name.
    pub input: String,
    /// The type that was given.
    pub from: DType,
    /// The model's type.
    pub to: DType,
}

impl fmt::Display for Conversion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "converted input {:?} from {} to {}", self.input, self.from, self.to)
    }
}

/// Checks that `tensor` has a type that suits the input `port`, and gives it in that type.
///
/// `i32` is converted to `i64` and `f64` to `f32`, since NumPy uses those types by default. A narrow
/// input also takes its [widened](DType::widened) type, if no value has to be rounded. An
/// input whose values were compiled in accepts only those.
pub fn accept_input(port: &Port, tensor: &Tensor) -> Result<(Tensor, Option<Conversion>)> {
    let (from, to) = (tensor.dtype(), port.dtype);
    let converted = match (from, to) {
        _ if from == to => tensor.clone(),
        (DType::I32, DType::I64) => tensor.map(|value: i32| i64::from(value)),
        (DType::F64, DType::F32) => tensor.map(|value: f64| value as f32),
        _ if from == to.widened() => (tensor.narrowed(to))
            .map_err(|reason| Error::InexactInput { name: port.name.clone(), reason })?,
        _ => {
            return Err(Error::InputType { name: port.name.clone(), expected: to, found: from });
        }
    };
    if port.fixed_bytes.as_ref().is_some_and(|fixed| fixed != converted.bytes()) {
        return Err(Error::InputValue { name: port.name.clone() });
    }
    Ok((converted, (from != to).then(|| Conversion { input: port.name.clone(), from, to })))
}
