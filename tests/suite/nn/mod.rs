//! Layers, and the first values of weights.

mod fans;
mod layers;
mod pytorch;
