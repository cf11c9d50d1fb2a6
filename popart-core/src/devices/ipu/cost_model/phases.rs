//! What each task takes: its supersteps and transfers, and the code and state that it leaves on the tiles.

use std::rc::Rc;

use rustc_hash::FxHashMap;

use super::exchange::{Flow, Traffic};
use crate::profile::{Codelet, Cycles, Machine, TileMemory};
use crate::program::{BufferId, Program};
use crate::runtime::{Executable, MemoryPlan};
use crate::tiles::machine::chip::{EXCHANGE_BYTES_PER_CYCLE, MESSAGE_CYCLES, SYNC_CYCLES, exchange_latency};
use crate::tiles::machine::mapping::Regions;
use crate::tiles::machine::work::{self, TileVertices};
use crate::tiles::machine::{Mapping, TileTables};

/// The stacks of a tile's workers and supervisor.
const STACK_BYTES: usize = 3168;

/// The control code and the host exchange code of a minimal program.
const START_UP_CODE_BYTES: usize = 700 + 289;

/// An instruction.
const INSTRUCTION_BYTES: usize = 4;

/// On every tile: to sync, call the exchange, find the vertices, start them and wait for them.
const SUPERSTEP_CODE_BYTES: usize = 6 * INSTRUCTION_BYTES;

/// To send a message, or to listen to its sender. The instruction also says how long to wait.
const MESSAGE_CODE_BYTES: usize = INSTRUCTION_BYTES;

/// Tiles of one chip, each with a number of elements.
pub type Shares = Rc<[(usize, usize)]>;

/// Memory on some tiles of one chip.
#[derive(Clone)]
pub struct TileBytes {
    pub ipu: usize,
    /// The index of the chip's first tile among those of all chips.
    pub first_tile: usize,
    pub shares: Shares,
    /// Bytes per element.
    pub size: usize,
    /// Each tile holds one of this many slices of its share.
    pub slices: usize,
    /// Whether it is a copy of other tiles' data.
    pub is_exchanged: bool,
}

impl TileBytes {
    /// Calls `visit` with each tile's index among those of all chips, and its bytes, rounded up to whole words.
    pub fn for_each(&self, mut visit: impl FnMut(usize, usize)) {
        for &(tile, elements) in self.shares.iter() {
            visit(self.first_tile + tile, (elements.div_ceil(self.slices) * self.size + 3) & !3);
        }
    }
}

/// Who carries out a phase.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Executor {
    /// A chip's compute tiles.
    #[default]
    Tiles,
    /// The compute tiles, once the IO tiles have finished.
    AfterIo,
    /// Its IO tiles, as soon as the task's operands are ready.
    IoAhead,
    /// Its IO tiles, once the compute tiles have got this far.
    IoBehind,
    /// All chips together.
    Chips,
}

/// A superstep or a transfer.
#[derive(Default)]
pub struct Phase {
    pub name: String,
    pub ipu: usize,
    pub executor: Executor,
    pub cycles: Cycles,
    pub tiles: usize,
    /// The sum over all tiles of their own cycles.
    pub tile_compute: f64,
    pub tile_exchange: f64,
    /// The memory that it needs besides the program's buffers.
    pub scratch: Vec<TileBytes>,
    /// Whether its task's results need no memory yet.
    pub precedes_results: bool,
    /// Indices of its codelets.
    pub codelets: Vec<usize>,
}

/// One exchange, which several accesses may share.
#[derive(Default)]
pub struct Exchange {
    /// For each tile: its cycles of receiving, and of sending.
    tiles: Vec<[u64; 2]>,
}

impl Exchange {
    /// Adds traffic in elements of `size` bytes, this many `times` over. Imports are received, or sent back if they
    /// are written.
    pub fn add(&mut self, traffic: &Traffic, size: usize, times: f64, is_written: bool) {
        let per_element = size as f64 / (EXCHANGE_BYTES_PER_CYCLE * if traffic.paired { 2 } else { 1 }) as f64;
        let cycles = |Flow { elements, messages }| {
            ((elements as f64 * per_element).max((messages as u64 * MESSAGE_CYCLES) as f64) * times).ceil() as u64
        };
        let reach = traffic.flows.last().map_or(0, |flow| flow.tile + 1);
        self.tiles.resize(self.tiles.len().max(reach), [0; 2]);
        for flow in &traffic.flows {
            let tile = &mut self.tiles[flow.tile];
            tile[usize::from(is_written)] += cycles(flow.imported);
            tile[usize::from(!is_written)] += cycles(flow.exported);
        }
    }

    /// Adds the worst tile's time to a phase that has this many iterations. Returns how many tiles take part.
    pub fn charge(self, phase: &mut Phase, iterations: usize) -> usize {
        let (mut worst, mut sum, mut tiles) = (0, 0.0, 0);
        for &[receiving, sending] in &self.tiles {
            let cycles = receiving.max(sending);
            (worst, sum, tiles) = (worst.max(cycles), sum + cycles as f64, tiles + usize::from(cycles > 0));
        }
        let latency = if tiles == 0 { 0 } else { iterations as u64 * exchange_latency(tiles) };
        phase.tile_exchange += sum + latency as f64 * tiles as f64;
        phase.cycles = phase.cycles.plus(Cycles { exchange: worst + latency, ..Cycles::default() });
        tiles
    }
}

/// Costs tasks one by one, and gathers what they need throughout.
pub struct CostModel<'a> {
    pub program: &'a Program,
    pub plan: &'a MemoryPlan,
    pub tables: &'a TileTables,
    pub machine: Machine,
    pub tiles: Vec<TileMemory>,
    pub codelets: Vec<Codelet>,
    /// The control code, exchange code and vertex state that no op has been charged with yet.
    pub code_bytes: usize,
    /// For each chip, the control code on every one of its tiles.
    control_bytes: Vec<usize>,
    /// By name: a codelet's index, and whether each tile has its code.
    loaded: FxHashMap<String, (usize, Vec<bool>)>,
    shares: FxHashMap<Regions, Shares>,
    traffic: FxHashMap<(Regions, Regions), (Rc<Traffic>, Shares)>,
}

impl<'a> CostModel<'a> {
    pub fn new(Executable { program, plan, .. }: &'a Executable, tables: &'a TileTables, machine: Machine) -> Self {
        let empty = TileMemory { stack: STACK_BYTES, code: START_UP_CODE_BYTES, ..TileMemory::default() };
        Self {
            program,
            plan,
            tables,
            machine,
            tiles: vec![empty; machine.ipus * machine.tiles_per_ipu],
            codelets: Vec::new(),
            code_bytes: 0,
            control_bytes: vec![0; machine.ipus],
            loaded: FxHashMap::default(),
            shares: FxHashMap::default(),
            traffic: FxHashMap::default(),
        }
    }

    /// What each tile needs throughout, apart from the program's buffers.
    pub fn fixed_memory(&self) -> Vec<TileMemory> {
        let with_control = |(index, tile): (usize, &TileMemory)| TileMemory {
            code: tile.code + self.control_bytes[index / self.machine.tiles_per_ipu],
            ..*tile
        };
        self.tiles.iter().enumerate().map(with_control).collect()
    }

    /// The memory of a buffer, if it lies on tiles.
    pub fn buffer(&mut self, id: BufferId) -> Option<TileBytes> {
        let mapping = self.tables.mappings.get(&id)?;
        Some(self.tile_bytes(mapping.chip, &mapping.regions, self.program[id].info.data_type().size()))
    }

    pub fn tile_bytes(&mut self, ipu: usize, regions: &Regions, size: usize) -> TileBytes {
        let shares = self.shares.entry(regions.clone()).or_insert_with(|| regions.shares().collect()).clone();
        TileBytes { ipu, first_tile: ipu * self.machine.tiles_per_ipu, shares, size, slices: 1, is_exchanged: false }
    }

    /// A phase that starts with a sync.
    pub fn phase(&mut self, name: impl Into<String>, ipu: usize) -> Phase {
        self.control_bytes[ipu] += SUPERSTEP_CODE_BYTES;
        self.code_bytes += SUPERSTEP_CODE_BYTES * self.machine.tiles_per_ipu;
        Phase { name: name.into(), ipu, cycles: sync(1), ..Phase::default() }
    }

    /// The traffic for tiles to touch these regions of a buffer, and what each imports. Adds their exchange code.
    pub fn traffic(&mut self, touched: &Regions, held: &Mapping) -> (Rc<Traffic>, Shares) {
        let tiles = self.machine.tiles_per_ipu;
        let (traffic, imported) = self.traffic.entry((touched.clone(), held.regions.clone())).or_insert_with(|| {
            let traffic = Traffic::new(touched, &held.regions, tiles);
            let imported = traffic.flows.iter().map(|flow| (flow.tile, flow.imported.elements)).collect();
            (Rc::new(traffic), imported)
        });
        for flow in &traffic.flows {
            let bytes = (flow.imported.messages + flow.exported.messages) * MESSAGE_CODE_BYTES;
            self.tiles[held.chip * tiles + flow.tile].code += bytes;
            self.code_bytes += bytes;
        }
        (traffic.clone(), imported.clone())
    }

    /// Puts vertices on their tiles. Returns their codelet's index.
    pub fn load(&mut self, ipu: usize, codelet: &work::Codelet, tiles: &[TileVertices]) -> usize {
        let (index, has_code) = self.loaded.entry(codelet.name.to_string()).or_insert_with_key(|name| {
            let default_estimate = codelet.default_estimate;
            self.codelets.push(Codelet { name: name.clone(), vertices: 0, cycles: 0, default_estimate });
            (self.codelets.len() - 1, vec![false; self.tiles.len()])
        });
        for vertices in tiles {
            let tile = ipu * self.machine.tiles_per_ipu + vertices.tile;
            if !std::mem::replace(&mut has_code[tile], true) {
                self.tiles[tile].code += codelet.code_bytes;
            }
            self.tiles[tile].vertex_state += vertices.state_bytes;
            self.code_bytes += vertices.state_bytes;
            self.codelets[*index].vertices += vertices.count;
        }
        *index
    }
}

/// This many syncs of one chip.
pub fn sync(count: u64) -> Cycles {
    Cycles { sync: count * SYNC_CYCLES, ..Cycles::default() }.summed()
}

/// Cycles on the host's link, to the host itself or to a remote buffer.
pub fn off_chip(cycles: u64, is_remote: bool) -> Cycles {
    let (host, remote) = if is_remote { (0, cycles) } else { (cycles, 0) };
    Cycles { host, remote, ..Cycles::default() }.summed()
}
