//! `popart profile`.

use popart::{Profile, Result};

use super::command::Folder;
use super::message::{graph, model, node, tensor};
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
