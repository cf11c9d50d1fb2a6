//! A tensor language embedded in Rust.
