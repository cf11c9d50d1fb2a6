//! Weights that live in a remote buffer train as those on the device do.

use popart::ops::{remote_load, remote_store, remote_variable};
use popart::{Chip, IpuModel, RemoteBuffer};

use super::*;
use crate::common::{assert_fails, devices};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Home {
    Device,
    Unrolled,
    Looped,
}

graph! {
    fn own_weight(width: usize) -> f32[width, width] {
        var w: f32[width, width] = init::lecun_normal();
        w
    }

    /// Its first layer is used twice.
    fn stack(x: f32[batch, width], layers: usize, home: Home) -> f32[] {
        var gain: f32[width] = init::ones();
        let store = RemoteBuffer::new("layers", TensorInfo::new(DataType::F32, [width, width]), layers).unwrap();
        let mut weights = Vec::new();
        for index in 0..layers {
            if home == Home::Device {
                weights.push(own_weight(width) as "{index}");
            } else {
                remote_variable(&format!("{index}.w"), &store, index, init::lecun_normal());
            }
        }
        let weight = |index: usize| if home == Home::Device { weights[index] } else { remote_load(&store, index) };
        let mut y = x * gain;
        if home == Home::Looped {
            y = repeat(layers, (Tensor::from(0), y), |(index, y)| (index + 1, tanh(y @ remote_load(&store, index)))).1;
        } else {
            for index in 0..layers {
                y = tanh(y @ weight(index));
            }
        }
        mean(square(y @ weight(0) - x))
    }

    fn staged(x: f32[batch, width], home: Home) -> f32[] {
        let mut y = x;
        for index in 0..2 {
            let store = RemoteBuffer::new(&format!("{index}"), TensorInfo::new(DataType::F32, [width, width]), 1).unwrap();
            #[ipu(index)]
            {
                if home == Home::Device {
                    y = tanh(y @ (own_weight(width) as "{index}"));
                } else {
                    remote_variable(&format!("{index}.w"), &store, 0, init::lecun_normal());
                    y = tanh(y @ remote_load(&store, 0));
                }
            }
        }
        mean(square(y))
    }

    fn counting(x: f32[], store: &RemoteBuffer, offset: Option<usize>) -> f32[] {
        var w: f32[] = init::ones();
        remote_variable("calls", store, 0, init::zeros());
        let calls = remote_load(store, offset.map_or(x as i32, Tensor::from));
        remote_store(store, offset.unwrap_or(1), calls + 1.0);
        w * calls
    }
}

#[test]
fn remote_weights_follow_resident_ones() -> Result<()> {
    let settings: [fn(&mut SessionOptions); 4] = [
        |_| {},
        |options| options.training.accumulation_factor = 2,
        |options| (options.replicas, options.training.shard_optimizer_state) = (Replicas::new(2), true),
        |options| options.training.loss_scaling = popart::LossScaling::DYNAMIC,
    ];
    let folder = tempfile::tempdir()?;
    for (device, configure) in devices().iter().flat_map(|device| settings.map(|it| (device, it))) {
        let train = |home| {
            let optimizer = AdamW::new(0.01).clip_norm(0.1).freeze("2.w").moving_average(0.5).keep_gradients("1.w");
            let new = || session(stack::model(3, home), optimizer.clone(), device, configure);
            let (mut first, mut resumed, path) = (new()?, new()?, folder.path().join("checkpoint"));
            (0..2).try_for_each(|seed| first.step(batch(4, seed).0).map(drop))?;
            let initial = first.read_weights()?;
            first.save_checkpoint(&path)?;
            resumed.load_checkpoint(&path)?;
            (2..6).try_for_each(|seed| resumed.step(batch(4, seed).0).map(drop))?;
            let mut weights = resumed.read_weights()?;
            assert!(weights["1.w"] != initial["1.w"] && weights["2.w"] == initial["2.w"], "{home:?}");
            weights.insert("gradient", resumed.gradient::<TensorData>("1.w")?);
            weights.insert("average", resumed.averaged_weights()?["1.w"].clone());
            weights.insert("averaged loss", array![resumed.evaluate_averaged(batch(4, 0).0)?]);
            Ok::<_, popart::Error>(weights)
        };
        let expected = train(Home::Device)?;
        assert_weights_near(&train(Home::Unrolled)?, &expected, 1e-5);
        assert_weights_near(&train(Home::Looped)?, &expected, 1e-5);
    }
    Ok(())
}

#[test]
fn a_chip_trains_remote_weights_that_it_could_not_hold() -> Result<()> {
    let (device, x) = (Device::ipu(IpuModel::new(Chip::Gc200).with_tiles(4)), Array2::<f32>::ones((2, 128)));
    let step = |home| TrainingSession::new(stack::model(24, home), Adam::new(0.01), &device)?.step(&x);
    assert_eq!(step(Home::Device).unwrap_err().kind(), popart::ErrorKind::OutOfMemory);
    step(Home::Looped).map(drop)
}

#[test]
fn a_bad_batch_leaves_remote_weights_and_their_state_alone() -> Result<()> {
    let [unbroken, broken] = [false, true].map(|has_nan| {
        let mut training = TrainingSession::new(stack::model(2, Home::Looped), Adam::new(0.1), &Device::cpu())?;
        for seed in 0..3 {
            assert!(!has_nan || training.step(batch(4, seed).0 * f32::NAN).is_err());
            training.step(batch(4, seed).0)?;
        }
        training.read_weights()
    });
    assert_eq!(unbroken?, broken?);
    Ok(())
}

#[test]
fn an_entry_that_the_model_stores_to_is_its_own() -> Result<()> {
    let store = RemoteBuffer::new("store", TensorInfo::new(DataType::F32, []), 2)?;
    let new = |offset| TrainingSession::new(counting::model(&store, offset), Sgd::new(0.5), &Device::cpu());
    let mut training = new(Some(0))?;
    (0..3).try_for_each(|_| training.step(0f32).map(drop))?;
    assert_eq!(floats(&training.read_weights()?["calls"]), [3.]);
    assert_fails(new(None)?.step(0f32), &["'store'", "`freeze`"]);
    Ok(())
}

#[test]
fn a_pipeline_survives_a_bad_batch_and_refuses_to_train_remote_weights() -> Result<()> {
    let batches = |seed| batch(12, seed).0.into_shape_with_order((3, 4, 4)).unwrap();
    for device in [Device::cpu(), Device::ipu(IpuModel::new(Chip::Gc200).with_ipus(2))] {
        let train = |home, is_pipelined| {
            let mut training = session(staged::model(home), Adam::new(0.01), &device, |options| {
                (options.enable_pipelining, options.training.accumulation_factor) = (is_pipelined, 3);
            })?;
            for seed in 0..2 {
                training.run(StepIo::new().input("x", &batches(seed)))?;
                let mut spoilt = batches(seed);
                spoilt[[1, 0, 0]] = f32::NAN;
                assert_fails(training.run(StepIo::new().input("x", &spoilt)), &["loss is NaN"]);
            }
            assert_eq!(training.batch_count(), 6);
            training.read_weights()
        };
        let expected = train(Home::Device, false)?;
        assert_weights_near(&train(Home::Device, true)?, &expected, 1e-5);
        assert_weights_near(&train(Home::Unrolled, false)?, &expected, 1e-5);
        assert_fails(train(Home::Unrolled, true), &["pipeline", "'0.w'", "`freeze`"]);
    }
    Ok(())
}
