//! What one candidate plan would take.

use std::sync::Arc;

use popart_kernels::DataType;
use popart_kernels::function::{Function, Reduction};

use super::plan::{Iteration, Method, ProductPlan, fan_ins};
use super::product::{Product, Role, Side};
use crate::devices::ipu::costs::{self, SLIC_CHANNELS, SLIC_TAPS, Windows};
use crate::devices::ipu::partition::Partition;
use crate::tiles::machine::chip::{EXCHANGE_BYTES_PER_CYCLE, SYNC_CYCLES, exchange_latency};
use crate::tiles::machine::grid::Splits;

/// A partition of one role, with what it means for a tile.
#[derive(Debug)]
pub(super) struct Choice {
    pub partition: Partition,
    /// The most elements that a tile has of the role, not counting taps.
    pub size: usize,
    /// The factor that it contributes to a tile's block of each tensor, by [`Side`].
    pub shares: [usize; 3],
    /// Whether the two tiles of a pair differ only in this role, if it is the innermost.
    pub fills_pairs: bool,
}

/// A partition across tiles.
pub(super) struct Candidate<'a> {
    pub product: &'a Arc<Product>,
    pub partials: DataType,
    pub method: Method,
    pub stationary: Side,
    pub padded: [bool; 3],
    pub group: &'a Choice,
    pub depth: &'a Choice,
    /// The role that only the streamed operand and the result have.
    pub stream: &'a Choice,
    /// The role that only the stationary operand and the result have.
    pub width: &'a Choice,
}

impl Candidate<'_> {
    /// One iteration, the cycles of them all, and the temporary bytes of the fullest tile.
    pub fn estimate(&self, serial_depth: usize, serial_width: usize) -> (Iteration, u64, usize) {
        let (size, partial_size) = (self.product.data_type.size(), self.partials.size());
        let iterations = serial_depth * serial_width;
        let (streamed, stationary) = (self.block(self.stationary.other()) * size, self.block(self.stationary) * size);
        let (mut multiply_cycles, unfolded) = self.multiply(serial_depth, serial_width);
        // A vertex wants each operand in one piece, so a tile copies its own share in among what it receives.
        let copies = [self.width, self.stream].map(|choice| choice.partition.parts);
        if iterations > 1 || copies != [1, 1] {
            let own = |bytes: usize, copies: usize| if copies > 1 || iterations > 1 { bytes / copies } else { 0 };
            multiply_cycles += costs::copy((own(streamed, copies[0]) + own(stationary, copies[1])) / iterations);
        }
        let partials = self.block(Side::Result).div_ceil(serial_width);
        let (reduce_cycles, reduce_bytes) = self.reduce(partials);
        let sums = partials.div_ceil(self.depth.partition.parts);
        let finish_cycles = self.finish(sums, serial_depth, serial_width);

        // Two tiles on one bus receive the same data at twice the rate.
        let exchanged = stationary + if self.width.fills_pairs { streamed / 2 } else { streamed };
        let syncs = if finish_cycles > 0 { 2 } else { 1 } * SYNC_CYCLES + exchange_latency(self.tiles());
        let padding = [(self.stationary.other(), streamed / copies[0]), (self.stationary, stationary / copies[1])]
            .map(|(side, bytes)| if self.padded[side as usize] { bytes } else { 0 });
        let padding_cycles: u64 = padding.iter().filter(|&&it| it > 0).map(|&it| costs::rearrange(it, size)).sum();
        let cycles = padding_cycles
            + (exchanged / EXCHANGE_BYTES_PER_CYCLE) as u64
            + iterations as u64 * (syncs + multiply_cycles + reduce_cycles + finish_cycles);

        // The multiplication and the reduction never hold their temporaries at once. Running sums outlive both.
        let multiplying = streamed / serial_depth + stationary / iterations + unfolded * size + partials * partial_size;
        let reducing = reduce_bytes + if serial_width > 1 { streamed / serial_depth } else { 0 };
        let running = if serial_depth > 1 { sums * serial_width * partial_size } else { 0 };
        let bytes = (multiplying + padding[0] + padding[1]).max(reducing) + running;
        (Iteration { multiply_cycles, unfolded, partials, finish_cycles }, cycles, bytes)
    }

    fn tiles(&self) -> usize {
        self.group.partition.parts
            * self.depth.partition.parts
            * self.stream.partition.parts
            * self.width.partition.parts
    }

    /// The elements of a tile's block of a tensor.
    fn block(&self, side: Side) -> usize {
        let side = side as usize;
        self.group.shares[side] * self.depth.shares[side] * self.stream.shares[side] * self.width.shares[side]
    }

    /// The cycles of one iteration's vertex, and the elements that it unfolds.
    fn multiply(&self, serial_depth: usize, serial_width: usize) -> (u64, usize) {
        let (product, groups) = (self.product, self.group.size);
        let (depth, taps) = (self.depth.size.div_ceil(serial_depth), product.span(Role::Depth).taps);
        let stream = self.stream.size * product.span(self.stationary.lacks()).taps;
        let width = self.width.size.div_ceil(serial_width) * product.span(self.stationary.other().lacks()).taps;
        match self.method {
            Method::Amp { amp, im2col: false } => {
                // A window's taps break the rows wherever the innermost axis starts again.
                let innermost = self.stream.partition.splits.last().filter(|_| taps > 1);
                let run = innermost.map_or(stream, |split| split.largest());
                (amp.cycles(stream, run, depth.div_ceil(amp.depth) * taps, groups * width.div_ceil(amp.columns)), 0)
            }
            Method::Amp { amp, im2col: true } => {
                let unfolded = groups * depth * taps * if self.stationary == Side::Left { width } else { stream };
                let blocks = [(depth * taps).div_ceil(amp.depth), groups * width.div_ceil(amp.columns)];
                (self.unfolding(unfolded) + amp.cycles(stream, stream, blocks[0], blocks[1]), unfolded)
            }
            Method::Slic(amp) => {
                let sweep = product.sweep.expect("only a convolution is slim");
                let blocks = match depth.max(width) {
                    channels @ ..SLIC_CHANNELS => groups.div_ceil(SLIC_CHANNELS / channels),
                    _ => groups * depth.div_ceil(SLIC_CHANNELS) * width.div_ceil(SLIC_CHANNELS),
                };
                let windows = Windows {
                    channels: blocks,
                    positions: self.stream.shares[Side::Result as usize],
                    row: self.stream.partition.splits.last().map_or(1, |split| split.largest()) * sweep.results,
                    taps: taps / sweep.taps * sweep.taps.div_ceil(SLIC_TAPS),
                };
                // The vertex can't pad or dilate, so it is given a copy of its input with the zeros.
                let input = self.block(Side::Left).div_ceil(serial_depth) * (windows.positions / stream).max(1);
                (costs::copy(input * product.data_type.size()) + windows.slic(amp, sweep.stride), input)
            }
            // Taps on the rows shift an operand off its vectors, so it is unfolded.
            Method::Hmac => {
                let unfolded = if product.span(Role::Row).taps > 1 { groups * stream * depth } else { 0 };
                let products = costs::dot_products(product.data_type, groups * stream * width * taps, depth);
                (self.unfolding(unfolded) + products, unfolded)
            }
            Method::Vmac if let Some(sweep) = product.sweep.filter(|_| product.is_depthwise_update()) => {
                let windows = Windows { channels: groups, positions: depth, row: sweep.positions, taps: stream };
                (windows.vertical_sums(), 0)
            }
            Method::Vmac => (costs::multiply_adds(self.partials, groups * stream * width, depth * taps), 0),
        }
    }

    /// The cycles of im2col, which moves the channels of one tap at a time.
    fn unfolding(&self, elements: usize) -> u64 {
        let channels = if self.product.span(Role::Row).taps > 1 { Role::Row } else { Role::Depth };
        let size = self.product.data_type.size();
        if elements == 0 { 0 } else { costs::rearrange(elements * size, self.product.size(channels) * size) }
    }

    /// The cycles and the temporary bytes of summing partials across tiles, when each tile has `count` of them.
    fn reduce(&self, mut count: usize) -> (u64, usize) {
        let (mut cycles, mut bytes) = (0, 0);
        for fan_in in fan_ins(self.depth.partition.parts) {
            let sums = count.div_ceil(fan_in);
            let received = sums * (fan_in - 1) * self.partials.size();
            cycles += SYNC_CYCLES + exchange_latency(self.tiles()) + (received / EXCHANGE_BYTES_PER_CYCLE) as u64;
            cycles += costs::combine(Reduction::Sum, self.partials, sums, fan_in);
            bytes = bytes.max(received + (count + sums) * self.partials.size());
            count = sums;
        }
        (cycles, bytes)
    }

    fn finish(&self, sums: usize, serial_depth: usize, serial_width: usize) -> u64 {
        let (data_type, mut cycles) = (self.product.result_type(), 0);
        if serial_depth > 1 {
            cycles += costs::map(&[Function::Add], self.partials, 2, sums);
        }
        // A reduction casts as it writes.
        if data_type != self.partials && (serial_depth > 1 || self.depth.partition.parts == 1) {
            cycles += costs::map(&[Function::Cast(data_type)], self.partials, 1, sums) / serial_depth as u64;
        }
        // A weight update's sums come out in another order than the weights have.
        if self.product.transposed[0] || self.padded[Side::Result as usize] {
            // Dropping the padding alone moves the longest pieces that every row is aligned to.
            let width = self.product.size(self.stationary.other().lacks());
            let piece = if self.product.transposed[0] { 1 } else { 1 << width.trailing_zeros() };
            cycles += costs::rearrange(sums * data_type.size(), piece * data_type.size()) / serial_depth as u64;
        } else if serial_width > 1 {
            cycles += costs::copy(sums * data_type.size());
        }
        cycles
    }

    /// The plan. Tiles are numbered so that neighbours want the same part of the streamed operand.
    pub fn plan(&self, serial_depth: usize, serial_width: usize, iteration: Iteration) -> ProductPlan {
        let (mut splits, mut tile_stride): ([Splits; 4], _) = (Default::default(), 1);
        for (role, choice) in [
            (self.stationary.other().lacks(), self.width),
            (self.stationary.lacks(), self.stream),
            (Role::Depth, self.depth),
            (Role::Group, self.group),
        ] {
            splits[role as usize] = choice.partition.splits(tile_stride).collect();
            tile_stride *= choice.partition.parts;
        }
        let Self { method, partials, stationary, padded, .. } = *self;
        let product = self.product.clone();
        ProductPlan { product, method, partials, stationary, splits, serial_depth, serial_width, padded, iteration }
    }
}
