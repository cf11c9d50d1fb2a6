//! Which arguments a call may give, as types, so that rustc refuses the others.
//!
//! Each twin implements these traits through traits of its own, whose error messages list its parameters.

/// The name of an argument or of a method, by its hash, since a string can't be a const generic parameter.
pub struct Name<const HASH: u64>;

/// A call that has `N` positional arguments, with named ones after them or not.
pub struct Count<const N: usize, const HAS_NAMED: bool>;

/// FNV-1a, for text that a macro can't see, such as a module's path.
pub const fn fingerprint(text: &str) -> u64 {
    let (mut hash, mut bytes) = (0xcbf2_9ce4_8422_2325_u64, text.as_bytes());
    while let [first, rest @ ..] = bytes {
        (hash, bytes) = ((hash ^ *first as u64).wrapping_mul(0x100_0000_01b3), rest);
    }
    hash
}

/// A twin whose function can be called with this [`Count`].
#[diagnostic::on_unimplemented(
    message = "`{Self}` takes no named arguments",
    note = "a graph function does once a parameter has a default, as in `bias: bool = true`"
)]
pub trait Allows<C> {
    /// Itself. After a refusal this type is unknown, and so nothing that follows from it is reported.
    type Twin;

    /// Itself.
    fn twin(self) -> Self::Twin;
}

/// The twin, if it allows the call.
pub fn allowed<Allowed, C>(twin: impl Allows<C, Twin = Allowed>, _: C) -> Allowed {
    twin.twin()
}

/// A twin whose function has a parameter of this [`Name`]. `Key` is an op's parameter's type, or a graph function's parameter's
/// position. It is no associated type, since a public op may have an attribute whose type is private.
pub trait Has<N, Key> {
    /// The name.
    const NAME: &'static str;
}
