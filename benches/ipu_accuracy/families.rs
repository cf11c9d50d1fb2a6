//! Further families of Graphcore's estimates, from revision 53a4707a of PopLibs. Each pair of figures is for the GC200 and
//! the GC2.

use popart::DataType::{F16, F32};
use popart::{Chip, DataType, Result};

use super::references::{
    CHIPS, ESTIMATES, Row, Table, convolution, dense_layer, embedding, on_chip, pooling, product_with_addition,
    total_bytes,
};

/// Rows, depth and columns; then cycles and total bytes.
const PRODUCTS: [([usize; 3], [[u64; 2]; 2]); 13] = [
    ([200, 64, 20_000], [[16_581, 51_360_852], [18_559, 49_248_992]]),
    ([200, 256, 10_000], [[31_355, 67_629_796], [36_346, 64_442_132]]),
    ([200, 256, 30_000], [[69_359, 151_974_484], [78_115, 145_671_480]]),
    ([200, 512, 20_000], [[88_869, 182_618_996], [106_118, 176_525_092]]),
    ([600, 64, 10_000], [[20_022, 93_026_568], [23_213, 91_844_608]]),
    ([600, 64, 30_000], [[51_743, 166_346_008], [60_553, 163_371_214]]),
    ([600, 256, 20_000], [[118_823, 487_570_040], [144_005, 205_256_836]]),
    ([600, 512, 10_000], [[123_253, 463_559_252], [157_344, 192_932_924]]),
    ([600, 512, 30_000], [[315_081, 520_089_932], [504_388, 255_429_296]]),
    ([1000, 64, 20_000], [[53_607, 183_762_632], [62_715, 181_030_874]]),
    ([1000, 256, 10_000], [[93_056, 302_765_936], [113_999, 195_771_006]]),
    ([1000, 256, 30_000], [[238_426, 518_772_792], [494_942, 299_164_916]]),
    ([1000, 512, 20_000], [[324_655, 588_411_104], [683_780, 269_854_268]]),
];

/// Width and tokens; then the cycles of the layer that makes keys, queries and values, of the heads' scores, of the
/// projection, and of the two feed-forward layers.
const BERT: [([usize; 2], [[u64; 5]; 2]); 6] = [
    ([768, 128], [[51_137, 13_656, 27_836, 63_927, 66_942], [57_621, 13_298, 28_664, 71_365, 75_755]]),
    ([768, 384], [[111_746, 31_956, 50_686, 138_121, 140_875], [128_933, 36_117, 58_700, 161_217, 164_205]]),
    ([768, 512], [[139_819, 51_509, 62_250, 175_378, 178_468], [162_196, 54_102, 71_965, 201_073, 204_090]]),
    ([1024, 128], [[75_842, 14_570, 35_467, 93_622, 99_392], [87_268, 14_951, 42_748, 110_398, 116_056]]),
    ([1024, 384], [[173_314, 42_559, 77_193, 217_994, 222_876], [200_844, 44_822, 90_447, 257_357, 264_520]]),
    ([1024, 512], [[216_514, 59_329, 98_506, 270_870, 276_611], [252_335, 70_899, 112_298, 328_519, 337_738]]),
];

/// Batch, inputs and outputs.
const SMALL_LAYERS: [(DataType, [usize; 3], [u64; 2]); 16] = [
    (F16, [1440, 100, 200], [20_994, 22_713]),
    (F16, [16, 1324, 100], [13_002, 11_894]),
    (F16, [80, 1324, 100], [15_312, 16_677]),
    (F16, [4, 1000, 1000], [24_863, 21_573]),
    (F16, [8, 1000, 1000], [16_798, 19_131]),
    (F16, [4, 1000, 5], [8935, 8800]),
    (F16, [8, 1000, 5], [9969, 8869]),
    (F16, [16, 1000, 5], [8583, 8593]),
    (F32, [1, 1000, 1000], [15_395, 34_433]),
    (F32, [4, 1000, 1000], [15_525, 17_645]),
    (F32, [8, 1000, 1000], [14_773, 16_865]),
    (F32, [16, 1000, 1000], [19_342, 24_815]),
    (F32, [1, 1000, 5], [6829, 6389]),
    (F32, [4, 1000, 5], [8175, 7863]),
    (F32, [8, 1000, 5], [8247, 7586]),
    (F32, [16, 1000, 5], [9080, 8112]),
];

/// Side, channels, filters, window and stride: ResNet-50's, and then MobileNet's pointwise ones.
const CONVOLUTIONS: [([usize; 5], [u64; 2]); 26] = [
    ([56, 64, 256, 1, 1], [47_273, 53_529]),
    ([56, 64, 64, 1, 1], [22_233, 24_406]),
    ([56, 256, 64, 1, 1], [46_848, 54_079]),
    ([56, 256, 512, 1, 2], [80_758, 93_777]),
    ([56, 256, 128, 1, 2], [36_645, 40_609]),
    ([28, 128, 128, 3, 1], [83_153, 97_912]),
    ([28, 128, 512, 1, 1], [47_059, 52_630]),
    ([28, 512, 128, 1, 1], [47_737, 53_331]),
    ([28, 512, 1024, 1, 2], [81_648, 94_966]),
    ([28, 512, 256, 1, 2], [34_537, 39_239]),
    ([14, 256, 256, 3, 1], [85_358, 99_459]),
    ([14, 256, 1024, 1, 1], [45_842, 54_244]),
    ([14, 1024, 256, 1, 1], [46_904, 55_205]),
    ([14, 1024, 2048, 1, 2], [81_104, 98_227]),
    ([14, 1024, 512, 1, 2], [34_071, 40_087]),
    ([7, 512, 512, 3, 1], [81_411, 103_551]),
    ([7, 2048, 512, 1, 1], [50_789, 57_874]),
    ([112, 32, 64, 1, 1], [30_973, 35_255]),
    ([56, 64, 128, 1, 1], [29_935, 33_475]),
    ([56, 128, 128, 1, 1], [48_358, 54_660]),
    ([28, 128, 256, 1, 1], [31_199, 34_228]),
    ([28, 256, 256, 1, 1], [50_817, 56_470]),
    ([14, 256, 512, 1, 1], [30_851, 35_643]),
    ([14, 512, 512, 1, 1], [49_600, 56_104]),
    ([7, 512, 1024, 1, 1], [31_197, 36_401]),
    ([7, 1024, 1024, 1, 1], [48_225, 58_334]),
];

/// Side, channels and stride, with a window of 3.
const DEPTHWISE: [([usize; 3], [u64; 2]); 9] = [
    ([112, 32, 1], [30_980, 28_118]),
    ([112, 64, 2], [40_593, 34_509]),
    ([56, 128, 1], [31_493, 30_385]),
    ([56, 128, 2], [29_698, 31_240]),
    ([28, 256, 1], [22_018, 23_039]),
    ([28, 256, 2], [14_417, 25_079]),
    ([14, 512, 1], [16_089, 18_252]),
    ([14, 512, 2], [12_413, 21_820]),
    ([7, 1024, 1], [12_778, 12_722]),
];

/// The same for Inception's largest of each window.
const POOLS: [([usize; 3], [u64; 2]); 10] = [
    ([147, 64, 2], [16_066, 17_812]),
    ([71, 192, 2], [13_128, 14_557]),
    ([35, 192, 1], [13_081, 15_762]),
    ([35, 256, 1], [15_129, 15_913]),
    ([35, 288, 1], [15_234, 17_868]),
    ([35, 288, 2], [10_042, 10_945]),
    ([17, 768, 1], [13_002, 14_951]),
    ([17, 768, 2], [9350, 10_151]),
    ([8, 1280, 1], [16_326, 19_201]),
    ([8, 2048, 1], [12_667, 13_347]),
];

/// Rows, columns and indices.
const EMBEDDINGS: [([usize; 3], [u64; 2]); 3] = [
    ([1000, 200, 21_600], [178_024, 204_268]),
    ([100_000, 200, 1440], [155_603, 155_268]),
    ([100_000, 200, 11_520], [1_152_142, 1_154_570]),
];

pub fn tables() -> Result<Vec<Table>> {
    let tables: Result<Vec<_>> = CHIPS.into_iter().enumerate().map(|(column, chip)| tables_of(column, chip)).collect();
    Ok(tables?.into_iter().flatten().collect())
}

fn tables_of(column: usize, chip: Chip) -> Result<[Table; 8]> {
    let table = |title: &str, limits, rows: &mut dyn Iterator<Item = Result<Row>>| {
        Table::new(title, chip, ESTIMATES, limits, rows)
    };
    let products = |index: usize, figure| {
        PRODUCTS.iter().map(move |&(sizes, figures)| product_with_addition(chip, sizes, figures[column][index], figure))
    };
    let mut bert = BERT.into_iter().flat_map(|([width, tokens], cycles)| {
        let layers = [
            (1, [tokens, width, 3 * width]),
            (width / 64, [tokens, 64, tokens]),
            (1, [width, width, tokens]),
            (1, [tokens, width, 4 * width]),
            (1, [tokens, 4 * width, width]),
        ];
        let row = |((groups, sizes), cycles)| dense_layer(chip, F16, groups, sizes, cycles);
        layers.into_iter().zip(cycles[column]).map(row)
    });
    let mut small = SMALL_LAYERS.iter().map(|&(it, sizes, cycles)| dense_layer(chip, it, 1, sizes, cycles[column]));
    let mut convolutions = CONVOLUTIONS.iter().map(|&(sizes, cycles)| convolution(chip, 1, sizes, cycles[column]));
    let mut depthwise = DEPTHWISE.iter().map(|&([side, channels, stride], cycles)| {
        convolution(chip, channels, [side, channels, channels, 3, stride], cycles[column])
    });
    let mut pools = POOLS.iter().map(|&(sizes, cycles)| pooling(chip, sizes, cycles[column]));
    let mut embeddings = EMBEDDINGS.iter().map(|&(sizes, cycles)| embedding(chip, sizes, cycles[column]));
    Ok([
        table("Further `c + a @ b`: cycles", [0.15, 0.35], &mut products(0, on_chip))?,
        table("Further `c + a @ b`: total bytes", [0.15, 0.6], &mut products(1, total_bytes))?,
        table("BERT's dense layers", [0.15, 0.35], &mut bert)?,
        table("Convolutions of ResNet-50 and MobileNet", [0.15, 0.25], &mut convolutions)?,
        table("Depthwise convolutions", [0.2, 0.45], &mut depthwise)?,
        table("Small dense layers", [0.2, 0.7], &mut small)?,
        table("Max pooling", [0.2, 0.45], &mut pools)?,
        table("Embeddings", [0.2, 0.3], &mut embeddings)?,
    ])
}
