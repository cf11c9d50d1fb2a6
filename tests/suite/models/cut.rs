//! Models that are cut where a size depends on data.

use popart::ndarray::Axis;
use popart::prelude::*;
use popart::{ErrorKind, Result, onnx};

use super::message::{Message, graph, model, node, tensor};
use crate::common::devices;

const WIDTH: usize = 300;

/// Small whole numbers, whose products are exact.
fn scattered(rows: usize, salt: usize) -> Array2<f32> {
    Array2::from_shape_fn((rows, WIDTH), |(row, column)| ((row * row + column * (row + salt) + salt) % 7) as f32 - 3.)
}

/// Twice multiplies by `w`, and keeps the rows that start above zero. It also gives the first product.
fn sieve() -> Message {
    let layer = |x: &str, y: &str| {
        [
            node(&format!("{y}_all = MatMul({x}, w)")),
            node(&format!("{y}_first = Gather({y}_all, first)")).with("axis", 1),
            node(&format!("{y}_kept = Greater({y}_first, zero)")),
            node(&format!("{y} = Compress({y}_all, {y}_kept)")).with("axis", 0),
        ]
    };
    let stored = [tensor("w", scattered(WIDTH, 1)), tensor("first", arr0(0i64)), tensor("zero", arr0(0f32))];
    let main = graph(&["x"], [layer("x", "h"), layer("h", "y")].concat(), &["y", "h_all"]);
    model(stored.into_iter().fold(main, Message::holding))
}

fn sieved(x: &Array2<f32>, w: &Array2<f32>) -> (Array2<f32>, Array2<f32>) {
    let kept =
        |all: &Array2<f32>| all.select(Axis(0), &Vec::from_iter((0..all.nrows()).filter(|&at| all[[at, 0]] > 0.)));
    (kept(&kept(&x.dot(w)).dot(w)), x.dot(w))
}

#[test]
fn each_part_follows_the_inputs_and_the_weights() -> Result<()> {
    for device in devices() {
        let mut session = InferenceSession::new(onnx::from_bytes(sieve().as_ref())?, &device)?;
        let mut counts = Vec::new();
        for w in [scattered(WIDTH, 1), scattered(WIDTH, 2)] {
            session.write_weights(&[("w", w.clone())].into_iter().collect())?;
            for x in [0, 3, 5, 0, 4].map(|salt| scattered(6, salt)).into_iter().chain([Array2::zeros((6, WIDTH))]) {
                let expected = sieved(&x, &w);
                assert_eq!(session.call::<(Array2<f32>, Array2<f32>)>(&x)?, expected);
                assert_eq!(session.fork()?.call::<(Array2<f32>, Array2<f32>)>(&x)?, expected);
                counts.push(expected.0.nrows());
            }
        }
        assert!(counts.contains(&0) && counts.iter().any(|count| *count > 1), "the sizes are {counts:?}");
    }
    Ok(())
}

/// Sums that should be 0 come out on either side of it, as they are rounded.
#[test]
fn a_size_fits_the_values_that_it_came_from() -> Result<()> {
    let nodes =
        [node("c = Conv(x, w)"), node("m = Greater(c, zero)"), node("f = Reshape(m, flat)"), node("y = NonZero(f)")];
    let w = Array4::from_shape_fn((64, 64, 3, 3), |(filter, channel, row, column)| {
        (((filter + channel / 2) * 9 + row * 3 + column) as f32).sin() * [1., -1.][channel % 2]
    });
    let stored = [tensor("w", w), tensor("zero", arr0(0f32)), tensor("flat", array![-1i64])];
    let file = model(stored.into_iter().fold(graph(&["x"], nodes, &["y", "f"]), Message::holding));
    let mut session = super::session(&file)?;
    let x =
        Array4::from_shape_fn((1, 64, 18, 18), |(_, channel, row, column)| ((channel / 2 + row * column) as f32).cos());
    let [first, second] = [(); 2].map(|()| session.call::<(Array2<i64>, Array1<bool>)>(&x));
    let (places, mask) = first?;
    assert!(places.iter().copied().eq((0..).zip(&mask).filter(|(_, is_set)| **is_set).map(|(place, _)| place)));
    assert_eq!(second?, (places, mask));
    Ok(())
}

#[test]
fn preparing_leaves_a_size_that_depends_on_data_to_the_first_run() -> Result<()> {
    let mut session = super::session(&model(graph(&["x: f32[3]"], [node("y = NonZero(x)")], &["y"])))?;
    for _ in 0..2 {
        session.prepare_device()?;
        assert_eq!(session.call::<Array2<i64>>(array![1f32, 0., 2.])?, array![[0, 2]]);
    }
    Ok(())
}

/// The loop's result has a row for each round, so it is run to find a size: while tracing, or to check a cached program.
#[test]
fn an_endless_loop_that_decides_a_size_is_cancelled() -> Result<()> {
    let round = [node("next = Sub(x, step)"), node("more = Greater(next, zero)")];
    let countdown = node("last, y = Loop(, yes, start)");
    let countdown = countdown.with("body", graph(&["number", "_", "x"], round, &["more", "next", "x"]));
    let main = graph(&["start", "step"], [countdown], &["y"]);
    let mut session = super::session(&model(main.holding(tensor("zero", arr0(0))).holding(tensor("yes", arr0(true)))))?;
    for _ in 0..2 {
        let canceller = session.canceller();
        let stopper = std::thread::spawn(move || {
            std::thread::sleep(std::time::Duration::from_millis(20));
            canceller.cancel();
        });
        assert_eq!(session.call::<Array1<i32>>((5, 0)).unwrap_err().kind(), ErrorKind::Cancelled);
        stopper.join().unwrap();
        assert_eq!(session.call::<Array1<i32>>((5, 2))?, array![5, 3, 1]);
    }
    Ok(())
}
