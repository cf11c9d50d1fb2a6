//! How a file's tensors are used, as far as that tells a weight from a fixed table. It needs no shapes.

use std::sync::Arc;

use crate::ir::{AttributeValue, Attributes};
use crate::onnx::body::{Body, Slot};
use crate::onnx::data_types::Code;
use crate::onnx::operators::table::Role;
use crate::types::TensorInfo;

/// What an op does with its inputs.
#[derive(Clone, Copy, PartialEq)]
enum OpClass {
    /// Passes their elements on.
    View,
    /// Passes on those of its first input that indices name.
    Lookup,
    /// Reads only their shapes.
    Shape,
    /// Gives what has no gradient.
    Discrete,
    /// A matrix product.
    Product,
    /// Any other op that has weights.
    Layer,
    Add,
    Subtract,
    Multiply,
    Divide,
    Select,
    /// A sine or a cosine.
    Sinusoid,
    Softmax,
    /// Adds them to attention's scores.
    Mask,
    Rotary,
    Other,
}

impl OpClass {
    fn of((domain, op): (&str, &str), attributes: &Attributes) -> Self {
        if domain == "com.microsoft" {
            return Self::of_contrib(op);
        }
        let to = attributes.get("to").and_then(|to| Code::from_attribute(to).ok());
        match op {
            "Cast" if to.is_some_and(|to| !to.0.is_float()) => Self::Discrete,
            "Cast" | "CastLike" | "Concat" | "Dropout" | "Expand" | "Flatten" | "Identity" | "Neg" | "Pad"
            | "Reshape" | "Slice" | "Split" | "Squeeze" | "Tile" | "Transpose" | "Trilu" | "Unsqueeze" => Self::View,
            "Gather" | "GatherElements" | "GatherND" => Self::Lookup,
            "EyeLike" | "RandomNormalLike" | "RandomUniformLike" | "Shape" | "Size" => Self::Shape,
            "ArgMax" | "ArgMin" | "Ceil" | "Detach" | "Equal" | "Floor" | "Greater" | "GreaterOrEqual" | "IsInf"
            | "IsNaN" | "Less" | "LessOrEqual" | "NonMaxSuppression" | "NonZero" | "Round" | "Sign" => Self::Discrete,
            "Einsum" | "MatMul" => Self::Product,
            "Conv" | "ConvTranspose" | "DeformConv" | "GRU" | "Gemm" | "GroupedMatMul" | "LSTM" | "PRelu" | "RNN" => {
                Self::Layer
            }
            _ if op.ends_with("Normalization") => Self::Layer,
            "Add" | "Sum" => Self::Add,
            "Sub" => Self::Subtract,
            "Mul" => Self::Multiply,
            "Div" => Self::Divide,
            "Where" => Self::Select,
            "Cos" | "Sin" => Self::Sinusoid,
            "Softmax" => Self::Softmax,
            "RotaryEmbedding" => Self::Rotary,
            _ => Self::Other,
        }
    }

    /// Most of onnxruntime's ops are layers, or have taken in the bias of one.
    fn of_contrib(op: &str) -> Self {
        match op {
            "GatherBlockQuantized" => Self::Lookup,
            "FusedMatMul" => Self::Product,
            "RotaryEmbedding" => Self::Rotary,
            "DequantizeLinear" | "Gelu" | "QuantizeLinear" | "QuickGelu" => Self::Other,
            _ if op.starts_with("QLinear") => Self::Discrete,
            _ => Self::Layer,
        }
    }
}

/// Which of an op's inputs is added to attention's scores.
fn mask_position(op: (&str, &str)) -> Option<usize> {
    match op {
        ("ai.onnx", "Attention") => Some(3),
        ("com.microsoft", "Attention" | "MultiHeadAttention") => Some(5),
        ("com.microsoft", "GroupQueryAttention") => Some(10),
        _ => None,
    }
}

struct Edge {
    class: OpClass,
    /// By position, without those that are a part of the op's definition.
    inputs: Vec<Option<Slot>>,
    outputs: Vec<Slot>,
}

impl Edge {
    fn inputs(&self) -> impl Iterator<Item = Slot> {
        self.inputs.iter().flatten().copied()
    }

    /// The inputs beside one that `is_partner` accepts.
    fn beside(&self, is_partner: impl Fn(Slot) -> bool) -> impl Iterator<Item = Slot> {
        let partners: Vec<_> = self.inputs().filter(|&slot| is_partner(slot)).take(2).collect();
        self.inputs().filter(move |slot| partners.iter().any(|partner| partner != slot))
    }
}

/// The nodes of all a file's graphs, in any order.
#[derive(Default)]
pub struct Dataflow(Vec<Edge>);

/// For each slot, what its elements come to be. They may have passed through views.
pub struct Uses {
    /// A gradient of the model's outputs can reach it.
    pub has_gradient: Vec<bool>,
    /// An operand of a layer.
    pub in_layer: Vec<bool>,
    /// It is added to a layer's result.
    pub is_bias: Vec<bool>,
    pub is_looked_up: Vec<bool>,
    /// A factor of what a sine or a cosine is taken of.
    pub in_angle: Vec<bool>,
    /// It is multiplied with what follows from integers and shapes alone, as positions do.
    pub meets_positions: Vec<bool>,
    /// A term or a factor of attention's scores.
    pub in_scores: Vec<bool>,
    /// A factor of attention's queries or keys.
    pub in_queries: Vec<bool>,
    /// A rotary op's sines and cosines, or the mean and the deviation that an input is standardised by.
    pub is_fixed: Vec<bool>,
}

impl Dataflow {
    /// `op` is a domain and a name.
    pub fn add_node(
        &mut self,
        op: (&str, &str),
        attributes: &Attributes,
        inputs: impl Iterator<Item = (Option<Slot>, Role)>,
        outputs: &[Option<Slot>],
        graphs: &[Arc<Body>],
    ) {
        let class = OpClass::of(op, attributes);
        let mut inputs: Vec<_> = inputs.map(|(slot, role)| slot.filter(|_| role != Role::Setting)).collect();
        let mut outputs: Vec<_> = outputs.iter().flatten().copied().collect();
        // Whatever goes into a loop or a branch, or comes out of its body, may reach any of the others.
        for graph in graphs {
            inputs.extend(graph.outputs.iter().copied().map(Some));
            outputs.extend(&graph.inputs);
        }
        if let Some(mask) = mask_position(op).and_then(|position| inputs.get_mut(position)?.take()) {
            self.0.push(Edge { class: OpClass::Mask, inputs: vec![Some(mask)], outputs: outputs.clone() });
        }
        inputs.truncate(if class == OpClass::Lookup { 1 } else { inputs.len() });
        self.0.push(Edge { class, inputs, outputs });
    }

    /// Adds the call of a function, whose body reads the caller's own slots.
    pub fn add_call(&mut self, body: &Body, outputs: &[Option<Slot>]) {
        for (&inner, outer) in body.outputs.iter().zip(outputs) {
            self.0.push(Edge { class: OpClass::View, inputs: vec![Some(inner)], outputs: Vec::from_iter(*outer) });
        }
    }

    /// `inputs` are the model's, each with whether it may hold floats. `stored` are the floats that the file holds.
    pub fn analyse<'a>(
        &self,
        slots: usize,
        inputs: impl Iterator<Item = (Slot, bool)> + Clone,
        stored: impl Iterator<Item = (Slot, &'a TensorInfo)>,
        outputs: &[Slot],
    ) -> Uses {
        use OpClass::*;
        let [forward, backward] = [true, false].map(|is_forward| Search::new(&self.0, slots, is_forward));
        let edges = |classes: &'static [OpClass]| self.0.iter().filter(move |edge| classes.contains(&edge.class));
        let operands = |classes| edges(classes).flat_map(Edge::inputs);
        let through = |classes: &'static [OpClass]| move |class| class == View || classes.contains(&class);

        // Where values come from: the file, its inputs, or only integers and shapes.
        let (tensors, numbers): (Vec<_>, Vec<_>) = stored.partition(|(_, info)| info.elements() > 1);
        let [tensors, numbers] = [tensors, numbers].map(|list| Vec::from_iter(list.into_iter().map(|it| it.0)));
        let is_stored = forward.reach(tensors.iter().chain(&numbers).copied(), through(&[]));
        let is_number = forward.reach(numbers, through(&[]));
        let floats = inputs.clone().filter(|input| input.1).map(|input| input.0);
        let follows_floats = forward.reach(floats.chain(tensors), |class| class != Shape);
        let is_input = forward.reach(inputs.map(|input| input.0), through(&[Multiply, Divide]));

        // A layer is a product or the like with a stored operand. What is added to its result is a bias.
        let layers = edges(&[Product, Layer]).filter(|edge| edge.inputs().any(|slot| is_stored[slot]));
        let is_layer_output = forward.reach(layers.flat_map(|edge| edge.outputs.iter().copied()), through(&[]));
        let biases = edges(&[Add]).flat_map(|edge| edge.beside(|slot| is_layer_output[slot]));

        // Attention's scores are the input of a softmax whose result goes into a product.
        let is_multiplied = backward.reach(operands(&[Product]), through(&[Select]));
        let softmaxes = edges(&[Softmax]).filter(|edge| edge.outputs.iter().any(|&slot| is_multiplied[slot]));
        let in_scores = backward.reach(
            softmaxes.flat_map(Edge::inputs).chain(operands(&[Mask])),
            through(&[Lookup, Add, Subtract, Multiply, Divide, Select]),
        );
        let scoring = edges(&[Product]).filter(|edge| edge.outputs.iter().any(|&slot| in_scores[slot]));
        let is_position = |slot: Slot| !follows_floats[slot] && !is_number[slot];

        let caches = edges(&[Rotary]).flat_map(|edge| edge.inputs().skip(1));
        // Standardising an input has the form `(input - mean) / deviation`.
        let dividends =
            backward.reach(edges(&[Divide]).filter_map(|edge| edge.beside(|it| is_stored[it]).next()), through(&[]));
        let centring = edges(&[Subtract]).filter(|edge| {
            edge.inputs().next().is_some_and(|slot| is_input[slot]) && edge.outputs.iter().any(|&slot| dividends[slot])
        });
        let is_centred = forward.reach(centring.clone().flat_map(|edge| edge.outputs.iter().copied()), through(&[]));
        let deviations = edges(&[Divide]).flat_map(|edge| edge.beside(|slot| is_centred[slot]));

        Uses {
            has_gradient: backward.reach(outputs.iter().copied(), |class| !matches!(class, Shape | Discrete)),
            in_layer: backward.reach(operands(&[Product, Layer]), through(&[])),
            is_bias: backward.reach(biases, through(&[])),
            is_looked_up: backward.reach(operands(&[Lookup]), through(&[])),
            in_angle: backward.reach(operands(&[Sinusoid]), through(&[Lookup, Product, Multiply, Divide])),
            meets_positions: backward
                .reach(edges(&[Product, Multiply, Divide]).flat_map(|edge| edge.beside(is_position)), through(&[])),
            in_queries: backward.reach(scoring.flat_map(Edge::inputs), through(&[Multiply, Divide])),
            in_scores,
            is_fixed: backward
                .reach(caches.chain(centring.flat_map(Edge::inputs)).chain(deviations), through(&[Lookup])),
        }
    }
}

/// A search along the edges in one direction.
struct Search<'a> {
    edges: &'a [Edge],
    /// For each slot, the edges that lead on from it.
    next: Vec<Vec<usize>>,
    is_forward: bool,
}

impl<'a> Search<'a> {
    fn new(edges: &'a [Edge], slots: usize, is_forward: bool) -> Self {
        let mut next = vec![Vec::new(); slots];
        for (number, edge) in edges.iter().enumerate() {
            let mut add = |slot: Slot| next[slot].push(number);
            if is_forward { edge.inputs().for_each(add) } else { edge.outputs.iter().for_each(|&slot| add(slot)) }
        }
        Self { edges, next, is_forward }
    }

    /// Which slots are reached from `starts` over the edges that it `crosses`.
    fn reach(&self, starts: impl IntoIterator<Item = Slot>, crosses: impl Fn(OpClass) -> bool) -> Vec<bool> {
        let (mut is_reached, mut is_crossed) = (vec![false; self.next.len()], vec![false; self.edges.len()]);
        let mut pending = Vec::from_iter(starts);
        while let Some(slot) = pending.pop() {
            if std::mem::replace(&mut is_reached[slot], true) {
                continue;
            }
            for &number in &self.next[slot] {
                let edge = &self.edges[number];
                if crosses(edge.class) && !std::mem::replace(&mut is_crossed[number], true) {
                    if self.is_forward { pending.extend(&edge.outputs) } else { pending.extend(edge.inputs()) }
                }
            }
        }
        is_reached
    }
}
