//! Normalisations of a sum: of a residual connection, or of BERT's embeddings.

use crate::onnx::operators::normalization::{FLOAT, Norm};
use crate::onnx::operators::prelude::*;
use crate::ops::quantization::dequantized;

operators! {
    SkipLayerNormalization 1 (node: Node, x, skip, gamma, beta: Option<Tensor>, bias: Option<Tensor>) [epsilon: f64 = 1e-12] => {
        let (sum, norm) = residual(x, skip, bias, epsilon)?;
        let mut outputs = norm.layer(sum, widened(gamma), beta.map(widened), node.wants(1) || node.wants(2));
        outputs.resize(3, sum);
        [converted(outputs[0], x.data_type()), outputs[1], outputs[2], converted(sum, x.data_type())]
    };
    SkipSimplifiedLayerNormalization 1 (node: Node, x, skip, gamma, bias: Option<Tensor>) [epsilon: f64 = 1e-12] => {
        let (sum, norm) = residual(x, skip, bias, epsilon)?;
        let outputs = norm.rms(sum, widened(gamma), node.wants(1) || node.wants(2));
        let inverse = outputs[outputs.len() - 1];
        [converted(outputs[0], x.data_type()), filled(&inverse.info(), 0.0), inverse, converted(sum, x.data_type())]
    };

    // The type of the mask's index only tells whether the node has that output.
    EmbedLayerNormalization 1 (
        ids, segment_ids: Option<Tensor>, words, positions, segments: Option<Tensor>, gamma, beta, mask: Option<Tensor>,
        position_ids: Option<Tensor>
    ) [epsilon: f64 = 1e-12, mask_index_type: i64 = 1] => {
        let sum = embedded([words, positions], segments, ids, [position_ids, segment_ids])?;
        (last_axis(sum, epsilon).layer(sum, gamma, Some(beta), false)[0], mask_lengths(ids, mask)?, sum)
    };
    QEmbedLayerNormalization 1 (
        ids, segment_ids: Option<Tensor>, words: Quantized, positions: Quantized, segments: Option<Quantized>,
        gamma: Quantized, beta: Quantized, mask: Option<Tensor>,
        word_scale: Setting, position_scale: Setting, segment_scale: Option<Setting>, gamma_scale: Setting, beta_scale: Setting,
        word_zero, position_zero, segment_zero: Option<Tensor>, gamma_zero, beta_zero
    ) [epsilon: f64 = 1e-12] => {
        ensure!(segments.is_some() == segment_scale.is_some(), "the segments' embedding and its scale must come together");
        let floats = |codes: Quantized, scale: Setting, zero| dequantized(codes.0, scale.0, zero);
        let tables = [floats(words, word_scale, Some(word_zero)), floats(positions, position_scale, Some(position_zero))];
        let segments = segments.zip(segment_scale).map(|(codes, scale)| floats(codes, scale, segment_zero));
        let sum = embedded(tables, segments, ids, [None, segment_ids])?;
        let (gamma, beta) = (floats(gamma, gamma_scale, Some(gamma_zero)), floats(beta, beta_scale, Some(beta_zero)));
        (last_axis(sum, epsilon).layer(sum, gamma, Some(beta), false)[0], mask_lengths(ids, mask)?)
    };
}

fn last_axis(x: Tensor, epsilon: f64) -> Norm {
    Norm { axis: resolve_axis(x, -1), epsilon, stash: FLOAT }
}

/// `x + skip + bias`, which isn't rounded to a half, and its norm.
fn residual(x: Tensor, skip: Tensor, bias: Option<Tensor>, epsilon: f64) -> Result<(Tensor, Norm)> {
    let sum = plus(widened(x) + widened(skip), bias.map(widened));
    ensure!(sum.dims() == x.dims(), "`skip` and `bias` must broadcast to the input, {}", x.info());
    Ok((sum, last_axis(sum, epsilon)))
}

/// The sum of each token's embeddings. Without ids, positions count from 0.
fn embedded(
    [words, positions]: [Tensor; 2],
    segments: Option<Tensor>,
    ids: Tensor,
    [position_ids, segment_ids]: [Option<Tensor>; 2],
) -> Result<Tensor> {
    let ([_, length], [most, _]) = (lengths("input_ids", ids)?, lengths("position_embedding", positions)?);
    ensure!(segments.is_some() == segment_ids.is_some(), "the segments' ids and their embedding must come together");
    ensure!(position_ids.is_some() || length <= most, "there are {length} tokens, but only {most} positions");
    let positions = position_ids.map_or_else(|| sliced(positions, 0, 0, length), |ids| embedding(positions, ids));
    Ok(plus(embedding(words, ids) + positions, segments.zip(segment_ids).map(|(table, ids)| embedding(table, ids))))
}

/// How many ones each row of a mask has. With no mask it is 0.
fn mask_lengths(ids: Tensor, mask: Option<Tensor>) -> Result<Tensor> {
    expect_shape("mask", mask, &ids.dims())?;
    let counts = mask.map(|mask| squeezed(summed(converted(equal(mask, 1), DataType::I32), &[1]), &[1]));
    Ok(counts.unwrap_or_else(|| filled(&TensorInfo::new(DataType::I32, [ids.dim(0)]), 0.0)))
}
