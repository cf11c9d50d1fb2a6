//! Ops and graph functions from another crate. `.ci/run --full` also runs this in release builds, with and without LTO.

use popart_downstream::crowded::scaled;
use popart_downstream::layers::{self, Config, dense, leaky};
use tensors::prelude::*;
use tensors::{Attributes, Builder, OperatorIdentifier, TensorInfo};

#[test]
fn an_op_that_nothing_mentions_is_registered() -> tensors::Result<()> {
    let mut builder = Builder::new();
    let x = builder.input("x", TensorInfo::new(DataType::F32, [2]));
    let y = builder.custom_op(&OperatorIdentifier::new("test.downstream", "Triple", 1), [x], Attributes::new())?[0];
    let z = builder.custom_op(&OperatorIdentifier::new("popart_downstream", "Leaky", 1), [y], Attributes::new())?[0];
    builder.output("z", z);
    let mut session = InferenceSession::new(builder.finish()?, &Device::cpu())?;
    assert_eq!(session.call::<Array1<f32>>(array![1f32, -100.])?, array![3., -3.]);
    Ok(())
}

#[test]
fn graph_functions_and_ops_cross_crates() -> tensors::Result<()> {
    graph! {
        fn both(x: f32[1, 2]) -> f32[1, 2] {
            let (h, calls) = layers::layers(x, None, &Config { layers: 2 }) as "body";
            leaky(dense(h, 2), alpha = 4.0) + calls as f32
        }
    }
    let mut session = InferenceSession::new(both::model(), &Device::cpu())?;
    assert_eq!(session.call::<Array2<f32>>(array![[1f32, -10.]])?, array![[3., -3.]]);
    assert!(session.read_weights()?.names().eq(["body.calls", "body.h.0.w", "body.h.1.w", "w"]));
    Ok(())
}

#[test]
fn a_macros_names_stay_apart_from_its_callers() -> tensors::Result<()> {
    let mut session = InferenceSession::new(scaled::model("outer"), &Device::cpu())?;
    assert_eq!(session.call::<Array1<f32>>(array![0f32, 1., 2., 3.])?, array![12., 14., 16., 18.]);
    Ok(())
}
