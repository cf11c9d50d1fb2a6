//! Finding ops by the names that files and [`Builder`](super::Builder) use.

use std::fmt;
use std::sync::{PoisonError, RwLock};

use super::Op;
use crate::ir::Schema;
use crate::types::{Result, bail, near_miss};

/// What `#[custom_op]` submits to `inventory`.
pub struct Registration(pub &'static Schema);

inventory::collect!(Registration);

static REGISTERED_BY_HAND: RwLock<Vec<&Schema>> = RwLock::new(Vec::new());

/// Registers an op by hand, for a platform or a linker with which `inventory` doesn't work. Twice is as good as once.
pub fn register_op<O: Op>() {
    if !registered_ops().iter().any(|schema| std::ptr::eq(*schema, O::schema())) {
        REGISTERED_BY_HAND.write().unwrap_or_else(PoisonError::into_inner).push(O::schema());
    }
}

/// Every op, in the order of domain, name and version.
pub fn registered_ops() -> Vec<&'static Schema> {
    let mut schemas = REGISTERED_BY_HAND.read().unwrap_or_else(PoisonError::into_inner).clone();
    schemas.extend(inventory::iter::<Registration>().map(|registration| registration.0));
    schemas.sort_by_key(|schema| (schema.domain, schema.name, schema.version, schema.declared_at));
    schemas.dedup_by(|a, b| std::ptr::eq(*a, *b));
    schemas
}

/// An op's domain, name and version.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct OperatorIdentifier {
    /// Its domain, such as `com.acme`.
    pub domain: String,
    /// Its name, such as `Leaky`.
    pub name: String,
    /// Its version. A look-up takes this as an opset, and finds the highest version that isn't above it.
    pub version: u32,
}

impl OperatorIdentifier {
    /// The identifier with these parts.
    pub fn new(domain: impl Into<String>, name: impl Into<String>, version: u32) -> Self {
        Self { domain: domain.into(), name: name.into(), version }
    }

    /// The identifier that `O` was declared with.
    pub fn of<O: Op>() -> Self {
        O::schema().into()
    }
}

impl From<&Schema> for OperatorIdentifier {
    fn from(schema: &Schema) -> Self {
        Self::new(schema.domain, schema.name, schema.version)
    }
}

impl fmt::Display for OperatorIdentifier {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}:{}", self.domain, self.name, self.version)
    }
}

/// The advice on an op that nothing declares, which is of use only to a programmer.
pub const UNLINKED: &str = "; if another crate declares it, that crate may not be linked: add `use the_crate as _;`";

/// The op of this domain and name with the highest version that isn't above `id`'s.
pub fn find_op(id: &OperatorIdentifier) -> Result<&'static Schema> {
    let OperatorIdentifier { domain, name, version } = id;
    let all = registered_ops();
    let versions: Vec<_> = all.iter().copied().filter(|op| op.domain == domain && op.name == name).collect();
    if let Some([a, b]) = versions.array_windows().find(|[a, b]| a.version == b.version) {
        let ((a_file, a_line), (b_file, b_line)) = (a.declared_at, b.declared_at);
        bail!("op {} is registered twice: at {a_file}:{a_line} and at {b_file}:{b_line}", OperatorIdentifier::from(*a));
    }
    if let Some(schema) = versions.iter().rfind(|schema| schema.version <= *version) {
        return Ok(schema);
    }
    if let Some(first) = versions.first() {
        bail!("op {domain}.{name} has no version for opset {version}: its first is {}", first.version);
    }
    let similar =
        all.iter().filter(|op| op.name == name || (op.domain == domain && !near_miss(name, [op.name]).is_empty()));
    let hint = near_miss(&format!("{domain}.{name}"), similar.map(|op| format!("{}.{}", op.domain, op.name)));
    bail!("unknown op {domain}.{name}{}", if hint.is_empty() { UNLINKED } else { &hint })
}
