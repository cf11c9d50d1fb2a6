//! The `popart` command.

fn main() -> std::process::ExitCode {
    popart::cli::main()
}
