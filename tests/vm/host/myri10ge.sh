# shellcheck shell=bash disable=SC2154 # rig.sh sets the variables
# Two emulated NICs for Linux's myri10ge driver, and a third for lanai's driver on the host. If Z8E_IMAGE is
# set, they are z8e models that boot this image.

on_start_echo() {
    "$target/debug/examples/tcp_echo" nic2 10.0.0.3/24 >"$scratch/echo.log" 2>&1 &
}

start_firmware --strict --nodes 3 ${Z8E_IMAGE:+--model z8e --firmware "$Z8E_IMAGE"}
add_emulated_nic nic0
add_emulated_nic nic1
boot_guest myri10ge
