//! The layers of `popart::nn`.
