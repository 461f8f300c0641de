//! Lowers the operations that need special handling on x86-64.

use inkwell::FloatPredicate;
use inkwell::intrinsics::Intrinsic;
use inkwell::values::{BasicValueEnum, InstructionOpcode};
use kernym_format::DType;

use super::lowering::{Lowered, Lowering};
use crate::dsl::Scalar;
use crate::kir::{Dot, Type, Value};

impl<'c> Lowering<'_, 'c> {
    pub fn dot_add(&self, dot: Dot, [a, b, sum]: [Value; 3]) -> Lowered<BasicValueEnum<'c>> {
        let pairs = match (dot, self.function.ty(sum).lanes) {
            (Dot::Bf16Pairs, _) => {
                return self.x86_intrinsic("avx512bf16.dpbf16ps.512", &[sum, a, b]);
            }
            (Dot::ByteQuads, _) => return self.x86_intrinsic("avx512.vpdpbusd.512", &[sum, a, b]),
            (Dot::ShortPairs, 4) => "sse2.pmadd.wd",
            (Dot::ShortPairs, 8) => "avx2.pmadd.wd",
            (Dot::ShortPairs, _) => "avx512.pmaddw.d.512",
            (Dot::BytePairs, 8) => "avx2.pmadd.ub.sw",
            (Dot::BytePairs, _) => "avx512.pmaddubs.w.512",
        };
        let products = self.x86_intrinsic(pairs, &[a, b])?;
        let (builder, sum) = (&self.builder, self.get(sum));
        let old = builder.build_bit_cast(sum, products.get_type(), "")?;
        let new = builder.build_binop(InstructionOpcode::Add, old, products, "")?;
        builder.build_bit_cast(new, sum.get_type(), "")
    }

    pub fn permute(&self, value: Value, lanes: Value) -> Lowered<BasicValueEnum<'c>> {
        let is_wide = self.function.ty(value).lanes == 16;
        self.x86_intrinsic(
            if is_wide { "avx512.permvar.sf.512" } else { "avx2.permps" },
            &[value, lanes],
        )
    }

    /// A saturating conversion of a vector of floats to narrow integers. LLVM's own intrinsic would
    /// convert one lane at a time.
    pub fn saturate(&self, operand: Value, to: Type) -> Lowered<BasicValueEnum<'c>> {
        let (from, builder) = (self.function.ty(operand), &self.builder);
        let [low, high] = [f64::NEG_INFINITY, f64::INFINITY]
            .map(|limit| Scalar::number(limit, to.dtype()).float());
        let mut x = self.get(operand);
        let tests =
            [(FloatPredicate::UNO, 0.0), (FloatPredicate::ULE, low), (FloatPredicate::OGT, high)];
        // If the lowest is zero, its own test takes a NaN there too.
        for (test, bound) in tests.into_iter().skip(usize::from(low == 0.0)) {
            let bound = self.constant(Scalar::Float(bound), from);
            let beyond = builder.build_float_compare(
                test,
                x.into_vector_value(),
                bound.into_vector_value(),
                "",
            )?;
            x = self.select(beyond.into(), bound, x)?;
        }
        let wide = builder.build_cast(
            InstructionOpcode::FPToSI,
            x,
            self.ty(Type::data(DType::I32, to.lanes)),
            "",
        )?;
        builder.build_cast(InstructionOpcode::Trunc, wide, self.ty(to), "")
    }

    /// Calls an intrinsic, with each operand bitcast to the type that it takes.
    fn x86_intrinsic(&self, name: &str, operands: &[Value]) -> Lowered<BasicValueEnum<'c>> {
        let name = format!("llvm.x86.{name}");
        let declared = Intrinsic::find(&name).and_then(|x| x.get_declaration(self.module, &[]));
        let parameters = declared.expect("LLVM has this intrinsic").get_param_iter();
        let operands = operands.iter().zip(parameters).map(|(&operand, parameter)| {
            self.builder.build_bit_cast(self.get(operand), parameter.get_type(), "")
        });
        self.intrinsic(&name, &[], &operands.collect::<Lowered<Vec<_>>>()?)
    }
}
