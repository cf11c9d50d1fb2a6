//! Variables that replicas don't all hold alike, and how the host's array is made of their parts.

use crate::program::Groups;
use crate::types::{Result, TensorData, TensorInfo};

/// What a declaration asks for, before the number of replicas is known.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Grouping {
    /// How many replicas share a value. `None` is as many as the stride allows.
    pub size: Option<usize>,
    pub stride: usize,
    /// The axis along which the groups' values are the shards of one weight.
    pub axis: Option<usize>,
}

impl Default for Grouping {
    fn default() -> Self {
        Self { size: Some(1), stride: 1, axis: None }
    }
}

/// How a variable lies over the replicas of a session.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Distribution {
    /// The replicas that share a value.
    pub groups: Groups,
    replicas: usize,
    /// How many members hold a value between them, each an equal run of its elements. With 1 they all have it whole.
    holders: usize,
    /// The type and shape of a group's value.
    pub value: TensorInfo,
    /// Those of all the values, which have a first axis if there are several.
    pub whole: TensorInfo,
}

impl Distribution {
    /// A value for each of these groups, which must divide the replicas. If it `is_sharded`, each member has a part of it.
    pub fn new(value: &TensorInfo, groups: Groups, replicas: usize, is_sharded: bool) -> Self {
        let count = replicas / groups.size;
        let whole = if count == 1 { value.clone() } else { value.with_shape([&[count], value.shape()].concat()) };
        Self { groups, replicas, holders: if is_sharded { groups.size } else { 1 }, value: value.clone(), whole }
    }

    /// How many groups there are.
    pub fn count(&self) -> usize {
        self.replicas / self.groups.size
    }

    /// The replicas that hold a value between them.
    pub fn holders(&self) -> Groups {
        Groups { size: self.holders, ..self.groups }
    }

    /// The type and shape of what a replica holds.
    pub fn own(&self) -> TensorInfo {
        match self.holders {
            1 => self.value.clone(),
            holders => self.value.with_shape([self.value.elements().div_ceil(holders)]),
        }
    }

    /// The first member of each group, in the groups' order.
    pub fn leaders(&self) -> impl Iterator<Item = usize> {
        (0..self.replicas).filter(|&replica| self.groups.position(replica) == 0)
    }

    /// What a replica holds of the host's array.
    pub fn part(&self, replica: usize, whole: &TensorData) -> Result<TensorData> {
        let (mut part, length) = (TensorData::zeros(self.own())?, self.value.bytes());
        let value = &whole.bytes()[self.groups.number(replica) * length..][..length];
        let mut runs = value.chunks(part.bytes().len().max(1));
        let own = runs.nth(self.groups.position(replica) % self.holders).unwrap_or_default();
        part.bytes_mut()?[..own.len()].copy_from_slice(own);
        Ok(part)
    }

    /// The host's array, from the parts of all the replicas, one after another.
    pub fn join(&self, parts: &[u8]) -> Result<TensorData> {
        let (length, mut bytes) = (self.own().bytes(), Vec::new());
        for (number, leader) in self.leaders().enumerate() {
            for member in self.groups.members(leader).take(self.holders) {
                bytes.extend_from_slice(&parts[member * length..][..length]);
            }
            bytes.truncate((number + 1) * self.value.bytes());
        }
        TensorData::from_bytes(self.whole.clone(), &bytes)
    }

    /// The type and shape of the weight whose shards along `axis` the values are.
    pub fn unsharded(&self, axis: usize) -> TensorInfo {
        self.value.with_length(axis, self.value.shape()[axis] * self.count())
    }

    /// The host's array, from that weight. Its elements may be of another type.
    pub fn shards(&self, weight: &TensorData, axis: usize) -> Result<TensorData> {
        let run = self.value.shape()[axis..].iter().product::<usize>() * weight.data_type().size();
        let mut bytes = Vec::with_capacity(weight.bytes().len());
        for number in 0..self.count() {
            let runs = weight.bytes().chunks(run.max(1)).skip(number).step_by(self.count());
            runs.for_each(|run| bytes.extend_from_slice(run));
        }
        TensorData::from_bytes(self.whole.with_data_type(weight.data_type()), &bytes)
    }
}
