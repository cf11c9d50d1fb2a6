//! The exchange that gives each tile the regions that it accesses.
//!
//! Two grids are compared block by block in closed form. Other regions are compared in one sweep over sorted intervals.

use std::ops::Range;
use std::rc::Rc;

use crate::tiles::machine::chip::{EXCHANGE_BYTES_PER_CYCLE, MESSAGE_CYCLES};
use crate::tiles::machine::grid::{AxisSplit, Grid, TileBlock, volume};
use crate::tiles::machine::mapping::{Interval, Regions, for_tile};

/// Tiles of one chip, each with a number of elements or of other things.
pub type Shares = Rc<[(usize, usize)]>;

/// What a tile sends, or what it receives.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
struct Flow {
    elements: usize,
    messages: usize,
}

impl Flow {
    /// Adds elements that travel in messages of at most `message`.
    fn add(&mut self, elements: usize, message: usize) {
        self.elements += elements;
        self.messages += elements.div_ceil(message);
    }
}

/// One tile's part in an exchange.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
struct TileTraffic {
    tile: usize,
    /// The elements that it accesses and doesn't hold.
    imported: Flow,
    /// The elements that it holds and others access. Each counts once, since an exchange multicasts.
    exported: Flow,
}

/// The exchange for one access.
#[derive(Debug, Default)]
pub struct Traffic {
    /// The tiles that take part.
    flows: Vec<TileTraffic>,
    /// Whether the tiles of each pair import the same, which their shared bus brings at twice the rate.
    paired: bool,
    /// The elements that each tile imports.
    pub imported: Shares,
    /// The messages that each sends and receives, and the sum of those.
    pub messages: Shares,
    pub message_count: usize,
}

impl Traffic {
    /// For a chip of `tiles` tiles that touch `touched` of a buffer which is mapped as `held`.
    pub fn new(touched: &Regions, held: &Regions, tiles: usize) -> Self {
        if touched == held {
            return Self::default();
        }
        let mut flows = Vec::new();
        let paired = match (touched, held) {
            (Regions::Grid(touched), Regions::Grid(held)) => {
                flows.resize(reach(touched).max(reach(held)), TileTraffic::default());
                between_grids(touched, held, &mut flows);
                let shared = |split: &&AxisSplit| split.stride == 0 && split.tile_stride == 1;
                touched.splits.iter().filter(shared).any(|split| split.parts.is_multiple_of(2))
            }
            _ => {
                flows.resize(tiles, TileTraffic::default());
                between_lists(&touched.intervals(), &held.intervals(), &mut flows);
                false
            }
        };
        let numbered = flows.into_iter().enumerate().map(|(tile, flow)| TileTraffic { tile, ..flow });
        let flows: Vec<_> = numbered.filter(|flow| flow.imported.elements + flow.exported.elements > 0).collect();
        let imported = flows.iter().map(|flow| (flow.tile, flow.imported.elements)).filter(|it| it.1 > 0).collect();
        let messages: Shares = flows.iter().map(|it| (it.tile, it.imported.messages + it.exported.messages)).collect();
        Self { flows, paired, imported, message_count: messages.iter().map(|it| it.1).sum(), messages }
    }
}

/// How much of some traffic an exchange carries.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Volume {
    /// Bytes per element.
    pub size: usize,
    /// One of `slices` slices of the traffic moves, `times` times.
    pub slices: usize,
    pub times: usize,
    /// Whether imports are sent back, and not received.
    pub is_written: bool,
}

/// The cycles for which tiles send or receive in one exchange, which several accesses may share.
#[derive(Clone, Copy, Default)]
pub struct Duration {
    pub worst: u64,
    pub sum: f64,
    /// How many take part.
    pub tiles: usize,
}

impl Duration {
    pub fn new(exchange: &[(Rc<Traffic>, Volume)]) -> Self {
        // For each tile: its cycles of receiving, and of sending.
        let mut tiles = Vec::<[u64; 2]>::new();
        for (traffic, Volume { size, slices, times, is_written }) in exchange {
            let per_element = *size as f64 / (EXCHANGE_BYTES_PER_CYCLE * if traffic.paired { 2 } else { 1 }) as f64;
            let cycles = |Flow { elements, messages }| {
                let once = (elements as f64 * per_element).max((messages as u64 * MESSAGE_CYCLES) as f64);
                (once * *times as f64 / *slices as f64).ceil() as u64
            };
            for flow in &traffic.flows {
                let tile = for_tile(&mut tiles, flow.tile);
                tile[usize::from(*is_written)] += cycles(flow.imported);
                tile[usize::from(!is_written)] += cycles(flow.exported);
            }
        }
        let busy = tiles.iter().map(|&[receiving, sending]| receiving.max(sending)).filter(|&cycles| cycles > 0);
        busy.fold(Self::default(), |Self { worst, sum, tiles }, cycles| Self {
            worst: worst.max(cycles),
            sum: sum + cycles as f64,
            tiles: tiles + 1,
        })
    }
}

/// One more than the last tile that a grid may use.
fn reach(grid: &Grid) -> usize {
    let last = grid.offset + grid.splits.iter().map(|split| (split.parts - 1) * split.tile_stride).sum::<usize>();
    (last + 1).min(grid.tiles)
}

fn between_grids(touched: &Grid, held: &Grid, flows: &mut [TileTraffic]) {
    let mut own: Vec<Option<TileBlock>> = vec![None; flows.len()];
    held.for_each(|tile, block| own[tile] = Some(block.iter().cloned().collect()));
    let overlap = Overlap::new(touched, held);
    let (mut local, mut total) = (vec![0; flows.len()], 0);
    // A message is what one tile wants of another. On a grid most are of one size, which the largest block shows.
    let mut largest = (0, TileBlock::new());
    touched.for_each(|_, block| {
        if volume(block) > largest.0 {
            largest = (volume(block), block.iter().cloned().collect());
        }
    });
    if largest.0 == 0 {
        return;
    }
    let message = own.iter().flatten().map(|own| overlap.count(&largest.1, own)).fold(1, usize::max);
    touched.for_each(|tile, block| {
        let here = own[tile].as_ref().map_or(0, |own| overlap.count(block, own));
        let imported = volume(block) - here;
        flows[tile].imported.add(imported, message);
        local[tile] += here;
        total += imported + here;
    });

    // A tile exports what is wanted of its block, less what only it wants. Where blocks overlap in part, as halos do,
    // this assumes that every element is wanted equally often.
    let extent: TileBlock = touched.splits.iter().map(|split| split.extent()).collect();
    let is_whole = touched.splits.iter().zip(&extent).all(|(split, range)| range.len() == split.length);
    let covered = volume(&extent).max(1) as u128;
    for (tile, own) in own.iter().enumerate() {
        if let Some(own) = own {
            let wanted = if is_whole { volume(own) } else { overlap.count(&extent, own) };
            let requests = (wanted as u128 * total as u128 / covered) as usize;
            flows[tile].exported.add(wanted.min(requests.saturating_sub(local[tile])), message);
        }
    }
}

/// Counts the elements that a block of one grid has in common with a block of another.
struct Overlap<'a> {
    grids: [&'a Grid; 2],
    /// The axes that correspond, if both grids see the buffer in the same shape.
    axes: Option<Vec<(usize, usize)>>,
}

impl<'a> Overlap<'a> {
    fn new(first: &'a Grid, second: &'a Grid) -> Self {
        let axes = |grid: &'a Grid| grid.splits.iter().map(|split| split.length).enumerate().filter(|axis| axis.1 != 1);
        let alike = axes(first).map(|axis| axis.1).eq(axes(second).map(|axis| axis.1));
        let axes = alike.then(|| axes(first).zip(axes(second)).map(|(first, second)| (first.0, second.0)).collect());
        Self { grids: [first, second], axes }
    }

    fn count(&self, first: &[Range<usize>], second: &[Range<usize>]) -> usize {
        if volume(first) == 0 || volume(second) == 0 {
            return 0;
        }
        if let Some(axes) = &self.axes {
            let common = |(a, b): (&Range<usize>, &Range<usize>)| a.end.min(b.end).saturating_sub(a.start.max(b.start));
            return axes.iter().map(|&(a, b)| common((&first[a], &second[b]))).product();
        }
        // The shapes differ, so walk the block with fewer intervals, and count the other's elements in each.
        let mut sides = [(self.grids[0], first), (self.grids[1], second)];
        let [a, b] = sides.map(|(grid, block)| bounds(grid, block));
        if a.end <= b.start || b.end <= a.start {
            return 0;
        }
        sides.sort_by_key(|&(grid, block)| interval_count(grid, block));
        let ([(walked, walked_block), (grid, block)], mut count) = (sides, 0);
        walked.for_each_interval(walked_block, |interval| {
            count += before(grid, block, interval.end) - before(grid, block, interval.start)
        });
        count
    }
}

/// From a block's first element to its last.
fn bounds(grid: &Grid, block: &[Range<usize>]) -> Range<usize> {
    let corners = |(first, last), (split, range): (&AxisSplit, &Range<usize>)| {
        (first * split.length + range.start, last * split.length + range.end - 1)
    };
    let (first, last) = grid.splits.iter().zip(block).fold((0, 0), corners);
    first..last + 1
}

/// In how many intervals a block lies.
fn interval_count(grid: &Grid, block: &[Range<usize>]) -> usize {
    let innermost_split = grid.splits.iter().zip(block).rposition(|(split, range)| range.len() != split.length);
    volume(&block[..innermost_split.unwrap_or(0)])
}

/// How many of a block's elements come before `index`.
fn before(grid: &Grid, block: &[Range<usize>], mut index: usize) -> usize {
    let (mut count, mut inner) = (0, 1);
    for (split, range) in grid.splits.iter().zip(block).rev() {
        let position = index % split.length;
        let within = if range.contains(&position) { count } else { 0 };
        count = (position.clamp(range.start, range.end) - range.start) * inner + within;
        inner *= range.len();
        index /= split.length;
    }
    if index > 0 { inner } else { count }
}

/// Both lists are sorted by first element.
fn between_lists(touched: &[Interval], held: &[Interval], flows: &mut [TileTraffic]) {
    // How much of each held interval has been sent, so that a multicast element counts once.
    let mut sent: Vec<usize> = held.iter().map(|owner| owner.elements.start).collect();
    let mut first = 0;
    for Interval { elements, tile } in touched {
        while held.get(first).is_some_and(|owner| owner.elements.end <= elements.start) {
            first += 1;
        }
        let owners = held[first..].iter().zip(&mut sent[first..]);
        for (owner, sent) in owners.take_while(|(owner, _)| owner.elements.start < elements.end) {
            if owner.tile != *tile {
                let common = elements.start.max(owner.elements.start)..elements.end.min(owner.elements.end);
                flows[*tile].imported.add(common.len(), usize::MAX);
                if common.end > *sent {
                    flows[owner.tile].exported.add(common.end - common.start.max(*sent), usize::MAX);
                    *sent = common.end;
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TILES: usize = 40;

    fn random_grid(random: &mut fastrand::Rng, copies: usize) -> Regions {
        let shape = random.choice([&[72][..], &[6, 12], &[9, 8], &[2, 4, 9], &[6, 1, 12]]).unwrap();
        let (mut splits, mut stride) = (vec![AxisSplit::even(copies, 1, copies, 1).shared()], copies);
        for &length in shape {
            splits.push(AxisSplit::even(length, random.usize(1..3), random.usize(1..=(TILES / stride).min(5)), stride));
            stride *= splits[splits.len() - 1].parts;
        }
        Grid { splits: splits.into(), tiles: TILES, offset: random.usize(..TILES) }.into()
    }

    /// Element by element: what each tile imports and exports.
    fn naive(touched: &Regions, held: &Regions) -> Vec<(usize, usize, usize)> {
        let (touched, held, mut counts) = (touched.intervals(), held.intervals(), vec![(0, 0); TILES]);
        for element in 0..72 {
            let has = |interval: &&Interval| interval.elements.contains(&element);
            let owner = held.iter().find(has).unwrap().tile;
            let others: Vec<_> = touched.iter().filter(has).filter(|other| other.tile != owner).collect();
            others.iter().for_each(|other| counts[other.tile].0 += 1);
            counts[owner].1 += usize::from(!others.is_empty());
        }
        (0..TILES).filter(|&tile| counts[tile] != (0, 0)).map(|tile| (tile, counts[tile].0, counts[tile].1)).collect()
    }

    #[test]
    fn a_tile_gets_a_message_from_each_that_it_needs() {
        let grid = |splits: [AxisSplit; 2]| Grid { splits: splits.into_iter().collect(), tiles: 8, offset: 0 }.into();
        let (split, whole) = (AxisSplit::even(32, 1, 8, 1), AxisSplit::whole(32));
        let flows = Traffic::new(&grid([split, whole]), &grid([whole, split]), 8).flows;
        let each_way = Flow { elements: 7 * 4 * 4, messages: 7 };
        assert!(flows.len() == 8 && flows.iter().all(|flow| [flow.imported, flow.exported] == [each_way; 2]));
    }

    #[test]
    fn small_messages_take_longer_than_their_bytes() {
        let grid =
            |parts| Grid { splits: [AxisSplit::even(32, 1, parts, 1)].into_iter().collect(), tiles: 32, offset: 0 };
        let gathering = Rc::new(Traffic::new(&grid(1).into(), &grid(32).into(), 32));
        let cycles =
            |size| Duration::new(&[(gathering.clone(), Volume { size, slices: 1, times: 1, is_written: false })]);
        assert_eq!([1, 16].map(|size| cycles(size).worst), [31 * 2, 31 * 16 / 4]);
    }

    #[test]
    fn rules_and_lists_agree_with_counting_elements() {
        let mut random = fastrand::Rng::with_seed(7);
        for case in 0..300 {
            let (touched, held) = (random_grid(&mut random, 1 + case % 3), random_grid(&mut random, 1));
            for form in [touched.clone(), Regions::listed(touched.intervals().to_vec())] {
                let flows = Traffic::new(&form, &held, TILES).flows;
                let counted: Vec<_> =
                    flows.iter().map(|flow| (flow.tile, flow.imported.elements, flow.exported.elements)).collect();
                assert_eq!(counted, naive(&touched, &held), "{form:?} of {held:?}");
            }
        }
    }
}
