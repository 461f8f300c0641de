//! The table of ONNX operators. An importer reads attributes; `ops` holds the mathematics.

mod activation;
mod attention;
mod constant;
mod detection;
mod elementwise;
mod flex_attention;
mod gather;
mod layout;
mod linear_attention;
mod loss;
mod microsoft;
mod narrow;
mod norm;
mod opsets;
mod packing;
mod pad;
mod pool;
mod product;
mod qdq;
mod quantize;
mod random;
mod recurrent;
mod reduce;
mod resize;
mod sample;
mod scatter;
mod select;
pub(super) mod sequence;
mod signal;
mod window;

pub(super) use narrow::admit_narrow;
pub(super) use opsets::check_opset;

use super::node::{Node, Value};
use super::proto::{NodeProto, is_standard};
use crate::dsl::{BinaryOp, Expr, Reduction, UnaryOp};
use crate::error::Result;
use crate::graph::{Build, ValueId};
use crate::ops::statistics::Summary;
use crate::ops::{Function, ReduceKind, activation as formula, math};

#[derive(Clone, Copy)]
pub(super) enum Importer {
    /// Applies the function to the inputs.
    Function(Function),
    /// Applies a formula to the only input. The string is the operator's word in symbols.
    Formula(&'static str, fn(Expr) -> Expr),
    One(fn(&mut Node) -> Result<ValueId>),
    Many(fn(&mut Node) -> Result<Vec<ValueId>>),
    /// A branch or a loop, which the walker imports itself.
    Control(Control),
    /// Takes the sequence that is its first input.
    OfSequence(fn(&mut Node, &Value) -> Result<Value>),
    ToSequence(fn(&mut Node) -> Result<Value>),
    /// Runs these in turn. Each names the attribute whose subgraph, if any, modifies its result.
    Steps(&'static [(flex_attention::Step, Option<&'static str>)]),
}

#[derive(Clone, Copy)]
pub(super) enum Control {
    If,
    Loop,
    Scan,
}

pub(super) fn find(node: &NodeProto) -> Option<Importer> {
    match node.domain.as_str() {
        "com.microsoft" => microsoft::find(&node.op_type),
        "ai.onnx.preview" if node.op_type == "FlexAttention" => {
            Some(Importer::Steps(&flex_attention::STEPS))
        }
        domain => standard(&node.op_type).filter(|_| is_standard(domain)),
    }
}

/// The importer of an operator of ONNX's own domain.
pub(super) fn standard(op_type: &str) -> Option<Importer> {
    use Importer::{Formula, Many, OfSequence, One, ToSequence};
    let function = Importer::Function;
    let unary = |op| function(Function::Unary(op));
    let binary = |op| function(Function::Binary(op));
    Some(match op_type {
        "Abs" => unary(UnaryOp::Abs),
        "Acos" => Formula("acos", math::acos),
        "Acosh" => Formula("acosh", math::acosh),
        "Add" => binary(BinaryOp::Add),
        "AffineGrid" => One(sample::affine_grid),
        "And" | "BitwiseAnd" => binary(BinaryOp::And),
        "ArgMax" => One(|node| reduce::position(node, Reduction::Max)),
        "ArgMin" => One(|node| reduce::position(node, Reduction::Min)),
        "Asin" => Formula("asin", math::asin),
        "Asinh" => Formula("asinh", math::asinh),
        "Atan" => Formula("atan", math::atan),
        "Atanh" => Formula("atanh", math::atanh),
        "Attention" => Many(attention::attention),
        "AveragePool" => One(pool::average),
        "BatchNormalization" => One(norm::batch),
        "Bernoulli" => One(random::bernoulli),
        "BitCast" => One(elementwise::bitcast),
        "BitShift" => One(elementwise::shift),
        "BlackmanWindow" => One(|node| constant::cosine_window(node, [0.42, 0.5, 0.08])),
        "Cast" => One(elementwise::cast),
        "CastLike" => One(elementwise::cast_like),
        "CausalConvWithState" => Many(product::causal_conv),
        "Ceil" => unary(UnaryOp::Ceil),
        "Celu" => One(|node| activation::with_alpha(node, "celu", 1.0, formula::celu)),
        "CenterCropPad" => One(pad::centre),
        "Clip" => One(activation::clip),
        "Col2Im" => One(sample::fold),
        "Compress" => One(select::compress),
        "Concat" => One(layout::concat),
        "ConcatFromSequence" => OfSequence(sequence::concat),
        "Constant" => One(constant::constant),
        "ConstantOfShape" => One(constant::of_shape),
        "Conv" => One(product::conv),
        "ConvInteger" => One(quantize::conv_integer),
        "ConvTranspose" => One(product::conv_transpose),
        "Cos" => unary(UnaryOp::Cos),
        "Cosh" => Formula("cosh", math::cosh),
        "CumProd" => One(|node| reduce::cumulative(node, "cumprod", |a, b| a * b, 1.0)),
        "CumSum" => One(|node| reduce::cumulative(node, "cumsum", |a, b| a + b, 0.0)),
        "DeformConv" => One(sample::deformable_conv),
        "DepthToSpace" => One(layout::depth_to_space),
        "DequantizeLinear" => One(quantize::dequantize),
        "DequantizePacked" => One(packing::dequantize),
        "Det" => One(product::determinant),
        "DFT" => One(signal::fourier),
        "Div" => binary(BinaryOp::Div),
        "Dropout" => Many(elementwise::dropout),
        "DynamicQuantizeLinear" => Many(quantize::dynamic),
        "Einsum" => One(product::einsum),
        "Elu" => One(|node| activation::with_alpha(node, "elu", 1.0, formula::elu)),
        "Equal" => binary(BinaryOp::Eq),
        "Erf" => unary(UnaryOp::Erf),
        "Exp" => unary(UnaryOp::Exp),
        "Expand" => One(layout::expand),
        "Expm1" => Formula("expm1", math::expm1),
        "EyeLike" => One(constant::eye),
        "Flatten" => One(layout::flatten),
        "Floor" => unary(UnaryOp::Floor),
        "Gather" => One(gather::gather),
        "GatherElements" => One(gather::elements),
        "GatherND" => One(gather::nd),
        "GeGLU" => One(|node| activation::gated(node, activation::gelu)),
        "Gelu" => One(activation::gelu),
        "Gemm" => One(product::gemm),
        "GlobalAveragePool" => One(|node| pool::global(node, ReduceKind::Mean)),
        "GlobalLpPool" => One(pool::global_norm),
        "GlobalMaxPool" => One(|node| pool::global(node, ReduceKind::Plain(Reduction::Max))),
        "Greater" => function(Function::Greater),
        "GreaterOrEqual" => function(Function::GreaterOrEqual),
        "GridSample" => One(sample::grid),
        "GroupedMatMul" => One(product::grouped_matmul),
        "GroupNormalization" => One(norm::group),
        "HammingWindow" => One(constant::hamming_window),
        "HannWindow" => One(|node| constant::cosine_window(node, [0.5, 0.5, 0.0])),
        "Hardmax" => One(norm::hardmax),
        "GRU" => Many(recurrent::gru),
        "HardSigmoid" => One(activation::hard_sigmoid),
        "HardSwish" => Formula("hard_swish", formula::hard_swish),
        "Identity" => One(|node| Ok(node.unchanged(node.input(0)?))),
        "If" => Importer::Control(Control::If),
        "InstanceNormalization" => One(norm::instance),
        "IsInf" => One(elementwise::is_infinite),
        "IsNaN" => function(Function::IsNan),
        "LayerNormalization" => Many(norm::layer),
        "LeakyRelu" => One(activation::leaky_relu),
        "Less" => binary(BinaryOp::Lt),
        "LessOrEqual" => binary(BinaryOp::Le),
        "LinearAttention" => Many(linear_attention::linear_attention),
        "Log" => unary(UnaryOp::Log),
        "Log1p" => Formula("log1p", math::log1p),
        "LogCumSumExp" => One(reduce::log_cumulative_sum_exp),
        "LogSoftmax" => One(norm::log_softmax),
        "Loop" => Importer::Control(Control::Loop),
        "LpNormalization" => One(norm::unit),
        "LpPool" => One(pool::norm),
        "LRN" => One(norm::local_response),
        "LSTM" => Many(recurrent::lstm),
        "MatMul" => One(product::matmul),
        "MatMulInteger" => One(quantize::matmul_integer),
        "Max" => One(|node| elementwise::fold(node, BinaryOp::Max)),
        "MaxPool" => Many(pool::max),
        "MaxUnpool" => One(pool::unpool),
        "Mean" => One(elementwise::mean),
        "MeanVarianceNormalization" => One(norm::mean_variance),
        "MelWeightMatrix" => One(signal::mel_weights),
        "Min" => One(|node| elementwise::fold(node, BinaryOp::Min)),
        "Mish" => Formula("mish", formula::mish),
        "Mod" => One(elementwise::remainder),
        "Mul" => binary(BinaryOp::Mul),
        "Multinomial" => One(random::multinomial),
        "Neg" => unary(UnaryOp::Neg),
        "NegativeLogLikelihoodLoss" => One(loss::negative_log_likelihood),
        "NonMaxSuppression" => One(detection::suppress),
        "NonZero" => One(select::nonzero),
        "Not" | "BitwiseNot" => unary(UnaryOp::Not),
        "OneHot" => One(gather::one_hot),
        // A graph's own optional values are never empty, and so stand for what they hold.
        "Optional" | "OptionalGetElement" => One(|node| Ok(node.unchanged(node.input(0)?))),
        "OptionalHasElement" => One(constant::has_element),
        "Or" | "BitwiseOr" => binary(BinaryOp::Or),
        "Pack" => One(packing::pack),
        "Pad" => One(pad::pad),
        "Pow" => One(elementwise::pow),
        "PRelu" => One(activation::prelu),
        "QLinearConv" => One(quantize::linear_conv),
        "QLinearMatMul" => One(quantize::linear_matmul),
        "QuantizeLinear" => One(quantize::quantize),
        "RandomNormal" | "RandomNormalLike" => One(random::normal),
        "RandomUniform" | "RandomUniformLike" => One(random::uniform),
        "Range" => One(constant::range),
        "Reciprocal" => function(Function::Reciprocal),
        "ReduceL1" => One(|node| reduce::summary(node, Summary::L1)),
        "ReduceL2" => One(|node| reduce::summary(node, Summary::L2)),
        "ReduceLogSum" => One(|node| reduce::summary(node, Summary::LogSum)),
        "ReduceLogSumExp" => One(|node| reduce::summary(node, Summary::LogSumExp)),
        "ReduceMax" => One(|node| reduce::plain(node, Reduction::Max)),
        "ReduceMean" => One(reduce::mean),
        "ReduceMin" => One(|node| reduce::plain(node, Reduction::Min)),
        "ReduceProd" => One(|node| reduce::plain(node, Reduction::Product)),
        "ReduceSum" => One(|node| reduce::plain(node, Reduction::Sum)),
        "ReduceSumSquare" => One(|node| reduce::summary(node, Summary::SumSquare)),
        "Relu" => function(Function::Relu),
        "Reshape" => One(layout::reshape),
        "Resize" => One(resize::resize),
        "ReverseSequence" => One(gather::reverse_sequence),
        "RMSNormalization" | "SimplifiedLayerNormalization" => One(norm::rms),
        "RNN" => Many(recurrent::plain),
        "RoiAlign" => One(detection::roi_align),
        "RotaryEmbedding" => One(attention::rotary),
        "Round" => unary(UnaryOp::Round),
        "Scan" => Importer::Control(Control::Scan),
        "ScatterElements" | "Scatter" => One(scatter::elements),
        "ScatterND" => One(scatter::nd),
        "Selu" => One(activation::selu),
        "SequenceAt" => OfSequence(sequence::at),
        "SequenceConstruct" => ToSequence(sequence::construct),
        "SequenceEmpty" => ToSequence(sequence::empty),
        "SequenceErase" => OfSequence(sequence::erase),
        "SequenceInsert" => OfSequence(sequence::insert),
        "SequenceLength" => OfSequence(sequence::length),
        "Shape" => One(constant::shape),
        "Shrink" => One(activation::shrink),
        "Sigmoid" => function(Function::Sigmoid),
        "Sign" => Formula("sign", math::sign),
        "Sin" => unary(UnaryOp::Sin),
        "Sinh" => Formula("sinh", math::sinh),
        "Size" => One(constant::element_count),
        "Slice" => One(layout::slice),
        "Softmax" => One(norm::softmax),
        "SoftmaxCrossEntropyLoss" => Many(loss::cross_entropy),
        "Softplus" => Formula("softplus", formula::softplus),
        "Softsign" => Formula("softsign", formula::softsign),
        "SpaceToDepth" => One(layout::space_to_depth),
        "Split" => Many(layout::split),
        "SplitToSequence" => ToSequence(sequence::split),
        "Sqrt" => unary(UnaryOp::Sqrt),
        "Squeeze" => One(layout::squeeze),
        "STFT" => One(signal::short_time),
        "Sub" => binary(BinaryOp::Sub),
        "Sum" => One(|node| elementwise::fold(node, BinaryOp::Add)),
        "SwiGLU" => One(|node| activation::gated(node, activation::swish)),
        "Swish" => One(activation::swish),
        "Tan" => Formula("tan", math::tan),
        "Tanh" => unary(UnaryOp::Tanh),
        "TensorScatter" => One(scatter::cache),
        "ThresholdedRelu" => One(|node| {
            activation::with_alpha(node, "thresholded_relu", 1.0, formula::thresholded_relu)
        }),
        "Tile" => One(pad::tile),
        "TopK" => Many(reduce::top_k),
        "Transpose" => One(layout::transpose),
        "Trilu" => One(pad::triangle),
        "Unique" => Many(select::unique),
        "Unpack" => One(packing::unpack),
        "Unsqueeze" => One(layout::unsqueeze),
        "Upsample" => One(resize::upsample),
        "Where" => function(Function::Where),
        "Xor" | "BitwiseXor" => binary(BinaryOp::Xor),
        _ => return None,
    })
}
