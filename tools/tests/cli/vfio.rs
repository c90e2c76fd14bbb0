//! `lanai exec --vfio`, with lanai's own VFIO backend and with the C programs in `tests/vfio/`.
//! `tests/suites/dpdk.sh` runs DPDK under it.

use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::{env, fs};

use lanai_harness::FirmwareProcess;
use tempfile::TempDir;

use crate::expect_usage_error;

const LIBRARY_NAME: &str = "liblanai_preload.so";

/// A prefix with the layout of `userlib/install`. `cargo test` does not put the library beside the command.
struct Installation(TempDir);

impl Installation {
    fn without_library() -> Installation {
        let prefix =
            tempfile::Builder::new().prefix("with space").tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        fs::create_dir(prefix.path().join("bin")).unwrap();
        fs::hard_link(env!("CARGO_BIN_EXE_lanai"), prefix.path().join("bin/lanai")).unwrap();
        Installation(prefix)
    }

    fn new() -> Installation {
        let installation = Installation::without_library();
        let directory = installation.0.path().join("lib/lanai");
        fs::create_dir_all(&directory).unwrap();
        symlink(env::current_exe().unwrap().with_file_name(LIBRARY_NAME), directory.join(LIBRARY_NAME))
            .unwrap();
        installation
    }

    /// Returns `lanai exec --vfio` with `arguments`, and with `lanai` in its search path.
    fn create_command(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new("lanai");
        command.env("PATH", format!("{}/bin:{}", self.0.path().display(), env::var("PATH").unwrap()));
        command.args(["exec", "--vfio"]).args(arguments);
        command
    }
}

fn run_exec(arguments: &[&str]) -> Output {
    Installation::new().create_command(arguments).output().unwrap()
}

/// Asserts that `output` has the exit code `expected_code`, and returns its standard output and standard error.
#[track_caller]
fn expect_exit(output: Output, expected_code: i32) -> String {
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert_eq!(output.status.code(), Some(expected_code), "{text}");
    text
}

fn run_script(options: &[&str], script: &str) -> String {
    expect_exit(run_exec(&[options, &["--strict", "--", "sh", "-ec", script]].concat()), 0)
}

fn compile_program(name: &str, flags: &[&str], sources: &[&str]) -> String {
    let program = PathBuf::from(env!("CARGO_TARGET_TMPDIR")).join(name);
    let mut compiler = Command::new("cc");
    compiler.current_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/vfio"));
    expect_exit(compiler.args(flags).args(sources).arg("-o").arg(&program).output().unwrap(), 0);
    program.into_os_string().into_string().unwrap()
}

#[test]
fn sysfs_has_only_emulated_functions() {
    let script = r#"echo "$LANAI_PCI_DEVICES"; ls /sys/bus/pci/devices; cd /sys//bus/./pci/devices/f000:02:00.0
        cat vendor device class; basename "$(readlink driver)"; ls iommu_group/devices
        test ! -e /sys/devices/pci0000:00; test ! -e /proc/bus/pci"#;
    let expected = "f000:00:00.0 f000:01:00.0 f000:02:00.0\nf000:00:00.0\nf000:01:00.0\nf000:02:00.0\n\
                    0x14c1\n0x0008\n0x020000\nvfio-pci\nf000:02:00.0\n";
    assert_eq!(run_script(&["--nodes", "3"], script), expected);
}

#[test]
fn list_and_doctor_report_functions_as_ready() {
    let output = run_script(&[], "lanai list; lanai doctor");
    for address in ["f000:00:00.0", "f000:01:00.0"] {
        let has_line = |words: &[&str]| {
            output.lines().any(|line| line.contains(address) && words.iter().all(|word| line.contains(word)))
        };
        assert!(
            has_line(&["14c1:0008", "vfio-pci", "ready"]) && has_line(&["ok", "can open it"]),
            "{output}"
        );
    }
}

#[test]
fn doctor_reports_group_that_another_process_holds() {
    let output = run_script(&[], "exec 3<>/dev/vfio/0; ! lanai doctor f000:00:00.0");
    assert!(output.contains("problem") && output.contains("/dev/vfio/0"), "{output}");
}

#[test]
#[cfg(target_arch = "x86_64")]
fn selftest_passes_through_kernel_backend() {
    let selftest = "lanai selftest f000:00:00.0 --peer f000:01:00.0";
    let output = run_script(&[], selftest);
    assert!(
        output.lines().count() >= 10 && output.lines().all(|line| line.starts_with("passed")),
        "{output}"
    );
    // The other stages do not depend on the backend.
    for model in ["ixgbe", "igb", "virtio-net"] {
        let output = run_script(&["--model", model], &format!("{selftest} --only interrupts"));
        assert!(output.contains("passed   interrupts"), "{model}: {output}");
    }
}

/// A socket without a control socket beside it is handled like that of any other server.
#[test]
fn device_option_presents_running_server() {
    let (firmware, directory) = (FirmwareProcess::start(2).unwrap(), tempfile::tempdir().unwrap());
    let link = directory.path().join("custom.sock");
    symlink(firmware.socket_path(1), &link).unwrap();
    let devices = format!("{},{}", firmware.socket_path(0).display(), link.display());
    let output = run_exec(&["--device", &devices, "--", "lanai", "doctor", "f000:00:00.0", "f000:01:00.0"]);
    assert_eq!(expect_exit(output, 0).matches("can open it").count(), 2);
    let output = run_exec(&["--device", "f000:00:00.0", "--", "true"]);
    assert!(expect_exit(output, 2).contains("expected a NIC such as nic0, or a socket path"));
}

#[test]
fn error_names_missing_library() {
    let output = Installation::without_library().create_command(&["--", "true"]).output().unwrap();
    assert!(expect_exit(output, 1).contains("lib/lanai/liblanai_preload.so"));
}

#[test]
fn error_names_static_program() {
    let program =
        compile_program("vfio-static", &["-static", "-nostdlib", "-Wl,--entry=0", "-xc"], &["/dev/null"]);
    assert!(
        expect_usage_error(&["exec", "--vfio", "--", &program])
            .contains(&format!("{program} is statically linked"))
    );
}

#[cfg(target_arch = "x86_64")]
mod c_programs {
    use std::fs::File;
    use std::io::{self, Read, Write};
    use std::sync::LazyLock;

    use vfio_user::{DmaMapFlags, DmaUnmapFlags, IrqInfo, Server, ServerBackend, ServerRegion};

    use super::*;

    static PROGRAM: LazyLock<String> = LazyLock::new(|| {
        let flags = ["-Wall", "-Wextra", "-Werror", "-mno-red-zone", "-pthread", "-rdynamic"];
        compile_program(
            "vfio-cases",
            &flags,
            &["main.c", "instructions.c", "ioctls.c", "memory.c", "signals.c", "-ldl"],
        )
    });

    fn run_case(name: &str, expected_code: i32) -> String {
        expect_exit(run_exec(&["--strict", "--", &PROGRAM, name]), expected_code)
    }

    macro_rules! define_cases {
        ($($name:ident),* $(,)?) => {$(
            #[test]
            fn $name() {
                assert!(!run_case(stringify!($name), 0).contains("lanai: "));
            }
        )*};
    }

    define_cases!(
        container_and_group_enforce_setup_order,
        iommu_v2_validates_ranges,
        iommu_v1_unmaps_whole_mappings,
        regions_have_kernel_layout,
        reset_restores_command_register_and_bars,
        interrupts_follow_kernel_state_machine,
        dma_reaches_each_kind_of_memory,
        mapping_reaches_device_that_opens_later,
        mapping_private_memory_loses_no_concurrent_store,
        device_stays_open_until_last_duplicate_and_mapping,
        forked_child_shares_device_but_not_private_memory,
        device_outlives_process_that_opened_it,
        program_handler_gets_only_its_own_faults,
        unhandled_fault_kills_program,
        access_succeeds_when_all_signals_are_blocked,
        concurrent_threads_lose_no_access,
        cancellation_is_deferred_while_state_is_locked,
        emulated_instructions_match_processor,
    );

    /// A device on the `vfio_user` crate's server, which has no register mailbox. Each region is 256 bytes of memory.
    struct MemoryDevice([[u8; 256]; 9]);

    impl ServerBackend for MemoryDevice {
        fn region_read(&mut self, region: u32, offset: u64, data: &mut [u8]) -> io::Result<()> {
            self.0[region as usize].get(offset as usize..).unwrap_or_default().read_exact(data)
        }

        fn region_write(&mut self, region: u32, offset: u64, data: &[u8]) -> io::Result<()> {
            (&mut self.0[region as usize][offset as usize..]).write_all(data)
        }

        fn dma_map(&mut self, _: DmaMapFlags, _: u64, _: u64, _: u64, _: Option<File>) -> io::Result<()> {
            Err(io::ErrorKind::Unsupported.into())
        }

        fn dma_unmap(&mut self, _: DmaUnmapFlags, _: u64, _: u64) -> io::Result<()> {
            Err(io::ErrorKind::Unsupported.into())
        }

        fn reset(&mut self) -> io::Result<()> {
            Err(io::ErrorKind::Unsupported.into())
        }

        fn set_irqs(&mut self, _: u32, _: u32, _: u32, _: u32, _: Vec<File>) -> io::Result<()> {
            Err(io::ErrorKind::Unsupported.into())
        }
    }

    #[test]
    fn trapped_accesses_reach_third_party_server() {
        let describe_region = |index| {
            let mut region =
                ServerRegion { region_info: Default::default(), sparse_areas: Vec::new(), mmap_fd: None };
            (region.region_info.argsz, region.region_info.index, region.region_info.size) = (32, index, 256);
            region
        };
        let irqs = (0..3).map(|index| IrqInfo { index, flags: 0, count: 0 }).collect();
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("memory.sock");
        let server = Server::new(&path, false, irqs, (0..9).map(describe_region).collect()).unwrap();
        // The command connects first, and then the program.
        let server_thread = std::thread::spawn(move || {
            let mut device = MemoryDevice([[0; 256]; 9]);
            (0..2).for_each(|_| server.run(&mut device).unwrap());
            device
        });
        let arguments =
            ["--device", path.to_str().unwrap(), "--", &PROGRAM, "concurrent_threads_lose_no_access"];
        expect_exit(run_exec(&arguments), 0);
        assert_eq!(server_thread.join().unwrap().0[2][..4], 600u32.to_le_bytes());
    }

    #[test]
    fn error_names_unsupported_ioctl() {
        assert!(run_case("call_unsupported_ioctl", 0).contains("VFIO_DEVICE_IOEVENTFD is not supported"));
    }

    #[test]
    fn error_names_unsupported_instruction() {
        let output = run_case("execute_unsupported_instruction", 128 + signal_hook::consts::SIGSEGV);
        assert!(
            output.contains("cannot emulate the instruction `fld` [dd, ") && output.contains("vfio-cases+0x"),
            "{output}"
        );
    }

    #[test]
    fn access_times_out_when_stopped_process_holds_connection() {
        let output = run_case("read_while_child_is_stopped", 0);
        assert!(output.contains("waiting for another process to unlock the connection"), "{output}");
    }

    #[test]
    fn violation_fails_command_in_strict_mode() {
        assert!(run_case("write_to_unmapped_iova", 1).contains("the last was nic0.0: unmapped-dma"));
    }

    #[test]
    fn registers_read_as_all_ones_after_server_exits() {
        let (firmware, installation) = (FirmwareProcess::start(1).unwrap(), Installation::new());
        let mut command =
            installation.create_command(&["--device", "nic0", "--", &PROGRAM, "read_after_server_exit"]);
        command.env("LANAI_DIR", firmware.socket_directory()).env("FIRMWARE_PID", firmware.id().to_string());
        assert!(expect_exit(command.output().unwrap(), 0).contains("f000:00:00.0 is gone"));
    }
}
