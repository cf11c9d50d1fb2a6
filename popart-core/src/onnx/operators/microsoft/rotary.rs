//! Rotary position embedding, from caches that have a row for each position.

use crate::onnx::operators::attention::{heads, merged_like, partly_rotated};
use crate::onnx::operators::prelude::*;
use crate::trace::marked;
use crate::types::Marks;

operators! {
    // Packed batching only allows more tokens than the caches have rows.
    RotaryEmbedding 1 (x, positions, cos: Setting, sin: Setting) [
        interleaved: bool = false, num_heads: usize = 0, rotary_embedding_dim: usize = 0, scale: f64 = 1.0,
        is_packed_batching: bool = false,
    ] => {
        ensure!(scale == 1.0, "a `scale` of {scale} is unsupported");
        let angles = Angles::new(cos, sin, interleaved)?;
        let turned = angles.turned();
        ensure!([0, turned].contains(&rotary_embedding_dim), "{} doesn't turn {rotary_embedding_dim} elements", cos.0.info());
        let count = if num_heads > 0 { Some(num_heads) } else { x.dim(-1).checked_div(turned) };
        let split = heads(x, count.filter(|_| x.rank() == 3))?;
        let is_offset = positions.rank() < 2;
        let positions = if is_offset { counted_from(shaped("position_ids", positions, &[1])?, split.dim(2)) } else { positions };
        merged_like(angles.rotated(split, positions)?, x)
    };
}

/// The cosines and the sines of each position's angles.
#[derive(Clone, Copy)]
pub struct Angles {
    tables: [Tensor; 2],
    is_interleaved: bool,
}

impl Angles {
    pub fn new(Setting(cos): Setting, Setting(sin): Setting, is_interleaved: bool) -> Result<Self> {
        expect_shape("sin_cache", Some(sin), &lengths::<2>("cos_cache", cos)?)?;
        Ok(Self { tables: [cos, sin], is_interleaved })
    }

    /// How many elements of a head they turn.
    fn turned(self) -> usize {
        2 * self.tables[0].dim(1)
    }

    /// Heads, turned for `positions` of `[batch or 1, length]`.
    pub fn rotated(self, x: Tensor, positions: Tensor) -> Result<Tensor> {
        let [rows, length] = lengths("position_ids", positions)?;
        let fits = [1, x.dim(0)].contains(&rows) && length == x.dim(2);
        ensure!(fits, "positions of {} don't fit heads of {}", positions.info(), x.info());
        let rows = self.tables.map(|table| take_axis(table, positions, 0, false));
        partly_rotated(x, rows, self.turned(), self.is_interleaved)
    }
}

/// `length` positions from each of a vector of starts on.
pub fn counted_from(starts: Tensor, length: usize) -> Tensor {
    // What follows the length isn't precomputed, so that a range of lengths can share a program.
    let steps = marked(Marks { from_shapes: true, ..Marks::default() }, || iota(DataType::I64, length, 0));
    reshape_axes(converted(starts, DataType::I64), 1, 0, &[1]) + steps
}
