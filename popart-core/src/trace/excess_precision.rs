//! Keeping `f16` and `bf16` in `f32` from one op to the next, as onnxruntime does on a CPU.
//!
//! An op that is [marked](Precision::Excess) is recorded in `f32`, and a cast after it gives its
//! result the type that graph code expects. The next marked op reads what was there before that cast. Whatever else
//! reads the result gets the rounded value, and a cast that nothing reads is pruned.
//!
//! This happens while recording and not in a pass, so that the values which decide shapes are the ones that will run.

use super::infer::infer_with_scalars;
use super::recorder;
use crate::ir::{Kind, Tensor};
use crate::primitives::{Function, Primitive};
use crate::types::{DataType, Marks, Origin, Precision, Result, TensorInfo};

/// Whether a node is to be recorded in `f32`.
pub(super) fn applies(kind: &Kind, inputs: &[Tensor], origin: &Origin) -> bool {
    use Primitive::*;
    let any = |holds: fn(Tensor) -> bool| inputs.iter().copied().any(holds);
    match kind {
        _ if origin.marks.precision != Some(Precision::Excess) => false,
        // Tables of halves are read at their own width.
        Kind::Primitive(
            Reshape(_) | Transpose(_) | Slice(_) | Broadcast(_) | Concat { .. } | Gather { .. } | DynamicSlice { .. },
        ) => any(|input| unrounded(input).is_some()),
        Kind::Primitive(Map(Function::Bitcast(_))) => false,
        Kind::Primitive(Map(Function::Cast(to))) if to.is_half() => true,
        Kind::Primitive(_) => any(holds_halves),
        Kind::Op(call) => call.schema.only_expands() && any(holds_halves),
        _ => false,
    }
}

/// Records a node in `f32`, and gives its results the types of `outputs`.
pub(super) fn record(kind: Kind, inputs: &[Tensor], outputs: &[TensorInfo], origin: Origin) -> Result<Vec<Tensor>> {
    let push = |kind: Kind, inputs: &[Tensor], origin: &Origin| {
        let (inputs, outputs) = infer_with_scalars(&kind, inputs)?;
        recorder::with(|recorder| recorder.push(kind, &inputs, outputs, origin.clone()))?
    };
    let rounding = Origin { marks: Marks { precision: Some(Precision::Rounding), ..origin.marks }, ..origin.clone() };
    let cast = |x: Tensor, to: DataType| {
        let (cast, origin) =
            (Kind::Primitive(Primitive::Map(Function::Cast(to))), if to.is_half() { &rounding } else { &origin });
        if x.data_type() == to { Ok(x.typed(None)) } else { push(cast, &[x], origin).map(|results| results[0]) }
    };
    let widen =
        |&x: &Tensor| if holds_halves(x) { unrounded(x).map_or_else(|| cast(x, DataType::F32), Ok) } else { Ok(x) };
    let inputs = inputs.iter().map(widen).collect::<Result<Vec<_>>>()?;
    let results = match kind {
        Kind::Primitive(Primitive::Map(Function::Cast(to))) => {
            vec![cast(inputs[0], if to.is_half() { DataType::F32 } else { to })?]
        }
        _ => push(kind, &inputs, &origin)?,
    };
    results.into_iter().zip(outputs).map(|(result, info)| cast(result, info.data_type())).collect()
}

/// The `f32`s that were rounded to give this tensor, and that marked ops read in its place.
pub fn unrounded(tensor: Tensor) -> Option<Tensor> {
    let (node, inputs) = holds_halves(tensor).then(|| tensor.producer())??;
    (node.origin.marks.precision == Some(Precision::Rounding)).then(|| inputs[0])
}

fn holds_halves(tensor: Tensor) -> bool {
    recorder::inspect(tensor, |graph, id| graph.info(id).data_type().is_half()).unwrap_or(false)
}
