//! Binary search, with as many steps for every element.

use super::prelude::*;

/// For each element of `x`, the last of `count` rising keys that doesn't exceed it, or else 0. `key` gives those at some
/// positions, and is never asked for the first.
pub(super) fn last_at_most(x: Tensor, count: usize, key: impl Fn(Tensor) -> Tensor) -> Tensor {
    let (mut at, mut left) = (filled(&x.info().with_data_type(DataType::I64), 0.0), count);
    while left > 1 {
        let middle = at + left / 2;
        (at, left) = (select(less_equal(key(middle), x), middle, at), left - left / 2);
    }
    at
}
