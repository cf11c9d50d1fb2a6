//! What a program would take on an IPU: the figures, and reports of them.

mod out_of_memory;
mod summary;
mod trace;

use serde::{Deserialize, Serialize};

use crate::tiles::machine::chip::Chip;
use crate::types::{Error, Result, ensure};

/// The version of the JSON.
pub(crate) const VERSION: u32 = 1;

/// The cycles and bytes that one run of a program would take on an IPU. They are estimates.
///
/// `Display` gives the text summary, with the sections that the session's `report_options` ask for.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Profile {
    pub(crate) version: u32,
    /// What it runs on.
    pub machine: Machine,
    /// The time from start to finish, and what it goes on.
    pub cycles: Cycles,
    /// What the average tile spends computing and exchanging. For the rest of the time it waits.
    pub tile_average: TileAverage,
    /// Whether the program has loops or branches that depend on data and hasn't run yet. Each such loop is then
    /// counted once, and of two branches the slower.
    pub guesses_control_flow: bool,
    /// Tile memory.
    pub memory: Memory,
    /// The ops that users wrote, in order of first use.
    pub ops: Vec<Op>,
    /// The kinds of vertex.
    pub codelets: Vec<Codelet>,
    /// Every superstep and transfer in the program's order, with a loop's body once.
    pub steps: Vec<Step>,
    /// The loops around those steps, inner ones first.
    pub loops: Vec<Loop>,
    /// In a pipeline, each stage's work on each micro-batch of the first batch.
    pub stages: Vec<StageRun>,
    #[serde(skip)]
    pub(crate) sections: ReportOptions,
}

/// The chips of a [`Profile`].
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Machine {
    /// Their kind.
    pub chip: Chip,
    /// How many there are.
    pub ipus: usize,
    /// The tiles of each, IO tiles included.
    pub tiles_per_ipu: usize,
    /// How many of each chip's last tiles only carry transfers.
    pub io_tiles: usize,
    /// A tile's memory.
    pub tile_bytes: usize,
    /// The clock rate.
    pub gigahertz: f64,
}

/// Cycles, by what they go on. Each superstep counts with its slowest tile, and several chips with the one that the
/// others wait for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Cycles {
    /// The sum of the rest.
    pub total: u64,
    /// Running vertices.
    pub compute: u64,
    /// Moving data between a chip's tiles.
    pub exchange: u64,
    /// Synchronising tiles and chips.
    pub sync: u64,
    /// Waiting for transfers to and from the host. What IO tiles hide behind other work isn't counted.
    pub host: u64,
    /// The same for remote buffers.
    pub remote: u64,
    /// Moving data between chips.
    pub inter_ipu: u64,
}

/// The cycles of the average tile.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct TileAverage {
    /// Running vertices.
    pub compute: f64,
    /// Sending or receiving, whichever takes it longer in each exchange.
    pub exchange: f64,
}

/// The memory that tiles need.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Memory {
    /// The sum of every tile's peak.
    pub total_bytes: usize,
    /// The fullest tile's peak, which decides whether the program fits.
    pub max_tile_bytes: usize,
    /// The part of `total_bytes` that is needed throughout.
    pub always_live_bytes: usize,
    /// The fullest tile's index in `tiles`.
    pub fullest_tile: usize,
    /// The index of the step at which it is fullest, unless it is as full throughout.
    pub peak_step: Option<usize>,
    /// The largest things on it then, from the largest.
    pub alive_at_peak: Vec<Allocation>,
    /// The largest variables and constants, from the largest.
    pub variables: Vec<Allocation>,
    /// Each tile at its own peak, chip after chip.
    pub tiles: Vec<TileMemory>,
}

/// Bytes, by what they hold.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct TileMemory {
    /// The workers' stacks.
    pub stack: usize,
    /// The control program, codelets and exchange code.
    pub code: usize,
    /// Each vertex's fields.
    pub vertex_state: usize,
    /// Weights, optimiser state, constants and the buffers of IO tiles.
    pub variables: usize,
    /// Inputs, outputs, activations and partial sums.
    pub temporaries: usize,
    /// Copies of other tiles' data.
    pub exchange_buffers: usize,
}

/// Something that takes memory.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Allocation {
    /// What it is, such as `hidden.w: f32[64, 128]`.
    pub name: String,
    /// The line or the node that made it.
    pub source: String,
    /// Its size on all tiles.
    pub bytes: usize,
    /// Its size on the fullest tile.
    pub tile_bytes: usize,
}

/// All that was made of the ops of one name at one place in the source.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Op {
    /// The name.
    pub name: String,
    /// The line or the node.
    pub source: String,
    /// Whether this is its part of a backward pass.
    pub backward: bool,
    /// The cycles of its steps, however often they run and whatever runs meanwhile.
    pub cycles: Cycles,
    /// How often its busiest step runs: once for each batch and round of a loop, and each layer that shares its code.
    pub runs: u64,
    /// Its control and exchange code and its vertex state, on all tiles.
    pub code_bytes: usize,
}

/// A kind of vertex.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Codelet {
    /// Its name and element types.
    pub name: String,
    /// How many vertices the program has of it.
    pub vertices: usize,
    /// The compute cycles of the supersteps that it takes part in.
    pub cycles: u64,
    /// Whether it has no cycle estimate, so that a default stood in.
    pub default_estimate: bool,
}

/// A superstep or a transfer.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Step {
    /// Its codelets, or the kind of transfer.
    pub name: String,
    /// Its index in [`Profile::ops`].
    pub op: usize,
    /// Its chip.
    pub ipu: usize,
    /// Whether IO tiles carry it out while the others go on.
    pub on_io_tiles: bool,
    /// The cycle at which it first starts.
    pub start: u64,
    /// What it takes each time, with all the iterations of a serial split.
    pub cycles: Cycles,
    /// How often it runs.
    pub runs: u64,
    /// How many tiles compute or transfer.
    pub tiles: usize,
    /// The average tile's time as a part of the slowest's, from 0 to 1.
    pub balance: f64,
    /// The bytes in use on all tiles.
    pub live_bytes: usize,
    /// The bytes in use on the tile that has most.
    pub max_tile_bytes: usize,
}

/// The first time that a loop runs.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Loop {
    /// The cycle at which it starts.
    pub start: u64,
    /// The cycle at which its first round ends.
    pub first_round_end: u64,
    /// The cycle at which its last round ends.
    pub end: u64,
    /// How many rounds it has, on average.
    pub rounds: f64,
}

/// A stage of a pipeline at work on one micro-batch. Between these, its chip copies or waits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct StageRun {
    /// The stage, counted from 0.
    pub stage: usize,
    /// Its chip.
    pub ipu: usize,
    /// The micro-batch, counted from 0.
    pub micro_batch: usize,
    /// The cycle at which it starts.
    pub start: u64,
    /// The cycle at which it ends.
    pub end: u64,
}

impl Profile {
    /// Whether every tile's peak is within its memory.
    pub fn fits(&self) -> bool {
        self.memory.max_tile_bytes <= self.machine.tile_bytes
    }

    /// The time that all the cycles take.
    pub fn seconds(&self) -> f64 {
        self.machine.microseconds(self.cycles.total) / 1e6
    }

    /// Everything, as JSON with a `version`.
    pub fn to_json(&self) -> String {
        serde_json::to_string(self).expect("a profile has only plain fields")
    }

    /// One page that needs no other file: memory by tile and by step, the timeline, tile balance, and a table of ops.
    pub fn to_html(&self) -> String {
        let error = serde_json::json!(self.check_memory().err().map(|error| error.to_string()));
        // In JSON a `<` can only stand in a string, where this escape means the same and can't close the element.
        let data = format!("[{},{error}]", self.to_json()).replace('<', "\\u003c");
        let (style, script) = (include_str!("page.css"), include_str!("page.js"));
        format!(include_str!("page.html"), style = style, script = script, data = data)
    }

    /// Reads what [`Self::to_json`] wrote.
    pub fn from_json(json: &str) -> Result<Self> {
        #[derive(Deserialize)]
        struct Header {
            version: u32,
        }
        let invalid = |error| Error::other(error).context("this is no profile");
        let Header { version } = serde_json::from_str(json).map_err(invalid)?;
        ensure!(version == VERSION, "the profile has version {version}, and this popart reads version {VERSION}");
        let profile: Self = serde_json::from_str(json).map_err(invalid)?;
        let Self { machine, memory, ops, steps, .. } = &profile;
        let is_consistent = machine.ipus.checked_mul(machine.tiles_per_ipu) == Some(memory.tiles.len())
            && memory.fullest_tile < memory.tiles.len()
            && memory.peak_step.is_none_or(|step| step < steps.len())
            && steps.iter().all(|step| step.op < ops.len() && step.ipu < machine.ipus)
            && profile.stages.iter().all(|run| run.ipu < machine.ipus && run.start <= run.end);
        ensure!(is_consistent, "the profile refers to a tile, a step or an op that it doesn't have");
        Ok(profile)
    }
}

/// The optional sections of the text summary.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct ReportOptions {
    /// Every step.
    pub execution_steps: bool,
    /// Every variable, and what is alive at the peak.
    pub var_storage: bool,
    /// Each chip's memory.
    pub per_ipu_memory: bool,
}

impl Machine {
    fn microseconds(&self, cycles: u64) -> f64 {
        cycles as f64 / self.gigahertz / 1e3
    }

    /// A tile's name, from its index in [`Memory::tiles`].
    fn tile_name(&self, index: usize) -> String {
        let (ipu, tile) = (index / self.tiles_per_ipu, index % self.tiles_per_ipu);
        if self.ipus == 1 { format!("tile {tile}") } else { format!("tile {tile} of IPU {ipu}") }
    }
}

impl Op {
    fn label(&self) -> String {
        format!("{}{}", self.name, if self.backward { " (backward)" } else { "" })
    }
}

impl TileMemory {
    /// All of them.
    pub fn total(&self) -> usize {
        self.stack + self.code + self.vertex_state + self.variables + self.temporaries + self.exchange_buffers
    }

    fn parts(&self) -> [(&'static str, usize); 6] {
        [
            ("stack", self.stack),
            ("code", self.code),
            ("vertex state", self.vertex_state),
            ("variables", self.variables),
            ("temporaries", self.temporaries),
            ("exchange buffers", self.exchange_buffers),
        ]
    }
}

impl Cycles {
    /// The same parts, with their total.
    pub(crate) fn summed(self) -> Self {
        Self { total: self.parts().into_iter().fold(0, |sum, (_, part)| sum.saturating_add(part)), ..self }
    }

    pub(crate) fn scaled(self, factor: f64) -> Self {
        self.zip(self, |part, _| (part as f64 * factor).round() as u64)
    }

    /// In the order in which a superstep goes through them.
    fn parts(&self) -> [(&'static str, u64); 6] {
        [
            ("sync", self.sync),
            ("host", self.host),
            ("remote", self.remote),
            ("inter-IPU", self.inter_ipu),
            ("exchange", self.exchange),
            ("compute", self.compute),
        ]
    }

    fn zip(self, other: Self, combine: impl Fn(u64, u64) -> u64) -> Self {
        Self {
            total: 0,
            compute: combine(self.compute, other.compute),
            exchange: combine(self.exchange, other.exchange),
            sync: combine(self.sync, other.sync),
            host: combine(self.host, other.host),
            remote: combine(self.remote, other.remote),
            inter_ipu: combine(self.inter_ipu, other.inter_ipu),
        }
        .summed()
    }

    pub(crate) fn plus(self, other: Self) -> Self {
        self.zip(other, u64::saturating_add)
    }

    pub(crate) fn minus(self, other: Self) -> Self {
        self.zip(other, u64::saturating_sub)
    }
}

/// A count with commas between its thousands.
fn grouped(count: impl ToString) -> String {
    let digits = count.to_string();
    let groups: Vec<_> = digits.as_bytes().rchunks(3).rev().map(String::from_utf8_lossy).collect();
    groups.join(",")
}
