//! Finding layer norm, RMS norm and softmax where they are spelt out in maps and reductions, as exported graphs do.

use popart_kernels::Layout;

use crate::fusion::graph::{Candidate, FusionGraph, View};
use crate::primitives::{Function, Primitive, Real, Reduction};
use crate::program::Operation;
use crate::types::TensorInfo;

/// The last step of a layer norm or an RMS norm, as all of it.
pub fn norm(graph: &mut FusionGraph<'_>, (primitive, operands, info): Candidate<'_>) -> Option<View> {
    let rows = Rows::of(graph, info)?;
    let found = match (primitive, operands) {
        (Primitive::Map(Function::Div), [x, root]) => rows.normalized(x, &rows.statistic(root)?),
        (Primitive::Map(Function::Mul), [a, b]) => rows.normalized_by(a, b).or_else(|| rows.normalized_by(b, a)),
        _ => None,
    };
    found.map(|found| add(graph, found, info))
}

/// A product or quotient of the deviation from a mean, in a norm that no kernel takes, with the deviation computed again.
///
/// The first one is then read only by the variance's reduction, which computes it on the way, so it is never stored.
pub fn deviation(graph: &mut FusionGraph<'_>, (primitive, operands, info): Candidate<'_>) -> Option<View> {
    let &Primitive::Map(function @ (Function::Mul | Function::Div)) = primitive else { return None };
    let (side, parts) = [0, 1].into_iter().find_map(|side| {
        let (deviation, other) = (&operands[side], &operands[1 - side]);
        let parts @ [_, mean] = graph.operands_of(Function::Sub, deviation)? else { return None };
        let (sum, _) = graph.multiple_of(&graph.whole(mean))?;
        let is_mean = matches!(graph[sum.node].primitive(), Some(Primitive::Reduce { reduction: Reduction::Sum, .. }));
        let is_shared = graph[deviation.node].extra_uses > 0 && graph[deviation.node].info == *info;
        (is_mean && is_shared && other.node != deviation.node).then(|| (side, parts.to_vec()))
    })?;
    let mut operands = operands.to_vec();
    operands[side] = graph.map(Function::Sub, &parts);
    Some(graph.map(function, &operands))
}

/// The last step of a softmax, as all of it.
pub fn softmax(graph: &mut FusionGraph<'_>, (primitive, operands, info): Candidate<'_>) -> Option<View> {
    let (Primitive::Map(Function::Div), [powers, sum]) = (primitive, operands) else { return None };
    Rows::of(graph, info)?.softmax(powers, sum, info.rank()).map(|found| add(graph, found, info))
}

fn add(graph: &mut FusionGraph<'_>, (primitive, x): (Primitive, View), info: &TensorInfo) -> View {
    let x = View { layout: Layout::contiguous(info.shape()), ..graph.contiguous(&x) };
    graph.add(Operation::Primitive(primitive), [x], info.clone())
}

/// A graph's values, seen as rows of some length.
struct Rows<'a> {
    graph: &'a FusionGraph<'a>,
    length: usize,
}

impl<'a> Rows<'a> {
    fn of(graph: &'a FusionGraph<'a>, info: &TensorInfo) -> Option<Self> {
        let length = *info.shape().last().filter(|_| info.data_type().is_float() && info.elements() > 0)?;
        Some(Self { graph, length })
    }

    /// What has an element for each row, if `view` repeats those along the rows.
    fn statistic(&self, view: &View) -> Option<View> {
        let rows = self.graph[view.node].info.elements();
        let repeated = Layout::contiguous(&[rows, 1]).broadcast(&[rows, self.length]).merged();
        (view.layout.merged() == repeated).then(|| View { node: view.node, layout: Layout::contiguous(&[rows]) })
    }

    /// What a statistic reduces the rows of.
    fn reduced(&self, wanted: Reduction, statistic: &View) -> Option<&View> {
        let node = self.graph.producer(statistic)?;
        let Primitive::Reduce { reduction, axes } = node.primitive()? else { return None };
        let shape = node.operands[0].layout.shape();
        let is_by_rows = shape.last() == Some(&self.length) && axes[..] == [shape.len() - 1];
        (*reduction == wanted && is_by_rows).then(|| &node.operands[0])
    }

    /// What a statistic is the mean of.
    fn averaged(&self, statistic: &View) -> Option<&View> {
        let (sum, factor) = self.graph.multiple_of(statistic)?;
        self.reduced(Reduction::Sum, sum).filter(|_| (factor * self.length as f64 - 1.0).abs() <= f32::EPSILON.into())
    }

    /// `x`, if `view` is `x` less a statistic of which `source` says that it is one of `x`.
    fn less_own<'v>(&'v self, view: &View, source: impl Fn(&View) -> Option<&'v View>) -> Option<View> {
        let [x, statistic] = self.graph.operands_of(Function::Sub, view)? else { return None };
        (source(&self.statistic(statistic)?)?.merged() == x.merged()).then(|| x.clone())
    }

    /// Matches `x / sqrt(mean(x * x) + epsilon)`, where `x` may be something less its mean.
    fn normalized(&self, x: &View, root: &View) -> Option<(Primitive, View)> {
        let graph = self.graph;
        let (variance, epsilon) =
            graph.and_number(graph.operands_of(Function::Add, &graph.operands_of(Function::Sqrt, root)?[0])?)?;
        let factors = graph.operands_of(Function::Mul, self.averaged(variance)?)?;
        let uncentred = self.less_own(x, |mean| self.averaged(mean));
        let primitive = Primitive::Normalize { epsilon: Real::new(epsilon), centre: uncentred.is_some() };
        let is_match = graph[root.node].extra_uses == 0 && factors.iter().all(|factor| factor.merged() == x.merged());
        is_match.then(|| (primitive, uncentred.unwrap_or_else(|| x.clone())))
    }

    /// As [`Self::normalized`], with a product by the root's reciprocal.
    fn normalized_by(&self, x: &View, factor: &View) -> Option<(Primitive, View)> {
        let [one, root] = self.graph.operands_of(Function::Div, &self.statistic(factor)?)? else { return None };
        self.normalized(x, root)
            .filter(|_| self.graph.number(one) == Some(1.0) && self.graph[factor.node].extra_uses == 0)
    }

    /// Matches `e / sum(e)`, where `e` is `exp(x - max(x))`.
    fn softmax(&self, powers: &View, sum: &View, rank: usize) -> Option<(Primitive, View)> {
        let shifted = &self.graph.operands_of(Function::Exp, powers)?[0];
        let x = self.less_own(shifted, |largest| self.reduced(Reduction::Max, largest))?;
        let is_own_sum = self.reduced(Reduction::Sum, &self.statistic(sum)?)?.merged() == powers.merged();
        let primitive = Primitive::Softmax { axis: rank.checked_sub(1)?, log: false };
        (is_own_sum && self.graph[powers.node].extra_uses == 1).then_some((primitive, x))
    }
}
