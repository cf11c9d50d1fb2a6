//! Cycles by kind, and their arithmetic.

use serde::{Deserialize, Serialize};

/// Cycles, by what they go on. Each superstep counts with its slowest tile, and several chips with the one that the
/// others wait for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Cycles {
    /// The sum of the rest.
    pub total: u64,
    /// Running vertices.
    pub compute: u64,
    /// Moving data between a chip's tiles.
    pub exchange: u64,
    /// Synchronising tiles and chips.
    pub sync: u64,
    /// Waiting for transfers to and from the host. What IO tiles hide behind other work isn't counted.
    pub host: u64,
    /// The same for remote buffers.
    pub remote: u64,
    /// Moving data between chips.
    pub inter_ipu: u64,
}

impl Cycles {
    /// The same parts, with their total.
    pub(crate) fn summed(self) -> Self {
        Self { total: self.parts().into_iter().fold(0, |sum, (_, part)| sum.saturating_add(part)), ..self }
    }

    pub(crate) fn scaled(self, factor: f64) -> Self {
        self.zip(self, |part, _| (part as f64 * factor).round() as u64)
    }

    /// In the order in which a superstep goes through them.
    pub(super) fn parts(&self) -> [(&'static str, u64); 6] {
        [
            ("sync", self.sync),
            ("host", self.host),
            ("remote", self.remote),
            ("inter-IPU", self.inter_ipu),
            ("exchange", self.exchange),
            ("compute", self.compute),
        ]
    }

    fn zip(self, other: Self, combine: impl Fn(u64, u64) -> u64) -> Self {
        Self {
            total: 0,
            compute: combine(self.compute, other.compute),
            exchange: combine(self.exchange, other.exchange),
            sync: combine(self.sync, other.sync),
            host: combine(self.host, other.host),
            remote: combine(self.remote, other.remote),
            inter_ipu: combine(self.inter_ipu, other.inter_ipu),
        }
        .summed()
    }

    pub(crate) fn plus(self, other: Self) -> Self {
        self.zip(other, u64::saturating_add)
    }

    pub(crate) fn minus(self, other: Self) -> Self {
        self.zip(other, u64::saturating_sub)
    }
}
