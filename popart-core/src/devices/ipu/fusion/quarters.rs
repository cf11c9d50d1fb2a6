//! Products of 8-bit floats, which Poplar calls quarters.
//!
//! No op multiplies them as they are: a graph decodes both operands, and multiplies those. This finds that structure, so
//! that the AMP unit reads the bytes.

use popart_kernels::Layout;

use super::dataflow::{Dataflow, Op, View};
use crate::devices::ipu::arithmetic::Decoding;
use crate::devices::ipu::costs::is_quarter;
use crate::ir::{self, Kind};
use crate::lowering::BasicBlock;
use crate::primitives::{Function, Primitive};
use crate::program::{Formula, Storage, Term};
use crate::types::DataType;

/// A cast, a zero point, a scale, and another cast and scale.
const MAX_STEPS: usize = 5;

/// How an operand follows from 8-bit floats.
struct Decoded {
    codes: View,
    /// The functions in order, each with the scalar that is its second operand.
    steps: Vec<(Function, Option<View>)>,
}

impl<'a> Dataflow<'a> {
    /// Adds a product whose operands are both decoded 8-bit floats, if the chip multiplies those.
    pub(super) fn quarter_product(
        &mut self,
        block: &BasicBlock<'a>,
        node: &'a ir::Node,
        operands: &[View],
        transposed: [bool; 2],
    ) -> Option<View> {
        use Primitive::*;
        let Kind::Primitive(primitive @ (MatMul | Conv { .. } | ConvTranspose { .. } | ConvWeights { .. })) =
            &node.kind
        else {
            return None;
        };
        let (origin, info) = (&node.origin, block.graph.info(node.outputs[0]));
        // The unit has only `f16` partials for them. Those could overflow in a product of `f32`s, so there they must be asked for.
        let asked = self.fusion.partials[usize::from(*primitive != MatMul)];
        let partials = match info.data_type() {
            DataType::F16 => origin.marks.partials.unwrap_or(DataType::F16),
            DataType::F32 => origin.marks.partials.unwrap_or(asked),
            _ => return None,
        };
        if !(self.fusion.quarters && partials == DataType::F16) {
            return None;
        }
        let sides = [self.decoded(&operands[0])?, self.decoded(&operands[1])?];
        let mut reads = Vec::from_iter(sides.iter().map(|side| side.codes.clone()));
        let (mut rescales, mut scalars) = (false, Vec::new());
        let formulas = [0, 1].map(|side| {
            let mut terms = vec![Term::Read(side)];
            for (function, scalar) in &sides[side].steps {
                let mut operands = vec![terms.len() - 1];
                if let Some(View { node, .. }) = *scalar {
                    rescales |= *function != Function::Sub && !self.is_power_of_two(block, node);
                    operands.push(terms.len());
                    terms.push(Term::Read(reads.len()));
                    scalars.push(self.nodes[node].info.data_type());
                    reads.push(View { node, layout: Layout::contiguous(&[]), is_whole: true });
                }
                terms.push(Term::Apply(*function, operands.into()));
            }
            terms.push(Term::Apply(Function::Cast(DataType::F32), [terms.len() - 1][..].into()));
            Formula { outputs: vec![terms.len() - 1], terms }
        });
        let reads = Vec::from_iter(reads.into_iter().map(|view| self.whole(view, origin)));
        let op =
            Op::Primitive { primitive, transposed, decoding: Some(Box::new(Decoding { formulas, scalars, rescales })) };
        let product = self.push(op, reads, info.with_data_type(DataType::F16), origin);
        Some(match info.data_type() {
            DataType::F16 => product,
            wide => self.push(Op::Map(Function::Cast(wide)), [product], info.clone(), origin),
        })
    }

    fn decoded(&self, operand: &View) -> Option<Decoded> {
        let (mut view, mut steps) = (operand.clone(), Vec::new());
        let is_scalar = |view: &View| self.nodes[view.node].info.elements() == 1;
        while !is_quarter(self.nodes[view.node].info.data_type()) {
            let node = &self.nodes[view.node];
            let (source, step) = match (&node.op, &node.operands[..]) {
                (Op::Copy, [x]) => (x, None),
                (&Op::Map(cast @ Function::Cast(to)), [x]) if to.is_float() => (x, Some((cast, None))),
                (&Op::Map(function @ Function::Mul), [scale, x] | [x, scale]) if is_scalar(scale) => {
                    (x, Some((function, Some(scale.clone()))))
                }
                (&Op::Map(function @ Function::Div), [x, scale]) if is_scalar(scale) => {
                    (x, Some((function, Some(scale.clone()))))
                }
                // ONNX gives 8-bit floats a zero point, which is zero.
                (&Op::Map(function @ Function::Sub), [x, zero]) if is_scalar(zero) => {
                    (x, Some((function, Some(zero.clone()))))
                }
                _ => return None,
            };
            steps.extend(step);
            let layout = match (source.is_whole, view.is_whole) {
                (true, _) => view.layout,
                (_, true) => {
                    source.layout.reshaped(&view.layout.shape()).or_else(|| view.layout.through(&source.layout))?
                }
                _ => view.layout.through(&source.layout)?,
            };
            view = self.view(source.node, layout).filter(|_| steps.len() <= MAX_STEPS)?;
        }
        steps.reverse();
        Some(Decoded { codes: view, steps })
    }

    fn is_power_of_two(&self, block: &BasicBlock<'_>, scalar: usize) -> bool {
        let Op::Given(tensor) = self.nodes[scalar].op else { return false };
        let Some(Storage::Constant(data)) = block.value(tensor).map(|it| &block.program[it.buffer].storage) else {
            return false;
        };
        let wide = Primitive::Map(Function::Cast(DataType::F64)).evaluate(std::slice::from_ref(data));
        wide.is_ok_and(|wide| bytemuck::pod_read_unaligned::<u64>(wide.bytes()) << 12 == 0)
    }
}
