//! The key of a constant's recipe: a hash of everything that its bytes depend on.
//!
//! The weight store trusts that equal keys mean equal bytes, so whatever is added to a constant's
//! definition must be hashed here too. Layouts, precisions and instruction sets need no special
//! care, because they reach the bytes only through the types and tasks of the steps.

use std::hash::{Hash, Hasher};
use std::mem::discriminant;

use super::{Constant, Definition, Value};
use crate::error::Result;

/// How a key identifies the tensors in a model's files.
#[derive(Clone, Copy, Debug, Hash)]
pub(crate) enum SourcesBy {
    /// By their file's digest and their place in it. This reads nothing once the file is hashed.
    Location,
    /// By their own bytes, so that equal tensors in two models give equal keys.
    Contents,
}

impl Constant {
    pub fn recipe_key(&self, by: SourcesBy) -> Result<blake3::Hash> {
        let Definition { ty, value, recipe_keys, depth: _, open: _, allows_int8_activations: _ } =
            &*self.0;
        if let Some(&key) = recipe_keys[by as usize].get() {
            return Ok(key);
        }
        let mut hasher = KeyHasher::default();
        (crate::SOURCE_HASH, ty, discriminant(value)).hash(&mut hasher);
        match value {
            Value::Stored(tensor) => tensor.bytes().hash(&mut hasher),
            Value::Sizes(sizes) => sizes.hash(&mut hasher),
            Value::Deferred(source) => (by, source.identity(by)?).hash(&mut hasher),
            Value::Computed(task, operands) => {
                task.hash(&mut hasher);
                // An expression hashes as a summary of 64 bits, so its parts are added in full.
                task.parts().for_each(|part| (part.kind(), part.dtype()).hash(&mut hasher));
                for operand in operands {
                    operand.recipe_key(by)?.hash(&mut hasher);
                }
            }
            Value::Derived { function, from, derive: _ } => {
                (function, from.recipe_key(by)?).hash(&mut hasher);
            }
        }
        Ok(*recipe_keys[by as usize].get_or_init(|| hasher.0.finalize()))
    }
}

/// Feeds anything that implements [`Hash`] to BLAKE3.
#[derive(Default)]
struct KeyHasher(blake3::Hasher);

impl Hasher for KeyHasher {
    fn write(&mut self, bytes: &[u8]) {
        self.0.update(bytes);
    }

    fn finish(&self) -> u64 {
        u64::from_le_bytes(*self.0.finalize().as_bytes().first_chunk().expect("it has 32 bytes"))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;
    use std::sync::Arc;

    use kernym_format::{DType, Tensor};

    use super::*;
    use crate::dsl::{Expr, TaskBuilder, TensorType};

    const LENGTH: usize = 100;

    fn filled(value: f32) -> Constant {
        Tensor::from_slice(&[LENGTH], &[value; LENGTH]).unwrap().into()
    }

    fn computed(operands: [f32; 2], element: fn(Expr, Expr) -> Expr) -> Constant {
        let mut task = TaskBuilder::<usize>::new("step");
        let [a, b] = ["a", "b"].map(|name| task.input(name, DType::F32, &[LENGTH]));
        let out = task.map("out", &[LENGTH], |i| element(a.at(i), b.at(i)));
        let task = Arc::new(task.finish(&[&out]).unwrap());
        Constant::computed(task, operands.map(filled).into()).unwrap()
    }

    fn copy(from: &Tensor, _: &TensorType) -> Vec<u8> {
        from.bytes().into()
    }

    fn reverse(from: &Tensor, _: &TensorType) -> Vec<u8> {
        from.bytes().iter().rev().copied().collect()
    }

    #[test]
    fn a_key_depends_on_every_step_and_operand_and_on_nothing_else() {
        let ty = |dtype| TensorType::new(dtype, &[LENGTH]);
        let constants = || {
            [
                filled(0.0),
                filled(-0.0),
                computed([1.0, 2.0], |a, b| a - b),
                computed([2.0, 1.0], |a, b| a - b),
                computed([1.0, 3.0], |a, b| a - b),
                computed([1.0, 2.0], |a, b| b - a),
                computed([1.0, 2.0], |a, b| a * 2.0 - b),
                computed([1.0, 2.0], |a, b| a * 3.0 - b),
                computed([1.0, 2.0], |a, b| (a - b).cast(DType::F16)),
                Constant::derived(ty(DType::F32), filled(1.0), copy),
                Constant::derived(ty(DType::F32), filled(1.0), reverse),
                Constant::derived(ty(DType::I32), filled(1.0), copy),
                Constant::derived(ty(DType::F32), filled(2.0), copy),
            ]
        };
        for by in [SourcesBy::Location, SourcesBy::Contents] {
            let keys = || constants().map(|constant| constant.recipe_key(by).unwrap());
            assert_eq!(keys(), keys());
            assert_eq!(HashSet::from(keys()).len(), keys().len());
        }
    }
}
