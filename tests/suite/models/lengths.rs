//! Files that are run at many lengths.

use popart::ndarray::{Axis, concatenate, s};
use popart::prelude::*;
use popart::{Result, onnx};

use super::message::{Message, graph, model, node, tensor};
use crate::common::{assert_fails, counting_compiles};

const DEPTH: usize = 16;

fn counted(file: &Message, cache_bytes: Option<usize>) -> Result<(InferenceSession, impl Fn() -> usize + use<>)> {
    let (mut options, compiles) = counting_compiles();
    options.program_cache_bytes = cache_bytes.unwrap_or(options.program_cache_bytes);
    Ok((
        InferenceSession::builder(onnx::from_bytes(file.as_ref())?, &Device::cpu()).options(options).build()?,
        compiles,
    ))
}

fn wave(rows: usize, phase: usize) -> Array2<f32> {
    Array2::from_shape_fn((rows, DEPTH), |(row, column)| ((row * DEPTH + column + 31 * phase) as f32).sin())
}

/// One head of attention over a cache. A token's position comes from the cache's length, and so does its mask.
fn decoder() -> Message {
    let nodes = [
        node("shape = Shape(past)"),
        node("old = Gather(shape, zero)"),
        node("total = Add(old, one)"),
        node("position = Cast(old)").with("to", 1),
        node("angles = Mul(position, rates)"),
        node("turn = Cos(angles)"),
        node("projected = MatMul(x, w)"),
        node("query = Mul(projected, turn)"),
        node("present = Concat(past, query)").with("axis", 0),
        node("keys = Transpose(present)"),
        node("scores = MatMul(query, keys)"),
        node("places = Range(zero, total, one)"),
        node("doubled = Add(places, places)"),
        node("twice_first = Add(first, first)"),
        node("is_seen = GreaterOrEqual(doubled, twice_first)"),
        node("masked = Where(is_seen, scores, hidden)"),
        node("weights = Softmax(masked)"),
        node("y = MatMul(weights, present)"),
    ];
    let stored = [
        tensor("w", wave(DEPTH, 1) / 4.),
        tensor("rates", wave(1, 2)),
        tensor("zero", arr0(0i64)),
        tensor("one", arr0(1i64)),
        tensor("hidden", arr0(f32::NEG_INFINITY)),
    ];
    model(stored.into_iter().fold(graph(&["x", "past", "first"], nodes, &["y", "present"]), Message::holding))
}

#[test]
fn a_growing_cache_is_served_by_few_programs_with_the_bits_of_a_fresh_session() -> Result<()> {
    let (mut session, compiles) = counted(&decoder(), None)?;
    let mut past = Array2::<f32>::zeros((0, DEPTH));
    for token in 0..600 {
        let (x, first) = (wave(1, token), token / 3);
        let (y, present): (Array2<f32>, Array2<f32>) = session.call((&x, &past, first as i64))?;

        let query = x.dot(&(wave(DEPTH, 1) / 4.)) * (wave(1, 2) * token as f32).cos();
        let seen = concatenate![Axis(0), past.slice(s![first.., ..]), query];
        let weights = query.dot(&seen.t()).exp();
        assert!((&y - weights.dot(&seen) / weights.sum()).abs().iter().all(|error| *error < 1e-4), "token {token}");
        if token % 7 == 0 {
            let inputs = (&x, &past, first as i64);
            assert_eq!(
                super::session(&decoder())?.call::<(Array2<f32>, Array2<f32>)>(inputs)?,
                (y.clone(), present.clone())
            );
            assert_eq!(session.fork()?.call::<(Array2<f32>, Array2<f32>)>(inputs)?.0, y);
        }
        past = present;
    }
    assert!(compiles() < 40, "600 lengths took {} compiles", compiles());
    Ok(())
}

/// As in a merged decoder, a flag picks between branches of different shapes.
#[test]
fn a_range_of_lengths_heeds_its_guard() -> Result<()> {
    let appended = graph(&[], [node("joined = Concat(past, x)").with("axis", 0)], &["joined"]);
    let choice = node("y = If(has_cache)").with("then_branch", appended);
    let choice = choice.with("else_branch", graph(&[], [node("alone = Neg(x)")], &["alone"]));
    let (mut session, compiles) = counted(&model(graph(&["x", "past", "has_cache"], [choice], &["y"])), None)?;
    for token in 2..200 {
        let (x, past, has_cache) = (wave(1, token), wave(token, 0), token % 50 != 0);
        let expected = if has_cache { concatenate![Axis(0), past, x] } else { -&x };
        assert_eq!(session.call::<Array2<f32>>((x, past, has_cache))?, expected);
    }
    assert!(compiles() < 20, "198 lengths took {} compiles", compiles());
    Ok(())
}

/// The count of elements above zero is the same at the first lengths, and then changes.
#[test]
fn a_guard_that_depends_on_the_length_is_checked_at_each() -> Result<()> {
    let nodes = [node("n = ReduceSum(x)"), node("y = Expand(one, n)")];
    let mut session = super::session(&model(graph(&["x"], nodes, &["y"]).holding(tensor("one", arr0(1f32)))))?;
    for length in 2..40 {
        let x = Array1::from_shape_fn(length, |place| i64::from(place % 20 == 0));
        assert_eq!(session.call::<Array1<f32>>(x)?.len(), length.div_ceil(20));
    }
    Ok(())
}

/// Each file computes a number `k` from the length `n`, and gives `x + k`.
#[test]
fn a_length_that_a_file_singles_out_keeps_its_own_result() -> Result<()> {
    type Case = (&'static [&'static str], fn(usize) -> usize);
    let cases: [Case; _] = [
        (&["k = Add(n, seven)"], |n| n + 7),
        (&["k = Min(n, special)"], |n| n.min(77)),
        (&["k = Mod(n, special)"], |n| n % 77),
        (&["k = Div(n, special)"], |n| n / 77),
        (&["k = BitwiseAnd(n, bit)"], |n| n & 64),
        (&["bits = BitwiseAnd(n, bit)", "all = Range(bits, special, seven)", "k = Size(all)"], |n| {
            (77 - (n & 64)).div_ceil(7)
        }),
        (&["gap = Sub(n, special)", "ratio = Sign(gap)", "k = Abs(ratio)"], |n| usize::from(n != 77)),
        (&["k = Mod(many, n)"], |n| 120 % n),
        (&["k = Div(many, n)"], |n| 120 / n),
        (
            &["left = Sub(far, n)", "end = Unsqueeze(left, zero)", "part = Slice(x, start, end)", "k = Size(part)"],
            |n| n.min(350 - n).saturating_sub(170),
        ),
        (&["k = Mul(n, n)"], |n| n * n),
        (&["is = Equal(n, special)", "k = Where(is, seven, n)"], |n| if n == 77 { 7 } else { n }),
    ];
    for (nodes, expected) in cases {
        let nodes = [&["n = Size(x)"], nodes, &["y = Add(x, k)"]].concat();
        let numbers = [("seven", 7i64), ("special", 77), ("bit", 64), ("many", 120), ("far", 350)];
        let lists = [("zero", 0i64), ("start", 170)].map(|(name, number)| tensor(name, array![number]));
        let stored = numbers.map(|(name, number)| tensor(name, arr0(number))).into_iter().chain(lists);
        let file =
            model(stored.into_iter().fold(graph(&["x"], nodes.iter().map(|it| node(it)), &["y"]), Message::holding));
        let rising = (2..300).collect::<Vec<_>>();
        let (falling, scattered) = (rising.iter().rev().copied(), rising.iter().map(|step| 1 + step * 77 % 299));
        let orders = [rising.clone(), falling.collect(), scattered.collect(), vec![2, 3, 4, 10, 7, 11, 12, 13, 9]];
        for lengths in orders {
            let (mut session, compiles) = counted(&file, None)?;
            for n in lengths {
                let x = Array1::from_iter(0..n as i64);
                assert_eq!(session.call::<Array1<i64>>(&x)?, x + expected(n) as i64, "{nodes:?} at {n}");
            }
            // Looking for a range in vain costs a few compiles at most.
            assert!(compiles() < if nodes[1].contains("Add") { 30 } else { 335 }, "{nodes:?}: {}", compiles());
        }
    }
    Ok(())
}

#[test]
fn a_length_beyond_a_table_is_still_an_error() -> Result<()> {
    let nodes = [node("n = Shape(x)"), node("start = Slice(table, zero, n)"), node("y = Add(x, start)")];
    let table = Array1::from_shape_fn(100, |place| place as f32 * 0.5);
    let file =
        model(graph(&["x"], nodes, &["y"]).holding(tensor("table", &table)).holding(tensor("zero", array![0i64])));
    let mut session = super::session(&file)?;
    for n in 2..=100 {
        assert_eq!(session.call::<Array1<f32>>(Array1::<f32>::ones(n))?, &table.slice(s![..n]) + 1.);
    }
    assert_fails(session.call::<Array1<f32>>(Array1::<f32>::ones(101)), &["f32[101]", "f32[100]"]);
    Ok(())
}

#[test]
fn graph_code_around_a_file_sees_every_length() -> Result<()> {
    graph! {
        fn wrapped(x: f32[n], file: popart::Model) -> f32[_] {
            let x = if n == 77 { x + 1.0 } else { x };
            file.call(&[("x", x)])[0]
        }
    }
    let file = onnx::from_bytes(model(graph(&["x"], [node("y = Neg(x)")], &["y"])).as_ref())?;
    let mut session = InferenceSession::new(wrapped::model(file), &Device::cpu())?;
    for n in 70..80 {
        assert_eq!(session.call::<Array1<f32>>(Array1::<f32>::zeros(n))?[0], if n == 77 { -1. } else { 0. });
    }
    Ok(())
}

/// The matrix is far larger than the cache, as bytes and as floats. The square of a length follows no line, so each length has a program.
#[test]
fn what_programs_share_doesnt_count_against_the_cache() -> Result<()> {
    let nodes = [
        node("w = DequantizeLinear(bytes, scale)"),
        node("n = Size(x)"),
        node("square = Mul(n, n)"),
        node("y = MatMul(x, w)"),
    ];
    let stored = [tensor("bytes", Array2::from_elem((512, 2048), 3i8)), tensor("scale", arr0(0.5f32))];
    let file = model(stored.into_iter().fold(graph(&["x"], nodes, &["y", "square"]), Message::holding));
    let (mut session, compiles) = counted(&file, Some(400 << 10))?;
    let mut counts = Vec::new();
    for _ in 0..3 {
        for rows in 2..10 {
            let (y, _): (Array2<f32>, i64) = session.call(Array2::<f32>::ones((rows, 512)))?;
            assert_eq!(y, Array2::from_elem((rows, 2048), 768.));
        }
        counts.push(compiles());
    }
    assert_eq!(counts, [counts[0]; 3]);
    Ok(())
}

#[test]
fn the_program_in_use_stays_whatever_the_limit() -> Result<()> {
    let (mut session, compiles) = counted(&model(graph(&["x"], [node("y = NonZero(x)")], &["y"])), Some(0))?;
    for _ in 0..3 {
        assert_eq!(session.call::<Array2<i64>>(array![1f32, 0., 2.])?, array![[0, 2]]);
    }
    assert_eq!(compiles(), 1);
    Ok(())
}

#[test]
fn nodes_that_look_alike_draw_numbers_of_their_own() -> Result<()> {
    let nodes = [node("a = RandomUniformLike(x)"), node("b = RandomUniformLike(x)")];
    let mut session = super::session(&model(graph(&["x"], nodes, &["a", "b"])))?;
    let (a, b): (Array1<f32>, Array1<f32>) = session.call(Array1::<f32>::zeros(8))?;
    assert_ne!(a, b);
    Ok(())
}
