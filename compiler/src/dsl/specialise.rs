//! Gives a task's open sizes their values, which the interpreter needs.

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};

use super::{Expr, Index, Task, TaskTensor, Var};
use crate::size::Size;

impl Task {
    /// Whether it has a tensor of an open shape, or computes with an open size.
    pub(crate) fn is_open(&self) -> bool {
        self.open_size().is_some()
    }

    /// One of the open sizes that it uses.
    pub(crate) fn open_size(&self) -> Option<Size> {
        let mut shapes = self.tensors.iter().flat_map(|tensor| &tensor.ty.shape).copied();
        shapes.find(|size| size.is_open()).or_else(|| self.parts().find_map(Expr::own_open_size))
    }

    /// Every size that it uses.
    pub(crate) fn sizes(&self) -> HashSet<Size> {
        let all = RefCell::new(HashSet::from_iter(
            self.tensors.iter().flat_map(|it| &it.ty.shape).copied(),
        ));
        let note = |size: Size| {
            all.borrow_mut().insert(size);
            size
        };
        for part in self.parts() {
            part.rebuild_with_sizes(&mut Expr::clone, &Index::from, &note);
        }
        all.into_inner()
    }

    /// The task when each open dimension has the value at its position in `dims`.
    pub(crate) fn at(&self, dims: &[i64]) -> Self {
        let tensor = |tensor: &TaskTensor| TaskTensor {
            name: tensor.name.clone(),
            ty: tensor.ty.at(dims),
            body: tensor.body.as_ref().map(|body| body.at(dims)),
        };
        let tensors = self.tensors.iter().map(tensor).collect();
        Self { name: self.name.clone(), tensors, outputs: self.outputs.clone() }
    }
}

impl Expr {
    fn at(&self, dims: &[i64]) -> Self {
        let size = |size: Size| Size::from(size.at(dims));
        let var = |var: Var| Var::new(var.id, size(var.extent)).into();
        let mut done: HashMap<&Self, Self> = HashMap::new();
        for part in self.parts() {
            let fixed = part.rebuild_with_sizes(&mut |operand| done[operand].clone(), &var, &size);
            done.insert(part, fixed);
        }
        done[self].clone()
    }
}
