//! Masks, and the ops whose results' lengths depend on the data, against NumPy's results and plain loops.

use popart::ndarray::{Array, Array3, ArrayD, Axis, arr0, s};
use popart::prelude::*;
use popart::{GradientCheck, Result};

use crate::common::{assert_fails, devices};

fn numbers() -> Array3<i32> {
    Array::from_iter(0..24).into_shape_with_order((2, 3, 4)).unwrap()
}

#[test]
fn nonzero_lists_coordinates() -> Result<()> {
    graph! {
        fn places(x: f32[..s]) -> i64[_, _] {
            ops::nonzero(x)
        }
    }
    for device in devices() {
        let mut session = InferenceSession::new(places::model(), &device)?;
        let mut call = |x: ArrayD<f32>| session.call::<Array2<i64>>(x);
        assert_eq!(call(array![[0., -2., 0.], [f32::NAN, -0., 1.]].into_dyn())?, array![[0, 1], [1, 0], [1, 2]]);
        assert_eq!(call(array![0., 3., 4.].into_dyn())?, array![[1], [2]]);
        assert_eq!(call(ArrayD::zeros(vec![2, 0, 3]))?.shape(), [0, 3]);
        assert_eq!(call(arr0(1.).into_dyn())?.shape(), [1, 0]);
    }
    Ok(())
}

#[test]
fn unique_sorts_and_counts() -> Result<()> {
    graph! {
        fn elements(x: i32[a, b]) -> (i32[_], i64[_], i64[a, b], i64[_]) {
            ops::unique_all(x)
        }

        fn columns(x: f32[a, b]) -> (f32[a, _], f32[_]) {
            (ops::unique(x, axis = 1), ops::unique(x))
        }
    }
    type All = (Array1<i32>, Array1<i64>, Array2<i64>, Array1<i64>);
    for device in devices() {
        let mut session = InferenceSession::new(elements::model(), &device)?;
        let expected = (array![-1, 3, 7], array![1, 2, 0], array![[2, 0, 1], [2, 2, 0]], array![2, 1, 3]);
        assert_eq!(session.call::<All>(array![[7, -1, 3], [7, 7, -1]])?, expected);
        assert_eq!(session.call::<All>(array![[5]])?, (array![5], array![0], array![[0]], array![1]));
        assert_eq!(session.call::<All>(Array2::<i32>::zeros((0, 2)))?.3.len(), 0);

        let mut session = InferenceSession::new(columns::model(), &device)?;
        let x = array![[2., 1., 2., 1.], [f32::NAN, 4., f32::NAN, 3.]];
        let (columns, values): (Array2<f32>, Array1<f32>) = session.call(x)?;
        let marked = |x: f32| if x.is_nan() { -1. } else { x };
        assert_eq!(columns.mapv(marked), array![[1., 1., 2.], [3., 4., -1.]]);
        assert_eq!(values.mapv(marked), array![1., 2., 3., 4., -1.]);
    }
    Ok(())
}

#[test]
fn a_mask_keeps_what_it_marks() -> Result<()> {
    graph! {
        fn kept(x: i32[2, 3, 4], plane: bool[2, 3], row: bool[4]) -> (i32[5], i32[2, 4], i32[2, 3, _], i32[2, _], i32[_]) {
            // `cargo check` can't tell that this is a mask, nor how many axes it has.
            let hidden = std::convert::identity(plane);
            let _: i32[2, 4] = x[hidden];
            (x[x % 5 == 0], x[plane], x[..., row], x[.., x[0] > 8], x[1, -1, row])
        }
    }
    type Kept = (Array1<i32>, Array2<i32>, Array3<i32>, Array2<i32>, Array1<i32>);
    let (x, plane, row) =
        (numbers(), array![[false, true, false], [false, false, true]], array![true, false, false, true]);
    let (rows, tails) = (array![[4, 5, 6, 7], [20, 21, 22, 23]], array![[9, 10, 11], [21, 22, 23]]);
    let expected = (array![0, 5, 10, 15, 20], rows, x.select(Axis(2), &[0, 3]), tails, array![20, 23]);
    for device in devices() {
        assert_eq!(InferenceSession::new(kept::model(), &device)?.call::<Kept>((&x, &plane, &row))?, expected);
    }
    Ok(())
}

#[test]
fn a_mask_must_fit_its_axes() -> Result<()> {
    graph! {
        fn kept(x: i32[a, b, c], mask: bool[..s]) -> Tensor {
            x[.., mask]
        }
    }
    let mut session = InferenceSession::new(kept::model(), &Device::cpu())?;
    let mut call = |shape: &[usize]| session.call::<ArrayD<i32>>((numbers(), ArrayD::from_elem(shape, false)));
    assert_fails(call(&[4, 3]), &["the mask is bool[4, 3], which doesn't fit i32[2, 3, 4] from axis 1", file!()]);
    assert_fails(call(&[3, 4, 1]), &["too many"]);
    assert_eq!(call(&[3])?.shape(), [2, 0, 4]);
    Ok(())
}

#[test]
fn what_a_mask_marks_can_be_assigned() -> Result<()> {
    graph! {
        fn changed(x: i32[2, 3, 4], rows: bool[3]) -> (i32[2, 3, 4], i32[2, 3, 4], i32[2, 3, 4]) {
            let (mut a, mut b, mut c) = (x, x, x);
            a[a < 5] = -1;
            a[a > 20] *= 2;
            b[.., rows] = x[0, 0];
            c[1, rows] = x[0, ..2];
            (a, b, c)
        }
    }
    let (x, mut b, mut c) = (numbers(), numbers(), numbers());
    let a = x.mapv(|x| if x < 5 { -1 } else { x * (1 + i32::from(x > 20)) });
    b.slice_mut(s![.., ..;2, ..]).assign(&x.slice(s![0, 0, ..]));
    c.slice_mut(s![1, ..;2, ..]).assign(&x.slice(s![0, ..2, ..]));
    for device in devices() {
        let mut session = InferenceSession::new(changed::model(), &device)?;
        let found: (Array3<i32>, Array3<i32>, Array3<i32>) = session.call((&x, array![true, false, true]))?;
        assert_eq!(found, (a.clone(), b.clone(), c.clone()));
    }
    Ok(())
}

#[test]
fn filling_what_a_mask_marks_needs_no_length() -> Result<()> {
    graph! {
        fn rectified(x: f32[n]) -> f32[n] {
            let mut y = x;
            y[y < 0.0] = 0.0;
            y
        }
    }
    let mut builder = Builder::new();
    let y = rectified(builder.input("x", TensorInfo::new(DataType::F32, [3])));
    builder.output("y", y);
    let model = builder.finish()?;
    GradientCheck::new(model.clone()).run(array![1f32, -2., 3.])?;
    let y: Array1<f32> = InferenceSession::new(model, &Device::cpu())?.call(array![1f32, -2., 3.])?;
    assert_eq!(y, array![1., 0., 3.]);
    Ok(())
}

#[test]
fn gradients_reach_what_is_selected() -> Result<()> {
    graph! {
        fn loss(x: f32[4], boxes: f32[4, 4]) -> f32[] {
            var w: f32[4] = init::ones();
            let y = x * w;
            mean(y[y > 0.0]) + sum(y[ops::non_max_suppression(boxes, y)]) + sum(ops::unique(y))
        }
    }
    for device in devices() {
        let mut session = TrainingSession::new(loss::model(), Sgd::new(0.125), &device)?;
        // The boxes are all the same, so only the best is kept. The gradient is 1.5 × 2, -1, 2.5 × 4 and 0.
        let boxes = Array2::from_shape_fn((4, 4), |(_, at)| at as f32);
        assert_eq!(session.step((array![2f32, -1., 4., 0.], &boxes))?, 3. + 4. + 5.);
        assert_eq!(session.step((array![8f32, 8., 8., 8.], &boxes))?, 22. / 3. + 9. + 20.);
    }
    Ok(())
}

#[test]
fn suppression_keeps_what_a_plain_loop_does() -> Result<()> {
    graph! {
        fn kept(boxes: f64[n, 4], scores: f64[n], least: Option<f64>, most: Option<usize>) -> i64[_] {
            ops::non_max_suppression(boxes, scores, iou_threshold = 0.25, score_threshold = least, max_count = most)
        }
    }
    let mut random = fastrand::Rng::with_seed(1);
    for (count, least, most) in [(0, None, None), (300, None, None), (300, Some(3.0), None), (300, None, Some(40))] {
        // Whole numbers make ties.
        let corners = Array2::from_shape_simple_fn((count, 4), || f64::from(random.u8(1..12)));
        let boxes =
            Array2::from_shape_fn((count, 4), |(n, at)| corners[[n, at % 2]] * 2. + corners[[n, at]] * (at / 2) as f64);
        let scores = Array1::from_shape_simple_fn(count, || f64::from(random.i8(-9..9)));
        let shared = |a: usize, b: usize| {
            let side = |at| (boxes[[a, at + 2]].min(boxes[[b, at + 2]]) - boxes[[a, at]].max(boxes[[b, at]])).max(0.);
            side(0) * side(1)
        };
        let mut order = Vec::from_iter((0..count).filter(|&it| least.is_none_or(|least| scores[it] > least)));
        order.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
        let mut expected = Vec::new();
        for a in order {
            if expected.iter().all(|&b| shared(a, b) / (shared(a, a) + shared(b, b) - shared(a, b)) <= 0.25) {
                expected.push(a);
            }
        }
        let expected = Array1::from_iter(expected.into_iter().take(most.unwrap_or(count)).map(|it| it as i64));
        for device in devices() {
            let mut session = InferenceSession::new(kept::model(least, most), &device)?;
            assert_eq!(session.call::<Array1<i64>>((&boxes, &scores))?, expected);
        }
    }
    Ok(())
}
