//! Options that should change no result, in random combinations.

use fastrand::Rng;
use popart::{Chip, Configured, IpuModel, LossScaling, Patterns, Recomputation};

use super::*;

const WORDS: usize = 40;
const WIDTH: usize = 16;
const LENGTH: usize = 5;
/// The rows of one update, however they are divided.
const ROWS: usize = 12;

graph! {
    fn project(x: f32[..lead, inputs], outputs: usize) -> f32[..lead, outputs] {
        var w: f32[inputs, outputs] = init::lecun_normal();
        var b: f32[outputs] = init::normal(0.0, 0.1);
        x @ w + b
    }

    fn heads(x: f32[batch, n, WIDTH], count: usize) -> f32[batch, count, n, 4] {
        swapaxes(reshape(project(x, 4 * count), [batch, n, count, 4]), 1, 2)
    }

    fn block(x: f32[batch, n, WIDTH]) -> f32[batch, n, WIDTH] {
        var gain: f32[WIDTH] = init::ones();
        let normed = rms_norm(x, gain);
        let (query, key, value) = (heads(normed, 4) as "q", heads(normed, 2) as "k", heads(normed, 2) as "v");
        let mixed = attention(ops::rotary(query, None), ops::rotary(key, None), value, causal = true);
        let x = x + (project(reshape(swapaxes(mixed, 1, 2), [batch, n, WIDTH]), WIDTH) as "out");
        x + (project(gelu(project(x, 2 * WIDTH) as "up"), WIDTH) as "down")
    }

    /// Its table is tied to its scores.
    fn language(tokens: i32[batch, n], labels: i32[batch, n], ipus: usize) -> f32[] {
        #[ipu(0)]
        var words: f32[WORDS, WIDTH] = init::normal(0.0, 0.3);
        let mut x = embedding(words, tokens);
        for i in 0..3 {
            #[ipu(i * ipus / 3)]
            {
                x = #[recompute] { block(x) as "{i}" };
            }
        }
        cross_entropy(x @ transpose(words), labels)
    }
}

fn tokens(seed: u64) -> [Array2<i32>; 2] {
    let mut random = Rng::with_seed(seed);
    [(); 2].map(|()| Array2::from_shape_simple_fn((ROWS, LENGTH), || random.i32(0..WORDS as i32)))
}

/// A large `eps` keeps rounding from deciding the steps of weights that have next to no gradient.
fn any_optimizer(random: &mut Rng) -> Configured {
    let optimizer = match random.u8(..4) {
        0 => Sgd::new(0.1).configured(),
        1 => Sgd::new(0.05).momentum(0.9).with("*.w", "weight_decay", 0.1),
        2 => AdamW::new(0.01).eps(1e-2).schedule(Schedule::cosine(4, 0.1).warm_up(1)),
        _ => Lamb::new(0.02).eps(1e-2).freeze("1.*"),
    };
    if random.bool() { optimizer.clip_norm(0.5) } else { optimizer }
}

/// A session with random options, and what they are.
fn any_session(random: &mut Rng, optimizer: Configured) -> Result<(TrainingSession, String)> {
    let (mut options, ipus) = (SessionOptions::default(), random.usize(1..=3));
    let is_ipu = random.bool();
    let model = IpuModel::new(Chip::Gc200).with_tiles(random.usize(40..100)).with_ipus(ipus);
    let device = if is_ipu { Device::ipu(model) } else { Device::cpu().with_threads(random.usize(1..=3)) };
    options.replicas = Replicas::new(random.usize(1..=2));
    options.training.accumulation_factor = random.usize(1..=3);
    options.enable_pipelining = ipus > 1 && options.training.accumulation_factor > 1 && random.bool();
    options.enable_outlining = random.bool();
    options.num_io_tiles = 32 * random.usize(..2);
    options.training.recomputation =
        [Recomputation::Off, Recomputation::Marked, Recomputation::Automatic][random.usize(..3)];
    options.training.loss_scaling = [LossScaling::Off, LossScaling::Fixed(8.), LossScaling::DYNAMIC][random.usize(..3)];
    options.training.bucket_bytes = random.usize(..4000);
    options.training.shard_optimizer_state = random.bool();
    options.training.remote_optimizer_state = random.bool();
    let about = format!("{optimizer:?} on {device:?} with {ipus} IPUs and {options:?}");
    Ok((TrainingSession::builder(language::model(ipus), optimizer, &device).options(options).build()?, about))
}

fn update(training: &mut TrainingSession, batch: [Array2<i32>; 2]) -> Result<()> {
    let options = training.options();
    let mut shape = vec![options.training.accumulation_factor, options.replicas.count()];
    shape.retain(|&length| length > 1);
    shape.extend([ROWS / shape.iter().product::<usize>(), LENGTH]);
    let [tokens, labels] = batch.map(|it| it.into_shape_with_order(&shape[..]).unwrap());
    training.run(StepIo::new().input("tokens", &tokens).input("labels", &labels)).map(drop)
}

#[test]
fn any_options_follow_one_plain_batch() -> Result<()> {
    for seed in 0..6 {
        let mut random = Rng::with_seed(seed);
        let optimizer = any_optimizer(&mut random).moving_average(0.5);
        let mut plain =
            session(language::model(1), optimizer.clone(), &Device::cpu(), |it| it.patterns = Patterns::none())?;
        let (mut training, about) = any_session(&mut random, optimizer)?;
        println!("{seed}: {about}");
        for step in 0..3 {
            assert_near(&[training.evaluate(tokens(9))?], &[plain.evaluate(tokens(9))?], 1e-4);
            plain.step(tokens(step))?;
            update(&mut training, tokens(step))?;
        }
        assert_weights_near(&training.read_weights()?, &plain.read_weights()?, 1e-4);
        assert_weights_near(&training.averaged_weights()?, &plain.averaged_weights()?, 1e-4);
        assert_near(&[training.evaluate_averaged(tokens(9))?], &[plain.evaluate_averaged(tokens(9))?], 1e-4);
        assert_near(&[training.evaluate(tokens(9))?], &[plain.evaluate(tokens(9))?], 1e-4);
    }
    Ok(())
}
