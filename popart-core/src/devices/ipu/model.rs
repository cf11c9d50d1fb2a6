//! The size of a simulated device.

use super::options::IpuOptions;
use crate::profile::Machine;
use crate::tiles::machine::Chip;
use crate::types::{Result, ensure};

const MAX_TILES: usize = 1 << 14;
/// The most chips that a device can have.
pub const MAX_IPUS: usize = 64;
const MIN_IO_TILES: usize = 32;

/// The chips that a simulated device has. The default is one whole GC200.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct IpuModel {
    pub(crate) chip: Chip,
    pub(crate) tiles: usize,
    pub(crate) ipus: usize,
}

impl Default for IpuModel {
    fn default() -> Self {
        Self::new(Chip::default())
    }
}

impl IpuModel {
    /// One whole chip.
    pub const fn new(chip: Chip) -> Self {
        Self { chip, tiles: chip.tiles(), ipus: 1 }
    }

    /// Gives each chip from 1 to 16,384 tiles.
    pub const fn with_tiles(self, tiles: usize) -> Self {
        Self { tiles, ..self }
    }

    /// Has from 1 to 64 chips.
    pub const fn with_ipus(self, ipus: usize) -> Self {
        Self { ipus, ..self }
    }

    /// The chips as a profile describes them.
    pub(super) fn machine(self, options: &IpuOptions) -> Machine {
        let Self { chip, tiles, ipus } = self;
        let (tile_bytes, gigahertz) = (chip.tile_bytes(), chip.gigahertz());
        Machine { chip, ipus, tiles_per_ipu: tiles, io_tiles: options.io_tiles, tile_bytes, gigahertz }
    }

    /// Refuses sizes that can't be simulated.
    pub(crate) fn check(self, options: &IpuOptions) -> Result<()> {
        let (Self { tiles, ipus, .. }, io_tiles) = (self, options.io_tiles);
        ensure!((1..=MAX_TILES).contains(&tiles), "a simulated IPU has from 1 to {MAX_TILES} tiles, not {tiles}");
        ensure!((1..=MAX_IPUS).contains(&ipus), "a simulated device has from 1 to {MAX_IPUS} IPUs, not {ipus}");
        ensure!(
            io_tiles == 0 || (io_tiles >= MIN_IO_TILES && io_tiles.is_multiple_of(2)),
            "num_io_tiles: {io_tiles} is an invalid number of IO tiles: it must be 0, or even and at least {MIN_IO_TILES}"
        );
        ensure!(
            io_tiles < tiles,
            "num_io_tiles: the number of tiles, {tiles}, should exceed number of IO tiles, {io_tiles}"
        );
        Ok(())
    }
}
