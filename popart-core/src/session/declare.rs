//! What a trace takes from a session's variables, and adds to them.

use std::sync::Arc;

use super::fit::Supply;
use super::store::Store;
use super::{Linked, Session};
use crate::compile::Compiled;
use crate::ir::Variable;
use crate::trace::Values;
use crate::types::{Result, lock};

impl Session {
    /// What a trace may look at to find a shape.
    pub(super) fn values(&self) -> Values {
        let table = self.store.table.as_deref();
        let early = self.store.early.iter().chain(table.into_iter().flat_map(|table| &*table.early));
        let early = early.map(|(name, data)| (name.as_str().into(), data.clone().into()));
        let shared = table.into_iter().flat_map(|it| &it.entries).map(|(name, it)| (name.clone(), it.data.clone()));
        let declared = self.store.slots.iter().map(|slot| (slot.variable.name.clone(), slot.data.clone()));
        Values {
            variables: early.chain(shared).chain(declared).collect(),
            seed: self.store.seed,
            replicas: self.options().replicas.count(),
            cancelled: self.cancelled.clone(),
            ..Values::default()
        }
    }

    /// Accepts a new program's variables, and ties it to them.
    pub(super) fn link(&mut self, compiled: Compiled, variables: &[Arc<Variable>]) -> Result<Linked> {
        self.accept_variables(variables)?;
        self.check_updatable_buffers()?;
        let linked = self.shared.link(Arc::new(compiled))?;
        self.check_broadcast_inputs(&linked).map(|()| linked)
    }

    /// Ties a stage to its `variables`, though the trace that declares them hasn't ended.
    pub(super) fn link_stage(&mut self, compiled: Compiled, variables: &[Arc<Variable>]) -> Result<Linked> {
        let mut catalogue = lock(&self.shared.catalogue);
        if let Store { early, unchecked: Some(supply), .. } = &mut self.store {
            early.extend(Supply { file: supply.file.clone(), ..Supply::partial() }.fit_some(early, variables)?);
        }
        catalogue.add(variables)?;
        self.store.fill(&catalogue.variables)?;
        drop(catalogue);
        self.shared.link(Arc::new(compiled))
    }
}
