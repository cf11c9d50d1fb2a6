//! Layers with PyTorch's weight names, layouts, defaults and initial values.
