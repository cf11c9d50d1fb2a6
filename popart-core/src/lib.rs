//! The compiler and runtime behind popart.
