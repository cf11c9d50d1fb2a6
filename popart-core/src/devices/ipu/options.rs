//! The options that steer the IPU model, and the string maps that they are read from.

use std::collections::BTreeMap;
use std::path::PathBuf;

use popart_kernels::ipu::Overflow;

use crate::profile::ReportOptions;
use crate::types::{DataType, Result, bail, near_miss};

/// Options as users give them.
pub type OptionMap = BTreeMap<String, String>;

/// How a program is compiled for the IPU model, and what is reported of it.
#[derive(Clone, Debug, Default)]
pub struct IpuOptions {
    /// For matrix products.
    pub matmul: ProductOptions,
    /// For convolutions.
    pub convolution: ProductOptions,
    /// For the program as a whole.
    pub engine: EngineOptions,
    /// For the text summary.
    pub report: ReportOptions,
    /// How many of each chip's tiles only carry transfers.
    pub io_tiles: usize,
    /// Whether each small tensor that is transferred starts on the tile after the last one's.
    pub staggers_transfers: bool,
    /// Whether repeated sequences of ops become one called subgraph.
    pub outlines: bool,
}

/// How matrix products or convolutions are planned.
#[derive(Clone, Copy, Debug)]
pub struct ProductOptions {
    /// The type of the sums of `f16` products.
    pub partials: DataType,
    /// The part of a tile's memory that a plan's temporaries should stay within.
    pub memory_proportion: f64,
    /// Whether the AMP unit loads its weights 128 bits at a time.
    pub wide_loads: bool,
}

impl Default for ProductOptions {
    fn default() -> Self {
        Self { partials: DataType::F32, memory_proportion: 0.6, wide_loads: false }
    }
}

/// Arithmetic, checks and files.
#[derive(Clone, Debug, Default)]
pub struct EngineOptions {
    /// Whether `f16` results are rounded up or down at random, in proportion.
    pub stochastic_rounding: bool,
    saturates: bool,
    overflows_to_nan: bool,
    /// Whether a program that doesn't fit may run all the same.
    pub allow_out_of_memory: bool,
    /// Whether the JSON and the page are written.
    pub reports_graph: bool,
    /// Whether the trace and the page are written.
    pub reports_execution: bool,
    /// Where those reports are written.
    pub directory: PathBuf,
}

impl EngineOptions {
    /// What becomes of an `f16` result that is too large.
    pub fn overflow(&self) -> Overflow {
        match (self.overflows_to_nan, self.saturates) {
            (true, _) => Overflow::Nan,
            (_, true) => Overflow::Saturate,
            _ => Overflow::Infinity,
        }
    }
}

impl IpuOptions {
    /// Reads a session's four maps.
    pub fn parse(engine: &OptionMap, convolution: &OptionMap, matmul: &OptionMap, report: &OptionMap) -> Result<Self> {
        Ok(Self {
            engine: parse("engine_options", engine, ENGINE_KEYS)?,
            convolution: parse("convolution_options", convolution, PRODUCT_KEYS)?,
            matmul: parse("matmul_options", matmul, PRODUCT_KEYS)?,
            report: parse("report_options", report, REPORT_KEYS)?,
            ..Self::default()
        })
    }
}

/// A value, or what it should have been.
type Parsed<T> = std::result::Result<T, &'static str>;

/// A key, and how its value is stored.
type Key<T> = (&'static str, fn(&mut T, &str) -> Parsed<()>);

const PRODUCT_KEYS: &[Key<ProductOptions>] = &[
    ("availableMemoryProportion", |to, text| proportion(text).map(|value| to.memory_proportion = value)),
    ("partialsType", |to, text| partials(text).map(|value| to.partials = value)),
    ("use128BitConvUnitLoad", |to, text| flag(text).map(|value| to.wide_loads = value)),
];

/// `autoReport.all` comes before the keys that refine it.
const ENGINE_KEYS: &[Key<EngineOptions>] = &[
    ("autoReport.all", |to, text| flag(text).map(|value| [to.reports_graph, to.reports_execution] = [value; 2])),
    ("autoReport.directory", |to, text| Ok(text.into()).map(|value| to.directory = value)),
    ("autoReport.outputExecutionProfile", |to, text| flag(text).map(|value| to.reports_execution = value)),
    ("autoReport.outputGraphProfile", |to, text| flag(text).map(|value| to.reports_graph = value)),
    ("debug.allowOutOfMemory", |to, text| flag(text).map(|value| to.allow_out_of_memory = value)),
    ("debug.nanOverflowMode", |to, text| flag(text).map(|value| to.overflows_to_nan = value)),
    ("prng.enableStochasticRounding", |to, text| flag(text).map(|value| to.stochastic_rounding = value)),
    ("target.saturateHalfOverflow", |to, text| flag(text).map(|value| to.saturates = value)),
];

const REPORT_KEYS: &[Key<ReportOptions>] = &[
    ("showExecutionSteps", |to, text| flag(text).map(|value| to.execution_steps = value)),
    ("showPerIpuMemoryUsage", |to, text| flag(text).map(|value| to.per_ipu_memory = value)),
    ("showVarStorage", |to, text| flag(text).map(|value| to.var_storage = value)),
];

fn parse<T: Default>(field: &str, map: &OptionMap, keys: &[Key<T>]) -> Result<T> {
    let mut options = T::default();
    for (key, text) in map {
        let Some((_, store)) = keys.iter().find(|(known, _)| known == key) else {
            let names: Vec<_> = keys.iter().map(|&(name, _)| name).collect();
            let hint = Some(near_miss(key, &names)).filter(|hint| !hint.is_empty()).unwrap_or(".".into());
            bail!("{field} takes {}{hint} Unrecognised option '{key}'", names.join(", "));
        };
        if let Err(allowed) = store(&mut options, text) {
            bail!("{field}: '{key}' must be {allowed}, not '{text}'");
        }
    }
    Ok(options)
}

fn flag(text: &str) -> Parsed<bool> {
    text.to_ascii_lowercase().parse().map_err(|_| "'true' or 'false'")
}

fn partials(text: &str) -> Parsed<DataType> {
    match &*text.to_ascii_lowercase() {
        "float" => Ok(DataType::F32),
        "half" => Ok(DataType::F16),
        _ => Err("'float' or 'half'"),
    }
}

fn proportion(text: &str) -> Parsed<f64> {
    text.parse().ok().filter(|value| (0.0..=1.0).contains(value)).ok_or("a number from 0 to 1")
}
