//! The files of `web-ui/` that a browser loads, as they were when the binary was built.

macro_rules! embed {
    ($($path:literal,)+) => {
        &[$(($path, include_str!(concat!("../../../web-ui/", $path)))),+]
    };
}

const FILES: &[(&str, &str)] = embed![
    "src/gpu/corpus.js",
    "src/gpu/driver.js",
    "src/icon.svg",
    "src/index.html",
    "src/lib/api.js",
    "src/lib/bytes.js",
    "src/lib/crossovers.js",
    "src/lib/dom.js",
    "src/lib/format.js",
    "src/lib/setting.js",
    "src/main.js",
    "src/pages/browser.js",
    "src/pages/chat.js",
    "src/pages/costs.js",
    "src/pages/overview.js",
    "src/pages/receipt.js",
    "src/pages/receipts.js",
    "src/pages/tensors.js",
    "src/pages/verify.js",
    "src/parts/chart.js",
    "src/parts/controls.js",
    "src/parts/fabric-card.js",
    "src/parts/job.js",
    "src/parts/layout.js",
    "src/parts/marks.js",
    "src/parts/receipt-view.js",
    "src/parts/sections.js",
    "src/parts/states.js",
    "src/parts/timeline.js",
    "src/styles/base.css",
    "src/styles/pages.css",
    "src/styles/parts.css",
    "src/verify/bundle.js",
    "src/verify/json.js",
    "src/verify/keys.js",
    "src/verify/npy.js",
    "src/verify/response.js",
    "src/verify/verify.js",
    "vendor/uplot/LICENSE",
    "vendor/uplot/uPlot.esm.js",
    "vendor/uplot/uPlot.min.css",
];

pub(super) fn find(path: &str) -> Option<&'static str> {
    FILES.iter().find(|(name, _)| *name == path).map(|(_, text)| *text)
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    fn assert_embedded(path: &str) {
        match Path::new(env!("CARGO_MANIFEST_DIR")).join("web-ui").join(path).read_dir() {
            Ok(folder) => {
                folder.for_each(|entry| assert_embedded(&format!("{path}/{}", entry.unwrap().file_name().display())))
            }
            Err(_) => assert!(path.ends_with(".d.ts") || super::find(path).is_some(), "add {path} to FILES"),
        }
    }

    #[test]
    fn every_file_is_embedded() {
        ["src", "vendor"].into_iter().for_each(assert_embedded);
    }
}
