//! Connectionist temporal classification.
//!
//! A target of `s` labels is a row of `2 s + 1` states, with a blank before, between and after the labels. An alignment
//! stays in its state or moves to the next at each time, and may skip a blank between two labels that differ. The
//! loss and its gradient come from the forward–backward algorithm over these states.

use super::losses::{loss_shape, reduced_loss};
use super::prelude::*;
use crate::trace::repeat;

/// Minus the logarithm of the probability of each target, over all the ways to align it with the input.
///
/// `log_probs` is `[time, batch, classes]`, as [`log_softmax()`] gives it. `targets` is `[batch, labels]`, padded with
/// anything. A label or a length out of range is an error.
#[custom_op(
    signature = <T: Float, I: Integer, J: Integer>(
        log_probs: T[time, batch, classes], targets: I[batch, labels], input_lengths: J[batch], target_lengths: J[batch]
    ) -> _,
    rule = ctc_shape(log_probs, self.blank, self.reduction),
)]
pub struct CtcLoss {
    /// The class that stands for no label.
    #[default(0)]
    blank: usize,
    /// `"sum"`, `"none"` for each target's loss, or `"mean"` of those losses, each divided by its target's length.
    #[default("mean")]
    reduction: String,
    /// Whether a target that is too long to be aligned counts as 0, rather than as infinity.
    #[default(false)]
    zero_infinity: bool,
}

const fn ctc_shape(log_probs: Shape, blank: Value, reduction: Value) -> Ruling {
    if log_probs.dim(0).is(0) {
        refuse!("`log_probs` is ", log_probs, ", which has no time steps");
    }
    if matches!((blank.dim(), log_probs.dim(2)), (Dim::Known(blank), Dim::Known(classes)) if blank >= classes) {
        refuse!("`blank` is ", blank, ", which is no class of ", log_probs);
    }
    loss_shape(Shape::scalar(log_probs.data_type()).push(log_probs.dim(1)), reduction)
}

const LOG_ZERO: f64 = f64::NEG_INFINITY;

/// The states of a batch. Probabilities are logarithms, and every tensor broadcasts to `[time, batch, states]`.
struct Trellis {
    classes: Tensor,
    /// The probability of each state's class.
    emissions: Tensor,
    /// Whether a state can be reached from the one two before it.
    skips: Tensor,
    /// Whether a time is within the input.
    is_active: Tensor,
    last_state: Tensor,
    /// What each target's loss is divided by.
    divisor: Tensor,
}

impl CtcLoss {
    fn trellis(&self, (log_probs, targets, input_lengths, target_lengths): <Self as Op>::Inputs) -> Trellis {
        let (log_probs, [times, batch, labels]) =
            (widened(log_probs), [log_probs.dim(0), targets.dim(0), targets.dim(1)]);
        // A gather from `0..=most` leaves a valid length as it is, and fails the run for any other.
        let in_range =
            |lengths, most| reshaped(take_axis(iota(DataType::I64, most + 1, 0), lengths, 0, false), &[1, batch, 1]);
        let (input_lengths, lengths) = (in_range(input_lengths, times), in_range(target_lengths, labels));
        let targets =
            select(less(iota(DataType::I64, labels, 0), lengths), converted(targets, DataType::I64), self.blank);
        // Pairs of a blank and a label, flattened, give the row of states. The last pair's label is a dummy.
        let blanks = filled(&TensorInfo::new(DataType::I64, [1, batch, labels + 1, 1]), self.blank as f64);
        let after = reshape_axes(concatenate(&[targets, sliced(squeezed(blanks, &[3]), 2, 0, 1)], 2), 3, 0, &[1]);
        let classes =
            sliced(reshape_axes(concatenate(&[blanks, after], 3), 2, 2, &[2 * labels + 2]), 2, 0, 2 * labels + 1);
        let each_time = broadcasted(classes, &[times, batch, 2 * labels + 1]);
        let divisor = if self.reduction == "mean" { maximum(lengths, 1) } else { 1.into() };
        Trellis {
            classes: each_time,
            emissions: gather_elements(log_probs, each_time, 2, false),
            skips: not_equal(classes, shifted(classes, 2, 2, self.blank as f64)),
            is_active: less(iota(DataType::I64, times, 2), input_lengths),
            last_state: lengths * 2,
            divisor: converted(divisor, log_probs.data_type()),
        }
    }

    fn unless_impossible(&self, likelihood: Tensor, value: Tensor) -> Tensor {
        if self.zero_infinity { select(equal(likelihood, LOG_ZERO), 0, value) } else { value }
    }
}

impl Trellis {
    /// The probabilities after one move, forwards if `direction` is 1 and backwards if it is -1.
    fn transition(&self, at: Tensor, direction: isize) -> Tensor {
        let allowed = |at| select(self.skips, at, LOG_ZERO);
        let skipped =
            if direction > 0 { allowed(shifted(at, 2, 2, LOG_ZERO)) } else { shifted(allowed(at), 2, -2, LOG_ZERO) };
        logaddexp(logaddexp(at, shifted(at, 2, direction, LOG_ZERO)), skipped)
    }

    /// The forward (alpha) or backward (beta) recursion from one state. Gives the probability of arriving in each state at
    /// each time, before its emission, and at the end.
    fn recurse(&self, start: Tensor, direction: isize) -> (Tensor, Tensor) {
        let (info, times) = (self.emissions.info(), self.emissions.dim(0));
        let is_start = equal(iota(DataType::I64, info.shape()[2], 0), start);
        let first = select(is_start, 0, filled(&info.with_length(0, 1), LOG_ZERO));
        let time = Tensor::from(if direction > 0 { 0 } else { times - 1 });
        let (_, last, arrivals) = repeat(times, (time, first, filled(&info, 0.0)), |(time, at, arrivals)| {
            let (now, arrived) = (|x| dynamic_slice(x, time, 1), self.transition(at, direction));
            // Past the end of its input, a sequence keeps its probabilities.
            let next = select(now(self.is_active), arrived + now(self.emissions), at);
            (time + direction, next, dynamic_update(arrivals, arrived, time))
        });
        (arrivals, self.transition(last, direction))
    }

    /// The forward recursion, and each target's likelihood.
    fn forward(&self) -> (Tensor, Tensor) {
        let (arrivals, at_end) = self.recurse(0.into(), 1);
        (arrivals, gather_elements(at_end, self.last_state, 2, false))
    }
}

impl Expand for CtcLoss {
    fn expand(&self, inputs: Self::Inputs) -> Tensor {
        let trellis = self.trellis(inputs);
        let (_, likelihood) = trellis.forward();
        let terms = squeezed(self.unless_impossible(likelihood, -likelihood) / trellis.divisor, &[0, 2]);
        converted(reduced_loss(terms, &self.reduction), inputs.0.data_type())
    }
}

/// Minus the posterior probability of each class at each time: the share of the alignments that pass through it.
impl Grad for CtcLoss {
    fn grad(&self, inputs @ (log_probs, ..): Self::Inputs, _: Tensor, dy: Tensor) -> Self::Inputs {
        let trellis = self.trellis(inputs);
        let ((before, likelihood), (after, _)) = (trellis.forward(), trellis.recurse(trellis.last_state, -1));
        // Each time's sum is the likelihood, but for rounding errors that its states mostly share.
        let shares = select(trellis.is_active, super::softmax(before + trellis.emissions + after), 0);
        let batch = if self.reduction == "mean" { log_probs.dim(1) } else { 1 };
        let scale = reshape_axes(widened(dy), dy.rank(), 0, &[1]) / (trellis.divisor * batch);
        let terms = self.unless_impossible(likelihood, shares) * -scale;
        let zeros = filled(&log_probs.info().with_data_type(terms.data_type()), 0.0);
        let gradient = scatter_elements(zeros, trellis.classes, terms, 2, Some(Reduction::Sum));
        (converted(gradient, log_probs.data_type()), 0.0.into(), 0.0.into(), 0.0.into())
    }
}
