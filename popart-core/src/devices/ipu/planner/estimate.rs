//! What one candidate plan would take.

use std::sync::Arc;

use popart_kernels::DataType;
use popart_kernels::function::{Function, Reduction};

use super::plan::{Method, Pass, Plan, fan_ins};
use super::product::{Product, Role, Side};
use crate::devices::ipu::costs;
use crate::devices::ipu::layout::Split;
use crate::tiles::machine::chip::{EXCHANGE_BYTES_PER_CYCLE, EXCHANGE_LATENCY_CYCLES, SYNC_CYCLES};
use crate::tiles::machine::grid::Cuts;

/// A split of one role, with what it means for a tile.
#[derive(Debug)]
pub(super) struct Choice {
    pub split: Split,
    /// The most elements that a tile has of the role, not counting taps.
    pub size: usize,
    /// The factor that it contributes to a tile's block of each tensor, by [`Side`].
    pub shares: [usize; 3],
    /// Whether the two tiles of a pair differ only in this role, if it is the innermost.
    pub fills_pairs: bool,
}

/// A split across tiles.
pub(super) struct Candidate<'a> {
    pub product: &'a Arc<Product>,
    pub partials: DataType,
    pub method: Method,
    pub held: Side,
    pub group: &'a Choice,
    pub depth: &'a Choice,
    /// The role that only the streamed operand and the result have.
    pub stream: &'a Choice,
    /// The role that only the held operand and the result have.
    pub width: &'a Choice,
}

impl Candidate<'_> {
    /// One pass, the cycles of them all, and the temporary bytes of the fullest tile.
    pub fn estimate(&self, depth_passes: usize, width_passes: usize) -> (Pass, u64, usize) {
        let (size, partial_size) = (self.product.data_type.size(), self.partials.size());
        let passes = depth_passes * width_passes;
        let (streamed, held) = (self.block(self.held.other()) * size, self.block(self.held) * size);
        let (mut multiply_cycles, unfolded) = self.multiply(depth_passes, width_passes);
        if passes > 1 {
            multiply_cycles += costs::copy(held / passes / self.stream.split.parts);
        }
        let partials = self.block(Side::Result).div_ceil(width_passes);
        let (reduce_cycles, reduce_bytes) = self.reduce(partials);
        let sums = partials.div_ceil(self.depth.split.parts);
        let finish_cycles = self.finish(sums, depth_passes, width_passes);

        let exchanged = held + if self.width.fills_pairs { streamed / 2 } else { streamed };
        let syncs = if finish_cycles > 0 { 2 } else { 1 } * SYNC_CYCLES + EXCHANGE_LATENCY_CYCLES;
        let cycles = (exchanged / EXCHANGE_BYTES_PER_CYCLE) as u64
            + passes as u64 * (syncs + multiply_cycles + reduce_cycles + finish_cycles);

        let multiplying = streamed / depth_passes + held / passes + unfolded * size + partials * partial_size;
        let reducing = reduce_bytes + if width_passes > 1 { streamed / depth_passes } else { 0 };
        let running = if depth_passes > 1 { sums * width_passes * partial_size } else { 0 };
        (Pass { multiply_cycles, unfolded, partials, finish_cycles }, cycles, multiplying.max(reducing) + running)
    }

    /// The elements of a tile's block of a tensor.
    fn block(&self, side: Side) -> usize {
        let side = side as usize;
        self.group.shares[side] * self.depth.shares[side] * self.stream.shares[side] * self.width.shares[side]
    }

    /// The cycles of one pass's vertex, and the elements that it unfolds.
    fn multiply(&self, depth_passes: usize, width_passes: usize) -> (u64, usize) {
        let (product, groups) = (self.product, self.group.size);
        let (depth, taps) = (self.depth.size.div_ceil(depth_passes), product.span(Role::Depth).taps);
        let stream = self.stream.size * product.span(self.held.lacks()).taps;
        let width = self.width.size.div_ceil(width_passes) * product.span(self.held.other().lacks()).taps;
        match self.method {
            Method::Amp { amp, unfolds: false } => {
                // A window's taps break the rows wherever the innermost axis starts again.
                let innermost = self.stream.split.cuts.last().filter(|_| taps > 1);
                let run = innermost.map_or(stream, |cut| cut.largest());
                (amp.cycles(stream, run, depth.div_ceil(amp.depth) * taps, groups * width.div_ceil(amp.columns)), 0)
            }
            Method::Amp { amp, unfolds: true } => {
                let unfolded = groups * depth * taps * if self.held == Side::Left { width } else { stream };
                let blocks = [(depth * taps).div_ceil(amp.depth), groups * width.div_ceil(amp.columns)];
                let unfolding = costs::copy(unfolded * product.data_type.size());
                (unfolding + amp.cycles(stream, stream, blocks[0], blocks[1]), unfolded)
            }
            Method::Dot => (costs::dot_products(product.data_type, groups * stream * width * taps, depth), 0),
            Method::MultiplyAdd => (costs::multiply_adds(self.partials, groups * stream * width, depth * taps), 0),
        }
    }

    /// The cycles and the temporary bytes of summing partials across tiles, when each tile has `held` of them.
    fn reduce(&self, mut held: usize) -> (u64, usize) {
        let (mut cycles, mut bytes) = (0, 0);
        for fan_in in fan_ins(self.depth.split.parts) {
            let sums = held.div_ceil(fan_in);
            let received = sums * (fan_in - 1) * self.partials.size();
            cycles += SYNC_CYCLES + EXCHANGE_LATENCY_CYCLES + (received / EXCHANGE_BYTES_PER_CYCLE) as u64;
            cycles += costs::combine(Reduction::Sum, self.partials, sums, fan_in);
            bytes = bytes.max(received + (held + sums) * self.partials.size());
            held = sums;
        }
        (cycles, bytes)
    }

    fn finish(&self, sums: usize, depth_passes: usize, width_passes: usize) -> u64 {
        let (data_type, mut cycles) = (self.product.data_type, 0);
        if depth_passes > 1 {
            cycles += costs::map(&[Function::Add], self.partials, 2, sums);
        }
        // A reduction casts as it writes.
        if data_type != self.partials && (depth_passes > 1 || self.depth.split.parts == 1) {
            cycles += costs::map(&[Function::Cast(data_type)], self.partials, 1, sums) / depth_passes as u64;
        }
        if width_passes > 1 {
            cycles += costs::copy(sums * data_type.size());
        }
        cycles
    }

    /// The plan. Tiles are numbered so that neighbours want the same part of the streamed operand.
    pub fn plan(&self, depth_passes: usize, width_passes: usize, pass: Pass) -> Plan {
        let (mut cuts, mut tile_stride): ([Cuts; 4], _) = (Default::default(), 1);
        for (role, choice) in [
            (self.held.other().lacks(), self.width),
            (self.held.lacks(), self.stream),
            (Role::Depth, self.depth),
            (Role::Group, self.group),
        ] {
            cuts[role as usize] = choice.split.cuts(tile_stride).collect();
            tile_stride *= choice.split.parts;
        }
        let Self { method, partials, held, .. } = *self;
        Plan { product: self.product.clone(), method, partials, held, cuts, depth_passes, width_passes, pass }
    }
}
