//! A file's graph with its names resolved and its attributes read, so that tracing it again costs little.

use std::cell::{Cell, RefCell};

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::folding::{Call, Constant, Constants, Foldable};
use super::values::{Sequence, Value, Values, tensors};
use crate::ir::Tensor;
use crate::ops::basis::converted;
use crate::ops::maximum;
use crate::trace::{
    Expansion, Settings, TensorSpec, attempt, constant, fail, marked, omits_names, open_graph, or_fail, side_effects,
    trace, with_origin,
};
use crate::types::{DataType, ErrorKind, Marks, Origin, Result, TensorData, bail, ensure};

/// The number of a value. Those of all a model's graphs are counted together.
pub type Slot = usize;

/// What a node does, once its attributes have been read.
pub type Handler = Box<dyn Fn(Node<'_>) -> Result<Vec<Value>> + Send + Sync>;

/// A graph, or the body of a function at one of its calls.
#[derive(Default)]
pub struct Body {
    pub inputs: Vec<Slot>,
    /// How many of the last of those have an initializer. Until the format's fourth version, each had to be listed there.
    pub defaults: usize,
    pub instructions: Vec<Instruction>,
    pub outputs: Vec<Slot>,
    /// What a subgraph says of its inputs and outputs.
    pub declared_inputs: Vec<TensorSpec>,
    pub declared_outputs: Vec<TensorSpec>,
}

impl Body {
    /// Checks that it takes so many inputs, and gives at least so many outputs.
    pub fn expect_ports(&self, inputs: usize, outputs: usize) -> Result<()> {
        let (most, given) = (self.inputs.len(), self.outputs.len());
        ensure!(
            (most - self.defaults..=most).contains(&inputs),
            "its graph takes {most} inputs, but is given {inputs}"
        );
        ensure!(given >= outputs, "its graph gives {given} outputs, but {outputs} are needed");
        Ok(())
    }
}

/// A node, ready to be recorded.
pub struct Instruction {
    pub origin: Origin,
    /// These hold for the nodes of its subgraphs too, unless those have their own.
    pub marks: Marks,
    pub inputs: Vec<Option<Slot>>,
    pub outputs: Vec<Option<Slot>>,
    pub action: Handler,
    pub foldable: Option<Foldable>,
}

impl Instruction {
    fn reads_only_shape(&self) -> bool {
        self.foldable.is_some() && matches!(self.origin.op, "Shape" | "Size" | "SequenceLength")
    }
}

/// What a slot holds.
#[derive(Clone)]
enum Held {
    Tensor(Tensor),
    Constant(Constant),
    Sequence(Sequence),
    Nothing,
}

impl From<Value> for Held {
    fn from(value: Value) -> Self {
        match value {
            Value::Tensor(tensor) => Self::Tensor(tensor),
            Value::Sequence(sequence) => Self::Sequence(sequence),
            Value::Nothing => Self::Nothing,
        }
    }
}

/// All that decides a pure node's outputs: its function, its marks, the graph that it is recorded in, and its inputs.
type Expression = (usize, Marks, u32, SmallVec<[Option<Input>; 4]>);

type Recorded = RefCell<FxHashMap<Expression, SmallVec<[Held; 1]>>>;

#[derive(PartialEq, Eq, Hash)]
enum Input {
    Tensor(Option<u64>),
    Constant(Constant),
}

/// The values of one trace.
pub struct Frame {
    slots: RefCell<Vec<Held>>,
    constants: RefCell<Constants>,
    /// The outputs of the nodes so far, if nothing will tell apart those that compute the same. Exporters repeat many.
    recorded: Option<Recorded>,
    /// Whether control flow is being unrolled while tracing, because its shapes aren't static.
    is_unrolling: Cell<bool>,
}

impl Frame {
    pub fn new(slots: usize) -> Self {
        Self {
            slots: RefCell::new(vec![Held::Nothing; slots]),
            constants: RefCell::new(Constants::new()),
            recorded: omits_names().then(RefCell::default),
            is_unrolling: Cell::new(false),
        }
    }

    fn held(&self, slot: Slot) -> Held {
        self.slots.borrow()[slot].clone()
    }

    fn hold(&self, slot: Slot, held: Held) {
        self.slots.borrow_mut()[slot] = held;
    }

    pub fn has(&self, slot: Slot) -> bool {
        !matches!(self.held(slot), Held::Nothing)
    }

    /// A slot's value. A small constant is recorded now, in the graph that reads it.
    pub fn get(&self, slot: Slot) -> Value {
        match self.held(slot) {
            Held::Tensor(tensor) => Value::Tensor(tensor),
            Held::Constant(known @ Constant { from_shapes, .. }) => {
                let data = self.constants.borrow().get(known).clone();
                Value::Tensor(marked(Marks { from_shapes, ..Marks::default() }, || constant(data)))
            }
            Held::Sequence(sequence) => Value::Sequence(sequence),
            Held::Nothing => Value::Nothing,
        }
    }

    fn constant(&self, slot: Slot) -> Option<Constant> {
        if let Held::Constant(constant) = self.held(slot) { Some(constant) } else { None }
    }

    fn is_from_shapes(&self, input: &Option<Slot>) -> bool {
        input.and_then(|slot| self.constant(slot)).is_some_and(|constant| constant.from_shapes)
    }

    fn data(&self, slot: Slot) -> Option<TensorData> {
        Some(self.constants.borrow().get(self.constant(slot)?).clone())
    }

    pub fn set(&self, slot: Slot, value: Value) {
        self.hold(slot, value.into());
    }

    /// Fills a slot with a constant of the file.
    pub fn set_constant(&self, slot: Slot, data: &TensorData) {
        match Constants::takes(data.info()) {
            true => self.hold(slot, Held::Constant(self.constants.borrow_mut().intern(data, false))),
            false => self.hold(slot, Held::Tensor(constant(data))),
        }
    }

    /// All that has been computed from shapes, if that tells how the trace follows them.
    pub fn into_shape_arithmetic(self) -> Option<Vec<f64>> {
        self.constants.into_inner().arithmetic
    }

    /// Notes that a tensor's value is about to decide what is recorded. If it is constant, it may come from shapes in any way.
    fn note_decisive(&self, tensor: Tensor) {
        if tensor.constant_value().is_some() {
            self.constants.borrow_mut().arithmetic = None;
        }
    }

    /// Records a body, and gives its outputs.
    pub fn run(&self, body: &Body, inputs: Vec<Value>) -> Vec<Value> {
        body.inputs.iter().zip(inputs).for_each(|(&slot, value)| self.set(slot, value));
        let graph = open_graph();
        for instruction in body.instructions.iter().filter(|instruction| self.fold(instruction).is_none()) {
            let expression = self.expression(instruction, graph);
            let known = expression.as_ref().and_then(|(recorded, it)| recorded.borrow().get(it).cloned());
            let outputs = known.unwrap_or_else(|| {
                let (effects, outputs) = (side_effects(), self.record(instruction));
                if let Some((recorded, expression)) = expression.filter(|_| side_effects() == effects) {
                    recorded.borrow_mut().insert(expression, outputs.clone());
                }
                outputs
            });
            self.fill(instruction, outputs);
        }
        body.outputs.iter().map(|&slot| self.get(slot)).collect()
    }

    fn fill(&self, instruction: &Instruction, outputs: impl IntoIterator<Item = Held>) {
        for (slot, value) in instruction.outputs.iter().zip(outputs) {
            slot.iter().for_each(|&slot| self.hold(slot, value.clone()));
        }
    }

    /// What to look a node up by, and where.
    fn expression(&self, instruction: &Instruction, graph: u32) -> Option<(&Recorded, Expression)> {
        let input = |slot: &Option<Slot>| match self.held((*slot)?) {
            Held::Tensor(tensor) => Some(Input::Tensor(tensor.key())),
            Held::Constant(constant) => Some(Input::Constant(constant)),
            Held::Sequence(_) => Some(Input::Tensor(None)),
            Held::Nothing => None,
        };
        let (recorded, function) = (self.recorded.as_ref()?, instruction.foldable?.function);
        let inputs: SmallVec<_> = instruction.inputs.iter().map(input).collect();
        // A host scalar has no key, and neither has a sequence.
        (!inputs.contains(&Some(Input::Tensor(None))))
            .then_some((recorded, (function, instruction.marks, graph, inputs)))
    }

    fn record(&self, instruction: &Instruction) -> SmallVec<[Held; 1]> {
        // The tables that such a node makes, like the `0, 1, 2…` of a range, follow the lengths too.
        let is_table = matches!(instruction.origin.op, "Trilu" | "EyeLike");
        let from_shapes = is_table || instruction.inputs.iter().any(|input| self.is_from_shapes(input));
        let marks = Marks { from_shapes: from_shapes && instruction.foldable.is_some(), ..instruction.marks };
        self.note_decisive_inputs(instruction);
        let outputs = with_origin(instruction.origin.clone(), || marked(marks, || or_fail(self.apply(instruction))));
        let value =
            |value: Value| match instruction.reads_only_shape().then(|| value.tensor().ok()?.literal()).flatten() {
                Some(shape) => {
                    let is_of_weight = self.tensor(instruction.inputs[0]).is_some_and(Tensor::is_assignable);
                    Held::Constant(self.constants.borrow_mut().intern(&shape, !is_of_weight))
                }
                None => value.into(),
            };
        outputs.into_iter().flatten().map(value).collect()
    }

    fn tensor(&self, input: Option<Slot>) -> Option<Tensor> {
        if let Held::Tensor(tensor) = self.held(input?) { Some(tensor) } else { None }
    }

    fn note_decisive_inputs(&self, instruction: &Instruction) {
        // These read some inputs on the host without taking them as values.
        let decisive = match instruction.origin.op {
            "If" => 1,
            "Loop" => 2,
            "Range" => 3,
            _ => 0,
        };
        let tensors = instruction.inputs.iter().take(decisive).filter_map(|&input| self.tensor(input));
        tensors.for_each(|tensor| self.note_decisive(tensor));
        // A range's length is a quotient, which falls in uneven steps as its divisor grows.
        if instruction.origin.op == "Range" && instruction.inputs.last().is_some_and(|step| self.is_from_shapes(step)) {
            self.constants.borrow_mut().arithmetic = None;
        }
    }

    fn apply(&self, Instruction { action, inputs, outputs: slots, .. }: &Instruction) -> Result<Vec<Value>> {
        let outputs = action(Node { frame: self, inputs, outputs: slots, adapt: |input| input })?;
        let wanted = slots.iter().rposition(Option::is_some).map_or(0, |last| last + 1);
        ensure!(wanted <= outputs.len(), "it gives {} outputs, but the node has {wanted}", outputs.len());
        Ok(outputs)
    }

    /// Computes a node on the host, if its inputs and its outputs are all small constants.
    fn fold(&self, instruction: &Instruction) -> Option<()> {
        let input = |slot: &Option<Slot>| slot.map_or(Some(None), |slot| self.constant(slot).map(Some));
        let call =
            Call::new(instruction.foldable?, instruction.inputs.iter().map(input), instruction.reads_only_shape())?;
        if !self.constants.borrow().has_tried(&call) {
            let outputs = self.evaluate(instruction);
            self.constants.borrow_mut().keep(instruction.origin.op, &call, outputs);
        }
        self.fill(instruction, self.constants.borrow().outputs(&call)?.map(Held::Constant));
        Some(())
    }

    /// The outputs of a node that reads constants, if they are small. An error is left for when the node is recorded.
    fn evaluate(&self, instruction: &Instruction) -> Option<Vec<TensorData>> {
        let value = |tensor: Tensor| Constants::takes(&tensor.info()).then(|| tensor.constant_value())?;
        let values = || tensors(&self.apply(instruction).ok()?).ok()?.into_iter().map(value).collect();
        let mut outputs = None;
        trace(Settings { expansion: Expansion::All, ..Settings::default() }, || outputs = values()).ok().and(outputs)
    }
}

/// A node that is being traced. It yields the inputs that haven't been taken yet.
#[derive(Clone, Copy)]
pub struct Node<'a> {
    frame: &'a Frame,
    inputs: &'a [Option<Slot>],
    outputs: &'a [Option<Slot>],
    adapt: fn(Tensor) -> Tensor,
}

impl Node<'_> {
    /// How many outputs it lists.
    pub fn output_count(&self) -> usize {
        self.outputs.len()
    }

    /// Whether it has this output.
    pub fn wants(&self, output: usize) -> bool {
        self.outputs.get(output).is_some_and(Option::is_some)
    }

    /// Adds some lengths that it has worked out to the trace's arithmetic on shapes.
    pub fn note_lengths<const N: usize>(&self, lengths: [usize; N]) {
        self.frame.constants.borrow_mut().arithmetic.iter_mut().for_each(|all| all.extend(lengths.map(|it| it as f64)));
    }

    /// Whether the next input is given.
    pub fn has_next(&self) -> bool {
        self.inputs.first().is_some_and(|slot| slot.is_some_and(|slot| self.frame.has(slot)))
    }

    pub fn inputs_left(&self) -> usize {
        self.inputs.len()
    }

    /// Takes the next input, whatever it is.
    pub fn next_item(&mut self) -> Value {
        match self.inputs.split_off_first().copied().flatten().map_or(Value::Nothing, |slot| self.frame.get(slot)) {
            Value::Tensor(tensor) => Value::Tensor((self.adapt)(tensor)),
            other => other,
        }
    }

    /// Takes the next input as a value on the host. One that depends on the model's inputs specialises the trace.
    pub fn next_value(&mut self) -> Result<TensorData> {
        if let Some(data) = self.inputs.first().and_then(|slot| self.frame.data((*slot)?)) {
            self.inputs = &self.inputs[1..];
            return Ok(data);
        }
        let Some(tensor) = self.next().flatten() else { bail!("an input is missing") };
        self.frame.note_decisive(tensor);
        tensor.literal().map_or_else(|| tensor.value(), Ok)
    }

    /// Takes the next input as a length, or `least` if that is more. All smaller values then share one trace.
    pub fn next_length(&mut self, least: usize) -> Result<usize> {
        let data = match self.inputs.first().and_then(|&slot| self.frame.tensor(slot)) {
            Some(tensor) => {
                self.next();
                self.frame.note_decisive(tensor);
                maximum(converted(tensor, DataType::I64), least).value()?
            }
            None => self.next_value()?,
        };
        let [length] = data.to_i64s()?[..] else { bail!("expected one length, but found {}", data.info()) };
        let length = usize::try_from(length).map_or(least, |length| length.max(least));
        self.note_lengths([length]);
        Ok(length)
    }

    /// Records an action on a function of each input.
    pub fn with_inputs(self, adapt: fn(Tensor) -> Tensor, action: &Handler) -> Result<Vec<Value>> {
        action(Self { adapt, ..self })
    }

    /// Records one of its graphs, which must take as many inputs as are given.
    pub fn run_values(&self, body: &Body, inputs: Vec<Value>) -> Vec<Value> {
        self.frame.run(body, inputs)
    }

    /// The same for a graph of tensors.
    pub fn run(&self, body: &Body, inputs: &[Tensor]) -> Vec<Tensor> {
        let tensor = |value: &Value| value.tensor().unwrap_or_else(fail);
        self.run_values(body, inputs.to_vec().into_values()).iter().map(tensor).collect()
    }

    /// Records control flow for the device. If its shapes aren't static, `unroll` records the path that the data take.
    pub fn on_device_or<T>(
        &self,
        on_device: impl FnOnce() -> Result<T>,
        unroll: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        // Trying both ways at every level would take time exponential in the depth.
        if self.frame.is_unrolling.get() {
            return unroll();
        }
        attempt(on_device).flatten().or_else(|error| {
            if error.kind() == ErrorKind::Cancelled {
                return Err(error);
            }
            self.frame.is_unrolling.set(true);
            let outputs = attempt(unroll).flatten();
            self.frame.is_unrolling.set(false);
            outputs
        })
    }
}

impl Iterator for Node<'_> {
    type Item = Option<Tensor>;

    fn next(&mut self) -> Option<Self::Item> {
        (!self.inputs.is_empty()).then(|| match self.next_item() {
            Value::Nothing => None,
            value => Some(value.tensor().unwrap_or_else(fail)),
        })
    }
}
