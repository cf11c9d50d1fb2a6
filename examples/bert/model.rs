//! BERT's pretraining loss, and the options under which Graphcore trains it.

use popart::prelude::*;
use popart::{Chip, IpuModel, Lamb, Profile};

const VOCABULARY: usize = 30_522;
const TOKENS: usize = 128;
/// How many of a sequence's tokens are masked.
const MASKED: usize = 20;

/// The size of a model, and of its micro-batch.
#[derive(Clone, Copy)]
pub struct Bert {
    pub layers: usize,
    pub width: usize,
    pub batch: usize,
    /// The layers on each chip. Without this, the model has no marks.
    pub layout: Option<[usize; 4]>,
}

pub const BASE: Bert = Bert { layers: 12, width: 768, batch: 32, layout: Some([0, 4, 4, 4]) };
pub const LARGE: Bert = Bert { layers: 24, width: 1024, batch: 8, layout: Some([3, 7, 7, 7]) };

graph! {
    fn pretraining(
        ids: i32[batch, TOKENS], positions: i32[batch, MASKED], labels: i32[batch, MASKED], follows: i32[batch], bert: Bert,
    ) -> f16[] {
        let width = bert.width;
        let (table, mut x) = placed(bert.layout.map(|_| 0), || embeddings(ids, width) as "embeddings");
        for i in 0..bert.layers {
            let chip = bert.layout.and_then(|layout| (0..4).find(|&chip| i < layout[..=chip].iter().sum::<usize>()));
            x = placed(chip, || encoder(x, width / 64) as "layer.{i}");
        }
        // The head shares the embeddings' table, and so their chip.
        placed(bert.layout.map(|_| 0), || head(x, table, positions, labels, follows) as "head")
    }

    fn embeddings(ids: i32[batch, TOKENS], width: usize) -> (f16[VOCABULARY, width], f16[batch, TOKENS, width]) {
        var words: f16[VOCABULARY, width] = init::normal(0.0, 0.02);
        var places: f16[TOKENS, width] = init::normal(0.0, 0.02);
        (words, dropout(nn::layer_norm(embedding(words, ids) + places) as "norm", 0.1))
    }

    fn encoder(x: f16[batch, TOKENS, width], heads: usize) -> f16[batch, TOKENS, width] {
        nn::transformer_encoder_layer(x, heads, dim_feedforward = 4 * width, activation = |x| gelu(x), batch_first = true)
    }

    fn head(
        x: f16[batch, TOKENS, width], table: f16[VOCABULARY, width], positions: i32[batch, MASKED], labels: i32[batch, MASKED],
        follows: i32[batch],
    ) -> f16[] {
        let masked = reshape(ops::take_along_axis(x, positions[..., None], axis = 1), [batch * MASKED, width]);
        let masked = nn::layer_norm(gelu(nn::linear(masked, width) as "transform")) as "norm";
        let pooled = tanh(nn::linear(x[.., 0], width) as "pooler");
        cross_entropy(masked @ transpose(table), reshape(labels, [batch * MASKED]))
            + cross_entropy(nn::linear(pooled, 2) as "next_sentence", follows)
    }
}

/// With a chip, `#[ipu(chip)] #[recompute]`.
fn placed<T>(chip: Option<usize>, body: impl FnOnce() -> T) -> T {
    match chip {
        Some(chip) => popart::on_ipu(chip, || popart::recompute(body)),
        None => body(),
    }
}

/// The precision and the batch of Graphcore's recipes.
pub fn options() -> SessionOptions {
    let mut options = SessionOptions::default();
    options.enable_pipelining = true;
    options.matmul_options.insert("partialsType".into(), "half".into());
    options.training.accumulation_factor = 128;
    options.training.accumulation_type = Some(DataType::F16);
    options.training.loss_scaling = popart::LossScaling::Fixed(512.0);
    options
}

/// What else its recipes set by hand, and `auto_fit` would choose.
pub fn options_by_hand() -> SessionOptions {
    let mut options = options();
    options.matmul_options.insert("availableMemoryProportion".into(), "0.28".into());
    options.training.remote_optimizer_state = true;
    options
}

impl Bert {
    /// One update with LAMB, on four GC200s.
    pub fn profile(self, options: SessionOptions) -> popart::Result<Profile> {
        let integers = |shape: &[usize]| TensorInfo::new(DataType::I32, shape);
        let shapes = popart::InputShapeInfo::new()
            .with("ids", integers(&[self.batch, TOKENS]))
            .with("positions", integers(&[self.batch, MASKED]))
            .with("labels", integers(&[self.batch, MASKED]))
            .with("follows", integers(&[self.batch]));
        let device = Device::ipu(IpuModel::new(Chip::Gc200).with_ipus(4));
        let builder = TrainingSession::builder(pretraining::model(self), Lamb::new(1e-3), &device);
        builder.input_shape_info(shapes).options(options).build()?.profile()
    }
}
