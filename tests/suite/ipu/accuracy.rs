//! Estimates against published figures.

#[allow(dead_code)] // The benchmark prints the rest.
#[path = "../../../benches/ipu_accuracy/references.rs"]
mod references;

#[test]
fn estimates_are_near_the_published_figures() -> popart::Result<()> {
    for table in references::tables()? {
        assert!(table.is_within_limits(), "{}: median {}, worst {}", table.title, table.median(), table.worst());
    }
    Ok(())
}
