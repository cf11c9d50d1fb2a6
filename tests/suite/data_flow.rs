//! Batches, anchors and streams.

use popart::ops::{host_load, host_store};
use popart::prelude::*;
use popart::{InputShapeInfo, TensorData};

use crate::common::{assert_fails, devices};

graph! {
    fn powers(x: f32[n]) -> f32[n] {
        let squares = (x * x).named("squares");
        let cubes = (squares * x).named("cubes");
        cubes + 1.0
    }

    fn running_total(count: usize) -> f32[2] {
        repeat(count, ops::zeros([2]), |total| {
            let total = total + host_load("items", TensorInfo::new(DataType::F32, [2]));
            host_store("totals", total);
            total
        })
    }
}

fn session(device: &Device, data_flow: DataFlow) -> popart::Result<InferenceSession> {
    let shapes = InputShapeInfo::new().with("x", TensorInfo::new(DataType::F32, [1]));
    InferenceSession::builder(powers::model(), device).data_flow(data_flow).input_shape_info(shapes).build()
}

fn four_anchors() -> DataFlow {
    DataFlow::new(4)
        .anchor("x", AnchorReturnType::All)
        .anchor("squares", AnchorReturnType::EveryN(2))
        .anchor("cubes", AnchorReturnType::Sum)
        .anchor("output_0", AnchorReturnType::Final)
}

#[test]
fn anchors_return_all_some_the_last_or_the_sum() -> popart::Result<()> {
    let x = array![[1f32], [2.], [3.], [4.]];
    for device in devices() {
        let mut session = session(&device, four_anchors())?;
        let mut anchors = session.init_anchor_arrays()?;
        for _ in 0..2 {
            assert!(session.run(StepIo::new().input("x", &x).outputs(&mut anchors))?.is_empty());
            assert_eq!(anchors["x"], (&x).into());
            assert_eq!(anchors["squares"], array![[4f32], [16.]].into());
            assert_eq!(anchors["cubes"], array![100f32].into());
            assert_eq!(anchors["output_0"], array![65f32].into());
        }
        assert_eq!(session.run(StepIo::new().input("x", &x))?, anchors);
        assert_eq!(session.call::<Array1<f32>>(array![2f32, 0.])?, array![9., 1.]);
    }
    Ok(())
}

#[test]
fn callbacks_feed_and_drain_a_step() -> popart::Result<()> {
    let (mut next, mut seen) = (0f32, Vec::new());
    let io = StepIo::new()
        .input_with("x", || {
            next += 1.0;
            Ok(array![next])
        })
        .output_with("output_0", |y: TensorData| y.as_slice::<f32>().map(|y| seen.extend_from_slice(y)));
    assert!(session(&Device::cpu(), DataFlow::new(3))?.run(io)?.is_empty());
    assert_eq!(seen, [2., 9., 28.]);

    let panics = StepIo::new().input_with("x", || -> popart::Result<Array1<f32>> { panic!("out of data") });
    assert_fails(session(&Device::cpu(), DataFlow::new(3))?.run(panics), &["input 'x'", "out of data"]);
    Ok(())
}

#[test]
fn every_run_checks_names_shapes_and_types() -> popart::Result<()> {
    let mut session = session(&Device::cpu(), four_anchors())?;
    let x = Array2::<f32>::ones((4, 1));
    session.run(StepIo::new().input("x", &x))?;
    assert_fails(session.run(StepIo::new()), &["nothing for input 'x'"]);
    assert_fails(session.run(StepIo::new().input("x", &Array2::<f32>::ones((3, 1)))), &["'x'", "f32[3, 1]", "[4]"]);
    assert_fails(session.run(StepIo::new().input("x", &Array2::<i32>::ones((4, 1)))), &["'x'", "f32[n]", "i32[1]"]);
    assert_fails(session.run(StepIo::new().input("x", &x).input("z", &x)), &["no input or stream 'z'"]);
    assert_fails(session.run(StepIo::new().input("x", &x).output_with("cube", |_| Ok(()))), &["did you mean 'cubes'?"]);
    let mut anchors = popart::Arrays::from_iter([("cubes", array![0f32, 0.])]);
    assert_fails(session.run(StepIo::new().input("x", &x).outputs(&mut anchors)), &["'cubes' is f32[2]", "f32[1]"]);
    Ok(())
}

#[test]
fn a_wrong_data_flow_is_refused() -> popart::Result<()> {
    let build = |data_flow| session(&Device::cpu(), data_flow);
    assert_fails(build(DataFlow::new(0)), &["greater than zero"]);
    for period in [0, 3, 8] {
        assert_fails(build(DataFlow::new(4).anchor("x", AnchorReturnType::EveryN(period))), &["must be a factor"]);
    }
    assert_fails(
        build(DataFlow::new(1).anchor("square", AnchorReturnType::All))?.prepare_device(),
        &["did you mean 'squares'?"],
    );
    Ok(())
}

#[test]
fn streams_move_one_item_each_time_they_are_reached() -> popart::Result<()> {
    let items = array![[1f32, 10.], [2., 20.], [3., 30.]];
    for device in devices() {
        let mut session = InferenceSession::new(running_total::model(3), &device)?;
        let results = session.run(StepIo::new().input("items", &items))?;
        assert_eq!(results["totals"], array![[1f32, 10.], [3., 30.], [6., 60.]].into());
        assert_eq!(results["output_0"], array![6f32, 60.].into());

        assert_fails(session.run(StepIo::new().input("items", &array![[1f32, 2.]])), &["'items'", "run out"]);
        assert_fails(session.run(StepIo::new().input("items", &array![1f32, 2., 3.])), &["f32[2]", "f32[3]"]);
        assert_fails(session.call::<Array1<f32>>(()), &["stream 'items' needs `run`"]);
    }
    Ok(())
}

#[test]
fn a_sum_of_many_batches_does_not_stall() -> popart::Result<()> {
    let mut builder = Builder::new();
    let x = builder.input("x", TensorInfo::new(DataType::BF16, []));
    builder.output("y", -x);
    let flow = DataFlow::new(1024).anchor("y", AnchorReturnType::Sum);
    let mut session = InferenceSession::builder(builder.finish()?, &Device::cpu()).data_flow(flow).build()?;
    let results = session.run(StepIo::new().input("x", &Array1::from_elem(1024, bf16::ONE)))?;
    assert_eq!(results["y"].as_slice::<bf16>()?, [bf16::from_f32(-1024.)]);
    Ok(())
}
