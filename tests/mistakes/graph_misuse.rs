use popart::prelude::*;

struct Layer;

graph! {
    fn syntax(x: f32[n]) -> f32[n] {
        x @
    }

    fn two_rests(x: f32[..a, ..b]) -> Tensor {
        x
    }

    fn unknown_bound<T: Copy>(x: T[n]) -> T[n] {
        x
    }

    fn untyped_variable(x: f32[n]) -> f32[n] {
        var w = init::zeros();
        x + w
    }

    fn named_before_positional(x: f32[n]) -> f32[n] {
        softmax(axis = 0, x)
    }

    fn required_after_default(x: f32[n], scale: f64 = 1.0, shift: f64) -> f32[n] {
        x * scale + shift
    }

    fn tensor_default(x: f32[n] = 1.0) -> f32[n] {
        x
    }

    unsafe fn unsafe_default(x: f32[n], count: usize = 1) -> f32[n] {
        x * count
    }

    impl Layer {
        fn forward(&self, x: f32[n], scale: f64 = 1.0) -> f32[n] {
            x * scale
        }
    }

    fn unknown_path(x: f32[n]) -> f32[n] {
        ops::no_such_op(x)
    }
}

fn main() {
    let _ = syntax::model();
}
