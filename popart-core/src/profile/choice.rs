//! What `auto_fit` has chosen, as source code.

use serde::{Deserialize, Serialize};

/// A choice of `auto_fit`, in the form that gives the same program without it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Choice {
    /// Marks, such as `#[ipu(1)] #[recompute]`, or an assignment to an option.
    pub code: String,
    /// The layer or the ops that the marks go on. It is empty for an option.
    pub target: String,
    /// The line or the node at which those start.
    pub source: String,
}
