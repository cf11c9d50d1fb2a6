//! Whole networks on a C600, as ByteMLPerf ran them with PopRT.

use std::time::Instant;

use popart::prelude::*;
use popart::{Chip, DataFlow, InputShapeInfo, IpuModel, Model, Result};

use super::references::{HARDWARE, Row, Table};

/// PopRT's step, over which IO tiles work ahead.
const BATCHES_PER_STEP: usize = 128;

const TOKENS: usize = 384;
const WIDTH: usize = 768;

/// The mean of a query's length, which is drawn from a normal distribution of 172 ± 172 and clipped to 1 to 384.
const QUERY_TOKENS: f64 = 177.5;

graph! {
    /// PopRT folds each batch norm into the convolution before it.
    fn resnet50(x: f16[batch, 3, 224, 224], operands: DataType) -> f16[batch, 1000] {
        let mut x = max_pool2d(relu(conv(x, 64, 7, 2, operands) as "conv1"), 3, stride = 2, padding = 1);
        for (layer, blocks) in [3, 4, 6, 3].into_iter().enumerate() {
            for block in 0..blocks {
                let stride = if layer > 0 && block == 0 { 2 } else { 1 };
                x = bottleneck(x, 64 << layer, stride, operands) as "layer{layer}.{block}";
            }
        }
        linear(mean(x, axis = [2, 3]), 1000, operands) as "fc"
    }

    fn bottleneck(x: f16[batch, channels, _, _], width: usize, stride: usize, operands: DataType) -> f16[batch, _, _, _] {
        let y = relu(conv(x, width, 1, 1, operands) as "conv1");
        let y = relu(conv(y, width, 3, stride, operands) as "conv2");
        let y = conv(y, 4 * width, 1, 1, operands) as "conv3";
        relu(y + if channels == 4 * width { x } else { conv(x, 4 * width, 1, stride, operands) as "downsample" })
    }

    /// In 8 bits, weights are stored so, and inputs are cast.
    fn conv(x: f16[batch, channels, _, _], filters: usize, side: usize, stride: usize, operands: DataType) -> f16[batch, _, _, _] {
        if operands == DataType::F16 {
            return nn::conv2d(x, filters, side, stride = stride, padding = side / 2);
        }
        buffer weight: f8e4m3fnuz[filters, channels, side, side] = init::zeros();
        var bias: f16[filters, 1, 1] = init::zeros();
        conv2d(x as f8e4m3fnuz, weight, None, stride = stride, padding = side / 2) + bias
    }

    fn linear(x: f16[..lead, inputs], outputs: usize, operands: DataType) -> f16[..lead, outputs] {
        if operands == DataType::F16 {
            return nn::linear(x, outputs);
        }
        buffer weight: f8e4m3fnuz[inputs, outputs] = init::zeros();
        var bias: f16[outputs] = init::zeros();
        (x as f8e4m3fnuz) @ weight + bias
    }

    /// Each row holds several queries, which `queries` numbers so that they don't attend to each other.
    fn bert(
        ids: i32[batch, TOKENS], types: i32[batch, TOKENS], positions: i32[batch, TOKENS], queries: i32[batch, TOKENS],
        operands: DataType,
    ) -> f16[batch, TOKENS, 2] {
        let words = nn::embedding(ids, 30_522, WIDTH, dtype = DataType::F16) as "words";
        let types = nn::embedding(types, 2, WIDTH, dtype = DataType::F16) as "types";
        let positions = nn::embedding(positions, 512, WIDTH, dtype = DataType::F16) as "positions";
        let mut x = nn::layer_norm(words + types + positions) as "norm";
        let mask = cast(ops::not_equal(queries[.., None, .., None], queries[.., None, None, ..]), DataType::F16) * -1e4;
        for layer in 0..12 {
            x = encoder(x, mask, operands) as "layer.{layer}";
        }
        nn::linear(x, 2) as "answers"
    }

    fn encoder(x: f16[batch, TOKENS, WIDTH], mask: f16[batch, 1, TOKENS, TOKENS], operands: DataType) -> f16[batch, TOKENS, WIDTH] {
        let [query, key, value] = [0, 1, 2].map(|part| {
            swapaxes(reshape(linear(x, WIDTH, operands) as "in.{part}", [batch, TOKENS, WIDTH / 64, 64]), 1, 2)
        });
        let mixed = softmax(query * 0.125 @ swapaxes(key, 2, 3) + mask, axis = -1) @ value;
        let mixed = linear(reshape(swapaxes(mixed, 1, 2), [batch, TOKENS, WIDTH]), WIDTH, operands) as "out";
        let x = nn::layer_norm(x + mixed) as "norm1";
        let hidden = gelu(linear(x, 4 * WIDTH, operands) as "linear1", approximate = "tanh");
        nn::layer_norm(x + (linear(hidden, WIDTH, operands) as "linear2")) as "norm2"
    }
}

pub fn tables() -> Result<Vec<Table>> {
    let table = |title: &str, limit, row| Table::new(title, Chip::C600, HARDWARE, [limit; 2], [row].into_iter());
    let (f16, fp8) = (DataType::F16, DataType::F8E4M3FNUZ);
    Ok(vec![
        table("ResNet-50, f16, batch 4", 0.08, images(f16, 4, 7062.0))?,
        table("ResNet-50, f16, batch 32", 0.08, images(f16, 32, 13_542.0))?,
        table("ResNet-50, fp8, batch 4", 0.25, images(fp8, 4, 7966.0))?,
        table("ResNet-50, fp8, batch 32", 0.25, images(fp8, 32, 18_851.0))?,
        table("BERT-base, f16, batch 40", 0.25, queries(f16, 40, 3134.0))?,
        table("BERT-base, fp8, batch 45", 0.25, queries(fp8, 45, 4464.0))?,
    ])
}

fn images(operands: DataType, batch: usize, per_second: f64) -> Result<Row> {
    let shapes = InputShapeInfo::new().with("x", TensorInfo::new(DataType::F16, [batch, 3, 224, 224]));
    let mut options = options("0.6");
    options.num_io_tiles = 64;
    row(resnet50::model(operands), shapes, options, batch as f64 / per_second)
}

/// Rows are taken to be packed full.
fn queries(operands: DataType, batch: usize, per_second: f64) -> Result<Row> {
    let input = |shapes: InputShapeInfo, name| shapes.with(name, TensorInfo::new(DataType::I32, [batch, TOKENS]));
    let shapes = ["ids", "types", "positions", "queries"].into_iter().fold(InputShapeInfo::new(), input);
    row(bert::model(operands), shapes, options("0.4"), (batch * TOKENS) as f64 / QUERY_TOKENS / per_second)
}

fn options(memory_proportion: &str) -> SessionOptions {
    let mut options = SessionOptions::default();
    options.matmul_options.insert("partialsType".into(), "half".into());
    options.matmul_options.insert("availableMemoryProportion".into(), memory_proportion.into());
    options.convolution_options = options.matmul_options.clone();
    options
}

/// The cycles of one batch, with its transfers, which took `seconds` on the chip.
fn row(model: Model, shapes: InputShapeInfo, options: SessionOptions, seconds: f64) -> Result<Row> {
    let (start, builder) = (Instant::now(), InferenceSession::builder(model, &Device::ipu(IpuModel::new(Chip::C600))));
    let builder = builder.input_shape_info(shapes).options(options).data_flow(DataFlow::new(BATCHES_PER_STEP));
    let profile = builder.build()?.profile()?;
    profile.check_memory()?;
    let name = format!("a batch, with {} KiB on the fullest tile", profile.memory.max_tile_bytes >> 10);
    let published = (seconds * Chip::C600.gigahertz() * 1e9) as u64;
    Ok(Row { name, published, estimate: profile.cycles.total / BATCHES_PER_STEP as u64, time: start.elapsed() })
}
