//! What a running program asks of the host, and through it of other replicas.

use std::sync::Arc;

use crate::types::{RemoteBuffer, Result, TensorInfo, ensure};

/// What a program asks of the host.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Request {
    /// To call the host function that is connected to this handle.
    Function(Arc<str>),
    /// To fill the one write with the next item of the stream of this name, which has this type and shape.
    Load(Arc<str>, TensorInfo),
    /// To add the one read to the stream of this name, which has this type and shape.
    Store(Arc<str>, TensorInfo),
    /// To fill the one write from the entry that the one read numbers.
    RemoteLoad(RemoteBuffer),
    /// To put the second read in the entry that the first numbers.
    RemoteStore(RemoteBuffer),
    /// To print the one read, which has this type and shape, under this title.
    Print(Arc<str>, TensorInfo),
    /// To fill the one write, an `i64`, with this replica's number.
    ReplicaIndex,
    /// To fill the one write from the one read of each replica in this one's group.
    Collective(Collective, Groups),
}

/// What each member of a group gets of the others' tensors, in the order of their numbers. It only moves bytes: sums are
/// ordinary tasks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Collective {
    /// All of each.
    AllGather,
    /// Its own part of each, which has as many equal parts as the group has members.
    AllToAll,
}

/// A division of the replicas into groups of `size`, whose members are `stride` apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Groups {
    /// How many members each has.
    pub size: usize,
    /// The distance from one member's number to the next.
    pub stride: usize,
}

impl Groups {
    /// One group of all the replicas.
    pub fn whole(replicas: usize) -> Self {
        Self { size: replicas, stride: 1 }
    }

    /// The groups that a user asks for. Without a `size`, they are as large as the stride allows.
    pub fn among(replicas: usize, size: Option<usize>, stride: usize) -> Result<Self> {
        ensure!(size != Some(0) && stride > 0, "`group_size` and `stride` must be at least 1");
        let groups = Self { size: size.unwrap_or(replicas.div_ceil(stride)), stride };
        groups.check(replicas).map(|()| groups)
    }

    /// Fails unless they divide this many replicas.
    pub fn check(self, replicas: usize) -> Result<()> {
        let Self { size, stride } = self;
        let divides = replicas.is_multiple_of(size.saturating_mul(stride));
        ensure!(divides, "{replicas} replicas don't divide into groups of {size} with a stride of {stride}");
        Ok(())
    }

    /// The number of a replica's group. Groups are in the order of their first members.
    pub fn number(self, replica: usize) -> usize {
        replica % self.stride + replica / (self.stride * self.size) * self.stride
    }

    /// A replica's place among the members of its group.
    pub fn position(self, replica: usize) -> usize {
        replica / self.stride % self.size
    }

    /// The members of a replica's group, itself among them.
    pub fn members(self, replica: usize) -> impl Iterator<Item = usize> + Clone {
        let first = replica - self.position(replica) * self.stride;
        (first..).step_by(self.stride).take(self.size)
    }
}
