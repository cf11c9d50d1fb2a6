//! Losses. Each has `reduction`: `"mean"`, `"sum"`, or `"none"` for every term.

use super::prelude::*;

/// The shape of a loss, given that of its terms.
pub(super) const fn loss_shape(terms: Shape, reduction: Value) -> Ruling {
    check!(expect_choice("reduction", reduction, r#""mean", "sum" or "none""#));
    Accept(match reduction {
        Value::Text(_) if reduction.is_text("none") => terms,
        Value::Text(_) => Shape::scalar(terms.data_type()),
        _ => terms.without_dims(),
    })
}

/// A loss from its terms, as [`loss_shape`] has accepted.
pub(crate) fn reduced_loss(terms: Tensor, reduction: &str) -> Tensor {
    match reduction {
        "mean" => mean(terms),
        "sum" => sum(terms),
        _ => terms,
    }
}

/// The mean of `-log_softmax(logits)` at each label. A label that names no class is an error.
///
/// `labels` has the shape of `logits` without the axis of classes. That is the last by default, where PyTorch's is 1.
#[custom_op(
    signature = <T: Float, I: Integer>(logits: T[..], labels: I[..]) -> _,
    rule = cross_entropy_shape(logits, labels, self.axis, self.weight, self.reduction),
)]
pub struct CrossEntropy {
    /// The axis of classes.
    #[default(-1)]
    axis: i64,
    /// What each class's share of the loss is multiplied by. The mean then divides by the sum of the labels' weights.
    weight: Option<Vec<f64>>,
    /// A label that adds nothing to the loss, and that the mean doesn't count. `None` is -100, as in PyTorch.
    ignore_index: Option<i64>,
    /// The share of each target, from 0 to 1, that is spread evenly over all classes.
    #[default(0.0)]
    label_smoothing: f64,
    /// `"mean"`, `"sum"`, or `"none"` for each label's loss.
    #[default("mean")]
    reduction: String,
}

const fn cross_entropy_shape(logits: Shape, labels: Shape, axis: Value, weight: Value, reduction: Value) -> Ruling {
    let (wanted, classes) = match check!(shape::axis(logits, axis)) {
        Some(axis) => (logits.remove(axis), logits.dim(axis)),
        None if matches!(axis, Value::Int(-1)) => (logits.trim(0, 1), logits.dim_from_end(0)),
        None => (Shape::UNKNOWN, Dim::Unknown),
    };
    if let (Some(count), Dim::Known(classes)) = (weight.parts(), classes)
        && count != classes
    {
        refuse!("`weight` has length ", count, ", but logits of ", logits, " have ", classes, " classes");
    }
    let Accept(terms) = shape::conform("", labels, wanted.with_type(labels.data_type())) else {
        refuse!("`labels` is ", labels, ", but logits of ", logits, " need ", wanted.with_type(labels.data_type()));
    };
    loss_shape(terms.with_type(logits.data_type()), reduction)
}

/// What a cross-entropy and its gradient share. Each tensor keeps the axis of classes.
struct Classes {
    axis: usize,
    log_probabilities: Tensor,
    /// With 0 in place of those that are ignored.
    labels: Tensor,
    /// Whether each label counts.
    counts: Tensor,
    /// The weight of each class, and that of each label, unless all are 1.
    weights: Option<(Tensor, Tensor)>,
    /// How many labels count, or the sum of their weights.
    total: Tensor,
}

impl CrossEntropy {
    fn classes(&self, logits: Tensor, labels: Tensor) -> Classes {
        let (axis, logits) = (resolve_axis(logits, self.axis), widened(logits));
        let labels = reshape_axes(labels, axis, 0, &[1]);
        let counts = not_equal(converted(labels, DataType::I64), self.ignore_index.unwrap_or(-100));
        let labels = select(counts, labels, 0);
        let weights = self.weight.as_ref().map(|weight| {
            let all = constant_from_fn(logits.info().with_shape([weight.len()]), |class| weight[class]);
            (reshape_axes(all, 1, 0, &vec![1; logits.rank() - axis - 1]), take_axis(all, labels, 0, false))
        });
        let shares = weights.map_or_else(|| converted(counts, logits.data_type()), |(_, own)| select(counts, own, 0));
        let log_probabilities = primitive(Primitive::Softmax { axis, log: true }, &[logits]);
        Classes { axis, log_probabilities, labels, counts, weights, total: sum(shares) }
    }
}

impl Expand for CrossEntropy {
    fn expand(&self, (logits, labels): (Tensor, Tensor)) -> Tensor {
        let smoothing = self.label_smoothing;
        require!((0.0..=1.0).contains(&smoothing), "`label_smoothing` is {smoothing}, but must be from 0 to 1");
        let misfit = self.weight.iter().flatten().find(|weight| !weight.is_finite());
        require!(misfit.is_none(), "`weight` holds {}, but must be finite", misfit.unwrap_or(&0.0));
        let classes @ Classes { axis, log_probabilities, weights, .. } = self.classes(logits, labels);
        let likelihoods = gather_elements(log_probabilities, classes.labels, axis, false);
        let mut likelihoods = weights.map_or(likelihoods, |(_, own)| likelihoods * own);
        if smoothing > 0.0 {
            let weighted = weights.map_or(log_probabilities, |(all, _)| log_probabilities * all);
            likelihoods = likelihoods * (1.0 - smoothing) + averaged(weighted, &[axis]) * smoothing;
        }
        let terms = squeezed(select(classes.counts, -likelihoods, 0), &[axis]);
        let loss =
            if self.reduction == "mean" { sum(terms) / classes.total } else { reduced_loss(terms, &self.reduction) };
        converted(loss, logits.data_type())
    }
}

/// The probabilities less the targets, in one pass. The expansion's gradient would scatter, and then sum that again.
impl Grad for CrossEntropy {
    fn grad(&self, (logits, labels): (Tensor, Tensor), _: Tensor, dy: Tensor) -> (Tensor, Tensor) {
        let classes @ Classes { axis, .. } = self.classes(logits, labels);
        let (count, smoothing) = (logits.dims()[axis], self.label_smoothing);
        let scale = match &*self.reduction {
            "mean" => widened(dy) / classes.total,
            "sum" => widened(dy),
            _ => reshape_axes(widened(dy), axis, 0, &[1]),
        };
        let is_label =
            equal(converted(classes.labels, DataType::I32), iota(DataType::I32, count, labels.rank() - axis));
        let spread = smoothing / count as f64;
        let [right, wrong] = [1.0 - smoothing + spread, spread].map(|target| scalar(scale.data_type(), target));
        let (probabilities, targets) = (exp(classes.log_probabilities), select(is_label, right, wrong));
        let excess = match classes.weights {
            // Weighted targets don't add up to 1, so the probabilities are scaled to their sum.
            Some((all, own)) => probabilities * (own * (1.0 - smoothing) + sum(all) * spread) - targets * all,
            None => probabilities - targets,
        };
        (converted(select(classes.counts, excess * scale, 0), logits.data_type()), 0.0.into())
    }
}

/// Declares losses with a term for each element of `x` and `target`, which have one shape.
macro_rules! pointwise_losses {
    ($($(#[$doc:meta])* $Op:ident $({ $($field:tt)* })? = |$op:pat_param, $x:ident, $target:ident| $terms:expr;)*) => {$(
        $(#[$doc])*
        #[custom_op(signature = <T: Float>(x: T[..s], target: T[..s]) -> _, rule = loss_shape(x, self.reduction))]
        pub struct $Op {
            $($($field)*)?
            /// `"mean"`, `"sum"`, or `"none"` for each term.
            #[default("mean")]
            reduction: String,
        }

        impl Expand for $Op {
            fn expand(&self, ($x, $target): (Tensor, Tensor)) -> Tensor {
                let ($op, $target) = (self, widened($target));
                in_full_precision($x, |$x| reduced_loss($terms, &self.reduction))
            }
        }
    )*};
}

pointwise_losses! {
    /// The mean squared error. The two have one shape, since broadcasting them is nearly always a mistake.
    MseLoss = |_, x, target| square(x - target);

    /// The mean absolute error.
    L1Loss = |_, x, target| abs(x - target);

    /// Half the squared error where that is small, and growing as the absolute error beyond.
    HuberLoss {
        /// The error at which the one turns into the other.
        #[default(1.0)]
        delta: f64,
    } = |op, x, target| huber(x - target, op.delta);

    /// The cross-entropy of probabilities `x` against those of `target`. Each logarithm is at least -100.
    BinaryCrossEntropy = |_, x, target| -(target * floored(log(x)) + (1 - target) * floored(log1p(-x)));

    /// The [`binary_cross_entropy()`] of `sigmoid(x)`, which stays accurate for any logits.
    BinaryCrossEntropyWithLogits {
        /// What the positive targets' share is multiplied by.
        #[default(1.0)]
        pos_weight: f64,
    } = |op, x, target| target * op.pos_weight * softplus(-x) + (1 - target) * softplus(x);
}

fn huber(error: Tensor, delta: f64) -> Tensor {
    require!(delta > 0.0, "`delta` is {delta}, but must be positive");
    let near = clip(error, -delta, delta);
    near * (error - near * 0.5)
}

fn floored(logarithm: Tensor) -> Tensor {
    maximum(logarithm, -100)
}

/// Finite at probabilities of 0 and 1, as PyTorch's is.
impl Grad for BinaryCrossEntropy {
    fn grad(&self, (x, target): (Tensor, Tensor), _: Tensor, dy: Tensor) -> (Tensor, Tensor) {
        let share = widened(dy) / if self.reduction == "mean" { x.info().elements() } else { 1 };
        let for_x = in_full_precision(x, |x| share * (x - widened(target)) / maximum(x * (1 - x), 1e-12));
        (for_x, in_full_precision(x, |x| share * (floored(log1p(-x)) - floored(log(x)))))
    }
}
