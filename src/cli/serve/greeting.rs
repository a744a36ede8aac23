//! What a service says once it is ready.

use joulemux_engine::Engine;
use serde_json::json;

pub(super) struct Greeting {
    pub(super) url: String,
    pub(super) needs_token: bool,
}

impl Greeting {
    /// A first request, and how to check its receipt, as commands to paste.
    pub(super) fn first_steps(&self, engine: &Engine) -> String {
        let url = &self.url;
        let matrix = |data| json!({"dtype": "int8", "shape": [2, 2], "data": data});
        let job = match engine.model_names().first() {
            Some(name) => {
                json!({"op": "decode", "model": name, "prompt": "Why is the sky blue?", "chat": true, "max_tokens": 96})
            }
            None => json!({"op": "gemm", "a": matrix([1, 2, 3, 4]), "b": matrix([5, 6, 7, 8])}),
        };
        let token = if self.needs_token { r#" -H "Authorization: Bearer $TOKEN""# } else { "" };
        let job = shell_word(&job.to_string());
        let program = shell_word(&std::env::args().next().unwrap_or("joulemux".into()));
        let data = shell_word(&engine.data_dir().to_string_lossy());
        format!(
            "ready; try the web UI at {url}/, or:\n\n  curl -s {url}/v1/jobs{token} -d {job} | tee job.json\n\nthen check its receipt offline:\n\n  \
         {program} keys export trust --data {data}\n  {program} verify job.json --trust trust\n"
        )
    }
}

fn shell_word(text: &str) -> String {
    let is_plain = text.chars().all(|letter| letter.is_alphanumeric() || "/._-".contains(letter));
    if is_plain { text.into() } else { format!("'{}'", text.replace('\'', r"'\''")) }
}
