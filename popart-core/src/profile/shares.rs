//! Each op's share of a run's time, from which every report takes its percentages.
//!
//! Chips work at once, so the whole is the run's time on each of them. That is divided among the ops and idling.

use std::cmp::Reverse;

use rustc_hash::FxHashMap;

use super::{Op, Profile};

/// What reports call the time in which a chip waits for others, for its IO tiles or for a condition.
pub(super) const IDLE: &str = "(idle)";

/// Times in the profile's own unit. Those of the ops and `idle` add up to `whole`.
pub(super) struct Shares<'a> {
    /// Each op, with the time for which it keeps a chip busy.
    pub ops: Vec<(&'a Op, u64)>,
    pub idle: u64,
    pub whole: u64,
}

impl<'a> Shares<'a> {
    pub fn of(profile: &'a Profile) -> Self {
        let mut ops = Vec::from_iter(profile.ops.iter().map(|op| (op, op.cycles.total.max(op.nanoseconds))));
        for step in profile.steps.iter().filter(|step| step.on_io_tiles) {
            ops[step.op].1 = ops[step.op].1.saturating_sub(step.cycles.total.saturating_mul(step.runs));
        }
        let busy = ops.iter().map(|it| it.1).fold(0, u64::saturating_add);
        let whole = profile.cycles.total.saturating_mul(profile.machine.ipus as u64).max(busy);
        Self { ops, idle: whole - busy, whole }
    }

    /// The time of each group of ops, from the slowest, and in order of first use among equals.
    pub fn by(&self, group: impl Fn(&Op) -> &str) -> Vec<(&'a str, u64)> {
        let (mut times, mut numbers) = (Vec::<(_, u64)>::new(), FxHashMap::default());
        for &(op, time) in &self.ops {
            let number = *numbers.entry(group(op)).or_insert_with(|| {
                times.push((group(op), 0));
                times.len() - 1
            });
            times[number].1 = times[number].1.saturating_add(time);
        }
        times.sort_by_key(|&(_, time)| Reverse(time));
        times
    }
}

impl Op {
    /// The layer under which its time is summed. That of `encoder.layer.3.attention.query` is `encoder.layer.3`: a name
    /// ends with its first numbers, so that the rows are a network's repeated blocks.
    pub(super) fn block(&self) -> &str {
        let is_number = |part: &&str| part.bytes().all(|byte| byte.is_ascii_digit());
        let parts = Vec::from_iter(self.layer.split('.'));
        let first = parts.iter().position(is_number).unwrap_or(parts.len());
        let kept = first + parts[first..].iter().copied().take_while(is_number).count();
        let length = parts[..kept].iter().map(|part| part.len() + 1).sum::<usize>() - 1;
        if self.layer.is_empty() { "(in no layer)" } else { &self.layer[..length] }
    }
}
