//! The `popart` command, with an op of your own linked in: `cargo run --example own_command -- inspect model.onnx`.

use popart::prelude::*;

/// `factor * x³`, which files call `Cube` in the domain `com.example`.
#[custom_op(domain = "com.example", version = 1, signature = (x: T[..s]) -> T[..s])]
pub struct Cube {
    #[default(1.0)]
    factor: f32,
}

impl Expand for Cube {
    fn expand(&self, x: Tensor) -> Tensor {
        x * x * x * self.factor
    }
}

fn main() -> std::process::ExitCode {
    popart::cli::main()
}
