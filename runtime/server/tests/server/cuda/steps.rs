//! How steps are padded, replayed and reported.

use serde_json::{Value, json};

use crate::support::{COMPLETIONS, Emulator, Server, small_model, with};

fn request(prompt: usize, max_tokens: usize) -> Value {
    json!({"prompt": vec![7; prompt], "max_tokens": max_tokens, "ignore_eos": true, "temperature": 0})
}

fn column(server: &Server, name: &str) -> Value {
    server.iterations().iter().map(|step| step[name].clone()).collect()
}

#[test]
#[ignore = "needs the CUDA emulator"]
fn a_replayed_step_is_one_upload_one_launch_and_one_download_and_two_are_in_flight() {
    const SUBMIT: [&str; 6] = [
        "cuCtxSetCurrent",
        "cuEventRecord",
        "cuMemcpyHtoDAsync_v2",
        "cuGraphLaunch",
        "cuMemcpyDtoHAsync_v2",
        "cuEventRecord",
    ];
    const WAIT: [&str; 3] = ["cuCtxSetCurrent", "cuEventSynchronize", "cuEventElapsedTime"];
    let (emulator, model) = (Emulator::new().traced(), small_model());
    let server = emulator.start(model.path(), &[]);
    emulator.take_calls();
    let penalties =
        json!({"repetition_penalty": 2, "frequency_penalty": 1, "logit_bias": {"7": 1}});
    for processors in [json!({}), penalties] {
        server.reply(COMPLETIONS, &with(&request(21, 3), processors));
        assert_eq!(
            emulator.take_calls(),
            [&SUBMIT[..], &SUBMIT, &WAIT, &SUBMIT, &WAIT, &WAIT].concat()
        );
    }
}

#[test]
#[ignore = "needs the CUDA emulator"]
fn steps_are_padded_to_their_bucket_and_padding_counts_in_no_request() {
    let model = small_model();
    for (flags, buckets, mode) in [
        (&[][..], json!([136, 16, 1]), "graph"),
        (&["--enforce-eager"], json!([null, null, null]), "eager"),
    ] {
        let emulator = Emulator::new().traced();
        let server =
            emulator.start(model.path(), &[flags, &["--max-num-batched-tokens=136"]].concat());
        server.reply(COMPLETIONS, &request(145, 2));
        assert_eq!(column(&server, "graph_bucket"), buckets);
        assert_eq!(column(&server, "padding_tokens"), json!([0, 7, 0]));
        assert_eq!(server.metric("inferrum_steps_total", &[mode]), 3.0);
        assert_eq!(server.metric("inferrum_graph_padding_tokens_total", &[]), 7.0);
        assert_eq!(server.metric("vllm:iteration_tokens_total_sum", &[]), 146.0);
        let graphs =
            emulator.take_calls().into_iter().filter(|call| call == "cuGraphInstantiateWithFlags");
        assert_eq!(graphs.count(), if mode == "graph" { 20 } else { 0 });
    }
}

#[test]
#[ignore = "needs the CUDA emulator"]
fn a_step_that_mixes_a_prompt_with_decoding_is_replayed_too() {
    let (emulator, model) = (Emulator::new(), small_model());
    let server = emulator.start(model.path(), &[]);
    let decoding = server.send_and_hold(COMPLETIONS, &request(2, 30_000));
    server.wait_for_requests(1, 0);
    server.reply(COMPLETIONS, &request(50, 1));
    drop(decoding);
    let steps = server.iterations();
    let mixed = steps.iter().find(|step| step["num_ctx_tokens"] == 50).unwrap();
    let figures =
        ["num_generation_tokens", "graph_bucket", "padding_tokens"].map(|name| &mixed[name]);
    assert_eq!(figures, [1, 56, 5]);
    assert_eq!(server.metric("inferrum_steps_total", &["eager"]), 0.0);
}
