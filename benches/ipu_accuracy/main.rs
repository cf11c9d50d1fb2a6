//! Prints how far the IPU model's estimates are from published figures: `cargo bench --bench ipu_accuracy`.

mod held_out;
mod matrix_vector;
mod references;

use references::Table;

fn main() -> popart::Result<()> {
    let mut tables = references::tables()?;
    tables.extend(matrix_vector::tables()?);
    tables.extend(held_out::tables()?);
    for Table { title, rows, .. } in &tables {
        println!("\n{title}\n  {:<44}{:>14}{:>14}{:>9}{:>13}", "", "published", "popart", "error", "profiled in");
        for row in rows {
            let (error, milliseconds) = (100.0 * row.error(), row.time.as_millis());
            println!("  {:<44}{:>14}{:>14}{error:>+8.1}%{milliseconds:>10} ms", row.name, row.published, row.estimate);
        }
    }
    println!("\n| Figures | From | Rows | Median error | Worst error |\n|---|---|--:|--:|--:|");
    for table in &tables {
        let (Table { title, source, rows, .. }, median, worst) = (table, 100.0 * table.median(), 100.0 * table.worst());
        println!("| {title} | {source} | {} | {median:.0}% | {worst:.0}% |", rows.len());
    }
    assert!(tables.iter().all(Table::is_within_limits), "an error is beyond its limit");
    Ok(())
}
