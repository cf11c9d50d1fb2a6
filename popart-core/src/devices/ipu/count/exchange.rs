//! What must cross between tiles for each to have the regions that it touches.

use std::ops::Range;

use crate::tiles::machine::grid::{Block, Cut, Grid, volume};
use crate::tiles::machine::mapping::{Interval, Regions};

/// One tile's part in an exchange, in elements.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Flow {
    pub tile: usize,
    /// What it touches and doesn't hold.
    pub borrowed: usize,
    /// What it holds and other tiles touch. However many they are, it is sent once.
    pub lent: usize,
    /// In how many messages.
    pub messages: usize,
}

/// The exchange for one access.
#[derive(Debug, Default)]
pub struct Traffic {
    /// The tiles that take part.
    pub flows: Vec<Flow>,
    /// Whether the tiles of each pair borrow the same, which their shared bus brings at twice the rate.
    pub paired: bool,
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
                flows.resize(reach(touched).max(reach(held)), Flow::default());
                between_grids(touched, held, &mut flows);
                let shared = |cut: &&Cut| cut.stride == 0 && cut.tile_stride == 1;
                touched.cuts.iter().filter(shared).any(|cut| cut.parts.is_multiple_of(2))
            }
            _ => {
                flows.resize(tiles, Flow::default());
                between_lists(&touched.intervals(), &held.intervals(), &mut flows);
                false
            }
        };
        let numbered = flows.into_iter().enumerate().map(|(tile, flow)| Flow { tile, ..flow });
        Self { flows: numbered.filter(|flow| flow.borrowed + flow.lent > 0).collect(), paired }
    }
}

/// One more than the last tile that a grid may use.
fn reach(grid: &Grid) -> usize {
    let last = grid.offset + grid.cuts.iter().map(|cut| (cut.parts - 1) * cut.tile_stride).sum::<usize>();
    (last + 1).min(grid.tiles)
}

fn between_grids(touched: &Grid, held: &Grid, flows: &mut [Flow]) {
    let mut own: Vec<Option<Block>> = vec![None; flows.len()];
    held.for_each(|tile, block| own[tile] = Some(block.iter().cloned().collect()));
    let overlap = Overlap::new(touched, held);
    let (mut local, mut total, message) = (vec![0; flows.len()], 0, held.largest().max(1));
    touched.for_each(|tile, block| {
        let here = own[tile].as_ref().map_or(0, |own| overlap.count(block, own));
        let borrowed = volume(block) - here;
        flows[tile].borrowed += borrowed;
        flows[tile].messages += borrowed.div_ceil(message);
        local[tile] += here;
        total += borrowed + here;
    });

    // A tile lends what is wanted of its block, less what it alone wants. Where blocks overlap in part, as halos do,
    // every element is taken to be wanted equally often.
    let extent: Block = touched.cuts.iter().map(|cut| cut.extent()).collect();
    let is_whole = touched.cuts.iter().zip(&extent).all(|(cut, range)| range.len() == cut.length);
    let (covered, message) = (volume(&extent).max(1) as u128, touched.largest().max(1));
    for (tile, own) in own.iter().enumerate() {
        if let Some(own) = own {
            let wanted = if is_whole { volume(own) } else { overlap.count(&extent, own) };
            let requests = (wanted as u128 * total as u128 / covered) as usize;
            flows[tile].lent = wanted.min(requests.saturating_sub(local[tile]));
            flows[tile].messages += flows[tile].lent.div_ceil(message);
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
        let axes = |grid: &'a Grid| grid.cuts.iter().map(|cut| cut.length).enumerate().filter(|axis| axis.1 != 1);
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
        let mut sides = [(self.grids[0], first), (self.grids[1], second)];
        let [a, b] = sides.map(|(grid, block)| bounds(grid, block));
        if a.end <= b.start || b.end <= a.start {
            return 0;
        }
        sides.sort_by_key(|&(grid, block)| runs(grid, block));
        let ([(walked, walked_block), (grid, block)], mut count) = (sides, 0);
        walked.for_each_run(walked_block, |run| count += before(grid, block, run.end) - before(grid, block, run.start));
        count
    }
}

/// From a block's first element to its last.
fn bounds(grid: &Grid, block: &[Range<usize>]) -> Range<usize> {
    let corners = |(first, last), (cut, range): (&Cut, &Range<usize>)| {
        (first * cut.length + range.start, last * cut.length + range.end - 1)
    };
    let (first, last) = grid.cuts.iter().zip(block).fold((0, 0), corners);
    first..last + 1
}

/// In how many contiguous runs a block lies.
fn runs(grid: &Grid, block: &[Range<usize>]) -> usize {
    let innermost_cut = grid.cuts.iter().zip(block).rposition(|(cut, range)| range.len() != cut.length);
    volume(&block[..innermost_cut.unwrap_or(0)])
}

/// How many of a block's elements come before `index`.
fn before(grid: &Grid, block: &[Range<usize>], mut index: usize) -> usize {
    let (mut count, mut inner) = (0, 1);
    for (cut, range) in grid.cuts.iter().zip(block).rev() {
        let position = index % cut.length;
        let within = if range.contains(&position) { count } else { 0 };
        count = (position.clamp(range.start, range.end) - range.start) * inner + within;
        inner *= range.len();
        index /= cut.length;
    }
    if index > 0 { inner } else { count }
}

/// Both lists are sorted by first element.
fn between_lists(touched: &[Interval], held: &[Interval], flows: &mut [Flow]) {
    // How far into each held interval sending has come.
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
                flows[*tile].borrowed += common.len();
                flows[*tile].messages += 1;
                if common.end > *sent {
                    flows[owner.tile].lent += common.end - common.start.max(*sent);
                    flows[owner.tile].messages += 1;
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
        let (mut cuts, mut stride) = (vec![Cut::even(copies, 1, copies, 1).shared()], copies);
        for &length in shape {
            cuts.push(Cut::even(length, random.usize(1..3), random.usize(1..=(TILES / stride).min(5)), stride));
            stride *= cuts[cuts.len() - 1].parts;
        }
        Grid { cuts: cuts.into(), tiles: TILES, offset: random.usize(..TILES) }.into()
    }

    /// Element by element: what each tile borrows and lends.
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
    fn rules_and_lists_agree_with_counting_elements() {
        let mut random = fastrand::Rng::with_seed(7);
        for case in 0..300 {
            let (touched, held) = (random_grid(&mut random, 1 + case % 3), random_grid(&mut random, 1));
            for form in [touched.clone(), Regions::listed(touched.intervals().to_vec())] {
                let flows = Traffic::new(&form, &held, TILES).flows;
                let counted: Vec<_> = flows.iter().map(|flow| (flow.tile, flow.borrowed, flow.lent)).collect();
                assert_eq!(counted, naive(&touched, &held), "{form:?} of {held:?}");
            }
        }
    }
}
