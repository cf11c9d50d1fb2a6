//! Cycle estimates of the built-in vertices, after PopLibs' estimators. `docs/ipu-model.md` gives each one's source.

use popart_kernels::DataType;
use popart_kernels::function::{Function, Reduction};

use crate::tiles::machine::chip::{Chip, WORD_BYTES};
use crate::tiles::machine::mapping::VECTOR_BYTES;
use crate::tiles::machine::work::WORKERS;

/// Tile cycles for a vertex whose six workers share `turns` turns of a loop. The supervisor takes `launch` of the
/// tile's cycles to start them, and each takes `setup` of its own and then `turn` for each turn.
fn shared_loop(launch: usize, setup: usize, turns: usize, turn: usize) -> u64 {
    (launch + WORKERS * (setup + turn * turns.div_ceil(WORKERS))) as u64
}

/// The cycles and the elements of one turn of an elementwise vertex's inner loop.
fn inner_loop(function: Function, data_type: DataType) -> (usize, usize) {
    use DataType::*;
    use Function::*;
    let [single, half] = match function {
        Max | Min => [(3, 2), (4, 4)],
        Div | Rem => [(10, 2), (21, 4)],
        Exp | Expm1 => [(6, 2), (4, 4)],
        Log | Log1p | Tanh => [(12, 2), (4, 4)],
        Sigmoid => [(12, 2), (6, 4)],
        Sqrt => [(10, 2), (23, 4)],
        Erf => [(41, 1), (13, 1)],
        Pow | Asin | Acos | Atan | Atan2 | Sinh | Cosh | Asinh | Acosh | Atanh => [(312, 1), (325, 1)],
        Sin | Cos | Tan => [(2304, 1), (25, 1)],
        _ => [(3, 2), (3, 4)],
    };
    let (cycles, elements) = match (function, data_type) {
        (Cast(to), from) if [to, from].into_iter().all(|it| matches!(it, F16 | BF16 | F32) || is_quarter(it)) => (3, 4),
        (Cast(_), _) => (7, 1),
        (_, F16) => half,
        (_, BF16 | F32 | F64) => single,
        (_, Bool) => (3, 4),
        (Div | Rem | Pow, _) => (277, 1),
        _ => (7, 1),
    };
    // The chip has no 64-bit arithmetic: integers take two words, and floats a software routine.
    match data_type {
        F64 => (32 * cycles, elements),
        I64 | U64 => (2 * cycles, elements),
        _ => (cycles, elements),
    }
}

/// Applying `functions` in turn to each of `elements` elements, in a vertex with this many inputs.
pub(super) fn map(functions: &[Function], data_type: DataType, inputs: usize, elements: usize) -> u64 {
    let (launch, setup) = match (inputs, data_type) {
        (0 | 1, _) => (20, 17),
        (_, DataType::F32) => (11, 29),
        _ => (11, 26),
    };
    let loops = functions.iter().map(|&function| inner_loop(function, data_type));
    let turns = loops.map(|(cycles, width)| shared_loop(0, 0, elements.div_ceil(width), cycles));
    shared_loop(launch, setup, 0, 0) + turns.sum::<u64>()
}

/// The fixed cost of a copy on six workers.
const COPY_CALL_CYCLES: usize = 288;

/// Copying within a tile, a 64-bit word in each cycle.
pub(super) fn copy(bytes: usize) -> u64 {
    (COPY_CALL_CYCLES + bytes.div_ceil(VECTOR_BYTES)) as u64
}

/// Changing the order of elements within a tile, which stores them 32 bits at a time.
pub(super) fn transpose(bytes: usize) -> u64 {
    copy(2 * bytes)
}

/// Copying within a tile in pieces of `atom` bytes, of which a vector or less moves in five quarters of a cycle.
pub(super) fn rearrange(bytes: usize, atom: usize) -> u64 {
    (COPY_CALL_CYCLES + (5 * bytes).div_ceil(4 * atom.min(VECTOR_BYTES))) as u64
}

/// Following `count` indices, which the workers share, and copying `bytes` for each. Indices are data, so each is
/// costed as one that names a row of this tile.
pub(super) fn gather(count: usize, bytes: usize) -> u64 {
    shared_loop(0, 16, count, 19 + 3 * bytes.div_ceil(VECTOR_BYTES))
}

/// The same, updating `bytes` for each. Two indices may name one row, so workers can't share them.
pub(super) fn scatter(count: usize, bytes: usize) -> u64 {
    shared_loop(0, 18, WORKERS * count, 9 + 3 * bytes.div_ceil(WORD_BYTES))
}

/// A tile's windows, which its workers take a tap at a time, along rows, for a vector of channels at once.
#[derive(Clone, Copy, Debug)]
pub(super) struct Windows {
    pub channels: usize,
    /// In each channel.
    pub positions: usize,
    /// The positions in a row.
    pub row: usize,
    pub taps: usize,
}

impl Windows {
    /// The busiest worker's positions, and the rows that they lie in. A share may start anywhere in a row.
    fn share(self) -> (usize, usize) {
        let (positions, row) = (self.positions.div_ceil(WORKERS).max(1), self.row.max(1));
        let is_aligned = positions.is_multiple_of(row) || row.is_multiple_of(positions);
        (positions, if is_aligned { positions.div_ceil(row) } else { (positions + row - 2) / row + 1 })
    }

    /// Reducing each window.
    pub fn pool(self, data_type: DataType) -> u64 {
        self.pooling_loops(data_type, 4, 3)
    }

    /// Adding each window's gradient where its maximum is.
    pub fn unpool(self, data_type: DataType) -> u64 {
        self.pooling_loops(data_type, 5, 5)
    }

    /// A vector takes `start` cycles for each row and tap, and then `step` for each position.
    fn pooling_loops(self, data_type: DataType, start: usize, step: usize) -> u64 {
        let ((positions, rows), vectors) = (self.share(), (self.channels * data_type.size()).div_ceil(VECTOR_BYTES));
        let tap = rows * (25 + vectors * start) + vectors * positions * step;
        shared_loop(13, 47 + vectors * positions + 15 * rows + self.taps * tap, 0, 0)
    }

    /// Convolving `f16` on the AMP unit as a SLIC (slim convolution), which takes [`SLIC_TAPS`] taps along a row and
    /// [`SLIC_CHANNELS`] channels at once. Here `taps` and `channels` count those.
    pub fn slic(self, amp: Amp, stride: usize) -> u64 {
        let ((positions, rows), passes) = (self.share(), 16 / amp.columns);
        let block = shared_loop(122, 17 + rows * (13 + 9 * passes) + positions * stride * passes, 0, 0);
        28 + self.channels as u64 * (21 + self.taps as u64 * block)
    }

    /// Summing over all positions, for each tap, the elementwise products of two vectors of `f16` channels. Workers
    /// share the rows and taps, and then add up their own sums.
    pub fn vertical_sums(self) -> u64 {
        let rows = self.taps * self.positions.div_ceil(self.row);
        let vector = shared_loop(56, 19, rows, 13 + 2 * self.row) + shared_loop(0, 13 + 2 * self.taps, self.taps, 19);
        100 + self.channels.div_ceil(VECTOR_BYTES / 2) as u64 * vector
    }
}

/// The neighbouring taps of a SLIC.
pub(super) const SLIC_TAPS: usize = 4;

/// A SLIC's channels, on the way in and on the way out: one group of four, two of two, or four of one.
pub(super) const SLIC_CHANNELS: usize = 4;

/// Heap-sorting `lanes` lanes of `length` keys, each on one worker, at a scalar operation's cost for each comparison.
pub(super) fn sort(lanes: usize, length: usize) -> u64 {
    let comparisons = 2 * length * length.next_power_of_two().ilog2() as usize;
    shared_loop(20, 17, lanes, 7 * comparisons)
}

/// Elements that a reducing instruction takes: sums take two vectors at once.
fn reduced_at_once(reduction: Reduction, data_type: DataType) -> usize {
    let vector = match data_type {
        DataType::F16 => 4,
        DataType::BF16 | DataType::F32 => 2,
        _ => return 1,
    };
    if reduction == Reduction::Sum { 2 * vector } else { vector }
}

/// Combining `partials` contiguous partial results into each of `outputs` elements.
pub(super) fn combine(reduction: Reduction, data_type: DataType, outputs: usize, partials: usize) -> u64 {
    shared_loop(33, 20, outputs.div_ceil(reduced_at_once(reduction, data_type)), 2 * partials + 8)
}

/// The general reduction of `inputs` elements to `outputs`.
pub(super) fn reduce(reduction: Reduction, data_type: DataType, inputs: usize, outputs: usize) -> u64 {
    let width = reduced_at_once(reduction, data_type);
    let per_vector = if reduction == Reduction::Sum { 9 } else { 6 };
    shared_loop(0, 33 + 30, outputs.div_ceil(width), 10) + shared_loop(0, 0, inputs.div_ceil(width), per_vector)
}

/// Whether a type is one of the chip's two 8-bit floats, which Poplar calls quarters.
pub(super) fn is_quarter(data_type: DataType) -> bool {
    matches!(data_type, DataType::F8E4M3FNUZ | DataType::F8E5M2FNUZ)
}

/// What a block of quarters takes to set up, beyond a block of halves.
const QUARTER_BLOCK_CYCLES: usize = 300 - 139;

/// A tile's AMP (accumulating matrix product) unit, set up for some types. It holds a block of weights and streams rows
/// past it.
#[derive(Clone, Copy, Debug)]
pub(super) struct Amp {
    /// The block's depth.
    pub depth: usize,
    /// The block's columns.
    pub columns: usize,
    /// The cycles of each of a worker's rows.
    row_cycles: usize,
    /// The cycles to fill and drain the pipeline, once for each contiguous run of rows.
    run_cycles: usize,
    /// The further cycles of each row, where partials must be zeroed before the first block.
    zeroing_cycles: usize,
    /// The cycles to load a block of weights.
    load_cycles: usize,
}

impl Amp {
    /// The unit for these types, if it takes them. The chip has no `bf16`, which is costed as `f32`.
    pub fn new(chip: Chip, inputs: DataType, partials: DataType, wide_loads: bool) -> Option<Self> {
        let units = chip.amp_units();
        let (depth, columns, row_cycles, run_cycles, zeroing_cycles) = match (inputs, partials) {
            (_, DataType::F16) if chip.multiplies_quarters() && is_quarter(inputs) => (32, units, 24, 139, 0),
            (DataType::F16, DataType::F16) => (16, units, 24, 139, 0),
            (DataType::F16, _) => (16, 8, 24, 139, 0),
            (DataType::BF16 | DataType::F32, _) => (8, units, 48, 157, 3 * units),
            _ => return None,
        };
        let load_cycles = 32 * columns / if wide_loads { 2 * VECTOR_BYTES } else { VECTOR_BYTES };
        let load_cycles = load_cycles + if is_quarter(inputs) { QUARTER_BLOCK_CYCLES } else { 0 };
        Some(Self { depth, columns, row_cycles, run_cycles, zeroing_cycles, load_cycles })
    }

    /// Streaming `rows` rows, in contiguous runs of `run`, past `depth_blocks` by `column_blocks` blocks.
    pub fn cycles(&self, rows: usize, run: usize, depth_blocks: usize, column_blocks: usize) -> u64 {
        let worker_rows = rows.div_ceil(WORKERS);
        let block = self.row_cycles * worker_rows + self.run_cycles * worker_rows.div_ceil(run) + self.load_cycles;
        (115 + column_blocks * (depth_blocks * block + self.zeroing_cycles * worker_rows)) as u64
    }
}

/// The supervisor's part in a product on the vector unit.
const PRODUCT_LAUNCH_CYCLES: usize = 111;

/// Each worker's set-up for a product on the vector unit.
const PRODUCT_SETUP_CYCLES: usize = 51;

/// `count` dot products of `length` floats on the vector unit.
pub(super) fn dot_products(data_type: DataType, count: usize, length: usize) -> u64 {
    let product = if data_type == DataType::F16 { 6 + length.div_ceil(4) } else { 4 + length };
    shared_loop(PRODUCT_LAUNCH_CYCLES, PRODUCT_SETUP_CYCLES, count, 7 + product)
}

/// Adding `terms` elementwise products to each of `outputs` sums.
pub(super) fn multiply_adds(data_type: DataType, outputs: usize, terms: usize) -> u64 {
    let (cycles, elements) = inner_loop(Function::Mul, data_type);
    shared_loop(PRODUCT_LAUNCH_CYCLES, PRODUCT_SETUP_CYCLES, outputs.div_ceil(elements), cycles * terms)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addition_takes_what_poplibs_estimates() {
        assert_eq!([10, 1024].map(|elements| map(&[Function::Add], DataType::F32, 2, elements)), [203, 1733]);
    }

    #[test]
    fn long_runs_approach_each_chips_published_peak() {
        for (chip, inputs, partials, teraflops) in [
            (Chip::Gc2, DataType::F32, DataType::F32, 31.1),
            (Chip::Gc2, DataType::F16, DataType::F32, 124.5),
            (Chip::Gc200, DataType::F32, DataType::F32, 62.5),
            (Chip::Gc200, DataType::F16, DataType::F16, 250.0),
            (Chip::C600, DataType::F16, DataType::F16, 280.0),
            (Chip::C600, DataType::F8E4M3FNUZ, DataType::F16, 560.0),
        ] {
            let (amp, rows, blocks) = (Amp::new(chip, inputs, partials, false).unwrap(), 600_000, 1000);
            let flops = 2 * rows * blocks * amp.depth * amp.columns * chip.tiles();
            let rate = flops as f64 / amp.cycles(rows, rows, blocks, 1) as f64 * chip.gigahertz() / 1e3;
            assert!((rate / teraflops - 1.0).abs() < 0.01, "{chip} {inputs}: {rate}");
        }
    }
}
