//! RMS norm as a forward and a backward vertex, which `spread` gives one row each. It trains on both devices.

mod op;

use op::rms;
use popart::prelude::*;

graph! {
    fn loss(x: f32[batch, 8], target: f32[batch, 8]) -> f32[] {
        var w: f32[8, 8] = init::he_normal();
        var gain: f32[8] = init::ones();
        mse_loss(rms(x @ w, gain), target)
    }
}

fn main() -> popart::Result<()> {
    popart::OpCheck::new(op::Rms).run_generated()?;

    // Each row of these has a root mean square of 1, so the model can fit them exactly.
    let x = Array2::from_shape_fn((64, 8), |(row, column)| if row >> (column % 6) & 1 == 0 { 1f32 } else { -1.0 });
    let target = &x * 2.0;
    for (name, device) in [("the CPU", Device::cpu()), ("the IPU model", Device::ipu_model())] {
        let mut session = TrainingSession::new(loss::model(), Adam::new(0.05), &device)?;
        let losses = (0..150).map(|_| session.step((&x, &target))).collect::<popart::Result<Vec<f32>>>()?;
        assert!(losses[149] < 0.01, "the loss stays at {}", losses[149]);
        println!("on {name}, the loss falls from {:.3} to {:.1e}", losses[0], losses[149]);
    }
    Ok(())
}
