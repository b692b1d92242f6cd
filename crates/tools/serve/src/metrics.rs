//! `/metrics`: the figures of `/health`, in the text format of Prometheus.

use crate::health::{Health, Mac, MacState, Phase};

pub const KIND: &str = "text/plain; version=0.0.4; charset=utf-8";

pub fn render(health: &Health) -> String {
    let one = |value: f64| vec![(String::new(), value)];
    let flag = |holds: bool| f64::from(u8::from(holds));
    let by = |label: &str, counts: &[(&str, u64)]| {
        let sample =
            |&(value, count): &(&str, u64)| (format!("{{{label}=\"{value}\"}}"), count as f64);
        counts.iter().map(sample).collect()
    };
    let each_mac = |figure: &dyn Fn(&Mac) -> Option<f64>| {
        let sample = |(index, mac): (usize, &Mac)| {
            let host = mac.host.replace('\\', "\\\\").replace('"', "\\\"");
            Some((format!("{{mac=\"{index}\",host=\"{host}\"}}"), figure(mac)?))
        };
        health.macs.iter().enumerate().filter_map(sample).collect()
    };
    let cables = health.cables.iter().filter_map(|cable| {
        let [a, b] = cable.macs;
        Some((
            format!("{{from=\"{a}\",to=\"{b}\"}}"),
            cable.working? as f64,
        ))
    });
    let counts = health.requests;
    let now = [("running", counts.running), ("waiting", counts.waiting)];
    let ended = [
        ("answered", counts.answered),
        ("refused", counts.refused),
        ("failed", counts.failed),
    ];

    let mut text = String::new();
    let mut add = |name: &str, help: &str, samples: Vec<(String, f64)>| {
        let kind = if name.ends_with("_total") {
            "counter"
        } else {
            "gauge"
        };
        text += &format!("# HELP boltmesh_{name} {help}\n# TYPE boltmesh_{name} {kind}\n");
        for (labels, value) in samples {
            text += &format!("boltmesh_{name}{labels} {value}\n");
        }
    };
    add(
        "ready",
        "Whether a request would be answered now.",
        one(flag(health.state == Phase::Ready)),
    );
    add(
        "restarts_total",
        "Starts after the first.",
        one(health.restarts as f64),
    );
    add("tokens_total", "Tokens made.", one(health.tokens as f64));
    add(
        "tokens_per_second",
        "Over the last 3 s.",
        one(health.tokens_per_second),
    );
    add(
        "requests_active",
        "Requests that have not ended.",
        by("state", &now),
    );
    add(
        "requests_total",
        "Requests that have ended.",
        by("outcome", &ended),
    );
    add(
        "mac_serving",
        "Whether the Mac is serving.",
        each_mac(&|mac| Some(flag(mac.state == MacState::Serving))),
    );
    add(
        "mac_weights_bytes",
        "The Mac's share.",
        each_mac(&|mac| Some(mac.weights_bytes as f64)),
    );
    add(
        "mac_memory_bytes",
        "What MLX holds.",
        each_mac(&|mac| Some(mac.memory_bytes as f64)),
    );
    add(
        "mac_wired_limit_bytes",
        "What the GPU may use.",
        each_mac(&|mac| Some(mac.wired_limit_bytes? as f64)),
    );
    add("cables_working", "Between two Macs.", cables.collect());
    text
}
