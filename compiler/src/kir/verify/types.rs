//! The rule for each instruction's operands and result: their types, lanes and memory spaces, and
//! the range of its immediate numbers.

use std::collections::HashSet;

use kernym_format::DType;
use kernym_format::manifest::Launch;

use super::check::{Check, require};
use crate::device::Features;
use crate::dsl::{BinaryOp, Scalar, UnaryOp};
use crate::kir::hopper::{Hopper, INSTRUCTION_DEPTH, Left, ProductForm, TileProduct, WARPGROUP};
use crate::kir::pipeline::Pipeline;
use crate::kir::{
    Access, Builtin, Collective, Dot, Element, Function, Local, Op, Opcode, Space, Statement, Type,
    Value, ValueInfo, WARP, matrix_types,
};

const GLOBAL: Type = Type { element: Element::Pointer(Space::Global), lanes: 1 };
const SHARED: Type = Type { element: Element::Pointer(Space::Shared), lanes: 1 };
const MAX_WGMMA_COLUMNS: usize = 256;

pub(super) fn check(function: &Function, statement: &Statement, operands: &[Value]) -> Check {
    for value in operands.iter().copied().chain(statement.result()) {
        check_value(&function.values[value.0])?;
    }
    Rules(function).statement(statement)
}

fn check_value(&ValueInfo { ty, constant }: &ValueInfo) -> Check {
    require!(ty.lanes > 0 && (ty.lanes == 1 || !is_pointer(ty)), "there is no type {ty}");
    if let Some(constant) = constant {
        require!(!is_pointer(ty), "a pointer cannot be a constant");
        let is_float = matches!(constant, Scalar::Float(_));
        require!(is_float == ty.dtype().is_float(), "{constant} is not a constant of type {ty}");
    }
    Ok(())
}

fn is_pointer(ty: Type) -> bool {
    matches!(ty.element, Element::Pointer(_))
}

fn is_half(dtype: DType) -> bool {
    matches!(dtype, DType::F16 | DType::Bf16)
}

/// The size in bytes of a lane, if it is the same in registers and in memory on every target.
fn lane_size(ty: Type) -> Option<usize> {
    match ty.element {
        Element::Data(DType::Bool) | Element::Index | Element::Pointer(_) => None,
        Element::Data(dtype) => Some(dtype.size()),
    }
}

fn same(what: &str, found: Type, expected: Type) -> Check {
    require!(found == expected, "{what} is {found}, but must be {expected}");
    Ok(())
}

struct Rules<'f>(&'f Function);

impl Rules<'_> {
    fn statement(&self, statement: &Statement) -> Check {
        let boolean = Type::data(DType::Bool, 1);
        match statement {
            Statement::Let(result, op) => {
                let ty = self.0.ty(*result);
                same("the result", ty, self.result_type(op, ty)?)
            }
            Statement::Set(local, value) => self.is("the value", *value, self.0.locals[local.0]),
            Statement::Store(access, value) => self.access(access, self.0.ty(*value)),
            Statement::For { counter, start, end, .. } => {
                self.is("the counter", *counter, Type::INDEX)?;
                self.is("the start", *start, Type::INDEX)?;
                self.is("the end", *end, Type::INDEX)
            }
            Statement::If(condition, _) => self.is("the condition", *condition, boolean),
            Statement::Raise { word, number } => {
                self.is("the address", *word, GLOBAL)?;
                self.is("the fault", *number, Type::data(DType::U32, 1))
            }
            Statement::Role { warps, .. } => {
                self.whole_groups(WARP)?;
                let has_them = matches!(self.0.launch, Launch::Cuda { threads, .. } if warps.end * WARP <= threads as usize);
                require!(has_them && !warps.is_empty(), "the block has no such warps");
                Ok(())
            }
            Statement::Pipeline(instruction) => self.pipeline(instruction),
            Statement::Prefetch(pointer) => self.is("the address", *pointer, GLOBAL),
            Statement::CopyAsync { to, from, valid, .. } => {
                self.is("the destination", *to, SHARED)?;
                self.is("the source", *from, GLOBAL)?;
                self.is("the condition", *valid, boolean)
            }
            Statement::Hopper(Hopper::GridDependencyWait { weights }) => {
                weights.iter().try_for_each(|&position| self.argument(position))
            }
            Statement::Hopper(Hopper::StoreCluster { pointer, value }) => {
                self.is("the address", *pointer, SHARED)?;
                self.is("the value", *value, Type::data(DType::F32, 1))
            }
            Statement::Hopper(Hopper::Wgmma(product)) => self.wgmma(product),
            Statement::Hopper(Hopper::WgmmaWait { sums, .. }) => {
                let are_integers =
                    sums.first().is_some_and(|sum| self.0.locals[sum.0].dtype() == DType::I32);
                self.accumulators(sums.iter(), if are_integers { DType::I32 } else { DType::F32 })
            }
            // These have no operands, and any number is valid for those that take one.
            Statement::Barrier
            | Statement::CommitCopies
            | Statement::WaitCopies(_)
            | Statement::Hopper(
                Hopper::LaunchDependents | Hopper::ClusterBarrier | Hopper::FenceProxyAsync,
            )
            | Statement::Line(_) => Ok(()),
        }
    }

    /// Checks the operands, and returns the type that the result must have. Where the operands do
    /// not decide that, as in a cast, it is taken from the `declared` type.
    fn result_type(&self, op: &Op, declared: Type) -> Result<Type, String> {
        let ty = |value: &Value| self.0.ty(*value);
        Ok(match op {
            Op::Builtin(builtin) => self.builtin(*builtin)?,
            Op::Get(local) => self.0.locals[local.0],
            Op::Unary(op, a) => unary(*op, ty(a))?,
            Op::Binary(op, a, b) => self.binary(*op, *a, *b)?,
            Op::MulAdd(a, b, c) => {
                let is_float = ty(a).dtype().is_float() && !ty(a).dtype().is_narrow();
                require!(is_float, "`mul_add` does not take {}", ty(a));
                self.is("the second factor", *b, ty(a))?;
                self.is("the addend", *c, ty(a))?;
                ty(a)
            }
            Op::DotAdd(dot, a, b, sum) => self.dot_add(*dot, [*a, *b], *sum)?,
            Op::Permute(value, lanes) => {
                self.is("the vector", *value, Type::data(DType::F32, ty(value).lanes))?;
                self.is("the lanes", *lanes, Type::data(DType::U32, ty(value).lanes))?;
                ty(value)
            }
            Op::MaxNum(a, b) => {
                self.is("the first operand", *a, Type::data(DType::F32, ty(a).lanes))?;
                self.is("the second operand", *b, ty(a))?;
                ty(a)
            }
            Op::FastExp2(a) | Op::FastReciprocal(a) | Op::OptimizationBarrier(a) => {
                self.is("the operand", *a, Type::data(DType::F32, ty(a).lanes))?;
                ty(a)
            }
            Op::Select(condition, a, b) => {
                self.is("the condition", *condition, Type::data(DType::Bool, ty(a).lanes))?;
                self.is("the second choice", *b, ty(a))?;
                ty(a)
            }
            Op::Cast(a) => {
                let (from, to) = (ty(a), declared);
                let same_size_floats = from.dtype().is_float()
                    && to.dtype().is_float()
                    && lane_size(from) == lane_size(to);
                let is_narrow = from.dtype().is_narrow() || to.dtype().is_narrow();
                require!(
                    !is_pointer(from) && !is_pointer(to) && !same_size_floats && !is_narrow,
                    "there is no cast from {from} to {to}"
                );
                Type { lanes: from.lanes, ..to }
            }
            Op::Bitcast(a) => {
                let (from, to) = (ty(a), declared);
                let bytes = lane_size(from).map(|size| size * from.lanes);
                match bytes.zip(lane_size(to)) {
                    Some((bytes, size)) if bytes.is_multiple_of(size) => {
                        Type { lanes: bytes / size, ..to }
                    }
                    _ => return Err(format!("there is no bitcast from {from} to {to}")),
                }
            }
            Op::Shuffle(a, lanes) => {
                require!(!is_pointer(ty(a)), "a pointer has no lanes");
                for lane in lanes {
                    require!(*lane < ty(a).lanes, "{} has no lane {lane}", ty(a));
                }
                Type { lanes: lanes.len(), ..ty(a) }
            }
            Op::Pack(lanes) => {
                let scalar = Type { lanes: 1, ..declared };
                lanes.iter().try_for_each(|lane| self.is("a lane", *lane, scalar))?;
                Type { lanes: lanes.len(), ..declared }
            }
            Op::Offset(pointer, count, size) => {
                self.pointer(*pointer)?;
                self.is("the count", *count, Type::INDEX)?;
                require!(*size > 0, "an element has at least one byte");
                ty(pointer)
            }
            Op::Load { access, constant } => {
                self.access(access, declared)?;
                let is_shared = ty(&access.pointer) == SHARED;
                require!(!(*constant && is_shared), "shared memory is never invariant");
                declared
            }
            Op::LoadCluster(pointer, rank) => {
                self.is("the address", *pointer, SHARED)?;
                let blocks = self.0.directives.cluster.unwrap_or(1);
                require!(*rank < blocks, "a cluster of {blocks} has no block of rank {rank}");
                require!(lane_size(declared) == Some(4), "{declared} does not have 32-bit lanes");
                Type { lanes: 4, ..declared }
            }
            Op::ShuffleXor(a, mask) => {
                self.whole_groups(WARP)?;
                let is_data = matches!(ty(a).element, Element::Data(dtype) if !is_half(dtype));
                require!(is_data && ty(a).lanes == 1, "`shuffle_xor` does not take {}", ty(a));
                require!(*mask < WARP, "the mask {mask} reaches outside the warp");
                ty(a)
            }
            Op::Collective(collective, a) => {
                self.whole_groups(WARP)?;
                let dtype = if *collective == Collective::Any { DType::Bool } else { DType::I32 };
                self.is("the operand", *a, Type::data(dtype, 1))?;
                ty(a)
            }
            Op::LoadFragments { row, .. } => {
                self.whole_groups(WARP)?;
                self.is("the address", *row, SHARED)?;
                require!(lane_size(declared) == Some(2), "{declared} does not have 16-bit lanes");
                Type { lanes: 8, ..declared }
            }
            Op::MatrixMulAdd { a, b, sum } => {
                self.whole_groups(WARP)?;
                let dtype = ty(a).dtype();
                require!(Features::mma(dtype).is_some(), "`mma` does not take {}", ty(a));
                let [right, sums] = matrix_types(dtype);
                // A thread holds four 32-bit registers of the left factor, and two of the right.
                let registers =
                    |dtype: DType, count: usize| Type::data(dtype, count * 4 / dtype.size());
                self.is("the left factor", *a, registers(dtype, 4))?;
                self.is("the right factor", *b, registers(right, 2))?;
                self.is("the accumulator", *sum, Type::data(sums, 4))?;
                ty(sum)
            }
        })
    }

    fn builtin(&self, builtin: Builtin) -> Result<Type, String> {
        Ok(match (builtin, self.0.launch) {
            (Builtin::Argument(position), _) => self.argument(position).map(|()| GLOBAL)?,
            (Builtin::Size(position), _) if position < self.0.sizes.len() => Type::INDEX,
            (Builtin::Size(position), _) => return Err(format!("there is no size {position}")),
            (Builtin::Scratch, Launch::Cpu { .. }) => GLOBAL,
            (Builtin::Scratch, Launch::Cuda { .. }) => SHARED,
            (Builtin::FirstUnit | Builtin::EndUnit | Builtin::Block | Builtin::Thread, _) => {
                Type::INDEX
            }
        })
    }

    fn binary(&self, op: BinaryOp, a: Value, b: Value) -> Result<Type, String> {
        let (ty, dtype) = (self.0.ty(a), self.0.ty(a).dtype());
        require!(Opcode::BINARY.contains(&op), "`{op}` is not an instruction");
        let is_float_remainder = op == BinaryOp::Rem && dtype.is_float();
        require!(
            op.accepts(dtype) && !is_pointer(ty) && !is_float_remainder,
            "`{op}` does not take {ty}"
        );
        self.is("the right operand", b, ty)?;
        if let Some(Scalar::Int(right)) = self.0.values[b.0].constant {
            let divides = matches!(op, BinaryOp::Div | BinaryOp::Rem);
            require!(!divides || right != 0, "the divisor is zero");
            let shifts = matches!(op, BinaryOp::Shl | BinaryOp::Shr);
            let width = 8 * dtype.size() as i64;
            require!(!shifts || (0..width).contains(&right), "{ty} cannot be shifted by {right}");
        }
        Ok(if op.compares() { Type::data(DType::Bool, ty.lanes) } else { ty })
    }

    fn dot_add(&self, dot: Dot, factors: [Value; 2], sum: Value) -> Result<Type, String> {
        let lanes = self.0.ty(sum).lanes;
        let widths: &[usize] = match dot {
            Dot::ShortPairs => &[4, 8, 16],
            Dot::BytePairs => &[8, 16],
            Dot::Bf16Pairs | Dot::ByteQuads => &[16],
        };
        require!(widths.contains(&lanes), "there is no such dot product on {lanes} lanes");
        for factor in factors {
            self.is("a factor", factor, Type::data(DType::U32, lanes))?;
        }
        self.is("the accumulator", sum, Type::data(dot.types()[2], lanes))?;
        Ok(self.0.ty(sum))
    }

    fn pipeline(&self, instruction: &Pipeline) -> Check {
        let mut addresses = 1;
        if let Pipeline::CopyTile { map, is_multicast, .. } = *instruction {
            require!(map < self.0.tensor_maps.len(), "there is no tensor map {map}");
            require!(
                !is_multicast || self.0.directives.cluster.is_some(),
                "a multicast needs a cluster"
            );
            addresses = 2;
        }
        instruction.operands().into_iter().enumerate().try_for_each(|(position, operand)| {
            match position < addresses {
                true => self.is("an address", operand, SHARED),
                false => self.is("a number", operand, Type::INDEX),
            }
        })
    }

    fn wgmma(&self, product: &TileProduct) -> Check {
        let TileProduct {
            slabs,
            right,
            form: ProductForm { dtype, right_type, depth, transposed, .. },
        } = product;
        // The interpreter checks that a role is made of whole warpgroups.
        if !self.0.statements().any(|it| matches!(it, Statement::Role { .. })) {
            self.whole_groups(WARPGROUP)?;
        }
        require!(Features::wgmma(*dtype).is_some(), "`wgmma` does not take {dtype}");
        require!(
            *right_type == matrix_types(*dtype)[0]
                || [dtype, right_type]
                    .iter()
                    .all(|it| Features::wgmma(**it) == Some(Features::WGMMA_F8)),
            "`wgmma` does not multiply {dtype} by {right_type}"
        );
        let step = INSTRUCTION_DEPTH * size_of::<u16>() / dtype.size();
        require!(
            *depth > 0 && depth.is_multiple_of(step),
            "the depth must be a multiple of {step}"
        );
        require!(is_half(*dtype) || !transposed, "a factor of bytes cannot be transposed");
        self.is("the right factor", *right, SHARED)?;
        require!(!slabs.is_empty(), "there is no left factor");
        for slab in slabs {
            match &slab.left {
                Left::Shared(tile) => self.is("a left factor", *tile, SHARED)?,
                Left::Registers(fragments) => {
                    require!(is_half(*dtype), "a factor of bytes must be in shared memory");
                    let count = depth / INSTRUCTION_DEPTH;
                    require!(
                        fragments.len() == count,
                        "a depth of {depth} takes {count} fragments"
                    );
                    fragments
                        .iter()
                        .try_for_each(|it| self.is("a fragment", *it, Type::data(*dtype, 8)))?;
                }
            }
            let columns = slab.columns();
            require!(
                columns.is_multiple_of(8) && (8..=MAX_WGMMA_COLUMNS).contains(&columns),
                "the accumulators make {columns} columns, not a multiple of 8 up to {MAX_WGMMA_COLUMNS}"
            );
            require!(
                dtype.is_float() || columns.is_multiple_of(16),
                "a product of bytes needs a multiple of 16 columns"
            );
            require!(columns == slabs[0].columns(), "the left factors differ in their columns");
        }
        self.accumulators(slabs.iter().flat_map(|slab| &slab.sums), matrix_types(*dtype)[1])
    }

    fn accumulators<'a>(&self, locals: impl Iterator<Item = &'a Local>, dtype: DType) -> Check {
        let mut seen = HashSet::new();
        for local in locals {
            same("an accumulator", self.0.locals[local.0], Type::data(dtype, 1))?;
            require!(seen.insert(local.0), "an accumulator is listed twice");
        }
        Ok(())
    }

    fn access(&self, &Access { pointer, alignment, mask }: &Access, ty: Type) -> Check {
        self.pointer(pointer)?;
        require!(lane_size(ty).is_some(), "{ty} cannot be in memory");
        require!(alignment.is_power_of_two(), "the alignment {alignment} is not a power of two");
        let Some(mask) = mask else { return Ok(()) };
        require!(ty.lanes > 1, "only a vector can be masked");
        self.is("the mask", mask, Type::data(DType::Bool, ty.lanes))
    }

    fn pointer(&self, value: Value) -> Check {
        let ty = self.0.ty(value);
        require!(is_pointer(ty), "the address is {ty}, but must be a pointer");
        Ok(())
    }

    fn argument(&self, position: usize) -> Check {
        let count = self.0.arguments;
        require!(position < count, "there is no argument {position} among {count}");
        Ok(())
    }

    /// For an instruction that `size` threads execute together.
    fn whole_groups(&self, size: usize) -> Check {
        if let Launch::Cuda { threads, .. } = self.0.launch {
            require!(
                (threads as usize).is_multiple_of(size),
                "this needs a multiple of {size} threads, but a block has {threads}"
            );
        }
        Ok(())
    }

    fn is(&self, what: &str, value: Value, expected: Type) -> Check {
        same(what, self.0.ty(value), expected)
    }
}

fn unary(op: UnaryOp, ty: Type) -> Result<Type, String> {
    require!(Opcode::UNARY.contains(&op), "`{op}` is not an instruction");
    require!(op.accepts(ty.dtype()) && !is_pointer(ty), "`{op}` does not take {ty}");
    Ok(ty)
}
