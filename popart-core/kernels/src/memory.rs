//! Aligned storage, and the arena that lends parts of it to kernels.
