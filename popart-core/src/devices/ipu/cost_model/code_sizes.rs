//! What code will take, before anything is planned or mapped. Outlining decides by it.

use super::phases::{MESSAGE_CODE_BYTES, SUPERSTEP_CODE_BYTES};
use crate::ir::{Graph, Kind, Node};
use crate::passes::CodeSizes;
use crate::primitives::Primitive;
use crate::types::TensorInfo;

/// A pointer or a length in a vertex's state.
const FIELD_BYTES: usize = 4;

/// The estimates for a chip with this many compute tiles.
pub struct Estimates(pub usize);

impl Estimates {
    /// How many tiles a tensor is spread over.
    fn tiles(&self, info: &TensorInfo) -> usize {
        info.bytes().div_ceil(128).min(self.0)
    }

    /// A superstep with a vertex on some tiles.
    fn superstep(&self, tiles: usize) -> usize {
        self.0 * SUPERSTEP_CODE_BYTES + tiles * 5 * FIELD_BYTES
    }

    /// An exchange between two layouts. In a square grid, a tile's block meets those of about half a row of others.
    fn exchange(&self, info: &TensorInfo) -> usize {
        self.tiles(info) * self.tiles(info).isqrt() / 2 * MESSAGE_CODE_BYTES
    }
}

impl CodeSizes for Estimates {
    fn primitive(&self, graph: &Graph, node: &Node, is_fused: bool) -> usize {
        use Primitive::*;
        let Kind::Primitive(primitive) = &node.kind else { return 0 };
        let (result, operands) = (graph.info(node.outputs[0]), node.inputs.iter().map(|&input| graph.info(input)));
        let tiles = operands.clone().chain([result]).map(|info| self.tiles(info)).max().unwrap_or(0);
        match primitive {
            Map(_) => {
                let is_literal = |&input| graph.producer(input).is_some_and(|it| matches!(it.kind, Kind::Constant(_)));
                let fetched =
                    node.inputs.iter().filter(|it| !is_literal(it) && graph.info(**it).elements() < result.elements());
                let own = if is_fused { tiles * FIELD_BYTES } else { self.superstep(tiles) };
                own + fetched.count() * tiles * MESSAGE_CODE_BYTES
            }
            // A view is no more than the copy of its result would be.
            Broadcast(_) | Slice(_) | Transpose(_) => self.copy(result, false),
            // Operands are rearranged and multiplied, and partial sums are added.
            MatMul | Conv { .. } | ConvTranspose { .. } | ConvWeights { .. } => {
                3 * self.superstep(tiles) + operands.chain([result]).map(|info| self.exchange(info)).sum::<usize>()
            }
            Reduce { .. } | ArgReduce { .. } | Softmax { .. } | Normalize { .. } => {
                2 * (self.superstep(tiles) + tiles * MESSAGE_CODE_BYTES)
            }
            _ => self.superstep(tiles) + tiles * MESSAGE_CODE_BYTES,
        }
    }

    fn copy(&self, info: &TensorInfo, rearranges: bool) -> usize {
        self.0 * SUPERSTEP_CODE_BYTES + if rearranges { self.exchange(info) / 2 } else { 0 }
    }
}
