//! Import of measurements from benchmark output and tables.

use lanai_fabric::predict::{
    DecimalMark, ImportErrorKind, ImportOptions, Sample, TimeUnit, import_measurements,
};

fn assert_imports(text: &str, options: &ImportOptions) {
    let samples =
        import_measurements(text, options).unwrap_or_else(|error| panic!("{text}: {error}")).samples;
    let expected = [(64, 2.5), (1024, 12.25), (1_048_576, 4400.5)];
    let is_match = |(sample, (bytes, delay_us)): (&Sample, (u64, f64))| {
        sample.size_bytes == bytes && sample.relative_error(delay_us) < 1e-9
    };
    assert!(samples.len() == 3 && samples.iter().zip(expected).all(is_match), "{text}: {samples:?}");
}

#[test]
fn import_accepts_benchmark_output() {
    for text in [
        "Running 1000 iterations.\n Length   Latency(us)    Bandwidth(MB/s)\n 64 2.5 25.6\n 1024 12.25 83.6\
         \n 1048576 4400.5 238.3",
        "Running 1000 iterations.\n 64 2.5 25.6\n 1024 12.25 83.6\n 1048576 4400.5 238.3",
        "# OSU MPI Latency Test v7.1\n# Size     Latency (us)\n# Datatype: MPI_CHAR.\n64  2.50\n1024  12.25\n\
         1048576  4400.50\n",
        "# Size  Avg Latency(us)  Min Latency(us)  Validation\n64 2.5 1 Pass\n1024 12.25 1 Pass\n\
         1048576 4400.5 1 Pass\n",
        "64 195.3125 0.00000250\n1024 637.755 0.00001225\n1048576 1817.975 0.00440050\n",
        "0.0000025 195.3 512 64 0.0\n0.00001225 637.7 8192 1024 0.0\n0.0044005 1817.9 8388608 1048576 0.0\n",
        "64 0.205 0.2 0.21 2.50\n1024 0.669 0.6 0.7 12.25\n1048576 1.906 1.9 2.0 4400.50\n",
        "Now starting the main loop\n 0: 64 bytes 900 times --> 195.31 Mbps in 2.50 usec\n\
         1: 1024 bytes 90 times --> 637.76 Mbps in 12.25 usec\n\
         2: 1048576 bytes 9 times --> 1817.98 Mbps in 4400.50 usec",
        "msg-latency 2.5 us bytes=64\nmsg-latency-p99 9 us bytes=64\nmsg-rate 3 Mmsg/s bytes=64\n\
         msg-latency 12.25 us bytes=1024\nmsg-latency 4.4005 ms bytes=1048576\n",
        r#"{"name":"msg-latency","value":2.5,"unit":"us","bytes":64}
           {"name":"msg-latency","value":12.25,"unit":"us","size":1024}
           {"name":"msg-latency","value":4400.5,"unit":"us","bytes":1048576}"#,
    ] {
        assert_imports(text, &ImportOptions::default());
    }
}

#[test]
fn import_accepts_spreadsheet_exports() {
    for text in [
        "64,2.5\n1024,12.25\n1048576,4400.5",
        "\u{feff}Run 3, May 2024\r\n,,\r\n,\"Size\r\n(bytes)\",LATENCY_US\r\n,64,2.5\r\n\r\n,\"1,024\",12.25\r\n\
         ,\"1,048,576\",\"4,400.50\"\r\n,Mean,1471\r\n",
        "sep=;\nGröße;Zeit [µs]\n64;2,5\n1.024;12,25\n1.048.576;4.400,5\n",
        "64\t2,5\r1 024\t12,25\r1\u{a0}048\u{a0}576\t4\u{a0}400,5\r",
        "bytes;ns\n64;2.500\n1.024;12.250\n1.048.576;4.400.500\n",
        "bytes;us\n64;2.500\n1024;12.250\n1048576;4400.500\n",
        "64 2,5\n1024 12,25\n1048576 4400,5\n",
        "delay (ms),size\n2.5E-3,64.0\n0.01225,1K\n0.5,\n4.4005,1 MiB\n",
        "| size | time |\n|---|---|\n| 64 B | 2500 ns |\n| 1 KiB | 12.25 us |\n| 2 KiB | n/a |\n\
         | 1 MiB | 4.4005 ms |\n",
        "bytes,RTT (us)\n64,5\nbytes,RTT (us)\n1024,24.5\n1048576,8801\n",
        "bytes,min_us,mean_us\n64,,2.5\n1024,1,12.25\n1048576,1,4400.5\n",
    ] {
        assert_imports(text, &ImportOptions::default());
    }
}

#[test]
fn import_rejects_ambiguous_input_unless_option_resolves_it() {
    let with_unit = |unit| ImportOptions { unit: Some(unit), ..ImportOptions::default() };
    let with_column = |name: &str| ImportOptions { column: Some(name.into()), ..ImportOptions::default() };
    let comma = ImportOptions { decimal: Some(DecimalMark::Comma), ..ImportOptions::default() };
    for (text, options) in [
        ("size,time\n64,2.5\n1024,12.25\n1048576,4400.5", with_unit(TimeUnit::Microseconds)),
        ("64,2.5e-6\n1024,12.25e-6\n1048576,4400.5e-6", with_unit(TimeUnit::Seconds)),
        ("bytes,gm (us),mx (us)\n64,9,2.5\n1024,9,12.25\n1048576,9,4400.5", with_column("MX")),
        ("64 9 2.5\n1024 9 12.25\n1048576 9 4400.5", with_column("3")),
        ("bytes\tms\n64\t2,500 us\n1024\t12,250 us\n1048576\t4,400500", comma),
    ] {
        assert_imports(text, &options);
    }
    for text in [
        "size,time\n64,2.5\n1024,12.25",
        "64,2.5e-6\n1024,12.25e-6",
        "bytes,gm (us),mx (us)\n64,9,2.5\n1024,9,12.25",
        "64 9 2.5\n1024 9 12.25",
        "64\t2,500\n1024\t12,250",
        "bytes;us\n512;700\n1024;1.400",
    ] {
        let error = import_measurements(text, &ImportOptions::default()).unwrap_err().to_string();
        assert!(error.contains("ambiguous") && error.contains(" --"), "{text}: {error}");
    }
}

#[test]
fn import_error_reports_line_and_cause() {
    for (text, expected_prefix) in [
        ("bytes,us\n\n\n1,2\n2,2.x\n4,3", "line 5: \"2.x\" is not a delay"),
        ("1 2\n2 2.x\n4 3", "line 2: \"2.x\" is not a delay"),
        ("1,2\n2,-1\n", "line 2: \"-1\" is not a delay"),
        ("2.5,64\n3.5,128\n", "line 1: \"2.5\" is not a size"),
        ("bytes,us\n1,2,5\n2,3,5\n", "line 2: this row has 3 numbers"),
        ("# Size   Bandwidth (MB/s)\n1  2.5\n2  5.1\n", "line 1: none of the columns"),
        (
            "bytes,us\n1,2\n2,3\nbytes,MB/s\n1,9\n2,9\n",
            "the table is ambiguous: the file has 1: untitled (line 2), 2: untitled (line 5)",
        ),
        ("{\"name\": 1}", "line 1: this is not a row"),
        ("size (bits),us\n8,2\n16,3\n", "line 1: the sizes in \"size (bits)\" are not bytes"),
        ("hello\n", "there are no rows"),
    ] {
        let error = import_measurements(text, &ImportOptions::default()).unwrap_err().to_string();
        assert!(error.starts_with(expected_prefix), "{text}: {error}");
    }
}

const IMB_OUTPUT: &str = "\
# Minimum message length in bytes:   0
# List of Benchmarks to run:
# PingPing
# PingPong
#---------------------------------
# Benchmarking PingPing
# #processes = 2
#---------------------------------
   #bytes #repetitions   t[usec]   Mbytes/sec
       64         1000      2.60        24.62
     1024         1000     12.50        81.92
#---------------------------------
# Benchmarking PingPong
# #processes = 2
# ( 2 additional processes waiting in MPI_Barrier)
#---------------------------------
   #bytes #repetitions   t[usec]   Mbytes/sec
       64         1000      2.50        25.60
[node1] a warning from the MPI library
     1024         1000     12.25        83.59
  1048576           40   4400.50       238.29
#---------------------------------
# Benchmarking Barrier
# #processes = 4
#---------------------------------
 #repetitions  t_min[usec]  t_max[usec]  t_avg[usec]
         1000         5.00         5.20         5.10
#---------------------------------
# Benchmarking Sendrecv
# #processes = 4
#---------------------------------
   #bytes #repetitions  t_min[usec]  t_max[usec]  t_avg[usec]   Mbytes/sec
       64         1000         6.00         8.00         7.00        16.00
     1024         1000        20.00        22.00        21.00        93.09
";

fn select_table(selector: &str) -> ImportOptions {
    ImportOptions { table: Some(selector.into()), ..ImportOptions::default() }
}

fn import_delays(text: &str, options: &ImportOptions) -> Vec<f64> {
    import_measurements(text, options).unwrap().samples.iter().map(|sample| sample.delay_us).collect()
}

#[test]
fn imb_output_reads_ping_pong_unless_another_table_is_selected() {
    assert_imports(IMB_OUTPUT, &ImportOptions::default());
    assert_eq!(
        import_measurements(IMB_OUTPUT, &ImportOptions::default()).unwrap().selected_table.unwrap(),
        "PingPong"
    );
    assert_eq!(import_delays(IMB_OUTPUT, &select_table("pingping")), [2.6, 12.5]);
    assert_eq!(import_delays(IMB_OUTPUT, &select_table("Sendrecv")), [7.0, 21.0]);
    assert_eq!(import_delays(&IMB_OUTPUT.repeat(2), &ImportOptions::default()).len(), 6);
    let error = import_measurements(IMB_OUTPUT, &select_table("Bcast")).unwrap_err();
    assert!(matches!(error.kind, ImportErrorKind::UnknownTable { tables, .. } if tables.len() == 4));
}

#[test]
fn imb_output_without_ping_pong_lists_its_tables() {
    let error = import_measurements(&IMB_OUTPUT.replace("PingPong", "Exchange"), &ImportOptions::default())
        .unwrap_err();
    let expected = r#"1: "PingPing" (line 10), 2: "Exchange" (line 18), 3: "Barrier, 4 processes" (line 27)"#;
    assert!(error.to_string().contains(expected), "{error}");
}

fn format_perftest_run(test_name: &str, rows: &[(u64, f64)]) -> String {
    let preamble = format!(
        "-----------\n        {test_name} Latency Test\n Number of qps   : 1\t\tTransport type : IB\n \
         Mtu             : 4096[B]\n-----------\n #bytes #iterations    t_min[usec]    t_max[usec]  \
         t_typical[usec]    t_avg[usec]    t_stdev[usec]   99% percentile[usec]   99.9% percentile[usec] \n"
    );
    let format_row = |(bytes, delay_us): &(u64, f64)| {
        format!(
            " {bytes}   500    1.10   9000.00   {delay_us:.2}   \t   7.77  \t0.30   \t\t8.00  \t\t9.00 \n"
        )
    };
    preamble + &String::from_iter(rows.iter().map(format_row)) + "-----------\n"
}

#[test]
fn perftest_output_reads_typical_latency_from_one_run_or_one_run_per_size() {
    let rows = [(64, 2.5), (1024, 12.25), (1_048_576, 4400.5)];
    let sweep_output = format_perftest_run("Send", &rows);
    assert_imports(&sweep_output, &ImportOptions::default());
    let separate_runs = rows.map(|row| format_perftest_run("Send", &[row])).concat();
    assert_imports(&separate_runs, &ImportOptions::default());
    assert_eq!(import_measurements(&separate_runs, &ImportOptions::default()).unwrap().skipped_lines, [0; 0]);
    let average = ImportOptions { column: Some("t_avg".into()), ..ImportOptions::default() };
    assert_eq!(import_delays(&sweep_output, &average), [7.77; 3]);

    let two_tests = format_perftest_run("RDMA_Write", &rows) + &sweep_output;
    let error = import_measurements(&two_tests, &ImportOptions::default()).unwrap_err();
    assert!(matches!(error.kind, ImportErrorKind::AmbiguousTable(_)), "{error}");
    assert_imports(&two_tests, &select_table("send"));
}

#[test]
fn fi_pingpong_output_reads_time_per_transfer_and_binary_sizes() {
    let output = "bytes   #sent   #ack     total       time     MB/sec    usec/xfer   Mxfers/sec\n\
                  64      1k      =1k      125k        0.01s     25.60       2.50       0.40\n\
                  1k      1k      =1k      1.9m        0.02s     83.59      12.25       0.08\n\
                  1m      1k      =1k      1.9g        8.80s    238.29    4400.50       0.00\n";
    assert_imports(output, &ImportOptions::default());
}

#[test]
fn tables_with_different_titles_are_not_merged_when_delays_differ() {
    for text in [
        "TCP\nbytes,us\n64,20\n1024,30\n\nUDP\nbytes,us\n64,10\n1024,15\n",
        "bytes,us\n# MTU 1500\n64,20\n1024,30\n# MTU 9000\n64,10\n1024,15\n",
        "# TCP\n# one way\n64 20\n1024 30\n\n\n# UDP\n# one way\n64 10\n1024 15\n",
        "# OSU MPI_Put Latency Test\n# Size  Latency (us)\n# Datatype: MPI_CHAR.\n64 20\n1024 30\n\
         # OSU MPI Latency Test\n# Size  Latency (us)\n# Datatype: MPI_CHAR.\n64 10\n1024 15\n",
    ] {
        let error = import_measurements(text, &ImportOptions::default()).unwrap_err();
        assert!(
            matches!(&error.kind, ImportErrorKind::AmbiguousTable(tables) if tables.len() == 2),
            "{text}: {error}"
        );
        assert_eq!(import_delays(text, &select_table("2")), [10.0, 15.0]);
        assert_eq!(import_delays(text, &select_table("all")), [20.0, 30.0, 10.0, 15.0]);
    }
}

#[test]
fn repeated_runs_and_parts_of_one_sweep_are_merged() {
    for text in [
        "bytes,us\n64,20\n1024,30\nbytes,us\n64,10\n1024,15\n",
        "TCP\nbytes,us\n64,20\n1024,30\nTCP\nbytes,us\n64,10\n1024,15\n",
        "Run 1\nbytes,us\n64,20\n1024,30\nRun 2\nbytes,us\n64,21\n1024,29\n",
        "bytes,us\n# eager\n64,20\n1024,30\n# rendezvous\n16384,100\n65536,300\n",
        "host,bytes,us\na,64,20\na,1024,30\na,2048,n/a\na,64,10\na,1024,15\n",
        "2024,5\nbytes,us\n64,20\n1024,30\n2048,40\n4096,60\n",
    ] {
        assert_eq!(import_delays(text, &ImportOptions::default()).len(), 4, "{text}");
    }
}

#[test]
fn series_with_different_labels_are_not_merged_when_delays_differ() {
    for (text, title) in [
        ("protocol,bytes,us\ntcp,64,20\ntcp,1024,30\nudp,64,10\nudp,1024,15\n", "protocol=udp"),
        ("bytes;us;mtu\n64;20;1500\n64;10;9000\n1024;30;1500\n1024;15;9000\n", "mtu=9000"),
        ("bytes,us,note\n64,20\n1024,30\n64,10,tuned\n1024,15,tuned\n", "note=tuned"),
        ("tcp 64 20\ntcp 1024 30\nudp 64 10\nudp 1024 15\n", "column 1=udp"),
        (
            "latency 20 us bytes=64 nodes=8\nlatency 30 us bytes=1024 nodes=8\n\
             latency 10 us bytes=64 nodes=4\nlatency 15 us bytes=1024 nodes=4\n",
            "nodes=4",
        ),
        (
            r#"{"name":"latency","value":20,"unit":"us","bytes":64}
               {"name":"latency","value":30,"unit":"us","bytes":1024}
               {"name":"latency","value":10,"unit":"us","bytes":64,"mode":"batch"}
               {"name":"latency","value":15,"unit":"us","size":1024,"mode":"batch"}"#,
            "mode=batch",
        ),
    ] {
        let error = import_measurements(text, &ImportOptions::default()).unwrap_err();
        assert!(error.to_string().contains(&format!("2: {title:?}")), "{text}: {error}");
        assert_eq!(import_delays(text, &select_table(title)), [10.0, 15.0]);
        assert_eq!(import_delays(text, &select_table("1")), [20.0, 30.0]);
        assert_eq!(import_delays(text, &select_table("all")).len(), 4);
    }
}

#[test]
fn series_that_agree_are_merged_unless_label_is_selected() {
    let text = "host,bytes,us\na,64,20\na,1024,30\nb,64,21\nb,1024,31\n";
    assert_eq!(import_delays(text, &ImportOptions::default()), [20.0, 30.0, 21.0, 31.0]);
    assert_eq!(import_delays(text, &select_table("b")), [21.0, 31.0]);
}

#[test]
fn run_numbers_and_other_measurements_are_not_labels() {
    let mut rng = fastrand::Rng::with_seed(1);
    let mut text = String::from("run,bytes,cpu,min_us,mean_us\n");
    for (run, bytes) in (1..=12).flat_map(|run| [64, 256, 1024, 4096].map(|bytes| (run, bytes))) {
        text += &format!("{run},{bytes},{},{run},{}\n", rng.u32(..30), rng.u32(20..60));
    }
    assert_eq!(import_delays(&text, &ImportOptions::default()).len(), 48);
}

#[test]
fn first_table_with_one_row_is_not_discarded_as_title() {
    let error =
        import_measurements("bytes,us\n64,20\nbytes,ns\n1024,15000\n2048,20000\n", &ImportOptions::default())
            .unwrap_err();
    assert!(matches!(&error.kind, ImportErrorKind::AmbiguousTable(tables) if tables.len() == 2), "{error}");
}

#[test]
fn two_label_columns_give_one_series_for_each_combination() {
    let text = "protocol,mtu,bytes,us\ntcp,1500,64,40\ntcp,1500,1024,60\ntcp,9000,64,20\ntcp,9000,1024,30\n\
                udp,1500,64,8\nudp,1500,1024,12\nudp,9000,64,4\nudp,9000,1024,6\n";
    let error = import_measurements(text, &select_table("udp")).unwrap_err();
    assert!(matches!(&error.kind, ImportErrorKind::AmbiguousTable(tables) if tables.len() == 4), "{error}");
    assert_eq!(import_delays(text, &select_table("udp, mtu=9000")), [4.0, 6.0]);
}
