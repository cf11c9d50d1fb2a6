//! Sequences and optionals.

use popart::ndarray::arr0;
use popart::prelude::*;
use popart::{GradientCheck, Result, Sequence, StepIo, TensorData, onnx};

use super::message::{Message, graph, model, node, tensor};
use super::{assert_runs, session};
use crate::common::{assert_fails, counting_compiles, devices};

/// A file that has the scalars `minus`, `zero`, `one` and `two`.
fn file(inputs: &[&str], nodes: impl IntoIterator<Item = Message>, outputs: &[&str]) -> Message {
    let numbers = ["minus", "zero", "one", "two"].into_iter().zip(-1i64..).map(|(name, it)| tensor(name, arr0(it)));
    model(numbers.fold(graph(inputs, nodes, outputs), Message::holding))
}

fn x() -> Array2<f32> {
    array![[1., 2., 3.], [4., 5., 6.]]
}

#[test]
fn a_sequence_is_split_edited_and_joined() -> Result<()> {
    let nodes = [
        node("columns = SplitToSequence(x)").with("axis", -1).with("keepdims", 0),
        node("last = SequenceAt(columns, minus)"),
        node("longer = SequenceInsert(columns, last, one)"),
        node("edited = SequenceErase(longer, two)"),
        node("stacked = ConcatFromSequence(edited)").with("axis", 1).with("new_axis", 1),
        node("pieces = SplitToSequence(x, two)").with("axis", 1),
        node("count = SequenceLength(pieces)"),
        node("more = SequenceInsert(pieces, x)"),
        node("joined = ConcatFromSequence(more)").with("axis", -1),
    ];
    let file = file(&["x: f32[2, 3]"], nodes, &["stacked: f32[2, 3]", "count: i64[]", "joined: f32[2, 6]"]);
    let joined = array![[1f32, 2., 3., 1., 2., 3.], [4., 5., 6., 4., 5., 6.]];
    assert_runs(
        &file,
        &[x().into()],
        &[array![[1f32, 3., 3.], [4., 6., 6.]].into(), arr0(2i64).into(), joined.into()],
    )?;
    GradientCheck::new(onnx::from_bytes(file.as_ref())?).run(x())
}

#[test]
fn pieces_of_one_lose_their_axis_as_pytorch_writes_unbind() -> Result<()> {
    let nodes = [node("rows = SplitToSequence(x, one)").with("keepdims", 0), node("y = SequenceAt(rows, one)")];
    assert_runs(&file(&["x: f32[2, 3]"], nodes, &["y: f32[3]"]), &[x().into()], &[array![4f32, 5., 6.].into()])
}

/// For each row of `x`, the body gives the next `list` from the last and from `row`.
fn looping(body: &[&str]) -> Message {
    let start = ["goes_on = Identity(c)", "row = SequenceAt(rows, i)"];
    let body = graph(&["i", "c", "list"], start.iter().chain(body).map(|text| node(text)), &["goes_on", "next"]);
    let nodes = [
        node("rows = SplitToSequence(x)").with("keepdims", 0),
        node("count = SequenceLength(rows)"),
        node("first = SequenceConstruct(start)"),
        node("all = Loop(count, , first)").with("body", body),
        node("y = ConcatFromSequence(all)").with("axis", 0),
    ];
    file(&["x: f32[n, 3]"], nodes, &["y: f32[m]"]).bytes(7, Message::default().holding(tensor("start", array![9f32])))
}

#[test]
fn a_loop_that_appends_is_not_unrolled() -> Result<()> {
    let file = looping(&[
        "minus_row = Neg(row)",
        "half = SequenceInsert(list, row)",
        "next = SequenceInsert(half, minus_row)",
    ]);
    assert_runs(&file, &[x().into()], &[array![9f32, 1., 2., 3., -1., -2., -3., 4., 5., 6., -4., -5., -6.].into()])?;
    assert_runs(&file, &[Array2::<f32>::zeros((0, 3)).into()], &[array![9f32].into()])?;
    let mut session = session(&file)?;
    assert_eq!(session.call::<Array1<f32>>(Array2::<f32>::ones((200_000, 3)))?.len(), 1_200_001);
    assert!(session.program()?.lines().count() < 50);
    GradientCheck::new(onnx::from_bytes(file.as_ref())?).run(x())
}

#[test]
fn a_loop_can_read_and_reorder_its_sequence() -> Result<()> {
    let file = looping(&[
        "latest = SequenceAt(list, zero)",
        "sum = Add(latest, row)",
        "next = SequenceInsert(list, sum, zero)",
    ]);
    assert_runs(&file, &[x().into()], &[array![14f32, 16., 18., 10., 11., 12., 9.].into()])
}

#[test]
fn an_index_into_elements_of_one_shape_needs_no_compile() -> Result<()> {
    let nodes = [node("rows = SplitToSequence(x)").with("keepdims", 0), node("y = SequenceAt(rows, i)")];
    let (model, (options, compiles)) =
        (onnx::from_bytes(file(&["x", "i"], nodes, &["y"]).as_ref())?, counting_compiles());
    let mut session = InferenceSession::builder(model, &Device::cpu()).options(options).build()?;
    assert_eq!(session.call::<Array1<f32>>((x(), 0i64))?, x().row(0));
    assert_eq!(session.call::<Array1<f32>>((x(), -1i64))?, x().row(1));
    assert_fails(session.call::<Array1<f32>>((x(), 2i64)), &["SequenceAt"]);
    assert_eq!(compiles(), 1);
    Ok(())
}

#[test]
fn inputs_and_outputs_are_lists() -> Result<()> {
    let body = graph(&["a", "b", "c"], [node("product = Mul(a, b)"), node("y = Add(product, c)")], &["y"]);
    let nodes = [node("ys = SequenceMap(xs, scale, zs)").with("body", body), node("count = SequenceLength(ys)")];
    let file = file(&["xs: seq f32[n]", "scale: f32[]", "zs: seq f32[n]"], nodes, &["ys: seq f32[n]", "count: i64[]"]);
    let samples = [&[1, 1][..], &[], &[1, 1]].map(|shape| TensorInfo::new(DataType::F32, shape));
    let exported = session(&file)?.model_proto(&samples)?;
    let xs = Sequence(vec![array![1f32, 2.], array![3.]]);
    for (bytes, device) in [file.as_ref(), &exported].into_iter().zip(devices()) {
        let mut session = InferenceSession::new(onnx::from_bytes(bytes)?, &device)?;
        let (ys, count): (Sequence<Array1<f32>>, i64) = session.call((&xs, 2f32, &xs))?;
        assert_eq!((ys.0, count), (vec![array![3., 6.], array![9.]], 2));
        let none = Sequence::<TensorData>(Vec::new());
        assert_eq!(session.call::<(Sequence<TensorData>, i64)>((&none, 2f32, &none))?, (none.clone(), 0));
        // An array is the list of its rows, and a `Vec` has each element.
        let flat: Vec<TensorData> = session.call((x(), 1f32, Sequence(vec![array![0f32], array![1.]])))?;
        assert_eq!(flat, [array![1f32, 2., 3.].into(), array![5f32, 6., 7.].into(), arr0(2i64).into()]);
        let named = session.run(StepIo::new().input("xs", &xs).input("scale", &0f32).input("zs", &xs))?;
        assert!(named.names().eq(["count", "ys[0]", "ys[1]"]));

        assert_fails(session.call::<(Array1<f32>, i64)>((&xs, 2f32, &xs)), &["'ys'", "`Sequence`"]);
        assert_fails(session.call::<Vec<TensorData>>((&xs, 2f32, &none)), &["differ in length"]);
        assert_fails(session.call::<Vec<TensorData>>((&xs, &xs, &xs)), &["'scale' must be f32[], but is a list of 2"]);
        let wrong = session.call::<Vec<TensorData>>((&xs, 2f32, Sequence(vec![x()])));
        assert_fails(wrong, &["'zs' must be a sequence of f32[n], but its element 0 is f32[2, 3]"]);
    }
    Ok(())
}

#[test]
fn an_optional_may_be_left_out() -> Result<()> {
    let then = graph(
        &[],
        [node("held = OptionalGetElement(bias)"), node("a = Add(x, held)"), node("b = Optional(a)")],
        &["b"],
    );
    let otherwise = graph(&[], [node("c = Optional()")], &["c"]);
    let nodes = [
        node("has = OptionalHasElement(bias)"),
        node("y = If(has)").with("then_branch", then).with("else_branch", otherwise),
    ];
    let mut session =
        session(&file(&["x: f32[]", "bias: optional f32[]"], nodes, &["y: optional f32[]", "has: bool[]"]))?;
    assert_eq!(session.call::<(f32, bool)>((1f32, 2f32))?, (3., true));
    assert_eq!(session.call::<(Sequence<f32>, bool)>(1f32)?, (Sequence(Vec::new()), false));
    Ok(())
}

#[test]
fn mistakes_name_their_cause() -> Result<()> {
    for (text, cause) in [
        ("y = SequenceAt(rows, two)", "position 2 is out of range for a sequence of 2"),
        ("y = SequenceErase(none)", "position -1 is out of range"),
        ("y = SplitToSequence(x, zero)", "can't be 0"),
        ("y = Neg(rows)", "expected a tensor, but found a sequence"),
        ("y = SequenceLength(x)", "expected a sequence, but found a tensor"),
        ("y = OptionalGetElement(nothing)", "holds nothing"),
        ("y = Identity(rows)", "output 'y': expected a tensor"),
    ] {
        let nodes = ["rows = SplitToSequence(x)", "none = SequenceEmpty()", "nothing = Optional()", text].map(node);
        assert_fails(session(&file(&["x"], nodes, &["y"]))?.call::<Vec<TensorData>>(x()), &[cause]);
    }
    Ok(())
}
