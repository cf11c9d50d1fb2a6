//! Finding normalisation, softmax and GELU where they are spelt out in maps and reductions, as exported graphs do.

use std::f64::consts::FRAC_1_SQRT_2;

use popart_kernels::Layout;

use super::flow::{Flow, Op, View};
use crate::primitives::{Epsilon, Function, Primitive, Reduction};
use crate::types::{DataType, TensorInfo};

impl Flow<'_> {
    /// A quicker way to a map of operands that have the result's shape, if there is one.
    pub fn recognise(&mut self, function: Function, operands: &[View], info: &TensorInfo) -> Option<View> {
        let ([a, b], true) = (operands, info.data_type().is_float() && info.elements() > 0) else { return None };
        if function == Function::Mul
            && info.data_type() == DataType::F32
            && let Some(x) = self.before_gelu(operands)
        {
            let x = View { node: x.node, layout: x.layout.reshaped(info.shape())? };
            return Some(self.map(Function::Gelu, &[x]));
        }
        let rows = Rows { flow: self, length: *info.shape().last().unwrap_or(&1) };
        let (primitive, x) = match function {
            Function::Add => return self.joined(a, b),
            Function::Pow => return self.power(a, self.number(b)?),
            Function::Div => rows.normalized(a, &rows.statistic(b)?).or_else(|| rows.softmax(a, b, info.rank()))?,
            Function::Mul => [(a, b), (b, a)].into_iter().find_map(|(x, factor)| rows.normalized_by(x, factor))?,
            _ => return None,
        };
        let x = View { layout: Layout::contiguous(info.shape()), ..self.whole(&x) };
        (info.rank() > 0).then(|| self.add(Op::Primitive(primitive), [x], info.clone()))
    }

    /// `x`, if the product of `factors` is `x * (1 + erf(x / √2)) / 2`, wherever the halving is done.
    fn before_gelu(&self, factors: &[View]) -> Option<&View> {
        let (factors, outer) = match self.and_number(factors) {
            Some((product, outer)) => (self.operands_of(Function::Mul, self.unshared(product)?)?, outer),
            None => (factors, 1.0),
        };
        [0, 1].into_iter().find_map(|side| {
            let (sum, inner) = self.multiple_of(self.unshared(&factors[side])?).unwrap_or((&factors[side], 1.0));
            let (term, offset) = self.and_number(self.operands_of(Function::Add, self.unshared(sum)?)?)?;
            let (erf, slope) = self.multiple_of(self.unshared(term)?).unwrap_or((term, 1.0));
            let (x, spread) = self.multiple_of(&self.operands_of(Function::Erf, self.unshared(erf)?)?[0])?;
            let is_x = |view: &View| view.merged() == x.merged();
            let other = &factors[1 - side];
            let (_, own) = if is_x(other) { (other, 1.0) } else { self.multiple_of(other).filter(|(x, _)| is_x(x))? };
            let is_half = slope == offset && outer * inner * offset * own == 0.5;
            (is_half && (spread - FRAC_1_SQRT_2).abs() <= f32::EPSILON.into()).then_some(x)
        })
    }

    /// The view, unless the run has another use for its node.
    fn unshared<'v>(&self, view: &'v View) -> Option<&'v View> {
        (self[view.node].other_uses == 0).then_some(view)
    }

    /// A square or a cube as the products that `Pow` makes of it, which for halves are rounded only once.
    fn power(&mut self, x: &View, exponent: f64) -> Option<View> {
        let is_cube = exponent == 3.0 && self.data_type(x).size() > 2;
        let square = (is_cube || exponent == 2.0).then(|| self.map(Function::Mul, &[x.clone(), x.clone()]))?;
        Some(if is_cube { self.map(Function::Mul, &[square, x.clone()]) } else { square })
    }
}

/// A flow's values, seen as rows of some length.
struct Rows<'a> {
    flow: &'a Flow<'a>,
    length: usize,
}

impl Rows<'_> {
    /// What has an element for each row, if `view` repeats those along the rows.
    fn statistic(&self, view: &View) -> Option<View> {
        let rows = self.flow[view.node].info.elements();
        let repeated = Layout::contiguous(&[rows, 1]).broadcast(&[rows, self.length]).merged();
        (view.layout.merged() == repeated).then(|| View { node: view.node, layout: Layout::contiguous(&[rows]) })
    }

    /// What a statistic reduces the rows of.
    fn reduced(&self, wanted: Reduction, statistic: &View) -> Option<&View> {
        let node = self.flow.producer(statistic)?;
        let Op::Primitive(Primitive::Reduce { reduction, axes }) = &node.op else { return None };
        let shape = node.operands[0].layout.shape();
        let is_by_rows = shape.last() == Some(&self.length) && axes[..] == [shape.len() - 1];
        (*reduction == wanted && is_by_rows).then(|| &node.operands[0])
    }

    /// What a statistic is the mean of.
    fn averaged(&self, statistic: &View) -> Option<&View> {
        let (sum, factor) = self.flow.multiple_of(statistic)?;
        self.reduced(Reduction::Sum, sum).filter(|_| (factor * self.length as f64 - 1.0).abs() <= f32::EPSILON.into())
    }

    /// `x`, if `view` is `x` less a statistic of which `source` says that it is one of `x`.
    fn less_own<'v>(&'v self, view: &View, source: impl Fn(&View) -> Option<&'v View>) -> Option<View> {
        let [x, statistic] = self.flow.operands_of(Function::Sub, view)? else { return None };
        (source(&self.statistic(statistic)?)?.merged() == x.merged()).then(|| x.clone())
    }

    /// Matches `x / sqrt(mean(x * x) + epsilon)`, where `x` may be something less its mean.
    fn normalized(&self, x: &View, root: &View) -> Option<(Primitive, View)> {
        let flow = self.flow;
        let (variance, epsilon) =
            flow.and_number(flow.operands_of(Function::Add, &flow.operands_of(Function::Sqrt, root)?[0])?)?;
        let factors = flow.operands_of(Function::Mul, self.averaged(variance)?)?;
        let uncentred = self.less_own(x, |mean| self.averaged(mean));
        let primitive = Primitive::Normalize { epsilon: Epsilon::new(epsilon), centre: uncentred.is_some() };
        let is_match = flow[root.node].other_uses == 0 && factors.iter().all(|factor| factor.merged() == x.merged());
        is_match.then(|| (primitive, uncentred.unwrap_or_else(|| x.clone())))
    }

    /// As [`Self::normalized`], with a product by the root's reciprocal.
    fn normalized_by(&self, x: &View, factor: &View) -> Option<(Primitive, View)> {
        let [one, root] = self.flow.operands_of(Function::Div, &self.statistic(factor)?)? else { return None };
        self.normalized(x, root)
            .filter(|_| self.flow.number(one) == Some(1.0) && self.flow[factor.node].other_uses == 0)
    }

    /// Matches `e / sum(e)`, where `e` is `exp(x - max(x))`.
    fn softmax(&self, powers: &View, sum: &View, rank: usize) -> Option<(Primitive, View)> {
        let shifted = &self.flow.operands_of(Function::Exp, powers)?[0];
        let x = self.less_own(shifted, |largest| self.reduced(Reduction::Max, largest))?;
        let is_own_sum = self.reduced(Reduction::Sum, &self.statistic(sum)?)?.merged() == powers.merged();
        let primitive = Primitive::Softmax { axis: rank.checked_sub(1)?, log: false };
        (is_own_sum && self.flow[powers.node].other_uses == 1).then_some((primitive, x))
    }
}
