//! Subgraphs, loops and branches on the device, and gradients through them.

use popart::prelude::*;
use popart::{ErrorKind, Model, Subgraph};

use crate::common::{assert_fails, devices};

graph! {
    fn fibonacci(count: usize) -> (i64[], i64[]) {
        repeat(count, (Tensor::from(0), Tensor::from(1)), |(a, b)| (b, a + b))
    }

    /// How many steps take `n` to 1 by halving it, or tripling it and adding 1.
    fn collatz(n: i32[]) -> i32[] {
        buffer odd_steps: i32[] = init::zeros();
        let step = |n: Tensor| {
            let odd = || {
                odd_steps += 1;
                n * 3 + 1
            };
            cond(n % 2 == 0, || n / 2, odd)
        };
        while_loop((n, zeros_like(n)), |(n, _)| n != 1, |(n, steps)| (step(n), steps + 1)).1
    }

    fn remember(x: f32[2]) -> f32[3, 2] {
        state seen: f32[3, 2] = init::zeros();
        state position: i32[] = init::zeros();
        seen[position..position + 1] = x[None];
        position += 1;
        seen
    }

    /// `x` times `w` to the fourth, and the gradients of its sum.
    fn looped(x: f32[2], w: f32[]) -> (f32[2], f32[]) {
        grad(repeat(4, x, |x| x * w), (x, w))
    }

    fn branched(x: f32[], w: f32[]) -> (f32[], f32[]) {
        grad(cond(x > 0.0, || x * x * w, || sin(x)), (x, w))
    }

    fn second_derivative(x: f32[]) -> f32[] {
        grad(grad(repeat(2, x, |y| y * x), x), x)
    }
}

#[test]
fn repeat_carries_values_that_swap_places() -> popart::Result<()> {
    for device in devices() {
        for (count, expected) in [(0, (0, 1)), (1, (1, 1)), (10, (55, 89))] {
            assert_eq!(InferenceSession::new(fibonacci::model(count), &device)?.call::<(i64, i64)>(())?, expected);
        }
    }
    Ok(())
}

#[test]
fn a_million_rounds_are_not_unrolled() -> popart::Result<()> {
    graph! {
        fn count(rounds: usize) -> i64[] {
            repeat(rounds, Tensor::from(0), |total| total + 3)
        }
    }
    assert_eq!(InferenceSession::new(count::model(1_000_000), &Device::cpu())?.call::<i64>(())?, 3_000_000);
    let profile = |rounds| InferenceSession::new(count::model(rounds), &Device::ipu_model())?.profile();
    let (short, long) = (profile(1000)?, profile(1_000_000)?);
    assert_eq!(short.memory.total_bytes, long.memory.total_bytes);
    assert!(long.cycles.compute > 900 * short.cycles.compute);
    Ok(())
}

#[test]
fn a_branch_in_a_loop_assigns_a_buffer() -> popart::Result<()> {
    for device in devices() {
        let mut session = InferenceSession::new(collatz::model(), &device)?;
        assert_eq!([session.call::<i32>(1)?, session.call(6)?, session.call(27)?], [0, 8, 111]);
        assert_eq!(session.read_weights()?["odd_steps"], arr0(2 + 41).into());
    }
    Ok(())
}

#[test]
fn an_endless_loop_is_cancelled_and_changes_nothing() -> popart::Result<()> {
    for device in devices() {
        let mut session = InferenceSession::new(collatz::model(), &device)?;
        session.call::<i32>(3)?;
        let canceller = session.canceller();
        let stopper = std::thread::spawn(move || {
            std::thread::sleep(std::time::Duration::from_millis(20));
            canceller.cancel();
        });
        // From -1 it goes to -2 and back for ever.
        assert_eq!(session.call::<i32>(-1).unwrap_err().kind(), ErrorKind::Cancelled);
        stopper.join().unwrap();
        assert_eq!(session.read_weights()?["odd_steps"], arr0(2).into());
        assert_eq!(session.call::<i32>(4)?, 2);
    }
    Ok(())
}

#[test]
fn state_lasts_until_it_is_reset() -> popart::Result<()> {
    for device in devices() {
        let mut session = InferenceSession::new(remember::model(), &device)?;
        session.call::<Array2<f32>>(array![1f32, 2.])?;
        assert_eq!(session.call::<Array2<f32>>(array![3f32, 4.])?, array![[1., 2.], [3., 4.], [0., 0.]]);
        session.reset_state()?;
        assert_eq!(session.call::<Array2<f32>>(array![5f32, 6.])?, array![[5., 6.], [0., 0.], [0., 0.]]);
    }
    Ok(())
}

#[test]
fn gradients_flow_through_loops_and_branches() -> popart::Result<()> {
    for device in devices() {
        let through_loop: (Array1<f32>, f32) =
            InferenceSession::new(looped::model(), &device)?.call((array![1f32, 2.], 3f32))?;
        assert_eq!(through_loop, (array![81., 81.], 3. * 4. * 27.));
        let mut branches = InferenceSession::new(branched::model(), &device)?;
        assert_eq!(branches.call::<(f32, f32)>((3f32, 5f32))?, (30., 9.));
        assert_eq!(branches.call::<(f32, f32)>((0f32, 5f32))?, (1., 0.));
        assert_eq!(InferenceSession::new(second_derivative::model(), &device)?.call::<f32>(5f32)?, 30.);
    }
    Ok(())
}

/// The gradient of `square(square(x))`, where `square` is a subgraph.
fn called_twice(is_differentiable: bool) -> popart::Result<Model> {
    let mut builder = Builder::new();
    let x = builder.input("x", TensorInfo::new(DataType::F32, []));
    let mut square = Subgraph::new("square", &[x.info()], |x| vec![x[0] * x[0]]);
    square.set_can_be_recursively_autodiffed(is_differentiable);
    builder.output("dx", grad(square.call(&square.call(&[x]))[0], x));
    builder.finish()
}

#[test]
fn gradients_flow_through_calls_that_allow_it() -> popart::Result<()> {
    for device in devices() {
        assert_eq!(InferenceSession::new(called_twice(true)?, &device)?.call::<f32>(3f32)?, 108.);
        assert_fails(
            InferenceSession::new(called_twice(false)?, &device)?.prepare_device(),
            &["subgraph 'square'", "unsafe"],
        );
    }
    Ok(())
}

#[test]
fn bodies_that_do_not_fit_are_errors() {
    let error = |body: fn(Tensor) -> Tensor| {
        let mut builder = Builder::new();
        let x = builder.input("x", TensorInfo::new(DataType::F32, [2]));
        builder.output("y", body(x));
        builder.finish()
    };
    assert_fails(error(|x| repeat(2, x, sum)), &["repeat: ", "f32[2]", "f32[]"]);
    assert_fails(error(|x| cond(sum(x), || x, || x)), &["cond: ", "one bool, not f32[]"]);
    assert_fails(error(|x| cond(ops::less(sum(x), 0), || x, || sum(x))), &["cond: ", "f32[2]", "f32[]"]);
    let escaping = |x| {
        let mut inner = x;
        repeat(2, x, |x| {
            inner = x;
            x
        });
        inner
    };
    assert_fails(error(escaping), &["a loop or a branch that has ended"]);
}

#[test]
fn subgraphs_nest_sixty_four_deep() -> popart::Result<()> {
    fn nest(x: Tensor, depth: usize) -> Tensor {
        if depth == 0 { x + 1 } else { repeat(1, x, |x| nest(x, depth - 1)) }
    }
    let nested = |depth| {
        let mut builder = Builder::new();
        let x = builder.input("x", TensorInfo::new(DataType::F32, []));
        builder.output("y", nest(x, depth));
        builder.finish()
    };
    for device in devices() {
        assert_eq!(InferenceSession::new(nested(64)?, &device)?.call::<f32>(1f32)?, 2.);
    }
    assert_fails(nested(65), &["nested more than 64 deep"]);
    Ok(())
}
