//! Simplifying primitives: constant folding, common subexpression elimination (CSE) by value numbering, and peepholes.
//!
//! One walk visits each node once, after its inputs. A rule only ever replaces a node by one nearer to the graph's
//! inputs, so rewriting ends.

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::{BuiltIn, Switches, prune};
use crate::ir::{Control, Graph, Kind, Node, Tensor, Way};
use crate::ops::rules::is_8_bit_float;
use crate::primitives::{Function, PadAxis, Primitive, SliceAxis, broadcast_shapes};
use crate::trace::{self, Settings, rebuild, replay};
use crate::types::{DataType, Dims, Marks, Result, TensorData, TensorInfo};

/// Folding makes no constant larger than its operands together, unless it has at most this many elements.
const SMALL_CONSTANT: usize = 64;
/// CSE tells constants apart up to this many elements, which covers the tables of positions that layers repeat.
const COMPARED_CONSTANT: usize = 1 << 16;
/// Folding stops when the constants that it has made come to this.
const FOLDED_BYTES: usize = 256 << 20;
/// A larger result is left to a device that derives buffers, or each program would fold a copy of its own.
const DERIVED_CONSTANT: usize = 1 << 12;

/// What is asked of [`simplify`].
#[derive(Clone, Copy)]
pub struct Simplification {
    /// The patterns that are on.
    pub on: Switches,
    /// Whether the device computes what follows from constants once, for all of a session's programs.
    pub derives: bool,
}

/// Applies the patterns that are on, and prunes.
pub fn simplify(graph: Graph, Simplification { on, derives }: Simplification) -> Result<Graph> {
    let mut simplifier = Simplifier { on, derives, ..Simplifier::default() };
    Ok(prune(rebuild(&prune(graph), Settings::default(), &mut |node, inputs| simplifier.node(node, inputs))?))
}

/// All that decides the value of a node, which CSE looks it up by.
type Expression = (Primitive, SmallVec<[Option<u64>; 3]>, Marks);

#[derive(Default)]
struct Simplifier {
    on: Switches,
    derives: bool,
    computed: FxHashMap<Expression, Tensor>,
    constants: FxHashMap<(u32, TensorData, bool), Tensor>,
    folded_bytes: usize,
}

impl Simplifier {
    fn node(&mut self, node: &Node, inputs: &[Tensor]) -> Option<Vec<Tensor>> {
        match &node.kind {
            Kind::Constant(data) => Some(vec![self.constant(data.clone(), node.origin.marks.from_shapes)]),
            Kind::Primitive(primitive) => Some(vec![self.primitive(primitive.clone(), inputs, node.origin.marks)]),
            Kind::Control(Control::If(branches)) if self.on.has(BuiltIn::ConstantBranches) => {
                let taken = &branches[usize::from(inputs[0].literal()?.bytes()[0] == 0)];
                Some(replay(taken, &inputs[1..], &mut |node, inputs| self.node(node, inputs)))
            }
            Kind::Op(call) if call.schema.has(Way::Expand) && !call.schema.side_effect => self.fold_op(node, inputs),
            _ => None,
        }
    }

    /// An op that runs in its own way is folded as its expansion would have been.
    fn fold_op(&mut self, node: &Node, inputs: &[Tensor]) -> Option<Vec<Tensor>> {
        let operands = self.literals(inputs)?;
        let outputs = trace::record(node.kind.clone(), inputs);
        let mut fold = |output: Tensor| {
            let data = self.has_room(&operands, &output.info()).then(|| output.constant_value()).flatten();
            data.map_or(output, |data| self.constant(data, false))
        };
        Some(outputs.into_iter().map(&mut fold).collect())
    }

    fn constant(&mut self, data: TensorData, from_shapes: bool) -> Tensor {
        // Telling large constants apart would take as long as reading them.
        if !self.on.has(BuiltIn::CommonSubexpressions) || data.info().elements() > COMPARED_CONSTANT {
            return trace::constant(data);
        }
        let key = (trace::open_graph(), data, from_shapes);
        *self.constants.entry(key).or_insert_with_key(|(_, data, _)| trace::constant(data))
    }

    fn primitive(&mut self, mut primitive: Primitive, inputs: &[Tensor], marks: Marks) -> Tensor {
        let mut inputs = SmallVec::<[_; 3]>::from_slice(inputs);
        let infos: SmallVec<[_; 3]> = inputs.iter().map(|input| input.info()).collect();
        let Some(result) = trace::or_fail(primitive.infer(&infos)) else { return inputs[0] };
        if let Some(data) = self.fold(&primitive, &inputs, &result) {
            return self.constant(data, false);
        }
        if self.on.has(BuiltIn::Identities)
            && let Some(same) = identity(&primitive, &inputs, &result)
        {
            return same;
        }
        if self.on.has(BuiltIn::MergeViews) {
            while let Some((merged, source)) = merge_view(&primitive, inputs[0], &result) {
                (primitive, inputs[0]) = (merged, source);
            }
            if is_unchanged(&primitive, inputs[0], &result) {
                return inputs[0];
            }
        }
        if self.on.has(BuiltIn::ImplicitBroadcasts) && matches!(primitive, Primitive::Map(_)) {
            let narrow: SmallVec<[_; 3]> = inputs.iter().map(|&input| without_broadcast(input)).collect();
            let shapes: SmallVec<[_; 3]> = narrow.iter().map(|input| input.dims()).collect();
            if broadcast_shapes(shapes.iter().map(|shape| &shape[..])).is_some_and(|shape| *shape != *result.shape()) {
                let small = self.primitive(primitive, &narrow, marks);
                return self.primitive(Primitive::Broadcast(result.shape().into()), &[small], marks);
            }
            inputs = narrow;
        }
        if !self.on.has(BuiltIn::CommonSubexpressions) {
            return trace::primitive(primitive, &inputs);
        }
        // The backward pass widens a half again, so that the `f32`s that follow from it aren't kept until then.
        let widens = primitive == Primitive::Map(Function::Cast(DataType::F32)) && infos[0].data_type().is_half();
        let marks = Marks { backward: marks.backward && widens, recompute: None, from_shapes: false, ..marks };
        let key = (primitive, inputs.iter().map(|input| input.key()).collect(), marks);
        *self.computed.entry(key).or_insert_with_key(|(primitive, ..)| trace::primitive(primitive.clone(), &inputs))
    }

    fn fold(&mut self, primitive: &Primitive, inputs: &[Tensor], result: &TensorInfo) -> Option<TensorData> {
        let (operands, has_plain_kernel) = (self.literals(inputs)?, primitive.is_plain());
        if widens_codes(primitive, &operands, self.derives) {
            return None;
        }
        // What fails is left to fail if it ever runs.
        (has_plain_kernel && self.has_room(&operands, result)).then(|| primitive.evaluate(&operands).ok())?
    }

    /// The values of these tensors, if all are constants and folding is on.
    fn literals(&self, inputs: &[Tensor]) -> Option<Vec<TensorData>> {
        let is_left = |input: &Tensor| self.derives && input.producer().is_some_and(|it| it.0.origin.marks.from_shapes);
        let literal = |input: &Tensor| input.literal().filter(|_| !is_left(input));
        self.on.has(BuiltIn::FoldConstants).then(|| inputs.iter().map(literal).collect())?
    }

    /// Whether a result is small enough to be folded. If so, it is counted.
    fn has_room(&mut self, operands: &[TensorData], result: &TensorInfo) -> bool {
        let allowed = operands.iter().map(|operand| operand.info().elements()).sum::<usize>().max(SMALL_CONSTANT);
        // Attention looks for the pattern of a mask, so that has to be a constant.
        let is_derived = self.derives && result.elements() > DERIVED_CONSTANT && result.data_type() != DataType::Bool;
        let has_room =
            result.elements() <= allowed && !is_derived && self.folded_bytes + result.bytes() <= FOLDED_BYTES;
        self.folded_bytes += if has_room { result.bytes() } else { 0 };
        has_room
    }
}

/// Whether a primitive begins to dequantise a matrix or filters. Fusion must see those codes to multiply by them: 8-bit
/// floats, or integers on a device that `derives` their packing.
fn widens_codes(primitive: &Primitive, operands: &[TensorData], derives: bool) -> bool {
    let (Primitive::Map(Function::Cast(to)), [codes]) = (primitive, operands) else { return false };
    let widens_integers = derives && codes.data_type().is_code() && matches!(to, DataType::F32 | DataType::I32);
    (widens_integers || is_8_bit_float(codes.data_type())) && codes.shape().len() > 1 && codes.info().elements() > 1
}

/// The primitive that defines a tensor, and its first operand.
fn source(tensor: Tensor) -> Option<(Primitive, Tensor)> {
    match tensor.producer()? {
        (Node { kind: Kind::Primitive(primitive), .. }, inputs) => Some((primitive, inputs[0])),
        _ => None,
    }
}

fn without_broadcast(tensor: Tensor) -> Tensor {
    if let Some((Primitive::Broadcast(_), narrow)) = source(tensor) { narrow } else { tensor }
}

/// A simpler view with the same result, and what it views.
fn merge_view(outer: &Primitive, x: Tensor, result: &TensorInfo) -> Option<(Primitive, Tensor)> {
    let keeps_order = match outer {
        Primitive::Transpose(order) => order.iter().zip(result.shape()).filter(|(_, length)| **length != 1).is_sorted(),
        Primitive::Broadcast(_) => x.info().elements() == result.elements(),
        Primitive::Reshape(_) | Primitive::Slice(_) => false,
        _ => return None,
    };
    if keeps_order {
        return Some((Primitive::Reshape(result.shape().into()), x));
    }
    let (inner, source) = source(x)?;
    let merged = match (outer, inner) {
        (Primitive::Reshape(_), Primitive::Reshape(_)) | (Primitive::Broadcast(_), Primitive::Broadcast(_)) => {
            outer.clone()
        }
        (Primitive::Transpose(outer), Primitive::Transpose(inner)) => {
            Primitive::Transpose(outer.iter().map(|&axis| inner[axis]).collect::<Dims>())
        }
        (Primitive::Slice(outer), Primitive::Slice(inner)) if result.elements() > 0 => {
            let compose = |(outer, inner): (&SliceAxis, SliceAxis)| SliceAxis {
                start: inner.start.wrapping_add_signed(outer.start as isize * inner.step),
                length: outer.length,
                step: if outer.length > 1 { outer.step * inner.step } else { 1 },
            };
            Primitive::Slice(outer.iter().zip(inner).map(compose).collect())
        }
        _ => return None,
    };
    Some((merged, source))
}

/// Whether a view gives its first operand as it is.
fn is_unchanged(primitive: &Primitive, x: Tensor, result: &TensorInfo) -> bool {
    let moves_nothing = match primitive {
        Primitive::Reshape(_) | Primitive::Concat { .. } => true,
        Primitive::Slice(axes) => axes.iter().all(|axis| axis.step == 1 || axis.length == 1),
        Primitive::Pad(axes) => axes.iter().all(|axis| *axis == PadAxis::default()),
        _ => false,
    };
    moves_nothing && x.info() == *result
}

/// The operand that a map or a reduction gives back bit for bit.
fn identity(primitive: &Primitive, inputs: &[Tensor], result: &TensorInfo) -> Option<Tensor> {
    let uniform = |tensor: Tensor| {
        let data = without_broadcast(tensor).literal().filter(|data| data.info().elements() == 1)?;
        Some(data.to_f64s().ok()?[0])
    };
    let is = |tensor: Tensor, value: f64| uniform(tensor).is_some_and(|found| found.to_bits() == value.to_bits());
    // Adding +0.0 would turn -0.0 into +0.0.
    let nothing = if result.data_type().is_float() { -0.0 } else { 0.0 };
    let same = match (primitive, inputs) {
        (Primitive::Map(Function::Cast(_) | Function::Bitcast(_)), &[x]) => x,
        (Primitive::Map(Function::Mul | Function::Div | Function::Pow), &[x, y]) if is(y, 1.0) => x,
        (Primitive::Map(Function::Mul), &[y, x]) if is(y, 1.0) => x,
        (Primitive::Map(Function::Add), &[x, y] | &[y, x]) if is(y, nothing) => x,
        (Primitive::Map(Function::Sub), &[x, y]) if is(y, 0.0) => x,
        (Primitive::Map(Function::Select), &[mask, x, y]) => [y, x][usize::from(uniform(mask)? != 0.0)],
        (Primitive::Map(twice @ (Function::Neg | Function::Not)), &[x]) => {
            source(x).filter(|(inner, _)| *inner == Primitive::Map(*twice))?.1
        }
        (Primitive::Reduce { .. }, &[x]) => x,
        _ => return None,
    };
    (same.info() == *result).then_some(same)
}
