//! Connectionist temporal classification.
//!
//! A target of `s` labels is a row of `2 s + 1` states, with a blank before, between and after the labels. An alignment
//! stays in its state or moves to the next at each time, and may skip a blank between two labels that differ.

use super::losses::{loss_shape, reduced_loss};
use super::prelude::*;
use crate::ir::repeat;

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

const NEVER: f64 = f64::NEG_INFINITY;

/// The states of a batch. Probabilities are logarithms, and every tensor broadcasts to `[time, batch, states]`.
struct Lattice {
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
    fn lattice(&self, (log_probs, targets, input_lengths, target_lengths): <Self as Op>::Inputs) -> Lattice {
        let (log_probs, [times, batch, labels]) =
            (widened(log_probs), [log_probs.dim(0), targets.dim(0), targets.dim(1)]);
        let checked =
            |lengths, most| reshaped(take_axis(iota(DataType::I64, most + 1, 0), lengths, 0, false), &[1, batch, 1]);
        let (input_lengths, lengths) = (checked(input_lengths, times), checked(target_lengths, labels));
        let targets =
            select(less(iota(DataType::I64, labels, 0), lengths), converted(targets, DataType::I64), self.blank);
        let blanks = filled(&TensorInfo::new(DataType::I64, [1, batch, labels + 1, 1]), self.blank as f64);
        let after = reshape_axes(concatenate(&[targets, sliced(squeezed(blanks, &[3]), 2, 0, 1)], 2), 3, 0, &[1]);
        let classes =
            sliced(reshape_axes(concatenate(&[blanks, after], 3), 2, 2, &[2 * labels + 2]), 2, 0, 2 * labels + 1);
        let each_time = broadcasted(classes, &[times, batch, 2 * labels + 1]);
        let divisor = if self.reduction == "mean" { maximum(lengths, 1) } else { 1.into() };
        Lattice {
            classes: each_time,
            emissions: gather_elements(log_probs, each_time, 2, false),
            skips: not_equal(classes, shifted(classes, 2, 2, self.blank as f64)),
            is_active: less(iota(DataType::I64, times, 2), input_lengths),
            last_state: lengths * 2,
            divisor: converted(divisor, log_probs.data_type()),
        }
    }

    fn unless_impossible(&self, likelihood: Tensor, value: Tensor) -> Tensor {
        if self.zero_infinity { select(equal(likelihood, NEVER), 0, value) } else { value }
    }
}

impl Lattice {
    /// The probabilities after one move, forwards if `direction` is 1 and backwards if it is -1.
    fn moved(&self, at: Tensor, direction: isize) -> Tensor {
        let allowed = |at| select(self.skips, at, NEVER);
        let skipped =
            if direction > 0 { allowed(shifted(at, 2, 2, NEVER)) } else { shifted(allowed(at), 2, -2, NEVER) };
        logaddexp(logaddexp(at, shifted(at, 2, direction, NEVER)), skipped)
    }

    /// Walks through time from one state. Gives the probability of arriving in each state at each time, and at the end.
    fn sweep(&self, start: Tensor, direction: isize) -> (Tensor, Tensor) {
        let (info, times) = (self.emissions.info(), self.emissions.dim(0));
        let is_start = equal(iota(DataType::I64, info.shape()[2], 0), start);
        let first = select(is_start, 0, filled(&info.with_length(0, 1), NEVER));
        let time = Tensor::from(if direction > 0 { 0 } else { times - 1 });
        let (_, last, arrivals) = repeat(times, (time, first, filled(&info, 0.0)), |(time, at, arrivals)| {
            let (now, arrived) = (|x| dynamic_slice(x, time, 1), self.moved(at, direction));
            let next = select(now(self.is_active), arrived + now(self.emissions), at);
            (time + direction, next, dynamic_update(arrivals, arrived, time))
        });
        (arrivals, self.moved(last, direction))
    }

    /// The forward arrivals, and each target's probability.
    fn forward(&self) -> (Tensor, Tensor) {
        let (arrivals, at_end) = self.sweep(0.into(), 1);
        (arrivals, gather_elements(at_end, self.last_state, 2, false))
    }
}

impl Expand for CtcLoss {
    fn expand(&self, inputs: Self::Inputs) -> Tensor {
        let lattice = self.lattice(inputs);
        let (_, likelihood) = lattice.forward();
        let terms = squeezed(self.unless_impossible(likelihood, -likelihood) / lattice.divisor, &[0, 2]);
        converted(reduced_loss(terms, &self.reduction), inputs.0.data_type())
    }
}

/// Minus the share of the alignments that pass through each class at each time.
impl Grad for CtcLoss {
    fn grad(&self, inputs @ (log_probs, ..): Self::Inputs, _: Tensor, dy: Tensor) -> Self::Inputs {
        let lattice = self.lattice(inputs);
        let ((before, likelihood), (after, _)) = (lattice.forward(), lattice.sweep(lattice.last_state, -1));
        let shares = select(lattice.is_active, exp(before + lattice.emissions + after - likelihood), 0);
        let batch = if self.reduction == "mean" { log_probs.dim(1) } else { 1 };
        let scale = reshape_axes(widened(dy), dy.rank(), 0, &[1]) / (lattice.divisor * batch);
        let terms = self.unless_impossible(likelihood, shares) * -scale;
        let zeros = filled(&log_probs.info().with_data_type(terms.data_type()), 0.0);
        let gradient = scatter_elements(zeros, lattice.classes, terms, 2, Some(Reduction::Sum));
        (converted(gradient, log_probs.data_type()), 0.0.into(), 0.0.into(), 0.0.into())
    }
}
