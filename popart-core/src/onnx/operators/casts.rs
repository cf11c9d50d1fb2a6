//! Changes of element type.

use super::prelude::*;
use crate::ir::{Attribute, AttributeValue};
use crate::onnx::data_types::bits;
use crate::trace::marked;
use crate::types::{Marks, Precision};

operators! {
    Cast 1 (x) [to: Named] => asked_for(x, to.0, |x| converted(x, to.0));
    Cast 6 (x) [to: Code, saturate: bool = true] => asked_for(x, to.0, |x| first_narrowed(x, to.0, saturate));
    Cast 24 (x) [to: Code, saturate: bool = true, round_mode: Rounding = Rounding::Up] => {
        asked_for(x, to.0, |x| narrowed(x, to.0, saturate, round_mode))
    };
    CastLike 15 (x, like: Setting) [saturate: bool = true] => {
        let to = like.0.data_type();
        asked_for(x, to, |x| first_narrowed(x, to, saturate))
    };
    CastLike 24 (x, like: Setting) [saturate: bool = true, round_mode: Rounding = Rounding::Up] => {
        let to = like.0.data_type();
        asked_for(x, to, |x| narrowed(x, to, saturate, round_mode))
    };
    BitCast 26 (x) [to: Code] => {
        ensure!(bits(x.data_type()) == bits(to.0), "{} and {} differ in width", x.data_type(), to.0);
        rounding(|| if to.0 == DataType::Bool { converted(bitcast(x, DataType::U8), to.0) } else { bitcast(x, to.0) })
    };
}

choices!(Rounding: Up = "up", Down = "down", Nearest = "nearest");

/// A type as the first opset named it.
#[derive(Clone, Copy)]
struct Named(DataType);

impl AttributeValue for Named {
    fn to_attribute(&self) -> Option<Attribute> {
        Code(self.0).to_attribute()
    }

    fn from_attribute(attribute: &Attribute) -> Result<Self> {
        const NAMES: &str = "FLOAT UINT8 INT8 UINT16 INT16 INT32 INT64 STRING BOOL FLOAT16 DOUBLE UINT32 UINT64";
        let code = (1..).zip(NAMES.split(' ')).find(|(_, name)| *attribute == Attribute::String((*name).into()));
        Code::from_attribute(&code.map_or(attribute.clone(), |(code, _)| Attribute::Int(code))).map(|code| Self(code.0))
    }
}

/// Records a cast that the file asks for, which rounds to the type that it names. Converters to `f16` leave casts that
/// change no type, and those change nothing, as in onnxruntime.
fn asked_for(x: Tensor, to: DataType, cast: impl FnOnce(Tensor) -> Tensor) -> Tensor {
    match to {
        DataType::I64 => whole(x),
        _ if to.is_half() => rounding(|| cast(x)),
        _ => cast(x),
    }
}

/// `x` as `i64`. NaN becomes the least number, as in onnxruntime on x86. As 0, it would pass for an encoder's category.
pub fn whole(x: Tensor) -> Tensor {
    let y = converted(x, DataType::I64);
    if x.data_type().is_float() { select(isnan(decoded(x)), i64::MIN, y) } else { y }
}

/// Records ops that take and give halves as halves, on any device.
pub fn rounding<T>(body: impl FnOnce() -> T) -> T {
    marked(Marks { precision: Some(Precision::Strict), ..Marks::default() }, body)
}

/// `x` as another type. If that is an 8-bit float, what is out of its range may saturate.
pub fn narrowed(x: Tensor, to: DataType, saturate: bool, rounding: Rounding) -> Tensor {
    let largest = match to {
        _ if x.data_type() == to => return x,
        DataType::F8E8M0 => return power_of_two(converted(x, DataType::F64), saturate, rounding),
        DataType::F8E4M3FN if saturate => 448.0,
        DataType::F8E4M3FNUZ if saturate => 240.0,
        DataType::F8E5M2 | DataType::F8E5M2FNUZ if saturate => 57344.0,
        _ => return converted(x, to),
    };
    let x = if x.data_type().is_integer() { converted(x, DataType::F64) } else { decoded(x) };
    converted(clip(x, -largest, largest), to)
}

/// Until opset 24, an infinity didn't saturate in the types that have no negative zero, but became NaN.
fn first_narrowed(x: Tensor, to: DataType, saturate: bool) -> Tensor {
    let y = narrowed(x, to, saturate, Rounding::Up);
    let has_one_zero = matches!(to, DataType::F8E4M3FNUZ | DataType::F8E5M2FNUZ);
    if has_one_zero { select(isinf(converted(x, DataType::F64)), scalar(to, f64::NAN), y) } else { y }
}

/// Rounds an `f64` by adding to its mantissa, which may carry into its exponent, and then clearing it.
fn power_of_two(x: Tensor, saturate: bool, rounding: Rounding) -> Tensor {
    const MANTISSA: u64 = (1 << 52) - 1;
    let (x, least, most) = (abs(x), 2f64.powi(-127), 2f64.powi(127));
    let bounded = clip(x, least, most);
    let increment = match rounding {
        Rounding::Up => MANTISSA,
        Rounding::Nearest => 1 << 51,
        Rounding::Down => 0,
    };
    let power = bitcast((bitcast(bounded, DataType::U64) + increment) & !MANTISSA, DataType::F64);
    let is_number = equal(if saturate { x } else { bounded }, x);
    converted(select(is_number, power, f64::NAN), DataType::F8E8M0)
}

/// A type that serves only storage, as one that has arithmetic.
pub fn decoded(x: Tensor) -> Tensor {
    if x.data_type().is_number() { x } else { converted(x, DataType::F32) }
}
