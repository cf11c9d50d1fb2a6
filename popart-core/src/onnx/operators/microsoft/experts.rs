//! Mixtures of experts, in which a router sends each token through a few of many feed-forward layers.
//!
//! The tokens are sorted by expert into tiles of equal size, as in MegaBlocks, and a loop gives each tile its expert's weights.
//! So the shapes are static, and the work is at most twice that of the choices, however they fall.

use super::blocks::Format;
use super::off::Off;
use crate::onnx::operators::elementwise::swish;
use crate::onnx::operators::prelude::*;
use crate::ops::loops::{looped, row};
use crate::ops::quantization::{BlockWeights, unpacked};
use crate::ops::recurrence::{picked, projected};
use crate::trace::fail;

type Part = Option<Quantized>;

operators! {
    MoE 1 (node: Node, x, logits, w1, b1: Option<Tensor>, w2, b2: Option<Tensor>, w3: Option<Tensor>, b3: Option<Tensor>) [
        k: usize = 1, normalize_routing_weights: bool = false, use_sparse_mixer: Off,
        activation_type: Function = Function::Relu, activation_alpha: f64 = 1.0, activation_beta: f64 = 0.0,
        swiglu_fusion: usize = 0, swiglu_limit: Option<f64>, swiglu_limit_after_activation: Off,
    ] => {
        let activation = Activation::new(activation_type, [activation_alpha, activation_beta], swiglu_fusion, swiglu_limit)?;
        let gate = w3.map(|w3| Linear::of_floats(w3, b3)).transpose()?;
        let experts = Experts { first: Linear::of_floats(w1, b1)?, gate, last: Linear::of_floats(w2, b2)?, activation };
        experts.mix(node, x, Routes::new(logits, None, k, normalize_routing_weights)?)?
    };
    // The level of accuracy allows a coarser result, and doesn't ask for one.
    QMoE 1 (
        node: Node, x, logits, w1: Quantized, s1: Quantized, b1: Option<Tensor>, w2: Quantized, s2: Quantized, b2: Option<Tensor>,
        w3: Part, s3: Part, b3: Option<Tensor>, z1: Part, z2: Part, z3: Part, shares: Option<Tensor>
    ) [
        k: usize = 1, normalize_routing_weights: bool = false, use_sparse_mixer: Off,
        activation_type: Function = Function::Relu, activation_alpha: f64 = 1.0, activation_beta: f64 = 0.0,
        swiglu_fusion: usize = 0, swiglu_limit: Option<f64>, swiglu_limit_after_activation: Off,
        expert_weight_bits: usize = 4, fc1_expert_weight_bits: Option<usize>, fc2_expert_weight_bits: Option<usize>,
        fc3_expert_weight_bits: Option<usize>, block_size: usize = 0, quant_type: Codes = Codes::Integers,
        weights_prepacked: i64 = -1, accuracy_level: i64 = 0,
    ] => {
        ensure!(weights_prepacked <= 0, "weights that are packed for a GPU are unsupported");
        ensure!(w3.is_some() == s3.is_some(), "the third weights and their scales must come together");
        let activation = Activation::new(activation_type, [activation_alpha, activation_beta], swiglu_fusion, swiglu_limit)?;
        let linear = |parts, zeros, bias, bits: Option<usize>| {
            Linear::of_codes(parts, zeros, bias, bits.unwrap_or(expert_weight_bits), block_size)
        };
        let (first, last) = (linear((w1, s1), z1, b1, fc1_expert_weight_bits)?, linear((w2, s2), z2, b2, fc2_expert_weight_bits)?);
        let gate = w3.zip(s3).map(|parts| linear(parts, z3, b3, fc3_expert_weight_bits)).transpose()?;
        Experts { first, gate, last, activation }.mix(node, x, Routes::new(logits, shares, k, normalize_routing_weights)?)?
    };
}

choices!(Function: Relu = "relu", Gelu = "gelu", Silu = "silu", SwiGlu = "swiglu", Identity = "identity");
choices!(Codes: Integers = "int");

/// Each token's experts, and the share that each has in its result. Both are `[tokens, k]`.
struct Routes {
    experts: Tensor,
    shares: Tensor,
    /// How many experts there are.
    count: usize,
}

impl Routes {
    /// Unless they are given, the shares are the softmax of the logits.
    fn new(logits: Tensor, shares: Option<Tensor>, k: usize, sum_to_one: bool) -> Result<Self> {
        let [tokens, count] = lengths("router_probs", logits)?;
        expect_shape("router_weights", shares, &[tokens, count])?;
        ensure!((1..=count).contains(&k), "`k` is {k}, but there are {count} experts");
        let (_, experts) = topk(logits, k);
        let shares = gather_elements(shares.map_or_else(|| softmax(widened(logits)), widened), experts, 1, false);
        Ok(Self { experts, shares: if sum_to_one { shares / summed(shares, &[1]) } else { shares }, count })
    }

    /// The expert of each of `tiles` tiles of `size` rows, and the row of each choice among all of theirs.
    fn tiled(&self, tiles: usize, size: usize) -> (Tensor, Tensor) {
        let choices = reshaped(self.experts, &[self.experts.info().elements(), 1]);
        let is_chosen = converted(equal(choices, iota(DataType::I64, self.count, 0)), DataType::I64);
        let needed = (summed(is_chosen, &[0]) + (size - 1)) / size;
        let ends = scanned(needed, Reduction::Sum, 1);
        let rows = (ends - needed) * size + scanned(is_chosen, Reduction::Sum, 0) - 1;
        let finished = summed(converted(less_equal(ends, iota(DataType::I64, tiles, 1)), DataType::I64), &[1]);
        (flatten(minimum(finished, self.count - 1)), flatten(gather_elements(rows, choices, 1, false)))
    }
}

enum Weights {
    Floats(Tensor),
    Blocks(BlockWeights),
}

/// A linear layer for each expert.
struct Linear {
    weights: Weights,
    bias: Option<Tensor>,
    /// `[experts, outputs, inputs]`.
    shape: [usize; 3],
}

impl Linear {
    fn of_floats(weights: Tensor, bias: Option<Tensor>) -> Result<Self> {
        Ok(Self { weights: Weights::Floats(weights), bias, shape: lengths("weights", weights)? })
    }

    /// A block size of 0 is a whole row.
    fn of_codes(
        parts: (Quantized, Quantized),
        zeros: Part,
        bias: Option<Tensor>,
        bits: usize,
        size: usize,
    ) -> Result<Self> {
        let ((Quantized(codes), Quantized(scales)), zeros) = (parts, zeros.map(|it| it.0));
        let [experts, outputs, bytes] = lengths("weights", codes)?;
        let inputs = bytes * 8 / bits.max(1);
        let format = Format::new(bits, if size == 0 { inputs } else { size })?;
        // With one zero point for each row, those of neighbouring rows share a byte.
        let of_rows = |zeros| converted(sliced(unpacked(zeros, bits), 1, 0, outputs), DataType::F32);
        let zeros = zeros.map(|zeros| if zeros.rank() == 2 { of_rows(zeros) } else { zeros });
        let weights = Weights::Blocks(format.weights([codes, scales], zeros, &[experts, outputs], inputs)?);
        Ok(Self { weights, bias, shape: [experts, outputs, inputs] })
    }

    fn apply(&self, expert: Tensor, x: Tensor) -> Tensor {
        let own = |all| row(all, expert);
        let weights = match self.weights {
            Weights::Floats(all) => widened(own(all)),
            Weights::Blocks(ref all) => {
                let (codes, scales, zeros) = (own(all.codes), own(all.scales), all.zeros.map(own));
                BlockWeights { codes, scales, zeros, ..*all }.dequantized(self.shape[2])
            }
        };
        projected(x, weights, self.bias.map(own).map(widened))
    }
}

struct Activation {
    function: Function,
    /// The rest is for SwiGLU: `swish(gate, alpha) * (linear + beta)`, with both operands limited.
    alpha: f64,
    beta: f64,
    limit: Option<f64>,
    /// Whether a layer that gives both operands has each gate beside its partner, and not all in its first half.
    is_interleaved: bool,
}

impl Activation {
    fn new(function: Function, [alpha, beta]: [f64; 2], fusion: usize, limit: Option<f64>) -> Result<Self> {
        ensure!(fusion <= 2, "`swiglu_fusion` is {fusion}, but must be from 0 to 2");
        Ok(Self { function, alpha, beta, limit, is_interleaved: fusion != 2 })
    }

    /// The function of `x`, times `linear` if there is one.
    fn apply(&self, x: Tensor, linear: Option<Tensor>) -> Result<Tensor> {
        let y = match self.function {
            Function::Relu => relu(x),
            Function::Gelu => Gelu::new().approximate("tanh").apply(x),
            Function::Silu => silu(x),
            Function::Identity => x,
            Function::SwiGlu => {
                let [gate, linear] = linear.map_or_else(|| self.halves(x), |linear| Ok([x, linear]))?;
                let limit = self.limit.unwrap_or(f64::INFINITY);
                return Ok(swish(minimum(gate, limit), self.alpha) * (clip(linear, -limit, limit) + self.beta));
            }
        };
        Ok(linear.map_or(y, |linear| y * linear))
    }

    fn halves(&self, x: Tensor) -> Result<[Tensor; 2]> {
        let (rows, half) = (x.dim(0), x.dim(1) / 2);
        let (shape, axis) = if self.is_interleaved { ([rows, half, 2], 2) } else { ([rows, 2, half], 1) };
        let both = shaped("the first layer's result", x, &shape)?;
        Ok([0, 1].map(|half| picked(both, axis, half)))
    }
}

struct Experts {
    first: Linear,
    /// What the activation of the first layer's result is multiplied by.
    gate: Option<Linear>,
    last: Linear,
    activation: Activation,
}

impl Experts {
    fn mix(&self, node: Node<'_>, x: Tensor, routes: Routes) -> Result<Tensor> {
        let ([tokens, k], width) = (lengths("routes", routes.experts)?, x.dim(-1));
        for layer in [&self.first, &self.last].into_iter().chain(&self.gate) {
            ensure!(layer.shape[0] == routes.count, "weights of {:?} don't fit {} experts", layer.shape, routes.count);
            expect_shape("bias", layer.bias, &layer.shape[..2])?;
        }
        let (choices, inputs) = (tokens * k, widened(shaped("input", x, &[tokens, width])?));
        if choices == 0 {
            return Ok(x);
        }
        // Each expert leaves at most one tile part empty.
        let size = choices.div_ceil(routes.count);
        let tiles = (choices + routes.count * (size - 1)) / size;
        node.note_lengths([size, tiles]);
        let (experts, rows) = routes.tiled(tiles, size);
        let nobody = filled(&TensorInfo::new(DataType::I64, [tiles * size]), 0.0);
        let sources = scatter_elements(nobody, rows, iota(DataType::I64, choices, 0) / k, 0, None);
        let sources = reshaped(sources, &[tiles, size]);
        let results = looped(tiles, &[], |tile, _| {
            let (expert, x) = (row(experts, tile), take_axis(inputs, row(sources, tile), 0, false));
            let linear = self.gate.as_ref().map(|gate| gate.apply(expert, x));
            let hidden = self.activation.apply(self.first.apply(expert, x), linear).unwrap_or_else(fail);
            vec![self.last.apply(expert, hidden)]
        });
        let results = shaped("the experts' results", results[0], &[tiles * size, width])?;
        let chosen = take_axis(results, reshaped(rows, &[tokens, k]), 0, false);
        let mixed = summed(chosen * reshaped(routes.shares, &[tokens, k, 1]), &[1]);
        Ok(converted(reshaped(mixed, &x.dims()), x.data_type()))
    }
}
