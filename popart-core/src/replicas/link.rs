//! Collectives between replicas, written as point-to-point messages over a [`Transport`].

use std::hash::{BuildHasher, Hash};

use rustc_hash::FxBuildHasher;

use crate::program::{Collective, Groups};
use crate::types::{Error, Result, bail};

/// Carries one replica's messages to and from the others.
pub trait Transport {
    /// Sends each of `outgoing` to its replica, and fills each of `incoming` from its own. Between two replicas, messages
    /// keep their order. One that has another tag or length than is expected gives the error [`out_of_step`].
    fn exchange(&self, tag: u16, outgoing: &[(usize, &[u8])], incoming: &mut [(usize, &mut [u8])]) -> Result<()>;

    /// Is told that this replica's run has failed, so that the others mustn't wait for it.
    fn abandon(&self, _error: &Error) {}
}

/// The error for a message from `sender` that isn't the one expected.
pub fn out_of_step(sender: usize) -> Error {
    Error::new(format!("replica {sender} is at another collective or stream; all replicas must take the same branches"))
}

/// One replica's place among the others.
///
/// Each operation takes a `topic`, which must be the same for all who take part.
#[derive(Clone, Copy)]
pub(crate) struct Link<'a> {
    pub replica: usize,
    pub count: usize,
    pub transport: &'a dyn Transport,
}

/// The transport of a replica that is alone.
struct Nobody;

impl Transport for Nobody {
    fn exchange(&self, _: u16, _: &[(usize, &[u8])], _: &mut [(usize, &mut [u8])]) -> Result<()> {
        Ok(())
    }
}

impl Link<'_> {
    pub const ALONE: Self = Self { replica: 0, count: 1, transport: &Nobody };

    /// Sends to some replicas and receives from some.
    pub fn exchange(
        &self,
        topic: impl Hash,
        outgoing: &[(usize, &[u8])],
        incoming: &mut [(usize, &mut [u8])],
    ) -> Result<()> {
        // MPI promises only 15 bits.
        self.transport.exchange((FxBuildHasher.hash_one(topic) >> 49) as u16, outgoing, incoming)
    }

    /// Fills `result` with a part from each member of this replica's group.
    pub fn collect(
        &self,
        topic: impl Hash,
        collective: Collective,
        groups: Groups,
        own: &[u8],
        result: &mut [u8],
    ) -> Result<()> {
        groups.check(self.count)?;
        let length = result.len() / groups.size;
        let (mut outgoing, mut incoming) = (Vec::new(), Vec::new());
        for (position, (member, room)) in groups.members(self.replica).zip(result.chunks_mut(length.max(1))).enumerate()
        {
            let part = match collective {
                Collective::AllGather => own,
                Collective::AllToAll => &own[position * length..][..length],
            };
            if member == self.replica {
                room.copy_from_slice(part);
            } else {
                outgoing.push((member, part));
                incoming.push((member, room));
            }
        }
        // Each starts with its own neighbours, or all would queue for the link of the first member.
        let earlier = incoming.partition_point(|(member, _)| *member < self.replica);
        incoming.rotate_left(earlier);
        outgoing.rotate_left(earlier);
        outgoing.reverse();
        self.exchange((topic, collective, groups), &outgoing, &mut incoming)
    }

    /// Every replica's bytes, which are equally many, one after another.
    pub fn gather(&self, topic: &str, own: &[u8]) -> Result<Vec<u8>> {
        let mut all = vec![0; own.len() * self.count];
        self.collect(topic, Collective::AllGather, Groups::whole(self.count), own, &mut all).map(|()| all)
    }

    /// Gives every replica the bytes of `source`.
    pub fn broadcast(&self, topic: &str, source: usize, bytes: &mut [u8]) -> Result<()> {
        if self.replica != source {
            return self.exchange(topic, &[], &mut [(source, bytes)]);
        }
        let others = (0..self.count).filter(|&other| other != source);
        self.exchange(topic, &others.map(|other| (other, &*bytes)).collect::<Vec<_>>(), &mut [])
    }

    /// Fails on every replica unless all have the same plan. Each of its lines says something of "rank N".
    pub fn agree(&self, plan: &str) -> Result<()> {
        let summary = [FxBuildHasher.hash_one(plan), plan.len() as u64].map(u64::to_le_bytes);
        let summaries = self.gather("summary", summary.as_flattened())?;
        let summaries = summaries.as_chunks::<8>().0.as_chunks::<2>().0;
        let Some(other) = summaries.iter().position(|summary| *summary != summaries[0]) else { return Ok(()) };

        let mut plans = Vec::new();
        for rank in [0, other] {
            let mut text = Vec::from(plan);
            text.resize(u64::from_le_bytes(summaries[rank][1]) as usize, 0);
            self.broadcast("plan", rank, &mut text)?;
            plans.push(String::from_utf8_lossy(&text).into_owned() + "\nhas nothing more");
        }
        let (first, second) = plans[0].lines().zip(plans[1].lines()).find(|(a, b)| a != b).unwrap_or_default();
        bail!("the ranks can't go on together: rank 0 {first}, but rank {other} {second}")
    }
}
