//! Replicas as threads, which talk through channels for the length of one run.

use std::sync::OnceLock;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread;

use super::{Link, Transport, out_of_step};
use crate::types::{Error, Result, catch_panic};

type Message = (u16, Vec<u8>);

/// One replica's ends of the channels to and from each other. Dropping it wakes those that wait for it.
#[derive(Default)]
struct Endpoint {
    senders: Vec<Sender<Message>>,
    receivers: Vec<Receiver<Message>>,
}

impl Transport for Endpoint {
    fn exchange(&self, tag: u16, outgoing: &[(usize, &[u8])], incoming: &mut [(usize, &mut [u8])]) -> Result<()> {
        for (to, bytes) in outgoing {
            // A replica that has ended is noticed when a message from it is expected.
            _ = self.senders[*to].send((tag, bytes.to_vec()));
        }
        for (from, room) in incoming {
            match self.receivers[*from].recv() {
                Ok((sent, bytes)) if sent == tag && bytes.len() == room.len() => room.copy_from_slice(&bytes),
                _ => return Err(out_of_step(*from)),
            }
        }
        Ok(())
    }
}

/// Calls `work` for each of `replicas` at once, for the first on this thread. The error is that of the first to fail.
pub(crate) fn side_by_side<R: Send>(replicas: Vec<R>, work: impl Fn(R, Link<'_>) -> Result<()> + Sync) -> Result<()> {
    let count = replicas.len();
    let mut endpoints: Vec<_> = replicas.iter().map(|_| Endpoint::default()).collect();
    for from in 0..count {
        for to in 0..count {
            let (sender, receiver) = channel();
            endpoints[from].senders.push(sender);
            endpoints[to].receivers.push(receiver);
        }
    }
    let failure = OnceLock::<Error>::new();
    let run = &|(replica, (item, endpoint)): (usize, (R, Endpoint))| {
        // Dropping the endpoint makes the others fail, so this error is stored first and is the one reported.
        if let Err(error) = catch_panic(|| work(item, Link { replica, count, transport: &endpoint })) {
            _ = failure.set(error.note(format_args!("in replica {replica}")));
        }
    };
    thread::scope(|scope| {
        let mut parts = replicas.into_iter().zip(endpoints).enumerate();
        let first = parts.next();
        for part in parts {
            thread::Builder::new().name(format!("popart-replica-{}", part.0)).spawn_scoped(scope, move || run(part))?;
        }
        first.into_iter().for_each(run);
        Ok::<_, Error>(())
    })?;
    failure.into_inner().map_or(Ok(()), Err)
}
