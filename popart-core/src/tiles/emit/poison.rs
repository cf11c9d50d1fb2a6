//! Finding the elements of an output that a vertex doesn't write, by poisoning them.
//!
//! Outputs are filled with a poison value before a vertex runs. If that is still there afterwards, the vertex may have
//! meant it, so it runs again with another. An element that keeps both was never written, or was computed from itself.

use crate::types::DataType;

/// A value that few vertices write. In every floating-point type it is a NaN, which arithmetic hands on.
#[derive(Clone, Copy, PartialEq)]
pub enum Poison {
    First,
    Second,
}

impl Poison {
    /// Gives every element this poison.
    pub fn fill(self, bytes: &mut [u8], data_type: DataType) {
        let (poison, size) = (self.bits(data_type).to_le_bytes(), data_type.size());
        bytes.chunks_exact_mut(size).for_each(|element| element.copy_from_slice(&poison[poison.len() - size..]));
    }

    /// Whether each element has this poison in its upper half, so that adding a little to an integer doesn't hide it.
    pub fn found_in(self, bytes: &[u8], data_type: DataType) -> impl Iterator<Item = bool> {
        let (poison, size) = (self.bits(data_type).to_le_bytes(), data_type.size());
        let upper = move |element: &[u8]| {
            element.iter().rev().zip(poison.iter().rev()).take(size.div_ceil(2)).all(|(a, b)| a == b)
        };
        bytes.chunks_exact(size).map(upper)
    }

    /// An element takes as many of the upper bytes as it has.
    fn bits(self, data_type: DataType) -> u64 {
        match (self, data_type) {
            (Self::First, DataType::Bool) => 1 << 56,
            (Self::Second, DataType::Bool) => 0,
            (Self::First, _) => 0x7FFA_5A5A_5A5A_5A5A,
            (Self::Second, _) => 0xFFF9_A5A5_A5A5_A5A5,
        }
    }
}
