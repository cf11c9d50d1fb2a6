//! Working out, once, where each field lies and what must be copied, poisoned and scanned around it.

use crate::DataType;
use crate::memory::Region;
use crate::scratch::CACHE_LINE;

/// The block of a worker's scratch space. The operands' follow.
pub const SCRATCH: usize = 0;
/// The size of a reference to a row, which is also enough alignment for any element.
pub const ROW_BYTES: usize = size_of::<&[u8]>();
/// How far back an output looks for one to join. Vertices' fields take turns, so this is a number of fields.
const LOOK_BACK: usize = 8;

/// What a vertex does with a field.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// Reads it.
    Input,
    /// Writes it.
    Output,
    /// Both.
    InOut,
}

impl Direction {
    /// Whether the vertex sees what the tensor held.
    pub fn reads(self) -> bool {
        self != Self::Output
    }

    /// Whether the tensor gets what the vertex leaves.
    pub fn writes(self) -> bool {
        self != Self::Input
    }
}

/// Where a field is lent. For a ragged one, this is the space for the references to its rows.
pub struct Field {
    start: usize,
    length: usize,
    block: u32,
    /// If it is ragged, where its runs of rows start among the batch's.
    first_run: u32,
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
    first: Region,
    count: usize,
    stride: usize,
}

impl Rows {
    fn new(first: Region) -> Self {
        Self { first, count: 1, stride: first.length }
    }

    #[inline(always)]
    pub fn each(self) -> impl Iterator<Item = Region> + Clone {
        (0..self.count).map(move |row| Region { start: self.first.start + row * self.stride, ..self.first })
    }

    fn bytes(&self) -> usize {
        self.count * self.first.length
    }

    /// Takes a region as its next row, if it can.
    fn push(&mut self, row: Region) -> bool {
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
    fn join(&mut self, next: Region) -> bool {
        let adjoins = self.count == 1 && next.block == self.first.block && next.start == end(self.first);
        if adjoins {
            self.first.length += next.length;
        }
        adjoins || self.push(next)
    }
}

/// Rows, and where their copies lie one after another in scratch space.
pub struct Staging {
    rows: Rows,
    start: usize,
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

/// How much of an operand the fields reach, and whether any writes it.
#[derive(Clone, Copy, Default)]
pub struct Extent {
    pub bytes: usize,
    pub is_written: bool,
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
    spare: usize,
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
    fields: Vec<Field>,
    rows: Vec<Rows>,
    outputs: Vec<Output>,
    gathers: Vec<Staging>,
    scatters: Vec<Staging>,
    backups: Vec<Staging>,
    /// For each batch.
    ends: Vec<Ends>,
    /// For each operand.
    pub extents: Vec<Extent>,
    /// What the largest batch needs.
    pub scratch_bytes: usize,
}

/// Where a batch ends in each table, and in scratch space.
#[derive(Clone, Copy, Default)]
struct Ends {
    fields: usize,
    rows: usize,
    outputs: usize,
    gathers: usize,
    scatters: usize,
    backups: usize,
    scratch: usize,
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
    fn starts(&self, batch: usize) -> Ends {
        batch.checked_sub(1).map_or_else(Ends::default, |before| self.ends[before])
    }
}

/// Collects fields into batches. A region's block is the number of an operand, among the reads and then the writes.
#[derive(Default)]
pub struct Planner {
    tables: Tables,
    /// What the open batch has taken of scratch space.
    scratch_bytes: usize,
    /// The open batch's `InOut` regions that are lent in place.
    updated: Vec<Region>,
    /// Every region of an operand that a field has, and whether it writes that.
    claims: Vec<(Region, bool)>,
}

impl Planner {
    /// Adds a field that is these regions, one after another.
    pub fn vector(&mut self, direction: Direction, data_type: DataType, regions: &[Region]) {
        let regions = self.claim(regions, direction);
        let region = match regions[..] {
            [only] => only,
            _ => self.stage(&regions, direction),
        };
        self.lend(&[region], direction, data_type);
        self.push_field(region, false, direction);
    }

    /// Adds a field that is these regions, cut into rows of these lengths in bytes. Panics unless they add up.
    pub fn ragged(
        &mut self,
        direction: Direction,
        data_type: DataType,
        regions: &[Region],
        lengths: impl Iterator<Item = usize> + Clone,
    ) {
        let mut regions = self.claim(regions, direction);
        let rows = cut(&regions, lengths.clone()).unwrap_or_else(|| {
            regions = [self.stage(&regions, direction)].into_iter().collect();
            cut(&regions, lengths).expect("the rows make up the field")
        });
        self.lend(&regions, direction, data_type);
        let table = self.reserve(rows.iter().map(|rows| rows.count).sum::<usize>().strict_mul(ROW_BYTES));
        self.push_field(table, true, direction);
        self.tables.rows.extend(rows);
    }

    /// Ends the batch. It is restorable if that is asked for, and if it has an output, since it may then run twice.
    pub fn end_batch(&mut self, is_restorable: bool) {
        let first_output = self.tables.starts(self.tables.batch_count()).outputs;
        let is_restorable = is_restorable || self.tables.outputs.len() > first_output;
        for region in std::mem::take(&mut self.updated).into_iter().filter(|_| is_restorable) {
            let start = self.reserve(region.length).start;
            self.tables.backups.push(Staging { rows: Rows::new(region), start });
        }
        let Tables { fields, rows, outputs, gathers, scatters, backups, ends, scratch_bytes, .. } = &mut self.tables;
        let scratch = std::mem::take(&mut self.scratch_bytes);
        let saved = outputs[first_output..].iter().map(|output| output.rows.bytes().next_multiple_of(ROW_BYTES));
        *scratch_bytes = saved.fold(scratch, usize::strict_add).strict_add(CACHE_LINE - 1).max(*scratch_bytes);
        *scratch_bytes -= *scratch_bytes % CACHE_LINE;
        let [fields, rows, outputs] = [fields.len(), rows.len(), outputs.len()];
        let [gathers, scatters, backups] = [gathers.len(), scatters.len(), backups.len()];
        ends.push(Ends { fields, rows, outputs, gathers, scatters, backups, scratch });
    }

    /// Checks that the batches can run in any order, on any threads.
    pub(super) fn finish(mut self) -> Tables {
        self.claims.retain(|(region, _)| self.tables.extents[region.block - 1].is_written);
        self.claims.sort();
        // The furthest that any claim so far reaches, and any that writes, as a block and a byte.
        let (mut reach, mut written_reach) = ((0, 0), (0, 0));
        for (region, writes) in self.claims {
            assert!((region.block, region.start) >= if writes { reach } else { written_reach }, "fields overlap");
            reach = reach.max((region.block, end(region)));
            written_reach = if writes { reach } else { written_reach };
        }
        self.tables
    }

    /// Notes what a field touches, and gives that by block.
    fn claim(&mut self, regions: &[Region], direction: Direction) -> smallvec::SmallVec<[Region; 1]> {
        let claim = |region: &Region| {
            let extents = &mut self.tables.extents;
            extents.resize(extents.len().max(region.block.strict_add(1)), Extent::default());
            let extent = &mut extents[region.block];
            *extent =
                Extent { bytes: extent.bytes.max(end(*region)), is_written: extent.is_written || direction.writes() };
            self.claims.push_mut((Region { block: region.block + 1, ..*region }, direction.writes())).0
        };
        regions.iter().filter(|region| region.length > 0).map(claim).collect()
    }

    /// Gives a place in scratch space that stands in for these regions.
    fn stage(&mut self, regions: &[Region], direction: Direction) -> Region {
        let copy = self.reserve(regions.iter().map(|region| region.length).fold(0, usize::strict_add));
        let lists = [(&mut self.tables.gathers, direction.reads()), (&mut self.tables.scatters, direction.writes())];
        for (list, _) in lists.into_iter().filter(|(_, is_needed)| *is_needed) {
            let (first, mut start) = (list.len(), copy.start);
            for &region in regions {
                if !list[first..].last_mut().is_some_and(|last| last.rows.join(region)) {
                    list.push(Staging { rows: Rows::new(region), start });
                }
                start += region.length;
            }
        }
        copy
    }

    /// Plans the checks of regions that a vertex is lent.
    fn lend(&mut self, regions: &[Region], direction: Direction, data_type: DataType) {
        let first = self.tables.starts(self.tables.batch_count()).outputs;
        for &region in regions.iter().filter(|region| region.length > 0) {
            match direction {
                Direction::Output => {
                    let mut recent = self.tables.outputs[first..].iter_mut().rev().take(LOOK_BACK);
                    if !recent.any(|output| output.data_type == data_type && output.rows.join(region)) {
                        self.tables.outputs.push(Output { rows: Rows::new(region), data_type });
                    }
                }
                Direction::InOut if region.block != SCRATCH => self.updated.push(region),
                _ => {}
            }
        }
    }

    fn push_field(&mut self, Region { block, start, length }: Region, is_ragged: bool, direction: Direction) {
        let first_run = self.tables.rows.len() - self.tables.starts(self.tables.batch_count()).rows;
        let [block, first_run] = [block, first_run].map(|number| number.try_into().expect("a batch is too large"));
        self.tables.fields.push(Field { start, length, block, first_run, is_ragged, is_written: direction.writes() });
    }

    fn reserve(&mut self, length: usize) -> Region {
        let region = scratch(self.scratch_bytes, length);
        self.scratch_bytes = end(region).checked_next_multiple_of(ROW_BYTES).expect("the scratch space is too large");
        region
    }
}

/// Regions as rows of these lengths, unless a row would straddle two, or bytes are left over.
fn cut(regions: &[Region], lengths: impl Iterator<Item = usize>) -> Option<Vec<Rows>> {
    let (mut regions, mut rest, mut runs) = (regions.iter(), scratch(0, 0), Vec::<Rows>::new());
    for length in lengths {
        if rest.length == 0 && length > 0 {
            rest = *regions.next()?;
        }
        let row = Region { length, ..rest };
        rest = Region { length: rest.length.checked_sub(length)?, start: end(row), ..rest };
        if !runs.last_mut().is_some_and(|run| run.push(row)) {
            runs.push(Rows::new(row));
        }
    }
    (rest.length == 0 && regions.all(|region| region.length == 0)).then_some(runs)
}

fn scratch(start: usize, length: usize) -> Region {
    Region { block: SCRATCH, start, length }
}

fn end(region: Region) -> usize {
    region.start.strict_add(region.length)
}
