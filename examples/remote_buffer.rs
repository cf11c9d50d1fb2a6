//! Runs a stack of layers whose weights don't fit a small chip, by streaming them through one subgraph.

use popart::ops::{remote_load, remote_variable};
use popart::prelude::*;
use popart::{Chip, IpuModel, RemoteBuffer};

const LAYERS: usize = 48;
const WIDTH: usize = 256;

graph! {
    fn layer(x: f32[batch, WIDTH], w: f32[WIDTH, WIDTH]) -> f32[batch, WIDTH] {
        tanh(x @ w)
    }

    /// Keeps every layer's weights on the device.
    fn resident(mut x: f32[batch, WIDTH]) -> f32[batch, WIDTH] {
        for index in 0..LAYERS {
            x = with_own_weights(x) as "{index}";
        }
        x
    }

    fn with_own_weights(x: f32[batch, WIDTH]) -> f32[batch, WIDTH] {
        var w: f32[WIDTH, WIDTH] = init::lecun_normal();
        layer(x, w)
    }

    /// Keeps them in a remote buffer, and has room for one layer's at a time.
    fn streamed(x: f32[batch, WIDTH], weights: &RemoteBuffer) -> f32[batch, WIDTH] {
        for index in 0..LAYERS {
            remote_variable(&format!("{index}.w"), weights, index, init::zeros());
        }
        let next = |(index, x): (Tensor, Tensor)| (index + 1, layer(x, remote_load(weights, index)));
        repeat(LAYERS, (Tensor::from(0), x), next).1
    }
}

fn main() -> popart::Result<()> {
    let x = Array2::from_shape_fn((4, WIDTH), |(row, column)| ((row * WIDTH + column) as f32).cos());
    let mut cpu = InferenceSession::new(resident::model(), &Device::cpu())?;
    let expected: Array2<f32> = cpu.call(&x)?;

    let small_chip = Device::ipu(IpuModel::new(Chip::Gc200).with_tiles(8));
    let too_large = InferenceSession::new(resident::model(), &small_chip)?.call::<Array2<f32>>(&x).unwrap_err();
    assert_eq!(too_large.kind(), popart::ErrorKind::OutOfMemory);
    println!("resident: {}", too_large.message().lines().next().unwrap_or_default());

    let weights = RemoteBuffer::new("weights", TensorInfo::new(DataType::F32, [WIDTH, WIDTH]), LAYERS)?;
    let mut ipu = InferenceSession::new(streamed::model(&weights), &small_chip)?;
    ipu.write_weights(&cpu.read_weights()?)?;
    let found: Array2<f32> = ipu.call(&x)?;
    let error = (&found - &expected).fold(0f32, |worst, difference| worst.max(difference.abs()));
    assert!(error < 1e-4, "the IPU model differs from the CPU by {error}");

    let profile = ipu.profile()?;
    println!("streamed: the fullest tile holds {} bytes", profile.memory.max_tile_bytes);
    println!("about {} cycles, {} of them remote transfers", profile.cycles.total, profile.cycles.remote);
    println!("largest difference from the CPU: {error:e}");
    Ok(())
}
