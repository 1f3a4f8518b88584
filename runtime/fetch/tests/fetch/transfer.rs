//! Downloads over a network that is slow, drops connections or is down.

use std::fs;
use std::io::{BufRead, BufReader};

use inferrum_fetch::ErrorKind::Unavailable;
use inferrum_testing::{copy_of_tiny_model, eventually, printed_folder, testdata};
use serde_json::Value;

use crate::parts::{MIB, Origin, PADDING, assert_same_files, large_model, says};

const ALL: usize = PADDING[0] + PADDING[1];

from_hub_and_s3!(
    only_the_files_that_are_used_are_fetched_and_only_once,
    files_and_their_pieces_travel_together_and_progress_is_logged,
    a_connection_that_is_cut_goes_on_where_it_was,
    a_killed_download_is_not_taken_for_whole_and_is_resumed,
    killed_downloads_leave_no_growing_litter,
    a_warm_cache_serves_during_an_outage,
);

fn only_the_files_that_are_used_are_fetched_and_only_once(origin: Origin) {
    let model = copy_of_tiny_model();
    for unused in ["pytorch_model.bin", "consolidated.safetensors"] {
        fs::write(model.path().join(unused), vec![1; MIB]).unwrap();
    }
    origin.publish(model.path());
    let download =
        || assert_same_files(&printed_folder(&mut origin.download()), &testdata("tiny-llama"));
    assert!(origin.bytes_during(download) < MIB);
    // Less than the smaller shard.
    assert!(origin.bytes_during(download) < 40_000);
}

fn files_and_their_pieces_travel_together_and_progress_is_logged(origin: Origin) {
    let model = large_model(1);
    origin.publish(model.path());
    let mut download = origin.held_after(MIB, &mut origin.download());
    // One file has at most four connections.
    eventually("both shards are on their way", || origin.relay.with(|traffic| traffic.held > 4));

    let mut log = BufReader::new(download.0.stderr.take().unwrap()).lines();
    let lines = log.by_ref().map(|line| serde_json::from_str::<Value>(&line.unwrap()).unwrap());
    let bytes =
        |line: Value| Some((line["downloaded_bytes"].as_u64()?, line["total_bytes"].as_u64()?));
    let mut reports = lines.filter_map(bytes).filter(|&(_, total)| total > ALL as u64);
    let first = reports.next().unwrap().0;
    origin.relay.with(|traffic| traffic.hold_at = Some(10 * MIB));
    let later = reports.map(|(done, _)| done).find(|&done| done > 9 * MIB as u64).unwrap();
    assert!(first < 2 * MIB as u64 && later < 11 * MIB as u64, "{first}, {later}");
    origin.release();
    assert_same_files(&download.finish().0, model.path());
}

fn a_connection_that_is_cut_goes_on_where_it_was(origin: Origin) {
    let model = large_model(1);
    origin.publish(model.path());
    // A piece takes more attempts than one failure is given.
    origin.relay.with(|traffic| traffic.cut_after = Some(600_000));
    let download = || assert_same_files(&printed_folder(&mut origin.download()), model.path());
    assert!(origin.bytes_during(download) < ALL + ALL / 10);
}

fn a_killed_download_is_not_taken_for_whole_and_is_resumed(origin: Origin) {
    let model = large_model(1);
    origin.publish(model.path());
    drop(origin.held_after(36 * MIB, &mut origin.download()));
    origin.relay.with(|traffic| traffic.is_down = true);
    origin.release();
    says(&mut origin.download(), Unavailable, "cannot read from");

    origin.relay.with(|traffic| traffic.is_down = false);
    let download = || assert_same_files(&printed_folder(&mut origin.download()), model.path());
    // Of the 36 MiB, no more than four pieces of one shard and all of the other were under way.
    assert!(origin.bytes_during(download) < ALL - 11 * MIB);
    assert_eq!(origin.unfinished_files().len(), 0);
}

fn killed_downloads_leave_no_growing_litter(origin: Origin) {
    for seed in [1, 1, 2, 3] {
        origin.publish(large_model(seed).path());
        drop(origin.held_after(MIB, &mut origin.download()));
        origin.release();
        let unfinished = origin.unfinished_files();
        assert!((1..=2).contains(&unfinished.len()), "{unfinished:?}");
    }
    origin.publish(&testdata("tiny-llama"));
    assert_same_files(&printed_folder(&mut origin.download()), &testdata("tiny-llama"));
    assert_eq!(origin.unfinished_files().len(), 0);
}

fn a_warm_cache_serves_during_an_outage(origin: Origin) {
    origin.publish(&testdata("tiny-llama"));
    let warm = printed_folder(&mut origin.download());
    // Half of a newer revision does not get in the way.
    origin.publish(large_model(1).path());
    drop(origin.held_after(MIB, &mut origin.download()));
    origin.relay.with(|traffic| traffic.is_down = true);
    origin.release();

    assert_eq!(printed_folder(&mut origin.download()), warm);
    assert_same_files(&warm, &testdata("tiny-llama"));
}

#[test]
fn a_mirror_that_ignores_ranges_is_read_in_one_piece() {
    let (origin, model) =
        (Origin { model: "org/no-ranges".into(), ..Origin::hub() }, large_model(1));
    origin.publish(model.path());
    assert_same_files(&printed_folder(&mut origin.download()), model.path());
}

#[test]
fn a_connection_that_stands_still_is_replaced() {
    let (origin, model) = (Origin::hub(), large_model(1));
    origin.publish(model.path());
    let download = origin.held_after(MIB, origin.download().env("HF_HUB_DOWNLOAD_TIMEOUT", "1"));
    eventually("more connections than pieces", || origin.relay.with(|traffic| traffic.held > 7));
    origin.release();
    let (folder, log) = download.finish();
    assert!(log.contains("sent nothing for 1 s; trying again"), "{log}");
    assert_same_files(&folder, model.path());
}
