//! Running a compute set.
//!
//! Each vertex works on a copy of its fields, which is why it can see nothing else, and why it can be run again.

use std::sync::Arc;

use popart_kernels::ThreadPool;

use super::slots::Slots;
use super::unwritten::Mark;
use crate::program::{Kernel, Operands};
use crate::tiles::code::{DEFAULT_CODE_BYTES, Placed, Set};
use crate::tiles::machine::Work;
use crate::tiles::machine::work::{Codelet, VertexList};
use crate::tiles::vertex::{Binder, Binding, FieldKind, Role};
use crate::types::{DataType, Error, ErrorKind, Result, TensorData, TensorInfo, catch_panic};

/// The kernel of a compute set.
pub struct Execution {
    set: Arc<Set>,
    pub slots: Slots,
    /// What the largest vertex's fields take.
    room: usize,
}

impl Execution {
    pub fn new(set: Arc<Set>) -> Self {
        Self { slots: Slots::new(set.footprint()), room: set.vertices.iter().map(Placed::room).max().unwrap_or(0), set }
    }

    /// What each tile does.
    pub fn work(&self, chip: usize) -> Result<Work> {
        let mut zeros = TensorData::zeros(TensorInfo::new(DataType::U8, [self.room]))?;
        let (zeros, mut list) = (zeros.bytes_mut()?, VertexList::default());
        for alike in self.set.vertices.chunk_by(|a, b| std::ptr::eq(a.instance, b.instance)) {
            let name = alike[0].instance.name.into();
            let mut codelet = Codelet { name, code_bytes: DEFAULT_CODE_BYTES, default_estimate: false };
            for vertex in alike {
                let estimate = vertex.estimate(zeros)?;
                codelet.default_estimate = estimate.is_default;
                list.add(vertex.tile, &codelet, vertex.instance.workers, estimate.cycles as u64, vertex.state_bytes());
            }
        }
        for touch in self.set.touches() {
            let (tile, variable, elements) = (touch.vertex.tile, touch.run.variable, &touch.run.elements);
            if touch.role.reads() {
                list.read(tile, self.slots.read(variable), elements.clone());
            }
            if touch.role.writes() {
                list.write(tile, self.slots.write(variable), elements.clone());
            }
        }
        Ok(list.finish(chip))
    }

    fn run_vertex(&self, vertex: &Placed, operands: &mut Operands<'_, '_>, scratch: &mut [u8]) -> Result<()> {
        let (first, second) = scratch.split_at_mut(self.room);
        self.compute(vertex, operands, Mark::First, first)?;
        if outputs(vertex, first).any(|field| Mark::First.found_in(field.bytes, field.data_type).any(|found| found)) {
            self.compute(vertex, operands, Mark::Second, second)?;
            outputs(vertex, first).zip(outputs(vertex, second)).try_for_each(|(a, b)| check_is_written(&a, &b))?;
        }
        for field in fields(vertex, first).filter(|field| field.role.writes()) {
            self.slots.scatter(operands, &field.binding.runs, field.data_type.size(), field.bytes);
        }
        Ok(())
    }

    fn compute(&self, vertex: &Placed, operands: &Operands<'_, '_>, mark: Mark, bytes: &mut [u8]) -> Result<()> {
        for field in fields(vertex, bytes) {
            match field.role {
                Role::Output => mark.fill(field.bytes, field.data_type),
                _ => self.slots.gather(operands, &field.binding.runs, field.data_type.size(), field.bytes),
            }
        }
        match catch_panic(|| Ok((vertex.instance.compute)(Binder::new(&vertex.bindings, bytes))))? {
            true => Ok(()),
            false => Err(Error::of(ErrorKind::Run, "compute returned false")),
        }
    }
}

impl Kernel for Execution {
    fn run(&self, mut operands: Operands<'_, '_>, _: &ThreadPool) -> Result<()> {
        let scratch = std::mem::take(&mut operands.scratch);
        let run = |vertex| self.run_vertex(vertex, &mut operands, scratch).map_err(|error| vertex.blame(error));
        self.set.vertices.iter().try_for_each(run)
    }

    fn scratch_bytes(&self) -> usize {
        2 * self.room
    }

    fn can_fail(&self) -> bool {
        true
    }
}

/// The copy of a field's elements.
struct Copied<'a> {
    name: &'static str,
    role: Role,
    data_type: DataType,
    binding: &'a Binding,
    bytes: &'a mut [u8],
}

fn fields<'a>(vertex: &'a Placed, mut bytes: &'a mut [u8]) -> impl Iterator<Item = Copied<'a>> {
    vertex.instance.fields.iter().zip(&vertex.bindings).filter_map(move |(field, binding)| {
        let FieldKind::Tensor(role, _, data_type) = field.kind else { return None };
        Some(Copied { name: field.name, role, data_type, binding, bytes: binding.take(&mut bytes) })
    })
}

fn outputs<'a>(vertex: &'a Placed, bytes: &'a mut [u8]) -> impl Iterator<Item = Copied<'a>> {
    fields(vertex, bytes).filter(|field| field.role == Role::Output)
}

/// Compares an output after a run with each mark.
fn check_is_written(first: &Copied<'_>, second: &Copied<'_>) -> Result<()> {
    let mut marks =
        Mark::First.found_in(first.bytes, first.data_type).zip(Mark::Second.found_in(second.bytes, second.data_type));
    let Some(index) = marks.position(|found| found == (true, true)) else { return Ok(()) };
    let rows = &first.binding.rows;
    let element = match rows.iter().rposition(|&start| start <= index) {
        Some(row) => format!("{} of row {row}", index - rows[row]),
        None => index.to_string(),
    };
    let text =
        format!("field '{}' is an Output, but element {element} is left unwritten, or is read first", first.name);
    Err(Error::of(ErrorKind::Run, text))
}
