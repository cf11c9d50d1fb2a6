//! Estimates against published figures.

#[allow(dead_code)] // The benchmark prints the rest.
#[path = "../../../benches/ipu_accuracy/references.rs"]
mod references;

#[test]
fn estimates_are_near_the_published_figures() -> popart::Result<()> {
    let tables = references::tables()?;
    let limits = [
        ("One matrix vertex", 0.15, 0.15),
        ("Adding", 0.15, 0.15),
        ("whole chip", 0.20, 0.20),
        ("f16, gc200: cycles", 0.15, 0.50),
        ("f16, gc200: total bytes", 0.35, 1.0),
        ("reductions, gc200", 0.30, 1.0),
        ("f16, gc2: cycles", 0.25, 1.0),
        ("f16, gc2: total bytes", 0.35, 1.0),
        ("reductions, gc2:", 0.30, 1.0),
        ("held out", 0.25, 0.50),
    ];
    assert_eq!(tables.len(), limits.len());
    for (title, median, worst) in limits {
        let table = tables.iter().find(|table| table.title.contains(title)).expect(title);
        assert!(
            table.median() <= median && table.worst() <= worst,
            "{title}: {} and {}",
            table.median(),
            table.worst()
        );
    }
    Ok(())
}
