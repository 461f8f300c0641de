//! Default and seeded values for a model's inputs.

use half::{bf16, f16};

use super::Port;
use super::random::Random;
use crate::dtype::DType;
use crate::element::Element;
use crate::tensor::Tensor;

impl Port {
    /// The size of its tensor. The port must be one of a validated manifest.
    pub fn bytes(&self) -> usize {
        self.dtype.bytes_for(&self.shape).expect("ports were validated")
    }

    /// The values that were compiled in for this input.
    pub fn fixed(&self) -> Option<Tensor> {
        Tensor::from_bytes(self.dtype, &self.shape, self.fixed_bytes.clone()?).ok()
    }

    /// A value for this input that depends only on `seed` and the port, on any machine.
    ///
    /// Floats are uniform between -1 and 1. Integers that index a table are uniform within it.
    /// Other integers and booleans are 1, so that a mask hides nothing. An input whose values were
    /// compiled in has those.
    pub fn seeded(&self, seed: u64) -> Tensor {
        if let Some(fixed) = self.fixed() {
            return fixed;
        }
        let mut random = Random::new(seed, &self.name);
        match self.dtype {
            DType::Bool => self.fill(|| true),
            DType::I8 => self.integers(random, i8::MAX),
            DType::I16 => self.integers(random, i16::MAX),
            DType::I32 => self.integers(random, i32::MAX),
            DType::I64 => self.integers(random, i64::MAX),
            DType::U8 => self.integers(random, u8::MAX),
            DType::U16 => self.integers(random, u16::MAX),
            DType::U32 => self.integers(random, u32::MAX),
            DType::U64 => self.integers(random, u64::MAX),
            DType::F16 => self.fill(|| f16::from_f32(random.signed_unit())),
            DType::Bf16 => self.fill(|| bf16::from_f32(random.signed_unit())),
            DType::F32 => self.fill(|| random.signed_unit()),
            DType::F64 => self.fill(|| f64::from(random.signed_unit())),
            narrow => {
                let mut number =
                    || if narrow.is_float() { random.signed_unit().into() } else { 1.0 };
                let codes =
                    Vec::from_iter((0..self.bytes()).map(|_| narrow.encode_narrow(number())));
                Tensor::from_bytes(narrow, &self.shape, codes).expect("each element has a byte")
            }
        }
    }

    fn integers<T: Element + TryFrom<u64>>(&self, mut random: Random, largest: T) -> Tensor {
        self.fill(|| {
            let value = self.index_bound.map_or(1, |bound| random.below(bound as u64));
            T::try_from(value).unwrap_or(largest)
        })
    }

    fn fill<T: Element>(&self, next: impl FnMut() -> T) -> Tensor {
        Tensor::collect(&self.shape, std::iter::repeat_with(next))
    }
}
