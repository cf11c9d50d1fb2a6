//! Replicas across machines, one for each rank of an MPI job.

use std::cell::OnceCell;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use mpi::Threading;
use mpi::environment::Universe;
use mpi::request::WaitGuard;
use mpi::topology::SimpleCommunicator;
use mpi::traits::{Communicator, Destination, Equivalence, Source};
use popart_core::replicas::{Transport, out_of_step};

use crate::{Error, Replicas, Result};

/// MPI counts in `int`s, so a longer message goes in pieces.
const PIECE_BYTES: usize = 1 << 30;

/// A replica for each rank of the job that `mpirun` started, for [`SessionOptions::replicas`](crate::SessionOptions::replicas).
///
/// The first call initialises MPI, and the process leaves the job when the thread that made that call ends. A rank that
/// then still needs this one gets an error.
pub fn replicas() -> Result<Replicas> {
    static REPLICAS: OnceLock<Result<Replicas>> = OnceLock::new();
    REPLICAS.get_or_init(join).clone()
}

fn join() -> Result<Replicas> {
    thread_local!(static MEMBERSHIP: OnceCell<Membership> = const { OnceCell::new() });

    let Some((universe, threading)) = mpi::initialize_with_threading(Threading::Serialized) else {
        return Err(Error::new("something else in this process has initialised MPI"));
    };
    if threading < Threading::Serialized {
        return Err(Error::new("this MPI library can't be called from several threads"));
    }
    let (world, transport) = (universe.world(), Arc::new(World { is_open: Mutex::new(true) }));
    let [count, rank, on_host] = [world.size(), world.rank(), world.split_shared(0).size()].map(|it| it as usize);
    let replicas = Replicas::in_processes(count, rank, on_host, transport.clone());
    MEMBERSHIP
        .with(|cell| _ = cell.set(Membership { universe: Some(universe), replicas: replicas.clone(), transport }));
    Ok(replicas)
}

/// Keeps this process in the job.
struct Membership {
    universe: Option<Universe>,
    replicas: Replicas,
    transport: Arc<World>,
}

impl Drop for Membership {
    fn drop(&mut self) {
        // Finalising waits for every rank. Ending without it makes `mpirun` end the others.
        if !self.replicas.leave() {
            std::mem::forget(self.universe.take());
        }
        *self.transport.is_open.lock().unwrap_or_else(PoisonError::into_inner) = false;
    }
}

struct World {
    /// Its lock keeps threads from calling MPI at once.
    is_open: Mutex<bool>,
}

impl Transport for World {
    fn exchange(&self, tag: u16, outgoing: &[(usize, &[u8])], incoming: &mut [(usize, &mut [u8])]) -> Result<()> {
        let is_open = self.is_open.lock().unwrap_or_else(PoisonError::into_inner);
        if !*is_open {
            return Err(Error::new("this process left the job when the thread that called `mpi::replicas` ended"));
        }
        let (world, tag) = (SimpleCommunicator::world(), i32::from(tag));
        mpi::request::scope(|scope| {
            let mut sends = Vec::new();
            for (to, bytes) in outgoing {
                let to = world.process_at_rank(*to as i32);
                let send = |piece| WaitGuard::from(to.immediate_send_with_tag(scope, piece, tag));
                sends.extend(bytes.chunks(PIECE_BYTES).map(send));
            }
            for (from, room) in incoming {
                for piece in room.chunks_mut(PIECE_BYTES) {
                    let (message, status) = world.process_at_rank(*from as i32).matched_probe();
                    if status.tag() != tag || status.count(u8::equivalent_datatype()) as usize != piece.len() {
                        end_job(&out_of_step(*from));
                    }
                    message.matched_receive_into(piece);
                }
            }
        });
        Ok(())
    }

    fn abandon(&self, error: &Error) {
        end_job(error)
    }
}

/// For an error in the middle of a run, when the other ranks can't be told.
fn end_job(error: &Error) -> ! {
    let world = SimpleCommunicator::world();
    eprintln!("error on rank {}: {error}", world.rank());
    world.abort(1)
}
