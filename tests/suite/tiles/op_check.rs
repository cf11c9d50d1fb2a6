//! `OpCheck` passes sound ops, and says what is wrong with others.

use popart::prelude::*;
use popart::shape::{self, Accept, Dim, Ruling, Shape, Value, check, refuse};
use popart::{Infer, OpCheck, Result, with_type};

use super::Scale;
use crate::common::assert_fails;

/// Doubles, unless `fault` says otherwise.
#[custom_op(signature = <T: Float>(x: T[..s]) -> T[..s])]
struct Twice {
    #[default("")]
    fault: String,
}

impl Expand for Twice {
    fn expand(&self, x: Tensor) -> Tensor {
        x * 2.0
    }
}

impl Compute for Twice {
    fn compute(&self, x: Operand, mut y: OperandMut) -> Result<()> {
        with_type!(x.data_type(), T in [f16, f32] => {
            let x = x.as_slice::<T>()?;
            let end = if self.fault == "tail" { x.len() / 4 * 4 } else { x.len() };
            y.as_slice_mut::<T>()?[..end].iter_mut().zip(x).for_each(|(y, &x)| *y = x + x);
            Ok(())
        })
    }
}

impl Grow for Twice {
    fn grow(&self, graph: &mut TileGraph, x: View, y: View) -> Result<()> {
        let factor = if self.fault == "large" && x.elements() > 5000 { 2.01 } else { 2.0 };
        if self.fault != "idle" {
            graph.spread(Scale::vertex().x(x).out(y).factor(factor));
        }
        Ok(())
    }
}

impl Grad for Twice {
    fn grad(&self, _: Tensor, _: Tensor, dy: Tensor) -> Tensor {
        dy * if self.fault == "slope" { 3.0 } else { 2.0 }
    }
}

fn with(fault: &str) -> OpCheck {
    OpCheck::new(Twice::new().fault(fault))
}

#[test]
fn a_sound_op_passes() -> Result<()> {
    with("").run(array![[1f32, 2.], [3., 4.]])?;
    with("").types([DataType::F16, DataType::F32]).run_generated()?;
    with("slope").without_gradient().run_generated()?;
    with("large").tolerance(0.01).run_generated()
}

#[test]
fn each_difference_is_named_with_its_place() {
    let x = array![[1f32, 2., 3.], [4., 5., 0.1]];
    let text = assert_fails(
        with("tail").run(&x),
        &[
            "twice fails its check on (f32[2, 3]):",
            "- `Compute` on the CPU differs from `Expand` on the CPU: output 0 at [1, 1] is 0, and not 10 (2 of 6 elements differ)",
            "- `Compute` on the IPU model differs",
        ],
    );
    assert!(!text.contains("Grow") && !text.contains("ONNX") && !text.contains("gradient"), "{text}");
    assert_fails(
        with("slope").run(&x),
        &["its gradient on the CPU is wrong", "on the IPU model is wrong", "'input 0' at [0, 0]"],
    );
    assert_fails(with("idle").run(&x), &["`Grow` on the IPU model fails", "left unwritten"]);
    assert_fails(with("large").run_generated(), &["`Grow` on the CPU differs from `Expand` on the CPU"]);
    assert_fails(with("").types([DataType::F64]).run_generated(), &["`Compute` on the CPU fails", "but found f64"]);
    assert_fails(with("").types([DataType::I32]).run_generated(), &["none of its inputs can be i32"]);
    assert_fails(with("").run(array![1, 2]), &["twice", "i32[2]"]);
}

#[test]
fn a_result_that_depends_on_the_threads_is_found() {
    #[custom_op(signature = (x: f32[n]) -> f32[n])]
    struct Racy;
    impl Compute for Racy {
        fn compute(&self, _: Operand, mut y: OperandMut) -> Result<()> {
            let caller = std::thread::current().id();
            y.for_each_chunk(1, |_, y| {
                std::thread::sleep(std::time::Duration::from_millis(20));
                y[0] = if std::thread::current().id() == caller { 1f32 } else { 1.000001 };
            })
        }
    }
    assert_fails(OpCheck::new(Racy).run(Array1::<f32>::zeros(9)), &["`Compute` on 3 threads differs from itself on 1"]);
}

#[test]
fn an_attribute_that_a_file_loses_is_found() {
    #[custom_op(signature = (x: f64[]) -> f64[])]
    struct Precise {
        value: f64,
    }
    impl Compute for Precise {
        fn compute(&self, _: Operand, mut y: OperandMut) -> Result<()> {
            y.as_slice_mut()?[0] = self.value;
            Ok(())
        }
    }
    OpCheck::new(Precise { value: 0.5 }).run(1f64).unwrap();
    assert_fails(OpCheck::new(Precise { value: 0.1 }).run(1f64), &["the ONNX round trip differs", "and not 0.1"]);
}

/// Rows of a table of 40 columns, in groups. `mistake` chooses one for its rule.
#[custom_op(signature = (table: f32[n, 40], rows: i64[k], bias: Option<f32[40]>) -> _, rule = grouped_shape)]
struct Grouped {
    size: usize,
    #[default]
    mistake: usize,
}

const fn grouped_shape(table: Shape, rows: Shape, _: Option<Shape>, size: Value, mistake: Value) -> Ruling {
    check!(shape::expect_rank("table", table, 2));
    let groups = match (rows.dim(0).known(), size.dim().known(), mistake.int()) {
        (.., Some(1)) if size.count().is_some() => Dim::Unknown,
        (None, _, Some(2)) => refuse!("the rows aren't known"),
        (None, _, Some(3)) => Dim::Known(1),
        (Some(rows), Some(size), _) if rows % size != 0 => refuse!(rows, " rows make no groups of ", size),
        (Some(rows), Some(size), _) => Dim::Known(rows / size),
        _ => Dim::Unknown,
    };
    Accept(Shape::scalar(table.data_type()).push(groups).push(size.dim()).push(Dim::Known(40)))
}

impl Expand for Grouped {
    fn expand(&self, (table, rows, bias): (Tensor, Tensor, Option<Tensor>)) -> Tensor {
        reshape(embedding(table, rows), [rows.dim(0) / self.size, self.size, 40]) + bias.unwrap_or(0.0.into())
    }
}

#[test]
fn inputs_are_generated_to_suit_the_rule_and_the_rule_is_checked() -> Result<()> {
    OpCheck::new(Grouped::new(7)).run_generated()?;
    let inputs = (Array2::<f32>::ones((2, 40)), array![0i64, 1, 1, 0]);
    let wrong = |mistake| OpCheck::new(Grouped::new(2).mistake(mistake)).run((&inputs.0, &inputs.1));
    assert_fails(wrong(1), &["grouped", "its shape rule reads an integer as a list"]);
    assert_fails(
        wrong(2),
        &["its shape rule is wrong under `cargo check`: given (f32[2, 40], i64[_]): the rows aren't known"],
    );
    assert_fails(wrong(3), &["it says that output 0 is f32[1, 2, 40], but that is f32[2, 2, 40]"]);
    Ok(())
}

#[test]
fn infer_must_agree_with_the_signature() {
    #[custom_op(signature = (x: f32[n]) -> f32[n])]
    struct Longer;
    impl Infer for Longer {
        fn infer(&self, x: TensorInfo) -> Result<TensorInfo> {
            Ok(x.with_shape([x.elements() + 1]))
        }
    }
    impl Compute for Longer {
        fn compute(&self, _: Operand, _: OperandMut) -> Result<()> {
            Ok(())
        }
    }
    assert_fails(OpCheck::new(Longer).run(array![1f32]), &["it says that output 0 is f32[1], but that is f32[2]"]);
}

#[test]
fn built_in_ops_pass() -> Result<()> {
    OpCheck::new(ops::Softmax::new()).run_generated()?;
    OpCheck::new(ops::Matmul).run_generated()?;
    OpCheck::new(ops::Log).range(0.5..3.0).run_generated()?;
    OpCheck::new(ops::Concat::new()).run_generated()?;
    OpCheck::new(ops::LayerNorm::new()).run_generated()?;
    OpCheck::new(ops::Conv2d::new()).run_generated()
}

/// An outer product with an optional gain and bias, in which `fault` is planted.
#[custom_op(signature = (a: f32[m], b: f32[n], gain: Option<f32[]>, bias: Option<f32[]>) -> f32[m, n])]
struct Outer {
    fault: String,
}

impl Expand for Outer {
    fn expand(&self, (a, b, gain, bias): (Tensor, Tensor, Option<Tensor>, Option<Tensor>)) -> Tensor {
        expand_dims(a, 1) * b * gain.unwrap_or(1.0.into()) + bias.unwrap_or(0.0.into())
    }
}

impl Compute for Outer {
    fn compute(
        &self,
        (a, b, gain, bias): (Operand, Operand, Option<Operand>, Option<Operand>),
        mut y: OperandMut,
    ) -> Result<()> {
        let scalar = |it: Option<Operand>, default| it.map_or(default, |it| it.as_slice::<f32>().unwrap()[0]);
        let gain = scalar(gain.filter(|_| self.fault != "gain" || bias.is_some()), 1.0);
        let (a, b, bias) = (a.as_slice::<f32>()?, b.as_slice::<f32>()?, scalar(bias, 0.0));
        let width = if self.fault == "width" { a.len() } else { b.len() };
        for (index, y) in y.as_slice_mut::<f32>()?.iter_mut().enumerate() {
            let a = a[index / width % a.len()];
            *y = if self.fault == "zero" { a * a / a } else { a } * b[index % b.len()] * gain + bias;
        }
        Ok(())
    }
}

#[test]
fn generated_inputs_have_unequal_lengths_each_option_zeros_negatives_and_broadcasts() -> Result<()> {
    OpCheck::new(Outer { fault: String::new() }).run_generated()?;
    for fault in ["width", "gain", "zero"] {
        assert_fails(OpCheck::new(Outer { fault: fault.into() }).run_generated(), &["`Compute` on the CPU differs"]);
    }

    /// Its `Compute` doesn't broadcast, or else rounds down.
    #[custom_op(signature = (a: i32[..], b: i32[..]) -> _, rule = shape::broadcast(a, b))]
    struct Mean {
        zips: bool,
    }
    impl Expand for Mean {
        fn expand(&self, (a, b): (Tensor, Tensor)) -> Tensor {
            (a + b) / 2
        }
    }
    impl Compute for Mean {
        fn compute(&self, (a, b): (Operand, Operand), mut y: OperandMut) -> Result<()> {
            if self.zips {
                let pairs = a.as_slice::<i32>()?.iter().zip(b.as_slice::<i32>()?);
                y.as_slice_mut::<i32>()?.iter_mut().zip(pairs).for_each(|(y, (a, b))| *y = (a + b) / 2);
            } else {
                y.view_mut()?.assign(&((&a.view::<i32>()? + &b.view::<i32>()?) >> 1));
            }
            Ok(())
        }
    }
    OpCheck::new(Mean { zips: false }).range(0.0..100.0).run_generated()?;
    for zips in [false, true] {
        assert_fails(OpCheck::new(Mean { zips }).run_generated(), &["`Compute` on the CPU differs", "`range`"]);
    }
    Ok(())
}

#[test]
fn finite_differences_do_without_f64_where_compute_lacks_it() -> Result<()> {
    #[custom_op(signature = <T: Float>(x: T[..s]) -> T[..s])]
    struct Negated;
    impl Compute for Negated {
        fn compute(&self, x: Operand, mut y: OperandMut) -> Result<()> {
            y.view_mut::<f32>()?.assign(&-&x.view::<f32>()?);
            Ok(())
        }
    }
    impl Grad for Negated {
        fn grad(&self, _: Tensor, _: Tensor, dy: Tensor) -> Tensor {
            -dy
        }
    }
    popart::GradientCheck::from_fn(|x: Tensor| negated(x)).run(array![1f32, -2.])
}
