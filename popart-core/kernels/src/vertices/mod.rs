//! Running users' vertices in parallel, on pieces of a task's operands.
//!
//! Vertices run in batches that fit in L1. For each batch, its outputs are poisoned, its vertices run, and its
//! outputs are scanned. A field is lent where it lies if it is contiguous, as is each row of a ragged one. Any other is
//! gathered into scratch space, and scattered afterwards.

mod blocks;
mod fields;
mod plan;
mod poison;
mod tables;
#[cfg(test)]
mod tests;

use std::ops::Range;

use blocks::Blocks;
pub use fields::Fields;
pub use plan::{Direction, Planner};
use poison::Poison;
use tables::{Batch, Tables};

use crate::memory::Operands;
use crate::vector::vectorised;
use crate::{AdaptiveLoop, Isa, ThreadPool};

/// Batches of fields, none of which overlaps one that is written.
pub struct Batches {
    tables: Tables,
    schedule: AdaptiveLoop,
}

/// Why a batch failed.
#[derive(Debug, PartialEq, Eq)]
pub enum Failure<E> {
    /// Its vertices gave this error.
    Reported(E),
    /// An output was left unwritten, or was computed from itself.
    Unwritten {
        /// The field's number in the batch.
        field: usize,
        /// The first such byte of it.
        offset: usize,
    },
}

impl Batches {
    /// Panics if a field that is written overlaps another, or itself.
    pub fn new(planner: Planner) -> Self {
        Self { tables: planner.finish(), schedule: AdaptiveLoop::default() }
    }

    /// The scratch space that this many threads need.
    pub fn scratch_bytes(&self, threads: usize) -> usize {
        self.tables.scratch_bytes.saturating_mul(threads.min(self.tables.batch_count()).max(1))
    }

    /// Calls `compute(batch, fields)` for each batch, and twice for one that seems to leave poison in an output.
    ///
    /// The error is that of the first batch to fail, whose `InOut` fields are as they were if it is restorable. Panics if a
    /// field leaves its operand.
    pub fn run<E: Send>(
        &self,
        operands: Operands<'_, '_>,
        pool: &ThreadPool,
        compute: impl Fn(usize, Fields<'_>) -> Result<(), E> + Sync,
    ) -> Result<(), (usize, Failure<E>)> {
        let shared = Blocks::new(operands.reads, operands.writes, &self.tables);
        let run = |batches: Range<usize>, scratch: &mut [u8]| {
            let blocks = shared.with_scratch(scratch);
            batches.into_iter().try_for_each(|number| {
                let batch = self.tables.batch(number);
                // SAFETY: the blocks hold all of the plan's pieces, and the schedule gives each batch to one thread.
                let outcome = unsafe { run_batch(&batch, &blocks, pool.isa(), |fields| compute(number, fields)) };
                outcome.map_err(|failure| (number, failure))
            })
        };
        self.schedule.run(pool, self.tables.batch_count(), (operands.scratch, self.tables.scratch_bytes), run)
    }
}

/// # Safety
/// The blocks must hold all of the batch's pieces, and no other thread may be running it.
#[inline]
unsafe fn run_batch<E>(
    batch: &Batch<'_>,
    blocks: &Blocks<'_>,
    isa: Isa,
    compute: impl Fn(Fields<'_>) -> Result<(), E>,
) -> Result<(), Failure<E>> {
    // SAFETY: the planner made sure that no other batch touches what this one writes, and each step's borrows end before
    // the next step starts.
    unsafe {
        let attempt = |poison: Poison| {
            prepare(batch, blocks, poison, isa);
            compute(Fields::new(batch, blocks)).map_err(Failure::Reported)
        };
        let restore = || batch.backups.iter().for_each(|backup| blocks.scatter(backup));
        let mut outcome = attempt(Poison::First);
        if outcome.is_ok() && keeps_poison(batch, blocks, isa) {
            batch.saved_outputs().for_each(|(_, saved)| blocks.gather(&saved));
            restore();
            outcome = attempt(Poison::Second).and_then(|()| match first_unwritten(batch, blocks, isa) {
                Some((field, offset)) => Err(Failure::Unwritten { field, offset }),
                None => Ok(()),
            });
        }
        match outcome {
            Ok(()) => batch.scatters.iter().for_each(|scatter| blocks.scatter(scatter)),
            Err(_) => restore(),
        }
        outcome
    }
}

/// # Safety
/// As for [`run_batch`].
unsafe fn prepare(batch: &Batch<'_>, blocks: &Blocks<'_>, poison: Poison, isa: Isa) {
    // SAFETY: the caller has what the batch writes to itself, and an `Isa` is one that this processor has.
    unsafe {
        batch.gathers.iter().chain(batch.backups).for_each(|copy| blocks.gather(copy));
        vectorised!(isa, _V => for output in batch.outputs {
            poison.fill(output.rows.each().map(|row| blocks.slice_mut(row)), output.data_type);
        })
    }
}

/// # Safety
/// As for [`run_batch`].
unsafe fn keeps_poison(batch: &Batch<'_>, blocks: &Blocks<'_>, isa: Isa) -> bool {
    let mut is_found = false;
    // SAFETY: as in `prepare`.
    unsafe {
        vectorised!(isa, _V => for output in batch.outputs {
            is_found |= poison::has_first(output.rows.each().map(|row| blocks.slice(row)), output.data_type);
        })
    }
    is_found
}

/// The field and the byte of the first element that has kept both poisons.
///
/// # Safety
/// As for [`run_batch`].
unsafe fn first_unwritten(batch: &Batch<'_>, blocks: &Blocks<'_>, isa: Isa) -> Option<(usize, usize)> {
    let mut rows = batch.saved_outputs().flat_map(|(data_type, saved)| saved.each().map(move |pair| (data_type, pair)));
    rows.find_map(|(data_type, (row, saved))| {
        // SAFETY: as in `prepare`.
        let offset =
            unsafe { vectorised!(isa, _V => poison::find_both(blocks.slice(saved), blocks.slice(row), data_type)) };
        offset.map(|offset| batch.locate(row.block, row.start + offset))
    })
}
