//! The epilogue: elementwise work that is fused into a kernel, and done before its result leaves the cache.

use std::marker::PhantomData;
use std::ops::Range;

use super::microkernel::PostOps;

/// What happens to the `f32` sums of a product or a convolution, in this order.
#[derive(Clone, Copy, Default)]
pub struct Epilogue<'a> {
    /// A value for each column, added in registers.
    pub bias: Option<&'a [f32]>,
    /// A value for each element of the result, added in registers. Only for an `f32` result.
    pub addend: Option<&'a [f32]>,
    /// The least and greatest value to let through, applied in registers. NaN is kept.
    pub clamp: Option<[f32; 2]>,
    /// A hook that is called on blocks of the result, in its own type. The blocks cover the result exactly once.
    pub then: Option<&'a (dyn Fn(OutputBlock<'_>) + Sync)>,
}

impl Epilogue<'_> {
    /// Panics unless the operands suit a result of this many rows and columns.
    pub(crate) fn check(&self, rows: usize, columns: usize) {
        assert!(self.bias.is_none_or(|bias| bias.len() == columns), "the bias needs an element for each column");
        assert!(self.addend.is_none_or(|addend| addend.len() == rows * columns), "the addend needs the result's size");
    }

    /// The part that is done in registers.
    pub(crate) fn post_ops(&self) -> PostOps {
        PostOps { bias: self.bias.map(<[f32]>::as_ptr), addend: self.addend.map(<[f32]>::as_ptr), clamp: self.clamp }
    }

    /// Calls the hook on a finished block of `result`, whose rows are `row_length` elements of `size` bytes.
    ///
    /// # Safety
    /// The block must lie in the result, and nothing else may use it meanwhile.
    pub(crate) unsafe fn call_hook(
        &self,
        result: *mut u8,
        size: usize,
        row_length: usize,
        [rows, columns]: [Range<usize>; 2],
    ) {
        if let Some(then) = self.then {
            then(OutputBlock { result, size, row_length, rows, columns, borrow: PhantomData });
        }
    }
}

/// A finished rectangle of a result, which is seen as one matrix: all axes but the last count as rows.
pub struct OutputBlock<'a> {
    /// Where the whole result starts.
    pub(crate) result: *mut u8,
    /// Bytes per element.
    pub(crate) size: usize,
    row_length: usize,
    rows: Range<usize>,
    columns: Range<usize>,
    borrow: PhantomData<&'a mut [u8]>,
}

impl<'a> OutputBlock<'a> {
    /// The elements from the start of one segment to the start of the next, if there are several.
    pub(crate) fn gap(&self) -> Option<usize> {
        (self.columns.len() < self.row_length).then_some(self.row_length)
    }

    /// Each contiguous segment of the block, with the index in the result of its first element. Whole rows make one
    /// segment.
    pub fn segments(self) -> impl Iterator<Item = (usize, &'a mut [u8])> {
        let joined = if self.columns.len() == self.row_length { self.rows.len().max(1) } else { 1 };
        self.rows.clone().step_by(joined).map(move |row| {
            let (first, length) = (row * self.row_length + self.columns.start, joined * self.columns.len());
            // SAFETY: the block has these elements to itself, and yields each once.
            (first, unsafe { std::slice::from_raw_parts_mut(self.result.add(first * self.size), length * self.size) })
        })
    }
}
