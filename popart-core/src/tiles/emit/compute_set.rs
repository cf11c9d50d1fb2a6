//! Running a compute set.
//!
//! Each vertex works on a copy of its fields, which is why it can see nothing else, and why it can be run again.

use std::sync::Arc;

use popart_kernels::ThreadPool;

use super::buffers::TaskBuffers;
use super::poison::Poison;
use crate::program::{Kernel, Operands};
use crate::tiles::code::{DEFAULT_CODE_BYTES, MappedVertex, TensorField, VertexSet};
use crate::tiles::machine::Work;
use crate::tiles::machine::work::{Codelet, WorkBuilder};
use crate::tiles::vertex::{Binder, Direction};
use crate::types::{DataType, Error, ErrorKind, Result, TensorData, TensorInfo, catch_panic};

/// The kernel of a compute set.
pub struct ComputeSetKernel {
    set: Arc<VertexSet>,
    pub buffers: TaskBuffers,
    /// What the largest vertex's fields take.
    scratch_bytes: usize,
}

impl ComputeSetKernel {
    pub fn new(set: Arc<VertexSet>) -> Self {
        let scratch_bytes = set.vertices.iter().map(MappedVertex::scratch_bytes).max().unwrap_or(0);
        Self { buffers: TaskBuffers::new(set.footprint()), scratch_bytes, set }
    }

    /// What each tile does.
    pub fn work(&self, chip: usize) -> Result<Work> {
        let mut zeros = TensorData::zeros(TensorInfo::new(DataType::U8, [self.scratch_bytes]))?;
        let (zeros, mut list) = (zeros.bytes_mut()?, WorkBuilder::default());
        for alike in self.set.vertices.chunk_by(|a, b| std::ptr::eq(a.instance, b.instance)) {
            let name = alike[0].instance.name.into();
            let mut codelet = Codelet { name, code_bytes: DEFAULT_CODE_BYTES, default_estimate: false };
            for vertex in alike {
                let cycles;
                (cycles, codelet.default_estimate) = vertex.estimate(zeros)?;
                list.add(vertex.tile, &codelet, vertex.instance.workers, cycles as u64, vertex.state_bytes());
            }
        }
        for edge in self.set.edges() {
            let (tile, variable, elements) = (edge.vertex.tile, edge.region.variable, &edge.region.elements);
            if edge.direction.reads() {
                list.read(tile, self.buffers.read(variable), elements.clone());
            }
            if edge.direction.writes() {
                list.write(tile, self.buffers.write(variable), elements.clone());
            }
        }
        Ok(list.finish(chip))
    }

    fn run_vertex(&self, vertex: &MappedVertex, operands: &mut Operands<'_, '_>, scratch: &mut [u8]) -> Result<()> {
        let (first, second) = scratch.split_at_mut(self.scratch_bytes);
        self.compute(vertex, operands, Poison::First, first)?;
        let keeps_poison =
            |(field, bytes): Copied<'_>| Poison::First.found_in(bytes, field.data_type).any(|found| found);
        if outputs(vertex, first).any(keeps_poison) {
            self.compute(vertex, operands, Poison::Second, second)?;
            outputs(vertex, first).zip(outputs(vertex, second)).try_for_each(|(a, b)| check_is_written(a, b))?;
        }
        for (field, bytes) in fields(vertex, first).filter(|(field, _)| field.direction.writes()) {
            self.buffers.scatter(operands, &field.binding.regions, field.data_type.size(), bytes);
        }
        Ok(())
    }

    fn compute(
        &self,
        vertex: &MappedVertex,
        operands: &Operands<'_, '_>,
        poison: Poison,
        bytes: &mut [u8],
    ) -> Result<()> {
        for (field, bytes) in fields(vertex, bytes) {
            match field.direction {
                Direction::Output => poison.fill(bytes, field.data_type),
                _ => self.buffers.gather(operands, &field.binding.regions, field.data_type.size(), bytes),
            }
        }
        match catch_panic(|| Ok((vertex.instance.compute)(Binder::new(&vertex.bindings, bytes))))? {
            true => Ok(()),
            false => Err(Error::of(ErrorKind::Run, "compute returned false")),
        }
    }
}

impl Kernel for ComputeSetKernel {
    fn run(&self, mut operands: Operands<'_, '_>, _: &ThreadPool) -> Result<()> {
        let scratch = std::mem::take(&mut operands.scratch);
        let run = |vertex| self.run_vertex(vertex, &mut operands, scratch).map_err(|error| vertex.blame(error));
        self.set.vertices.iter().try_for_each(run)
    }

    fn scratch_bytes(&self) -> usize {
        2 * self.scratch_bytes
    }

    fn can_fail(&self) -> bool {
        true
    }
}

/// A field, with the vertex's copy of its elements.
type Copied<'a> = (TensorField<'a>, &'a mut [u8]);

fn fields<'a>(vertex: &'a MappedVertex, mut bytes: &'a mut [u8]) -> impl Iterator<Item = Copied<'a>> {
    vertex.tensors().map(move |field| (field, field.binding.take(&mut bytes)))
}

fn outputs<'a>(vertex: &'a MappedVertex, bytes: &'a mut [u8]) -> impl Iterator<Item = Copied<'a>> {
    fields(vertex, bytes).filter(|(field, _)| field.direction == Direction::Output)
}

/// Compares an output after a run with each poison value.
fn check_is_written((field, first): Copied<'_>, (_, second): Copied<'_>) -> Result<()> {
    let TensorField { name, data_type, binding, .. } = field;
    let mut found = Poison::First.found_in(first, data_type).zip(Poison::Second.found_in(second, data_type));
    let Some(index) = found.position(|both| both == (true, true)) else { return Ok(()) };
    let element = match binding.rows.iter().rposition(|&start| start <= index) {
        Some(row) => format!("{} of row {row}", index - binding.rows[row]),
        None => index.to_string(),
    };
    let text = format!("field '{name}' is an Output, but element {element} is left unwritten, or is read first");
    Err(Error::of(ErrorKind::Run, text))
}
