//! Taking turns with shared weights.

use std::fmt;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::{self, ThreadId};

use rustc_hash::FxHashSet;

use super::Table;
use crate::types::{Result, ensure, lock};

/// One set of weights and buffers, for all the sessions that are built to
/// [`share_weights`](crate::session::SessionBuilder::share_weights) with it, and their forks.
///
/// A name means the same weight in each, so what one trains, writes or loads, the others use in their next run. A run sees
/// all of a change or none of it. The first session to need a weight gives it its shape and its initial value. Clones stand
/// for the same set.
#[derive(Clone, Default)]
pub struct SharedWeights(Arc<(Mutex<Turns>, Condvar)>);

/// How a session borrows the weights.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Access {
    /// Beside others. What the host writes meanwhile replaces arrays, and so disturbs none of them.
    Read,
    /// Alone, to change the arrays in place.
    Update,
}

/// Sessions are served in the order that they asked, so that a training loop can't keep the others out.
#[derive(Default)]
pub(super) struct Turns {
    pub table: Arc<Table>,
    /// The weights that any session's programs assign, or that a checkpoint has changed. No checkpoint leaves them out.
    pub changed: FxHashSet<Arc<str>>,
    borrowers: Vec<(ThreadId, Access)>,
    /// How many have asked, and how many of those have been let in.
    asked: u64,
    served: u64,
}

impl SharedWeights {
    /// A set that has no weights yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Waits for a turn, which lasts until [`leave`](Self::leave).
    pub(super) fn enter(&self, access: Access) -> Result<MutexGuard<'_, Turns>> {
        let (mut turns, thread) = (self.turns(), thread::current().id());
        let is_clear = |turns: &Turns| turns.borrowers.iter().all(|it| [it.1, access] == [Access::Read; 2]);
        if turns.borrowers.iter().any(|it| it.0 == thread) {
            // It would wait for itself.
            ensure!(
                is_clear(&turns),
                "a session can't use shared weights from a callback of another's run, if either run changes them"
            );
        } else {
            let ticket = turns.asked;
            turns.asked += 1;
            let must_wait = |turns: &mut Turns| turns.served != ticket || !is_clear(turns);
            turns = self.0.1.wait_while(turns, must_wait).unwrap_or_else(PoisonError::into_inner);
            turns.served += 1;
            self.wake(&turns);
        }
        turns.borrowers.push((thread, access));
        Ok(turns)
    }

    /// Ends this thread's turn.
    pub(super) fn leave(&self, mut turns: MutexGuard<'_, Turns>) {
        let thread = thread::current().id();
        if let Some(position) = turns.borrowers.iter().position(|it| it.0 == thread) {
            turns.borrowers.swap_remove(position);
        }
        self.wake(&turns);
    }

    pub(super) fn turns(&self) -> MutexGuard<'_, Turns> {
        lock(&self.0.0)
    }

    fn wake(&self, turns: &Turns) {
        if turns.asked > turns.served {
            self.0.1.notify_all();
        }
    }
}

impl fmt::Debug for SharedWeights {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SharedWeights").finish_non_exhaustive()
    }
}
