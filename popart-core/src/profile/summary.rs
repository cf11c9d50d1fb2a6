//! The text summary.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fmt::{self, Display, Formatter};

use super::shares::{IDLE, Shares};
use super::{Allocation, Choice, Measured, Op, Profile, TileMemory, grouped};

/// How many ops, lines, layers and codelets are listed.
const MAX_LISTED: usize = 10;

const HISTOGRAM_ROWS: usize = 8;
const HISTOGRAM_WIDTH: usize = 40;

impl Display for Profile {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let shares = Shares::of(self);
        self.write_title(f)?;
        match &self.measured {
            Some(measured) => {
                self.write_footprint(f, measured)?;
                self.write_allocations(f, "Alive at the peak")?;
                self.write_passes(f, &shares)?;
                self.write_groups(f, &shares)?;
                self.write_slowest_ops(f, &shares)?;
            }
            None => {
                self.write_target(f)?;
                self.write_memory(f)?;
                self.write_histogram(f)?;
                if self.sections.per_ipu_memory {
                    self.write_memory_per_ipu(f)?;
                }
                self.write_allocations(f, "Alive at the fullest tile's peak")?;
                self.write_execution(f)?;
                self.write_pipeline(f)?;
                self.write_groups(f, &shares)?;
                self.write_slowest_ops(f, &shares)?;
                self.write_codelets(f)?;
                self.write_choices(f)?;
            }
        }
        if self.sections.execution_steps {
            self.write_steps(f)?;
        }
        Ok(())
    }
}

/// The sections of a measurement.
impl Profile {
    fn write_footprint(&self, f: &mut Formatter<'_>, Measured { device, bytes, .. }: &Measured) -> fmt::Result {
        let [ops, steps] = [self.ops.len(), self.steps.len()].map(grouped);
        writeln!(f, "Measured on {device}\nGraph: {ops} ops, {steps} steps\n\nMemory (bytes)")?;
        for (name, bytes) in bytes.parts().into_iter().filter(|&(_, bytes)| bytes > 0).chain([("total", bytes.total())])
        {
            writeln!(f, "  {name:<18}{:>16}", grouped(bytes))?;
        }
        let Some(step) = self.memory.peak_step.map(|index| &self.steps[index]) else { return Ok(()) };
        let (op, bytes) = (&self.ops[step.op], step.live_bytes.saturating_sub(self.memory.always_live_bytes));
        writeln!(f, "  The arena is fullest with {} bytes, in {} at {}.", grouped(bytes), op.label(), op.place())
    }

    fn write_passes(&self, f: &mut Formatter<'_>, shares: &Shares<'_>) -> fmt::Result {
        writeln!(f, "\nExecution (measured µs)")?;
        let passes = shares.by(|op| op.pass());
        for &(name, time) in passes.iter().filter(|_| passes.len() > 1).chain([&("total", shares.whole)]) {
            writeln!(f, "{}  {name}", self.share(time, shares))?;
        }
        Ok(())
    }
}

/// The sections of an estimate.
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
        if self.machine.ipus > 1 {
            writeln!(f, "  The ops' shares are of that total on each of the {} IPUs.", self.machine.ipus)?;
        }
        if self.machine.io_tiles > 0 {
            writeln!(f, "  IO tiles work meanwhile, so their transfers have no share. Waiting for them is {IDLE}.")?;
        }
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

    fn write_codelets(&self, f: &mut Formatter<'_>) -> fmt::Result {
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

    fn write_choices(&self, f: &mut Formatter<'_>) -> fmt::Result {
        if !self.choices.is_empty() {
            writeln!(f, "\nChosen by auto_fit")?;
        }
        self.choice_lines().try_for_each(|line| writeln!(f, "  {line}"))
    }

    /// Each choice as a line of Rust, with a comment that says where it goes.
    pub(super) fn choice_lines(&self) -> impl Iterator<Item = String> {
        let marks = self.choices.iter().filter(|choice| !choice.target.is_empty());
        let width = marks.map(|choice| choice.code.len()).max().unwrap_or(0);
        self.choices.iter().map(move |Choice { code, target, source }| {
            let padding = " ".repeat(width.saturating_sub(code.len()));
            let line = match (target.is_empty(), source.is_empty()) {
                (true, _) => code.clone(),
                (false, true) => format!("{code}{padding} // {target}"),
                (false, false) => format!("{code}{padding} // {target} ({source})"),
            };
            // A file's names stay inside the comment.
            line.replace(char::is_control, " ")
        })
    }
}

/// The sections of both.
impl Profile {
    fn write_title(&self, f: &mut Formatter<'_>) -> fmt::Result {
        if !self.model.is_empty() {
            writeln!(f, "Model: {}", self.model)?;
        }
        self.inputs.iter().try_for_each(|input| writeln!(f, "Input '{}': {}", input.name, input.info()))
    }

    fn write_groups(&self, f: &mut Formatter<'_>, shares: &Shares<'_>) -> fmt::Result {
        let has_layers = self.ops.iter().any(|op| !op.layer.is_empty());
        let layers = if has_layers { shares.by(Op::block) } else { Vec::new() };
        let groups = [("op", shares.by(|op| &op.name)), ("layer", layers), ("source", shares.by(|op| &op.source))];
        for (title, times) in groups.iter().filter(|(_, times)| !times.is_empty()) {
            writeln!(f, "\nBy {title}")?;
            for (name, time) in times.iter().take(MAX_LISTED) {
                writeln!(f, "{}  {name}", self.share(*time, shares))?;
            }
            for (name, time) in unlisted(times, shares) {
                writeln!(f, "{}  {name}", self.share(time, shares))?;
            }
        }
        Ok(())
    }

    fn write_allocations(&self, f: &mut Formatter<'_>, peak: &str) -> fmt::Result {
        let lists = [("Variable storage", &self.memory.variables), (peak, &self.memory.alive_at_peak)];
        let sizes = |all: &str, on_tile: &str| match self.measured {
            Some(_) => format!("{all:>14}"),
            None => format!("{all:>14}{on_tile:>14}"),
        };
        for (title, allocations) in lists.into_iter().filter(|_| self.sections.var_storage) {
            writeln!(
                f,
                "\n{title}\n  {}",
                sizes(if self.measured.is_some() { "bytes" } else { "all tiles" }, "fullest tile")
            )?;
            for Allocation { name, source, bytes, tile_bytes } in allocations {
                writeln!(f, "  {}  {name} ({source})", sizes(&grouped(bytes), &grouped(tile_bytes)))?;
            }
        }
        Ok(())
    }

    fn write_slowest_ops(&self, f: &mut Formatter<'_>, shares: &Shares<'_>) -> fmt::Result {
        let mut ops = shares.ops.clone();
        ops.sort_by_key(|&(_, time)| Reverse(time));
        writeln!(f, "\nSlowest ops\n  {:>14}{:>8}{:>8}", self.unit(), "share", "runs")?;
        for &(op, time) in ops.iter().take(MAX_LISTED) {
            write!(f, "{}{:>8}  {:<26} {}", self.share(time, shares), grouped(op.runs), op.label(), op.place())?;
            writeln!(f, "{}{}", if op.fused.is_empty() { "" } else { ", fused with " }, op.fused.join(", "))?;
        }
        unlisted(&ops, shares).try_for_each(|(name, time)| writeln!(f, "{}{:>8}  {name}", self.share(time, shares), ""))
    }

    fn write_steps(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let (ipu, rest) = if self.measured.is_some() { ("", "   bytes in use") } else { ("  IPU", "  tiles  balance") };
        writeln!(f, "\nExecution steps\n   step{ipu}{:>14}{:>12}     runs{rest}", "start", self.unit())?;
        for (index, step) in self.steps.iter().enumerate() {
            let (op, runs) = (&self.ops[step.op], grouped(step.runs));
            let (start, time) = (self.time(step.start, step.start), self.time(step.cycles.total, step.nanoseconds));
            let (ipu, rest) = match self.measured {
                Some(_) => (String::new(), format!("{:>15}", grouped(step.live_bytes))),
                None => (format!("{:>5}", step.ipu), format!("{:>7}{:>8.0}%", step.tiles, 100.0 * step.balance)),
            };
            write!(f, "  {index:>5}{ipu}{start:>14}{time:>12}{runs:>9}{rest}")?;
            writeln!(f, "  {} of {} ({})", step.name, op.label(), op.place())?;
        }
        Ok(())
    }

    /// A time and its share, as two columns.
    fn share(&self, time: u64, shares: &Shares<'_>) -> String {
        format!("  {:>14}{:>7.1}%", self.time(time, time), percent(time, shares.whole))
    }

    fn unit(&self) -> &'static str {
        if self.measured.is_some() { "µs" } else { "cycles" }
    }

    /// Whichever of the two it has, in its unit.
    fn time(&self, cycles: u64, nanoseconds: u64) -> String {
        if self.measured.is_some() { microseconds(nanoseconds) } else { grouped(cycles) }
    }
}

impl Op {
    /// Its source, and its layer if that says more. PyTorch's exporter has the layer in a node's name.
    fn place(&self) -> String {
        let is_said = self.layer.is_empty() || self.source.starts_with("node '/");
        if is_said { self.source.clone() } else { format!("{} in {}", self.source, self.layer) }
    }
}

/// The rows that make up the whole, after the first of some times.
fn unlisted<T>(times: &[(T, u64)], shares: &Shares<'_>) -> impl Iterator<Item = (String, u64)> + use<T> {
    let rest = times.get(MAX_LISTED..).unwrap_or_default();
    let time = rest.iter().map(|it| it.1).fold(0, u64::saturating_add);
    let more = (!rest.is_empty()).then(|| (format!("and {} more", grouped(rest.len())), time));
    more.into_iter().chain((shares.idle > 0).then(|| (IDLE.into(), shares.idle)))
}

fn microseconds(nanoseconds: u64) -> String {
    let tenths = nanoseconds.saturating_add(50) / 100;
    format!("{}.{}", grouped(tenths / 10), tenths % 10)
}

fn percent(part: u64, whole: u64) -> f64 {
    100.0 * part as f64 / whole.max(1) as f64
}
