//! A custom op with an attribute and a gradient, used in a graph on both devices.

use popart::prelude::*;

/// `x` where it is positive, and `alpha * x` elsewhere.
#[custom_op(domain = "com.example", version = 1, signature = (x: f32[..s]) -> f32[..s])]
pub struct Leaky {
    #[default(0.01)]
    alpha: f32,
}

impl Compute for Leaky {
    fn compute(&self, x: Operand, mut y: OperandMut) -> popart::Result<()> {
        y.view_mut::<f32>()?.zip_mut_with(&x.view::<f32>()?, |y, &x| *y = if x > 0.0 { x } else { self.alpha * x });
        Ok(())
    }
}

graph! {
    impl Grad for Leaky {
        fn grad(&self, x: f32[..s], _y: f32[..s], dy: f32[..s]) -> f32[..s] {
            select(x > 0.0, dy, dy * self.alpha)
        }
    }

    fn value_and_slope(x: f32[n]) -> (f32[n], f32[n]) {
        let y = leaky(x, alpha = 0.25);
        (y, grad(sum(y), x))
    }

    fn layer(x: f32[batch, 3]) -> f32[batch, 4] {
        leaky(nn::linear(x, 4))
    }
}

fn main() -> popart::Result<()> {
    for device in [Device::cpu(), Device::ipu_model()] {
        let mut session = InferenceSession::new(value_and_slope::model(), &device)?;
        let (y, slope): (Array1<f32>, Array1<f32>) = session.call(array![-2f32, 3.0])?;
        assert_eq!((&y, &slope), (&array![-0.5, 3.0], &array![0.25, 1.0]));
        popart::GradientCheck::new(layer::model()).device(&device).run(array![[1f32, -2.0, 0.5], [0.3, 0.7, -1.0]])?;
        println!("leaky([-2, 3]) = {y} with slope {slope}, and the gradient agrees with finite differences");
    }
    Ok(())
}
