//! What each task takes: its supersteps and transfers, and the code and state that it leaves on the tiles.

use std::rc::Rc;
use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};

use super::exchange::{Duration, Shares, Traffic, Volume};
use crate::profile::{Codelet, Cycles, Machine, TileMemory};
use crate::program::{BufferId, Program};
use crate::runtime::{Executable, MemoryPlan};
use crate::tiles::machine::chip::{SYNC_CYCLES, exchange_latency};
use crate::tiles::machine::grid::Grid;
use crate::tiles::machine::mapping::Regions;
use crate::tiles::machine::work;
use crate::tiles::machine::{Mapping, TileTables};

/// The stacks of a tile's workers and supervisor.
const STACK_BYTES: usize = 3168;

/// The control code and the host exchange code of a minimal program.
const START_UP_CODE_BYTES: usize = 700 + 289;

/// An instruction.
const INSTRUCTION_BYTES: usize = 4;

/// On every tile: to sync, call the exchange, find the vertices, start them and wait for them.
pub const SUPERSTEP_CODE_BYTES: usize = 6 * INSTRUCTION_BYTES;

/// To send a message, or to listen to its sender. The instruction also says how long to wait.
pub const MESSAGE_CODE_BYTES: usize = INSTRUCTION_BYTES;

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
            let elements = if self.slices == 1 { elements } else { elements.div_ceil(self.slices) };
            visit(self.first_tile + tile, (elements * self.size + 3) & !3);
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

/// The address of [`Shares`], which tells them apart for as long as they are kept.
type SharesId = *const [(usize, usize)];

/// Numbers for each tile that come up many times. They are counted, and visited once at the end.
#[derive(Default)]
struct Tally(FxHashMap<(usize, SharesId), (Shares, usize)>);

impl Tally {
    fn add(&mut self, first_tile: usize, shares: &Shares, times: usize) {
        self.0.entry((first_tile, Rc::as_ptr(shares))).or_insert_with(|| (shares.clone(), 0)).1 += times;
    }

    fn for_each(&self, mut visit: impl FnMut(usize, usize)) {
        for ((first_tile, _), (shares, times)) in &self.0 {
            shares.iter().for_each(|&(tile, amount)| visit(first_tile + tile, amount * times));
        }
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
    messages: Tally,
    vertex_state: Tally,
    /// By name: a codelet's index, and whether each tile has its code.
    loaded: FxHashMap<Arc<str>, (usize, Vec<bool>)>,
    /// Each codelet's index with the tiles that it has been loaded on, as `vertex_state` knows them.
    loads: FxHashSet<(usize, usize, SharesId)>,
    shares: FxHashMap<Regions, Shares>,
    traffic: FxHashMap<(Regions, Regions), Rc<Traffic>>,
    exchanges: FxHashMap<Vec<(*const Traffic, Volume)>, Duration>,
    /// For each grid of vertices, the tiles that have one, and the sum of their blocks over the largest.
    pub(super) grids: FxHashMap<Grid, (Shares, f64)>,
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
            messages: Tally::default(),
            vertex_state: Tally::default(),
            loaded: FxHashMap::default(),
            loads: FxHashSet::default(),
            shares: FxHashMap::default(),
            traffic: FxHashMap::default(),
            exchanges: FxHashMap::default(),
            grids: FxHashMap::default(),
        }
    }

    /// What each tile needs throughout, apart from the program's buffers.
    pub fn fixed_memory(&self) -> Vec<TileMemory> {
        let with_control = |(index, tile): (usize, &TileMemory)| TileMemory {
            code: tile.code + self.control_bytes[index / self.machine.tiles_per_ipu],
            ..*tile
        };
        let mut tiles: Vec<_> = self.tiles.iter().enumerate().map(with_control).collect();
        self.messages.for_each(|tile, messages| tiles[tile].code += messages * MESSAGE_CODE_BYTES);
        self.vertex_state.for_each(|tile, bytes| tiles[tile].vertex_state += bytes);
        tiles
    }

    /// The memory of a buffer, if it lies on tiles.
    pub fn buffer(&mut self, id: BufferId) -> Option<TileBytes> {
        let mapping = self.tables.mappings.get(&id)?;
        let whole = self.tile_bytes(mapping.chip, &mapping.regions, self.program[id].info.data_type().size());
        Some(TileBytes { slices: self.tables.slices.get(&id).copied().unwrap_or(1), ..whole })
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

    /// The traffic for tiles to touch these regions of a buffer. Adds their exchange code.
    pub fn traffic(&mut self, touched: &Regions, held: &Mapping) -> Rc<Traffic> {
        let tiles = self.machine.tiles_per_ipu;
        let traffic = self.traffic.entry((touched.clone(), held.regions.clone()));
        let traffic = traffic.or_insert_with(|| Rc::new(Traffic::new(touched, &held.regions, tiles)));
        self.messages.add(held.chip * tiles, &traffic.messages, 1);
        self.code_bytes += traffic.message_count * MESSAGE_CODE_BYTES;
        traffic.clone()
    }

    /// Adds an exchange of all this traffic to a phase that has this many iterations. Returns how many tiles take part.
    pub fn charge(&mut self, exchange: &[(Rc<Traffic>, Volume)], phase: &mut Phase, iterations: usize) -> usize {
        let key = exchange.iter().map(|(traffic, volume)| (Rc::as_ptr(traffic), *volume)).collect();
        let Duration { worst, sum, tiles } = *self.exchanges.entry(key).or_insert_with(|| Duration::new(exchange));
        let latency = if tiles == 0 { 0 } else { iterations as u64 * exchange_latency(tiles) };
        phase.tile_exchange += sum + latency as f64 * tiles as f64;
        phase.cycles = phase.cycles.plus(Cycles { exchange: worst + latency, ..Cycles::default() });
        tiles
    }

    /// Puts `count` vertices on `tiles`, where each tile's state takes its share times `size` bytes. Returns their
    /// codelet's index.
    pub fn load(&mut self, ipu: usize, codelet: &work::Codelet, count: usize, tiles: &Shares, size: usize) -> usize {
        let (index, has_code) = self.loaded.entry(codelet.name.clone()).or_insert_with_key(|name| {
            let default_estimate = codelet.default_estimate;
            self.codelets.push(Codelet { name: name.to_string(), vertices: 0, cycles: 0, default_estimate });
            (self.codelets.len() - 1, vec![false; self.tiles.len()])
        });
        let first_tile = ipu * self.machine.tiles_per_ipu;
        if self.loads.insert((*index, ipu, Rc::as_ptr(tiles))) {
            for tile in tiles.iter().map(|(tile, _)| first_tile + tile) {
                if !std::mem::replace(&mut has_code[tile], true) {
                    self.tiles[tile].code += codelet.code_bytes;
                }
            }
        }
        self.vertex_state.add(first_tile, tiles, size);
        self.codelets[*index].vertices += count;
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
