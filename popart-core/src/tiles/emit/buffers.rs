//! Finding variables among a task's operands.

use popart_kernels::memory;

use crate::tiles::code::Footprint;
use crate::tiles::machine::work::BufferRef;
use crate::tiles::view::Region;

/// The variables that a task reads and writes, each list in order.
#[derive(Clone)]
pub struct TaskBuffers {
    pub reads: Vec<usize>,
    pub writes: Vec<usize>,
}

impl TaskBuffers {
    pub fn new(footprint: &Footprint) -> Self {
        Self { reads: footprint.reads.keys().copied().collect(), writes: footprint.writes.keys().copied().collect() }
    }

    pub fn read(&self, variable: usize) -> BufferRef {
        BufferRef::Read(self.reads.partition_point(|&other| other < variable))
    }

    pub fn write(&self, variable: usize) -> BufferRef {
        BufferRef::Write(self.writes.partition_point(|&other| other < variable))
    }

    /// Where elements of `size` bytes are, by their operand's number among the reads and then the writes.
    pub fn locate(&self, Region { variable, elements }: &Region, size: usize) -> memory::Region {
        // A variable that is both read and written is updated in place.
        let block = match self.writes.binary_search(variable) {
            Ok(index) => self.reads.len() + index,
            Err(_) => self.reads.partition_point(|other| other < variable),
        };
        memory::Region { block, start: elements.start * size, length: elements.len() * size }
    }
}
