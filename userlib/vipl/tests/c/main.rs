//! Builds C programs against the header and the shared library, and runs them on a firmware process.

use std::path::Path;
use std::process::Command;

use lanai_harness::{FirmwareProcess, Testbed};

fn run_command(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{}: {}", output.status, String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

fn build_and_run(source: &str, arguments: &[&str]) -> String {
    build_and_run_on(Testbed::with_process(3).process(), source, arguments)
}

fn build_and_run_on(firmware: &FirmwareProcess, source: &str, arguments: &[&str]) -> String {
    let (package_directory, scratch_directory) =
        (Path::new(env!("CARGO_MANIFEST_DIR")), tempfile::tempdir().unwrap());
    let (program, library_directory) =
        (scratch_directory.path().join("program"), std::env::current_exe().unwrap().with_file_name(""));
    run_command(
        Command::new("cc")
            .args(["-Wall", "-Wextra", "-Werror", "-pthread", "-I"])
            .args([
                &package_directory.join("include"),
                &package_directory.join(source),
                &library_directory.join("libvipl.so"),
            ])
            .arg("-o")
            .arg(&program),
    );
    run_command(
        Command::new(program)
            .args(arguments)
            .current_dir(&scratch_directory)
            .env("LANAI_DIR", firmware.socket_directory())
            .env("FIRMWARE_PID", firmware.id().to_string())
            .env_remove("LANAI_DEVICE"),
    )
}

#[test]
fn example_transfers_verified_messages() {
    assert!(build_and_run("examples/pingpong.c", &["70000", "40"]).contains("70000 B stream"));
}

/// This case kills the firmware process, which a `Testbed` would report as a failure.
#[test]
fn device_loss_flushes_descriptors() {
    build_and_run_on(
        &FirmwareProcess::start(3).unwrap(),
        "tests/c/behaviour.c",
        &["device_loss_flushes_descriptors"],
    );
}

macro_rules! cases {
    ($source:literal: $($name:ident),* $(,)?) => {$(
        #[test]
        fn $name() {
            build_and_run($source, &[stringify!($name)]);
        }
    )*};
}

cases!("tests/c/behaviour.c":
    transfers_deliver_data_and_status,
    invalid_descriptors_complete_with_error_status,
    invalid_arguments_are_rejected,
    server_rejects_then_accepts_client,
    handlers_run_for_completions_and_errors,
    completion_queue_reports_receives,
    concurrent_senders_complete_in_order,
    name_service_resolves_and_discovers_hosts,
    notify_request_survives_broken_connection,
);

cases!("tests/c/portability.c":
    device_names_of_other_providers_open_the_same_nics,
    host_name_resolves_into_a_zeroed_address,
    null_ptag_selects_first_tag,
    second_handle_accepts_clients_of_the_nic,
    errors_reach_only_the_handle_that_owns_the_vi,
    last_word_of_an_rdma_write_is_visible_last,
    close_in_forked_child_keeps_parent_connected,
    invalid_peer_timeout_is_rejected,
);
