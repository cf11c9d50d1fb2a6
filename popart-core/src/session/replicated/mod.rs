//! Sessions with several replicas.
//!
//! The session itself is the first replica of its process, and holds a session for each of the others. The host reads and
//! writes the first one's variables, and what it wrote reaches the others before they next run.

mod ranks;
mod run;
mod shares;

use std::sync::{Arc, Mutex};

pub(super) use shares::{Division, as_one_batch, stacked};

use super::fit::is_saved;
use super::store::Store;
use super::{Arrays, Linked, Session};
use crate::compile::Extend;
use crate::host::{Operand, OperandMut};
use crate::ir::{Graph, Kind, Node};
use crate::ops::collectives::exchanges::Barrier;
use crate::program::Request;
use crate::trace::{self, Op, Settings};
use crate::types::{RemoteBuffer, Result, TensorData, bail, ensure, near_miss};

/// What one replica of a session has for itself.
#[derive(Debug)]
pub struct Replica<'a>(&'a mut Session);

impl Replica<'_> {
    /// As [`Session::connect_host_function`], for this replica alone.
    pub fn connect_host_function(
        &mut self,
        handle: &str,
        function: impl FnMut(&[Operand<'_>], &mut [OperandMut<'_>]) -> Result<()> + Send + 'static,
    ) -> Result<()> {
        self.0.connect(handle, Arc::new(Mutex::new(function)))
    }

    /// An entry of this replica's remote buffer.
    pub fn read_remote(&mut self, buffer: &RemoteBuffer, entry: usize) -> Result<TensorData> {
        self.0.read_remote(buffer, entry)
    }

    /// Replaces an entry of this replica's remote buffer.
    pub fn write_remote(&mut self, buffer: &RemoteBuffer, entry: usize, array: impl Into<TensorData>) -> Result<()> {
        self.0.write_own_remote(buffer, entry, array.into())
    }

    /// This replica's weights and buffers. Training keeps them the same for all, or for all of a variable's group.
    pub fn read_weights(&mut self) -> Result<Arrays> {
        self.0.own_weights()
    }
}

/// Makes several replicas of a graph that assigns weights or buffers meet at its end, so that all write them or none does.
pub(super) fn all_or_none(replicas: usize) -> Option<Box<Extend>> {
    let extend = move |graph: &Graph, _: &[&str]| {
        let saves = |node: &Node| matches!(&node.kind, Kind::Assign(variable) if is_saved(variable));
        let Some(last) = graph.nodes.last().filter(|_| graph.nodes.iter().any(saves)) else { return Ok(graph.clone()) };
        trace::trace(Settings { training: Some(false), ..Settings::default() }, || {
            trace::replay_main(graph, trace::input, &mut |_, _| None);
            trace::with_origin(last.origin.clone(), || Barrier { replicas }.apply(()));
        })
    };
    (replicas > 1).then(|| Box::new(extend) as _)
}

impl Session {
    /// The replica of this number, which must be among the [`local`](crate::replicas::Replicas::local) ones.
    pub fn replica(&mut self, number: usize) -> Result<Replica<'_>> {
        let local = self.options().replicas.local();
        ensure!(local.contains(&number), "there is no replica {number} in this process, only {local:?}");
        self.discover_variables()?;
        self.share_writes()?;
        Ok(Replica(match number - local.start {
            0 => self,
            position => &mut self.others[position - 1],
        }))
    }

    pub(super) fn is_replicated(&self) -> bool {
        self.options().replicas.count() > 1
    }

    /// Adds the other replicas of this process, each with threads of its own.
    pub(super) fn with_replicas(mut self) -> Self {
        let other = |number| Self {
            device: self.device.divided(1, 1),
            cancelled: self.cancelled.clone(),
            ..Self::from_parts(self.shared.clone(), Store::new(self.store.seed, Some(number)), Default::default())
        };
        self.others = self.options().replicas.local().skip(1).map(other).collect();
        self
    }

    /// Passes what the host has written on to the other replicas of this process.
    pub(super) fn share_writes(&mut self) -> Result<()> {
        if self.others.is_empty() {
            return Ok(());
        }
        for (number, slot) in self.store.slots.iter_mut().enumerate() {
            let Some(data) = slot.unshared.take() else { continue };
            self.others.iter_mut().try_for_each(|other| other.store.adopt(number, slot, data.clone()))?;
        }
        Ok(())
    }

    /// Refuses a name in `broadcast_inputs` that is neither an input nor a stream.
    pub(super) fn check_broadcast_inputs(&self, linked: &Linked) -> Result<()> {
        let streams =
            linked.requests.iter().filter_map(|it| if let Request::Load(name, _) = it { Some(&**name) } else { None });
        let known: Vec<_> = self.model().inputs().iter().map(|spec| &*spec.name).chain(streams).collect();
        match self.options().broadcast_inputs.iter().find(|name| !known.contains(&name.as_str())) {
            Some(name) => bail!("broadcast_inputs: there is no input or stream '{name}'{}", near_miss(name, known)),
            None => Ok(()),
        }
    }
}
