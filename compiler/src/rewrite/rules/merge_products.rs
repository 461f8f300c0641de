//! Merges sibling layers that multiply one input by their own weights, as query, key and value do.

use egg::Id;
use indexmap::IndexMap;

use super::binary;
use crate::dsl::{BinaryOp, Scalar, TensorType};
use crate::graph::{Constant, Layer, Origins};
use crate::ops::{Class, Op, SliceAxis};
use crate::rewrite::term::{New, Patch, Record, Terms};

/// `input · weights`, and the addition of a bias if that is all that reads it.
struct Linear<'a> {
    product: &'a Record,
    weights: Id,
    bias: Option<(&'a Record, Id)>,
}

impl<'a> Linear<'a> {
    fn new(terms: &'a Terms, product: &'a Record, weights: Id) -> Option<Self> {
        let [_, columns] = terms.ty(weights).shape[..] else { return None };
        let is_bias =
            |&&class: &&Id| terms.is_constant(class) && terms.ty(class).shape == [columns];
        let only_reader =
            terms.readers(product.class).next().filter(|_| terms.is_private(product.class));
        let bias = only_reader
            .filter(|(reader, _)| reader.op == binary(BinaryOp::Add))
            .and_then(|(add, operands)| Some((add, *operands.iter().find(is_bias)?)));
        let linear = Self { product, weights, bias };
        (terms.is_constant(weights) && !terms.is_output(linear.result())).then_some(linear)
    }

    fn result(&self) -> Id {
        self.bias.map_or(self.product, |(add, _)| add).class
    }

    fn columns(&self) -> usize {
        self.product.ty.shape[self.product.ty.rank() - 1]
    }

    /// A merged product cannot take each part's own elementwise work along.
    fn has_epilogue(&self, terms: &Terms) -> bool {
        terms.readers(self.result()).any(|(reader, _)| reader.op.class() == Class::Elementwise)
    }
}

pub(super) fn propose(terms: &Terms) -> Vec<Patch> {
    let mut patches = Vec::new();
    for input in terms.0.classes().map(|class| class.id).filter(|&id| !terms.is_constant(id)) {
        let mut families: IndexMap<&str, Vec<Linear>> = IndexMap::new();
        for (reader, operands) in terms.readers(input).filter(|(reader, _)| reader.op == Op::MatMul)
        {
            if let Some(linear) = Linear::new(terms, reader, operands[1]) {
                families.entry(reader.origins.layer.parent()).or_default().push(linear);
            }
        }
        for family in families.values() {
            if family.iter().filter(|linear| !linear.has_epilogue(terms)).count() >= 2 {
                patches.extend(merge(input, family));
            }
        }
    }
    patches
}

fn merge(input: Id, family: &[Linear]) -> Vec<Patch> {
    let layers: Vec<_> = family.iter().map(|linear| &linear.product.origins.layer).collect();
    let shared = |op, operands, records: Vec<&Record>| {
        let mut origins = Origins { layer: Layer::common(&layers), sources: Vec::new() };
        records.iter().for_each(|record| origins.absorb(&record.origins));
        New::Apply { op, operands, origins, sharers: family.len() as u32 }
    };
    let weights = New::fold(Op::Concat(1), family.iter().map(|linear| New::Class(linear.weights)));
    let products = family.iter().map(|linear| linear.product).collect();
    let mut merged = shared(Op::MatMul, vec![New::Class(input), weights], products);

    let additions: Vec<_> = family.iter().filter_map(|linear| Some(linear.bias?.0)).collect();
    if !additions.is_empty() {
        let bias = New::fold(Op::Concat(0), family.iter().map(bias_or_zero));
        merged = shared(binary(BinaryOp::Add), vec![merged, bias], additions);
    }

    let mut start = 0;
    let part = |linear: &Linear| {
        let shape = &linear.product.ty.shape;
        let slice = Op::Slice(SliceAxis::along(shape, shape.len() - 1, start, linear.columns()));
        start += linear.columns();
        let replacement = New::apply(slice, [merged.clone()], Origins::default());
        let matched = linear.product.origins.sources.clone();
        Patch { rule: "merge-products", matched, class: linear.result(), replacement }
    };
    family.iter().map(part).collect()
}

fn bias_or_zero(linear: &Linear) -> New {
    linear.bias.map(|(_, bias)| New::Class(bias)).unwrap_or_else(|| {
        // Adding a negative zero changes nothing, not even a zero's sign.
        let zero = Constant::from_scalars(
            &TensorType::new(linear.product.ty.dtype, &[]),
            [Scalar::Float(-0.0)],
        );
        New::fold(Op::Expand(vec![linear.columns()]), [New::constant(zero)])
    })
}
