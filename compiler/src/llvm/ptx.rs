//! Lowers the instructions that only a GPU has, mostly to inline PTX.

use inkwell::AddressSpace;
use inkwell::attributes::AttributeLoc;
use inkwell::types::{BasicMetadataTypeEnum, BasicType, BasicTypeEnum};
use inkwell::values::BasicValueEnum;
use kernym_format::DType;

use super::lowering::{Lowered, Lowering, enum_attribute};
use crate::kir::hopper::SWIZZLE_ALIGNMENT;
use crate::kir::{Builtin, CHUNK_BYTES, Collective, Type, Value};

const SHARED_MEMORY: &str = "shared_memory";

/// What the matrix instructions call a factor of `dtype`.
pub(super) fn factor_type(dtype: DType) -> &'static str {
    match dtype {
        DType::F32 => "tf32",
        DType::Bf16 => "bf16",
        DType::U8 => "u8",
        DType::I8 => "s8",
        DType::F8E4M3Fn => "e4m3",
        DType::F8E5M2 => "e5m2",
        _ => "f16",
    }
}

impl<'c> Lowering<'_, 'c> {
    pub fn gpu_builtin(&self, builtin: Builtin) -> Lowered<BasicValueEnum<'c>> {
        match builtin {
            Builtin::Argument(position) => Ok(self.entry.get_params()[position]),
            Builtin::Size(position) => {
                Ok(self.entry.get_params()[self.function.arguments + position])
            }
            Builtin::Block => self.intrinsic("llvm.nvvm.read.ptx.sreg.ctaid.x", &[], &[]),
            Builtin::Thread => self.intrinsic("llvm.nvvm.read.ptx.sreg.tid.x", &[], &[]),
            Builtin::Scratch => {
                let global = self.module.get_global(SHARED_MEMORY).unwrap_or_else(|| {
                    let bytes = self.context.i8_type().array_type(0);
                    let global =
                        self.module.add_global(bytes, Some(AddressSpace::from(3)), SHARED_MEMORY);
                    global.set_alignment(SWIZZLE_ALIGNMENT as u32);
                    global
                });
                Ok(global.as_pointer_value().into())
            }
            Builtin::FirstUnit | Builtin::EndUnit => unreachable!("a GPU has no {builtin:?}"),
        }
    }

    /// Emits an instruction that has no result. LLVM moves no memory access across it.
    pub fn instruction(
        &self,
        text: &str,
        constraints: &str,
        operands: &[BasicValueEnum<'c>],
    ) -> Lowered<()> {
        self.assembly(text, &format!("{constraints}~{{memory}}"), &[], operands).map(drop)
    }

    pub fn copy_async(&self, [to, from, valid]: [Value; 3], evict_first: bool) -> Lowered<()> {
        let length = self.select(self.get(valid), self.int32(CHUNK_BYTES), self.int32(0))?;
        let mut operands = [self.shared_address(to)?, self.get(from), length];
        if !evict_first {
            return self.instruction(
                "cp.async.cg.shared.global [$0], [$1], 16, $2;",
                "r,l,r,",
                &operands,
            );
        }
        // Given a cache hint, ptxas 13 emits an illegal instruction if it can move a part of the
        // destination into a uniform register. An XOR with a zero that it cannot see prevents that.
        let word = [self.context.i32_type().into()];
        let zero = self.assembly("mov.u32 $0, %nsmid; shr.u32 $0, $0, 16;", "=r", &word, &[])?[0];
        operands[0] =
            self.builder.build_xor(operands[0].into_int_value(), zero.into_int_value(), "")?.into();
        let text = "{ .reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy, 1.0; \
                    cp.async.cg.shared.global.L2::cache_hint [$0], [$1], 16, $2, policy; }";
        self.instruction(text, "r,l,r,", &operands)
    }

    /// Applies an instruction from `f32` to `f32` to each lane.
    pub fn each_lane(&self, instruction: &str, value: Value) -> Lowered<BasicValueEnum<'c>> {
        let mut results = Vec::new();
        for lane in self.unpack(self.get(value))? {
            results.extend(self.assembly(
                &format!("{instruction} $0, $1;"),
                "=f,f",
                &[lane.get_type()],
                &[lane],
            )?);
        }
        self.pack(&results)
    }

    /// Passes each lane through empty assembly that LLVM may not move.
    pub fn optimization_barrier(&self, value: Value) -> Lowered<BasicValueEnum<'c>> {
        let mut lanes = Vec::new();
        for lane in self.unpack(self.get(value))? {
            lanes.extend(self.assembly("", "=f,0,~{memory}", &[lane.get_type()], &[lane])?);
        }
        self.pack(&lanes)
    }

    pub fn collective(&self, collective: Collective, value: Value) -> Lowered<BasicValueEnum<'c>> {
        let (all, x) = (self.int32(u32::MAX as usize), self.get(value));
        match collective {
            Collective::Any => self.intrinsic("llvm.nvvm.vote.any.sync", &[], &[all, x]),
            Collective::Min => self.intrinsic("llvm.nvvm.redux.sync.min", &[], &[x, all]),
            Collective::Max => self.intrinsic("llvm.nvvm.redux.sync.max", &[], &[x, all]),
        }
    }

    /// `shfl.sync` moves 32 bits, so a narrower value is extended and a wider one is split.
    pub fn shuffle_xor(&self, value: Value, mask: usize) -> Lowered<BasicValueEnum<'c>> {
        let (x, word) = (self.get(value), self.context.i32_type());
        let narrow = x.is_int_value() && x.into_int_value().get_type().get_bit_width() < 32;
        let wide = if narrow {
            self.builder.build_int_z_extend(x.into_int_value(), word, "")?.into()
        } else {
            x
        };
        let [all, last] = [u32::MAX as usize, 31].map(|number| self.int32(number));
        let move_word = |word| {
            self.intrinsic(
                "llvm.nvvm.shfl.sync.bfly.i32",
                &[],
                &[all, word, self.int32(mask), last],
            )
        };
        let words = self.words(wide, self.function.ty(value).dtype().size().div_ceil(4))?;
        let moved = self.pack(&words.into_iter().map(move_word).collect::<Lowered<Vec<_>>>()?)?;
        if narrow {
            return Ok(self
                .builder
                .build_int_truncate(moved.into_int_value(), x.get_type().into_int_type(), "")?
                .into());
        }
        self.builder.build_bit_cast(moved, x.get_type(), "")
    }

    pub fn ldmatrix(&self, row: Value, transposed: bool, ty: Type) -> Lowered<BasicValueEnum<'c>> {
        let layout = if transposed { ".trans" } else { "" };
        let text =
            format!("ldmatrix.sync.aligned.m8n8.x4{layout}.shared.b16 {{$0, $1, $2, $3}}, [$4];");
        let results = [self.context.i32_type().into(); 4];
        let words = self.assembly(
            &text,
            "=r,=r,=r,=r,r,~{memory}",
            &results,
            &[self.shared_address(row)?],
        )?;
        self.builder.build_bit_cast(self.pack(&words)?, self.ty(ty), "")
    }

    pub fn mma(&self, a: Value, b: Value, sum: Value) -> Lowered<BasicValueEnum<'c>> {
        let [left, right, sums] = [a, b, sum].map(|value| self.function.ty(value).dtype());
        let ([kind, other], depth) =
            ([left, right].map(factor_type), 2 * CHUNK_BYTES / left.size());
        let (total, constraints) = match sums {
            DType::F32 => ("f32", "=f,=f,=f,=f,r,r,r,r,r,r,f,f,f,f"),
            _ => ("s32", "=r,=r,=r,=r,r,r,r,r,r,r,r,r,r,r"),
        };
        let text = format!(
            "mma.sync.aligned.m16n8k{depth}.row.col.{total}.{kind}.{other}.{total} \
             {{$0, $1, $2, $3}}, {{$4, $5, $6, $7}}, {{$8, $9}}, {{$10, $11, $12, $13}};"
        );
        // Tensor cores truncate `f32` to `tf32`, which would bias every product towards zero.
        let factor = |value| match kind {
            "tf32" => self.each_lane("cvt.rna.tf32.f32", value),
            _ => Ok(self.get(value)),
        };
        let operands =
            [self.words(factor(a)?, 4)?, self.words(factor(b)?, 2)?, self.unpack(self.get(sum))?];
        let results = [self.ty(Type::data(sums, 1)); 4];
        self.pack(&self.assembly(&text, constraints, &results, &operands.concat())?)
    }

    /// Splits a value into `count` 32-bit registers.
    pub fn words(
        &self,
        value: BasicValueEnum<'c>,
        count: usize,
    ) -> Lowered<Vec<BasicValueEnum<'c>>> {
        self.unpack(self.builder.build_bit_cast(
            value,
            self.ty(Type::data(DType::U32, count)),
            "",
        )?)
    }

    pub fn shared_address(&self, pointer: Value) -> Lowered<BasicValueEnum<'c>> {
        let pointer = self.get(pointer).into_pointer_value();
        Ok(self.builder.build_ptr_to_int(pointer, self.context.i32_type(), "")?.into())
    }

    /// Emits inline PTX, and returns its results.
    pub fn assembly(
        &self,
        text: &str,
        constraints: &str,
        results: &[BasicTypeEnum<'c>],
        operands: &[BasicValueEnum<'c>],
    ) -> Lowered<Vec<BasicValueEnum<'c>>> {
        let types: Vec<BasicMetadataTypeEnum> =
            operands.iter().map(|x| x.get_type().into()).collect();
        let ty = match results {
            [] => self.context.void_type().fn_type(&types, false),
            [only] => only.fn_type(&types, false),
            _ => self.context.struct_type(results, false).fn_type(&types, false),
        };
        // LLVM must not move an instruction that synchronises a warp or accesses memory.
        let has_side_effects = text.contains(".sync") || constraints.contains("memory");
        let code = self.context.create_inline_asm(
            ty,
            text.into(),
            constraints.into(),
            has_side_effects,
            false,
            None,
            false,
        );
        let operands: Vec<_> = operands.iter().map(|&operand| operand.into()).collect();
        let call = self.builder.build_indirect_call(ty, code, &operands, "")?;
        let attributes = if has_side_effects {
            &["convergent"][..]
        } else {
            &["memory", "willreturn", "nounwind"]
        };
        attributes.iter().for_each(|name| {
            call.add_attribute(AttributeLoc::Function, enum_attribute(self.context, name, 0))
        });
        match call.try_as_basic_value().basic() {
            Some(BasicValueEnum::StructValue(all)) => (0..results.len() as u32)
                .map(|n| self.builder.build_extract_value(all, n, ""))
                .collect(),
            result => Ok(result.into_iter().collect()),
        }
    }
}
