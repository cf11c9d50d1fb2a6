//! Key-value caches: offsets for each row, windows, halves, and a `state` that is read, written, forked and resized.

use popart::ndarray::{Axis, s};
use popart::ops::{dynamic_slice, dynamic_update, rotary};
use popart::prelude::*;
use popart::{Arrays, DataType, GradientCheck, Model, Patterns, Replicas, Result, TensorData};

use crate::common::{assert_fails, devices};

graph! {
    fn attend(
        query: f32[batch, heads, n, depth], keys: f16[batch, groups, room, depth], values: f16[batch, groups, room, depth],
        offset: i32[batch], window: Option<usize>,
    ) -> (f32[batch, heads, n, depth], f32[batch, heads, n, depth]) {
        let y = attention(query, keys, values, offset = offset, causal = true, window = window);
        (y, query)
    }

    fn attend_and_differentiate(
        query: f32[batch, heads, n, depth], keys: f16[batch, groups, room, depth], values: f16[batch, groups, room, depth],
        offset: i32[batch], window: Option<usize>,
    ) -> (f32[batch, heads, n, depth], f32[batch, heads, n, depth]) {
        let (y, _) = attend(query, keys, values, offset, window);
        (y, grad(y, query))
    }

    /// Each row adds `lengths` of its tokens to its cache. The others are padding, which later tokens overwrite.
    fn decode(x: f32[batch, 2, n, 16], lengths: i64[batch], room: usize) -> f32[batch, 2, n, 16] {
        state cache: f16[batch, 1, room, 16] = init::zeros();
        state filled: i64[batch] = init::zeros();
        let (start, x) = (filled, rotary(x, positions = filled[.., None, None] + arange(n)));
        cache = dynamic_update(cache, x[.., ..1] as f16, start, axis = 2);
        filled += lengths;
        attention(x, cache, cache, offset = start, causal = true)
    }

    fn total(x: f32[batch]) -> f32[batch] {
        state so_far: f32[batch] = init::ones();
        so_far += x;
        so_far
    }
}

/// Eighths, which halves hold exactly.
fn random(seed: u64, shape: [usize; 4]) -> Array4<f32> {
    let mut rng = fastrand::Rng::with_seed(seed);
    Array4::from_shape_simple_fn(shape, || f32::from(rng.i8(-8..=8)) / 8.)
}

#[track_caller]
fn assert_close(found: &Array4<f32>, expected: &Array4<f32>) {
    let is_close = found.dim() == expected.dim() && (found - expected).iter().all(|error| error.abs() < 1e-4);
    assert!(is_close, "{found} isn't {expected}");
}

fn by_definition([query, keys, values]: &[Array4<f32>; 3], offsets: &[i32], window: usize) -> Array4<f32> {
    Array4::from_shape_fn(query.dim(), |(row, head, number, column)| {
        let end = (offsets[row] + number as i32 + 1).max(0) as usize;
        let seen = s![row, head / (query.dim().1 / keys.dim().1), end.saturating_sub(window)..end, ..];
        let scores = keys.slice(seen).dot(&query.slice(s![row, head, number, ..])) / (query.dim().3 as f32).sqrt();
        scores.exp().dot(&values.slice(seen).column(column)) / scores.exp().sum().max(f32::MIN_POSITIVE)
    })
}

#[test]
fn each_row_sees_its_own_window_of_halves_and_nothing_else_of_the_cache() -> Result<()> {
    let offsets = [0, 290, -1];
    for (queries, window) in [(1, None), (1, Some(7)), (3, Some(1)), (30, Some(270)), (30, Some(usize::MAX >> 1))] {
        let mut arrays = [random(1, [3, 6, queries, 8]), random(2, [3, 2, 330, 8]), random(3, [3, 2, 330, 8])];
        let expected = by_definition(&arrays, &offsets, window.unwrap_or(usize::MAX));
        for (row, offset) in offsets.into_iter().enumerate() {
            let (start, end) = (((offset + 1) as usize).saturating_sub(window.unwrap_or(330)), offset + queries as i32);
            for cache in &mut arrays[1..] {
                cache.slice_mut(s![row, .., ..start, ..]).fill(f32::NAN);
                cache.slice_mut(s![row, .., end.., ..]).fill(f32::NAN);
            }
        }
        let [query, keys, values] = arrays;
        let inputs = (&query, &keys.mapv(f16::from_f32), &values.mapv(f16::from_f32), &Array1::from_iter(offsets));
        for device in devices() {
            for model in [attend::model(window), attend_and_differentiate::model(window)] {
                let (found, gradient): (Array4<f32>, Array4<f32>) =
                    InferenceSession::new(model, &device)?.call(inputs)?;
                assert_close(&found, &expected);
                assert!(gradient.iter().all(|it| it.is_finite()));
            }
        }
        let mut session = InferenceSession::new(attend::model(window), &Device::cpu())?;
        session.call::<Vec<TensorData>>(inputs)?;
        let text = session.program()?;
        assert!(text.contains("causal from offset") && !text.contains("Cast(F32)") && !text.contains("bool"), "{text}");
    }
    Ok(())
}

#[test]
fn windows_and_each_rows_own_place_have_gradients() -> Result<()> {
    graph! {
        fn appended(x: f64[2, 2, 2, 3], cache: f64[2, 1, 6, 3], start: i32[2]) -> (f64[2, 2, 2, 3], f64[2, 1, 3, 3]) {
            let cache = dynamic_update(cache, x[.., ..1], start, axis = 2);
            (attention(x, cache, sin(cache), offset = start, causal = true, window = 3), dynamic_slice(cache, start, 3, axis = 2))
        }
    }
    let inputs = (&random(1, [2, 2, 2, 3]).mapv(f64::from), &random(2, [2, 1, 6, 3]).mapv(f64::from), &array![3, 0]);
    let mut session = InferenceSession::new(appended::model(), &Device::cpu())?;
    let (_, part): (TensorData, Array4<f64>) = session.call(inputs)?;
    assert_eq!(part.slice(s![.., 0, ..2, ..]), inputs.0.slice(s![.., 0, .., ..]));
    assert_eq!([part[[0, 0, 2, 0]], part[[1, 0, 2, 0]]], [inputs.1[[0, 0, 5, 0]], inputs.1[[1, 0, 2, 0]]]);
    for start in [array![0, 5], array![-1, 0]] {
        assert_fails(session.call::<Vec<TensorData>>((inputs.0, inputs.1, start)), &["out of range", "caches.rs"]);
    }
    GradientCheck::new(appended::model()).run(inputs)
}

#[test]
fn offsets_windows_and_types_that_make_no_sense_are_refused() {
    let refused = |op: ops::Attention, offsets: Option<&[usize]>, [query, key]: [DataType; 2], message: &str| {
        let mut builder = Builder::new();
        let [query, key] =
            [("query", query), ("key", key)].map(|(name, it)| builder.input(name, TensorInfo::new(it, [3, 2, 4])));
        let offset = offsets.map(|shape| builder.input("offset", TensorInfo::new(DataType::I32, shape)));
        builder.output("y", op.apply((query, key, key, None, offset)));
        assert_fails(builder.finish(), &[message]);
    };
    let (causal, floats) = (|| ops::Attention::new().causal(true), [DataType::F32; 2]);
    refused(causal(), Some(&[2]), floats, "each of the 3 rows");
    refused(causal(), Some(&[3, 1]), floats, "each of the 3 rows");
    refused(causal().window(0), None, floats, "at least 1");
    refused(ops::Attention::new().window(2), None, floats, "`window` needs `causal = true`");
    refused(causal(), None, [DataType::F16, DataType::F32], "f16");
}

fn decoder(room: usize) -> Result<InferenceSession> {
    InferenceSession::new(decode::model(room), &Device::cpu())
}

fn feed(session: &mut InferenceSession, x: &Array4<f32>) -> Result<Array4<f32>> {
    session.call((x, Array1::from_elem(x.dim().0, x.dim().2 as i64)))
}

#[test]
fn rows_of_different_lengths_decode_as_each_does_alone() -> Result<()> {
    let (prompts, lengths, next) = (random(1, [3, 2, 5, 16]), array![5i64, 1, 3], random(2, [3, 2, 1, 16]));
    for device in devices() {
        let mut session = InferenceSession::new(decode::model(9), &device)?;
        session.call::<TensorData>((&prompts, &lengths))?;
        let together = feed(&mut session, &next)?;
        for (row, &length) in lengths.iter().enumerate() {
            let parts =
                [prompts.slice(s![row..=row, .., ..length as usize, ..]), next.slice(s![row..=row, .., .., ..])];
            session.reset_state()?;
            let alone = feed(&mut session, &popart::ndarray::concatenate(Axis(2), &parts)?)?;
            assert_close(&together.select(Axis(0), &[row]), &alone.select(Axis(2), &[length as usize]));
        }
    }
    Ok(())
}

#[test]
fn state_is_read_written_and_forked_and_each_copy_goes_its_own_way() -> Result<()> {
    let [prompt, first, second] = [(1, 300), (2, 1), (3, 1)].map(|(seed, length)| random(seed, [2, 2, length, 16]));
    let continued = |token| {
        let mut session = decoder(1 << 14)?;
        feed(&mut session, &prompt).and_then(|_| feed(&mut session, token))
    };
    let mut session = decoder(1 << 14)?;
    feed(&mut session, &prompt)?;
    let (saved, mut fork) = (session.read_state()?, session.fork_with_state()?);
    assert_eq!(Vec::from_iter(saved.names()), ["cache", "filled"]);
    assert_eq!(fork.read_state()?["cache"].bytes().as_ptr(), saved["cache"].bytes().as_ptr());
    assert_eq!(feed(&mut session, &first)?, continued(&first)?);
    assert_eq!(feed(&mut fork, &second)?, continued(&second)?);
    assert_eq!(saved["filled"].as_slice::<i64>()?, [300; 2]);
    for other in [&mut session, &mut decoder(1 << 14)?] {
        other.write_state(&saved)?;
        assert_eq!(feed(other, &second)?, continued(&second)?);
    }
    assert_eq!(session.fork()?.read_state()?["filled"].as_slice::<i64>()?, [0; 2]);
    Ok(())
}

#[test]
fn state_that_does_not_suit_is_refused_whole() -> Result<()> {
    let mut session = decoder(4)?;
    let state = |name, array: TensorData| Arrays::from_iter([("filled", array![1i64, 1].into()), (name, array)]);
    assert_fails(session.write_state(&state("cach", arr0(0).into())), &["'cach' is unexpected", "'cache'"]);
    assert_fails(session.write_state(&state("cache", arr0(0).into())), &["'cache' must be f16 of rank 4"]);
    let wider = state("cache", Array4::<f16>::default((2, 1, 5, 16)).into());
    session.write_state(&wider)?;
    assert_fails(feed(&mut session, &random(0, [2, 2, 1, 16])), &["'cache' is f16[2, 1, 5, 16]", "reset_state"]);
    session.reset_state()?;
    feed(&mut session, &random(0, [2, 2, 3, 16]))?;
    assert_fails(session.write_state(&wider), &["'cache' must be f16[2, 1, 4, 16]"]);
    assert_eq!(session.read_state()?["filled"].as_slice::<i64>()?, [3; 2]);
    Ok(())
}

#[test]
fn state_takes_a_new_batch_size_once_it_is_reset() -> Result<()> {
    let add = |session: &mut InferenceSession, batch| session.call::<Array1<f32>>(Array1::<f32>::ones(batch));
    for (device, replicas) in devices().into_iter().zip([2, 1]).chain([(Device::cpu(), 1)]) {
        let mut options = SessionOptions::default();
        options.replicas = Replicas::new(replicas);
        let mut session = InferenceSession::builder(total::model(), &device).options(options).build()?;
        for (batch, other) in [(2, 6), (6, 2), (2, 4)] {
            assert_eq!(add(&mut session, batch)?, Array1::from_elem(batch, 2.));
            assert_fails(add(&mut session, other), &["'so_far'", "in this session", "reset_state"]);
            assert_eq!(add(&mut session.fork()?, other)?, Array1::from_elem(other, 2.));
            assert_eq!(add(&mut session.fork_with_state()?, batch)?, Array1::from_elem(batch, 3.));
            assert_eq!(add(&mut session, batch)?, Array1::from_elem(batch, 3.));
            session.reset_state()?;
        }
    }
    Ok(())
}

/// The pages of an array that are in memory, as Linux's page map tells.
#[cfg(all(target_os = "linux", target_arch = "x86_64"))]
fn resident_pages(array: &TensorData) -> usize {
    use std::os::unix::fs::FileExt;
    let (mut entries, first) = (vec![0; array.bytes().len() / 4096 * 8], array.bytes().as_ptr().addr() / 4096);
    std::fs::File::open("/proc/self/pagemap").unwrap().read_exact_at(&mut entries, first as u64 * 8).unwrap();
    entries.chunks(8).filter(|entry| entry[7] >> 7 == 1).count()
}

#[test]
#[cfg(all(target_os = "linux", target_arch = "x86_64"))]
fn a_cache_is_neither_read_nor_written_beyond_what_it_holds() -> Result<()> {
    let mut session = decoder(1 << 18)?;
    for _ in 0..2 {
        // Each row's keys fill 2 pages, and then start a third.
        feed(&mut session, &random(1, [3, 2, 256, 16]))?;
        let mut fork = session.fork_with_state()?;
        feed(&mut fork, &random(2, [3, 2, 1, 16]))?;
        assert_eq!(resident_pages(&session.read_state()?["cache"]), 3 * 2);
        assert_eq!(resident_pages(&fork.read_state()?["cache"]), 3 * 3);
        session.reset_state()?;
        assert_eq!(resident_pages(&session.read_state()?["cache"]), 0);
    }
    Ok(())
}

#[test]
fn heads_that_a_graph_repeats_and_scales_are_read_where_they_lie() -> Result<()> {
    graph! {
        fn repeated(x: f32[batch, 2, room, 8]) -> f32[batch, 6, room, 8] {
            reshape(ops::broadcast_to(x[.., .., None], [batch, 2, 3, room, 8]), [batch, 6, room, 8])
        }

        fn exported(query: f32[batch, 6, n, 8], keys: f32[batch, 2, room, 8], values: f32[batch, 2, room, 8]) -> Tensor {
            let root = 8f64.powf(-0.25);
            softmax((query * root) @ (swapaxes(repeated(keys), 2, 3) * root)) @ repeated(values)
        }
    }
    let arrays = [random(1, [2, 6, 1, 8]), random(2, [2, 2, 50, 8]), random(3, [2, 2, 50, 8])];
    let run = |model: Model, patterns| -> Result<_> {
        let mut options = SessionOptions::default();
        options.patterns = patterns;
        let mut session = InferenceSession::builder(model, &Device::cpu()).options(options).build()?;
        assert_close(&session.call(&arrays[..])?, &by_definition(&arrays, &[49, 49], 50));
        session.program()
    };
    run(exported::model(), Patterns::none())?;
    let text = run(exported::model(), Patterns::default())?;
    let mut results = text.lines().filter_map(|line| Some(line.split_once(" = ")?.0));
    assert!(text.contains("Attention<") && results.all(|result| !result.contains("50")), "{text}");
    Ok(())
}
