//! Working out the tables, once, and checking that no two fields race.

use smallvec::SmallVec;

use super::tables::{Ends, Field, Output, ROW_BYTES, Rows, SCRATCH, Staging, Tables, end, scratch};
use crate::DataType;
use crate::memory::Region;
use crate::scratch::CACHE_LINE;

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

/// Collects fields into batches. A region's block is the number of an operand, among the reads and then the writes.
pub struct Planner {
    tables: Tables,
    /// Whether the open batch is to be restorable, if there is one.
    open: Option<bool>,
    /// What the open batch has taken of scratch space.
    scratch_bytes: usize,
    /// The open batch's `InOut` regions that are lent in place.
    updated: Vec<Region>,
    /// Every region that a field has of an operand that is written, and whether the field writes it.
    claims: Vec<(Region, bool)>,
}

impl Planner {
    /// A planner for a task with this many reads.
    pub fn new(reads: usize) -> Self {
        Self {
            tables: Tables { reads, ..Tables::default() },
            open: None,
            scratch_bytes: 0,
            updated: Vec::new(),
            claims: Vec::new(),
        }
    }

    /// Starts the batch that the next fields join. It is restorable if that is asked for, and if it has an output, since
    /// it may then run twice.
    pub fn start_batch(&mut self, is_restorable: bool) {
        self.end_batch();
        self.open = Some(is_restorable);
    }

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

    fn end_batch(&mut self) {
        let Some(is_restorable) = self.open.take() else { return };
        let first_output = self.tables.starts(self.tables.batch_count()).outputs;
        let is_restorable = is_restorable || self.tables.outputs.len() > first_output;
        for region in std::mem::take(&mut self.updated).into_iter().filter(|_| is_restorable) {
            let start = self.reserve(region.length).start;
            self.tables.backups.push(Staging { rows: Rows::new(region), start });
        }
        let Tables { fields, rows, outputs, gathers, scatters, backups, ends, scratch_bytes, .. } = &mut self.tables;
        let scratch = std::mem::take(&mut self.scratch_bytes);
        let saved = outputs[first_output..].iter().map(|output| output.rows.bytes().next_multiple_of(ROW_BYTES));
        *scratch_bytes = padded(saved.fold(scratch, usize::strict_add), CACHE_LINE).max(*scratch_bytes);
        let [fields, rows, outputs] = [fields.len(), rows.len(), outputs.len()];
        let [gathers, scatters, backups] = [gathers.len(), scatters.len(), backups.len()];
        ends.push(Ends { fields, rows, outputs, gathers, scatters, backups, scratch });
    }

    /// Checks that the batches can run in any order, on any threads.
    pub(super) fn finish(mut self) -> Tables {
        self.end_batch();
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
    fn claim(&mut self, regions: &[Region], direction: Direction) -> SmallVec<[Region; 1]> {
        let claim = |region: &Region| {
            let (ends, is_written) = (&mut self.tables.extents, region.block >= self.tables.reads);
            assert!(is_written || !direction.writes(), "a field writes an operand that is only read");
            ends.resize(ends.len().max(region.block.strict_add(1)), 0);
            ends[region.block] = ends[region.block].max(end(*region));
            let region = Region { block: region.block + 1, ..*region };
            self.claims.extend(is_written.then_some((region, direction.writes())));
            region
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
        self.scratch_bytes = padded(end(region), ROW_BYTES);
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

fn padded(bytes: usize, alignment: usize) -> usize {
    bytes.checked_next_multiple_of(alignment).expect("the scratch space is too large")
}
