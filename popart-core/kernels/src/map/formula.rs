//! Building what a map computes, as a list of nodes in topological order.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use smallvec::SmallVec;

use super::accumulator::Operation;
use super::loops::{self, CHUNK, InnerLoop};
use super::{casts, floats, integers};
use crate::function::Function;
use crate::size::TOO_LARGE;
use crate::{DataType, Isa, Layout};

/// Elementwise functions of some inputs, and which of their values are written out.
///
/// It panics if it is given a [`Value`] of another formula.
#[derive(Debug)]
pub struct Formula {
    /// No other formula has this number, so none is a clone.
    id: u64,
    pub(crate) length: usize,
    pub(crate) isa: Isa,
    /// Each after those that it reads.
    pub(super) nodes: Vec<Node>,
    pub(super) outputs: Vec<Value>,
    pub(super) root_output: Option<Value>,
    /// What its functions cost beyond an addition each, in additions.
    pub(super) extra_work: usize,
    /// Halves, and the wide ones that were made of them.
    widened: Vec<(Value, Value)>,
    /// The results of `Less` on `f32`s, with their operands.
    comparisons: Vec<(Value, [Value; 2])>,
}

/// A value in a [`Formula`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Value {
    formula: u64,
    pub(super) node: usize,
    data_type: DataType,
}

#[derive(Clone, Debug)]
pub(super) struct Node {
    /// Bytes per element.
    pub size: usize,
    pub kind: NodeKind,
}

#[derive(Clone, Debug)]
pub(super) enum NodeKind {
    Input(Layout),
    Root,
    /// A chunk of equal elements.
    Constant(Box<[u8]>),
    /// A function and its operands. With fewer than three, the first is repeated.
    Op(Evaluation, [usize; 3]),
}

/// How a function is computed.
#[derive(Clone, Copy, Debug)]
pub(super) enum Evaluation {
    /// By a loop of its own.
    Loop(InnerLoop),
    /// By an [`Operation`], in one loop with its neighbours.
    Accumulator(Function),
}

impl Value {
    /// The type of its elements.
    pub fn data_type(self) -> DataType {
        self.data_type
    }
}

impl Formula {
    /// With no more inputs, outputs or functions than this, a map fits its registers and runs without allocating.
    pub const MAX_FUSED_OPS: usize = 32;

    /// An empty formula whose values each have `length` elements.
    pub fn new(length: usize, isa: Isa) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        assert!(length < TOO_LARGE, "a formula is too large");
        let id = NEXT_ID.fetch_add(1, Relaxed);
        Self {
            id,
            length,
            isa,
            nodes: Vec::new(),
            outputs: Vec::new(),
            root_output: None,
            extra_work: 0,
            widened: Vec::new(),
            comparisons: Vec::new(),
        }
    }

    /// Adds the next input.
    pub fn input(&mut self, data_type: DataType, layout: &Layout) -> Value {
        assert_eq!(layout.count(), self.length, "an input has the wrong number of elements");
        self.push(data_type, NodeKind::Input(layout.merged()))
    }

    /// The result of the kernel that the map runs [`after`](super::Bound::after). Ask for it once.
    pub fn root(&mut self, data_type: DataType) -> Value {
        self.push(data_type, NodeKind::Root)
    }

    /// A value whose every element is `element`.
    pub fn constant(&mut self, data_type: DataType, element: &[u8]) -> Value {
        assert_eq!(element.len(), data_type.size(), "a constant is one element");
        self.push(data_type, NodeKind::Constant(element.repeat(CHUNK).into()))
    }

    /// Applies a function. Panics if it doesn't take these types.
    pub fn apply(&mut self, function: Function, operands: &[Value]) -> Value {
        let types: SmallVec<[_; 3]> = operands.iter().map(|&operand| self.own(operand).data_type).collect();
        let result = function.result(&types).unwrap_or_else(|| panic!("{function:?} doesn't take {types:?}"));
        match function {
            Function::Bitcast(data_type) => Value { data_type, ..operands[0] },
            Function::Cast(to) => self.cast(operands[0], to),
            Function::Select => self.select(operands[0], operands[1], operands[2]),
            _ => {
                // Halves have no loops of their own. They are widened, and rounded back after each function.
                let wide: SmallVec<[_; 3]> = operands.iter().map(|&operand| self.widen(operand)).collect();
                let method = match (wide[0].data_type, Operation::of(function, 0)) {
                    (DataType::F32, Some(_)) => Evaluation::Accumulator(function),
                    (DataType::F32, None) => Evaluation::Loop(floats::of_f32(function, self.isa)),
                    (DataType::F64, _) => Evaluation::Loop(floats::of_f64(function, self.isa)),
                    (DataType::Bool, _) => Evaluation::Loop(integers::of_bools(function, self.isa)),
                    (data_type, _) => Evaluation::Loop(integers::of_integers(function, data_type, self.isa)),
                };
                self.extra_work += extra_work(function, wide[0].data_type);
                let value = self.op(if result == DataType::Bool { result } else { wide[0].data_type }, method, &wide);
                if function == Function::Less && wide[0].data_type == DataType::F32 {
                    self.comparisons.push((value, [wide[0], wide[1]]));
                }
                self.cast(value, result)
            }
        }
    }

    /// If `f32`s are both compared and selected, the mask stays in the accumulator and never becomes `bool`s.
    fn select(&mut self, condition: Value, then: Value, otherwise: Value) -> Value {
        let data_type = then.data_type;
        match self.comparisons.iter().find(|(result, _)| *result == condition) {
            Some(&(_, compared)) if data_type == DataType::F32 => {
                let mask = self.op(data_type, Evaluation::Accumulator(Function::Less), &compared);
                self.op(data_type, Evaluation::Accumulator(Function::Select), &[mask, then, otherwise])
            }
            _ => {
                let method = Evaluation::Loop(loops::select(data_type.size(), self.isa));
                self.op(data_type, method, &[condition, then, otherwise])
            }
        }
    }

    /// Adds the next output.
    pub fn output(&mut self, value: Value) {
        self.outputs.push(self.own(value));
    }

    /// Writes a value over the root, whose elements must be of the same size.
    pub fn output_to_root(&mut self, value: Value) {
        self.root_output = Some(self.own(value));
    }

    /// A new value that equals `value`.
    pub(super) fn copy(&mut self, value: Value) -> Value {
        self.op(value.data_type, Evaluation::Loop(loops::copy(value.data_type.size(), self.isa)), &[value])
    }

    /// Panics if the value is another formula's. Loops trust a value's type and node, and would otherwise read out of
    /// bounds.
    fn own(&self, value: Value) -> Value {
        assert_eq!(value.formula, self.id, "a value belongs to another formula");
        value
    }

    /// The value in the type that its functions are computed in.
    fn widen(&mut self, value: Value) -> Value {
        if !value.data_type.is_half() {
            return value;
        }
        if let Some(&(_, known)) = self.widened.iter().find(|(narrow, _)| *narrow == value) {
            return known;
        }
        let wide = self.cast(value, DataType::F32);
        self.widened.push((value, wide));
        wide
    }

    fn cast(&mut self, mut value: Value, to: DataType) -> Value {
        while value.data_type != to {
            let (reached, cast) = casts::first_cast(value.data_type, to, self.isa);
            value = self.op(reached, Evaluation::Loop(cast), &[value]);
        }
        value
    }

    fn op(&mut self, result: DataType, method: Evaluation, operands: &[Value]) -> Value {
        let from = [0, 1, 2].map(|index| operands.get(index).unwrap_or(&operands[0]).node);
        self.push(result, NodeKind::Op(method, from))
    }

    fn push(&mut self, data_type: DataType, kind: NodeKind) -> Value {
        self.nodes.push(Node { size: data_type.size(), kind });
        Value { formula: self.id, node: self.nodes.len() - 1, data_type }
    }
}

/// Roughly how many more additions a function is worth than one.
fn extra_work(function: Function, data_type: DataType) -> usize {
    use Function::*;
    match function {
        Exp | Expm1 | Log | Log1p | Tanh | Erf | Sigmoid | Gelu if data_type == DataType::F32 => 4,
        Div | Sqrt if data_type.is_float() => data_type.size() / 2,
        Exp | Expm1 | Log | Log1p | Tanh | Erf | Sigmoid | Gelu | Div | Rem | Pow => 16,
        Sin | Cos | Tan | Asin | Acos | Atan | Atan2 | Sinh | Cosh | Asinh | Acosh | Atanh => 16,
        _ => 0,
    }
}
