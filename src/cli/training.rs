//! The flags of `popart profile` for training, and a loss for the files that have none.

use std::sync::{Arc, OnceLock};

use clap::{Args, ValueEnum};
use popart_core::trace::with_origin;
use popart_core::types::{Origin, Source};

use super::ipu::count;
use crate::ops::{abs, mean};
use crate::{
    Adadelta, Adagrad, Adam, AdamW, Adamax, Configured, DataType, Error, Lamb, Model, Optimizer, Recomputation, Result,
    RmsProp, Sgd, Tensor, TrainingOptions, fail,
};

/// It changes neither time nor memory, and is small so that measured steps stay finite.
const LEARNING_RATE: f64 = 1e-6;

#[derive(Args)]
#[command(next_help_heading = "Training")]
pub struct Training {
    /// Profile a training step. The loss is the first output if that is a scalar, and otherwise a stand-in
    #[arg(long)]
    pub train: bool,
    /// The optimiser; momentum is SGD with momentum [default: adam]
    #[arg(long, alias = "optimiser", value_enum, ignore_case = true, requires = "train")]
    optimizer: Option<Rule>,
    /// How many micro-batches' gradients make one update [default: 1]
    #[arg(long, aliases = ["accumulation", "accumulation-factor"], value_name = "N", value_parser = count(), requires = "train")]
    pub accumulate: Option<usize>,
    /// The type in which they are summed [default: f32]
    #[arg(long, value_enum, requires = "train")]
    accumulation_type: Option<Sum>,
    /// Compute activations again in the backward pass, to save memory
    #[arg(long, alias = "recomputation", requires = "train")]
    recompute: bool,
    /// Keep the optimiser's state off the chip
    #[arg(long, alias = "remote-optimiser-state", requires = "train")]
    pub remote_optimizer_state: bool,
}

#[derive(Clone, Copy, ValueEnum)]
#[value(rename_all = "lower")]
enum Rule {
    Sgd,
    Momentum,
    Adam,
    AdamW,
    Lamb,
    RmsProp,
    Adagrad,
    Adadelta,
    Adamax,
}

#[derive(Clone, Copy, ValueEnum)]
enum Sum {
    #[value(alias = "half")]
    F16,
    #[value(alias = "float")]
    F32,
}

impl Training {
    pub fn options(&self) -> TrainingOptions {
        let mut options = TrainingOptions::default();
        options.accumulation_factor = self.accumulate.unwrap_or(1);
        options.accumulation_type = self.accumulation_type.map(|sum| match sum {
            Sum::F16 => DataType::F16,
            Sum::F32 => DataType::F32,
        });
        options.remote_optimizer_state = self.remote_optimizer_state;
        if self.recompute {
            options.recomputation = Recomputation::Automatic;
        }
        options
    }

    /// Refuses what would have no effect with the options in the end.
    pub fn check(&self, options: &TrainingOptions) -> Result<()> {
        if self.accumulation_type.is_some() && options.accumulation_factor == 1 {
            return Err(Error::new("--accumulation-type needs gradients to sum: give --accumulate N or --pipeline"));
        }
        Ok(())
    }

    pub fn optimizer(&self) -> Configured {
        match self.optimizer.unwrap_or(Rule::Adam) {
            Rule::Sgd => Sgd::new(LEARNING_RATE).configured(),
            Rule::Momentum => Sgd::new(LEARNING_RATE).momentum(0.9).configured(),
            Rule::Adam => Adam::new(LEARNING_RATE).configured(),
            Rule::AdamW => AdamW::new(LEARNING_RATE).configured(),
            Rule::Lamb => Lamb::new(LEARNING_RATE).configured(),
            Rule::RmsProp => RmsProp::new(LEARNING_RATE).configured(),
            Rule::Adagrad => Adagrad::new(LEARNING_RATE).configured(),
            Rule::Adadelta => Adadelta::new(LEARNING_RATE).configured(),
            Rule::Adamax => Adamax::new(LEARNING_RATE).configured(),
        }
    }

    /// The optimiser's name, as its flag has it.
    pub fn optimizer_name(&self) -> String {
        self.optimizer.unwrap_or(Rule::Adam).to_possible_value().map(|it| it.get_name().into()).unwrap_or_default()
    }
}

/// A file's model, whose first output is a loss. Only tracing shows whether it needs a stand-in, which `note` then describes.
pub fn with_loss(file: Model, note: Arc<OnceLock<String>>) -> Model {
    let (name, specs) = (file.name().to_owned(), file.inputs().to_vec());
    Model::new(&name, specs, vec!["loss".into()], move |inputs| {
        let given = file.inputs().iter().zip(inputs).filter_map(|(spec, input)| Some((spec.name.as_str(), input?)));
        let outputs = file.call(&Vec::from_iter(given));
        let is_float = |output: &&Tensor| output.data_type().is_float();
        let origin = Origin::new("loss", Source::Text("the stand-in loss".into()));
        vec![with_origin(origin, || match outputs.iter().enumerate().find(|(_, output)| is_float(output)) {
            Some((0, &loss)) if loss.info().shape().is_empty() => loss,
            Some((_, &output)) => {
                note.get_or_init(|| {
                    let what = format!("the mean magnitude of its first float output, {}", output.info());
                    format!("The file gives no scalar loss, so a stand-in loss is trained: {what}.")
                });
                // Unlike a square this can't overflow in f16, and unlike a plain mean its gradient isn't a constant.
                mean(abs(output))
            }
            None => fail(Error::new("--train needs an output of floats to make a loss of, and the file has none")),
        })]
    })
}
