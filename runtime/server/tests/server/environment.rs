//! Variables that are misspelt, or that hold a secret.

use std::fs;

use crate::support::{Server, inferrum, testdata};

/// What a server that cannot start with these variables prints, and its termination message.
fn last_words(model: &str, variables: &[(&str, &str)]) -> [String; 2] {
    let (file, home) = (tempfile::NamedTempFile::new().unwrap(), tempfile::tempdir().unwrap());
    let mut serve = inferrum();
    serve.args(["serve", model]).env("INFERRUM_PORT", "0").env("HF_HOME", home.path());
    serve.env("INFERRUM_TERMINATION_LOG", file.path()).envs(variables.iter().copied());
    let output = serve.output().unwrap();
    assert!(!output.status.success());
    [String::from_utf8(output.stderr).unwrap(), fs::read_to_string(file).unwrap()]
}

#[test]
fn a_misspelt_variable_gets_a_warning_with_the_nearest_name() {
    let mut serve = inferrum();
    serve.arg("serve").arg(testdata("tiny-llama")).env("INFERRUM_MAX_QUEUED_REQUEST", "2");
    let log = Server::spawn(&mut serve).log();
    let warning = "INFERRUM_MAX_QUEUED_REQUEST is ignored, since there is no such setting; \
                   the nearest is INFERRUM_MAX_QUEUED_REQUESTS\n";
    assert!(log.contains(warning) && log.matches("is ignored").count() == 1, "{log}");
}

#[test]
fn an_invalid_value_of_a_variable_is_not_repeated() {
    let model = testdata("tiny-llama");
    for (name, value, expected) in [
        ("INFERRUM_MAX_NUM_SEQS", "sk-4711", "expected a whole number from 1 to 65536"),
        ("INFERRUM_MAX_NUM_SEQS", "47114711", "expected a whole number from 1 to 65536"),
        ("INFERRUM_PORT", "47114711", "expected a whole number from 0 to 65535"),
        ("INFERRUM_ROLE", "sk-4711", "expected one of both, prefill"),
        ("INFERRUM_LOG_FORMAT", "sk-4711", "expected one of text, json"),
        ("INFERRUM_ENFORCE_EAGER", "sk-4711", "not a boolean"),
        ("INFERRUM_PREFILL_URL", "sk-4711", "expected http://HOST:PORT"),
    ] {
        for text in last_words(model.to_str().unwrap(), &[(name, value)]) {
            assert!(text.contains(name) && text.contains(expected), "{name}: {text}");
            assert!(!text.contains("4711"), "{text}");
        }
    }
}

#[test]
fn only_public_variables_show_in_a_later_error() {
    let model = testdata("tiny-llama");
    for (model, name, value) in [
        (model.to_str().unwrap(), "INFERRUM_MAX_MODEL_LEN", "4711471"),
        (model.to_str().unwrap(), "INFERRUM_API_KEY_DIR", "/sk-4711"),
        ("org/name", "INFERRUM_REVISION", "sk-4711"),
    ] {
        for text in last_words(model, &[(name, value), ("INFERRUM_PUBLIC_ENV", "HF_HOME")]) {
            assert!(text.contains(&format!("${name}")) && !text.contains(value), "{text}");
        }
        for text in last_words(model, &[(name, value), ("INFERRUM_PUBLIC_ENV", name)]) {
            assert!(text.contains(value), "{text}");
        }
    }
}
