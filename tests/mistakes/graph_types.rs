use popart::prelude::*;

graph! {
    fn unknown_attribute(x: f32[n]) -> f32[n] {
        sum(x[.., None], axes = 1)
    }

    fn wrong_attribute(x: f32[n]) -> f32[n] {
        softmax(x, axis = "last")
    }

    fn device_condition(x: f32[]) -> f32[] {
        if x > 0.0 { x } else { -x }
    }

    fn device_range(x: f32[n], from: i32[]) -> Tensor {
        x[from.., ...]
    }

    fn unknown_function(x: f32[n]) -> f32[n] {
        not_defined_anywhere(x)
    }

    fn unknown_dimension(x: f32[n]) -> f32[m] {
        x
    }

    fn unknown_constant(x: f32[n, WIDTH]) -> Tensor {
        x
    }

    fn scalar_for_tensor() -> Tensor {
        unknown_attribute(1.0)
    }

    fn wrong_initialiser(x: f32[2]) -> f32[2] {
        var w: f32[2] = array![1_i32, 2];
        x + w
    }
}

fn main() {}
