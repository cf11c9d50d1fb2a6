//! The graphs that are open on this thread.
//!
//! A recorder holds a main graph and the subgraphs that are being written inside it, as a stack of frames. The last
//! recorder is the active one. No borrow of them is held while users' code runs.

use std::cell::RefCell;
use std::num::NonZeroU32;
use std::panic::Location;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use rustc_hash::{FxHashMap, FxHashSet};

use super::values::Values;
use crate::ir::{FrameId, Graph, GraphId, Handle, Kind, Node, Tensor, TensorId, Variable, Way};
use crate::types::{Error, Marks, Origin, Result, Source, TensorData, TensorInfo, bail, ensure};

/// The deepest that subgraphs can nest.
pub const MAX_DEPTH: usize = 64;

/// How a graph is recorded.
#[derive(Clone, Default)]
pub struct Settings {
    /// Whether it is for training or for evaluation, if that is known yet.
    pub training: Option<bool>,
    /// Which ops are recorded as their expansions.
    pub expansion: Expansion,
    /// The values of its inputs and variables, for what needs them to find a shape.
    pub values: Option<Arc<Values>>,
    /// Who computes the values that decide shapes, unless they are constant.
    pub evaluation: Evaluation,
    /// Whether nothing will ask for a file's inner tensors, so that they need no names and equal ones can be one.
    pub omits_names: bool,
    /// Whether the ops that allow it keep halves in `f32` from one to the next.
    pub excess_precision: bool,
    /// The ops that expand into primitives of their own.
    pub layer_kernels: LayerKernels,
    /// What holds some variables in another form.
    pub substitute: Option<Arc<Substitute>>,
}

/// Is given each variable, and its name within the enclosing `as "…"`s. It records what stands for the variable and gives
/// that, or gives `None` to have it declared as it is.
pub type Substitute = dyn Fn(&Variable, &str) -> Result<Option<Tensor>> + Send + Sync;

/// The layers that only some devices have a kernel for.
#[derive(Clone, Copy, Debug, Default)]
pub struct LayerKernels {
    /// Scaled dot-product attention.
    pub attention: bool,
    /// All the steps of a recurrent layer.
    pub recurrence: bool,
}

/// Who computes a value that decides a shape.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Evaluation {
    /// The trace itself, from its [`Values`] and with plain kernels.
    #[default]
    Plain,
    /// The [evaluator](super::with_evaluator). The graph will compute it again.
    Repeated,
    /// The evaluator, from whose results the graph will go on.
    Staged,
}

/// Which ops are recorded as their expansions.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Expansion {
    /// Only the inline ones.
    #[default]
    None,
    /// Those that say nothing of their gradient, and have no other way to run.
    WithoutGradient,
    /// All that can be, unless they have been given another way.
    All,
    /// Those whose first way in this order it is. The others are given theirs.
    Preferring(&'static [Way]),
}

/// Something outside a subgraph that it uses, and that becomes one of its inputs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Outer {
    Tensor(FrameId, TensorId),
    Variable(NonZeroU32),
}

/// A graph that is being written.
pub(super) struct Frame {
    pub id: FrameId,
    pub graph: Graph,
    /// What stands here for things outside, and the order in which those that aren't constants were first used.
    pub stand_ins: FxHashMap<Outer, TensorId>,
    pub captured: Vec<Outer>,
    /// The latest value of each variable that is declared or assigned here.
    pub assigned: FxHashMap<NonZeroU32, TensorId>,
    /// The values that have been computed while tracing.
    pub known: FxHashMap<TensorId, TensorData>,
    /// For each tensor up to the last that was asked about, whether it follows from constants alone.
    pub is_constant: Vec<bool>,
}

impl Frame {
    fn new(id: GraphId) -> Self {
        static FRAMES: AtomicU32 = AtomicU32::new(0);
        Self {
            id: FrameId(FRAMES.fetch_add(1, Ordering::Relaxed)),
            graph: Graph::new(id),
            stand_ins: FxHashMap::default(),
            captured: Vec::new(),
            assigned: FxHashMap::default(),
            known: FxHashMap::default(),
            is_constant: Vec::new(),
        }
    }
}

/// What the blocks around the running graph code have set.
#[derive(Clone, Default)]
pub(super) struct Scope {
    /// The names of the enclosing `as "…"`s, each followed by a dot.
    pub prefix: String,
    /// Where the enclosing graph functions and `as "…"`s were called, outermost first.
    pub calls: Vec<&'static Location<'static>>,
    pub marks: Marks,
    /// The op that is being expanded or replayed, which takes the credit and the blame.
    pub pinned: Option<Origin>,
    /// The call that stands for the source of all that is recorded inside it.
    pub credited: Option<&'static Location<'static>>,
    /// Whether a name that has been made already means the same thing again.
    pub shares: bool,
    /// Whether something is waiting to catch an unwinding.
    pub is_guarded: bool,
}

#[derive(Default)]
pub(super) struct Recorder {
    pub settings: Settings,
    pub frames: Vec<Frame>,
    pub variables: Vec<Arc<Variable>>,
    /// The calls that led to each variable's declaration.
    pub declared_through: Vec<Vec<&'static Location<'static>>>,
    pub variable_numbers: FxHashMap<Arc<str>, NonZeroU32>,
    /// How many subgraphs have had each name.
    pub subgraph_names: FxHashMap<String, usize>,
    /// A number that rises with each side effect and each assignment.
    pub side_effects: usize,
    /// A number that rises whenever what is recorded may follow training mode.
    pub mode_uses: usize,
    pub scope: Scope,
    /// The layers that its origins are in.
    layers: RefCell<FxHashSet<Arc<str>>>,
    pub error: Option<Error>,
}

thread_local! {
    static RECORDERS: RefCell<Vec<Recorder>> = const { RefCell::new(Vec::new()) };
}

/// Opens a main graph, and makes it the active one.
pub(super) fn open(settings: Settings) -> FrameId {
    let main = Frame::new(GraphId::default());
    let id = main.id;
    let recorder = Recorder { settings, frames: vec![main], ..Recorder::default() };
    RECORDERS.with_borrow_mut(|recorders| recorders.push(recorder));
    id
}

/// Removes the recorder of this main graph.
pub(super) fn close(main: FrameId) -> Option<Recorder> {
    let remove = |recorders: &RefCell<Vec<Recorder>>| {
        let mut recorders = recorders.borrow_mut();
        let position = recorders.iter().rposition(|recorder| recorder.frames[0].id == main)?;
        Some(recorders.remove(position))
    };
    RECORDERS.try_with(remove).ok()?
}

/// Makes the recorder of this main graph the active one, unless graph code is running in another.
pub(super) fn activate(main: FrameId) {
    RECORDERS.with_borrow_mut(|recorders| {
        if recorders.last().is_some_and(|active| !active.scope.is_guarded)
            && let Some(position) = recorders.iter().rposition(|recorder| recorder.frames[0].id == main)
        {
            recorders[position..].rotate_left(1);
        }
    });
}

/// Activates the recorder that the first of these tensors belongs to, so that several builders can be used in turn.
pub(super) fn activate_for(tensors: impl IntoIterator<Item = Tensor>) {
    let frame = |tensor: Tensor| if let Handle::Value { frame, .. } = tensor.0 { Some(frame) } else { None };
    tensors.into_iter().find_map(frame).into_iter().for_each(activate);
}

/// Works on the active recorder.
pub(super) fn with<T>(work: impl FnOnce(&mut Recorder) -> T) -> Result<T> {
    let outcome = RECORDERS.with_borrow_mut(|recorders| recorders.last_mut().map(work));
    outcome.ok_or_else(|| Error::new("no graph is being built: ops belong in a model, or beside a Builder"))
}

/// Looks at a tensor in the graph that defines it.
pub(super) fn inspect<T>(tensor: Tensor, look: impl FnOnce(&Graph, TensorId) -> T) -> Result<T> {
    with(|recorder| recorder.locate(tensor).map(|(depth, id)| look(&recorder.frames[depth].graph, id)))?
}

/// A tensor's type and shape, if its graph is open and nothing is being recorded at this moment.
pub(super) fn describe(tensor: Tensor) -> Option<TensorInfo> {
    let find = |recorder: &Recorder| {
        recorder.locate(tensor).ok().map(|(depth, id)| recorder.frames[depth].graph.info(id).clone())
    };
    RECORDERS.with(|recorders| recorders.try_borrow().ok()?.iter().rev().find_map(find))
}

impl Recorder {
    pub fn frame(&mut self) -> &mut Frame {
        self.frames.last_mut().expect("there is a main graph")
    }

    pub fn scoped(&self, name: &str) -> Arc<str> {
        [&self.scope.prefix, name].concat().into()
    }

    pub fn origin(&self, op: &'static str, location: &'static Location<'static>) -> Origin {
        let (op, source, marks) = match &self.scope.pinned {
            Some(pinned) => (pinned.op, pinned.source.clone(), pinned.marks.within(self.scope.marks)),
            None => (op, Source::Code(self.scope.credited.unwrap_or(location)), self.scope.marks),
        };
        Origin { op, source, layer: self.layer(), marks }
    }

    /// The layer of what is recorded now. One that a file or another graph has pinned goes under the enclosing `as "…"`s.
    fn layer(&self) -> Option<Arc<str>> {
        let pinned = self.scope.pinned.as_ref().and_then(|origin| origin.layer.as_ref());
        let Some(enclosing) = self.scope.prefix.strip_suffix('.') else { return pinned.cloned() };
        let mut layers = self.layers.borrow_mut();
        let name = match pinned {
            Some(own) if layers.get(own).is_some_and(|known| Arc::ptr_eq(known, own)) => return Some(own.clone()),
            Some(inner) => &self.scoped(inner),
            None => enclosing,
        };
        if !layers.contains(name) {
            layers.insert(name.into());
        }
        layers.get(name).cloned()
    }

    /// The depth of the frame that defines a tensor, and its id there.
    pub fn locate(&self, tensor: Tensor) -> Result<(usize, TensorId)> {
        let Handle::Value { frame, id, .. } = tensor.0 else {
            bail!("a tensor was made while no graph was being built")
        };
        match self.frames.iter().rposition(|open| open.id == frame) {
            Some(depth) => Ok((depth, id)),
            None => bail!("a tensor belongs to another graph, or to a loop or a branch that has ended"),
        }
    }

    /// A tensor's id in the innermost frame, which captures it if need be.
    pub fn resolve(&mut self, tensor: Tensor) -> Result<TensorId> {
        let (depth, id) = self.locate(tensor)?;
        if depth == self.frames.len() - 1 {
            return Ok(id);
        }
        let (home, graph) = (self.frames[depth].id, &self.frames[depth].graph);
        let info = graph.info(id).clone();
        // A constant is copied in. So is the op that dequantises a weight, which must be beside its readers to be fused.
        let is_part = |input: &TensorId| {
            graph
                .producer(*input)
                .is_some_and(|node| matches!(&node.kind, Kind::Variable(it) if it.init.part_of.is_some()))
        };
        let is_copied = |node: &&Node| {
            matches!(node.kind, Kind::Constant(_))
                || node.inputs.first().is_some_and(is_part) && matches!(node.kind, Kind::Op(_))
        };
        let Some(node) = graph.producer(id).filter(is_copied).cloned() else {
            return Ok(self.capture(Outer::Tensor(home, id), info));
        };
        let inputs = node.inputs.iter().map(|&input| self.resolve(home.tensor(input))).collect::<Result<Vec<_>>>()?;
        let Frame { stand_ins, graph, .. } = self.frame();
        let copy = || graph.push(node.kind, &inputs, vec![info], node.origin).outputs[0];
        Ok(*stand_ins.entry(Outer::Tensor(home, id)).or_insert_with(copy))
    }

    pub fn capture(&mut self, outer: Outer, info: TensorInfo) -> TensorId {
        let frame = self.frame();
        *frame.stand_ins.entry(outer).or_insert_with(|| {
            frame.captured.push(outer);
            frame.graph.add_tensor(info)
        })
    }

    pub fn push(
        &mut self,
        kind: Kind,
        inputs: &[Tensor],
        outputs: Vec<TensorInfo>,
        mut origin: Origin,
    ) -> Result<Vec<Tensor>> {
        // It is a variable's mark, and would only tell apart ops that could share their code.
        origin.marks.remote = false;
        let inputs = inputs.iter().map(|&input| self.resolve(input)).collect::<Result<smallvec::SmallVec<[_; 4]>>>()?;
        self.side_effects += usize::from(kind.has_side_effect());
        let Frame { id, graph, .. } = self.frame();
        let outputs =
            graph.push(kind, &inputs, outputs, origin).outputs.iter().map(|&output| id.tensor(output)).collect();
        ensure!(graph.depth <= MAX_DEPTH, "subgraphs are nested more than {MAX_DEPTH} deep");
        Ok(outputs)
    }

    pub fn name(&mut self, tensor: Tensor, name: Arc<str>) -> Result<()> {
        let id = self.resolve(tensor)?;
        // The second call of a shared function leaves the first its names.
        self.frame().graph.add_name(name, id).or_else(|error| if self.scope.shares { Ok(()) } else { Err(error) })
    }

    /// Opens a subgraph, and gives its first inputs.
    pub fn open_frame(&mut self, id: GraphId, inputs: &[TensorInfo]) -> Result<Vec<Tensor>> {
        ensure!(self.frames.len() <= MAX_DEPTH, "subgraphs are nested more than {MAX_DEPTH} deep");
        let Frame { id, graph, .. } = self.frames.push_mut(Frame::new(id));
        Ok(inputs.iter().map(|info| id.tensor(graph.add_tensor(info.clone()))).collect())
    }

    /// An id that no other subgraph of this recording has.
    pub fn subgraph_id(&mut self, name: &str) -> GraphId {
        let count = self.subgraph_names.entry(name.into()).or_default();
        *count += 1;
        if *count == 1 { GraphId::new(name) } else { GraphId::new(&format!("{name}_{count}")) }
    }
}
