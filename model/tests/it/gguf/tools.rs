//! Runs llama.cpp's programs, and the scripts that use its Python package.

use std::ffi::OsStr;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::LazyLock;

use joulemux_testing::need;

fn succeeds(program: &str, arguments: &[&str]) -> bool {
    Command::new(program).args(arguments).output().is_ok_and(|output| output.status.success())
}

pub(super) fn need_llama_cpp() -> bool {
    static IS_PRESENT: LazyLock<bool> = LazyLock::new(|| succeeds("llama-gguf-split", &["--version"]));
    need("llama.cpp", *IS_PRESENT)
}

pub(super) fn need_gguf_package() -> bool {
    static IS_PRESENT: LazyLock<bool> = LazyLock::new(|| succeeds("python3", &["-c", "import gguf, safetensors"]));
    need("gguf", *IS_PRESENT)
}

/// Returns what it printed.
#[track_caller]
pub(super) fn run(command: &mut Command) -> String {
    let output = command.stdin(Stdio::null()).output().unwrap();
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8_lossy(&output.stdout).into()
}

/// One of `tools/numerics`.
pub(super) fn run_script(name: &str, arguments: &[impl AsRef<OsStr>]) {
    let script = Path::new(env!("CARGO_MANIFEST_DIR")).join("../tools/numerics").join(name);
    run(Command::new("python3").arg("-B").arg(script).args(arguments));
}

/// `recipe` is the quantiser's options, and then its name for the file's type.
pub(super) fn quantize(source: &Path, target: &Path, recipe: &str) {
    let words: Vec<&str> = recipe.split(' ').collect();
    let (file_type, options) = words.split_last().unwrap();
    run(Command::new("llama-quantize").args(options).args([source, target]).args([file_type, "1"]));
}

/// llama.cpp's ids for a text, with the start and end tokens that the model adds.
pub(super) fn tokenize(model: &Path, text: &str) -> Vec<u32> {
    let text_path = model.with_extension("txt");
    std::fs::write(&text_path, text).unwrap();
    let mut command = Command::new("llama-tokenize");
    command.args(["--ids", "--no-escape", "--log-disable", "-m"]).arg(model).arg("-f").arg(text_path);
    serde_json::from_str(&run(&mut command)).unwrap()
}
