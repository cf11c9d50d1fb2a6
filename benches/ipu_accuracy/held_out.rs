//! Whole families of Graphcore's estimates for the GC2, from a later revision. They were looked up once the model was
//! finished.

use popart::Chip::Gc2;
use popart::DataType::F16;
use popart::Result;

use crate::references::{ESTIMATES, Row, Table, convolution, dense_layer, on_chip, product_with_addition, total_bytes};

/// Rows, depth and columns; then cycles and total bytes.
const PRODUCTS: [([usize; 3], [u64; 2]); 13] = [
    ([200, 64, 20_000], [18_352, 51_817_260]),
    ([200, 256, 10_000], [36_043, 67_007_952]),
    ([200, 256, 30_000], [77_620, 148_237_252]),
    ([200, 512, 20_000], [105_623, 179_090_912]),
    ([600, 64, 10_000], [23_096, 94_407_912]),
    ([600, 64, 30_000], [60_256, 165_936_986]),
    ([600, 256, 20_000], [143_000, 207_820_140]),
    ([600, 512, 10_000], [156_339, 195_496_228]),
    ([600, 512, 30_000], [502_036, 258_000_392]),
    ([1000, 64, 20_000], [62_448, 183_599_118]),
    ([1000, 256, 10_000], [113_300, 198_339_250]),
    ([1000, 256, 30_000], [493_834, 302_131_032]),
    ([1000, 512, 20_000], [609_693, 252_255_996]),
];

/// Width and tokens; then the cycles of the layer that makes keys, queries and values, of the heads' scores, of the
/// projection, and of the two feed-forward layers.
const BERT: [([usize; 2], [u64; 5]); 6] = [
    ([768, 128], [58_166, 13_888, 29_027, 70_998, 75_431]),
    ([768, 384], [130_291, 36_432, 58_709, 163_031, 163_493]),
    ([768, 512], [163_337, 54_216, 71_851, 202_686, 203_476]),
    ([1024, 128], [86_806, 15_374, 42_523, 111_828, 113_828]),
    ([1024, 384], [200_550, 44_456, 90_498, 258_484, 266_969]),
    ([1024, 512], [251_718, 71_077, 112_213, 330_965, 336_747]),
];

/// Side, channels, filters, window and stride.
const RESNET: [([usize; 5], u64); 17] = [
    ([56, 64, 256, 1, 1], 55_972),
    ([56, 64, 64, 1, 1], 26_036),
    ([56, 256, 64, 1, 1], 56_538),
    ([56, 256, 512, 1, 2], 98_804),
    ([56, 256, 128, 1, 2], 44_168),
    ([28, 128, 128, 3, 1], 98_685),
    ([28, 128, 512, 1, 1], 52_543),
    ([28, 512, 128, 1, 1], 53_278),
    ([28, 512, 1024, 1, 2], 97_908),
    ([28, 512, 256, 1, 2], 38_786),
    ([14, 256, 256, 3, 1], 99_183),
    ([14, 256, 1024, 1, 1], 53_995),
    ([14, 1024, 256, 1, 1], 55_122),
    ([14, 1024, 2048, 1, 2], 98_709),
    ([14, 1024, 512, 1, 2], 39_840),
    ([7, 512, 512, 3, 1], 104_648),
    ([7, 2048, 512, 1, 1], 57_735),
];

/// Side, channels and stride, with a window of 3.
const DEPTHWISE: [([usize; 3], u64); 9] = [
    ([112, 32, 1], 43_122),
    ([112, 64, 2], 130_133),
    ([56, 128, 1], 45_830),
    ([56, 128, 2], 72_928),
    ([28, 256, 1], 35_695),
    ([28, 256, 2], 54_575),
    ([14, 512, 1], 13_428),
    ([14, 512, 2], 48_519),
    ([7, 1024, 1], 21_074),
];

pub fn tables() -> Result<[Table; 5]> {
    let products = |column: usize, figure| {
        PRODUCTS.into_iter().map(move |(sizes, figures)| product_with_addition(Gc2, sizes, figures[column], figure))
    };
    let bert = BERT.into_iter().flat_map(|([width, tokens], cycles)| {
        let layers = [
            (1, [tokens, width, 3 * width]),
            (width / 64, [tokens, 64, tokens]),
            (1, [width, width, tokens]),
            (1, [tokens, width, 4 * width]),
            (1, [tokens, 4 * width, width]),
        ];
        layers.into_iter().zip(cycles).map(|((groups, sizes), cycles)| dense_layer(Gc2, F16, groups, sizes, cycles))
    });
    let resnet = RESNET.into_iter().map(|(sizes, cycles)| convolution(Gc2, 1, sizes, cycles));
    let depthwise = DEPTHWISE.into_iter().map(|([side, channels, stride], cycles)| {
        convolution(Gc2, channels, [side, channels, channels, 3, stride], cycles)
    });
    Ok([
        table("`c + a @ b` in f16, gc2: cycles", products(0, on_chip))?,
        table("`c + a @ b` in f16, gc2: total bytes", products(1, total_bytes))?,
        table("training steps of BERT's layers, gc2: cycles", bert)?,
        table("training steps of ResNet-50's convolutions, gc2: cycles", resnet)?,
        table("training steps of MobileNet's depthwise convolutions, gc2: cycles", depthwise)?,
    ])
}

/// These have no limits, so that nothing is ever tuned to them.
fn table(title: &str, rows: impl Iterator<Item = Result<Row>>) -> Result<Table> {
    Table::new(format!("Held out: {title}"), ESTIMATES, [f64::INFINITY; 2], rows)
}
