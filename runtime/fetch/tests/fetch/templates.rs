//! The chat templates that lie outside `chat_template.jinja` and `tokenizer_config.json`.

use std::fs;
use std::path::{Path, PathBuf};

use inferrum_fetch::ErrorKind::{Cache, Unavailable};
use inferrum_fetch::{Error, while_unchanged};
use inferrum_testing::{copy_of_tiny_model, printed_folder, testdata, with_mounts};
use tempfile::TempDir;

use crate::parts::{Origin, Store, assert_same_files, says};

const TOOL_USE: &str = "additional_chat_templates/tool_use.jinja";
const RAG: &str = "additional_chat_templates/rag.jinja";
const OF_PROCESSOR: &str = "chat_template.json";

from_hub_and_s3!(
    every_chat_template_is_fetched_and_follows_changes,
    a_cache_without_the_extra_templates_opens_offline_and_gains_them_online,
    #[ignore = "needs user namespaces"]
    a_read_only_cache_without_the_extra_templates_is_served_while_it_is_current,
);

fn model_with_templates() -> TempDir {
    let model = copy_of_tiny_model();
    fs::create_dir(model.path().join("additional_chat_templates")).unwrap();
    for name in [TOOL_USE, RAG, OF_PROCESSOR] {
        fs::write(model.path().join(name), name).unwrap();
    }
    model
}

/// Publishes `model`, and leaves the cache as a release that knew no extra templates would.
fn cache_without_extra_templates(origin: &Origin, model: &Path) -> PathBuf {
    match origin.store {
        Store::Hub(_) => {
            origin.publish(model);
            let snapshot = printed_folder(&mut origin.download());
            fs::remove_dir_all(snapshot.join("additional_chat_templates")).unwrap();
            fs::remove_file(snapshot.join(OF_PROCESSOR)).unwrap();
            snapshot
        }
        // The snapshot's name is a digest of the objects that were known.
        Store::S3(_) => {
            origin.publish(&testdata("tiny-llama"));
            let snapshot = printed_folder(&mut origin.download());
            origin.publish(model);
            snapshot
        }
    }
}

fn every_chat_template_is_fetched_and_follows_changes(origin: Origin) {
    let model = model_with_templates();
    let unrelated = model.path().join("additional_chat_templates/notes.txt");
    fs::write(&unrelated, "not a template").unwrap();
    origin.publish(model.path());
    fs::remove_file(unrelated).unwrap();
    assert_same_files(&printed_folder(&mut origin.download()), model.path());

    fs::write(model.path().join(TOOL_USE), TOOL_USE.to_uppercase()).unwrap();
    origin.publish(model.path());
    assert_same_files(&printed_folder(&mut origin.download()), model.path());
}

fn a_cache_without_the_extra_templates_opens_offline_and_gains_them_online(origin: Origin) {
    let model = model_with_templates();
    let old = cache_without_extra_templates(&origin, model.path());
    origin.relay.with(|traffic| traffic.is_down = true);
    assert_eq!(printed_folder(&mut origin.download()), old);
    assert_eq!(printed_folder(origin.download().env("HF_HUB_OFFLINE", "1")), old);
    assert_same_files(&old, &testdata("tiny-llama"));

    origin.relay.with(|traffic| traffic.is_down = false);
    assert_same_files(&printed_folder(&mut origin.download()), model.path());
}

fn a_read_only_cache_without_the_extra_templates_is_served_while_it_is_current(origin: Origin) {
    let model = model_with_templates();
    let old = cache_without_extra_templates(&origin, model.path());
    let volume = origin.volume.path().display();
    let mounts = format!("mount --bind {volume} {volume}; mount -o remount,bind,ro {volume}");
    let mut read_only = with_mounts(&mounts, &origin.download());
    assert_eq!(printed_folder(&mut read_only), old);

    fs::write(model.path().join("generation_config.json"), "{}").unwrap();
    origin.publish(model.path());
    says(&mut read_only, Cache, "cannot use the cache");
}

#[test]
fn a_mirror_that_lists_no_folders_or_lists_wrong_paths_gives_the_templates_that_are_served() {
    let mut origin = Origin::hub();
    let model = model_with_templates();
    origin.publish(model.path());
    fs::remove_file(model.path().join(RAG)).unwrap();
    for mirror in ["no-tree", "html-tree", "wrong-tree"] {
        origin.model = format!("org/{mirror}");
        assert_same_files(&printed_folder(&mut origin.download()), model.path());
    }
    let Store::Hub(hub) = &origin.store else { unreachable!() };
    let requested = hub.take_requested();
    assert!(!requested.iter().any(|name| name.contains("outside")), "{requested:?}");
}

#[test]
fn a_template_that_changes_while_the_model_loads_is_reported() {
    let model = model_with_templates();
    let load = || Ok(fs::write(model.path().join(TOOL_USE), "another")?);
    let error: Error = while_unchanged(model.path(), load).unwrap_err().downcast().unwrap();
    assert_eq!(error.kind(), Unavailable);
    assert!(error.to_string().contains(TOOL_USE), "{error}");
}
