//! Templates mean what they mean in `transformers`, and cannot end the process.

use serde_json::json;

use crate::support::{Model, read_json, testdata};

#[test]
fn templates_render_as_in_transformers() {
    let cases = read_json(&testdata("chat/references/templates.json"));
    let mut differences = Vec::new();
    for case in cases.as_array().unwrap() {
        let template = case["template"].as_str().unwrap();
        let model = Model::with_template("granite", template);
        let text = model.try_prepare(&json!({})).map(|prepared| model.show(&prepared.prompt));
        if text.as_deref().ok() != case["text"].as_str() {
            differences.push(format!("{template}\n  gives {text:?}\n  not {}", case["text"]));
        }
    }
    assert!(differences.is_empty(), "{}", differences.join("\n"));
}

#[test]
fn a_chain_that_would_overflow_the_compilers_stack_is_refused_at_start() {
    let chains = [
        ("{{ ", "1+", "1 }}"),
        ("{{ ", "not ", "a }}"),
        ("{{ ", "- ", "1 }}"),
        ("{{ a", ".b", " }}"),
        ("{{ a", "|e", " }}"),
        ("{{ ", "1 if a else ", "1 }}"),
        ("{% if a %}", "{% elif a %}", "{% endif %}"),
    ];
    for (start, link, end) in chains {
        let template = [start, &link.repeat(200_000), end].concat();
        let error = Model::try_edited("hermes", |_, it| it.chat_template = Some(template));
        let error = format!("{:#}", error.err().unwrap());
        assert!(error.contains("more than 30000 names and operators"), "{link}: {error}");
    }
}

#[test]
fn the_longest_chain_that_is_allowed_compiles() {
    for (link, times, wanted) in
        [("not ", 29_996, "True"), ("1+", 29_996, "29997"), ("0 if 0 else ", 14_998, "1")]
    {
        let template = format!("{{{{ {}1 }}}}", link.repeat(times));
        assert_eq!(Model::with_template("hermes", &template).prompt(&json!({})), wanted);
    }
}

#[test]
fn the_most_branches_that_are_allowed_compile() {
    let template =
        ["{% if 0 %}", &"{% elif 0 %}".repeat(29_997), "{% else %}a{% endif %}"].concat();
    assert_eq!(Model::with_template("hermes", &template).prompt(&json!({})), "a");
}

#[test]
fn a_large_table_in_a_template_compiles() {
    let template = format!("{{{{ [{}] | length }}}}", "'a', ".repeat(40_000));
    assert_eq!(Model::with_template("hermes", &template).prompt(&json!({})), "40000");
}

/// The template runs only for a request that asks for it, and so not at start.
fn refusal_of(statements: &str) -> String {
    let template = format!("{{% if run %}}{statements}{{% endif %}}");
    let request = json!({"chat_template_kwargs": {"run": true}});
    Model::with_template("hermes", &template).refusal(&request).problem
}

fn repeated(times: usize, next: &str, last: &str) -> String {
    format!(
        "{{% set s = namespace(x=['a' * 1000]) %}}{{% for _ in range({times}) %}}\
         {{% set s.x = {next} %}}{{% endfor %}}{{{{ {last} }}}}"
    )
}

#[test]
fn a_value_that_would_overflow_the_stack_is_refused_as_it_is_built() {
    for next in ["[s.x]", "(s.x,)", "{'a': s.x}", "dict(a=s.x)", "s.x | batch(1)", "s.x | zip"] {
        let problem = refusal_of(&repeated(99_999, next, "s.x | tojson"));
        assert!(problem.contains("more than 200 deep"), "{next}: {problem}");
    }
    for next in ["s", "[s]", "namespace(x=s.x)", "loop"] {
        let problem = refusal_of(&repeated(99_999, next, "s.x"));
        assert!(problem.contains("stores a namespace or a loop"), "{next}: {problem}");
    }
    let endless = refusal_of("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}");
    assert!(endless.contains("recursion limit"), "{endless}");
}

#[test]
fn a_long_chain_of_lazy_iterators_does_not_overflow_the_stack() {
    let template = repeated(20_000, "s.x[:] | chain", "s.x | length");
    let model = Model::with_template("hermes", &format!("{{% if run %}}{template}{{% endif %}}"));
    assert_eq!(model.prompt(&json!({"chat_template_kwargs": {"run": true}})), "1");
}

#[test]
fn a_value_that_would_fill_the_memory_is_refused_as_it_is_built() {
    for statements in [
        repeated(40, "[s.x, s.x]", "s.x | tojson"),
        repeated(40, "s.x + s.x", "s.x"),
        repeated(40, "[s.x] * 2", "s.x | pprint"),
        "{% macro f(x) %}{{ f([x, x]) }}{% endmacro %}{{ f('a' * 1000) }}".to_owned(),
        "{{ 'a'.center(99999999999) }}".to_owned(),
        "{{ '\t'.expandtabs(99999999999) }}".to_owned(),
        "{{ '{:99999999999}'.format(1) }}".to_owned(),
        "{{ ('{0}' * 99999).format('a' * 99999) }}".to_owned(),
        "{{ [1] | tojson(indent=99999999999) }}".to_owned(),
    ] {
        let problem = refusal_of(&statements);
        assert!(problem.contains("a value of over 32 MiB"), "{statements}: {problem}");
    }
    let problem = refusal_of("{{ '%99999999999d' % 1 }}");
    assert!(problem.contains("out of fuel"), "{problem}");
}

#[test]
fn an_error_gives_its_line_in_the_template() {
    let problem = refusal_of("{{ [1] ~ 'a' }}\n\n{{ raise_exception('No!') }}");
    assert!(problem.ends_with("No! (in chat template:3)"), "{problem}");
}
