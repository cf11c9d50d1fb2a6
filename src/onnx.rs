//! Loading ONNX files. [`Session::export_onnx`](crate::Session::export_onnx) writes them.

pub use popart_core::onnx::{Summary, Weight, from_bytes, inspect, load};
