//! Testing a user's op against itself.

mod case;
mod compare;
mod generate;
mod rule;

use std::ops::Range;

use fastrand::Rng;

use self::case::Case;
use self::generate::{Aim, Generator};
use crate::ir::{Attributes, OpCall, Schema};
use crate::session::{Inputs, owned_inputs};
use crate::trace::Op;
use crate::types::{DataType, Error, Origin, Result, TensorData, ensure};

/// A generated case with more elements than this has no gradient checked, which takes a hundred runs.
const MAX_DIFFERENTIATED: usize = 4096;

/// Tests an op: `OpCheck::new(Leaky::new()).run_generated()?`.
///
/// | What | Is compared with |
/// |---|---|
/// | Each of `Expand`, `Compute` and `Grow` that it has, on both devices | The first of them on the CPU |
/// | Each on several threads | Itself on one, with no tolerance |
/// | Its shape rule, with parts of the inputs unknown as under `cargo check` | The outputs |
/// | Its gradient on both devices, if it has one | Finite differences, as in [`GradientCheck`](crate::gradient_check::GradientCheck) |
/// | The op, exported to ONNX and loaded again | The first way on the CPU |
///
/// The error lists all that differs, each with the first element where it does.
#[derive(Clone, Debug)]
#[must_use]
pub struct OpCheck {
    schema: &'static Schema,
    attributes: Attributes,
    origin: Origin,
    tolerance: Option<f64>,
    checks_gradient: bool,
    types: Vec<DataType>,
    range: Option<Range<f64>>,
}

impl OpCheck {
    /// A check of an op with these attributes.
    #[track_caller]
    pub fn new<O: Op>(op: O) -> Self {
        let (schema, attributes, origin) = (O::schema(), op.attributes(), Origin::here(O::schema().function));
        Self { schema, attributes, origin, tolerance: None, checks_gradient: true, types: Vec::new(), range: None }
    }

    /// Sets the error that is allowed in floats, relative to an element plus a tenth of the largest. By default it follows
    /// the narrowest float of the inputs and outputs: 1e-10 for `f64`, 1e-4 for `f32`, 1e-2 for `f16` and 5e-2 for `bf16`.
    /// Gradients have `GradientCheck`'s defaults, unless this is set.
    pub fn tolerance(self, tolerance: f64) -> Self {
        Self { tolerance: Some(tolerance), ..self }
    }

    /// Leaves out the gradient, for an op whose `Grad` differs from its slope on purpose.
    pub fn without_gradient(self) -> Self {
        Self { checks_gradient: false, ..self }
    }

    /// Generates inputs of each of these element types, where the op takes them. By default it is `f32`. Halves
    /// have no gradient checked.
    pub fn types(self, types: impl IntoIterator<Item = DataType>) -> Self {
        Self { types: types.into_iter().collect(), ..self }
    }

    /// Generates floats in this range, or integers if the op takes no floats. By default floats are from -2 to 2, and
    /// integers are small.
    pub fn range(self, range: Range<f64>) -> Self {
        Self { range: Some(range), ..self }
    }

    /// Checks it on these inputs.
    pub fn run(&self, inputs: impl Inputs) -> Result<()> {
        self.case(owned_inputs(&inputs)?)?.check(self.tolerance, self.checks_gradient)
    }

    /// Checks it on inputs from empty to some thousands of elements, of the types and shapes that its rule accepts. They
    /// are the same in every run.
    pub fn run_generated(&self) -> Result<()> {
        let (function, is_range) =
            (self.schema.function, |it: &Range<f64>| it.start < it.end && (it.end - it.start).is_finite());
        ensure!(
            self.range.as_ref().is_none_or(is_range),
            "the range of generated elements must be finite, and not empty"
        );
        for wanted in self.types.iter().copied().map(Some).chain(self.types.is_empty().then_some(None)) {
            let (schema, attributes, range) = (self.schema, &self.attributes, self.range.clone());
            let mut generator = Generator { schema, attributes, wanted, range, random: Rng::with_seed(0) };
            let not_found =
                |error: Error| error.context(format_args!("no inputs were found for {function}, so give `run` some"));
            for (aim, case) in generator.cases(&|inputs| self.case(inputs)).map_err(not_found)? {
                // An op may refuse these, as long as all of its ways do.
                if matches!(aim, Aim::Empty | Aim::Whole) && case.is_refused() {
                    continue;
                }
                // Whole numbers lie on corners, and halves are too coarse for inputs that nobody chose.
                let is_smooth = aim != Aim::Whole && wanted.is_none_or(|wanted| !wanted.is_half());
                let checks_gradient = self.checks_gradient && is_smooth && case.elements() <= MAX_DIFFERENTIATED;
                let hint = |error: Error| {
                    error.reworded(|it| format!("{it}\nThe inputs were generated, and `range` sets their values."))
                };
                case.check(self.tolerance, checks_gradient).map_err(hint)?;
            }
        }
        Ok(())
    }

    fn case(&self, inputs: Vec<Option<TensorData>>) -> Result<Case> {
        ensure!(self.tolerance.is_none_or(|tolerance| tolerance >= 0.0), "a tolerance is a number from 0 up");
        let call = OpCall::new(self.schema, self.attributes.clone(), &inputs);
        Case::new(call, self.origin.clone(), inputs.into_iter().flatten().collect())
    }
}

/// Numbers from a range, which are the same in every run.
#[cfg(test)]
pub(crate) fn noise(shape: &[usize], range: Range<f32>) -> ndarray::ArrayD<f32> {
    let mut random = Rng::with_seed(shape.len() as u64);
    ndarray::ArrayD::from_shape_simple_fn(shape, || range.start + random.f32() * (range.end - range.start))
}
