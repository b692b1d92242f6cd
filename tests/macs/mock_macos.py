"""The macOS programs of a mock Mac, over one JSON file of state.

`save` renders the output of every read-only command into the Mac's `answers` folder, where a shell
stub finds it without starting Python. Commands that change something run this file.
"""

import json
import os
import sys
from typing import Any

State = dict[str, Any]


def load(root: str) -> State:
    with open(f"{root}/state.json") as file:
        state: State = json.load(file)
    return state


def save(root: str, state: State) -> None:
    files = {f"answers/{command}": text for command, text in answers(state).items()}
    for name, text in {**files, "state.json": json.dumps(state)}.items():
        with open(f"{root}/{name}", "w") as file:
            file.write(text)


def bus(state: State, port: State) -> State:
    peer = port["peer"]
    items = (
        [{"_name": port["accessory"], "vendor_name_key": "Example"}] if port["accessory"] else []
    )
    if peer:
        mac = {"_name": peer["model"], "domain_uuid_key": peer["uuid"]}
        items = [{**items[0], "_items": [mac]} if items else mac]
    return {
        "_name": f"thunderboltusb4_bus_{port['number'] - 1}",
        "device_name_key": state["model"],
        "domain_uuid_key": port["uuid"],
        "receptacle_1_tag": {
            "current_speed_key": f"{port['gbps']} Gb/s"
            if items
            else f"Up to {state['ceiling']} Gb/s",
            "receptacle_id_key": str(port["number"]),
            "receptacle_status_key": f"receptacle_{'' if items else 'no_devices_'}connected",
        },
        **({"_items": items} if items else {}),
    }


def interface(name: str, up: bool, active: bool, addresses: list[list[str]], more: str = "") -> str:
    flags = "8863<UP," if up else "8862<"
    text = f"{name}: flags={flags}BROADCAST,SMART,RUNNING,SIMPLEX,MULTICAST> mtu 1500\n"
    for address, mask in addresses:
        text += f"\tinet {address} netmask 0x{bytes(map(int, mask.split('.'))).hex()}\n"
    return f"{text}{more}\tstatus: {'active' if active else 'inactive'}\n"


def device(name: str, port: State) -> str:
    active = port["up"] and port["peer"] and port["peer"]["rdma"] and not port["wedged"]
    mapped = [] if port["no_gid"] else [f"::ffff:{address}" for address, _ in port["addresses"]]
    gids = "".join(f"\t\t\tGID[{i:3}]:\t\t{gid}\n" for i, gid in enumerate(["fe80::1", *mapped]))
    state = "PORT_ACTIVE (4)" if active else "PORT_DOWN (1)"
    return f"hca_id:\trdma_{name}\n\t\tport:\t1\n\t\t\tstate:\t\t\t{state}\n{gids}\n"


def answers(state: State) -> dict[str, str]:
    ports, bridge = state["ports"], state["bridge"]
    devices = ports if state["rdma"] and state["ceiling"] > 40 else {}
    members = "".join(
        f"\tmember: {name} flags=3<LEARNING,DISCOVER>\n" for name in bridge["members"]
    )
    interfaces = {
        "en0": interface("en0", True, True, state["lan"]),
        **{n: interface(n, p["up"], bool(p["peer"]), p["addresses"]) for n, p in ports.items()},
        "bridge0": interface("bridge0", bridge["up"], bool(members), bridge["addresses"], members),
    }
    hardware = {"Ethernet": "en0", "Thunderbolt Bridge": "bridge0"}
    hardware |= {f"Thunderbolt {port['number']}": name for name, port in ports.items()}
    buses = [bus(state, port) for port in reversed(ports.values())]
    level = state["firewall"]["state"]
    version = "python3 -c from importlib.metadata import version; print(version({}))"
    return {
        "system_profiler SPThunderboltDataType -json": json.dumps({"SPThunderboltDataType": buses}),
        "networksetup -listallhardwareports": "".join(
            f"\nHardware Port: {port}\nDevice: {name}\n" for port, name in hardware.items()
        ),
        "networksetup -listnetworkserviceorder": (
            "An asterisk (*) denotes that a network service is disabled.\n"
            "(1) Ethernet\n(Hardware Port: Ethernet, Device: en0)\n\n"
            f"({'2' if bridge['enabled'] else '*'}) {bridge['service']}\n"
            "(Hardware Port: Thunderbolt Bridge, Device: bridge0)\n"
        ),
        "ifconfig -a": "".join(interfaces.values()),
        **{f"ifconfig {name}": text for name, text in interfaces.items()},
        "ipconfig getifaddr en0": "".join(f"{address}\n" for address, _ in state["lan"][:1]),
        "netstat -rn -f inet": "Destination Gateway Flags Netif Expire\n"
        + "".join(f"{network} link#20 UCS utun4\n" for network in state["vpn_routes"]),
        "sw_vers": "ProductName:\t\tmacOS\nProductVersion:\t\t{}\nBuildVersion:\t\t{}\n".format(
            *state["macos"]
        ),
        "rdma_ctl status": "enabled\n" if state["rdma"] else "disabled\n",
        "ibv_devices": "    device\t   node GUID\n    ------\t----------------\n"
        + "".join(f"    rdma_{name}\t0000000000000001\n" for name in devices),
        "ibv_devinfo -v": "".join(device(name, port) for name, port in devices.items()),
        "pmset -g": f"Currently in use:\n disksleep 10\n sleep {state['sleep']}\n",
        "sysctl -n machdep.cpu.brand_string": f"{state['chip']}\n",
        "system_profiler SPDisplaysDataType": f"      Total Number of Cores: {state['gpu']}\n",
        "sysctl -n hw.memsize": f"{state['memory_gib'] << 30}\n",
        "sysctl -n iogpu.wired_limit_mb": f"{state['wired_limit_mb']}\n",
        "vm_stat": "Mach Virtual Memory Statistics: (page size of 16384 bytes)\n"
        f"Pages free:        1000.\nPages wired down:    {state['wired_gib'] << 16}.\n",
        "ioreg -r -d 1 -w 0 -c IOAccelerator": '  "PerformanceStatistics" = '
        f'{{"Tiler Utilization %"=0,"Device Utilization %"={state["gpu_percent"]}}}\n',
        "ps -axo pid,command": "  PID COMMAND\n    1 /sbin/launchd\n"
        + "".join(f"{pid:5} {command}\n" for pid, command, _ in state["processes"]),
        "ps -axEww -o pid,command": "".join(f"{p} {c} {env}\n" for p, c, env in state["processes"]),
        **{version.format(f'"{name}"'): f"{state[name]}\n" for name in ("mlx", "mlx-lm")},
        "socketfilterfw --getglobalstate": "Firewall is {}. (State = {})\n".format(
            ["disabled", "enabled", "blocking all non-essential incoming connections"][level], level
        ),
        "socketfilterfw --getblockall": "Firewall has block all state set to {}.\n".format(
            "enabled" if level == 2 else "disabled"
        ),
        "socketfilterfw --getappblocked": f"The application is {state['firewall']['rule']}\n",
    }


def change(state: State, words: list[str]) -> None:
    """Applies a command as macOS would, or raises."""
    ports, bridge = state["ports"], state["bridge"]
    match words:
        case ["ifconfig", "bridge0", "deletem", name]:
            bridge["members"].remove(name)
        case ["ifconfig", "bridge0", "addm", name] if name not in bridge["members"]:
            bridge["members"] = sorted([*bridge["members"], name])
        case ["ifconfig", name, "up" | "down" as flag]:
            (bridge if name == "bridge0" else ports[name])["up"] = flag == "up"
        case ["ifconfig", name, "inet", address, "netmask", mask]:
            ports[name]["addresses"][:1] = [[address, mask]]
            ports[name]["up"] = True
        case ["ifconfig", name, "inet", address, "netmask", mask, "alias"]:
            ports[name]["addresses"].append([address, mask])
        case ["ifconfig", name, "inet", address, "-alias"]:
            held = ports[name]["addresses"]
            del held[[known for known, _ in held].index(address)]
        case ["networksetup", "-setnetworkserviceenabled", service, flag] if (
            service == bridge["service"]
        ):
            bridge["enabled"] = {"on": True, "off": False}[flag]
        case ["pmset", "-a", "sleep", minutes]:
            state["sleep"] = int(minutes)
        case ["sysctl", setting] if setting.startswith("iogpu.wired_limit_mb="):
            state["wired_limit_mb"] = int(setting.split("=")[1])
        case ["socketfilterfw", "--setblockall", "off"]:
            state["firewall"]["state"] = 1
        case ["socketfilterfw", "--add" | "--unblockapp", path] if os.path.exists(path):
            state["firewall"]["rule"] = "permitted"
        case ["launchctl", "bootstrap" | "bootout", "system", _] | ["route", "change", *_]:
            pass
        case ["launchctl", "bootout", service] if service.startswith("system/"):
            pass
        case _:
            raise ValueError("bad usage")


def main() -> None:
    root, words = os.environ["MOCK_MAC"], sys.argv[1:]
    state = load(root)
    try:
        if "MOCK_SUDO" not in os.environ:
            raise ValueError("permission denied")
        if state["failing"] and state["failing"] in " ".join(words):
            raise ValueError("Input/output error")
        change(state, words)
    except (KeyError, ValueError) as error:
        sys.exit(f"{words[0]}: {error}")
    state["changes"].append(" ".join(words))
    save(root, state)


if __name__ == "__main__":
    main()
