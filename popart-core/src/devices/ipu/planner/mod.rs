//! Chooses how a matrix product or convolution is partitioned across tiles and split serially, after PopLibs'
//! convolution planner.
//!
//! It enumerates vertex methods and partitions, and minimises estimated cycles among the plans whose temporary bytes
//! per tile stay within `availableMemoryProportion`. Its estimates only rank plans: what a profile reports is counted
//! from the chosen plan's schedule.

mod estimate;
mod plan;
mod product;

use std::sync::Arc;

use popart_kernels::DataType;

pub(super) use plan::{Method, ProductPlan, fan_ins};
pub(super) use product::{ConvPass, Product, Role, Side};

use super::costs::{Amp, is_quarter};
use super::options::ProductOptions;
use super::partition::{partitions, vector};
use crate::tiles::machine::chip::Chip;
use estimate::{Candidate, Choice};

/// The best plan for a product that has no empty axis, on `tiles` tiles.
pub(super) fn plan(product: &Arc<Product>, chip: Chip, tiles: usize, options: &ProductOptions) -> ProductPlan {
    let partials = match product.data_type {
        DataType::F16 => options.partials,
        DataType::BF16 => DataType::F32,
        quarter if is_quarter(quarter) => DataType::F16,
        other => other,
    };
    let limit = (options.memory_proportion * chip.tile_bytes() as f64) as usize;
    let mut search = Search { product, partials, tiles, limit, best: None };

    let amp = Amp::new(chip, product.data_type, partials, options.wide_loads);
    if let Some(amp) = amp {
        let (row_taps, depth_taps) = (product.span(Role::Row).taps > 1, product.span(Role::Depth).taps > 1);
        // Taps on the rows, as in a weight update, can be streamed only after im2col.
        if !row_taps {
            search.explore(Method::Amp { amp, im2col: false }, Side::Right);
        }
        if row_taps || depth_taps {
            search.explore(Method::Amp { amp, im2col: true }, Side::Right);
        }
        search.explore(Method::Amp { amp, im2col: row_taps || depth_taps }, Side::Left);
    }
    // The vector unit takes no 8-bit floats.
    if amp.is_none() || !is_quarter(product.data_type) {
        if amp.is_some() {
            search.explore(Method::Hmac, Side::Right);
        }
        search.explore(Method::Vmac, Side::Right);
    }

    let (cost, plan) = search.best.expect("one tile can do all of any product");
    if cost.excess > 0 && limit > 0 {
        log::warn!(
            target: "popart::devicex",
            "no plan for a product of {:?} and {:?} stays within availableMemoryProportion {}; the limit is raised",
            product.shape(Side::Left), product.shape(Side::Right), options.memory_proportion
        );
    }
    plan
}

/// A plan's cost, compared field by field. Less is better.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Cost {
    /// How often the memory limit must be doubled for the plan to meet it, or with a limit of zero, the bytes.
    excess: usize,
    cycles: u64,
    bytes: usize,
}

struct Search<'a> {
    product: &'a Arc<Product>,
    partials: DataType,
    tiles: usize,
    limit: usize,
    best: Option<(Cost, ProductPlan)>,
}

impl Search<'_> {
    /// Tries every partition of groups, depth and the streamed role. The stationary role gets the tiles that remain.
    fn explore(&mut self, method: Method, stationary: Side) {
        let grains = match method {
            Method::Amp { amp, im2col: false } => [amp.depth, amp.columns],
            Method::Amp { amp, im2col: true } => [1, if stationary == Side::Right { amp.columns } else { 1 }],
            Method::Hmac => [vector(self.product.data_type), 1],
            Method::Vmac => [1, 1],
        };
        let (groups, depths) = (self.choices(Role::Group, 1), self.choices(Role::Depth, grains[0]));
        let streams = self.choices(stationary.lacks(), 1);
        let widths = self.choices(stationary.other().lacks(), grains[1]);
        let (product, partials, tiles) = (self.product, self.partials, self.tiles);
        for group in &groups {
            for depth in within(&depths, tiles / group.partition.parts) {
                let left = tiles / (group.partition.parts * depth.partition.parts);
                for stream in within(&streams, left) {
                    let widths = within(&widths, left / stream.partition.parts);
                    let finest = &widths[widths.len() - 1];
                    // A coarser partition can still win if it lets paired tiles share their exchange bus.
                    let paired = widths.iter().rfind(|width| width.fills_pairs && !finest.fills_pairs);
                    for width in [finest].into_iter().chain(paired) {
                        let candidate =
                            Candidate { product, partials, method, stationary, group, depth, stream, width };
                        self.serialise(&candidate, grains);
                    }
                }
            }
        }
    }

    fn choices(&self, role: Role, grain: usize) -> Vec<Choice> {
        let span = self.product.span(role);
        let partitions = partitions(&span.axes, if span.inner == 1 { grain } else { 1 }, self.tiles);
        let choices = partitions.into_iter().map(|partition| Choice {
            size: partition.volume * span.inner,
            shares: Side::ALL.map(|side| self.product.share(side, role, &partition.splits)),
            fills_pairs: partition.splits.iter().any(|split| split.tile_stride == 1 && split.parts.is_multiple_of(2)),
            partition,
        });
        choices.collect()
    }

    /// Tries a partition across tiles with ever larger serial splits, for as long as that could give a better plan.
    fn serialise(&mut self, candidate: &Candidate<'_>, [depth_grain, width_grain]: [usize; 2]) {
        for serial_width in serial_splits(candidate.width.size.div_ceil(width_grain)) {
            for serial_depth in serial_splits(candidate.depth.size.div_ceil(depth_grain)) {
                let (iteration, cycles, bytes) = candidate.estimate(serial_depth, serial_width);
                let cost = Cost { excess: self.excess(bytes), cycles, bytes };
                if self.best.as_ref().is_none_or(|(best, _)| cost < *best) {
                    self.best = Some((cost, candidate.plan(serial_depth, serial_width, iteration)));
                }
                // More iterations only ever add cycles.
                if self.best.as_ref().is_some_and(|(best, _)| best.excess == 0 && best.cycles <= cycles) {
                    if serial_depth == 1 {
                        return;
                    }
                    break;
                }
            }
        }
    }

    fn excess(&self, bytes: usize) -> usize {
        if self.limit == 0 { bytes } else { bytes.div_ceil(self.limit).next_power_of_two().ilog2() as usize }
    }
}

/// The choices that need at most `tiles` tiles.
fn within(choices: &[Choice], tiles: usize) -> &[Choice] {
    &choices[..choices.partition_point(|choice| choice.partition.parts <= tiles)]
}

/// The serial splits worth trying over `units` units: each up to 6, and then growing by half.
fn serial_splits(units: usize) -> impl Iterator<Item = usize> {
    const MAX_SERIAL_SPLIT: usize = 256;
    let next = |&iterations: &usize| Some(if iterations < 6 { iterations + 1 } else { iterations + iterations / 2 });
    std::iter::successors(Some(1), next).take_while(move |&iterations| iterations <= units.min(MAX_SERIAL_SPLIT))
}
