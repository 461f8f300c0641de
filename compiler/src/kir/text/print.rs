//! Prints kernel IR.

use std::fmt::{self, Display, Formatter};

use kernym_format::DType;
use kernym_format::manifest::{Extent, Launch, TensorMap};

use crate::dsl::Scalar;
use crate::kir::hopper::{Hopper, Left, ProductForm, Slab, TILE_DEPTH, TileProduct};
use crate::kir::pipeline::Pipeline;
use crate::kir::{
    Access, Builtin, Directives, Element, Function, Local, Op, Space, Statement, Type, Value,
};

impl Display for Type {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self.element {
            Element::Data(dtype) => write!(f, "{dtype}")?,
            Element::Index => f.write_str("index")?,
            Element::Pointer(Space::Global) => f.write_str("ptr")?,
            Element::Pointer(Space::Shared) => f.write_str("shared_ptr")?,
        }
        if self.lanes == 1 { Ok(()) } else { write!(f, "x{}", self.lanes) }
    }
}

impl Display for Function {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let printer = Printer::new(self);
        writeln!(f, "{} {{", printer.header())?;
        for TensorMap { argument, rows, columns, pitch, box_rows, rows_per_thread } in
            &self.tensor_maps
        {
            let [rows, columns, pitch] = [rows, columns, pitch].map(|extent| match extent {
                Extent::Fixed(number) => number.to_string(),
                Extent::Size(position) => format!("size {position}"),
            });
            let shape = format!("rows={rows} columns={columns} pitch={pitch}");
            write!(f, "  tensor_map argument={argument} {shape} box_rows={box_rows}")?;
            rows_per_thread.map_or(Ok(()), |count| write!(f, " rows_per_thread={count}"))?;
            writeln!(f)?;
        }
        let mut first = 0;
        for same_type in self.locals.chunk_by(|a, b| a == b) {
            let last = first + same_type.len() - 1;
            writeln!(f, "  local {}: {}", local_range(Local(first), Local(last)), same_type[0])?;
            first = last + 1;
        }
        printer.write_block(f, &self.body, "  ")?;
        f.write_str("}")
    }
}

pub(crate) struct Printer<'f> {
    function: &'f Function,
    /// The number that each value is printed with. Values are numbered in the order of their
    /// definitions, so the text does not depend on how many constants the builder made.
    numbers: Vec<Option<usize>>,
}

impl<'f> Printer<'f> {
    pub fn new(function: &'f Function) -> Self {
        let mut numbers = vec![None; function.values.len()];
        for (number, value) in function.statements().filter_map(Statement::result).enumerate() {
            numbers[value.0].get_or_insert(number);
        }
        Self { function, numbers }
    }

    pub fn header(&self) -> String {
        let Function { arguments, sizes, launch, directives, .. } = self.function;
        let arguments =
            sizes.iter().fold(arguments.to_string(), |text, size| format!("{text} size={size}"));
        let Directives { cluster, resident, no_unroll, merges } = *directives;
        let mut text = match launch {
            Launch::Cpu { units, scratch_bytes } => {
                format!(
                    "kernel cpu arguments={arguments} units={units} scratch_bytes={scratch_bytes}"
                )
            }
            Launch::Cuda { blocks, threads, shared_bytes } => format!(
                "kernel cuda arguments={arguments} blocks={blocks} threads={threads} \
                 shared_bytes={shared_bytes}"
            ),
        };
        text.extend(cluster.map(|size| format!(" cluster={size}")));
        text.extend(resident.map(|blocks| format!(" min_blocks={blocks}")));
        text + flag(no_unroll, " nounroll") + flag(merges, " merges")
    }

    /// One statement, without its nested block.
    pub fn statement(&self, statement: &Statement) -> String {
        let (result, operands) = match statement {
            Statement::Let(value, op) => {
                let ty = self.function.ty(*value);
                (format!("{}: {ty} = ", self.value(*value)), self.op_operands(op))
            }
            _ => (String::new(), self.statement_operands(statement)),
        };
        format!("{result}{}{}{operands}", statement.opcode(), flag(!operands.is_empty(), " "))
    }

    fn write_block(&self, f: &mut Formatter<'_>, block: &[Statement], indent: &str) -> fmt::Result {
        for statement in block {
            write!(f, "{indent}{}", self.statement(statement))?;
            if let Some(body) = statement.body() {
                writeln!(f, " {{")?;
                self.write_block(f, body, &format!("{indent}  "))?;
                write!(f, "{indent}}}")?;
            }
            writeln!(f)?;
        }
        Ok(())
    }

    fn op_operands(&self, op: &Op) -> String {
        let values = self.values(&op.operands());
        match op {
            Op::Builtin(Builtin::Argument(position) | Builtin::Size(position)) => {
                position.to_string()
            }
            Op::Get(local) => format!("${}", local.0),
            Op::Shuffle(_, lanes) => format!("{values}, {lanes:?}"),
            Op::Offset(.., size) => format!("{values} * {size}"),
            Op::Load { access, constant } => self.access(access) + flag(*constant, " invariant"),
            Op::LoadCluster(_, rank) => format!("{values} rank {rank}"),
            Op::ShuffleXor(_, mask) => format!("{values}, {mask}"),
            Op::LoadFragments { transposed, .. } => values + flag(*transposed, " transposed"),
            Op::Builtin(_)
            | Op::Unary(..)
            | Op::Binary(..)
            | Op::MulAdd(..)
            | Op::DotAdd(..)
            | Op::MaxNum(..)
            | Op::Permute(..)
            | Op::FastExp2(_)
            | Op::FastReciprocal(_)
            | Op::OptimizationBarrier(_)
            | Op::Collective(..)
            | Op::Select(..)
            | Op::Cast(_)
            | Op::Bitcast(_)
            | Op::Pack(_)
            | Op::MatrixMulAdd { .. } => values,
        }
    }

    fn statement_operands(&self, statement: &Statement) -> String {
        match statement {
            Statement::Let(_, op) => self.op_operands(op),
            Statement::Set(local, value) => format!("${}, {}", local.0, self.value(*value)),
            Statement::Store(access, value) => {
                format!("{} to {}", self.value(*value), self.access(access))
            }
            Statement::For { counter, start, end, .. } => {
                let [counter, start, end] = [counter, start, end].map(|value| self.value(*value));
                format!("{counter} in {start} to {end}")
            }
            Statement::CopyAsync { evict_first, .. } => {
                self.values(&statement.operands()) + flag(*evict_first, " evict_first")
            }
            Statement::Role { warp, warps, .. } => {
                format!("{} in {} to {}", self.value(*warp), warps.start, warps.end)
            }
            Statement::Pipeline(instruction) => {
                let values = self.values(&instruction.operands());
                match *instruction {
                    Pipeline::Init { arrivals, .. } => format!("{values} arrivals {arrivals}"),
                    Pipeline::Expect { bytes, .. } => format!("{values} bytes {bytes}"),
                    Pipeline::CopyTile { map, is_multicast, .. } => {
                        format!("{values} map {map}{}", flag(is_multicast, " multicast"))
                    }
                    Pipeline::Arrive { .. } | Pipeline::Wait { .. } => values,
                }
            }
            Statement::WaitCopies(groups) => groups.to_string(),
            Statement::Line(line) => line.to_string(),
            Statement::Hopper(Hopper::GridDependencyWait { weights }) => {
                format!("weights {weights:?}")
            }
            Statement::Hopper(Hopper::StoreCluster { pointer, value }) => {
                format!("{} to {}", self.value(*value), self.value(*pointer))
            }
            Statement::Hopper(Hopper::Wgmma(product)) => self.wgmma_operands(product),
            Statement::Hopper(Hopper::WgmmaWait { unfinished, sums }) => {
                format!("{unfinished}, {}", local_list(sums))
            }
            Statement::If(..)
            | Statement::Raise { .. }
            | Statement::Prefetch(_)
            | Statement::Barrier
            | Statement::CommitCopies
            | Statement::Hopper(
                Hopper::LaunchDependents | Hopper::ClusterBarrier | Hopper::FenceProxyAsync,
            ) => self.values(&statement.operands()),
        }
    }

    fn wgmma_operands(&self, product: &TileProduct) -> String {
        let TileProduct {
            slabs,
            right,
            form: ProductForm { dtype, right_type, depth, transposed, overwrites },
        } = product;
        let mut text =
            format!("{dtype} right {}{}", self.value(*right), flag(*transposed, " transposed"));
        if *right_type != crate::kir::matrix_types(*dtype)[0] {
            text += &format!(" of {right_type}");
        }
        if *depth != TILE_DEPTH {
            text += &format!(" depth {depth}");
        }
        text += flag(*overwrites, " overwrite");
        for Slab { left, sums } in slabs {
            let left = match left {
                Left::Shared(tile) => self.value(*tile),
                Left::Registers(fragments) => format!("[{}]", self.values(fragments)),
            };
            text += &format!(", left {left} into {}", local_list(sums));
        }
        text
    }

    fn access(&self, &Access { pointer, alignment, mask }: &Access) -> String {
        let mask = mask.map_or(String::new(), |mask| format!(" mask {}", self.value(mask)));
        format!("{} align {alignment}{mask}", self.value(pointer))
    }

    fn values(&self, values: &[Value]) -> String {
        values.iter().map(|&value| self.value(value)).collect::<Vec<_>>().join(", ")
    }

    fn value(&self, value: Value) -> String {
        let ty = self.function.ty(value);
        match (self.function.values[value.0].constant, self.numbers[value.0]) {
            (Some(Scalar::Int(number)), _) if ty == Type::INDEX => number.to_string(),
            (Some(Scalar::Int(number)), _) => format!("{number}:{ty}"),
            (Some(Scalar::Float(number)), _) => format!("{}:{ty}", float(number, ty.dtype())),
            (None, Some(number)) => format!("%{number}"),
            (None, None) => format!("%undefined{}", value.0),
        }
    }
}

/// The shortest text that reads back to the same bits. The parser reads decimals as `f32` unless
/// the type is `f64`.
fn float(number: f64, dtype: DType) -> String {
    let is_exact = match dtype {
        _ if number.is_nan() => number.to_bits() == f64::NAN.to_bits(),
        DType::F64 => true,
        _ => f64::from(number as f32) == number,
    };
    match dtype {
        _ if !is_exact => format!("{:#018x}", number.to_bits()),
        DType::F64 => format!("{number:?}"),
        _ => format!("{:?}", number as f32),
    }
}

fn local_list(locals: &[Local]) -> String {
    let ranges = locals.chunk_by(|a, b| a.0 + 1 == b.0);
    let ranges = ranges.map(|range| local_range(range[0], range[range.len() - 1]));
    format!("[{}]", ranges.collect::<Vec<_>>().join(", "))
}

fn local_range(first: Local, last: Local) -> String {
    if first == last { format!("${}", first.0) } else { format!("${} to ${}", first.0, last.0) }
}

fn flag(is_set: bool, text: &str) -> &str {
    if is_set { text } else { "" }
}
