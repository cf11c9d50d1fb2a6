//! Variables with a value for each group of replicas, and the tensor parallelism that they make.

use popart::ndarray::{Axis, stack};
use popart::ops::{all_gather, all_reduce, remote_load, remote_variable};
use popart::prelude::*;
use popart::{
    Arrays, Chip, Init, IpuModel, LossScaling, Model, Quantization, RemoteBuffer, Result, TensorData, VariableKind,
    lora, onnx,
};

use super::{inference, options};
use crate::common::{assert_fails, devices};

graph! {
    /// A layer before and a bias after a two-layer perceptron, whose hidden units lie on `ways` replicas.
    fn perceptron(x: f32[batch, 4], y: f32[batch, 3], ways: usize, chips: usize) -> f32[] {
        let (x, y) = (all_gather(x, group_size = ways), all_gather(y, group_size = ways));
        var first: f32[4, 5] = init::he_normal();
        var up: f32[5, 8 / ways] = init::xavier_uniform().per_group(None, ways).sharded(1);
        var up_bias: f32[8 / ways] = init::uniform(-1.0, 1.0).per_group(None, ways).sharded(0);
        let hidden = #[ipu(0)] { tanh(tanh(x @ first) @ up + up_bias) };
        #[ipu(chips - 1)] {
            var down: f32[3, 8 / ways] = init::he_normal().per_group(None, ways).sharded(1);
            var down_bias: f32[3] = init::zeros();
            mse_loss(all_reduce(hidden @ transpose(down), group_size = ways) + down_bias, y)
        }
    }

    /// The same with no word of replicas.
    fn unsplit(x: f32[batch, 4], y: f32[batch, 3]) -> f32[] {
        var first: f32[4, 5] = init::he_normal();
        var up: f32[5, 8] = init::xavier_uniform();
        var up_bias: f32[8] = init::uniform(-1.0, 1.0);
        var down: f32[3, 8] = init::he_normal();
        var down_bias: f32[3] = init::zeros();
        mse_loss(tanh(tanh(x @ first) @ up + up_bias) @ transpose(down) + down_bias, y)
    }

    fn scaled(x: f32[batch, n], init: &Init) -> f32[] {
        var w: f32[n] = init.clone();
        sum(x * w)
    }
}

/// Each sharded weight, and the axis of its shards.
const SHARDED: [(&str, usize); 3] = [("up", 1), ("up_bias", 0), ("down", 1)];

fn batch(step: usize) -> (Array2<f32>, Array2<f32>) {
    let made =
        |columns| Array2::from_shape_fn((8, columns), |(row, at)| ((step * 50 + row * columns + at) as f32).sin());
    (made(4), made(3))
}

fn session(
    model: Model,
    optimizer: impl Optimizer,
    (replicas, device): (usize, &Device),
    configure: impl FnOnce(&mut SessionOptions),
) -> Result<TrainingSession> {
    let mut options = options(replicas);
    configure(&mut options);
    TrainingSession::builder(model, optimizer, device).options(options).build()
}

/// The two halves of a whole weight, along a new first axis.
fn halves(whole: &TensorData, axis: usize) -> TensorData {
    let whole = whole.view::<f32>().unwrap();
    let (first, second) = whole.view().split_at(Axis(axis), whole.len_of(Axis(axis)) / 2);
    stack(Axis(0), &[first, second]).unwrap().into()
}

fn in_halves(mut weights: Arrays) -> Arrays {
    for (name, axis) in SHARDED {
        weights.insert(name, halves(&weights[name], axis));
    }
    weights
}

#[track_caller]
fn assert_near(found: &Arrays, expected: &Arrays) {
    for (name, data) in expected {
        assert_eq!(found[name.as_str()].shape(), data.shape(), "{name}");
        let difference = &found[name.as_str()].view::<f32>().unwrap() - &data.view::<f32>().unwrap();
        assert!(difference.iter().all(|it| it.abs() < 2e-5), "{name} is off by {difference}");
    }
}

fn small_chips(count: usize) -> Device {
    Device::ipu(IpuModel::new(Chip::Gc200).with_tiles(4).with_ipus(count))
}

#[test]
fn a_tensor_parallel_layer_trains_as_the_unsplit_one() -> Result<()> {
    let ways: [fn(&mut SessionOptions); 5] = [
        |_| (),
        |it| it.training.accumulation_factor = 2,
        |it| (it.training.shard_optimizer_state, it.training.bucket_bytes) = (true, 0),
        |it| (it.training.shard_optimizer_state, it.training.remote_optimizer_state) = (true, true),
        |it| it.training.loss_scaling = LossScaling::DYNAMIC,
    ];
    // Unlike Adam, this shows a gradient that is off by a factor.
    let optimizer = || Sgd::new(0.2).momentum(0.9).clip_norm(0.9).moving_average(0.5).keep_gradients("up");
    for (index, configure) in ways.into_iter().enumerate() {
        let device = if index == 3 { small_chips(1) } else { Device::cpu() };
        let mut whole = session(unsplit::model(), optimizer(), (1, &Device::cpu()), configure)?;
        let mut splits =
            [2, 4].map(|count| session(perceptron::model(2, 1), optimizer(), (count, &device), configure).unwrap());
        let mut norms = Vec::new();
        for step in 0..6 {
            let loss = whole.step(batch(step))?;
            norms.extend(whole.metric::<f32>("gradient_norm"));
            for split in &mut splits {
                assert!((split.step(batch(step))? - loss).abs() < 1e-5, "{index}");
                assert_near(&split.read_weights()?, &in_halves(whole.read_weights()?));
            }
        }
        assert!(index == 1 || norms.iter().any(|&it| it > 0.9) && norms.iter().any(|&it| it < 0.9), "{norms:?}");
        for split in &mut splits {
            assert!((split.metric::<f32>("gradient_norm")? - norms[norms.len() - 1]).abs() < 1e-5);
            let [found, expected] = [split.gradient("up")?, halves(&whole.gradient("up")?, 1)];
            assert_near(&Arrays::from_iter([("up", found)]), &Arrays::from_iter([("up", expected)]));
            assert_near(&split.averaged_weights()?, &in_halves(whole.averaged_weights()?));
        }
        let averaged = whole.evaluate_averaged(batch(9))?;
        for split in &mut splits {
            assert!((split.evaluate_averaged(batch(9))? - averaged).abs() < 1e-5);
            assert_near(&split.read_weights()?, &in_halves(whole.read_weights()?));
        }
    }
    Ok(())
}

#[test]
fn a_pipeline_is_tensor_parallel_too() -> Result<()> {
    let accumulating = |it: &mut SessionOptions| it.training.accumulation_factor = 4;
    let optimizer = || Sgd::new(0.2).momentum(0.9).clip_norm(0.5);
    let mut whole = session(unsplit::model(), optimizer(), (1, &Device::cpu()), accumulating)?;
    let mut split = session(perceptron::model(2, 2), optimizer(), (4, &small_chips(2)), |it| {
        accumulating(it);
        it.enable_pipelining = true;
    })?;
    let (xs, ys): (Vec<_>, Vec<_>) = (0..4).map(batch).unzip();
    let stacked =
        |all: &[Array2<f32>]| Array4::from_shape_fn((4, 4, 2, all[0].ncols()), |(a, r, n, c)| all[a][[r * 2 + n, c]]);
    for _ in 0..2 {
        (0..4).try_for_each(|step| whole.step(batch(step)).map(drop))?;
        split.run(StepIo::new().input("x", &stacked(&xs)).input("y", &stacked(&ys)))?;
    }
    assert_near(&split.read_weights()?, &in_halves(whole.read_weights()?));
    Ok(())
}

graph! {
    fn two_stages(x: f32[1]) -> f32[] {
        var a: f32[1] = Init::from(array![1_f32, 2.]).sharded(0);
        var b: f32[1] = Init::from(array![3_f32, 4.]).sharded(0);
        let h = #[ipu(0)] { x * a };
        #[ipu(1)] { sum(h * b) }
    }
}

#[test]
fn a_pipeline_needs_no_weight_that_all_replicas_share() -> Result<()> {
    let mut training = session(two_stages::model(), Sgd::new(1.0), (2, &small_chips(2)), |it| {
        (it.enable_pipelining, it.training.accumulation_factor) = (true, 4);
        it.broadcast_inputs.insert("x".into());
    })?;
    training.run(StepIo::new().input("x", &array![[1_f32], [2.], [2.], [3.]]))?;
    let weights = training.read_weights()?;
    assert_eq!([&weights["a"], &weights["b"]], [&array![[-2_f32], [-2.]].into(), &array![[2_f32], [2.]].into()]);
    Ok(())
}

#[test]
fn groups_are_numbered_by_their_first_members_and_sum_only_their_own_gradients() -> Result<()> {
    let x = Array2::from_shape_fn((8, 1), |(replica, _)| (8 << replica) as f32);
    let cases = [(Some(4), 1, "00001111"), (None, 2, "01010101"), (Some(2), 2, "01012323"), (Some(1), 1, "01234567")];
    for (size, stride, numbers) in cases {
        let numbers = Vec::from_iter(numbers.bytes().map(|digit| usize::from(digit - b'0')));
        let mut expected = Array2::from_shape_fn((numbers[7] + 1, 1), |(group, _)| 1000.0 * group as f32);
        let model = scaled::model(&Init::from(&expected).per_group(size, stride));
        let mut training = session(model, Sgd::new(1.0), (8, &Device::cpu()), |_| ())?;
        assert_eq!(training.step(&x)?, (0..8).map(|at| x[[at, 0]] * expected[[numbers[at], 0]]).sum::<f32>() / 8.0);
        (0..8).for_each(|replica| expected[[numbers[replica], 0]] -= x[[replica, 0]] / 8.0);
        assert_eq!(training.read_weights()?["w"], (&expected).into());
        for (replica, &number) in numbers.iter().enumerate() {
            assert_eq!(training.replica(replica)?.read_weights()?["w"], expected.row(number).into());
        }
    }
    Ok(())
}

/// A model that gives its input times a matrix.
fn built(kind: VariableKind, init: Init) -> Result<Model> {
    let mut builder = Builder::new();
    let x = builder.input("x", TensorInfo::new(DataType::F32, [1, 2]));
    let w = builder.variable(kind, "w", TensorInfo::new(DataType::F32, [2, 2]), init);
    builder.output("y", matmul(x, w));
    builder.finish()
}

#[test]
fn initialisers_and_the_host_give_each_group_its_value() -> Result<()> {
    let (whole, ones) = (array![[1_f32, 2., 3., 4.], [5., 6., 7., 8.]], Array2::<f32>::ones((2, 2)));
    let shards = array![[[1_f32, 2.], [5., 6.]], [[3., 4.], [7., 8.]]];
    let of = |init: Init, device: &Device| inference(built(VariableKind::Weight, init)?, 2, device);
    let first = |init: Init| -> Result<Array3<f32>> {
        Ok(of(init, &Device::cpu())?.read_weights()?["w"].view::<f32>()?.into_dimensionality().unwrap().to_owned())
    };
    assert_eq!(first(Init::from(&whole).sharded(1))?, shards);
    assert_eq!(first(Init::from(&shards).per_group(1, 1))?, shards);
    assert_eq!(first(Init::from(&ones).per_group(1, 1))?, Array3::<f32>::ones((2, 2, 2)));
    assert_eq!(first(init::eye().per_group(1, 1))?, array![[[1., 0.], [0., 1.]], [[1., 0.], [0., 1.]]]);
    let drawn = first(init::he_normal().per_group(1, 1))?;
    assert!(drawn.index_axis(Axis(0), 0).iter().zip(drawn.index_axis(Axis(0), 1)).all(|(a, b)| a != b));

    let folder = tempfile::tempdir()?;
    let path = folder.path().join("weights.safetensors");
    for device in devices() {
        let mut session = of(init::zeros().sharded(1), &device)?;
        assert_eq!(session.call::<Array2<f32>>(&ones)?, Array2::<f32>::zeros((2, 2)));
        session.write_weights(&Arrays::from_iter([("w", &shards)]))?;
        assert_eq!(session.read_weights()?["w"], (&shards).into());
        assert_eq!(session.call::<Array2<f32>>(&ones)?, array![[6., 8.], [10., 12.]]);
        assert_eq!(session.fork()?.call::<Array2<f32>>(&ones)?, array![[6., 8.], [10., 12.]]);
        assert_fails(session.write_weights(&Arrays::from_iter([("w", &ones)])), &["'w' must be f32[2, 2, 2]"]);

        session.save_weights(&path)?;
        for _ in 0..2 {
            let mut other = of(init::zeros().sharded(1), &device)?;
            other.load_weights(&path)?;
            assert_eq!(other.read_weights()?["w"], (&shards).into());
            Arrays::from_iter([("w", whole.mapv(f16::from_f32))]).save(&path)?;
        }
    }
    Ok(())
}

#[test]
fn a_checkpoint_resumes_with_as_many_groups() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("checkpoint");
    let new = |ways, replicas, shards| {
        let optimizer = Adam::new(0.05).freeze("down").moving_average(0.5);
        let configure = |it: &mut SessionOptions| it.training.shard_optimizer_state = shards;
        session(perceptron::model(ways, 1), optimizer, (replicas, &Device::cpu()), configure)
    };
    let train = |session: &mut TrainingSession, steps: std::ops::Range<usize>| {
        steps.into_iter().try_for_each(|step| session.step(batch(step)).map(drop))?;
        Result::<_>::Ok([session.read_weights()?, session.averaged_weights()?])
    };
    let mut first = new(2, 4, true)?;
    train(&mut first, 0..2)?;
    first.save_checkpoint_without_frozen(&path)?;
    let expected = train(&mut first, 2..4)?;
    first.load_checkpoint(&path)?;
    assert_eq!(train(&mut first, 2..4)?, expected);
    for (replicas, shards) in [(4, false), (2, true)] {
        let mut resumed = new(2, replicas, shards)?;
        resumed.load_checkpoint(&path)?;
        train(&mut resumed, 2..4)?.iter().zip(&expected).for_each(|(found, expected)| assert_near(found, expected));
    }
    assert_fails(new(4, 4, false)?.load_checkpoint(&path), &["'up' must be f32[4, 5, 2], but is f32[2, 5, 4]"]);

    let mut whole = new(1, 1, false)?;
    let [weights, _] = train(&mut whole, 0..1)?;
    whole.save_checkpoint(&path)?;
    let mut split = new(2, 2, false)?;
    assert_fails(split.load_checkpoint(&path), &["'up' must be f32[2, 5, 4], but is f32[5, 8]"]);
    split.load_weights(&path)?;
    assert_eq!(split.read_weights()?, in_halves(weights));
    Ok(())
}

#[test]
fn one_groups_overflow_or_failure_holds_all_back() -> Result<()> {
    let (good, bad) = (array![[2_f32], [4.]], array![[2_f32], [f32::INFINITY]]);
    for scaling in [LossScaling::Off, LossScaling::DYNAMIC] {
        let model = scaled::model(&init::ones().per_group(1, 1));
        let mut training = session(model, Sgd::new(1.0), (2, &Device::cpu()), |it| it.training.loss_scaling = scaling)?;
        assert_eq!(training.step(&bad).is_err(), scaling == LossScaling::Off);
        assert_eq!(training.read_weights()?["w"], array![[1_f32], [1.]].into());
        training.step(&good)?;
        assert_eq!(training.read_weights()?["w"], array![[0_f32], [-1.]].into());
    }
    Ok(())
}

graph! {
    fn others(ids: i32[batch], far: &RemoteBuffer) -> f32[] {
        var table: f32[4, 1] = init::zeros().per_group(2, 1);
        buffer seen: f32[] = init::zeros().per_group(2, 1);
        remote_variable("far", far, 0, init::zeros().per_group(None, 2));
        seen = mean(ids as f32);
        sum(table[ids]) + sum(remote_load(far, 0) * (ids as f32))
    }
}

#[test]
fn buffers_sparse_tables_and_remote_weights_keep_to_their_groups() -> Result<()> {
    let far = RemoteBuffer::new("far", TensorInfo::new(DataType::F32, [1]), 1)?;
    let mut training = session(others::model(&far), Sgd::new(4.0).sparse("table"), (4, &Device::cpu()), |_| ())?;
    training.step(array![0, 1, 3, 3])?;
    let weights = training.read_weights()?;
    assert_eq!(weights["table"], array![[[-1_f32], [-1.], [0.], [0.]], [[0.], [0.], [0.], [-2.]]].into());
    assert_eq!(weights["seen"], array![0.5_f32, 3.].into());
    assert_eq!(weights["far"], array![[-3_f32], [-4.]].into());
    Ok(())
}

#[test]
fn the_profile_has_one_value_and_exchanges_within_its_group() -> Result<()> {
    const LENGTH: usize = 1 << 14;
    let profile = |init: Init, replicas| {
        let mut training = session(scaled::model(&init), Adam::new(0.1), (replicas, &small_chips(1)), |_| ())?;
        training.step(Array2::<f32>::ones((replicas, LENGTH)))?;
        training.profile()
    };
    let pair = profile(init::ones(), 2)?;
    let (singles, pairs) = (profile(init::ones().per_group(1, 1), 4)?, profile(init::ones().per_group(2, 1), 4)?);
    // All that goes between the groups is the byte by which they know that none has failed.
    let byte = singles.cycles.inter_ipu;
    assert_eq!(singles.steps.iter().filter(|step| step.cycles.inter_ipu > 0).count(), 1);
    assert!(byte * 4 < pair.cycles.inter_ipu, "{byte} {}", pair.cycles.inter_ipu);
    assert_eq!(pairs.cycles.inter_ipu, pair.cycles.inter_ipu + byte);
    let variables = |profile: popart::Profile| profile.memory.tiles.iter().map(|tile| tile.variables).sum::<usize>();
    // An element has four bytes in the weight, and in each of its two moments.
    assert_eq!([singles, pairs].map(|profile| variables(profile) / LENGTH), [12; 2]);
    Ok(())
}

#[test]
fn what_cannot_work_is_refused() -> Result<()> {
    let weight = |init| built(VariableKind::Weight, init);
    let first = |init, replicas| inference(weight(init)?, replicas, &Device::cpu())?.read_weights();
    assert_fails(first(init::ones().per_group(2, 1), 3), &["'w': 3 replicas don't divide into groups of 2"]);
    assert_fails(first(init::ones().per_group(0, 1), 2), &["at least 1"]);
    let three = Init::from(Array3::<f32>::ones((3, 2, 2)));
    assert_fails(first(three.clone().per_group(1, 1), 2), &["for each of 2 groups, or f32[2, 2, 2] for all"]);
    assert_fails(first(three.sharded(0), 2), &["the 2 shards of 'w' make f32[4, 2]"]);
    assert_fails(weight(init::ones().sharded(2)), &["no axis 2"]);
    assert_fails(weight(init::ones().sharded(0).quantized(Quantization::int8())), &["quantised"]);
    assert_fails(built(VariableKind::State, init::ones().per_group(1, 1)), &["its own `state`"]);

    let model = weight(init::ones().sharded(0))?;
    let adapted = lora::Lora::new(1, ["w"]).adapt(&model);
    assert_fails(adapted.and_then(|it| inference(it, 2, &Device::cpu())?.read_weights()), &["'w' can't be adapted"]);
    let x = [TensorInfo::new(DataType::F32, [1, 2])];
    assert_fails(inference(model.clone(), 2, &Device::cpu())?.model_proto(&x), &["'w' has a value for each group"]);
    let loaded = onnx::from_bytes(&inference(model, 1, &Device::cpu())?.model_proto(&x)?)?;
    assert_eq!(inference(loaded, 1, &Device::cpu())?.call::<Array2<f32>>(array![[1_f32, 2.]])?, array![[3., 3.]]);
    Ok(())
}
