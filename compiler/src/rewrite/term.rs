//! The graph as an e-graph: its language, and what is known of each class.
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
use kernym_naming::Source;

use crate::constant::Constant;
use crate::dsl::TensorType;
use crate::graph::{Node, Origins};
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
    /// A position in [`Facts::records`]. Equality and hashing ignore it.
    record: Option<usize>,
}

/// The graph node that a term stands for.
#[derive(Debug)]
pub(super) struct Record {
    pub op: Op,
    pub ty: TensorType,
    pub origins: Origins,
    pub class: Id,
    /// If a rule made the node, how many results its cost is divided among. It is `None` for the
    /// model's own nodes.
    pub shared_by: Option<u32>,
    term: Term,
}

#[derive(Debug, Default)]
pub(super) struct Facts {
    ops: IndexSet<Op>,
    records: Vec<Record>,
    /// The model's nodes, for remarks to name.
    sources: Vec<Source>,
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

/// An expression that a rule adds to the e-graph. Its leaves are classes that exist.
#[derive(Clone)]
pub(super) enum New {
    Class(Id),
    Apply { op: Op, operands: Vec<New>, origins: Origins, shared_by: u32 },
}

impl New {
    pub fn apply(op: Op, operands: impl IntoIterator<Item = Self>, origins: Origins) -> Self {
        Self::Apply { op, operands: operands.into_iter().collect(), origins, shared_by: 1 }
    }

    /// An operator on constants. It is computed at compile time, so it needs no origins.
    pub fn fold(op: Op, operands: impl IntoIterator<Item = Self>) -> Self {
        Self::apply(op, operands, Origins::default())
    }

    pub fn constant(constant: Constant) -> Self {
        Self::fold(Op::Constant(constant), [])
    }
}

/// The e-graph.
pub(super) struct Terms(pub EGraph<Term, Facts>);

impl Terms {
    pub fn new(sources: &[Source]) -> Self {
        Self(EGraph::new(Facts { sources: sources.to_vec(), ..Facts::default() }))
    }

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

    /// Records that `class` can also be computed as `replacement`, and returns whether that is new.
    /// A replacement that is not well typed is dropped.
    pub fn add_alternative(&mut self, class: Id, replacement: &New) -> bool {
        self.add_new(replacement)
            .is_some_and(|new| self.ty(new) == self.ty(class) && self.0.union(class, new))
    }

    /// When terms turn out to be equal, the e-graph keeps one. This gives it the others' origins.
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

    /// The equivalent ways to compute `class`, each with its operands.
    pub fn alternatives(&self, class: Id) -> impl Iterator<Item = (&Record, &[Id])> {
        self.0[class].iter().filter_map(|term| Some((self.record(term)?, self.operands(term))))
    }

    pub fn operands<'a>(&self, term: &'a Term) -> &'a [Id] {
        match &term.children[..] {
            [first, rest @ ..] if self.attributes(*first).is_some() => rest,
            all => all,
        }
    }

    pub fn operands_of<'a>(&self, record: &'a Record) -> &'a [Id] {
        self.operands(&record.term)
    }

    pub fn is_constant(&self, class: Id) -> bool {
        self.0[class].data.is_constant
    }

    pub fn is_output(&self, class: Id) -> bool {
        self.0[class].data.is_output
    }

    /// The value of a floating-point constant with one element.
    pub fn number(&self, class: Id) -> Option<f64> {
        self.alternatives(class).find_map(|(record, _)| match &record.op {
            Op::Constant(constant) if record.ty.dtype.is_float() => {
                Some(constant.scalar()?.float())
            }
            _ => None,
        })
    }

    /// Whether `class` would be a [`number`](Self::number) if its open sizes were fixed.
    pub fn is_open_number(&self, class: Id) -> bool {
        let is_open =
            |(record, _): (&Record, _)| matches!(&record.op, Op::Constant(it) if it.is_open());
        let ty = self.ty(class);
        ty.dtype.is_float() && ty.elements() == 1 && self.alternatives(class).any(is_open)
    }

    /// The model's nodes that read `class`, each with its operands.
    pub fn readers(&self, class: Id) -> impl ExactSizeIterator<Item = (&Record, &[Id])> {
        let records =
            self.0[class].data.readers.iter().map(|&reader| &self.0.analysis.records[reader]);
        records.map(|record| (record, self.operands_of(record)))
    }

    /// Whether `class` has at most one reader and is not an output, so that replacing that reader
    /// makes it dead.
    pub fn has_single_use(&self, class: Id) -> bool {
        self.readers(class).len() <= 1 && !self.is_output(class)
    }

    /// How a remark refers to `record`.
    pub fn describe(&self, record: &Record) -> String {
        record.origins.describe(&record.op.word(), &self.0.analysis.sources)
    }

    fn add_new(&mut self, new: &New) -> Option<Id> {
        let (op, operands, origins, shared_by) = match new {
            New::Class(class) => return Some(*class),
            New::Apply { op, operands, origins, shared_by } => (op, operands, origins, *shared_by),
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
        Some(self.insert(term, op.clone(), ty, origins.clone(), Some(shared_by)))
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
        shared_by: Option<u32>,
    ) -> Id {
        let position = self.0.analysis.records.len();
        term.record = Some(position);
        let record = Record { op, ty, origins, class: Id::from(0), shared_by, term: term.clone() };
        self.0.analysis.records.push(record);
        let class = self.0.add(term);
        self.0.analysis.records[position].class = class;
        class
    }

    fn term(&mut self, op: &Op, operands: &[Id]) -> Term {
        let (word, has_attributes) = match op {
            Op::Elementwise(
                Function::Cast(_)
                | Function::Narrow(_)
                | Function::Bitcast { .. }
                | Function::Gelu
                | Function::GeluTanh,
            ) => (op.word(), true),
            Op::Elementwise(_) | Op::MatMul => (op.word(), false),
            // Their words are free text, and must not match a pattern by chance.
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
            let op = &egraph.analysis.records[record].op;
            op.varies() || matches!(op, Op::Input(_) | Op::Call(_))
        };
        let is_constant =
            !term.record.is_some_and(varies) && term.all(|child| egraph[child].data.is_constant);
        ClassFacts { record: term.record, is_constant, ..ClassFacts::default() }
    }

    /// Equal classes agree on their type and on being constant, so a merge never changes a parent.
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
