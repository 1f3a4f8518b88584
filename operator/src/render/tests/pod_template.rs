use super::*;

fn with_runtime(mut runtime: Value) -> Value {
    runtime["name"] = json!("runtime");
    json!({"spec": {"containers": [runtime]}})
}

#[test]
fn the_services_template_is_above_its_fields_which_are_above_the_defaults() {
    let variable = |name: &str, value: &str| json!({"name": name, "value": value});
    let mut defaults = with_runtime(json!({
        "image": "default:1",
        "env": [variable("HTTPS_PROXY", "a"), {"name": "B", "valueFrom": {"fieldRef": {}}}],
        "resources": {"requests": {"cpu": "1", "memory": "1Gi"}},
    }));
    defaults["spec"]["tolerations"] = json!([{"key": "a"}]);
    defaults["spec"]["nodeSelector"] = json!({"pool": "a", "zone": "a"});
    let mut own = with_runtime(
        json!({"env": [variable("B", "own")], "readinessProbe": {"periodSeconds": 9}}),
    );
    own["spec"]["containers"]
        .as_array_mut()
        .unwrap()
        .insert(0, json!({"name": "sidecar", "image": "a"}));
    own["spec"]["tolerations"] = json!([{"key": "a"}, {"key": "b"}]);
    own["spec"]["nodeSelector"] = json!({"pool": "b", "zone": null});
    own["spec"]["volumes"] = json!([{"name": "tmp", "hostPath": {"path": "/a"}}]);

    let spec = json!({"podTemplate": own, "image": "own:2", "resources": {"requests": {"cpu": 2}}});
    let objects = render_with(&Settings { pod_template: defaults, ..settings() }, spec).unwrap();
    let (pod, runtime) = (&template(&objects)["spec"], container(&objects));
    assert_eq!(pod["containers"][1], json!({"name": "sidecar", "image": "a"}));
    assert_eq!(pod["tolerations"], json!([{"key": "a"}, {"key": "b"}]));
    assert_eq!(pod["nodeSelector"], json!({"pool": "b", "zone": "a"}));
    assert_eq!(pod["volumes"][1], json!({"name": "tmp", "hostPath": {"path": "/a"}}));
    assert_eq!(runtime["image"], "own:2");
    assert_eq!(runtime["resources"], json!({"requests": {"cpu": "2", "memory": "1Gi"}}));
    assert_eq!(
        runtime["env"].as_array().unwrap()[2..],
        [variable("HTTPS_PROXY", "a"), variable("B", "own")]
    );
    assert_eq!(runtime["readinessProbe"]["periodSeconds"], 9);
    assert_eq!(runtime["readinessProbe"]["httpGet"]["path"], "/health");
}

#[test]
fn nulls_and_empty_lists_take_nothing_away() {
    let mut spec = json!({"apiKeySecretRef": {"name": "a", "key": "b"}, "resources": {"limits": {"nvidia.com/gpu": 1}}});
    let plain = rendered(spec.clone());
    spec["podTemplate"] =
        with_runtime(json!({"env": null, "resources": null, "volumeMounts": [], "args": []}));
    spec["podTemplate"]["spec"]["tolerations"] = Value::Null;
    assert_eq!(template(&rendered(spec)), template(&plain));
}

#[test]
fn a_handler_replaces_ours_and_a_grace_period_may_only_grow() {
    let hook = json!({"preStop": {"exec": {"command": ["a"]}}});
    let objects = rendered(json!({"podTemplate": with_runtime(json!({"lifecycle": hook}))}));
    assert_eq!(container(&objects)["lifecycle"], hook);

    let grace = |seconds| {
        try_render(json!({"podTemplate": {"spec": {"terminationGracePeriodSeconds": seconds}}}))
    };
    assert!(grace(310).is_ok() && grace(309).unwrap_err().to_string().contains("drainSeconds"));
}

#[test]
fn no_template_changes_the_labels_and_annotations_that_metrics_rest_on() {
    let plain = rendered(json!({}));
    for replacement in [json!("other"), Value::Null] {
        let mut metadata = template(&plain)["metadata"].clone();
        for map in metadata.as_object_mut().unwrap().values_mut() {
            map.as_object_mut()
                .unwrap()
                .values_mut()
                .for_each(|value| *value = replacement.clone());
        }
        metadata["annotations"].as_object_mut().unwrap().remove("serving.inferrum.dev/template");
        assert_eq!(
            template(&rendered(json!({"podTemplate": {"metadata": metadata}}))),
            template(&plain)
        );
    }
}

#[test]
fn a_template_that_would_take_the_port_or_the_arguments_stalls_by_name() {
    let sidecar = |port| json!({"spec": {"initContainers": [{"name": "proxy", "ports": [port]}]}});
    for (overlay, named) in [
        (with_runtime(json!({"args": ["--port=1"]})), "command or args"),
        (with_runtime(json!({"command": ["sh"]})), "command or args"),
        (with_runtime(json!({"ports": [{"name": "http", "containerPort": 1}]})), "port named http"),
        (with_runtime(json!({"ports": 1})), "ports as a list"),
        (
            with_runtime(json!({"resources": {"limits": {"nvidia.com/gpu": 1}}})),
            "use spec.resources",
        ),
        (
            with_runtime(json!({"resources": {"limits": {"memory": "4GB"}}})),
            "containers[0].resources.limits.memory must be a quantity",
        ),
        (
            with_runtime(json!({"readinessProbe": {"httpGet": {"path": "/v2/health"}}})),
            "only the timing",
        ),
        (sidecar(json!({"containerPort": 8000})), "container proxy may not declare port 8000"),
        (json!({"metadata": {"labels": "a"}}), "metadata.labels must be a map"),
        (json!({"metadata": 5}), "metadata must be a map"),
        (json!({"spec": 1}), "spec must be a map"),
        (json!({"spec": {"containers": {"name": "runtime"}}}), "spec.containers must be a list"),
    ] {
        let own = try_render(json!({"podTemplate": overlay})).unwrap_err();
        assert!(own.stalls() && own.to_string().starts_with("spec.podTemplate: "), "{own}");
        let default =
            render_with(&Settings { pod_template: overlay, ..settings() }, json!({})).unwrap_err();
        assert!(
            default.to_string().contains("default") && default.to_string().contains(named),
            "{default}"
        );
    }
}

/// Each value in turn, at every depth, is replaced by one of every other kind.
#[test]
fn no_shape_of_template_panics_or_loses_the_port() {
    fn pointers(prefix: String, value: &Value) -> Vec<String> {
        let children: Vec<_> = match value {
            Value::Object(fields) => {
                fields.iter().map(|(key, value)| (key.replace('/', "~1"), value)).collect()
            }
            Value::Array(items) => {
                items.iter().enumerate().map(|(at, item)| (at.to_string(), item)).collect()
            }
            _ => Vec::new(),
        };
        let below = children
            .into_iter()
            .flat_map(|(key, value)| pointers(format!("{prefix}/{key}"), value));
        below.chain([prefix.clone()]).collect()
    }
    let plain = rendered(json!({}));
    let mut whole = template(&plain).clone();
    whole["spec"]["containers"][0]
        .as_object_mut()
        .unwrap()
        .retain(|field, _| !["args", "command", "ports"].contains(&&**field));
    whole["spec"]["containers"][0]["readinessProbe"]["httpGet"].take();
    let mut merged = 0;
    for pointer in pointers(String::new(), &whole).iter().filter(|pointer| !pointer.is_empty()) {
        for other in [
            json!(null),
            json!(1),
            json!("a"),
            json!([]),
            json!([1, null]),
            json!({}),
            json!({"a": []}),
        ] {
            let mut overlay = whole.clone();
            *overlay.pointer_mut(pointer).unwrap() = other;
            let settings = Settings { pod_template: overlay.clone(), ..settings() };
            let Ok(objects) = render_with(&settings, json!({"podTemplate": overlay})) else {
                continue;
            };
            for field in ["name", "command", "args", "ports"] {
                assert_eq!(container(&objects)[field], container(&plain)[field], "{pointer}");
            }
            merged += 1;
        }
    }
    assert!(merged > 300, "{merged}");
}
