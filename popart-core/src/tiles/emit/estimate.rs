//! Asking vertices how many cycles they take.

use std::borrow::Cow;
use std::sync::Mutex;

use popart_kernels::memory::{Bytes, Region};
use popart_kernels::vertices::{Batches, Direction, Failure, Fields, Planner};

use super::batches::plan;
use crate::program::Operands;
use crate::runtime::kernels;
use crate::tiles::code::MappedVertex;
use crate::tiles::vertex::Binder;
use crate::types::memory::at_least;
use crate::types::{Result, catch_panic, lock};

/// How many vertices share the cost of one plan.
const AT_ONCE: usize = 64;

/// Each vertex's own cycle estimate, if it has one. Their fields have the right lengths, and hold zeros.
pub fn estimates(vertices: &[Cow<'_, MappedVertex>]) -> Result<Vec<Option<usize>>> {
    let (estimates, pool) = (Mutex::new(Vec::with_capacity(vertices.len())), kernels::this_thread());
    let (mut zeros, mut scratch) = (Bytes::default(), Bytes::default());
    for vertices in vertices.chunks(AT_ONCE) {
        let (batch, bytes) = side_by_side(vertices);
        let states: Vec<_> = vertices.iter().flat_map(|vertex| vertex.states()).cloned().collect();
        let estimate = |_, fields: Fields<'_>| {
            let mut binder = Binder::new(fields, &states, vertices.len());
            vertices.iter().try_for_each(|vertex| {
                let given = catch_panic(|| Ok((vertex.instance.cycles)(&mut binder)));
                given.map(|it| lock(&estimates).push(it)).map_err(|it| vertex.blame(it.context("its cycle estimate")))
            })
        };
        let writes = &mut [at_least(&mut zeros, bytes, "a cycle estimate")?];
        let scratch = at_least(&mut scratch, batch.scratch_bytes(1), "a cycle estimate")?;
        let operands = Operands { reads: &[], shared: &[], writes, scratch };
        if let Err((_, Failure::Reported(error))) = batch.run(operands, &pool, estimate) {
            return Err(error);
        }
    }
    Ok(std::mem::take(&mut lock(&estimates)))
}

/// One batch whose fields follow each other in one operand, and the size of that.
fn side_by_side(vertices: &[Cow<'_, MappedVertex>]) -> (Batches, usize) {
    let (mut planner, mut end) = (Planner::new(0), 0);
    planner.start_batch(false);
    for field in vertices.iter().flat_map(|vertex| vertex.tensors()) {
        let region = Region { block: 0, start: end, length: field.bytes() };
        end += region.length.next_multiple_of(align_of::<u64>());
        // As an output it would be poisoned.
        plan(&mut planner, &field, Direction::InOut, &[region]);
    }
    (Batches::new(planner), end)
}
