//! Whole ONNX files: loading them, writing them, and the command that runs them.

mod adapted;
mod annotations;
#[cfg(feature = "cli")]
mod broken;
mod cases;
mod classical;
#[cfg(feature = "cli")]
mod command;
mod contrib;
#[cfg(feature = "cli")]
mod converted;
mod cut;
mod export;
#[cfg(feature = "cli")]
mod flags;
mod forgiven;
mod graphcore;
mod halves;
mod images;
mod import;
mod lengths;
mod meanings;
mod message;
mod open;
mod portable;
mod profile;
#[cfg(feature = "cli")]
mod quantizing;
mod recurrent;
mod sequences;
mod tables;

use popart::prelude::*;
use popart::{Result, TensorData, onnx, with_type};

use crate::common::devices;
use message::Message;

fn session(file: &Message) -> Result<InferenceSession> {
    InferenceSession::new(onnx::from_bytes(file.as_ref())?, &Device::cpu())
}

/// Checks a file's results on both devices, and again once it has been exported.
#[track_caller]
fn assert_runs(file: &Message, inputs: &[TensorData], expected: &[TensorData]) -> Result<()> {
    let exported = session(file)?.model_proto(&Vec::from_iter(inputs.iter().map(|input| input.info().clone())))?;
    for (bytes, device) in [file.as_ref(), &exported].into_iter().flat_map(|it| devices().map(|device| (it, device))) {
        let found: Vec<TensorData> = InferenceSession::new(onnx::from_bytes(bytes)?, &device)?.call(inputs)?;
        assert_close(&format!("{device:?}"), &found, expected, 1e-5)?;
    }
    Ok(())
}

/// A tensor's elements, whatever their type.
fn numbers(data: &TensorData) -> Result<Vec<f64>> {
    with_type!(data.data_type(), T in [bool, u8, i8, u16, i16, u32, i32, u64, i64, f16, f32, f64] => {
        Ok(data.as_slice::<T>()?.iter().map(|&x| popart::Element::to_f64(x)).collect())
    })
}

/// Floats may differ by this share of the largest one, and none may be NaN.
#[track_caller]
fn assert_close(label: &str, found: &[TensorData], expected: &[TensorData], tolerance: f64) -> Result<()> {
    for expected in expected {
        assert!(!numbers(expected)?.into_iter().any(f64::is_nan), "{label}: {expected} has NaN");
    }
    assert_close_or_nan(label, found, expected, tolerance)
}

/// As [`assert_close`], but both may have NaN in the same places.
#[track_caller]
fn assert_close_or_nan(label: &str, found: &[TensorData], expected: &[TensorData], tolerance: f64) -> Result<()> {
    assert_eq!(found.len(), expected.len(), "{label}");
    for (index, (found, expected)) in found.iter().zip(expected).enumerate() {
        let (ours, theirs) = (numbers(found)?, numbers(expected)?);
        let largest = theirs.iter().filter(|x| x.is_finite() && expected.data_type().is_float());
        let slack = tolerance * largest.fold(0.0, |largest, x| x.abs().max(largest));
        let is_close =
            ours.iter().zip(&theirs).all(|(a, b)| a == b || (a.is_nan() && b.is_nan()) || (a - b).abs() <= slack);
        assert!(found.info() == expected.info() && is_close, "{label}, output {index}: {found} isn't {expected}");
    }
    Ok(())
}
