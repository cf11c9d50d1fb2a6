//! What a recurrence is asked to compute.

use crate::DataType;
use crate::matmul::{MatMulSpec, Operand, PackRight};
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

/// The states of a recurrent layer after each step, as `[parts, time, batch, directions, hidden]`.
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
    /// The shape of the states.
    pub fn result_shape(&self) -> [usize; 5] {
        [self.layer.cell.parts(), self.time, self.batch, self.directions, self.hidden]
    }

    /// The packing of the state's weights, which are `f32`s of `[directions, gates * hidden, hidden]`.
    pub fn packing(&self, isa: crate::Isa) -> PackRight {
        let shape = [self.directions * self.layer.cell.gates(), self.hidden, self.hidden];
        let right = Operand::contiguous(DataType::F32, &shape, 1).transposed();
        PackRight::new(&MatMulSpec { right, ..MatMulSpec::contiguous(DataType::F32, &shape, &shape) }, isa)
    }

    /// Panics unless the operands and the result have these sizes, and the weights `packed_bytes` for each gate.
    pub(super) fn check_extents(&self, operands: &RecurrenceOperands<'_>, result: &[u8], packed_bytes: usize) {
        let Self { layer: Layer { cell, .. }, time, batch, directions, hidden } = *self;
        let floats = |[a, b, c]: [usize; 3]| product([a, b, c, directions, hidden, size_of::<f32>()]);
        for (bytes, size) in [
            (operands.x, floats([time, batch, cell.gates()])),
            (operands.weights, product([directions, cell.gates(), packed_bytes])),
            (operands.biases, floats([2, cell.gates(), 1])),
            (operands.first, floats([cell.parts(), batch, 1])),
            (result, floats([cell.parts(), time, batch])),
        ] {
            assert_eq!(bytes.len(), size, "an operand has the wrong size");
        }
        assert!(
            operands.lengths.is_none_or(|it| it.len() == product([batch, size_of::<i64>()])),
            "lengths are missing"
        );
    }
}
