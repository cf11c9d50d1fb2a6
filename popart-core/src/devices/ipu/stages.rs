//! A host kernel that is several in a row, for a vertex that does more than any one of the host's kernels.

use std::ops::Range;
use std::sync::Arc;

use popart_kernels::ThreadPool;
use popart_kernels::map::Formula;
use smallvec::SmallVec;

use crate::program::{Kernel, Operands};
use crate::types::Result;

/// Scratch space is divided at multiples of this.
pub(super) const ALIGNMENT: usize = 64;

/// A kernel's operands, with room for a formula's and a key.
pub(super) type List<T> = SmallVec<[T; 2 * Formula::MAX_FUSED_OPS]>;

/// What a stage reads.
#[derive(Clone, PartialEq)]
pub(super) enum Slot {
    /// The task's read of this number.
    Read(usize),
    /// An earlier stage's result, at these bytes of the scratch space.
    Held(Range<usize>),
}

struct Stage {
    kernel: Arc<dyn Kernel>,
    slots: Vec<Slot>,
    /// Where in the scratch space it leaves its result.
    place: Range<usize>,
}

/// The stages before the last, which each leave a result in the scratch space.
#[derive(Default)]
pub(super) struct Stages {
    stages: Vec<Stage>,
    held_bytes: usize,
}

impl Stages {
    /// Adds a stage whose result has this many bytes.
    pub fn push(&mut self, kernel: Arc<dyn Kernel>, reads: Vec<Slot>, bytes: usize) -> Slot {
        let place = self.held_bytes..self.held_bytes.saturating_add(bytes);
        self.held_bytes = place.end.checked_next_multiple_of(ALIGNMENT).unwrap_or(usize::MAX);
        self.stages.push(Stage { kernel, slots: reads, place: place.clone() });
        Slot::Held(place)
    }

    /// Adds the stage that writes the task's `results`. Each stage also gets the write after those, which is the rounding
    /// key. The tiles could write a result over a read if `in_place` has their numbers.
    pub fn finish(
        self,
        last: Arc<dyn Kernel>,
        reads: Vec<Slot>,
        results: usize,
        mut in_place: Vec<(usize, usize)>,
    ) -> Arc<dyn Kernel> {
        in_place.retain(|&(read, write)| {
            (0..reads.len()).all(|own| reads[own] != Slot::Read(read) || last.can_run_in_place(own, write))
        });
        Arc::new(Staged { earlier: self, last, reads, results, in_place })
    }
}

struct Staged {
    earlier: Stages,
    last: Arc<dyn Kernel>,
    reads: Vec<Slot>,
    results: usize,
    in_place: Vec<(usize, usize)>,
}

impl Kernel for Staged {
    fn run(&self, Operands { reads, shared, writes, scratch }: Operands<'_, '_>, pool: &ThreadPool) -> Result<()> {
        let (held, scratch) = scratch.split_at_mut(self.earlier.held_bytes);
        for Stage { kernel, slots, place } in &self.earlier.stages {
            let ((held, free), (results, key)) = (held.split_at_mut(place.start), writes.split_at_mut(self.results));
            let reads = &List::from_iter(slots.iter().map(|slot| match slot {
                &Slot::Read(read) => shared[read].map_or(reads[read], |write| &*results[write]),
                Slot::Held(place) => &held[place.clone()],
            }));
            let writes = [&mut free[..place.len()]].into_iter().chain(key.iter_mut().map(|key| &mut **key));
            let (writes, shared) = (&mut List::from_iter(writes), &List::from_elem(None, slots.len()));
            kernel.run(Operands { reads, shared, writes, scratch }, pool)?;
        }
        let own = self.reads.iter().map(|slot| match slot {
            &Slot::Read(read) => (reads[read], shared[read]),
            Slot::Held(place) => (&held[place.clone()], None),
        });
        let (reads, shared): (List<_>, List<_>) = own.unzip();
        let writes = &mut List::from_iter(writes.iter_mut().map(|write| &mut **write));
        self.last.run(Operands { reads: &reads, shared: &shared, writes, scratch }, pool)
    }

    fn scratch_bytes(&self) -> usize {
        let kernels = self.earlier.stages.iter().map(|stage| &stage.kernel).chain([&self.last]);
        kernels.map(|kernel| kernel.scratch_bytes()).max().unwrap_or(0).saturating_add(self.earlier.held_bytes)
    }

    fn can_run_in_place(&self, read: usize, write: usize) -> bool {
        self.in_place.contains(&(read, write))
    }
}
