//! Builds tasks from Rust closures.

mod check;
mod ordered;

use std::marker::PhantomData;
use std::sync::atomic::{AtomicU64, Ordering};

use kernym_format::DType;

use super::task::TaskTensor;
use super::{Atom, compute_type};
use super::{Expr, Guard, Index, Kind, Line, MAX_RANK, Reduction, Task, TensorId, TensorType, Var};
use crate::error::{Error, Result, refuse};
use crate::size::{Question, Size};

/// Builds a [`Task`], node by node.
///
/// ```
/// use kernym_compiler::dsl::{Reduction, TaskBuilder};
/// use kernym_format::DType;
///
/// let mut task = TaskBuilder::<usize>::new("row_norm");
/// let x = task.input("x", DType::F32, &[4, 8]);
/// let squares = task.reduce("squares", &[4], Reduction::Sum, &[8], |i, k| {
///     x.at([&i[0], &k[0]]).pow(2.0)
/// });
/// let out = task.map("out", &[4], |i| squares.at(i).sqrt());
/// let task = task.finish(&[&out])?;
/// # Ok::<(), kernym_compiler::Error>(())
/// ```
#[derive(Debug)]
pub struct TaskBuilder<S = Size> {
    task: Task,
    extent: PhantomData<S>,
    identity: u64,
    /// The first question that a node's shape raised. Finishing the task asks it.
    question: Option<Question>,
}

/// An input or compute node of the task that is being built.
#[derive(Clone, Debug)]
pub struct TensorRef<S = Size> {
    pub(crate) id: TensorId,
    pub(crate) ty: TensorType,
    shape: Vec<S>,
    name: String,
    builder: u64,
}

/// The type in which a builder takes and gives the sizes of axes. It is `usize` in the public API.
pub trait Extent: Copy + Into<Size> + std::fmt::Debug {
    #[doc(hidden)]
    fn from_size(size: Size) -> Self;
}

impl Extent for usize {
    fn from_size(size: Size) -> Self {
        size.get()
    }
}

impl Extent for Size {
    fn from_size(size: Size) -> Self {
        size
    }
}

impl<S: Extent> TensorRef<S> {
    /// The size of each axis.
    pub fn shape(&self) -> &[S] {
        &self.shape
    }

    /// The element type.
    pub fn dtype(&self) -> DType {
        self.ty.dtype
    }

    /// One element. An index that cannot be shown to be in range is checked when the task runs.
    pub fn at<I: Into<Index>>(&self, index: impl IntoIterator<Item = I>) -> Expr {
        self.with_index(index, |index| {
            // A read of an empty tensor can only be in a loop with no iterations, so any value will
            // do. The exception is an index that comes from data, which must still be checked.
            let from_data =
                |index: &Index| index.terms().iter().any(|term| matches!(term.0, Atom::Data(..)));
            if self.ty.elements() == 0 && !index.iter().any(from_data) {
                return Expr::constant(0.0, self.dtype());
            }
            let check = |(index, &size): (Index, &Size)| {
                if index.fits_axis(size) {
                    return index;
                }
                Expr::from(index)
                    .into_checked_index(size, &format!("an index into `{}`", self.name))
            };
            let index = index.into_iter().zip(&self.ty.shape).map(check).collect();
            Expr::load(self.id, self.dtype(), index, Vec::new())
        })
    }

    /// One element, or `fill` if the index is outside the tensor.
    pub fn at_or<I: Into<Index>>(
        &self,
        index: impl IntoIterator<Item = I>,
        fill: impl Into<Expr>,
    ) -> Expr {
        self.with_index(index, |index| {
            let bounds = index.iter().cloned().zip(&self.ty.shape);
            let guards: Vec<_> = bounds.map(|(index, &bound)| Guard { index, bound }).collect();
            let element = Expr::load(self.id, self.dtype(), index, guards.clone());
            let chosen = Expr::inside(guards).select(&element, fill);
            match chosen.kind() {
                Kind::Select(_, _, fill) if *fill == Expr::constant(0.0, self.dtype()) => element,
                _ => chosen,
            }
        })
    }

    /// The element that NumPy's broadcasting puts at `index` of a larger tensor.
    pub fn broadcast_at(&self, index: &[Index]) -> Expr {
        let own = &index[index.len().saturating_sub(self.ty.rank())..];
        let stretch =
            |(index, &size): (&Index, &Size)| if size == 1 { 0.into() } else { index.clone() };
        self.at::<Index>(own.iter().zip(&self.ty.shape).map(stretch))
    }

    fn with_index<I: Into<Index>>(
        &self,
        index: impl IntoIterator<Item = I>,
        read: impl FnOnce(Vec<Index>) -> Expr,
    ) -> Expr {
        let index: Vec<Index> = index.into_iter().map(Into::into).collect();
        if index.len() != self.ty.rank() {
            let (name, rank, given) = (&self.name, self.ty.rank(), index.len());
            return Expr::mistake(format!("`{name}` has {rank} axes but is given {given} indices"));
        }
        read(index)
    }
}

impl<S: Extent> TaskBuilder<S> {
    /// Starts a task.
    pub fn new(name: &str) -> Self {
        static BUILDERS: AtomicU64 = AtomicU64::new(0);
        let task = Task { name: name.into(), tensors: Vec::new(), outputs: Vec::new() };
        Self {
            task,
            question: None,
            extent: PhantomData,
            identity: BUILDERS.fetch_add(1, Ordering::Relaxed),
        }
    }

    /// Declares the next input.
    pub fn input(&mut self, name: &str, dtype: DType, shape: &[S]) -> TensorRef<S> {
        self.push(name, TensorType::new(dtype, shape), None)
    }

    /// Adds a node whose element at each index of `shape` is what `element` gives.
    pub fn map(
        &mut self,
        name: &str,
        shape: &[S],
        element: impl FnOnce(&[Index]) -> Expr,
    ) -> TensorRef<S> {
        self.reduce(name, shape, Reduction::Max, &[], |index, _| element(index))
    }

    /// Adds a node whose element at each index of `shape` combines one `term` for each index of
    /// `extents`. `term` is given the two indices in that order.
    pub fn reduce(
        &mut self,
        name: &str,
        shape: &[S],
        op: Reduction,
        extents: &[S],
        term: impl FnOnce(&[Index], &[Index]) -> Expr,
    ) -> TensorRef<S> {
        let body = match self.check_shape(shape).and(self.check_shape(extents)) {
            Ok(()) => {
                let indices = |vars: &[Var]| vars.iter().map(|&var| var.into()).collect::<Vec<_>>();
                let vars = Var::sequence(MAX_RANK, extents);
                let term =
                    term(&indices(&Var::sequence(0, shape)), &indices(&vars)).with_default_type();
                let is_map = extents.is_empty() && op == Reduction::Max;
                if is_map || matches!(term.kind(), Kind::Mistake(_)) {
                    term
                } else {
                    Expr::reduce(op, vars, term)
                }
            }
            Err(error) => Expr::mistake(error.to_string()),
        };
        let dtype = match body.kind() {
            Kind::Cast(to, _) | Kind::Bitcast { to, .. } => *to,
            _ => body.dtype(),
        };
        self.push(name, TensorType::new(dtype, shape), Some(body))
    }

    /// Like [`map`](Self::map), but the node is stored as `dtype`, the type of its operands. Unlike
    /// with a cast, the rounding to `dtype` is skipped when the node is fused.
    pub(crate) fn map_as(
        &mut self,
        name: &str,
        dtype: DType,
        shape: &[S],
        element: impl FnOnce(&[Index]) -> Expr,
    ) -> TensorRef<S> {
        let node = self.map(name, shape, element);
        self.stored_as(node, dtype)
    }

    /// Stores `node` as `dtype`, provided that `dtype` and the node have the same compute type.
    pub(crate) fn stored_as(&mut self, mut node: TensorRef<S>, dtype: DType) -> TensorRef<S> {
        if compute_type(dtype) == compute_type(node.dtype()) {
            node.ty.dtype = dtype;
            self.task.tensors[node.id.0].ty.dtype = dtype;
        }
        node
    }

    /// Sets `line` as the source line of every node that does not have one yet.
    pub(crate) fn locate(&mut self, line: Option<Line>) {
        for tensor in &mut self.task.tensors {
            tensor.body = tensor.body.take().map(|body| body.or_line(line));
        }
    }

    /// Inlines `callee` and gives its outputs. `arguments` must have the types of its inputs.
    pub(crate) fn call(&mut self, callee: &Task, arguments: &[TensorRef<S>]) -> Vec<TensorRef<S>> {
        let mut arguments = arguments.iter();
        let mut local: Vec<TensorRef<S>> = Vec::new();
        for tensor in &callee.tensors {
            local.push(match &tensor.body {
                Some(body) => {
                    let body = body.rename_tensors(&|id| local[id.0].id);
                    self.push(&tensor.name, tensor.ty.clone(), Some(body))
                }
                None => arguments.next().expect("one argument for each input").clone(),
            });
        }
        callee.outputs.iter().map(|output| local[output.0].clone()).collect()
    }

    /// Ends the task, or reports its first mistake.
    pub fn finish(self, outputs: &[&TensorRef<S>]) -> Result<Task> {
        self.question.map_or(Ok(()), Err)?;
        let place = format!("task `{}`", self.task.name);
        let within = |id| format!("{place}, `{}`", self.task.tensor(id).name);
        check::check(&self.task).map_err(|(id, error)| error.within(within(id)))?;
        for (position, tensor) in self.task.tensors.iter().enumerate() {
            if self.task.tensors[..position].iter().any(|other| other.name == tensor.name) {
                refuse!("{place}: the name `{}` is used twice", tensor.name);
            }
        }
        if outputs.is_empty() {
            refuse!("{place} has no output");
        }
        let scans = self.task.enclosing_scans();
        for (position, output) in outputs.iter().enumerate() {
            if output.builder != self.identity || self.task.tensor(output.id).body.is_none() {
                refuse!("{place}: the output `{}` is not one of its compute nodes", output.name);
            }
            if scans[output.id.0].is_some() {
                refuse!("{place}: the output `{}` exists only within a step", output.name);
            }
            if outputs[..position].iter().any(|other| other.id == output.id) {
                refuse!("{place}: the output `{}` is listed twice", output.name);
            }
        }
        Ok(self.finish_unchecked(outputs))
    }

    /// Ends a task that the compiler built. Errors leave out its node names, which would mean
    /// nothing to the user.
    pub(crate) fn finish_builtin(self, outputs: &[&TensorRef<S>]) -> Result<Task> {
        self.question.map_or(Ok(()), Err)?;
        check::check(&self.task).map_err(|(_, error)| error)?;
        Ok(self.finish_unchecked(outputs))
    }

    /// Ends a task with no checks, which is safe if it only calls tasks that were checked.
    pub(crate) fn finish_unchecked(self, outputs: &[&TensorRef<S>]) -> Task {
        Task { outputs: outputs.iter().map(|output| output.id).collect(), ..self.task }
    }

    /// Refuses a shape that is past the limits. A question about it is kept for later.
    fn check_shape(&mut self, shape: &[S]) -> Result<()> {
        match TensorType::new(DType::F32, shape).check() {
            Err(Error::Undecided { question, .. }) => {
                self.question.get_or_insert(question);
                Ok(())
            }
            checked => checked,
        }
    }

    fn push(&mut self, name: &str, ty: TensorType, body: Option<Expr>) -> TensorRef<S> {
        let id = TensorId(self.task.tensors.len());
        self.task.tensors.push(TaskTensor { name: name.into(), ty: ty.clone(), body });
        let shape = ty.shape.iter().map(|&size| S::from_size(size)).collect();
        TensorRef { id, ty, shape, name: name.into(), builder: self.identity }
    }
}
