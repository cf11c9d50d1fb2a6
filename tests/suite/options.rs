//! Each session option, and its effect.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use popart::ops::{host_load, host_store};
use popart::prelude::*;
use popart::{Arrays, Chip, ErrorKind, InputShapeInfo, IpuModel, Model, ProgressLogger, SyntheticDataMode};

use crate::common::{assert_fails, devices};

graph! {
    fn plus(a: f32[1, 2, 32, 32], b: f32[1, 2, 32, 32]) -> f32[1, 2, 32, 32] {
        a + b
    }

    fn block(x: f32[n, 64]) -> f32[n, 64] {
        var w: f32[64, 64] = init::he_normal();
        var b: f32[64] = init::uniform(-1.0, 1.0);
        x + tanh(softmax(x @ w + b, axis = -1) * 3.0)
    }

    fn twelve_layers(mut x: f32[8, 64]) -> f32[8, 64] {
        for layer in 0..12 {
            x = block(x) as "layer{layer}";
        }
        x
    }

    fn scaled(x: f32[3]) -> f32[3] {
        buffer scale: f32[] = init::ones();
        var shift: f32[] = init::zeros();
        x * scale + shift
    }
}

fn session(
    model: Model,
    device: &Device,
    change: impl FnOnce(&mut SessionOptions),
) -> popart::Result<InferenceSession> {
    let mut options = SessionOptions::default();
    change(&mut options);
    InferenceSession::builder(model, device).options(options).build()
}

fn map(pairs: &[(&str, &str)]) -> BTreeMap<String, String> {
    pairs.iter().map(|&(key, value)| (key.into(), value.into())).collect()
}

type MapField = fn(&mut SessionOptions) -> &mut BTreeMap<String, String>;

const MAPS: [MapField; 4] = [
    |it| &mut it.engine_options,
    |it| &mut it.convolution_options,
    |it| &mut it.matmul_options,
    |it| &mut it.report_options,
];

#[test]
fn fresh_options_are_empty_and_assignment_checks_nothing() {
    let mut options = SessionOptions::default();
    assert!(MAPS.iter().all(|field| field(&mut options).is_empty()));
    assert!(options.dot_checks.is_empty() && options.updatable_named_buffers.is_empty());
    assert!(options.experimental_settings.custom_transform_applier_settings.is_empty());
    assert!(options.enable_outlining && options.log_dir.as_os_str().is_empty());

    options.dot_checks = ["Final".into(), "Fwd0".into()].into();
    options.enable_outlining = false;
    options.num_io_tiles = 42;
    options.updatable_named_buffers = vec!["t1".into(), "t2".into()];
    options.experimental_settings.create_host_transferable_tensor_with_offset = true;
    options.experimental_settings.custom_transform_applier_settings =
        [("Fwd0".into(), vec!["A".into(), "B".into()]), ("Fwd1".into(), vec!["C".into(), "D".into()])].into();
    let copy = options.clone();
    assert_eq!((copy.dot_checks.len(), copy.enable_outlining, copy.num_io_tiles), (2, false, 42));
    assert_eq!(copy.updatable_named_buffers, ["t1", "t2"]);
    assert!(copy.experimental_settings.create_host_transferable_tensor_with_offset);
    assert_eq!(copy.experimental_settings.custom_transform_applier_settings.len(), 2);
}

#[test]
fn the_option_maps_are_apart() {
    for (index, field) in MAPS.iter().enumerate() {
        let mut options = SessionOptions::default();
        *field(&mut options) = map(&[("option", "value")]);
        let lengths = MAPS.map(|other| other(&mut options).len());
        assert_eq!(lengths, std::array::from_fn(|other| usize::from(other == index)));
        field(&mut options).insert("another".into(), "more".into());
        assert_eq!(*field(&mut options), map(&[("option", "value"), ("another", "more")]));
    }
}

#[test]
fn an_unknown_key_is_refused_on_every_device() -> popart::Result<()> {
    let mut builder = Builder::new();
    let [a, b] = ["a", "b"].map(|name| builder.input(name, TensorInfo::new(DataType::F32, [1, 2, 32, 32])));
    builder.output("sum", a + b);
    let proto = builder.model_proto()?;
    for (device, field) in devices().iter().flat_map(|device| MAPS.map(|field| (device, field))) {
        let built =
            session(popart::onnx::from_bytes(&proto)?, device, |options| *field(options) = map(&[("option", "value")]));
        let text = assert_fails(built.and_then(|mut session| session.prepare_device()), &[]);
        assert!(text.ends_with("Unrecognised option 'option'"), "{text}");
    }
    let misspelt =
        session(plus::model(), &Device::cpu(), |options| options.matmul_options = map(&[("partialType", "half")]));
    assert!(assert_fails(misspelt, &["did you mean 'partialsType'?"]).ends_with("Unrecognised option 'partialType'"));
    let wrong =
        session(plus::model(), &Device::cpu(), |options| options.matmul_options = map(&[("partialsType", "int")]));
    assert_fails(wrong, &["'float' or 'half'"]);
    Ok(())
}

#[test]
fn half_partials_lose_what_float_partials_keep() -> popart::Result<()> {
    graph! {
        fn product(a: f16[1, k], b: f16[k, 1]) -> f16[1, 1] {
            a @ b
        }
    }
    // Past 2,048, adding anything below 1 to an f16 changes nothing.
    let row = Array2::from_shape_fn((1, 4096), |(_, k)| f16::from_f32(if k == 0 { 2048.0 } else { 1.0 / 64.0 }));
    let one_tile = Device::ipu(IpuModel::new(Chip::Gc200).with_tiles(1));
    let total = |partials| {
        let mut session =
            session(product::model(), &one_tile, |it| it.matmul_options = map(&[("partialsType", partials)]))?;
        session.call::<f16>((&row, Array2::from_elem((4096, 1), f16::ONE))).map(f16::to_f32)
    };
    assert_eq!(total("float")?, 2112.0);
    assert!(total("half")? < 2112.0);
    Ok(())
}

#[test]
fn dot_files_are_written_for_each_checkpoint_and_graph() -> popart::Result<()> {
    let mut builder = Builder::new();
    let x = builder.input("say \"<b>\"", TensorInfo::new(DataType::F32, [2]));
    let twice = popart::Subgraph::new("../twice", &[x.info()], |x| vec![x[0] * 2]);
    builder.output("y", twice.call(&[x])[0]);
    let (model, folder) = (builder.finish()?, tempfile::tempdir()?);
    let log_dir = folder.path().join("not/there yet");
    let checks = ["Fwd0".into(), "final".into()].into();
    session(model.clone(), &Device::cpu(), |it| (it.dot_checks, it.log_dir) = (checks, log_dir.clone()))?
        .prepare_device()?;

    let mut files: Vec<_> =
        std::fs::read_dir(&log_dir)?.map(|file| file.map(|it| it.file_name())).collect::<Result<_, _>>()?;
    files.sort();
    assert_eq!(files, ["Final____twice.dot", "Final_r.dot", "Fwd0____twice.dot", "Fwd0_r.dot"]);
    assert!(std::fs::read_to_string(log_dir.join("Fwd0_r.dot"))?.contains(r#"label="say \"<b>\"""#));
    assert_fails(
        session(model, &Device::cpu(), |it| it.dot_checks = ["Fwd7".into()].into()),
        &["unknown checkpoint 'Fwd7'"],
    );
    Ok(())
}

#[test]
fn outlining_saves_code_and_keeps_results() -> popart::Result<()> {
    let x = Array2::from_shape_fn((8, 64), |(i, j)| ((i * 64 + j) as f32).sin());
    let run = |is_on| {
        let mut session = session(twelve_layers::model(), &Device::ipu_model(), |it| it.enable_outlining = is_on)?;
        Ok::<_, popart::Error>((
            session.call::<Array2<f32>>(&x)?,
            session.profile()?.memory.tiles.iter().map(|tile| tile.code).sum::<usize>(),
        ))
    };
    let ((outlined, less_code), (inline, more_code)) = (run(true)?, run(false)?);
    assert_eq!(outlined, inline);
    assert!(less_code < more_code, "{less_code} and {more_code}");
    Ok(())
}

/// A loop that streams items in, works on them, and streams them out.
fn streaming(streams: usize, length: usize) -> popart::Result<Model> {
    let builder = Builder::new();
    repeat(16, (), |()| {
        let info = TensorInfo::new(DataType::F32, [length]);
        let items: Vec<_> = (0..streams).map(|stream| host_load(&format!("in{stream}"), info.clone())).collect();
        for (stream, item) in items.into_iter().enumerate() {
            host_store(&format!("out{stream}"), (0..8).fold(item, |x, _| softmax(x)));
        }
    });
    builder.finish()
}

#[test]
fn io_tiles_overlap_transfers_with_compute() -> popart::Result<()> {
    let with_tiles = |count| session(streaming(1, 1 << 16)?, &Device::ipu_model(), |it| it.num_io_tiles = count);
    assert!(with_tiles(32)?.profile()?.cycles.total < with_tiles(0)?.profile()?.cycles.total);
    for count in [30, 33] {
        assert_fails(with_tiles(count), &["invalid number of IO tiles"]);
    }
    assert_fails(with_tiles(1472), &["should exceed number of IO tiles"]);
    Ok(())
}

#[test]
fn offsets_spread_small_streams() -> popart::Result<()> {
    let fullest = |is_on| {
        let change =
            |it: &mut SessionOptions| it.experimental_settings.create_host_transferable_tensor_with_offset = is_on;
        session(streaming(64, 32)?, &Device::ipu_model(), change)?
            .profile()
            .map(|profile| profile.memory.max_tile_bytes)
    };
    assert!(fullest(true)? + 32 * 32 * 4 < fullest(false)?);
    Ok(())
}

#[test]
fn only_named_buffers_are_uploaded_and_nothing_is_compiled_again() -> popart::Result<()> {
    for device in devices() {
        let stages = Arc::new(Mutex::new(Vec::new()));
        let seen = stages.clone();
        let mut named = session(scaled::model(), &device, |options| {
            options.updatable_named_buffers = vec!["scale".into()];
            options.compilation_progress_logger =
                Some(ProgressLogger::new(move |done, all| seen.lock().unwrap().push((done, all))));
        })?;
        let x = array![1f32, 2., 3.];
        assert_eq!(named.call::<Array1<f32>>(&x)?, x);
        named.buffers_from_host(&Arrays::from_iter([("scale", arr0(2f32)), ("shift", arr0(100f32))]))?;
        assert_eq!(named.call::<Array1<f32>>(&x)?, &x * 2.);
        assert_eq!(*stages.lock().unwrap(), Vec::from_iter((0..=7).map(|done| (done, 7))));

        let mut unknown = session(scaled::model(), &device, |it| it.updatable_named_buffers = vec!["scales".into()])?;
        assert_fails(unknown.prepare_device(), &["no weight or buffer 'scales'", "did you mean 'scale'?"]);
        assert_fails(session(scaled::model(), &device, |_| {})?.buffers_from_host(&Arrays::new()), &["is empty"]);
    }
    Ok(())
}

#[test]
fn synthetic_data_needs_no_inputs() -> popart::Result<()> {
    for device in devices() {
        let run = |mode| {
            session(plus::model(), &device, |it| it.synthetic_data_mode = mode)?.run(StepIo::new())?.array("output_0")
        };
        let [zeros, uniform, normal]: [Array4<f32>; 3] = [
            run(SyntheticDataMode::Zeros)?,
            run(SyntheticDataMode::RandomUniform)?,
            run(SyntheticDataMode::RandomNormal)?,
        ];
        assert!(zeros.iter().all(|&x| x == 0.0));
        assert!(uniform.iter().all(|x| (0.0..2.0).contains(x)) && (uniform.mean().unwrap() - 1.0).abs() < 0.05);
        assert!((normal.std(0.0) - 2f32.sqrt()).abs() < 0.1);
    }
    Ok(())
}

#[test]
fn floating_point_checks_name_the_first_op_at_fault() -> popart::Result<()> {
    const LINE: u32 = line!();
    graph! {
        fn risky(x: f32[2]) -> f32[2] {
            buffer calls: f32[] = init::zeros();
            calls += 1.0;
            let masked = softmax(select(x > 0.5, x, f32::NEG_INFINITY));
            exp(log(x) * 2.0) + masked
        }
    }
    for device in devices() {
        let mut checked = session(risky::model(), &device, |it| it.enable_floating_point_checks = true)?;
        checked.call::<Array1<f32>>(array![0.25f32, 2.])?;
        for (bad, value) in [(-1f32, "NaN"), (0., "-inf")] {
            assert_fails(
                checked.call::<Array1<f32>>(array![1., bad]),
                &[&format!("options.rs:{}:", LINE + 6), "log: ", value],
            );
        }
        assert_eq!(checked.read_weights()?["calls"], arr0(1f32).into());
    }
    Ok(())
}

#[test]
fn the_cycle_counter_follows_the_batches_of_a_run() -> popart::Result<()> {
    let count = |batches: usize| {
        let mut options = SessionOptions::default();
        options.instrument_with_hardware_cycle_counter = true;
        let builder = InferenceSession::builder(scaled::model(), &Device::ipu_model());
        let mut session = builder.options(options).data_flow(DataFlow::new(batches)).build()?;
        session.run(StepIo::new().input("x", &Array2::<f32>::ones((batches, 3))))?;
        session.cycle_count()
    };
    assert_eq!(count(2)? * 3, count(6)?);
    Ok(())
}

#[test]
fn a_memory_budget_and_the_address_space_are_errors_to_exceed() -> popart::Result<()> {
    graph! {
        fn outer(x: f32[n]) -> f32[n, n] {
            x[.., None] * x
        }
    }
    let mut tight = session(outer::model(), &Device::cpu(), |it| it.memory_budget = Some(1 << 20))?;
    assert_fails(tight.call::<Array2<f32>>(Array1::<f32>::ones(1000)), &["memory_budget is 1048576"]);
    assert_eq!(tight.call::<Array2<f32>>(Array1::<f32>::ones(10))?.sum(), 100.0);
    let huge = InferenceSession::new(outer::model(), &Device::cpu())?.call::<Array2<f32>>(Array1::<f32>::ones(1 << 23));
    assert_eq!(huge.unwrap_err().kind(), ErrorKind::OutOfMemory);

    let shapes = InputShapeInfo::new().with("y", TensorInfo::new(DataType::F32, [2]));
    assert_fails(
        InferenceSession::builder(outer::model(), &Device::cpu()).input_shape_info(shapes).build(),
        &["no input 'y'"],
    );
    Ok(())
}
