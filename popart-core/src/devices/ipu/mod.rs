//! The IPU model: a compiler for a machine of tiles, whose programs the host then runs and counts.
//!
//! `target` lowers each primitive to a compute set, by `recipes`. `planner` splits products, `placement` and `schedule` map buffers to
//! tiles and say what each tile does, and `arithmetic` computes values in the order that was planned. `count` then reads
//! cycles and bytes off the finished program, for `profile` to report.

mod arithmetic;
mod chip;
mod costs;
mod count;
mod layout;
mod options;
mod order;
mod placement;
mod planner;
pub mod profile;
mod recipes;
mod rounding_key;
mod schedule;
mod target;

pub use chip::Chip;
pub use count::Decisions;
pub use options::{IpuOptions, OptionMap};
use popart_kernels::ThreadPool;
pub use profile::Profile;

use crate::lowering::Target;
use crate::program::Executable;
use crate::types::{Result, ensure};
use profile::Machine;
pub(crate) use rounding_key::with_rounding_key;
use target::IpuTarget;

const MOST_TILES: usize = 1 << 14;
const MOST_IPUS: usize = 64;
const FEWEST_IO_TILES: usize = 32;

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

    /// Refuses sizes that can't be simulated.
    pub(crate) fn check(self, options: &IpuOptions) -> Result<()> {
        let (Self { tiles, ipus, .. }, io_tiles) = (self, options.io_tiles);
        ensure!((1..=MOST_TILES).contains(&tiles), "a simulated IPU has from 1 to {MOST_TILES} tiles, not {tiles}");
        ensure!((1..=MOST_IPUS).contains(&ipus), "a simulated device has from 1 to {MOST_IPUS} IPUs, not {ipus}");
        ensure!(
            io_tiles == 0 || (io_tiles >= FEWEST_IO_TILES && io_tiles.is_multiple_of(2)),
            "num_io_tiles: {io_tiles} is an invalid number of IO tiles: it must be 0, or even and at least {FEWEST_IO_TILES}"
        );
        ensure!(
            io_tiles < tiles,
            "num_io_tiles: the number of tiles, {tiles}, should exceed number of IO tiles, {io_tiles}"
        );
        Ok(())
    }

    /// What lowers one program for these chips, to be run on threads like those of `pool`.
    pub(crate) fn target<'a>(self, options: &'a IpuOptions, pool: &'a ThreadPool) -> impl Target + 'a {
        IpuTarget::new(self, options, pool)
    }

    /// The profile of a program that was lowered for these chips, and that runs `batches` times over.
    pub(crate) fn profile(
        self,
        executable: &Executable,
        options: &IpuOptions,
        batches: usize,
        decisions: Option<&Decisions>,
    ) -> Profile {
        let machine = Machine {
            chip: self.chip,
            ipus: self.ipus,
            tiles_per_ipu: self.tiles,
            io_tiles: options.io_tiles,
            tile_bytes: self.chip.tile_bytes(),
            gigahertz: self.chip.gigahertz(),
        };
        let profile = count::count(&executable.program, &executable.plan, machine, batches, decisions);
        Profile { sections: options.report, ..profile }
    }
}
