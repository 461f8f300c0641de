//! Writes kernel IR with ordinary operators: `let row = tile * 16 + lane / 4`.
//!
//! A Rust number takes the type of the value that it meets, and a scalar is repeated across the
//! lanes of a vector that it meets.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::ops;

use indexmap::IndexSet;
use kernym_format::DType;
use kernym_format::manifest::{Launch, TensorMap};

use super::{
    Access, Builtin, Collective, Directives, Element, Function, Local, Op, Space, Statement, Type,
    Value, ValueInfo,
};
use crate::device::{Device, Features};
use crate::dsl::{BinaryOp, Line, Scalar, UnaryOp};
use crate::size::Size;

pub(crate) struct Builder {
    pub device: Device,
    pub directives: Cell<Directives>,
    values: RefCell<Vec<ValueInfo>>,
    locals: RefCell<Vec<Type>>,
    block: RefCell<Vec<Statement>>,
    sizes: RefCell<IndexSet<Size>>,
    pub(super) tensor_maps: RefCell<Vec<TensorMap>>,
    /// What each half was decoded from, by the number of the decoded value and the half's type.
    pub(super) decoded: RefCell<HashMap<(usize, DType), Value>>,
    /// The values that stand in for some builtins.
    overrides: RefCell<Vec<(Builtin, Value)>>,
    /// The line of the program that is being written out, and the last that the block has named.
    line: Cell<Option<Line>>,
    named_line: Cell<Option<Line>>,
}

/// Puts statements on a line for as long as it lives.
#[must_use]
pub(crate) struct OnLine<'b> {
    builder: &'b Builder,
    outer: Option<Line>,
}

impl Drop for OnLine<'_> {
    fn drop(&mut self) {
        self.builder.line.set(self.outer);
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Val<'b> {
    pub builder: &'b Builder,
    pub(super) id: Value,
}

#[derive(Clone, Copy)]
pub(crate) struct Variable<'b> {
    builder: &'b Builder,
    pub(super) local: Local,
}

/// A value, or a number that takes its type from `like`.
pub(crate) trait Operand<'b>: Copy {
    fn beside(self, like: Val<'b>) -> Val<'b>;

    fn as_open_size(self) -> Option<Size> {
        None
    }
}

impl<'b> Operand<'b> for Val<'b> {
    fn beside(self, _: Val<'b>) -> Val<'b> {
        self
    }
}

impl<'b> Operand<'b> for usize {
    fn beside(self, like: Val<'b>) -> Val<'b> {
        let value = Scalar::Int(self as i64).cast(DType::I64, like.dtype());
        like.builder.constant(value, like.ty())
    }
}

impl<'b> Operand<'b> for Size {
    fn beside(self, like: Val<'b>) -> Val<'b> {
        match self.as_int() {
            Some(value) => (value as usize).beside(like),
            None => like.builder.index(self).cast(like.ty().element),
        }
    }

    fn as_open_size(self) -> Option<Size> {
        self.is_open().then_some(self)
    }
}

impl<'b> Operand<'b> for f64 {
    fn beside(self, like: Val<'b>) -> Val<'b> {
        like.builder.constant(Scalar::number(self, like.dtype()), like.ty())
    }
}

impl Builder {
    pub fn new(device: Device) -> Self {
        Self {
            device,
            directives: Cell::default(),
            values: RefCell::default(),
            locals: RefCell::default(),
            block: RefCell::default(),
            sizes: RefCell::default(),
            tensor_maps: RefCell::default(),
            decoded: RefCell::default(),
            overrides: RefCell::default(),
            line: Cell::default(),
            named_line: Cell::default(),
        }
    }

    /// With no `line`, statements stay on the one that they were on.
    pub fn on_line(&self, line: Option<Line>) -> OnLine<'_> {
        OnLine { builder: self, outer: self.line.replace(line.or(self.line.get())) }
    }

    pub fn finish(&self, arguments: usize, launch: Launch) -> Function {
        let (values, locals, body) = (self.values.take(), self.locals.take(), self.block.take());
        self.decoded.take();
        let sizes = self.sizes().iter().map(|size| size.at_example()).collect();
        Function {
            arguments,
            sizes,
            tensor_maps: self.tensor_maps.take(),
            launch,
            directives: self.directives.get(),
            values,
            locals,
            body,
        }
    }

    /// The open sizes that the kernel takes as arguments.
    pub fn sizes(&self) -> Vec<Size> {
        self.sizes.borrow().iter().copied().collect()
    }

    pub fn constant(&self, value: Scalar, ty: Type) -> Val<'_> {
        self.value(ty, Some(value))
    }

    /// An open size becomes an argument, so its formula is worked out once, before the launch.
    pub fn index(&self, value: impl Into<Size>) -> Val<'_> {
        let size = value.into();
        if let Some(value) = size.as_int() {
            return self.constant(Scalar::Int(value), Type::INDEX);
        }
        self.builtin(Builtin::Size(self.size_argument(size)))
    }

    /// The position of an open size among those that the kernel takes.
    pub(super) fn size_argument(&self, size: Size) -> usize {
        self.sizes.borrow_mut().insert_full(size).0
    }

    pub fn float(&self, value: f64, lanes: usize) -> Val<'_> {
        self.constant(Scalar::number(value, DType::F32), Type::data(DType::F32, lanes))
    }

    pub fn boolean(&self, value: bool) -> Val<'_> {
        self.constant(Scalar::Int(value.into()), Type::data(DType::Bool, 1))
    }

    /// The vector of indices 0, 1, 2 and so on.
    pub fn lane_numbers(&self, lanes: usize) -> Val<'_> {
        self.pack(&(0..lanes).map(|lane| self.index(lane)).collect::<Vec<_>>())
    }

    /// Runs `body`, in which these builtins have the given values.
    pub fn with_builtins<T>(&self, values: &[(Builtin, Val<'_>)], body: impl FnOnce() -> T) -> T {
        let outer =
            self.overrides.replace(values.iter().map(|(name, it)| (*name, it.id)).collect());
        let result = body();
        self.overrides.replace(outer);
        result
    }

    pub fn builtin(&self, builtin: Builtin) -> Val<'_> {
        if let Some(&(_, id)) = self.overrides.borrow().iter().find(|it| it.0 == builtin) {
            return Val { builder: self, id };
        }
        let element = match builtin {
            Builtin::Scratch if self.device.has(Features::THREAD_BLOCKS) => {
                Element::Pointer(Space::Shared)
            }
            Builtin::Scratch | Builtin::Argument(_) => Element::Pointer(Space::Global),
            _ => Element::Index,
        };
        self.define(Type { element, lanes: 1 }, Op::Builtin(builtin))
    }

    pub fn pack<'b>(&'b self, lanes: &[Val<'b>]) -> Val<'b> {
        if let [only] = lanes {
            return *only;
        }
        let ty = Type { lanes: lanes.len(), ..lanes[0].ty() };
        self.define(ty, Op::Pack(lanes.iter().map(|lane| lane.id).collect()))
    }

    pub fn variable<'b>(&'b self, initial: Val<'b>) -> Variable<'b> {
        let variable = Variable { builder: self, local: Local(self.locals.borrow().len()) };
        self.locals.borrow_mut().push(initial.ty());
        variable.set(initial);
        variable
    }

    pub fn for_range<'b>(&'b self, start: Val<'b>, end: Val<'b>, body: impl FnOnce(Val<'b>)) {
        let counter = self.value(Type::INDEX, None);
        let body = self.nested(|| body(counter));
        self.push(Statement::For { counter: counter.id, start: start.id, end: end.id, body });
    }

    /// A loop over `0..count` that is written out if it has at most `unroll` steps.
    pub fn repeat<'b>(
        &'b self,
        count: impl Into<Size>,
        unroll: usize,
        mut body: impl FnMut(Val<'b>),
    ) {
        let count = count.into();
        if let Some(count) = count.known().filter(|&count| count <= unroll.max(1)) {
            (0..count).for_each(|step| body(self.index(step)));
        } else {
            self.for_range(self.index(0), self.index(count), body);
        }
    }

    pub fn when(&self, condition: Val<'_>, body: impl FnOnce()) {
        match condition.known() {
            Some(known) if known.int() == 0 => {}
            Some(_) => body(),
            None => {
                let body = self.nested(body);
                self.push(Statement::If(condition.id, body));
            }
        }
    }

    pub fn barrier(&self) {
        self.push(Statement::Barrier);
    }

    pub fn commit_copies(&self) {
        self.push(Statement::CommitCopies);
    }

    pub fn wait_copies(&self, unfinished_groups: usize) {
        self.push(Statement::WaitCopies(unfinished_groups));
    }

    pub(super) fn push(&self, statement: Statement) {
        let (mut block, line) = (self.block.borrow_mut(), self.line.get());
        if self.named_line.replace(line) != line {
            block.extend(line.map(Statement::Line));
        }
        block.push(statement);
    }

    pub(super) fn define(&self, ty: Type, op: Op) -> Val<'_> {
        let value = self.value(ty, None);
        self.push(Statement::Let(value.id, op));
        value
    }

    pub(super) fn value(&self, ty: Type, constant: Option<Scalar>) -> Val<'_> {
        let mut values = self.values.borrow_mut();
        values.push(ValueInfo { ty, constant });
        Val { builder: self, id: Value(values.len() - 1) }
    }

    pub(super) fn nested(&self, body: impl FnOnce()) -> Vec<Statement> {
        let (outer, named_line) = (self.block.take(), self.named_line.take());
        body();
        self.named_line.set(named_line);
        self.block.replace(outer)
    }
}

impl<'b> Variable<'b> {
    pub fn get(self) -> Val<'b> {
        let ty = self.builder.locals.borrow()[self.local.0];
        self.builder.define(ty, Op::Get(self.local))
    }

    pub fn set(self, value: Val<'b>) {
        let lanes = self.builder.locals.borrow()[self.local.0].lanes;
        let value = value.splat(lanes);
        self.builder.push(Statement::Set(self.local, value.id));
    }
}

impl<'b> Val<'b> {
    pub fn ty(self) -> Type {
        self.builder.values.borrow()[self.id.0].ty
    }

    pub fn dtype(self) -> DType {
        self.ty().dtype()
    }

    pub fn lanes(self) -> usize {
        self.ty().lanes
    }

    pub fn known(self) -> Option<Scalar> {
        self.builder.values.borrow()[self.id.0].constant
    }

    /// A constant of this value's type.
    pub fn like(self, number: impl Operand<'b>) -> Self {
        number.beside(self)
    }

    pub fn shuffle(self, lanes: impl IntoIterator<Item = usize>) -> Self {
        let lanes: Vec<_> = lanes.into_iter().collect();
        let ty = Type { lanes: lanes.len(), ..self.ty() };
        match self.known() {
            Some(constant) => self.builder.constant(constant, ty),
            None if lanes.iter().copied().eq(0..self.lanes()) => self,
            None => self.builder.define(ty, Op::Shuffle(self.id, lanes)),
        }
    }

    pub fn permute(self, lanes: Self) -> Self {
        self.apply(|value| Op::Permute(value, lanes.id))
    }

    /// One lane of a vector, or a scalar itself.
    pub fn lane(self, lane: usize) -> Self {
        if self.lanes() == 1 { self } else { self.shuffle([lane]) }
    }

    pub fn splat(self, lanes: usize) -> Self {
        if self.lanes() == 1 { self.shuffle(vec![0; lanes]) } else { self }
    }

    /// Combines the lanes, of which there is a power of two, into one.
    pub fn fold_lanes(mut self, combine: impl Fn(Self, Self) -> Self) -> Self {
        while self.lanes() > 1 {
            let half = self.lanes() / 2;
            self = combine(self.shuffle(0..half), self.shuffle(half..2 * half));
        }
        self
    }

    pub(super) fn apply(self, op: impl FnOnce(Value) -> Op) -> Self {
        self.builder.define(self.ty(), op(self.id))
    }

    pub fn unary(self, op: UnaryOp) -> Self {
        self.apply(|value| Op::Unary(op, value))
    }

    pub fn binary(self, op: BinaryOp, other: impl Operand<'b>) -> Self {
        match (op, other.as_open_size()) {
            (BinaryOp::Div, Some(size)) => return self.divide_by_size(size),
            (BinaryOp::Rem, Some(size)) => return self - self.divide_by_size(size) * size,
            _ => {}
        }
        let [a, b] = widened([self, other.beside(self)]);
        let ty = if op.compares() { Type::data(DType::Bool, a.lanes()) } else { a.ty() };
        let integer =
            |value: Self| value.known().filter(|_| !a.dtype().is_float()).map(Scalar::int);
        let is_bool = a.dtype() == DType::Bool;
        match (op, integer(a), integer(b)) {
            (_, Some(x), Some(y)) if x >= 0 && y >= 0 => {
                self.builder.constant(Scalar::Int(x).binary(op, Scalar::Int(y), a.dtype()), ty)
            }
            (BinaryOp::Add | BinaryOp::Sub, _, Some(0))
            | (BinaryOp::Mul | BinaryOp::Div, _, Some(1)) => a,
            (BinaryOp::Add, Some(0), _) | (BinaryOp::Mul, _, Some(0)) => b,
            (BinaryOp::Rem, _, Some(1)) => a.like(0),
            (BinaryOp::And, _, Some(1)) if is_bool => a,
            (BinaryOp::And, Some(1), _) if is_bool => b,
            _ => self.builder.define(ty, Op::Binary(op, a.id, b.id)),
        }
    }

    pub fn lt(self, other: impl Operand<'b>) -> Self {
        self.binary(BinaryOp::Lt, other)
    }

    pub fn gt(self, other: impl Operand<'b>) -> Self {
        other.beside(self).lt(self)
    }

    pub fn eq(self, other: impl Operand<'b>) -> Self {
        self.binary(BinaryOp::Eq, other)
    }

    pub fn min(self, other: impl Operand<'b>) -> Self {
        self.binary(BinaryOp::Min, other)
    }

    pub fn max(self, other: impl Operand<'b>) -> Self {
        self.binary(BinaryOp::Max, other)
    }

    pub fn abs(self) -> Self {
        self.unary(UnaryOp::Abs)
    }

    pub fn mul_add(self, factor: impl Operand<'b>, addend: impl Operand<'b>) -> Self {
        let [a, b, c] = widened([self, factor.beside(self), addend.beside(self)]);
        self.builder.define(a.ty(), Op::MulAdd(a.id, b.id, c.id))
    }

    pub fn select(self, then: Self, otherwise: impl Operand<'b>) -> Self {
        let [condition, a, b] = widened([self, then, otherwise.beside(then)]);
        match condition.known() {
            Some(known) => {
                if known.int() != 0 {
                    a
                } else {
                    b
                }
            }
            None => self.builder.define(a.ty(), Op::Select(condition.id, a.id, b.id)),
        }
    }

    pub fn cast(self, element: Element) -> Self {
        let ty = Type { element, ..self.ty() };
        if ty == self.ty() { self } else { self.builder.define(ty, Op::Cast(self.id)) }
    }

    pub fn bitcast(self, dtype: DType) -> Self {
        let lanes = self.lanes() * self.dtype().size() / dtype.size();
        self.builder.define(Type::data(dtype, lanes), Op::Bitcast(self.id))
    }

    /// This pointer, moved by `count` elements of `dtype`.
    pub fn offset(self, count: impl Operand<'b>, dtype: DType) -> Self {
        let count = count.beside(self.builder.index(0));
        if count.known() == Some(Scalar::Int(0)) {
            return self;
        }
        self.apply(|pointer| Op::Offset(pointer, count.id, dtype.size()))
    }

    /// Reads a whole vector, aligned to its size, from scratch memory.
    pub fn read(self, dtype: DType, lanes: usize) -> Self {
        self.load(Type::data(dtype, lanes), dtype.size() * lanes, None, false)
    }

    /// Writes a whole vector, aligned to its size, to scratch memory.
    pub fn write(self, value: Self) {
        self.store(value, value.dtype().size() * value.lanes(), None);
    }

    pub fn load(self, ty: Type, alignment: usize, mask: Option<Self>, constant: bool) -> Self {
        let access = Access { pointer: self.id, alignment, mask: mask.map(|mask| mask.id) };
        self.builder.define(ty, Op::Load { access, constant })
    }

    pub fn store(self, value: Self, alignment: usize, mask: Option<Self>) {
        let access = Access { pointer: self.id, alignment, mask: mask.map(|mask| mask.id) };
        self.builder.push(Statement::Store(access, value.id));
    }

    /// Reports the fault `number` in this word.
    pub fn raise(self, number: Self) {
        self.builder.push(Statement::Raise { word: self.id, number: number.id });
    }

    pub fn prefetch(self) {
        self.builder.push(Statement::Prefetch(self.id));
    }

    /// What `is_read_once` is evicted first, on a device that can be told so.
    pub fn copy_async(self, from: Self, valid: Self, is_read_once: bool) {
        let evict_first = is_read_once && self.builder.device.has(Features::EVICT_FIRST);
        let [to, from, valid] = [self, from, valid].map(|value| value.id);
        self.builder.push(Statement::CopyAsync { to, from, valid, evict_first });
    }

    pub fn optimization_barrier(self) -> Self {
        self.apply(Op::OptimizationBarrier)
    }

    pub fn shuffle_xor(self, bits: usize) -> Self {
        self.apply(|value| Op::ShuffleXor(value, bits))
    }

    pub fn vote_any(self) -> Self {
        if self.known().is_some() { self } else { self.across_warp(Collective::Any) }
    }

    pub fn across_warp(self, collective: Collective) -> Self {
        self.apply(|value| Op::Collective(collective, value))
    }

    pub fn load_fragments(self, dtype: DType, transposed: bool) -> Self {
        self.builder.define(Type::data(dtype, 8), Op::LoadFragments { row: self.id, transposed })
    }

    pub fn matrix_mul_add(self, b: Self, sum: Self) -> Self {
        sum.apply(|sum| Op::MatrixMulAdd { a: self.id, b: b.id, sum })
    }
}

fn widened<const N: usize>(values: [Val<'_>; N]) -> [Val<'_>; N] {
    let lanes = values.iter().map(|value| value.lanes()).max().unwrap_or(1);
    values.map(|value| value.splat(lanes))
}

macro_rules! binary_operators {
    ($($name:ident $method:ident => $op:ident,)*) => {$(
        impl<'b, T: Operand<'b>> ops::$name<T> for Val<'b> {
            type Output = Self;
            fn $method(self, other: T) -> Self {
                self.binary(BinaryOp::$op, other)
            }
        }
    )*};
}
binary_operators! {
    Add add => Add,
    Sub sub => Sub,
    Mul mul => Mul,
    Div div => Div,
    Rem rem => Rem,
    BitAnd bitand => And,
    BitOr bitor => Or,
    BitXor bitxor => Xor,
    Shl shl => Shl,
    Shr shr => Shr,
}

impl ops::Neg for Val<'_> {
    type Output = Self;
    fn neg(self) -> Self {
        self.unary(UnaryOp::Neg)
    }
}

impl ops::Not for Val<'_> {
    type Output = Self;
    fn not(self) -> Self {
        self.unary(UnaryOp::Not)
    }
}
