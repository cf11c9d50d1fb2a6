//! Files in `f16`, which the CPU keeps in `f32` between their ops.

use popart::ndarray::{Axis, arr0};
use popart::prelude::*;
use popart::{Model, Patterns, Result, TensorData, onnx};

use super::message::{Message, graph, model, node, tensor};
use super::session;

fn half(value: f32) -> f16 {
    f16::from_f32(value)
}

/// A root-mean-square norm, written out. The square of 300 is beyond `f16`.
fn norm() -> Message {
    let nodes = ["p = Mul(x, x)", "q = Transpose(p)", "v = ReduceMean(q)", "r = Sqrt(v)", "y = Div(x, r)"];
    model(graph(&["x: f16[4]"], nodes.map(node), &["y"]))
}

graph! {
    fn wrapped(x: f16[4], body: &Model) -> f16[4] {
        body(x = x)[0]
    }
}

#[test]
fn a_norm_that_is_written_out_does_not_overflow() -> Result<()> {
    let (x, body) = (array![300f32, 1., -2., 40.], onnx::from_bytes(norm().as_ref())?);
    let expected = (&x / (x.dot(&x) / 4.).sqrt()).mapv(half);
    let mut builder = Builder::new();
    let input = builder.input("x", TensorInfo::new(DataType::F16, [4]));
    builder.output("y", body.call(&[("x", input)])[0]);
    let exported = session(&norm())?.model_proto(&[TensorInfo::new(DataType::F16, [4])])?;
    for model in [builder.finish()?, wrapped::model(&body), onnx::from_bytes(&exported)?, body] {
        for patterns in [Patterns::none(), Patterns::default()] {
            let mut options = SessionOptions::default();
            options.patterns = patterns;
            let mut session = InferenceSession::builder(&model, &Device::cpu()).options(options).build()?;
            assert_eq!(session.call::<Array1<f16>>(x.mapv(half))?, expected);
        }
    }
    Ok(())
}

#[test]
fn a_cast_that_the_file_asks_for_rounds() -> Result<()> {
    // 2049 lies between two halves.
    let run = |middle: &[Message]| {
        let nodes = [&[node("sum = Add(x, one)")], middle, &[node("y = Sub(z, x)")]].concat();
        let file = model(graph(&["x: f16[]"], nodes, &["y"]).holding(tensor("one", arr0(half(1.)))));
        session(&file)?.call::<f16>(half(2048.)).map(f16::to_f32)
    };
    assert_eq!(run(&[node("z = Identity(sum)")])?, 1.);
    assert_eq!(run(&[node("z = Cast(sum)").with("to", 10)])?, 1.);
    assert_eq!(run(&[node("wide = Cast(sum)").with("to", 1), node("z = CastLike(wide, x)")])?, 0.);
    Ok(())
}

#[test]
fn bf16_is_kept_in_f32_too() -> Result<()> {
    // 257 lies between two of them.
    let main = graph(&["x: bf16[]"], ["sum = Add(x, one)", "y = Sub(sum, x)"].map(node), &["y"]);
    let file = model(main.holding(tensor("one", arr0(bf16::ONE))));
    assert_eq!(session(&file)?.call::<bf16>(bf16::from_f32(256.))?, bf16::ONE);
    Ok(())
}

#[test]
fn a_product_beyond_f16_is_a_whole_integer_and_an_infinite_half() -> Result<()> {
    let nodes = [node("p = Mul(x, x)"), node("whole = Cast(p)").with("to", 6), node("is_over = IsInf(p)")];
    let file = model(graph(&["x: f16[]"], nodes, &["whole", "is_over"]));
    assert_eq!(session(&file)?.call::<(i32, bool)>(half(300.))?, (90_000, true));
    Ok(())
}

#[test]
fn a_size_that_depends_on_halves_follows_the_values_that_run() -> Result<()> {
    let nodes = ["sum = Add(x, one)", "is_more = Greater(sum, x)", "y = Compress(x, is_more)"];
    let file = model(graph(&["x: f16[2]"], nodes.map(node), &["y"]).holding(tensor("one", arr0(half(1.)))));
    let x = array![2048., 1.].mapv(half);
    assert_eq!(session(&file)?.call::<Array1<f16>>(&x)?, x);
    Ok(())
}

#[test]
fn a_long_recurrence_keeps_its_state_in_f32() -> Result<()> {
    let rnn =
        node("all, y = RNN(x, w, w)").bytes(5, Message::default().bytes(1, "activations").bytes(9, "Relu").int(20, 8));
    let file = model(graph(&["x"], [rnn], &["y"]).holding(tensor("w", array![[[half(1.)]]])));
    assert_eq!(session(&file)?.call::<f16>(Array3::from_elem((3000, 1, 1), half(1.)))?, half(3000.));
    Ok(())
}

#[test]
fn a_tensor_between_two_ops_keeps_its_type_and_its_gradient() -> Result<()> {
    let nodes = ["twice = Mul(x, w)", "square = Mul(twice, twice)", "y = ReduceSum(square)"];
    let file = model(graph(&["x: f16[2]"], nodes.map(node), &["y"]).holding(tensor("w", array![half(2.), half(2.)])));
    let anchors = ["twice", "Gradient___twice"];
    let data_flow = anchors.iter().fold(DataFlow::new(1), |flow, name| flow.anchor(name, AnchorReturnType::Final));
    let builder = TrainingSession::builder(onnx::from_bytes(file.as_ref())?, Sgd::new(0.0), &Device::cpu());
    let results = builder.data_flow(data_flow).build()?.run(StepIo::new().input("x", &array![half(1.), half(3.)]))?;
    assert_eq!(results[anchors[0]].as_slice::<f16>()?, [2., 6.].map(half));
    assert_eq!(results[anchors[1]].as_slice::<f16>()?, [4., 12.].map(half));
    Ok(())
}

#[test]
fn a_tied_table_of_halves_is_read_only_as_it_is_packed() -> Result<()> {
    let floats = Array2::from_shape_fn((70, 33), |(row, column)| ((row * 7 + column * 3) % 5) as f32 - 2.);
    let nodes = [node("x = Gather(table, ids)"), node("t = Transpose(table)"), node("p = MatMul(x, t)")];
    let main = graph(&["ids: i64[2]"], [&nodes[..], &[node("y = Cast(p)").with("to", 1)]].concat(), &["y"]);
    for table in [TensorData::from(floats.mapv(half)), floats.mapv(bf16::from_f32).into()] {
        let mut session = session(&model(main.clone().holding(tensor("table", table.clone()))))?;
        assert_eq!(session.call::<Array2<f32>>(array![69i64, 3])?, floats.select(Axis(0), &[69, 3]).dot(&floats.t()));
        let program = session.program()?;
        assert_eq!(program.matches("%table").count(), program.matches("PackMatrix(%table").count(), "{program}");
        assert_eq!(session.read_weights()?["table"], table);
    }
    Ok(())
}
