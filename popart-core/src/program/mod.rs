//! The compiled program: data that every device shares, and that prints, hashes and is verified.
//!
//! A [`Program`] has buffers, tasks that read and write them, and steps that say when each task runs. A task says what is
//! computed, and a device turns that into a kernel as its last step. What else a device knows of a buffer or a task, it
//! keeps in side tables of its own.

mod builder;
mod computation;
mod kernel;
mod liveness;
mod print;
mod request;
mod sites;
mod sizes;
mod structure;
mod verify;

pub use builder::Value;
pub use computation::{Attention, Computation, Epilogue, Formula, Mask, Operation, Packing, Strided, Term, WindowOp};
pub use kernel::{Custom, Kernel};
pub use liveness::{Point, Span, spans, timeline};
pub use popart_kernels::memory::Operands;
pub use request::{Collective, Groups, Request};
pub use sites::CallStack;
pub(crate) use sizes::{Sizes, Slopes};
pub use structure::{Action, Buffer, BufferId, CallSite, Derivation, Program, Step, Storage, Task, TaskId};
