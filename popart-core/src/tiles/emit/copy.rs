//! Copies between views, and filling with zeros.

use std::collections::BTreeMap;
use std::sync::Arc;

use popart_kernels::{ThreadPool, memory};

use super::buffers::TaskBuffers;
use crate::program::{Kernel, Operands};
use crate::tiles::code::Footprint;
use crate::tiles::machine::Work;
use crate::tiles::machine::mapping::{Interval, VECTOR_BYTES};
use crate::tiles::machine::work::{Codelet, WORKERS, WorkBuilder, Workers};
use crate::tiles::view::{Elements, Region};
use crate::types::Result;

const COPY_CODE_BYTES: usize = 140;

/// A source, a destination and a length.
const COPY_PIECE_BYTES: usize = 12;

/// The kernel that copies one view to another.
pub struct ViewCopy {
    pub buffers: TaskBuffers,
    from: Vec<Region>,
    to: Vec<Region>,
    element_bytes: usize,
    bytes: usize,
}

impl ViewCopy {
    pub fn new(from: &Elements, to: &Elements, footprint: &Footprint) -> Self {
        let (element_bytes, bytes) = (from.info.data_type().size(), from.info.bytes());
        let [from, to] = [from, to].map(|view| view.regions().collect());
        Self { buffers: TaskBuffers::new(footprint), from, to, element_bytes, bytes }
    }

    /// Each tile fetches its own part of the destination. `held` has the mapping of each variable that is written.
    pub fn work(&self, from: &Elements, held: &BTreeMap<usize, Arc<[Interval]>>, chip: usize) -> Work {
        let (mut list, mut loads, mut start) = (WorkBuilder::default(), BTreeMap::<_, (usize, usize)>::new(), 0);
        for Region { variable, elements } in &self.to {
            let held = &held[variable];
            let held = &held[held.partition_point(|interval| interval.elements.end <= elements.start)..];
            for &Interval { elements: ref own, tile } in held.iter().take_while(|it| it.elements.start < elements.end) {
                let part = own.start.max(elements.start)..own.end.min(elements.end);
                let (pieces, bytes) = loads.entry(tile).or_default();
                for source in from.regions_in(start..start + part.len()) {
                    *pieces += 1;
                    *bytes += source.elements.len() * self.element_bytes;
                    list.read(tile, self.buffers.read(source.variable), source.elements);
                }
                start += part.len();
                list.write(tile, self.buffers.write(*variable), part);
            }
        }
        let codelet = Codelet { name: "Copy".into(), code_bytes: COPY_CODE_BYTES, default_estimate: false };
        for (tile, (pieces, bytes)) in loads {
            let cycles = (pieces + bytes.div_ceil(VECTOR_BYTES)).div_ceil(WORKERS);
            list.add(tile, &codelet, Workers::All, cycles as u64, pieces * COPY_PIECE_BYTES);
        }
        list.finish(chip)
    }
}

impl Kernel for ViewCopy {
    fn run(&self, operands: Operands<'_, '_>, _: &ThreadPool) -> Result<()> {
        let Operands { reads, writes, scratch, .. } = operands;
        let locate = |region| self.buffers.locate(region, self.element_bytes);
        // The two may overlap, so all is read before any is written.
        let (first_write, mut rest) = (self.buffers.reads.len(), &mut *scratch);
        for memory::Region { block, start, length } in self.from.iter().map(locate) {
            let source = if block < first_write { reads[block] } else { &*writes[block - first_write] };
            rest.split_off_mut(..length).expect("there is scratch for all").copy_from_slice(&source[start..][..length]);
        }
        let mut rest = &*scratch;
        for memory::Region { block, start, length } in self.to.iter().map(locate) {
            let part = rest.split_off(..length).expect("both have as many elements");
            writes[block - first_write][start..][..length].copy_from_slice(part);
        }
        Ok(())
    }

    fn scratch_bytes(&self) -> usize {
        self.bytes
    }
}

/// The kernel that zeroes what it writes.
pub struct Zeros;

impl Kernel for Zeros {
    fn run(&self, operands: Operands<'_, '_>, _: &ThreadPool) -> Result<()> {
        operands.writes.iter_mut().for_each(|bytes| bytes.fill(0));
        Ok(())
    }
}
