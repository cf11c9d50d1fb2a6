//! Calling sessions, and their weights.

use popart::ndarray::{Array1, Array2, array};
use popart::ops::{add, matmul};
use popart::{Arrays, Builder, DataType, InferenceSession, Model, TensorInfo};

use crate::common::{assert_fails, devices};

fn affine() -> popart::Result<Model> {
    let mut builder = Builder::new();
    let x = builder.input("x", TensorInfo::new(DataType::F32, [2, 2]));
    let w = builder.weight("w", array![[1f32, 2.], [3., 4.]]);
    builder.output("y", add(matmul(x, w), 10));
    builder.output("x_again", x);
    builder.finish()
}

#[test]
fn arrays_of_any_layout_go_in_and_kept_results_stay_intact() -> popart::Result<()> {
    for device in devices() {
        let mut session = InferenceSession::new(affine()?, &device)?;
        let x = array![[1f32, 0.], [1., 1.]];
        let first: (Array2<f32>, Array2<f32>) = session.call(&x)?;
        let second: (Array2<f32>, Array2<f32>) = session.call(x.t())?;
        assert_eq!(first, (array![[11., 12.], [14., 16.]], x.clone()));
        assert_eq!(second, (array![[14., 16.], [13., 14.]], x.t().to_owned()));
    }
    Ok(())
}

#[test]
fn wrong_arrays_are_errors_and_the_session_stays_usable() -> popart::Result<()> {
    let mut session = InferenceSession::new(affine()?, &devices()[0])?;
    let x = Array2::<f32>::eye(2);
    type Both = (Array2<f32>, Array2<f32>);
    assert_fails(session.call::<Both>(Array2::<f32>::eye(3)), &["input 'x'", "f32[2, 2]", "f32[3, 3]"]);
    assert_fails(session.call::<Both>(Array2::<f64>::eye(2)), &["input 'x'", "f32[2, 2]", "f64[2, 2]"]);
    assert_fails(session.call::<Both>((&x, &x)), &["takes 1 input ", "given 2"]);
    assert_fails(session.call::<Array2<f32>>(&x), &["has 2 outputs"]);
    assert_fails(session.call::<(Array2<f32>, Array1<f32>)>(&x), &["output 'x_again'", "f32[2, 2]", "rank 1"]);
    assert_eq!(session.call::<Both>(&x)?.0, array![[11., 12.], [13., 14.]]);
    Ok(())
}

#[test]
fn written_weights_are_checked_and_used() -> popart::Result<()> {
    for device in devices() {
        let mut session = InferenceSession::new(affine()?, &device)?;
        let x = Array2::<f32>::eye(2);
        for scale in [2., 3.] {
            session.write_weights(&Arrays::from_iter([("w", &x * scale)]))?;
            assert_eq!(session.call::<Vec<Array2<f32>>>(&x)?[0], &x * scale + 10.);
        }
        let wrong = Arrays::from_iter([("w", Array2::<f32>::eye(3)), ("v", x.clone())]);
        assert_fails(session.write_weights(&wrong), &["'w' must be f32[2, 2], but is f32[3, 3]", "'v' is unexpected"]);
        assert_eq!(session.read_weights()?["w"], (&x * 3.).into());
    }
    Ok(())
}
