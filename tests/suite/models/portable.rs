//! Exports of every primitive, in every type. Each is loaded again here, and is left in `target/tmp/exports` with its
//! inputs and outputs, where `scripts/check_exports.py` gives it to ONNX's checker and to onnxruntime.

use std::fs;
use std::path::Path;

use popart::DataType::*;
use popart::ops::*;
use popart::prelude::*;
use popart::{Arrays, Result, TensorData, onnx};

use super::assert_close;

const FLOATS: [DataType; 4] = [F16, BF16, F32, F64];
const INTEGERS: [DataType; 8] = [U8, I8, U16, I16, U32, I32, U64, I64];

/// Exports what `body` makes of two inputs of `[2, 4, 3]`, in each type. They hold small numbers, with ties.
fn check(name: &str, types: &[DataType], body: impl Fn(Tensor, Tensor) -> Vec<Tensor>) -> Result<()> {
    for &data_type in types {
        let name = format!("{name}.{data_type}");
        let (unit, middle) =
            if data_type.is_float() { (0.25, 5) } else { (1.0, 5 * i32::from(!data_type.is_unsigned())) };
        let input = |step| {
            Array::from_iter((0..24).map(|at| (at * step % 11 - middle) as f32 * unit)).into_shape_with_order((2, 4, 3))
        };
        let inputs = [TensorData::from(input(7)?), input(4)?.into()];

        let mut builder = Builder::new();
        let [x, y] = ["x", "y"].map(|name| cast(builder.input(name, inputs[0].info().clone()), data_type));
        for (index, output) in body(x, y).into_iter().enumerate() {
            // NumPy has no bf16.
            builder.output(
                &format!("output_{index}"),
                if output.data_type() == BF16 { cast(output, F32) } else { output },
            );
        }
        let file = builder.model_proto()?;
        let run = |model| InferenceSession::new(model, &Device::cpu())?.call::<Vec<TensorData>>(&inputs[..]);
        let outputs = run(builder.finish()?)?;
        let tolerance = if matches!(data_type, F16 | BF16) { 2e-2 } else { 1e-5 };
        assert_close(&name, &run(onnx::from_bytes(&file)?)?, &outputs, tolerance)?;

        let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("exports").join(name);
        fs::create_dir_all(&folder)?;
        fs::write(folder.join("model.onnx"), file)?;
        let names = ["x", "y"].map(String::from).into_iter().chain((0..).map(|at| format!("output_{at}")));
        Arrays::from_iter(names.zip(inputs.into_iter().chain(outputs))).save(folder.join("sample.safetensors"))?;
    }
    Ok(())
}

fn numbers() -> Vec<DataType> {
    [&FLOATS[..], &INTEGERS].concat()
}

fn all_types() -> Vec<DataType> {
    [numbers(), vec![Bool]].concat()
}

#[test]
fn maps() -> Result<()> {
    check("functions", &FLOATS, |x, y| {
        let (positive, small) = (abs(x) + 1, x * 0.5);
        let mut outputs = [floor, ceil, round, exp, expm1, sin, cos, tan, atan, sinh, cosh, tanh, asinh, erf, sigmoid]
            .map(|f| f(x))
            .to_vec();
        outputs.extend([sqrt(positive), log(positive), acosh(positive), log1p(small), log1p(positive), asin(small)]);
        outputs.extend([
            acos(small),
            atanh(small),
            atan2(x, y),
            atan2(x * 0.0, y),
            power(positive, y),
            expm1(x / 1024),
        ]);
        outputs.extend([atan2(x, y * 0.0), atan2(x * 0.0, y * 0.0), atan2(positive / 0, -positive / 0)]);
        outputs
    })?;
    check("arithmetic", &numbers(), |x, y| {
        let divisor = abs(y) + 1;
        vec![x + y, x - y, x * y, x / divisor, x % divisor, fmod(x, divisor), -x, sign(x), power(x, 2)]
    })?;
    check("comparisons", &all_types(), |x, y| {
        let mut outputs =
            [equal, not_equal, less, less_equal, maximum, minimum].map(|f: fn(_, _) -> _| f(x, y)).to_vec();
        outputs.extend([select(less(y, x), y, x), cast(x, Bool), cast(x, I32), cast(x, F16)]);
        outputs
    })?;
    check("bits", &[&INTEGERS[..], &[Bool]].concat(), |x, y| vec![!x, x & y, x | y, x ^ y])?;
    check("shifts", &INTEGERS, |x, y| vec![x << (y & 3), x >> (y & 3)])?;
    check("casts", &FLOATS, |x, y| {
        // Quotients by 0 are infinite or NaN.
        let large = [x * 200, x * 2000 / y, x / (y * 0.0), cast(x, F32) * 1e19];
        INTEGERS.into_iter().flat_map(|to| large.map(|x| cast(x, to))).collect()
    })?;
    check("bitcasts", &[I32], |x, y| vec![bitcast(x, U32), bitcast(less(x, y), U8)])?;
    check("narrow", &[F32], |x, _| {
        let moved = |x| [concat([flip(x), x]), reshape(transpose(x), [-1]), take(x, constant(array![5, 0]))];
        [F8E4M3FN, F8E5M2, I4, U4]
            .into_iter()
            .flat_map(|to| moved(cast(round(x) + 1, to)))
            .map(|x| cast(x, F32))
            .collect()
    })?;
    check("storage", &[F32], |x, _| {
        let narrowed = [F8E4M3FN, F8E4M3FNUZ, F8E5M2, F8E5M2FNUZ].map(|narrow| cast(cast(x * 1.1, narrow), F32));
        [&narrowed[..], &[bitcast(x, I32)]].concat()
    })
}

#[test]
fn movement() -> Result<()> {
    check("views", &all_types(), |x, y| {
        let empty = Slice::new().stop(0).apply(x);
        vec![
            reshape(x, [4, -1]),
            transpose(x),
            flip(x),
            roll(x, 1),
            concat([x, empty, y]),
            broadcast_to(x, [2, 2, 4, 3]),
            pad(x, [[0, 1], [2, 0], [1, 1]]),
            empty,
            x,
            x,
        ]
    })?;
    check("indexing", &all_types(), |x, y| {
        let (places, start) = (Argsort::new().axis(1).apply(y), argmax(y) % 2);
        let scattered = |reduction| Scatter::new().axis(1).reduction(reduction).apply((x, places / 2, y));
        let row = dynamic_slice(y, start, 1);
        let mut outputs =
            vec![places, Take::new().axis(1).apply((x, -places)), Gather::new().axis(1).apply((x, cast(places, U8)))];
        outputs.extend([dynamic_update(x, row, 1 - start), Scatter::new().axis(1).apply((x, places, y))]);
        outputs.extend(
            ["max", "min", "sum", "prod"].into_iter().take(if x.data_type() == Bool { 2 } else { 4 }).map(scattered),
        );
        outputs
    })
}

#[test]
fn reductions() -> Result<()> {
    check("extremes", &all_types(), |x, _| {
        vec![
            max(x),
            Min::new().axis(1).apply(x),
            argmin(x),
            Argmax::new().axis(2).apply(x),
            Sort::new().descending(true).apply(x),
        ]
    })?;
    check("totals", &numbers(), |x, y| {
        let third = x / 4;
        vec![
            sum(third),
            Prod::new().axis(0).apply(x),
            Cumsum::new().axis(1).apply(x),
            Cumprod::new().axis(1).apply(third),
            matmul(third, swapaxes(y, 1, 2)),
        ]
    })?;
    check("normalization", &FLOATS, |x, _| {
        vec![softmax(x), LogSoftmax::new().axis(1).apply(x), layer_norm(x, None, None), rms_norm(x, None)]
    })
}

#[test]
fn windows_and_their_gradients() -> Result<()> {
    check("windows", &FLOATS, |x, y| {
        let (image, filters) = (reshape(concat([x, y, x]), [1, 2, 6, 6]), reshape(y, [4, 1, 2, 3]));
        let results = [
            Conv2d::new().groups(2).stride(2).padding(1).apply((image, filters, None)),
            Conv1d::new().dilation(2).padding(2).apply((x, y, None)),
            ConvTranspose2d::new().stride(2).output_padding(1).apply((image, reshape(y, [2, 2, 3, 2]), None)),
            MaxPool2d::new(3).stride(2).padding(1).ceil_mode(true).apply(image),
            AvgPool2d::new(3).stride(2).padding(1).apply(image),
            Slice::new().axis(3).step(-2).apply(image),
        ];
        let with_gradients = |result: Tensor| {
            let (dx, dy) = grad(sum(square(result)) / 16, (x, y));
            [result, dx, dy]
        };
        results.into_iter().flat_map(with_gradients).collect()
    })
}

#[custom_op(domain = "test.export", signature = (x: T[..s]) -> T[..s])]
struct Halved;

impl Expand for Halved {
    fn expand(&self, x: Tensor) -> Tensor {
        x / 2
    }
}

#[test]
fn control_flow_and_ops_that_expand() -> Result<()> {
    check("control", &[F32, I32], |x, y| {
        let twice = popart::Subgraph::new("twice", &[x.info()], |inputs| vec![inputs[0] * 2 + y]);
        let choose = |x: Tensor| cond(less(sum(x), sum(y)), || x + 3, || halved(x));
        let (rounds, grown) =
            while_loop((Tensor::from(0), abs(x)), |(_, x)| less(sum(x), 500), |(n, x)| (n + 1, x * 2));
        let (first, second) = repeat(3, (x, y), |(a, b)| (b, a));
        vec![
            choose(x),
            choose(x + 9),
            repeat(4, x, choose),
            repeat(0, x, choose),
            rounds,
            grown,
            first,
            second,
            twice.call(&twice.repeat(2, &[x]))[0],
        ]
    })?;
    check("loops", &[F32], |x, y| {
        let looped = repeat(3, x, |x| cond(less(sum(x), 0), || tanh(x * y), || x - y));
        vec![looped, grad(sum(looped), y), attention(x, y, y, None, None), dropout(x, 0.5)]
    })?;
    // No other runtime draws the same numbers, but their mean must be a half.
    check("random", &[F32], |x, _| vec![x, less(abs(mean(random_uniform([10_000])) - 0.5), 0.05)])
}
