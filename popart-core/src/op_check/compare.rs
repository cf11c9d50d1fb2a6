//! Saying where two sets of outputs differ.

use crate::types::{DataType, Result, TensorData, TensorInfo, bail, ensure};

/// What rounding may do in the narrowest float among these.
pub fn default_tolerance<'a>(infos: impl Iterator<Item = &'a TensorInfo>) -> f64 {
    let tolerance = |info: &TensorInfo| match info.data_type() {
        DataType::BF16 => 5e-2,
        DataType::F16 => 1e-2,
        DataType::F32 => 1e-4,
        _ => 1e-10,
    };
    infos.map(tolerance).fold(0.0, f64::max)
}

/// Floats may differ by `tolerance`, and anything else not at all. One NaN equals another.
pub fn outputs(found: &[TensorData], expected: &[TensorData], tolerance: f64) -> Result<()> {
    ensure!(found.len() == expected.len(), "there are {} outputs, and not {}", found.len(), expected.len());
    for (number, (found, expected)) in found.iter().zip(expected).enumerate() {
        let info = expected.info();
        ensure!(found.info() == info, "output {number} is {}, and not {info}", found.info());
        let ([values, wanted], size) = ([found.to_f64s()?, expected.to_f64s()?], info.data_type().size());
        let largest = wanted.iter().filter(|it| it.is_finite()).fold(0.0, |largest, it| it.abs().max(largest));
        let differs = |&index: &usize| {
            let (a, b, bytes) = (values[index], wanted[index], index * size..(index + 1) * size);
            let is_near =
                (b.is_finite() && (a - b).abs() <= tolerance * (b.abs() + 0.1 * largest)) || (a.is_nan() && b.is_nan());
            found.bytes()[bytes.clone()] != expected.bytes()[bytes] && !(info.data_type().is_float() && is_near)
        };
        let mut wrong = (0..info.elements()).filter(differs);
        if let Some(first) = wrong.next() {
            let shortest = |it: f64| {
                if f64::from(it as f32) == it && it.fract() != 0.0 { (it as f32).to_string() } else { it.to_string() }
            };
            let [value, wanted] = [values[first], wanted[first]].map(shortest);
            let (place, count, all) = (info.position(first), 1 + wrong.count(), info.elements());
            bail!("output {number} at {place:?} is {value}, and not {wanted} ({count} of {all} elements differ)");
        }
    }
    Ok(())
}
