//! `graph!` and `#[custom_op]`.

mod accepted;
mod custom_ops;
mod defaults;
mod forms;
mod late_errors;
mod methods;
mod mistakes;
mod sharing;
mod subscripts;
mod variables;

use popart::{DataType, InferenceSession, Inputs, Model, Outputs, TensorInfo};

use crate::common::devices;

/// The outputs of one call, which both devices must agree on.
#[track_caller]
fn run<O: Outputs + PartialEq + std::fmt::Debug>(model: Model, inputs: impl Inputs + Copy) -> O {
    let [on_cpu, on_ipu] = devices().map(|device| InferenceSession::new(&model, &device)?.call::<O>(inputs));
    let on_cpu = on_cpu.unwrap();
    assert_eq!(on_cpu, on_ipu.unwrap());
    on_cpu
}

/// Builds the graph for `f32` inputs of these shapes.
fn build(model: Model, shapes: &[&[usize]]) -> popart::Result<popart::Ir> {
    model.ir(&Vec::from_iter(shapes.iter().map(|shape| TensorInfo::new(DataType::F32, shape))))
}
