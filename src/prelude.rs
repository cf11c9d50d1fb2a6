//! The everyday names: `use popart::prelude::*`. Every other op is in [`ops`].

#[doc(no_inline)]
pub use half::{bf16, f16};
#[doc(no_inline)]
pub use ndarray::{Array, Array0, Array1, Array2, Array3, Array4, ArrayD, arr0, array};

#[doc(no_inline)]
pub use crate::ops::{
    abs, arange, argmax, argmin, attention, avg_pool2d, batch_norm, broadcast_to, cast, clip, concat, conv2d, cos,
    cross_entropy, cumprod, cumsum, detach, dropout, einsum, elu, embedding, erf, exp, expand_dims, flatten, gather,
    gelu, group_norm, layer_norm, leaky_relu, log, log_softmax, matmul, max, max_pool2d, maximum, mean, min, minimum,
    mse_loss, one_hot, ones_like, pad, power, prod, relu, reshape, rms_norm, rotary, rsqrt, scatter, select, sigmoid,
    silu, sin, softmax, softplus, split, sqrt, square, squeeze, stack, sum, swapaxes, take, tanh, transpose,
    zeros_like,
};
#[doc(no_inline)]
pub use crate::tiles::{InOut, Input, MultiVertex, Output, Ragged, TileGraph, Vertex, View, test_vertex};
#[doc(no_inline)]
pub use crate::{
    Adadelta, Adagrad, Adam, AdamW, Adamax, DataType, Device, InferenceSession, Lamb, Op, Optimizer, Replicas, RmsProp,
    Schedule, SessionOptions, Sgd, Tensor, TrainingSession, custom_op, grad, graph, init, nn, ops,
};
#[doc(no_inline)]
pub use crate::{AnchorReturnType, Builder, DataFlow, StepIo, TensorInfo, cond, constant, repeat, while_loop};
#[doc(no_inline)]
pub use crate::{Compute, Expand, Float, Grad, Grow, Operand, OperandMut, vertex};
