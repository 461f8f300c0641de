//! Help, completions and `doctor`.

use std::process::Command;

use serde_json::Value;

use crate::command_line::{assert_refused, stdout};
use crate::support::*;

fn commands() -> Vec<String> {
    let help = stdout(kernym(&["--help"]));
    let rows = help.lines().skip_while(|line| *line != "Commands:").skip(1);
    let names = rows.map_while(|row| row.split_whitespace().next());
    names.filter(|name| *name != "help").map(String::from).collect()
}

#[test]
fn every_command_has_an_example() {
    let commands = commands();
    assert!(commands.contains(&"doctor".into()), "{commands:?}");
    for command in commands {
        let help = stdout(kernym(&[&command, "--help"]));
        let example = help.split_once("\nExample").map_or("", |(_, rest)| rest);
        assert!(example.contains(&format!("kernym {command}")), "{help}");
    }
}

#[test]
fn bash_completes_commands_options_and_values() {
    let script = stdout(kernym(&["completions", "bash"]));
    for (typed, expected) in
        [("ex", "explain"), ("trace --pre", "--precision"), ("trace --target cu", "cuda")]
    {
        let ask = format!(
            "{script}\nCOMP_WORDS=(kernym {typed}); COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1))
             _kernym kernym ${{COMP_WORDS[-1]}} ${{COMP_WORDS[-2]}}; echo ${{COMPREPLY[*]}}"
        );
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, ask).unwrap();
        assert_eq!(
            stdout(Command::new("bash").arg(file.path()).output().unwrap()).trim(),
            expected
        );
    }
    for shell in ["zsh", "fish"] {
        assert!(stdout(kernym(&["completions", shell])).contains("precision"));
    }
    assert_refused(&["completions", "csh"], &["bash"]);
}

#[test]
fn doctor_gives_a_remedy_for_all_that_is_missing() {
    let mut doctor = Command::new(program());
    doctor.args(["doctor", "--json"]).env("CUDA_VISIBLE_DEVICES", "-1");
    let file = tempfile::NamedTempFile::new().unwrap();
    for variable in ["KERNYM_CACHE_DIR", "KERNYM_CUPTI", "NVTX_INJECTION64_PATH"] {
        doctor.env(variable, file.path());
    }
    let report: Value = serde_json::from_str(&stdout(doctor.output().unwrap())).unwrap();
    let findings = report["findings"].as_array().unwrap();
    let finding = |name: &str| findings.iter().find(|finding| finding["name"] == name).unwrap();
    assert!(finding("processor")["found"].as_str().unwrap().contains("cores"));
    for (name, remedy) in [
        ("cache", "KERNYM_CACHE_DIR"),
        ("GPU", "driver"),
        ("CUPTI", "nvidia-cuda-cupti"),
        ("NVTX", "unset"),
    ] {
        let finding = finding(name);
        assert!(finding["found"].is_null(), "{finding}");
        assert!(finding["remedy"].as_str().unwrap().contains(remedy), "{finding}");
    }
    assert!(findings.iter().all(|f| f["found"].is_string() || f["remedy"].is_string()));
}
