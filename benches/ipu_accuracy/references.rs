//! Published cycles and bytes, and the same work on the IPU model. `docs/ipu-model.md` says where they were published.

use std::time::{Duration, Instant};

use popart::DataType::{F16, F32, I32};
use popart::ops::{Conv2d, Max, MaxPool2d, Sum, Take, cast, matmul, square};
use popart::{
    Builder, Chip, DataType, Device, InferenceSession, IpuModel, Op, Profile, Result, SessionOptions, Tensor,
    TensorInfo, grad, on_ipu,
};

pub const HARDWARE: &str = "hardware";
pub const ESTIMATES: &str = "Graphcore's estimates";

/// What reading the cycle counter adds to a measurement.
const COUNTER_CYCLES: u64 = 45;

/// In the order of the tables' columns.
pub const CHIPS: [Chip; 2] = [Chip::Gc200, Chip::Gc2];

pub struct Row {
    pub name: String,
    pub published: u64,
    pub estimate: u64,
    /// From the graph to its profile.
    pub time: Duration,
}

impl Row {
    pub fn error(&self) -> f64 {
        self.estimate as f64 / self.published as f64 - 1.0
    }
}

pub struct Table {
    pub title: String,
    pub chip: Chip,
    pub source: &'static str,
    /// The median and the worst error that it should stay within.
    pub limits: [f64; 2],
    pub rows: Vec<Row>,
}

impl Table {
    pub fn new(
        title: impl Into<String>,
        chip: Chip,
        source: &'static str,
        limits: [f64; 2],
        rows: impl Iterator<Item = Result<Row>>,
    ) -> Result<Self> {
        Ok(Self { title: title.into(), chip, source, limits, rows: rows.collect::<Result<_>>()? })
    }

    pub fn assert_within_limits(&self) {
        let (Self { title, chip, limits, .. }, errors) = (self, [self.median(), self.worst()]);
        assert!(errors[0] <= limits[0] && errors[1] <= limits[1], "{title}, {chip}: {errors:?} exceeds {limits:?}");
    }

    pub fn median(&self) -> f64 {
        let errors = self.errors();
        errors[(errors.len() - 1) / 2].midpoint(errors[errors.len() / 2])
    }

    pub fn worst(&self) -> f64 {
        self.errors()[self.rows.len() - 1]
    }

    fn errors(&self) -> Vec<f64> {
        let mut errors: Vec<_> = self.rows.iter().map(|row| row.error().abs()).collect();
        errors.sort_by(f64::total_cmp);
        errors
    }
}

pub fn tables() -> Result<Vec<Table>> {
    let mut tables = vec![one_amp_vertex()?, one_addition()?, whole_chip_products()?, one_copy()?, syncs()?];
    for (column, chip) in CHIPS.into_iter().enumerate() {
        tables.extend(products_with_addition(column, chip)?);
        tables.push(layers(column, chip)?);
    }
    Ok(tables)
}

/// A graph of inputs of one type, and how it is compiled.
struct Workload {
    model: IpuModel,
    data_type: DataType,
    shapes: Vec<Vec<usize>>,
    matmul_options: &'static [(&'static str, &'static str)],
}

impl Workload {
    fn new(chip: Chip, data_type: DataType, shapes: &[&[usize]]) -> Self {
        let shapes = shapes.iter().map(|shape| shape.to_vec()).collect();
        Self { model: IpuModel::new(chip), data_type, shapes, matmul_options: &[] }
    }

    fn row(
        self,
        name: String,
        published: u64,
        figure: fn(&Profile) -> u64,
        body: impl FnOnce(&[Tensor]) -> Vec<Tensor>,
    ) -> Result<Row> {
        let (start, mut builder) = (Instant::now(), Builder::new());
        let input = |(index, shape)| builder.input(&format!("x{index}"), TensorInfo::new(self.data_type, shape));
        let inputs: Vec<_> = self.shapes.iter().enumerate().map(input).collect();
        for (index, output) in body(&inputs).into_iter().enumerate() {
            builder.output(&format!("y{index}"), output);
        }
        let mut options = SessionOptions::default();
        options.matmul_options.extend(self.matmul_options.iter().map(|&(key, value)| (key.into(), value.into())));
        let session = InferenceSession::builder(builder.finish()?, &Device::ipu(self.model)).options(options);
        let estimate = figure(&session.build()?.profile()?);
        Ok(Row { name, published, estimate, time: start.elapsed() })
    }
}

fn compute(profile: &Profile) -> u64 {
    profile.cycles.compute
}

/// Everything but the transfers, which the published programs don't have.
pub fn on_chip(profile: &Profile) -> u64 {
    profile.cycles.total - profile.cycles.host
}

pub fn total_bytes(profile: &Profile) -> u64 {
    profile.memory.total_bytes as u64
}

fn product(x: &[Tensor]) -> Vec<Tensor> {
    vec![matmul(x[0], x[1])]
}

fn one_amp_vertex() -> Result<Table> {
    const ROWS: [usize; 10] = [16, 32, 48, 64, 128, 256, 512, 1024, 1536, 2048];
    const CYCLES: [u64; 10] = [402, 461, 524, 584, 845, 1352, 2381, 4424, 6476, 8525];
    let rows = ROWS.into_iter().zip(CYCLES).map(|(rows, cycles)| {
        let workload = Workload::new(Chip::Bow, F16, &[&[1472, rows, 16], &[1472, 16, 16]]);
        let matmul_options = &[("partialsType", "half"), ("use128BitConvUnitLoad", "true")];
        Workload { matmul_options, ..workload }.row(format!("f16 {rows} × 16 × 16"), cycles, compute, product)
    });
    Table::new("One matrix vertex on each tile", Chip::Bow, HARDWARE, [0.15; 2], rows)
}

fn one_addition() -> Result<Table> {
    let rows = [4, 16, 128, 1024].into_iter().map(|tiles| {
        let workload = Workload::new(Chip::Bow, F32, &[&[tiles, 1024], &[tiles, 1024]]);
        let workload = Workload { model: workload.model.with_tiles(tiles), ..workload };
        workload.row(format!("f32, on {tiles} tiles"), 1860 - COUNTER_CYCLES, compute, |x| vec![x[0] + x[1]])
    });
    Table::new("Adding 1,024 elements on each tile", Chip::Bow, HARDWARE, [0.15; 2], rows)
}

fn whole_chip_products() -> Result<Table> {
    let rows = [(F32, 512, 606_000), (F16, 1024, 321_000), (F16, 2048, 603_000)].into_iter();
    let rows = rows.map(|(data_type, columns, cycles)| {
        let workload = Workload::new(Chip::Bow, data_type, &[&[4096, 4096], &[4096, columns]]);
        let workload = Workload { matmul_options: &[("partialsType", "half")], ..workload };
        workload.row(format!("{data_type} 4096 × 4096 × {columns}"), cycles, on_chip, product)
    });
    Table::new("Matrix products on the whole chip", Chip::Bow, HARDWARE, [0.2; 2], rows)
}

fn one_copy() -> Result<Table> {
    let workload = Workload::new(Chip::C600, F32, &[&[2048]]);
    let row = Workload { model: workload.model.with_tiles(1), ..workload }
        .row("8 KiB".into(), 1308, compute, |x| vec![x[0], x[0]]);
    Table::new("A copy within a tile", Chip::C600, HARDWARE, [0.05; 2], [row].into_iter())
}

/// A blur's steps took from 64 to 117 cycles to sync on one chip, and from 501 to 642 on sixteen. These are the middles.
fn syncs() -> Result<Table> {
    let longest = |profile: &Profile| profile.steps.iter().map(|step| step.cycles.sync).max().unwrap_or(0);
    let rows = [(1, 91), (16, 572)].into_iter().map(|(ipus, cycles)| {
        let workload = Workload::new(Chip::Gc2, F32, &[&[1024]]);
        let workload = Workload { model: workload.model.with_ipus(ipus), ..workload };
        let step = |x, chip| on_ipu(chip, || square(x));
        workload.row(format!("on {ipus}"), cycles, longest, |x| vec![(0..ipus).fold(x[0], step)])
    });
    Table::new("A sync of one chip, and of sixteen", Chip::Gc2, HARDWARE, [0.2, 0.35], rows)
}

/// Rows, depth and columns; then cycles and total bytes on the GC200, and the same on the GC2.
const PRODUCTS: [([usize; 3], [[u64; 2]; 2]); 14] = [
    ([200, 64, 10_000], [[10_128, 37_024_768], [11_690, 35_719_236]]),
    ([200, 64, 30_000], [[22_142, 71_140_708], [25_060, 68_983_980]]),
    ([200, 256, 20_000], [[50_820, 115_942_868], [59_035, 106_677_696]]),
    ([200, 512, 10_000], [[51_094, 111_984_408], [62_001, 108_516_740]]),
    ([200, 512, 30_000], [[123_952, 256_639_880], [164_152, 193_325_448]]),
    ([600, 64, 20_000], [[36_759, 178_965_268], [43_120, 177_780_184]]),
    ([600, 256, 10_000], [[64_309, 251_909_440], [80_492, 146_443_556]]),
    ([600, 256, 30_000], [[164_997, 320_499_456], [252_043, 232_848_450]]),
    ([600, 512, 20_000], [[228_667, 378_481_604], [328_585, 232_171_564]]),
    ([1000, 64, 10_000], [[29_172, 123_858_780], [34_947, 110_825_160]]),
    ([1000, 64, 30_000], [[76_353, 255_963_304], [91_397, 252_498_136]]),
    ([1000, 256, 20_000], [[170_108, 361_530_000], [254_923, 247_687_912]]),
    ([1000, 512, 10_000], [[178_134, 541_286_644], [273_226, 228_162_034]]),
    ([1000, 512, 30_000], [[506_247, 621_957_560], [940_609, 299_729_126]]),
];

pub fn product_with_addition(
    chip: Chip,
    [m, k, n]: [usize; 3],
    published: u64,
    figure: fn(&Profile) -> u64,
) -> Result<Row> {
    let workload = Workload::new(chip, F16, &[&[m, k], &[k, n], &[m, n]]);
    workload.row(format!("{m} × {k} × {n}"), published, figure, |x| vec![x[2] + matmul(x[0], x[1])])
}

fn products_with_addition(column: usize, chip: Chip) -> Result<[Table; 2]> {
    let table = |index: usize, what: &str, limits, figure: fn(&Profile) -> u64| {
        let rows = PRODUCTS
            .into_iter()
            .map(|(sizes, figures)| product_with_addition(chip, sizes, figures[column][index], figure));
        Table::new(format!("`c + a @ b` in f16: {what}"), chip, ESTIMATES, limits, rows)
    };
    let median = if chip == Chip::Gc2 { 0.25 } else { 0.15 };
    Ok([table(0, "cycles", [median, 0.5], on_chip)?, table(1, "total bytes", [0.35, 0.6], total_bytes)?])
}

/// Batch, inputs and outputs; then cycles on the GC200 and on the GC2.
const DENSE_LAYERS: [(DataType, [usize; 3], [u64; 2]); 7] = [
    (F16, [1, 1000, 5], [6902, 6824]),
    (F16, [1, 1000, 1000], [12_185, 12_349]),
    (F16, [16, 1000, 1000], [19_538, 20_205]),
    (F32, [16, 1000, 1000], [19_388, 24_815]),
    (F16, [1440, 200, 400], [36_606, 40_627]),
    (F16, [128, 768, 3072], [63_478, 71_123]),
    (F16, [512, 1024, 4096], [268_904, 328_324]),
];

/// Side, channels, filters, window and stride, at batch 4.
const CONVOLUTIONS: [([usize; 5], [u64; 2]); 3] = [
    ([224, 4, 64, 7, 2], [148_450, 152_083]),
    ([56, 64, 64, 3, 1], [84_246, 91_024]),
    ([7, 512, 2048, 1, 1], [49_368, 57_531]),
];

/// What is done to which shape along which axes, and on how many tiles if not all.
pub type Reduction = (&'static str, &'static [usize], &'static [i64], Option<usize>, [u64; 2]);

const REDUCTIONS: [Reduction; 6] = [
    ("max", &[16, 4, 16, 32, 8], &[1, 3], Some(1024), [1466, 1466]),
    ("sum", &[16, 4, 16, 32, 8], &[1, 3], Some(1024), [1882, 1882]),
    ("sum", &[16, 256, 8, 4], &[1, 3], Some(1024), [2758, 2758]),
    ("sum", &[128, 16, 8, 16], &[0, 2], None, [2587, 2446]),
    ("sum of squares", &[4, 25_088, 8], &[1], None, [3040, 3232]),
    ("sum", &[4, 12_544, 8], &[1], None, [3357, 3125]),
];

/// A layer's result, its input's gradient and its updated weights, given input, weights and the result's gradient.
fn training_step(x: &[Tensor], layer: impl Fn(Tensor, Tensor) -> Tensor) -> Vec<Tensor> {
    let y = layer(x[0], x[1]);
    let (input, weights) = grad(Sum::new().apply(y * x[2]), (x[0], x[1]));
    vec![y, input, x[1] - weights]
}

/// `groups` independent layers.
pub fn dense_layer(chip: Chip, data_type: DataType, groups: usize, sizes: [usize; 3], cycles: u64) -> Result<Row> {
    let [batch, inputs, outputs] = sizes;
    let shapes = [[groups, batch, inputs], [groups, inputs, outputs], [groups, batch, outputs]];
    let name = format!("{groups} dense {data_type}, batch {batch}, {inputs} to {outputs}");
    Workload::new(chip, data_type, &shapes.each_ref().map(|shape| &shape[..]))
        .row(name, cycles, on_chip, |x| training_step(x, matmul))
}

/// Padded to keep its size, but for the stride.
pub fn convolution(chip: Chip, groups: usize, sizes: [usize; 5], cycles: u64) -> Result<Row> {
    let [side, channels, filters, window, stride] = sizes;
    padded_convolution(chip, groups, [side, channels, filters, stride], [[window; 2], [window / 2; 2]], cycles)
}

pub fn padded_convolution(
    chip: Chip,
    groups: usize,
    [side, channels, filters, stride]: [usize; 4],
    [window, padding]: [[usize; 2]; 2],
    cycles: u64,
) -> Result<Row> {
    let [height, width] = [0, 1].map(|axis| (side + 2 * padding[axis] - window[axis]) / stride + 1);
    let shapes =
        [[4, channels, side, side], [filters, channels / groups, window[0], window[1]], [4, filters, height, width]];
    let op = || Conv2d::new().stride(stride).padding(padding).groups(groups);
    let name = format!("{} × {} by {stride} on {side}², {channels} to {filters}", window[0], window[1]);
    Workload::new(chip, F16, &shapes.each_ref().map(|shape| &shape[..]))
        .row(name, cycles, on_chip, |x| training_step(x, |x, weights| op().apply((x, weights, None))))
}

/// The largest of each window of 3 in one image, and its gradient.
pub fn pooling(chip: Chip, [side, channels, stride]: [usize; 3], cycles: u64) -> Result<Row> {
    let padding = usize::from(stride == 1);
    let pooled = (side + 2 * padding - 3) / stride + 1;
    let workload = Workload::new(chip, F16, &[&[1, channels, side, side], &[1, channels, pooled, pooled]]);
    workload.row(format!("3 × 3 by {stride} on {side}², {channels} channels"), cycles, on_chip, |x| {
        let y = MaxPool2d::new(3).stride(stride).padding(padding).apply(x[0]);
        vec![y, grad(Sum::new().apply(y * x[1]), x[0])]
    })
}

/// Looking rows up in a table, and updating them.
pub fn embedding(chip: Chip, [rows, columns, count]: [usize; 3], cycles: u64) -> Result<Row> {
    let workload = Workload::new(chip, F16, &[&[rows, columns], &[count], &[count, columns]]);
    workload.row(format!("{count} of {rows} rows of {columns}"), cycles, on_chip, |x| {
        let y = Take::new().axis(0).apply((x[0], cast(x[1], I32)));
        vec![y, x[0] - grad(Sum::new().apply(y * x[2]), x[0])]
    })
}

pub fn reduction(column: usize, (what, shape, axes, tiles, cycles): Reduction) -> Result<Row> {
    let workload = Workload::new(CHIPS[column], F16, &[shape]);
    let workload = Workload { model: workload.model.with_tiles(tiles.unwrap_or(CHIPS[column].tiles())), ..workload };
    workload.row(format!("{what} of {shape:?} on {axes:?}"), cycles[column], on_chip, |x| match what {
        "max" => vec![Max::new().axis(axes.to_vec()).apply(x[0])],
        "sum" => vec![Sum::new().axis(axes.to_vec()).apply(x[0])],
        _ => vec![Sum::new().axis(axes.to_vec()).apply(square(x[0]))],
    })
}

fn layers(column: usize, chip: Chip) -> Result<Table> {
    let dense = DENSE_LAYERS
        .into_iter()
        .map(|(data_type, sizes, cycles)| dense_layer(chip, data_type, 1, sizes, cycles[column]));
    let convolutions = CONVOLUTIONS.into_iter().map(|(sizes, cycles)| convolution(chip, 1, sizes, cycles[column]));
    let reductions = REDUCTIONS.into_iter().map(|it| reduction(column, it));
    Table::new(
        "Assorted layers and reductions",
        chip,
        ESTIMATES,
        [0.2, 0.5],
        dense.chain(convolutions).chain(reductions),
    )
}
