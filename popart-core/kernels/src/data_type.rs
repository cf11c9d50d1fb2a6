//! Element types.

use std::fmt;

macro_rules! data_types {
    ($($(#[$doc:meta])* $variant:ident: $name:literal, $bytes:literal;)*) => {
        /// The type of a tensor's elements.
        ///
        /// The 8-bit floats and the narrower types serve storage, casts and quantisation only. Each of their
        /// elements takes the low bits of a byte of its own.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[non_exhaustive]
        pub enum DataType {
            $($(#[$doc])* $variant,)*
        }

        impl DataType {
            /// Every element type.
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            /// The name that `graph!` and messages use, such as `f32`.
            pub const fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                }
            }

            /// Bytes per element.
            pub const fn size(self) -> usize {
                match self {
                    $(Self::$variant => $bytes,)*
                }
            }
        }
    };
}

data_types! {
    /// A byte that is 0 or 1.
    Bool: "bool", 1;
    /// An unsigned 8-bit integer.
    U8: "u8", 1;
    /// An unsigned 16-bit integer.
    U16: "u16", 2;
    /// An unsigned 32-bit integer.
    U32: "u32", 4;
    /// An unsigned 64-bit integer.
    U64: "u64", 8;
    /// A signed 8-bit integer.
    I8: "i8", 1;
    /// A signed 16-bit integer.
    I16: "i16", 2;
    /// A signed 32-bit integer.
    I32: "i32", 4;
    /// A signed 64-bit integer.
    I64: "i64", 8;
    /// IEEE half precision.
    F16: "f16", 2;
    /// The top half of an `f32`.
    BF16: "bf16", 2;
    /// IEEE single precision.
    F32: "f32", 4;
    /// IEEE double precision.
    F64: "f64", 8;
    /// Four exponent and three mantissa bits, with no infinity.
    F8E4M3FN: "f8e4m3fn", 1;
    /// Four exponent and three mantissa bits, with no infinity or negative zero. The IPU's F143.
    F8E4M3FNUZ: "f8e4m3fnuz", 1;
    /// Five exponent and two mantissa bits.
    F8E5M2: "f8e5m2", 1;
    /// Five exponent and two mantissa bits, with no infinity or negative zero. The IPU's F152.
    F8E5M2FNUZ: "f8e5m2fnuz", 1;
    /// A power of two.
    F8E8M0: "f8e8m0", 1;
    /// Two exponent and three mantissa bits, with no infinity or NaN.
    F6E2M3: "f6e2m3", 1;
    /// Three exponent and two mantissa bits, with no infinity or NaN.
    F6E3M2: "f6e3m2", 1;
    /// Two exponent bits and one mantissa bit, with no infinity or NaN.
    F4E2M1: "f4e2m1", 1;
    /// An unsigned 4-bit integer.
    U4: "u4", 1;
    /// A signed 4-bit integer.
    I4: "i4", 1;
    /// An unsigned 2-bit integer.
    U2: "u2", 1;
    /// A signed 2-bit integer.
    I2: "i2", 1;
}

impl DataType {
    /// Whether this is `f16`, `bf16`, `f32` or `f64`.
    pub const fn is_float(self) -> bool {
        matches!(self, Self::F16 | Self::BF16 | Self::F32 | Self::F64)
    }

    /// Whether this is `f16` or `bf16`.
    pub const fn is_half(self) -> bool {
        matches!(self, Self::F16 | Self::BF16)
    }

    /// Whether this is an integer of 8 to 64 bits.
    pub const fn is_integer(self) -> bool {
        self.is_unsigned() || matches!(self, Self::I8 | Self::I16 | Self::I32 | Self::I64)
    }

    /// Whether this is an unsigned integer of 8 to 64 bits.
    pub const fn is_unsigned(self) -> bool {
        matches!(self, Self::U8 | Self::U16 | Self::U32 | Self::U64)
    }

    /// Whether this is an integer of 8 bits or fewer, as the codes of quantised tensors are.
    pub const fn is_code(self) -> bool {
        matches!(self, Self::U8 | Self::I8 | Self::U4 | Self::I4 | Self::U2 | Self::I2)
    }

    /// Whether there is arithmetic on this type.
    pub const fn is_number(self) -> bool {
        self.is_float() || self.is_integer()
    }
}

impl fmt::Display for DataType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}
