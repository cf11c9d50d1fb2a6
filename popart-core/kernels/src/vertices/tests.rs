use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use super::*;
use crate::DataType::{self, Bool, F16, F32, I64, U8};
use crate::memory::Region;
use crate::testing::{Aligned, pools};

fn region(block: usize, bytes: Range<usize>) -> Region {
    Region { block, start: bytes.start, length: bytes.len() }
}

fn run<E: Send>(
    batches: &Batches,
    pool: &ThreadPool,
    (read, write): (&[u8], &mut [u8]),
    compute: impl Fn(usize, Fields<'_>) -> Result<(), E> + Sync,
) -> Result<(), (usize, Failure<E>)> {
    let scratch = &mut Aligned::dirty(batches.scratch_bytes(pool.threads()));
    batches.run(Operands { reads: &[read], shared: &[None], writes: &mut [write], scratch }, pool, compute)
}

/// Bytes `0..length` in pieces, some of which are shuffled.
fn pieces(random: &mut fastrand::Rng, length: usize) -> Vec<Range<usize>> {
    let (most, is_even, mut pieces) = (random.usize(1..200), random.bool(), Vec::<Range<usize>>::new());
    while let start = pieces.last().map_or(0, |last| last.end)
        && start < length
    {
        pieces.push(start..length.min(start + if is_even { most } else { random.usize(1..=most) }));
    }
    let kept = random.usize(..=pieces.len());
    random.shuffle(&mut pieces[kept..]);
    pieces
}

#[test]
fn scattered_fields_get_what_a_plain_loop_gives() {
    let (mut random, pools) = (fastrand::Rng::with_seed(5), pools());
    for _ in 0..300 {
        let length = random.usize(1..2000);
        let source = Aligned::of(U8, &Vec::from_iter((0..length).map(|_| random.u8(..).into())));
        let (pieces, direction) =
            (pieces(&mut random, length), [Direction::Output, Direction::InOut][random.usize(..2)]);
        let (mut planner, mut expected, mut counts) = (Planner::new(1), vec![7u8; length], Vec::new());
        for batch in pieces.chunks(random.usize(1..12)) {
            let vertices = batch.chunks(random.usize(1..4));
            counts.push(vertices.len());
            planner.start_batch(random.bool());
            for own in vertices {
                // It reads the mirror image of each piece that it writes.
                let mirrored = Vec::from_iter(own.iter().map(|it| region(0, length - it.end..length - it.start)));
                planner.vector(Direction::Input, U8, &mirrored);
                let bytes: usize = own.iter().map(Range::len).sum();
                let rows = if random.bool() {
                    own.iter().map(Range::len).collect()
                } else {
                    vec![bytes / 2, 0, bytes - bytes / 2]
                };
                planner.ragged(
                    direction,
                    U8,
                    &Vec::from_iter(own.iter().map(|it| region(1, it.clone()))),
                    rows.into_iter(),
                );
                for (to, from) in
                    own.iter().cloned().flatten().zip(mirrored.iter().flat_map(|it| it.start..it.start + it.length))
                {
                    expected[to] = source[from] ^ if direction == Direction::InOut { 7 } else { 0 };
                }
            }
        }
        let (batches, mut found) = (Batches::new(planner), Aligned::of(U8, &vec![7.0; length]));
        let compute = |batch: usize, mut fields: Fields<'_>| {
            for _ in 0..counts[batch] {
                let (from, to) = (fields.vector::<u8>(), fields.rows_mut::<u8>());
                let to = to.iter_mut().flat_map(|row| row.iter_mut());
                to.zip(from).for_each(|(to, from)| *to = from ^ if direction == Direction::InOut { *to } else { 0 });
            }
            Ok::<_, ()>(())
        };
        run(&batches, &pools[random.usize(..pools.len())], (&source, &mut found), compute).unwrap();
        assert_eq!(*found, expected);
    }
}

#[test]
fn one_unwritten_element_is_found_wherever_it_is() {
    let check = |pool: &ThreadPool, data_type: DataType, skipped: usize, length: usize| {
        let (size, mut planner) = (data_type.size(), Planner::new(1));
        planner.start_batch(false);
        planner.vector(Direction::Input, U8, &[]);
        planner.vector(Direction::Output, data_type, &[region(1, skipped * size..(skipped + length) * size)]);
        let (batches, mut bytes) = (Batches::new(planner), Aligned::dirty((skipped + length) * size));
        for hole in 0..=length {
            let compute = |_, mut fields: Fields<'_>| {
                fields.vector::<u8>();
                let elements = fields.vector_mut::<u8>().chunks_mut(size).enumerate();
                elements.filter(|(index, _)| *index != hole).for_each(|(_, element)| element.fill(0));
                Ok::<_, ()>(())
            };
            let expected =
                if hole < length { Err((0, Failure::Unwritten { field: 1, offset: hole * size })) } else { Ok(()) };
            assert_eq!(run(&batches, pool, (&[], &mut bytes), compute), expected, "{data_type} on {}", pool.isa());
        }
    };
    for pool in pools().iter().step_by(2) {
        for data_type in [Bool, U8, F16, F32, I64] {
            let line = 64 / data_type.size();
            for (skipped, length) in [(0, 1), (1, line - 1), (0, line), (3, line + 1), (5, 7 * line + 2)] {
                check(pool, data_type, skipped, length);
            }
        }
    }
}

#[test]
fn a_second_run_starts_from_the_same_state_and_a_failure_restores_it() {
    let mut planner = Planner::new(1);
    planner.start_batch(false);
    planner.vector(Direction::InOut, U8, &[region(1, 0..1)]);
    planner.vector(Direction::Output, Bool, &[region(1, 1..2)]);
    let (batches, pool, mut bytes, runs) = (Batches::new(planner), &pools()[0], [4, 0], AtomicUsize::new(0));
    let count = |_, mut fields: Fields<'_>| {
        let (counter, flag) = (&mut fields.vector_mut::<u8>()[0], &mut fields.vector_mut()[0]);
        (*counter, *flag) = (*counter + 1, true);
        runs.fetch_add(1, Relaxed);
        if *counter > 5 { Err("too many") } else { Ok(()) }
    };
    assert_eq!(run(&batches, pool, (&[], &mut bytes), count), Ok(()));
    assert_eq!((bytes, runs.load(Relaxed)), ([5, 1], 2));
    assert_eq!(run(&batches, pool, (&[], &mut bytes), count), Err((0, Failure::Reported("too many"))));
    assert_eq!(bytes[0], 5);
}
