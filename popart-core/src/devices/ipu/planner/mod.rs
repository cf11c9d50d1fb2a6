//! Chooses how a matrix product or convolution is split across tiles and in time.
//!
//! The search minimises estimated cycles among the plans whose temporary bytes per tile stay within a proportion of a
//! tile's memory. Its estimates only rank plans: what a profile reports is counted from the chosen plan's schedule.

mod estimate;
mod plan;
mod product;

use std::sync::Arc;

use popart_kernels::DataType;

pub(super) use plan::{Method, Plan, fan_ins};
pub(super) use product::{ConvPass, Product, Role, Side};

use super::costs::Amp;
use super::layout::{splits, vector};
use super::options::ProductOptions;
use crate::tiles::machine::chip::Chip;
use estimate::{Candidate, Choice};

/// The best plan for a product that has no empty axis, on `tiles` tiles.
pub(super) fn plan(product: &Arc<Product>, chip: Chip, tiles: usize, options: &ProductOptions) -> Plan {
    let partials = match product.data_type {
        DataType::F16 => options.partials,
        DataType::BF16 => DataType::F32,
        other => other,
    };
    let limit = (options.memory_proportion * chip.tile_bytes() as f64) as usize;
    let mut search = Search { product, partials, tiles, limit, best: None };

    if let Some(amp) = Amp::new(chip, product.data_type, partials, options.wide_loads) {
        let (row_taps, depth_taps) = (product.span(Role::Row).taps > 1, product.span(Role::Depth).taps > 1);
        if !row_taps {
            search.explore(Method::Amp { amp, unfolds: false }, Side::Right);
        }
        if row_taps || depth_taps {
            search.explore(Method::Amp { amp, unfolds: true }, Side::Right);
        }
        search.explore(Method::Amp { amp, unfolds: row_taps || depth_taps }, Side::Left);
        search.explore(Method::Dot, Side::Right);
    }
    search.explore(Method::MultiplyAdd, Side::Right);

    let (rank, plan) = search.best.expect("one tile can do all of any product");
    if rank.excess > 0 && limit > 0 {
        log::warn!(
            target: "popart::devicex",
            "no plan for a product of {:?} and {:?} stays within availableMemoryProportion {}; the limit is raised",
            product.shape(Side::Left), product.shape(Side::Right), options.memory_proportion
        );
    }
    plan
}

/// Less is better.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Rank {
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
    best: Option<(Rank, Plan)>,
}

impl Search<'_> {
    /// Tries every split of groups, depth and the streamed role. The held role gets the tiles that remain.
    fn explore(&mut self, method: Method, held: Side) {
        let grains = match method {
            Method::Amp { amp, unfolds: false } => [amp.depth, amp.columns],
            Method::Amp { amp, unfolds: true } => [1, if held == Side::Right { amp.columns } else { 1 }],
            Method::Dot => [vector(self.product.data_type), 1],
            Method::MultiplyAdd => [1, 1],
        };
        let roles = [(Role::Group, 1), (Role::Depth, grains[0]), (held.lacks(), 1), (held.other().lacks(), grains[1])];
        let [groups, depths, streams, widths] = roles.map(|(role, grain)| self.choices(role, grain));
        let (product, partials, tiles) = (self.product, self.partials, self.tiles);
        for group in &groups {
            for depth in within(&depths, tiles / group.split.parts) {
                let left = tiles / (group.split.parts * depth.split.parts);
                for stream in within(&streams, left) {
                    let widths = within(&widths, left / stream.split.parts);
                    let finest = &widths[widths.len() - 1];
                    let paired = widths.iter().rfind(|width| width.fills_pairs && !finest.fills_pairs);
                    for width in [finest].into_iter().chain(paired) {
                        let candidate = Candidate { product, partials, method, held, group, depth, stream, width };
                        self.serialise(&candidate, grains);
                    }
                }
            }
        }
    }

    fn choices(&self, role: Role, grain: usize) -> Vec<Choice> {
        let span = self.product.span(role);
        let splits = splits(&span.axes, if span.inner == 1 { grain } else { 1 }, self.tiles);
        let choices = splits.into_iter().map(|split| Choice {
            size: split.volume * span.inner,
            shares: Side::ALL.map(|side| self.product.share(side, role, &split.cuts)),
            fills_pairs: split.cuts.iter().any(|cut| cut.tile_stride == 1 && cut.parts.is_multiple_of(2)),
            split,
        });
        choices.collect()
    }

    /// Tries a split across tiles with ever more passes, for as long as that could give a better plan.
    fn serialise(&mut self, candidate: &Candidate<'_>, [depth_grain, width_grain]: [usize; 2]) {
        for width_passes in pass_counts(candidate.width.size.div_ceil(width_grain)) {
            for depth_passes in pass_counts(candidate.depth.size.div_ceil(depth_grain)) {
                let (pass, cycles, bytes) = candidate.estimate(depth_passes, width_passes);
                let rank = Rank { excess: self.excess(bytes), cycles, bytes };
                if self.best.as_ref().is_none_or(|(best, _)| rank < *best) {
                    self.best = Some((rank, candidate.plan(depth_passes, width_passes, pass)));
                }
                // More passes only ever add cycles.
                if self.best.as_ref().is_some_and(|(best, _)| best.excess == 0 && best.cycles <= cycles) {
                    if depth_passes == 1 {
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
    &choices[..choices.partition_point(|choice| choice.split.parts <= tiles)]
}

/// The numbers of passes worth trying over `units` units: every small one, and then steps of a half.
fn pass_counts(units: usize) -> impl Iterator<Item = usize> {
    const MOST: usize = 256;
    let next = |&passes: &usize| Some(if passes < 6 { passes + 1 } else { passes + passes / 2 });
    std::iter::successors(Some(1), next).take_while(move |&passes| passes <= units.min(MOST))
}
