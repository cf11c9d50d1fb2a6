//! The ways in which replicas of a program pass tensors to each other. They only move bytes: sums are ordinary tasks.

use crate::types::{Result, ensure};

/// What each member of a group gets of the others' tensors, in the order of their numbers.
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

    /// Fails unless they divide this many replicas.
    pub fn check(self, replicas: usize) -> Result<()> {
        let Self { size, stride } = self;
        let divides = replicas.is_multiple_of(size.saturating_mul(stride));
        ensure!(divides, "{replicas} replicas don't divide into groups of {size} with a stride of {stride}");
        Ok(())
    }

    /// The members of a replica's group, itself among them.
    pub fn members(self, replica: usize) -> impl Iterator<Item = usize> + Clone {
        let first = replica - replica / self.stride % self.size * self.stride;
        (first..).step_by(self.stride).take(self.size)
    }
}
