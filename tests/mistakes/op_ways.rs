use popart::Result;
use popart::prelude::*;
use popart::shape::{Accept, Dim, Ruling, Shape, Value};

#[custom_op(signature = (x: f32[n], gain: Option<f32[n]>) -> (f32[n], f32[]))]
struct Flat;

impl Grow for Flat {
    fn grow(&self, _: &mut TileGraph, _x: View, _gain: Option<View>, _: (View, View)) -> Result<()> {
        Ok(())
    }
}

impl Compute for Flat {
    fn scratch(&self, _: (TensorInfo, Option<TensorInfo>)) -> popart::Scratch {
        popart::Scratch::new()
    }

    /// It lacks its outputs.
    fn compute(&self, _: (Operand, Option<Operand>)) -> Result<()> {
        Ok(())
    }
}

#[custom_op(signature = (x: f32[n], y: f32[n]) -> f32[n])]
struct Mistyped;

impl Grow for Mistyped {
    fn grow(&self, _: &mut TileGraph, _: View, _: View) -> Result<()> {
        Ok(())
    }
}

#[custom_op(signature = (x) -> _, inline)]
struct Inlined;

impl Compute for Inlined {
    fn compute(&self, _: Operand, _: OperandMut) -> Result<()> {
        Ok(())
    }
}

#[custom_op(signature = (x: f32[n]) -> f32[..=n])]
struct NoLength;

#[custom_op(signature = (x: f32[..=n]) -> f32[])]
struct BoundedInput;

#[custom_op(signature = (x) -> _, rule = repeated_shape)]
struct Repeated {
    times: usize,
}

const fn repeated_shape(x: Shape, times: Value) -> Ruling {
    Accept(if let Some(times) = times.count() { x.push(Dim::Known(times)) } else { Shape::UNKNOWN })
}

graph! {
    fn counted(x: f32[n]) -> Tensor {
        repeated(x, 3)
    }
}

fn main() {}
