//! Attributes that hold what a built-in op's kernel has worked out before the first step.

use std::any::Any;
use std::fmt;
use std::ops::Deref;
use std::sync::Arc;

use crate::ir::{Attribute, AttributeValue};
use crate::types::{Result, bail};

/// Tables or the like, which the copies of a node share. No file can hold them, so an export expands the op.
pub struct Planned<T>(Arc<T>);

impl<T> From<T> for Planned<T> {
    fn from(plan: T) -> Self {
        Self(Arc::new(plan))
    }
}

impl<T> Clone for Planned<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T> Deref for Planned<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T> fmt::Debug for Planned<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("…")
    }
}

impl<T: Any + Send + Sync> AttributeValue for Planned<T> {
    fn to_attribute(&self) -> Option<Attribute> {
        Some(Attribute::Opaque(self.0.clone()))
    }

    fn from_attribute(attribute: &Attribute) -> Result<Self> {
        match attribute {
            Attribute::Opaque(plan) if let Ok(plan) = plan.clone().downcast() => Ok(Self(plan)),
            _ => bail!("expected a kernel's plan, but found {attribute}"),
        }
    }
}
