//! Marks for one op or block: partials, memory proportions and remote variables.

use popart::prelude::*;
use popart::{
    Builder, Chip, DataType, IpuModel, Model, Profile, Recomputation, Result, Subgraph, TensorInfo, memory_proportion,
    onnx, partials, remote,
};

use super::{chip, model, product_options, profile, session};
use crate::common::assert_fails;

const DEPTH: usize = 1040;
/// The sum of a row of [`terms`], and what is left of it with partials in `f16`, which steps by 2 from 2048.
const EXACT: f32 = 2080.0;
const ROUNDED: f32 = 2048.0;

fn terms() -> Array2<f16> {
    Array2::from_shape_fn([32, DEPTH], |(_, column)| f16::from_f32(if column == 0 { 2048.0 } else { 1.0 / 32.0 }))
}

fn ones() -> Array2<f16> {
    Array2::from_elem([DEPTH, 16], f16::ONE)
}

/// The value that fills each output, on one tile.
fn sums(model: &Model, options: SessionOptions) -> Vec<f32> {
    let outputs: Vec<Array2<f16>> = session(model, &chip(1), options).call((&terms(), &ones())).unwrap();
    outputs.iter().map(filling).collect()
}

fn filling(array: &Array2<f16>) -> f32 {
    assert!(array.iter().all(|it| *it == array[[0, 0]]), "{array}");
    array[[0, 0]].to_f32()
}

#[custom_op(signature = <T: Float>(a: T[m, k], b: T[k, n]) -> T[m, n])]
struct CarefulProduct {}

graph! {
    impl Expand for CarefulProduct {
        fn expand(&self, (a, b): Self::Inputs) -> Tensor {
            #[partials(f32)] { a @ b }
        }
    }

    #[partials(f16)]
    #[memory_proportion(1.0 / parts as f64)]
    fn hasty(a: f16[m, k], b: f16[k, n], parts: usize = 2) -> f16[m, n] {
        if parts == 1 {
            return a @ b;
        }
        matmul(a, b)
    }

    fn variants(a: f16[32, DEPTH], b: f16[DEPTH, 16]) -> Vec<Tensor> {
        let plain = a @ b;
        #[partials(f16)]
        let half = a @ b;
        let nested = #[partials(f16)] { #[partials(f32)] { a @ b } };
        let expanded = #[partials(f16)] careful_product(a, b);
        let of_function = #[partials(f32)] hasty(a, b);
        vec![plain, half, nested, expanded, of_function, hasty(a, b, parts = 1)]
    }
}

#[test]
fn the_innermost_partials_hold_and_equal_products_stay_apart() -> Result<()> {
    let model = variants::model();
    let expected = [EXACT, ROUNDED, EXACT, EXACT, ROUNDED, ROUNDED];
    assert_eq!(sums(&model, SessionOptions::default()), expected);
    assert_eq!(sums(&model, product_options(&[("partialsType", "half")])), [&[ROUNDED], &expected[1..]].concat());

    let mut on_cpu = InferenceSession::new(&model, &Device::cpu())?;
    let outputs: Vec<Array2<f16>> = on_cpu.call((&terms(), &ones()))?;
    assert!(outputs.iter().all(|output| filling(output) == EXACT));

    let inputs = [[32, DEPTH], [DEPTH, 16]].map(|shape| TensorInfo::new(DataType::F16, shape));
    let loaded = onnx::from_bytes(&on_cpu.model_proto(&inputs)?)?;
    assert_eq!(sums(&loaded, SessionOptions::default()), expected);
    Ok(())
}

#[test]
fn a_subgraph_has_the_marks_of_each_call() {
    let model = model(DataType::F16, &[&[32, DEPTH], &[DEPTH, 16]], |x| {
        let infos = [x[0].info(), x[1].info()];
        let inner = Subgraph::new("inner", &infos, |x| vec![matmul(x[0], x[1])]);
        let outer = Subgraph::new("outer", &infos, |x| inner.call(x));
        [partials(DataType::F16, || outer.call(x)), outer.call(x)].concat()
    });
    assert_eq!(sums(&model, SessionOptions::default()), [ROUNDED, EXACT]);
}

graph! {
    /// The gradient of `w` is `terms @ 1`.
    fn weighted(terms: f16[32, DEPTH], data_type: DataType) -> f32[] {
        var w: f16[16, 32] = init::zeros();
        let y = #[ipu(0)] #[recompute] #[partials(data_type)] { w @ terms };
        #[ipu(1)] { sum(y as f32) }
    }

    /// Its layers could share their code, but for one's partials.
    fn stack(mut x: f16[64, 64], hasty: usize) -> f32[] {
        for index in 0..4 {
            let data_type = if index == hasty { DataType::F16 } else { DataType::F32 };
            x = #[ipu(index / 2)] #[recompute] #[partials(data_type)] layer(x) as "{index}";
        }
        mean(x as f32)
    }

    fn layer(x: f16[64, 64]) -> f16[64, 64] {
        var w: f16[64, 64] = init::lecun_normal();
        sin(tanh(sin(x @ w)))
    }
}

fn two_chips(tiles: usize) -> Device {
    Device::ipu(IpuModel::new(Chip::Gc200).with_tiles(tiles).with_ipus(2))
}

#[test]
fn a_gradient_has_its_products_partials() -> Result<()> {
    for (data_type, sum) in [(DataType::F16, ROUNDED), (DataType::F32, EXACT)] {
        let mut session = TrainingSession::new(weighted::model(data_type), Sgd::new(1.0), &two_chips(1))?;
        session.step(terms())?;
        assert_eq!(session.read_weights()?["w"], Array2::from_elem([16, 32], f16::from_f32(-sum)).into());
    }
    Ok(())
}

#[test]
fn partials_hold_through_recomputation_outlining_and_pipelines() -> Result<()> {
    for (pipelines, outlines) in [(false, false), (false, true), (true, true)] {
        let half_products = |hasty| -> Result<u64> {
            let mut options = SessionOptions::default();
            (options.enable_pipelining, options.enable_outlining) = (pipelines, outlines);
            options.training.accumulation_factor = 4;
            options.training.recomputation = Recomputation::Marked;
            let builder = TrainingSession::builder(stack::model(hasty), Sgd::new(0.1), &two_chips(4));
            let profile = builder.options(options).build()?.profile()?;
            Ok(profile.steps.iter().filter(|step| step.name.contains("<f16, f16>")).map(|step| step.runs).sum())
        };
        // A layer's product runs, runs again, and has two gradients, of which the first layer needs one.
        let batches = if pipelines { 4 } else { 1 };
        for (hasty, products) in [(0, 3), (1, 4), (3, 4), (4, 0)] {
            assert_eq!(half_products(hasty)?, products * batches, "{hasty} {pipelines} {outlines}");
        }
    }
    Ok(())
}

#[test]
fn a_memory_proportion_plans_its_products_as_the_option_would() -> Result<()> {
    let with_gradients = |proportion: Option<f64>| {
        model(DataType::F32, &[&[256, 256], &[256, 256]], |x| {
            let product = || matmul(x[0], x[1]);
            let y = match proportion {
                Some(proportion) => memory_proportion(0.9, || memory_proportion(proportion, product)),
                None => product(),
            };
            popart::grad(sum(y * y), x.to_vec())
        })
    };
    let figures = |profile: Profile| (profile.cycles.total, profile.memory.max_tile_bytes);
    let of = |model: &Model, option| {
        figures(profile(model, &chip(16), product_options(&[("availableMemoryProportion", option)])))
    };
    let (tight, roomy) = (of(&with_gradients(None), "0.03125"), of(&with_gradients(None), "0.75"));
    assert!(tight.0 > roomy.0 && tight.1 < roomy.1, "{tight:?} {roomy:?}");
    assert_eq!(of(&with_gradients(Some(0.03125)), "0.75"), tight);
    assert_eq!(of(&with_gradients(Some(0.75)), "0.03125"), roomy);
    Ok(())
}

#[test]
fn values_out_of_range_are_refused() {
    let built = |body: &dyn Fn(Tensor) -> Tensor| {
        let mut builder = Builder::new();
        let y = body(builder.input("x", TensorInfo::new(DataType::F16, [2, 2])));
        builder.output("y", y);
        builder.finish()
    };
    for proportion in [-0.1, 1.5, f64::NAN] {
        let result = built(&|x| memory_proportion(proportion, || matmul(x, x)));
        assert_fails(result, &["memory_proportion", "from 0 to 1", "marks.rs"]);
    }
    assert_fails(built(&|x| partials(DataType::BF16, || matmul(x, x))), &["bf16, but must be f16 or f32", "marks.rs"]);
}

graph! {
    fn offloaded(x: f32[2, 2]) -> f32[2, 2] {
        #[remote]
        var far: f32[2, 2] = init::ones();
        var near: f32[2, 2] = init::ones();
        #[remote] #[memory_proportion(0.25)] { x @ far @ near }
    }
}

#[test]
fn remote_marks_the_variables_that_are_declared_in_it_and_survives_an_export() -> Result<()> {
    let mut builder = Builder::new();
    let x = builder.input("x", TensorInfo::new(DataType::F32, [2, 2]));
    let y = offloaded(x) + remote(|| builder.weight("bias", array![1_f32, 2.]));
    builder.output("y", y);
    let written = builder.ir()?.to_string();

    let loaded = onnx::from_bytes(&builder.model_proto()?)?;
    let mut builder = Builder::new();
    let x = builder.input("x", TensorInfo::new(DataType::F32, [2, 2]));
    loaded.call(&[("x", x)]);
    for text in [written, builder.ir()?.to_string()] {
        let lines = |mark| Vec::from_iter(text.lines().filter(|line| line.contains(mark)).map(str::trim));
        let remote = lines("#[remote]");
        assert!(remote.len() == 2 && remote[0].starts_with("%far") && remote[1].starts_with("%bias"), "{text}");
        assert_eq!(lines("#[memory_proportion(0.25)]").len(), 2, "{text}");
    }
    Ok(())
}

#[test]
fn a_quantised_weight_stays_remote_through_an_export() -> Result<()> {
    let x = TensorInfo::new(DataType::F32, [1, 32]);
    let mut builder = Builder::new();
    let init = init::ones().quantized(popart::Quantization::int8());
    let w = remote(|| builder.variable(popart::VariableKind::Weight, "w", x.with_shape([32, 256]), init));
    let y = matmul(builder.input("x", x.clone()), w);
    builder.output("y", y);
    let bytes = InferenceSession::new(builder.finish()?, &Device::cpu())?.model_proto(std::slice::from_ref(&x))?;
    let text = onnx::from_bytes(&bytes)?.ir(&[x])?.to_string();
    assert_eq!(text.matches("#[remote]").count(), 2, "{text}");
    Ok(())
}
