//! What an export holds, and loading it again.

use popart::prelude::*;
use popart::{Model, Result, onnx};

use super::message::{graph, model, node};
use super::session;
use crate::common::{assert_fails, devices};

#[custom_op(domain = "com.example", version = 1, signature = (x: f32[..s]) -> f32[..s])]
struct Cube {
    #[default(1.0)]
    factor: f32,
}

impl Compute for Cube {
    fn compute(&self, x: Operand, mut y: OperandMut) -> Result<()> {
        y.view_mut::<f32>()?.zip_mut_with(&x.view::<f32>()?, |y, x| *y = self.factor * x.powi(3));
        Ok(())
    }
}

graph! {
    fn stored(x: f32[batch, 2]) -> f32[batch, 2] {
        var w: f32[2] = array![1f32, 2.];
        buffer shift: f32[] = init::ones();
        state total: f32[2] = init::zeros();
        total += sum(x, axis = 0);
        dropout(cube(x * w, factor = 0.5), 0.5) + shift
    }

    fn loss(x: f32[batch, 2]) -> f32[] {
        var w: f32[2] = init::ones();
        sum(x * w)
    }
}

fn f32s<const N: usize>(shape: [usize; N]) -> TensorInfo {
    TensorInfo::new(DataType::F32, shape)
}

#[test]
fn a_stored_export_and_a_fresh_one_keep_weights_buffers_state_and_custom_ops() -> Result<()> {
    let fresh = InferenceSession::new(stored::model(), &Device::cpu())?.model_proto(&[f32s([1, 2])])?;
    for (file, device) in [&fresh[..], include_bytes!("../formats/export-v1.onnx")].into_iter().zip(devices()) {
        let mut session = InferenceSession::new(onnx::from_bytes(file)?, &device)?;
        let results = session.run(StepIo::new().input("x", &array![[2f32, 3.]]).input("total", &array![10f32, 20.]))?;
        assert_eq!(results["output_0"].as_slice::<f32>()?, [5., 109.]);
        assert_eq!(results["total.next"].as_slice::<f32>()?, [12., 23.]);
        assert_eq!(session.read_weights()?["shift"].as_slice::<f32>()?, [1.]);
        assert_eq!(session.read_weights()?["w"].as_slice::<f32>()?, [1., 2.]);
    }
    Ok(())
}

#[test]
fn a_training_session_exports_its_current_weights() -> Result<()> {
    let mut training = TrainingSession::new(loss::model(), Sgd::new(1.0), &Device::cpu())?;
    training.step(array![[1f32, 3.]])?;
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("entraîné 1.onnx");
    training.export_onnx(&path, &[f32s([2, 2])])?;
    let mut session = InferenceSession::new(onnx::load(&path)?, &Device::cpu())?;
    assert_eq!(session.call::<f32>(array![[1f32, 1.], [0., 10.]])?, -22.);
    assert!(session.read_weights()?.names().eq(["w"]));

    assert_fails(training.export_onnx(&path, &[f32s([2, 3])]), &["input 'x' must be f32[batch, 2]"]);
    assert_fails(training.export_onnx(path.join("m.onnx"), &[f32s([2, 2])]), &["1.onnx/m.onnx"]);
    assert_eq!(folder.path().read_dir()?.count(), 1);
    Ok(())
}

#[test]
fn shapes_that_follow_an_input_or_a_state_are_refused() -> Result<()> {
    graph! {
        fn growing(body: &Model) -> f32[_] {
            state length: i64[1] = init::ones();
            length += 1;
            body(length = length)[0]
        }
    }
    let zeros = model(graph(&["length: i64[1]"], [node("y = ConstantOfShape(length)")], &["y"]));
    let length = TensorInfo::new(DataType::I64, [1]);
    assert_fails(session(&zeros)?.model_proto(&[length]), &["depends on the value of input 'length'"]);
    let mut growing = InferenceSession::new(growing::model(&onnx::from_bytes(zeros.as_ref())?), &Device::cpu())?;
    assert_eq!([growing.call::<Array1<f32>>(())?.len(), growing.call::<Array1<f32>>(())?.len()], [2, 3]);
    assert_fails(growing.model_proto(&[]), &["depends on the value of 'length'"]);
    Ok(())
}

#[test]
fn versions_that_one_opset_cannot_tell_apart_are_refused() {
    macro_rules! versions {
        ($($Op:ident $version:literal),*) => {$(
            #[custom_op(domain = "test.versions", name = "Same", version = $version, signature = (x: T[..s]) -> T[..s])]
            struct $Op;

            impl Compute for $Op {
                fn compute(&self, _: Operand, _: OperandMut) -> Result<()> {
                    Ok(())
                }
            }
        )*};
    }
    versions!(Older 1, Newer 2);
    let mut builder = Builder::new();
    let x = builder.input("x", f32s([]));
    builder.output("y", newer(older(x)));
    assert_fails(builder.model_proto(), &["test.versions.Same:1 would load as version 2"]);
}
