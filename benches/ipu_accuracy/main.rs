//! Prints how far the IPU model's estimates are from published figures: `cargo bench --bench ipu_accuracy`.
//!
//! It ends with the tables of `docs/ipu-model.md`.

mod families;
mod held_out;
mod matrix_vector;
mod networks;
mod references;

use references::{HARDWARE, Table};

fn main() -> popart::Result<()> {
    let mut parts = references::tables()?;
    parts.extend(matrix_vector::tables()?);
    parts.extend(families::tables()?);
    parts.extend(held_out::tables()?);
    let networks = networks::tables()?;
    for Table { title, chip, rows, .. } in parts.iter().chain(&networks) {
        println!(
            "\n{title}, {chip}\n  {:<44}{:>14}{:>14}{:>9}{:>13}",
            "", "published", "popart", "error", "profiled in"
        );
        for row in rows {
            let (error, milliseconds) = (100.0 * row.error(), row.time.as_millis());
            println!("  {:<44}{:>14}{:>14}{error:>+8.1}%{milliseconds:>10} ms", row.name, row.published, row.estimate);
        }
    }

    println!("\n| Network on a C600 | Cycles a batch | Estimate | Error |\n|---|--:|--:|--:|");
    for Table { title, rows, .. } in &networks {
        let [published, estimate] = [rows[0].published, rows[0].estimate].map(|cycles| cycles as f64 / 1e6);
        println!("| {title} | {published:.2} M | {estimate:.2} M | {:+.0}% |", 100.0 * rows[0].error());
    }

    let errors = |table: &Table| format!("{:.0}% | {:.0}%", 100.0 * table.median(), 100.0 * table.worst());
    let (measured, estimated): (Vec<_>, Vec<_>) = parts.iter().partition(|table| table.source == HARDWARE);
    println!("\n| Cycles of | Chip | Rows | Median error | Worst error |\n|---|---|--:|--:|--:|");
    for table in measured {
        println!("| {} | {} | {} | {} |", table.title, table.chip, table.rows.len(), errors(table));
    }
    println!("\n| Figures | Rows a chip | gc200: median | worst | gc2: median | worst |\n|---|--:|--:|--:|--:|--:|");
    for table in estimated.iter().filter(|table| table.chip == references::CHIPS[0]) {
        let other = estimated.iter().find(|other| other.title == table.title && other.chip != table.chip);
        let other = other.map_or("|".into(), |other| errors(other));
        println!("| {} | {} | {} | {other} |", table.title, table.rows.len(), errors(table));
    }
    parts.iter().chain(&networks).for_each(Table::assert_within_limits);
    Ok(())
}
