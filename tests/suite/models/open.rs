//! Exports that keep their named dimensions. Each is loaded again and compared with its model at other sizes. It is left in
//! `target/tmp/exports` with those inputs and outputs, for `scripts/check_exports.py`.

use std::fs;
use std::path::PathBuf;

use popart::ops::*;
use popart::prelude::*;
use popart::{Arrays, Dimension, Model, Result, TensorData, onnx};

use super::assert_close;
use super::message::{fields, graph, hollow, model, node, tensor};
use super::recurrent::{LAYERS, NAMES, layer};
use crate::common::assert_fails;

/// A model's export, for samples of some sizes. Sizes are those of the named dimensions, in the order that they first come.
struct Export {
    model: Model,
    folder: PathBuf,
    summary: onnx::Summary,
    /// What it says of the dimensions that it has fixed.
    notes: String,
}

impl Export {
    fn new(name: &str, model: Model, sample: &[usize]) -> Result<Self> {
        let folder = PathBuf::from(env!("CARGO_TARGET_TMPDIR")).join("exports").join(format!("open_{name}"));
        _ = fs::remove_dir_all(&folder);
        let (path, infos) = (folder.join("model.onnx"), inputs(&model, sample)?);
        let infos: Vec<_> = infos.iter().map(|input| input.info().clone()).collect();
        InferenceSession::new(&model, &Device::cpu())?.export_onnx(&path, &infos)?;
        let notes = String::from_utf8_lossy(&fields(fields(&fs::read(&path)?, 7)[0], 10).concat()).into();
        Self { model, summary: onnx::inspect(&path)?, folder, notes }.agrees(&[sample])
    }

    /// The types of its inputs and outputs.
    #[track_caller]
    fn declares(self, signature: &str) -> Self {
        let [inputs, outputs] = [&self.summary.inputs, &self.summary.outputs]
            .map(|specs| Vec::from_iter(specs.iter().map(ToString::to_string)).join(", "));
        assert_eq!(format!("{inputs} -> {outputs}"), signature, "{}", self.notes);
        self
    }

    #[track_caller]
    fn has(self, ops: &[&str]) -> Self {
        assert!(ops.iter().all(|op| self.summary.ops.contains_key(*op)), "{:?}", self.summary.ops);
        self
    }

    /// Its notes name a dimension, and the line of this file that has this code.
    #[track_caller]
    fn blames(self, dimension: &str, code: &str) -> Self {
        let line = 1 + include_str!("open.rs").lines().position(|line| line.contains(code)).expect("the code is here");
        let is_blamed =
            |note: &str| note.contains(&format!("`{dimension}`")) && note.contains(&format!("open.rs:{line}:"));
        assert!(self.notes.lines().any(is_blamed), "line {line} isn't in: {}", self.notes);
        self
    }

    fn run(&self, inputs: &[TensorData]) -> Result<[Result<Vec<TensorData>>; 2]> {
        let models = [self.model.clone(), onnx::load(self.folder.join("model.onnx"))?];
        Ok(models.map(|model| InferenceSession::new(model, &Device::cpu())?.call(inputs)))
    }

    fn agrees(self, sizes: &[&[usize]]) -> Result<Self> {
        for sizes in sizes {
            let inputs = inputs(&self.model, sizes)?;
            let [expected, found] = self.run(&inputs)?;
            let (expected, found) = (expected?, found?);
            assert_close(
                &format!("{} at {sizes:?}", self.folder.display()),
                &found[..expected.len()],
                &expected,
                1e-5,
            )?;
            self.save(&format!("sample{sizes:?}"), inputs, found)?;
        }
        Ok(self)
    }

    /// Both the model and the file refuse these sizes.
    fn refuses(self, sizes: &[&[usize]]) -> Result<Self> {
        for sizes in sizes {
            let inputs = inputs(&self.model, sizes)?;
            assert!(self.run(&inputs)?.iter().all(Result::is_err), "{} takes {sizes:?}", self.folder.display());
            self.save(&format!("refused{sizes:?}"), inputs, Vec::new())?;
        }
        Ok(self)
    }

    /// The file refuses these sizes, which the model takes.
    fn stops_short_of(self, sizes: &[usize]) -> Result<Self> {
        let inputs = inputs(&self.model, sizes)?;
        assert!(matches!(self.run(&inputs)?, [Ok(_), Err(_)]), "{} at {sizes:?}", self.folder.display());
        self.save(&format!("refused{sizes:?}"), inputs, Vec::new())?;
        Ok(self)
    }

    fn save(&self, name: &str, inputs: Vec<TensorData>, outputs: Vec<TensorData>) -> Result<()> {
        let named = self.summary.inputs.iter().zip(inputs).chain(self.summary.outputs.iter().zip(outputs));
        Arrays::from_iter(named.map(|(spec, data)| (&spec.name, data)))
            .save(self.folder.join(format!("{name}.safetensors")))
    }
}

/// Floats from -1 to 1, or integers from 0 to 3.
fn inputs(model: &Model, sizes: &[usize]) -> Result<Vec<TensorData>> {
    let mut names = Vec::new();
    let mut length = |dimension: &Dimension| match dimension {
        Dimension::Open(name) => {
            sizes[names.iter().position(|it| it == name && !name.is_empty()).unwrap_or_else(|| {
                names.push(name.clone());
                names.len() - 1
            })]
        }
        Dimension::Fixed(length) => *length,
        _ => unreachable!(),
    };
    let make = |(number, spec): (usize, &popart::TensorSpec)| {
        let shape: Vec<_> = spec.shape.iter().flatten().map(&mut length).collect();
        let noise = (0..shape.iter().product()).map(|at: usize| (at * at * 31 + at * 17 + number * 5) % 101);
        match spec.data_type {
            Some(DataType::I64) => TensorData::from_slice(shape, &Vec::from_iter(noise.map(|it| it as i64 % 4))),
            _ => TensorData::from_slice(shape, &Vec::from_iter(noise.map(|it| it as f32 / 50. - 1.))),
        }
    };
    model.inputs().iter().enumerate().map(make).collect()
}

graph! {
    fn weight(shape: &[usize]) -> Tensor {
        var w: f32[..shape] = init::normal(0.0, 0.4);
        w
    }

    fn heads(x: f32[batch, n, 8], count: usize) -> f32[batch, count, n, 4] {
        swapaxes(reshape(x @ (weight(&[8, 4 * count]) as "w"), [batch, n, count, 4]), 1, 2)
    }

    fn decoder(tokens: i64[batch, length]) -> f32[batch, length, 8] {
        var positions: f32[40, 8] = init::normal(0.0, 1.0);
        let x = embedding(weight(&[4, 8]) as "words", tokens) + positions[..length];
        let y = layer_norm(x, weight(&[8]) as "scale", weight(&[8]) as "shift");
        let (query, key) = (rotary(heads(y, 2) as "query", None), rotary(heads(y, 1) as "key", None));
        let mixed = attention(query, key, heads(y, 1) as "value", causal = true);
        rms_norm(x + gelu(reshape(swapaxes(mixed, 1, 2), [batch, length, 8])), None)
    }

    fn cached(x: f32[batch, length, 8]) -> f32[batch, 2, length, 4] {
        state filled: i64[] = init::zeros();
        state keys: f32[batch, 2, 24, 4] = init::zeros();
        let positions = arange(length) + filled;
        keys[.., .., filled..filled + length] = rotary(heads(x, 2) as "key", positions);
        let y = attention(rotary(heads(x, 2) as "query", positions), keys, keys, offset = filled, causal = true, window = 5);
        filled += length;
        y
    }

    fn staggered(x: f32[batch, 2, length, 4], cache: f32[batch, 1, room, 4], starts: i64[batch]) -> Tensor {
        attention(x, cache as f16, cache as f16, offset = starts, causal = true, window = 2) + attention(x, cache, cache, causal = true)
    }

    fn with_past(x: f32[1, new, 4], past: f32[1, old, 4], mask: f32[total]) -> (Tensor, Tensor) {
        let all = concat([past, x], axis = 1);
        (attention(x, all, all, mask = mask, offset = old, causal = true), all)
    }
}

#[test]
fn transformers() -> Result<()> {
    Export::new("decoder", decoder::model(), &[1, 1])?
        .declares("i64[batch, length] -> f32[batch, length, 8]")
        .has(&["LayerNormalization", "Gelu", "Softmax", "Gather"])
        .agrees(&[&[2, 7], &[1, 2], &[3, 1], &[4, 4], &[1, 40]])?
        .refuses(&[&[1, 41]])?;
    Export::new("staggered", staggered::model(), &[1, 1, 1])?
        .declares("f32[batch, 2, length, 4], f32[batch, 1, room, 4], i64[batch] -> f32[batch, 2, length, 4]")
        .agrees(&[&[3, 2, 9], &[2, 6, 4]])?;
    Export::new("with_past", with_past::model(), &[1, 0, 1])?
        .declares("f32[1, new, 4], f32[1, old, 4], f32[total] -> f32[1, new, 4], f32[1, total, 4]")
        .agrees(&[&[5, 0, 5], &[1, 9, 10], &[3, 4, 7], &[3, 4, 1]])?
        .refuses(&[&[3, 4, 6]])?;
    Ok(())
}

#[test]
fn state_follows_the_batch_and_is_carried_between_lengths() -> Result<()> {
    let export = Export::new("cached", cached::model(), &[1, 1])?
        .declares("f32[batch, length, 8], i64[], f32[batch, 2, 24, 4] -> f32[batch, 2, length, 4], i64[], f32[batch, 2, 24, 4]")
        .agrees(&[&[3, 5], &[1, 24]])?
        .refuses(&[&[2, 25]])?;
    let mut original = InferenceSession::new(&export.model, &Device::cpu())?;
    let mut loaded = InferenceSession::new(onnx::load(export.folder.join("model.onnx"))?, &Device::cpu())?;
    let mut state = Vec::new();
    for length in [6, 1, 3] {
        let x = inputs(&export.model, &[2, length])?;
        let given = [&x[..], &state].concat();
        let outputs: Vec<TensorData> = loaded.call(&given[..])?;
        assert_close("cached", &outputs[..1], &original.call::<Vec<TensorData>>(&x[..])?, 1e-5)?;
        state = outputs[1..].to_vec();
        export.save(&format!("sample_after_{length}"), given, outputs)?;
    }
    Ok(())
}

graph! {
    fn convolution(x: f32[batch, channels, _, _], stride: usize) -> Tensor {
        buffer centre: f32[4] = init::normal(0.0, 1.0);
        buffer spread: f32[4] = init::uniform(0.5, 2.0);
        let y = conv2d(x, weight(&[4, channels, 3, 3]) as "w", weight(&[4]) as "b", stride = stride, padding = 1);
        relu(batch_norm(y, centre, spread, weight(&[4]) as "scale", weight(&[4]) as "shift"))
    }

    fn classifier(x: f32[batch, 2, height, width]) -> (f32[batch, 3], Tensor, Tensor) {
        let y = convolution(max_pool2d(convolution(x, 2) as "first", 2), 2) as "second";
        let scores = mean(y, axis = [2, 3]) @ transpose(weight(&[3, 4]) as "w") + (weight(&[3]) as "b");
        (scores, flatten(y, start = 1), reshape(y, [batch * 2, -1]) / (y.dim(2) * y.dim(3)))
    }

    fn segmenter(x: f32[batch, 2, height, width]) -> Tensor {
        let near = convolution(x, 1) as "first";
        let far = convolution(avg_pool2d(near, 4), 1) as "second";
        let up = conv_transpose2d(far, weight(&[4, 2, 4, 4]) as "up", weight(&[2]) as "b", stride = 4);
        concat([near, up, resize(far, [height, width], mode = "linear"), resize(far, [height, width])], axis = 1)
    }

    fn resampled(x: f32[1, 2, height, width]) -> Vec<Tensor> {
        vec![
            resize(x, [height * 2, width * 3]),
            resize(x, [height.div_ceil(2), 7]),
            resize(x, [height * 3 / 4, width + 2], mode = "linear", align_corners = true),
            resize(x, [5, 6], mode = "cubic"),
            resize(x, [height / 2, 4], mode = "linear", antialias = true),
            max_pool2d(x, 3, stride = 2, padding = 1, ceil_mode = true),
            avg_pool2d(x, 3, stride = 2, padding = 1, ceil_mode = true),
            avg_pool2d(x, 3, stride = 1, padding = 1, count_include_pad = false),
            pad(x, [[0, 0], [0, 0], [1, 2], [2, 0]], mode = "reflect"),
            pad(x, [[0, 0], [0, 0], [0, (8 - height % 8) % 8], [0, 0]]),
            x[.., .., ..;2, 1..;-3],
            instance_norm(x, weight(&[2]) as "scale", None),
            group_norm(x, None, None, 1),
        ]
    }
}

#[test]
fn convolutional_nets() -> Result<()> {
    Export::new("classifier", classifier::model(), &[1, 8, 8])?
        .declares("f32[batch, 2, height, width] -> f32[batch, 3], f32[batch, _], f32[_, _]")
        .has(&["Conv", "BatchNormalization", "Relu", "MaxPool", "ReduceMean", "Gemm"])
        .agrees(&[&[2, 33, 18], &[3, 3, 50], &[1, 17, 17]])?
        .refuses(&[&[1, 2, 8]])?;
    Export::new("segmenter", segmenter::model(), &[1, 4, 4])?
        .declares("f32[batch, 2, height, width] -> f32[batch, 14, height, width]")
        .has(&["AveragePool", "ConvTranspose", "Resize"])
        .agrees(&[&[2, 12, 20], &[1, 4, 28]])?
        .refuses(&[&[1, 9, 8]])?;
    let export =
        Export::new("resampled", resampled::model(), &[8, 8])?.agrees(&[&[3, 3], &[13, 22], &[16, 5], &[21, 49]])?;
    assert_eq!(export.notes, "");
    Ok(())
}

graph! {
    fn tagger(x: f32[time, batch, 3]) -> f32[time, batch, 5] {
        lstm(x, weight(&[20, 3]) as "ih", weight(&[20, 5]) as "hh", weight(&[20]) as "b", None, None, None).0
    }

    fn recurrent(x: f32[time, batch, 3], h: f32[batch, 5], lengths: i64[batch], reverse: bool) -> Vec<Tensor> {
        let of = |name: &str, gates: usize| [weight(&[gates * 5, 3]) as "{name}.ih", weight(&[gates * 5, 5]) as "{name}.hh", weight(&[gates * 5]) as "{name}.b"];
        let (lengths, [a, b, c]) = (minimum(lengths, time), [of("lstm", 4), of("gru", 3), of("rnn", 1)]);
        let first = lstm(x, a[0], a[1], a[2], h, -h, lengths, reverse = reverse);
        let second = gru(x, b[0], b[1], b[2], b[2] * 2, h, lengths, reverse = reverse);
        let (third, fourth) = (rnn(x, c[0], c[1], c[2], h, lengths, reverse = reverse), gru(x, b[0], b[1], None, b[2], reverse = reverse));
        vec![first.0, first.1, first.2, second.0, second.1, third.0, third.1, fourth.0, fourth.1]
    }
}

#[test]
fn recurrent_layers() -> Result<()> {
    let export = Export::new("tagger", tagger::model(), &[50, 1])?
        .declares("f32[time, batch, 3] -> f32[time, batch, 5]")
        .has(&["LSTM"])
        .agrees(&[&[1, 1], &[7, 3], &[200, 2]])?;
    assert!(export.summary.ops.values().sum::<usize>() < 10, "{:?}", export.summary.ops);
    for reverse in [false, true] {
        Export::new(&format!("recurrent_{reverse}"), recurrent::model(reverse), &[1, 1])?
            .has(&["LSTM", "GRU", "RNN"])
            .agrees(&[&[2, 1], &[3, 9], &[6, 5]])?;
    }
    Ok(())
}

graph! {
    fn numbers(x: f32[batch, n]) -> Vec<Tensor> {
        let count = n as f32;
        vec![
            sum(x, axis = 1) / count,
            x * (1.0 / count.sqrt()),
            x * (2.0 / (batch * n) as f64).sqrt(),
            x * (count + 1.0).ln(),
            x * (batch as f32 / count),
            x * (1.0 + 0.25 * count),
            x + n / 3 + n.div_ceil(40) + n % 7,
            ops::var(x, axis = 1) + mean(x),
            (x as f16 * (1.0 / count) * 0.0) as f32,
        ]
    }

    fn tables(x: f32[batch, n]) -> Vec<Tensor> {
        let angles = (arange(n) as f32)[.., None] * exp(arange(4) as f32 * -1.5);
        let mask = Array2::from_shape_fn((n, n), |(query, key)| if key < query { 0. } else { -9f32 });
        let mut edited = x;
        edited[.., 0] = 2.0;
        edited[.., ..;2] = 1.0;
        vec![
            concat([sin(angles), cos(angles)], axis = 1),
            tril(x[.., None] * x[..., None]) + eye(n) + constant(mask),
            x * constant(Array1::from_shape_fn(n, |at| at as f32 / n as f32)),
            x[.., -1] + x[0, n / 2],
            flip(x) + roll(x, 1, axis = 1) + cumsum(x, axis = 1),
            sort(x) + softmax(x) + layer_norm(x, None, None),
            tile(x, [2, n]),
            einsum([x, x], "bi,bj->ij"),
            edited,
            repeat(n, x, |y| y * 0.5 + mean(y)),
            cond(less(sum(x), 0), || reshape(x, [-1]) / n, || flatten(x)),
        ]
    }
}

#[test]
fn numbers_and_tables_that_follow_a_length() -> Result<()> {
    // The second has constants of `n * n` and of `batch * n` elements.
    for (name, model, limits) in [("numbers", numbers::model(), 0), ("tables", tables::model(), 3)] {
        let export = Export::new(name, model, &[3, 3])?;
        let notes = &export.notes;
        assert_eq!([notes.lines().count(), notes.matches("too large to check").count()], [limits; 2], "{notes}");
        export.agrees(&[&[1, 1], &[2, 1], &[1, 2], &[5, 19], &[2, 41], &[1, 80]])?;
    }
    Ok(())
}

graph! {
    fn fixing(x: f32[batch, n], way: usize) -> Tensor {
        let mut y = x;
        match way {
            0 => y = y + (weight(&[n]) as "w"),
            1 => (0..n).for_each(|step| y = tanh(y) + x[.., step, None]),
            2 if n > 100 => y = sin(y),
            3 if n == 1 => y = cos(y),
            4 if n % 7 == 3 => y = exp(y),
            5 => y = y / n.min(512),
            6 => y = pad(y, [[0, 0], [0, n.next_power_of_two() - n]]),
            7 => y = y * constant(Array1::from_shape_fn(n, |at| (at as f32).sin())),
            8 => y = y * if n > 30_000 { 2 } else { 3 },
            9 => y = y[.., ..n.min(64)],
            10 => assert!(n != 13, "unlucky"),
            11 => y = max_pool1d(y[.., None], n)[.., 0],
            12 if n == 1717 => y = -y,
            13 if (3_000_000..3_000_005).contains(&n) => y = abs(y),
            14 => y = conv1d(y[..1, None], y[..1, None], None)[0] + y,
            _ => {}
        }
        y
    }

    fn weighty(x: f32[batch, n]) -> Tensor {
        var own: f32[n] = init::ones();
        x * own
    }

    fn square_or_not(x: f32[rows, columns]) -> Tensor {
        if rows == columns { transpose(x) } else { x }
    }
}

#[test]
fn code_that_fixes_a_dimension_leaves_the_others_open_and_is_blamed() -> Result<()> {
    let lines = [
        "var w: f32[..shape]",
        "tanh(y) + x[",
        "y = sin(y)",
        "y = cos(y)",
        "y = exp(y)",
        "n.min(512)",
        "next_power_of_two",
        "(at as f32).sin()",
        "n > 30_000",
        "n.min(64)",
        "unlucky",
        "max_pool1d(y",
        "y = -y",
        "y = abs(y)",
        "conv1d(y",
    ];
    for (way, code) in lines.into_iter().enumerate() {
        let export = Export::new(&format!("fixing_{way}"), fixing::model(way), &[1, 5])?.agrees(&[&[4, 5]])?;
        assert_eq!(export.summary.inputs[0].to_string(), "f32[batch, 5]", "{code}");
        export.blames("n", code);
    }
    Export::new("weighty", weighty::model(), &[1, 1])?
        .declares("f32[batch, 1] -> f32[batch, 1]")
        .blames("n", "var own");
    Export::new("square", square_or_not::model(), &[2, 3])?
        .declares("f32[2, 3] -> f32[2, 3]")
        .blames("rows", "rows == columns");
    Ok(())
}

const SIDE: usize = 517;
const ODD: usize = 1717;
const BUCKETS: [usize; 2] = [1719, 1931];

graph! {
    fn both_large(x: f32[h, w]) -> Tensor {
        if h > 512 && w > 512 { -x } else { x }
    }

    fn short_side(x: f32[h, w]) -> Tensor {
        x * if is_large(h.min(w)) { 2 } else { 3 }
    }

    fn both_equal(x: f32[h, w]) -> Tensor {
        if h == 224 && w == 224 { -x } else { x }
    }

    fn one_by_one(x: f32[h, w], limits: Vec<usize>) -> Tensor {
        if h == limits[0] && w == limits[1] { -x } else { x }
    }

    fn pair(x: f32[h, w]) -> Tensor {
        match (h, w) {
            (8..16, SIDE) => -x,
            _ => x,
        }
    }

    fn all_three(x: f32[batch, h, w]) -> Tensor {
        if batch == 9 && h == 224 && w > SIDE { -x } else { x }
    }

    fn named(x: f32[n], way: usize, limit: usize) -> Tensor {
        let limits = [limit + 20, limit + 40];
        let is_special = match way {
            0 => n == ODD,
            1 => n == limit,
            2 => n == 2 * limit + 9,
            3 => limits.iter().any(|&it| it == n),
            4 => matches!(n, ODD),
            5 => match n {
                ODD => true,
                _ => n == usize::MAX,
            },
            6 => 3 * n + 7 == 3 * limit + 1000,
            _ if BUCKETS.contains(&n) => true,
            _ => false,
        };
        if is_special { -x } else { x }
    }
}

fn is_large(side: usize) -> bool {
    side > SIDE
}

#[test]
fn a_condition_on_several_dimensions_fixes_one() -> Result<()> {
    let models = [
        both_large::model(),
        short_side::model(),
        both_equal::model(),
        one_by_one::model(vec![333, 719]),
        pair::model(),
    ];
    for model in models {
        let export = Export::new(model.name(), model.clone(), &[4, 5])?.declares("f32[h, 5] -> f32[h, 5]");
        assert!(export.notes.contains("fixes `w` at 5"), "{}", export.notes);
    }
    Export::new("all_three", all_three::model(), &[1, 4, 5])?
        .declares("f32[batch, h, 5] -> f32[batch, h, 5]")
        .blames("w", "batch == 9");
    Ok(())
}

#[test]
fn a_threshold_need_not_be_a_literal() -> Result<()> {
    for way in 0..8 {
        Export::new(&format!("named_{way}"), named::model(way, 1333), &[5])?
            .declares("f32[5] -> f32[5]")
            .blames("n", "if is_special");
    }
    Ok(())
}

graph! {
    fn windowed(x: f32[n]) -> Tensor {
        let row = |at: usize| if at < 100_000 { 1.0 } else { 0.0 };
        x * sum(constant(Array2::<f64>::from_shape_fn((n, 32), |(at, _)| row(at))), axis = 1) as f32
    }

    fn numbered(x: f32[h, w]) -> Tensor {
        x + reshape(arange(h * w), [h, w]) as f32
    }

    fn average(x: f32[batch, n]) -> Tensor {
        mean(x, axis = 1)
    }

    fn leading(x: f32[..lead, n], y: f32[..lead], z: f32[.., n]) -> Tensor {
        x * y[..., None] + sum(z, axis = 0) / n
    }
}

#[test]
fn a_file_refuses_the_sizes_that_could_not_be_checked() -> Result<()> {
    let export = Export::new("windowed", windowed::model(), &[3])?.agrees(&[&[700]])?.stops_short_of(&[100_001])?;
    assert!(export.notes.contains("n must be at most 32771"), "{}", export.notes);
    let export = Export::new("numbered", numbered::model(), &[3, 3])?.agrees(&[&[70, 9]])?;
    assert!(export.notes.contains("h * w must be at most"), "{}", export.notes);
    Ok(())
}

#[test]
fn a_file_refuses_the_mean_of_nothing() -> Result<()> {
    Export::new("average", average::model(), &[2, 3])?
        .declares("f32[batch, n] -> f32[batch]")
        .agrees(&[&[5, 1]])?
        .stops_short_of(&[2, 0])
        .map(drop)
}

#[test]
fn leading_dimensions_stay_open_if_they_have_a_name() -> Result<()> {
    let info = |shape: &[usize]| TensorInfo::new(DataType::F32, shape);
    let mut session = InferenceSession::new(leading::model(), &Device::cpu())?;
    let loaded = onnx::from_bytes(&session.model_proto(&[info(&[1, 2, 3]), info(&[1, 2]), info(&[4, 3])])?)?;
    let declared = Vec::from_iter(loaded.inputs().iter().map(ToString::to_string));
    assert_eq!(declared, ["f32[lead_0, lead_1, n]", "f32[lead_0, lead_1]", "f32[4, n]"]);
    let ramp = |shape: &[usize]| {
        TensorData::from_slice(shape, &Vec::from_iter((0..shape.iter().product()).map(|at: usize| at as f32)))
    };
    let inputs = [ramp(&[3, 5, 2])?, ramp(&[3, 5])?, ramp(&[4, 2])?];
    let found: Vec<TensorData> = InferenceSession::new(loaded, &Device::cpu())?.call(&inputs[..])?;
    assert_close("leading", &found, &session.call::<Vec<TensorData>>(&inputs[..])?, 1e-6)
}

#[test]
#[ignore = "another test runs it as a process of its own"]
fn exports_code_that_panics_at_one_size() -> Result<()> {
    InferenceSession::new(fixing::model(10), &Device::cpu())?
        .model_proto(&[TensorInfo::new(DataType::F32, [1, 5])])
        .map(drop)
}

#[test]
fn the_warning_is_all_that_is_printed_unless_the_log_is_off() -> Result<()> {
    for (level, lines) in [("", 1), ("WARN", 1), ("OFF", 0)] {
        let mut command = std::process::Command::new(std::env::current_exe()?);
        command
            .args(["exports_code_that_panics_at_one_size", "--ignored", "--nocapture"])
            .env("POPART_LOG_LEVEL", level);
        let said = String::from_utf8_lossy(&command.output()?.stderr).into_owned();
        assert_eq!([said.lines().count(), said.matches("fixes `n` at 5").count()], [lines; 2], "{level}: {said}");
    }
    Ok(())
}

graph! {
    fn limited(x: f32[n]) -> f32[n] {
        assert!((6..=700).contains(&n) && n.is_multiple_of(3));
        -x
    }

    fn prefix(x: f32[n]) -> f32[n] {
        (weight(&[9]) as "w")[..n]
    }

    fn outer(x: f32[n], y: f32[m]) -> f32[n, m] {
        x[.., None] * y / n
    }

    fn added(x: f32[n], y: f32[m]) -> Tensor {
        x + y
    }

    fn doubled(x: f32[n], y: f32[2 * n]) -> Tensor {
        concat([x, y]) / n
    }
}

#[test]
fn a_file_refuses_the_sizes_that_its_model_does() -> Result<()> {
    Export::new("limited", limited::model(), &[9])?
        .declares("f32[n] -> f32[n]")
        .agrees(&[&[6], &[699]])?
        .refuses(&[&[3], &[10], &[702]])?;
    Export::new("prefix", prefix::model(), &[9])?.declares("f32[n] -> f32[n]").agrees(&[&[2]])?.refuses(&[&[10]])?;
    Ok(())
}

#[test]
fn dimensions_that_are_equal_in_the_sample_are_tied_only_if_they_must_be() -> Result<()> {
    Export::new("outer", outer::model(), &[4, 4])?
        .declares("f32[n], f32[m] -> f32[n, m]")
        .agrees(&[&[2, 7], &[7, 1]])?;
    for sample in [1, 4] {
        Export::new(&format!("added_{sample}"), added::model(), &[sample; 2])?
            .agrees(&[&[6, 6], &[6, 1]])?
            .refuses(&[&[6, 5]])?;
    }
    Export::new("doubled", doubled::model(), &[1, 2])?
        .declares("f32[n], f32[_] -> f32[_]")
        .agrees(&[&[5, 10]])?
        .refuses(&[&[5, 9]])?;
    Ok(())
}

graph! {
    fn around_decoder(tokens: i64[rows, count], body: &Model) -> f32[rows, 8] {
        let features = body(tokens = tokens) as "body";
        mean(features[0], axis = 1)
    }

    fn around_images(x: f32[batch, 2, height, width], body: &Model) -> Vec<Tensor> {
        body(x = x) as "body"
    }

    fn around_tagger(x: f32[time, batch, 3], body: &Model) -> Vec<Tensor> {
        body(x = x) as "body"
    }

    fn around_layer(x: f32[time, batch, 3], lengths: i64[batch], body: &Model, gates: usize, ways: usize) -> Vec<Tensor> {
        let (rows, h) = (gates * 5, broadcast_to(weight(&[ways, 1, 5]) as "h", [ways, batch, 5]));
        let (w, r, b) = (weight(&[ways, rows, 3]) as "w", weight(&[ways, rows, 5]) as "r", weight(&[ways, 2 * rows]) as "b");
        let inputs = [x, w, r, b, minimum(lengths, time) as i32, h, -h];
        body.call(&Vec::from_iter(NAMES.into_iter().zip(inputs).take(body.inputs().len())))
    }

    fn positive(x: f32[n]) -> Tensor {
        x[greater(x, 0)]
    }
}

#[test]
fn a_loaded_model_stays_open_inside_graph_code_and_trains() -> Result<()> {
    let loaded = |name, model, sample| onnx::load(Export::new(name, model, sample)?.folder.join("model.onnx"));
    Export::new(
        "around_decoder",
        around_decoder::model(&loaded("inner_decoder", decoder::model(), &[2, 3])?),
        &[1, 1],
    )?
    .declares("i64[rows, count] -> f32[rows, 8]")
    .has(&["LayerNormalization", "Gelu"])
    .agrees(&[&[3, 11]])?;
    Export::new(
        "around_images",
        around_images::model(&loaded("inner_images", segmenter::model(), &[1, 8, 8])?),
        &[1, 8, 8],
    )?
    .declares("f32[batch, 2, height, width] -> f32[batch, 14, height, width]")
    .has(&["BatchNormalization", "Resize"])
    .agrees(&[&[2, 4, 12]])?;
    let body = loaded("inner_tagger", tagger::model(), &[2, 2])?;
    Export::new("around_tagger", around_tagger::model(&body), &[1, 1])?
        .declares("f32[time, batch, 3] -> f32[time, batch, 5]")
        .has(&["LSTM"])
        .agrees(&[&[9, 2]])?;

    graph! {
        fn own_loss(x: f32[time, batch, 3]) -> f32[] {
            mean(square(tagger(x)))
        }

        fn loaded_loss(x: f32[time, batch, 3], body: &Model) -> f32[] {
            mean(square(body(x = x)[0]))
        }
    }
    let x = inputs(&body, &[6, 3])?;
    let [found, expected] = [loaded_loss::model(&body), own_loss::model()].map(|model| {
        let mut training = TrainingSession::new(model, Sgd::new(1.0), &Device::cpu())?;
        training.step(&x[..])?;
        let weights = training.read_weights()?;
        ["ih.w", "hh.w", "b.w"].into_iter().map(|name| weights.get(name).cloned()).collect::<Result<Vec<_>>>()
    });
    assert_close("trained", &found?, &expected?, 1e-5)
}

#[test]
fn a_loaded_recurrent_layer_is_one_node_again() -> Result<()> {
    let directions = [("forward", 1), ("bidirectional", 2), ("reverse", 1)].into_iter().cycle();
    for ((name, gates), (direction, ways)) in LAYERS.into_iter().zip(directions) {
        let model = around_layer::model(&layer(name, direction, false)?, gates, ways);
        let export = Export::new(&format!("around_{name}"), model, &[2, 2])?
            .has(&[["RNN", "", "GRU", "LSTM"][gates - 1]])
            .agrees(&[&[1, 1], &[6, 5]])?;
        assert!(!export.summary.ops.contains_key("Loop"), "{:?}", export.summary.ops);
    }
    Ok(())
}

#[test]
fn a_loaded_file_keeps_its_nodes_and_gets_the_trained_weights() -> Result<()> {
    let nodes = ["p = Mul(x, w)", "places = NonZero(x)", "kept = Shape(places)", "y = ReduceSum(p)"].map(node);
    let main =
        graph(&["x: f32[batch, 2]"], nodes, &["y: f32[1, 1]", "kept: i64[2]"]).holding(tensor("w", array![1f32, 2.]));
    let body = onnx::from_bytes(model(main).as_ref())?;
    Export::new("loaded", body.clone(), &[1])?
        .declares("f32[batch, 2] -> f32[1, 1], i64[2]")
        .has(&["NonZero"])
        .agrees(&[&[5]])?;

    let mut training = TrainingSession::new(&body, Sgd::new(1.0), &Device::cpu())?;
    training.step(array![[1f32, 0.], [2., 5.]])?;
    let file = training.model_proto(&[TensorInfo::new(DataType::F32, [1, 2])])?;
    let mut session = InferenceSession::new(onnx::from_bytes(&file)?, &Device::cpu())?;
    let (y, kept): (f32, Array1<i64>) = session.call(array![[1f32, 0.], [0., 10.], [0., 0.]])?;
    assert_eq!((y, kept), (-32., array![2, 2]));
    assert_fails(training.model_proto(&[TensorInfo::new(DataType::F32, [1, 3])]), &["must be f32[batch, 2]"]);
    Ok(())
}

#[test]
fn a_loaded_file_needs_its_external_data_only_while_it_is_loaded() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let [path, data] = ["model.onnx", "table.bin"].map(|name| folder.path().join(name));
    let table = hollow("table", "i8", &[2]).stored_at(&[("location", "table.bin")]);
    let nodes = [node("w = Constant()").valued(array![[1f32, 2.], [3., 4.]]), node("p = MatMul(x, w)")];
    let nodes = nodes.into_iter().chain(["t = CastLike(table, x)", "y = Add(p, t)"].map(node));
    fs::write(&path, model(graph(&["x: f32[n, 2]"], nodes, &["y: f32[n, 2]"]).holding(table)))?;
    fs::write(&data, [10, 20])?;
    let mut session = InferenceSession::new(onnx::load(&path)?, &Device::cpu())?;
    fs::remove_file(data)?;
    session.write_weights(&Arrays::from_iter([("w", TensorData::from(array![[0f32, 1.], [1., 0.]]))]))?;
    session.export_onnx(&path, &[TensorInfo::new(DataType::F32, [3, 2])])?;
    let mut session = InferenceSession::new(onnx::load(&path)?, &Device::cpu())?;
    assert_eq!(session.call::<Array2<f32>>(array![[1f32, 2.]])?, array![[12., 21.]]);
    assert!(session.read_weights()?.names().eq(["w"]) && onnx::inspect(&path)?.ops.contains_key("CastLike"));
    Ok(())
}

#[test]
fn graph_code_whose_lengths_follow_the_data_is_refused() -> Result<()> {
    let refusal =
        InferenceSession::new(positive::model(), &Device::cpu())?.model_proto(&[TensorInfo::new(DataType::F32, [3])]);
    assert_fails(refusal, &["open.rs", "depends on the value of input 'x'", "export"]);
    Ok(())
}
