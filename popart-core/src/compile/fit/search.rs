//! The search, in which each trial compiles a plan and corrects the model that the next is chosen by.

use std::collections::{BTreeMap, BTreeSet};

use super::demand;
use super::layout::{Layout, Workload};
use super::plan::{Plan, Products, label};
use crate::profile::Profile;
use crate::training::UPDATE;
use crate::types::Result;

/// The memory proportion that products have unless they are given one, in percent.
const DEFAULT_PROPORTION: u8 = 60;
/// The proportions with which placements are tried. The less room products have, the less else has to give way.
const PROPORTIONS: [u8; 3] = [15, 30, DEFAULT_PROPORTION];
/// The one for when none of those fits.
const LEAST_PROPORTION: u8 = 5;
/// The most placements that are tried with one proportion.
const PLACEMENTS: usize = 5;
/// More room seldom makes products faster by a larger factor, so a placement that is slower still isn't tried.
const MOST_GAIN: f64 = 1.25;
/// The most trials that then give each product the room which is left.
const WIDENINGS: usize = 3;
/// What a proportion is a multiple of.
const PROPORTION_STEP: i64 = 5;

pub(super) struct Trial {
    pub plan: Plan,
    pub profile: Profile,
    /// Less is better: the bytes that the fullest tile lacks, and then the cycles.
    cost: (usize, u64),
}

pub(super) struct Search<'a> {
    pub layout: Layout<'a>,
    /// The blocks and lines whose products may be given a proportion.
    products: &'a BTreeSet<(usize, usize)>,
    compile: &'a dyn Fn(&Plan) -> Result<Profile>,
    /// The part of each chip's overhead that was exchange buffers, which a lower proportion may save.
    exchanged: Vec<f64>,
    tried: Vec<Plan>,
    best: Option<Trial>,
}

impl<'a> Search<'a> {
    pub fn new(
        layout: Layout<'a>,
        products: &'a BTreeSet<(usize, usize)>,
        compile: &'a dyn Fn(&Plan) -> Result<Profile>,
    ) -> Self {
        Self { layout, products, compile, exchanged: Vec::new(), tried: Vec::new(), best: None }
    }

    /// The fastest plan that it finds to fit, or else the nearest.
    pub fn run(&mut self) -> Result<Trial> {
        let first = self.layout.solve().0;
        let is_plain = !first.remote_state && first.blocks.iter().all(|it| !it.recomputes && !it.streams);
        self.measure(first, 0)?;
        if is_plain && self.fits() {
            // Only the balance of the chips can gain from knowing their cycles.
            self.place(DEFAULT_PROPORTION)?;
        } else {
            // More room for products is tried for as long as it pays.
            for (index, percent) in PROPORTIONS.into_iter().enumerate() {
                if !self.place(percent)? && (index > 0 || !self.fits()) {
                    break;
                }
            }
        }
        // Whatever the model says, a plan without remedies is tried, and one with all of them before giving up.
        self.attempt(self.solved_with(f64::NEG_INFINITY))?;
        if !self.fits() && !self.place(LEAST_PROPORTION)? {
            self.attempt(self.with_proportion(self.solved_with(self.layout.capacity()), LEAST_PROPORTION))?;
        }
        if self.fits() {
            self.widen()?;
        }
        Ok(self.best.take().expect("a plan has been tried"))
    }

    fn fits(&self) -> bool {
        self.best.as_ref().is_some_and(|best| best.profile.fits())
    }

    /// Tries placements in which all products have one proportion, until the model repeats itself. Says whether one fits,
    /// and is the best so far.
    fn place(&mut self, percent: u8) -> Result<bool> {
        let room = self.layout.capacity() * f64::from(percent) / 100.0;
        for (overhead, exchanged) in self.layout.overheads.iter_mut().zip(&self.exchanged) {
            *overhead -= if self.products.is_empty() { 0.0 } else { (exchanged - room).max(0.0) };
        }
        let mut is_best = false;
        for round in 0..PLACEMENTS {
            let (plan, predicted) = self.layout.solve();
            let plan = self.with_proportion(plan, percent);
            let is_hopeless = match self.best.as_ref().filter(|_| self.fits()) {
                Some(best) => {
                    predicted.excess > 0.0 || self.layout.cycles(&plan) > MOST_GAIN * self.layout.cycles(&best.plan)
                }
                None => predicted.excess > 0.0 && round > 0,
            };
            let is_new = !is_hopeless && self.measure(plan.clone(), round)?;
            is_best |= self.fits() && self.best.as_ref().is_some_and(|best| best.plan == plan);
            if !is_new {
                break;
            }
        }
        Ok(is_best)
    }

    /// Compiles a plan and corrects the model by it, unless it has been tried.
    fn measure(&mut self, plan: Plan, round: usize) -> Result<bool> {
        let Some(profile) = self.attempt(plan.clone())? else { return Ok(false) };
        let Workload { machine, is_pipelined, batches, .. } = self.layout.workload;
        demand::time(&mut self.layout.demands, &plan, &profile, if is_pipelined { batches } else { 1 });

        let on_all_tiles = |bytes: usize| bytes as f64 / machine.tile_bytes as f64 * self.layout.capacity();
        let chips = profile.memory.tiles.chunks(machine.tiles_per_ipu).enumerate().map(|(chip, tiles)| {
            let fullest = tiles.iter().max_by_key(|tile| tile.total())?;
            // A chip that stays too full is given an ever wider margin.
            let margin = if fullest.total() > machine.tile_bytes { (machine.tile_bytes / 100) << round } else { 0 };
            let overhead = on_all_tiles(fullest.total() + margin) - self.layout.modelled(&plan, chip).0;
            let is_used = plan.blocks.iter().any(|block| usize::from(block.chip) == chip);
            is_used.then(|| (overhead, on_all_tiles(fullest.exchange_buffers)))
        });
        let chips: Vec<_> = chips.collect();
        let worst = chips.iter().flatten().copied().max_by(|a, b| a.0.total_cmp(&b.0)).unwrap_or_default();
        (self.layout.overheads, self.exchanged) = chips.into_iter().map(|chip| chip.unwrap_or(worst)).unzip();
        Ok(true)
    }

    /// The best plan if every chip had this overhead.
    fn solved_with(&self, overhead: f64) -> Plan {
        Layout { overheads: vec![overhead; self.layout.overheads.len()], ..self.layout.clone() }.solve().0
    }

    fn with_proportion(&self, plan: Plan, percent: u8) -> Plan {
        let all = self.products.iter().map(|&(block, line)| ((line, plan.blocks[block].chip), percent));
        Plan { proportions: all.filter(|_| percent != DEFAULT_PROPORTION).collect(), ..plan }
    }

    /// Gives the best plan's products the room that their chips have left while they run, where that makes them faster.
    fn widen(&mut self) -> Result<()> {
        let Trial { plan: narrow, profile, .. } = self.best.as_ref().expect("a plan fits");
        let (narrow, before) = (narrow.clone(), self.usage(narrow, profile));
        let (mut plan, mut usage) = (narrow.clone(), before.clone());
        for round in 0..WIDENINGS {
            for (products, &(spare, cycles)) in &usage {
                let percent =
                    |plan: &Plan| i64::from(plan.proportions.get(products).copied().unwrap_or(DEFAULT_PROPORTION));
                let (least, last) = (percent(&narrow), percent(&plan));
                let change = (100 * spare).div_euclid(PROPORTION_STEP * self.layout.workload.machine.tile_bytes as i64);
                let next = match round {
                    0 => last + PROPORTION_STEP * change,
                    // A smaller gain isn't worth a mark.
                    _ if cycles >= before[products].1 / 100 * 99 => least,
                    _ if spare < 0 => {
                        (last + PROPORTION_STEP * change).min(least.midpoint(last) / PROPORTION_STEP * PROPORTION_STEP)
                    }
                    _ => last,
                };
                plan.proportions.insert(*products, next.clamp(least, 100) as u8);
            }
            plan.proportions.retain(|_, percent| *percent != DEFAULT_PROPORTION);
            let Some(profile) = self.attempt(plan.clone())? else { break };
            usage = self.usage(&plan, &profile);
        }
        Ok(())
    }

    /// For each set of products, the bytes that the fullest tile has spare while they run, and their cycles.
    fn usage(&self, plan: &Plan, profile: &Profile) -> BTreeMap<Products, (i64, u64)> {
        let mut usage = BTreeMap::new();
        for step in &profile.steps {
            if let Some((block, line)) = label(&profile.ops[step.op].layer).filter(|it| self.products.contains(it)) {
                let (spare, cycles) = usage.entry((line, plan.blocks[block].chip)).or_insert((i64::MAX, 0));
                *spare = (profile.machine.tile_bytes as i64 - step.max_tile_bytes as i64).min(*spare);
                *cycles += step.cycles.total * step.runs;
            }
        }
        usage
    }

    /// Compiles a plan, unless it has been tried.
    fn attempt(&mut self, plan: Plan) -> Result<Option<Profile>> {
        if self.tried.contains(&plan) {
            return Ok(None);
        }
        let profile = (self.compile)(self.tried.push_mut(plan.clone()))?;
        let cost = (profile.memory.max_tile_bytes.saturating_sub(profile.machine.tile_bytes), self.cycles(&profile));
        log::debug!(
            target: "popart::fit", "trial {}: {} bytes on the fullest tile, and {} cycles",
            self.tried.len(), profile.memory.max_tile_bytes, cost.1
        );
        log::trace!(target: "popart::fit", "{plan:?}");
        // Of plans that are as fast, the one nearest to the defaults is taken.
        let marks = |plan: &Plan| {
            plan.proportions.values().map(|&it| usize::from(it.abs_diff(DEFAULT_PROPORTION))).sum::<usize>()
        };
        if self.best.as_ref().is_none_or(|best| (cost, marks(&plan)) < (best.cost, marks(&best.plan))) {
            self.best = Some(Trial { plan, profile: profile.clone(), cost });
        }
        Ok(Some(profile))
    }

    /// The cycles of a whole update, whose earlier batches run in another program unless they are pipelined.
    fn cycles(&self, profile: &Profile) -> u64 {
        let workload = self.layout.workload;
        let of_batch = profile.ops.iter().filter(|op| op.name != UPDATE).map(|op| op.cycles.total).sum::<u64>();
        profile.cycles.total + if workload.is_pipelined { 0 } else { of_batch * (workload.batches as u64 - 1) }
    }
}
