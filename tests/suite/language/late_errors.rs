//! Mistakes that can't be known from the source are errors of the graph, at the token that `cargo check` would blame.

use popart::ndarray::{Array1, Array2};
use popart::ops::zeros;
use popart::prelude::*;

use super::build;
use crate::common::assert_fails;

graph! {
    fn pair(a: f32[n, k], b: f32[k]) -> f32[n, k] {
        a + b
    }

    fn faulty(x: f32[2, n], case: &str) -> f32[2, 3] {
        var w: f32[4, 3] = init::zeros();
        let outcome = match case {
            "product" => x @ w,
            "sum" => x
                + w[.., 0],
            "scalar" => 0.5 * cast(x, if n > 0 { popart::DataType::I32 } else { f32 }),
            "comparison" => x < w[.., 0],
            "axis" => softmax(x, axis = n),
            "argument" => pair(x, w[.., 0]),
            "slice" => x[.., 5],
            "single" => x[0][n],
            "compared call" => log_softmax(x, axis = n) > 0.0,
            "indexed call" => sum(x, axis = n)[0],
            "annotation" => { let y: f32[2, 4] = x; y }
            "assignment" => { w = w[..n]; x }
            "part" => { w[.., 0] = x[0]; x }
            "unchecked" => { #[unchecked] let y = w @ w; -y }
            _ => x[.., ..n - 1],
        };
        -outcome
    }
}

#[test]
fn errors_name_the_op_the_values_and_the_token() {
    let cases = [
        ("product", "@ w", "matmul: inner dimensions differ: f32[2, 3] @ f32[4, 3]"),
        ("sum", "+ w[", "add: shapes do not broadcast: f32[2, 3] and f32[4]"),
        ("scalar", "* cast", "multiply: the scalar 0.5 doesn't fit i32"),
        ("comparison", "< w", "less: shapes do not broadcast: f32[2, 3] and f32[4]"),
        ("axis", "softmax(", "softmax: axis 3 is out of range for f32[2, 3], which has rank 2"),
        ("argument", "pair(x", "pair: `b` is f32[4], but must be f32[3]"),
        ("slice", "[.., 5]", "slice: index 5 is out of range for axis 1 of f32[2, 3]"),
        ("single", "[n],", "slice: index 3 is out of range for axis 0 of f32[3]"),
        ("compared call", "log_softmax(", "log_softmax: axis 3 is out of range for f32[2, 3], which has rank 2"),
        ("indexed call", "sum(x, a", "sum: axis 3 is out of range for f32[2, 3], which has rank 2"),
        ("annotation", "y: f32", "faulty: `y` is f32[2, 3], but must be f32[2, 4]"),
        ("assignment", "w = w", "assign: the value for `w` is f32[3, 3], but must be f32[4, 3]"),
        ("part", "[.., 0] =", "assign: the part is f32[4], and can't be given f32[3]"),
        ("unchecked", "@ w; -y", "matmul: inner dimensions differ: f32[4, 3] @ f32[4, 3]"),
        ("result", "-outcome", "faulty: the result is f32[2, 2], but must be f32[2, 3]"),
    ];
    let place = |token| {
        let mut lines = include_str!("late_errors.rs").lines().zip(1..);
        lines.find_map(|(text, line)| Some(format!("{}:{line}:{}", file!(), text.find(token)? + 1))).unwrap()
    };
    let found = |case| build(faulty::model(case), &[&[2, 3]]).unwrap_err().to_string();
    let rows = cases.map(|(case, token, message)| (found(case), format!("{}: {message}", place(token))));
    let wrong = Vec::from_iter(rows.iter().filter(|(found, expected)| found != expected));
    assert!(wrong.is_empty(), "{wrong:#?}");
}

#[test]
fn a_wrong_array_names_the_input_and_both_shapes() -> popart::Result<()> {
    let mut session = InferenceSession::new(pair::model(), &Device::cpu())?;
    let (a, b) = (Array2::<f32>::ones((2, 3)), Array1::<f32>::ones(3));
    assert_fails(session.call::<Array2<f32>>((&b, &b)), &["'a'", "f32[n, k]", "f32[3]"]);
    assert_fails(session.call::<Array2<f32>>((a.t(), &b)), &["`b`", "f32[3]", "f32[2]"]);
    assert_eq!(session.call::<Array2<f32>>((&a, &b))?, &a * 2.);
    Ok(())
}

#[test]
fn arguments_that_do_not_fit_are_errors() {
    graph! {
        fn negative(x: f32[n], length: i64) -> f32[..] {
            x + sum(zeros([length]))
        }

        #[unchecked]
        fn twice(x: f32[n]) -> f32[..] {
            reshape(x, [n], shape = [n])
        }
    }
    assert_fails(build(negative::model(-2), &[&[1]]), &["-2 is out of range", file!()]);
    assert_fails(build(twice::model(), &[&[1]]), &["`shape` is given twice", file!()]);
}

#[test]
fn a_list_of_numbers_is_told_how_to_get_a_shape() {
    graph! {
        fn double(x: f32[n]) -> f32[n] {
            2.0 * x
        }
    }
    let (mut session, values) = (InferenceSession::new(double::model(), &Device::cpu()).unwrap(), vec![1_f32, 2.]);
    assert_fails(session.call::<Array1<f32>>(&values), &["was given 2", "aview1(&values)", "from_shape_vec"]);
    assert_fails(session.call::<Array1<f32>>(&values[..1]), &["but is f32[]", "aview1(&values)"]);
    assert_eq!(session.call::<Array1<f32>>(popart::ndarray::aview1(&values)).unwrap(), array![2., 4.]);
}
