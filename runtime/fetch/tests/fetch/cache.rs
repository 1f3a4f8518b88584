//! Caches that are shared, full or read-only.

use std::fs::{self, Permissions};
use std::io::{BufRead, BufReader};
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};

use inferrum_fetch::ErrorKind::{Cache, DiskFull};
use inferrum_testing::{SHARDS, printed_folder, testdata, walk, with_mounts};
use tempfile::TempDir;

use crate::parts::{MIB, Origin, PADDING, PROGRAM, Running, assert_same_files, large_model, says};

/// Ids like OpenShift's, which no passwd file has.
const GROUP: u32 = 1_000_680_000;

from_hub_and_s3!(
    replicas_that_start_together_download_once,
    #[ignore = "needs root to change users"]
    users_with_a_common_group_finish_each_others_work,
    #[ignore = "needs root to change users"]
    a_user_without_a_home_gets_a_private_cache,
    #[ignore = "needs user namespaces"]
    a_full_disk_is_reported_with_its_folder,
    #[ignore = "needs user namespaces"]
    a_read_only_cache_serves_what_it_has,
    a_file_that_was_damaged_in_the_cache_is_fetched_again,
);

/// Runs the binary as other users. Only root can; anyone else stays who they are.
struct Users(TempDir);

impl Users {
    /// The build folder may be closed to others.
    fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        // By another process, since a child of this one could keep the copy open for writing.
        let mut copy = Command::new("cp");
        assert!(copy.arg(PROGRAM).arg(folder.path()).status().unwrap().success());
        let users = Self(folder);
        fs::set_permissions(users.0.path(), Permissions::from_mode(0o755)).unwrap();
        assert!(users.are_real() || std::env::var_os("CI").is_none(), "CI must run as root");
        users
    }

    fn are_real(&self) -> bool {
        self.0.path().metadata().unwrap().uid() == 0
    }

    fn run(&self, user: u32, command: &Command) -> Command {
        let mut copy = Command::new(self.0.path().join("fetch-model"));
        copy.env_clear().envs(command.get_envs().filter_map(|(name, value)| Some((name, value?))));
        copy.args(command.get_args()).current_dir("/");
        if self.are_real() {
            copy.uid(GROUP + user).gid(GROUP);
        }
        copy
    }
}

fn replicas_that_start_together_download_once(origin: Origin) {
    let model = large_model(1);
    origin.publish(model.path());
    let bytes = origin.bytes_during(|| {
        let start = |()| Running(origin.download().stdout(Stdio::piped()).spawn().unwrap());
        for replica in [(); 4].map(start) {
            assert_same_files(&replica.finish().0, model.path());
        }
    });
    assert!(bytes < PADDING[0] + PADDING[1] + MIB, "{bytes}");
}

fn users_with_a_common_group_finish_each_others_work(origin: Origin) {
    let (users, volume) = (Users::new(), origin.volume.path());
    // As the kubelet leaves a volume for an fsGroup.
    chown(volume, None, users.are_real().then_some(GROUP)).unwrap();
    fs::set_permissions(volume, Permissions::from_mode(0o2770)).unwrap();
    let model = large_model(1);
    origin.publish(model.path());

    let first = origin.held_after(MIB, &mut users.run(1, &origin.download()));
    let mut second = users.run(2, &origin.download());
    let mut second = Running(second.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap());
    let mut log = BufReader::new(second.0.stderr.take().unwrap()).lines();
    assert!(log.any(|line| line.unwrap().contains("waiting for another process")));
    drop(first);
    origin.release();
    assert_same_files(&second.finish().0, model.path());

    origin.publish(&testdata("tiny-llama"));
    assert_same_files(
        &printed_folder(&mut users.run(3, &origin.download())),
        &testdata("tiny-llama"),
    );
    for path in walk(volume) {
        assert_eq!(path.metadata().unwrap().mode() & 0o062, 0o060, "{}", path.display());
    }
}

fn a_user_without_a_home_gets_a_private_cache(origin: Origin) {
    let (users, temporary) = (Users::new(), origin.volume.path());
    fs::set_permissions(temporary, Permissions::from_mode(0o1777)).unwrap();
    origin.publish(&testdata("tiny-llama"));
    // A container's runtime sets HOME to a folder that such a user cannot write.
    for (user, home) in [(1, Some("/proc")), (2, None)] {
        let mut download = users.run(user, &origin.download());
        download.env_remove("HF_HOME").env_remove("XDG_CACHE_HOME").env("TMPDIR", temporary);
        // A developer has a home in the passwd file.
        download.envs(home.or((!users.are_real()).then_some("/none")).map(|home| ("HOME", home)));
        let snapshot = printed_folder(&mut download);
        let private = snapshot.ancestors().find(|path| path.parent() == Some(temporary)).unwrap();
        assert_eq!(private.metadata().unwrap().mode() & 0o777, 0o700);
    }
}

fn a_full_disk_is_reported_with_its_folder(origin: Origin) {
    origin.publish(large_model(1).path());
    let volume = origin.volume.path().display();
    // Too small for the weights, for the small files, and for the folders.
    for limit in ["size=20m", "size=8k", "nr_inodes=3"] {
        let mounts = format!("mount -t tmpfs -o {limit} tmpfs {volume}");
        let mut download = with_mounts(&mounts, &origin.download());
        says(&mut download, DiskFull, &format!("the disk is full, at {volume}/"));
    }
}

fn a_read_only_cache_serves_what_it_has(origin: Origin) {
    origin.publish(&testdata("tiny-llama"));
    let volume = origin.volume.path().display();
    let mounts = format!("mount --bind {volume} {volume}; mount -o remount,bind,ro {volume}");
    let mut read_only = with_mounts(&mounts, &origin.download());
    says(&mut read_only, Cache, &format!("cannot use the cache at {volume}/"));
    assert_eq!(printed_folder(&mut origin.download()), printed_folder(&mut read_only));
}

fn a_file_that_was_damaged_in_the_cache_is_fetched_again(origin: Origin) {
    origin.publish(&testdata("tiny-llama"));
    let snapshot = printed_folder(&mut origin.download());
    let blob = |name| Path::canonicalize(&snapshot.join(name)).unwrap();
    fs::write(blob(SHARDS[0]), "cut").unwrap();
    fs::remove_file(blob(SHARDS[1])).unwrap();
    assert_same_files(&printed_folder(&mut origin.download()), &testdata("tiny-llama"));
}
