//! What a service says once it is ready.

use joulemux_engine::Config;
use serde_json::Value;

/// A first request, and how to check its receipt, as commands to paste.
pub(super) fn first_steps(url: &str, config: &Config, needs_token: bool) -> String {
    let job = match config.models.first() {
        Some(name) => format!(
            r#"{{"op": "decode", "model": {}, "prompt": "Why is the sky blue?", "chat": true, "max_tokens": 96}}"#,
            Value::from(&**name)
        ),
        None => {
            let matrix = |data| format!(r#"{{"dtype": "int8", "shape": [2, 2], "data": {data}}}"#);
            format!(r#"{{"op": "gemm", "a": {}, "b": {}}}"#, matrix("[1, 2, 3, 4]"), matrix("[5, 6, 7, 8]"))
        }
    };
    let token = if needs_token { r#" -H "Authorization: Bearer $TOKEN""# } else { "" };
    let (program, data) = (std::env::args().next().unwrap_or("joulemux".into()), config.data_dir.to_string_lossy());
    let [job, program, data] = [&*job, &program, &data].map(shell_word);
    format!(
        "ready; try the web UI at {url}/, or:\n\n  curl -s {url}/v1/jobs{token} -d {job} | tee job.json\n\nthen check its receipt offline:\n\n  \
         {program} keys export trust --data {data}\n  {program} verify job.json --trust trust\n"
    )
}

fn shell_word(text: &str) -> String {
    let is_plain = text.chars().all(|letter| letter.is_alphanumeric() || "/._-".contains(letter));
    if is_plain { text.into() } else { format!("'{}'", text.replace('\'', r"'\''")) }
}
