//! Copies of a program that run side by side, as threads or as processes, and the messages between them.
//!
//! A [`Transport`] only delivers bytes. The collectives built on it are shared by threads and processes, so both give
//! the same bits.

mod link;
mod threads;

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

pub(crate) use link::Link;
pub use link::{Transport, out_of_step};
pub(crate) use threads::side_by_side;

use crate::types::{Result, ensure};

/// The most replicas that one process can run.
const MAX_LOCAL: usize = 256;

/// How many copies of its model a session runs, and where. The default is one.
///
/// They are threads of this process, or with `popart::mpi::replicas` one process each.
#[derive(Clone)]
pub struct Replicas {
    count: usize,
    process: Option<Process>,
}

/// This process, as one of several.
#[derive(Clone)]
struct Process {
    rank: usize,
    /// How many processes its host has, itself among them.
    on_host: usize,
    transport: Arc<dyn Transport + Send + Sync>,
}

impl Replicas {
    /// This many, from 1 to 256, in this process. They divide the device's threads among them.
    pub fn new(count: usize) -> Self {
        Self { count, process: None }
    }

    /// One in each of `count` processes, of which `on_host` share this one's cores.
    #[doc(hidden)]
    pub fn in_processes(
        count: usize,
        rank: usize,
        on_host: usize,
        transport: Arc<dyn Transport + Send + Sync>,
    ) -> Self {
        Self { count, process: Some(Process { rank, on_host, transport }) }
    }

    /// How many there are, in all processes together.
    pub fn count(&self) -> usize {
        self.count
    }

    /// The numbers of those in this process: all of them, or under MPI its rank alone.
    pub fn local(&self) -> Range<usize> {
        self.process.as_ref().map_or(0..self.count, |process| process.rank..process.rank + 1)
    }

    /// Tells the other processes that this one is ending, and says whether they all are.
    #[doc(hidden)]
    pub fn leave(&self) -> bool {
        self.processes().is_none_or(|link| link.agree("has left the job").is_ok())
    }

    pub(crate) fn check(&self) -> Result<()> {
        let local = self.local().len();
        ensure!((1..=MAX_LOCAL).contains(&local), "a process runs 1 to {MAX_LOCAL} replicas, not {local}");
        Ok(())
    }

    pub(crate) fn processes_on_host(&self) -> usize {
        self.process.as_ref().map_or(1, |process| process.on_host)
    }

    /// Gives the outcome of some work, unless another process has failed at it or has another plan.
    pub(crate) fn agree_after<T>(&self, outcome: Result<T>, plan: impl FnOnce(&T) -> String) -> Result<T> {
        let Some(link) = self.processes() else { return outcome };
        let agreed = link.agree(&match &outcome {
            Ok(value) => plan(value),
            Err(error) => format!("has failed: {}", error.to_string().replace('\n', " ")),
        });
        outcome.and_then(|value| agreed.map(|()| value))
    }

    /// The link to the other processes, if there are any.
    pub(crate) fn processes(&self) -> Option<Link<'_>> {
        let Process { rank, transport, .. } = self.process.as_ref().filter(|_| self.count > 1)?;
        Some(Link { replica: *rank, count: self.count, transport: &**transport })
    }
}

impl Default for Replicas {
    fn default() -> Self {
        Self::new(1)
    }
}

impl fmt::Debug for Replicas {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Replicas").field("count", &self.count).field("local", &self.local()).finish()
    }
}
