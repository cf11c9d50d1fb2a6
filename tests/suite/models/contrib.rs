//! onnxruntime's own ops, against their definitions. `.ci/onnx` compares many more cases with its kernels.

use popart::ndarray::{Axis, concatenate, s};
use popart::prelude::*;
use popart::{Result, TensorData, onnx};

use super::message::{Message, graph, model, node, tensor};
use super::{assert_close, session};
use crate::common::{assert_fails, counting_compiles, devices};

const DEPTH: usize = 8;

fn noise<D: popart::ndarray::IntoDimension>(shape: D, seed: usize) -> popart::ndarray::Array<f32, D::Dim> {
    let mut random = fastrand::Rng::with_seed(seed as u64);
    popart::ndarray::Array::from_shape_simple_fn(shape.into_dimension(), || 2. * random.f32() - 1.)
}

fn file<const N: usize>(main: Message, stored: [(&str, TensorData); N]) -> Message {
    let main = stored.into_iter().fold(main, |main, (name, data)| main.holding(tensor(name, data)));
    model(main).importing("com.microsoft", 1)
}

fn assert_gives(file: &Message, inputs: &[TensorData], expected: impl Into<TensorData>) -> Result<()> {
    let expected = [expected.into()];
    devices().iter().try_for_each(|device| {
        let found: Vec<TensorData> = InferenceSession::new(onnx::from_bytes(file.as_ref())?, device)?.call(inputs)?;
        assert_close("the result", &found, &expected, 1e-5)
    })
}

#[test]
fn four_bit_weights_are_unpacked_from_the_low_bits_with_their_zero_points() -> Result<()> {
    let (code, zero) =
        (|row: usize, column: usize| (5 * row + 3 * column) % 16, |row: usize, block: usize| row + 7 * block);
    let codes = Array3::from_shape_fn((3, 2, 8), |(row, block, byte)| {
        (code(row, 16 * block + 2 * byte) | code(row, 16 * block + 2 * byte + 1) << 4) as u8
    });
    let zeros = Array1::from_shape_fn(3, |row| (zero(row, 0) | zero(row, 1) << 4) as u8);
    let (x, scales) = (noise((2, 21), 0), noise((3, 2), 1));
    // The second way takes each column's block from `g_idx`.
    for (groups, block) in [("", (|column| column / 16) as fn(usize) -> usize), ("g", |column| column % 2)] {
        let weights = Array2::from_shape_fn((21, 3), |(column, row)| {
            (code(row, column) as f32 - zero(row, block(column)) as f32) * scales[[row, block(column)]]
        });
        let product = node(&format!("y = com.microsoft.MatMulNBits(x, w, s, z, {groups})"));
        let main = graph(&["x"], [product.with("K", 21).with("N", 3).with("block_size", 16)], &["y"]);
        let groups = Array1::from_shape_fn(21, |column| block(column) as i32);
        let stored = [
            ("w", codes.clone().into()),
            ("s", scales.clone().into()),
            ("z", zeros.clone().into()),
            ("g", groups.into()),
        ];
        assert_gives(&file(main, stored), &[x.clone().into()], x.dot(&weights))?;
    }
    Ok(())
}

#[test]
fn a_quantised_sum_rounds_ties_to_even_and_saturates() -> Result<()> {
    let sum = node("y = com.microsoft.QLinearAdd(a, half, ten, b, one, , one, ten)");
    let stored = [("half", arr0(0.5f32).into()), ("one", arr0(1f32).into()), ("ten", arr0(10u8).into())];
    let inputs = [array![11u8, 13, 0, 255].into(), array![0u8, 0, 1, 200].into()];
    assert_gives(&file(graph(&["a", "b"], [sum], &["y"]), stored), &inputs, array![10u8, 12, 6, 255])
}

#[test]
fn each_token_gets_its_own_experts_however_the_choices_fall() -> Result<()> {
    let (first, last, x) = (noise((4, 5, DEPTH), 0), noise((4, DEPTH, 5), 1), noise((11, DEPTH), 2));
    let third = noise((4, 5, DEPTH), 4);
    let mixture = node("y = com.microsoft.MoE(x, logits, first, , last, , third)").with("k", 2);
    let stored = [("first", first.clone().into()), ("last", last.clone().into()), ("third", third.clone().into())];
    let file = file(graph(&["x", "logits"], [mixture], &["y"]), stored);
    // In the second, all choose the same two.
    for logits in [noise((11, 4), 3), noise((11, 4), 3) + array![0., 3., 0., 3.]] {
        let mut expected = Array2::<f32>::zeros(x.dim());
        for ((token, expert), &logit) in logits.indexed_iter() {
            if logits.row(token).iter().filter(|other| **other > logit).count() < 2 {
                let [gate, linear] = [&first, &third].map(|it| it.slice(s![expert, .., ..]).dot(&x.row(token)));
                let hidden = gate.mapv(|it| it.max(0.)) * linear;
                let share = logit.exp() / logits.row(token).exp().sum();
                expected.row_mut(token).scaled_add(share, &last.slice(s![expert, .., ..]).dot(&hidden));
            }
        }
        assert_gives(&file, &[x.clone().into(), logits.into()], expected)?;
    }
    Ok(())
}

fn angles() -> Array2<f32> {
    noise((256, DEPTH / 2), 9) * 3.
}

/// Two heads that share a rotated cache. As in onnxruntime-genai's files, the lengths come from the mask, unless the total
/// `is_given`.
fn decoder(is_given: bool) -> Message {
    let attention = "y, keys, values = com.microsoft.GroupQueryAttention(x, , , past_k, past_v, last, total, cos, sin)";
    let mut nodes = vec![
        node("count = ReduceSum(mask, ones)").with("keepdims", 0),
        node("wide_last = Sub(count, ones)"),
        node("last = Cast(wide_last)").with("to", 6),
        node(attention).with("num_heads", 2).with("kv_num_heads", 1).with("do_rotary", 1),
    ];
    if !is_given {
        nodes.extend([node("shape = Shape(mask)"), node("length = Gather(shape, one)")]);
    }
    nodes.push(node(if is_given { "total = Cast(given)" } else { "total = Cast(length)" }).with("to", 6));
    let stored = [
        ("cos", angles().cos().into()),
        ("sin", angles().sin().into()),
        ("one", arr0(1i64).into()),
        ("ones", array![1i64].into()),
    ];
    file(graph(&["x", "past_k", "past_v", "mask", "given"], nodes, &["y", "keys", "values"]), stored)
}

fn turned(x: popart::ndarray::ArrayView1<f32>, position: usize) -> Array1<f32> {
    let (angles, (first, second)) = (angles().row(position).to_owned(), x.split_at(Axis(0), DEPTH / 2));
    concatenate![
        Axis(0),
        &first * angles.cos() - &second * angles.sin(),
        &second * angles.cos() + &first * angles.sin()
    ]
}

/// Decodes 200 tokens from a past with this much room, and gives how many compiles that took.
fn decode(room: usize, is_given: bool) -> Result<usize> {
    let (options, compiles) = counting_compiles();
    let model = onnx::from_bytes(decoder(is_given).as_ref())?;
    let mut session = InferenceSession::builder(model, &Device::cpu()).options(options).build()?;
    let [mut past_k, mut past_v] = [0; 2].map(|_| Array4::<f32>::from_elem((1, 1, room, DEPTH), f32::NAN));
    let [mut keys, mut values] = [0; 2].map(|_| Array2::<f32>::zeros((0, DEPTH)));
    for token in 0..200 {
        let heads = noise((4, DEPTH), token);
        keys.push_row(turned(heads.row(2), token).view()).expect("it fits");
        values.push_row(heads.row(3)).expect("it fits");
        let attended = |head| {
            let weights = (keys.dot(&turned(heads.row(head), token)) / (DEPTH as f32).sqrt()).exp();
            weights.dot(&values) / weights.sum()
        };
        let in_a_row = |x: Array1<f32>| x.insert_axis(Axis(0)).insert_axis(Axis(0));
        let expected = in_a_row(concatenate![Axis(0), attended(0), attended(1)]);

        let (x, mask) =
            (in_a_row(heads.flatten().to_owned()), Array2::<i64>::ones((1, if is_given { 256 } else { token + 1 })));
        let mask = mask * Array1::from_shape_fn(if is_given { 256 } else { token + 1 }, |at| i64::from(at <= token));
        let y: Array3<f32>;
        (y, past_k, past_v) = session.call((x, past_k, past_v, mask, token as i64 + 1))?;
        assert_close(&format!("token {token}"), &[y.into()], &[expected.into()], 1e-4)?;
        assert_eq!(past_v.dim().2, room.max(token + 1));
        assert_eq!(past_v.slice(s![0, 0, ..=token, ..]), values);
    }
    Ok(compiles())
}

#[test]
fn a_decoder_shares_programs_between_tokens() -> Result<()> {
    for (room, is_given, most) in [(0, false, 12), (256, false, 12), (256, true, 3)] {
        let compiles = decode(room, is_given)?;
        assert!(compiles <= most, "with room for {room}, 200 tokens took {compiles} compiles");
    }
    Ok(())
}

/// onnxruntime has no CPU kernel for this.
#[test]
fn queries_and_keys_are_normalised_by_head() -> Result<()> {
    let attention =
        node("y = com.microsoft.GroupQueryAttention(q, k, v, , , last, total, , , , , , , , q_norm, k_norm)");
    let attention =
        attention.with("num_heads", 1).with("kv_num_heads", 1).with("causal", 0).with("k_norm_epsilon", 0.5);
    let ([q, k, v], [q_norm, k_norm]) = ([0, 1, 2].map(|it| noise((3, DEPTH), it)), [3, 4].map(|it| noise(DEPTH, it)));
    let normed = |x: &Array2<f32>, epsilon: f32| {
        x / ((x * x).sum_axis(Axis(1)) / DEPTH as f32 + epsilon).sqrt().insert_axis(Axis(1))
    };
    let weights = ((normed(&q, 1e-6) * &q_norm).dot(&(normed(&k, 0.5) * &k_norm).t()) / (DEPTH as f32).sqrt()).exp();
    let expected = weights.dot(&v) / weights.sum_axis(Axis(1)).insert_axis(Axis(1));
    let stored = [
        ("last", array![2i32].into()),
        ("total", arr0(3i32).into()),
        ("q_norm", q_norm.into()),
        ("k_norm", k_norm.into()),
    ];
    let inputs = [q, k, v].map(|it| it.insert_axis(Axis(0)).into());
    assert_gives(&file(graph(&["q", "k", "v"], [attention], &["y"]), stored), &inputs, expected.insert_axis(Axis(0)))
}

/// BERT as onnxruntime's optimiser leaves it, and perhaps with a fixed `bias` on the scores of four tokens.
fn encoder(bias: &str) -> Message {
    let nodes = [
        node("e, lengths = com.microsoft.EmbedLayerNormalization(ids, , words, places, , gamma, beta, mask)"),
        node(&format!("a = com.microsoft.Attention(e, qkv, qkv_bias, lengths, , {bias})")).with("num_heads", 2),
        node("r = com.microsoft.RotaryEmbedding(a, start, cos, sin)"),
        node("g = com.microsoft.BiasGelu(r, shift)"),
        node("n = com.microsoft.SkipLayerNormalization(g, e, scale)"),
        node("y = ReduceMax(n)"),
    ];
    let alibi =
        Array4::from_shape_fn((1, 2, 4, 4), |(_, head, query, key)| (key as f32 - query as f32) / (head + 1) as f32);
    let zeros = |length| TensorData::from(Array1::<f32>::zeros(length));
    let stored = [
        ("words", noise((9, 2 * DEPTH), 0).into()),
        ("places", noise((256, 2 * DEPTH), 1).into()),
        ("gamma", noise(2 * DEPTH, 2).into()),
        ("beta", zeros(2 * DEPTH)),
        ("qkv", noise((2 * DEPTH, 6 * DEPTH), 3).into()),
        ("qkv_bias", zeros(6 * DEPTH)),
        ("alibi", alibi.into()),
        ("start", array![0i64].into()),
        ("cos", angles().cos().into()),
        ("sin", angles().sin().into()),
        ("shift", zeros(2 * DEPTH)),
        ("scale", noise(2 * DEPTH, 4).into()),
    ];
    let inputs = if bias.is_empty() { ["ids", "mask"] } else { ["ids: i32[1, 4]", "mask: i32[1, 4]"] };
    file(graph(&inputs, nodes, &["y"]), stored)
}

fn tokens(count: usize) -> (Array2<i32>, Array2<i32>) {
    let row =
        |element: fn(usize, usize) -> usize| Array2::from_shape_fn((1, count), |(_, at)| element(at, count) as i32);
    (row(|at, _| at * 5 % 9), row(|at, count| usize::from(at + 1 < count)))
}

#[test]
fn an_encoder_shares_programs_between_lengths() -> Result<()> {
    let (options, compiles) = counting_compiles();
    let mut shared =
        InferenceSession::builder(onnx::from_bytes(encoder("").as_ref())?, &Device::cpu()).options(options).build()?;
    for count in 2..200 {
        let y: ArrayD<f32> = shared.call(tokens(count))?;
        assert!(count % 20 > 0 || y == session(&encoder(""))?.call::<ArrayD<f32>>(tokens(count))?, "{count} tokens");
    }
    assert!(compiles() < 20, "198 lengths took {} compiles", compiles());
    Ok(())
}

#[test]
fn fused_layers_train_and_their_tables_stay() -> Result<()> {
    let mut training =
        TrainingSession::new(onnx::from_bytes(encoder("alibi").as_ref())?, Sgd::new(0.1), &Device::cpu())?;
    let before = training.read_weights()?;
    training.step(tokens(4))?;
    let after = training.read_weights()?;
    let mut changed: Vec<_> = before.names().filter(|name| before[*name] != after[*name]).collect();
    changed.sort_unstable();
    assert_eq!(changed, ["beta", "gamma", "places", "qkv", "qkv_bias", "scale", "shift", "words"]);
    Ok(())
}

#[custom_op(domain = "com.microsoft", signature = <T: Float>(x: T[..s]) -> T[..s])]
struct Doubled;

impl Expand for Doubled {
    fn expand(&self, x: Tensor) -> Tensor {
        x * 2
    }
}

#[custom_op(domain = "com.microsoft", signature = <T: Float>(x: T[..s]) -> T[..s])]
struct QuickGelu;

impl Expand for QuickGelu {
    fn expand(&self, x: Tensor) -> Tensor {
        x * 3
    }
}

#[test]
fn a_custom_op_comes_before_the_built_in_one_of_its_name() -> Result<()> {
    let main = graph(&["x"], [node("y = com.microsoft.QuickGelu(x)")], &["y"]);
    assert_gives(&file(main, []), &[array![1f32].into()], array![3f32])
}

#[test]
fn an_op_that_is_missing_is_a_custom_one_or_is_refused_with_advice() -> Result<()> {
    let of = |node| file(graph(&["x"], [node], &["y"]), []);
    assert_gives(&of(node("y = com.microsoft.Doubled(x)")), &[array![1f32].into()], array![2f32])?;
    for (node, advice) in [
        (node("y = com.microsoft.BeamSearch(x)"), "as it was before onnxruntime's tools rewrote it"),
        (node("y = com.microsoft.nchwc.Conv(x)"), "optimisation level"),
        (node("y = ai.onnx.ml.CastMap(x)"), "`popart ops`"),
        (node("y = com.microsoft.Attention(x, x)").with("num_heads", 1).with("do_rotary", 1), "'do_rotary'"),
    ] {
        assert!(!assert_fails(session(&of(node)).map(drop), &[advice]).contains("crate"));
    }
    Ok(())
}
