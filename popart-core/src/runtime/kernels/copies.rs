//! Kernels that only move elements.

use popart_kernels::copy::{StridedCopy, copy_bytes};
use popart_kernels::index::index_at;
use popart_kernels::{Layout, ThreadPool};

use crate::primitives::{PadAxis, Primitive};
use crate::program::{Kernel, Operands};
use crate::types::{DataType, Result, TensorInfo, bail};

/// The fewest elements between two stretches of padding for which those are filled one by one.
const MIN_STRETCH: usize = 32;

/// Fills its write by a list of copies, each from the read of some number.
pub struct Assemble(Vec<(usize, StridedCopy)>);

impl Assemble {
    /// Makes the result of a view, a concatenation or a padding, whose operands lie at `operands`.
    pub fn new(primitive: &Primitive, operands: &[Layout], result: &TensorInfo) -> Self {
        let whole = Layout::contiguous(result.shape());
        let copy = |from: &Layout, to: &Layout| StridedCopy::new(result.data_type().size(), from, to);
        match primitive {
            Primitive::Concat { axis } => {
                let parts = operands.iter().scan(0, |end, part| {
                    let (start, length) = (*end, part.axes[*axis].length);
                    *end += length;
                    Some(copy(part, &whole.clone().sliced(*axis, start, length, 1)))
                });
                Self(parts.enumerate().collect())
            }
            Primitive::Pad(axes) => {
                let value = Layout { offset: operands[1].offset, ..Layout::contiguous(&[]) };
                let inside = axes.iter().enumerate().fold(whole.clone(), |inside, (axis, pad)| {
                    let step = (pad.between as isize).wrapping_add(1);
                    inside.sliced(axis, pad.before, operands[0].axes[axis].length, step)
                });
                let mut copies = vec![(0, copy(&operands[0], &inside))];
                let mut fill = |part: Layout| copies.push((1, copy(&value.broadcast(&part.shape()), &part)));
                // Only the borders are filled, unless they are so fine that one pass over it all is quicker.
                let last = axes.iter().rposition(|pad| *pad != PadAxis::default()).unwrap_or(0);
                let stretch: usize = operands[0].axes.iter().skip(last).map(|axis| axis.length).product();
                if axes.iter().any(|pad| pad.between > 0) || stretch < MIN_STRETCH {
                    fill(whole.clone());
                } else {
                    axes.iter().zip(&operands[0].axes).enumerate().fold(whole.clone(), |rest, (axis, (pad, own))| {
                        fill(rest.clone().sliced(axis, 0, pad.before, 1));
                        fill(rest.clone().sliced(axis, pad.before + own.length, pad.after, 1));
                        rest.sliced(axis, pad.before, own.length, 1)
                    });
                }
                Self(copies.into_iter().rev().collect())
            }
            Primitive::Reshape(_) => Self::of_view(&operands[0], result.data_type()),
            _ => Self::of_view(&primitive.view(&operands[0]).expect("the primitive is a view"), result.data_type()),
        }
    }

    /// Makes a view contiguous.
    fn of_view(view: &Layout, data_type: DataType) -> Self {
        Self(vec![(0, StridedCopy::new(data_type.size(), view, &Layout::contiguous(&view.shape())))])
    }
}

impl Kernel for Assemble {
    fn run(&self, operands: Operands<'_, '_>, pool: &ThreadPool) -> Result<()> {
        self.0.iter().for_each(|(read, copy)| copy.run(pool, operands.reads[*read], operands.writes[0]));
        Ok(())
    }
}

/// Reads or writes the part of a tensor that starts where its last read says.
pub struct Dynamic {
    copy: StridedCopy,
    is_update: bool,
    start_type: DataType,
    /// The bytes from one start to the next.
    step: usize,
    /// The length of the part, and of the whole axis.
    lengths: [usize; 2],
}

impl Dynamic {
    pub fn new(whole: &TensorInfo, part: &TensorInfo, axis: usize, start: &TensorInfo, is_update: bool) -> Self {
        let (size, lengths) = (whole.data_type().size(), [part.shape()[axis], whole.shape()[axis]]);
        let (inside, alone) =
            (Layout::contiguous(whole.shape()).sliced(axis, 0, lengths[0], 1), Layout::contiguous(part.shape()));
        let copy =
            if is_update { StridedCopy::new(size, &alone, &inside) } else { StridedCopy::new(size, &inside, &alone) };
        let step = if whole.elements() == 0 { 0 } else { inside.axes[axis].stride.unsigned_abs() * size };
        Self { copy, is_update, start_type: start.data_type(), step, lengths }
    }

    fn first_byte(&self, start: &[u8]) -> Result<usize> {
        let (start, [part, whole]) = (index_at(self.start_type, start, 0), self.lengths);
        match usize::try_from(start) {
            Ok(start) if start <= whole - part => Ok(start * self.step),
            _ => bail!("{part} elements from position {start} are out of range for an axis of length {whole}"),
        }
    }
}

impl Kernel for Dynamic {
    fn run(&self, Operands { reads, shared, writes, .. }: Operands<'_, '_>, pool: &ThreadPool) -> Result<()> {
        let first = self.first_byte(reads[reads.len() - 1])?;
        if !self.is_update {
            self.copy.run(pool, &reads[0][first..], writes[0]);
            return Ok(());
        }
        if shared[0].is_none() {
            copy_bytes(pool, reads[0], writes[0]);
        }
        self.copy.run(pool, reads[1], &mut writes[0][first..]);
        Ok(())
    }

    fn can_run_in_place(&self, read: usize, _: usize) -> bool {
        self.is_update && read == 0
    }

    fn can_fail(&self) -> bool {
        true
    }
}
