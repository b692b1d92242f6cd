//! Finding and measuring what `--model` names: a folder, the hub's cache, or a hub on loopback.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};

use serde_json::{Value, json};

use crate::Desk;

const PLAN: &str = "plan --chip m3-ultra --memory 512 --model";
const INDEX: &str = "model.safetensors.index.json";
const PARTS: [&str; 2] = [
    "model-00001-of-00002.safetensors",
    "model-00002-of-00002.safetensors",
];
const MATRIX_BYTES: u64 = 2 * 256 * 256;
const TOTAL_BYTES: u64 = 8 * MATRIX_BYTES;
const CACHED: &str = "models--owner--name";

type Files = BTreeMap<&'static str, Vec<u8>>;

/// A checkpoint in two files, whose second has a header that one request does not cover.
fn files() -> Files {
    let config = json!({
        "model_type": "unheard_of", "hidden_size": 256, "intermediate_size": 256,
        "num_hidden_layers": 1, "num_attention_heads": 4, "vocab_size": 256,
    });
    let in_layer = |name| format!("model.layers.0.{name}_proj");
    let first = ["self_attn.q", "self_attn.k", "self_attn.v", "self_attn.o"].map(in_layer);
    let second = [
        in_layer("mlp.up"),
        in_layer("mlp.down"),
        "model.embed_tokens".into(),
        "lm_head".into(),
    ];
    let (mut files, mut map) = (Files::new(), json!({}));
    for ((part, paths), padding) in PARTS.into_iter().zip([first, second]).zip([0, 100_000]) {
        let mut header = json!({});
        for (path, number) in paths.iter().zip(0..) {
            let offsets = [number * MATRIX_BYTES, (number + 1) * MATRIX_BYTES];
            header[format!("{path}.weight")] =
                json!({"dtype": "BF16", "shape": [256, 256], "data_offsets": offsets});
            map[format!("{path}.weight")] = part.into();
        }
        let header = header.to_string() + &" ".repeat(padding);
        let data = vec![0; 4 * MATRIX_BYTES as usize];
        files.insert(
            part,
            [
                &(header.len() as u64).to_le_bytes(),
                header.as_bytes(),
                &data,
            ]
            .concat(),
        );
    }
    let index = json!({"metadata": {"total_size": TOTAL_BYTES}, "weight_map": map});
    files.insert(INDEX, index.to_string().into());
    files.insert("config.json", config.to_string().into());
    files
}

fn changed(name: &'static str, bytes: Option<&[u8]>) -> Files {
    let mut files = files();
    files.remove(name);
    files.extend(bytes.map(|bytes| (name, bytes.to_vec())));
    files
}

/// As converters leave it: the original's, which lists files that are not there.
fn with_stale_index() -> Files {
    let index = json!({"metadata": {"total_size": 1}, "weight_map": {"w": "model-00001-of-00009.safetensors"}});
    changed(INDEX, Some(index.to_string().as_bytes()))
}

fn save(desk: &Desk, folder: &str, files: Files) {
    let folder = desk.folder.path().join(folder);
    std::fs::create_dir_all(&folder).unwrap();
    for (name, bytes) in files {
        std::fs::write(folder.join(name), bytes).unwrap();
    }
}

fn save_in_cache(desk: &Desk, cache: &str, files: Files) {
    desk.write(&format!("{cache}/{CACHED}/refs/main"), "abc");
    save(desk, &format!("{cache}/{CACHED}/snapshots/abc"), files);
}

#[track_caller]
fn expect_sized(desk: &Desk, model: &str, source: &str, note: &str) {
    let report = desk.json(&format!("{PLAN} {model}"));
    assert_eq!(
        json!([report["weights_bytes"], report["sized_from"]]),
        json!([TOTAL_BYTES, source])
    );
    assert!(
        report["notes"][0].as_str().unwrap().contains(note),
        "{}",
        report["notes"]
    );
}

#[derive(Clone, Default)]
struct Hub {
    files: Files,
    ignores_ranges: bool,
    is_gated: bool,
    requests: Arc<Mutex<Vec<String>>>,
}

impl Hub {
    fn of(files: Files) -> Self {
        Self {
            files,
            ..Self::default()
        }
    }

    /// A desk whose commands ask this hub.
    fn desk(&self) -> Desk {
        let (listener, hub) = (TcpListener::bind("127.0.0.1:0").unwrap(), self.clone());
        let mut desk = Desk::new();
        desk.variables = vec![(
            "HF_ENDPOINT",
            format!("http://{}", listener.local_addr().unwrap()),
        )];
        std::thread::spawn(move || {
            listener
                .incoming()
                .flatten()
                .for_each(|stream| hub.answer(stream))
        });
        desk
    }

    fn answer(&self, mut stream: TcpStream) {
        let lines = BufReader::new(&stream).lines().map_while(Result::ok);
        let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
        self.requests.lock().unwrap().push(head.join("\n"));
        let path = head[0].split(' ').nth(1).unwrap();
        let last = head
            .iter()
            .find_map(|line| line.strip_prefix("Range: bytes=0-")?.parse::<usize>().ok());
        let siblings: Value = self
            .files
            .keys()
            .map(|name| json!({"rfilename": name}))
            .collect();
        let listing = json!({"siblings": siblings}).to_string();
        let (status, body) = match (path.rsplit_once('/').unwrap(), last) {
            _ if self.is_gated && !head.contains(&"Authorization: Bearer mock".into()) => {
                ("401 ".into(), &[][..])
            }
            (("/api/models/owner", "name"), _) => ("200 ".into(), listing.as_bytes()),
            ((_, name), _) if !self.files.contains_key(name) => {
                ("404 ".into(), &b"no such file"[..])
            }
            (("/owner/name/resolve/main", name), _) => {
                (format!("302 \r\nLocation: /store/{name}"), &[][..])
            }
            ((_, name), Some(last)) if !self.ignores_ranges => {
                ("206 ".into(), &self.files[name][..=last])
            }
            ((_, name), _) => ("200 ".into(), &self.files[name][..]),
        };
        // The client hangs up on more than it asked for.
        let _ = write!(stream, "HTTP/1.0 {status}\r\n\r\n").and_then(|()| stream.write_all(body));
    }
}

#[test]
fn a_folder_is_measured_by_its_headers_or_else_by_its_index() {
    let whole = files().remove(PARTS[0]).unwrap();
    for (files, source, note) in [
        (files(), "headers", "inferred"),
        (changed(INDEX, None), "headers", "inferred"),
        (with_stale_index(), "headers", "inferred"),
        (changed(INDEX, Some(b"{")), "headers", "not an index"),
        (
            changed(PARTS[0], Some(&whole[..9000])),
            "headers",
            "shorter than their headers",
        ),
        (changed(PARTS[0], None), "index", "has 1 of 2 weight files"),
        (
            changed(PARTS[0], Some(b"version https://git-lfs")),
            "index",
            "Git LFS pointer",
        ),
    ] {
        let desk = Desk::new();
        save(&desk, "m", files);
        expect_sized(&desk, "m", source, note);
        expect_sized(&desk, "m/config.json", source, note);
    }
    let (desk, mut half) = (Desk::new(), changed(INDEX, None));
    half.remove(PARTS[1]);
    save(&desk, "m", half);
    desk.expect(&format!("{PLAN} m"), 1, "has 1 of 2 weight files");
}

#[test]
fn a_format_that_only_the_side_file_names_is_read() {
    let config = json!({
        "model_type": "qwen3", "hidden_size": 1024, "intermediate_size": 4096,
        "num_hidden_layers": 8, "num_attention_heads": 8, "vocab_size": 256,
    });
    let files = |format: &str| {
        let side = json!({"quantization": {"quant_algo": format, "exclude_modules": ["lm_head"]}});
        Files::from([
            ("config.json", config.to_string().into()),
            ("hf_quant_config.json", side.to_string().into()),
        ])
    };
    for model in ["m", "owner/name"] {
        let [small, refused] = ["NVFP4", "FP8"].map(|format| {
            let desk = Hub::of(files(format)).desk();
            save(&desk, "m", files(format));
            desk
        });
        let layers = 8 * ((16 << 20) * 9 / 16 + 4096);
        assert_eq!(
            small.json(&format!("{PLAN} {model}"))["weights_bytes"],
            layers + (1 << 20)
        );
        refused.expect(&format!("{PLAN} {model}"), 1, "quantised as FP8");
    }
}

#[test]
fn the_hub_is_asked_only_for_headers() {
    for hub in [
        Hub::of(files()),
        Hub::of(changed(INDEX, None)),
        Hub::of(with_stale_index()),
        Hub {
            ignores_ranges: true,
            ..Hub::of(files())
        },
    ] {
        expect_sized(&hub.desk(), "owner/name", "headers", "inferred");
        let requests = hub.requests.lock().unwrap();
        let mut for_weights = requests
            .iter()
            .filter(|request| request.contains(".safetensors "));
        assert!(for_weights.all(|request| request.contains("Range: bytes=0-")));
    }
    let broken = Hub::of(changed(PARTS[1], Some(&[b'<'; 1 << 17])));
    expect_sized(
        &broken.desk(),
        "owner/name",
        "index",
        "not a safetensors file",
    );
    Hub::default()
        .desk()
        .expect(&format!("{PLAN} owner/name"), 1, "HTTP 404");
}

#[test]
fn the_hub_is_asked_only_if_the_cache_lacks_files() {
    for (cached, is_asked) in [(files(), false), (changed(PARTS[0], None), true)] {
        let hub = Hub::of(files());
        let desk = hub.desk();
        save_in_cache(&desk, ".cache/huggingface/hub", cached);
        expect_sized(&desk, "owner/name", "headers", "inferred");
        assert_eq!(hub.requests.lock().unwrap().is_empty(), !is_asked);
    }
    let desk = Hub::default().desk();
    save_in_cache(&desk, ".cache/huggingface/hub", changed(PARTS[0], None));
    desk.expect(
        &format!("{PLAN} owner/name"),
        0,
        "so the hub's cache is used",
    );
}

#[test]
fn the_token_and_the_offline_switch_are_those_of_the_hubs_client() {
    let hub = Hub {
        is_gated: true,
        ..Hub::of(files())
    };
    let (right, wrong) = (Some("mock\n"), Some("other"));
    for (variables, stored, status, part) in [
        (&[][..], None, 1, "HTTP 401"),
        (&[], right, 0, "headers"),
        (&[("HUGGING_FACE_HUB_TOKEN", "mock")], wrong, 0, "headers"),
        (
            &[("HUGGING_FACE_HUB_TOKEN", "other"), ("HF_TOKEN", "mock")],
            None,
            0,
            "headers",
        ),
        (
            &[
                ("HF_HUB_DISABLE_IMPLICIT_TOKEN", "On"),
                ("HF_TOKEN", "mock"),
            ],
            right,
            1,
            "HTTP 401",
        ),
        (
            &[("TRANSFORMERS_OFFLINE", "1")],
            right,
            1,
            "TRANSFORMERS_OFFLINE is set",
        ),
        (
            &[("TRANSFORMERS_OFFLINE", "1"), ("HF_HUB_OFFLINE", "0")],
            right,
            0,
            "headers",
        ),
    ] {
        let mut desk = hub.desk();
        desk.variables
            .extend(variables.iter().map(|&(name, value)| (name, value.into())));
        stored.inspect(|token| desk.write(".cache/huggingface/token", token));
        desk.expect(&format!("{PLAN} owner/name"), status, part);
    }
}
