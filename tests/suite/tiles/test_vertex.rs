//! A source file of vertices, for `custom_codelets` to name.

use popart::prelude::*;

#[vertex(types(f16, f32))]
pub struct TestVertex<'a, T> {
    params: Input<'a, [T]>,
    indices: Input<'a, [u32]>,
    out: Output<'a, [T]>,
    indices_size: i32,
}

impl<T: Float> Vertex for TestVertex<'_, T> {
    fn compute(&mut self) -> bool {
        self.out[..self.indices_size as usize].fill(T::ONE);
        self.indices.iter().all(|&index| (index as usize) < self.params.len())
    }
}
