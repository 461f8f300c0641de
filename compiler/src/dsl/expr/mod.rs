//! Scalar expressions: immutable, shared, and equal by structure.
//!
//! An [`Index`] and an [`Ordered`] node are parts of an expression, and can hold expressions in
//! turn. These types are mutually recursive, so they share this module.

mod affine;
mod index;
mod operators;
mod ordered;

use std::collections::{HashMap, HashSet};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use kernym_format::DType;

pub(crate) use index::Atom;
pub use index::Index;
pub(super) use operators::unify;
pub use ordered::Order;
pub(crate) use ordered::{Ordered, STEP, Scan, Scatter, Sort};

use super::{BinaryOp, Reduction, Scalar, TensorId, UnaryOp, Var, VarSet, compute_type};
use crate::size::Size;

/// The value of one element.
///
/// A mistake, such as adding a float to an integer, does not panic: it is carried along and
/// reported by [`TaskBuilder::finish`](super::TaskBuilder::finish).
#[derive(Clone, Debug)]
pub struct Expr(Arc<Node>, Option<Line>);

/// A line of a `.kn` program, counted from 1. It plays no part in an expression's equality.
pub(crate) type Line = u32;

#[derive(Debug)]
struct Node {
    kind: Kind,
    dtype: DType,
    free: VarSet,
    hash: u64,
    height: u32,
    /// The number of subexpressions, counting a shared one again at each use.
    size: u32,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Kind {
    Const(Scalar),
    /// An untyped number. It takes the type of the other operand of the operation that uses it.
    Literal(Scalar),
    Index(Index),
    Load(Load),
    /// Whether all the guards hold.
    InBounds(Vec<Guard>),
    Unary(UnaryOp, Expr),
    Binary(BinaryOp, Expr, Expr),
    /// Evaluates both sides.
    Select(Expr, Expr, Expr),
    /// Converts to the given type, and back to that type's compute type.
    Cast(DType, Expr),
    /// Takes the bits that `value` has as a `from` for a `to`, which is equally wide.
    Bitcast {
        from: DType,
        to: DType,
        value: Expr,
    },
    /// An `i64` that must lie in `0..bound`. Any other value gives 0, and fails the run with the
    /// message `fault`.
    Checked {
        value: Expr,
        bound: Size,
        fault: Arc<str>,
    },
    Reduce(Reduce),
    Ordered(Box<Ordered>),
    /// A placeholder for a value that the schedule computes separately and substitutes.
    Hole(u8),
    /// An error, such as a type mismatch. Any expression built on it becomes the same error.
    Mistake(Arc<str>),
}

/// One element of a tensor. If a guard does not hold, the value is zero and nothing is read.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Load {
    pub tensor: TensorId,
    /// One index for each axis. Once layouts are fixed, it is a single index: the element's offset.
    pub index: Vec<Index>,
    pub guards: Vec<Guard>,
}

/// The condition `0 <= index < bound`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Guard {
    pub index: Index,
    pub bound: Size,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Reduce {
    pub op: Reduction,
    pub vars: Vec<Var>,
    pub body: Expr,
}

impl Reduce {
    /// How many terms are combined for each result.
    pub fn terms(&self) -> Size {
        self.vars.iter().map(|var| var.extent).product()
    }
}

impl Guard {
    /// Drops the guards that always hold, or gives `None` if one never does.
    fn prune(guards: Vec<Self>) -> Option<Vec<Self>> {
        let mut kept = Vec::new();
        for guard in guards {
            let (low, high) = guard.index.range();
            if high.is_less_than(0) || low.is_at_least(guard.bound) || guard.bound == 0 {
                return None;
            }
            if !guard.index.within(guard.bound) && !kept.contains(&guard) {
                kept.push(guard);
            }
        }
        Some(kept)
    }
}

impl Kind {
    fn indices(&self) -> impl Iterator<Item = &Index> {
        let (indices, guards): (&[Index], &[Guard]) = match self {
            Self::Index(index) => (std::slice::from_ref(index), &[]),
            Self::Load(load) => (&load.index, &load.guards),
            Self::InBounds(guards) => (&[], guards),
            _ => (&[], &[]),
        };
        indices.iter().chain(guards.iter().map(|guard| &guard.index))
    }

    /// Its direct subexpressions, including those that its indices use.
    pub fn operands(&self) -> Vec<&Expr> {
        let mut operands = match self {
            Self::Unary(_, a) | Self::Cast(_, a) | Self::Checked { value: a, .. } => vec![a],
            Self::Bitcast { value, .. } => vec![value],
            Self::Binary(_, a, b) => vec![a, b],
            Self::Select(a, b, c) => vec![a, b, c],
            Self::Reduce(reduce) => vec![&reduce.body],
            Self::Ordered(ordered) => ordered.operands(),
            _ => Vec::new(),
        };
        self.for_each_atom(&mut |atom| {
            if let Atom::Data(value, _) = atom {
                operands.push(value);
            }
        });
        operands
    }

    pub fn for_each_atom<'a>(&'a self, visit: &mut dyn FnMut(&'a Atom)) {
        self.indices().for_each(|index| index.for_each_atom(visit));
    }
}

impl Expr {
    pub(crate) fn new(kind: Kind, dtype: DType) -> Self {
        let operands = kind.operands();
        if let Some(&mistake) = operands.iter().find(|e| matches!(e.kind(), Kind::Mistake(_))) {
            return mistake.clone();
        }
        let mut free = (operands.iter().map(|operand| operand.free()))
            .chain(kind.indices().map(Index::free))
            .fold(VarSet::default(), VarSet::union);
        if let Kind::Reduce(reduce) = &kind {
            free = free.without(VarSet::of(&reduce.vars));
        }
        let height = 1 + operands.iter().map(|operand| operand.0.height).max().unwrap_or(0);
        let size = operands.iter().fold(1, |size, operand| operand.0.size.saturating_add(size));
        let mut hasher = DefaultHasher::new();
        (&kind, dtype).hash(&mut hasher);
        Self(Arc::new(Node { kind, dtype, free, hash: hasher.finish(), height, size }), None)
    }

    /// Its source line. A subexpression with no line counts as being on its parent's line.
    pub(crate) fn line(&self) -> Option<Line> {
        self.1
    }

    /// Sets its source line to `line`, unless it has one already.
    pub(crate) fn or_line(self, line: Option<Line>) -> Self {
        Self(self.0, self.1.or(line))
    }

    /// Whether it is deeper than `height`, or has more than `size` subexpressions as a tree.
    pub(crate) fn exceeds(&self, height: u32, size: u32) -> bool {
        self.0.height > height || self.0.size > size
    }

    pub(crate) fn kind(&self) -> &Kind {
        &self.0.kind
    }

    /// The type that it is computed in; never `f16` or `bf16`.
    pub(crate) fn dtype(&self) -> DType {
        self.0.dtype
    }

    /// Its free variables: those that it uses and that no reduction inside it binds.
    pub(crate) fn free(&self) -> VarSet {
        self.0.free
    }

    pub(crate) fn mistake(message: String) -> Self {
        Self::new(Kind::Mistake(message.into()), DType::F32)
    }

    pub(crate) fn scalar(value: Scalar, dtype: DType) -> Self {
        Self::new(Kind::Const(value), compute_type(dtype))
    }

    pub(crate) fn as_const(&self) -> Option<Scalar> {
        if let Kind::Const(value) = self.kind() { Some(*value) } else { None }
    }

    /// Its value, if it is arithmetic on constants alone.
    pub(crate) fn folded(&self) -> Option<Scalar> {
        let value = match self.kind() {
            Kind::Const(value) | Kind::Literal(value) => *value,
            Kind::Unary(op, a) => a.folded()?.unary(*op, a.dtype()),
            Kind::Binary(op, a, b) => a.folded()?.binary(*op, b.folded()?, a.dtype()),
            Kind::Select(test, a, b) => if test.folded()?.int() != 0 { a } else { b }.folded()?,
            Kind::Cast(to, a) => a.folded()?.cast(a.dtype(), *to),
            Kind::Bitcast { from, to, value } => value.folded()?.bitcast(*from, *to),
            _ => return None,
        };
        Some(value.fit(self.dtype()))
    }

    pub(crate) fn as_load(&self) -> Option<&Load> {
        if let Kind::Load(load) = self.kind() { Some(load) } else { None }
    }

    pub(crate) fn as_reduce(&self) -> Option<&Reduce> {
        if let Kind::Reduce(reduce) = self.kind() { Some(reduce) } else { None }
    }

    pub(crate) fn as_binary(&self, wanted: BinaryOp) -> Option<(&Self, &Self)> {
        match self.kind() {
            Kind::Binary(op, a, b) if *op == wanted => Some((a, b)),
            _ => None,
        }
    }

    /// The factors of a sum of products that is not a sum of squares.
    pub(crate) fn as_product(&self) -> Option<(&Self, &Self)> {
        let sum = self.as_reduce().filter(|reduce| reduce.op == Reduction::Sum)?;
        sum.body.as_binary(BinaryOp::Mul).filter(|(a, b)| a != b)
    }

    pub(crate) fn load(
        tensor: TensorId,
        dtype: DType,
        index: Vec<Index>,
        guards: Vec<Guard>,
    ) -> Self {
        match Guard::prune(guards) {
            Some(guards) => {
                Self::new(Kind::Load(Load { tensor, index, guards }), compute_type(dtype))
            }
            None => Self::constant(0.0, dtype),
        }
    }

    pub(crate) fn inside(guards: Vec<Guard>) -> Self {
        match Guard::prune(guards) {
            Some(guards) if !guards.is_empty() => Self::new(Kind::InBounds(guards), DType::Bool),
            known => Self::scalar(Scalar::Int(known.is_some().into()), DType::Bool),
        }
    }

    /// This value where the guards hold, and zero elsewhere.
    pub(crate) fn guarded(self, guards: Vec<Guard>) -> Self {
        match self.as_load() {
            Some(load) => {
                let guards = [load.guards.clone(), guards].concat();
                Self::load(load.tensor, self.dtype(), load.index.clone(), guards)
            }
            None => Self::inside(guards).select(&self, Self::constant(0.0, self.dtype())),
        }
    }

    pub(crate) fn reduce(op: Reduction, mut vars: Vec<Var>, body: Self) -> Self {
        let body = body.with_default_type();
        let dtype = body.dtype();
        if !op.combiner().accepts(dtype) {
            return Self::mistake(format!("there is no {op} of {dtype}"));
        }
        vars.retain(|var| var.extent != 1);
        if vars.iter().any(|var| var.extent == 0) {
            Self::scalar(op.identity(dtype), dtype)
        } else if vars.is_empty() {
            body
        } else {
            Self::new(Kind::Reduce(Reduce { op, vars, body }), dtype)
        }
    }

    /// Rebuilds the outermost operation, with each operand replaced by `operand`'s result and each
    /// variable by `var`'s.
    pub(crate) fn rebuild(
        &self,
        operand: &mut dyn FnMut(&Self) -> Self,
        var: &dyn Fn(Var) -> Index,
    ) -> Self {
        self.rebuild_with_sizes(operand, var, &|size| size)
    }

    /// The same, and each size that the outermost operation has is replaced by `size`'s result.
    pub(crate) fn rebuild_with_sizes(
        &self,
        operand: &mut dyn FnMut(&Self) -> Self,
        var: &dyn Fn(Var) -> Index,
        size: &dyn Fn(Size) -> Size,
    ) -> Self {
        let mut index = |index: &Index| {
            let mut leaf = |atom: &Atom| match atom {
                Atom::Data(value, bound) => Atom::Data(operand(value), size(*bound)).into(),
                Atom::Var(name) => var(*name),
                _ => unreachable!("only leaves are replaced"),
            };
            index.map_with_sizes(&mut leaf, size)
        };
        let mut guards = |guards: &[Guard]| {
            guards
                .iter()
                .map(|guard| Guard { index: index(&guard.index), bound: size(guard.bound) })
                .collect()
        };
        let rebuilt = match self.kind() {
            Kind::Const(_) | Kind::Literal(_) | Kind::Hole(_) | Kind::Mistake(_) => self.clone(),
            Kind::Index(value) => index(value).into(),
            Kind::Load(load) => {
                let guards = guards(&load.guards);
                Self::load(
                    load.tensor,
                    self.dtype(),
                    load.index.iter().map(index).collect(),
                    guards,
                )
            }
            Kind::InBounds(conditions) => Self::inside(guards(conditions)),
            Kind::Unary(op, a) => operand(a).unary(*op),
            Kind::Binary(op, a, b) => operand(a).binary(*op, operand(b)),
            Kind::Select(condition, a, b) => operand(condition).select(operand(a), operand(b)),
            Kind::Cast(to, a) => operand(a).cast(*to),
            Kind::Bitcast { from, to, value } => operand(value).bitcast(*from, *to),
            Kind::Checked { value, bound, fault } => {
                operand(value).checked(size(*bound), fault.clone())
            }
            Kind::Reduce(Reduce { op, vars, body }) => {
                let vars = vars.iter().map(|var| Var::new(var.id, size(var.extent)));
                Self::reduce(*op, vars.collect(), operand(body))
            }
            Kind::Ordered(ordered) => ordered.map(operand, size).into(),
        };
        rebuilt.or_line(self.line())
    }

    /// Replaces free variables. No reduction inside may bind a variable of the replacements.
    pub(crate) fn substitute(&self, bindings: &[(Var, Index)]) -> Self {
        fn walk(expr: &Expr, bindings: &[(Var, Index)], done: &mut HashMap<Expr, Expr>) -> Expr {
            if !bindings.iter().any(|(var, _)| expr.free().has(var.id)) {
                return expr.clone();
            }
            if let Some(result) = done.get(expr) {
                return result.clone();
            }
            let result = if let Some(Reduce { op, vars, body }) = expr.as_reduce() {
                let bound = VarSet::of(vars);
                let outer: Vec<_> =
                    bindings.iter().filter(|b| !bound.has(b.0.id)).cloned().collect();
                Expr::reduce(*op, vars.clone(), body.substitute(&outer)).or_line(expr.line())
            } else {
                let lookup = |var: Var| {
                    let binding = bindings.iter().find(|binding| binding.0.id == var.id);
                    binding.map_or_else(|| var.into(), |binding| binding.1.clone())
                };
                expr.rebuild(&mut |operand| walk(operand, bindings, done), &lookup)
            };
            done.insert(expr.clone(), result.clone());
            result
        }
        walk(self, bindings, &mut HashMap::new())
    }

    /// Replaces every occurrence of each key of `replacements`.
    pub(crate) fn replace(&self, replacements: &mut HashMap<Self, Self>) -> Self {
        if let Some(result) = replacements.get(self) {
            return result.clone();
        }
        let result = self.rebuild(&mut |operand| operand.replace(replacements), &Index::from);
        replacements.insert(self.clone(), result.clone());
        result
    }

    pub(crate) fn rename_tensors(&self, rename: &dyn Fn(TensorId) -> TensorId) -> Self {
        let mut done: HashMap<&Self, Self> = HashMap::new();
        for part in self.parts() {
            let mut renamed = part.rebuild(&mut |operand| done[operand].clone(), &Index::from);
            if let (Some(old), Some(new)) = (part.as_load(), renamed.as_load().cloned()) {
                renamed = Self::load(rename(old.tensor), part.dtype(), new.index, new.guards);
            }
            done.insert(part, renamed.or_line(part.line()));
        }
        done[self].clone()
    }

    /// Each distinct subexpression, in post-order. It descends only into those that `enter`
    /// accepts.
    pub(crate) fn parts_within(&self, enter: &dyn Fn(&Self) -> bool) -> Vec<&Self> {
        let (mut seen, mut parts) = (HashSet::new(), Vec::new());
        let mut stack = vec![(self, false)];
        while let Some((part, entered)) = stack.pop() {
            if entered {
                parts.push(part);
            } else if seen.insert(part) {
                stack.push((part, true));
                if enter(part) {
                    stack.extend(part.kind().operands().into_iter().rev().map(|e| (e, false)));
                }
            }
        }
        parts
    }

    pub(crate) fn parts(&self) -> Vec<&Self> {
        self.parts_within(&|_| true)
    }

    /// The reductions that are not nested in another reduction.
    pub(crate) fn outer_reductions(&self) -> Vec<&Self> {
        let parts = self.parts_within(&|part| part.as_reduce().is_none());
        parts.into_iter().filter(|part| part.as_reduce().is_some()).collect()
    }

    /// Every reduction, inner ones first.
    pub(crate) fn reductions(&self) -> Vec<&Self> {
        self.parts().into_iter().filter(|part| part.as_reduce().is_some()).collect()
    }

    /// Whether its value depends on an open size, other than through the tensors that it reads.
    pub(crate) fn uses_open_size(&self) -> bool {
        self.parts().into_iter().any(|part| part.own_open_size().is_some())
    }

    /// An open size that its outermost operation uses.
    pub(crate) fn own_open_size(&self) -> Option<Size> {
        let open = |size: Size| size.is_open().then_some(size);
        self.kind().indices().find_map(Index::open_size).or_else(|| match self.kind() {
            Kind::Load(Load { guards, .. }) | Kind::InBounds(guards) => {
                guards.iter().find_map(|guard| open(guard.bound))
            }
            Kind::Checked { bound, .. } => open(*bound),
            Kind::Reduce(reduce) => open(reduce.terms()),
            Kind::Ordered(ordered) if let Ordered::Scatter(scatter) = &**ordered => {
                scatter.extents.iter().copied().find_map(open)
            }
            Kind::Ordered(ordered) if let Ordered::Sort(sort) = &**ordered => open(sort.length),
            _ => None,
        })
    }

    pub(crate) fn loads(&self) -> impl Iterator<Item = &Load> {
        self.parts().into_iter().filter_map(Self::as_load)
    }
}

impl PartialEq for Expr {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
            || (self.0.hash == other.0.hash
                && self.dtype() == other.dtype()
                && self.kind() == other.kind())
    }
}

impl Eq for Expr {}

impl Hash for Expr {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.0.hash.hash(state);
    }
}
