//! `popart quantize`, and the flags that quantise a model as it loads.

use std::path::PathBuf;

use clap::{Args, ValueEnum};

use super::outputs::{Outputs, print};
use crate::{Quantization, Result};

#[derive(Args)]
pub struct Quantize {
    /// The ONNX file, with f32 weights
    #[arg(value_name = "IN")]
    input: PathBuf,
    /// The file to write. Beyond 2 GB, its weights go to OUT.data
    #[arg(value_name = "OUT")]
    output: PathBuf,
    /// How many bits a weight takes
    #[arg(long, value_enum, default_value_t = Bits::Eight)]
    bits: Bits,
    /// How many weights share a scale: 16, 32, 64, 128 or 256
    #[arg(long, value_name = "N", default_value_t = 32)]
    block_size: usize,
    /// Tell runtimes to keep the other operand of each product in f32, instead of rounding it to 8 bits
    #[arg(long)]
    float_activations: bool,
}

/// Whether a model's weights are quantised as it loads.
#[derive(Args)]
pub struct Quantizing {
    /// Hold the f32 weights of products and look-ups in this many bits
    #[arg(long, value_enum, value_name = "BITS")]
    quantize: Option<Bits>,
    /// How many of those weights share a scale: 16, 32, 64, 128 or 256
    #[arg(long, value_name = "N", default_value_t = 32, requires = "quantize")]
    block_size: usize,
    /// Keep the other operand of their products in f32, instead of rounding it to 8 bits
    #[arg(long, requires = "quantize")]
    float_activations: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum Bits {
    #[value(name = "8")]
    Eight,
    #[value(name = "4")]
    Four,
}

impl Bits {
    fn quantization(self, block_size: usize, float_activations: bool) -> Quantization {
        let width = match self {
            Self::Eight => Quantization::int8(),
            Self::Four => Quantization::int4(),
        };
        if float_activations { width.with_float_activations() } else { width }.with_block_size(block_size)
    }
}

impl Quantizing {
    pub fn option(&self) -> Option<Quantization> {
        self.quantize.map(|bits| bits.quantization(self.block_size, self.float_activations))
    }
}

impl Quantize {
    pub fn execute(self) -> Result<()> {
        let Self { input, output, bits, block_size, float_activations } = self;
        Outputs::new([&input]).claim(&output)?;
        let file = popart_core::onnx::quantize(&input, bits.quantization(block_size, float_activations))?;
        let mut files = Outputs::new(file.original.data_files.iter().chain([&input]));
        [output.clone(), output.with_added_extension("data")].iter().try_for_each(|path| files.claim(path))?;

        let weights = &file.original.weights;
        let rest = weights.iter().map(|weight| weight.info.bytes()).sum::<usize>() - file.bytes_before;
        let [before, after, rest] = [file.bytes_before, file.bytes_after, rest].map(|bytes| bytes as f64 / 1e6);
        let widths = Vec::from_iter(file.matrices.iter().map(|(bits, count)| format!("{count} to {bits} bits")));
        let (all, widths) = (weights.len(), widths.join(" and "));
        file.save(&output)?;
        print(&format!(
            "{}: of {all} weights, quantised {widths} in blocks of {block_size}, from {before:.1} MB to {after:.1} MB; \
            the others take {rest:.1} MB",
            output.display()
        ))
    }
}
