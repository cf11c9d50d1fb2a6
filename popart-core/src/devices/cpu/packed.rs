//! The kernels that pack a matrix, and that look rows up in its packing.

use std::sync::Arc;

use popart_kernels::ThreadPool;
use popart_kernels::index::Indexing;

use crate::program::{Kernel, Operands, Packing};
use crate::types::{Error, Result, Unpack};

/// Packs a right operand that begins `start` bytes into its buffer.
pub struct Pack {
    pub packing: Packing,
    pub start: usize,
    pub is_lossless: bool,
}

impl Kernel for Pack {
    fn run(&self, Operands { reads, writes, .. }: Operands<'_, '_>, pool: &ThreadPool) -> Result<()> {
        match &self.packing {
            Packing::Floats(packing) => packing.run(pool, &reads[0][self.start..], writes[0]),
            Packing::Codes(packing) => packing.run(pool, &reads[0][self.start..], writes[0]),
        }
        Ok(())
    }

    fn inverse(&self) -> Option<Unpack> {
        Some(match self.is_lossless.then(|| self.packing.clone())? {
            Packing::Floats(packing) => Arc::new(move |packed, matrix| packing.unpack(packed, matrix)),
            Packing::Codes(packing) => Arc::new(move |packed, codes| packing.unpack(packed, codes)),
        })
    }
}

/// Gathers the rows of a table that are the columns of this packing.
pub struct GatherPacked(pub Indexing, pub Packing);

impl Kernel for GatherPacked {
    fn run(&self, Operands { reads, writes, .. }: Operands<'_, '_>, pool: &ThreadPool) -> Result<()> {
        let copy = |column, row: &mut [u8]| match &self.1 {
            Packing::Floats(packing) => packing.unpack_column(reads[0], column, row),
            Packing::Codes(packing) => packing.unpack_column(reads[0], column, row),
        };
        self.0.gather_by(pool, reads[1], writes[0], copy).map_err(Error::other)
    }

    fn can_fail(&self) -> bool {
        true
    }
}
