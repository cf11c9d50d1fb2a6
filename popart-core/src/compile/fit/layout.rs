//! The best placement of blocks, by a rough model of their bytes and cycles.
//!
//! Blocks go to the chips in order, and dynamic programming finds the boundaries. A chip that is too full gets the remedies
//! that cost the fewest cycles for each byte.

use std::ops::{Add, RangeInclusive};

use super::blocks::Block;
use super::demand::Demand;
use super::plan::{Placement, Plan};
use crate::profile::Machine;
use crate::tiles::machine::chip::Link;

/// A pipeline is as slow as its slowest chip. A high power stands for that maximum, and can be summed.
const BOTTLENECK_POWER: i32 = 12;

/// How the program runs, and what is left open.
#[derive(Clone, Copy)]
pub(super) struct Workload {
    pub machine: Machine,
    pub is_training: bool,
    pub is_pipelined: bool,
    /// The batches of one update, or of one pipeline.
    pub batches: usize,
    pub may_recompute: bool,
}

#[derive(Clone)]
pub(super) struct Layout<'a> {
    pub workload: Workload,
    pub blocks: &'a [Block],
    pub demands: Vec<Demand>,
    /// The block from which on all return to the first chip, where a weight of theirs lies.
    pub tail: Option<usize>,
    /// For each chip, the bytes that it needed in a trial beyond those that are modelled: code and working space.
    pub overheads: Vec<f64>,
}

/// Less is better, and the excess counts first.
#[derive(Clone, Copy, Default, PartialEq, PartialOrd)]
pub(super) struct Cost {
    /// The sum of the squares of the bytes that chips lack.
    pub excess: f64,
    time: f64,
}

impl Add for Cost {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { excess: self.excess + other.excess, time: self.time + other.time }
    }
}

/// Something that saves a chip's memory.
#[derive(Clone, Copy)]
struct Remedy {
    /// The first and the last block that it is for.
    blocks: [usize; 2],
    /// Whether it recomputes them, or else streams their weights.
    recomputes: bool,
    bytes: f64,
    cycles: f64,
}

impl Layout<'_> {
    /// The best plan, without memory proportions.
    pub fn solve(&self) -> (Plan, Cost) {
        let has_state = self.demands.iter().any(|demand| demand.optimizer_state > 0.0);
        let (resident, remote) = (self.partition(false), has_state.then(|| self.partition(true)));
        remote.filter(|remote| remote.1 < resident.1).unwrap_or(resident)
    }

    /// The cycles that the model gives a plan.
    pub fn cycles(&self, plan: &Plan) -> f64 {
        let chips = (0..self.workload.machine.ipus).map(|chip| self.modelled(plan, chip).1);
        if self.workload.is_pipelined { chips.fold(0.0, f64::max) } else { chips.sum() }
    }

    /// The bytes and the cycles that the model gives a chip under a plan.
    pub fn modelled(&self, plan: &Plan, chip: usize) -> (f64, f64) {
        let own: Vec<_> =
            (0..self.blocks.len()).filter(|&block| usize::from(plan.blocks[block].chip) == chip).collect();
        let is_taken = |&Remedy { blocks: [first, _], recomputes, .. }: &Remedy| {
            if recomputes { plan.blocks[first].recomputes } else { plan.blocks[first].streams }
        };
        let taken = self.remedies(&own, chip, plan.remote_state).filter(is_taken);
        taken.fold(self.load(&own, chip, plan.remote_state), |(bytes, cycles), it| {
            (bytes - it.bytes, cycles + it.cycles)
        })
    }

    /// The bytes of a chip's compute tiles.
    pub fn capacity(&self) -> f64 {
        let Machine { tile_bytes, tiles_per_ipu, io_tiles, .. } = self.workload.machine;
        (tile_bytes * (tiles_per_ipu - io_tiles)) as f64
    }

    fn partition(&self, remote_state: bool) -> (Plan, Cost) {
        let (chips, allowed) = (self.workload.machine.ipus, self.allowed_chips());
        let (pinned, free): (Vec<_>, Vec<_>) =
            (0..allowed.len()).partition(|&it| allowed[it].start() == allowed[it].end());
        let on = |chip: usize, start: usize, end: usize| -> Vec<usize> {
            let pinned = pinned.iter().filter(|&&block| allowed[block].contains(&chip));
            let mut own: Vec<_> = pinned.chain(&free[start..end]).copied().collect();
            own.sort_unstable();
            own
        };

        // For some chips and the first `end` free blocks: the least cost, and where the last chip's blocks start.
        let mut best = vec![vec![None::<(Cost, usize)>; free.len() + 1]];
        best[0][0] = Some(Default::default());
        for chip in 0..chips {
            let mut next = vec![None::<(Cost, usize)>; free.len() + 1];
            for start in 0..=free.len() {
                let Some((before, _)) = best[chip][start] else { continue };
                let longest = free[start..].iter().take_while(|&&block| allowed[block].contains(&chip)).count();
                for (end, least) in next.iter_mut().enumerate().skip(start).take(longest + 1) {
                    let cost = before + self.relieve(&on(chip, start, end), chip, remote_state).1;
                    if least.is_none_or(|(other, _)| cost < other) {
                        *least = Some((cost, start));
                    }
                }
            }
            best.push(next);
        }

        let mut plan = Plan { blocks: vec![Placement::default(); allowed.len()], remote_state, ..Plan::default() };
        let (mut end, total) = (free.len(), best[chips][free.len()].expect("the allowed chips rise").0);
        for chip in (0..chips).rev() {
            let start = best[chip + 1][end].expect("it lies on the best path").1;
            let own = on(chip, start, std::mem::replace(&mut end, start));
            own.iter().for_each(|&block| plan.blocks[block].chip = chip as u16);
            for Remedy { blocks: [first, last], recomputes, .. } in self.relieve(&own, chip, remote_state).0 {
                for block in &mut plan.blocks[first..=last] {
                    *(if recomputes { &mut block.recomputes } else { &mut block.streams }) = true;
                }
            }
        }
        (plan, total)
    }

    /// The chips between those of the nearest blocks that are pinned. Once the pins go back, a block follows the last.
    fn allowed_chips(&self) -> Vec<RangeInclusive<usize>> {
        let last = self.workload.machine.ipus - 1;
        let pin = |(index, block): (usize, &Block)| {
            let is_tied = self.tail.is_some_and(|tail| index == 0 || index >= tail);
            block.chip.map(|chip| usize::from(chip).min(last)).or(is_tied.then_some(0))
        };
        let pins: Vec<_> = self.blocks.iter().enumerate().map(pin).collect();
        let (mut low, mut has_turned) = (0, false);
        let range = |(index, pin): (usize, &Option<usize>)| {
            has_turned |= pin.is_some_and(|chip| chip < low);
            low = pin.unwrap_or(low);
            let next = pins[index..].iter().flatten().next().filter(|&&chip| chip >= low);
            // A tail on the first chip doesn't hold back the blocks before it.
            let is_tail = |chip: &&usize| **chip == 0 && !pins[index..].iter().flatten().any(|&later| later > 0);
            low..=if has_turned || pin.is_some() { low } else { *next.filter(|it| !is_tail(it)).unwrap_or(&last) }
        };
        pins.iter().enumerate().map(range).collect()
    }

    /// The remedies that a chip takes to hold some blocks, and what it then costs.
    fn relieve(&self, own: &[usize], chip: usize, remote_state: bool) -> (Vec<Remedy>, Cost) {
        let (bytes, mut cycles) = self.load(own, chip, remote_state);
        let mut excess = if own.is_empty() { 0.0 } else { bytes + self.overheads[chip] - self.capacity() };
        let mut taken = Vec::new();
        if excess > 0.0 {
            let mut remedies: Vec<_> = self.remedies(own, chip, remote_state).filter(|it| it.bytes > 0.0).collect();
            remedies.sort_by(|a, b| (a.cycles / a.bytes).total_cmp(&(b.cycles / b.bytes)));
            for remedy in remedies {
                if excess > 0.0 {
                    excess -= taken.push_mut(remedy).bytes;
                }
            }
            // The last may have made earlier ones needless.
            for index in (0..taken.len()).rev() {
                if excess + taken[index].bytes <= 0.0 {
                    excess += taken.remove(index).bytes;
                }
            }
            cycles += taken.iter().map(|remedy| remedy.cycles).sum::<f64>();
        }
        let Workload { is_pipelined, .. } = self.workload;
        // A pipeline needs two chips, and otherwise the first that will do are taken.
        let lacks_stage = is_pipelined && chip < 2 && own.is_empty();
        let time = if is_pipelined { cycles.powi(BOTTLENECK_POWER) } else { cycles + (chip * own.len()) as f64 };
        (
            taken,
            Cost { excess: excess.max(0.0).powi(2) + f64::from(u8::from(lacks_stage)) * self.capacity().powi(3), time },
        )
    }

    /// The bytes and the cycles of some blocks on a chip, before any remedy.
    fn load(&self, own: &[usize], chip: usize, remote_state: bool) -> (f64, f64) {
        let Workload { is_training, is_pipelined, batches, .. } = self.workload;
        let (mut bytes, mut cycles) = (0.0, 0.0);
        for &index in own {
            let (block, demand) = (&self.blocks[index], self.demands[index]);
            let kept = if block.segment == index { block.cut as f64 } else { 0.0 };
            let saved = if block.is_recomputed { kept } else { demand.saved };
            // Outside a pipeline, a gradient waits for the end of the backward pass.
            let waiting = if is_training && !is_pipelined && demand.backward > 0.0 { demand.weights } else { 0.0 };
            bytes += demand.weights + demand.gradients + waiting + saved * self.copies(index, chip);
            cycles += (demand.forward + demand.backward) * batches as f64 + demand.update;
            match remote_state {
                true => cycles += self.transfer(Link::HOST, 2.0 * demand.optimizer_state),
                false => bytes += demand.optimizer_state,
            }
            if index > 0 && own.binary_search(&(index - 1)).is_err() {
                let crossings = batches * if is_training { 2 } else { 1 };
                cycles += self.transfer(Link::to_chip(1), block.cut as f64) * crossings as f64;
            }
        }
        (bytes, cycles)
    }

    fn remedies(&self, own: &[usize], chip: usize, remote_state: bool) -> impl Iterator<Item = Remedy> {
        let Workload { is_training, batches, may_recompute, .. } = self.workload;
        let segments = own.chunk_by(|&a, &b| a + 1 == b && self.blocks[a].segment == self.blocks[b].segment);
        let recomputations =
            segments.filter(move |own| may_recompute && !self.blocks[own[0]].is_recomputed).map(move |own| {
                let sum = |part: fn(&Demand) -> f64| own.iter().map(|&block| part(&self.demands[block])).sum::<f64>();
                let bytes = (sum(|it| it.saved) - self.blocks[own[0]].cut as f64) * self.copies(own[0], chip);
                let cycles = sum(|it| it.forward) * batches as f64;
                Remedy { blocks: [own[0], own[own.len() - 1]], recomputes: true, bytes, cycles }
            });
        recomputations.chain(own.iter().map(move |&block| {
            // In training a weight is loaded for both passes, and then loaded and stored with its state for the update.
            let Demand { weights, optimizer_state, .. } = self.demands[block];
            let state = if remote_state { 0.0 } else { optimizer_state };
            let moved = weights * if is_training { 2 * batches + 2 } else { batches } as f64 + 2.0 * state;
            Remedy {
                blocks: [block; 2],
                recomputes: false,
                bytes: weights + state,
                cycles: self.transfer(Link::HOST, moved),
            }
        }))
    }

    /// How many micro-batches' activations a block keeps: one more than there are stages until its backward pass.
    fn copies(&self, block: usize, chip: usize) -> f64 {
        let Workload { machine, is_pipelined, batches, .. } = self.workload;
        let has_tail = self.tail.is_some() || self.blocks.last().is_some_and(|last| last.chip == Some(0));
        let is_tail = has_tail && chip == 0 && 2 * block >= self.blocks.len();
        let later = if is_pipelined && !is_tail { machine.ipus - 1 - chip + usize::from(has_tail) } else { 0 };
        (1 + batches.min(2 * later)) as f64
    }

    fn transfer(&self, link: Link, bytes: f64) -> f64 {
        let chip = self.workload.machine.chip;
        if bytes > 0.0 { (link.latency(chip) + link.duration(chip, bytes as usize, 0)) as f64 } else { 0.0 }
    }
}
