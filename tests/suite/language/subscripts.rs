//! Slicing and assignment in part, against ndarray's.

use popart::ndarray::{Array, Array1, Array2, Array3, ArrayD, Axis, NewAxis, arr0, array, s};
use popart::prelude::*;

use super::run;
use crate::common::{assert_fails, devices};

fn numbers() -> Array3<i32> {
    Array::from_iter(0..60).into_shape_with_order((3, 4, 5)).unwrap()
}

/// Checks reading and assigning each `[ours] => [ndarray's]`.
macro_rules! same_parts {
    ($([$($ours:tt)*] => [$($theirs:tt)*],)*) => {$({
        graph! {
            fn part(x: i32[3, 4, 5]) -> (Tensor, i32[3, 4, 5]) {
                let mut y = x;
                y[$($ours)*] = -1 - x[$($ours)*];
                y[$($ours)*] *= 2;
                (x[$($ours)*], y)
            }
        }
        let (x, mut y) = (numbers(), numbers());
        y.slice_mut(s![$($theirs)*]).mapv_inplace(|old| (-1 - old) * 2);
        let expected = (x.slice(s![$($theirs)*]).into_dyn().to_owned(), y);
        assert_eq!(run::<(ArrayD<i32>, Array3<i32>)>(part::model(), &x), expected, stringify!($($ours)*));
    })*};
}

#[test]
#[allow(clippy::reversed_empty_ranges)]
fn parts_are_those_that_ndarray_takes() {
    same_parts! {
        [1] => [1, .., ..],
        [1..] => [1.., .., ..],
        [-1] => [-1, .., ..],
        [.., 1..3] => [.., 1..3, ..],
        [..., 2] => [.., .., 2],
        [0, ..., -2..] => [0, .., -2..],
        [1..-1, ..=2, 1..1 + 3] => [1..-1, ..=2, 1..4],
        [..;2, ..;-1, 1..;-3] => [..;2, ..;-1, 1..;-3],
        [None, 2, None, ..=-1] => [NewAxis, 2, NewAxis, .., ..],
        [.., 3..1] => [.., 3..1, ..],
        [2, 3, 4] => [2, 3, 4],
        [...] => [.., .., ..],
    }
}

#[test]
fn tensors_are_subscripts() {
    graph! {
        fn picked(x: i32[3, 4, 5], at: i32[], rows: i64[2]) -> (i32[4, 5], i32[2, 4, 5], i32[3, 2], i32[3, 4, 5]) {
            let mut y = x;
            y[at, rows] = 0;
            y[.., 0, at..at + 2] = x[0, 0, ..2];
            (x[at], x[at..at + 2], x[.., rows, 0], y)
        }
    }
    let (x, mut y) = (numbers(), numbers());
    y.slice_mut(s![1, 2.., ..]).fill(0);
    y.slice_mut(s![.., 0, 1..3]).assign(&array![0, 1]);
    let rows = x.select(Axis(1), &[3, 2]).slice_move(s![.., .., 0]);
    let expected = (x.slice(s![1, .., ..]).to_owned(), x.slice(s![1.., .., ..]).to_owned(), rows, y);
    assert_eq!(
        run::<(Array2<i32>, Array3<i32>, Array2<i32>, Array3<i32>)>(picked::model(), (&x, &arr0(1), &array![-1i64, 2])),
        expected
    );
}

#[test]
fn an_offset_out_of_range_fails_on_the_device() -> popart::Result<()> {
    graph! {
        fn window(x: f32[4], at: i32[]) -> f32[2] {
            x[at..at + 2]
        }
    }
    for device in devices() {
        let (mut session, x) = (InferenceSession::new(window::model(), &device)?, array![1f32, 2., 3., 4.]);
        assert_fails(session.call::<Array1<f32>>((&x, arr0(3))), &[file!()]);
        assert_eq!(session.call::<Array1<f32>>((&x, arr0(2)))?, array![3., 4.]);
    }
    Ok(())
}

#[test]
fn host_collections_are_indexed_as_in_rust() {
    graph! {
        fn listed(x: f32[3], sizes: &[usize]) -> f32[2] {
            let mut lists = vec![vec![x], Vec::new()];
            lists[1].push(x * 2);
            lists[0][0] += 1;
            let (mut counts, mut names) = ([0u8; 2], vec![String::new()]);
            counts[0] = 1;
            counts[usize::from(counts[0])] += 2;
            names[0] += "a";
            assert_eq!((counts, names), ([1, 2], vec!["a".into()]));
            let (first, range) = (sizes[0], sizes[1..][0]..3);
            let tail = &sizes[first..first + 2];
            for part in &mut lists[1..] {
                part[0] = part[0][range.clone()];
            }
            lists.iter().map(|list| list[0][first..first + 1]).fold(lists[1][0] * tail.len(), |a, b| a + b)
        }
    }
    assert_eq!(run::<Array1<f32>>(listed::model(&[0, 1]), &array![1f32, 2., 3.]), array![14., 18.]);
}

/// Checks a read, and that a write changes the same elements, against a rule for each element of the result.
macro_rules! assert_picks {
    ([$($subscripts:tt)*], $shape:expr, $source:expr) => {{
        graph! {
            fn part(x: i32[3, 4, 5]) -> (Tensor, i32[3, 4, 5]) {
                let mut y = x;
                y[$($subscripts)*] = -x[$($subscripts)*];
                (x[$($subscripts)*], y)
            }
        }
        let x = Array3::from_shape_fn((3, 4, 5), |(a, b, c)| (1 + 100 * a + 10 * b + c) as i32);
        let (mut y, source): (_, fn(&popart::ndarray::IxDyn) -> [usize; 3]) = (x.clone(), $source);
        let expected = ArrayD::from_shape_fn(&$shape[..], |at| {
            y[source(&at)] = -x[source(&at)];
            x[source(&at)]
        });
        assert_eq!(run::<(ArrayD<i32>, Array3<i32>)>(part::model(), &x), (expected, y), stringify!($($subscripts)*));
    }};
}

#[test]
fn lists_broadcast_together_as_in_numpy() {
    assert_picks!([.., [0, -1]], [3, 2, 5], |at| [at[0], [0, 3][at[1]], at[2]]);
    assert_picks!([vec![2, 0]], [2, 4, 5], |at| [[2, 0][at[0]], at[1], at[2]]);
    assert_picks!([arange(3), arange(3)], [3, 5], |at| [at[0], at[0], at[1]]);
    assert_picks!([1.., [3, 1], [-1, 0]], [2, 2], |at| [1 + at[0], [3, 1][at[1]], [4, 0][at[1]]]);
    assert_picks!([.., arange(2)[.., None], [4, 2, 0]], [3, 2, 3], |at| [at[0], at[1], 4 - 2 * at[2]]);
    assert_picks!([[2, 0], ..;2, [1, 3]], [2, 2], |at| [[2, 0][at[0]], 2 * at[1], [1, 3][at[0]]]);
    assert_picks!([[2, 0], 1, [1, 3]], [2], |at| [[2, 0][at[0]], 1, [1, 3][at[0]]]);
    assert_picks!([.., [1, 2], None, [0]], [2, 3, 1], |at| [at[1], 1 + at[0], 0]);
    assert_picks!([arange(3) > 0, [3, 0]], [2, 5], |at| [1 + at[0], [3, 0][at[0]], at[1]]);
}

#[test]
fn each_list_is_checked_against_its_own_axis() {
    graph! {
        fn points(x: f32[2, 3], columns: i64[2]) -> f32[2] {
            x[arange(2), columns]
        }
    }
    let x = array![[1f32, 2., 3.], [4., 5., 6.]];
    let mut session = InferenceSession::new(points::model(), &Device::cpu()).unwrap();
    assert_eq!(session.call::<Array1<f32>>((&x, array![2_i64, -3])).unwrap(), array![3., 4.]);
    // As a position among all six elements, 3 would be in range.
    assert!(session.call::<Array1<f32>>((&x, array![3_i64, 0])).unwrap_err().to_string().contains("out of range"));
    popart::GradientCheck::new(points::model()).run((&x, array![2_i64, -3])).unwrap();
}
