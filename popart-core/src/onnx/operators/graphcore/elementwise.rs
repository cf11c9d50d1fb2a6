//! Functions of each element.

use crate::onnx::operators::prelude::*;
use crate::primitives::PadAxis;

operators! {
    Nop 1 (x) => x;
    Detach 1 (x) => detach(x);
    Gelu 1 (x) => Gelu::new().approximate("tanh").apply(x);
    GeluErf 1 (x) => gelu(x);
    Swish 1 (x) => silu(x);
    Expm1 1 (x) => expm1(x);
    Log1p 1 (x) => log1p(x);
    Square 1 (x) => square(x);
    NearbyInt 1 (x) => round(x);
    // Ties go away from zero.
    Round 1 (x) => select(equal(abs(x - round(x)), 0.5), ceil(abs(x)) * sign(x), round(x));
    Atan2 1 (y, x) => atan2(y, x);
    Fmod 1 (a, b) => fmod(a, b);
    Remainder 1 (a, b) => a % b;
    BitwiseNot 1 (x) => !x;
    BitwiseAnd 1 (a, b) => a & b;
    BitwiseOr 1 (a, b) => a | b;
    BitwiseXor 1 (a, b) => a ^ b;
    BitwiseXnor 1 (a, b) => !(a ^ b);

    Scale 1 (x) [scale: f64 = 1.0] => in_floats(x, |x| x * scale);
    ScaledAdd 1 (a, b, first: Option<Setting>, second: Option<Setting>) [scale0: f64 = 1.0, scale1: f64 = 1.0] => {
        let scaled = |x: Tensor, given: Option<Setting>, default: f64| {
            x * given.map_or(default.into(), |given| converted(given.0, x.data_type()))
        };
        scaled(a, first, scale0) + scaled(b, second, scale1)
    };
    BinaryConstScalar 1 (x) [op: Arithmetic, value: f64, scalar_in_index: bool] => {
        let (a, b) = if scalar_in_index { (x, value.into()) } else { (Tensor::from(value), x) };
        match op {
            Arithmetic::Add => a + b,
            Arithmetic::Sub => a - b,
            Arithmetic::Mul => a * b,
            Arithmetic::Div => a / b,
            Arithmetic::Pow => power(a, b),
        }
    };
    IncrementMod 1 (x) [increment: f64, modulus: f64] => fmod(x + increment, modulus);

    Pow2ScaleThenCast 1 (x, exponent: Setting) [to: Eighth] => {
        converted(times_power_of_two(x, exponent.0), if to == Eighth::E4M3 { DataType::F8E4M3FNUZ } else { DataType::F8E5M2FNUZ })
    };
    CastThenPow2Scale 1 (x, exponent: Setting) [to: Wide = Wide::Half] => {
        converted(times_power_of_two(x, exponent.0), if to == Wide::Half { DataType::F16 } else { DataType::F32 })
    };
    NormalizeImage 1 (x, offsets: Setting, scales: Setting) [scale: f64 = 1.0] => {
        ensure!(x.dims().last() == Some(&3), "the last axis of {} must hold 3 channels", x.info());
        let x = if x.data_type() == DataType::U8 { converted(x, DataType::F16) } else { x };
        let y = in_full_precision(x, |x| (x * scale - widened(offsets.0)) * widened(scales.0));
        padded(y, scalar(y.data_type(), 0.0), |axis| PadAxis { after: usize::from(axis + 1 == y.rank()), ..PadAxis::default() })
    };
}

choices!(Arithmetic: Add = "Add", Sub = "Sub", Mul = "Mul", Div = "Div", Pow = "Pow");
choices!(Eighth: E4M3 = "FLOAT8_143", E5M2 = "FLOAT8_152");
choices!(Wide: Half = "FLOAT16", Single = "FLOAT");

/// An exact `f32`. The power is looked up, which refuses an exponent outside the IPU's range of -32 to 31.
fn times_power_of_two(x: Tensor, exponent: Tensor) -> Tensor {
    let powers = constant_from_fn(TensorInfo::new(DataType::F32, [64]), |at| 2f64.powi(at as i32 - 32));
    converted(x, DataType::F32) * take_axis(powers, converted(exponent, DataType::I64) + 32, 0, false)
}
