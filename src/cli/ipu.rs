//! The flags of `popart profile` that describe the simulated chips, and how a model is spread over them.

use clap::Args;
use clap::builder::{PossibleValuesParser, RangedU64ValueParser, TypedValueParser};

use crate::{Chip, DataFlow, Error, IpuModel, Result, SessionOptions};

/// How many micro-batches a pipeline has for each chip by default. Fewer would be mostly bubbles.
const MICRO_BATCHES_PER_IPU: usize = 4;
/// How many batches a run has by default with IO tiles, which work a batch ahead.
const BATCHES_WITH_IO_TILES: usize = 16;

#[derive(Args)]
#[command(next_help_heading = "The IPU model")]
pub struct Ipu {
    /// The chip to simulate [default: gc200]
    #[arg(long)]
    #[arg(value_parser = PossibleValuesParser::new(["gc2", "gc200", "bow", "c600"]).try_map(|name| name.parse::<Chip>()))]
    target: Option<Chip>,
    /// How many chips. A file that places no nodes is spread over them as by --auto-fit [default: those that the file uses]
    #[arg(long, value_name = "N", value_parser = count())]
    ipus: Option<usize>,
    /// Have each chip work on another micro-batch. Without --ipus or a placement it takes two chips [default: 4 for each chip]
    #[arg(long, value_name = "MICRO_BATCHES", value_parser = count())]
    pipeline: Option<Option<usize>>,
    /// Search for the fastest program that fits: placement, recomputation, memory proportions and remote memory
    #[arg(long, visible_alias = "fit")]
    auto_fit: bool,
    /// How many tiles of each chip carry transfers while the others compute: 0, or an even number from 32 up
    #[arg(long, value_name = "N")]
    io_tiles: Option<usize>,
    /// How many batches the run has, or with --train how many updates [default: 1, or 16 with IO tiles and no pipeline]
    #[arg(long, value_name = "N", value_parser = count())]
    batches: Option<usize>,
    /// The type in which matrix products and convolutions of f16 add up [default: float]
    #[arg(long, value_parser = ["float", "half"])]
    partials: Option<String>,
    /// The share of a tile that their temporaries should stay within [default: 0.6]
    #[arg(long, value_name = "0..1", value_parser = proportion)]
    memory_proportion: Option<f64>,
}

pub fn count() -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..=u32::MAX.into())
}

fn proportion(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|it| (0.0..=1.0).contains(it)).ok_or("expected a number from 0 to 1")
}

impl Ipu {
    /// Refuses these flags, for another device.
    pub fn check_unused(&self) -> Result<()> {
        let flags = [
            ("--target", self.target.is_some()),
            ("--ipus", self.ipus.is_some()),
            ("--pipeline", self.pipeline.is_some()),
            ("--auto-fit", self.auto_fit),
            ("--io-tiles", self.io_tiles.is_some()),
            ("--batches", self.batches.is_some()),
            ("--partials", self.partials.is_some()),
            ("--memory-proportion", self.memory_proportion.is_some()),
        ];
        match flags.into_iter().find(|&(_, is_given)| is_given) {
            Some((flag, _)) => Err(Error::new(format!("{flag} is for --device ipu-model"))),
            None => Ok(()),
        }
    }

    /// Sets the options for a file whose nodes are `placed` on so many chips, and adds `notes` on what the flags imply.
    /// With training, `accumulation` is what its flag says.
    pub fn configure(
        &self,
        placed: usize,
        accumulation: Option<Option<usize>>,
        options: &mut SessionOptions,
        notes: &mut Vec<String>,
    ) -> Result<(IpuModel, DataFlow)> {
        let ipus = self.ipus.unwrap_or(if self.pipeline.is_some() { placed.max(2) } else { placed });
        if ipus < placed {
            return Err(Error::new(format!("--ipus is {ipus}, but the file places its nodes on {placed} chips")));
        }
        options.auto_fit = self.auto_fit || (placed == 1 && ipus > 1);
        if options.auto_fit && !self.auto_fit {
            notes.push(format!("The file has no placement of its own, so --auto-fit is implied, over {ipus} IPUs."));
        } else if !options.auto_fit && ipus > placed {
            notes.push(format!("The file places its nodes on {placed} IPUs, so the others are idle."));
        }
        options.num_io_tiles = self.io_tiles.unwrap_or(0);
        options.matmul_options.extend(self.partials.clone().map(|it| ("partialsType".into(), it)));
        let proportion = self.memory_proportion.map(|it| ("availableMemoryProportion".into(), it.to_string()));
        options.matmul_options.extend(proportion);
        options.convolution_options.clone_from(&options.matmul_options);
        options.engine_options.insert("debug.allowOutOfMemory".into(), "true".into());

        options.enable_pipelining = self.pipeline.is_some();
        let works_ahead = options.num_io_tiles > 0 && !options.enable_pipelining;
        let mut batches = self.batches.unwrap_or(if works_ahead { BATCHES_WITH_IO_TILES } else { 1 });
        match (options.enable_pipelining, accumulation) {
            (true, Some(given)) => {
                options.training.accumulation_factor = self.micro_batches(ipus, "--accumulate", given)?
            }
            (true, None) => batches = self.micro_batches(ipus, "--batches", self.batches)?,
            (false, _) if works_ahead && self.batches.is_none() => {
                notes.push(format!(
                    "IO tiles work a batch ahead, so the run has {batches} batches. --batches sets that."
                ));
            }
            _ => {}
        }
        Ok((IpuModel::new(self.target.unwrap_or_default()).with_ipus(ipus), DataFlow::new(batches)))
    }

    /// How many micro-batches the pipeline has, which another flag may have said too.
    fn micro_batches(&self, ipus: usize, flag: &str, given: Option<usize>) -> Result<usize> {
        let own = self.pipeline.flatten();
        let count = own.or(given).unwrap_or(MICRO_BATCHES_PER_IPU * ipus);
        Err(Error::new(match given {
            _ if ipus < 2 => "--pipeline needs at least two chips, but --ipus is 1".into(),
            Some(given) if given != count => {
                format!("--pipeline {count} and {flag} {given} both give the number of micro-batches; leave one out")
            }
            _ if count < 2 => "--pipeline needs at least two micro-batches".into(),
            _ => return Ok(count),
        }))
    }
}
