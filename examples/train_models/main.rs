//! popart's half of `scripts/compare_training.py`.
//!
//! It trains one network on `FOLDER/batches.safetensors` with each optimiser in turn, and prints a line of losses for
//! each. It leaves the first weights and each last checkpoint in the folder, for PyTorch to start from and compare with.

mod models;

use std::path::Path;

use popart::prelude::*;
use popart::{Configured, Error, Model, Recomputation, Result, WeightFile};

fn model(name: &str, recomputation: Recomputation) -> Result<Model> {
    let marked = recomputation == Recomputation::Marked;
    Ok(match name {
        "mlp" => models::mlp::model(),
        "convnet" => models::convnet::model(),
        "transformer" => models::transformer::model(2, 32, marked),
        "large-transformer" => models::transformer::model(4, 256, marked),
        _ => return Err(Error::new(format!("there is no model '{name}'"))),
    })
}

fn optimizer(name: &str) -> Result<Configured> {
    Ok(match name {
        "sgd" => Sgd::new(0.02).momentum(0.9).nesterov(true).weight_decay(1e-3).configured(),
        "adam" => Adam::new(1e-3).configured(),
        "adamw" => AdamW::new(1e-3).clip_norm(1).schedule(Schedule::cosine(50, 0.0)),
        "adamax" => Adamax::new(2e-3).configured(),
        "lamb" => Lamb::new(5e-3).configured(),
        "rmsprop" => RmsProp::new(2e-4).configured(),
        "adagrad" => Adagrad::new(5e-3).configured(),
        "adadelta" => Adadelta::new(0.5).configured(),
        _ => return Err(Error::new(format!("there is no optimiser '{name}'"))),
    })
}

fn recomputation(name: &str) -> Result<Recomputation> {
    Ok(match name {
        "off" => Recomputation::Off,
        "marked" => Recomputation::Marked,
        "automatic" => Recomputation::Automatic,
        _ => return Err(Error::new(format!("there is no recomputation '{name}'"))),
    })
}

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [folder, network, recomputed, optimizers @ ..] = &arguments[..] else {
        return Err(Error::new("usage: train_models FOLDER MODEL off|marked|automatic OPTIMISER..."));
    };
    let (folder, mut options) = (Path::new(folder), SessionOptions::default());
    options.training.recomputation = recomputation(recomputed)?;
    let model = model(network, options.training.recomputation)?;
    let batches = WeightFile::new(folder.join("batches.safetensors")).read()?;
    for name in optimizers {
        let builder = TrainingSession::builder(model.clone(), optimizer(name)?, &Device::cpu());
        let mut training = builder.options(options.clone()).build()?;
        training.save_weights(folder.join("first.safetensors"))?;
        let step = |i| training.step((batches.get(&format!("x{i}"))?, batches.get(&format!("labels{i}"))?));
        println!("{:?}", (0..batches.len() / 2).map(step).collect::<Result<Vec<_>>>()?);
        training.save_checkpoint(folder.join(format!("{name}.safetensors")))?;
    }
    Ok(())
}
