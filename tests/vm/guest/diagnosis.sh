# shellcheck shell=dash
# Functions that compare the errors of `lanai doctor` and of opening a NIC, and run the fixes that they suggest. Both
# commands run as an unprivileged user.
# shellcheck source=tests/vm/guest/common.sh
. /rig/common.sh

# The command name of lanai, and the commands that run before it in the user's shell.
lanai=lanai
shell_setup=:

run_in_user_shell() { run_as_tester "$shell_setup; $*"; }

# extract_fix PATTERN: prints the command between backticks in /tmp/output, from the line that matches PATTERN or the
# next line.
extract_fix() {
    # shellcheck disable=SC2016 # literal backticks
    grep -E -A1 -- "$1" /tmp/output | sed -n 's/^[^`]*`\([^`]*\)`.*/\1/p' | head -n 1
}

# assert_doctor_and_open_fail PATTERN NIC: asserts that doctor and selftest both fail with an error that matches PATTERN
# and suggest the same command. Stores that command in $fix.
assert_doctor_and_open_fail() {
    assert_failure "^problem .*$1" run_in_user_shell "$lanai doctor $2"
    fix=$(extract_fix "^problem .*$1")
    assert_failure "^failed .*$1" run_in_user_shell "$lanai selftest $2 --only reset"
    [ "$(extract_fix "^failed .*$1")" = "$fix" ]
}

# assert_doctor_and_open_pass NIC
assert_doctor_and_open_pass() {
    assert_output "^ok +$1" run_in_user_shell "$lanai doctor $1"
    assert_output '^passed +reset' run_in_user_shell "$lanai selftest $1 --only reset"
}

# apply_suggested_fix PATTERN NIC: calls assert_doctor_and_open_fail, and then runs the suggested command.
apply_suggested_fix() {
    assert_doctor_and_open_fail "$@"
    run_in_user_shell "${fix:?}"
}
