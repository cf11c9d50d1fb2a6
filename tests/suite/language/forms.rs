//! What each form of the language computes.

use popart::ndarray::{Array0, Array1, Array2, Array3, ArrayD, arr0, array};
use popart::ops::zeros;
use popart::prelude::*;
use popart::{Builder, DataType, Model, TensorInfo, cond, grad, repeat, while_loop};

use super::{build, run};

#[test]
fn at_has_the_precedence_of_a_product() {
    graph! {
        fn mixed(a: f32[2, 2], b: f32[2, 2]) -> (f32[2, 2], f32[2, 2], f32[2, 2]) {
            (a + a @ b, a * b @ b, -a @ b * a)
        }
    }
    let (a, b) = (array![[1f32, 2.], [3., 4.]], array![[0f32, 1.], [2., 5.]]);
    assert_eq!(
        run::<(Array2<f32>, Array2<f32>, Array2<f32>)>(mixed::model(), (&a, &b)),
        (&a + a.dot(&b), (&a * &b).dot(&b), -a.dot(&b) * &a)
    );
}

#[test]
fn a_scalar_takes_the_type_of_the_tensor_beside_it() {
    graph! {
        fn scaled(x: f16[n], k: i8[n], factor: f64) -> (f16[], i8[n], f16[n]) {
            let half = 0.5;
            let y = 2.0 * x + factor;
            (y[0], 10 - k * n, half * maximum(y, 4) / n as f32)
        }
    }
    let halves = |values: [f32; 2]| Array1::from_iter(values.map(f16::from_f32));
    let found: (Array0<f16>, Array1<i8>, Array1<f16>) = run(scaled::model(1.0), (&halves([1., 3.5]), &array![1i8, 7]));
    assert_eq!(found, (arr0(f16::from_f32(3.)), array![8, -4], halves([1., 2.])));
}

#[test]
fn comparisons_and_casts_serve_tensors_and_host_values() {
    graph! {
        fn compare(x: f32[n], name: &str) -> (bool[n], i32[n], u8[n], bf16[n]) {
            let is_long = name.len() as u8 > 3 && name != "none";
            let inside = (1.0 <= x) & !(x >= 3);
            (inside, (x * 1.5) as i32, (x == 2.0) as u8 + is_long as u8, cast(x != x, bf16))
        }
    }
    let found: (Array1<bool>, Array1<i32>, Array1<u8>, Array1<bf16>) =
        run(compare::model("long"), &array![1f32, 2., 3.]);
    assert_eq!(found, (array![true, true, false], array![1, 3, 4], array![1, 2, 1], Array1::from_elem(3, bf16::ZERO)));
}

graph! {
    fn centre<T: Float>(x: T[..lead, d], shift: Option<T[d]>) -> (T[..lead, d], T[..lead, 2, d / 2]) {
        let y = x - mean(x as f64, axis = -1, keepdims = true) as T;
        let y = if let Some(shift) = shift { y + shift } else { y };
        (y, reshape(y, [..lead, 2, -1]))
    }
}

#[test]
fn a_function_is_generic_over_element_type_and_leading_dimensions() {
    let flat: (Array1<f64>, Array2<f64>) = run(centre::model(), &array![1., 3.]);
    assert_eq!(flat, (array![-1., 1.], array![[-1.], [1.]]));
    let shifted: (Array2<f32>, Array3<f32>) =
        run(centre::model(), (&array![[1f32, 3.], [0., 8.]], &array![10f32, 20.]));
    assert_eq!(shifted, (array![[9., 21.], [6., 24.]], array![[[9.], [21.]], [[6.], [24.]]]));
}

#[test]
fn tuples_and_lists_pass_between_functions() {
    graph! {
        fn swap((a, b): (f32[n], f32[m])) -> (f32[m], f32[n]) {
            (b, a)
        }

        fn total(parts: &[f32[n]]) -> f32[n] {
            parts.iter().fold(zeros([n]), |sum, part| sum + part)
        }

        fn both(pair: (f32[2], f32[1])) -> f32[3] {
            let swapped = swap(pair);
            concat([swapped.0, total(&[pair.0, swapped.1, pair.0 * 2])])
        }
    }
    assert_eq!(run::<Array1<f32>>(both::model(), (&array![1f32, 2.], &array![9f32])), array![9., 4., 8.]);
}

#[test]
fn host_control_flow_is_rusts() {
    graph! {
        fn unrolled(mut x: i32[], mut count: i32, skipped: &[i32]) -> i32[] {
            count += 1;
            for i in 0..count {
                match i {
                    small @ 0..=1 => x += small,
                    _ if skipped.contains(&i) => continue,
                    _ => x = x * 10 + i,
                }
            }
            if count > 9 {
                return -x;
            }
            x * 10 + count
        }
    }
    assert_eq!(run::<i32>(unrolled::model(4, &[3]), &arr0(7)), 8245);
    assert_eq!(run::<i32>(unrolled::model(9, &[2, 3, 4, 5, 6, 7, 8]), &arr0(7)), -89);
}

#[test]
fn a_model_keeps_copies_of_its_host_values() {
    #[derive(Clone)]
    struct Config {
        widths: Vec<usize>,
    }
    graph! {
        fn padded<const N: usize>(x: f32[config.widths[0]], config: &Config, f: impl Fn(Tensor) -> Tensor) -> f32[N, config.widths[0]] {
            broadcast_to(f(x), [N, config.widths[0]])
        }
    }
    let model = padded::model::<2>(&Config { widths: vec![1] }, |x| x + 1);
    assert_eq!(model.inputs()[0].to_string(), "f32[1]");
    let found = std::thread::spawn(move || run::<Array2<f32>>(model, &array![4f32])).join().unwrap();
    assert_eq!(found, array![[5.], [5.]]);
}

#[test]
fn grad_applies_to_its_own_result() {
    graph! {
        fn slopes(x: f64[], y: f64[]) -> (f64[], f64[], f64[]) {
            let (dx, dy) = grad(x * x * x * y, (x, y));
            (dx, dy, grad(dx, x))
        }
    }
    assert_eq!(run::<(f64, f64, f64)>(slopes::model(), (&arr0(2.), &arr0(5.))), (60., 8., 60.));
}

#[test]
fn loops_and_branches_run_on_the_device() {
    graph! {
        fn collatz(start: i64[]) -> (i64[], i64[]) {
            let (_, steps) = while_loop((start, zeros_like(start)), |(n, _)| n != 1, |(n, steps)| {
                (cond(n % 2 == 0, || n / 2, || 3 * n + 1), steps + 1)
            });
            (steps, repeat(10, start, |n: i64[]| n * 2))
        }
    }
    assert_eq!(run::<(i64, i64)>(collatz::model(), &arr0(27i64)), (111, 27 * 1024));
}

#[test]
fn a_model_is_called_like_a_function() -> popart::Result<()> {
    graph! {
        fn headed(x: f32[2], body: &Model) -> f32[2] {
            let outputs = body(shift = x * 10, x = x) as "body";
            outputs[0]
        }
    }
    let mut builder = Builder::new();
    let [x, shift] = ["x", "shift"].map(|name| builder.input(name, TensorInfo::new(DataType::F32, [2])));
    let w = builder.weight("w", array![2f32, 3.]);
    builder.output("y", x * w - shift);
    let mut session = InferenceSession::new(headed::model(&builder.finish()?), &Device::cpu())?;
    assert_eq!(session.call::<ArrayD<f32>>(&array![1f32, 2.])?, array![-8., -14.].into_dyn());
    assert!(session.read_weights()?.names().eq(["body.w"]));
    Ok(())
}

#[test]
fn marks_leave_values_as_they_are() -> popart::Result<()> {
    graph! {
        fn marked(x: f32[2]) -> f32[2] {
            #[recompute]
            let square = x * x;
            let y = #[ipu(0)] #[recompute] { square * x };
            grad(y, x)
        }
    }
    assert_eq!(run::<Array1<f32>>(marked::model(), &array![1f32, 2.]), array![3., 12.]);
    let printed = build(marked::model(), &[&[2]])?.to_string();
    assert_eq!((printed.matches("recompute").count(), printed.matches("ipu").count()), (2, 1), "{printed}");
    Ok(())
}

#[test]
fn references_to_tensors_are_operands() {
    graph! {
        fn combined(x: f32[2]) -> f32[2] {
            let terms = [x, x * 10.0];
            let mut total: Tensor = terms.iter().map(|t| select(t > 1.0, -t, 2.0 * t) + t * 3).sum();
            for scale in [0.5, 4.0] {
                total = (scale * total)[..];
            }
            total
        }
    }
    assert_eq!(run::<Array1<f32>>(combined::model(), &array![1f32, 2.]), array![50., 88.]);
}

#[test]
fn optional_inputs_can_be_left_out() {
    graph! {
        fn short(x: f32[1, 1, 2, 2]) -> (f32[1, 1, 2, 2], f32[1, 1, 1, 1], f32[1, 1, 2, 2]) {
            (attention(0.0 * x, x, x), conv2d(x, x), popart::ops::clip(x, 2.5))
        }
    }
    let (attended, convolved, clipped): (Array4<f32>, f32, Array4<f32>) =
        run(short::model(), &array![[[[1f32, 2.], [3., 4.]]]]);
    assert_eq!((attended, convolved, clipped), (array![[[[2., 3.], [2., 3.]]]], 30., array![[[[2.5, 2.5], [3., 4.]]]]));
}

#[test]
fn a_pattern_takes_the_parts_of_a_split() {
    graph! {
        fn parts(x: f32[n, 4]) -> (f32[n, 2], f32[n, 3], f32[n, 4]) {
            let [a, b] = ops::split(x, 2, axis = 1);
            let [c, _, d] = split(x, [1, 0, 3], axis = -1);
            let [whole] = split(x, vec![n]);
            let [whole] = whole.split(1);
            let [rows, columns] = x.shape().try_into().unwrap();
            let [mut one, _] = std::array::from_fn(|_| rows + columns);
            one -= 4;
            (b - a, c * d, whole * one)
        }

        fn too_few(x: f32[4]) -> Tensor {
            let [a, _] = split(x, 4);
            a
        }

        fn too_long(x: f32[4]) -> Tensor {
            split(x, [2, 3])[0]
        }
    }
    let results: (Array2<f32>, Array2<f32>, Array2<f32>) = run(parts::model(), &array![[2f32, 3., 5., 7.]]);
    assert_eq!(results, (array![[3., 4.]], array![[6., 10., 14.]], array![[2., 3., 5., 7.]]));
    let error = |model| super::build(model, &[&[4]]).unwrap_err().to_string();
    assert!(error(too_few::model()).contains("the pattern has 2 tensors, but there are 4"));
    assert!(error(too_long::model()).contains("the sizes [2, 3] don't add up to axis 0 of f32[4]"));
}

#[test]
fn a_number_fills_a_variable_and_a_mask_picks_what_to_assign() {
    graph! {
        fn gained(x: f32[3]) -> (f32[3], f32[]) {
            var gain: f32[] = 2.0;
            var half: f16[3] = 0.5;
            state count: i64[] = -1;
            buffer on: bool[] = true;
            let mut y = x * gain * (half as f32);
            y[y < 0.0] = 0.0;
            (y, count as f32 + on as f32)
        }
    }
    assert_eq!(run::<(Array1<f32>, f32)>(gained::model(), &array![-1f32, 2., -3.]), (array![0., 2., 0.], 0.));
}

#[test]
fn the_standard_macros_take_graph_code_and_show_a_tensors_type() {
    graph! {
        fn shown(x: f32[n, 3]) -> f32[n, 3] {
            use std::fmt::Write;
            assert_eq!((x @ x.transpose())[.., 0].shape(), [n]);
            assert!(sum(x, axis = 0).rank() == 1, "{:?} has {{other}} axes", x[..., None]);
            let mut text = format!("{:?}, {y:?}, {x:?}", x.sum(axis = 0) as f16, y = x[.., 1..] > 0.0);
            write!(text, ", {:#?}", Tensor::from(1.5)).unwrap();
            std::assert_eq!(text, "f16[3], bool[2, 2], f32[2, 3], f32[]");
            assert!(matches!(n, k @ 1..=2 if k > 0));
            assert!(x[.., 0].dim(0) < 2);
            x
        }
    }
    let error = super::build(shown::model(), &[&[2, 3]]).unwrap_err().to_string();
    assert!(error.contains("assertion failed: x[.., 0].dim(0) < 2"), "{error}");
}
