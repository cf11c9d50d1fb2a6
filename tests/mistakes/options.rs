fn main() {
    let mut options = popart::SessionOptions::default();
    options.enable_outlinig = false;
}
