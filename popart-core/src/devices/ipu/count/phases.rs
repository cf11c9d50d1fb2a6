//! What each task takes: its supersteps and transfers, and the code and state that it leaves on the tiles.

use std::ops::Range;
use std::rc::Rc;

use rustc_hash::FxHashMap;

use super::exchange::Traffic;
use crate::devices::ipu::chip::{EXCHANGE_BYTES_PER_CYCLE, EXCHANGE_LATENCY_CYCLES, SYNC_CYCLES};
use crate::devices::ipu::profile::{Codelet, Cycles, Machine, TileMemory};
use crate::program::mapping::Regions;
use crate::program::work::{Access, Slot, Superstep, Vertices};
use crate::program::{Action, BufferId, Mapping, Program, Task, Work};

/// The stacks of a tile's workers and supervisor.
const STACK_BYTES: usize = 3168;

/// The control code and the host exchange code of the least program.
const START_UP_CODE_BYTES: usize = 700 + 289;

/// An instruction.
const INSTRUCTION_BYTES: usize = 4;

/// On every tile: to sync, call the exchange, find the vertices, start them and wait for them.
const SUPERSTEP_CODE_BYTES: usize = 6 * INSTRUCTION_BYTES;

/// To wait for a message's cycle, and then to send it or listen to its sender.
const MESSAGE_CODE_BYTES: usize = 2 * INSTRUCTION_BYTES;

/// Tiles of one chip, each with a number of elements.
pub type Shares = Rc<[(usize, usize)]>;

/// Memory on some tiles of one chip.
#[derive(Clone)]
pub struct Holding {
    pub ipu: usize,
    pub shares: Shares,
    /// Bytes per element.
    pub size: usize,
    /// Each tile holds one of this many slices of its share.
    pub slices: usize,
    /// Whether it is a copy of other tiles' data.
    pub is_exchanged: bool,
}

impl Holding {
    /// Calls `visit` with each tile and its bytes, which are whole words.
    pub fn for_each(&self, mut visit: impl FnMut(usize, usize)) {
        for &(tile, elements) in self.shares.iter() {
            visit(tile, (elements.div_ceil(self.slices) * self.size + 3) & !3);
        }
    }
}

/// Who carries out a phase.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Lane {
    /// A chip's compute tiles.
    #[default]
    Tiles,
    /// They, once its IO tiles have finished.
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
    pub lane: Lane,
    pub cycles: Cycles,
    pub tiles: usize,
    /// The sum over all tiles of their own cycles.
    pub tile_compute: f64,
    pub tile_exchange: f64,
    /// What it needs besides the program's buffers.
    pub holdings: Vec<Holding>,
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
    /// Adds traffic whose every element costs `bytes`. It flows to the tiles that borrow it, unless they write it.
    pub fn add(&mut self, traffic: &Traffic, bytes: f64, is_written: bool) {
        let cycles = bytes / (EXCHANGE_BYTES_PER_CYCLE * if traffic.paired { 2 } else { 1 }) as f64;
        let reach = traffic.flows.last().map_or(0, |flow| flow.tile + 1);
        self.tiles.resize(self.tiles.len().max(reach), [0; 2]);
        for flow in &traffic.flows {
            let tile = &mut self.tiles[flow.tile];
            tile[usize::from(is_written)] += (flow.borrowed as f64 * cycles).ceil() as u64;
            tile[usize::from(!is_written)] += (flow.lent as f64 * cycles).ceil() as u64;
        }
    }

    /// Adds the worst tile's time to a phase that has this many passes. Returns how many tiles take part.
    pub fn charge(self, phase: &mut Phase, passes: usize) -> usize {
        let (mut worst, mut tiles) = (0, 0);
        for [receiving, sending] in self.tiles.into_iter().filter(|&tile| tile != [0; 2]) {
            let cycles = receiving.max(sending) + passes as u64 * EXCHANGE_LATENCY_CYCLES;
            (worst, tiles) = (worst.max(cycles), tiles + 1);
            phase.tile_exchange += cycles as f64;
        }
        phase.cycles = phase.cycles.plus(Cycles { exchange: worst, ..Cycles::default() });
        tiles
    }
}

/// Costs tasks one by one, and gathers what they need throughout.
pub struct Costing<'a> {
    pub program: &'a Program,
    pub machine: Machine,
    pub tiles: Vec<TileMemory>,
    pub codelets: Vec<Codelet>,
    /// All code and vertex state so far, but for the codelets' code.
    pub code_bytes: usize,
    /// What every tile of each chip has of that.
    control_bytes: Vec<usize>,
    /// By name: a codelet's index, and whether each tile has its code.
    loaded: FxHashMap<String, (usize, Vec<bool>)>,
    shares: FxHashMap<Regions, Shares>,
    traffic: FxHashMap<(Regions, Regions), (Rc<Traffic>, Shares)>,
}

impl<'a> Costing<'a> {
    pub fn new(program: &'a Program, machine: Machine) -> Self {
        let empty = TileMemory { stack: STACK_BYTES, code: START_UP_CODE_BYTES, ..TileMemory::default() };
        Self {
            program,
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

    pub fn task(&mut self, task: &Task) -> Vec<Phase> {
        match (&task.work, &task.action) {
            (Some(work), _) => self.work(task, work),
            (None, Action::Copy) => self.copy(task.reads[0], task.writes[0]).into_iter().collect(),
            (None, Action::Host(request)) => self.request(task, request),
            (None, Action::Compute(_)) => self.host_call(task, "Host op"),
        }
    }

    /// The memory of a buffer, if it lies on tiles.
    pub fn buffer(&mut self, id: BufferId) -> Option<Holding> {
        let buffer = &self.program[id];
        let mapping = buffer.mapping.as_ref()?;
        Some(self.holding(mapping.chip, &mapping.regions, buffer.info.data_type().size()))
    }

    pub fn holding(&mut self, ipu: usize, regions: &Regions, size: usize) -> Holding {
        let shares = self.shares.entry(regions.clone()).or_insert_with(|| {
            let mut tiles = Vec::new();
            regions.for_each_share(|tile, elements| {
                tiles.resize(tiles.len().max(tile + 1), 0);
                tiles[tile] += elements;
            });
            tiles.into_iter().enumerate().filter(|&(_, elements)| elements > 0).collect()
        });
        Holding { ipu, shares: shares.clone(), size, slices: 1, is_exchanged: false }
    }

    /// A phase that starts with a sync.
    pub fn phase(&mut self, name: impl Into<String>, ipu: usize) -> Phase {
        self.control_bytes[ipu] += SUPERSTEP_CODE_BYTES;
        self.code_bytes += SUPERSTEP_CODE_BYTES * self.machine.tiles_per_ipu;
        Phase { name: name.into(), ipu, cycles: sync(1), ..Phase::default() }
    }

    /// The traffic for tiles to touch these regions of a buffer, and what each borrows. They get the code for it.
    pub fn traffic(&mut self, touched: &Regions, held: &Mapping) -> (Rc<Traffic>, Shares) {
        let tiles = self.machine.tiles_per_ipu;
        let (traffic, borrowed) = self.traffic.entry((touched.clone(), held.regions.clone())).or_insert_with(|| {
            let traffic = Traffic::new(touched, &held.regions, tiles);
            let borrowed = traffic.flows.iter().map(|flow| (flow.tile, flow.borrowed)).collect();
            (Rc::new(traffic), borrowed)
        });
        for flow in &traffic.flows {
            self.tiles[held.chip * tiles + flow.tile].code += flow.messages * MESSAGE_CODE_BYTES;
            self.code_bytes += flow.messages * MESSAGE_CODE_BYTES;
        }
        (traffic.clone(), borrowed.clone())
    }

    fn work(&mut self, task: &Task, work: &Work) -> Vec<Phase> {
        let mut lives: Vec<Option<Range<usize>>> = vec![None; work.temporaries.len()];
        for (index, superstep) in work.supersteps.iter().enumerate() {
            for access in superstep.inputs.iter().chain(&superstep.outputs) {
                if let Slot::Temporary(temporary) = access.slot {
                    lives[temporary].get_or_insert(index..index).end = index + 1;
                }
            }
        }
        let needs_results = |superstep: &Superstep| {
            superstep.passes > 1 || superstep.outputs.iter().any(|output| matches!(output.slot, Slot::Write(_)))
        };
        let first_result = work.supersteps.iter().position(needs_results).unwrap_or(0);
        let (mut phases, mut kept) = (Vec::new(), Vec::new());
        for (index, superstep) in work.supersteps.iter().enumerate() {
            let mut phase = self.compute(work.chip, superstep);
            (phase.holdings, phase.precedes_results) = (kept.clone(), index < first_result);
            for ((data_type, mapping), life) in work.temporaries.iter().zip(&lives) {
                if life.as_ref().is_some_and(|life| life.contains(&index)) {
                    phase.holdings.push(self.holding(mapping.chip, &mapping.regions, data_type.size()));
                }
            }
            let before = self.exchange(task, work, superstep, false, &mut phase, &mut kept);
            let after = self.exchange(task, work, superstep, true, &mut phase, &mut kept);
            phases.extend(before.into_iter().chain([phase]).chain(after));
        }
        phases
    }

    fn compute(&mut self, ipu: usize, superstep: &Superstep) -> Phase {
        let names: Vec<_> = superstep.vertices.iter().map(|vertices| &*vertices.codelet.name).collect();
        let (mut phase, passes, mut slowest) = (self.phase(names.join(", "), ipu), superstep.passes as u64, 0);
        superstep.cycles.for_each(|_, cycles| {
            slowest = slowest.max(cycles);
            phase.tile_compute += cycles as f64 * passes as f64;
            phase.tiles += 1;
        });
        phase.cycles = Cycles { compute: slowest.saturating_mul(passes), ..sync(passes) }.summed();
        phase.codelets = superstep.vertices.iter().map(|vertices| self.load(ipu, vertices)).collect();
        phase
    }

    /// Puts vertices on their tiles. Returns their codelet's index.
    fn load(&mut self, ipu: usize, Vertices { codelet, placement }: &Vertices) -> usize {
        let (index, has_code) = self.loaded.entry(codelet.name.to_string()).or_insert_with_key(|name| {
            let default_estimate = codelet.default_estimate;
            self.codelets.push(Codelet { name: name.clone(), vertices: 0, cycles: 0, default_estimate });
            (self.codelets.len() - 1, vec![false; self.tiles.len()])
        });
        placement.for_each(|residents| {
            let tile = ipu * self.machine.tiles_per_ipu + residents.tile;
            if !std::mem::replace(&mut has_code[tile], true) {
                self.tiles[tile].code += codelet.code_bytes;
            }
            self.tiles[tile].vertex_state += residents.state_bytes;
            self.code_bytes += residents.state_bytes;
            self.codelets[*index].vertices += residents.count;
        });
        *index
    }

    /// Adds the exchange of a superstep's inputs or outputs to its phase, and the buffers that outlast a pass to `kept`.
    /// Returns a phase for each operand that lies on another chip.
    fn exchange(
        &mut self,
        task: &Task,
        work: &Work,
        superstep: &Superstep,
        is_written: bool,
        phase: &mut Phase,
        kept: &mut Vec<Holding>,
    ) -> Vec<Phase> {
        let (program, mut exchange, mut links) = (self.program, Exchange::default(), Vec::new());
        let buffer = |access: &Access| match access.slot {
            Slot::Read(index) => Ok(task.reads[index]),
            Slot::Write(index) => Ok(task.writes[index]),
            Slot::Temporary(index) => Err(index),
        };
        let mut seen = rustc_hash::FxHashSet::default();
        let accesses = if is_written { &superstep.outputs } else { &superstep.inputs };
        for access in accesses.iter().filter(|access| seen.insert((buffer(access), &access.regions))) {
            let (size, Some(mapping)) = (match buffer(access) {
                Ok(id) => (program[id].info.data_type().size(), program[id].mapping.as_ref()),
                Err(index) => (work.temporaries[index].0.size(), Some(&work.temporaries[index].1)),
            }) else {
                continue;
            };
            let shares = if mapping.chip == work.chip {
                let (traffic, borrowed) = self.traffic(&access.regions, mapping);
                exchange.add(&traffic, (size * access.exchanges) as f64 / access.slices as f64, is_written);
                borrowed
            } else {
                let ends = [
                    self.holding(mapping.chip, &mapping.regions, size),
                    self.holding(work.chip, &access.regions, size),
                ];
                links.push(self.link(&ends[0], &ends[1]));
                ends[1].shares.clone()
            };
            let holding = Holding { ipu: work.chip, shares, size, slices: access.slices, is_exchanged: true };
            if access.exchanges < superstep.passes {
                kept.push(holding.clone());
            }
            phase.holdings.push(holding);
        }
        // Outputs can leave only when every tile has computed.
        if exchange.charge(phase, superstep.passes) > 0 && is_written {
            phase.cycles = phase.cycles.plus(sync(superstep.passes as u64));
        }
        links
    }
}

/// This many syncs of one chip.
pub fn sync(count: u64) -> Cycles {
    Cycles { sync: count * SYNC_CYCLES, ..Cycles::default() }.summed()
}
