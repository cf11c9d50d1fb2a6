//! Function multiversioning of users' code.

use crate::Isa;
use crate::vector::vectorised;

/// Calls a copy of `body` that is compiled for `isa`. That reaches all that is inlined into it.
///
/// Rust never fuses or reorders arithmetic by itself, so every copy gives the same bits.
#[inline(always)]
pub fn multiversion<F: FnMut() -> R, R>(isa: Isa, mut body: F) -> R {
    // SAFETY: an `Isa` is one that this processor has.
    unsafe { vectorised!(isa, _V => inline_last(&mut body)) }
}

/// Calls `body`, but has it inlined only after what it calls has been inlined into it.
///
/// LLVM inlines a private function of any size that is called from one place. A direct call would first be copied for
/// each instruction set, and a large function would then be called from all of those and inlined into none. So the call
/// goes through a pointer, whose value LLVM learns only when it has unrolled a loop. A test in `tests/downstream`
/// checks that this works.
#[inline(always)]
fn inline_last<F: FnMut() -> R, R>(body: &mut F) -> R {
    #[inline(always)]
    fn call<F: FnMut() -> R, R>(body: &mut F) -> R {
        body()
    }
    let (pointers, mut result) = ([call as fn(&mut F) -> R], None);
    for call in &pointers {
        result = Some(call(body));
    }
    result.expect("there is a pointer")
}
