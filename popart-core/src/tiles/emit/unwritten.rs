//! Finding the elements of an output that a vertex doesn't write.
//!
//! Outputs are filled with a mark before a vertex runs. If one is still there afterwards, the vertex may have meant that
//! value, so it runs again with another mark. An element that keeps both marks doesn't depend on the vertex's inputs.

use crate::types::DataType;

/// A value that few vertices write. In every floating-point type it is a NaN, which arithmetic hands on.
#[derive(Clone, Copy, PartialEq)]
pub enum Mark {
    First,
    Second,
}

impl Mark {
    /// Gives every element this mark.
    pub fn fill(self, bytes: &mut [u8], data_type: DataType) {
        let (mark, size) = (self.bits(data_type).to_le_bytes(), data_type.size());
        bytes.chunks_exact_mut(size).for_each(|element| element.copy_from_slice(&mark[mark.len() - size..]));
    }

    /// Whether each element has this mark in its upper half, so that adding a little to an integer doesn't hide it.
    pub fn found_in(self, bytes: &[u8], data_type: DataType) -> impl Iterator<Item = bool> {
        let (mark, size) = (self.bits(data_type).to_le_bytes(), data_type.size());
        let upper = move |element: &[u8]| {
            element.iter().rev().zip(mark.iter().rev()).take(size.div_ceil(2)).all(|(a, b)| a == b)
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
