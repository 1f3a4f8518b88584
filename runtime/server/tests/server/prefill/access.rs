//! Whose prompts a pool takes.

use std::fs;

use super::{POOL, choices, decode_worker_of, long, relay_to, remote_prefills};
use crate::support::{KEY, Server, Wire, eventually, testdata};

#[test]
fn a_pool_refuses_a_decode_worker_that_names_another_service() {
    let pool = Server::tiny(&[POOL, "--service-id=team/chat"]);
    let relay = relay_to(&pool);
    for (flags, expected) in [
        (&["--service-id=team/chat"][..], [1, 0]),
        (&[], [1, 0]),
        (&["--service-id=other/chat"], [0, 1]),
    ] {
        let decode = decode_worker_of(&relay, &testdata("tiny-llama"), flags);
        choices(&decode, &long(0));
        assert_eq!(remote_prefills(&decode), expected, "{flags:?}");
        if expected[1] > 0 {
            eventually("it says why", || decode.log().contains(r#"pool of "team/chat", not of"#));
        }
    }
}

#[test]
fn one_key_in_common_is_enough_for_a_transfer() {
    let folder_with = |keys: &[&str]| {
        let folder = tempfile::tempdir().unwrap();
        keys.iter().for_each(|key| fs::write(folder.path().join(key), key).unwrap());
        (format!("--api-key-dir={}", folder.path().display()), folder)
    };
    let (flag, _folder) = folder_with(&["a", KEY, "z"]);
    for (of_pool, expected) in [("a", [1, 0]), ("z", [1, 0]), ("other", [0, 1])] {
        let (pool_flag, _pool_folder) = folder_with(&[of_pool]);
        let pool = Server::tiny(&[POOL, &pool_flag]);
        assert_eq!(pool.connect().exchange("POST /prefill", "", "").status, 401);
        let relay = relay_to(&pool);
        let decode = decode_worker_of(&relay, &testdata("tiny-llama"), &[&flag]);
        choices(&decode, &long(0));
        assert_eq!(remote_prefills(&decode), expected, "{of_pool}");
    }
}
