//! The built-in ops: their values, their gradients and their errors, alone and in generated graphs.

mod cases;
mod checker;
mod element_types;
mod generated;
mod mistakes;
mod operands;
mod pitfalls;
mod selections;
#[expect(dead_code, reason = "only the names are read")]
#[path = "../../../benches/sweep/rows.rs"]
mod sweep;
mod table;

use std::ops::Range;

use popart::half::{bf16, f16};
use popart::ndarray::ArrayD;
use popart::{
    Builder, DataType, Device, Element, InferenceSession, Model, Patterns, Result, SessionOptions, Tensor, TensorData,
};

/// Evaluates an expression with `T` naming the Rust type of a `DataType`.
macro_rules! with_element {
    ($data_type:expr, $body:expr) => {
        with_element!($data_type, $body, Bool bool, U8 u8, U16 u16, U32 u32, U64 u64, I8 i8, I16 i16, I32 i32, I64 i64,
            F16 f16, BF16 bf16, F32 f32, F64 f64)
    };
    ($data_type:expr, $body:expr, $($variant:ident $type:ty),*) => {
        match $data_type {
            $(DataType::$variant => {
                type T = $type;
                $body
            })*
            other => panic!("{other} has no Rust type"),
        }
    };
}
use with_element;

/// The nearest array of a type.
fn typed(values: &ArrayD<f64>, data_type: DataType) -> TensorData {
    with_element!(data_type, values.mapv(<T as Element>::from_f64).into())
}

fn values(data: &TensorData) -> ArrayD<f64> {
    with_element!(data.data_type(), data.view::<T>().unwrap().mapv(<T as Element>::to_f64))
}

/// The distance between a type's numbers near 1, or 0 if it is exact.
fn epsilon(data_type: DataType) -> f64 {
    match data_type {
        DataType::F16 => f16::EPSILON.into(),
        DataType::BF16 => bf16::EPSILON.into(),
        DataType::F32 => f32::EPSILON.into(),
        DataType::F64 => f64::EPSILON,
        _ => 0.0,
    }
}

/// Whether two numbers are within `allowed` of each other, or are the same infinity, or are both NaN.
fn is_near(found: f64, expected: f64, allowed: f64) -> bool {
    found == expected
        || (found.is_nan() && expected.is_nan())
        || (expected.is_finite() && (found - expected).abs() <= allowed)
}

/// A device, with or without patterns.
struct Setting {
    name: &'static str,
    device: Device,
    patterns: Patterns,
}

/// Both devices, each with patterns on and off.
fn settings() -> [Setting; 4] {
    let [cpu, ipu] = crate::common::devices();
    [
        Setting { name: "CPU", device: cpu.clone(), patterns: Patterns::default() },
        Setting { name: "IPU", device: ipu.clone(), patterns: Patterns::default() },
        Setting { name: "CPU, no patterns", device: cpu, patterns: Patterns::none() },
        Setting { name: "IPU, no patterns", device: ipu, patterns: Patterns::none() },
    ]
}

impl Setting {
    fn session(&self, model: Model) -> Result<InferenceSession> {
        let mut options = SessionOptions::default();
        options.patterns = self.patterns.clone();
        InferenceSession::builder(model, &self.device).options(options).build()
    }

    fn run(&self, inputs: &[TensorData], body: impl FnOnce(&[Tensor]) -> Vec<Tensor>) -> Result<Vec<TensorData>> {
        self.session(model(inputs, body)?)?.call(inputs)
    }
}

/// The model that `body` records on inputs like these.
fn model(inputs: &[TensorData], body: impl FnOnce(&[Tensor]) -> Vec<Tensor>) -> Result<Model> {
    let mut builder = Builder::new();
    let input = |(index, data): (usize, &TensorData)| builder.input(&format!("x{index}"), data.info().clone());
    let tensors: Vec<_> = inputs.iter().enumerate().map(input).collect();
    for (index, output) in body(&tensors).into_iter().enumerate() {
        builder.output(&format!("y{index}"), output);
    }
    builder.finish()
}

/// The seeds of a property test: the first `quick`, unless `POPART_SEEDS` is a range such as `100..5000`.
fn seeds(quick: u64) -> Range<u64> {
    let Ok(range) = std::env::var("POPART_SEEDS") else { return 0..quick };
    let (start, end) = range.split_once("..").expect("POPART_SEEDS is a range, such as 100..5000");
    start.parse().unwrap()..end.parse().unwrap()
}

/// Fails with every fault, so that one run shows them all.
#[track_caller]
fn assert_no_faults(faults: impl IntoIterator<Item = String>) {
    let faults: Vec<_> = faults.into_iter().collect();
    assert!(faults.is_empty(), "{} faults:\n{}", faults.len(), faults.join("\n"));
}
