//! Loading ONNX files. [`Session::export_onnx`](crate::Session::export_onnx) writes them.

pub use popart_core::onnx::{Summary, from_bytes, inspect, load};
