//! Results whose lengths depend on the data.

use popart::prelude::*;
use popart::{OpCheck, Result};

use crate::common::{assert_fails, devices};

/// The positive elements, and where they were. `lie` is added to their count.
#[custom_op(signature = (x: f32[n]) -> (f32[..=n], i64[1, ..=n], i64[]))]
struct Positives {
    #[default]
    lie: i64,
}

impl Compute for Positives {
    fn compute(&self, x: Operand, (mut kept, mut at, mut count): (OperandMut, OperandMut, OperandMut)) -> Result<()> {
        let (kept, at, count) = (kept.as_slice_mut::<f32>()?, at.as_slice_mut::<i64>()?, count.as_slice_mut::<i64>()?);
        let found = (0..).zip(x.as_slice::<f32>()?).filter(|(_, x)| **x > 0.0);
        count[0] = self.lie
            + found.enumerate().map(|(place, (index, &x))| (kept[place], at[place]) = (x, index)).count() as i64;
        Ok(())
    }
}

graph! {
    impl Grad for Positives {
        fn grad(&self, x: f32[n], outputs: (f32[n], i64[1, n], i64[]), gradients: (f32[n], i64[1, n], i64[])) -> f32[n] {
            scatter(zeros_like(x), outputs.1[0], gradients.0, axis = 0, reduction = "sum")
        }
    }

    fn doubled(x: f32[n], lie: i64) -> (f32[_], i64[1, _], f32[]) {
        let (kept, at, _) = positives(x * 2.0, lie = lie);
        (kept, at, mean(kept))
    }

    fn loss(x: f32[4]) -> f32[] {
        var w: f32[4] = init::ones();
        mean(positives(x * w).0)
    }

    /// `cargo check` mustn't take the bound for the length.
    fn exactly_two(x: f32[5]) -> f32[2] {
        positives(x).0
    }
}

type Found = (Array1<f32>, Array2<i64>, f32);

#[test]
fn the_length_follows_each_calls_data() -> Result<()> {
    for device in devices() {
        let mut session = InferenceSession::new(doubled::model(0), &device)?;
        for _ in 0..2 {
            assert_eq!(session.call::<Found>(array![1f32, -1., 2.])?, (array![2., 4.], array![[0, 2]], 3.));
            assert_eq!(session.call::<Found>(array![-1f32, 5., 0.])?, (array![10.], array![[1]], 10.));
            assert_eq!(session.call::<Found>(array![1f32, 1., 4.])?.2, 4.);
            assert_eq!(session.call::<Found>(array![0f32, 0., 0.])?.1.shape(), [1, 0]);
        }
        let large = Array1::from_shape_fn(100_000, |index| if index % 1000 == 7 { 1f32 } else { 0.0 });
        assert_eq!(session.call::<Found>(&large)?.1, Array2::from_shape_fn((1, 100), |(_, it)| it as i64 * 1000 + 7));
        let mut session = InferenceSession::new(exactly_two::model(), &device)?;
        assert_eq!(session.call::<Array1<f32>>(array![0f32, 1., 0., 0., 2.])?, array![1., 2.]);
    }
    Ok(())
}

#[test]
fn a_length_beyond_the_bound_is_an_error() -> Result<()> {
    for (lie, length) in [(1, "3"), (-3, "-1")] {
        let outcome = InferenceSession::new(doubled::model(lie), &Device::cpu())?.call::<Found>(array![1f32, 1.]);
        assert_fails(outcome, &[&format!("positives: it gives a length of {length}, but its bound is 2"), file!()]);
    }
    Ok(())
}

#[test]
fn a_gradient_flows_through_what_is_kept() -> Result<()> {
    for device in devices() {
        let mut session = TrainingSession::new(loss::model(), Sgd::new(0.25), &device)?;
        assert_eq!([session.step(array![2f32, -1., 4., 0.])?, session.step(array![4f32, 4., 4., 4.])?], [3., 3.25]);
    }
    OpCheck::new(Positives::new()).run(array![1f32, -2., 3.])
}

/// Its two ways disagree on its length.
#[custom_op(no_grad, signature = (x: f32[n]) -> (f32[..=n], i64[]))]
struct TwoFaced;

impl Compute for TwoFaced {
    fn compute(&self, _: Operand, (_, mut count): (OperandMut, OperandMut)) -> Result<()> {
        count.as_slice_mut::<i64>().map(|count| count[0] = 1)
    }
}

graph! {
    impl Expand for TwoFaced {
        fn expand(&self, x: f32[n]) -> (f32[n], i64[]) {
            (x, sum((x > 0.0) as i64))
        }
    }
}

#[test]
fn a_simulated_run_that_finds_another_length_than_the_host_is_an_error() -> Result<()> {
    graph! {
        fn first(x: f32[n]) -> f32[_] {
            two_faced(x).0
        }
    }
    let mut session = InferenceSession::new(first::model(), &Device::ipu_model())?;
    assert_fails(session.call::<Array1<f32>>(array![1f32, 2.]), &["two_faced", "disagree", file!()]);
    assert_eq!(session.call::<Array1<f32>>(array![1f32, -2.])?, array![1.]);
    Ok(())
}

#[test]
fn a_length_follows_the_precision_of_the_run() -> Result<()> {
    graph! {
        fn loss(x: f32[2, 2]) -> f32[] {
            var w: f32[2, 1] = init::ones();
            mean(positives(reshape(x @ w, [-1])).0)
        }
    }
    let mut options = SessionOptions::default();
    options.training.mixed_precision = Some(DataType::BF16);
    let mut session =
        TrainingSession::builder(loss::model(), Sgd::new(0.1), &Device::cpu()).options(options).build()?;
    // The first row's sum is positive only before it is rounded.
    assert_eq!(session.evaluate(array![[1.001f32, -1.], [1., 1.]])?, 2.);
    assert_eq!(session.step(array![[2f32, -1.], [1., 1.]])?, 1.5);
    Ok(())
}

#[test]
fn without_values_there_is_no_length() {
    let mut builder = Builder::new();
    positives(builder.input("x", TensorInfo::new(DataType::F32, [3])));
    assert_fails(builder.finish(), &["positives", "its result is bounded", "`Builder`"]);
}

#[test]
fn each_axis_can_have_its_own_length_and_infer_can_give_the_bound() -> Result<()> {
    /// Its input twice over, as one row and as one column, cut to the lengths that it is given.
    #[custom_op(signature = (x: f32[n], lengths: i64[2]) -> (f32[1, ..=_], f32[..=_, 1], i64[2]))]
    struct Twice;
    impl popart::Infer for Twice {
        fn infer(&self, (x, lengths): (TensorInfo, TensorInfo)) -> Result<(TensorInfo, TensorInfo, TensorInfo)> {
            Ok((x.with_shape([1, 2 * x.elements()]), x.with_shape([2 * x.elements(), 1]), lengths))
        }
    }
    impl Expand for Twice {
        fn expand(&self, (x, lengths): (Tensor, Tensor)) -> (Tensor, Tensor, Tensor) {
            (reshape(concat([x, x]), [1, -1]), reshape(concat([x, x]), [-1, 1]), lengths)
        }
    }
    graph! {
        fn cut(x: f32[n], lengths: i64[2]) -> (f32[1, _], f32[_, 1]) {
            let (row, column, _) = twice(x, lengths);
            (row, column)
        }
    }
    for device in devices() {
        let mut session = InferenceSession::new(cut::model(), &device)?;
        let mut call = |lengths| session.call::<(Array2<f32>, Array2<f32>)>((array![1f32, 2.], lengths));
        assert_eq!(call(array![3i64, 1])?, (array![[1., 2., 1.]], array![[1.]]));
        assert_eq!(call(array![1, 4])?, (array![[1.]], array![[1.], [2.], [1.], [2.]]));
        assert_fails(call(array![1, 5]), &["twice: it gives a length of 5, but its bound is 4"]);
    }
    Ok(())
}
