//! The model's own chat template, with the variables that `transformers` gives it.

use anyhow::Result;
use minijinja::Error;
use serde_json::{Map, Value};

use crate::jinja::Template;

pub struct ChatTemplate {
    template: Template,
    /// `bos_token` and its like.
    special_tokens: Map<String, Value>,
}

impl ChatTemplate {
    pub fn new(source: &str, special_tokens: Map<String, Value>) -> Result<Self> {
        Ok(Self { template: Template::new(source)?, special_tokens })
    }

    /// The conversation as text, up to where the assistant's next turn begins.
    /// Fails with [`minijinja::ErrorKind::WriteFailure`] if the text has more than `max_bytes`.
    pub fn render(
        &self,
        messages: Vec<Value>,
        variables: Map<String, Value>,
        max_bytes: usize,
    ) -> Result<String, Error> {
        let mut context = self.special_tokens.clone();
        context.extend(["tools", "documents"].map(|name| (name.to_owned(), Value::Null)));
        context.insert("add_generation_prompt".to_owned(), true.into());
        context.extend(variables);
        context.insert("messages".to_owned(), messages.into());
        self.template.render(context, max_bytes)
    }
}

#[cfg(test)]
mod tests {
    use minijinja::ErrorKind;
    use serde_json::json;

    use inferrum_model::TOKENIZER_CONFIG_FILE;

    use super::*;
    use crate::TokenizerSettings;

    fn render(tokenizer_config: &Value) -> Result<String, Error> {
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join(TOKENIZER_CONFIG_FILE);
        std::fs::write(file, tokenizer_config.to_string()).unwrap();
        let settings = TokenizerSettings::load(folder.path()).unwrap();
        let template =
            ChatTemplate::new(&settings.chat_template.unwrap(), settings.special_tokens).unwrap();
        template.render(vec![json!({"role": "user", "content": "<hi>"})], Map::new(), 1000)
    }

    #[test]
    fn absent_tools_are_not_iterable() {
        let template = "{{ 'a' if tools is iterable else 'b' }}{{ 'c' if messages is iterable }}";
        assert_eq!(render(&json!({"chat_template": template})).unwrap(), "bc");
    }

    #[test]
    fn older_and_rarer_forms_of_template_render() {
        let config = json!({
            "bos_token": {"content": "<s>", "lstrip": false},
            "chat_template": [
                {"name": "tool_use", "template": "wrong"},
                {"name": "default", "template": "{{ bos_token }}\r\n{%generation%}\r\n\
                    {{ messages[0].content }}{%- endgeneration %}{{ strftime_now('%Y') | length }}\
                    {% if tools is not none %}tools{% endif %}"},
            ],
        });
        assert_eq!(render(&config).unwrap(), "<s>\n<hi>4");
    }

    #[test]
    fn tojson_writes_what_python_writes() {
        for (arguments, wanted) in [
            ("", r#"{"z": "<é> it's 🌍", "a": [1, {}]}"#),
            ("ensure_ascii=False, separators=(',', ':')", r#"{"z":"<é> it's 🌍","a":[1,{}]}"#),
            (
                "ensure_ascii=True, sort_keys=True",
                r#"{"a": [1, {}], "z": "<\u00e9> it's \ud83c\udf0d"}"#,
            ),
            ("indent=1", "{\n \"z\": \"<é> it's 🌍\",\n \"a\": [\n  1,\n  {}\n ]\n}"),
        ] {
            let value = r#"{"z": "<é> it's 🌍", "a": [1, {}]}"#;
            let template = format!("{{{{ {value} | tojson({arguments}) }}}}");
            assert_eq!(render(&json!({"chat_template": template})).unwrap(), wanted);
        }
    }

    #[test]
    fn a_template_runs_out_of_fuel_before_time_or_memory() {
        for endless in [
            "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
            "{% set s = namespace(s='a') %}{% for _ in range(64) %}{% set s.s = s.s ~ s.s %}{% endfor %}",
        ] {
            let error = render(&json!({"chat_template": endless})).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::OutOfFuel);
        }
    }
}
