//! A GAN that learns to draw points on a circle. Its two optimisers train one set of weights.

use popart::{SharedWeights, prelude::*};

graph! {
    fn mlp(x: f32[n, _], outputs: usize) -> f32[n, outputs] {
        nn::linear(leaky_relu(nn::linear(leaky_relu(nn::linear(x, 64) as "0"), 64) as "2"), outputs) as "4"
    }

    fn loss(for_generator: bool) -> (f32[], f32[]) {
        let angles = ops::random_uniform([128, 1]) * std::f32::consts::TAU;
        let fake = mlp(ops::random_normal([128, 8]), 2) as "generator";
        let real_score = mlp(concat([cos(angles), sin(angles)], axis = 1), 1) as "critic";
        #[shared] let fake_score = mlp(fake, 1) as "critic";
        let loss = if for_generator { softplus(-fake_score) } else { softplus(-real_score) + softplus(fake_score) };
        (mean(loss), mean(abs(ops::norm(fake, axis = 1) - 1.0)).named("error"))
    }
}

fn main() -> popart::Result<()> {
    let (weights, adam) = (SharedWeights::new(), Adam::new(1e-3).beta1(0.5));
    let session = |model, adam| TrainingSession::builder(model, adam, &Device::cpu()).share_weights(&weights).build();
    let mut critic = session(loss::model(false), adam.freeze("generator.*"))?;
    let mut generator = session(loss::model(true), adam.freeze("critic.*"))?;
    for _ in 0..3000 {
        critic.step(())?;
        generator.step(())?;
    }
    let error: f32 = generator.metric("error")?;
    println!("the mean distance from the circle is {error:.3}");
    assert!(error < 0.25, "it should learn");
    Ok(())
}
