use popart::prelude::*;

const HIDDEN: usize = 128;
const SIZES: [usize; 2] = [784, 100];

mod layers {
    popart::graph! {
        pub fn head(x: f32[batch, 64]) -> f32[batch, 10] {
            x[.., ..10]
        }
    }
}

use layers::head;

graph! {
    fn dense(x: f32[batch, inputs], width: usize) -> f32[batch, width] {
        var w: f32[inputs, width] = init::he_normal();
        x @ w
    }

    fn inner_dimensions(x: f32[batch, 784]) -> f32[batch, 10] {
        var w: f32[HIDDEN, 10] = init::he_normal();
        var b: f32[11] = init::zeros();
        x @ w + b
    }

    fn broadcasting(x: f32[batch, 2 * HIDDEN], b: f32[HIDDEN]) -> Tensor {
        x * 2.0 - b
    }

    fn element_types(x: f32[n], y: f16[n]) -> Tensor {
        x > y
    }

    fn element_class(x: f32[batch, 10], labels: f32[batch]) -> f32[] {
        cross_entropy(x, labels)
    }

    fn axis(x: f32[batch, 10]) -> Tensor {
        softmax(x, axis = 2)
    }

    fn through_several_ops(x: f32[batch, 8, 8], w: f32[60, 10]) -> Tensor {
        let flat = log(reshape(relu(x), [batch, -1]));
        popart::ops::exp(dense(flat, HIDDEN / 2) as "hidden") @ w
    }

    fn element_counts(x: f32[batch, 8, 8]) -> Tensor {
        reshape(x, [batch, 65])
    }

    fn argument(x: f32[batch, 32]) -> Tensor {
        head(x)
    }

    fn rank(x: f32[batch, 8, 8]) -> Tensor {
        dense(x, 10)
    }

    fn result(x: f32[batch, 64]) -> f32[batch, 12] {
        tanh(layers::head(x)) + 1.0
    }

    fn annotation(x: f32[3, 4]) -> Tensor {
        let (_, totals) = (x, sum(x, axis = 0));
        let rows: f32[3] = totals;
        rows
    }

    fn generic<T>(x: T[..lead, 5], w: T[6, 7]) -> T[..lead, 7] {
        x @ w
    }

    fn in_a_host_loop(x: f32[3, 4], layers: usize, is_biased: bool) {
        for _ in 0..layers {
            if is_biased {
                let _ = x + x[.., 0];
            }
        }
    }

    fn index(x: f32[batch, 4]) -> Tensor {
        x[.., 1..5]
    }

    fn too_many_subscripts(x: f32[4]) -> Tensor {
        x[0, 0]
    }

    fn assignment(x: f32[3]) {
        buffer mean: f32[4] = init::zeros();
        mean = x;
    }

    fn assignment_in_part(x: f32[2, 3], at: i32[]) {
        state cache: f32[16, 4] = init::zeros();
        cache[at..at + 2] = x;
    }

    fn list_of_constants(x: f32[batch, SIZES[0]]) -> Tensor {
        var w: f32[..SIZES] = init::he_normal();
        (x @ w).named("hidden") + x[.., ..SIZES[1].div_ceil(3)]
    }

    fn local_constant(x: f32[batch, 3]) -> Tensor {
        const WIDTH: usize = 1 << 2;
        var w: f32[WIDTH, 2] = init::ones();
        x @ w
    }

    fn one_branch(x: f32[2, 3], is_flipped: bool) -> f32[2, 3] {
        if is_flipped { transpose(x) } else { x }
    }

    fn initial_value(x: f32[3, 2]) -> Tensor {
        var w: f32[3, 2] = array![[1., 2., 3.], [4., 5., 6.]];
        x * w
    }

    fn fraction(x: i32[n]) -> Tensor {
        0.5 * x
    }

    fn large_scalar(x: u8[n]) -> Tensor {
        x + 256
    }

    fn bits_of_floats(x: f32[n]) -> Tensor {
        !x
    }

    fn sum_of_bools(x: f32[n]) -> Tensor {
        (x > 0.0) + (x > 1.0)
    }

    fn through_methods(x: f32[4, 6], w: f32[4, 2]) -> Tensor {
        x.relu().reshape([8, 3]).matmul(w)
    }

    fn through_a_method_with_names(x: f32[4, 6]) -> f32[4] {
        x.abs().sum(axis = 0)
    }

    fn through_a_users_method(x: f32[4, 6]) -> f32[4, 6] {
        let mut h = x;
        let y = h.doubled();
        h = h + y;
        h
    }

    fn through_inputs_left_out(x: f32[1, 3, 8, 8], w: f32[4, 3, 3, 3]) -> f32[1, 4, 8, 8] {
        conv2d(x, w)
    }

    fn through_layers(x: f32[batch, 3, 32, 32]) -> f32[batch, 16, 16, 16] {
        nn::batch_norm(nn::conv2d(x, 16, 3, stride = [2, 2]) as "conv") as "bn"
    }

    fn through_a_recurrent_layer(x: f32[time, batch, 3]) -> f32[time, batch, 8] {
        nn::lstm(x, 8, bidirectional = true).0
    }

    fn through_a_layer_and_a_method(x: f32[batch, 64], w: f32[64, 10]) -> Tensor {
        nn::linear(x, 128, bias = false).relu() @ w
    }
}

/// Two copies side by side.
#[custom_op(signature = (x: f32[a, b]) -> f32[a, 2 * b])]
struct Doubled;

impl Expand for Doubled {
    fn expand(&self, x: Tensor) -> Tensor {
        ops::tile(x, [1, 2])
    }
}

fn main() {}
