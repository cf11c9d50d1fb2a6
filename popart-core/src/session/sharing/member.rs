//! Moving shared weights into a session's slots, and out again.

use std::sync::{Arc, LazyLock};

use super::Table;
use super::turns::{Access, SharedWeights};
use crate::session::Arrays;
use crate::session::fit::is_saved;
use crate::session::store::{Slot, Store};
use crate::types::{Error, Result, Stored, TensorData, TensorInfo};

/// A session's part in some shared weights.
#[derive(Clone)]
pub(crate) struct Member {
    pub(super) weights: SharedWeights,
    /// How it borrows them now, if it does.
    pub(super) access: Option<Access>,
}

impl Member {
    /// The weights that some session has changed, so that they aren't frozen for good.
    pub fn changed(&self) -> Vec<Arc<str>> {
        self.weights.turns().changed.iter().cloned().collect()
    }

    pub fn note_changed<'a>(&self, names: impl IntoIterator<Item = &'a Arc<str>>) {
        self.weights.turns().changed.extend(names.into_iter().cloned());
    }

    /// Waits for a turn, and gives the store the weights as they are then. Even after an error, they must be given back.
    pub(super) fn borrow(&mut self, store: &mut Store, access: Access) -> Result<()> {
        let mut turns = self.weights.enter(access)?;
        self.access = Some(access);
        let Store { slots, table, .. } = store;
        if access == Access::Read {
            let table = table.insert(turns.table.clone());
            drop(turns);
            return copy(table, slots);
        }
        // Until the slots have the weights, giving those back must change nothing.
        copy(&turns.table, slots).inspect_err(|_| self.access = Some(Access::Read))?;
        // An array that has one holder is changed in place.
        let entries = &mut Arc::make_mut(&mut turns.table).entries;
        for slot in saved(slots) {
            entries.get_mut(&slot.variable.name).into_iter().for_each(|entry| entry.data = vacant(slot.data.info()));
        }
        *table = Some(turns.table.clone());
        Ok(())
    }

    /// Empties the store's slots, and shares what is new in them: updates, initial values and packings.
    pub(super) fn give_back(&mut self, store: &mut Store) {
        let Some(access) = self.access.take() else { return };
        let seen = store.table.take().map(|table| table.early.clone());
        let mut turns = self.weights.turns();
        // What the host has written meanwhile comes before an initial value.
        let mut written = Arrays::new();
        if seen.is_some_and(|seen| !Arc::ptr_eq(&seen, &turns.table.early)) {
            let variables = Vec::from_iter(store.slots.iter().map(|slot| slot.variable.clone()));
            written = turns.table.early_values(&variables).unwrap_or_default();
        }
        for Slot { variable, data, is_lent, .. } in saved(&mut store.slots) {
            let mut data = std::mem::replace(data, vacant(&variable.info));
            let is_packed = |data: &Stored| matches!(data, Stored::Packed(..));
            let is_news = match turns.table.entries.get(&variable.name) {
                Some(_) if access == Access::Update => true,
                Some(entry) => {
                    let is_better = !entry.is_lent && (*is_lent || (is_packed(&data) && !is_packed(&entry.data)));
                    is_better && entry.data.version() == data.version()
                }
                None => {
                    data = written.remove(&variable.name).map_or(data, Stored::from);
                    turns.table.check(variable).is_ok()
                }
            };
            if is_news {
                Arc::make_mut(&mut turns.table).insert(variable, data, *is_lent);
            }
        }
        self.weights.leave(turns);
    }
}

fn saved(slots: &mut [Slot]) -> impl Iterator<Item = &mut Slot> {
    slots.iter_mut().filter(|slot| is_saved(&slot.variable))
}

fn copy(table: &Table, slots: &mut [Slot]) -> Result<()> {
    for slot in saved(slots) {
        // Two sessions that start at once may have made it in different shapes.
        table.check(&slot.variable)?;
        if let Some(entry) = table.entries.get(&slot.variable.name) {
            (slot.data, slot.is_lent) = (entry.data.clone(), entry.is_lent);
        }
    }
    Ok(())
}

/// What stands for a value that is held elsewhere. Reading it is an error, where a value that was left might be stale.
fn vacant(info: &TensorInfo) -> Stored {
    static REFUSE: LazyLock<Arc<dyn Fn() -> Result<TensorData> + Send + Sync>> =
        LazyLock::new(|| Arc::new(|| Err(Error::new("a shared weight was read without being borrowed"))));
    Stored::Computed(info.clone(), u64::MAX, REFUSE.clone())
}
