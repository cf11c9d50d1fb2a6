//! Fits BERT's pretraining on four simulated GC200s: `cargo run --release --example bert -- [large] [auto]`.
//!
//! It is placed as Graphcore places it, or with `auto` by `auto_fit`.

mod model;

fn main() -> popart::Result<()> {
    let has = |word: &str| std::env::args().any(|argument| argument == word);
    let (mut bert, mut options) = (if has("large") { model::LARGE } else { model::BASE }, model::options_by_hand());
    if has("auto") {
        (bert.layout, options) = (None, model::options());
        options.auto_fit = true;
    }
    let profile = bert.profile(options)?;
    println!("{profile}");
    profile.check_memory()
}
