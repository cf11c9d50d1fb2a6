//! Writes ONNX's messages field by field, by the numbers that its specification gives them.

use popart::TensorData;
use prost::encoding::{WireType, decode_key, decode_varint, encode_key, encode_varint, skip_field};

/// Element types, each at its number.
const TYPES: [&str; 17] = [
    "",
    "f32",
    "u8",
    "i8",
    "u16",
    "i16",
    "i32",
    "i64",
    "string",
    "bool",
    "f16",
    "f64",
    "u32",
    "u64",
    "complex64",
    "complex128",
    "bf16",
];

#[derive(Clone, Default)]
pub struct Message(Vec<u8>);

impl AsRef<[u8]> for Message {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl Message {
    pub fn int(mut self, field: u32, value: i64) -> Self {
        encode_key(field, WireType::Varint, &mut self.0);
        encode_varint(value.cast_unsigned(), &mut self.0);
        self
    }

    pub fn bytes(mut self, field: u32, value: impl AsRef<[u8]>) -> Self {
        encode_key(field, WireType::LengthDelimited, &mut self.0);
        encode_varint(value.as_ref().len() as u64, &mut self.0);
        self.0.extend(value.as_ref());
        self
    }

    pub fn each(self, field: u32, values: impl IntoIterator<Item: AsRef<[u8]>>) -> Self {
        values.into_iter().fold(self, |message, value| message.bytes(field, value))
    }

    /// Gives a node an attribute.
    pub fn with(self, name: &str, value: impl Attribute) -> Self {
        self.bytes(5, value.fill(Self::default().bytes(1, name)))
    }

    /// Gives a graph an initializer.
    pub fn holding(self, tensor: Self) -> Self {
        self.bytes(5, tensor)
    }

    /// Gives a `Constant` node its value.
    pub fn valued(self, data: impl Into<TensorData>) -> Self {
        self.bytes(5, Self::default().bytes(1, "value").bytes(5, tensor("", data)).int(20, 4))
    }

    /// Gives a model an opset.
    pub fn importing(self, domain: &str, version: i64) -> Self {
        self.bytes(8, Self::default().bytes(1, domain).int(2, version))
    }

    /// Gives a model a function, whose head is spelled as a node is.
    pub fn defining(self, head: &str, nodes: impl IntoIterator<Item = Self>) -> Self {
        let (outputs, domain, name, inputs) = parts(head);
        self.bytes(25, Self::default().bytes(1, name).each(4, inputs).each(5, outputs).each(7, nodes).bytes(10, domain))
    }

    /// Puts a tensor's data in another file.
    pub fn stored_at(self, entries: &[(&str, &str)]) -> Self {
        self.each(13, entries.iter().map(|(key, value)| Self::default().bytes(1, key).bytes(2, value))).int(14, 1)
    }
}

pub trait Attribute {
    fn fill(self, message: Message) -> Message;
}

macro_rules! attributes {
    ($($(<const $N:ident>)? ($type:ty): $kind:literal, |$value:ident, $message:ident| $fill:expr;)*) => {$(
        impl$(<const $N: usize>)? Attribute for $type {
            fn fill(self, $message: Message) -> Message {
                let $value = self;
                $fill.int(20, $kind)
            }
        }
    )*};
}

attributes! {
    (f32): 1, |x, message| Message([&message.0[..], &[2 << 3 | 5], &x.to_le_bytes()].concat());
    (i64): 2, |x, message| message.int(3, x);
    (&str): 3, |x, message| message.bytes(4, x);
    (TensorData): 4, |data, message| message.bytes(5, tensor("", data));
    (Message): 5, |graph, message| message.bytes(6, graph);
    <const N> ([f32; N]): 6, |list, message| message.bytes(7, list.map(f32::to_le_bytes).as_flattened());
    <const N> ([i64; N]): 7, |list, message| list.into_iter().fold(message, |message, x| message.int(8, x));
    <const N> ([&str; N]): 8, |list, message| message.each(9, list);
}

/// A model of opset 21.
pub fn model(graph: Message) -> Message {
    Message::default().int(1, 10).bytes(7, graph).importing("", 21)
}

/// Inputs and outputs are spelled `x`, `x: f32[batch, 2]`, or `x: optional seq f32[2]`. `map` maps text to what follows.
pub fn graph(inputs: &[&str], nodes: impl IntoIterator<Item = Message>, outputs: &[&str]) -> Message {
    Message::default().each(1, nodes).each(11, inputs.iter().map(value)).each(12, outputs.iter().map(value))
}

/// A node that is spelled `y, z = domain.Op(a, b)`.
pub fn node(text: &str) -> Message {
    let (outputs, domain, op, inputs) = parts(text);
    Message::default().each(1, inputs).each(2, outputs).bytes(4, op).bytes(7, domain)
}

pub fn tensor(name: &str, data: impl Into<TensorData>) -> Message {
    let data = data.into();
    let shape: Vec<_> = data.shape().iter().map(|&length| length as i64).collect();
    hollow(name, data.data_type().name(), &shape).bytes(9, data.bytes())
}

/// A tensor that has no data yet.
pub fn hollow(name: &str, data_type: &str, shape: &[i64]) -> Message {
    shape
        .iter()
        .fold(Message::default(), |message, &length| message.int(1, length))
        .int(2, code(data_type))
        .bytes(8, name)
}

/// A model that adds `x` to itself, and to each sum in turn.
pub fn chain(nodes: usize) -> Message {
    let sum = |at: usize| if at == 0 { "x".into() } else { format!("sum{at}") };
    model(graph(
        &["x: f32[8]"],
        (0..nodes).map(|at| node(&format!("{} = Add({}, x)", sum(at + 1), sum(at)))),
        &[&sum(nodes)],
    ))
}

fn value(text: &&str) -> Message {
    let Some((name, kind)) = text.split_once(": ") else { return Message::default().bytes(1, text) };
    Message::default().bytes(1, name).bytes(2, value_type(kind))
}

fn value_type(text: &str) -> Message {
    let holding = |field, element| Message::default().bytes(field, Message::default().bytes(1, value_type(element)));
    match text.split_once(' ') {
        Some(("seq", element)) => return holding(4, element),
        Some(("optional", element)) => return holding(9, element),
        Some(("map", element)) => {
            return Message::default()
                .bytes(5, Message::default().int(1, code("string")).bytes(2, value_type(element)));
        }
        _ => {}
    }
    let (data_type, shape) = text.trim_end_matches(']').split_once('[').expect("a shape follows a type");
    let dimension =
        |text: &str| text.parse().map_or(Message::default().bytes(2, text), |n| Message::default().int(1, n));
    let shape = Message::default().each(1, list(shape).into_iter().map(dimension));
    Message::default().bytes(1, Message::default().int(1, code(data_type)).bytes(2, shape))
}

fn code(data_type: &str) -> i64 {
    TYPES.iter().position(|name| *name == data_type).expect("the type is listed") as i64
}

fn parts(text: &str) -> (Vec<&str>, &str, &str, Vec<&str>) {
    let (outputs, call) = text.split_once(" = ").unwrap_or(("", text));
    let (op, inputs) = call.trim_end_matches(')').split_once('(').expect("inputs follow an op");
    let (domain, op) = op.rsplit_once('.').unwrap_or(("", op));
    (list(outputs), domain, op, list(inputs))
}

fn list(text: &str) -> Vec<&str> {
    text.split_terminator(", ").collect()
}

/// The contents of each field of this number that is a message, a string or bytes.
pub fn fields(mut message: &[u8], wanted: u32) -> Vec<&[u8]> {
    let mut found = Vec::new();
    while !message.is_empty() {
        let ((field, wire_type), rest) = (decode_key(&mut message).unwrap(), message);
        skip_field(wire_type, field, &mut message, Default::default()).unwrap();
        let mut content = &rest[..rest.len() - message.len()];
        if field == wanted {
            decode_varint(&mut content).unwrap();
            found.push(content);
        }
    }
    found
}
