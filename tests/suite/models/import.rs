//! Loading: custom ops, what is unsupported, external data, weights and limits.

use std::fs;

use popart::prelude::*;
use popart::{Model, Result, TensorData, onnx};

use super::message::{Message, chain, graph, hollow, model, node, tensor};
use super::session;
use crate::common::assert_fails;

#[custom_op(domain = "test.files", name = "Step", version = 2, signature = (x: T[..s]) -> T[..s])]
struct EarlyStep {
    #[default(1.0)]
    by: f32,
}

impl Expand for EarlyStep {
    fn expand(&self, x: Tensor) -> Tensor {
        x + self.by
    }
}

#[custom_op(domain = "test.files", name = "Step", version = 4, signature = (x: T[..s]) -> T[..s])]
struct LateStep {
    by: f32,
}

impl Expand for LateStep {
    fn expand(&self, x: Tensor) -> Tensor {
        x * self.by
    }
}

#[test]
fn a_custom_op_is_found_by_domain_name_and_version() -> Result<()> {
    let file = |node, opset| model(graph(&["x"], [node], &["y"])).importing("test.files", opset);
    let (step, run) = (node("y = test.files.Step(x)"), |file| session(&file)?.call::<f32>(10f32));
    assert_eq!(run(file(step.clone(), 2))?, 11.);
    assert_eq!(run(file(step.clone().with("by", 3.), 3))?, 13.);
    assert_eq!(run(file(step.clone().with("by", 3.), 9))?, 30.);
    assert_fails(run(file(step.clone(), 1)), &["no version for opset 1"]);
    assert_fails(run(file(step.clone(), 4)), &["attribute 'by' is missing"]);
    assert_fails(run(file(step.with("bye", 3.), 2)), &["unknown attribute 'bye'", "did you mean 'by'?"]);
    assert_fails(run(file(node("y = test.file.Step(x)"), 2)), &["did you mean 'test.files.Step'?"]);
    assert_fails(run(file(node("y = elsewhere.Leap(x)"), 2)), &["use the_crate as _"]);
    Ok(())
}

#[test]
fn one_error_lists_all_that_is_unsupported() {
    let branch = || graph(&[], [node("inner = Frobnicate(x)").bytes(3, "deep")], &["inner"]);
    let nodes = [
        node("a = StringSplit()").bytes(3, "first"),
        node("b = Relu(x)").with("slope", 1.).with("other", 1).bytes(3, "second"),
        node("c = Cast(x)").with("to", 8).bytes(3, "third"),
        node("d = If(x)").with("then_branch", branch()).with("else_branch", branch()),
        node("e = local.Wrapped(x)"),
        node("f = Softmax(x)").with("axis", "last"),
        node("g = Neg(table)"),
    ];
    let main = graph(&["x", "words: string[2]"], nodes, &["a", "b", "c", "d", "e", "f", "g"]);
    let main = main.holding(hollow("table", "complex64", &[0]));
    let file = model(main).defining("y = local.Wrapped(x)", [node("y = com.acme.Missing(x)").bytes(3, "wrapped")]);
    let text = assert_fails(session(&file), &[]);
    for [place, cause] in [
        ["node 'first'", "StringSplit"],
        ["node 'second'", "'slope'"],
        ["node 'second'", "'other'"],
        ["node 'third'", "string"],
        ["node 'deep'", "Frobnicate"],
        ["node 'wrapped'", "com.acme.Missing"],
        ["the node of 'f'", "attribute 'axis'"],
        ["input 'words'", "string"],
        ["initializer 'table'", "complex64"],
    ] {
        assert!(text.lines().any(|line| line.contains(place) && line.contains(cause)), "{place}, {cause}: {text}");
    }
}

fn scaled_by(weight: Message) -> Message {
    model(graph(&["x: f32[n]"], [node("y = Mul(x, w)")], &["y"]).holding(weight))
}

#[test]
#[cfg(unix)]
fn external_data_load_through_the_links_of_a_cache() -> Result<()> {
    let cache = tempfile::tempdir()?;
    let (blobs, snapshot) = (cache.path().join("blobs"), cache.path().join("snapshots/révision 1"));
    [&blobs, &snapshot.join("parts")].into_iter().try_for_each(fs::create_dir_all)?;
    // The offset isn't aligned.
    let file = scaled_by(hollow("w", "f32", &[2]).stored_at(&[("location", "./parts/w..data"), ("offset", "3")]));
    fs::write(blobs.join("1"), &file)?;
    fs::write(blobs.join("2"), [&[9; 3][..], &2f32.to_le_bytes(), &3f32.to_le_bytes(), &[9]].concat())?;
    std::os::unix::fs::symlink("../../blobs/1", snapshot.join("MODEL.ONNX"))?;
    std::os::unix::fs::symlink("../../../blobs/2", snapshot.join("parts/w..data"))?;
    let mut loaded = InferenceSession::new(onnx::load(snapshot.join("MODEL.ONNX"))?, &Device::cpu())?;
    assert_eq!(loaded.call::<Array1<f32>>(array![1f32, 10.])?, array![2., 30.]);
    assert_fails(session(&file), &["loaded from a file"]);
    Ok(())
}

#[test]
fn an_initializer_that_is_an_input_is_a_default() -> Result<()> {
    let main = graph(&["w: f32[2]", "x: f32[2]"], [node("y = Mul(x, w)")], &["y"]);
    let (mut session, x) = (session(&model(main.holding(tensor("w", array![2f32, 3.]))))?, array![1f32, 10.]);
    assert_eq!(session.call::<Array1<f32>>(&x)?, array![2., 30.]);
    assert_eq!(session.call::<Array1<f32>>((&x, &x))?, array![1., 100.]);
    assert!(session.read_weights()?.names().eq(["w"]));
    Ok(())
}

#[test]
fn shape_arithmetic_folds_away_and_inner_annotations_are_hints() -> Result<()> {
    let nodes = [node("shape = Shape(x)"), node("size = ReduceProd(shape)"), node("y = Reshape(x, size)")];
    let wrong = graph(&[], [], &["size: f32[9, 9]"]);
    // Field 13 has the annotations, in the form that outputs have in field 12.
    let main = graph(&["x: f32[rows, columns]"], nodes, &["y"]).bytes(13, &wrong.as_ref()[2..]);
    let mut session = InferenceSession::new(onnx::from_bytes(model(main).as_ref())?, &Device::ipu_model())?;
    for (rows, columns) in [(2, 3), (5, 1), (0, 4)] {
        assert_eq!(session.call::<Array1<f32>>(Array2::<f32>::ones((rows, columns)))?.len(), rows * columns);
    }
    session.call::<Array1<f32>>(Array2::<f32>::ones((2, 3)))?;
    assert!(!session.profile()?.to_json().contains("ReduceProd"));
    Ok(())
}

#[test]
fn weights_go_from_the_file_to_the_session_in_one_copy() -> Result<()> {
    const BYTES: usize = 16 << 20;
    /// What a large tensor reserves, to start on a huge page.
    const ALIGNMENT: usize = 2 << 20;
    let file = tempfile::NamedTempFile::new()?;
    let main = graph(&["i: i64[]"], [node("y = Gather(table, i)")], &["y"]);
    fs::write(&file, model(main.holding(tensor("table", Array1::<f32>::ones(BYTES / 4)))))?;
    let allocated = allocation_counter::measure(|| {
        let mut session = InferenceSession::new(onnx::load(&file).unwrap(), &Device::cpu()).unwrap();
        assert_eq!(session.call::<f32>(7i64).unwrap(), 1.);
        assert_eq!(session.fork().unwrap().read_weights().unwrap()["table"].bytes().len(), BYTES);
    });
    assert!(allocated.bytes_total < (BYTES + ALIGNMENT + BYTES / 64) as u64, "{allocated:?}");
    Ok(())
}

#[test]
fn a_loaded_model_is_called_and_trained_inside_a_graph() -> Result<()> {
    graph! {
        fn loss(x: f32[n], body: &Model) -> f32[] {
            var shift: f32[] = init::zeros();
            let outputs = body(x = x + shift) as "body";
            sum(outputs[0])
        }
    }
    let body = onnx::from_bytes(scaled_by(tensor("w", array![2f32, 3.])).as_ref())?;
    for (optimizer, w) in [(Sgd::new(0.5).configured(), [1.5, -2.]), (Sgd::new(0.5).freeze("body.*"), [2., 3.])] {
        let mut training = TrainingSession::new(loss::model(&body), optimizer, &Device::cpu())?;
        assert_eq!(training.step(array![1f32, 10.])?, 32.);
        let weights = training.read_weights()?;
        assert_eq!((weights["body.w"].as_slice::<f32>()?, weights["shift"].as_slice::<f32>()?), (&w[..], &[-2.5][..]));
    }
    Ok(())
}

fn on_a_small_stack<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    std::thread::scope(|scope| {
        std::thread::Builder::new()
            .stack_size(2 << 20)
            .spawn_scoped(scope, work)?
            .join()
            .map_err(|_| std::io::Error::other("it panicked"))
    })
    .unwrap()
}

#[test]
fn a_chain_of_a_hundred_thousand_nodes_fits_a_small_stack() -> Result<()> {
    let y: Array1<f32> = on_a_small_stack(|| session(&chain(100_000))?.call(Array1::<f32>::ones(8)))?;
    assert_eq!(y, Array1::from_elem(8, 100_001.));
    Ok(())
}

#[test]
fn subgraphs_nest_sixty_four_deep() -> Result<()> {
    let nested = |depth| {
        let innermost = graph(&[], [node("y = Neg(x)")], &["y"]);
        let choice = |inner| {
            let other = graph(&[], [node("y = Identity(x)")], &["y"]);
            node("y = If(c)").with("then_branch", inner).with("else_branch", other)
        };
        let branch = (1..depth).fold(innermost, |inner, _| graph(&[], [choice(inner)], &["y"]));
        let file = model(graph(&["c", "x"], [choice(branch)], &["y"]));
        on_a_small_stack(|| session(&file)?.call::<f32>((true, 3f32)))
    };
    assert_eq!(nested(64)?, -3.);
    assert_fails(nested(65), &["nested more than 64 deep"]);
    assert_fails(nested(2000), &["nested more than 64 deep"]);
    Ok(())
}

#[test]
fn the_rank_is_at_most_sixteen() -> Result<()> {
    let negated = |rank| {
        let main = graph(&[], [node("y = Neg(w)")], &["y"]).holding(tensor("w", ArrayD::<f32>::ones(vec![1; rank])));
        session(&model(main))?.call::<TensorData>(())
    };
    assert_eq!(negated(16)?.as_slice::<f32>()?, [-1.]);
    assert_fails(negated(17), &["initializer 'w'", "the limit is 16"]);
    let input = format!("x: f32[{}]", ["1"; 17].join(", "));
    assert_fails(session(&model(graph(&[&input], [], &["x"]))), &["input 'x'", "the limit is 16"]);
    Ok(())
}
