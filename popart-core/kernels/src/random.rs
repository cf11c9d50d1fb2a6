//! Counter-based random bits: Philox4x32-10.
//!
//! See Salmon, Moraes, Dror and Shaw, "Parallel Random Numbers: As Easy as 1, 2, 3" (2011).

use crate::ThreadPool;
use crate::scratch::elements_mut;
use crate::vector::vectorised;

/// The words that are worth handing to another thread.
const MIN_TASK_WORDS: usize = 16 << 10;

/// Fills a buffer of `u32` with the start of the sequence that `key` names, whatever the instruction set or number of
/// threads.
///
/// The first half of the key is Philox's key, and the second is the high half of its counter.
pub fn random_bits(pool: &ThreadPool, key: [u64; 2], words: &mut [u8]) {
    pool.chunks(elements_mut::<u32>(words), MIN_TASK_WORDS, |task, words| {
        let first = (task * MIN_TASK_WORDS / 4) as u64;
        let (blocks, rest) = words.as_chunks_mut();
        rest.copy_from_slice(&philox(key, first + blocks.len() as u64)[..rest.len()]);
        // SAFETY: there is an `Isa`.
        unsafe {
            vectorised!(pool.isa(), V => for (index, block) in blocks.iter_mut().enumerate() {
                *block = philox(key, first + index as u64);
            });
        }
    });
}

#[inline(always)]
fn philox([key, stream]: [u64; 2], counter: u64) -> [u32; 4] {
    let halves = |word: u64| [word as u32, (word >> 32) as u32];
    let ([mut a, mut b], [mut c, mut d], mut key) = (halves(counter), halves(stream), halves(key));
    for _ in 0..10 {
        let [a_low, a_high] = halves(u64::from(a) * 0xd251_1f53);
        let [c_low, c_high] = halves(u64::from(c) * 0xcd9e_8d57);
        [a, b, c, d] = [c_high ^ b ^ key[0], c_low, a_high ^ d ^ key[1], a_low];
        key = [key[0].wrapping_add(0x9e37_79b9), key[1].wrapping_add(0xbb67_ae85)];
    }
    [a, b, c, d]
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::pools;

    #[test]
    fn philox_gives_its_published_answers() {
        assert_eq!(philox([0, 0], 0), [0x6627_e8d5, 0xe169_c58d, 0xbc57_ac4c, 0x9b00_dbd8]);
        assert_eq!(philox([u64::MAX; 2], u64::MAX), [0x408f_276d, 0x41c8_3b0e, 0xa20b_c7c6, 0x6d54_51fd]);
    }

    #[test]
    fn every_pool_gives_the_same_sequence() {
        let expected: Vec<_> = (0..10_000).flat_map(|counter| philox([3, 4], counter)).collect();
        for (pool, count) in pools().iter().flat_map(|pool| [0, 1, 67, 39_999].map(|count| (pool, count))) {
            let mut words = vec![0u32; count];
            random_bits(pool, [3, 4], bytemuck::cast_slice_mut(&mut words));
            assert_eq!(words, expected[..count]);
        }
    }
}
