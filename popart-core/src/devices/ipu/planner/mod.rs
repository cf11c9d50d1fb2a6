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

use super::costs::{Amp, SLIC_CHANNELS, is_quarter};
use super::memo::Memo;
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
    static KNOWN: Memo<(Search, bool), (Cost, ProductPlan)> = Memo::new(1024);
    let search = Search { product: product.clone(), chip, partials, tiles, limit };
    let (cost, plan) = KNOWN.get((search, options.wide_loads), |(search, wide_loads)| search.run(*wide_loads));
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

/// The best plan so far.
type Best = Option<(Cost, ProductPlan)>;

#[derive(PartialEq, Eq, Hash)]
struct Search {
    product: Arc<Product>,
    chip: Chip,
    partials: DataType,
    tiles: usize,
    limit: usize,
}

impl Search {
    /// Tries each vertex that takes the product.
    fn run(&self, wide_loads: bool) -> (Cost, ProductPlan) {
        let (product, mut best) = (&self.product, None);
        let mut explore = |method, stationary| self.explore(method, stationary, &mut best);
        if let Some(amp) = Amp::new(self.chip, product.data_type, self.partials, wide_loads) {
            let (row_taps, depth_taps) = (product.span(Role::Row).taps > 1, product.span(Role::Depth).taps > 1);
            // Taps on the rows, as in a weight update, can be streamed only after im2col.
            if !row_taps {
                explore(Method::Amp { amp, im2col: false }, Side::Right);
            }
            if row_taps || depth_taps {
                explore(Method::Amp { amp, im2col: true }, Side::Right);
            }
            explore(Method::Amp { amp, im2col: row_taps || depth_taps }, Side::Left);
            let is_slim = product.size(Role::Depth) <= SLIC_CHANNELS && product.sweep.is_some_and(|it| it.stride <= 2);
            if depth_taps && is_slim && product.data_type == DataType::F16 {
                explore(Method::Slic(amp), Side::Right);
            }
            // The vector unit takes no 8-bit floats.
            if !is_quarter(product.data_type) {
                explore(Method::Hmac, Side::Right);
                let is_outer_product = product.size(Role::Depth) == 1 && !depth_taps;
                if is_outer_product || product.is_depthwise_update() {
                    explore(Method::Vmac, Side::Right);
                }
            }
        } else {
            explore(Method::Vmac, Side::Right);
        }
        best.expect("one tile can do all of any product")
    }

    /// Tries every partition of groups, depth and the streamed role. The stationary role gets the tiles that remain.
    fn explore(&self, method: Method, stationary: Side, best: &mut Best) {
        let (product, partials, tiles) = (&self.product, self.partials, self.tiles);
        let (group_grain, grains) = match method {
            Method::Amp { amp, im2col: false } => (1, [amp.depth, amp.columns]),
            Method::Amp { amp, im2col: true } => (1, [1, if stationary == Side::Right { amp.columns } else { 1 }]),
            Method::Slic(_) => (SLIC_CHANNELS / product.size(Role::Depth), [SLIC_CHANNELS; 2]),
            Method::Hmac => (1, [vector(product.data_type), 1]),
            Method::Vmac => (if product.is_depthwise_update() { vector(product.data_type) } else { 1 }, [1, 1]),
        };
        // What the depth or the width lacks of whole grains is padded, in both tensors that have it.
        let roles = [Role::Depth, stationary.other().lacks()];
        let pads = |side: Side| {
            let is_ragged = |(&role, grain)| role != side.lacks() && !product.size(role).is_multiple_of(grain);
            roles.iter().zip(grains).any(is_ragged)
        };
        // A SLIC takes any few channels, and pads only its weights, to whole blocks of taps.
        let padded = if matches!(method, Method::Slic(_)) { [false, true, false] } else { Side::ALL.map(pads) };
        let (groups, depths) = (self.choices(Role::Group, group_grain), self.choices(Role::Depth, grains[0]));
        let streams = self.choices(stationary.lacks(), 1);
        let widths = self.choices(stationary.other().lacks(), grains[1]);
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
                            Candidate { product, partials, method, stationary, padded, group, depth, stream, width };
                        self.serialise(&candidate, grains, best);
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
    fn serialise(&self, candidate: &Candidate<'_>, [depth_grain, width_grain]: [usize; 2], best: &mut Best) {
        for serial_width in serial_splits(candidate.width.size.div_ceil(width_grain)) {
            for serial_depth in serial_splits(candidate.depth.size.div_ceil(depth_grain)) {
                let (iteration, cycles, bytes) = candidate.estimate(serial_depth, serial_width);
                let cost = Cost { excess: self.excess(bytes), cycles, bytes };
                if best.as_ref().is_none_or(|(best, _)| cost < *best) {
                    *best = Some((cost, candidate.plan(serial_depth, serial_width, iteration)));
                }
                // More iterations only ever add cycles.
                if best.as_ref().is_some_and(|(best, _)| best.excess == 0 && best.cycles <= cycles) {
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
