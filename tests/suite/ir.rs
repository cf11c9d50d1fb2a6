//! Graphs, their printed form and verifier, and `Builder`.

use popart::ndarray::{Array2, array};
use popart::ops::{add, matmul};
use popart::{Builder, DataType, Device, Graph, GraphId, InferenceSession, Ir, Model, TensorInfo};

use crate::common::assert_fails;

fn f32s(shape: &[usize]) -> TensorInfo {
    TensorInfo::new(DataType::F32, shape)
}

#[test]
fn a_graph_is_made_alone_or_in_an_ir() -> popart::Result<()> {
    let id = GraphId::new("g1");
    assert_eq!(*Graph::new(&id).id(), id);
    let mut ir = Ir::new();
    assert_eq!(*ir.create_graph(&id)?.id(), id);
    assert_eq!(ir.main_graph().graph_string(), "the main graph");
    assert_eq!(ir.graph(&id)?.graph_string(), "subgraph 'g1'");
    assert_fails(ir.create_graph(&id), &["subgraph 'g1' is in the Ir already"]);
    assert_fails(ir.graph("g2"), &["no graph 'g2'"]);
    Ok(())
}

#[test]
fn inputs_are_added_found_and_removed() -> popart::Result<()> {
    let mut ir = Ir::new();
    let graph = ir.create_graph("g1")?;
    assert!(graph.input_ids().is_empty());
    graph.add_input("inputA", TensorInfo::new(DataType::F16, [5, 5]))?;
    assert_eq!(graph.input_ids(), ["inputA"]);
    graph.add_input("inputB", f32s(&[65, 5]))?;
    assert_eq!(graph.input_ids(), ["inputA", "inputB"]);
    graph.add_input_at(1, "input1", f32s(&[65, 5]), false)?;
    assert_eq!(graph.input_ids(), ["inputA", "input1", "inputB"]);
    graph.add_input_at(1, "input2", f32s(&[65, 5]), true)?;
    assert_eq!(graph.input_ids(), ["inputA", "input2", "inputB"]);
    for (index, name) in ["inputA", "input2", "inputB"].into_iter().enumerate() {
        assert_eq!((graph.input_id(index)?, graph.input_index(name)?), (name, index));
    }
    assert!(graph.has_input_id("inputA") && !graph.has_input_id("input1"));

    assert_fails(graph.input_index("missing"), &["no input 'missing'"]);
    assert_fails(graph.input_id(3), &["index 3 is out of range"]);
    assert_fails(graph.remove_input_at(3), &["index 3 is out of range"]);
    assert_fails(graph.add_input_at(5, "far", f32s(&[]), false), &["index 5 is out of range"]);
    assert_fails(graph.add_input("input1", f32s(&[])), &["has a tensor 'input1' already"]);

    graph.remove_input_at(1)?;
    assert_eq!(graph.input_ids(), ["inputA", "inputB"]);
    graph.remove_input("inputA")?;
    assert_eq!(graph.input_ids(), ["inputB"]);
    Ok(())
}

#[test]
fn outputs_are_marked_found_and_removed() -> popart::Result<()> {
    let mut ir = Ir::new();
    let graph = ir.create_graph("g1")?;
    for name in ["t0", "t1", "t2"] {
        graph.add_input(name, TensorInfo::new(DataType::F16, [5, 5]))?;
    }
    assert!(graph.output_ids().is_empty());
    graph.mark_as_output("t0")?;
    assert_eq!(graph.output_ids(), ["t0"]);
    graph.mark_as_output_at(0, "t1", false)?;
    assert_eq!(graph.output_ids(), ["t1", "t0"]);
    graph.mark_as_output_at(0, "t2", true)?;
    assert_eq!(graph.output_ids(), ["t2", "t0"]);
    for (index, name) in ["t2", "t0"].into_iter().enumerate() {
        assert_eq!((graph.output_id(index)?, graph.output_index(name)?), (name, index));
        assert!(graph.has_output_id(name));
    }
    assert!(!graph.has_output_id("t1"));

    assert_fails(graph.output_index("missing"), &["no output 'missing'"]);
    assert_fails(graph.mark_as_output("t3"), &["no tensor 't3'"]);
    assert_fails(graph.mark_as_output_at(3, "t1", true), &["index 3 is out of range"]);

    graph.remove_output_at(1)?;
    assert_eq!(graph.output_ids(), ["t2"]);
    graph.remove_output("t2")?;
    assert!(graph.output_ids().is_empty());
    Ok(())
}

#[test]
fn scopes_are_added_and_removed() -> popart::Result<()> {
    let graph = Graph::new("g1");
    assert_eq!(graph.scope(), "g1");
    for (name, scoped) in [("tensor1", "g1/tensor1"), ("foobar", "g1/foobar")] {
        assert_eq!(graph.add_scope(name), scoped);
        assert_eq!(graph.remove_scope(scoped)?, name);
    }
    assert_fails(graph.remove_scope("h1/tensor1"), &["does not start with the scope"]);
    assert_eq!(Ir::new().main_graph().add_scope("x"), "x");
    Ok(())
}

#[test]
fn recursive_differentiation_is_allowed_until_it_is_forbidden() {
    let mut graph = Graph::new("g1");
    assert!(graph.can_be_recursively_autodiffed());
    for value in [false, true] {
        graph.set_can_be_recursively_autodiffed(value);
        assert_eq!(graph.can_be_recursively_autodiffed(), value);
    }
}

#[test]
fn a_builder_records_what_it_is_told() -> popart::Result<()> {
    let mut builder = Builder::new();
    let x = builder.input("x", f32s(&[1, 2]));
    let w = builder.weight("w", Array2::<f32>::eye(2));
    builder.output("y", add(matmul(x, w), 1.5));
    let expected = "\
graph main(%x: f32[1, 2]) {
    %w: f32[2, 2] = var \"w\"
    %2: f32[1, 2] = matmul(%x, %w)
    %3: f32[] = constant f32[] [1.5]
    %y: f32[1, 2] = add(%2, %3)
    return %y
}
";
    assert_eq!(builder.ir()?.to_string(), expected);
    builder.ir()?.verify()
}

#[test]
fn an_edited_ir_is_verified_and_runs() -> popart::Result<()> {
    let mut builder = Builder::new();
    let (a, b) = (builder.input("a", f32s(&[2])), builder.input("b", f32s(&[2])));
    add(a, b).named("sum");
    let mut ir = builder.ir()?;
    ir.main_graph_mut().mark_as_output("sum")?;
    let mut session = InferenceSession::new(Model::try_from(ir.clone())?, &Device::cpu())?;
    assert_eq!(session.call::<popart::ndarray::Array1<f32>>((array![1f32, 2.], array![3f32, 5.]))?, array![4., 7.]);

    ir.main_graph_mut().remove_input("b")?;
    assert_fails(Model::try_from(ir), &["add", "reads a tensor that nothing defines"]);
    Ok(())
}

#[test]
fn a_builder_keeps_its_first_error_with_its_line() {
    let mut builder = Builder::new();
    let x = builder.input("x", f32s(&[2, 3]));
    let (wrong, line) = (matmul(x, x), line!());
    builder.output("y", add(wrong, x));
    let error = builder.finish().unwrap_err();
    assert_eq!(error.location().map(|at| (at.file(), at.line())), Some((file!(), line)));
    assert!(error.message().starts_with("matmul: ") && error.message().contains("f32[2, 3]"), "{error}");
}

#[test]
fn builders_take_turns_but_share_no_tensor() -> popart::Result<()> {
    let (mut one, mut other) = (Builder::new(), Builder::new());
    let (x, y) = (one.input("x", f32s(&[])), other.input("y", f32s(&[])));
    let (twice, mixed) = (add(x, x), add(y, x));
    one.output("twice", twice);
    other.output("mixed", mixed);
    assert_eq!(one.ir()?.main_graph().op_names(), ["Add"]);
    assert_fails(other.finish(), &["belongs to another graph"]);
    Ok(())
}
