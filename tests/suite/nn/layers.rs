//! What layers do beyond PyTorch's results: caches, dropout, programs, errors, and their work with other features.

use popart::ndarray::{Axis, concatenate, s};
use popart::prelude::*;
use popart::{Model, Quantization, Result, TensorData, onnx};

use crate::common::{assert_fails, devices};

graph! {
    fn four_lines(ids: i32[2, 9, 9], rows: usize, width: usize, filters: usize) -> (f32[2, 9, 9, 128], f32[2, filters, 4, 3]) {
        let x = nn::embedding(ids, rows, width) as "table";
        let x = nn::layer_norm(x) as "norm";
        let y = nn::linear(x, 128, bias = false) as "head";
        let scores = y;
        let y = nn::batch_norm(nn::conv2d(x, filters, [3, 3], stride = [2, 2]) as "conv") as "bn";
        (scores, y)
    }

    fn decoder(x: f32[batch, n, 8], memory: f32[batch, _, 8], padding: Option<bool[batch, n]>, cache: Option<usize>) -> Tensor {
        nn::transformer_decoder_layer(
            x, memory, 2, dim_feedforward = 16, batch_first = true, causal = true, cache = cache, tgt_key_padding_mask = padding,
        )
    }

    fn layered(x: f32[4, 16, 64]) -> f32[4, 16, 48] {
        relu(nn::linear(relu(nn::linear(x, 96) as "0"), 48) as "1")
    }

    fn dense(x: f32[..lead, inputs], width: usize) -> f32[..lead, width] {
        var weight: f32[inputs, width] = init::zeros();
        var bias: f32[width] = init::zeros();
        x @ weight + bias
    }

    fn by_hand(x: f32[4, 16, 64]) -> f32[4, 16, 48] {
        relu(dense(relu(dense(x, 96) as "0"), 48) as "1")
    }

    fn loss(x: f32[4, 16, 64], model: &Model) -> f32[] {
        mean(square(model(x = x)[0]))
    }

    fn everything(x: f32[batch, 4, 6]) -> f32[batch, 4, 8] {
        let x = nn::batch_norm(nn::conv1d(x, 4, [3], padding = [1]) as "conv") as "norm";
        let (x, _, _) = nn::lstm(x, 4, bidirectional = true, batch_first = true) as "lstm";
        nn::transformer_encoder_layer(x, 2, dim_feedforward = 512, batch_first = true) as "encoder"
    }

    fn everything_loss(x: f32[batch, 4, 6]) -> f32[] {
        mean(everything(x) * (arange(8) as f32))
    }

    /// Whether training differs from evaluation, for each place that drops.
    fn dropping(x: f32[5, 2, 4], kind: usize) -> f32[] {
        sum(square(match kind {
            0 => nn::multihead_attention(x, 2, dropout = 0.5),
            1 => nn::transformer_encoder_layer(x, 2, dim_feedforward = 8, norm_first = true),
            2 => nn::gru(x, 4, num_layers = 2, dropout = 0.5).0,
            _ => nn::gru(x, 4, dropout = 0.5).0,
        }))
    }

    fn mistake(x: f32[2, 4, 6], number: usize, bad: usize) -> Tensor {
        match number {
            0 => nn::conv1d(x, 4, [bad * 4], stride = [2]),
            1 => nn::conv1d(x, 6, [3], groups = bad),
            2 => nn::conv1d(x, 6, [3], padding_mode = "mirror"),
            3 => nn::conv_transpose1d(x, 6, [1], padding = [bad * 4]),
            4 => nn::layer_norm(x, axis = bad as i64),
            5 => nn::multihead_attention(x, bad + 1),
            6 => nn::multihead_attention(x, 2, cache = 8),
            7 => nn::multihead_attention(x, 2, value = x),
            8 => nn::multihead_attention(x, 2, key_padding_mask = x[.., .., 0] > 0.0),
            9 => nn::multihead_attention(x, 2, attn_mask = x[.., ..2, 0] as i32),
            10 => nn::multihead_attention(x, 2, key = x[.., ..1]),
            11 => nn::multihead_attention(x, 2, causal = true, cache = 1),
            12 => nn::lstm(x, 6, h = x).0,
            13 => nn::rnn(x, 6, nonlinearity = "gelu").0,
            14 => nn::gru(x, 6, num_layers = 0).0,
            15 => nn::embedding(x as i64, 3, 2, padding_idx = bad),
            _ => nn::linear(nn::linear(x, 2), 2),
        }
    }

    fn half_table(ids: u8[2]) -> f16[2, 3] {
        nn::embedding(ids, 4, 3, dtype = DataType::F16, padding_idx = 2)
    }
}

fn noise(shape: (usize, usize, usize)) -> Array3<f32> {
    let mut random = fastrand::Rng::with_seed(shape.1 as u64);
    Array3::from_shape_simple_fn(shape, || random.f32() * 2.0 - 1.0)
}

#[track_caller]
fn assert_close(found: &Array3<f32>, expected: &Array3<f32>, tolerance: f32) {
    assert!((found - expected).iter().all(|error| error.abs() < tolerance), "{found} isn't {expected}");
}

#[test]
fn weights_have_the_names_of_their_layers() -> Result<()> {
    let weights = InferenceSession::new(four_lines::model(10, 7, 5), &Device::cpu())?.read_weights()?;
    let expected = "bn.bias[5] bn.num_batches_tracked[] bn.running_mean[5] bn.running_var[5] bn.weight[5] conv.bias[5] \
        conv.weight[5, 9, 3, 3] head.weight[128, 7] norm.bias[7] norm.weight[7] table.weight[10, 7]";
    assert_eq!(
        Vec::from_iter(weights.iter().map(|(name, data)| format!("{name}{:?}", data.shape()))).join(" "),
        expected
    );
    Ok(())
}

#[test]
fn a_table_has_its_type_and_a_row_of_zeros() -> Result<()> {
    let rows: Array2<f16> = InferenceSession::new(half_table::model(), &Device::cpu())?.call(array![2_u8, 3])?;
    assert_eq!(rows.mapv(|number| number == f16::ZERO), array![[true; 3], [false; 3]]);
    Ok(())
}

#[test]
fn a_cache_gives_what_the_whole_sequence_does() -> Result<()> {
    let (x, memory) = (noise((2, 6, 8)), noise((2, 3, 8)));
    // The second prompt is shorter, and padded on the left.
    let padding = Array2::from_shape_fn((2, 6), |(row, at)| row == 1 && at < 2);
    for device in devices() {
        let whole: Array3<f32> = InferenceSession::new(decoder::model(None), &device)?.call((&x, &memory, &padding))?;
        let mut session = InferenceSession::new(decoder::model(Some(6)), &device)?;
        for _ in 0..2 {
            let mut parts: Vec<Array3<f32>> =
                vec![session.call((x.slice(s![.., ..4, ..]), &memory, padding.slice(s![.., ..4])))?];
            for at in 4..6 {
                parts.push(session.call((x.slice(s![.., at..=at, ..]), &memory))?);
            }
            assert_close(
                &concatenate(Axis(1), &Vec::from_iter(parts.iter().map(|it| it.view()))).unwrap(),
                &whole,
                1e-5,
            );
            assert!(session.call::<Array3<f32>>((x.slice(s![.., ..1, ..]), &memory)).is_err(), "the cache is full");
            session.reset_state()?;
        }
    }
    Ok(())
}

#[test]
fn dropout_is_for_training_and_between_layers() -> Result<()> {
    for (kind, drops) in [true, true, true, false].into_iter().enumerate() {
        let mut training = TrainingSession::new(dropping::model(kind), Sgd::new(0.0), &Device::cpu())?;
        let x = noise((5, 2, 4));
        assert_eq!((training.evaluate(&x)? - training.step(&x)?).abs() > 1e-4, drops, "{kind}");
    }
    Ok(())
}

/// What each task does, without its operands, in no order.
fn tasks(program: &str) -> Vec<String> {
    let words = |line: &str| {
        Vec::from_iter(line.split(|c: char| !c.is_alphabetic()).filter(|word| word.starts_with(char::is_uppercase)))
            .join(" ")
    };
    let mut tasks = Vec::from_iter(program.lines().map(words));
    tasks.sort();
    tasks
}

#[test]
fn a_linear_layer_costs_what_a_plain_product_does() -> Result<()> {
    let x = Array3::<f32>::ones((4, 16, 64));
    let programs = |model: Model| -> Result<_> {
        let mut training = TrainingSession::new(loss::model(&model), Adam::new(0.1), &Device::cpu())?;
        let mut session = InferenceSession::new(model, &Device::cpu())?;
        session.call::<TensorData>(&x)?;
        training.step(&x)?;
        Ok([session.program()?, training.program()?])
    };
    let (found, expected) = (programs(layered::model())?, programs(by_hand::model())?);
    assert_eq!(
        found[0].lines().filter(|line| line.trim().starts_with("once") && line.contains("PackMatrix")).count(),
        2
    );
    assert_eq!(found[0].matches("Clamp(MatMul<packed>").count(), 2, "{}", found[0]);
    for (found, expected) in found.iter().zip(&expected) {
        assert_eq!(tasks(found), tasks(expected), "{found}\n{expected}");
    }
    Ok(())
}

#[test]
fn layers_export_and_quantise() -> Result<()> {
    let (x, folder) = (noise((3, 4, 6)), tempfile::tempdir().unwrap());
    let mut session = InferenceSession::new(everything::model(), &Device::cpu())?;
    let expected: Array3<f32> = session.call(&x)?;
    session.export_onnx(folder.path().join("m.onnx"), &[TensorInfo::new(DataType::F32, [3, 4, 6])])?;
    let mut loaded = InferenceSession::new(onnx::load(folder.path().join("m.onnx"))?, &Device::cpu())?;
    assert_close(&loaded.call(&x)?, &expected, 1e-5);

    let mut options = SessionOptions::default();
    options.quantization = Some(Quantization::int8());
    let mut quantised = InferenceSession::builder(everything::model(), &Device::cpu()).options(options).build()?;
    assert_close(&quantised.call(&x)?, &expected, 0.05);
    assert!(quantised.program()?.contains("encoder.linear2.weight.q8"));
    Ok(())
}

#[test]
fn batches_are_counted_under_any_options() -> Result<()> {
    let changes: [fn(&mut SessionOptions); 5] = [
        |_| {},
        |options| options.replicas = Replicas::new(2),
        |options| options.training.accumulation_factor = 2,
        |options| options.training.mixed_precision = Some(DataType::BF16),
        |options| options.training.recomputation = popart::Recomputation::Automatic,
    ];
    for change in changes {
        let (x, mut options) = (noise((4, 4, 6)), SessionOptions::default());
        change(&mut options);
        let builder = TrainingSession::builder(everything_loss::model(), Adam::new(0.01), &Device::cpu());
        let mut training = builder.options(options).build()?;
        let before = training.evaluate(&x)?;
        (0..4).try_for_each(|_| training.step(&x).map(drop))?;
        assert!(training.evaluate(&x)? < before);
        assert_eq!(training.read_weights()?["norm.num_batches_tracked"].as_slice::<i64>()?, [4]);
    }
    Ok(())
}

#[test]
fn a_mistake_is_named() {
    let causes = [
        "[12] doesn't fit f32[2, 4, 6]",
        "`groups` is 3, but must divide",
        "`padding_mode` is \"mirror\"",
        "nothing is left of f32[2, 4, 6]",
        "`axis` is 3, but `x` is f32[2, 4, 6]",
        "a width of 6 can't be shared between 4 heads",
        "`cache` is for self-attention with `causal = true`",
        "`value` needs a `key`",
        "`key_padding_mask` is bool[2, 4], but the batch is 4 and there are 2 keys",
        "a mask is i32[2, 2], but must be of bools or floats",
        "`query` has a batch of 4, and `key` of 1",
        "the cache has room for 1 positions, but is given 2",
        "a first state is f32[2, 4, 6], but must be [1, 4, 6]",
        "`nonlinearity` is \"gelu\"",
        "`num_layers` and `hidden` must be at least 1",
        "`padding_idx` is 3",
        "the name 'weight' is made twice",
    ];
    for (number, cause) in causes.into_iter().enumerate() {
        let run =
            || InferenceSession::new(mistake::model(number, 3), &Device::cpu())?.call::<TensorData>(noise((2, 4, 6)));
        let text = assert_fails(run(), &[cause, "layers.rs"]);
        assert!(!text.contains("src/nn"), "{text}");
    }
}
