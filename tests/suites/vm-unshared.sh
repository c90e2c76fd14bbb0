#!/bin/bash
# The vm scenario `unshared`, which needs an idle machine. Linux's myri10ge polls for some command replies for only
# about a millisecond, and without shared memory each reply is a DMA message that QEMU must first be scheduled to handle.
exec bash tests/suites/vm.sh unshared
