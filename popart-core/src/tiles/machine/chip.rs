//! The chips, in figures. `docs/ipu-model.md` gives the source of each.

use std::fmt;
use std::str::FromStr;

use crate::types::{Error, Result, bail};

/// What a tile can send in a cycle of an exchange, and what it can receive.
pub(crate) const EXCHANGE_BYTES_PER_CYCLE: usize = 4;

/// The time that the first word of an exchange takes to cross the chip.
pub(crate) const EXCHANGE_LATENCY_CYCLES: u64 = 93;

/// What contention adds to that when [`CONTENDING_TILES`] or more take part. Fewer add less in proportion.
const CONTENTION_CYCLES: usize = 51;

/// The tiles of the chip on which contention was measured.
const CONTENDING_TILES: usize = Chip::Gc2.tiles();

/// The least that a message takes: an instruction each to choose its source and its address, one in a cycle.
pub(crate) const MESSAGE_CYCLES: u64 = 2;

/// The least that a tile can store or exchange.
pub(crate) const WORD_BYTES: usize = 4;

/// The latency of an exchange in which this many tiles take part.
pub(crate) fn exchange_latency(tiles: usize) -> u64 {
    EXCHANGE_LATENCY_CYCLES + (CONTENTION_CYCLES * tiles.min(CONTENDING_TILES) / CONTENDING_TILES) as u64
}

/// The wait from the last tile asking for a sync until all are released.
pub(crate) const SYNC_CYCLES: u64 = 120;

/// The same for a sync between chips.
pub(crate) const GLOBAL_SYNC_CYCLES: u64 = 600;

/// A way on and off a chip.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Link {
    bytes_per_nanosecond: f64,
    latency_nanoseconds: f64,
}

impl Link {
    /// To the host, and to streaming memory.
    pub const HOST: Self = Self { bytes_per_nanosecond: 8.0, latency_nanoseconds: 8810.0 };

    /// To the chip that is `hops` away.
    pub fn to_chip(hops: usize) -> Self {
        Self { bytes_per_nanosecond: 64.0, latency_nanoseconds: 520.0 + 160.0 * hops.saturating_sub(1) as f64 }
    }

    /// The cycles until the first byte arrives.
    pub fn latency(self, chip: Chip) -> u64 {
        (self.latency_nanoseconds * chip.gigahertz()).round() as u64
    }

    /// The cycles that `bytes` then take, of which one tile handles at most `tile_bytes`.
    pub fn duration(self, chip: Chip, bytes: usize, tile_bytes: usize) -> u64 {
        let link = (bytes as f64 / self.bytes_per_nanosecond * chip.gigahertz()).ceil() as u64;
        link.max(tile_bytes.div_ceil(EXCHANGE_BYTES_PER_CYCLE) as u64)
    }
}

/// A generation of IPU.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Chip {
    /// The first generation: 1,216 tiles of 256 KiB at 1.6 GHz.
    Gc2,
    /// The second generation: 1,472 tiles of 624 KiB at 1.33 GHz.
    #[default]
    Gc200,
    /// A GC200 at 1.85 GHz.
    Bow,
    /// The chip of the C600 card: 1,472 tiles of 624 KiB at 1.5 GHz.
    C600,
}

impl Chip {
    /// Every chip.
    pub const ALL: &[Self] = &[Self::Gc2, Self::Gc200, Self::Bow, Self::C600];

    /// The name that [`str::parse`] and `popart profile --target` take, such as `gc200`.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Gc2 => "gc2",
            Self::Gc200 => "gc200",
            Self::Bow => "bow",
            Self::C600 => "c600",
        }
    }

    /// How many tiles a real chip has.
    pub const fn tiles(self) -> usize {
        if matches!(self, Self::Gc2) { 1216 } else { 1472 }
    }

    /// A tile's memory, for code and data together.
    pub const fn tile_bytes(self) -> usize {
        if matches!(self, Self::Gc2) { 256 << 10 } else { 624 << 10 }
    }

    /// The clock rate.
    pub const fn gigahertz(self) -> f64 {
        match self {
            Self::Gc2 => 1.6,
            Self::Gc200 => 1.33,
            Self::Bow => 1.85,
            Self::C600 => 1.5,
        }
    }

    /// Whether the AMP takes 8-bit floats.
    pub(crate) const fn multiplies_quarters(self) -> bool {
        matches!(self, Self::C600)
    }

    /// The accumulating units of a tile's AMP.
    pub(crate) const fn amp_units(self) -> usize {
        if matches!(self, Self::Gc2) { 8 } else { 16 }
    }
}

impl fmt::Display for Chip {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Chip {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        match Self::ALL.iter().find(|chip| chip.name().eq_ignore_ascii_case(name)) {
            Some(&chip) => Ok(chip),
            None => bail!("there is no chip called '{name}'; choose gc2, gc200, bow or c600"),
        }
    }
}
