//! Grouping vertices into batches, and running those.

use std::borrow::Borrow;

use popart_kernels::ThreadPool;
use popart_kernels::memory::Region;
use popart_kernels::vertices::{Batches, Direction, Failure, Fields, Planner};
use smallvec::SmallVec;

use super::buffers::TaskBuffers;
use crate::program::Operands;
use crate::tiles::code::{MappedVertex, TensorField};
use crate::tiles::vertex::{Binder, FieldKind, Instance, State};
use crate::types::{Error, ErrorKind, Result, catch_panic};

/// The most that a batch's [weights](weight) come to, so that its outputs stay in L1 from being poisoned to being scanned.
pub const BATCH_WEIGHT: usize = 32 << 10;
/// If there are the vertices, each thread has this many batches, in case those are small but slow.
const BATCHES_PER_THREAD: usize = 2;
const MAX_BATCH_VERTICES: usize = 64;

/// Vertices that are ready to run.
pub struct BatchedVertices {
    fields: Batches,
    batches: Vec<Batch>,
    states: Vec<State>,
}

/// Consecutive vertices of one instance.
struct Batch {
    instance: &'static Instance,
    first_vertex: usize,
    vertices: usize,
    first_state: usize,
}

/// What went wrong in a vertex.
pub enum Fault {
    /// It panicked, or returned false.
    Failed(Error),
    /// Its tensor field of this number has this byte unwritten.
    Unwritten(usize, usize),
}

impl BatchedVertices {
    /// Plans `count` vertices. If they are to be restorable, one that fails leaves its `InOut` fields as they were.
    pub fn new(
        vertices: impl Iterator<Item: Borrow<MappedVertex>>,
        count: usize,
        buffers: &TaskBuffers,
        is_restorable: bool,
        threads: usize,
    ) -> Self {
        let most = count.div_ceil(if threads == 1 { 1 } else { BATCHES_PER_THREAD * threads }).min(MAX_BATCH_VERTICES);
        let mut planner = Planner::new(buffers.reads.len());
        let (mut batches, mut states, mut load) = (Vec::<Batch>::new(), Vec::new(), 0);
        for (number, vertex) in vertices.enumerate() {
            let vertex: &MappedVertex = vertex.borrow();
            let (instance, own) = (vertex.instance, weight(vertex.tensors()));
            let has_room = |open: &Batch| open.vertices < most && load + own <= BATCH_WEIGHT;
            match batches.last_mut() {
                Some(open) if std::ptr::eq(open.instance, instance) && has_room(open) => {
                    (open.vertices, load) = (open.vertices + 1, load + own);
                }
                _ => {
                    planner.start_batch(is_restorable);
                    batches.push(Batch { instance, first_vertex: number, vertices: 1, first_state: states.len() });
                    load = own;
                }
            }
            for field in vertex.tensors() {
                let regions = field.regions.iter().map(|region| buffers.locate(region, field.data_type.size()));
                plan(&mut planner, &field, field.direction, &SmallVec::<[_; 1]>::from_iter(regions));
            }
            states.extend(vertex.states().cloned());
        }
        Self { fields: Batches::new(planner), batches, states }
    }

    pub fn count(&self) -> usize {
        self.batches.last().map_or(0, |last| last.first_vertex + last.vertices)
    }

    pub fn scratch_bytes(&self, threads: usize) -> usize {
        self.fields.scratch_bytes(threads)
    }

    /// Fails with the number of the first vertex that did.
    pub fn run(&self, operands: Operands<'_, '_>, pool: &ThreadPool) -> Result<(), (usize, Fault)> {
        let compute = |batch: usize, fields: Fields<'_>| {
            let Batch { instance, vertices, first_state, .. } = self.batches[batch];
            let mut binder = Binder::new(fields, &self.states[first_state..], vertices);
            let outcome = catch_panic(|| match (instance.compute)(&mut binder, pool.isa()) {
                true => Ok(()),
                false => Err(Error::of(ErrorKind::Run, "compute returned false")),
            });
            outcome.map_err(|error| (vertices - binder.remaining, error))
        };
        self.fields.run(operands, pool, compute).map_err(|(batch, failure)| {
            let Batch { instance, first_vertex, .. } = self.batches[batch];
            let tensors = instance.fields.iter().filter(|field| matches!(field.kind, FieldKind::Tensor(..))).count();
            match failure {
                Failure::Reported((vertex, error)) => (first_vertex + vertex, Fault::Failed(error)),
                Failure::Unwritten { field, offset } => {
                    (first_vertex + field / tensors, Fault::Unwritten(field % tensors, offset))
                }
            }
        })
    }
}

impl Fault {
    /// The error, given the vertex that had it.
    pub fn blame(self, vertex: &MappedVertex) -> Error {
        vertex.blame(match self {
            Self::Failed(error) => error,
            Self::Unwritten(field, byte) => {
                let TensorField { name, data_type, rows, .. } = vertex.tensors().nth(field).expect("it has the field");
                let index = byte / data_type.size();
                let element = match rows.map(|rows| (rows, rows.before(index + 1) - 1)) {
                    Some((rows, row)) => format!("{} of row {row}", index - rows.elements(row..row).start),
                    None => index.to_string(),
                };
                let text =
                    format!("field '{name}' is an Output, but element {element} is left unwritten, or is read first");
                Error::of(ErrorKind::Run, text)
            }
        })
    }
}

/// The bytes of some fields, or more if much of that is written, and so goes through the cache three times.
pub fn weight<'a>(fields: impl Iterator<Item = TensorField<'a>>) -> usize {
    let sum = |(all, written), field: TensorField<'_>| {
        (all + field.bytes(), written + field.bytes() * usize::from(field.direction.writes()))
    };
    let (all, written) = fields.fold((0, 0), sum);
    all.max(4 * written)
}

/// Adds a field that lies in these regions.
pub fn plan(planner: &mut Planner, field: &TensorField<'_>, direction: Direction, regions: &[Region]) {
    let data_type = field.data_type;
    match field.rows {
        Some(rows) => planner.ragged(direction, data_type, regions, rows.lengths().map(|it| it * data_type.size())),
        None => planner.vector(direction, data_type, regions),
    }
}
