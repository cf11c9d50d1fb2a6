//! A machine of tiles: its chips, where a buffer's elements lie on them, and what each tile does in a task.

pub(crate) mod chip;
pub(crate) mod grid;
pub(crate) mod mapping;
pub mod work;

pub use chip::Chip;
pub(crate) use mapping::Mapping;
use rustc_hash::FxHashMap;
pub(crate) use work::Work;

use crate::program::{BufferId, TaskId};

/// What the IPU model keeps beside a program. There a buffer is a variable with a tile mapping, and a task is a compute
/// set.
#[derive(Default)]
pub(crate) struct TileTables {
    /// How many tiles of each chip compute.
    pub tiles: usize,
    /// The tiles that hold each buffer.
    pub mappings: FxHashMap<BufferId, Mapping>,
    /// The buffers that pass through the tiles a slice at a time, each with its number of slices.
    pub slices: FxHashMap<BufferId, usize>,
    /// What each tile does in a task, unless that is a copy or is done by the host.
    pub work: FxHashMap<TaskId, Work>,
}
