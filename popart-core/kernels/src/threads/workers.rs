//! Worker threads, and how a job is handed to them.
//!
//! One atomic word, the gate, holds the job's number, whether it is open, and how many workers are inside it. The
//! caller posts a job and opens the gate. When the tasks run out, it shuts the gate and waits only for the workers
//! inside, so it never waits for one that is asleep.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use crate::partition::part_start;

/// How long a worker waits for the next job before it sleeps: longer than the gaps between one step's kernels.
const SPIN_TIMEOUT: Duration = Duration::from_micros(300);
/// How many times a waiting thread spins before it offers its core to others.
const SPINS: u32 = 256;

/// The gate's word counts the workers inside below this bit.
const OPEN: u64 = 1 << 23;
/// The gate's word counts jobs from this bit up.
const NEXT_JOB: u64 = OPEN << 1;

type Panic = Box<dyn Any + Send>;

pub struct Workers {
    shared: Arc<Shared>,
    handles: Vec<JoinHandle<()>>,
}

/// What the caller and the workers share.
struct Shared {
    gate: AtomicU64,
    /// The posted [`Job`], which lives while the gate is open or a worker is inside.
    job: AtomicPtr<()>,
    /// The next task of each worker's range.
    cursors: Box<[Cursor]>,
    shutdown: AtomicBool,
}

#[derive(Default)]
#[repr(align(128))] // Each in a cache line of its own.
struct Cursor(AtomicUsize);

struct Job<'a> {
    work: &'a (dyn Fn(usize, usize) + Sync),
    tasks: usize,
    workers: usize,
    /// Dropping a payload can panic, so all are kept until the workers have left.
    panics: Mutex<Vec<Panic>>,
}

/// An open gate. Dropping it shuts the gate and waits for those inside, so the job outlives them even in a panic.
struct JobGuard<'a> {
    gate: &'a AtomicU64,
}

impl Workers {
    /// Starts all but one of `threads`. If the system refuses some, the others do their share.
    pub fn start(threads: usize) -> Self {
        let shared = Arc::new(Shared {
            gate: AtomicU64::new(0),
            job: AtomicPtr::default(),
            cursors: (0..threads).map(|_| Cursor::default()).collect(),
            shutdown: AtomicBool::new(false),
        });
        let spawn = |worker| {
            let shared = Arc::clone(&shared);
            thread::Builder::new().name(format!("popart-{worker}")).spawn(move || shared.worker_loop(worker)).ok()
        };
        let handles = (1..threads).map_while(spawn).collect();
        Self { shared, handles }
    }

    /// Runs the tasks on the caller and `workers - 1` others, and gives their panics in the order that they came.
    pub fn run(&mut self, workers: usize, tasks: usize, work: &(dyn Fn(usize, usize) + Sync)) -> Vec<Panic> {
        let job = Job { work, tasks, workers, panics: Mutex::default() };
        let guard = self.shared.post(&job);
        self.handles.iter().take(workers - 1).for_each(|worker| worker.thread().unpark());
        job.work_as(0, &self.shared.cursors);
        drop(guard);
        job.panics.into_inner().unwrap_or_default()
    }
}

impl Drop for Workers {
    fn drop(&mut self) {
        self.shared.shutdown.store(true, Release);
        for worker in self.handles.drain(..) {
            worker.thread().unpark();
            _ = worker.join();
        }
    }
}

impl Drop for JobGuard<'_> {
    fn drop(&mut self) {
        self.gate.fetch_and(!OPEN, AcqRel);
        while !spin_until(|| self.gate.load(Acquire).is_multiple_of(OPEN)) {
            thread::yield_now();
        }
    }
}

impl Shared {
    fn post<'a>(&'a self, job: &'a Job<'_>) -> JobGuard<'a> {
        for (worker, cursor) in self.cursors[..job.workers].iter().enumerate() {
            cursor.0.store(job.first_task(worker), Relaxed);
        }
        self.job.store(std::ptr::from_ref(job).cast_mut().cast(), Relaxed);
        // This release publishes the cursors and the job to each worker that enters.
        self.gate.fetch_add(NEXT_JOB + OPEN, Release);
        JobGuard { gate: &self.gate }
    }

    /// Runs jobs until shutdown. Between them it spins, then yields, and after [`SPIN_TIMEOUT`] parks.
    fn worker_loop(&self, worker: usize) {
        let mut last_job = 0;
        let mut idle_since = Instant::now();
        while !self.shutdown.load(Acquire) {
            if spin_until(|| self.enter(&mut last_job)) {
                // SAFETY: this worker is inside the gate, so the caller keeps the job alive.
                let job = unsafe { &*self.job.load(Relaxed).cast::<Job<'_>>() };
                if worker < job.workers {
                    job.work_as(worker, &self.cursors);
                    idle_since = Instant::now();
                }
                self.gate.fetch_sub(1, Release);
            } else if idle_since.elapsed() < SPIN_TIMEOUT {
                thread::yield_now();
            } else {
                thread::park();
                idle_since = Instant::now();
            }
        }
    }

    /// Passes the gate, if it is open for a job other than the last.
    fn enter(&self, last_job: &mut u64) -> bool {
        let count_in = |gate| (gate & OPEN != 0 && gate / NEXT_JOB != *last_job).then_some(gate + 1);
        self.gate.fetch_update(Acquire, Relaxed, count_in).map(|gate| *last_job = gate / NEXT_JOB).is_ok()
    }
}

impl Job<'_> {
    fn first_task(&self, worker: usize) -> usize {
        part_start(self.tasks, self.workers, worker)
    }

    /// Runs the worker's own range of tasks, and then steals what is left of the others'.
    fn work_as(&self, worker: usize, cursors: &[Cursor]) {
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            for owner in (worker..self.workers).chain(0..worker) {
                let end = self.first_task(owner + 1);
                let claimed = std::iter::repeat_with(|| cursors[owner].0.fetch_add(1, Relaxed));
                claimed.take_while(|&task| task < end).for_each(|task| (self.work)(task, worker));
            }
        }));
        if let Err(panic) = outcome
            && let Ok(mut panics) = self.panics.lock()
        {
            panics.push(panic);
        }
    }
}

/// Whether `ready` came true within a few microseconds.
pub fn spin_until(mut ready: impl FnMut() -> bool) -> bool {
    (0..SPINS).any(|_| {
        let done = ready();
        if !done {
            std::hint::spin_loop();
        }
        done
    })
}
