//! Tree ensembles, in the two forms that files have. Hit rates are hints for speed.

use rustc_hash::{FxHashMap, FxHashSet};

use super::forest::{Aggregate, FileNode, Forest, Mode, Vote};
use super::lists::{Numbers, Texts};
use super::scores::{Classes, Transform};
use crate::onnx::operators::prelude::*;

operators! {
    TreeEnsembleRegressor 1 (x) [
        nodes_treeids: TensorData, nodes_nodeids: TensorData, nodes_featureids: TensorData, nodes_modes: Vec<Mode>,
        nodes_values: Numbers, nodes_values_as_tensor: Numbers, nodes_truenodeids: TensorData, nodes_falsenodeids: TensorData,
        nodes_missing_value_tracks_true: Numbers, nodes_hitrates: Numbers, nodes_hitrates_as_tensor: Numbers,
        target_treeids: TensorData, target_nodeids: TensorData, target_ids: TensorData, target_weights: Numbers,
        target_weights_as_tensor: Numbers, base_values: Numbers, base_values_as_tensor: Numbers, n_targets: usize,
        aggregate_function: Aggregate = Aggregate::Sum, post_transform: Transform = Transform::None,
    ] where model = {
        let nodes = Nodes::new(
            nodes_modes, [&nodes_featureids, &nodes_truenodeids, &nodes_falsenodeids], nodes_values_as_tensor.or(nodes_values),
            nodes_missing_value_tracks_true,
        )?;
        let weights = floats(target_weights_as_tensor.or(target_weights))?;
        let (ids, votes) = ([&nodes_treeids, &nodes_nodeids], [&target_treeids, &target_nodeids, &target_ids]);
        let forest = nodes.by_ids(ids, votes, &weights, n_targets, aggregate_function)?;
        (Ensemble::new(forest, base_values_as_tensor.or(base_values), n_targets)?, post_transform)
    } => model.1.of(converted(model.0.scores(x)?, DataType::F32));

    TreeEnsembleClassifier 1 (x) [
        nodes_treeids: TensorData, nodes_nodeids: TensorData, nodes_featureids: TensorData, nodes_modes: Vec<Mode>,
        nodes_values: Numbers, nodes_values_as_tensor: Numbers, nodes_truenodeids: TensorData, nodes_falsenodeids: TensorData,
        nodes_missing_value_tracks_true: Numbers, nodes_hitrates: Numbers, nodes_hitrates_as_tensor: Numbers,
        class_treeids: TensorData, class_nodeids: TensorData, class_ids: TensorData, class_weights: Numbers,
        class_weights_as_tensor: Numbers, base_values: Numbers, base_values_as_tensor: Numbers, classlabels_int64s: Numbers,
        classlabels_strings: Texts, post_transform: Transform = Transform::None,
    ] where model = {
        let nodes = Nodes::new(
            nodes_modes, [&nodes_featureids, &nodes_truenodeids, &nodes_falsenodeids], nodes_values_as_tensor.or(nodes_values),
            nodes_missing_value_tracks_true,
        )?;
        let (classes, base) = (Classes::new(classlabels_int64s, classlabels_strings)?, base_values_as_tensor.or(base_values));
        let weights = floats(class_weights_as_tensor.or(class_weights))?;
        // Two classes usually share one score. It is filed under the first, but is the second's.
        let is_shared = classes.count == 2 && class_ids.to_i64s()?.iter().all(|&id| id == 0);
        let is_probability = post_transform != Transform::Logistic && weights.iter().all(|&weight| weight >= 0.0);
        let columns = if is_shared { 1 } else { classes.count };
        let (ids, votes) = ([&nodes_treeids, &nodes_nodeids], [&class_treeids, &class_nodeids, &class_ids]);
        let forest = nodes.by_ids(ids, votes, &weights, columns, Aggregate::Sum)?;
        (Ensemble::new(forest, base, classes.count)?, classes, post_transform, is_probability)
    } => {
        let (ensemble, classes, transform, is_probability) = &*model;
        let scores = ensemble.scores(x)?;
        let (labels, scores) = match scores.dim(1) == classes.count {
            true => (classes.best(scores), transform.of(scores)),
            false => (classes.above(scores, if *is_probability { 0.5 } else { 0.0 }), transform.of_second(scores, *is_probability)),
        };
        (labels, converted(scores, DataType::F32))
    };

    TreeEnsemble 5 (x) [
        tree_roots: TensorData, nodes_featureids: TensorData, nodes_modes: TensorData, nodes_splits: TensorData,
        nodes_truenodeids: TensorData, nodes_falsenodeids: TensorData, nodes_trueleafs: TensorData, nodes_falseleafs: TensorData,
        nodes_missing_value_tracks_true: Numbers, nodes_hitrates: Numbers, membership_values: Numbers, leaf_targetids: TensorData,
        leaf_weights: TensorData, n_targets: usize, aggregate_function: i64 = 1, post_transform: i64 = 0,
    ] where model = {
        use {Aggregate::*, Mode::*};
        let mode = |code| numbered("nodes_modes", code, &[AtMost, Below, AtLeast, Above, Equal, Unequal, Member]);
        let modes = nodes_modes.to_i64s()?.into_iter().map(mode).collect::<Result<_>>()?;
        let lists = [&nodes_featureids, &nodes_truenodeids, &nodes_falsenodeids];
        let nodes = Nodes::new(modes, lists, Some(nodes_splits), nodes_missing_value_tracks_true)?;
        let leaves = Leaves { are_children: [&nodes_trueleafs, &nodes_falseleafs], targets: &leaf_targetids, weights: leaf_weights.to_f64s()? };
        let aggregate = numbered("aggregate_function", aggregate_function, &[Average, Sum, Min, Max])?;
        let transforms = [Transform::None, Transform::Softmax, Transform::Logistic, Transform::SoftmaxZero, Transform::Probit];
        let forest = nodes.by_positions(&tree_roots, &floats(membership_values)?, leaves, n_targets, aggregate)?;
        (forest, numbered("post_transform", post_transform, &transforms)?)
    } => converted(model.1.of(model.0.scores(x)?), x.data_type());
}

fn floats(numbers: Numbers) -> Result<Vec<f64>> {
    numbers.map_or(Ok(Vec::new()), |numbers| numbers.to_f64s())
}

fn numbered<T: Copy>(name: &str, code: i64, choices: &[T]) -> Result<T> {
    let Some(&choice) = usize::try_from(code).ok().and_then(|code| choices.get(code)) else {
        bail!("`{name}` has {code}, which isn't below {}", choices.len())
    };
    Ok(choice)
}

/// Lists of integers, each with one for each of so many `items`.
fn columns<const N: usize>(lists: [&TensorData; N], count: usize, items: &str) -> Result<[Vec<i64>; N]> {
    let mut columns = [const { Vec::new() }; N];
    for (column, list) in columns.iter_mut().zip(lists) {
        *column = list.to_i64s()?;
        ensure!(column.len() == count, "it has {count} {items}, but one of their lists has {}", column.len());
    }
    Ok(columns)
}

/// A forest, and what is added to its scores.
struct Ensemble {
    forest: Forest,
    base: Numbers,
}

impl Ensemble {
    fn new(forest: Forest, base: Numbers, targets: usize) -> Result<Self> {
        let base = base.filter(|base| base.info().elements() > 0);
        let count = base.as_ref().map_or(1, |base| base.info().elements());
        ensure!([1, targets].contains(&count), "it has {count} base values for {targets} scores");
        Ok(Self { forest, base })
    }

    fn scores(&self, x: Tensor) -> Result<Tensor> {
        let scores = self.forest.scores(x)?;
        // A score that two classes share takes the first one's base value.
        let fitting = |base: Tensor| sliced(base, 0, 0, base.dim(0).min(scores.dim(1)));
        let base = self.base.as_ref().map(|base| fitting(reshaped(constant(base), &[base.info().elements()])));
        Ok(plus(scores, base.map(|base| converted(base, scores.data_type()))))
    }
}

/// The lists that both forms have, each with an item for every node.
struct Nodes {
    modes: Vec<Mode>,
    features: Vec<i64>,
    values: Vec<f64>,
    children: [Vec<i64>; 2],
    /// It may be short.
    is_nan_true: Vec<i64>,
}

/// The leaves of the second form.
struct Leaves<'a> {
    /// For each node, whether its children are leaves.
    are_children: [&'a TensorData; 2],
    targets: &'a TensorData,
    weights: Vec<f64>,
}

impl Nodes {
    /// `lists` are the features, and the children for true and for false.
    fn new(modes: Vec<Mode>, lists: [&TensorData; 3], values: Numbers, is_nan_true: Numbers) -> Result<Self> {
        let ([features, yes, no], values) = (columns(lists, modes.len(), "nodes")?, floats(values)?);
        ensure!(values.len() == modes.len(), "it has {} nodes, but {} thresholds", modes.len(), values.len());
        let is_nan_true = is_nan_true.map_or(Ok(Vec::new()), |flags| flags.to_i64s())?;
        Ok(Self { modes, features, values, children: [yes, no], is_nan_true })
    }

    /// `position` finds a child, given its side and what the file says of it.
    fn node(&self, at: usize, position: impl Fn(usize, i64) -> Option<usize>) -> FileNode<'_> {
        FileNode {
            mode: self.modes[at],
            feature: self.features[at],
            values: &self.values[at..=at],
            children: [0, 1].map(|side| position(side, self.children[side][at]).unwrap_or(usize::MAX)),
            is_nan_true: self.is_nan_true.get(at).is_some_and(|&flag| flag != 0),
        }
    }

    /// The first form, in which leaves are nodes too, and each node has a tree's id and its own. A tree's first node is its root.
    ///
    /// For each weight, `votes` have those two ids and a target.
    fn by_ids(
        &self,
        ids: [&TensorData; 2],
        votes: [&TensorData; 3],
        weights: &[f64],
        targets: usize,
        aggregate: Aggregate,
    ) -> Result<Forest> {
        let ([trees, ids], count) = (columns(ids, self.modes.len(), "nodes")?, self.modes.len());
        let positions: FxHashMap<_, _> = (0..count).map(|at| ((trees[at], ids[at]), at)).collect();
        ensure!(positions.len() == count, "two nodes of a tree have the same id");
        let nodes =
            Vec::from_iter((0..count).map(|at| self.node(at, |_, id| positions.get(&(trees[at], id)).copied())));
        let mut seen = FxHashSet::default();
        let roots = Vec::from_iter((0..count).filter(|&at| seen.insert(trees[at])));
        let [trees, ids, voted] = columns(votes, weights.len(), "weights")?;
        let vote = |at: usize| match positions.get(&(trees[at], ids[at])) {
            Some(&node) => Ok(Vote { node, target: voted[at], weight: weights[at] }),
            None => bail!("it has a weight for node {} of tree {}, which isn't there", ids[at], trees[at]),
        };
        Forest::new(&nodes, &roots, (0..weights.len()).map(vote).collect::<Result<_>>()?, targets, aggregate)
    }

    /// The second form, in which nodes and leaves are known by their positions. NaN ends each set among the `members`.
    fn by_positions(
        &self,
        roots: &TensorData,
        members: &[f64],
        Leaves { are_children, targets: voted, weights }: Leaves<'_>,
        targets: usize,
        aggregate: Aggregate,
    ) -> Result<Forest> {
        let count = self.modes.len();
        let (is_leaf, [voted]) = (columns(are_children, count, "nodes")?, columns([voted], weights.len(), "leaves")?);
        let position = |is_leaf: bool, index: i64| match usize::try_from(index).ok()? {
            index if is_leaf => index.checked_add(count),
            index => (index < count).then_some(index),
        };
        let mut nodes =
            Vec::from_iter((0..count).map(|at| self.node(at, |side, index| position(is_leaf[side][at] != 0, index))));
        let mut sets = members.split(|member| member.is_nan());
        for node in nodes.iter_mut().filter(|node| node.mode == Mode::Member) {
            let Some(set) = sets.next() else { bail!("`membership_values` has too few sets") };
            node.values = set;
        }
        let leaf = |_| FileNode { mode: Mode::Leaf, feature: 0, values: &[], children: [0; 2], is_nan_true: false };
        nodes.extend(weights.iter().map(leaf));
        let votes = (count..).zip(voted).zip(weights).map(|((node, target), weight)| Vote { node, target, weight });
        let roots =
            Vec::from_iter(roots.to_i64s()?.into_iter().map(|root| position(false, root).unwrap_or(usize::MAX)));
        Forest::new(&nodes, &roots, votes.collect(), targets, aggregate)
    }
}
