//! Builds the nodes whose result depends on an order: argmax, argmin, scans, scatters and sorts.

use kernym_format::DType;

use super::{Extent, TaskBuilder, TensorRef};
use crate::dsl::expr::unify;
use crate::dsl::{
    Expr, Index, Order, Ordered, Reduction, STEP, Scan, Scatter, Sort, TensorId, TensorType, Var,
    compute_type,
};
use crate::error::{Result, refuse};
use crate::size::Size;

impl<S: Extent> TaskBuilder<S> {
    /// Adds an `i64` node whose element at each index of `shape` is the position, in `0..extent`,
    /// of the first of the greatest terms. As in NumPy, NaN counts as the greatest.
    pub fn argmax(
        &mut self,
        name: &str,
        shape: &[S],
        extent: S,
        term: impl FnOnce(&[Index], &Index) -> Expr,
    ) -> TensorRef<S> {
        self.first_extreme(name, shape, Reduction::Max, extent, term)
    }

    /// Like [`argmax`](Self::argmax), for the least term. NaN counts as the least.
    pub fn argmin(
        &mut self,
        name: &str,
        shape: &[S],
        extent: S,
        term: impl FnOnce(&[Index], &Index) -> Expr,
    ) -> TensorRef<S> {
        self.first_extreme(name, shape, Reduction::Min, extent, term)
    }

    /// Adds a node that holds a state after each step along `axis`. The state has the other axes
    /// of `shape`, and `initial` gives its elements before the first step.
    ///
    /// `step` is given the position along `axis` and the previous state. It adds any maps and
    /// reductions that it needs, which exist only within the step, and gives the next state.
    ///
    /// ```
    /// use kernym_compiler::dsl::{Order, TaskBuilder};
    /// use kernym_format::DType;
    ///
    /// let mut task = TaskBuilder::<usize>::new("running");
    /// let x = task.input("x", DType::F32, &[4, 100]);
    /// let zero = |_: &[_]| 0.0.into();
    /// let sums = task.scan("sums", &[4, 100], 1, Order::Ascending, zero, |task, t, previous| {
    ///     task.map("next", &[4], |i| previous.at(i) + x.at([&i[0], t]))
    /// });
    /// let task = task.finish(&[&sums])?;
    /// # Ok::<(), kernym_compiler::Error>(())
    /// ```
    pub fn scan(
        &mut self,
        name: &str,
        shape: &[S],
        axis: usize,
        order: Order,
        initial: impl FnOnce(&[Index]) -> Expr,
        step: impl FnOnce(&mut Self, &Index, &TensorRef<S>) -> TensorRef<S>,
    ) -> TensorRef<S> {
        if let Err(error) = self.check_axis(shape, axis) {
            return self.push_mistake(name, DType::F32, shape, error.to_string());
        }
        let state = [&shape[..axis], &shape[axis + 1..]].concat();
        let initial = initial(&indices(&state)).with_default_type();
        let ty = TensorType::new(initial.dtype(), &state);
        let previous =
            self.push(&format!("{name}.previous"), ty, Some(Ordered::Previous(initial).into()));
        let next = step(self, &Var::new(STEP, shape[axis]).into(), &previous);
        let nodes = self.task.tensors.len() - previous.id.0;
        match self.check_step(&previous, &next) {
            Ok(()) => {
                let scan = Scan { axis, order, nodes, next: next.at(indices(&state)) };
                let ty = TensorType::new(next.dtype(), shape);
                self.push(name, ty, Some(Ordered::Scan(scan).into()))
            }
            Err(error) => self.push_mistake(name, previous.dtype(), shape, error.to_string()),
        }
    }

    /// Adds a copy of `base` with one update for each index of `extents`, in row-major order.
    /// `update` gives the index in `base`, which is checked as [`TensorRef::at`] does, and a value
    /// to `combine` with the element there. With no `combine` it replaces it, so the last one wins.
    pub fn scatter(
        &mut self,
        name: &str,
        base: &TensorRef<S>,
        combine: Option<Reduction>,
        extents: &[S],
        update: impl FnOnce(&[Index]) -> (Vec<Index>, Expr),
    ) -> TensorRef<S> {
        let element = base.at(indices(base.shape()));
        let body = match self.check_shape(extents) {
            Err(error) => Expr::mistake(error.to_string()),
            Ok(()) if extents.iter().any(|&extent| extent.into() == 0) => element,
            Ok(()) => {
                let (target, update) = update(&indices(extents));
                base.with_index(target, |target| {
                    let checked = |(index, &size): (Index, &Size)| {
                        if index.within(size) {
                            return index.into();
                        }
                        let what = format!("an index into `{}`", base.name);
                        Expr::from(index).into_checked_index(size, &what).into()
                    };
                    Ordered::Scatter(Scatter {
                        update: element.convert_update(combine, update),
                        target: target.into_iter().zip(&base.ty.shape).map(checked).collect(),
                        extents: extents.iter().map(|&extent| extent.into()).collect(),
                        base: element,
                        combine,
                    })
                    .into()
                })
            }
        };
        self.push(name, base.ty.clone(), Some(body))
    }

    /// Adds the `i64` node of the positions along `axis` that put each row of keys in `order`.
    /// Equal keys keep their order, and NaN comes last in either direction.
    pub fn sort(
        &mut self,
        name: &str,
        shape: &[S],
        axis: usize,
        order: Order,
        key: impl FnOnce(&[Index]) -> Expr,
    ) -> TensorRef<S> {
        self.ranking(name, shape, (axis, None), order, false, key)
    }

    /// Like [`sort`](Self::sort), but with only the first `count` positions of each row. As in
    /// PyTorch and ONNX Runtime, NaN counts as the greatest key. `shape` is that of the keys.
    pub fn top_k(
        &mut self,
        name: &str,
        shape: &[S],
        axis: usize,
        count: S,
        order: Order,
        key: impl FnOnce(&[Index]) -> Expr,
    ) -> TensorRef<S> {
        self.ranking(name, shape, (axis, Some(count)), order, order == Order::Descending, key)
    }

    /// A sort that keeps the first `count` positions of each row, or all of them.
    pub(crate) fn ranking(
        &mut self,
        name: &str,
        shape: &[S],
        (axis, count): (usize, Option<S>),
        order: Order,
        nan_first: bool,
        key: impl FnOnce(&[Index]) -> Expr,
    ) -> TensorRef<S> {
        if let Err(error) =
            self.check_axis(shape, axis).and_then(|()| check_count(count, shape[axis]))
        {
            return self.push_mistake(name, DType::I64, shape, error.to_string());
        }
        let (length, key) = (shape[axis].into(), key(&indices(shape)).with_default_type());
        let mut ranks = shape.to_vec();
        ranks[axis] = count.unwrap_or(shape[axis]);
        let sort = Sort { axis, order, nan_first, length, key: key.cast(key.dtype().widened()) };
        self.push(name, TensorType::new(DType::I64, &ranks), Some(Ordered::Sort(sort).into()))
    }

    /// An argmax or argmin as two reductions: one finds the extreme value, and one its first
    /// position. The tuned schedule runs them as two passes of one kernel.
    fn first_extreme(
        &mut self,
        name: &str,
        shape: &[S],
        extreme: Reduction,
        extent: S,
        term: impl FnOnce(&[Index], &Index) -> Expr,
    ) -> TensorRef<S> {
        if extent.into() == 0 {
            let message = format!("an empty axis has no arg{extreme}");
            return self.push_mistake(name, DType::I64, shape, message);
        }
        // Both reductions are given the same indices, so they can share the term.
        let mut shared = None;
        let best = self.reduce(&format!("{name}.{extreme}"), shape, extreme, &[extent], |i, k| {
            shared.insert(term(i, &k[0]).with_default_type()).clone()
        });
        self.reduce(name, shape, Reduction::Min, &[extent], |i, k| {
            let term = shared.expect("the shapes that passed once pass again");
            (term.equals(best.at(i)) | term.is_nan()).select(k[0].clone(), extent.into())
        })
    }

    fn check_axis(&mut self, shape: &[S], axis: usize) -> Result<()> {
        if axis >= shape.len() {
            refuse!("{shape:?} has no axis {axis}");
        }
        self.check_shape(shape)
    }

    fn check_step(&self, previous: &TensorRef<S>, next: &TensorRef<S>) -> Result<()> {
        let computed = TensorType::new(compute_type(next.dtype()), next.shape());
        if computed != previous.ty {
            refuse!("its state is {}, but its step gives {}", previous.ty, next.ty);
        }
        let mut nodes = (previous.id.0 + 1..self.task.tensors.len()).map(TensorId);
        let is_plain = |id| self.task.tensor(id).body.is_some() && self.task.ordered(id).is_none();
        if !nodes.all(is_plain) {
            refuse!("its step may add only maps and reductions");
        }
        Ok(())
    }

    fn push_mistake(&mut self, name: &str, dtype: DType, shape: &[S], why: String) -> TensorRef<S> {
        self.push(name, TensorType::new(dtype, shape), Some(Expr::mistake(why)))
    }
}

impl Expr {
    /// Converts `update` to this element's type. Gives a mistake if the two cannot be combined.
    fn convert_update(&self, combine: Option<Reduction>, update: Self) -> Self {
        match combine {
            Some(op) if !op.combiner().accepts(self.dtype()) => {
                Self::mistake(format!("there is no {op} of {}", self.dtype()))
            }
            _ => unify("scatter", self.clone(), update).1,
        }
    }
}

fn check_count<S: Extent>(count: Option<S>, length: S) -> Result<()> {
    let length: Size = length.into();
    match count.map(Into::<Size>::into) {
        Some(count) if !count.at_most(length)? => refuse!("a row of {length} has no {count} keys"),
        _ => Ok(()),
    }
}

fn indices(shape: &[impl Extent]) -> Vec<Index> {
    Var::sequence(0, shape).into_iter().map(Index::from).collect()
}
