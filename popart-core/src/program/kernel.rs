//! The code that a task runs.

use std::hash::{Hash, Hasher};
use std::sync::Arc;

use popart_kernels::ThreadPool;
use popart_kernels::memory::Operands;

use crate::types::{Result, Unpack};

/// Code that is planned for operands of known types and shapes, and allocates nothing when it runs.
pub trait Kernel: Send + Sync {
    /// Fills the writes. An error needn't name the op, which the engine adds.
    fn run(&self, operands: Operands<'_, '_>, pool: &ThreadPool) -> Result<()>;

    /// The scratch space that it needs.
    fn scratch_bytes(&self) -> usize {
        0
    }

    /// Whether it can run in place, with this read and this write as the same bytes. The planner asks only of buffers
    /// of one size.
    fn can_run_in_place(&self, _read: usize, _write: usize) -> bool {
        false
    }

    /// Whether `run` can return an error or panic. No weight is overwritten until every such kernel has run.
    fn can_fail(&self) -> bool {
        false
    }

    /// The way from its one write back to its one read, if it only rearranges that.
    fn inverse(&self) -> Option<Unpack> {
        None
    }
}

/// A user's code, which is the one kind of task that brings its own kernel.
#[derive(Clone)]
pub struct Custom {
    /// What it is, for the printed form.
    pub name: String,
    /// The code.
    pub kernel: Arc<dyn Kernel>,
}

/// Code can't be compared, so it equals only itself.
impl PartialEq for Custom {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name && Arc::ptr_eq(&self.kernel, &other.kernel)
    }
}

impl Eq for Custom {}

impl Hash for Custom {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.name.hash(state);
    }
}
