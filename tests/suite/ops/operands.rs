//! The table's lines on other operands: empty, long, of another rank or of another type.
//!
//! An op must refuse those, or else give the same values and gradients in every setting. Refusing them all won't do.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use fastrand::Rng;
use popart::ndarray::ArrayD;
use popart::ops::sum;
use popart::{DataType, Result, Tensor, TensorData, grad};

use super::cases::CASES;
use super::table::Case;
use super::{assert_no_faults, epsilon, is_near, model, seeds, settings, typed, values};

const MAX_ELEMENTS: usize = 50_000;
/// The draws within which every line must accept some operands.
const MAX_DRAWS: usize = 2000;
/// The share of first draws that must be accepted.
const MIN_ACCEPTED: f64 = 0.6;

/// The refusals that come only when a program is compiled or run.
const LATE_REFUSALS: [&str; 5] = ["out of range", "rows of weights", "a grid of", "`theta` is", "`size` is"];

/// Equal lengths stay equal, so that most ops accept the result. Elements are drawn from those that there were.
fn varied(inputs: &[TensorData], random: &mut Rng) -> Option<Vec<TensorData>> {
    use DataType::{BF16, Bool, F16, F32, F64, I8, I16, I32, I64, U8, U64};
    let mut length = |old| random.choice([0, 1, 1, old, old, old, old, 2 * old, 2 * old, 17, 32, 70]).unwrap();
    let lengths: Vec<_> = (0..10).map(&mut length).collect();
    let float = random.choice([F32, F32, F32, F32, F32, F64, F16, BF16, I32, U8, Bool])?;
    let integer = random.choice([I64, I32, I16, I8, U8, U64])?;
    let vary = |input: &TensorData| {
        let mut shape: Vec<_> = input.shape().iter().map(|&old| lengths[old]).collect();
        match random.u8(..16) {
            0 => shape.clear(),
            1 => shape.insert(0, lengths[1]),
            2 => _ = shape.pop(),
            _ => {}
        }
        let data_type = match input.data_type() {
            F32 => float,
            Bool => Bool,
            _ => integer,
        };
        let old = Vec::from_iter(values(input));
        let element = || random.choice(&old).copied().unwrap_or(1.0);
        let is_small = shape.iter().product::<usize>() <= MAX_ELEMENTS;
        is_small.then(|| typed(&ArrayD::from_shape_simple_fn(shape, element), data_type))
    };
    inputs.iter().map(vary).collect()
}

/// The results, and then the float inputs' gradients.
fn with_gradients(case: &Case, inputs: &[Tensor]) -> Vec<Tensor> {
    let floats = |tensors: &[Tensor]| Vec::from_iter(tensors.iter().copied().filter(|it| it.data_type().is_float()));
    let results = (case.body)(inputs);
    let objective = floats(&results).into_iter().map(|y| sum(y * y)).reduce(|a, b| a + b);
    let gradients = objective.map_or_else(Vec::new, |objective| grad(objective, floats(inputs)));
    [results, gradients].concat()
}

/// The first element that differs by more than rounding explains.
fn difference(found: &TensorData, expected: &TensorData) -> Option<String> {
    if found.info() != expected.info() {
        return Some(format!("{}, not {}", found.info(), expected.info()));
    }
    let (epsilon, found, expected) = (epsilon(found.data_type()), values(found), values(expected));
    let largest = expected.iter().filter(|it| it.is_finite()).fold(1.0, |largest, it| it.abs().max(largest));
    let allowed = epsilon.sqrt() * largest;
    let differs = |(found, expected): &(&f64, &f64)| !is_near(**found, **expected, allowed);
    found.iter().zip(&expected).find(differs).map(|(found, expected)| format!("{found}, not {expected}"))
}

/// Whether the operands are accepted, or else the fault.
fn accepts(case: &Case, inputs: &[TensorData]) -> Result<bool, String> {
    if let Err(refusal) = model(inputs, case.body) {
        return if refusal.message().contains("panicked") { Err(refusal.to_string()) } else { Ok(false) };
    }
    let [cpu, ipu, plain, _] =
        settings().map(|setting| move || -> Result<_> { setting.run(inputs, |inputs| with_gradients(case, inputs)) });
    let expected = plain();
    let fault = [("CPU", cpu()), ("IPU", ipu())].into_iter().find_map(|(device, found)| match (found, &expected) {
        (Ok(found), Ok(expected)) => found.iter().zip(expected).enumerate().find_map(|(index, (found, expected))| {
            Some(format!("on the {device}, tensor {index} has {}", difference(found, expected)?))
        }),
        (Err(error), Err(_)) if LATE_REFUSALS.iter().any(|text| error.message().contains(text)) => None,
        (Err(error), _) => Some(format!("on the {device}: {error}")),
        (_, Err(error)) => Some(format!("without patterns: {error}")),
    });
    fault.map_or(Ok(expected.is_ok()), Err)
}

/// How many times operands are drawn until the line accepts some, or else the fault.
fn draws_needed(case: &Case, seed: u64) -> Result<usize, String> {
    // A new line leaves the others' operands as they were.
    let mut random = Rng::with_seed(BuildHasherDefault::<DefaultHasher>::default().hash_one((seed, case.source)));
    let usual = case.inputs(DataType::F32);
    let is_new = |inputs: &Vec<TensorData>| inputs.iter().map(TensorData::info).ne(usual.iter().map(TensorData::info));
    let draws = std::iter::repeat_with(|| varied(&usual, &mut random)).flatten().filter(is_new);
    for (count, inputs) in (1..=MAX_DRAWS).zip(draws) {
        let infos: Vec<_> = inputs.iter().map(|input| input.info().to_string()).collect();
        if accepts(case, &inputs)
            .map_err(|fault| format!("{seed}: {} of {}: {fault}", case.source, infos.join(", ")))?
        {
            return Ok(count);
        }
    }
    Err(format!("{seed}: {} refuses all other operands", case.source))
}

#[test]
fn ops_refuse_other_operands_or_agree_on_them() {
    let trials = seeds(2).flat_map(|seed| CASES.iter().map(move |case| (seed, case)));
    let outcomes: Vec<_> =
        trials.filter(|(_, case)| !case.inputs.is_empty()).map(|(seed, case)| draws_needed(case, seed)).collect();
    assert_no_faults(outcomes.iter().cloned().filter_map(Result::err));
    let share = outcomes.iter().filter(|&draws| *draws == Ok(1)).count() as f64 / outcomes.len() as f64;
    assert!(share >= MIN_ACCEPTED, "only {share:.2} of the first draws are accepted");
}
