//! Habits from NumPy, PyTorch and Rust. Each function has one, and gets one error.

use popart::prelude::*;

graph! {
    fn layer(x: f32[n, _], width: usize, bias: bool = true) -> f32[n, width] {
        nn::linear(x, width, bias = bias)
    }

    fn plain(x: Tensor, scale: f64) -> Tensor {
        x * scale
    }
}

graph! {
    fn habit_0(x: f32[2, 3]) -> Tensor { sum(x, dim = 0) }
    fn habit_1(x: f32[2, 3]) -> Tensor { mean(x, axis = 0, keepdim = true) }
    fn habit_2(x: f32[2, 3]) -> Tensor { x.sum(dim = 0) }
    fn habit_3(x: f32[2, 3]) -> Tensor { x.argmax(axis = 1, keepdim = true) }
    fn habit_4(x: f32[2, 3]) -> Tensor { softmax(x, -1) }
    fn habit_5(x: f32[2, 3]) -> Tensor { x.softmax(-1) }
    fn habit_6(x: f32[2, 3]) -> Tensor { x.sum(0) }
    fn habit_7(x: f32[2, 3]) -> Tensor { max(x, 0.0) }
    fn habit_8(x: f32[2, 3], y: f32[2, 3]) -> Tensor { min(x, y) }
    fn habit_9(x: f32[2, 3]) -> Tensor { x.max(0.0) }
    fn habit_10(x: f32[2, 3]) -> Tensor { transpose(x, 0, 1) }
    fn habit_11(x: f32[2, 3]) -> Tensor { x.transpose(0, 1) }
    fn habit_12(x: f32[2, 3]) -> Tensor { transpose(x, [1, 0]) }
    fn habit_13(x: f32[2, 3]) -> Tensor { x.reshape(3, 2) }
    fn habit_14(x: f32[2, 3]) -> Tensor { reshape(x, (3, 2)) }
    fn habit_15(x: f32[2, 3]) -> Tensor { reshape(x) }
    fn habit_16(x: f32[2, 3]) -> Tensor { flatten(x, 1) }
    fn habit_17(x: f32[2, 3], y: f32[2, 3]) -> Tensor { concat(x, y) }
    fn habit_18(x: f32[2, 3], y: f32[2, 3]) -> Tensor { concat([x, y], 1) }
    fn habit_19(x: f32[2, 3], y: f32[2, 3]) -> Tensor { concat((x, y), axis = 1) }
    fn habit_20(x: f32[2, 3]) -> Tensor { squeeze(x, 0) }
    fn habit_21() -> Tensor { arange(0, 3) }
    fn habit_22() -> Tensor { ops::zeros(2, 3) }
    fn habit_23(x: f32[2, 3]) -> Tensor { split(x, 3, 1)[0] }
    fn habit_24(x: f32[2, 3]) -> Tensor { dropout(x) }
    fn habit_25(x: f32[2, 3]) -> Tensor { dropout(x, 0.1, training = true) }
    fn habit_26(x: f32[2, 3]) -> Tensor { attention(x, x, x, is_causal = true) }
    fn habit_27(x: f32[2, 3], y: f32[2, 3]) -> Tensor { conv2d(x, y, None, 2) }
    fn habit_28(x: f32[2, 3]) -> Tensor { group_norm(x, 2) }
    fn habit_29(x: f32[2, 3]) -> Tensor { layer_norm(x, [3]) }
    fn habit_30(x: f32[2, 3]) -> Tensor { relu(x, inplace = true) }
    fn habit_31(x: f32[2, 3]) -> Tensor { x.relu(inplace = true) }
    fn habit_32(x: f32[2, 3]) -> Tensor { x ** 2 }
    fn habit_33(x: f32[2, 3], y: f32[2, 3]) -> Tensor { x ** y }
    fn habit_34(x: f32[2, 3]) -> Tensor { x[:, 0] }
    fn habit_35(x: f32[2, 3]) -> Tensor { x[1:] }
    fn habit_36(x: f32[2, 3]) -> Tensor { x[..., ::2] }
    fn habit_37(x: f32[2, 3]) -> Tensor { x[0.5] }
    fn habit_38(x: f32[2, 3], y: f32[2, 3]) -> Tensor { select(x > 0.0 && y > 0.0, x, y) }
    fn habit_39(x: f32[2, 3], y: f32[2, 3]) -> Tensor { select(x.isnan() || y.isnan(), x, y) }
    fn habit_40(x: f32[2, 3], name: &str) -> Tensor { x as name }
    fn habit_41(x: f32[2, 3], _name: &str) -> Tensor { relu(x) as format!("layer.{_name}") }
    fn habit_42(x: f32[2, 3]) -> Tensor { x.unsqueeze(0) }
    fn habit_43(x: f32[2, 3]) -> Tensor { x.view([3, 2]) }
    fn habit_44(x: f32[2, 3]) -> Tensor { x.permute([1, 0]) }
    fn habit_45(x: f32[2, 3]) -> Tensor { x.t() }
    fn habit_46(x: f32[2, 3]) -> Tensor { x.size(0) }
    fn habit_47(x: f32[2, 3]) -> Tensor { x.shape[0] }
    fn habit_48(x: f32[2, 3]) -> Tensor { x.len() }
    fn habit_49(x: f32[2, 3]) -> Tensor { x.numel() }
    fn habit_50(x: f32[2, 3]) -> Tensor { x.float() }
    fn habit_51(x: f32[2, 3]) -> Tensor { x.to(DataType::F16) }
    fn habit_52(x: f32[2, 3]) -> Tensor { x.item() }
    fn habit_53(x: f32[2, 3]) -> Tensor { x.contiguous() }
    fn habit_54(x: f32[2, 3]) -> Tensor { x.pow(2) }
    fn habit_55(x: f32[2, 3]) -> Tensor { x.clamp(0.0, 1.0) }
    fn habit_56(x: f32[2, 3], y: f32[2, 3]) -> Tensor { x.masked_fill(y > 0.0, 0.0) }
    fn habit_57(x: f32[2, 3]) -> Tensor { x.chunk(3, dim = 1) }
    fn habit_58(x: f32[2, 3]) -> Tensor { x.expand([4, 2, 3]) }
    fn habit_59(x: f32[2, 3]) -> Tensor { x.repeat([2, 1]) }
    fn habit_60(x: f32[2, 3], y: f32[2, 3]) -> Tensor { x.mul(y) }
    fn habit_61(x: f32[2, 3]) -> Tensor { x.gt(0.0) }
    fn habit_62(x: f32[2, 3]) -> Tensor { x.std(axis = 0) }
    fn habit_63(x: f32[2, 3]) -> Tensor { x.backward() }
    fn habit_64(x: f32[2, 3]) -> Tensor { x.no_such_op() }
    fn habit_65(x: f32[2, 3]) -> Tensor { x.layer(3) }
    fn habit_66(x: f32[2, 3]) -> Tensor { layer(x, 3, false) }
    fn habit_67(x: f32[2, 3]) -> Tensor { layer(x) }
    fn habit_68(x: f32[2, 3]) -> Tensor { layer(x, bias = false) }
    fn habit_69(x: f32[2, 3]) -> Tensor { layer(x, 3, biased = false) }
    fn habit_70(x: f32[2, 3]) -> Tensor { layer(x, 3, bias = 0) }
    fn habit_71(x: f32[2, 3]) -> Tensor { plain(x, scale = 2.0) }
    fn habit_72(x: f32[2, 3], y: f32[2, 3]) -> Tensor { cat([x, y]) }
    fn habit_73(x: f32[2, 3], y: f32[2, 3]) -> Tensor { cat([x, y], dim = 1) }
    fn habit_74(x: f32[2, 3]) -> Tensor { unsqueeze(x, 0) }
    fn habit_75(x: f32[2, 3]) -> Tensor { clamp(x, 0.0, 1.0) }
    fn habit_76(x: f32[2, 3]) -> Tensor { pow(x, 2) }
    fn habit_77(x: f32[2, 3]) -> Tensor { sort(x) }
    fn habit_78(x: f32[2, 3]) -> Tensor { topk(x, 2, axis = 0).0 }
    fn habit_79() -> Tensor { zeros([2, 3]) }
    fn habit_80() -> Tensor { randn([2, 3]) }
    fn habit_81(x: f32[2, 3]) -> Tensor { linear(x, 3) }
    fn habit_82(x: f32[2, 3]) -> Tensor { nn::linear(x, 3, false) }
    fn habit_83(x: f32[2, 3]) -> Tensor { nn::linear(x, 3, use_bias = false) }
    fn habit_84(x: f32[2, 3]) -> Tensor { nn::conv2d(x, 8) }
    fn habit_85(x: f32[2, 3]) -> Tensor { x[[0, 1], [0, 1, 2]] }
    fn habit_86(x: f32[2, 3]) -> Tensor { x[.., [0, 3]] }
}

fn main() {
    let mut session = InferenceSession::new(layer::model(3), &Device::cpu()).unwrap();
    let _: Array2<f32> = session.call((array![1_f32], vec![1_i64])).unwrap();
}
