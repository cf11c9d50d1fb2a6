//! Laying a file's trees out for [`TraverseTrees`].
//!
//! Every kind of test becomes one: whether a feature lies in a closed interval. NaN lies in none, so of a threshold's two sides,
//! the interval is the one that missing values don't take.

use std::sync::OnceLock;

use super::scores::as_rows;
use super::traversal::TraverseTrees;
use crate::onnx::operators::prelude::*;
use crate::onnx::toposort;

choices!(
    Mode: AtMost = "BRANCH_LEQ", Below = "BRANCH_LT", AtLeast = "BRANCH_GTE", Above = "BRANCH_GT", Equal = "BRANCH_EQ",
    Unequal = "BRANCH_NEQ", Member = "BRANCH_MEMBER", Leaf = "LEAF",
);
choices!(Aggregate: Average = "AVERAGE", Sum = "SUM", Min = "MIN", Max = "MAX");

/// A node as a file has it.
pub struct FileNode<'a> {
    pub mode: Mode,
    pub feature: i64,
    /// Its threshold, or the members of its set.
    pub values: &'a [f64],
    /// The positions of the nodes for true and for false.
    pub children: [usize; 2],
    pub is_nan_true: bool,
}

/// What a leaf adds to a target.
pub struct Vote {
    /// The leaf's position among the nodes.
    pub node: usize,
    pub target: i64,
    pub weight: f64,
}

/// A node as the kernel has it, but for a leaf's `next`.
#[derive(Clone, Copy)]
enum Record {
    Leaf(u32),
    Branch { interval: [f64; 2], feature: u32, next: u32 },
}

pub struct Forest {
    records: Vec<Record>,
    roots: TensorData,
    firsts: TensorData,
    /// In `f64`. They are negated if the least is wanted.
    weights: TensorData,
    /// The nodes and the weights, in `f32` and in `f64`.
    typed: [OnceLock<Result<[TensorData; 2]>>; 2],
    features: usize,
    targets: usize,
    depth: usize,
    aggregate: Aggregate,
}

impl Forest {
    /// Nodes may share children.
    pub fn new(
        nodes: &[FileNode<'_>],
        roots: &[usize],
        votes: Vec<Vote>,
        targets: usize,
        aggregate: Aggregate,
    ) -> Result<Self> {
        let children = |node: &FileNode<'_>| if node.mode == Mode::Leaf { Vec::new() } else { node.children.to_vec() };
        let children = Vec::from_iter(nodes.iter().map(children));
        ensure!(
            children.iter().flatten().chain(roots).all(|&it| it < nodes.len()),
            "it refers to a node that isn't there"
        );
        ensure!(!roots.is_empty() && targets > 0, "it has {} trees and {targets} targets", roots.len());
        let Ok(order) = toposort::sort(&children) else { bail!("a tree has a cycle") };
        let (mut layout, mut subtrees) = (Layout::default(), vec![(Record::Leaf(0), 0); nodes.len()]);
        for at in order {
            subtrees[at] = layout.subtree(&nodes[at], |child| subtrees[child])?;
        }
        let depth = roots.iter().fold(0, |deepest, &root| subtrees[root].1.max(deepest));
        let roots =
            Vec::from_iter(roots.iter().flat_map(|&root| [layout.place(&[subtrees[root].0]), subtrees[root].1]));
        ensure!(u32::try_from(layout.records.len()).is_ok(), "it has too many nodes");
        let leaf =
            |node: usize| if let (Record::Leaf(leaf), _) = subtrees.get(node)? { Some(*leaf as usize) } else { None };
        let (firsts, weights) = weight_table(votes, leaf, [layout.leaves as usize, targets], aggregate)?;
        let (Layout { records, features, .. }, roots) = (layout, TensorData::from_slice([roots.len() / 2, 2], &roots)?);
        Ok(Self {
            records,
            roots,
            firsts,
            weights,
            typed: Default::default(),
            features,
            targets,
            depth: depth as usize,
            aggregate,
        })
    }

    /// The combined weights for each row, in `f64` if the rows are, and otherwise in `f32`.
    pub fn scores(&self, x: Tensor) -> Result<Tensor> {
        let is_double = x.data_type() == DataType::F64;
        let x = as_rows(x, if is_double { DataType::F64 } else { DataType::F32 })?;
        ensure!(x.dim(1) >= self.features, "it reads {} features, but is given {}", self.features, x.info());
        let [nodes, weights] = self.typed[usize::from(is_double)].get_or_init(|| self.tables(is_double)).clone()?;
        let (takes_max, trees) = (matches!(self.aggregate, Aggregate::Min | Aggregate::Max), self.roots.shape()[0]);
        let op = TraverseTrees { targets: self.targets, depth: self.depth, takes_max };
        let y = op.apply((x, constant(nodes), constant(&self.roots), constant(&self.firsts), constant(weights)));
        Ok(match self.aggregate {
            Aggregate::Sum => y,
            Aggregate::Average => y / trees,
            // A target that no leaf has voted for is 0.
            extreme => select(equal(y, f64::NEG_INFINITY), 0, if extreme == Aggregate::Min { -y } else { y }),
        })
    }

    fn tables(&self, is_double: bool) -> Result<[TensorData; 2]> {
        let (shape, nan) = ([self.records.len(), 4], f64::NAN);
        let numbered = (0u32..).zip(&self.records);
        if is_double {
            let words = numbered.flat_map(|(at, record)| match *record {
                Record::Leaf(leaf) => [nan.to_bits(), leaf.into(), 0, at.into()],
                Record::Branch { interval: [low, high], feature, next } => {
                    [low.to_bits(), high.to_bits(), feature.into(), next.into()]
                }
            });
            return Ok([
                TensorData::from_slice(shape, &Vec::from_iter(words.map(f64::from_bits)))?,
                self.weights.clone(),
            ]);
        }
        // Rounded inwards, an interval holds the same `f32`s.
        let up = |bound: f64| if f64::from(bound as f32) < bound { (bound as f32).next_up() } else { bound as f32 };
        let words = numbered.flat_map(|(at, record)| match *record {
            Record::Leaf(leaf) => [(nan as f32).to_bits(), leaf, 0, at],
            Record::Branch { interval: [low, high], feature, next } => {
                [up(low).to_bits(), (-up(-high)).to_bits(), feature, next]
            }
        });
        let weights = self.weights.view::<f64>()?.mapv(|weight| weight as f32);
        Ok([TensorData::from_slice(shape, &Vec::from_iter(words.map(f32::from_bits)))?, weights.into()])
    }
}

/// The record of a node whose children have been placed, and its depth.
type Subtree = (Record, u32);

#[derive(Default)]
struct Layout {
    records: Vec<Record>,
    leaves: u32,
    features: usize,
}

impl Layout {
    fn place(&mut self, records: &[Record]) -> u32 {
        self.records.extend(records);
        (self.records.len() - records.len()) as u32
    }

    fn subtree(&mut self, node: &FileNode<'_>, child: impl Fn(usize) -> Subtree) -> Result<Subtree> {
        const END: f64 = f64::INFINITY;
        if node.mode == Mode::Leaf {
            self.leaves += 1;
            return Ok((Record::Leaf(self.leaves - 1), 0));
        }
        let Ok(feature) = u32::try_from(node.feature) else { bail!("a node reads the feature {}", node.feature) };
        self.features = self.features.max(feature as usize + 1);
        let mut branch = |interval, inside: Subtree, outside: Subtree| {
            (
                Record::Branch { interval, feature, next: self.place(&[outside.0, inside.0]) },
                inside.1.max(outside.1) + 1,
            )
        };
        let ([yes, no], value) = (node.children.map(child), node.values.first().copied().unwrap_or(f64::NAN));
        // Nothing lies beyond an infinity, and NaN makes an interval empty.
        let below = [-END, if value == -END { f64::NAN } else { value.next_down() }];
        let above = [if value == END { f64::NAN } else { value.next_up() }, END];
        let [holds, fails] = match node.mode {
            Mode::AtMost => [[-END, value], above],
            Mode::Below => [below, [value, END]],
            Mode::AtLeast => [[value, END], below],
            Mode::Above => [above, [-END, value]],
            Mode::Unequal => return Ok(branch([value; 2], no, yes)),
            _ => {
                let other = if node.is_nan_true { branch([-END, END], no, yes) } else { no };
                return Ok(node.values.iter().fold(other, |other, &member| branch([member; 2], yes, other)));
            }
        };
        let fails = if value.is_nan() { [-END, END] } else { fails };
        Ok(if node.is_nan_true { branch(fails, no, yes) } else { branch(holds, yes, no) })
    }
}

/// Each leaf's first target, and its weights from there on. The rows are as wide as the widest leaf needs: one weight for
/// boosted trees and pure leaves, and at most one for each target.
fn weight_table(
    mut votes: Vec<Vote>,
    leaf: impl Fn(usize) -> Option<usize>,
    [leaves, targets]: [usize; 2],
    aggregate: Aggregate,
) -> Result<(TensorData, TensorData)> {
    let (is_sum, sign) = (
        matches!(aggregate, Aggregate::Sum | Aggregate::Average),
        if aggregate == Aggregate::Min { -1.0 } else { 1.0 },
    );
    if let Some(vote) = votes.iter().find(|vote| !u32::try_from(vote.target).is_ok_and(|it| (it as usize) < targets)) {
        bail!("a leaf has a weight for target {}, but there are {targets}", vote.target);
    }
    votes.retain(|vote| vote.weight != 0.0 || !is_sum);
    // Old converters gave weights to branches too, where they count for nothing.
    let votes = || votes.iter().filter_map(|vote| Some((leaf(vote.node)?, vote.target as usize, vote.weight)));
    let mut firsts = vec![targets; leaves];
    votes().for_each(|(leaf, target, _)| firsts[leaf] = firsts[leaf].min(target));
    let width = votes().fold(1, |width, (leaf, target, _)| width.max(target + 1 - firsts[leaf]));
    firsts.iter_mut().for_each(|first| *first = (targets - width).min(*first));
    let neutral = if is_sum { 0.0 } else { f64::NEG_INFINITY };
    let mut table = TensorData::from_fn(TensorInfo::new(DataType::F64, [leaves, width]), |_| neutral)?;
    let weights = table.as_slice_mut::<f64>()?;
    for (leaf, target, weight) in votes() {
        let place = &mut weights[leaf * width + target - firsts[leaf]];
        *place = if is_sum { *place + weight } else { place.max(sign * weight) };
    }
    Ok((TensorData::from_fn(TensorInfo::new(DataType::U32, [leaves]), |leaf| firsts[leaf] as f64)?, table))
}
