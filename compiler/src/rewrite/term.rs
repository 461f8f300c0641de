//! The graph as an e-graph: its language, what is known of each class, and patches to it.
//!
//! A term is an operator's word applied to operands, `(matmul ?a ?b)`. An operator with attributes
//! takes them as a first operand, `(softmax ?axes ?x)`, so index arithmetic stays out of the
//! e-graph and a pattern can ask for equal attributes.

use std::cmp::Ordering;
use std::convert::Infallible;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use egg::{Analysis, DidMerge, EGraph, FromOp, Id, Language};
use indexmap::IndexSet;

use crate::dsl::TensorType;
use crate::graph::{Constant, Node, Origins, SourceId};
use crate::ops::{Function, Op};

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(super) enum Head {
    Word(Arc<str>),
    /// A position in [`Facts::ops`].
    Attributes(usize),
}

#[derive(Clone, Debug)]
pub(super) struct Term {
    head: Head,
    children: Vec<Id>,
    /// A position in [`Facts::records`]. It rides along and takes no part in equality.
    record: Option<usize>,
}

/// What a term stands for.
#[derive(Debug)]
pub(super) struct Record {
    pub op: Op,
    pub ty: TensorType,
    pub origins: Origins,
    pub class: Id,
    /// How many results share its cost, if a rule made it; none if the model had it.
    pub sharers: Option<u32>,
    term: Term,
}

#[derive(Debug, Default)]
pub(super) struct Facts {
    ops: IndexSet<Op>,
    records: Vec<Record>,
}

#[derive(Debug, Default)]
pub(super) struct ClassFacts {
    /// Any of the class's records; a class of attributes has none.
    record: Option<usize>,
    is_constant: bool,
    is_output: bool,
    /// The records that read it in the model.
    readers: Vec<usize>,
}

/// A rule's proposal: `class` can also be computed as `replacement`.
pub(super) struct Patch {
    pub rule: &'static str,
    pub matched: Vec<SourceId>,
    pub class: Id,
    pub replacement: New,
}

#[derive(Clone)]
pub(super) enum New {
    Class(Id),
    Apply { op: Op, operands: Vec<New>, origins: Origins, sharers: u32 },
}

impl New {
    pub fn apply(op: Op, operands: impl IntoIterator<Item = Self>, origins: Origins) -> Self {
        Self::Apply { op, operands: operands.into_iter().collect(), origins, sharers: 1 }
    }

    /// Work on constants, which no kernel will do.
    pub fn fold(op: Op, operands: impl IntoIterator<Item = Self>) -> Self {
        Self::apply(op, operands, Origins::default())
    }

    pub fn constant(constant: Constant) -> Self {
        Self::fold(Op::Constant(constant), [])
    }
}

#[derive(Default)]
pub(super) struct Terms(pub EGraph<Term, Facts>);

impl Terms {
    pub fn size(&self) -> usize {
        self.0.total_size()
    }

    pub fn rebuild(&mut self) {
        self.0.rebuild();
    }

    pub fn add_original(&mut self, node: &Node, operands: &[Id]) -> Id {
        let term = self.term(&node.op, operands);
        if let Some(class) = self.absorb(&term, &node.origins) {
            return class;
        }
        let reader = self.0.analysis.records.len();
        operands.iter().for_each(|&operand| self.0[operand].data.readers.push(reader));
        self.insert(term, node.op.clone(), node.ty.clone(), node.origins.clone(), None)
    }

    pub fn mark_output(&mut self, class: Id) {
        self.0[class].data.is_output = true;
    }

    /// Gives whether anything changed. A replacement that is not well typed is dropped.
    pub fn apply(&mut self, patch: &Patch) -> bool {
        self.add_new(&patch.replacement).is_some_and(|new| {
            self.ty(new) == self.ty(patch.class) && self.0.union(patch.class, new)
        })
    }

    /// Passes the origins of terms that turned out equal to the one that was kept.
    pub fn gather_origins(&mut self) {
        for position in 0..self.0.analysis.records.len() {
            let Record { term, origins, .. } = &self.0.analysis.records[position];
            self.absorb(&term.clone(), &origins.clone());
        }
    }

    pub fn record(&self, term: &Term) -> Option<&Record> {
        term.record.map(|position| &self.0.analysis.records[position])
    }

    /// The e-graph's own copy of `term`, which has a record, and its class.
    pub fn find(&self, term: &Term) -> Option<(Id, &Term)> {
        let class = self.0.lookup(term.clone())?;
        let same = |(&a, &b): (&Id, &Id)| self.0.find(a) == self.0.find(b);
        let equal = |other: &&Term| {
            other.matches(term) && other.children.iter().zip(&term.children).all(same)
        };
        Some((class, self.0[class].iter().find(equal)?))
    }

    pub fn ty(&self, class: Id) -> &TensorType {
        let record = self.0[class].data.record.expect("a tensor has a record");
        &self.0.analysis.records[record].ty
    }

    /// The operator that a class of attributes stands for.
    pub fn attributes(&self, class: Id) -> Option<&Op> {
        match self.0[class].nodes[0].head {
            Head::Attributes(position) => Some(&self.0.analysis.ops[position]),
            Head::Word(_) => None,
        }
    }

    /// The terms of a class, each with its operands.
    pub fn forms(&self, class: Id) -> impl Iterator<Item = (&Record, &[Id])> {
        self.0[class].iter().filter_map(|term| Some((self.record(term)?, self.operands(term))))
    }

    pub fn operands<'a>(&self, term: &'a Term) -> &'a [Id] {
        match &term.children[..] {
            [first, rest @ ..] if self.attributes(*first).is_some() => rest,
            all => all,
        }
    }

    pub fn is_constant(&self, class: Id) -> bool {
        self.0[class].data.is_constant
    }

    pub fn is_output(&self, class: Id) -> bool {
        self.0[class].data.is_output
    }

    /// The value of a floating-point constant with one element.
    pub fn number(&self, class: Id) -> Option<f64> {
        self.forms(class).find_map(|(record, _)| match &record.op {
            Op::Constant(constant) if record.ty.dtype.is_float() => {
                Some(constant.scalar()?.float())
            }
            _ => None,
        })
    }

    /// The model's nodes that read `class`, each with its operands.
    pub fn readers(&self, class: Id) -> impl ExactSizeIterator<Item = (&Record, &[Id])> {
        let records =
            self.0[class].data.readers.iter().map(|&reader| &self.0.analysis.records[reader]);
        records.map(|record| (record, self.operands(&record.term)))
    }

    /// Whether replacing its one reader leaves nobody who needs `class`.
    pub fn is_private(&self, class: Id) -> bool {
        self.readers(class).len() <= 1 && !self.is_output(class)
    }

    fn add_new(&mut self, new: &New) -> Option<Id> {
        let (op, operands, origins, sharers) = match new {
            New::Class(class) => return Some(*class),
            New::Apply { op, operands, origins, sharers } => (op, operands, origins, *sharers),
        };
        let operands: Vec<Id> =
            operands.iter().map(|new| self.add_new(new)).collect::<Option<_>>()?;
        let term = self.term(op, &operands);
        if let Some(class) = self.absorb(&term, origins) {
            return Some(class);
        }
        let ty = match op {
            Op::Constant(constant) => constant.ty().clone(),
            _ => {
                let types: Vec<_> = operands.iter().map(|&operand| self.ty(operand)).collect();
                op.define(&types).ok()?.output_type(0).clone()
            }
        };
        Some(self.insert(term, op.clone(), ty, origins.clone(), Some(sharers)))
    }

    /// If `term` is there already, adds `origins` to it and gives its class.
    fn absorb(&mut self, term: &Term, origins: &Origins) -> Option<Id> {
        let (class, existing) = self.find(term)?;
        let record = existing.record?;
        self.0.analysis.records[record].origins.absorb(origins);
        Some(class)
    }

    fn insert(
        &mut self,
        mut term: Term,
        op: Op,
        ty: TensorType,
        origins: Origins,
        sharers: Option<u32>,
    ) -> Id {
        let position = self.0.analysis.records.len();
        term.record = Some(position);
        let record = Record { op, ty, origins, class: Id::from(0), sharers, term: term.clone() };
        self.0.analysis.records.push(record);
        let class = self.0.add(term);
        self.0.analysis.records[position].class = class;
        class
    }

    fn term(&mut self, op: &Op, operands: &[Id]) -> Term {
        let (word, has_attributes) = match op {
            Op::Elementwise(Function::Cast(_) | Function::Gelu | Function::GeluTanh) => {
                (op.word(), true)
            }
            Op::Elementwise(_) | Op::MatMul => (op.word(), false),
            // Their words are free text, which no pattern may match by chance.
            Op::Defined(_) | Op::Call(_) => ("opaque".into(), true),
            _ => (op.word(), true),
        };
        let attributes = has_attributes.then(|| {
            let head = Head::Attributes(self.0.analysis.ops.insert_full(op.clone()).0);
            self.0.add(Term { head, children: Vec::new(), record: None })
        });
        let children = attributes.into_iter().chain(operands.iter().copied()).collect();
        Term { head: Head::Word(word.into()), children, record: None }
    }
}

impl Analysis<Term> for Facts {
    type Data = ClassFacts;

    fn make(egraph: &mut EGraph<Term, Self>, term: &Term, _: Id) -> ClassFacts {
        let varies = |record: usize| {
            matches!(egraph.analysis.records[record].op, Op::Input(_) | Op::Call(_))
        };
        let is_constant =
            !term.record.is_some_and(varies) && term.all(|child| egraph[child].data.is_constant);
        ClassFacts { record: term.record, is_constant, ..ClassFacts::default() }
    }

    /// Equal classes have one type and are both constant or not, so no parent needs another look.
    fn merge(&mut self, into: &mut ClassFacts, from: ClassFacts) -> DidMerge {
        into.is_output |= from.is_output;
        into.readers.extend(from.readers);
        DidMerge(false, false)
    }
}

impl Language for Term {
    type Discriminant = Head;

    fn discriminant(&self) -> Head {
        self.head.clone()
    }

    fn matches(&self, other: &Self) -> bool {
        self.head == other.head && self.children.len() == other.children.len()
    }

    fn children(&self) -> &[Id] {
        &self.children
    }

    fn children_mut(&mut self) -> &mut [Id] {
        &mut self.children
    }
}

impl FromOp for Term {
    type Error = Infallible;

    fn from_op(word: &str, children: Vec<Id>) -> Result<Self, Infallible> {
        Ok(Self { head: Head::Word(word.into()), children, record: None })
    }
}

impl fmt::Display for Term {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.head {
            Head::Word(word) => f.write_str(word),
            Head::Attributes(position) => write!(f, "#{position}"),
        }
    }
}

impl Term {
    fn identity(&self) -> (&Head, usize, &[Id]) {
        (&self.head, self.children.len(), &self.children)
    }
}

impl PartialEq for Term {
    fn eq(&self, other: &Self) -> bool {
        self.identity() == other.identity()
    }
}

impl Eq for Term {}

impl PartialOrd for Term {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl Ord for Term {
    fn cmp(&self, other: &Self) -> Ordering {
        self.identity().cmp(&other.identity())
    }
}

impl Hash for Term {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.identity().hash(state);
    }
}
