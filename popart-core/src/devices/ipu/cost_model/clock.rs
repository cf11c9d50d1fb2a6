//! When each phase runs. Each chip keeps its own time, and so do its IO tiles.

use std::ops::Range;

use super::phases::{Executor, Phase, off_chip};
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
    /// The total cycles of their transfers.
    busy: u64,
    /// Whether the latest transfer is with a remote buffer.
    is_remote: bool,
}

/// The clock as it was when a loop or a branch began.
pub struct Snapshot {
    /// The chips that take part in it.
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
        match phase.executor {
            Executor::Tiles => {}
            Executor::AfterIo => self.wait_for_io(phase.ipu),
            Executor::Chips => return self.spend(0..self.chips.len(), phase.cycles),
            Executor::IoAhead => return self.run_on_io_tiles(phase, ready),
            Executor::IoBehind => return self.run_on_io_tiles(phase, self.now(phase.ipu)),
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
    pub fn snapshot(&mut self, chips: Range<usize>) -> Snapshot {
        Snapshot { time: self.meet(chips.clone()), chips, io: self.io.clone() }
    }

    /// Goes back to a snapshot, and returns what was spent since.
    pub fn rewind(&mut self, snapshot: &Snapshot) -> Cycles {
        let spent = self.meet(snapshot.chips.clone()).spent.minus(snapshot.time.spent);
        self.chips[snapshot.chips.clone()].fill(snapshot.time);
        self.io.clone_from(&snapshot.io);
        spent
    }

    /// Makes what has run since a snapshot the first of `rounds` rounds, and adds the others.
    pub fn repeat(&mut self, snapshot: &Snapshot, rounds: f64) -> Loop {
        let (start, now) = (snapshot.time, self.meet(snapshot.chips.clone()));
        let first = now.spent.minus(start.spent);
        let unhindered = first.minus(now.waited.minus(start.waited));
        // After the first round IO tiles work a round ahead, so a round takes the longer of its own work and theirs.
        let busy = self.io.iter().zip(&snapshot.io).map(|(io, before)| (io.busy - before.busy, *io));
        let (busy, io) = busy.max_by_key(|&(busy, _)| busy).expect("there is a chip");
        let waiting = off_chip(busy.saturating_sub(unhindered.total), io.is_remote);
        let others = (rounds - 1.0).max(0.0);
        let rest = unhindered.plus(waiting).scaled(others);
        let spent = start.spent.plus(first.scaled(rounds.min(1.0))).plus(rest);
        self.chips[snapshot.chips.clone()].fill(Time { spent, waited: now.waited.plus(waiting.scaled(others)) });
        for (io, before) in self.io.iter_mut().zip(&snapshot.io).filter(|(io, before)| io.busy > before.busy) {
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

    /// Has some chips wait for the last of them.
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
