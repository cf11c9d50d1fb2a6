//! Running a program on the host: a kernel for each task, the memory planner, and the engine.

mod arena;
mod engine;
pub mod kernels;
mod plan;
mod timing;
mod workspace;

pub use engine::{Context, Decisions, Executable, Host, Observer};
pub use plan::MemoryPlan;
pub use timing::Timing;
pub use workspace::Workspace;
