//! Arithmetic on shapes, which is most of the nodes of an exported model.
//!
//! Small constants stay on the host, and nodes that read only those are computed there. Layers repeat the same few sums, so
//! each distinct one is computed once in a trace, and none reaches the graph.

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use crate::types::{TensorData, TensorInfo};

/// A constant with more elements is an ordinary tensor.
const MAX_ELEMENTS: usize = 64;

/// The ops that are folded where an input comes from shapes. Each moves numbers about, or is monotonic or convex in them
/// while no sign changes. So what a few lengths give says what those between them give.
const ON_SHAPES: &str = "Abs Add And Cast CastLike Ceil Concat Div Equal Expand Flatten Floor Gather Greater GreaterOrEqual \
    Identity Less LessOrEqual Max Min Mod Mul Neg Not Or Pow Reciprocal ReduceMax ReduceMin ReduceProd ReduceSum Reshape Round \
    Shape Size Slice Split Sqrt Squeeze Sub Transpose Unsqueeze Where";

/// What is known of a node whose outputs follow from its inputs alone.
#[derive(Clone, Copy)]
pub struct Foldable {
    /// A number that it shares with the nodes of the same op and attributes.
    pub function: usize,
    /// A bit for each input that mustn't come from shapes. The last stands for all later ones too.
    fixed: u32,
}

impl Foldable {
    /// `is_setting` tells for each input whether it may decide the outputs' shapes.
    pub fn new(op: &str, function: usize, is_setting: impl DoubleEndedIterator<Item = bool>) -> Self {
        // Whether a table is folded mustn't depend on its length, and any number at all may stand at an index.
        let settings = is_setting.rev().fold(0u32, |bits, is_setting| bits << 1 | u32::from(is_setting));
        let indices = u32::from(op == "Gather") << 1;
        Self {
            function,
            fixed: if ON_SHAPES.split(' ').any(|other| other == op) { settings | indices } else { u32::MAX },
        }
    }
}

/// A small constant of one trace.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Constant {
    /// Equal constants have equal numbers.
    number: u32,
    /// Whether it comes from a tensor's shape, and so may differ in the next trace.
    pub from_shapes: bool,
}

/// The numbers of a node's inputs or outputs.
type Numbers = SmallVec<[Option<u32>; 5]>;

/// The small constants of one trace, and what nodes have made of them.
pub struct Constants {
    values: Vec<TensorData>,
    numbers: FxHashMap<TensorData, u32>,
    /// A call that can't be folded has no outputs.
    results: FxHashMap<Call, Option<Numbers>>,
    /// All that has been computed from shapes, unless something has been in a way that this doesn't show.
    pub arithmetic: Option<Vec<f64>>,
}

/// A node whose inputs are small constants.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Call {
    function: usize,
    inputs: Numbers,
    from_shapes: bool,
}

impl Call {
    /// A node on these inputs, if it may be folded. One that `reads_shape` has no use for its input's value.
    pub fn new(
        node: Foldable,
        inputs: impl Iterator<Item = Option<Option<Constant>>>,
        reads_shape: bool,
    ) -> Option<Self> {
        let (mut numbers, mut from_shapes) = (Numbers::new(), false);
        for (position, input) in inputs.enumerate() {
            let input = input?;
            if input.is_some_and(|it| it.from_shapes) && !reads_shape {
                (node.fixed >> position.min(31) & 1 == 0).then_some(())?;
                from_shapes = true;
            }
            numbers.push(input.map(|it| it.number));
        }
        Some(Self { function: node.function, inputs: numbers, from_shapes })
    }
}

impl Constants {
    pub fn new() -> Self {
        let (values, numbers, results) = Default::default();
        Self { values, numbers, results, arithmetic: Some(Vec::new()) }
    }

    /// Whether a constant of this type and shape stays on the host. Halves don't, as they may have excess precision.
    pub fn takes(info: &TensorInfo) -> bool {
        info.elements() <= MAX_ELEMENTS && !info.data_type().is_half()
    }

    pub fn intern(&mut self, data: &TensorData, from_shapes: bool) -> Constant {
        let number = self.numbers.get(data).copied().unwrap_or_else(|| {
            self.values.push(data.clone());
            *self.numbers.entry(data.clone()).or_insert(self.values.len() as u32 - 1)
        });
        Constant { number, from_shapes }
    }

    pub fn get(&self, constant: Constant) -> &TensorData {
        &self.values[constant.number as usize]
    }

    /// Whether a call has been tried.
    pub fn has_tried(&self, call: &Call) -> bool {
        self.results.contains_key(call)
    }

    /// Keeps the outputs of a call of `op`, or that it has none which are small constants.
    pub fn keep(&mut self, op: &str, call: &Call, outputs: Option<Vec<TensorData>>) {
        // A table of floats, such as the angles of a position, follows no line from one length to the next.
        let is_table = |data: &TensorData| data.data_type().is_float() && data.info().elements() > 1;
        let outputs = outputs.filter(|outputs| !(call.from_shapes && outputs.iter().any(is_table)));
        if let (Some(outputs), Some(arithmetic), true) = (&outputs, &mut self.arithmetic, call.from_shapes) {
            let elements = |data: &TensorData| data.to_f64s().unwrap_or_default();
            arithmetic.extend(
                outputs.iter().flat_map(elements).flat_map(|it| [it, f64::from(it < 0.0), f64::from(it > 0.0)]),
            );
            let hidden = |left: f64, right: f64| match op {
                // Two lengths that differ at both ends of a range can still cross inside it.
                "Equal" => Some(f64::from(left < right)),
                // A rounded quotient can touch a line at three points, though the exact one is a curve.
                "Div" | "Mod" => Some(left / right),
                _ => None,
            };
            if let [Some(left), Some(right)] = call.inputs[..] {
                let [left, right] = [left, right].map(|number| elements(&self.values[number as usize]));
                arithmetic
                    .extend(left.iter().flat_map(|&left| right.iter().filter_map(move |&right| hidden(left, right))));
            }
        }
        let numbers = outputs.map(|outputs| outputs.iter().map(|data| Some(self.intern(data, false).number)).collect());
        self.results.insert(call.clone(), numbers);
    }

    /// The outputs of a call that has been tried, if it could be folded.
    pub fn outputs(&self, call: &Call) -> Option<impl Iterator<Item = Constant>> {
        let (numbers, from_shapes) = (self.results.get(call)?.as_ref()?, call.from_shapes);
        Some(numbers.iter().flatten().map(move |&number| Constant { number, from_shapes }))
    }
}
