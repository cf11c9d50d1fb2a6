//! Running a program on the host: a kernel for each task, the memory planner, and the engine.

mod arena;
mod engine;
pub mod kernels;
mod plan;

pub use engine::{Context, Decisions, Executable, Host, Observer, Workspace};
pub use plan::MemoryPlan;
