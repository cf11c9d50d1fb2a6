//! Ops that bring their own code: vertices, tile programs and host functions.

mod bounded;
mod codelets;
mod compute;
mod host_functions;
mod mistakes;
mod op_check;
mod ops;
mod programs;
mod registry;
mod spread;
mod test_vertex;
mod vertices;
mod ways;

use std::fmt::Debug;

use popart::prelude::*;
use popart::{Inputs, Model, Outputs, Result};

use crate::common::devices;

/// The outputs or the error of one call, which both devices must agree on.
#[track_caller]
fn run<O: Outputs + PartialEq + Debug>(model: Model, inputs: impl Inputs + Copy) -> Result<O> {
    let [on_cpu, on_ipu] = devices().map(|device| InferenceSession::new(&model, &device)?.call::<O>(inputs));
    assert_eq!(on_cpu.as_ref().map_err(ToString::to_string), on_ipu.as_ref().map_err(ToString::to_string));
    on_cpu
}

fn f32s(shape: impl AsRef<[usize]>) -> TensorInfo {
    TensorInfo::new(DataType::F32, shape)
}

#[vertex(types(f16, f32), cycles = 6 + 3 * self.out.len())]
struct Scale<'a, T> {
    x: Input<'a, [T]>,
    out: Output<'a, [T]>,
    factor: f32,
}

impl<T: Float> Vertex for Scale<'_, T> {
    fn compute(&mut self) -> bool {
        for (out, &x) in self.out.iter_mut().zip(&self.x) {
            *out = x * T::from_f32(self.factor);
        }
        true
    }
}

/// Adds a scalar. It refuses a negative element, and panics at an infinite one.
#[vertex]
struct Shift<'a> {
    x: InOut<'a, [f32]>,
    by: Input<'a, f32>,
}

impl Vertex for Shift<'_> {
    fn compute(&mut self) -> bool {
        let is_valid = self.x.iter().all(|&x| x >= 0.0);
        for x in &mut self.x {
            assert!(x.is_finite(), "too large");
            *x += *self.by;
        }
        is_valid
    }
}

#[vertex(types(f32, i32), cycles = self.rows.iter().map(|row| 2 + row.len()).sum())]
struct RowSums<'a, T> {
    rows: Input<'a, Ragged<T>>,
    sums: Output<'a, [T]>,
}

impl<T: popart::Element + std::iter::Sum> Vertex for RowSums<'_, T> {
    fn compute(&mut self) -> bool {
        for (sum, row) in self.sums.iter_mut().zip(self.rows.iter()) {
            *sum = row.iter().copied().sum();
        }
        true
    }
}

/// Each worker signs every sixth element.
#[vertex(cycles = 100)]
struct Sign<'a> {
    out: Output<'a, [u32]>,
}

impl MultiVertex for Sign<'_> {
    fn compute(&mut self, worker: usize) -> bool {
        self.out.iter_mut().skip(worker).step_by(popart::tiles::WORKERS).for_each(|out| *out = worker as u32);
        true
    }
}
