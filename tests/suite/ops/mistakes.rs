//! What each shape rule refuses, and that its message names the op and both values.

use popart::ops::*;
use popart::{Builder, DataType, Device, InferenceSession, Op, TensorInfo};

use super::assert_no_faults;
use super::table::Results;

macro_rules! mistakes {
    ($(($($input:ident: $type:ident $shape:tt),*) $body:expr => $message:literal;)*) => {[$({
        let mut builder = Builder::new();
        $(let $input = builder.input(stringify!($input), TensorInfo::new(DataType::$type, $shape));)*
        for (index, y) in Results::list($body).into_iter().enumerate() {
            builder.output(&format!("y{index}"), y);
        }
        match builder.finish().and_then(|model| InferenceSession::new(model, &Device::cpu())?.prepare_device()) {
            Err(error) if error.message().contains($message) && error.location().is_some_and(|at| at.file() == file!()) => None,
            other => Some(format!("{}: {other:?}", stringify!($body))),
        }
    }),*]};
}

#[test]
fn mistakes_are_named() {
    let faults = mistakes! {
        (a: F32[2, 3], b: F32[2]) a + b => "add: shapes do not broadcast: f32[2, 3] and f32[2]";
        (a: F32[2], b: F16[2]) a * b => "multiply: element types differ: f32[2] and f16[2]";
        (a: I32[2]) a * 0.5 => "multiply: the scalar 0.5 doesn't fit i32";
        (a: U8[2]) a + 300 => "add: the scalar 300 doesn't fit u8";
        (a: I32[2]) exp(a) => "exp: `x` is i32[2], but must hold floats";
        (a: F32[2]) !a => "bitwise_not: an operand is f32[2], but must hold bools or integers";
        (a: F8E5M2[2]) less(a, a) => "less: `a` is f8e5m2[2], but must hold numbers or bools";
        (a: F32[2]) select(a, a, a) => "select: `condition` is f32[2], but must be bool[..]";
        (a: F32[2]) bitcast(a, DataType::I64) => "bitcast: element sizes differ: f32[2] and i64";
        (a: F32[2]) Gelu::new().approximate("fast").apply(a) => r#"gelu: `approximate` is "fast", but must be "none" or "tanh""#;
        (a: F32[2, 3]) Sum::new().axis(2).apply(a) => "sum: axis 2 is out of range for f32[2, 3]";
        (a: F32[2, 0]) max(a) => "max: axis 1 of f32[2, 0] has no elements";
        (a: F32[2, 3]) topk(a, 4) => "topk: `k` is 4, but the axis of f32[2, 3] has only 3";
        (a: F32[2, 3], w: F32[2]) layer_norm(a, w, None) => "layer_norm: `weight` is f32[2], which doesn't broadcast to f32[2, 3]";
        (a: F32[4, 1], b: F32[4]) mse_loss(a, b) => "mse_loss: `target` is f32[4], but must be f32[4, 1]";
        (a: F32[4, 3], b: I32[5]) cross_entropy(a, b) => "cross_entropy: `labels` is i32[5], but logits of f32[4, 3] need i32[4]";
        (a: F32[4, 3], b: F32[4]) cross_entropy(a, b) => "cross_entropy: `labels` is f32[4], but must hold integers";
        (a: F32[4, 3], b: I32[4]) CrossEntropy::new().label_smoothing(2).apply((a, b)) => "`label_smoothing` is 2";
        (a: F32[4, 3], b: I32[4]) CrossEntropy::new().weight([1, 2]).apply((a, b)) => "`weight` has length 2, but logits of f32[4, 3] have 3 classes";
        (a: F32[4, 1], b: I32[4]) CrossEntropy::new().weight([f64::INFINITY]).apply((a, b)) => "`weight` holds inf, but must be finite";
        (a: F32[3, 4]) Rotary::new().frequencies([1, 2, 3, 4]).apply((a, None)) => "`frequencies` has length 4, but f32[3, 4] has 2 pairs";
        (a: F32[3, 2]) Rotary::new().frequencies([f64::NAN]).apply((a, None)) => "`frequencies` holds NaN, but must be finite";
        (a: F32[3, 2]) Rotary::new().base(100).frequencies([1]).apply((a, None)) => "`base` or `frequencies`, not both";
        (a: F32[2, 3]) reshape(a, [4, -1]) => "reshape: no length fits the -1: f32[2, 3] to [4, -1]";
        (a: F32[2, 3]) Squeeze::new().axis(1).apply(a) => "squeeze: axis 1 of f32[2, 3] has length 3, not 1";
        (a: F32[2, 3]) expand_dims(a, 3) => "expand_dims: new axes must differ, and be in range for rank 3";
        (a: F32[2, 3]) Transpose::new().axes([0, 0]).apply(a) => "transpose: axis 0 of f32[2, 3] is named twice";
        (a: F32[2, 3]) broadcast_to(a, [3]) => "broadcast_to: `x` is f32[2, 3], which doesn't broadcast to f32[3]";
        (a: F32[2, 3], b: F32[2, 4]) concat([a, b]) => "concat: lengths differ along axis 1: f32[2, 3] and f32[2, 4]";
        (a: F32[2, 3], b: F32[3]) stack([a, b]) => "stack: parts differ: f32[2, 3] and f32[3]";
        (a: F32[5]) split(a, 2) => "split: axis 0 of f32[5] has no 2 equal parts";
        (a: F32[2, 3, 4]) pad(a, [[1, 1], [2, 2]]) => "pad: `widths` has 2 pairs, but f32[2, 3, 4] has 3 axes";
        (a: F32[0]) Pad::new([[1, 1]]).mode("edge").apply(a) => "pad: axis 0 of f32[0] has no elements to pad with";
        (a: F32[2]) Pad::new([[usize::MAX / 2, 1]]).mode("wrap").apply(a) => "too large";
        (a: F32[2]) tile(a, usize::MAX / 2) => "too large";
        (a: F32[2]) Slice::new().step(0).apply(a) => "slice: the step through f32[2] can't be 0";
        (a: F32[2], at: I32[]) dynamic_slice(a, at, 3) => "dynamic_slice: 3 elements don't fit the axis of f32[2]";
        (a: F32[2, 3], at: I64[2]) gather(a, at) => "gather: ranks differ: f32[2, 3] and i64[2]";
        (a: F32[2], at: I64[3]) scatter(a, at, a) => "scatter: `updates` is f32[2], which doesn't broadcast to f32[3]";
        (a: F32[2]) tril(a) => "tril: `x` is f32[2]";
        () Arange::new(3).step(0).apply(()) => "arange: the step from 0 to 3 can't be 0";
        () Full::new(2, 0.5).dtype(DataType::I32).apply(()) => "full: the scalar 0.5 doesn't fit i32";
        (a: F32[2, 3]) matmul(a, a) => "matmul: inner dimensions differ: f32[2, 3] @ f32[2, 3]";
        (a: F32[2, 3]) einsum([a, a], "ij,jk") => "'j' is both 3 and 2";
        (a: F32[2, 3]) einsum([a], "ijk") => "'ijk' names 3 axes, but its operand is f32[2, 3]";
        (a: F32[2, 3]) einsum([a], "ij->k") => "each letter of 'k' must be an operand's";
        (x: F32[1, 3, 8, 8], w: F32[4, 2, 3, 3]) conv2d(x, w, None) => "conv2d: channels differ: `x` is f32[1, 3, 8, 8], with 3, but `weight` is f32[4, 2, 3, 3], for 2";
        (x: F32[3, 8, 8], w: F32[4, 3, 3, 3]) conv2d(x, w, None) => "conv2d: `x` is f32[3, 8, 8], of rank 3, but must have rank 4";
        (x: F32[1, 3, 8, 8], w: F32[4, 3, 3, 3], b: F32[3]) conv2d(x, w, b) => "conv2d: `bias` is f32[3], but must be f32[4]";
        (x: F32[1, 1, 8], w: F32[1, 1, 3]) Conv1d::new().stride(0).apply((x, w, None)) => "conv1d: `stride` is [0], but must be at least 1";
        (x: F32[1, 1, 2, 2]) max_pool2d(x, 3) => "max_pool2d: a window of [3] doesn't fit f32[1, 1, 2, 2]";
        (x: F32[1, 1, 2, 2]) avg_pool2d(x, [1, 1, 1]) => "avg_pool2d: `kernel_size` is [1, 1, 1], but the window has 2 axes";
    };
    assert_no_faults(faults.into_iter().flatten());
}
