//! Finding variables among a task's operands.

use crate::program::Operands;
use crate::tiles::code::Footprint;
use crate::tiles::machine::work::Slot;
use crate::tiles::view::Run;

/// The variables that a task reads and writes, each list in order.
#[derive(Clone)]
pub struct Slots {
    pub reads: Vec<usize>,
    pub writes: Vec<usize>,
}

impl Slots {
    pub fn new(footprint: &Footprint) -> Self {
        Self { reads: footprint.reads.keys().copied().collect(), writes: footprint.writes.keys().copied().collect() }
    }

    pub fn read(&self, variable: usize) -> Slot {
        Slot::Read(self.reads.partition_point(|&other| other < variable))
    }

    pub fn write(&self, variable: usize) -> Slot {
        Slot::Write(self.writes.partition_point(|&other| other < variable))
    }

    /// Copies runs of elements of `size` bytes, one after another, to `bytes`.
    pub fn gather(&self, operands: &Operands<'_, '_>, runs: &[Run], size: usize, mut bytes: &mut [u8]) {
        for Run { variable, elements } in runs {
            let source: &[u8] = match self.writes.binary_search(variable) {
                Ok(index) => operands.writes[index],
                Err(_) => operands.reads[self.reads.partition_point(|other| other < variable)],
            };
            let part = bytes.split_off_mut(..elements.len() * size).expect("there is room for each run");
            part.copy_from_slice(&source[elements.start * size..elements.end * size]);
        }
    }

    /// The reverse of [`gather`](Self::gather).
    pub fn scatter(&self, operands: &mut Operands<'_, '_>, runs: &[Run], size: usize, mut bytes: &[u8]) {
        for Run { variable, elements } in runs {
            let destination = &mut operands.writes[self.writes.partition_point(|other| other < variable)];
            let part = bytes.split_off(..elements.len() * size).expect("there are bytes for each run");
            destination[elements.start * size..elements.end * size].copy_from_slice(part);
        }
    }
}
