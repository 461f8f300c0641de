//! Activations that no rewrite looks for. NaN passes through all of them.

use super::math::{expm1, log1p};
use crate::dsl::Expr;

pub(crate) fn leaky_relu(x: Expr, slope: impl Into<Expr>) -> Expr {
    x.less_than(0).select(&x * slope, &x)
}

pub(crate) fn thresholded_relu(x: Expr, threshold: f64) -> Expr {
    x.at_most(threshold).select(0, &x)
}

pub(crate) fn elu(x: Expr, alpha: f64) -> Expr {
    x.less_than(0).select(expm1(x.clone()) * alpha, &x)
}

pub(crate) fn celu(x: Expr, alpha: f64) -> Expr {
    x.less_than(0).select(expm1(&x / alpha) * alpha, &x)
}

pub(crate) fn hard_sigmoid(x: Expr, slope: f64, offset: f64) -> Expr {
    (x * slope + offset).max(0).min(1)
}

pub(crate) fn hard_swish(x: Expr) -> Expr {
    &x * hard_sigmoid(x.clone(), 1.0 / 6.0, 0.5)
}

pub(crate) fn swish(x: Expr, alpha: f64) -> Expr {
    &x / ((&x * -alpha).exp() + 1.0)
}

/// `log(1 + exp(x))`, in a form that cannot overflow.
pub(crate) fn softplus(x: Expr) -> Expr {
    x.max(0) + log1p((-x.abs()).exp())
}

pub(crate) fn softsign(x: Expr) -> Expr {
    &x / (x.abs() + 1.0)
}

pub(crate) fn mish(x: Expr) -> Expr {
    &x * softplus(x.clone()).tanh()
}

/// Zero within `threshold` of zero, and `bias` nearer to it elsewhere.
pub(crate) fn shrink(x: Expr, threshold: f64, bias: f64) -> Expr {
    let outer = x.less_than(-threshold).select(&x + bias, &x - bias);
    x.abs().at_most(threshold).select(0, outer)
}
