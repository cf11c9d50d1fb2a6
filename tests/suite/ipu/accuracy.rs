//! Estimates against published figures.

#[path = "../../../benches/ipu_accuracy"]
mod benchmark {
    pub mod families;
    pub mod held_out;
    pub mod networks;
    #[allow(dead_code)] // The benchmark prints the rest.
    pub mod references;
}

use benchmark::references::Table;
use benchmark::{families, held_out, networks, references};

#[test]
fn vertices_and_products_are_near_the_published_figures() {
    references::tables().unwrap().iter().for_each(Table::assert_within_limits);
}

#[test]
fn each_family_of_layers_is_near_the_published_figures() {
    families::tables().unwrap().iter().for_each(Table::assert_within_limits);
}

#[test]
fn held_out_layers_are_near_the_published_figures() {
    held_out::tables().unwrap().iter().for_each(Table::assert_within_limits);
}

#[test]
fn whole_networks_are_near_the_chip() {
    networks::tables().unwrap().iter().for_each(Table::assert_within_limits);
}
