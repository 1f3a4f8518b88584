//! Which JSON a schema's grammar allows, and which schemas are refused.

use serde_json::{Value, json};

use crate::masks::allows;
use crate::support::{Model, read_json, testdata, with, with_schema};

/// Each case is a schema, texts that it allows, and texts that it does not, divided by ` | `.
#[track_caller]
fn check(cases: &[(Value, &str, &str)]) {
    let model = Model::of("llama3");
    for (schema, good, bad) in cases {
        for (texts, wanted) in [(good, true), (bad, false)] {
            for text in texts.split(" | ") {
                assert_eq!(allows(&model, &with_schema(schema), text), wanted, "{text}: {schema}");
            }
        }
    }
}

#[test]
fn numbers_stay_within_their_bounds_also_once_they_are_rounded() {
    check(&[
        (
            json!({"type": "number", "exclusiveMinimum": 0, "maximum": 0.5}),
            "0.5 | 0.50 | 0.0001",
            "0 | 0.0 | -0 | 0.51",
        ),
        (
            json!({"type": "number", "exclusiveMinimum": -1, "exclusiveMaximum": 1}),
            "0 | 0.9 | -0.99",
            "1 | -1.0 | 0.99999999999999999999",
        ),
        (json!({"minimum": 2, "exclusiveMinimum": true}), "2.1 | 3", "2 | 2.00000000000000000001"),
        (
            json!({"type": "integer", "exclusiveMinimum": 9007199254740992_i64, "maximum": u64::MAX}),
            "9007199254740993 | 18446744073709551615",
            "9007199254740992 | 18446744073709551616",
        ),
        (json!({"type": "number"}), "-1.5e+10 | 1e-300", "1e999 | 01"),
        (json!({"multipleOf": 0.07, "maximum": 1}), "0.14 | -7", "0.15 | 1.05"),
    ]);
}

#[test]
fn a_divisor_may_be_large_or_small() {
    let multiple = |json_type, divisor: Value| json!({"type": json_type, "multipleOf": divisor});
    check(&[
        (multiple("integer", json!(3_600_000)), "0 | 7200000 | -3600000", "36 | 7300000"),
        (multiple("number", json!(86_400)), "172800", "86400.5 | 864"),
        (multiple("integer", json!(1_000_000_000)), "0 | 12000000000", "1200000000"),
        (multiple("integer", json!(4096)), "12288", "12289"),
        (multiple("number", json!(1e-10)), "3 | 0.0000000007", "0.00000000007"),
        (
            json!({"type": "integer", "multipleOf": 1000, "minimum": 1, "maximum": 86_400_000}),
            "1000 | 86400000",
            "0 | 1001 | 86401000",
        ),
        (
            json!({"type": "number", "multipleOf": 10_007, "minimum": -10_007.5, "maximum": 1e6}),
            "-10007 | 0 | 990693",
            "-20014 | 10008 | 1000700",
        ),
        (json!({"enum": [0, 20, 200, 2000.5], "multipleOf": 200}), "0 | 200", "20 | 2000.5"),
        // No 64 bits hold this multiple, so a validator that rounds it must not be asked.
        (multiple("integer", json!(101)), "1010000000000000000000101", "1010000000000000000000102"),
    ]);
}

#[test]
fn masks_find_the_multiples_within_bounds_among_tokens_of_three_digits() {
    let model = Model::edited("llama3", |tokenizer, _| {
        let added = tokenizer["added_tokens"].as_array_mut().unwrap();
        for number in 0..1000 {
            let id = added.last().unwrap()["id"].as_u64().unwrap() + 1;
            let fields = json!({"id": id, "content": format!("{number:03}"), "special": false});
            added.push(with(&added[0], fields));
        }
    });
    for (divisor, max, multiple) in
        [(365, i32::MAX.into(), "730000365"), (1024, 1_i64 << 53, "1024003072")]
    {
        let schema =
            json!({"type": "integer", "multipleOf": divisor, "minimum": -max, "maximum": max});
        let schema = json!({"type": "array", "items": schema});
        let mut grammar = model.grammar(&with_schema(&schema));
        for token in model.encode(&format!("[{multiple}, -{multiple}]")) {
            grammar.accept(token).and_then(|()| grammar.mask()).unwrap();
        }
    }
}

/// Without a limit on llguidance's first step, each of these takes minutes and gigabytes.
#[test]
fn a_divisor_whose_multiples_are_hard_to_find_is_refused() {
    let model = Model::of("hermes");
    for schema in [
        json!({"multipleOf": 123_456_789}),
        json!({"allOf": [{"multipleOf": 10_007}, {"multipleOf": 10_009}]}),
        // A larger schema has more fuel, and must not get a longer search.
        json!({"multipleOf": 123_456_789, "$defs": {"a": {"oneOf": vec![true; 1000]}}}),
        json!({"multipleOf": 99_999_989, "maximum": u64::MAX}),
    ] {
        for request in as_answer_and_as_tool(&json!({"properties": {"a": schema}})) {
            let error = model.refusal(&request);
            assert!(error.problem.contains("too hard to tell"), "{error}");
        }
    }
}

#[test]
fn each_of_as_many_numbers_as_a_request_may_have_can_have_its_own_range() {
    let range = |at: usize| (at.to_string(), json!({"minimum": at, "maximum": 7 * at + 100}));
    let schema = json!({"properties": Value::from_iter((0..1999).map(range))});
    check(&[(schema, r#"{"5": 135}"#, r#"{"5": 136}"#)]);
}

#[test]
fn the_validator_does_not_object_where_regex_dialects_differ() {
    let pattern = |source| json!({"type": "string", "pattern": source});
    check(&[
        (pattern("^[[:alpha:]]{3}$"), r#""abC""#, r#""a1c""#),
        (pattern("^[^[:space:]][a[bc]]$"), r#""xc""#, r#"" c""#),
        (json!({"patternProperties": {"^[^[:digit:]]": false}}), r#"{"1]": 1}"#, r#"{"a": 1}"#),
        (pattern(r"^\s\S$"), "\"\u{feff}\u{85}\"", "\"\u{85}a\" | \" \u{feff}\""),
        (pattern(r"^(?!x)[a-z]--[a-z]\S$"), "\"a--b\u{85}\"", "\"a--b\u{feff}\""),
        (pattern("^[^a&&b]$"), r#""a""#, r#""aa""#),
        (pattern(r"(?-u)^\s$"), r#"" ""#, r#""a""#),
        (pattern(r"^\\s$"), r#""\\s""#, r#""\\ ""#),
    ]);
}

#[test]
fn listed_values_are_written_exactly_and_follow_the_other_keywords() {
    check(&[
        (json!({"enum": [1234567890123456789_i64]}), "1234567890123456789", "1234567890123456768"),
        (
            json!({"const": {"a": [u64::MAX, 0.1]}}),
            r#"{"a": [18446744073709551615, 0.1]}"#,
            r#"{} | {"a": [18446744073709551615]}"#,
        ),
        (json!({"enum": [1, 1.5, 1.7, 9], "multipleOf": 0.25, "maximum": 5}), "1 | 1.5", "1.7 | 9"),
        (json!({"enum": ["a\"", "bb", "c", null], "minLength": 2}), r#""a\"" | null"#, r#""c""#),
    ]);
}

#[test]
fn no_key_counts_twice_or_escapes_its_schema() {
    check(&[
        (
            json!({"minProperties": 2}),
            r#"{"a": 1, "ab": {"a": 1, "a": 2}} | {"a": "a", "b": "a"}"#,
            r#"{"a": 1} | {"a": 1, "a": 2} | {"\n": 1, "\u000a": 2}"#,
        ),
        (
            json!({"properties": {"a": {"type": "null"}, "\n": false}}),
            r#"{"a": null, "b": 1}"#,
            r#"{"\u0061": 1} | {"\u000A": 1} | {"b": 1, "a": 1}"#,
        ),
        (
            json!({"properties": {"a": {}, "b": {}, "c": {}}, "minProperties": 2, "maxProperties": 2}),
            r#"{"a": 1, "c": 1} | {"b": 1, "z": 1}"#,
            r#"{"b": 1} | {"a": 1, "b": 1, "c": 1}"#,
        ),
        (
            json!({"patternProperties": {"^a": {"minimum": 1}, "b$": {"maximum": 2}}}),
            r#"{"a": 3, "b": 0, "ab": 2}"#,
            r#"{"ab": 3} | {"ab": 0}"#,
        ),
        (json!({"propertyNames": {"maxLength": 1}}), r#"{"a": 1}"#, r#"{"ab": 1}"#),
    ]);
}

#[test]
fn a_set_has_no_item_twice() {
    let set = |items| json!({"properties": {"a": {"uniqueItems": true, "items": items}}});
    check(&[
        (set(json!({"enum": [1, 2]})), r#"{"a": [2, 1]}"#, r#"{"a": [1, 1]}"#),
        (set(json!({"type": "boolean"})), r#"{"a": [false, true]}"#, r#"{"a": [true, true]}"#),
        (
            set(json!({"type": ["integer", "null"], "minimum": -1, "exclusiveMaximum": 3})),
            r#"{"a": [2, null, -1]}"#,
            r#"{"a": [2, 2]} | {"a": [3]}"#,
        ),
        (
            set(json!({"type": "integer", "minimum": 1, "maximum": 100, "multipleOf": 3})),
            r#"{"a": [3, 9, 99]}"#,
            r#"{"a": [9, 9]} | {"a": [4]}"#,
        ),
        (
            set(json!({"type": "string"})),
            r#"{"a": ["x", "xy"], "b": ["x", "x"]}"#,
            r#"{"a": ["x", "y", "x"]}"#,
        ),
        (
            set(json!({"type": "integer"})),
            r#"{"a": [1, 10, 0]}"#,
            r#"{"a": [1, 1]} | {"a": [0, 0]}"#,
        ),
    ]);
}

#[test]
fn arrays_have_exactly_the_lengths_that_they_may() {
    let model = Model::of("llama3");
    for (min, max) in [(0, 0), (0, 6), (1, 2), (3, 3), (5, 12), (9, 16)] {
        let schema = json!({"prefixItems": [{}, {}], "minItems": min, "maxItems": max});
        for length in 0..18 {
            let text = json!(vec![0; length]).to_string();
            let wanted = (min..=max).contains(&length);
            assert_eq!(allows(&model, &with_schema(&schema), &text), wanted, "{length}: {schema}");
        }
    }
}

#[test]
fn formats_allow_only_days_and_times_that_exist() {
    check(&[
        (
            json!({"format": "date"}),
            r#""2024-02-29" | "2000-02-29" | "2025-12-31""#,
            r#""2025-02-29" | "1900-02-29" | "2025-04-31" | "0000-01-01""#,
        ),
        (
            json!({"format": "date-time"}),
            r#""2024-02-29T23:59:59.5-08:00""#,
            r#""2025-02-29T00:00:00Z" | "2025-01-01T12:00:60Z""#,
        ),
    ]);
}

#[test]
fn a_one_of_whose_tags_have_defaults_gets_its_tags_written() {
    let pet =
        |kind| json!({"type": "object", "properties": {"kind": {"const": kind, "default": kind}}});
    let schema = json!({"oneOf": [pet("cat"), pet("dog")]});
    check(&[(schema, r#"{"kind": "cat"} | {"kind": "dog"}"#, r#"{} | {"kind": "cow"}"#)]);
}

#[test]
fn the_schemas_of_pydantic_and_zod_allow_their_values() {
    let model = Model::of("llama3");
    for library in ["pydantic.json", "zod.json"] {
        for case in read_json(&testdata("schemas").join(library)).as_array().unwrap() {
            let request = with_schema(&case["schema"]);
            assert!(allows(&model, &request, &case["value"].to_string()), "{case}");
        }
    }
}

#[test]
fn a_refusal_gives_the_path_of_its_keyword() {
    let model = Model::of("llama3");
    let in_definition = |inner: Value| {
        let list = json!({"type": "array", "minItems": 1, "items": {"$ref": "#/$defs/A"}});
        let outer = json!({"type": "object", "properties": {"b": inner}, "required": ["b"]});
        json!({"anyOf": [list], "$defs": {"A": outer}})
    };
    for (inner, says) in [
        (json!({"not": {"const": 1}}), "b/not, this keyword is not supported"),
        (json!({"type": ["text"]}), "b/type, \"text\" is no type"),
        (json!({"items": {"pattern": "(?<=a)b"}}), "b/items/pattern, look-behind"),
        (json!({"oneOf": [{"type": "integer"}, {"type": "number"}]}), "b/oneOf, a value may fit"),
        (json!({"maxLength": "3"}), "b/maxLength, the value must be an integer"),
        (json!({"const": 1.2345678901234567e30}), "b/const, a number beyond 64 bits"),
        (
            json!({"uniqueItems": true, "maxItems": 50, "items": {"enum": Vec::from_iter(0..250)}}),
            "b, its optional properties or listed values, times the limit",
        ),
        (json!({"type": "integer", "minimum": 0.1, "maximum": 0.9}), "b, no value fits it"),
    ] {
        let error = model.refusal(&with_schema(&in_definition(inner)));
        assert!(error.problem.contains(&format!("at #/$defs/A/properties/{says}")), "{error}");
    }
}

/// A schema of 24 definitions, each of which `link` makes from a reference to the next.
fn chain(link: impl Fn(Value) -> Value) -> Value {
    let reference = |index| json!({"type": "object", "$ref": format!("#/$defs/{index}")});
    let mut definitions: Value =
        (0..24).map(|at| (at.to_string(), link(reference(at + 1)))).collect();
    definitions["24"] = json!({"properties": {"a".repeat(2000): {}}});
    json!({"$ref": "#/$defs/0", "$defs": definitions})
}

fn as_answer_and_as_tool(schema: &Value) -> [Value; 2] {
    let tool = json!({"function": {"name": "f", "parameters": schema, "strict": true}});
    [with_schema(schema), json!({"tools": [tool]})]
}

/// Written out, each of these would have 16 million subschemas.
#[test]
fn a_subschema_that_is_used_many_times_is_compiled_once() {
    let nested = |inner| json!({"type": ["object", "object"], "additionalProperties": inner});
    let model = Model::of("hermes");
    for schema in [
        chain(|next| json!({"properties": {"a": next, "b": next}})),
        chain(|next| json!({"allOf": [next, next]})),
        chain(|next| json!({"required": ["a", "b"], "additionalProperties": next})),
        json!({"additionalProperties": (0..24).fold(json!({}), |inner, _| nested(inner))}),
    ] {
        for request in as_answer_and_as_tool(&schema) {
            let grammar = model.grammar(&request);
            assert!(grammar.memory_bytes() + grammar.shared_bytes() < 2 << 20, "{schema}");
        }
    }
}

#[test]
fn a_small_schema_whose_unions_multiply_runs_out_of_fuel() {
    let either =
        |at| json!({"anyOf": [{"required": [format!("a{at}")]}, {"required": [format!("b{at}")]}]});
    let pattern = |at| (format!("^.{{{at}}}a"), json!({}));
    let model = Model::of("hermes");
    for schema in [
        json!({"allOf": Value::from_iter((0..40).map(either))}),
        json!({"patternProperties": Value::from_iter((0..16).map(pattern))}),
    ] {
        for request in as_answer_and_as_tool(&schema) {
            let error = model.refusal(&request);
            assert!(error.problem.ends_with("combine in too many ways"), "{error}");
        }
    }
}
