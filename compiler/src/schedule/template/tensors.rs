//! The tensors that a task's kernels can read, and the weights that templates pack for themselves.

use std::any::TypeId;
use std::collections::HashMap;
use std::sync::Arc;

use indexmap::IndexSet;

use crate::constant::{Constant, Derive};
use crate::dsl::{Atom, Expr, Index, Kind, Task, TaskTensor, TensorId, TensorType};
use crate::error::Result;
use crate::schedule::storage::Stored;
use crate::schedule::structure::inline;

/// The task's own tensors come first, with the ids that they have there. Packed weights follow.
pub(crate) struct Tensors {
    stored: Vec<Option<Stored>>,
    /// The packed weights by their definitions, so that a kernel's bodies share them.
    packed: HashMap<(TensorType, Expr), TensorId>,
    /// The same for derived weights, by their source and their function.
    derived: HashMap<(TensorType, TensorId, TypeId), TensorId>,
    /// The same for the results of [`Tensors::unfolded`].
    unfolded: HashMap<Expr, Expr>,
}

impl Tensors {
    /// `stored` has an entry for each of the task's tensors, which is `None` if it is not in memory.
    pub fn new(stored: Vec<Option<Stored>>) -> Self {
        let (packed, derived, unfolded) = Default::default();
        Self { stored, packed, derived, unfolded }
    }

    pub fn is_stored(&self, id: TensorId) -> bool {
        self.stored[id.0].is_some()
    }

    pub fn set(&mut self, id: TensorId, stored: Stored) {
        self.stored[id.0] = Some(stored);
    }

    pub fn get(&self, id: TensorId) -> &Stored {
        self.stored[id.0].as_ref().expect("a formula reads only what is stored")
    }

    pub fn all(&self) -> &[Option<Stored>] {
        &self.stored
    }

    pub fn constant(&self, id: TensorId) -> Option<&Constant> {
        self.stored[id.0].as_ref()?.as_constant()
    }

    /// Whether all the values of `expr` can be computed when the model is compiled.
    pub fn is_constant(&self, expr: &Expr) -> bool {
        let (parts, mut has_open_axis) = (expr.parts(), false);
        for part in &parts {
            part.kind().for_each_atom(&mut |atom| {
                has_open_axis |= matches!(atom, Atom::Var(var) if var.extent.is_open());
            });
        }
        !has_open_axis
            && !expr.uses_open_size()
            && parts.iter().all(|part| match part.kind() {
                Kind::Load(load) => self.get(load.tensor).as_constant().is_some(),
                kind => !matches!(kind, Kind::Reduce(_)),
            })
    }

    /// If `factor` loads a weight that is computed from bytes, the same element in terms of those.
    pub fn unfolded(&mut self, factor: &Expr) -> Option<Expr> {
        if let Some(known) = self.unfolded.get(factor) {
            return Some(known.clone());
        }
        let load = factor.as_load().filter(|load| load.guards.is_empty())?;
        let weight = self.constant(load.tensor).filter(|it| it.definition().is_some())?;
        let (task, operands) = weight.flatten(&|_| true);
        if !operands.iter().any(|operand| operand.ty().dtype.size() == 1) {
            return None;
        }
        let (mut stored, first) = (vec![None; task.tensors.len()], self.stored.len());
        for (input, operand) in task.inputs().zip(operands) {
            stored[input.0] = Some(Stored::constant(operand));
        }
        let formula = inline(&task, &stored, task.outputs[0]).ok()?;
        self.stored.extend(stored);
        let index = load.index[0].unflatten(&task.output_type(0).shape);
        let element = formula.value.rename_tensors(&|id| TensorId(first + id.0));
        let element = element.substitute(&Vec::from_iter(formula.axes.into_iter().zip(index)));
        self.is_constant(&element)
            .then(|| self.unfolded.entry(factor.clone()).or_insert(element).clone())
    }

    /// Adds a weight of type `ty`, which `derive` makes from the weight `from`.
    pub fn derive_weight<F: Derive>(
        &mut self,
        ty: TensorType,
        from: TensorId,
        derive: F,
    ) -> Result<TensorId> {
        ty.check()?;
        let (source, next) =
            (self.constant(from).expect("it is a weight").clone(), self.stored.len());
        let id =
            *self.derived.entry((ty.clone(), from, TypeId::of::<F>())).or_insert(TensorId(next));
        if id.0 == next {
            self.stored.push(Some(Stored::constant(Constant::derived(ty, source, derive))));
        }
        Ok(id)
    }

    /// Adds a weight of type `ty`, whose elements are the constant expression that `element` gives.
    pub fn add_weight(
        &mut self,
        ty: TensorType,
        element: impl FnOnce(&[Index]) -> Expr,
    ) -> Result<TensorId> {
        ty.check()?;
        let value = element(&ty.axes().into_iter().map(Index::from).collect::<Vec<_>>());
        let definition = (ty.clone(), value.clone());
        if let Some(&known) = self.packed.get(&definition) {
            return Ok(known);
        }
        let read: IndexSet<_> = value.loads().map(|load| load.tensor).collect();
        let operands: Vec<Constant> =
            read.iter().filter_map(|&id| self.get(id).as_constant().cloned()).collect();
        let body =
            value.rename_tensors(&|id| TensorId(read.get_index_of(&id).expect("it was listed")));
        let tensor =
            |ty: &TensorType, body| TaskTensor { name: "weight".into(), ty: ty.clone(), body };
        let tensors = operands
            .iter()
            .map(|operand| tensor(operand.ty(), None))
            .chain([tensor(&ty, Some(body))]);
        let task = Task {
            name: "pack".into(),
            tensors: tensors.collect(),
            outputs: vec![TensorId(operands.len())],
        };
        self.stored.push(Some(Stored::constant(Constant::computed(Arc::new(task), operands)?)));
        self.packed.insert(definition, TensorId(self.stored.len() - 1));
        Ok(TensorId(self.stored.len() - 1))
    }
}
