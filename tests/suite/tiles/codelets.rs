//! `SessionOptions::custom_codelets`.

use popart::prelude::*;
use popart::{Model, Result};

use super::run;
use super::test_vertex::TestVertex;
use crate::common::assert_fails;

const FILE: &str = "tests/suite/tiles/test_vertex.rs";

fn halves<const N: usize>(values: [f32; N]) -> Array1<f16> {
    values.into_iter().map(f16::from_f32).collect()
}

fn addition() -> Result<Model> {
    let mut builder = Builder::new();
    let [a, b] = ["a", "b"].map(|name| builder.input(name, TensorInfo::new(DataType::F16, [2])));
    builder.output("sum", a + b);
    popart::onnx::from_bytes(&builder.model_proto()?)
}

fn session(files: &[&str]) -> Result<InferenceSession> {
    let mut options = SessionOptions::default();
    options.custom_codelets = files.iter().map(|&file| file.into()).collect();
    let flow = DataFlow::new(1).anchor("sum", AnchorReturnType::All);
    InferenceSession::builder(addition()?, &Device::ipu_model()).options(options).data_flow(flow).build()
}

#[test]
fn a_listed_vertex_that_no_op_uses_is_harmless() -> Result<()> {
    let mut session = session(&[FILE])?;
    session.prepare_device()?;
    let (a, b) = (halves([1., 3.]), halves([7., 8.]));
    let anchors = session.run(StepIo::new().input("a", &a).input("b", &b))?;
    assert_eq!(anchors.get("sum")?.as_slice::<f16>()?, halves([8., 11.]).as_slice().unwrap());
    Ok(())
}

#[test]
fn a_file_can_be_named_in_any_way() -> Result<()> {
    let absolute = format!("{}/{FILE}", env!("CARGO_MANIFEST_DIR"));
    session(&["test_vertex.rs", "./tiles/test_vertex.rs", "tests/../tests/suite/tiles.rs", &absolute])?.prepare_device()
}

#[test]
fn preparing_the_device_checks_each_file() -> Result<()> {
    assert_fails(session(&[FILE, file!()])?.prepare_device(), &[file!(), "registered no vertex", FILE]);
    assert_fails(session(&["vertex.rs"])?.prepare_device(), &["'vertex.rs' registered no vertex"]);
    assert_fails(session(&["test_vertex.cpp"])?.prepare_device(), &["'test_vertex.cpp' is C++", "#[vertex]"]);
    assert_fails(session(&[""])?.prepare_device(), &["isn't a Rust source file"]);
    let unprepared = session(&["A.CPP"])?.call::<Array1<f16>>((halves([1., 3.]), halves([7., 8.])));
    assert_fails(unprepared, &["#[vertex]"]);
    Ok(())
}

/// A one for each of the first `count` indices.
#[custom_op(signature = (params: T[_], indices: u32[n]) -> T[n])]
struct OnesAt {
    count: i32,
}

impl Grow for OnesAt {
    fn grow(&self, graph: &mut TileGraph, (params, indices): (View, View), out: View) -> Result<()> {
        let set = graph.add_compute_set("ones");
        let vertex = TestVertex::vertex().params(params).indices(indices).out(out).indices_size(self.count);
        graph.add_vertex(set, vertex.on_tile(2));
        graph.execute(set);
        Ok(())
    }
}

#[test]
fn an_op_uses_the_vertex() -> Result<()> {
    graph! {
        fn marks<T: Float>(params: T[2], indices: u32[3], count: i32) -> T[3] {
            ones_at(params, indices, count)
        }
    }
    let (params, indices) = (halves([5., 6.]), array![0u32, 1, 0]);
    assert_eq!(run::<Array1<f16>>(marks::model(3), (&params, &indices))?, halves([1.; 3]));
    assert_eq!(run::<Array1<f32>>(marks::model(3), (&array![5f32, 6.], &indices))?, array![1., 1., 1.]);
    let fragments = ["ones_at", "TestVertex<f16> on tile 2", "field 'out'", "element 2 is left unwritten", file!()];
    assert_fails(run::<Array1<f16>>(marks::model(2), (&params, &indices)), &fragments);
    assert_fails(run::<Array1<f64>>(marks::model(3), (&array![5f64, 6.], &indices)), &["takes f16 or f32", "f64[2]"]);
    Ok(())
}
