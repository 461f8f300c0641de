//! The `kernym` command.

fn main() -> std::process::ExitCode {
    kernym::cli::main(std::env::args_os()).into()
}
