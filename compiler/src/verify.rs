//! Compares what kernels really wrote with the reference interpreter.
//!
//! Each task is interpreted on the values that its kernel really read, so an error is blamed on
//! the kernel that made it and not on those that passed it on.

use std::collections::{HashMap, HashSet};
use std::path::Path;

use indexmap::IndexMap;
use kernym_format::manifest::Precision;
use kernym_format::{DType, Tensor};
use kernym_naming::Symbol;
use petgraph::graph::NodeIndex;

use crate::device::Target;
use crate::dsl::{Index, Scalar, TaskBuilder, TensorType};
use crate::error::{Error, Result, refuse};
use crate::fuse::FusedTask;
use crate::graph::ValueId;
use crate::model::in_order;
use crate::plan::{Exposed, Plan};
use crate::size::Size;

const F32_TOLERANCE: f64 = 1e-4;
/// For a product whose activations are rounded to 8 bits, each by up to 1/254 of its group's largest.
const INT8_TOLERANCE: f64 = 1.0 / 32.0;
/// How many activations may share a scale there.
const INT8_GROUPS: [usize; 2] = [32, 16];
/// The fraction of integer results that may differ when they are computed from floats. A float
/// may round to either of two integers, and two nearly equal floats may compare either way.
const TIES_TOLERANCE: f64 = 1e-3;

/// How far a result is from the reference.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Comparison {
    /// The kernel that wrote the result. It is `None` when the model's outputs are compared with
    /// those of the model as imported.
    pub symbol: Option<Symbol>,
    /// For floats, the largest difference divided by the largest value. For other types, the
    /// fraction of elements that differ.
    pub error: f64,
    /// The error that rounding explains.
    pub tolerance: f64,
}

type Tensors = IndexMap<String, Tensor>;

impl Plan<'_> {
    /// Writes an artifact that has every task's result as a further output, for [`Self::compare`].
    #[doc(hidden)]
    pub fn write_exposed(&self, folder: &Path) -> Result<()> {
        let (graph, scheduled) = (&self.tasks.graph, &self.scheduled);
        let values =
            self.unconditional().flat_map(|task| self.tasks.tasks[task].outputs.iter().flatten());
        let results = values.map(|value| {
            let (buffer, dtype, _) = scheduled.results[value];
            Exposed {
                name: exposed_name(*value),
                ty: TensorType::new(dtype, &[graph[*value].ty.elements()]),
                buffer,
            }
        });
        let variables = self.variables_read().map(|(position, value)| Exposed {
            name: exposed_name(value),
            ty: graph[value].ty.clone(),
            buffer: scheduled.variables[position],
        });
        // An empty tensor's shape tells what was found. Its buffer does not matter.
        let found = graph.control.found.iter().filter(|it| it.dim.is_some()).map(|it| {
            let ty = TensorType::new(DType::Bool, &[Size::ZERO, it.size - it.range[0]]);
            Exposed { name: format!("\0{}", it.name), ty, buffer: scheduled.outputs[0] }
        });
        self.write_with(results.chain(variables).chain(found).collect(), folder, None).map(drop)
    }

    /// The tasks that are in no branch or loop, in launch order. The others are checked only by what
    /// they do to the model's outputs.
    fn unconditional(&self) -> impl Iterator<Item = NodeIndex> {
        let is_conditional = |task: &NodeIndex| {
            self.tasks.graph.control.is_conditional(self.tasks.stages[task.index()])
        };
        self.tasks.in_launch_order().into_iter().filter(move |task| !is_conditional(task))
    }

    /// The variables that those read, each with its position.
    fn variables_read(&self) -> impl Iterator<Item = (usize, ValueId)> {
        let read: HashSet<_> =
            self.unconditional().flat_map(|task| &self.tasks.tasks[task].inputs).collect();
        self.tasks
            .graph
            .variables
            .iter()
            .copied()
            .enumerate()
            .filter(move |it| read.contains(&it.1))
    }

    /// Checks each task in launch order, then the model's outputs. Stops at the first failure.
    #[doc(hidden)]
    pub fn compare(&self, inputs: &Tensors, outputs: &Tensors) -> Result<Vec<Comparison>> {
        let graph = &self.tasks.graph;
        let given = in_order(self.model, inputs)?;
        let exposed = |name: String| match outputs.get(&name) {
            Some(tensor) => Ok(tensor),
            None => refuse!("the outputs are not those of this plan's exposed artifact"),
        };
        let mut dims = self.model.dim_values(&given)?;
        for found in graph.control.found.iter().filter(|it| it.dim.is_some()) {
            dims.push(exposed(format!("\0{}", found.name))?.shape()[1] as i64 + found.range[0]);
        }
        let mut values: HashMap<_, _> = graph.inputs.values().copied().zip(given).collect();
        for (_, value) in self.variables_read() {
            values.insert(value, exposed(exposed_name(value))?.clone());
        }
        let mut comparisons = Vec::new();
        for index in self.unconditional() {
            let fused = &self.tasks.tasks[index];
            let read = |value: &ValueId| {
                graph.constant(*value).map_or_else(|| Ok(values[value].clone()), |c| c.tensor())
            };
            let expected = fused
                .task
                .at(&dims)
                .evaluate(&fused.inputs.iter().map(read).collect::<Result<Vec<_>>>()?)?;
            let kernels = self.scheduled.kernels.iter().zip(self.kernels());
            let written = kernels
                .filter(|(kernel, _)| kernel.task == index)
                .flat_map(|(kernel, info)| kernel.nodes.iter().map(move |node| (node, info)));
            for (node, info) in written {
                let position = fused.task.outputs.iter().position(|output| output == node);
                let Some((position, value)) = position.and_then(|n| Some((n, fused.outputs[n]?)))
                else {
                    continue;
                };
                let got = self.as_declared(value, &dims, exposed(exposed_name(value))?)?;
                let (mut error, tolerance) =
                    (distance(&got, &expected[position]), self.tolerance(fused, got.dtype()));
                // An outlier among the activations can make their rounding cost more than is usual.
                // The reference is then given them as the kernel rounds them.
                for group in INT8_GROUPS {
                    if error > tolerance && self.rounds_activations(fused) {
                        let rounded = |value: &ValueId| match values.get(value) {
                            Some(tensor) => Ok(rounded_to_int8(tensor, group)),
                            None => graph.constant(*value).expect("it has no value").tensor(),
                        };
                        let given = fused.inputs.iter().map(rounded).collect::<Result<Vec<_>>>()?;
                        let expected = fused.task.at(&dims).evaluate(&given)?;
                        error = error.min(distance(&got, &expected[position]));
                    }
                }
                comparisons.push(Comparison {
                    symbol: Some(info.symbol.clone()),
                    error,
                    tolerance,
                });
                if error > tolerance {
                    return Ok(comparisons);
                }
                values.insert(value, got);
            }
        }
        // The whole model is checked only in `f32`. Coarser rounding adds up over the layers, so no
        // one bound would suit every model.
        let tolerances = |fused: &FusedTask| self.tolerance(fused, fused.task.output_type(0).dtype);
        if self
            .tasks
            .tasks
            .node_weights()
            .map(tolerances)
            .all(|it| [0.0, F32_TOLERANCE].contains(&it))
        {
            let expected = self.model.evaluate(inputs)?;
            let error = expected
                .iter()
                .map(|(name, tensor)| distance(&outputs[name], tensor))
                .fold(0.0, f64::max);
            comparisons.push(Comparison { symbol: None, error, tolerance: F32_TOLERANCE });
        }
        Ok(comparisons)
    }

    /// A stored value, in the layout and type that the model gives it.
    fn as_declared(&self, value: ValueId, dims: &[i64], stored: &Tensor) -> Result<Tensor> {
        let ty = self.tasks.graph[value].ty.at(dims);
        let (dtype, shape) = (&ty.dtype, &ty.fixed_shape());
        let strides: &Vec<_> =
            &self.scheduled.results[&value].2.iter().map(|it| it.at(dims)).collect();
        let mut task = TaskBuilder::new("unpack");
        let flat = task.input("stored", stored.dtype(), stored.shape());
        let out =
            task.map("declared", shape, |i| flat.at([Index::strided(i, strides)]).cast(*dtype));
        let out = task.stored_as(out, *dtype);
        let unpacked = task.finish_builtin(&[&out])?.evaluate(std::slice::from_ref(stored));
        Ok(unpacked.map_err(|error| Error::bug("verify", error))?.swap_remove(0))
    }

    fn rounds_activations(&self, fused: &FusedTask) -> bool {
        let mut weights = fused.inputs.iter().filter_map(|&it| self.tasks.graph.constant(it));
        matches!(self.options.target, Target::Cpu(_))
            && self.options.precision != Some(Precision::F32)
            && weights.any(|it| it.allows_int8_activations())
    }

    fn tolerance(&self, fused: &FusedTask, result: DType) -> f64 {
        let uses = |dtype| fused.task.tensors.iter().any(|tensor| tensor.ty.dtype == dtype);
        let computes_floats = fused.task.tensors.iter().any(|tensor| tensor.ty.dtype.is_float());
        let multiplies_float8 = matches!(self.options.target, Target::Cuda(_))
            && (uses(DType::F8E4M3Fn) || uses(DType::F8E5M2))
            && fused.task.parts().any(|part| part.as_product().is_some());
        // A narrow type is allowed four roundings: two operands, an intermediate and the result.
        match self.options.precision {
            // The error that such a sum is allowed below is this share of the step between two results.
            _ if multiplies_float8 && result.is_narrow() => 1.0 / 64.0,
            _ if !result.is_float() || result.is_narrow() => {
                if computes_floats {
                    TIES_TOLERANCE
                } else {
                    0.0
                }
            }
            _ if self.rounds_activations(fused) => INT8_TOLERANCE,
            precision if precision == Some(Precision::Bf16) || uses(DType::Bf16) => {
                4.0 * 0.5f64.powi(8)
            }
            Some(Precision::F16 | Precision::Tf32) => 4.0 * 0.5f64.powi(11),
            // The tensor cores for 8-bit floats keep a few more bits of a sum than a half has.
            _ if uses(DType::F16) || multiplies_float8 => 4.0 * 0.5f64.powi(11),
            _ => F32_TOLERANCE,
        }
    }
}

/// Rounds floats to 8 bits, with a scale for each `group` of consecutive ones.
fn rounded_to_int8(tensor: &Tensor, group: usize) -> Tensor {
    let (dtype, mut bytes) = (tensor.dtype(), tensor.bytes().to_vec());
    for own in bytes.chunks_mut(group * dtype.size()).filter(|_| dtype.is_float()) {
        let read = |n| Scalar::read(own, n, dtype).float();
        let numbers = Vec::from_iter((0..own.len() / dtype.size()).map(read));
        let scale = numbers.iter().fold(f64::MIN_POSITIVE, |most, x| most.max(x.abs())) / 127.0;
        for (n, x) in numbers.iter().enumerate() {
            Scalar::Float((x / scale).round_ties_even() * scale).write(own, n, dtype);
        }
    }
    Tensor::from_bytes(dtype, tensor.shape(), bytes).expect("its size is the same")
}

/// The L2 norm of the difference between two tensors of one type, over that of `expected`.
#[doc(hidden)]
pub fn relative_error(got: &Tensor, expected: &Tensor) -> f64 {
    let (mut difference, mut total) = (0.0, f64::MIN_POSITIVE);
    for n in 0..expected.shape().iter().product() {
        let [a, b] = [got, expected].map(|it| Scalar::read(it.bytes(), n, it.dtype()).float());
        // An infinity or a NaN that both have, as in masked logits, is no error.
        if b.is_finite() || a != b && !(a.is_nan() && b.is_nan()) {
            (difference, total) = (difference + (a - b).powi(2), total + b * b);
        }
    }
    (difference / total).sqrt()
}

/// The name starts with a NUL, so it cannot clash with a name in a model file.
fn exposed_name(value: ValueId) -> String {
    format!("\0{}", value.0)
}

fn distance(got: &Tensor, expected: &Tensor) -> f64 {
    if got.shape() != expected.shape() {
        return f64::INFINITY;
    }
    let (dtype, count) = (expected.dtype(), expected.shape().iter().product::<usize>());
    let pairs =
        (0..count).map(|n| [got, expected].map(|tensor| Scalar::read(tensor.bytes(), n, dtype)));
    if !dtype.is_float() || dtype.is_narrow() {
        let differ = |[a, b]: &[Scalar; 2]| a != b && !(a.float().is_nan() && b.float().is_nan());
        return pairs.filter(differ).count() as f64 / count.max(1) as f64;
    }
    let (mut difference, mut largest) = (0f64, f64::MIN_POSITIVE);
    for [a, b] in pairs.map(|pair| pair.map(Scalar::float)) {
        if a.is_finite() && b.is_finite() {
            (difference, largest) = (difference.max((a - b).abs()), largest.max(b.abs()));
        } else if a != b && !(a.is_nan() && b.is_nan()) {
            return f64::INFINITY;
        }
    }
    difference / largest
}
