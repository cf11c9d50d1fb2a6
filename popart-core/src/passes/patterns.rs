//! Choosing which rewrites run.

use std::collections::BTreeMap;

use super::rewriting::Pattern;
use crate::ir::Graph;
use crate::types::{Result, ensure, near_miss};

macro_rules! built_in {
    ($($(#[$doc:meta])* $variant:ident = $name:literal,)*) => {
        /// A built-in rewrite.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
        pub enum BuiltIn { $($(#[$doc])* $variant,)* }

        const BUILT_IN: &[&str] = &[$($name,)*];
    };
}

built_in! {
    /// Constant folding.
    FoldConstants = "fold_constants",
    /// Common subexpression elimination (CSE).
    CommonSubexpressions = "common_subexpressions",
    /// A view of a view becomes one view.
    MergeViews = "merge_views",
    /// A map reads what was broadcast for it.
    ImplicitBroadcasts = "implicit_broadcasts",
    /// What gives its operand back is dropped.
    Identities = "identities",
    /// A branch on a constant becomes the side that is taken.
    ConstantBranches = "constant_branches",
    /// Transposes, slices and broadcasts become strides. This and those after it are part of fusion.
    StridedViews = "strided_views",
    /// A transpose is put off until it cancels or a kernel absorbs it.
    SinkTransposes = "sink_transposes",
    /// Attention is one flash attention kernel.
    Attention = "attention",
    /// All the steps of a recurrent layer are one kernel.
    Recurrence = "recurrence",
    /// Layer norm and RMS norm are found where they are spelt out.
    Norms = "norms",
    /// So is softmax.
    Softmax = "softmax",
    /// So is GELU.
    Gelu = "gelu",
    /// A leaky ReLU is a maximum.
    LeakyRelu = "leaky_relu",
    /// Squares and cubes become products.
    Powers = "powers",
    /// The gradients of the slices of a joined product are concatenated, not padded and summed.
    JoinedProducts = "joined_products",
    /// A batch norm is folded into the convolution before it.
    FoldedBatchNorm = "folded_batch_norm",
    /// A GEMM reads halves where the graph first casts them to `f32`.
    HalfWeights = "half_weights",
    /// A `bf16` product rounds its `f32` operands itself, and isn't rounded on its way back to `f32`.
    MixedPrecision = "mixed_precision",
    /// Quantised tensors stay so through max pooling and concatenation, and aren't dequantised only to be quantised again.
    KeepQuantized = "keep_quantized",
    /// Products and look-ups read quantised weights at their own width.
    QuantizedWeights = "quantized_weights",
    /// The CPU multiplies and convolves bytes as integers, and requantises the sums in the same kernel.
    IntegerProducts = "integer_products",
    /// A multiply-add of `f32`s that is rounded once, by way of `f64`, is one instruction.
    MulAdd = "mul_add",
    /// What depends only on weights is computed once.
    PrecomputeWeights = "precompute_weights",
    /// Maps share a task with each other, and with their reduction.
    FuseElementwise = "fuse_elementwise",
    /// Maps share a task with the GEMM, convolution, norm or softmax before them.
    FuseEpilogues = "fuse_epilogues",
    /// A pooling becomes a reduction or one for each axis, and a transposed convolution a plain one, where that is quicker.
    SimplerWindows = "simpler_windows",
    /// The CPU convolves and pools NCHW images as they lie, if they have few channels or nothing else needs NHWC.
    Planar = "planar",
    /// The CPU convolves and pools in NHWC.
    ChannelsLast = "channels_last",
    /// The CPU convolves by Winograd's algorithm where that is quicker.
    Winograd = "winograd",
    /// The CPU packs the weights of GEMMs once.
    PackWeights = "pack_weights",
}

/// Which of the built-in rewrites are on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Switches(u64);

impl Switches {
    /// Every one.
    pub const ALL: Self = Self(u64::MAX);

    /// Whether a rewrite is on.
    pub fn has(self, rewrite: BuiltIn) -> bool {
        self.0 >> rewrite as u32 & 1 == 1
    }

    /// Whether any part of fusion is.
    pub fn has_fusion(self) -> bool {
        self.0 >> BuiltIn::StridedViews as u32 != 0
    }
}

/// Which rewrites run. The default is the built-in and the registered ones.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Patterns {
    others: bool,
    chosen: BTreeMap<String, bool>,
}

impl Patterns {
    /// No patterns.
    pub fn none() -> Self {
        Self { others: false, chosen: BTreeMap::new() }
    }

    /// These patterns, with the one of this name switched on or off. The name is checked when a session is built.
    pub fn with(mut self, name: &str, is_on: bool) -> Self {
        self.chosen.insert(name.into(), is_on);
        self
    }

    /// The name of every pattern, built in or registered.
    pub fn names() -> Vec<&'static str> {
        let registered = Pattern::all().into_iter().map(|pattern| pattern.name);
        BUILT_IN.iter().copied().chain(registered.filter(|name| !BUILT_IN.contains(name))).collect()
    }

    /// Whether the pattern of this name runs.
    pub fn is_on(&self, name: &str) -> bool {
        self.runs(name, BUILT_IN.contains(&name) || Pattern::all().iter().any(|it| it.name == name && it.is_default))
    }

    fn runs(&self, name: &str, is_default: bool) -> bool {
        self.chosen.get(name).copied().unwrap_or(self.others && is_default)
    }

    pub(crate) fn switches(&self) -> Switches {
        Switches(BUILT_IN.iter().rev().fold(0, |bits, name| bits << 1 | u64::from(self.runs(name, true))))
    }

    /// Applies the registered patterns that are on, in the order of their names.
    pub(crate) fn apply_registered(&self, graph: Graph) -> Result<Graph> {
        let mut chosen = Pattern::all().into_iter().filter(|pattern| self.runs(pattern.name, pattern.is_default));
        chosen.try_fold(graph, |graph, pattern| pattern.apply(&graph))
    }

    pub(crate) fn check(&self) -> Result<()> {
        // A user's pattern may have a built-in one's name. The two then share a switch.
        for pair in Pattern::all().windows(2) {
            ensure!(pair[0].name != pair[1].name, "pattern '{}' is registered twice", pair[0].name);
        }
        let names = Self::names();
        for name in self.chosen.keys() {
            ensure!(names.contains(&name.as_str()), "unknown pattern '{name}'{}", near_miss(name, &names));
        }
        Ok(())
    }
}

impl Default for Patterns {
    fn default() -> Self {
        Self { others: true, chosen: BTreeMap::new() }
    }
}
