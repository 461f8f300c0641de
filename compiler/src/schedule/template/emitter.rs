//! The kernel that is being written: its arguments, its own tensors and its faults.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::sync::Arc;

use indexmap::IndexSet;
use kernym_format::DType;

use crate::device::Features;
use crate::dsl::TensorId;
use crate::kir::hopper::Hopper;
use crate::kir::{Builder, Builtin, Val};
use crate::size::Size;

/// A tensor as a kernel sees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Operand {
    pub tensor: TensorId,
    pub dtype: DType,
    pub elements: Size,
    pub is_weight: bool,
    pub is_result: bool,
}

pub(crate) struct Emitter<'b> {
    pub builder: &'b Builder,
    operands: &'b [Operand],
    arguments: HashMap<TensorId, (Val<'b>, Operand)>,
    /// The tensors that the kernel both writes and reads.
    mutable: RefCell<HashMap<TensorId, (Val<'b>, Operand)>>,
    /// How many elements the template that is being emitted writes.
    result_elements: Cell<Size>,
    fault_word: Val<'b>,
    faults: RefCell<IndexSet<Arc<str>>>,
}

impl<'b> Emitter<'b> {
    pub fn new(builder: &'b Builder, operands: &'b [Operand]) -> Self {
        let argument = |position| builder.builtin(Builtin::Argument(position));
        let arguments = operands.iter().enumerate();
        let arguments =
            arguments.map(|(n, &operand)| (operand.tensor, (argument(n), operand))).collect();
        let (mutable, faults) = Default::default();
        let fault_word = argument(operands.len());
        let results = operands.iter().filter(|operand| operand.is_result);
        let result_elements = Cell::new(results.map(|result| result.elements).sum());
        Self { builder, operands, arguments, mutable, result_elements, fault_word, faults }
    }

    /// Emits the template for one of several results. As it may assume, it runs only if `node` has elements.
    pub fn writing<T>(&self, node: TensorId, emit: impl FnOnce() -> T) -> T {
        let (all, mut given) = (self.result_elements.replace(self.operand(node).elements), None);
        self.builder.when(self.has_work(), || given = Some(emit()));
        self.result_elements.set(all);
        given.expect("the branch was written")
    }

    /// The same, but only to see what it returns. Its code is thrown away.
    pub fn dry_run<T>(&self, node: TensorId, emit: impl for<'a> FnOnce(&'a Emitter<'a>) -> T) -> T {
        let builder = Builder::new(self.builder.device);
        let trial = Emitter::new(&builder, self.operands);
        trial.writing(node, || emit(&trial))
    }

    /// Whether there is anything to write. A fixed size of zero is left to the template.
    pub fn has_work(&self) -> Val<'b> {
        let elements = self.result_elements.get();
        match elements.is_open() && !elements.is_at_least(1) {
            true => self.builder.index(elements).gt(0),
            false => self.builder.boolean(true),
        }
    }

    /// Waits for the previous kernel, and lets the next one start. It must come before the first use
    /// of any tensor but a weight.
    pub fn await_inputs(&self) {
        if self.has(Features::DEPENDENT_LAUNCH) {
            let weights = (0..self.operands.len()).filter(|&n| self.operands[n].is_weight);
            self.builder.hopper(Hopper::GridDependencyWait { weights: weights.collect() });
            self.builder.hopper(Hopper::LaunchDependents);
        }
    }

    /// If `size` is not zero, lets the next kernel start without waiting for the previous one.
    pub(super) fn give_head_start(&self, size: Size) {
        if self.has(Features::DEPENDENT_LAUNCH) {
            let release = || self.builder.hopper(Hopper::LaunchDependents);
            self.builder.when(self.builder.index(size).gt(0), release);
        }
    }

    /// From here on, expressions find this tensor at `pointer`, and may both read and write it.
    pub fn bind(&self, operand: Operand, pointer: Val<'b>) {
        self.mutable.borrow_mut().insert(operand.tensor, (pointer, operand));
    }

    /// Lets expressions read the argument that the kernel writes.
    pub fn read_back(&self, tensor: TensorId) {
        let (pointer, operand) = self.find(tensor);
        self.bind(operand, pointer);
    }

    pub fn pointer(&self, tensor: TensorId) -> Val<'b> {
        self.find(tensor).0
    }

    /// The number of the argument that `tensor` is.
    pub fn position(&self, tensor: TensorId) -> usize {
        self.operands.iter().position(|it| it.tensor == tensor).expect("the template reads it")
    }

    pub fn dtype(&self, tensor: TensorId) -> DType {
        self.operand(tensor).dtype
    }

    /// Whether `size` may be zero although the kernel has something to write.
    pub fn may_be_zero(&self, size: Size) -> bool {
        size.is_open() && !is_positive_when(size, self.result_elements.get())
    }

    pub fn faults(&self) -> Vec<String> {
        self.faults.borrow().iter().map(ToString::to_string).collect()
    }

    pub(super) fn has(&self, features: Features) -> bool {
        self.builder.device.has(features)
    }

    pub(super) fn writes_halves(&self) -> bool {
        let mut results = self.operands.iter().filter(|operand| operand.is_result);
        results.all(|result| matches!(result.dtype, DType::F16 | DType::Bf16))
    }

    pub(super) fn operand(&self, tensor: TensorId) -> Operand {
        self.find(tensor).1
    }

    /// Whether nothing writes `tensor` while the kernel runs, so that its loads may be moved freely.
    /// With dependent launch, the previous kernel may still be writing anything but weights.
    pub(super) fn is_invariant(&self, tensor: TensorId) -> bool {
        (self.operand(tensor).is_weight || !self.has(Features::DEPENDENT_LAUNCH))
            && !self.mutable.borrow().contains_key(&tensor)
    }

    /// Reports `fault` to the runtime if `condition` holds.
    pub(super) fn raise_if(&self, condition: Val<'b>, fault: &Arc<str>) {
        let number = self.faults.borrow_mut().insert_full(fault.clone()).0 + 1;
        let raise = || self.fault_word.raise(self.builder.index(number).to(DType::U32));
        self.builder.when(condition, raise);
    }

    fn find(&self, tensor: TensorId) -> (Val<'b>, Operand) {
        self.mutable.borrow().get(&tensor).copied().unwrap_or_else(|| self.arguments[&tensor])
    }
}

/// Whether `size` is positive at all the sizes at which `other` is not zero.
pub(crate) fn is_positive_when(size: Size, other: Size) -> bool {
    let Some(dims) = size.dims() else { return size.is_at_least(1) };
    let without =
        |dim| other.substitute(&|own| if own == dim { Size::ZERO } else { dims.size(own) });
    size.is_at_least(1)
        || other.is_multiple_of(size)
        || size.substitute(&|dim| dims.size(dim).max(usize::from(without(dim) == 0))).is_at_least(1)
}
