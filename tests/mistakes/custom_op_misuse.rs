use popart::custom_op;
use popart::prelude::*;

#[custom_op(signature = (x) -> _)]
enum NotAStruct {}

#[custom_op(domain = "com.acme")]
struct NoSignature;

#[custom_op(signature = (x) -> _, side_effects)]
struct UnknownOption;

#[custom_op(signature = (x) -> _)]
struct Generic<T> {
    value: T,
}

#[custom_op(signature = (x) -> _)]
struct Unnamed(f32);

#[custom_op(signature = (x, alpha: f32) -> _)]
struct HostInput;

#[custom_op(signature = (parts: Vec<_>, x) -> _)]
struct ListFirst;

#[custom_op(signature = (x: f32[n]) -> u32[bins])]
struct Unbound {
    bins: usize,
}

#[custom_op(signature = (x: f32[n]) -> u32[self.bin])]
struct Misspelt {
    bins: usize,
}

#[custom_op(signature = (x) -> _)]
struct OptionalDefault {
    #[default(Some(1))]
    axis: Option<i64>,
}

#[custom_op(signature = (x: f32[n]) -> u32[self.bins])]
struct Histogram {
    #[default(16)]
    bins: usize,
}

#[custom_op(signature = (parts: Vec<T[n]>) -> T[n], inputs = 1..=2)]
struct Total;

graph! {
    fn wrong_input(x: f32[2, 3]) -> Tensor {
        histogram(x)
    }

    fn attribute_in_the_result(x: f32[n]) -> u32[16] {
        histogram(x) + histogram(x, bins = 8)
    }

    fn too_many_inputs(x: f32[n]) -> Tensor {
        total([x, x, x])
    }

    fn inputs_differ(x: f32[3], y: f32[4]) -> Tensor {
        total([x, y])
    }
}

fn main() {}
