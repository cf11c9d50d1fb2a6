//! Where each field lies, and what must be copied, poisoned and scanned around it.

use crate::DataType;
use crate::memory::Region;

/// The block of a worker's scratch space. The operands' follow.
pub const SCRATCH: usize = 0;
/// The size of a reference to a row, which is also enough alignment for any element.
pub const ROW_BYTES: usize = size_of::<&[u8]>();

/// Where a field is lent. For a ragged one, this is the space for the references to its rows.
pub struct Field {
    pub start: usize,
    pub length: usize,
    pub block: u32,
    /// If it is ragged, where its runs of rows start among the batch's.
    pub first_run: u32,
    pub is_ragged: bool,
    pub is_written: bool,
}

impl Field {
    #[inline(always)]
    pub fn region(&self) -> Region {
        Region { block: self.block as usize, start: self.start, length: self.length }
    }

    /// Its runs of rows, and then those of the batch's later fields.
    #[inline(always)]
    pub fn runs<'a>(&self, all: &'a [Rows]) -> &'a [Rows] {
        &all[self.first_run as usize..]
    }
}

/// A run of regions of one length, at equal distances.
#[derive(Clone, Copy)]
pub struct Rows {
    pub first: Region,
    pub count: usize,
    pub stride: usize,
}

impl Rows {
    pub fn new(first: Region) -> Self {
        Self { first, count: 1, stride: first.length }
    }

    #[inline(always)]
    pub fn each(self) -> impl Iterator<Item = Region> + Clone {
        (0..self.count).map(move |row| Region { start: self.first.start + row * self.stride, ..self.first })
    }

    pub fn bytes(&self) -> usize {
        self.count * self.first.length
    }

    /// Takes a region as its next row, if it can.
    pub fn push(&mut self, row: Region) -> bool {
        let Region { block, start, length } = self.first;
        let Some(distance) = row.start.checked_sub(start) else { return false };
        let stride = if self.count == 1 { distance } else { self.stride };
        let fits = row.block == block && row.length == length && distance == self.count * stride;
        if fits {
            (self.count, self.stride) = (self.count + 1, stride);
        }
        fits
    }

    /// As `push`, where it doesn't matter how the bytes are split into rows.
    pub fn join(&mut self, next: Region) -> bool {
        let adjoins = self.count == 1 && next.block == self.first.block && next.start == end(self.first);
        if adjoins {
            self.first.length += next.length;
        }
        adjoins || self.push(next)
    }
}

/// Rows, and where their copies lie one after another in scratch space.
pub struct Staging {
    pub rows: Rows,
    pub start: usize,
}

impl Staging {
    /// Each row, with its copy.
    pub fn each(&self) -> impl Iterator<Item = (Region, Region)> + use<> {
        let copies = Rows { count: self.rows.count, ..Rows::new(scratch(self.start, self.rows.first.length)) };
        self.rows.each().zip(copies.each())
    }
}

/// Elements that must all be written.
pub struct Output {
    pub rows: Rows,
    pub data_type: DataType,
}

/// One batch's share of the tables.
pub struct Batch<'a> {
    pub fields: &'a [Field],
    /// Those of its ragged fields, in order.
    pub rows: &'a [Rows],
    pub outputs: &'a [Output],
    pub gathers: &'a [Staging],
    pub scatters: &'a [Staging],
    /// The `InOut` fields that are lent in place, but that may be needed as they were.
    pub backups: &'a [Staging],
    /// Where its scratch space has room for a copy of its outputs.
    pub spare: usize,
}

impl Batch<'_> {
    /// Each output, with a place to keep it while the batch runs again.
    pub fn saved_outputs(&self) -> impl Iterator<Item = (DataType, Staging)> {
        self.outputs.iter().scan(self.spare, |next, &Output { rows, data_type }| {
            let start = std::mem::replace(next, *next + rows.bytes().next_multiple_of(ROW_BYTES));
            Some((data_type, Staging { rows, start }))
        })
    }

    /// The number of the field that has a byte which is written, and the byte's position in that field.
    pub fn locate(&self, block: usize, byte: usize) -> (usize, usize) {
        for (number, field) in self.fields.iter().enumerate() {
            let rows = field.runs(self.rows).iter().flat_map(|run| run.each()).take(field.length / ROW_BYTES);
            let mut before = 0;
            for piece in if field.is_ragged { rows.collect() } else { vec![field.region()] } {
                if piece.block == block && (piece.start..end(piece)).contains(&byte) {
                    return (number, before + byte - piece.start);
                }
                before += piece.length;
            }
        }
        unreachable!("every output is part of a field")
    }
}

/// What all batches do, each in a range of every table.
#[derive(Default)]
pub struct Tables {
    pub fields: Vec<Field>,
    pub rows: Vec<Rows>,
    pub outputs: Vec<Output>,
    pub gathers: Vec<Staging>,
    pub scatters: Vec<Staging>,
    pub backups: Vec<Staging>,
    /// For each batch.
    pub ends: Vec<Ends>,
    /// How many of the operands are only read.
    pub reads: usize,
    /// For each operand, how many of its bytes the fields reach.
    pub extents: Vec<usize>,
    /// What the largest batch needs.
    pub scratch_bytes: usize,
}

/// Where a batch ends in each table, and in scratch space.
#[derive(Clone, Copy, Default)]
pub struct Ends {
    pub fields: usize,
    pub rows: usize,
    pub outputs: usize,
    pub gathers: usize,
    pub scatters: usize,
    pub backups: usize,
    pub scratch: usize,
}

impl Tables {
    #[inline]
    pub fn batch_count(&self) -> usize {
        self.ends.len()
    }

    #[inline(always)]
    pub fn batch(&self, number: usize) -> Batch<'_> {
        let (starts, ends) = (self.starts(number), &self.ends[number]);
        Batch {
            fields: &self.fields[starts.fields..ends.fields],
            rows: &self.rows[starts.rows..ends.rows],
            outputs: &self.outputs[starts.outputs..ends.outputs],
            gathers: &self.gathers[starts.gathers..ends.gathers],
            scatters: &self.scatters[starts.scatters..ends.scatters],
            backups: &self.backups[starts.backups..ends.backups],
            spare: ends.scratch,
        }
    }

    #[inline]
    pub fn starts(&self, batch: usize) -> Ends {
        batch.checked_sub(1).map_or_else(Ends::default, |before| self.ends[before])
    }
}

pub fn scratch(start: usize, length: usize) -> Region {
    Region { block: SCRATCH, start, length }
}

pub fn end(region: Region) -> usize {
    region.start.strict_add(region.length)
}
