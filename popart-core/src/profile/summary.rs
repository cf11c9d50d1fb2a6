//! The text summary.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fmt::{self, Display, Formatter};

use super::{Allocation, Profile, TileMemory, grouped};

/// How many ops and codelets are listed.
const MAX_LISTED: usize = 10;

const HISTOGRAM_ROWS: usize = 8;
const HISTOGRAM_WIDTH: usize = 40;

impl Display for Profile {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        self.write_target(f)?;
        self.write_memory(f)?;
        self.write_histogram(f)?;
        if self.sections.per_ipu_memory {
            self.write_memory_per_ipu(f)?;
        }
        if self.sections.var_storage {
            write_allocations(f, "Variable storage", &self.memory.variables)?;
            write_allocations(f, "Alive at the fullest tile's peak", &self.memory.alive_at_peak)?;
        }
        self.write_execution(f)?;
        self.write_pipeline(f)?;
        self.write_slowest(f)?;
        if self.sections.execution_steps {
            self.write_steps(f)?;
        }
        Ok(())
    }
}

impl Profile {
    fn write_target(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let machine = &self.machine;
        writeln!(f, "Target: {} × {} at {} GHz", machine.ipus, machine.chip, machine.gigahertz)?;
        write!(f, "  {} tiles of {} bytes on each IPU", grouped(machine.tiles_per_ipu), grouped(machine.tile_bytes))?;
        if machine.io_tiles > 0 {
            write!(f, ", of which {} are IO tiles", machine.io_tiles)?;
        }
        let vertices = grouped(self.codelets.iter().map(|codelet| codelet.vertices).sum::<usize>());
        let [ops, steps, codelets] = [self.ops.len(), self.steps.len(), self.codelets.len()].map(grouped);
        writeln!(f, "\nGraph: {ops} ops, {steps} steps, {vertices} vertices of {codelets} codelets")
    }

    fn write_memory(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let (memory, capacity) = (&self.memory, self.machine.tile_bytes);
        let fullest = self.machine.tile_name(memory.fullest_tile);
        writeln!(f, "\n{:<20}{:>16}{fullest:>22}", "Memory (bytes)", "all tiles")?;
        for (index, (name, bytes)) in memory.tiles[memory.fullest_tile].parts().into_iter().enumerate() {
            let total: usize = memory.tiles.iter().map(|tile| tile.parts()[index].1).sum();
            writeln!(f, "  {name:<18}{:>16}{:>22}", grouped(total), grouped(bytes))?;
        }
        writeln!(f, "  {:<18}{:>16}{:>22}", "total", grouped(memory.total_bytes), grouped(memory.max_tile_bytes))?;
        write!(f, "  The fullest tile is {:.1}% full", percent(memory.max_tile_bytes as u64, capacity as u64))?;
        match memory.tiles.iter().filter(|tile| tile.total() > capacity).count() {
            0 => writeln!(f, ": the program fits."),
            overfull => writeln!(f, ": {} of the tiles are out of memory.", grouped(overfull)),
        }
    }

    fn write_histogram(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let (step, mut counts) = ((self.memory.max_tile_bytes >> 10) / HISTOGRAM_ROWS + 1, [0usize; HISTOGRAM_ROWS]);
        for tile in &self.memory.tiles {
            counts[((tile.total() >> 10) / step).min(HISTOGRAM_ROWS - 1)] += 1;
        }
        writeln!(f, "\nTiles by memory used")?;
        for (row, count) in counts.into_iter().enumerate().filter(|&(_, count)| count > 0) {
            let bar = "#".repeat((count * HISTOGRAM_WIDTH).div_ceil(self.memory.tiles.len()));
            writeln!(f, "  {:>6} to {:>6} KiB {:>7} {bar}", row * step, (row + 1) * step, grouped(count))?;
        }
        Ok(())
    }

    fn write_memory_per_ipu(&self, f: &mut Formatter<'_>) -> fmt::Result {
        writeln!(f, "\n{:<20}{:>16}{:>22}", "Memory per IPU", "all tiles", "fullest tile")?;
        for (ipu, tiles) in self.memory.tiles.chunks(self.machine.tiles_per_ipu).enumerate() {
            let bytes = || tiles.iter().map(TileMemory::total);
            let [total, fullest] = [bytes().sum(), bytes().max().unwrap_or(0)].map(grouped);
            writeln!(f, "  IPU {ipu:<14}{total:>16}{fullest:>22}")?;
        }
        Ok(())
    }

    fn write_execution(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let total = self.cycles.total;
        writeln!(f, "\nExecution (estimated cycles)")?;
        for (name, cycles) in self.cycles.parts().into_iter().rev().filter(|&(_, cycles)| cycles > 0) {
            writeln!(f, "  {name:<18}{:>16}{:>8.1}%", grouped(cycles), percent(cycles, total))?;
        }
        writeln!(f, "  {:<18}{:>16}   {:.1} µs", "total", grouped(total), self.machine.microseconds(total))?;
        let [compute, exchange] =
            [self.tile_average.compute, self.tile_average.exchange].map(|mean| grouped(mean as u64));
        writeln!(f, "  The average tile computes for {compute} cycles and exchanges for {exchange}.")?;
        if self.guesses_control_flow {
            writeln!(f, "  Until the program has run, loops on data count once, and the slower branch is taken.")?;
        }
        Ok(())
    }

    fn write_pipeline(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let Some(end) = self.stages.iter().map(|run| run.end).max() else { return Ok(()) };
        let span = end - self.stages[0].start;
        let micro_batches = self.stages.iter().filter(|run| run.stage == 0).count() as u64;
        let mut chips = BTreeMap::<usize, BTreeMap<usize, u64>>::new();
        for run in &self.stages {
            *chips.entry(run.ipu).or_default().entry(run.stage).or_default() += run.end - run.start;
        }
        writeln!(f, "\nPipeline of {micro_batches} micro-batches, in {} cycles", grouped(span))?;
        for (ipu, stages) in chips {
            write!(f, "  IPU {ipu:<3}{:>6.1}% bubbles", 100.0 - percent(stages.values().sum(), span))?;
            for (stage, cycles) in stages {
                write!(f, "   stage {stage}: {} cycles", grouped(cycles / micro_batches.max(1)))?;
            }
            writeln!(f)?;
        }
        Ok(())
    }

    fn write_slowest(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let mut ops: Vec<_> = self.ops.iter().collect();
        ops.sort_by_key(|op| Reverse(op.cycles.total));
        writeln!(f, "\nSlowest ops\n  {:>14}{:>8}", "cycles", "runs")?;
        for op in ops.into_iter().take(MAX_LISTED) {
            writeln!(f, "  {:>14}{:>8}  {:<26} {}", grouped(op.cycles.total), grouped(op.runs), op.label(), op.source)?;
        }

        // A default estimate is a warning, so it is shown however few cycles it stands for.
        let mut codelets: Vec<_> = self.codelets.iter().collect();
        codelets.sort_by_key(|codelet| Reverse(codelet.cycles));
        writeln!(f, "\nSlowest codelets")?;
        for (_, codelet) in
            codelets.iter().enumerate().filter(|(rank, codelet)| *rank < MAX_LISTED || codelet.default_estimate)
        {
            let note = if codelet.default_estimate { " (default estimate)" } else { "" };
            let (cycles, vertices) = (grouped(codelet.cycles), grouped(codelet.vertices));
            writeln!(f, "  {cycles:>14}  {:<34} {vertices} vertices{note}", codelet.name)?;
        }
        Ok(())
    }

    fn write_steps(&self, f: &mut Formatter<'_>) -> fmt::Result {
        writeln!(f, "\nExecution steps")?;
        writeln!(f, "   step  IPU         start      cycles     runs  tiles  balance")?;
        for (index, step) in self.steps.iter().enumerate() {
            let (op, [start, cycles, runs]) =
                (&self.ops[step.op], [step.start, step.cycles.total, step.runs].map(grouped));
            write!(f, "  {index:>5}{:>5}{start:>14}{cycles:>12}{runs:>9}{:>7}", step.ipu, step.tiles)?;
            writeln!(f, "{:>8.0}%  {} of {} ({})", 100.0 * step.balance, step.name, op.label(), op.source)?;
        }
        Ok(())
    }
}

fn write_allocations(f: &mut Formatter<'_>, title: &str, allocations: &[Allocation]) -> fmt::Result {
    writeln!(f, "\n{title}\n  {:>14}{:>14}", "all tiles", "fullest tile")?;
    allocations.iter().try_for_each(|Allocation { name, source, bytes, tile_bytes }| {
        writeln!(f, "  {:>14}{:>14}  {name} ({source})", grouped(bytes), grouped(tile_bytes))
    })
}

fn percent(part: u64, whole: u64) -> f64 {
    100.0 * part as f64 / whole.max(1) as f64
}
