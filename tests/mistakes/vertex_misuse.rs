use popart::prelude::*;

#[vertex]
enum NotAStruct {}

#[vertex(cycle = 3)]
struct UnknownOption {}

#[vertex(cycles = 3, cycles = 4)]
struct Twice {}

#[vertex]
struct Unnamed(f32);

#[vertex]
struct NoTypes<'a, T> {
    x: Input<'a, [T]>,
}

#[vertex(types(f32))]
struct NoParameter {}

#[vertex(types(f32))]
struct TwoParameters<'a, A, B> {
    a: Input<'a, A>,
    b: Input<'a, B>,
}

#[vertex]
struct Constant<const N: usize> {}

#[vertex]
struct TwoLifetimes<'a, 'b> {
    a: Input<'a, f32>,
    b: Input<'b, f32>,
}

#[vertex]
struct Borrowed<'a> {
    x: &'a [f32],
}

#[vertex(types(f32))]
struct GenericState<T> {
    pair: [T; 2],
}

#[vertex]
struct Reserved {
    on_tile: usize,
}

fn main() {}
