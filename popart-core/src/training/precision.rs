//! Mixed precision: products in a half type, and everything else as it is written.

use crate::ir::{Graph, Kind};
use crate::ops::basis::converted;
use crate::primitives::Primitive;
use crate::trace::{self, Expansion, Settings};
use crate::types::{DataType, Result};

/// The graph with each `f32` product and convolution computed in `half`. Their gradients then are too.
pub(crate) fn with_half_products(graph: &Graph, half: DataType, training: bool) -> Result<Graph> {
    let settings = Settings { training: Some(training), expansion: Expansion::WithoutGradient, ..Settings::default() };
    let expanded = trace::rebuild(graph, settings.clone(), &mut |_, _| None)?;
    trace::rebuild(&expanded, settings, &mut |node, inputs| match &node.kind {
        Kind::Primitive(product @ (Primitive::MatMul | Primitive::Conv { .. } | Primitive::ConvTranspose { .. }))
            if inputs[0].data_type() == DataType::F32 =>
        {
            let halves: Vec<_> = inputs.iter().map(|&input| converted(input, half)).collect();
            Some(vec![converted(trace::primitive(product.clone(), &halves), DataType::F32)])
        }
        _ => None,
    })
}
