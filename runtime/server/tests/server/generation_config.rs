//! What `generation_config.json` sets for requests that do not say themselves.

use serde_json::{Value, json};

use crate::support::{CHAT, COMPLETIONS, Server, copy_of_tiny_model, edit_json, with};

#[test]
fn generation_config_is_honoured_or_named_in_the_log() {
    let model = copy_of_tiny_model();
    let settings = json!({"do_sample": false, "max_new_tokens": 20, "no_repeat_ngram_size": 3});
    edit_json(&model.path().join("generation_config.json"), settings);
    let server = Server::start(model.path(), &["--max-model-len=64"]);
    assert!(server.log().contains("are not applied: no_repeat_ngram_size"), "{}", server.log());

    let chat = json!({"messages": [{"role": "user", "content": "Hi"}], "ignore_eos": true});
    let completion = json!({"prompt": "Hi", "ignore_eos": true});
    for (route, request) in [(CHAT, &chat), (COMPLETIONS, &completion)] {
        let reply = |changes: Value| server.reply(route, &with(request, changes));
        let length = |changes| reply(changes)["usage"]["completion_tokens"].take();
        assert_eq!(length(json!({})), 20);
        assert_eq!(length(json!({"max_tokens": 25})), 25);
        let greedy = reply(json!({"temperature": 0}))["choices"].take();
        assert_eq!(reply(json!({"seed": 1}))["choices"], greedy);
        assert_ne!(reply(json!({"seed": 1, "temperature": 2}))["choices"], greedy);
    }
    // Unlike a request's own `max_tokens`, the default gives way to a long prompt.
    let long = with(&completion, json!({"prompt": vec![1; 60]}));
    assert_eq!(server.reply(COMPLETIONS, &long)["usage"]["completion_tokens"], 4);
}
