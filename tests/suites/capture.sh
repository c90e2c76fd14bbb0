#!/bin/bash
# Checks that tshark decodes a capture of the self-test with lanai's dissector, from a file and from a pipe.
set -euo pipefail

# shellcheck source=tests/need.sh
. tests/need.sh
need tshark tshark
need text2pcap wireshark-common

lanai=${CARGO_TARGET_DIR:-target}/debug/lanai
build_workspace

LANAI_DIR=$(mktemp -d)
export LANAI_DIR
trap 'kill $(jobs -p) 2>/dev/null || true; wait; rm -rf "$LANAI_DIR"' EXIT

# wait_until_started PID LOG_FILE: waits until the process PID has written its startup message to LOG_FILE.
wait_until_started() {
    for _ in $(seq 600); do
        grep --quiet --no-messages 'Ctrl-C stops' "$2" && return
        kill -0 "$1" && sleep 0.05
    done
    return 1
}

"$lanai" capture --dissector >"$LANAI_DIR/lanai.lua"
run_tshark() { tshark -X "lua_script:$LANAI_DIR/lanai.lua" "$@"; }

# assert_frame_count FILTER OPERATOR EXPECTED: compares the number of frames that match the display filter FILTER with
# EXPECTED, using the `test` operator OPERATOR.
assert_frame_count() {
    local frame_count
    frame_count=$(run_tshark -r "$LANAI_DIR/nic0.pcapng" -Y "$1" 2>"$LANAI_DIR/tshark.log" | wc -l)
    test "$frame_count" "$2" "$3" || { echo "FAILED  $1: $frame_count frames, expected $2 $3" && exit 1; }
    echo "ok      $1: $frame_count frames"
}

# count_decoded_fragments FLAGS: builds a Datagram with the header flags FLAGS (hexadecimal) and a payload of 16 zero
# bytes, which is one empty record. Prints 1 if the dissector decodes the record, and otherwise 0.
count_decoded_fragments() {
    echo "0000 10 01 $1$(printf ' 00%.0s' {1..21}) 10$(printf ' 00%.0s' {1..59})" |
        text2pcap -q -e 0x88b5 - "$LANAI_DIR/fragment.pcapng" &>/dev/null
    run_tshark -r "$LANAI_DIR/fragment.pcapng" -Y lanai.tag 2>/dev/null | wc -l
}
test "$(count_decoded_fragments 01)" -eq 1
test "$(count_decoded_fragments 02)" -eq 0
echo "ok      records are decoded only in a first fragment"

"$lanai" sim --strict 2>"$LANAI_DIR/sim.log" &
wait_until_started $! "$LANAI_DIR/sim.log"
"$lanai" capture nic0 -w "$LANAI_DIR/nic0.pcapng" 2>"$LANAI_DIR/capture.log" &
capture_pid=$!
wait_until_started $capture_pid "$LANAI_DIR/capture.log"
"$lanai" selftest nic0 --peer nic1 --only messages,rdma,ports >/dev/null
kill $capture_pid
wait $capture_pid

assert_frame_count frame -eq "$(awk '/frames captured/ { print $1 }' "$LANAI_DIR/capture.log")"
assert_frame_count '!lanai || _ws.malformed || _ws.lua.error' -eq 0
assert_frame_count 'frame.len != 14 + 64 + lanai.payload_len + 4' -eq 0
assert_frame_count 'frame.packet_flags_direction == 1 && eth.dst != 00:60:dd:00:00:00' -eq 0
assert_frame_count 'frame.packet_flags_direction == 2 && eth.src == 00:60:dd:00:00:00' -gt 0
assert_frame_count "frame.time_epoch < $(($(date +%s) - 600))" -eq 0
for kind in Datagram Send Write Read Reply Ack; do
    assert_frame_count "lanai.kind == \"$kind\"" -gt 0
done
assert_frame_count 'lanai.kind == "Write" && lanai.flags.first == 1 && lanai.remaining_len < lanai.payload_len' -eq 0
assert_frame_count '!(lanai.version == 1)' -eq 0
assert_frame_count 'lanai.kind == "Read" && lanai.region_key && lanai.sink_key && lanai.read_len > 0' -gt 0
assert_frame_count 'lanai.kind == "Reply" && lanai.region_key' -eq 0
assert_frame_count 'lanai.tag && lanai.message' -gt 0

"$lanai" capture nic1 --count 3 2>"$LANAI_DIR/pipe.log" | run_tshark -r - >"$LANAI_DIR/pipe.txt" 2>/dev/null &
pipe_pid=$!
wait_until_started $pipe_pid "$LANAI_DIR/pipe.log"
"$lanai" selftest nic0 --peer nic1 --only messages >/dev/null
wait $pipe_pid
test "$(grep --count ' lanai ' "$LANAI_DIR/pipe.txt")" -eq 3
echo "ok      capture to a pipe"
