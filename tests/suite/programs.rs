//! Compiled programs: their printed form, the switch of each rewrite, and attention at any length.

use popart::ndarray::{Axis, IxDyn, s};
use popart::prelude::*;
use popart::{Model, Pattern, Patterns, Result, TensorData};

fn random(seed: u64, shape: &[usize]) -> ArrayD<f32> {
    let mut rng = fastrand::Rng::with_seed(seed);
    ArrayD::from_shape_simple_fn(IxDyn(shape), || rng.f32() * 2. - 1.)
}

/// The printed program and the result.
fn run(model: &Model, patterns: Patterns, inputs: &[TensorData]) -> Result<(String, ArrayD<f32>)> {
    let mut options = SessionOptions::default();
    options.patterns = patterns;
    let mut session = InferenceSession::builder(model, &Device::cpu()).options(options).build()?;
    let result = session.call(inputs)?;
    Ok((session.program()?, result))
}

#[track_caller]
fn assert_close(found: &ArrayD<f32>, expected: &ArrayD<f32>, tolerance: f32) {
    assert_eq!(found.shape(), expected.shape());
    let scale = expected.fold(1f32, |scale, x| scale.max(x.abs()));
    found.iter().zip(expected).for_each(|(a, b)| assert!((a - b).abs() <= tolerance * scale, "{a} for {b}"));
}

/// A model of one input, whose weights are random.
fn model(shape: &[usize], body: impl FnOnce(Tensor, &mut dyn FnMut(&[usize]) -> Tensor) -> Tensor) -> Result<Model> {
    let (mut builder, mut count) = (Builder::new(), 0);
    let x = builder.input("x", TensorInfo::new(DataType::F32, shape));
    let y = body(x, &mut |shape| {
        count += 1;
        builder.weight(&format!("w{count}"), random(count, shape))
    });
    builder.output("y", y);
    builder.finish()
}

#[test]
fn a_program_prints_one_task_a_line() -> Result<()> {
    let line = line!() + 1;
    let layer = model(&[2, 8], |x, weight| relu(matmul(x, weight(&[8, 1])) + weight(&[1])))?;
    let (text, _) = run(&layer, Patterns::default(), &[random(0, &[2, 8]).into()])?;
    let lines: Vec<_> = text.lines().map(|line| line.split_once("  // ").unwrap_or((line, ""))).collect();
    let task = "    %5: f32[2, 1] = Clamp(MatMul<unpacked>(%x: f32[2, 8], %w1: f32[8, 1]) + %w2: f32[1], 0.0, inf)";
    assert!(
        lines[0].0.starts_with("program ") && lines[0].0.ends_with("(%x: f32[2, 8]) -> (%y: f32[2, 1]) {"),
        "{text}"
    );
    assert_eq!([lines[1].0, lines[2].0, lines[3].0], [task, "    %y: f32[2, 1] = Copy(%5: f32[2, 1])", "}"]);
    for op in ["matmul", "add", "relu"] {
        assert!(lines[1].1.contains(&format!("{op} at {}:{line}:", file!())), "{text}");
    }
    Ok(())
}

#[test]
fn equal_programs_have_one_hash() -> Result<()> {
    let hash = |factor: f32, length: usize| {
        let (text, _) =
            run(&model(&[length], |x, _| sin(x) * factor)?, Patterns::default(), &[random(0, &[length]).into()])?;
        Ok::<_, popart::Error>(text[..text.find('(').unwrap()].to_owned())
    };
    assert_eq!(hash(2., 3)?, hash(2., 3)?);
    assert!(hash(2., 3)? != hash(3., 3)? && hash(2., 3)? != hash(2., 4)?);
    Ok(())
}

#[test]
fn each_rewrite_is_switched_off_alone() -> Result<()> {
    type Body = fn(Tensor, &mut dyn FnMut(&[usize]) -> Tensor) -> Tensor;
    let convolution: Body = |x, weight| ops::Conv2d::new().padding([1, 1]).apply((x, weight(&[32, 32, 3, 3]), None));
    let padded_sum: Body = |x, _| ops::Pad::new([[0, 2]]).apply(sin(x)) + ops::Pad::new([[2, 0]]).apply(cos(x));
    fn dequantized(x: Tensor) -> Tensor {
        cast(cast(x * 50., DataType::I8), DataType::F32) * 0.5
    }
    let (image, matrix) = (&[1, 32, 24, 24][..], &[6, 20][..]);
    // A rewrite, a model, and what its program has only with the rewrite on, or else (after `!`) only with it off.
    let cases: [(&str, &[usize], Body, &str); _] = [
        ("fold_constants", matrix, |x, _| x + sin(constant(array![1f32])), "!Sin("),
        ("common_subexpressions", matrix, |x, _| sin(x) * sin(x), "Mul($0, $0)"),
        (
            "merge_views",
            matrix,
            |x, _| reshape(reshape(transpose(x), [120]), [20, 6]) + transpose(x),
            "Add(%x: f32[6, 20], %x",
        ),
        ("implicit_broadcasts", &[20], |x, _| sin(broadcast_to(x, [6, 20])), "Sin(%x: f32[20])"),
        ("identities", matrix, |x, _| sin(x) * 1., "!Mul("),
        ("constant_branches", matrix, |x, _| cond(constant(arr0(true)), || sin(x), || cos(x)), "!Cos("),
        ("strided_views", matrix, |x, _| matmul(x, transpose(x)), "!Contiguous("),
        ("sink_transposes", &[40, 50], |x, _| transpose(sin(transpose(x))), "!Contiguous("),
        ("attention", matrix, |x, _| attention(x, x, x, None, None), "Attention<"),
        ("attention", matrix, |x, _| matmul(softmax(matmul(x, transpose(x))), x), "Attention<"),
        (
            "recurrence",
            &[5, 2, 3],
            |x, weight| ops::Rnn::new().apply((x, weight(&[4, 3]), weight(&[4, 4]), None, None, None)).0,
            "Recurrence",
        ),
        ("norms", matrix, |x, _| x / sqrt(ops::Mean::new().axis(-1).keepdims(true).apply(x * x) + 0.1), "Normalize"),
        (
            "softmax",
            matrix,
            |x, _| {
                let powers = exp(x - ops::Max::new().axis(-1).keepdims(true).apply(x));
                powers / ops::Sum::new().axis(-1).keepdims(true).apply(powers)
            },
            "Softmax",
        ),
        ("gelu", matrix, |x, _| x * (erf(x / std::f32::consts::SQRT_2) + 1.) * 0.5, "Gelu("),
        ("leaky_relu", matrix, |x, _| ops::leaky_relu(x), "!Select("),
        ("powers", matrix, |x, _| power(x, constant(array![3f32])), "!Pow("),
        ("joined_products", &[2], padded_sum, "Concat"),
        (
            "folded_batch_norm",
            &[1, 32, 6, 6],
            |x, weight| ops::Conv2d::new().apply((x, weight(&[8, 32, 1, 1]), None)) * weight(&[8, 1, 1]),
            "!= Mul(Conv<",
        ),
        (
            "half_weights",
            matrix,
            |x, _| matmul(x, cast(cast(transpose(sin(x)), DataType::F16), DataType::F32)),
            "!Cast(F32)",
        ),
        (
            "keep_quantized",
            matrix,
            |x, _| cast(cast(ops::round(dequantized(x) / 0.5), DataType::I8), DataType::F32),
            "!Round(",
        ),
        ("quantized_weights", matrix, |x, weight| matmul(x, dequantized(weight(&[20, 4]))), "BlockMatMul<"),
        ("integer_products", matrix, |x, _| matmul(dequantized(x), transpose(dequantized(x))), "IntegerConv<"),
        ("mul_add", matrix, |x, _| cast(cast(x, DataType::F64) * 0.5 + 2., DataType::F32), "MulAdd("),
        ("precompute_weights", matrix, |x, weight| x + exp(weight(&[20])), "once "),
        ("fuse_elementwise", matrix, |x, _| sin(cos(x)), "Sin(Cos("),
        ("fuse_epilogues", matrix, |x, weight| tanh(matmul(x, weight(&[20, 4]))), "Tanh(MatMul<"),
        (
            "mixed_precision",
            matrix,
            |x, _| {
                let signs = cast(ops::sign(x), DataType::BF16);
                cast(matmul(signs, transpose(signs)), DataType::F32)
            },
            "!Cast(BF16)",
        ),
        ("simpler_windows", image, |x, _| ops::MaxPool2d::new([24]).apply(x), "Reduce<"),
        ("planar", &[1, 32, 40, 40], |x, _| ops::MaxPool2d::new([2]).apply(x), "NCHW"),
        ("channels_last", image, convolution, "NHWC"),
        ("winograd", image, convolution, "Winograd"),
        ("pack_weights", matrix, |x, weight| matmul(x, weight(&[20, 4])), "PackMatrix"),
    ];
    for (name, shape, body, sign) in cases {
        let (model, x) = (model(shape, body)?, [random(0, shape).into()]);
        let (on, found) = run(&model, Patterns::default(), &x)?;
        let (off, expected) = run(&model, Patterns::default().with(name, false), &x)?;
        let (sign, has, lacks) = sign.strip_prefix('!').map_or((sign, &on, &off), |sign| (sign, &off, &on));
        assert!(has.contains(sign) && !lacks.contains(sign), "{name}\n{on}\n{off}");
        assert_close(&found, &expected, 1e-4);
    }
    let (names, documented) = (Patterns::names(), include_str!("../../docs/options.md"));
    let built_in = &names[..=names.iter().position(|name| *name == "pack_weights").unwrap()];
    for name in built_in {
        assert!(cases.iter().any(|case| case.0 == *name) && documented.contains(&format!("`{name}`")), "{name}");
    }
    Ok(())
}

#[test]
fn switching_one_rewrite_changes_no_other() -> Result<()> {
    let (model, x) =
        (model(&[6, 20], |x, weight| sin(cos(matmul(x, weight(&[20, 4])))))?, [random(0, &[6, 20]).into()]);
    let (plain, _) = run(&model, Patterns::none(), &x)?;
    assert!([" = MatMul<unpacked>(", " = Cos(%", " = Sin(%"].iter().all(|task| plain.contains(task)), "{plain}");
    assert_eq!(run(&model, Patterns::none().with("identities", false), &x)?.0, plain);
    let (maps, _) = run(&model, Patterns::none().with("fuse_elementwise", true), &x)?;
    assert!(maps.contains(" = MatMul<unpacked>(") && maps.contains(" = Sin(Cos(%"), "{maps}");
    Ok(())
}

popart::register!(Pattern::new("gelu", |y| y.made_by::<ops::Tan>().map(|(_, x)| sin(x) / cos(x))).opt_in());

#[test]
fn a_users_pattern_may_have_a_built_in_name() -> Result<()> {
    let (model, x) = (model(&[3], |x, _| ops::tan(x))?, [random(0, &[3]).into()]);
    assert!(run(&model, Patterns::default(), &x)?.0.contains("Tan("));
    assert!(run(&model, Patterns::default().with("gelu", true), &x)?.0.contains("Div(Sin("));
    assert_eq!(Patterns::names().iter().filter(|name| **name == "gelu").count(), 1);
    Ok(())
}

/// Causal attention of `[heads, positions, depth]` for one query, by its definition.
fn attended([q, k, v]: &[ArrayD<f32>; 3], head: usize, query: usize, offset: i64) -> ArrayD<f32> {
    let (shared, seen) =
        (head / (q.shape()[0] / k.shape()[0]), (query as i64 + offset + 1).clamp(0, k.shape()[1] as i64));
    let [keys, values] = [k, v].map(|x| x.slice(s![shared, ..seen as usize, ..]).mapv(f64::from));
    let weights = (keys.dot(&q.slice(s![head, query, ..]).mapv(f64::from)) / (q.shape()[2] as f64).sqrt()).exp();
    (weights.dot(&values) / weights.sum().max(f64::MIN_POSITIVE)).mapv(|x| x as f32).into_dyn()
}

#[test]
fn causal_attention_needs_no_mask_at_any_length() -> Result<()> {
    use DataType::*;
    for (queries, keys, offset, data_type) in [
        (2100, 2100, None, F32),
        (70, 3000, Some(1500), F32),
        (1, 300, Some(40), F32),
        (9, 11, Some(-3), F32),
        (9, 11, Some(i64::MAX / 2), F32),
        (50, 600, Some(100), F16),
        (50, 50, None, BF16),
    ] {
        let arrays = [random(1, &[4, queries, 8]), random(2, &[2, keys, 8]), random(3, &[2, keys, 6])];
        let mut builder = Builder::new();
        let [q, k, v] = [0, 1, 2].map(|at| builder.input(&format!("x{at}"), TensorInfo::new(F32, arrays[at].shape())));
        let [q, k, v] = [q, k, v].map(|x| cast(x, data_type));
        let position = offset.map(|_| builder.input("offset", TensorInfo::new(I64, [])));
        builder.output("y", cast(ops::Attention::new().causal(true).apply((q, k, v, None, position)), F32));
        let inputs: Vec<_> = arrays.iter().map(TensorData::from).chain(offset.map(|it| arr0(it).into())).collect();
        let (text, y) = run(&builder.finish()?, Patterns::default(), &inputs)?;

        let causal = if offset.is_some() { "causal from offset" } else { "causal from 0" };
        assert!(
            text.contains(causal) && !text.contains("bool") && !text.contains(&format!("{queries}, {keys}]")),
            "{text}"
        );
        for (head, query) in (0..4).flat_map(|head| [0, queries / 3, queries - 1].map(|query| (head, query))) {
            let found = y.index_axis(Axis(0), head).index_axis(Axis(0), query).to_owned();
            let tolerance = if data_type == F32 { 1e-5 } else { 2e-2 };
            assert_close(&found, &attended(&arrays, head, query, offset.unwrap_or(0)), tolerance);
        }
    }
    Ok(())
}

#[test]
fn attention_means_the_same_whole_and_spelt_out() -> Result<()> {
    // The second query sees no key, and the last key, which causality hides from all, is NaN.
    let mut k = random(2, &[2, 6, 8]);
    k.slice_mut(s![.., 5, ..]).fill(f32::NAN);
    let flags = Array2::from_shape_fn((4, 6), |(query, key)| query != 1 && key != 2);
    for mask in [TensorData::from(&flags), flags.mapv(|sees| if sees { 0.5 } else { f32::NEG_INFINITY }).into()] {
        let inputs = [random(1, &[4, 4, 8]).into(), TensorData::from(&k), random(3, &[2, 6, 3]).into(), mask];
        let mut builder = Builder::new();
        let [q, k, v, mask] = [0, 1, 2, 3].map(|at| builder.input(&format!("x{at}"), inputs[at].info().clone()));
        builder.output("y", ops::Attention::new().causal(true).apply((q, k, v, Some(mask), Some(1.into()))));
        let model = builder.finish()?;
        let ((text, whole), (_, spelt_out)) =
            (run(&model, Patterns::default(), &inputs)?, run(&model, Patterns::none(), &inputs)?);
        assert!(text.contains("causal from 1>"), "{text}");
        assert_close(&whole, &spelt_out, 1e-5);
        assert!(
            whole.slice(s![.., 1, ..]).iter().all(|&x| x == 0.) && whole.slice(s![.., 2, ..]).iter().all(|&x| x != 0.)
        );
    }
    Ok(())
}

#[test]
fn attention_reads_a_cache_of_halves_where_it_lies() -> Result<()> {
    // Eighths are exact in both types, and a query of zeros weighs all keys alike.
    let cache = (random(0, &[2, 300, 24]) * 8.).round() / 8.;
    for halves in [TensorData::from(cache.mapv(f16::from_f32)), cache.mapv(bf16::from_f32).into()] {
        let mut builder = Builder::new();
        let query = builder.input("query", TensorInfo::new(DataType::F32, [4, 1, 24]));
        let widened = cast(builder.input("cache", halves.info().clone()), DataType::F32);
        builder.output("y", attention(query, widened, widened, None, None));
        let inputs = [Array3::<f32>::zeros((4, 1, 24)).into(), halves];
        let (text, found) = run(&builder.finish()?, Patterns::default(), &inputs)?;
        let means = cache.mean_axis(Axis(1)).unwrap();
        assert_close(&found, &means.select(Axis(0), &[0, 0, 1, 1]).insert_axis(Axis(1)), 1e-6);
        assert!(text.contains("Attention<") && !text.contains("Cast"), "{text}");
    }
    Ok(())
}

#[test]
fn a_name_is_never_taken_for_a_temporary() -> Result<()> {
    let mut builder = Builder::new();
    let x = builder.input("2", TensorInfo::new(DataType::F32, [3]));
    builder.output("a \"b\"\n", sin(x));
    let (text, _) = run(&builder.finish()?, Patterns::default(), &[random(0, &[3]).into()])?;
    let tasks: Vec<_> = text.lines().filter_map(|line| Some(line.split_once("  // ")?.0.trim())).collect();
    assert_eq!(tasks, [r#"%2: f32[3] = Sin(%"2": f32[3])"#, r#"%"a \"b\"\n": f32[3] = Copy(%2: f32[3])"#]);
    Ok(())
}
