//! In an optimised build, a vertex's `compute` is inlined into the copies that are made for each instruction set. That
//! rests on the order of LLVM's passes, so a new compiler may need another way.
#![cfg(all(not(debug_assertions), target_arch = "x86_64"))]

use std::backtrace::Backtrace;

use tensors::prelude::*;

/// Far too large for LLVM to inline for its size. It says whether it has a frame of its own.
#[vertex]
struct Large<'a> {
    x: Input<'a, [f32]>,
    y: Output<'a, [f32]>,
    has_frame: Output<'a, bool>,
}

impl Vertex for Large<'_> {
    fn compute(&mut self) -> bool {
        self.y.fill(0.0);
        macro_rules! passes {
            ($($shift:literal)*) => {$(
                for index in $shift..self.y.len() {
                    self.y[index] += self.x[index - $shift].mul_add(self.x[index], 1.0);
                }
            )*};
        }
        passes!(0 1 2 3 4 5 6 7 8 9 10 11);
        let frames = Backtrace::force_capture().to_string();
        *self.has_frame = frames.contains("Vertex>::compute");
        frames.contains("popart_core")
    }
}

#[test]
fn a_large_compute_is_inlined() -> tensors::Result<()> {
    let (mut y, mut has_frame) = ([0f32; 20], true);
    let _ = test_vertex(Large::vertex().x(&[1f32; 20]).y(&mut y).has_frame(&mut has_frame))?;
    assert!(!has_frame);
    Ok(())
}
