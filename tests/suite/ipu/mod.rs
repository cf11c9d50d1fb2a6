//! The IPU model: its values, its figures and its reports.

mod accuracy;
mod costs;
mod eight_bit;
mod fitting;
mod lowering;
mod marks;
mod outlining;
mod pipelines;
mod reports;
mod values;

use popart::{
    Builder, Chip, DataType, Device, InferenceSession, IpuModel, Model, Profile, SessionOptions, Tensor, TensorInfo,
};

fn chip(tiles: usize) -> Device {
    Device::ipu(IpuModel::new(Chip::Gc200).with_tiles(tiles))
}

/// A model whose inputs are called `x0`, `x1` and so on.
fn model(data_type: DataType, shapes: &[&[usize]], body: impl FnOnce(&[Tensor]) -> Vec<Tensor>) -> Model {
    let mut builder = Builder::new();
    let input = |(index, shape)| builder.input(&format!("x{index}"), TensorInfo::new(data_type, shape));
    let inputs: Vec<_> = shapes.iter().enumerate().map(input).collect();
    for (index, output) in body(&inputs).into_iter().enumerate() {
        builder.output(&format!("y{index}"), output);
    }
    builder.finish().unwrap()
}

fn session(model: &Model, device: &Device, options: SessionOptions) -> InferenceSession {
    InferenceSession::builder(model.clone(), device).options(options).build().unwrap()
}

fn profile(model: &Model, device: &Device, options: SessionOptions) -> Profile {
    session(model, device, options).profile().unwrap()
}

/// The same options for matrix products and convolutions.
fn product_options(pairs: &[(&str, &str)]) -> SessionOptions {
    let mut options = SessionOptions::default();
    options.matmul_options.extend(pairs.iter().map(|&(key, value)| (key.into(), value.into())));
    options.convolution_options = options.matmul_options.clone();
    options
}

fn engine_options(pairs: &[(&str, &str)]) -> SessionOptions {
    let mut options = SessionOptions::default();
    options.engine_options.extend(pairs.iter().map(|&(key, value)| (key.into(), value.into())));
    options
}
