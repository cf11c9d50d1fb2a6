//! Each layer beside PyTorch's, whose results `scripts/layer_references.py` has written.

use popart::prelude::*;
use popart::{Arrays, Model, TensorData, WeightFile};

use crate::common::devices;

macro_rules! cases {
    ($($name:ident($($input:ident),+) -> $result:ty { $($body:tt)* })*) => {
        mod models {
            use popart::prelude::*;

            graph! { $(pub fn $name($($input: Tensor),+) -> $result { $($body)* })* }
        }

        $(#[test]
        fn $name() {
            Case::read(stringify!($name), models::$name::model()).check();
        })*
    };
}

cases! {
    linear(x) -> Tensor { nn::linear(x, 3) }
    linear_of_vector(x) -> Tensor { nn::linear(x, 3, bias = false) }
    embedding(ids) -> Tensor { nn::embedding(ids, 5, 3, padding_idx = 1) }
    layer_norm(x) -> Tensor { nn::layer_norm(x) }
    layer_norm_of_planes(x) -> Tensor { nn::layer_norm(x, axis = 1, eps = 0.1, bias = false) }
    rms_norm(x) -> Tensor { nn::rms_norm(x) }
    group_norm(x) -> Tensor { nn::group_norm(x, 2) }
    batch_norm1d(x) -> Tensor { nn::batch_norm(x, eps = 0.1, momentum = 0.3, affine = false) }
    batch_norm2d(x) -> Tensor { nn::batch_norm(x) }
    batch_norm3d(x) -> Tensor { nn::batch_norm(x, track_running_stats = false) }
    conv1d(x) -> Tensor {
        nn::conv1d(x, 6, 3, stride = 2, padding = 2, dilation = 2, groups = 2, padding_mode = "circular")
    }
    conv2d(x) -> Tensor { nn::conv2d(x, 3, [3, 2], stride = [2, 1], padding = [1, 0]) }
    conv2d_reflected(x) -> Tensor { nn::conv2d(x, 3, [3, 3], padding = [1, 2], padding_mode = "reflect") }
    conv3d(x) -> Tensor { nn::conv3d(x, 3, 2, padding = [1, 0, 0], bias = false, padding_mode = "replicate") }
    conv_transpose1d(x) -> Tensor {
        nn::conv_transpose1d(x, 6, [3], stride = [2], padding = [1], output_padding = [1], groups = 2, dilation = [2])
    }
    conv_transpose2d(x) -> Tensor { nn::conv_transpose2d(x, 2, [4, 2], stride = [2, 2], padding = [1, 0]) }
    conv_transpose3d(x) -> Tensor { nn::conv_transpose3d(x, 3, [2, 2, 2], bias = false) }
    self_attention(x) -> Tensor { nn::multihead_attention(x, 2, causal = true) }
    cross_attention(x, memory, padding, mask) -> Tensor {
        nn::multihead_attention(x, 3, key = memory, key_padding_mask = padding, attn_mask = mask, batch_first = true)
    }
    attention_of_three_widths(query, key, value, mask) -> Tensor {
        nn::multihead_attention(query, 2, key = key, value = value, attn_mask = mask, bias = false)
    }
    encoder(x, padding) -> Tensor {
        nn::transformer_encoder_layer(x, 2, dim_feedforward = 6, dropout = 0.0, src_key_padding_mask = padding)
    }
    encoder_norm_first(x) -> Tensor {
        nn::transformer_encoder_layer(
            x, 2, dim_feedforward = 6, dropout = 0.0, causal = true,
            activation = gelu, layer_norm_eps = 0.1, batch_first = true, norm_first = true, bias = false,
        )
    }
    decoder(x, memory, padding) -> Tensor {
        nn::transformer_decoder_layer(
            x, memory, 2, dim_feedforward = 6, dropout = 0.0, causal = true, memory_key_padding_mask = padding,
        )
    }
    decoder_norm_first(x, memory, own, other, padding) -> Tensor {
        nn::transformer_decoder_layer(
            x, memory, 2, dim_feedforward = 6, dropout = 0.0, tgt_mask = own, memory_mask = other, tgt_key_padding_mask = padding,
            activation = |x| gelu(x), layer_norm_eps = 0.1, batch_first = true, norm_first = true, bias = false,
        )
    }
    rnn(x) -> (Tensor, Tensor) { nn::rnn(x, 3) }
    rnn_stacked(x, lengths) -> (Tensor, Tensor) {
        nn::rnn(x, 3, num_layers = 2, nonlinearity = "relu", bidirectional = true, lengths = lengths)
    }
    gru(x, h) -> (Tensor, Tensor) { nn::gru(x, 3, bias = false, batch_first = true, h = h) }
    gru_stacked(x, lengths, h) -> (Tensor, Tensor) {
        nn::gru(x, 3, num_layers = 2, bidirectional = true, lengths = lengths, h = h)
    }
    lstm(x) -> (Tensor, Tensor, Tensor) { nn::lstm(x, 3) }
    lstm_stacked(x, lengths, h, c) -> (Tensor, Tensor, Tensor) {
        nn::lstm(x, 3, num_layers = 2, batch_first = true, bidirectional = true, lengths = lengths, h = h, c = c)
    }
}

struct Case {
    layer: Model,
    state_dict: String,
    results: Arrays,
}

impl Case {
    fn read(name: &str, layer: Model) -> Self {
        let path = |kind| format!("{}/tests/suite/nn/references/{name}{kind}.safetensors", env!("CARGO_MANIFEST_DIR"));
        Self { layer, state_dict: path(""), results: WeightFile::new(path(".results")).read().unwrap() }
    }

    fn check(&self) {
        for device in devices() {
            self.check_results(DataType::F32, &device, 2e-5);
        }
        for (data_type, tolerance) in [(DataType::F64, 2e-5), (DataType::F16, 0.02), (DataType::BF16, 0.15)] {
            self.check_results(data_type, &Device::cpu(), tolerance);
        }
        self.check_first_values();
    }

    /// The results of one kind, by their whole names.
    fn all<'a>(&'a self, kind: &'a str) -> impl Iterator<Item = (&'a String, &'a TensorData)> {
        self.results.iter().filter(move |(name, _)| name.split('.').next() == Some(kind))
    }

    /// The layer in an element type, with the outputs `loss`, `output.I` and `gradient.I`.
    fn model(&self, data_type: DataType) -> Model {
        let mut builder = Builder::new();
        let inputs = Vec::from_iter(self.all("input").map(|(name, data)| builder.input(name, data.info().clone())));
        let is_float = |x: &Tensor| x.data_type().is_float();
        let typed = inputs.iter().map(|x| if is_float(x) { cast(*x, data_type) } else { *x });
        let named = Vec::from_iter(self.layer.inputs().iter().map(|input| &*input.name).zip(typed));
        let outputs = Vec::from_iter(self.layer.call(&named).into_iter().map(|y| cast(y, DataType::F32)));
        let terms = outputs.iter().zip(self.all("cotangent")).map(|(&y, (_, data))| sum(y * constant(data.clone())));
        // A layer that has only buffers needs something to train.
        let loss = terms.fold(builder.weight("spare", arr0(0_f32)), |a, b| a + b);
        builder.output("loss", loss);
        outputs.into_iter().enumerate().for_each(|(at, y)| builder.output(&format!("output.{at}"), y));
        for (at, x) in inputs.into_iter().filter(is_float).enumerate() {
            builder.output(&format!("gradient.{at}"), grad(loss, x));
        }
        builder.finish().unwrap()
    }

    fn check_results(&self, data_type: DataType, device: &Device, tolerance: f64) {
        let io = || self.all("input").fold(StepIo::new(), |io, (name, data)| io.input(name, data));
        let file = || WeightFile::new(&self.state_dict).allow_missing("spare");
        let compare = |kind: &str, found: &Arrays, prefix: &str| {
            for (name, expected) in self.all(kind) {
                let found = &found[&*name.replacen(&format!("{kind}."), prefix, 1)];
                assert_eq!(found.shape(), expected.shape(), "{name}");
                let (found, expected) = (numbers(found), numbers(expected));
                let scale = expected.iter().fold(1.0, |most, number| number.abs().max(most));
                let is_close = found.iter().zip(&expected).all(|(a, b)| (a - b).abs() <= tolerance * scale);
                assert!(is_close, "{name} in {data_type} on {device:?} is {found:?}, and not {expected:?}");
            }
        };
        let mut session = InferenceSession::new(self.model(data_type), device).unwrap();
        session.load_weights(file()).unwrap();
        let loaded = session.read_weights().unwrap();
        compare("evaluated", &session.run(io()).unwrap(), "output.");
        assert!(session.read_weights().unwrap() == loaded, "evaluation changes a buffer");

        let mut training = TrainingSession::new(self.model(data_type), Sgd::new(1.0), device).unwrap();
        training.load_weights(file()).unwrap();
        let outputs = training.run(io()).unwrap();
        compare("trained", &outputs, "output.");
        compare("gradient", &outputs, "gradient.");
        compare("stepped", &training.read_weights().unwrap(), "");
    }

    /// Many seeds give each weight the mean, the deviation and the bound that many of PyTorch's layers have.
    fn check_first_values(&self) {
        const SEEDS: u64 = 100;
        let model = self.model(DataType::F32);
        let draw = |seed| {
            let mut options = SessionOptions::default();
            options.seed = seed;
            InferenceSession::builder(&model, &Device::cpu()).options(options).build()?.read_weights()
        };
        let drawn = (0..SEEDS).map(draw).collect::<popart::Result<Vec<_>>>().unwrap();
        assert_eq!(drawn[0].len(), self.all("first").count() + 1);
        for (name, expected) in self.all("first") {
            let values = Array1::from_iter(drawn.iter().flat_map(|weights| numbers(&weights[&name["first.".len()..]])));
            let [mean, square, largest] = numbers(expected)[..] else { panic!("{name} isn't three numbers") };
            let (size, error) = (square.sqrt(), 4.0 / (values.len() as f64).sqrt());
            assert!((values.mean().unwrap() - mean).abs() <= error * size, "the mean of {name}");
            assert!(
                (values.pow2().mean().unwrap().sqrt() - size).abs() <= error * size / 1.5,
                "the deviation of {name}"
            );
            // Only a normal distribution reaches further, and it has no bound.
            let reach = values.abs().fold(0.0, |a, b| b.max(a));
            let is_alike =
                if largest > 2.0 * size { reach > 2.0 * size } else { (reach - largest).abs() <= 0.04 * largest };
            assert!(is_alike, "{name} reaches {reach}, and not {largest}");
        }
    }
}

fn numbers(data: &TensorData) -> Vec<f64> {
    match data.data_type() {
        DataType::F16 => data.as_slice::<f16>().unwrap().iter().map(|number| number.to_f64()).collect(),
        DataType::BF16 => data.as_slice::<bf16>().unwrap().iter().map(|number| number.to_f64()).collect(),
        DataType::F32 => data.as_slice::<f32>().unwrap().iter().map(|&number| number.into()).collect(),
        DataType::I64 => data.as_slice::<i64>().unwrap().iter().map(|&number| number as f64).collect(),
        _ => data.as_slice().unwrap().to_vec(),
    }
}
