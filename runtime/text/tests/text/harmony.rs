//! Harmony against the `openai-harmony` library, with the real vocabulary.

use std::path::Path;
use std::process::Command;

use inferrum_engine::TokenId;
use inferrum_text::TokenizerSettings;
use serde_json::{Value, from_value, json};

use crate::support::{Model, Reply, read_json};

const VOCAB_SIZE: usize = 201_088;

fn run(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

fn ids(list: &Value) -> Vec<TokenId> {
    from_value(list.clone()).unwrap()
}

#[test]
#[ignore = "needs the openai-harmony library"]
fn prompts_and_replies_are_what_the_library_makes_of_them() {
    let scripts = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/oracle");
    let library = run(&mut Command::new(scripts.join("install.sh")));
    let folder = tempfile::tempdir().unwrap();
    run(Command::new("python3")
        .arg("-B")
        .args([&scripts.join("cases.py"), folder.path()])
        .envs(["PYTHONPATH", "TIKTOKEN_ENCODINGS_BASE"].map(|name| (name, library.trim()))));
    let settings = TokenizerSettings::load(folder.path()).unwrap();
    let model = Model::load(folder.path(), VOCAB_SIZE, &settings);
    let cases = read_json(&folder.path().join("cases.json"));
    let list = |name: &str| cases[name].as_array().filter(|list| list.len() >= 300).unwrap();

    for case in list("conversations") {
        let (ours, theirs) = (model.prepare(&case["request"]).prompt, ids(&case["prompt"]));
        assert_eq!(model.show(&ours), model.show(&theirs));
        assert_eq!(ours, theirs);
    }

    let prepared = model.prepare(&json!({"tools": cases["tools"]}));
    assert_eq!(prepared.stop_tokens, ids(&cases["stop_tokens"]));
    for case in list("replies") {
        let tokens = ids(&case["tokens"]);
        let text = |name: &str| case[name].as_str().unwrap();
        let calls = from_value(case["calls"].clone()).unwrap();
        let wanted = Reply { calls, ..Reply::new(text("reasoning"), text("content"), &[]) };
        let got = Reply::read(prepared.parser.clone(), &tokens[..tokens.len() - 1]);
        assert_eq!(got, wanted, "{}", model.show(&tokens));
    }
}

#[test]
fn the_model_is_told_todays_date_and_the_schema_of_its_answer() {
    let format = json!({"name": "city", "description": "A place", "schema": {"type": "object"}});
    let request = json!({"response_format": {"type": "json_schema", "json_schema": format}});
    let today = || format!("Current date: {}\n", chrono::Local::now().format("%Y-%m-%d"));
    let (before, prompt) = (today(), Model::of("harmony").prompt(&request));
    assert!(prompt.contains(&before) || prompt.contains(&today()), "{prompt}");
    let section = "# Response Formats\n\n## city\n\n// A place\n{\"type\":\"object\"}";
    assert!(prompt.contains(&format!("developer«<|message|>»{section}«<|end|>»")), "{prompt}");
}
