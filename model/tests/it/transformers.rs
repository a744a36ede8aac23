//! Token ids, decoded text and rendered prompts against transformers itself, over seeded folders.

use std::path::Path;
use std::process::Command;
use std::{env, fs};

use joulemux_model::{Message, Model};
use serde::Deserialize;
use serde_json::{Map, Value};
use tempfile::TempDir;

use crate::checkpoint::{FAMILIES, Family};

/// `JOULEMUX_TEST_FOLDERS` asks for another number.
const FOLDERS: usize = 320;

/// `expected.json` of `tools/numerics/text_cases.py`.
#[derive(Deserialize)]
struct Expected {
    family: String,
    template: String,
    eos_token_id: Option<u32>,
    texts: Vec<TextCase>,
    chats: Vec<ChatCase>,
}

#[derive(Deserialize)]
struct TextCase {
    text: String,
    ids: Vec<u32>,
    decoded: String,
}

#[derive(Deserialize)]
struct ChatCase {
    messages: Vec<Value>,
    switches: Map<String, Value>,
    prompt: Option<String>,
    ids: Option<Vec<u32>>,
    error: Option<String>,
}

#[test]
fn seeded_folders_give_the_ids_texts_and_prompts_of_transformers() {
    let find = "from importlib.metadata import version; version('jinja2'); assert version('transformers') >= '5.27'";
    if !Command::new("python3").args(["-c", find]).output().is_ok_and(|output| output.status.success()) {
        joulemux_testing::skip("transformers", "python3 has no transformers 5");
        return;
    }
    let count = env::var("JOULEMUX_TEST_FOLDERS").map_or(FOLDERS, |count| count.parse().unwrap());
    let scratch = TempDir::new().unwrap();
    let script = Path::new(env!("CARGO_MANIFEST_DIR")).join("../tools/numerics/text_cases.py");
    let mut python = Command::new("python3");
    python.arg("-B").arg(script).arg(scratch.path()).arg(count.to_string()).env("HF_HUB_OFFLINE", "1");
    let output = python.output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));

    let families =
        FAMILIES.map(|name| Family::read(name).checkpoint).map(|checkpoint| (checkpoint.write(), checkpoint));
    let difference = |seed: usize| {
        let folder = scratch.path().join(seed.to_string());
        let expected: Expected = serde_json::from_slice(&fs::read(folder.join("expected.json")).unwrap()).unwrap();
        let (weights, checkpoint) = &families[FAMILIES.iter().position(|name| *name == expected.family).unwrap()];
        fs::hard_link(weights.join("model.safetensors"), folder.join("model.safetensors")).unwrap();
        let model = checkpoint.load_from(&folder).map_err(|error| format!("{error} in {}", expected.template));
        model
            .and_then(|model| compare(&model, &expected))
            .err()
            .map(|difference| format!("folder {seed}: {difference}"))
    };
    let differences: Vec<String> = (0..count).filter_map(difference).collect();
    assert!(differences.is_empty(), "{} folders differ:\n{}", differences.len(), differences.join("\n"));
}

fn compare(model: &Model, expected: &Expected) -> Result<(), String> {
    if let Some(id) = expected.eos_token_id {
        same("whether eos_token ends an answer", model.is_end_token(id), true)?;
    }
    for TextCase { text, ids, decoded } in &expected.texts {
        same(&format!("the ids of {text:?}"), &model.encode(text).map_err(|error| error.to_string())?, ids)?;
        let spelled = model.decode(ids);
        let answer = match spelled.strip_prefix(' ') {
            Some(rest) if model.drops_leading_space() => rest,
            _ => &spelled,
        };
        same(&format!("the text of {ids:?}"), answer, decoded)?;
    }
    for ChatCase { messages, switches, prompt, ids, error } in &expected.chats {
        let message = |message: &Value| Message {
            role: ["system", "user", "assistant"].into_iter().find(|&role| message["role"] == role).unwrap(),
            content: message["content"].as_str().unwrap().into(),
        };
        let messages: Vec<Message> = messages.iter().map(message).collect();
        match (model.render_chat(&messages, switches), error) {
            (Err(ours), Some(theirs)) if ours.to_string().contains(theirs) => continue,
            (Err(ours), _) => return Err(format!("{ours} in {}", expected.template)),
            (Ok(ours), _) => same(&expected.template, &ours, prompt)?,
        }
        same(&format!("the ids of {prompt:?}"), &model.encode_chat(&messages, switches).unwrap(), ids)?;
    }
    Ok(())
}

fn same<T: PartialEq + std::fmt::Debug>(what: &str, ours: T, theirs: T) -> Result<(), String> {
    if ours == theirs { Ok(()) } else { Err(format!("{what}\n  ours:   {ours:?}\n  theirs: {theirs:?}")) }
}
