//! What forks share, and what each has for itself.

use super::*;

const WIDTH: usize = 256;

graph! {
    fn wide(x: f32[batch, WIDTH]) -> f32[batch, WIDTH] {
        dense(x, WIDTH)
    }

    fn sample() -> f32[4] {
        ops::random_uniform([4])
    }
}

/// The bytes that a round of calls allocates. On one thread, that counts every packing.
fn allocated(forks: &mut [InferenceSession]) -> usize {
    let x = Array2::<f32>::ones((8, WIDTH));
    let round = || forks.iter_mut().for_each(|fork| drop(fork.call::<Array2<f32>>(&x).unwrap()));
    allocation_counter::measure(round).bytes_total as usize
}

#[test]
fn forks_pack_each_set_of_weights_once() -> Result<()> {
    let weight_bytes = WIDTH * WIDTH * size_of::<f32>();
    let parent = InferenceSession::new(wide::model(), &Device::cpu().with_threads(1))?;
    let mut forks = (0..8).map(|_| parent.fork()).collect::<Result<Vec<_>>>()?;
    allocated(&mut forks[..1]);
    assert!(allocated(&mut forks) < weight_bytes);

    let ones = Arrays::from_iter([("w", Array2::<f32>::ones((WIDTH, WIDTH)))]);
    forks.iter_mut().step_by(2).try_for_each(|fork| fork.write_weights(&ones))?;
    assert!((weight_bytes..2 * weight_bytes).contains(&allocated(&mut forks)));
    assert!(allocated(&mut forks) < weight_bytes);
    let results = forks.iter_mut().map(|fork| fork.call::<Array2<f32>>(Array2::<f32>::ones((8, WIDTH))));
    let have_ones = results.map(|y| y.unwrap()[[0, 0]] == WIDTH as f32);
    assert!(have_ones.eq([true, false].repeat(4)));
    Ok(())
}

#[test]
fn forks_that_live_for_one_call_pack_once_too() -> Result<()> {
    let parent = InferenceSession::new(wide::model(), &Device::cpu().with_threads(1))?;
    allocated(&mut [parent.fork()?]);
    assert!(allocated(&mut [parent.fork()?]) < WIDTH * WIDTH);
    Ok(())
}

#[test]
fn each_fork_draws_its_own_numbers_which_follow_from_the_seed() -> Result<()> {
    let seeded = |seed| {
        let mut options = SessionOptions::default();
        options.seed = seed;
        InferenceSession::builder(sample::model(), &Device::cpu()).options(options).build()
    };
    let family = |mut parent: InferenceSession| {
        let (early, own) = (parent.fork()?, parent.call::<TensorData>(())?);
        let forks = [early.fork()?, early, parent.fork()?, parent];
        forks.into_iter().map(|mut it| it.call(())).chain([Ok(own)]).collect::<Result<Vec<TensorData>>>()
    };
    let draws = [family(seeded(1)?)?, family(seeded(2)?)?].concat();
    assert_eq!(std::collections::HashSet::<_>::from_iter(&draws).len(), 10);
    assert_eq!(family(seeded(1)?)?, draws[..5]);

    let mut used = seeded(1)?;
    used.call::<TensorData>(())?;
    used.fork()?;
    used.set_random_seed(2)?;
    assert_eq!(family(used)?, draws[5..]);
    Ok(())
}
