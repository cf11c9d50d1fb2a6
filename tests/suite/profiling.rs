//! Summaries of models, and profiles on the CPU.
