//! Outlining saves code, changes no value, and leaves each layer its own cost.

use std::collections::BTreeMap;

use popart::prelude::*;
use popart::{Arrays, Chip, Hyperparameter, IpuModel, Lamb, Model, Profile, Update, UpdateRule};

use super::{chip, model, profile, session};
use crate::common::assert_fails;

const ROWS: usize = 16;
const WIDTH: usize = 32;

graph! {
    fn block(x: f32[ROWS, WIDTH]) -> f32[ROWS, WIDTH] {
        let hidden = gelu(nn::linear(nn::layer_norm(x) as "norm", 2 * WIDTH) as "up");
        x + dropout(nn::linear(hidden, WIDTH) as "down", 0.25)
    }

    /// This many blocks on each of two chips.
    fn blocks(mut x: f32[ROWS, WIDTH], count: usize) -> f32[] {
        for index in 0..2 * count {
            #[ipu(index / count)]
            {
                #[recompute]
                {
                    x = block(x) as "layer.{index}";
                }
            }
        }
        mean(square(x))
    }

    fn looped(x: f32[ROWS, WIDTH]) -> f32[ROWS, WIDTH] {
        repeat(3, x, |mut x| {
            for index in 0..6 {
                x = block(x) as "layer.{index}";
            }
            x
        })
    }

    fn product(x: f32[rows, width]) -> f32[rows, width] {
        var w: f32[width, width] = init::lecun_normal();
        x @ w
    }

    fn products(mut x: f32[rows, width], count: usize) -> f32[rows, width] {
        for index in 0..count {
            x = product(x) as "layer.{index}";
        }
        x
    }

    /// Each layer's result is kept, so the peak is in the last.
    fn keeping(mut x: f32[256, 256]) -> f32[256, 256] {
        let mut kept = Vec::new();
        for index in 0..8 {
            x = product(softmax(x)) as "layer.{index}";
            kept.push(x);
        }
        kept.into_iter().rev().fold(x, |sum, x| sum + x)
    }

    fn two_stages(x: f32[256, 256]) -> f32[] {
        #[ipu(0)]
        let hidden = {
            #[recompute]
            {
                [192, 160, 128, 96, 8].into_iter().fold(x, |x, width| nn::linear(softmax(x), width) as "layer.0.{width}")
            }
        };
        #[ipu(1)]
        { mean(square(hidden)) }
    }

    fn half_layers(mut x: f16[256, 256]) -> f16[] {
        for index in 0..6 {
            x = gelu(nn::layer_norm(nn::linear(x, 256) as "{index}.linear") as "{index}.norm");
        }
        mean(square(x))
    }

    fn products_loss(x: f32[256, 256], count: usize) -> f32[] {
        mean(products(x, count))
    }
}

fn outlining(enable_outlining: bool) -> SessionOptions {
    let mut options = SessionOptions::default();
    options.enable_outlining = enable_outlining;
    options
}

fn random(shape: &[usize], seed: u64) -> ArrayD<f32> {
    let mut random = fastrand::Rng::with_seed(seed);
    ArrayD::from_shape_simple_fn(shape, || random.f32() - 0.5)
}

/// The code and the vertex state of all tiles.
fn code(profile: &Profile) -> usize {
    profile.memory.tiles.iter().map(|tile| tile.code + tile.vertex_state).sum()
}

fn pipeline(count: usize, mut options: SessionOptions) -> TrainingSession {
    (options.enable_pipelining, options.training.accumulation_factor) = (true, 4);
    let device = Device::ipu(IpuModel::new(Chip::Gc200).with_tiles(64).with_ipus(2));
    TrainingSession::builder(blocks::model(count), Lamb::new(0.01).clip_norm(0.1), &device)
        .options(options)
        .build()
        .unwrap()
}

#[test]
fn the_layers_of_a_pipeline_share_their_code() {
    let [inline, outlined] =
        [false, true].map(|on| [2, 6].map(|count| pipeline(count, outlining(on)).profile().unwrap()));
    let growth = |[few, many]: &[Profile; 2]| code(many) - code(few);
    assert!(growth(&outlined) * 2 < growth(&inline), "{} and {}", growth(&outlined), growth(&inline));
    assert!(outlined[1].memory.max_tile_bytes < inline[1].memory.max_tile_bytes);
    assert_eq!(outlined[1].stages.len(), inline[1].stages.len());
}

#[test]
fn a_pipeline_trains_to_the_same_bits() {
    for (precision, rounding) in [(None, "false"), (Some(DataType::F16), "false"), (Some(DataType::F16), "true")] {
        let [inline, outlined] = [false, true].map(|on| -> [Arrays; 2] {
            let mut options = outlining(on);
            options.training.mixed_precision = precision;
            options.engine_options.insert("prng.enableStochasticRounding".into(), rounding.into());
            let mut session = pipeline(3, options);
            let mut run = |seed| session.run(StepIo::new().input("x", &random(&[4, ROWS, WIDTH], seed))).unwrap();
            run(1);
            [run(2), session.read_weights().unwrap()]
        });
        assert!(inline == outlined, "{precision:?}, {rounding}");
    }
}

#[test]
fn a_recomputed_layer_shares_the_code_of_its_forward_pass() {
    // The first chip has no two products alike, and runs them in two stages.
    let [inline, outlined] = [false, true].map(|on| {
        let mut options = outlining(on);
        (options.enable_pipelining, options.training.accumulation_factor) = (true, 4);
        let device = Device::ipu(IpuModel::new(Chip::Gc200).with_ipus(2));
        let builder = TrainingSession::builder(two_stages::model(), Sgd::new(0.1), &device);
        builder.options(options).build().unwrap().profile().unwrap()
    });
    let products = |profile: &Profile| -> usize {
        let ops = profile.ops.iter().filter(|op| op.name == "matmul" && op.layer.starts_with("layer.0"));
        ops.map(|op| op.code_bytes).sum()
    };
    assert!(products(&outlined) < products(&inline), "{} and {}", products(&outlined), products(&inline));
}

#[test]
fn the_layers_in_a_loop_share_their_code() {
    let [inline, outlined] = [false, true].map(|on| {
        let mut session = session(&looped::model(), &chip(64), outlining(on));
        (session.call::<ArrayD<f32>>(&random(&[ROWS, WIDTH], 0)).unwrap(), code(&session.profile().unwrap()))
    });
    assert_eq!(inline.0, outlined.0);
    assert!(outlined.1 < inline.1, "{} and {}", outlined.1, inline.1);
}

fn products_profile(shape: [usize; 2], count: usize, tiles: usize, on: bool) -> Profile {
    let shapes = popart::InputShapeInfo::new().with("x", TensorInfo::new(DataType::F32, shape));
    let builder = InferenceSession::builder(products::model(count), &chip(tiles)).input_shape_info(shapes);
    builder.options(outlining(on)).build().unwrap().profile().unwrap()
}

#[test]
fn bare_products_share_their_code_unless_their_weights_cost_more_to_copy() {
    let [inline, outlined] = [false, true].map(|on| products_profile([256, 256], 12, 1472, on));
    assert!(code(&outlined) < code(&inline) * 3 / 4 && outlined.memory.max_tile_bytes < inline.memory.max_tile_bytes);
    let [inline, outlined] = [false, true].map(|on| products_profile([16, 1024], 3, 64, on));
    assert_eq!(inline, outlined);
}

#[test]
fn a_call_keeps_no_widened_activation_for_the_backward_pass() {
    let [inline, outlined] = [false, true].map(|on| {
        let builder = TrainingSession::builder(half_layers::model(), Sgd::new(0.1), &chip(256));
        builder.options(outlining(on)).build().unwrap().profile().unwrap()
    });
    let temporaries = |profile: &Profile| profile.memory.tiles.iter().map(|tile| tile.temporaries).sum::<usize>();
    // A call may copy a weight and an activation.
    let (expected, found) = (temporaries(&inline) + 2 * 256 * 256 * 2, temporaries(&outlined));
    assert!(code(&outlined) < code(&inline) && found <= expected, "{found} and {expected}");
}

/// Signed momentum, scaled by the ratio of the weight's mean size to the gradient's.
struct Signum;

impl UpdateRule for Signum {
    fn hyperparameters(&self) -> Vec<Hyperparameter> {
        vec![Hyperparameter::new("learning_rate", 0.1)]
    }

    fn update(&self, weight: Tensor, gradient: Tensor, update: &Update<'_>) -> Tensor {
        let velocity = update.state("velocity", |velocity| velocity * 0.5 + gradient);
        weight - ops::sign(velocity) * (mean(abs(weight)) / mean(abs(gradient)) * update.get("learning_rate"))
    }
}

#[test]
fn weights_of_one_shape_share_their_update() {
    let [inline, outlined] = [false, true].map(|on| {
        let builder = TrainingSession::builder(products_loss::model(12), Signum, &chip(1472));
        builder.options(outlining(on)).build().unwrap().profile().unwrap()
    });
    let updates = |profile: &Profile| -> usize {
        profile.ops.iter().filter(|op| op.name == "update").map(|op| op.code_bytes).sum()
    };
    assert!(updates(&outlined) < updates(&inline), "{} and {}", updates(&outlined), updates(&inline));
    assert!(outlined.memory.max_tile_bytes < inline.memory.max_tile_bytes);
}

#[test]
fn each_layer_is_credited_with_its_own_cost() {
    // The compute cycles of some steps, by op.
    let costs = |profile: &Profile, is_counted: fn(&str) -> bool| {
        let mut costs = BTreeMap::<_, u64>::new();
        for step in profile.steps.iter().filter(|step| is_counted(&step.name)) {
            let op = &profile.ops[step.op];
            *costs.entry((op.layer.clone(), op.name.clone(), op.backward)).or_default() +=
                step.cycles.compute * step.runs;
        }
        costs
    };
    let [inline, outlined] = [false, true].map(|on| pipeline(3, outlining(on)).profile().unwrap());
    assert!(code(&outlined) < code(&inline) && outlined.ops.iter().all(|op| op.name != "call"));
    // A function has the layouts of its first call, so what is rearranged may differ.
    let [inline, outlined] = [&inline, &outlined].map(|it| costs(it, |step| step.starts_with("Amp")));
    for layer in (0..6).flat_map(|index| ["up", "down"].map(|part| format!("layer.{index}.{part}"))) {
        for backward in [false, true] {
            let key = (layer.clone(), "matmul".to_owned(), backward);
            assert_eq!(inline[&key], outlined[&key], "{key:?}");
        }
    }

    let [inline, outlined] = [false, true].map(|on| products_profile([256, 256], 12, 1472, on));
    let [expected, found] = [&inline, &outlined].map(|it| costs(it, |step| step != "Copy"));
    assert_eq!(expected, found);
    let layers: Vec<_> = outlined.ops.iter().filter(|op| op.name == "matmul").collect();
    assert_eq!(Vec::from_iter(layers.iter().map(|op| op.runs)), [1; 12]);
    assert!(layers.iter().all(|op| op.code_bytes * 2 > layers[0].code_bytes));
}

#[test]
fn what_is_alive_in_a_function_belongs_to_the_layer_that_calls_it() {
    let [inline, outlined] = [false, true].map(|on| profile(&keeping::model(), &chip(1472), outlining(on)));
    assert!(code(&outlined) < code(&inline));
    let names = Vec::from_iter(outlined.memory.alive_at_peak.iter().map(|it| &*it.name));
    assert!(names.iter().any(|it| it.starts_with("exchange buffers") && it.ends_with(" in layer.7")), "{names:?}");
    assert!(names.iter().any(|it| it.starts_with("copy of layer.7.w")), "{names:?}");
}

#[test]
fn an_error_in_shared_code_blames_the_line_that_called_it() {
    let look_up = |x: Tensor, rows: Tensor| ops::embedding(softmax(softmax(softmax(x))), cast(rows, DataType::I32));
    let model = model(DataType::F32, &[&[8, 64], &[8], &[8]], |x| {
        let first = look_up(x[0], x[1]);
        vec![ops::embedding(softmax(softmax(softmax(first))), cast(x[2], DataType::I32))]
    });
    let line = format!("outlining.rs:{}", line!() - 2);
    let mut session = session(&model, &chip(64), outlining(true));
    assert!(session.program().unwrap().to_string().contains("call "));
    let rows = |row: f32| Array1::from_elem(8, row);
    assert_fails(session.call::<ArrayD<f32>>((&random(&[8, 64], 0), &rows(1.), &rows(99.))), &[&line, "99"]);
}

#[test]
fn products_of_8_bit_floats_stay_whole() {
    let scaled = |x: Tensor, scale: f64| cast(cast(x, DataType::F8E4M3FNUZ), DataType::F16) * scale;
    let model = model(DataType::F16, &[&[64, 64], &[64, 64]], |x| {
        let weights = |layer: usize| scaled(x[1] * (layer + 1) as f64, [0.25, 0.3][layer % 2]);
        vec![(0..8).fold(x[0], |x, layer| softmax(softmax(matmul(scaled(x, 0.5), weights(layer)))))]
    });
    let inputs = [1, 2].map(|seed| random(&[64, 64], seed).mapv(f16::from_f32));
    let [inline, outlined] = [false, true].map(|on| {
        let mut session = session(&model, &Device::ipu(IpuModel::new(Chip::C600).with_tiles(64)), outlining(on));
        (session.call::<ArrayD<f16>>((&inputs[0], &inputs[1])).unwrap(), session.profile().unwrap())
    });
    assert_eq!(inline.0, outlined.0);
    let products = outlined.1.steps.iter().filter(|step| step.name.starts_with("Amp<f8e")).count();
    assert!(products == 8 && code(&outlined.1) < code(&inline.1), "{products}");
}

/// Repeats of a few random ops, which read each other's results, and those of earlier repeats, through views.
fn repetitive(seed: u64) -> Model {
    model(DataType::F16, &[&[32, 32], &[32, 32], &[]], |inputs| {
        let (mut random, mut values) = (fastrand::Rng::with_seed(seed), inputs[..2].to_vec());
        let motifs: Vec<Vec<_>> = (0..3)
            .map(|_| {
                (0..random.usize(2..9)).map(|_| [random.usize(..9), random.usize(1..3), random.usize(1..7)]).collect()
            })
            .collect();
        for round in 0..10 {
            for &[op, near, far] in &motifs[random.usize(..3)] {
                let far = if random.usize(..12) == 0 { random.usize(1..30) } else { far };
                let [a, b] = [near, far].map(|distance| values[values.len().saturating_sub(distance)]);
                values.push(match op {
                    0 => tanh(matmul(a, b)),
                    1 => softmax(matmul(transpose(a), b)),
                    2 => tanh(matmul(a, transpose(b))),
                    3 => tanh(a + b * (round % 3) as f64),
                    4 => a * inputs[2] - inputs[1],
                    5 => reshape(softmax(reshape(a, [16, 64])), [32, 32]),
                    6 => a * tanh(mean(b) + inputs[2]),
                    7 => transpose(a),
                    _ => reshape(tanh(cumsum(a)), [32, 32]),
                });
            }
        }
        let last = values[values.len() - 1];
        (0..4).map(|_| values[random.usize(2..values.len())]).chain([last]).collect()
    })
}

#[test]
fn generated_repeats_keep_their_bits() {
    let inputs = [random(&[32, 32], 1), random(&[32, 32], 2), random(&[], 3)].map(|it| it.mapv(f16::from_f32));
    let mut outlined_programs = 0;
    for seed in 0..40 {
        let [inline, outlined] = [false, true].map(|on| {
            let mut options = outlining(on);
            options.engine_options.insert("prng.enableStochasticRounding".into(), (seed % 4 == 0).to_string());
            let mut session = session(&repetitive(seed), &chip(32), options);
            outlined_programs += usize::from(session.program().unwrap().to_string().contains("call "));
            session.run(StepIo::new().input("x0", &inputs[0]).input("x1", &inputs[1]).input("x2", &inputs[2])).unwrap()
        });
        assert!(inline == outlined, "seed {seed}");
    }
    assert!(outlined_programs > 20, "{outlined_programs}");
}
