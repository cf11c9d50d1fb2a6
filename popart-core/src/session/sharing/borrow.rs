//! When a session borrows its shared weights.

use std::ops::DerefMut;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;

use super::turns::Access;
use super::{Member, SharedWeights, Table};
use crate::session::fit::is_saved;
use crate::session::store::Store;
use crate::session::{Linked, Session};
use crate::types::{Result, ensure};

/// Runs `body` while a session's slots hold its weights. Everything that reads those, or adds to them, goes through this.
pub(in crate::session) fn borrowing<S: DerefMut<Target = Session>, T>(
    session: &mut S,
    body: impl FnOnce(&mut S) -> Result<T>,
) -> Result<T> {
    let Session { sharing: Some(member @ Member { access: None, .. }), store, .. } = &mut **session else {
        return body(session);
    };
    let borrowed = member.borrow(store, Access::Read);
    let outcome = catch_unwind(AssertUnwindSafe(|| borrowed.and_then(|()| body(session))));
    let Session { sharing, store, .. } = &mut **session;
    sharing.iter_mut().for_each(|member| member.give_back(store));
    outcome.unwrap_or_else(|panic| resume_unwind(panic))
}

impl Session {
    /// Makes a new session one of those that share `weights`.
    pub(in crate::session) fn join(&mut self, weights: SharedWeights) -> Result<()> {
        ensure!(!self.is_replicated(), "a session with several replicas can't share_weights, since each has its own");
        self.sharing = Some(Member { weights, access: None });
        Ok(())
    }

    /// See [`borrowing`].
    pub(in crate::session) fn borrowing<T>(
        mut self: &mut Self,
        body: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        borrowing(&mut self, |this| body(this))
    }

    /// Changes the shared weights, if there are any. Runs that are under way end with those that they have.
    pub(in crate::session) fn write_shared(&mut self, write: impl FnOnce(&mut Table) -> Result<()>) -> Result<()> {
        self.borrowing(|this| {
            this.sharing.as_ref().map_or(Ok(()), |member| write(Arc::make_mut(&mut member.weights.turns().table)))
        })
    }

    /// Takes the shared weights for this session alone, if a program changes any.
    ///
    /// It says whether that program still stands. It doesn't if its stages read weights that have changed in the wait.
    pub(in crate::session) fn claim_weights(&mut self, linked: &Linked) -> Result<bool> {
        if self.sharing.as_ref().is_none_or(|member| member.access != Some(Access::Read)) {
            return Ok(true);
        }
        if self.store.slots.len() < linked.declared {
            self.fill_store()?;
        }
        let Self { sharing: Some(member), store, .. } = self else { return Ok(true) };
        let written = linked.variables.iter().filter(|used| used.is_written);
        let mut written = written.map(|used| &store.slots[used.number].variable).filter(|it| is_saved(it)).peekable();
        if written.peek().is_none() {
            return Ok(true);
        }
        member.note_changed(written.map(|it| &it.name));
        let versions = |store: &Store| {
            Vec::from_iter(store.slots.iter().filter(|_| !linked.stages.is_empty()).map(|slot| slot.data.version()))
        };
        let before = versions(store);
        member.give_back(store);
        member.borrow(store, Access::Update)?;
        Ok(versions(store) == before)
    }
}
