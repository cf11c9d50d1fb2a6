//! What a program takes, as measured on the CPU or estimated for an IPU, and what a model is made of: the figures, and
//! reports of them.

mod choice;
mod cycles;
mod json;
mod layers;
mod measuring;
mod multiply_adds;
mod out_of_memory;
mod page;
mod shares;
mod summary;
mod survey;
mod trace;

pub use choice::Choice;
pub use cycles::Cycles;
pub use layers::{Layer, ModelSummary, Variable};
use serde::{Deserialize, Serialize};

use crate::tiles::machine::chip::Chip;
use crate::trace::{Model, TensorSpec};
use crate::types::{Origin, TensorInfo};

/// The versions of the JSON. The second added measurements, so estimates are still written in the first.
pub(crate) const ESTIMATED: u32 = 1;
const MEASURED: u32 = 2;

/// The time and the memory that one run of a program takes: measured on the CPU, or estimated by the IPU model.
///
/// A measurement has [`measured`](Self::measured), and its times are nanoseconds. All that speaks of chips, tiles or cycles
/// is then zero or empty. An estimate's times are cycles.
///
/// `Display` gives the text summary, with the sections that the session's `report_options` ask for.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Profile {
    pub(crate) version: u32,
    /// The name of the model.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub model: String,
    /// The inputs of one batch or micro-batch.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub inputs: Vec<Input>,
    /// What was measured, unless it is an estimate.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub measured: Option<Measured>,
    /// The chips that it runs on.
    #[serde(default)]
    pub machine: Machine,
    /// The time from start to finish, and what it goes on.
    #[serde(default)]
    pub cycles: Cycles,
    /// What the average tile spends computing and exchanging. For the rest of the time it waits.
    #[serde(default)]
    pub tile_average: TileAverage,
    /// Whether the program has loops or branches that depend on data and hasn't run yet. Each such loop is then
    /// counted once, and of two branches the slower.
    #[serde(default)]
    pub guesses_control_flow: bool,
    /// The memory.
    pub memory: Memory,
    /// The ops that users wrote, in order of first use.
    pub ops: Vec<Op>,
    /// The kinds of vertex.
    #[serde(default)]
    pub codelets: Vec<Codelet>,
    /// Every superstep and transfer, or every task that ran, in the program's order, with a loop's body once.
    pub steps: Vec<Step>,
    /// The loops around those steps, inner ones first.
    pub loops: Vec<Loop>,
    /// In a pipeline, each stage's work on each micro-batch of the first batch.
    #[serde(default)]
    pub stages: Vec<StageRun>,
    /// What `auto_fit` has chosen.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub choices: Vec<Choice>,
    /// What would make the program fit, if `auto_fit` has found nothing that does.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) remedies: Vec<String>,
    #[serde(skip)]
    pub(crate) sections: ReportOptions,
}

/// An input that a [`Profile`] is for.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Input {
    /// Its name.
    pub name: String,
    /// Its element type, such as `f32`.
    pub data_type: String,
    /// Its shape.
    pub shape: Vec<usize>,
}

/// The totals of a run that was measured.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Measured {
    /// What it ran on, in words.
    pub device: String,
    /// The time of all its tasks. Compiling, packing weights and making the outputs' arrays aren't among those.
    pub nanoseconds: u64,
    /// The memory that it used.
    pub bytes: Footprint,
}

/// The bytes that a run uses, by what they hold.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Footprint {
    /// Weights and buffers, but for those whose packed forms have taken their place.
    pub weights: usize,
    /// Packed and folded forms of weights.
    pub packed: usize,
    /// What the optimiser keeps, and gradients that wait for an update.
    pub optimizer_state: usize,
    /// Caches and other `state`.
    pub state: usize,
    /// The program's constants.
    pub constants: usize,
    /// The caller's arrays, and what passes between the programs of a model whose shapes depend on data.
    pub inputs_and_outputs: usize,
    /// The kernels' own working space.
    pub scratch: usize,
    /// The block that activations, gradients and other temporaries take turns in.
    pub arena: usize,
}

/// The chips of a [`Profile`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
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

/// The cycles of the average tile.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct TileAverage {
    /// Running vertices.
    pub compute: f64,
    /// Sending or receiving, whichever takes it longer in each exchange.
    pub exchange: f64,
}

/// The memory that a program needs.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Memory {
    /// The sum of every tile's peak, or of a measurement's [`Footprint`].
    pub total_bytes: usize,
    /// The fullest tile's peak, which decides whether the program fits.
    #[serde(default)]
    pub max_tile_bytes: usize,
    /// The part of `total_bytes` that is needed throughout.
    pub always_live_bytes: usize,
    /// The fullest tile's index in `tiles`.
    #[serde(default)]
    pub fullest_tile: usize,
    /// The index of the step at which that tile or the arena is fullest, unless it is as full throughout.
    pub peak_step: Option<usize>,
    /// The largest things in memory then, from the largest.
    pub alive_at_peak: Vec<Allocation>,
    /// The largest variables and constants, from the largest.
    pub variables: Vec<Allocation>,
    /// Each tile at its own peak, chip after chip.
    #[serde(default)]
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
    /// Its whole size.
    pub bytes: usize,
    /// Its size on the fullest tile.
    #[serde(default)]
    pub tile_bytes: usize,
}

/// All that was made of the ops of one name at one place in the source, in one layer.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Op {
    /// The name.
    pub name: String,
    /// The line or the node.
    pub source: String,
    /// Its layer, if it has one.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub layer: String,
    /// The other ops that the CPU fused into its tasks, and whose time it includes.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub fused: Vec<String>,
    /// Whether this is its part of a backward pass.
    pub backward: bool,
    /// The cycles of its steps, however often they run and whatever runs meanwhile.
    #[serde(default)]
    pub cycles: Cycles,
    /// The measured time of its steps, however often they ran.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub nanoseconds: u64,
    /// How often its busiest step runs: once for each batch, round of a loop and call.
    pub runs: u64,
    /// Its control and exchange code and its vertex state, on all tiles.
    #[serde(default)]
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

/// A superstep, a transfer or a task.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Step {
    /// Its codelets, the kind of transfer, or the ops that are fused in it.
    pub name: String,
    /// Its index in [`Profile::ops`].
    pub op: usize,
    /// Its chip.
    #[serde(default)]
    pub ipu: usize,
    /// Whether IO tiles carry it out while the others go on.
    #[serde(default)]
    pub on_io_tiles: bool,
    /// When it first starts. Measured steps are laid end to end.
    pub start: u64,
    /// What it takes each time, with all the iterations of a serial split.
    #[serde(default)]
    pub cycles: Cycles,
    /// The mean of its measured times.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub nanoseconds: u64,
    /// How often it runs.
    pub runs: u64,
    /// How many tiles compute or transfer.
    #[serde(default)]
    pub tiles: usize,
    /// The average tile's time as a part of the slowest's, from 0 to 1.
    #[serde(default)]
    pub balance: f64,
    /// All the bytes that are in use.
    pub live_bytes: usize,
    /// The bytes in use on the tile that has most.
    #[serde(default)]
    pub max_tile_bytes: usize,
}

/// The first time that a loop runs.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Loop {
    /// When it starts.
    pub start: u64,
    /// When its first round ends.
    pub first_round_end: u64,
    /// When its last round ends.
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
    /// Names the model and the inputs that it is for.
    pub(crate) fn set_title(&mut self, model: &Model, inputs: &[Option<TensorInfo>]) {
        let input = |(spec, info): (&TensorSpec, &Option<TensorInfo>)| {
            let info = info.as_ref()?;
            Some(Input { name: spec.name.clone(), data_type: info.data_type().to_string(), shape: info.shape().into() })
        };
        (self.model, self.inputs) =
            (model.name().into(), model.inputs().iter().zip(inputs).filter_map(input).collect());
    }

    /// Whether every tile's peak is within its memory.
    pub fn fits(&self) -> bool {
        self.memory.max_tile_bytes <= self.machine.tile_bytes
    }

    /// The time that was measured, or that all the cycles would take.
    pub fn seconds(&self) -> f64 {
        match &self.measured {
            Some(measured) => measured.nanoseconds as f64 / 1e9,
            None => self.machine.microseconds(self.cycles.total) / 1e6,
        }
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

impl Input {
    /// Its type and shape, as they are written.
    fn info(&self) -> String {
        format!("{}{:?}", self.data_type, self.shape)
    }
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
    /// The op at an origin, with nothing credited to it yet.
    pub(crate) fn at(origin: &Origin) -> Self {
        let name = if origin.op.is_empty() { "copy" } else { origin.op }.into();
        Self { name, source: origin.source.to_string(), backward: origin.marks.backward, ..Self::default() }
    }

    /// The part of a training step that it belongs to.
    fn pass(&self) -> &'static str {
        match (self.backward, &*self.name) {
            (true, _) => "backward",
            (_, "update") => "update",
            _ => "forward",
        }
    }

    fn label(&self) -> String {
        format!("{}{}", self.name, if self.backward { " (backward)" } else { "" })
    }
}

impl Footprint {
    /// All of them.
    pub fn total(&self) -> usize {
        self.parts().into_iter().fold(0, |sum, (_, part)| sum.saturating_add(part))
    }

    fn parts(&self) -> [(&'static str, usize); 8] {
        [
            ("weights", self.weights),
            ("packed weights", self.packed),
            ("optimiser state", self.optimizer_state),
            ("state", self.state),
            ("constants", self.constants),
            ("inputs and outputs", self.inputs_and_outputs),
            ("scratch", self.scratch),
            ("arena", self.arena),
        ]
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

fn is_zero(count: &u64) -> bool {
    *count == 0
}

/// A count with commas between its thousands.
fn grouped(count: impl ToString) -> String {
    let digits = count.to_string();
    let groups: Vec<_> = digits.as_bytes().rchunks(3).rev().map(String::from_utf8_lossy).collect();
    groups.join(",")
}
