//! The memory that programs work in, one at a time, and the times that they took there.

use popart_kernels::memory::{Bytes, Memory, MemoryTable};

use super::timing::{Timing, Timings};
use crate::types::Result;
use crate::types::memory::no_room;

pub(super) const ARENA: usize = 0;
pub(super) const SCRATCH: usize = 1;
/// Each buffer that isn't a temporary is a block of its own, from this number on.
pub(super) const FIRST_EXTERNAL: usize = 2;

/// A block is given back after this many calls in a row that have needed less than half of it.
const PATIENCE: usize = 16;
/// Smaller blocks aren't worth it.
const MIN_RETURNED: usize = 1 << 20;

/// What a program asks of a workspace.
#[derive(Clone, Copy)]
pub struct Needs {
    /// The sizes of the arena and of the scratch space.
    pub(super) bytes: [usize; 2],
    /// How many blocks the caller will lend.
    pub(super) externals: usize,
    /// What its timing is kept under, and how many tasks that has.
    pub(super) serial: u64,
    pub(super) tasks: usize,
}

/// An arena and scratch space, which follow the needs of the latest calls.
#[derive(Default)]
pub struct Workspace {
    blocks: [Block; 2],
    table: MemoryTable,
    timings: Timings,
}

#[derive(Default)]
struct Block {
    bytes: Bytes,
    /// How many calls have ended since a program last needed half of it.
    idle_calls: usize,
}

impl Workspace {
    /// How many bytes [`open`](Self::open) would add.
    pub fn growth(&self, needs: Needs) -> usize {
        let growth = self.blocks.iter().zip(needs.bytes).map(|(block, bytes)| bytes.saturating_sub(block.bytes.len()));
        growth.fold(0, usize::saturating_add)
    }

    /// Grows to suit a program, and lends it all but its externals, and a timing to fill.
    pub fn open(&mut self, needs: Needs) -> Result<(Memory<'_>, &mut Timing)> {
        let mut memory = self.table.open(FIRST_EXTERNAL + needs.externals);
        for (number, block) in [ARENA, SCRATCH].into_iter().zip(&mut self.blocks) {
            memory.lend_mut(number, block.at_least(needs.bytes[number])?);
        }
        Ok((memory, self.timings.begin(needs.serial, needs.tasks)))
    }

    /// How long a program's tasks took, if it has run here lately and to its end.
    pub fn timing(&self, needs: Needs) -> Option<&Timing> {
        self.timings.latest(needs.serial)
    }

    /// Counts a call, which may have run several programs.
    pub fn end_call(&mut self) {
        self.timings.end_call();
        for block in &mut self.blocks {
            block.idle_calls += 1;
            if block.idle_calls > PATIENCE && block.bytes.len() >= MIN_RETURNED {
                *block = Block::default();
            }
        }
    }
}

impl Block {
    fn at_least(&mut self, length: usize) -> Result<&mut [u8]> {
        if self.bytes.len() < length {
            // What has grown once may go on growing. Pages that nothing touches cost nothing.
            let spare = if self.bytes.is_empty() { 0 } else { length / 4 };
            // The old block goes first, so that both are never held.
            self.bytes = Bytes::default();
            self.bytes = Bytes::zeroed(length.saturating_add(spare)).ok_or_else(|| no_room("temporaries", length))?;
        }
        if length >= self.bytes.len() / 2 {
            self.idle_calls = 0;
        }
        Ok(&mut self.bytes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_arena_of_one_large_call_is_given_back() -> Result<()> {
        let needs = |bytes| Needs { bytes: [bytes, 0], externals: 0, serial: 0, tasks: 0 };
        let (mut workspace, large) = (Workspace::default(), 64 << 20);
        let mut call = |programs: &[usize]| {
            programs.iter().try_for_each(|&bytes| workspace.open(needs(bytes)).map(drop))?;
            workspace.end_call();
            Result::<_>::Ok(large - workspace.growth(needs(large)))
        };
        // Many small stages don't count against a call whose last program is large.
        for _ in 0..2 * PATIENCE {
            assert_eq!(call(&[&[64; 100][..], &[large]].concat())?, large);
        }
        let sizes = (0..=PATIENCE).map(|_| call(&[1000])).collect::<Result<Vec<_>>>()?;
        assert_eq!((sizes[PATIENCE - 2], sizes[PATIENCE]), (large, 1000));
        Ok(())
    }
}
