//! Recognising attention masks and position encodings by their values. Each test gives up early on a learnt tensor.

use crate::types::{Bits, DataType, Element, TensorData, with_element};

/// An additive mask hides a score with this value or less.
const MASKED: f64 = -1e4;
/// How many elements are searched for such a value.
const SAMPLE: usize = 1 << 12;

fn values(data: &TensorData) -> Box<dyn Iterator<Item = f64> + '_> {
    values_from(data, 0)
}

fn values_from(data: &TensorData, first: usize) -> Box<dyn Iterator<Item = f64> + '_> {
    with_element!(data.data_type(), T => Box::new(T::from_bytes(data.bytes())[first..].iter().map(|&x| Element::to_f64(x))),
        _ => Box::new(std::iter::empty()))
}

fn is_masked(x: f64) -> bool {
    x <= MASKED || !x.is_finite()
}

/// Whether it starts or ends with values that hide scores.
pub fn has_masked(data: &TensorData) -> bool {
    let end = values_from(data, data.info().elements().saturating_sub(SAMPLE));
    values(data).take(SAMPLE).chain(end).any(is_masked)
}

/// Whether it holds such values and zeros, and nothing else.
pub fn is_additive_mask(data: &TensorData) -> bool {
    has_masked(data) && values(data).all(|x| x == 0.0 || is_masked(x))
}

/// Whether it is a mask that hides nothing: zeros that all heads share. A learnt bias that starts as zeros
/// has an axis for the heads.
pub fn is_open_mask(data: &TensorData) -> bool {
    matches!(data.shape(), [.., 1, _, _]) && values(data).all(|x| x == 0.0)
}

/// Whether it is one number: the square root or the fourth root of a length, or the reciprocal of that.
pub fn is_root_of_length(data: &TensorData) -> bool {
    let slack = if data.data_type().size() < 4 { 2e-2 } else { 1e-5 };
    let is_length = |x: f64| x > 1.5 && (x - x.round()).abs() <= slack * x;
    data.info().elements() == 1 && values(data).any(|x| [2, 4, -2, -4].iter().any(|&power| is_length(x.powi(power))))
}

/// Whether it holds zeros and one other value, and nothing else.
pub fn is_binary(data: &TensorData) -> bool {
    let Some(other) = values(data).find(|&x| x != 0.0) else { return false };
    data.info().elements() > 2 && values(data).all(|x| x == 0.0 || x == other) && values(data).any(|x| x == 0.0)
}

/// Whether it starts as an arithmetic or a geometric progression, as ALiBi's biases and rotary frequencies do.
pub fn is_progression(data: &TensorData) -> bool {
    let mut start: Vec<_> = values(data).take(SAMPLE).filter(|&x| x > MASKED).collect();
    start.dedup();
    start.truncate(64);
    let is_regular = |&&[a, b, c]: &&[f64; 3]| {
        let slack = 0.03 * (c - a).abs();
        (b - (a + c) / 2.0).abs() <= slack || (a * c > 0.0 && (b - (a * c).sqrt().copysign(a)).abs() <= slack)
    };
    // Half must fit. The pattern breaks where a row ends, and where long wavelengths have been rescaled.
    start.len() > 2 && 2 * start.array_windows().filter(is_regular).count() >= start.len() - 2
}

/// Whether it holds sines and cosines of positions, at several frequencies.
pub fn is_sinusoidal(data: &TensorData) -> bool {
    const ROWS: usize = 16;
    let lengths: Vec<_> = data.shape().iter().copied().filter(|&length| length > 1).collect();
    let &[.., rows @ (4..), width] = &lengths[..] else { return false };
    // The first rows may be set aside for padding, or for a class token.
    let count = if rows > 8 { ROWS.min(rows - 3) } else { rows };
    let last: Vec<_> = values_from(data, data.info().elements().saturating_sub(count * width)).collect();
    let slack = if data.data_type() == DataType::BF16 { 2e-2 } else { 4e-3 };
    let largest = last.iter().fold(0.0, |largest, x| x.abs().max(largest));
    if !(0.5..1.5).contains(&largest) {
        return false;
    }
    let factors: Option<Vec<_>> =
        (0..width).map(|at| recurrence(&Vec::from_iter(last[at..].iter().copied().step_by(width)), slack)).collect();
    let differ = |factors: Vec<f64>| {
        let fastest = factors.iter().copied().fold(f64::INFINITY, f64::min);
        fastest < 1.95 && factors.iter().any(|factor| factor - fastest > 0.04)
    };
    // A grid's rows follow no one recurrence, but the squares of each sine and its cosine still sum to 1.
    let is_paired =
        |row: &[f64]| (2.0 * row.iter().map(|x| x * x).sum::<f64>() / width as f64 - 1.0).abs() < slack / 2.0;
    factors.is_some_and(differ) || last.chunks(width).all(is_paired)
}

/// `2 cos ω`, if a line is a sinusoid of frequency `ω`: each element's neighbours sum to that multiple of it.
fn recurrence(line: &[f64], slack: f64) -> Option<f64> {
    let sum = |term: fn(&[f64; 3]) -> f64| line.array_windows().map(term).sum::<f64>();
    let energy = sum(|[_, b, _]| b * b);
    let factor = if energy > 0.0 { sum(|[a, b, c]| (a + c) * b) / energy } else { 2.0 };
    line.array_windows().all(|[a, b, c]| (a + c - factor * b).abs() <= slack).then_some(factor)
}
