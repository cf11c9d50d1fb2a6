//! What each op of a file means, in each opset, as graph code. Related ops share a file.

mod casts;
mod control;
mod creation;
mod detection;
mod elementwise;
mod gguf;
mod grams;
mod graphcore;
mod indexing;
mod normalization;
mod packing;
mod products;
mod quantization;
mod recurrent;
mod reductions;
mod resampling;
mod selection;
mod signals;
mod transformers;
mod views;
mod windows;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::LazyLock;

use super::import::Operator;
use crate::types::{Error, Result, near_miss};

/// The newest opset of the default domain whose meanings are known.
const NEWEST_OPSET: u32 = 29;

const STANDARD: &[&[Operator]] = &[
    casts::OPERATORS,
    control::OPERATORS,
    creation::OPERATORS,
    detection::OPERATORS,
    elementwise::OPERATORS,
    gguf::OPERATORS,
    grams::OPERATORS,
    indexing::OPERATORS,
    normalization::OPERATORS,
    packing::OPERATORS,
    products::OPERATORS,
    quantization::OPERATORS,
    recurrent::OPERATORS,
    reductions::OPERATORS,
    resampling::OPERATORS,
    selection::OPERATORS,
    signals::OPERATORS,
    transformers::OPERATORS,
    views::OPERATORS,
    windows::OPERATORS,
];

const DOMAINS: &[(&str, &[&[Operator]])] = &[("ai.onnx", STANDARD), ("ai.graphcore", graphcore::TABLES)];

/// For each domain and name, the op's versions, oldest first.
static INDEX: LazyLock<BTreeMap<&str, BTreeMap<&str, Vec<&Operator>>>> = LazyLock::new(|| {
    let by_name = |tables: &[&'static [Operator]]| {
        let mut ops = BTreeMap::<_, Vec<_>>::new();
        tables.iter().copied().flatten().for_each(|operator| ops.entry(operator.name).or_default().push(operator));
        ops.values_mut().for_each(|versions| versions.sort_by_key(|operator| operator.since));
        ops
    };
    DOMAINS.iter().map(|(domain, tables)| (*domain, by_name(tables))).collect()
});

/// An op as it was in an opset, if the domain is one of the tables'.
pub fn find(domain: &str, name: &str, opset: u32) -> Option<Result<&'static Operator>> {
    let ops = INDEX.get(domain)?;
    let problem = match ops.get(name) {
        _ if opset > NEWEST_OPSET => format!("opset {opset} is newer than the newest that is known, {NEWEST_OPSET}"),
        None => format!("unsupported op {domain}.{name}{}", near_miss(name, ops.keys())),
        Some(versions) => match versions.iter().rfind(|operator| operator.since <= opset) {
            Some(operator) => return Some(Ok(operator)),
            None => format!("{name} isn't in opset {opset}: it came with {}", versions[0].since),
        },
    };
    Some(Err(Error::new(problem)))
}

/// A Markdown page of the ops that can be imported.
pub fn supported_ops() -> String {
    let mut page = format!(
        "# ONNX ops\n\n`popart ops` writes this page. An op loads in every opset from its first up to {NEWEST_OPSET}. \
         Its later opsets here are\nthose from which it is read differently.\n"
    );
    for (domain, ops) in INDEX.iter().rev() {
        page += &format!("\n## `{domain}`: {} ops\n\n| Op | Opsets | Attributes |\n|---|---|---|\n", ops.len());
        for (name, versions) in ops {
            let opsets: Vec<_> = versions.iter().map(|version| version.since.to_string()).collect();
            let attributes: BTreeSet<_> = versions.iter().flat_map(|version| version.attributes).copied().collect();
            page += &format!("| {name} | {} | {} |\n", opsets.join(", "), Vec::from_iter(attributes).join(", "));
        }
    }
    page
}

/// What every file of ops uses.
mod prelude {
    pub(super) use crate::ir::{Op, Tensor, constant, primitive};
    pub(super) use crate::onnx::data_types::Code;
    pub(super) use crate::onnx::import::{Node, Setting, natural, operators};
    pub(super) use crate::ops::basis::*;
    pub(super) use crate::ops::choices::choices;
    pub(super) use crate::ops::*;
    pub(super) use crate::primitives::{PadAxis, Primitive, Reduction};
    pub(super) use crate::types::{DataType, Dims, Result, TensorData, TensorInfo, bail, ensure};

    /// The shape of a tensor that must have this rank.
    pub(super) fn lengths<const N: usize>(name: &str, x: Tensor) -> Result<[usize; N]> {
        let Some(&lengths) = x.dims().as_array() else { bail!("`{name}` is {}, but must have rank {N}", x.info()) };
        Ok(lengths)
    }

    /// Checks the shape of a tensor, if it is given.
    pub(super) fn expect_shape(name: &str, x: Option<Tensor>, shape: &[usize]) -> Result<()> {
        let wrong = x.filter(|x| *x.dims() != *shape);
        wrong.map_or(Ok(()), |x| bail!("`{name}` is {}, but must have the shape {shape:?}", x.info()))
    }

    /// The shape of a tensor that must have at least this rank.
    pub(super) fn at_least_rank(x: Tensor, rank: usize) -> Result<Dims> {
        ensure!(x.rank() >= rank, "{} must have rank {rank} or more", x.info());
        Ok(x.dims())
    }

    /// The positions of axes in the order given, or of all. None may come twice.
    pub(super) fn distinct_axes(x: Tensor, axes: Option<&[i64]>) -> Result<Dims> {
        let Some(axes) = axes else { return Ok((0..x.rank()).collect()) };
        ensure!(axes.len() <= x.rank(), "there are {} axes for {}", axes.len(), x.info());
        let axes: Dims = axes.iter().map(|&axis| resolve_axis(x, axis)).collect();
        ensure!((1..axes.len()).all(|at| !axes[..at].contains(&axes[at])), "the axes {axes:?} repeat");
        Ok(axes)
    }

    /// A vector, shaped to broadcast along one axis of `x`.
    pub(super) fn along(vector: Tensor, x: Tensor, axis: usize) -> Result<Tensor> {
        let (shape, length) = (at_least_rank(x, axis + 1)?, vector.info().elements());
        ensure!([1, shape[axis]].contains(&length), "{} doesn't fit axis {axis} of {}", vector.info(), x.info());
        Ok(reshaped(vector, &[&[length], &vec![1; shape.len() - axis - 1][..]].concat()))
    }

    /// `x` with another length along an axis, whose end is cut off or filled with `value`.
    pub(super) fn fitted(x: Tensor, axis: usize, length: usize, value: f64) -> Tensor {
        let kept = x.dims()[axis].min(length);
        let rest = |other| PadAxis { after: if other == axis { length - kept } else { 0 }, ..PadAxis::default() };
        padded(sliced(x, axis, 0, kept), scalar(x.data_type(), value), rest)
    }

    /// A constant vector.
    pub(super) fn integers(values: &[i64]) -> Result<Tensor> {
        TensorData::from_slice([values.len()], values).map(constant)
    }

    /// A function that needs floats, of a tensor that may hold integers.
    pub(super) fn in_floats(x: Tensor, function: impl FnOnce(Tensor) -> Tensor) -> Tensor {
        let floats = if x.data_type().is_float() { widened(x) } else { converted(x, DataType::F64) };
        converted(function(floats), x.data_type())
    }
}
