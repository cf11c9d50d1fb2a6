//! Errors keep their causes.

use std::error::Error as _;
use std::num::ParseIntError;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::{fs, io};

use popart::ndarray::ShapeError;
use popart::prelude::*;
use popart::{Arrays, Error, ErrorKind, Operand, OperandMut, Result, WeightFile, onnx};

use crate::common::devices;

/// The source of a clone of the error, whose message must say it once.
#[track_caller]
fn source<E: std::error::Error + 'static, T>(result: Result<impl Sized>, read: impl FnOnce(&E) -> T) -> T {
    let error = result.err().expect("it should fail").clone();
    let source = error.source().and_then(|source| source.downcast_ref::<E>()).expect("it has a source of that type");
    assert_eq!(error.to_string().matches(&source.to_string()).count(), 1, "{error}");
    read(source)
}

#[test]
fn an_error_can_be_shared() {
    fn shareable<E: Clone + Send + Sync + UnwindSafe + RefUnwindSafe>(error: E) -> E {
        error
    }
    assert!(shareable(Error::new("no cause")).source().is_none());
}

#[test]
fn a_file_that_is_missing_keeps_its_io_error() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let [absent, index] = ["absent", "index.json"].map(|name| folder.path().join(name));
    fs::write(&index, r#"{"weight_map": {"w": "absent"}}"#)?;
    let outcomes = [
        onnx::load(&absent).map(drop),
        onnx::inspect(&absent).map(drop),
        WeightFile::new(&absent).read().map(drop),
        WeightFile::new(&index).read().map(drop),
    ];
    for outcome in outcomes {
        assert_eq!(outcome.as_ref().map_err(Error::kind), Err(ErrorKind::Io));
        assert_eq!(source(outcome, io::Error::kind), io::ErrorKind::NotFound);
    }
    source(Arrays::new().save(index.join("under a file")), io::Error::kind);
    Ok(())
}

#[test]
fn a_damaged_file_keeps_its_decoders_error() -> Result<()> {
    source(onnx::from_bytes(b"\x3a\x7f\x01"), |_: &prost::DecodeError| ());
    let folder = tempfile::tempdir()?;
    for (name, content) in [("index.json", &b"{"[..]), ("weights.safetensors", b"\x01\0\0\0\0\0\0\0{")] {
        fs::write(folder.path().join(name), content)?;
        assert!(source(WeightFile::new(folder.path().join(name)).read(), serde_json::Error::is_eof));
    }
    Ok(())
}

#[test]
fn a_shape_error_is_kept() {
    let ragged = Array2::from_shape_vec((2, 2), vec![0f32; 3]).map_err(Error::from);
    assert_eq!(source(ragged, ShapeError::kind), popart::ndarray::ErrorKind::OutOfBounds);
}

#[custom_op(domain = "test.errors", signature = (x: f32[n]) -> f32[n])]
struct Unparsable;

impl Compute for Unparsable {
    fn compute(&self, _: Operand<'_>, _: OperandMut<'_>) -> Result<()> {
        "none".parse::<u8>().map(drop).map_err(Error::other)
    }
}

graph! {
    fn parses(x: f32[n]) -> f32[n] {
        unparsable(x)
    }
}

#[test]
fn a_users_own_error_reaches_the_caller() -> Result<()> {
    for device in devices() {
        let outcome = InferenceSession::new(parses::model(), &device)?.call::<Array1<f32>>(array![1f32]);
        assert_eq!(outcome.as_ref().map_err(Error::kind), Err(ErrorKind::Run));
        assert_eq!(Err(source(outcome, ParseIntError::clone)), "none".parse::<u8>());
    }
    Ok(())
}
