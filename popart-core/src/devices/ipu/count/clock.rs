//! When each phase runs. Each chip keeps its own time, and so do its IO tiles.

use std::ops::Range;

use super::phases::{Lane, Phase, off_chip};
use crate::profile::{Cycles, Loop};

/// A chip's time, as the sum of all that has led up to it.
#[derive(Clone, Copy, Default)]
struct Time {
    spent: Cycles,
    /// The part of that which was waiting for IO tiles.
    waited: Cycles,
}

#[derive(Clone, Copy, Default)]
struct IoTiles {
    free_at: u64,
    /// The sum of their transfers.
    busy: u64,
    /// Whether the latest transfer is with a remote buffer.
    is_remote: bool,
}

/// The moment at which a loop or a branch began.
pub struct Mark {
    /// Those that take part in it.
    pub chips: Range<usize>,
    time: Time,
    io: Vec<IoTiles>,
}

pub struct Clock {
    chips: Vec<Time>,
    io: Vec<IoTiles>,
}

impl Clock {
    pub fn new(ipus: usize) -> Self {
        Self { chips: vec![Time::default(); ipus], io: vec![IoTiles::default(); ipus] }
    }

    /// The time on one chip.
    pub fn now(&self, ipu: usize) -> u64 {
        self.chips[ipu].spent.total
    }

    /// Runs a phase whose operands were written by the time `ready`. Returns when it starts.
    pub fn run(&mut self, phase: &Phase, ready: u64) -> u64 {
        match phase.lane {
            Lane::Tiles => {}
            Lane::AfterIo => self.wait_for_io(phase.ipu),
            Lane::Chips => return self.spend(0..self.chips.len(), phase.cycles),
            Lane::IoAhead => return self.run_on_io_tiles(phase, ready),
            Lane::IoBehind => return self.run_on_io_tiles(phase, self.now(phase.ipu)),
        }
        let spent = &mut self.chips[phase.ipu].spent;
        std::mem::replace(spent, spent.plus(phase.cycles)).total
    }

    /// Some chips wait for the last of them, and then spend these cycles together. Returns when they start to.
    pub fn spend(&mut self, chips: Range<usize>, cycles: Cycles) -> u64 {
        let time = self.meet(chips.clone());
        self.chips[chips].fill(Time { spent: time.spent.plus(cycles), ..time });
        time.spent.total
    }

    /// Has some chips enter a loop or a branch together.
    pub fn mark(&mut self, chips: Range<usize>) -> Mark {
        Mark { time: self.meet(chips.clone()), chips, io: self.io.clone() }
    }

    /// Goes back to a mark, and returns what was spent since.
    pub fn rewind(&mut self, mark: &Mark) -> Cycles {
        let spent = self.meet(mark.chips.clone()).spent.minus(mark.time.spent);
        self.chips[mark.chips.clone()].fill(mark.time);
        self.io.clone_from(&mark.io);
        spent
    }

    /// Makes what has run since a mark the first of `rounds` rounds. In the others, IO tiles work a round ahead.
    pub fn repeat(&mut self, mark: &Mark, rounds: f64) -> Loop {
        let (start, now) = (mark.time, self.meet(mark.chips.clone()));
        let first = now.spent.minus(start.spent);
        let unhindered = first.minus(now.waited.minus(start.waited));
        let busy = self.io.iter().zip(&mark.io).map(|(io, before)| (io.busy - before.busy, *io));
        let (busy, io) = busy.max_by_key(|&(busy, _)| busy).expect("there is a chip");
        let waiting = off_chip(busy.saturating_sub(unhindered.total), io.is_remote);
        let others = (rounds - 1.0).max(0.0);
        let rest = unhindered.plus(waiting).scaled(others);
        let spent = start.spent.plus(first.scaled(rounds.min(1.0))).plus(rest);
        self.chips[mark.chips.clone()].fill(Time { spent, waited: now.waited.plus(waiting.scaled(others)) });
        for (io, before) in self.io.iter_mut().zip(&mark.io).filter(|(io, before)| io.busy > before.busy) {
            io.busy = before.busy.saturating_add(((io.busy - before.busy) as f64 * rounds) as u64);
            io.free_at = if rounds < 1.0 { before.free_at } else { io.free_at.saturating_add(rest.total) };
        }
        Loop { start: start.spent.total, first_round_end: now.spent.total.min(spent.total), end: spent.total, rounds }
    }

    /// All that the program takes.
    pub fn finish(mut self) -> Cycles {
        (0..self.chips.len()).for_each(|ipu| self.wait_for_io(ipu));
        self.meet(0..self.chips.len()).spent
    }

    fn meet(&mut self, chips: Range<usize>) -> Time {
        let last = *self.chips[chips.clone()].iter().max_by_key(|time| time.spent.total).expect("there is a chip");
        self.chips[chips].fill(last);
        last
    }

    fn run_on_io_tiles(&mut self, phase: &Phase, ready: u64) -> u64 {
        let io = &mut self.io[phase.ipu];
        let (start, cycles) = (io.free_at.max(ready), phase.cycles.total);
        let (free_at, busy) = (start.saturating_add(cycles), io.busy.saturating_add(cycles));
        *io = IoTiles { free_at, busy, is_remote: phase.cycles.remote > 0 };
        start
    }

    fn wait_for_io(&mut self, ipu: usize) {
        let (time, io) = (&mut self.chips[ipu], &self.io[ipu]);
        let waiting = off_chip(io.free_at.saturating_sub(time.spent.total), io.is_remote);
        *time = Time { spent: time.spent.plus(waiting), waited: time.waited.plus(waiting) };
    }
}
