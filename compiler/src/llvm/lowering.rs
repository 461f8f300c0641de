//! The state of lowering one kernel, and the types, constants and calls that all its parts use.

use inkwell::AddressSpace;
use inkwell::attributes::Attribute;
use inkwell::builder::{Builder, BuilderError};
use inkwell::context::Context;
use inkwell::intrinsics::Intrinsic;
use inkwell::module::Module;
use inkwell::types::{BasicTypeEnum, VectorType};
use inkwell::values::{BasicValueEnum, CallSiteValue, FunctionValue, PointerValue};
use kernym_format::DType;
use kernym_format::manifest::Launch;

use super::lines::Locations;
use crate::dsl::Scalar;
use crate::kir::{Element, Function, Space, Type, Value};

pub(super) type Lowered<T> = Result<T, BuilderError>;

pub(super) struct Lowering<'a, 'c> {
    pub context: &'c Context,
    pub module: &'a Module<'c>,
    pub builder: Builder<'c>,
    pub function: &'a Function,
    pub entry: FunctionValue<'c>,
    pub values: Vec<Option<BasicValueEnum<'c>>>,
    pub locals: Vec<PointerValue<'c>>,
    pub locations: Option<Locations<'c>>,
}

pub(super) fn enum_attribute(context: &Context, name: &str, value: u64) -> Attribute {
    context.create_enum_attribute(Attribute::get_named_enum_kind_id(name), value)
}

impl<'c> Lowering<'_, 'c> {
    pub fn is_gpu(&self) -> bool {
        matches!(self.function.launch, Launch::Cuda { .. })
    }

    pub fn ty(&self, ty: Type) -> BasicTypeEnum<'c> {
        let context = self.context;
        let scalar: BasicTypeEnum = match ty.element {
            Element::Pointer(Space::Shared) => context.ptr_type(AddressSpace::from(3)).into(),
            Element::Pointer(Space::Global) => {
                context.ptr_type(u16::from(self.is_gpu()).into()).into()
            }
            Element::Index if self.is_gpu() => context.i32_type().into(),
            Element::Index | Element::Data(DType::I64 | DType::U64) => context.i64_type().into(),
            Element::Data(DType::I32 | DType::U32) => context.i32_type().into(),
            Element::Data(DType::I16 | DType::U16) => context.i16_type().into(),
            Element::Data(DType::Bool) => context.bool_type().into(),
            Element::Data(DType::F16) => context.f16_type().into(),
            Element::Data(DType::Bf16) => context.bf16_type().into(),
            Element::Data(DType::F32) => context.f32_type().into(),
            Element::Data(DType::F64) => context.f64_type().into(),
            // Bytes and the narrow types.
            Element::Data(_) => context.i8_type().into(),
        };
        match scalar {
            BasicTypeEnum::IntType(int) if ty.lanes > 1 => int.vec_type(ty.lanes as u32).into(),
            BasicTypeEnum::FloatType(float) if ty.lanes > 1 => {
                float.vec_type(ty.lanes as u32).into()
            }
            _ => scalar,
        }
    }

    pub fn get(&self, value: Value) -> BasicValueEnum<'c> {
        let info = &self.function.values[value.0];
        match info.constant {
            Some(constant) => self.constant(constant, info.ty),
            None => self.values[value.0].expect("the verifier checked that it is in scope"),
        }
    }

    pub fn constant(&self, value: Scalar, ty: Type) -> BasicValueEnum<'c> {
        let scalar: BasicValueEnum = match self.ty(Type { lanes: 1, ..ty }) {
            BasicTypeEnum::FloatType(float) => float.const_float(value.float()).into(),
            other if ty.dtype().is_narrow() => {
                other.into_int_type().const_int(value.bits(ty.dtype()), false).into()
            }
            other => {
                let int = other.into_int_type();
                int.const_int(value.int() as u64 & (u64::MAX >> (64 - int.get_bit_width())), false)
                    .into()
            }
        };
        if ty.lanes == 1 {
            scalar
        } else {
            VectorType::const_vector(&vec![scalar; ty.lanes]).into()
        }
    }

    pub fn int32(&self, value: usize) -> BasicValueEnum<'c> {
        self.context.i32_type().const_int(value as u64, false).into()
    }

    pub fn call(
        &self,
        name: &str,
        types: &[BasicTypeEnum<'c>],
        operands: &[BasicValueEnum<'c>],
    ) -> Lowered<CallSiteValue<'c>> {
        let declared =
            Intrinsic::find(name).and_then(|found| found.get_declaration(self.module, types));
        let operands: Vec<_> = operands.iter().map(|&operand| operand.into()).collect();
        self.builder.build_call(declared.expect("LLVM has this intrinsic"), &operands, "")
    }

    /// Calls an intrinsic that returns a value.
    pub fn intrinsic(
        &self,
        name: &str,
        types: &[BasicTypeEnum<'c>],
        operands: &[BasicValueEnum<'c>],
    ) -> Lowered<BasicValueEnum<'c>> {
        Ok(self.call(name, types, operands)?.try_as_basic_value().unwrap_basic())
    }
}
