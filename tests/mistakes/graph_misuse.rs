use popart::prelude::*;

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

    fn named_for_a_function(x: f32[n]) -> f32[n] {
        syntax(x = x)
    }
}

fn main() {
    let _ = syntax::model();
}
