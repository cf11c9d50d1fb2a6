//! The bits of floats narrower than `f32`.

/// A format with a sign, a biased exponent and a mantissa, and subnormal numbers.
pub struct Minifloat {
    exponent_bits: u32,
    mantissa_bits: u32,
    bias: i32,
    specials: Specials,
}

/// Which bit patterns aren't numbers.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Specials {
    /// The highest exponent is for infinity and NaN.
    Ieee,
    /// The highest magnitude is NaN.
    HighestIsNan,
    /// What would be negative zero is NaN.
    NegativeZeroIsNan,
    /// None, so what is too large saturates and NaN becomes negative zero.
    None,
}

impl Minifloat {
    pub const F8E4M3FN: Self = Self::new(4, 3, 7, Specials::HighestIsNan);
    pub const F8E4M3FNUZ: Self = Self::new(4, 3, 8, Specials::NegativeZeroIsNan);
    pub const F8E5M2: Self = Self::new(5, 2, 15, Specials::Ieee);
    pub const F8E5M2FNUZ: Self = Self::new(5, 2, 16, Specials::NegativeZeroIsNan);
    pub const F6E2M3: Self = Self::new(2, 3, 1, Specials::None);
    pub const F6E3M2: Self = Self::new(3, 2, 3, Specials::None);
    pub const F4E2M1: Self = Self::new(2, 1, 1, Specials::None);

    const fn new(exponent_bits: u32, mantissa_bits: u32, bias: i32, specials: Specials) -> Self {
        Self { exponent_bits, mantissa_bits, bias, specials }
    }

    fn sign_bit(&self) -> u16 {
        1 << (self.exponent_bits + self.mantissa_bits)
    }

    fn infinity(&self) -> u16 {
        self.sign_bit() - (1 << self.mantissa_bits)
    }

    /// The nearest value's bits, ties to even.
    #[inline(never)]
    pub fn encode(&self, x: f64) -> u16 {
        let (sign_bit, highest) = (self.sign_bit(), self.sign_bit() - 1);
        let sign = if x.is_sign_negative() { sign_bit } else { 0 };
        // Clamping from below makes subnormal numbers share the smallest exponent.
        let exponent = ((x.abs().to_bits() >> 52) as i32 - 1023).clamp(1 - self.bias, 2 * self.bias + 2);
        let units = (x.abs() * power_of_two(self.mantissa_bits as i32 - exponent)).round_ties_even() as u16;
        // The leading one, or a carry out of the mantissa, adds to the exponent.
        let magnitude = (((exponent + self.bias - 1) as u32) << self.mantissa_bits) + u32::from(units);
        let at_most = |limit: u16| magnitude.min(limit.into()) as u16;
        match self.specials {
            Specials::Ieee if x.is_nan() => sign | self.infinity() | 1 << (self.mantissa_bits - 1),
            Specials::Ieee => sign | at_most(self.infinity()),
            Specials::HighestIsNan if x.is_nan() => sign | highest,
            Specials::NegativeZeroIsNan | Specials::None if x.is_nan() => sign_bit,
            Specials::NegativeZeroIsNan if magnitude == 0 || magnitude > highest.into() => at_most(sign_bit),
            _ => sign | at_most(highest),
        }
    }

    /// The value of a format of at most eight bits.
    #[inline(never)]
    pub fn decode(&self, bits: u8) -> f32 {
        let (negative, magnitude) = (u16::from(bits) & self.sign_bit() != 0, u16::from(bits) % self.sign_bit());
        let value = match self.specials {
            Specials::Ieee if magnitude == self.infinity() => f32::INFINITY,
            Specials::Ieee if magnitude > self.infinity() => f32::NAN,
            Specials::HighestIsNan if magnitude == self.sign_bit() - 1 => f32::NAN,
            Specials::NegativeZeroIsNan if magnitude == 0 && negative => f32::NAN,
            _ => {
                let exponent = (magnitude >> self.mantissa_bits).max(1);
                let units = magnitude - ((exponent - 1) << self.mantissa_bits);
                (f64::from(units) * power_of_two(i32::from(exponent) - self.bias - self.mantissa_bits as i32)) as f32
            }
        };
        if negative { -value } else { value }
    }
}

fn power_of_two(exponent: i32) -> f64 {
    f64::from_bits(((exponent + 1023) as u64) << 52)
}

/// The bits of the nearest `f8e8m0`, ties up. Whatever is too large or not positive becomes NaN.
#[inline(never)]
pub fn encode_power(x: f64) -> u8 {
    if x > 0.0 { (((x.to_bits() + (1 << 51)) >> 52) as i32 - 1023 + 127).clamp(0, 255) as u8 } else { u8::MAX }
}

/// The value of an `f8e8m0`.
pub fn decode_power(bits: u8) -> f32 {
    if bits == u8::MAX { f32::NAN } else { power_of_two(i32::from(bits) - 127) as f32 }
}
