//! Sessions: a model, its weights and its compiled programs, on a device.

mod arrays;
mod averaged;
mod builder;
mod cache;
mod checkpoint;
mod connect;
mod declare;
mod derived;
mod execute;
mod families;
mod files;
mod fit;
mod frozen;
mod functions;
mod host;
mod inference;
mod linked;
mod logging;
mod metrics;
mod named;
mod pipelined;
mod profile;
mod quantized;
mod random;
mod remote;
mod replicated;
mod run;
mod sharing;
mod specialise;
mod stages;
mod state;
mod step_io;
mod store;
mod summary;
mod training;
mod watch;
mod weights;

use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

pub(crate) use arrays::owned_inputs;
pub use arrays::{InputArray, Inputs, Lent, OutputArray, Outputs, Sequence};
pub use builder::SessionBuilder;
pub(crate) use files::keep_from_nan;
pub use files::{StagedFile, WeightFile};
pub use fit::converted_input;
pub use inference::InferenceSession;
pub use logging::set_log_level;
pub use named::Arrays;
pub use replicated::Replica;
pub use sharing::SharedWeights;
pub use step_io::StepIo;
pub use training::TrainingSession;

use crate::compile::{Compiled, Compiler, Entry, SessionOptions, Setup, Trains};
use crate::devices::Device;
use crate::runtime::Workspace;
use crate::trace::Model;
use crate::types::{ErrorKind, Result, TensorData, ensure, lock};
use linked::Linked;

/// What inference and training sessions have in common. Both dereference to it.
///
/// It traces and compiles its model for each new set of input shapes, and keeps the programs in a bounded cache.
pub struct Session {
    shared: Arc<Shared>,
    store: store::Store,
    /// Where its weights and buffers live, unless they are its own.
    sharing: Option<sharing::Member>,
    functions: functions::Functions,
    workspace: Workspace,
    /// The programs that ran last, the latest first, which are found without the cache's lock.
    recent: Vec<Arc<Linked>>,
    /// Its derived buffers.
    held: derived::Held,
    loans: Loans,
    /// What the stages of the last call gave, whose arrays the next call uses again.
    spare: linked::StageResults,
    random: random::Stream,
    watch: watch::Watch,
    cancelled: Arc<AtomicBool>,
    /// The setup's device, with this replica's threads.
    device: Device,
    /// The other replicas of this process.
    others: Vec<Session>,
}

/// What the run that is under way is lent, besides its inputs and variables.
#[derive(Default)]
struct Loans {
    derived: Vec<TensorData>,
    /// What it takes from the stages before it.
    carried: Vec<TensorData>,
}

/// What a session shares with its forks.
struct Shared {
    compiler: Compiler,
    cache: Mutex<cache::Cache>,
    catalogue: Mutex<store::Catalogue>,
    derivations: Mutex<derived::Derivations>,
    families: families::Families,
}

impl Shared {
    /// Ties a program to variables that the catalogue has, and to the buffers that are derived from them.
    fn link(&self, compiled: Arc<Compiled>) -> Result<Linked> {
        let (mut catalogue, plan) = (lock(&self.catalogue), |program: &_| self.compiler.plan(program));
        let derived = lock(&self.derivations).link(&compiled.executable.program, &catalogue, plan)?;
        let linked = Linked::new(compiled, &catalogue, &derived);
        let store::Catalogue { variables, changed, .. } = &mut *catalogue;
        changed.extend(linked.variables.iter().filter(|it| it.is_written).map(|it| variables[it.number].name.clone()));
        Ok(linked)
    }
}

/// Stops a session's run from another thread.
#[derive(Clone, Debug)]
pub struct Canceller(Arc<AtomicBool>);

impl Canceller {
    /// Makes the run that is under way fail at the next round of a loop, or else the next run fail as it starts.
    pub fn cancel(&self) {
        self.0.store(true, Ordering::Relaxed);
    }
}

impl Session {
    /// The first of `entries` is the one that `prepare_device` compiles.
    fn new(mut setup: Setup, entries: Vec<Entry>, trains: Box<Trains>) -> Result<Self> {
        logging::follow_environment()?;
        setup.device.pool()?;
        let replicas = setup.options.replicas.clone();
        replicas.check()?;
        if replicas.count() > 1 {
            setup.device = setup.device.divided(replicas.local().len(), replicas.processes_on_host());
        }
        let cache = Mutex::new(cache::Cache::new(setup.options.program_cache_bytes));
        let store = store::Store::new(setup.options.seed, (replicas.count() > 1).then_some(replicas.local().start));
        let compiler = Compiler::new(setup, entries, trains)?;
        let (catalogue, derivations, families) = Default::default();
        let shared = Shared { compiler, cache, catalogue, derivations, families };
        Ok(Self::from_parts(Arc::new(shared), store, functions::Functions::default()).with_replicas())
    }

    fn from_parts(shared: Arc<Shared>, store: store::Store, functions: functions::Functions) -> Self {
        let (workspace, recent, held, loans, spare, watch, cancelled, others) = Default::default();
        let (device, random) = (shared.compiler.setup.device.clone(), random::Stream::new(store.seed));
        Self {
            shared,
            store,
            sharing: None,
            functions,
            workspace,
            recent,
            held,
            loans,
            spare,
            random,
            watch,
            cancelled,
            device,
            others,
        }
    }

    /// A session with the same weights, programs, host functions and state, and its own random numbers.
    fn forked(&self) -> Result<Self> {
        ensure!(self.options().replicas.processes().is_none(), "a session whose replicas are MPI ranks can't fork");
        let cancelled = Arc::default();
        let copy = |replica: &Self| Self {
            device: replica.device.clone(),
            cancelled: Arc::clone(&cancelled),
            sharing: replica.sharing.clone(),
            ..Self::from_parts(self.shared.clone(), replica.store.clone(), replica.functions.clone())
        };
        let mut fork = Self { others: self.others.iter().map(copy).collect(), ..copy(self) };
        fork.set_random_seed(self.random.seed_for_fork()).map(|()| fork)
    }

    fn setup(&self) -> &Setup {
        &self.shared.compiler.setup
    }

    /// The model that it runs.
    pub fn model(&self) -> &Model {
        &self.setup().model
    }

    /// The options that it was built with.
    pub fn options(&self) -> &SessionOptions {
        &self.setup().options
    }

    /// Compiles now instead of at the first run, if the model or its [`InputShapeInfo`](crate::compile::InputShapeInfo) fixes every input's shape, and
    /// no shape depends on their values.
    pub fn prepare_device(&mut self) -> Result<()> {
        self.shared.compiler.check_codelets()?;
        let Ok(inputs) = self.setup().declared_inputs() else { return Ok(()) };
        match self.specialise_for(self.anchored(0), &inputs, None) {
            Err(error) if error.kind() == ErrorKind::NeedsValues => Ok(()),
            linked => self.check_runnable(&linked?),
        }
    }

    /// The printed form of the program that last ran or was compiled: one task a line, with types, shapes and sources. It
    /// is for reading, and may change in any release.
    ///
    /// If there is none yet, one is compiled as for [`profile`](Self::profile). A model whose shapes depend on values may
    /// have several programs, which are given in the order that they run.
    pub fn program(&mut self) -> Result<String> {
        let latest = self.latest()?;
        let programs = latest.stages.iter().map(|stage| &stage.program).chain([&latest]);
        Ok(programs.map(|linked| linked.executable.program.to_string()).collect::<Vec<_>>().join("\n"))
    }

    /// The program that last ran or was compiled, or else one for the declared shapes.
    fn latest(&mut self) -> Result<Arc<Linked>> {
        match self.recent.first() {
            Some(linked) => Ok(linked.clone()),
            None => self.specialise_for(self.anchored(0), &self.setup().declared_inputs()?, None),
        }
    }

    /// A handle with which another thread can stop a run. The weights stay as they were before that run.
    pub fn canceller(&self) -> Canceller {
        Canceller(self.cancelled.clone())
    }
}

impl fmt::Debug for Session {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Setup { model, device, .. } = self.setup();
        f.debug_struct("Session").field("model", model).field("device", device).finish_non_exhaustive()
    }
}
