//! What is particular to S3. Every command has credentials or asks for anonymous access.

use std::fs;
use std::sync::mpsc;

use axum::extract::RawQuery;
use inferrum_fetch::ErrorKind::{AccessDenied, InvalidSettings, NotFound};
use inferrum_testing::{SHARDS, copy_of_tiny_model, printed_folder, testdata};

use crate::parts::{
    Bucket, KEYS, MIB, Origin, PADDING, Store, Tls, assert_same_files, large_model, says,
};

fn bucket(origin: &Origin) -> &Bucket {
    let Store::S3(store) = &origin.store else { unreachable!() };
    store
}

#[test]
#[ignore = "needs SeaweedFS"]
fn a_changed_object_makes_a_new_snapshot_and_leaves_the_old_one() {
    let (origin, model) = (Origin::s3(), large_model(1));
    origin.publish(model.path());
    let old = printed_folder(&mut origin.download());
    assert!(old.starts_with(origin.volume.path().join("inferrum/s3")), "{old:?}");
    origin.publish(model.path());
    assert_eq!(printed_folder(&mut origin.download()), old, "the same contents, uploaded again");

    // The same size, other contents.
    fs::copy(large_model(2).path().join(SHARDS[1]), model.path().join(SHARDS[1])).unwrap();
    fs::remove_file(model.path().join("generation_config.json")).unwrap();
    bucket(&origin).delete("tiny/generation_config.json");
    origin.publish(model.path());
    let download = || assert_same_files(&printed_folder(&mut origin.download()), model.path());
    assert!(origin.bytes_during(download) < PADDING[1] + MIB);
    assert_same_files(&old, large_model(1).path());
}

#[test]
#[ignore = "needs SeaweedFS"]
fn objects_that_are_replaced_during_a_download_are_not_mixed() {
    let (origin, newer) = (Origin::s3(), large_model(2));
    origin.publish(large_model(1).path());
    let download = origin.held_after(20 * MIB, &mut origin.download());
    origin.publish(newer.path());
    origin.release();
    let (folder, log) = download.finish();
    assert!(log.contains("changed during the download"), "{log}");
    assert_same_files(&folder, newer.path());
    assert_eq!(origin.unfinished_files().len(), 0);
}

#[test]
#[ignore = "needs SeaweedFS"]
fn a_prefix_is_a_whole_folder_of_any_name() {
    let (mut origin, other) = (Origin::s3(), copy_of_tiny_model());
    fs::write(other.path().join("generation_config.json"), "{}").unwrap();
    let tiny = testdata("tiny-llama");
    let cases = [
        ("", "", tiny.as_path()),
        ("/a/", "a/", other.path()),
        ("/a b/v1+ü", "a%20b/v1%2B%C3%BC/", &tiny),
    ];
    cases.iter().for_each(|(_, prefix, files)| bucket(&origin).upload(files, prefix));
    for (prefix, _, files) in cases {
        origin.model = format!("s3://{}{prefix}", bucket(&origin).name);
        assert_same_files(&printed_folder(&mut origin.download()), files);
    }
}

#[test]
#[ignore = "needs SeaweedFS"]
fn what_the_store_refuses_is_explained() {
    let mut origin = Origin::s3();
    origin.publish(&testdata("tiny-llama"));
    // A warm cache does not hide a refusal.
    printed_folder(
        origin.download().env("AWS_SECRET_ACCESS_KEY", "secret\n").env("AWS_SESSION_TOKEN", ""),
    );
    for (name, value, cause) in [
        (
            "AWS_SECRET_ACCESS_KEY",
            "wrong",
            "denied (SignatureDoesNotMatch): check AWS_ACCESS_KEY_ID",
        ),
        ("AWS_ACCESS_KEY_ID", "wrong", "access is denied (InvalidAccessKeyId)"),
        ("AWS_SKIP_SIGNATURE", "true", "denied (AccessDenied): AWS_SKIP_SIGNATURE asks for"),
        ("AWS_SECRET_ACCESS_KEY", "", "Missing SecretAccessKey"),
        ("AWS_ACCESS_KEY_ID", "a\nb", "AWS_ACCESS_KEY_ID has invalid characters"),
        ("AWS_REGION", "us east", "AWS_REGION has invalid characters"),
        ("AWS_ENDPOINT_URL", "127.0.0.1:1", "AWS_ENDPOINT_URL is no http:// or https:// URL"),
    ] {
        let kind = if cause.contains("denied") { AccessDenied } else { InvalidSettings };
        says(origin.download().env(name, value), kind, cause);
    }
    bucket(&origin).delete(&format!("tiny/{}", SHARDS[0]));
    for (model, cause) in [
        (origin.model.clone(), "it has no model-00001-of-00002.safetensors"),
        (origin.model.replace("tiny", "tin"), "/tin: there is no config.json"),
        ("s3://none/tiny".to_owned(), "there is no such bucket"),
    ] {
        origin.model = model;
        says(&mut origin.download(), NotFound, cause);
    }
}

#[test]
#[ignore = "needs SeaweedFS"]
fn a_public_bucket_needs_no_keys() {
    let origin = Origin::in_bucket(Bucket::public());
    origin.publish(&testdata("tiny-llama"));
    let mut download = origin.download();
    download.env("AWS_SKIP_SIGNATURE", "true").env_remove(KEYS[0].0).env_remove(KEYS[1].0);
    assert_same_files(&printed_folder(&mut download), &testdata("tiny-llama"));
}

#[test]
#[ignore = "needs SeaweedFS"]
fn a_web_identity_is_exchanged_for_keys_that_sign_for_the_region() {
    let origin = Origin::s3();
    origin.publish(&testdata("tiny-llama"));
    let (sender, queries) = mpsc::channel();
    let sts = axum::Router::new().fallback(async move |RawQuery(query), body: String| {
        sender.send(query.unwrap_or(body)).unwrap();
        format!(
            "<AssumeRoleWithWebIdentityResponse><AssumeRoleWithWebIdentityResult><Credentials>\
             <AccessKeyId>{}</AccessKeyId><SecretAccessKey>{}</SecretAccessKey>\
             <SessionToken></SessionToken><Expiration>2999-01-01T00:00:00Z</Expiration>\
             </Credentials></AssumeRoleWithWebIdentityResult></AssumeRoleWithWebIdentityResponse>",
            KEYS[0].1, KEYS[1].1
        )
    });
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let listener = runtime.block_on(tokio::net::TcpListener::bind("127.0.0.1:0")).unwrap();
    let tls = Tls::before(listener.local_addr().unwrap().port());
    runtime.spawn(axum::serve(listener, sts).into_future());

    let token = origin.volume.path().join("identity");
    fs::write(&token, "of-the-pod").unwrap();
    let mut download = origin.download();
    download.env_remove(KEYS[0].0).env_remove(KEYS[1].0).env("AWS_REGION", "eu-north-1");
    download.env("AWS_WEB_IDENTITY_TOKEN_FILE", token).env("AWS_ROLE_ARN", "reader");
    download.env("AWS_ENDPOINT_URL_STS", format!("https://127.0.0.1:{}", tls.port));
    printed_folder(download.env("AWS_CA_BUNDLE", &tls.authority));
    let query = queries.try_recv().unwrap();
    assert!(query.contains("WebIdentityToken=of-the-pod") && query.contains("RoleArn=reader"));
    let head = origin.relay.with(|traffic| traffic.heads[0].clone());
    assert!(head.contains("/eu-north-1/s3/aws4_request"), "{head}");
}
