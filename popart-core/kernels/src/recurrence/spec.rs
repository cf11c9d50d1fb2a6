//! What a recurrence is asked to compute.

use crate::DataType;
use crate::matmul::{MatMulSpec, PackRight};
use crate::size::product;

/// What a step does with its gates. Each gate is the sum of a part from the input and a part from the state.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Cell {
    /// `h = tanh(gate)`.
    Tanh,
    /// `h = max(gate, 0)`.
    Relu,
    /// A gated recurrent unit whose reset gate scales what the state adds to the new gate, as in cuDNN and PyTorch.
    Gru,
    /// One whose reset gate scales the state before its product with the new gate's weights, as in Cho et al. (2014).
    GruResetFirst,
    /// Long short-term memory.
    Lstm,
}

impl Cell {
    /// Every one.
    pub const ALL: [Self; 5] = [Self::Tanh, Self::Relu, Self::Gru, Self::GruResetFirst, Self::Lstm];

    /// How many gates it has.
    pub fn gates(self) -> usize {
        match self {
            Self::Tanh | Self::Relu => 1,
            Self::Gru | Self::GruResetFirst => 3,
            Self::Lstm => 4,
        }
    }

    /// How many parts its state has: `h`, and perhaps `c`.
    pub fn parts(self) -> usize {
        if self == Self::Lstm { 2 } else { 1 }
    }

    /// Whether it has more [passes](Pass) than the forward one.
    pub fn is_trainable(self) -> bool {
        self != Self::GruResetFirst
    }

    /// How many values the backward pass needs of each unit, besides its state. They are the gates after their activations,
    /// in PyTorch's order, and a GRU's are followed by what its reset gate scales.
    pub fn kept_gates(self) -> usize {
        if self.gates() > 1 { 4 } else { 0 }
    }

    /// How many gradients the backward pass gives for each unit: that of what the state adds to each gate, and then that of
    /// what the input adds, if that differs.
    pub fn slots(self) -> usize {
        self.gates() * if self == Self::Gru { 2 } else { 1 }
    }
}

/// What a recurrence is run for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Pass {
    /// Its states, as `[parts, time, batch, directions, hidden]`.
    Forward,
    /// The same, and then its [kept gates](Cell::kept_gates) as further parts.
    Training,
    /// Backpropagation through time, which gives `[time + 1, batch, directions, slots, hidden]`.
    ///
    /// The [slots](Cell::slots) of each step have the gradients of its gates, and the first ones of the last row have that
    /// of the first state. In place of `x` it reads what `Training` gave, and in place of the biases the states' gradient.
    Backward,
}

/// A kind of recurrent layer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Layer {
    /// What a step does.
    pub cell: Cell,
    /// Whether the gates lie in ONNX's order, and not in PyTorch's.
    pub onnx_order: bool,
    /// Whether the first direction runs from the last step to the first. A second one always does.
    pub reverse: bool,
    /// What it is run for.
    pub pass: Pass,
}

impl Layer {
    /// Where each gate lies: reset, update and new, or input, forget, cell and output.
    pub fn places(self) -> &'static [usize] {
        match (self.cell.gates(), self.onnx_order) {
            (3, true) => &[1, 0, 2],
            (4, true) => &[0, 2, 3, 1],
            (gates, _) => &[0, 1, 2, 3][..gates],
        }
    }

    /// Whether a direction runs from the last step to the first.
    pub fn is_reversed(self, direction: usize) -> bool {
        self.reverse || direction > 0
    }
}

/// A [`Pass`] through a recurrent layer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)] // The lengths of the axes of those names.
pub struct RecurrenceSpec {
    pub layer: Layer,
    pub time: usize,
    pub batch: usize,
    pub directions: usize,
    pub hidden: usize,
}

/// What a recurrence reads. All are contiguous.
#[derive(Clone, Copy, Debug)]
pub struct RecurrenceOperands<'a> {
    /// What the input adds to the gates: `f32`s of `[time, batch, directions, gates * hidden]`.
    pub x: &'a [u8],
    /// The state's weights, as [`RecurrenceSpec::packing`] leaves them.
    pub weights: &'a [u8],
    /// The input's bias and the state's: `f32`s of `[directions, 2, gates * hidden]`.
    pub biases: &'a [u8],
    /// The first state: `f32`s of `[parts, directions, batch, hidden]`.
    pub first: &'a [u8],
    /// An `i64` for each sequence of the batch. At that time and after it, the sequence keeps its state.
    pub lengths: Option<&'a [u8]>,
}

impl RecurrenceSpec {
    /// The one whose `x` and first state have these shapes, if they have the axes for that.
    pub fn of(layer: Layer, x: &[usize], first: &[usize]) -> Option<Self> {
        let (&time, &[_, directions, batch, hidden]) = (x.get(usize::from(layer.pass == Pass::Backward))?, first)
        else {
            return None;
        };
        Some(Self { layer, time, batch, directions, hidden })
    }

    /// The same layer, run for something else.
    pub fn with_pass(self, pass: Pass) -> Self {
        Self { layer: Layer { pass, ..self.layer }, ..self }
    }

    /// The shape of what it gives.
    pub fn result_shape(&self) -> [usize; 5] {
        let Self { layer: Layer { cell, pass, .. }, time, batch, directions, hidden } = *self;
        match pass {
            Pass::Forward => [cell.parts(), time, batch, directions, hidden],
            Pass::Training => [cell.parts() + cell.kept_gates(), time, batch, directions, hidden],
            Pass::Backward => [time.saturating_add(1), batch, directions, cell.slots(), hidden],
        }
    }

    /// The shapes of `x`, the weights before they are packed, the biases and the first state.
    pub fn operand_shapes(&self) -> [Vec<usize>; 4] {
        let Self { layer: Layer { cell, pass, .. }, time, batch, directions, hidden } = *self;
        let width = product([cell.gates(), hidden]);
        let [x, biases] = match pass {
            Pass::Backward => [Pass::Training, Pass::Forward].map(|pass| self.with_pass(pass).result_shape().into()),
            _ => [vec![time, batch, directions, width], vec![directions, 2, width]],
        };
        [x, vec![directions, width, hidden], biases, vec![cell.parts(), directions, batch, hidden]]
    }

    /// The packing of the state's weights, which are `f32`s of `[directions, gates * hidden, hidden]`.
    pub fn packing(&self, isa: crate::Isa) -> PackRight {
        let (gates, hidden) = (self.layer.cell.gates(), self.hidden);
        PackRight::new(
            &match self.layer.pass {
                Pass::Backward => MatMulSpec::contiguous(
                    DataType::F32,
                    &[1, gates * hidden],
                    &[self.directions, gates * hidden, hidden],
                ),
                _ => MatMulSpec::contiguous(DataType::F32, &[1, hidden], &[self.directions * gates, hidden, hidden])
                    .with_right_transposed(hidden),
            },
            isa,
        )
    }
}
