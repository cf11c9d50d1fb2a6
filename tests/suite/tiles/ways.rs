//! Which of an op's ways runs where.

use popart::prelude::*;
use popart::{Model, Result};

use super::{Scale, f32s};
use crate::common::devices;

/// Declares an op whose ways multiply by different numbers: `Expand` by 2, `Compute` by 3 and `Grow` by 5.
macro_rules! op {
    ($Op:ident: $($way:ident),*) => {
        #[custom_op(signature = (x: f32[..s]) -> f32[..s])]
        struct $Op;
        $(op!(@$way $Op);)*
    };
    (@Expand $Op:ident) => {
        impl Expand for $Op {
            fn expand(&self, x: Tensor) -> Tensor {
                x * 2.0
            }
        }
    };
    (@Compute $Op:ident) => {
        impl Compute for $Op {
            fn compute(&self, x: Operand, mut y: OperandMut) -> Result<()> {
                y.view_mut()?.assign(&(&x.view::<f32>()? * 3.0));
                Ok(())
            }
        }
    };
    (@Grow $Op:ident) => {
        impl Grow for $Op {
            fn grow(&self, graph: &mut TileGraph, x: View, y: View) -> Result<()> {
                graph.spread(Scale::vertex().x(x).out(y).factor(5.0));
                Ok(())
            }
        }
    };
    (@Grad $Op:ident) => {
        impl Grad for $Op {
            fn grad(&self, _: Tensor, _: Tensor, dy: Tensor) -> Tensor {
                dy * 7.0
            }
        }
    };
}

op!(All: Expand, Compute, Grow);
op!(NoGrow: Expand, Compute);
op!(NoCompute: Expand, Grow);
op!(NoExpand: Compute, Grow, Grad);
op!(OwnGrad: Expand, Compute, Grow, Grad);

#[custom_op(signature = (x) -> _)]
struct Wrapper;

impl Expand for Wrapper {
    fn expand(&self, x: Tensor) -> Tensor {
        all(x)
    }
}

graph! {
    fn each(x: f32[5]) -> f32[5] {
        stack([all(x[0]), no_grow(x[1]), no_compute(x[2]), no_expand(x[3]), own_grad(x[4])])
    }

    fn with_gradient(x: f32[5]) -> (f32[5], f32[5]) {
        let y = each(x);
        (y, grad(sum(y), x))
    }

    fn nested(x: f32[]) -> f32[4] {
        let looped = repeat(2, x, |x| all(x));
        stack([wrapper(x), looped, grad(looped, x), grad(grad(all(x) * x, x), x)])
    }

    fn two_chips(x: f32[]) -> f32[] {
        #[ipu(0)]
        let y = all(x);
        #[ipu(1)]
        {
            all(y)
        }
    }
}

fn on_both<O: popart::Outputs>(model: Model, x: impl popart::Inputs + Copy) -> Result<[O; 2]> {
    let [cpu, ipu] = devices().map(|device| InferenceSession::new(&model, &device)?.call(x));
    Ok([cpu?, ipu?])
}

#[test]
fn each_device_takes_its_first_way_and_the_gradient_is_grads_or_else_expands() -> Result<()> {
    let (x, slopes) = (Array1::<f32>::ones(5), array![2., 2., 2., 7., 7.]);
    let expected = [array![3f32, 3., 2., 3., 3.], array![5., 2., 5., 5., 5.]];
    assert_eq!(on_both::<Array1<f32>>(each::model(), &x)?, expected);
    assert_eq!(
        on_both::<(Array1<f32>, Array1<f32>)>(with_gradient::model(), &x)?,
        expected.map(|y| (y, slopes.clone()))
    );
    Ok(())
}

#[test]
fn the_order_holds_inside_expansions_loops_tile_code_and_pipelines() -> Result<()> {
    assert_eq!(
        on_both::<Array1<f32>>(nested::model(), &arr0(1f32))?,
        [array![3., 9., 4., 4.], array![5., 25., 4., 4.]]
    );

    let mut graph = TileGraph::new(1);
    let (x, y) = (graph.add_input("x", f32s([])), graph.add_output("y", f32s([])));
    let [result] = graph.call_ops([&x], |[x]| [all(x)]);
    graph.copy(&result, &y);
    assert_eq!(on_both::<f32>(graph.finish()?, &arr0(1f32))?, [3., 5.]);

    let mut options = SessionOptions::default();
    options.enable_pipelining = true;
    let device = Device::ipu(popart::IpuModel::default().with_ipus(2));
    let flow = DataFlow::new(2).anchor("output_0", AnchorReturnType::All);
    let mut session =
        InferenceSession::builder(two_chips::model(), &device).options(options).data_flow(flow).build()?;
    let outputs = session.run(StepIo::new().input("x", &array![1f32, 2.]))?;
    assert_eq!(outputs["output_0"].to_array::<f32, _>()?, array![25., 50.]);
    Ok(())
}

#[test]
fn an_export_is_the_expansion_where_there_is_one() -> Result<()> {
    for device in devices() {
        let file = InferenceSession::new(each::model(), &device)?.model_proto(&[f32s([5])])?;
        let mut loaded = InferenceSession::new(popart::onnx::from_bytes(&file)?, &Device::cpu())?;
        assert_eq!(loaded.call::<Array1<f32>>(Array1::<f32>::ones(5))?, array![2., 2., 2., 3., 2.]);
    }
    Ok(())
}

#[test]
fn an_op_that_can_expand_is_folded_in_the_devices_way() -> Result<()> {
    graph! {
        fn shifted(x: f32[]) -> f32[] {
            x + all(1f32)
        }
    }
    for (device, expected) in devices().into_iter().zip([13., 15.]) {
        let mut session = InferenceSession::new(shifted::model(), &device)?;
        assert_eq!(session.call::<f32>(10f32)?, expected);
        assert!(!session.program()?.to_string().contains("Custom"));
    }
    Ok(())
}
