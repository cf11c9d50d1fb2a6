//! Fits BERT's pretraining on four simulated GC200s.

mod model;

fn main() -> popart::Result<()> {
    let bert = if std::env::args().any(|it| it == "large") { model::LARGE } else { model::BASE };
    let mut options = model::options();
    options.training.remote_optimizer_state = true;
    let profile = bert.profile(options)?;
    println!("{profile}");
    profile.check_memory()
}
