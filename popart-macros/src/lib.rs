//! The macros of popart.
