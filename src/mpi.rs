//! Replicas across machines, one for each rank of an MPI job.

use std::cell::OnceCell;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::thread::{self, ThreadId};

use mpi::Threading;
use mpi::attribute::CommAttribute;
use mpi::environment::{self, Universe};
use mpi::request::WaitGuard;
use mpi::topology::SimpleCommunicator;
use mpi::traits::{AnyCommunicator, Communicator, Destination, Equivalence, Source};
use popart_core::replicas::{Transport, out_of_step};

use crate::{Error, Replicas, Result};

/// MPI counts in `int`s, so a longer message goes in pieces.
const PIECE_BYTES: usize = 1 << 30;

/// A replica for each rank of the job that `mpirun` started, for [`SessionOptions::replicas`](crate::SessionOptions::replicas).
///
/// Every rank must call it. The replicas talk on a duplicate of the world communicator, apart from the program's own
/// messages.
///
/// A program that has initialised MPI also finalises it. Otherwise the first call initialises MPI, and finalises it
/// when the thread that made that call ends. Either way, a rank that then still needs this one gets an error.
pub fn replicas() -> Result<Replicas> {
    static REPLICAS: OnceLock<Result<Replicas>> = OnceLock::new();
    REPLICAS.get_or_init(join).clone()
}

fn join() -> Result<Replicas> {
    thread_local!(static UNIVERSE: OnceCell<Universe> = const { OnceCell::new() });

    if environment::is_finalized() {
        return Err(finalised());
    }
    if let Some((universe, _)) = mpi::initialize_with_threading(Threading::Serialized) {
        UNIVERSE.with(|cell| _ = cell.set(universe));
    }
    let own = &*Box::leak(Box::new(SimpleCommunicator::world().duplicate()));
    SimpleCommunicator::world().set_attr(Duplicate(own));

    let is_shared = environment::threading_support() >= Threading::Serialized;
    let access = if is_shared { Access::AnyThread } else { Access::Only(thread::current().id()) };
    let transport = Arc::new(Ranks(Mutex::new(access)));
    let [count, rank, on_host] = [own.size(), own.rank(), own.split_shared(0).size()].map(|it| it as usize);
    let replicas = Replicas::in_processes(count, rank, on_host, transport.clone());
    SimpleCommunicator::self_comm().set_attr(Membership { own, replicas: replicas.clone(), transport });
    Ok(replicas)
}

fn finalised() -> Error {
    Error::new("MPI has been finalised, by the program or at the end of the thread that first called `mpi::replicas`")
}

/// The replicas' communicator. Its handle isn't `Send`, so threads find it as an attribute of the world's.
#[derive(Clone)]
struct Duplicate(&'static SimpleCommunicator);

impl CommAttribute for Duplicate {}

/// An attribute of `MPI_COMM_SELF`, which `MPI_Finalize` drops before it does anything else, whoever calls it.
#[derive(Clone)]
struct Membership {
    own: &'static SimpleCommunicator,
    replicas: Replicas,
    transport: Arc<Ranks>,
}

impl CommAttribute for Membership {}

impl Drop for Membership {
    fn drop(&mut self) {
        // A `Universe` frees the attributes' keys just before it finalises.
        SimpleCommunicator::world().set_attr(Duplicate(self.own));
        *self.transport.lock() = Access::AnyThread;
        // Finalising waits for every rank. Until they all leave, each thing that one asks of this rank is an error.
        while !self.replicas.leave() {}
        *self.transport.lock() = Access::Finalised;
    }
}

/// Who may call MPI.
enum Access {
    AnyThread,
    Only(ThreadId),
    Finalised,
}

/// Its lock keeps threads from calling MPI at once.
struct Ranks(Mutex<Access>);

impl Ranks {
    fn lock(&self) -> MutexGuard<'_, Access> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Transport for Ranks {
    fn exchange(&self, tag: u16, outgoing: &[(usize, &[u8])], incoming: &mut [(usize, &mut [u8])]) -> Result<()> {
        let access = self.lock();
        match *access {
            Access::Finalised => return Err(finalised()),
            Access::Only(thread) if thread != thread::current().id() => {
                return Err(Error::new(
                    "MPI was initialised for one thread: use the session on the thread that first called \
                     `mpi::replicas`, or initialise MPI with `Threading::Serialized`",
                ));
            }
            _ => (),
        }
        let (world, tag) = (SimpleCommunicator::world(), i32::from(tag));
        let Duplicate(own) = world.get_attr().expect("it is set before there is a transport");
        mpi::request::scope(|scope| {
            let mut sends = Vec::new();
            for (to, bytes) in outgoing {
                let to = own.process_at_rank(*to as i32);
                let send = |piece| WaitGuard::from(to.immediate_send_with_tag(scope, piece, tag));
                sends.extend(bytes.chunks(PIECE_BYTES).map(send));
            }
            for (from, room) in incoming {
                for piece in room.chunks_mut(PIECE_BYTES) {
                    let (message, status) = own.process_at_rank(*from as i32).matched_probe();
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
