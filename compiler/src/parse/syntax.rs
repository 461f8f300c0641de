//! The syntax tree: a program as it was written, without its comments and parentheses.

use kernym_format::DType;

use super::source::Span;
use crate::dsl::{Reduction, Scalar};

#[derive(Debug, Default)]
pub(super) struct Program<'s> {
    pub constants: Vec<Constant<'s>>,
    pub tasks: Vec<Definition<'s, TaskStatement<'s>>>,
    pub graph: Option<Definition<'s, GraphStatement<'s>>>,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Name<'s> {
    pub text: &'s str,
    pub span: Span,
}

/// `let name = value`: a number that is known when the program is compiled.
#[derive(Debug)]
pub(super) struct Constant<'s> {
    pub name: Name<'s>,
    pub value: Term<'s>,
}

/// `name(inputs) -> outputs { body }`, after `task` or `graph`.
#[derive(Debug)]
pub(super) struct Definition<'s, Statement> {
    pub name: Name<'s>,
    pub inputs: Vec<Input<'s>>,
    pub outputs: Vec<Name<'s>>,
    pub body: Vec<Statement>,
}

/// `name: dtype[sizes]`.
#[derive(Debug)]
pub(super) struct Input<'s> {
    pub name: Name<'s>,
    pub dtype: DType,
    pub sizes: Vec<Term<'s>>,
}

#[derive(Debug)]
pub(super) enum TaskStatement<'s> {
    Let(Constant<'s>),
    Node(Node<'s>),
    Scan(Scan<'s>),
    Scatter(Scatter<'s>),
}

/// `name[axes] = value`.
#[derive(Debug)]
pub(super) struct Node<'s> {
    pub name: Name<'s>,
    pub axes: Vec<Axis<'s>>,
    pub value: Term<'s>,
}

/// `scan state from initial where { locals }`.
#[derive(Debug)]
pub(super) struct Scan<'s> {
    pub state: Node<'s>,
    pub initial: Term<'s>,
    pub locals: Vec<Node<'s>>,
}

/// `scatter name[target] += update for axes from base`.
#[derive(Debug)]
pub(super) struct Scatter<'s> {
    pub name: Name<'s>,
    pub target: Vec<Term<'s>>,
    pub combine: Option<Reduction>,
    pub update: Term<'s>,
    pub axes: Vec<Axis<'s>>,
    pub base: Name<'s>,
}

/// A scatter's assignment operators, and how each combines an update with the old element.
pub(super) const UPDATES: [(&str, Option<Reduction>); 5] = [
    ("=", None),
    ("+=", Some(Reduction::Sum)),
    ("*=", Some(Reduction::Product)),
    ("max=", Some(Reduction::Max)),
    ("min=", Some(Reduction::Min)),
];

/// `name`, or `name < length`.
#[derive(Debug)]
pub(super) struct Axis<'s> {
    pub name: Name<'s>,
    pub length: Option<Term<'s>>,
}

#[derive(Debug)]
pub(super) enum GraphStatement<'s> {
    Let(Constant<'s>),
    /// `names = value`.
    Assign(Vec<Name<'s>>, Term<'s>),
    /// `layer path { body }`.
    Layer(String, Vec<GraphStatement<'s>>),
    /// `size name = value`, where the value is a tensor of one integer.
    Size(Constant<'s>),
    If(Branch<'s>),
    Loop(Repeat<'s>),
}

/// `if condition -> results { then } else { otherwise }`. Each side defines all the results.
#[derive(Debug)]
pub(super) struct Branch<'s> {
    pub condition: Term<'s>,
    pub results: Vec<Name<'s>>,
    pub sides: [Vec<GraphStatement<'s>>; 2],
}

/// `loop round < limit with carried = initial { body } next carried = value stack name = value until done`.
#[derive(Debug)]
pub(super) struct Repeat<'s> {
    pub round: Axis<'s>,
    pub carried: Vec<Constant<'s>>,
    pub body: Vec<GraphStatement<'s>>,
    pub next: Vec<Constant<'s>>,
    pub stacked: Vec<Constant<'s>>,
    pub until: Option<Term<'s>>,
}

impl<'s> GraphStatement<'s> {
    /// Its terms, and those of the statements inside it.
    pub fn terms(&self) -> Vec<&Term<'s>> {
        match self {
            Self::Let(Constant { value, .. })
            | Self::Size(Constant { value, .. })
            | Self::Assign(_, value) => vec![value],
            Self::Layer(_, body) => body.iter().flat_map(Self::terms).collect(),
            Self::If(Branch { condition, sides, .. }) => {
                sides.iter().flatten().flat_map(Self::terms).chain([condition]).collect()
            }
            Self::Loop(repeat) => {
                let initial = repeat.carried.iter().map(|it| &it.value);
                initial.chain(&repeat.round.length).chain(repeat.inner_terms()).collect()
            }
        }
    }
}

impl<'s> Repeat<'s> {
    /// The terms that each round computes.
    pub fn inner_terms(&self) -> Vec<&Term<'s>> {
        let ends = self.next.iter().chain(&self.stacked).map(|it| &it.value);
        self.body.iter().flat_map(GraphStatement::terms).chain(ends).chain(&self.until).collect()
    }
}

/// An expression. Its value is one element in a task, and a whole tensor in a graph.
#[derive(Debug)]
pub(super) struct Term<'s> {
    pub kind: Box<TermKind<'s>>,
    pub span: Span,
    /// The height of its tree, counting itself.
    pub height: usize,
}

#[derive(Debug)]
pub(super) enum TermKind<'s> {
    Number(Scalar),
    Bool(bool),
    Name(Name<'s>),
    /// `[items]`, the value of an option.
    List(Vec<Term<'s>>),
    /// `tensor[indices]`, or `tensor[indices] ?? fill`.
    Element {
        tensor: Name<'s>,
        indices: Vec<Term<'s>>,
        fill: Option<Term<'s>>,
    },
    /// `function(operands, option = value)`.
    Call {
        function: Name<'s>,
        operands: Vec<Term<'s>>,
        options: Vec<(Name<'s>, Term<'s>)>,
    },
    /// `function[axes](term)`.
    Over {
        function: Name<'s>,
        axes: Vec<Axis<'s>>,
        term: Term<'s>,
    },
    /// One, two or three operands, as the operator takes.
    Operation(Operator, Vec<Term<'s>>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Operator {
    If,
    Or,
    And,
    Not,
    Equal,
    NotEqual,
    Less,
    LessOrEqual,
    Greater,
    GreaterOrEqual,
    Add,
    Subtract,
    Multiply,
    Divide,
    FloorDivide,
    Remainder,
    Negate,
    Power,
}

/// Operator precedence, from the lowest to the highest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Precedence {
    If,
    Or,
    And,
    Not,
    Comparison,
    Sum,
    Product,
    Negation,
    Power,
    Atom,
}

impl Operator {
    pub const INFIX: [Self; 15] = [
        Self::Or,
        Self::And,
        Self::Equal,
        Self::NotEqual,
        Self::Less,
        Self::LessOrEqual,
        Self::Greater,
        Self::GreaterOrEqual,
        Self::Add,
        Self::Subtract,
        Self::Multiply,
        Self::Divide,
        Self::FloorDivide,
        Self::Remainder,
        Self::Power,
    ];

    pub fn spelling(self) -> &'static str {
        self.grammar().0
    }

    pub fn precedence(self) -> Precedence {
        self.grammar().1
    }

    /// The lowest precedence that its left and its right operand may have without parentheses.
    pub fn operand_precedences(self) -> [Precedence; 2] {
        match self.precedence() {
            Precedence::Or => [Precedence::Or, Precedence::And],
            Precedence::And => [Precedence::And, Precedence::Not],
            Precedence::Comparison => [Precedence::Sum; 2],
            Precedence::Sum => [Precedence::Sum, Precedence::Product],
            Precedence::Product => [Precedence::Product, Precedence::Negation],
            Precedence::Power => [Precedence::Atom, Precedence::Negation],
            prefix => [prefix; 2],
        }
    }

    fn grammar(self) -> (&'static str, Precedence) {
        match self {
            Self::If => ("if", Precedence::If),
            Self::Or => ("or", Precedence::Or),
            Self::And => ("and", Precedence::And),
            Self::Not => ("not", Precedence::Not),
            Self::Equal => ("==", Precedence::Comparison),
            Self::NotEqual => ("!=", Precedence::Comparison),
            Self::Less => ("<", Precedence::Comparison),
            Self::LessOrEqual => ("<=", Precedence::Comparison),
            Self::Greater => (">", Precedence::Comparison),
            Self::GreaterOrEqual => (">=", Precedence::Comparison),
            Self::Add => ("+", Precedence::Sum),
            Self::Subtract => ("-", Precedence::Sum),
            Self::Multiply => ("*", Precedence::Product),
            Self::Divide => ("/", Precedence::Product),
            Self::FloorDivide => ("//", Precedence::Product),
            Self::Remainder => ("%", Precedence::Product),
            Self::Negate => ("-", Precedence::Negation),
            Self::Power => ("^", Precedence::Power),
        }
    }
}

impl<'s> TermKind<'s> {
    /// The terms directly inside.
    pub fn parts(&self) -> Vec<&Term<'s>> {
        match self {
            Self::Number(_) | Self::Bool(_) | Self::Name(_) => Vec::new(),
            Self::List(terms) | Self::Operation(_, terms) => terms.iter().collect(),
            Self::Element { indices, fill, .. } => indices.iter().chain(fill).collect(),
            Self::Call { operands, options, .. } => {
                operands.iter().chain(options.iter().map(|(_, value)| value)).collect()
            }
            Self::Over { axes, term, .. } => {
                axes.iter().flat_map(|axis| &axis.length).chain([term]).collect()
            }
        }
    }
}

impl<'s> Term<'s> {
    /// Itself, and every term inside it.
    pub fn walk(&self) -> Vec<&Self> {
        [self].into_iter().chain(self.kind.parts().into_iter().flat_map(Self::walk)).collect()
    }

    pub fn as_name(&self) -> Option<Name<'s>> {
        if let TermKind::Name(name) = *self.kind { Some(name) } else { None }
    }
}

pub(super) const DTYPES: [DType; 23] = [
    DType::F32,
    DType::F16,
    DType::Bf16,
    DType::F64,
    DType::I8,
    DType::I16,
    DType::I32,
    DType::I64,
    DType::U8,
    DType::U16,
    DType::U32,
    DType::U64,
    DType::Bool,
    DType::F8E4M3Fn,
    DType::F8E4M3Fnuz,
    DType::F8E5M2,
    DType::F8E5M2Fnuz,
    DType::F8E8M0,
    DType::F4E2M1,
    DType::I4,
    DType::U4,
    DType::I2,
    DType::U2,
];

pub(super) fn dtype_named(name: &str) -> Option<DType> {
    DTYPES.into_iter().find(|dtype| dtype.to_string() == name)
}
