//! Who may use the server: a holder of its key, or without one, a program on this Mac.

use std::net::IpAddr;

use constant_time_eq::constant_time_eq;
use hyper::header::{AUTHORIZATION, HOST, HeaderMap, ORIGIN};
use hyper::http::uri::Authority;

/// The error is a status and its reason.
pub fn check(headers: &HeaderMap, key: Option<&str>) -> Result<(), (u16, &'static str)> {
    // A header that is repeated, or is not text, counts as empty.
    let text = |name| {
        let mut values = headers.get_all(name).into_iter();
        let first = values.next()?.to_str().ok();
        Some(
            first
                .filter(|_| values.next().is_none())
                .unwrap_or_default(),
        )
    };
    if let Some(key) = key {
        // A browser never adds the key by itself, so no other page can use it.
        let given = text(AUTHORIZATION).and_then(|value| value.split_once(' '));
        let is_right = given.is_some_and(|(scheme, given)| {
            scheme.eq_ignore_ascii_case("bearer")
                && constant_time_eq(given.trim().as_bytes(), key.as_bytes())
        });
        let reason = "this server needs its API key, as the header Authorization: Bearer KEY";
        return is_right.then_some(()).ok_or((401, reason));
    }
    // Another site can point its own name at 127.0.0.1, and the browser then counts us as that site.
    let host = text(HOST);
    if !host.is_none_or(is_loopback) {
        return Err((
            403,
            "without an API key, this server answers only to localhost and 127.0.0.1",
        ));
    }
    let is_ours = |origin: &str| host.is_some() && origin.strip_prefix("http://") == host;
    if !text(ORIGIN).is_none_or(is_ours) {
        return Err((
            403,
            "without an API key, this server refuses requests from other web pages",
        ));
    }
    Ok(())
}

fn is_loopback(host: &str) -> bool {
    host.parse().is_ok_and(|authority: Authority| {
        let name = authority.host().trim_matches(['[', ']']);
        let is_here = name.eq_ignore_ascii_case("localhost")
            || name.parse().is_ok_and(|ip: IpAddr| ip.is_loopback());
        let is_bare = authority.host() == host || authority.port().is_some();
        is_here && is_bare && !host.contains('@')
    })
}

#[test]
fn a_key_admits_from_anywhere_and_no_key_only_from_this_mac() {
    let status = |key, lines: &[(&'static str, &str)]| {
        let header =
            |&(name, value): &(&str, &str)| (name.parse().unwrap(), value.parse().unwrap());
        let headers: HeaderMap = lines.iter().map(header).collect();
        check(&headers, key).err().map(|(status, _)| status)
    };
    for host in ["localhost:8080", "127.0.0.1", "[::1]:1"] {
        let origin = format!("http://{host}");
        assert_eq!(status(None, &[("host", host), ("origin", &origin)]), None);
    }
    for host in [
        "other.example",
        "localhost.example:8080",
        "127.0.0.1.example",
        "other.example@localhost",
        "localhost:other.example",
        "",
    ] {
        assert_eq!(status(None, &[("host", host)]), Some(403));
    }
    for origin in ["null", "http://other.example", "http://localhost:81"] {
        assert_eq!(
            status(None, &[("host", "localhost:80"), ("origin", origin)]),
            Some(403)
        );
    }
    assert_eq!(status(None, &[("origin", "null")]), Some(403));
    let twice = [("host", "localhost"), ("host", "other.example")];
    assert_eq!(status(None, &twice), Some(403));
    let with = |value| status(Some("key"), &[("host", "studio"), ("authorization", value)]);
    assert_eq!(with("Bearer key"), None);
    assert_eq!(["Bearer ke", "Bearer ", "key"].map(with), [Some(401); 3]);
}
