//! Instruction sets, picked at run time.

use std::fmt;

/// The environment variable that forces an instruction set.
const VARIABLE: &str = "POPART_ISA";

/// An instruction set that this processor has. There is no way to make one that it lacks, so kernels rely on it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Isa {
    kind: IsaKind,
    /// Whether it has dot products of bytes: VNNI, or AArch64's `dotprod`.
    has_dot: bool,
}

/// The instruction sets that kernels are written for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum IsaKind {
    /// `avx512f`, `avx512bw`, `avx512dq` and `avx512vl`, and all of `Avx2`.
    Avx512,
    /// `avx2`, `fma` and `f16c`.
    Avx2,
    /// AArch64's `neon`.
    Neon,
    /// Whatever the compiler assumes of the target.
    Portable,
    /// The lanes, tiles and pairs of `bf16` that `Avx512` has, emulated with `Portable`, so that any processor can test
    /// them.
    #[cfg(test)]
    Emulated,
}

/// `POPART_ISA` names no instruction set that this processor has.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{VARIABLE} is {requested:?}, but this processor runs only: {}", available_names())]
pub struct IsaError {
    requested: String,
}

impl Isa {
    /// The instruction set that every processor has.
    pub const PORTABLE: Self = Self { kind: IsaKind::Portable, has_dot: false };

    /// Every instruction set that this processor has, fastest first.
    pub fn available() -> impl Iterator<Item = Self> {
        let kinds = [
            IsaKind::Avx512,
            IsaKind::Avx2,
            IsaKind::Neon,
            #[cfg(test)]
            IsaKind::Emulated,
            IsaKind::Portable,
        ];
        kinds.into_iter().filter(|kind| kind.is_detected()).flat_map(|kind| {
            // Many processors have AVX2 alone, so it keeps a name of its own.
            let (best, plain) = (Self { kind, has_dot: kind.has_dot() }, Self { kind, has_dot: false });
            [best].into_iter().chain((kind == IsaKind::Avx2 && best != plain).then_some(plain))
        })
    }

    /// The fastest instruction set that this processor has.
    pub fn best() -> Self {
        Self::available().next().unwrap_or(Self::PORTABLE)
    }

    /// The instruction set that `POPART_ISA` names (`avx512`, `avx-vnni`, `avx2`, `neon` or `portable`), or the best
    /// if it is unset.
    pub fn from_env() -> Result<Self, IsaError> {
        match std::env::var_os(VARIABLE) {
            Some(name) if !name.is_empty() => Self::named(&name.to_string_lossy()),
            _ => Ok(Self::best()),
        }
    }

    fn named(name: &str) -> Result<Self, IsaError> {
        Self::available()
            .find(|isa| isa.name().eq_ignore_ascii_case(name))
            .ok_or_else(|| IsaError { requested: name.to_owned() })
    }

    /// Which instruction set this is.
    pub(crate) const fn kind(self) -> IsaKind {
        self.kind
    }

    /// Whether there is an instruction for dot products of bytes.
    pub(crate) const fn has_dot(self) -> bool {
        self.has_dot
    }

    /// The same on a processor that lacks that instruction.
    #[cfg(test)]
    pub(crate) const fn without_dot(self) -> Self {
        Self { has_dot: false, ..self }
    }

    /// The name that `POPART_ISA` takes.
    pub const fn name(self) -> &'static str {
        match self.kind {
            IsaKind::Avx512 => "avx512",
            IsaKind::Avx2 if self.has_dot => "avx-vnni",
            IsaKind::Avx2 => "avx2",
            IsaKind::Neon => "neon",
            IsaKind::Portable => "portable",
            #[cfg(test)]
            IsaKind::Emulated => "emulated",
        }
    }

    /// Whether there is an instruction for dot products of `bf16` with `f32` sums.
    pub(crate) fn has_bf16_products(self) -> bool {
        match self.kind {
            #[cfg(target_arch = "x86_64")]
            IsaKind::Avx512 => is_x86_feature_detected!("avx512bf16"),
            #[cfg(test)]
            IsaKind::Emulated => true,
            _ => false,
        }
    }
}

impl IsaKind {
    fn has_dot(self) -> bool {
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Avx512 => is_x86_feature_detected!("avx512vnni"),
            #[cfg(target_arch = "x86_64")]
            Self::Avx2 => is_x86_feature_detected!("avxvnni"),
            #[cfg(target_arch = "aarch64")]
            Self::Neon => std::arch::is_aarch64_feature_detected!("dotprod"),
            #[cfg(test)]
            Self::Emulated => true,
            _ => false,
        }
    }

    fn is_detected(self) -> bool {
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Avx512 => {
                Self::Avx2.is_detected()
                    && is_x86_feature_detected!("avx512f")
                    && is_x86_feature_detected!("avx512bw")
                    && is_x86_feature_detected!("avx512dq")
                    && is_x86_feature_detected!("avx512vl")
            }
            #[cfg(target_arch = "x86_64")]
            Self::Avx2 => {
                is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") && is_x86_feature_detected!("f16c")
            }
            #[cfg(target_arch = "aarch64")]
            Self::Neon => std::arch::is_aarch64_feature_detected!("neon"),
            #[cfg(test)]
            Self::Emulated => true,
            other => other == Self::Portable,
        }
    }
}

impl fmt::Display for Isa {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

fn available_names() -> String {
    Isa::available().map(Isa::name).collect::<Vec<_>>().join(", ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_available_sets_can_be_named() {
        for isa in Isa::available() {
            assert_eq!(Isa::named(&isa.name().to_uppercase()), Ok(isa));
        }
        assert!(Isa::named("neon").is_err() || Isa::named("avx2").is_err());
        let message = Isa::named("sse9").unwrap_err().to_string();
        assert!(message.starts_with("POPART_ISA is \"sse9\"") && message.ends_with("portable"), "{message}");
    }
}
