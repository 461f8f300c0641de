//! The kernel IR: typed values in structured loops, with vectors, shared memory, barriers and
//! matrix instructions.
//!
//! Templates write this IR and never use LLVM directly. Each instruction becomes one machine
//! instruction or a few. [`math`] expands functions such as `exp` into those instructions, so a
//! kernel calls no library. [`text`] describes the text form.

mod builder;
mod convert;
mod divide;
mod dot;
pub(crate) mod hopper;
pub(crate) mod interpret;
pub(crate) mod math;
mod narrow;
mod opcode;
pub(crate) mod pipeline;
mod problem;
pub(crate) mod text;
pub(crate) mod verify;

use std::ops::Range;

use kernym_format::DType;
use kernym_format::manifest::{Launch, TensorMap};
use pipeline::Pipeline;

pub(crate) use builder::{Builder, Val, Variable};
pub(crate) use dot::Dot;
pub(crate) use opcode::Opcode;
pub(crate) use problem::Problem;
pub(crate) use verify::verify;

use self::hopper::Hopper;
use crate::dsl::{BinaryOp, Line, Scalar, UnaryOp};

/// The threads that the matrix instructions spread their operands over. Templates that are not
/// for Hopper alone ask the device.
pub(crate) const WARP: usize = 32;
/// The size of an asynchronous copy, and of a row of a matrix fragment.
pub(crate) const CHUNK_BYTES: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Element {
    Data(DType),
    /// An integer of 64 bits on the CPU and 32 on the GPU, whose arithmetic must not overflow.
    /// Division and comparison treat it as unsigned, so `i < n` is false for a negative `i`.
    /// Maximum and minimum treat it as signed.
    Index,
    Pointer(Space),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Space {
    Global,
    Shared,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Type {
    pub element: Element,
    pub lanes: usize,
}

/// An SSA value. It is defined once, and is in scope for the rest of the block that defines it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Value(pub usize);

/// A variable in a register, which can be assigned many times.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Local(pub usize);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Builtin {
    /// The pointer that the kernel was given at this position.
    Argument(usize),
    /// The run-time size that the kernel was given at this position.
    Size(usize),
    /// The thread's own memory on the CPU, as [`Launch::Cpu`] describes it; the block's shared
    /// memory on the GPU.
    Scratch,
    /// On the CPU, one call computes the units of work `FirstUnit..EndUnit`.
    FirstUnit,
    EndUnit,
    /// On the GPU, the block's position in the grid.
    Block,
    /// On the GPU, the thread's position in its block.
    Thread,
}

/// The address of a load or store. Lanes are consecutive in memory. Where `mask` is false, memory
/// is not accessed, and a load gives zero.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Access {
    pub pointer: Value,
    pub alignment: usize,
    pub mask: Option<Value>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Collective {
    /// Of a `bool`.
    Any,
    /// Of an `i32`.
    Min,
    Max,
}

#[derive(Clone, Debug)]
pub(crate) enum Op {
    Builtin(Builtin),
    Get(Local),
    /// Only `Neg`, `Abs`, `Not` and `Sqrt`.
    Unary(UnaryOp, Value),
    /// Not `Pow`, nor `Rem` of floats. An integer division must not overflow or divide by zero, and
    /// a shift's count must be less than the type's width.
    Binary(BinaryOp, Value, Value),
    /// `a * b + c`. It is rounded once if the machine has a fused multiply-add.
    MulAdd(Value, Value, Value),
    /// On the CPU, `c` plus the dot product of the narrow numbers that are packed into each 32-bit
    /// lane of `a` and `b`.
    DotAdd(Dot, Value, Value, Value),
    /// The greater of two `f32`. If only one is NaN, it is the other.
    MaxNum(Value, Value),
    /// On the GPU, `2^x`, accurate to about 22 bits.
    FastExp2(Value),
    /// On the GPU, `1 / x`, accurate to about 22 bits.
    FastReciprocal(Value),
    /// An optimisation barrier on the GPU. It returns its operand, and stops LLVM from sinking the
    /// operand's computation into a later branch that uses it, or from rewriting it to suit its uses.
    OptimizationBarrier(Value),
    Select(Value, Value, Value),
    Cast(Value),
    /// The same bytes as another type, whose lanes may be wider or narrower. Low lanes come first.
    Bitcast(Value),
    /// The given lanes of a value, in that order.
    Shuffle(Value, Vec<usize>),
    /// On the CPU, the lanes of a full vector of `f32` that a vector of `u32` names, modulo their number.
    Permute(Value, Value),
    /// A vector of these scalars.
    Pack(Vec<Value>),
    /// A pointer moved by a number of elements of the given size.
    Offset(Value, Value, usize),
    /// `constant` promises that nothing writes to that memory while the kernel runs.
    Load {
        access: Access,
        constant: bool,
    },
    /// Loads four 32-bit words from the shared memory of the block with this rank in the cluster.
    LoadCluster(Value, usize),
    /// A butterfly shuffle: each thread gets the value of the thread whose position in the warp is
    /// its own XOR this mask.
    ShuffleXor(Value, usize),
    /// Combines a value over the warp. Unlike a shuffle's, the result is known to be the same in all
    /// its threads, so ptxas keeps what follows from it in uniform registers.
    Collective(Collective, Value),
    /// `ldmatrix`: loads four 8 × 8 matrices of halves. Each thread of the warp points at one row.
    LoadFragments {
        row: Value,
        transposed: bool,
    },
    /// `mma`: the warp computes `a` (16 × 16) times `b` (16 × 8) plus `sum`, with elements spread
    /// over its threads as PTX specifies. With `f32` factors the inner dimension is 8, and they are
    /// rounded to `tf32`. With bytes it is 32, and the types are those of [`matrix_types`].
    MatrixMulAdd {
        a: Value,
        b: Value,
        sum: Value,
    },
}

#[derive(Clone, Debug)]
pub(crate) enum Statement {
    Let(Value, Op),
    Set(Local, Value),
    Store(Access, Value),
    For {
        counter: Value,
        start: Value,
        end: Value,
        body: Vec<Statement>,
    },
    If(Value, Vec<Statement>),
    /// Only these warps run the body, in which `warp` is each one's number. Consecutive roles run at
    /// the same time, and use `mbarrier`s to wait for each other.
    Role {
        warp: Value,
        warps: Range<usize>,
        body: Vec<Statement>,
    },
    Pipeline(Pipeline),
    /// Reports a fault by writing its `number` to the last argument, which `word` must be.
    Raise {
        word: Value,
        number: Value,
    },
    /// Prefetches a cache line. The address need not be valid.
    Prefetch(Value),
    /// Waits for every thread of the block.
    Barrier,
    /// `cp.async`: starts to copy [`CHUNK_BYTES`] from global to shared memory. If `valid` is false,
    /// it reads nothing and writes zeros.
    CopyAsync {
        to: Value,
        from: Value,
        valid: Value,
        /// Whether L2 should drop the source before anything else, since it is read only once.
        evict_first: bool,
    },
    /// Puts the copies that the thread has started since its last commit into a new group.
    CommitCopies,
    /// Waits until at most this many of the thread's groups are unfinished.
    WaitCopies(usize),
    Hopper(Hopper),
    /// The statements that follow in this block come from this line of the `.kn` program.
    Line(Line),
}

#[derive(Clone, Debug)]
pub(crate) struct ValueInfo {
    pub ty: Type,
    /// A constant needs no statement; every lane has this value.
    pub constant: Option<Scalar>,
}

/// What a kernel asks of whatever assembles and launches it.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Directives {
    /// This many consecutive blocks run at once, and can read each other's shared memory.
    pub cluster: Option<usize>,
    /// The assembler must use few enough registers for this many blocks to fit on a multiprocessor.
    pub resident: Option<usize>,
    /// The assembler must not unroll loops. Their bodies are long already, so fetching the extra
    /// instructions would cost more than unrolling saves.
    pub no_unroll: bool,
    /// On the CPU, it must be called once more after its last unit, with an empty range.
    pub merges: bool,
}

/// A kernel's body. It has no name, because several kernels may share it. The last argument points
/// to a `u32` in which the kernel reports a fault, such as an index that is out of range.
#[derive(Clone, Debug)]
pub(crate) struct Function {
    pub arguments: usize,
    /// The sizes that follow the pointers among its arguments. These values, and `launch`, are those
    /// of one launch. Only the interpreter and the verifier use them, and the code does not.
    pub sizes: Vec<i64>,
    pub tensor_maps: Vec<TensorMap>,
    pub launch: Launch,
    pub directives: Directives,
    pub values: Vec<ValueInfo>,
    pub locals: Vec<Type>,
    pub body: Vec<Statement>,
}

/// The types of the right factor and of the sums, in a matrix instruction whose left factor is `left`.
pub(crate) fn matrix_types(left: DType) -> [DType; 2] {
    if left.is_float() { [left, DType::F32] } else { [DType::I8, DType::I32] }
}

impl Type {
    pub const INDEX: Self = Self { element: Element::Index, lanes: 1 };

    pub fn data(dtype: DType, lanes: usize) -> Self {
        Self { element: Element::Data(dtype), lanes }
    }

    /// The type whose arithmetic it has; indices and pointers count as `i64`.
    pub fn dtype(self) -> DType {
        if let Element::Data(dtype) = self.element { dtype } else { DType::I64 }
    }
}

impl Function {
    pub fn ty(&self, value: Value) -> Type {
        self.values[value.0].ty
    }

    /// Every statement, nested ones included, in the order of the text form.
    pub fn statements(&self) -> impl Iterator<Item = &Statement> {
        let mut open = vec![self.body.iter()];
        std::iter::from_fn(move || {
            loop {
                if let Some(statement) = open.last_mut()?.next() {
                    open.extend(statement.body().map(<[_]>::iter));
                    return Some(statement);
                }
                open.pop();
            }
        })
    }
}

impl Access {
    fn operands(&self) -> Vec<Value> {
        [self.pointer].into_iter().chain(self.mask).collect()
    }
}

impl Op {
    pub fn operands(&self) -> Vec<Value> {
        match self {
            Self::Builtin(_) | Self::Get(_) => Vec::new(),
            Self::Unary(_, a)
            | Self::FastExp2(a)
            | Self::FastReciprocal(a)
            | Self::OptimizationBarrier(a)
            | Self::Cast(a)
            | Self::Bitcast(a)
            | Self::Shuffle(a, _)
            | Self::LoadCluster(a, _)
            | Self::ShuffleXor(a, _)
            | Self::Collective(_, a)
            | Self::LoadFragments { row: a, .. } => vec![*a],
            Self::Binary(_, a, b)
            | Self::MaxNum(a, b)
            | Self::Permute(a, b)
            | Self::Offset(a, b, _) => vec![*a, *b],
            Self::MulAdd(a, b, c) | Self::Select(a, b, c) | Self::MatrixMulAdd { a, b, sum: c } => {
                vec![*a, *b, *c]
            }
            Self::Pack(lanes) => lanes.clone(),
            Self::DotAdd(_, a, b, sum) => vec![*a, *b, *sum],
            Self::Load { access, .. } => access.operands(),
        }
    }
}

impl Statement {
    /// The nested block of a loop, a branch or a role.
    pub fn body(&self) -> Option<&[Statement]> {
        match self {
            Self::For { body, .. } | Self::If(_, body) | Self::Role { body, .. } => Some(body),
            _ => None,
        }
    }

    /// The value that it defines, which for a loop is the counter.
    pub fn result(&self) -> Option<Value> {
        if let Self::Let(value, _)
        | Self::For { counter: value, .. }
        | Self::Role { warp: value, .. } = self
        {
            Some(*value)
        } else {
            None
        }
    }

    /// The locals that it reads, not counting those that its nested block reads.
    pub fn locals_read(&self) -> Vec<Local> {
        match self {
            Self::Let(_, Op::Get(local)) => vec![*local],
            Self::Hopper(Hopper::WgmmaWait { sums, .. }) => sums.clone(),
            Self::Hopper(Hopper::Wgmma(product)) => {
                product.slabs.iter().flat_map(|slab| &slab.sums).copied().collect()
            }
            _ => Vec::new(),
        }
    }

    /// The values that it reads, not counting those that its nested block reads.
    pub fn operands(&self) -> Vec<Value> {
        match self {
            Self::Let(_, op) => op.operands(),
            Self::Set(_, value) | Self::If(value, _) | Self::Prefetch(value) => vec![*value],
            Self::Store(access, value) => [access.operands(), vec![*value]].concat(),
            Self::For { start, end, .. } => vec![*start, *end],
            Self::Raise { word, number } => vec![*word, *number],
            Self::CopyAsync { to, from, valid, .. } => vec![*to, *from, *valid],
            Self::Hopper(instruction) => instruction.operands(),
            Self::Pipeline(instruction) => instruction.operands(),
            Self::Role { .. }
            | Self::Barrier
            | Self::CommitCopies
            | Self::WaitCopies(_)
            | Self::Line(_) => Vec::new(),
        }
    }
}
