//! Weights that change on a volume, under a process that uses them.

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;
use std::process::Command;

use serde_json::json;

use crate::support::{CHAT, SHARDS, Server, copy_of_tiny_model, failure, inferrum, walk};

const DAMAGE: [fn(&Path); 4] = [
    |path| File::options().write(true).open(path).unwrap().set_len(100).unwrap(),
    |path| {
        let ones = vec![0xff; path.metadata().unwrap().len() as usize];
        File::options().write(true).open(path).unwrap().write_all(&ones).unwrap();
    },
    |path| {
        fs::copy(path, path.with_extension("new")).unwrap();
        fs::rename(path.with_extension("new"), path).unwrap();
    },
    |path| fs::remove_file(path).unwrap(),
];

#[test]
fn a_server_answers_the_same_whatever_becomes_of_its_files() {
    let messages = json!([{"role": "user", "content": "Hi"}]);
    let request = json!({"messages": messages, "seed": 1, "max_tokens": 20, "logprobs": true});
    let answer = |server: &Server| server.reply(CHAT, &request)["choices"].take();
    let expected = answer(&Server::tiny(&[]));
    for damage in DAMAGE {
        // Before its first request, so that nothing that is loaded lazily has been.
        let model = copy_of_tiny_model();
        let server = Server::start(model.path(), &[]);
        walk(model.path()).iter().for_each(|path| damage(path));
        assert_eq!(answer(&server), expected);
    }
}

#[test]
fn weights_that_change_while_they_load_are_an_error() {
    for damage in DAMAGE {
        // Loading stops at this pipe until it is written.
        let model = copy_of_tiny_model();
        let (pipe, shard) =
            (model.path().join("tokenizer_config.json"), model.path().join(SHARDS[1]));
        let settings = fs::read(&pipe).unwrap();
        fs::remove_file(&pipe).unwrap();
        assert!(Command::new("mkfifo").arg(&pipe).status().unwrap().success());
        std::thread::spawn(move || {
            let mut pipe = File::options().write(true).open(pipe).unwrap();
            damage(&shard);
            pipe.write_all(&settings).unwrap();
        });
        let line = failure(inferrum().arg("serve").arg(model.path()).arg("--port=0"));
        assert!(
            line.contains(&format!("{} changed while the model was loading", SHARDS[1])),
            "{line}"
        );
    }
}
