//! Parses kernel IR. Only the syntax and the names are checked; the rest is up to the verifier.

use std::collections::HashMap;
use std::iter::Enumerate;
use std::str::Lines;

use kernym_format::manifest::{Extent, Launch, TensorMap};

use super::tokens::{Result, Tokens};
use crate::kir::hopper::{Hopper, Left, ProductForm, Slab, TILE_DEPTH, TileProduct};
use crate::kir::pipeline::Pipeline;
use crate::kir::{
    Access, Builtin, Collective, Directives, Dot, Function, Local, Op, Opcode, Statement, Type,
    Value, ValueInfo,
};

/// A kernel, and where its parts are in the text. Lines count from 1.
pub(crate) struct Parsed {
    pub function: Function,
    pub header_line: usize,
    /// The line of each of [`Function::statements`].
    pub lines: Vec<usize>,
}

#[derive(Debug, thiserror::Error)]
#[error("line {line}: {message}")]
pub(crate) struct SyntaxError {
    pub line: usize,
    pub message: String,
}

/// Parses any number of kernels.
pub(crate) fn parse(text: &str) -> std::result::Result<Vec<Parsed>, SyntaxError> {
    let mut parser = Parser {
        rest: text.lines().enumerate(),
        line: 0,
        tokens: Tokens::default(),
        opcodes: Opcode::all().map(|opcode| (opcode.to_string(), opcode)).collect(),
        kernel: Kernel::default(),
    };
    let mut kernels = Vec::new();
    while parser.next_line() {
        let kernel = parser.kernel();
        kernels.push(kernel.map_err(|message| SyntaxError { line: parser.line, message })?);
    }
    Ok(kernels)
}

struct Parser<'t> {
    rest: Enumerate<Lines<'t>>,
    line: usize,
    tokens: Tokens<'t>,
    opcodes: HashMap<String, Opcode>,
    kernel: Kernel<'t>,
}

/// What has been read of the current kernel.
#[derive(Default)]
struct Kernel<'t> {
    values: Vec<ValueInfo>,
    value_names: HashMap<&'t str, Value>,
    locals: Vec<Type>,
    local_names: HashMap<String, Local>,
    tensor_maps: Vec<TensorMap>,
    lines: Vec<usize>,
}

enum Instruction {
    WithResult(Op),
    WithoutResult(Statement),
}

impl<'t> Parser<'t> {
    /// Moves to the next line that is not blank, and returns whether there is one.
    fn next_line(&mut self) -> bool {
        self.rest.any(|(position, text)| {
            (self.line, self.tokens) = (position + 1, Tokens::new(text));
            !self.tokens.peek().is_empty()
        })
    }

    fn kernel(&mut self) -> Result<Parsed> {
        let (header_line, tokens) = (self.line, &mut self.tokens);
        tokens.expect("kernel")?;
        let is_cpu = tokens.eat("cpu");
        if !is_cpu {
            tokens.take("`cpu` or `cuda`", |word| (word == "cuda").then_some(()))?;
        }
        let arguments = tokens.setting("arguments")?;
        let mut sizes = Vec::new();
        while let Some(size) = tokens.optional_setting("size")? {
            sizes.push(size);
        }
        let launch = if is_cpu {
            let units = tokens.setting("units")?;
            Launch::Cpu { units, scratch_bytes: tokens.setting("scratch_bytes")? }
        } else {
            let (blocks, threads) = (tokens.setting("blocks")?, tokens.setting("threads")?);
            Launch::Cuda { blocks, threads, shared_bytes: tokens.setting("shared_bytes")? }
        };
        let directives = Directives {
            cluster: tokens.optional_setting("cluster")?,
            resident: tokens.optional_setting("min_blocks")?,
            no_unroll: tokens.eat("nounroll"),
            merges: tokens.eat("merges"),
        };
        let body = self.block()?;
        self.tokens.expect_end()?;
        let Kernel { values, locals, tensor_maps, lines, .. } = std::mem::take(&mut self.kernel);
        let function =
            Function { arguments, sizes, tensor_maps, launch, directives, values, locals, body };
        Ok(Parsed { function, header_line, lines })
    }

    /// Reads from the `{` that ends this line up to the matching `}`.
    fn block(&mut self) -> Result<Vec<Statement>> {
        let (opening_line, mut block) = (self.line, Vec::new());
        self.tokens.expect("{")?;
        loop {
            self.tokens.expect_end()?;
            if !self.next_line() {
                self.line = opening_line;
                return Err("this `{` is never closed".into());
            } else if self.tokens.eat("}") {
                return Ok(block);
            } else if self.tokens.eat("local") {
                self.declare_locals()?;
            } else if self.tokens.eat("tensor_map") {
                self.declare_tensor_map()?;
            } else {
                self.kernel.lines.push(self.line);
                block.push(self.statement()?);
            }
        }
    }

    fn declare_tensor_map(&mut self) -> Result<()> {
        let argument = self.tokens.setting("argument")?;
        let mut extent = |key| {
            let tokens = &mut self.after(key)?.after("=")?.tokens;
            if tokens.eat("size") {
                tokens.number().map(Extent::Size)
            } else {
                tokens.number().map(Extent::Fixed)
            }
        };
        let (rows, columns, pitch) = (extent("rows")?, extent("columns")?, extent("pitch")?);
        let box_rows = self.tokens.setting("box_rows")?;
        let rows_per_thread = self.tokens.optional_setting("rows_per_thread")?;
        let map = TensorMap { argument, rows, columns, pitch, box_rows, rows_per_thread };
        self.kernel.tensor_maps.push(map);
        Ok(())
    }

    fn declare_locals(&mut self) -> Result<()> {
        let names = self.local_range()?;
        self.tokens.expect(":")?;
        let (ty, kernel) = (self.tokens.ty()?, &mut self.kernel);
        for name in names {
            if kernel.local_names.insert(name.clone(), Local(kernel.locals.len())).is_some() {
                return Err(format!("`{name}` is declared twice"));
            }
            kernel.locals.push(ty);
        }
        Ok(())
    }

    fn statement(&mut self) -> Result<Statement> {
        let mut result = None;
        if self.tokens.peek().starts_with('%') {
            let name = self.tokens.name('%')?;
            self.tokens.expect(":")?;
            result = Some((name, self.tokens.ty()?));
            self.tokens.expect("=")?;
        }
        let opcode = self.tokens.take("an instruction", |word| self.opcodes.get(word).copied())?;
        let line = self.line;
        match (self.instruction(opcode)?, result) {
            (Instruction::WithResult(op), Some((name, ty))) => {
                Ok(Statement::Let(self.define(name, ty)?, op))
            }
            (Instruction::WithoutResult(statement), None) => Ok(statement),
            (Instruction::WithResult(_), None) => {
                Err(format!("`{opcode}` needs a result, as in `%0: f32 = {opcode}`"))
            }
            (Instruction::WithoutResult(_), Some(_)) => {
                self.line = line;
                Err(format!("`{opcode}` has no result"))
            }
        }
    }

    fn instruction(&mut self, opcode: Opcode) -> Result<Instruction> {
        use Instruction::{WithResult, WithoutResult};
        let builtin = |builtin| WithResult(Op::Builtin(builtin));
        let hopper = |instruction| WithoutResult(Statement::Hopper(instruction));
        let pipeline = |instruction| WithoutResult(Statement::Pipeline(instruction));
        let dot_add = |dot, [a, b, sum]: [Value; 3]| WithResult(Op::DotAdd(dot, a, b, sum));
        Ok(match opcode {
            Opcode::Argument => builtin(Builtin::Argument(self.tokens.number()?)),
            Opcode::Size => builtin(Builtin::Size(self.tokens.number()?)),
            Opcode::Scratch => builtin(Builtin::Scratch),
            Opcode::FirstUnit => builtin(Builtin::FirstUnit),
            Opcode::EndUnit => builtin(Builtin::EndUnit),
            Opcode::BlockId => builtin(Builtin::Block),
            Opcode::ThreadId => builtin(Builtin::Thread),
            Opcode::Get => WithResult(Op::Get(self.local()?)),
            Opcode::Unary(op) => WithResult(Op::Unary(op, self.value()?)),
            Opcode::Binary(op) => WithResult(self.values().map(|[a, b]| Op::Binary(op, a, b))?),
            Opcode::MulAdd => WithResult(self.values().map(|[a, b, c]| Op::MulAdd(a, b, c))?),
            Opcode::DotAddBf16 => dot_add(Dot::Bf16Pairs, self.values()?),
            Opcode::DotAddI16 => dot_add(Dot::ShortPairs, self.values()?),
            Opcode::DotAddU8I8 => dot_add(Dot::ByteQuads, self.values()?),
            Opcode::DotAddU8I8Pairs => dot_add(Dot::BytePairs, self.values()?),
            Opcode::MaxNum => WithResult(self.values().map(|[a, b]| Op::MaxNum(a, b))?),
            Opcode::Permute => WithResult(self.values().map(|[a, b]| Op::Permute(a, b))?),
            Opcode::Exp2Approx => WithResult(Op::FastExp2(self.value()?)),
            Opcode::RcpApprox => WithResult(Op::FastReciprocal(self.value()?)),
            Opcode::OptimizationBarrier => WithResult(Op::OptimizationBarrier(self.value()?)),
            Opcode::Select => WithResult(self.values().map(|[c, a, b]| Op::Select(c, a, b))?),
            Opcode::Cast => WithResult(Op::Cast(self.value()?)),
            Opcode::Bitcast => WithResult(Op::Bitcast(self.value()?)),
            Opcode::Shuffle => WithResult(Op::Shuffle(self.value()?, self.after(",")?.numbers()?)),
            Opcode::Pack => WithResult(Op::Pack(self.separated(Self::value)?)),
            Opcode::Offset => {
                let [pointer, count] = self.values()?;
                WithResult(Op::Offset(pointer, count, self.after("*")?.tokens.number()?))
            }
            Opcode::Load => WithResult(Op::Load {
                access: self.access()?,
                constant: self.tokens.eat("invariant"),
            }),
            Opcode::LoadCluster => {
                WithResult(Op::LoadCluster(self.value()?, self.after("rank")?.tokens.number()?))
            }
            Opcode::ShuffleXor => {
                WithResult(Op::ShuffleXor(self.value()?, self.after(",")?.tokens.number()?))
            }
            Opcode::VoteAny => WithResult(Op::Collective(Collective::Any, self.value()?)),
            Opcode::ReduxMin => WithResult(Op::Collective(Collective::Min, self.value()?)),
            Opcode::ReduxMax => WithResult(Op::Collective(Collective::Max, self.value()?)),
            Opcode::LdMatrix => WithResult(Op::LoadFragments {
                row: self.value()?,
                transposed: self.tokens.eat("transposed"),
            }),
            Opcode::Mma => {
                WithResult(self.values().map(|[a, b, sum]| Op::MatrixMulAdd { a, b, sum })?)
            }
            Opcode::Set => WithoutResult(Statement::Set(self.local()?, self.after(",")?.value()?)),
            Opcode::Store => {
                let value = self.value()?;
                WithoutResult(Statement::Store(self.after("to")?.access()?, value))
            }
            Opcode::For => {
                let name = self.tokens.name('%')?;
                let (start, end) = (self.after("in")?.value()?, self.after("to")?.value()?);
                let counter = self.define(name, Type::INDEX)?;
                WithoutResult(Statement::For { counter, start, end, body: self.block()? })
            }
            Opcode::If => WithoutResult(Statement::If(self.value()?, self.block()?)),
            Opcode::Raise => {
                let [word, number] = self.values()?;
                WithoutResult(Statement::Raise { word, number })
            }
            Opcode::Prefetch => WithoutResult(Statement::Prefetch(self.value()?)),
            Opcode::Barrier => WithoutResult(Statement::Barrier),
            Opcode::CpAsync => {
                let [to, from, valid] = self.values()?;
                let evict_first = self.tokens.eat("evict_first");
                WithoutResult(Statement::CopyAsync { to, from, valid, evict_first })
            }
            Opcode::CpAsyncCommit => WithoutResult(Statement::CommitCopies),
            Opcode::CpAsyncWait => WithoutResult(Statement::WaitCopies(self.tokens.number()?)),
            Opcode::GridDependencyWait => {
                hopper(Hopper::GridDependencyWait { weights: self.after("weights")?.numbers()? })
            }
            Opcode::LaunchDependents => hopper(Hopper::LaunchDependents),
            Opcode::ClusterBarrier => hopper(Hopper::ClusterBarrier),
            Opcode::StoreCluster => {
                let value = self.value()?;
                hopper(Hopper::StoreCluster { pointer: self.after("to")?.value()?, value })
            }
            Opcode::FenceProxyAsync => hopper(Hopper::FenceProxyAsync),
            Opcode::Wgmma => hopper(Hopper::Wgmma(self.wgmma()?)),
            Opcode::WgmmaWait => hopper(Hopper::WgmmaWait {
                unfinished: self.tokens.number()?,
                sums: self.after(",")?.locals()?,
            }),
            Opcode::Role => {
                let name = self.tokens.name('%')?;
                let warps =
                    self.after("in")?.tokens.number()?..self.after("to")?.tokens.number()?;
                let warp = self.define(name, Type::INDEX)?;
                WithoutResult(Statement::Role { warp, warps, body: self.block()? })
            }
            Opcode::MbarrierInit => pipeline(Pipeline::Init {
                barrier: self.value()?,
                arrivals: self.after("arrivals")?.tokens.number()?,
            }),
            Opcode::MbarrierArrive => pipeline(Pipeline::Arrive {
                barrier: self.value()?,
                rank: self.tokens.eat(",").then(|| self.value()).transpose()?,
            }),
            Opcode::MbarrierExpect => pipeline(Pipeline::Expect {
                barrier: self.value()?,
                bytes: self.after("bytes")?.tokens.number()?,
            }),
            Opcode::MbarrierWait => {
                pipeline(self.values().map(|[barrier, parity]| Pipeline::Wait { barrier, parity })?)
            }
            Opcode::CopyTile => {
                let [to, barrier, coordinates @ ..] = self.values::<5>()?;
                let (map, is_multicast) =
                    (self.after("map")?.tokens.number()?, self.tokens.eat("multicast"));
                pipeline(Pipeline::CopyTile { map, to, barrier, coordinates, is_multicast })
            }
            Opcode::Line => WithoutResult(Statement::Line(self.tokens.number()?)),
        })
    }

    fn wgmma(&mut self) -> Result<TileProduct> {
        let (dtype, right) = (self.tokens.dtype()?, self.after("right")?.value()?);
        let transposed = self.tokens.eat("transposed");
        let right_type = self.tokens.eat("of").then(|| self.tokens.dtype()).transpose()?;
        let depth = if self.tokens.eat("depth") { self.tokens.number()? } else { TILE_DEPTH };
        let (overwrites, mut slabs) = (self.tokens.eat("overwrite"), Vec::new());
        while self.tokens.eat(",") {
            let left = match self.after("left")?.tokens.peek() {
                "[" => Left::Registers(self.bracketed(Self::value)?),
                _ => Left::Shared(self.value()?),
            };
            slabs.push(Slab { left, sums: self.after("into")?.locals()? });
        }
        let plain = ProductForm::new(dtype, depth);
        let right_type = right_type.unwrap_or(plain.right_type);
        let form = ProductForm { right_type, transposed, overwrites, ..plain };
        Ok(TileProduct { slabs, right, form })
    }

    fn access(&mut self) -> Result<Access> {
        let (pointer, alignment) = (self.value()?, self.after("align")?.tokens.number()?);
        let mask = self.tokens.eat("mask").then(|| self.value()).transpose()?;
        Ok(Access { pointer, alignment, mask })
    }

    /// A name that is defined again is the same value, so that the verifier can report it.
    fn define(&mut self, name: &'t str, ty: Type) -> Result<Value> {
        let Kernel { values, value_names, .. } = &mut self.kernel;
        let value = *value_names.entry(name).or_insert_with(|| {
            values.push(ValueInfo { ty, constant: None });
            Value(values.len() - 1)
        });
        match values[value.0].ty {
            first if first == ty => Ok(value),
            first => Err(format!("`{name}` is already defined as {first}")),
        }
    }

    fn value(&mut self) -> Result<Value> {
        if self.tokens.peek().starts_with('%') {
            let name = self.tokens.name('%')?;
            let value = self.kernel.value_names.get(name).copied();
            return value.ok_or_else(|| format!("`{name}` is not defined"));
        }
        let (constant, ty) = self.tokens.constant()?;
        self.kernel.values.push(ValueInfo { ty, constant: Some(constant) });
        Ok(Value(self.kernel.values.len() - 1))
    }

    fn values<const N: usize>(&mut self) -> Result<[Value; N]> {
        let values = self.separated(Self::value)?;
        let count = values.len();
        values.try_into().map_err(|_| format!("expected {N} operands, but found {count}"))
    }

    fn local(&mut self) -> Result<Local> {
        let name = self.tokens.name('$')?;
        self.find_local(name)
    }

    fn find_local(&self, name: &str) -> Result<Local> {
        let local = self.kernel.local_names.get(name).copied();
        local.ok_or_else(|| format!("`{name}` is not declared"))
    }

    /// The names that `$a` or `$0 to $7` stands for.
    fn local_range(&mut self) -> Result<Vec<String>> {
        let first = self.tokens.name('$')?;
        if !self.tokens.eat("to") {
            return Ok(vec![first.into()]);
        }
        let last = self.tokens.name('$')?;
        match [first, last].map(|name| name[1..].parse::<usize>()) {
            [Ok(first), Ok(last)] if first <= last => {
                Ok((first..=last).map(|number| format!("${number}")).collect())
            }
            _ => Err(format!("`{first} to {last}` is not a rising range of numbered locals")),
        }
    }

    fn locals(&mut self) -> Result<Vec<Local>> {
        let names = self.bracketed(Self::local_range)?.concat();
        names.iter().map(|name| self.find_local(name)).collect()
    }

    fn numbers(&mut self) -> Result<Vec<usize>> {
        self.bracketed(|parser| parser.tokens.number())
    }

    /// Skips `token`, which must come next.
    fn after(&mut self, token: &str) -> Result<&mut Self> {
        self.tokens.expect(token)?;
        Ok(self)
    }

    /// One item or more, with commas between them.
    fn separated<T>(&mut self, item: impl Fn(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        let mut items = vec![item(self)?];
        while self.tokens.eat(",") {
            items.push(item(self)?);
        }
        Ok(items)
    }

    fn bracketed<T>(&mut self, item: impl Fn(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        self.tokens.expect("[")?;
        let items = if self.tokens.peek() == "]" { Vec::new() } else { self.separated(item)? };
        self.tokens.expect("]")?;
        Ok(items)
    }
}
