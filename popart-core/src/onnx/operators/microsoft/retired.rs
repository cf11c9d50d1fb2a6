//! The experimental ops that ONNX dropped with opset 10, and that onnxruntime has kept.

use crate::onnx::operators::prelude::*;
use crate::onnx::operators::views::slice_of;

operators! {
    Affine 1 (x) [alpha: f64 = 1.0, beta: f64 = 0.0] => x * alpha + beta;
    Scale 1 (x) [scale: f64 = 1.0] => x * scale;
    ScaledTanh 1 (x) [alpha: f64, beta: f64] => tanh(x * beta) * alpha;
    ParametricSoftplus 1 (x) [alpha: f64, beta: f64] => softplus(x * beta) * alpha;
    ImageScaler 1 (x) [scale: f64 = 1.0, bias: Option<Vec<f32>>] => {
        let bias = bias.map(|bias| along(converted(constant(ndarray::Array1::from(bias)), x.data_type()), x, 1));
        plus(x * scale, bias.transpose()?)
    };
    // The border is left, top, right and bottom. `scale` is a height and a width, which overrule the last two.
    Crop 1 (x) [border: [u32; 4], scale: Option<[u32; 2]>] => {
        let ([_, _, height, width], [left, top, right, bottom]) = (lengths("x", x)?, border.map(|it| it as usize));
        let rest = [height.saturating_sub(top + bottom), width.saturating_sub(left + right)];
        let [rows, columns] = scale.map_or(rest, |scale| scale.map(|it| it as usize));
        let fits = rows.max(bottom) + top <= height && columns.max(right) + left <= width;
        ensure!(fits, "what it keeps doesn't lie inside {}", x.info());
        sliced(sliced(x, 2, top, rows), 3, left, columns)
    };
    DynamicSlice 1 (node: Node, x, starts: Vec<i64>, ends: Vec<i64>, axes: Option<Vec<i64>>) => {
        slice_of(node, x, &starts, &ends, axes, None)?
    };
    MeanVarianceNormalization 1 (x) [across_channels: bool = false, normalize_variance: bool = true] => {
        let axes = Dims::from_iter((0..at_least_rank(x, 2)?.len()).filter(|&axis| across_channels || axis != 1));
        in_full_precision(x, |x| {
            let centred = x - averaged(x, &axes);
            if normalize_variance { centred / sqrt(averaged(centred * centred, &axes)) } else { centred }
        })
    };
}
