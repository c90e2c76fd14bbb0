"""Checks testpmd on one model. Run it under `lanai exec --vfio --strict --nodes 4 --model MODEL`, with MODEL.

testpmd forwards from nic0 to nic1. lanai's driver sends to it from nic2, and receives from it on nic3.
"""

import collections
import json
import os
import random
import re
import socket
import subprocess
import sys
import time

from frames import TCP, UDP, build_packet, compute_rss_hash, format_pcap, parse_pcapng
from testpmd import TIMEOUT_SECONDS, Testpmd

MODEL = sys.argv[1]
IS_VIRTIO = MODEL.startswith("virtio")
QUEUE_COUNT = 4
GENERATOR = random.Random(1)


def format_mac(nic):
    return f"00:60:dd:00:00:{nic}0"


def build_addresses(destination_nic, source_nic):
    return bytes.fromhex((format_mac(destination_nic) + format_mac(source_nic)).replace(":", ""))


def run_lanai(*arguments):
    result = subprocess.run(["lanai", *arguments], capture_output=True, text=True, timeout=TIMEOUT_SECONDS, check=False)
    assert result.returncode == 0, result.stderr
    return result.stdout


def start_lanai(*arguments):
    """Starts a command that runs until it has recorded its events, and waits until it is ready."""
    process = subprocess.Popen(["timeout", str(TIMEOUT_SECONDS), "lanai", *arguments],
                               stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    line = process.stderr.readline()
    assert b"Ctrl-C" in line, line
    return process


def query_function(nic):
    """Returns the emulator's status of the function that testpmd uses on `nic`."""
    with socket.socket(socket.AF_UNIX) as control:
        control.connect(os.environ["LANAI_DIR"] + "/control.sock")
        control.sendall(b'{"request":"status"}\n')
        functions = json.loads(control.makefile().readline())["ok"]["functions"]
    return next(function for function in functions if function["id"] == {"nic": nic, "function": 0})


def wait_until(description, predicate):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not predicate():
        assert time.monotonic() < deadline, f"timed out waiting until {description}"
        time.sleep(0.05)


def send_packets(packets):
    with open("sent.pcap", "wb") as file:
        file.write(format_pcap(build_addresses(0, 2) + packet for packet in packets))
    run_lanai("send", "nic2", "--file", "sent.pcap", "--rate", "max")


def forward_packets(testpmd, packets, expected, is_ordered=True):
    """Sends `packets` through testpmd, asserts that `expected` arrive, and returns testpmd's forwarding statistics."""
    testpmd.execute("start")
    receiver = start_lanai("receive", "nic3", "--count", str(len(expected)), "-w", "-")
    send_packets(packets)
    received = parse_pcapng(receiver.communicate()[0])
    statistics = testpmd.execute("stop")
    expected = [build_addresses(3, 1) + packet for packet in expected]
    assert len(received) == len(expected), f"{len(received)} frames arrived; expected {len(expected)}"
    for actual, frame in zip(received, expected) if is_ordered else zip(sorted(received), sorted(expected)):
        assert actual == frame, f"received {actual.hex()}; expected {frame.hex()}"
    return statistics


def check_forwarding(testpmd):
    lengths = [18, 1472] + [GENERATOR.randint(18, 1472) for _ in range(118)]
    packets = [build_packet(UDP, 1000, GENERATOR.randbytes(length)) for length in lengths]
    forward_packets(testpmd, packets, packets)


def check_rss(testpmd):
    ports = range(2000, 2100)
    packets = [build_packet(UDP, port, GENERATOR.randbytes(50)) for port in ports]
    statistics = forward_packets(testpmd, packets, packets, is_ordered=False)
    streams = re.findall(r"RX Port= *0/Queue= *(\d+).*\s+RX-packets: (\d+)", statistics)
    expected = collections.Counter(compute_rss_hash(port) % QUEUE_COUNT for port in ports)
    assert {int(queue): int(count) for queue, count in streams} == expected, f"expected {expected} frames per queue"


def check_counters(testpmd):
    for port, direction, name in [(0, "RX", "received"), (1, "TX", "sent")]:
        actual, counters = testpmd.query_counters(port), query_function(port)["counters"]
        expected = (counters[f"{name}-frames"], counters[f"{name}-bytes"])
        assert (actual[f"{direction}-packets"], actual[f"{direction}-bytes"]) == expected, f"expected {expected}"


def check_port_restart(testpmd):
    testpmd.execute("port stop all", "port start all")
    check_forwarding(testpmd)


def check_link_flap(testpmd):
    for state in ["down", "up"]:
        start = len(testpmd.transcript)
        run_lanai("fault", "nic0", f"link-{state}")
        testpmd.read_until("Port 0: link state change event", start)
        wait_until(f"the link is {state}", lambda: f"Link status: {state}" in testpmd.execute("show port info 0"))
    check_forwarding(testpmd)


def check_checksum_offload(testpmd):
    # virtio-net has no IP checksum offload, and does not report bad checksums.
    layers = ["udp", "tcp"] if IS_VIRTIO else ["ip", "udp", "tcp"]
    testpmd.execute("port stop 1", *(f"csum set {layer} hw 1" for layer in layers), "port start 1", "set fwd csum")
    flows = [(protocol, 3000, GENERATOR.randbytes(length)) for protocol in (TCP, UDP) for length in (18, 333, 1400)]
    valid = [build_packet(*flow) for flow in flows]
    invalid = [build_packet(*flow, checksum_error=0x0110) for flow in flows]
    statistics = forward_packets(testpmd, valid + invalid, valid + valid, is_ordered=False)
    # DPDK ignores the 82599's UDP checksum errors, because of an erratum.
    bad_count = {"ixgbe": len(invalid) // 2, "igb": len(invalid)}.get(MODEL, 0)
    assert re.search(rf"Bad-l4csum: {bad_count}\b", statistics), f"expected {bad_count} bad checksums"


def check_tso(testpmd):
    mss, payload = 400, GENERATOR.randbytes(1460)
    testpmd.execute("port stop 1", f"tso set {mss} 1", "port start 1")
    expected = [build_packet(TCP, 4000, payload[offset:offset + mss], sequence=offset, identification=offset // mss)
                for offset in range(0, len(payload), mss)]
    forward_packets(testpmd, [build_packet(TCP, 4000, payload)], expected)


def check_tools(testpmd):
    capture, trace = start_lanai("capture", "nic0", "--count", "1"), start_lanai("trace", "nic1", "--count", "1")
    packet = build_packet(UDP, 5000, bytes(range(30)))
    forward_packets(testpmd, [packet], [packet])
    assert parse_pcapng(capture.communicate()[0]) == [build_addresses(0, 2) + packet]
    assert b"nic1.0" in trace.communicate()[0]
    assert "nic1.0" in run_lanai("top", "--count", "1")


def check_injected_fault(testpmd):
    testpmd.execute("start")
    run_lanai("fault", "nic0", "dma-fault")
    send_packets([build_packet(UDP, 6000, bytes(18))])
    wait_until("nic0 stops", lambda: query_function(0)["failure"])
    assert re.search("stopped +injected-fault: .*dma-fault", run_lanai("info", "nic0"))
    testpmd.execute("stop")


def main():
    addresses = os.environ["LANAI_PCI_DEVICES"].split()
    memory = ["--in-memory"] if MODEL == "igb" else ["--no-huge", "-m", "128"]
    receive_checksums = "--rx-offloads=0xc" if IS_VIRTIO else "--enable-rx-cksum"
    options = ["--forward-mode=mac", f"--eth-peer=1,{format_mac(3)}", f"--rxq={QUEUE_COUNT}", f"--txq={QUEUE_COUNT}",
               "--rss-udp", receive_checksums, "--no-flush-rx"]
    with Testpmd([*memory, "-a", addresses[0], "-a", addresses[1]], options) as testpmd:
        for check in [check_forwarding, check_rss, check_counters, check_port_restart, check_link_flap,
                      check_checksum_offload, check_tso, check_tools, check_injected_fault]:
            check(testpmd)
            print(f"ok      {MODEL}: {check.__name__.removeprefix('check_').replace('_', ' ')}", flush=True)


main()
