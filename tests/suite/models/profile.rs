//! `popart profile`, and `popart inspect --layers`.

use popart::prelude::*;
use popart::{Profile, Result, onnx};

use super::command::Folder;
use super::message::{Message, graph, model, node, tensor};
use crate::common::assert_fails;

/// `m.onnx` gives `c + a @ b`.
fn folder() -> Result<Folder> {
    let inputs = ["a: f16[m, 256]", "b: f16[256, n]", "c: f16[m, n]"];
    let nodes = [node("product = MatMul(a, b)").bytes(3, "multiply"), node("y = Add(c, product)")];
    let folder = Folder::new()?;
    folder.write("m.onnx", model(graph(&inputs, nodes, &["y"]))).map(|()| folder)
}

#[test]
fn a_product_takes_what_graphcore_estimates_and_flags_steer_it() -> Result<()> {
    let folder = folder()?;
    let profile = |flags| {
        Profile::from_json(&folder.popart(&format!("profile m.onnx --json --dim m=600 --dim n=10000 {flags}"))?)
    };
    let plain = profile("--partials float")?;
    for (found, published) in [(&plain, 64_309), (&profile("--target gc2")?, 80_492)] {
        assert!((found.cycles.total - found.cycles.host).abs_diff(published) < published * 15 / 100);
    }
    assert!(profile("--partials half")?.cycles.compute < plain.cycles.compute * 2 / 3);
    assert!(profile("--memory-proportion 0.05")?.memory.max_tile_bytes < plain.memory.max_tile_bytes / 2);
    assert_fails(profile("--memory-proportion 2"), &["0 to 1"]);
    Ok(())
}

#[test]
fn the_summary_names_the_shapes_and_where_weights_come_from() -> Result<()> {
    let (folder, main) = (Folder::new()?, graph(&["x: f32[batch, 2]"], [node("y = MatMul(x, w)")], &["y"]));
    folder.write("m.onnx", model(main.holding(tensor("w", popart::ndarray::array![[1f32, 2.], [3., 4.]]))))?;
    let text = folder.popart("profile m.onnx --verbose")?;
    for part in ["Input 'x': f32[1, 2]", "w: f32[2, 2] (the ONNX file)", "Execution steps"] {
        assert!(text.contains(part), "{text}");
    }
    Ok(())
}

#[test]
fn a_failure_says_that_inputs_were_made_up() -> Result<()> {
    let (folder, inputs) = (Folder::new()?, ["x: f32[2, 3, 4]", "shape: i64[2]"]);
    folder.write("m.onnx", model(graph(&inputs, [node("y = Reshape(x, shape)")], &["y"])))?;
    assert_fails(folder.popart("profile m.onnx"), &["Reshape", "made up", "--input"]);
    Ok(())
}

#[test]
fn a_model_that_does_not_fit_is_reported_and_then_refused() -> Result<()> {
    let folder = folder()?;
    let refused = folder.popart("profile m.onnx --dim m=20000 --dim n=20000 --html p.html --trace t.json");
    assert_fails(refused, &["out of memory on tile", "638976", "node 'multiply'", "what usually helps"]);
    assert!(["p.html", "t.json"].iter().all(|file| folder.0.path().join(file).exists()));
    Ok(())
}

#[test]
fn the_cpu_is_measured_on_request_and_takes_no_flag_of_the_ipu() -> Result<()> {
    let folder = folder()?;
    let text =
        folder.popart("profile m.onnx --device cpu --threads 1 --runs 2 --verbose --html p.html --trace t.json")?;
    for part in ["Input 'a': f16[1, 256]", "Measured on the CPU", "1 thread)", "node 'multiply'", "Execution steps"] {
        assert!(text.contains(part), "{text}");
    }
    assert!(["p.html", "t.json"].iter().all(|file| folder.0.path().join(file).exists()));
    let profile = Profile::from_json(&folder.popart("profile m.onnx --device cpu --dim m=3 --dim n=5 --json")?)?;
    assert_eq!(profile.measured.unwrap().bytes.inputs_and_outputs, 2 * (3 * 256 + 256 * 5 + 2 * 3 * 5));
    assert_fails(folder.popart("profile m.onnx --device cpu --target bow"), &["--target", "--device ipu-model"]);
    assert_fails(folder.popart("profile m.onnx --runs 3"), &["--runs", "--device cpu"]);
    Ok(())
}

/// Layers as PyTorch's two exporters name them, by nodes and by weights, and one with no name.
fn named_layers() -> Message {
    let nodes = [
        node("a = MatMul(x, w)").bytes(3, "/body/body.0/dense/MatMul"),
        node("b = Relu(a)").bytes(3, "/body/body.1/Relu"),
        node("turned = Transpose(tied)"),
        node("c = MatMul(b, turned)").bytes(3, "/middle/MatMul"),
        node("d = MatMul(c, val_7)").bytes(3, "node_MatMul_3"),
        node("e = Add(d, head.bias)").bytes(3, "node_Add_4"),
        node("y = MatMul(e, last)"),
    ];
    let matrix = |name, rows, columns| {
        tensor(name, Array2::from_shape_fn((rows, columns), |(row, column)| (row * 3 + column * column) as f32 + 0.3))
    };
    let weights = [matrix("w", 2, 3), matrix("tied", 4, 3), matrix("val_7", 4, 5), matrix("last", 5, 6)];
    let main =
        graph(&["x: f32[batch, 2]"], nodes, &["y"]).holding(tensor("head.bias", array![0.3f32, 2., -1., 7., 4.]));
    model(weights.into_iter().fold(main, Message::holding))
}

#[test]
fn a_files_layers_come_from_its_names_and_go_under_the_callers() -> Result<()> {
    let file = onnx::from_bytes(named_layers().as_ref())?;
    let mut builder = Builder::new();
    let x = builder.input("x", TensorInfo::new(DataType::F32, [1, 2]));
    builder.output("y", popart::named("body", || file.call(&[("x", x)])[0]));
    let rows = [("body", 6), ("body.0", 6), ("body.0.dense", 6), ("body.1", 0), ("middle", 12), ("head", 25)];
    for (model, prefix) in [(file.clone(), ""), (builder.finish()?, "body.")] {
        let summary = InferenceSession::new(model, &Device::cpu())?.summary()?;
        let found = summary.layers.iter().filter_map(|it| Some((it.name.strip_prefix(prefix)?, it.weights)));
        assert_eq!(Vec::from_iter(found), rows);
        let head = summary.layer(&format!("{prefix}head")).unwrap();
        assert_eq!((head.multiply_adds, head.outputs[0].shape(), head.outputs.len()), (4 * 5, &[1, 5][..], 1));
        assert_eq!((summary.total.weights, summary.total.multiply_adds), (6 + 12 + 25 + 30, 6 + 12 + 20 + 30));
    }
    Ok(())
}

#[test]
fn inspect_prints_the_layers_for_the_lengths_that_it_is_given() -> Result<()> {
    let folder = Folder::new()?;
    folder.write("m.onnx", named_layers())?;
    let text = folder.popart("inspect m.onnx --layers --dim batch=100 --depth 2")?;
    let row = |name: &str| {
        text.lines().map(|line| Vec::from_iter(line.split_whitespace())).find(|it| it.first() == Some(&name))
    };
    assert_eq!(row("body.0").unwrap(), ["body.0", "f32[100,", "3]", "6", "-", "600"]);
    assert_eq!(row("Total").unwrap(), ["Total", "f32[100,", "6]", "73", "-", "6,800"]);
    assert_eq!(row("body.0.dense"), None);
    for flags in ["--depth 2", "--layers --program", "--layers --weights", "--program --depth 1"] {
        assert_fails(folder.popart(&format!("inspect m.onnx {flags}")), &["Usage"]);
    }
    Ok(())
}

#[test]
fn equal_nodes_that_decide_shapes_are_summarised_after_a_run() -> Result<()> {
    let nodes = [node("a = NonZero(x)"), node("b = NonZero(x)"), node("y = Add(a, b)").bytes(3, "/sum/Add")];
    let file = onnx::from_bytes(model(graph(&["x: f32[4]"], nodes, &["y"])).as_ref())?;
    for device in crate::common::devices() {
        let mut session = InferenceSession::new(&file, &device)?;
        session.call::<Array2<i64>>(array![1f32, 0., 2., 3.])?;
        assert_eq!(session.summary()?.layer("sum").unwrap().outputs[0].shape(), [1, 3]);
    }
    Ok(())
}

#[test]
fn a_files_loop_counts_each_round_in_the_layer_of_its_node() -> Result<()> {
    let body = graph(&["number", "more", "h"], [node("next = MatMul(h, h)")], &["more", "next"]);
    let looped = node("y = Loop(count, , x)").with("body", body).bytes(3, "/powers/Loop");
    let file = model(graph(&["x: f32[4, 4]"], [looped], &["y"]).holding(tensor("count", arr0(50i64))));
    let summary = InferenceSession::new(onnx::from_bytes(file.as_ref())?, &Device::cpu())?.summary()?;
    assert_eq!((summary.layer("powers").unwrap().multiply_adds, summary.guesses_control_flow), (50 * 64, false));
    Ok(())
}
