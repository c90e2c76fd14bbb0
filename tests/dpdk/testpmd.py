"""Runs dpdk-testpmd on a pseudo-terminal, and executes commands at its prompt."""

import os
import pty
import re
import select
import subprocess
import time

TIMEOUT_SECONDS = 60
PROMPT = "testpmd> "


class Testpmd:
    """One testpmd process, whose two lcores may run on any processor."""

    def __init__(self, eal_options, options):
        cpu_list = ",".join(map(str, os.sched_getaffinity(0)))
        self.terminal, child_terminal = pty.openpty()
        self.process = subprocess.Popen(
            ["dpdk-testpmd", "--lcores", f"(0,1)@({cpu_list})", "--no-shconf", "--no-telemetry", *eal_options,
             "--", "--interactive", "--no-mlockall", "--total-num-mbufs=16384", *options],
            stdin=child_terminal, stdout=child_terminal, stderr=child_terminal)
        os.close(child_terminal)
        self.transcript = ""

    def __enter__(self):
        try:
            self.read_until(PROMPT)
        except BaseException as error:
            self.__exit__(type(error), error, None)
            raise
        return self

    def __exit__(self, error_type, _error, _traceback):
        try:
            if not error_type:
                self.execute("quit", until="Bye")
                assert self.process.wait(TIMEOUT_SECONDS) == 0, f"testpmd exited with {self.process.returncode}"
        except BaseException:
            error_type = True
            raise
        finally:
            if error_type:
                print(self.transcript[-20000:])
            self.process.kill()
            self.process.wait()
            os.close(self.terminal)

    def read_until(self, pattern, start=0):
        """Reads until `pattern` matches the transcript after index `start`, and returns that part of it."""
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while not re.search(pattern, self.transcript[start:], re.DOTALL):
            is_readable = select.select([self.terminal], [], [], max(0, deadline - time.monotonic()))[0]
            assert is_readable, f"testpmd did not print {pattern!r} within {TIMEOUT_SECONDS} s"
            self.transcript += os.read(self.terminal, 1 << 16).decode(errors="replace")
        return self.transcript[start:]

    def execute(self, *commands, until=PROMPT):
        """Executes `commands`, and returns the output of the last."""
        for command in commands:
            start = len(self.transcript)
            os.write(self.terminal, f"{command}\n".encode())
            output = self.read_until(f"\n.*{until}", start)
            assert not re.search("Bad arguments|Command not found|Fail|not supported", output), output
        return output

    def query_counters(self, port):
        """Returns the counters of `port`, such as RX-packets."""
        output = self.execute(f"show port stats {port}")
        return {name: int(value) for name, value in re.findall(r"([RT]X-\w+): +(\d+)", output)}
