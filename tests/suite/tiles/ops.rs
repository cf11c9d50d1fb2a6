//! Ops that compute on arrays or grow tile code, inside graphs.

use popart::prelude::*;
use popart::{Chip, Error, GradientCheck, IpuModel, Result, with_type};

use super::{Scale, Shift, run};
use crate::common::{assert_fails, devices};

/// The elements above a threshold, and how many there are.
#[custom_op(signature = <T: Float>(x: T[..s], threshold: Option<T[]>) -> (T[..s], i64[]))]
struct Above;

impl Compute for Above {
    fn compute(
        &self,
        (x, threshold): (Operand, Option<Operand>),
        (mut kept, mut count): (OperandMut, OperandMut),
    ) -> Result<()> {
        with_type!(x.data_type(), T in [f16, f32] => {
            let threshold = threshold.map_or(Ok(T::ZERO), |it| it.as_slice::<T>().map(|it| it[0]))?;
            assert!(!threshold.is_nan(), "no threshold");
            let count = &mut count.as_slice_mut::<i64>()?[0];
            kept.view_mut::<T>()?.zip_mut_with(&x.view::<T>()?, |kept, &x| if x > threshold {
                (*kept, *count) = (x, *count + 1);
            });
            Ok(())
        })
    }
}

graph! {
    fn filtered<T: Float>(x: T[a, b], threshold: Option<T[]>) -> (T[b, a], i64[]) {
        above(transpose(x), threshold)
    }
}

#[test]
fn an_op_computes_on_views() -> Result<()> {
    type Found<T> = (Array2<T>, Array0<i64>);
    let x = array![[1f32, -2.], [3., 4.]];
    assert_eq!(run::<Found<f32>>(filtered::model(), &x)?, (array![[1., 3.], [0., 4.]], arr0(3)));
    assert_eq!(run::<Found<f32>>(filtered::model(), (&x, &arr0(3f32)))?, (array![[0., 0.], [0., 4.]], arr0(1)));
    assert_eq!(run::<Found<f16>>(filtered::model(), &x.mapv(f16::from_f32))?.1, arr0(3));
    assert_eq!(run::<Found<f32>>(filtered::model(), &Array2::<f32>::zeros((0, 2)))?.1, arr0(0));
    assert_fails(run::<Found<f64>>(filtered::model(), &x.mapv(f64::from)), &["above", "f16 or f32, but found f64"]);
    for device in devices() {
        let mut session = InferenceSession::new(filtered::model(), &device)?;
        assert_fails(session.call::<Found<f32>>((&x, arr0(f32::NAN))), &["above: panicked: no threshold", file!()]);
        assert_eq!(session.call::<Found<f32>>((&x, arr0(0f32)))?.1, arr0(3));
    }
    Ok(())
}

#[custom_op(signature = (x: T[..s]) -> T[..s])]
struct Times {
    factor: f32,
}

impl Grow for Times {
    fn grow(&self, graph: &mut TileGraph, x: View, y: View) -> Result<()> {
        assert!(!self.factor.is_nan(), "no factor");
        if self.factor == 0.0 {
            return Err(Error::new("nothing would be left"));
        }
        graph.spread(Scale::vertex().x(x).out(y).factor(self.factor));
        Ok(())
    }
}

impl Grad for Times {
    fn grad(&self, _: Tensor, _: Tensor, dy: Tensor) -> Tensor {
        times(dy, self.factor)
    }
}

graph! {
    fn loss(x: f32[n, 3], factor: f32) -> f32[] {
        var w: f32[3, 2] = init::he_normal();
        let grown = repeat(2, x @ w, |h| times(h, factor));
        mean(square(grown + times(x, 0.5) @ w - 1.0))
    }

    fn plain_loss(x: f32[n, 3], factor: f32) -> f32[] {
        var w: f32[3, 2] = init::he_normal();
        mean(square(x @ w * (factor * factor + 0.5) - 1.0))
    }
}

fn batch() -> Array2<f32> {
    Array2::from_shape_fn((50, 3), |(row, column)| ((row * 3 + column) as f32).sin())
}

#[test]
fn a_grown_op_trains_as_its_formula_does() -> Result<()> {
    let small = Device::ipu(IpuModel::new(Chip::Gc2).with_tiles(2));
    for device in devices().into_iter().chain([small]) {
        let mut grown = TrainingSession::new(loss::model(1.5), Sgd::new(0.05), &device)?;
        let mut plain = TrainingSession::new(plain_loss::model(1.5), Sgd::new(0.05), &device)?;
        for _ in 0..5 {
            let (found, expected) = (grown.step(batch())?, plain.step(batch())?);
            assert!((found - expected).abs() < 1e-4 * expected, "{found} isn't {expected}");
        }
        GradientCheck::new(loss::model(1.5)).device(&device).run(batch())?;
    }
    Ok(())
}

#[test]
fn an_error_or_a_panic_in_grow_names_the_op() {
    assert_fails(run::<Array0<f32>>(loss::model(0.0), &batch()), &["times: nothing would be left", file!()]);
    assert_fails(run::<Array0<f32>>(loss::model(f32::NAN), &batch()), &["times: panicked: no factor", file!()]);
}

/// Works in place on its input, and has no gradient.
#[custom_op(signature = (x: f32[..s], by: f32[]) -> f32[..s])]
struct Shifted;

impl Grow for Shifted {
    fn grow(&self, graph: &mut TileGraph, (x, by): (View, View), y: View) -> Result<()> {
        graph.spread(Shift::vertex().x(&x).by(by));
        graph.copy(&x, &y);
        Ok(())
    }
}

#[test]
fn writing_an_input_leaves_the_tensor_as_it_was() -> Result<()> {
    graph! {
        fn both(x: f32[]) -> f32[4] {
            var w: f32[] = init::ones();
            let twice = x + x;
            stack([shifted(twice, twice), twice, shifted(w, 2.0) + w, shifted(x, 1.0) + x])
        }
    }
    assert_eq!(run::<Array1<f32>>(both::model(), &arr0(3f32))?, array![12., 6., 4., 7.]);
    Ok(())
}

#[test]
fn a_gradient_is_needed_only_on_the_way_to_a_weight() -> Result<()> {
    graph! {
        fn loss(x: f32[2], is_after_weight: bool) -> f32[] {
            var w: f32[2] = init::ones();
            sum(if is_after_weight { shifted(x * w, 1.0) } else { shifted(x, 1.0) * w })
        }
    }
    for device in devices() {
        let train = |is_after_weight| TrainingSession::new(loss::model(is_after_weight), Sgd::new(1.0), &device);
        assert_fails(train(true).and_then(|mut it| it.step(array![1f32, 2.])), &["shifted", "gradient", file!()]);
        let mut session = train(false)?;
        assert_fails(session.step(array![1f32, -2.]), &["shifted: vertex Shift on tile 0: compute returned false"]);
        assert_eq!([session.step(array![1f32, 2.])?, session.step(array![1f32, 2.])?], [5., -8.]);
    }
    Ok(())
}

#[test]
fn a_grown_op_runs_on_the_chip_that_it_is_placed_on() -> Result<()> {
    graph! {
        fn placed(x: f32[n]) -> f32[n] {
            #[ipu(1)]
            let y = shifted(times(x + 1.0, 2.0), 1.0);
            times(y, 3.0)
        }
    }
    let mut session = InferenceSession::new(placed::model(), &Device::ipu(IpuModel::default().with_ipus(2)))?;
    assert_eq!(session.call::<Array1<f32>>(array![0f32, 1.])?, array![9., 15.]);
    Ok(())
}

#[test]
fn an_op_must_say_how_it_runs() {
    #[custom_op(signature = (x: f32[]) -> f32[])]
    struct Idle;
    graph! {
        fn stuck(x: f32[]) -> f32[] {
            idle(x)
        }
    }
    assert_fails(run::<Array0<f32>>(stuck::model(), &arr0(1f32)), &["idle", "Expand", "Compute", "Grow"]);
}
