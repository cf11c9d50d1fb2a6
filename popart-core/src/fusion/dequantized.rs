//! Finding the integers that a view was dequantised from.

use popart_kernels::matmul::quantized::CodeType;

use super::graph::{FusionGraph, Op, View};
use crate::primitives::{Function, Primitive};
use crate::program::Operation;
use crate::types::DataType;

/// A view that is `(codes - zero) * scale`. All three have its shape.
pub struct Dequantized {
    /// Integers of 8 bits or fewer.
    pub codes: View,
    /// This and the scale have the type that the codes are widened to: `f32` or `i32`.
    pub zero: Option<View>,
    /// See `zero`.
    pub scale: Option<View>,
}

impl Dequantized {
    /// The parts of a view of `f32` or `i32`, if strides can describe them.
    pub fn of(graph: &FusionGraph<'_>, view: &View) -> Option<Self> {
        let data_type = Some(graph.data_type(view)).filter(|it| matches!(it, DataType::F32 | DataType::I32))?;
        let centred = |view: &View, scale: Option<View>| {
            let (widened, zero) = match graph.through(Function::Sub, view) {
                Some([widened, zero]) => (widened, Some(zero)),
                None => (view.clone(), None),
            };
            let [codes] = graph.through(Function::Cast(data_type), &widened)?;
            graph.data_type(&codes).is_code().then_some(Self { codes, zero, scale })
        };
        match graph.through(Function::Mul, view) {
            Some([a, b]) => centred(&a, Some(b.clone())).or_else(|| centred(&b, Some(a))),
            None => centred(view, None),
        }
    }

    /// The same view of the `f32`s that were dequantised, if its node is those or their rounding to halves.
    pub fn source(graph: &FusionGraph<'_>, view: &View) -> Option<View> {
        let floats = graph.before_cast(view).filter(|_| graph.data_type(view).is_half()).unwrap_or(view.clone());
        Self::of(graph, &graph.whole(&floats)).map(|_| floats)
    }

    /// What the codes are, and where they lie in the bytes that hold them. If they share bytes, the layout counts codes.
    pub fn stored(&self, graph: &FusionGraph<'_>) -> (CodeType, View) {
        let code = code_type(graph.data_type(&self.codes)).expect("the codes are narrow integers");
        match before_unpacking(graph, &self.codes, code).filter(|_| !code.is_signed) {
            Some(view) => (CodeType { shares_bytes: true, ..code }, view),
            None => (code, self.codes.clone()),
        }
    }

    /// The scale and the zero point, if each is one known number and the scale is neither tiny nor huge. Dequantising then keeps
    /// the codes' order, and quantising again gives them back.
    pub fn numbers(&self, graph: &FusionGraph<'_>) -> Option<[f64; 2]> {
        let number = |part: &Option<View>, absent| part.as_ref().map_or(Some(absent), |view| graph.number(view));
        let [scale, zero] = [number(&self.scale, 1.0)?, number(&self.zero, 0.0)?];
        (is_ordinary_scale(scale) && is_ordinary_zero(zero)).then_some([scale, zero])
    }
}

impl FusionGraph<'_> {
    /// The same view of a dequantisation that runs with the program, where it would be kept from run to run.
    pub fn dequantized_again(&mut self, view: &View) -> View {
        let node = &self[view.node];
        let Some(function) = node.function() else { return view.clone() };
        let (mut operands, info) = (node.operands.clone(), node.info.clone());
        // The codes are behind one operand, and the other is a scale or a zero point.
        if let Some(inner) = operands.iter_mut().find(|it| Dequantized::source(self, it).is_some()) {
            *inner = self.dequantized_again(inner);
        }
        let node =
            self.append(Op::Compute(Operation::Primitive(Primitive::Map(function))), operands, info, None, false).node;
        View { node, layout: view.layout.clone() }
    }
}

/// Whether a scale is positive, and far from where `f32` loses precision or overflows.
pub fn is_ordinary_scale(scale: f64) -> bool {
    (1e-30..1e30).contains(&scale)
}

/// Whether a zero point is a whole number, no larger than a byte.
pub fn is_ordinary_zero(zero: f64) -> bool {
    zero.fract() == 0.0 && zero.abs() < 256.0
}

/// The codes that a type holds, one to a byte.
pub fn code_type(data_type: DataType) -> Option<CodeType> {
    use DataType::*;
    let bits = match data_type {
        U8 | I8 => 8,
        U4 | I4 => 4,
        U2 | I2 => 2,
        _ => return None,
    };
    Some(CodeType { bits, is_signed: matches!(data_type, I8 | I4 | I2), shares_bytes: false })
}

/// The same view of the bytes that its node [unpacks](crate::ops::quantization::unpacked).
fn before_unpacking(graph: &FusionGraph<'_>, codes: &View, code: CodeType) -> Option<View> {
    let node = &graph[codes.node];
    let shifted = node.operands.first().filter(|_| node.function() == Some(Function::Cast(node.info.data_type())))?;
    let [bytes, shifts] = graph.operands_of(Function::ShiftRight, shifted)? else { return None };
    let shape = [graph[bytes.node].info.elements(), 8 / code.bits];
    let is_repeated = |view: &View, strides: [isize; 2]| {
        let layout = view.layout.reshaped(&shape).filter(|it| it.offset == 0);
        layout.is_some_and(|it| it.axes.iter().zip(strides).all(|(axis, it)| axis.stride == it || axis.length == 1))
    };
    let is_match = graph.data_type(bytes) == DataType::U8
        && bytes.layout.count() == shape[0] * shape[1]
        && is_repeated(bytes, [1, 0])
        && is_repeated(shifts, [0, 1])
        && graph.constant(shifts)?.bytes().iter().copied().eq((0..8).step_by(code.bits));
    is_match.then(|| View { node: bytes.node, layout: codes.layout.clone() })
}
