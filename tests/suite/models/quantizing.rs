//! Quantising the weights of a file: as it loads, and with `popart quantize`.

use popart::ndarray::Axis;
use popart::prelude::*;
use popart::{Model, Quantization, Result, TensorData, onnx};

use super::command::{Folder, identity, npy};
use super::message::{Message, fields, graph, hollow, model, node, tensor};
use crate::common::assert_fails;
use crate::quantized::{assert_near, options, random, rounded};

/// A table that is tied to the last product, a `Gemm`, a product in a branch, and a matrix that a `Relu` reads too.
fn weights() -> [Array2<f32>; 4] {
    [random(90, 72, 1), random(64, 72, 2), random(64, 72, 3), random(72, 72, 4)]
}

fn file(table: Message) -> Message {
    let [_, up, down, shared] = weights();
    let branch = |text| graph(&[], [node(text)], &["h: f32[n, 72]"]);
    let nodes = [
        node("x = Gather(table, ids)").bytes(3, "look-up"),
        node("wide = Gemm(x, up, bias)").with("transB", 1),
        node("narrow = If(yes)")
            .with("then_branch", branch("h = MatMul(wide, down)"))
            .with("else_branch", branch("h = Neg(x)")),
        node("mixed = MatMul(narrow, shared)"),
        node("positive = Relu(shared)"),
        node("last = MatMul(mixed, positive)"),
        node("turned = Transpose(table)"),
        node("y = MatMul(last, turned)"),
    ];
    let stored = [("up", up), ("down", down), ("shared", shared)].map(|(name, array)| tensor(name, array));
    let graph = graph(&["ids: i32[n]"], nodes, &["y: f32[n, 90]"]).each(5, stored).holding(table);
    let graph = graph.holding(tensor("bias", random(1, 64, 5))).holding(tensor("yes", ndarray::arr0(true)));
    model(graph).bytes(14, Message::default().bytes(1, "licence").bytes(2, "MIT"))
}

fn plain_file() -> Message {
    file(tensor("table", &weights()[0]))
}

fn expected(round: impl Fn(&Array2<f32>, usize) -> Array2<f32>) -> Array2<f32> {
    let [table, up, down, shared] = weights();
    let table = round(&table, 1);
    let wide = table.select(Axis(0), &[7, 89, 0]).dot(&round(&up, 1).t()) + random(1, 64, 5);
    wide.dot(&round(&down, 0)).dot(&shared).dot(&shared.mapv(|x| x.max(0.0))).dot(&table.t())
}

fn run(model: impl Into<Model>, quantization: Option<Quantization>) -> Result<(Array2<f32>, InferenceSession)> {
    let mut session = InferenceSession::builder(model, &Device::cpu()).options(options(quantization)).build()?;
    Ok((session.call(array![7, -1, 0])?, session))
}

#[test]
fn the_option_and_the_command_quantise_the_same_weights() -> Result<()> {
    let folder = Folder::new()?;
    let [input, written, exported] = ["in.onnx", "out.onnx", "exported.onnx"].map(|name| folder.0.path().join(name));
    folder.write("in.onnx", plain_file())?;
    for (flags, bits, block_size, held) in
        [("", 8, 32, Quantization::int8()), ("--bits 4 --block-size 16", 4, 16, Quantization::int4())]
    {
        let expected = expected(|weights, axis| rounded(weights, axis, bits, block_size));
        let (y, mut session) =
            run(onnx::load(&input)?, Some(held.with_block_size(block_size).with_float_activations()))?;
        assert_near(&y, &expected, 1e-5);
        session.export_onnx(&exported, &[TensorInfo::new(DataType::I32, [1])])?;

        let printed = folder.popart(&format!("quantize in.onnx out.onnx --float-activations {flags}"))?;
        assert!(
            printed.contains(&format!("of 5 weights, quantised 3 to {bits} bits in blocks of {block_size}")),
            "{printed}"
        );
        for path in [&written, &exported] {
            assert_near(&run(onnx::load(path)?, None)?.0, &expected, 1e-5);
            let summary = onnx::inspect(path)?;
            assert_eq!(
                (summary.inputs, summary.outputs),
                (onnx::inspect(&input)?.inputs, onnx::inspect(&input)?.outputs)
            );
            assert_eq!([summary.ops["com.microsoft.MatMulNBits"], summary.ops["MatMul"]], [3, 2]);
            assert!(!summary.ops.contains_key("Transpose"));
            let bytes = std::fs::read(path)?;
            assert_eq!(fields(&bytes, 14), fields(plain_file().as_ref(), 14));
            assert!(fields(fields(&bytes, 7)[0], 1).iter().any(|node| fields(node, 3) == [b"look-up"]));
        }
    }
    Ok(())
}

#[test]
fn a_model_keeps_its_floats_unless_the_session_has_it_alone() -> Result<()> {
    let (load, held) = (|| onnx::from_bytes(plain_file().as_ref()), Some(Quantization::int4()));
    let shared = load()?;
    run(&shared, held)?;
    assert_near(&run(shared, None)?.0, &expected(|weights, _| weights.clone()), 1e-5);
    let (_, session) = run(load()?, held)?;
    assert_near(&run(session.model(), None)?.0, &expected(|weights, axis| rounded(weights, axis, 4, 32)), 1e-5);
    Ok(())
}

#[test]
fn each_command_that_compiles_takes_the_flag() -> Result<()> {
    let folder = Folder::new()?;
    folder.write("m.onnx", plain_file())?;
    folder.write("ids.npy", npy("<i4", false, "(3,)", [7i32, -1, 0].map(i32::to_le_bytes).as_flattened()))?;
    folder.popart("run m.onnx --input ids.npy --quantize 4 --block-size 64 --float-activations")?;
    let bytes = folder.read("output_0.npy")?;
    let floats = bytes[bytes.len() - 3 * 90 * 4..].as_chunks().0.iter().map(|&word| f32::from_le_bytes(word));
    assert_near(
        &Array2::from_shape_vec((3, 90), floats.collect())?,
        &expected(|it, axis| rounded(it, axis, 4, 64)),
        1e-5,
    );
    assert!(folder.popart("inspect m.onnx --program --quantize 8")?.contains("table.q8"));
    folder.popart("bench m.onnx --runs 1 --quantize 8")?;
    assert!(folder.popart("profile m.onnx --verbose --quantize 4")?.contains("table.q4"));
    assert_fails(folder.popart("run m.onnx --quantize 3"), &["8, 4"]);
    assert_fails(folder.popart("bench m.onnx --block-size 64"), &["--quantize"]);
    Ok(())
}

#[test]
fn the_command_reads_external_data_and_destroys_nothing() -> Result<()> {
    let folder = Folder::new()?;
    folder.write("big.onnx.data", TensorData::from(&weights()[0]).bytes())?;
    folder.write("in.onnx", file(hollow("table", "f32", &[90, 72]).stored_at(&[("location", "big.onnx.data")])))?;
    for output in ["in.onnx", "./in.onnx", "big.onnx", "big.onnx.data"] {
        assert_fails(folder.popart(&format!("quantize in.onnx {output}")), &["would overwrite"]);
    }
    folder.popart("quantize in.onnx new/out.onnx")?;
    assert_near(&run(onnx::load(folder.0.path().join("new/out.onnx"))?, None)?.0, &expected(|it, _| it.clone()), 0.03);

    let (before, mut broken) = (folder.read("new/out.onnx")?, weights()[0].clone());
    broken[[5, 5]] = f32::INFINITY;
    let halves = graph(&["x: f16[1, 90]"], [node("y = MatMul(x, w)")], &["y: f16[1, 72]"]);
    folder.write("infinite.onnx", file(tensor("table", broken)))?;
    folder.write("halves.onnx", model(halves.holding(tensor("w", weights()[0].mapv(f16::from_f32)))))?;
    folder.write("identity.onnx", identity())?;
    folder.write("again.onnx", &before)?;
    for (arguments, refusal) in [
        ("infinite.onnx", "'table' holds inf"),
        ("halves.onnx", "its weights aren't f32"),
        ("identity.onnx", "nothing to quantise"),
        ("again.onnx", "quantised already"),
        ("missing.onnx", "missing.onnx"),
        ("--block-size 33 in.onnx", "block size"),
    ] {
        assert_fails(folder.popart(&format!("quantize {arguments} new/out.onnx")), &[refusal]);
    }
    assert_eq!(folder.read("new/out.onnx")?, before);
    Ok(())
}

#[test]
fn a_product_that_scores_a_vocabulary_keeps_8_bits() -> Result<()> {
    let (folder, words) = (Folder::new()?, random(30_000, 32, 0));
    let nodes = [node("x = Gather(table, ids)"), node("y = Gemm(x, head)").with("transB", 1)];
    let graph = graph(&["ids: i32[n]"], nodes, &["y: f32[n, 30000]"]);
    folder.write("in.onnx", model(graph.holding(tensor("table", &words)).holding(tensor("head", &words))))?;
    let printed = folder.popart("quantize in.onnx out.onnx --bits 4 --float-activations")?;
    assert!(printed.contains("1 to 4 bits and 1 to 8 bits"), "{printed}");
    let expected = rounded(&words, 1, 4, 32).select(Axis(0), &[7, 29_999, 0]).dot(&rounded(&words, 1, 8, 32).t());
    for (name, option) in [("in.onnx", Some(Quantization::int4().with_float_activations())), ("out.onnx", None)] {
        assert_near(&run(onnx::load(folder.0.path().join(name))?, option)?.0, &expected, 1e-5);
    }
    Ok(())
}
