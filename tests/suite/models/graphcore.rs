//! The ops of `ai.graphcore`, against values that are worked out from their definitions.

use std::f32::consts::{E, FRAC_PI_4, LN_2};

use popart::prelude::*;
use popart::{Result, TensorData, onnx};

use super::message::{Message, graph, hollow, model, node, tensor};
use super::{assert_close, session};
use crate::common::{assert_fails, devices};

fn file(graph: Message) -> Message {
    model(graph).importing("ai.graphcore", 1)
}

fn check(
    op: &str,
    with: impl FnOnce(Message) -> Message,
    inputs: &[TensorData],
    expected: &[TensorData],
) -> Result<()> {
    let (names, results) =
        (&["a", "b", "c", "d", "e", "f"][..inputs.len()], &["v", "w", "x", "y", "z"][..expected.len()]);
    let node = with(node(&format!("{} = ai.graphcore.{op}({})", results.join(", "), names.join(", "))));
    let model = onnx::from_bytes(file(graph(names, [node], results)).as_ref())?;
    devices().iter().try_for_each(|device| {
        assert_close(op, &InferenceSession::new(&model, device)?.call::<Vec<_>>(inputs)?, expected, 1e-5)
    })
}

/// Checks each row of `Op [attributes] (inputs) => (outputs);`.
macro_rules! cases {
    ($($op:ident [$($name:ident = $value:expr),*] ($($input:expr),*) => ($($output:expr),+);)*) => {$(
        check(stringify!($op), |node| node$(.with(stringify!($name), $value))*, &[$($input.into()),*], &[$($output.into()),+])?;
    )*};
}

macro_rules! floats {
    ($($row:tt)*) => { array![$($row)*].mapv(|x: f64| x as f32) };
}

#[test]
fn functions_of_each_element() -> Result<()> {
    let (x, ties) = (&floats![-1., 0., 2.], &floats![-2.5, -0.5, 0.499_999_97, 1.5, 2.5, 2.6]);
    let (a, b) = (&array![7, -7, 6], &array![-3, 3, 3]);
    cases! {
        Nop [] (x) => (x);
        Detach [] (x) => (x);
        Gelu [] (x) => (x.mapv(|x| 0.5 * x * (1. + (0.797_884_6 * x + 0.035_677_41 * x.powi(3)).tanh())));
        GeluErf [] (x) => (floats![-0.158_655_25, 0., 1.954_499_7]);
        Swish [] (x) => (x.mapv(|x| x / (1. + (-x).exp())));
        Expm1 [] (x) => (x.mapv(f32::exp_m1));
        Log1p [] (floats![1.]) => (array![LN_2]);
        Square [] (x) => (x * x);
        Round [] (ties) => (ties.mapv(f32::round));
        NearbyInt [] (ties) => (ties.mapv(f32::round_ties_even));
        Atan2 [] (floats![1.], floats![-1.]) => (array![3. * FRAC_PI_4]);
        Fmod [] (a, b) => (array![1, -1, 0]);
        Remainder [] (a, b) => (array![-2, 2, 0]);
        BitwiseNot [] (a) => (!a);
        BitwiseAnd [] (a, b) => (a & b);
        BitwiseOr [] (a, b) => (a | b);
        BitwiseXor [] (a, b) => (a ^ b);
        BitwiseXnor [] (a, b) => (!(a ^ b));
        Scale [scale = 1.5] (x) => (x * 1.5);
        ScaledAdd [scale0 = 2., scale1 = 3.] (x, x) => (x * 5.);
        ScaledAdd [scale0 = 2., scale1 = 3.] (x, x, arr0(10f32)) => (x * 13.);
        BinaryConstScalar [op = "Sub", value = 1., scalar_in_index = 0] (x) => (1. - x);
        BinaryConstScalar [op = "Div", value = 4., scalar_in_index = 1] (x) => (x / 4.);
        IncrementMod [increment = 2., modulus = 4.] (array![0, 1, 2, 3]) => (array![2, 3, 0, 1]);
        NormalizeImage [scale = 2.] (floats![[1., 2., 3.]], floats![1., 1., 2.], floats![1., 2., 3.]) => (floats![[1., 6., 12., 0.]]);
    }
    Ok(())
}

#[test]
fn eight_bit_floats_are_scaled_by_powers_of_two() -> Result<()> {
    let narrow = node("bits = ai.graphcore.Pow2ScaleThenCast(x, up)").with("to", "FLOAT8_143");
    let nodes = [narrow, node("down = Neg(up)"), node("y = ai.graphcore.CastThenPow2Scale(bits, down)")];
    let mut session = session(&file(graph(&["x", "up"], nodes, &["bits", "y"])))?;
    let (bits, y): (TensorData, Array1<f16>) = session.call((floats![0.1875, 60.], 2))?;
    assert_eq!((bits.bytes(), y.mapv(f16::to_f32)), (&[0x3C, 0x7F][..], floats![0.1875, 60.]));
    assert_fails(session.call::<Vec<TensorData>>((floats![1., 1.], 32)), &["out of range"]);
    Ok(())
}

#[test]
fn the_c600_multiplies_the_eight_bit_floats_of_a_file() -> Result<()> {
    const FLOAT8E4M3FNUZ: i64 = 18;
    // In F143, these bytes are 0, 1, 2 and -3.
    let bytes = |name, shape: &[i64], bytes: &[u8]| hollow(name, "u8", shape).int(2, FLOAT8E4M3FNUZ).bytes(9, bytes);
    let (weights, zero) =
        (bytes("w", &[40, 3], &[0x40, 0x48, 0xCC, 0, 0x40, 0x40].repeat(20)), bytes("zero", &[], &[0]));
    let quantized = vec![
        node("codes = QuantizeLinear(x, half, zero)"),
        node("a = DequantizeLinear(codes, half, zero)"),
        node("b = DequantizeLinear(w, half)"),
        node("y = Gemm(a, b)").with("transB", 1),
    ];
    let scaled = vec![
        node("codes = ai.graphcore.Pow2ScaleThenCast(x, up)").with("to", "FLOAT8_152"),
        node("down = Neg(up)"),
        node("a = ai.graphcore.CastThenPow2Scale(codes, down)"),
        node("b = ai.graphcore.CastThenPow2Scale(w, down)"),
        node("turned = Transpose(b)"),
        node("halves = MatMul(a, turned)"),
        node("y = Cast(halves)").with("to", 1),
    ];
    for nodes in [quantized, scaled] {
        let stored = [weights.clone(), zero.clone(), tensor("half", arr0(0.5f32)), tensor("up", arr0(1))];
        let model =
            onnx::from_bytes(file(stored.into_iter().fold(graph(&["x"], nodes, &["y"]), Message::holding)).as_ref())?;
        let c600 = Device::ipu(popart::IpuModel::new(popart::Chip::C600));
        // The first file multiplies `f32`s, whose sums are halves only on request.
        let mut options = popart::SessionOptions::default();
        options.matmul_options.insert("partialsType".into(), "half".into());
        for (index, device) in [c600].into_iter().chain(devices()).enumerate() {
            let mut session = InferenceSession::builder(&model, &device).options(options.clone()).build()?;
            assert_eq!(
                session.call::<Array2<f32>>(array![[1f32, 2., 3.]])?,
                Array2::from_shape_fn([1, 40], |(_, at)| [-2., 2.5][at % 2])
            );
            let is_8_bit = |it: &popart::Profile| it.codelets.iter().any(|it| it.name.starts_with("Amp<f8e"));
            assert!(index > 0 || is_8_bit(&session.profile()?), "{}", session.program()?);
        }
    }
    Ok(())
}

#[test]
fn views_and_windows() -> Result<()> {
    let (x, at, part) = (&array![[1, 2, 3], [4, 5, 6]], &array![1u32, 1], &array![[10, 20]]);
    cases! {
        TensorRemap [remap_type = 1] (x) => (x);
        Reshape [shape = [3, -1]] (x) => (array![[1, 2], [3, 4], [5, 6]]);
        Slice [starts = [1], ends = [3], axes = [1]] (x) => (array![[2, 3], [5, 6]]);
        Reverse [dimensions = [1]] (x) => (array![[3, 2, 1], [6, 5, 4]]);
        Subsample [strides = [2, 2]] (x) => (array![[1, 3]]);
        DepthToSpace [blocksize = 2] (array![[[[1]], [[2]], [[3]], [[4]]]]) => (array![[[[1, 2], [3, 4]]]]);
        Init [shape = [2], data_type = 6, tensor_type = 0, init_type = 1] () => (array![0, 0]);
        Zeros [shape = [2]] () => (floats![0., 0.]);
        ZerosLike [] (x) => (array![[0, 0, 0], [0, 0, 0]]);
        DynamicSlice [axes = [0, 1], sizes = [1, 2]] (x, at) => (array![[5, 6]]);
        DynamicUpdate [axes = [0, 1], sizes = [1, 2]] (x, at, part) => (array![[1, 2, 3], [4, 10, 20]]);
        DynamicAdd [axes = [1, 0], sizes = [2, 1], noOverlap = 1] (x, at, part) => (array![[1, 2, 3], [4, 15, 26]]);
        DynamicZero [axes = [1], sizes = [1]] (x, array![2u32]) => (array![[1, 2, 0], [4, 5, 0]]);
    }
    assert_fails(check("Subsample", |it| it.with("strides", [0]), &[x.into()], &[x.into()]), &["strides [0]"]);
    Ok(())
}

#[test]
fn gathers_scatters_and_counts() -> Result<()> {
    let (x, places) = (&floats![[-3., -1., -2.], [4., 6., 5.]], &array![0, 2, 0]);
    let (rows, runs) = (&array![1, 2, 3, 4], [array![2, 1], array![0, 3], array![3, 0]]);
    let running_sums = graph(&["s"], [node("t = CumSum(s, axis)")], &["t"]).holding(tensor("axis", arr0(1i64)));
    let (offsets, lengths) = (&array![0, 3], &array![3, 1]);
    cases! {
        GroupedGather [axis = 1] (x, array![2]) => (floats![[-2.], [5.]]);
        GroupedGather [axis = 1, group_size = 2] (x, array![[2, 0], [1, 1]]) => (floats![[-2., -3.], [6., 6.]]);
        ScatterReduce [axis_size = 3] (x, places) => (floats![[-5., 0., -1.], [9., 0., 6.]]);
        ScatterReduce [axis_size = 3, reduction = "max"] (x, places) => (floats![[-2., 0., -1.], [5., 0., 6.]]);
        ScatterReduce [axis_size = 3, reduction = "mul"] (x, places) => (floats![[6., 1., -1.], [20., 1., 6.]]);
        ScatterReduce [axis_size = 1, axis = 0, reduction = "min"] (x, array![0, 0], floats![[0., -9., 0.]]) => (floats![[-3., -9., -2.]]);
        SequenceSlice [] (rows, array![9, 9, 9, 9, 9], &runs[0], &runs[1], &runs[2]) => (array![4, 9, 9, 1, 2]);
        SequenceSlice [zeroUnused = 1] (rows, array![9, 9, 9, 9, 9], &runs[0], &runs[1], &runs[2]) => (array![4, 0, 0, 1, 2]);
        PackedDataBlock [maxSequenceLengths = [3], resultSize = 5, callbackBatchSize = 1, callback = running_sums]
            (rows, offsets, lengths, array![2, 0], lengths) => (array![4, 0, 1, 3, 6]);
        Sort [descending = 1] (x) => (floats![[-1., -2., -3.], [6., 5., 4.]], array![[1, 2, 0], [1, 2, 0]]);
        ReduceMedian [] (x) => (floats![[-1.]], array![[1]]);
        ReduceMedian [axes = [0], keepdims = 0] (x) => (floats![-3., -1., -2.], array![0, 0, 0]);
        Bucketize [] (x, floats![-2., 5.]) => (array![[0, 1, 0], [1, 2, 1]]);
        Bucketize [right = 1] (x, floats![-2., 5.]) => (array![[0, 1, 1], [1, 2, 2]]);
        Histogram [levels = [2., 5.], absoluteOfInput = 1] (x) => (array![1u32, 3, 2]);
    }
    Ok(())
}

#[test]
fn layers() -> Result<()> {
    let (one, zero, line) = (&floats![1.], &floats![0.], &floats![[[1., 2., 3.]]]);
    // The gates' inputs are 1, 2, 3 and 4 times x = 0.5, plus h = 0.25, and c is 2.
    let (sigmoid, weights) =
        (|x: f32| 1. / (1. + (-x).exp()), floats![[[1.], [1.]], [[2.], [1.]], [[3.], [1.]], [[4.], [1.]]]);
    let c = sigmoid(0.75) * 2. + sigmoid(1.25) * 1.75f32.tanh();
    cases! {
        GroupNormalization [num_groups = 1, epsilon = 0.] (floats![[1., 5.]], floats![2., 3.], floats![0., 1.])
            => (floats![[-2., 4.]], floats![3.], floats![0.5]);
        BatchNormalization [epsilon = 0.] (floats![[1.], [5.]], one, zero, one, floats![4.]) => (floats![[0.], [2.]]);
        BatchNormalization [epsilon = 0., momentum = 0.75] (floats![[1.], [5.]], one, zero, one, floats![4.])
            => (floats![[-1.], [1.]], floats![1.5], floats![5.], floats![3.], floats![4.]);
        ShapedDropout [shape = [1, 1, 1]] (line) => (line);
        LSTM [] (floats![[[0.5]]], weights, floats![[0.], [0.], [0.], [1.]], floats![[[0.25]], [[2.]]])
            => (array![[[sigmoid(3.25) * c.tanh()]]], array![[c]]);
        MultiConv [numConvs = 2, strides = [1, 2], pads = [1, 0, 0, 0], inDilations = [1, 2], outPads = [0, 0, 0, 1]]
            (line, floats![[[1., 1.]]], one, line, floats![[[2.]]]) => (floats![[[2., 4., 6.]]], floats![[[2., 4., 6., 0.]]]);
        SplineBasis [degree = 1] (floats![[0.125, 0.75]], array![3, 2], array![1u8, 0])
            => (floats![[0.375, 0.125, 0.375, 0.125]], array![[3, 4, 0, 1]]);
        SplineBasis [degree = 2] (floats![[0.5]], array![5], array![1u8]) => (floats![[0.125, 0.75, 0.125]], array![[1, 2, 3]]);
        SplineWeighting [] (floats![[1., 2.]], floats![[[1.], [1.]], [[10.], [0.]]], floats![[0.5, 2.]], array![[1, 0]]) => (floats![[11.]]);
    }
    Ok(())
}

#[test]
fn losses() -> Result<()> {
    let (x, labels) = (&floats![[0.5, 0.5], [1., 0.], [-4., 3.]], &array![1, 1, 7]);
    // Three of the four paths over two steps spell the one label.
    let (logs, target) = (&Array3::from_elem((2, 1, 2), -LN_2), &array![[1u32]]);
    cases! {
        IdentityLoss [reduction = "Sum"] (x) => (arr0(1f32));
        L1 [lambda = 2., reduction = "Mean"] (x) => (arr0(3f32));
        L1 [lambda = 2., reduction = "None"] (x) => (x.abs() * 2.);
        Nll [ignoreIndex = 7, reduction = "None"] (x, labels) => (array![LN_2, 7. * 10f32.log(E), 0.]);
        Nll [ignoreIndex = 7, inputIsLogProbability = 1] (x, labels) => (arr0(-0.25f32));
        Nll [ignoreIndex = 7] (x, array![7, 7, 7]) => (arr0(0f32));
        Ctc [reduction = "Sum"] (logs, target, array![2u32], array![1u32])
            => (arr0(-0.75f32.ln()), floats![[[-1., -2.]], [[-1., -2.]]] / 3.);
    }
    Ok(())
}

#[test]
fn collectives() -> Result<()> {
    let run = |op: &str, attributes: &dyn Fn(Message) -> Message| {
        let file = file(graph(&["x"], [attributes(node(&format!("y = ai.graphcore.Replicated{op}(x)")))], &["y"]));
        let mut options = SessionOptions::default();
        options.replicas = Replicas::new(4);
        let builder = InferenceSession::builder(onnx::from_bytes(file.as_ref())?, &Device::cpu()).options(options);
        let y: ArrayD<f32> = builder.build()?.call(floats![[1., 0., 2.], [3., 0., 4.], [5., 6., 7.], [0., 1., 2.]])?;
        Ok(Vec::from_iter(y))
    };
    let by = |operator: i64| move |node: Message| node.with("__collectiveOperator", operator);
    let columns = [
        [9., 7., 15.],
        [2.25, 1.75, 3.75],
        [0., 0., 112.],
        [0., 0., 2.],
        [5., 6., 7.],
        [0., 0., 1.],
        [1., 1., 1.],
        [35., 37., 73.],
    ];
    for (operator, expected) in (0..).zip(columns) {
        assert_eq!(run("AllReduce", &by(operator))?, expected.repeat(4), "operator {operator}");
    }
    assert_eq!(run("ReduceScatter", &by(0))?, [9., 7., 15., 0.]);
    assert_eq!(run("ReduceScatter", &by(8))?, [1., 0., 7., 0.]);
    let apart = [6., 6., 9., 3., 1., 6.].repeat(2);
    assert_eq!(run("AllReduceInplace", &|node| node.with("__collectiveReplicaGrouping", [4, 2, 2]))?, apart);
    assert_eq!(run("AllReduce", &|node| node.with("__collectiveCommGroup", [2, 2]))?, apart);
    let pairs = [[1., 0., 2., 3., 0., 4.].repeat(2), [5., 6., 7., 0., 1., 2.].repeat(2)].concat();
    assert_eq!(run("AllGather", &|node| node.with("__collectiveCommGroup", [1, 2]))?, pairs);
    assert_fails(run("AllGather", &|node| node.with("__collectiveCommGroup", [1, 0])), &["groups of 0"]);
    assert_fails(run("AllGather", &|node| node.with("__collectiveReplicaGrouping", [8, 1, 2])), &["for 8 replicas"]);
    cases! {
        AllReduce [ipus = [0, 1]] (array![1, 2], array![10, 20]) => (array![11, 22], array![11, 22]);
    }
    Ok(())
}

#[test]
fn calls_assignments_and_transfers() -> Result<()> {
    let nodes = [
        node("item = ai.graphcore.HostLoad(count)").with("streamid", "in"),
        node("sum = ai.graphcore.Call(count, item)")
            .with("callee", graph(&["a", "b"], [node("c = Add(a, b)")], &["c"])),
        node("next = ai.graphcore.CopyVarUpdate(count, sum)"),
        node("earlier = ai.graphcore.RemoteLoad(count, entry)").with("bufferid", 3),
        node("ai.graphcore.RemoteStore(item, entry)").with("bufferid", 3),
        node("ai.graphcore.HostStore(earlier)").with("streamid", "out"),
        node("is_over = Greater(item, entry)"),
        node("ai.graphcore.Abort(is_over)"),
    ];
    let main = graph(&[], nodes, &["next"]).holding(tensor("count", arr0(100))).holding(tensor("entry", arr0(50)));
    let mut session = session(&file(main))?;
    let mut step = |item: i32| {
        let results = session.run(StepIo::new().input("in", &arr0(item)))?;
        Ok([results["next"].as_slice::<i32>()?[0], results["out"].as_slice()?[0]])
    };
    assert_eq!([step(1)?, step(2)?], [[101, 0], [103, 1]]);
    assert_fails(step(51), &["the model stopped the run"]);
    assert_eq!(step(0)?[0], 103);
    Ok(())
}
