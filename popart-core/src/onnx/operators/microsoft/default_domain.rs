//! What onnxruntime writes into the default domain, though ONNX doesn't define it there. The scale decides the result's type.

use crate::onnx::operators::normalization::{FLOAT, Norm};
use crate::onnx::operators::prelude::*;

operators! {
    LayerNormalization 1 (node: Node, x, scale, bias: Option<Tensor>)
    [axis: i64 = -1, epsilon: f64 = 1e-5, stash_type: Code = FLOAT] => {
        let norm = Norm { axis: resolve_axis(x, axis), epsilon, stash: stash_type };
        let alike = |it| if x.data_type() == scale.data_type() { it } else { widened(it) };
        let mut outputs = norm.layer(alike(x), alike(scale), bias.map(alike), node.output_count() > 1);
        outputs[0] = converted(outputs[0], scale.data_type());
        outputs
    };
    SimplifiedLayerNormalization 1 (node: Node, x, scale) [axis: i64 = -1, epsilon: f64 = 1e-5, stash_type: Code = FLOAT] => {
        Norm { axis: resolve_axis(x, axis), epsilon, stash: stash_type }.rms(x, scale, node.wants(1))
    };
}
