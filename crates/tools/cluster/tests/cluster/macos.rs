//! The parsers, on the awkward corners of each program's output.

use boltmesh_cluster::macos::firewall::Firewall;
use boltmesh_cluster::macos::{Mac, network, rdma, system, thunderbolt};
use boltmesh_cluster::{Cluster, doctor};
use serde_json::json;

#[test]
fn ports_take_their_interface_from_networksetup_and_peers_from_any_depth() {
    let hardware = "Hardware Port: Thunderbolt Ethernet Slot 1\nDevice: en10\n\nHardware Port: Thunderbolt 1\nDevice: en1\n\n\
        Hardware Port: Thunderbolt 2\nDevice: en6\n\nHardware Port: Thunderbolt Bridge\nDevice: bridge0\n\nHardware Port: Thunderbolt 3\nDevice: en2\n";
    let tag = |id: &str, speed: &str| json!({"receptacle_id_key": id, "current_speed_key": speed});
    let mac = json!({"_name": "Mac mini", "domain_uuid_key": "far"});
    let profile = json!({"SPThunderboltDataType": [
        {"receptacle_1_tag": tag("3", "Up to 120 Gb/s"), "device_name_key": "MacBook Pro"},
        {"receptacle_1_tag": tag("2", "40 Gb/s"), "_items": [{"_name": "Dock", "_items": [{"_items": [mac]}]}]},
        {"receptacle_1_tag": tag("1", "80 Gb/s"), "_items": [{"_name": "Disk"}]},
        {"_name": "a bus without a receptacle"},
    ]});
    let (model, ports) = thunderbolt::parse(
        &profile.to_string(),
        &network::thunderbolt_interfaces(hardware),
    )
    .unwrap();
    assert_eq!(model, "MacBook Pro");
    let summary = ports.iter().map(|port| {
        (
            port.interface.as_deref().unwrap(),
            port.speed_gbps,
            port.ceiling_gbps,
            port.peers.len(),
        )
    });
    assert_eq!(
        summary.collect::<Vec<_>>(),
        [
            ("en1", Some(80), None, 0),
            ("en6", Some(40), None, 1),
            ("en2", None, Some(120), 0)
        ]
    );
    assert_eq!(ports[1].peers[0].via.as_deref(), Some("Dock"));
}

#[test]
fn ifconfig_gives_addresses_members_and_status() {
    let found = network::interfaces(
        "stf0: flags=0<> mtu 1280\n\
         en2: flags=8863<UP,BROADCAST,RUNNING> mtu 1500\n\tinet6 fe80::2%en2 prefixlen 64\n\
         \tinet 198.51.100.1 netmask 0xfffffffc broadcast 198.51.100.3\n\tstatus: inactive\n\
         utun4: flags=8051<UP,POINTOPOINT> mtu 1280\n\tinet 100.64.0.9 --> 100.64.0.9 netmask 0xffffffff\n\
         bridge0: flags=8822<BROADCAST> mtu 1500\n    member: en2 flags=3<LEARNING,DISCOVER>\n    status: active\n",
    );
    let summary = found
        .iter()
        .map(|found| (found.name.as_str(), found.up, found.active));
    let expected = [
        ("stf0", false, None),
        ("en2", true, Some(false)),
        ("utun4", true, None),
        ("bridge0", false, Some(true)),
    ];
    assert_eq!(summary.collect::<Vec<_>>(), expected);
    assert_eq!(found[1].ipv4, ["198.51.100.1/30".parse().unwrap()]);
    assert_eq!(found[1].addresses.len(), 2);
    assert_eq!(found[2].ipv4, ["100.64.0.9/32".parse().unwrap()]);
    assert_eq!(found[3].members, ["en2"]);
}

#[test]
fn routes_are_completed_and_only_real_networks_kept() {
    let routes = network::routes(
        "Routing tables\n\nInternet:\nDestination Gateway Flags Netif Expire\n\
         default 192.0.2.1 UGScg en0\n0/1 100.64.0.1 UGScg utun4\n10 link#20 UCS utun4\n172.16/12 link#20 UCS utun4\n\
         192.0.2 link#6 UCS en0 !\n192.0.2.7 2:0:0:0:0:1 UHLWI en0 1177\n127 127.0.0.1 UCS lo0\n",
    );
    let summary: Vec<String> = routes
        .iter()
        .map(|route| format!("{} {}", route.network, route.interface))
        .collect();
    assert_eq!(
        summary,
        [
            "10.0.0.0/8 utun4",
            "172.16.0.0/12 utun4",
            "192.0.2.0/24 en0"
        ]
    );
}

#[test]
fn a_renamed_bridge_service_is_found_by_its_device() {
    let services = network::services(
        "An asterisk (*) denotes that\n(*) Pont (TB)\n(Hardware Port: Thunderbolt Bridge, Device: bridge0)\n",
    );
    let expected = network::Service {
        name: "Pont (TB)".into(),
        interface: "bridge0".into(),
        enabled: false,
    };
    assert_eq!(services, [expected]);
    assert!(!network::bridge_service("Wi-Fi\n*Thunderbolt Bridge\n")[0].enabled);
}

#[test]
fn gids_are_found_by_value_in_either_spelling() {
    let devices = rdma::devices(
        "hca_id:\trdma_en3\n\tstate:\tPORT_ACTIVE (4)\n\tphys_state:\tLINK_UP (5)\n\tGID[  1]:\tfe80::1\n\tGID[  2]:\t::ffff:192.0.2.1\n\
         \tGID[ 13]:\t0000:0000:0000:0000:0000:ffff:c000:0202, RoCE v2\nhca_id:\trdma_en4\n\tstate:\tPORT_DOWN (1)\n",
    );
    assert!(devices[0].is_active() && !devices[1].is_active());
    assert_eq!(
        devices[0].ipv4_gids,
        Some(vec![
            (2, [192, 0, 2, 1].into()),
            (13, [192, 0, 2, 2].into())
        ])
    );
    assert_eq!(devices[1].ipv4_gids, None);
}

#[test]
fn versions_compare_as_numbers() {
    let os = |version: &str| {
        system::OsVersion::parse(&format!(
            "ProductVersion:\t{version}\nProductVersionExtra:\t(a)\nBuildVersion:\t1A1\n"
        ))
        .unwrap()
    };
    assert!(
        os("26.10").at_least(26, 2) && os("27").at_least(26, 2) && os("26.2.1").at_least(26, 2)
    );
    assert!(!os("26.1.9").at_least(26, 2) && !os("15.7").at_least(26, 2));
    assert_eq!(
        system::sleep_minutes(
            " Sleep On Power Button 1\n disksleep 10\n sleep 0 (sleep prevented by powerd)\n"
        ),
        Some(0)
    );
}

#[test]
fn rivals_are_known_by_program_and_not_by_a_word_in_the_arguments() {
    let ps = "  PID COMMAND\n 10 /Applications/EXO.app/Contents/MacOS/EXO\n 11 uv run exo\n 12 /opt/bin/python3.12 -u -m mlx_lm.server --port 1\n \
        13 Python train.py\n 14 vim exo\n 15 /usr/libexec/exodus\n 16 tail -f mlx_lm.log\n 17 boltmesh doctor\n 18 boltmesh bench -n 2\n 19\n";
    let found: Vec<_> = system::rivals(ps, "13\n")
        .iter()
        .map(|process| (process.pid, process.is_exo))
        .collect();
    assert_eq!(
        found,
        [
            (10, true),
            (11, true),
            (12, false),
            (13, false),
            (18, false)
        ]
    );
}

/// A Mac without ports, whose other programs gave these answers.
fn answering(answers: &[(&str, &str)]) -> Mac {
    let required = [
        (
            "system_profiler SPThunderboltDataType -json",
            r#"{"SPThunderboltDataType": []}"#,
        ),
        ("networksetup -listallhardwareports", ""),
        ("ifconfig -a", ""),
    ];
    let frame = |(title, text): &(&str, &str)| {
        format!("@@boltmesh begin {title}\n{text}\n@@boltmesh end 0\n")
    };
    let output: String = required.iter().chain(answers).map(frame).collect();
    Mac::parse("a", &output).unwrap()
}

#[test]
fn no_words_in_a_path_change_what_the_firewall_is_taken_to_say() {
    let mut random = fastrand::Rng::with_seed(11);
    let pieces = [
        "/",
        "is blocked",
        "is permitted",
        "not part of the firewall",
        "'",
        "é",
        ".",
    ];
    for _ in 0..500 {
        let words = (0..random.usize(..6)).map(|_| random.choice(pieces).unwrap());
        let path = format!("/{}", words.collect::<String>());
        for (answer, expected) in [
            ("is permitted.", None),
            ("is blocked.", Some(Firewall::Blocks(path.clone()))),
            (
                "is not part of the firewall",
                Some(Firewall::NoRule(path.clone())),
            ),
        ] {
            let mac = answering(&[
                (
                    "socketfilterfw --getglobalstate",
                    "Firewall is enabled. (State = 1)",
                ),
                ("socketfilterfw --getblockall", "Block all DISABLED!"),
                ("python -c", &path),
                (
                    "socketfilterfw --getappblocked",
                    &format!("The application {path} {answer}"),
                ),
            ]);
            assert_eq!(mac.firewall, expected, "{path}");
        }
    }
}

#[test]
fn mlx_lm_is_old_by_its_numbers_whatever_follows_them() {
    let mut random = fastrand::Rng::with_seed(21);
    for _ in 0..500 {
        let (major, minor) = (random.u32(..2), random.u32(..120));
        let rest = random.choice(["", ".0", ".31", "rc1", ".0.dev9+g1é", ".99999999999"]);
        let version = format!("{major}.{minor}{}", rest.unwrap());
        let cluster = Cluster::new(vec![answering(&[("mlx-lm", &version)])], Vec::new());
        let findings = doctor::diagnose(&cluster, None);
        let warned = findings.iter().any(|finding| finding.code == "mlx-lm-old");
        assert_eq!(warned, major == 0 && minor < 32, "{version}");
    }
}
