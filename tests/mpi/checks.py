"""Point-to-point, collective and one-sided checks, for any number of ranks above one.

Each argument names a check_* function to run, without the prefix.
"""

import os
import random
import signal
import sys
from array import array
from concurrent.futures import ThreadPoolExecutor

import mpi4py

# Open MPI's one-sided communication over messages does not support MPI_THREAD_MULTIPLE.
mpi4py.rc.thread_level = "multiple" if "threads" in sys.argv else "single"
from mpi4py import MPI

world = MPI.COMM_WORLD
rank, size = world.rank, world.size
right, left = (rank + 1) % size, (rank - 1) % size
LENGTHS = [0, 1, 255, 1409, 8192, 8193, 65537, 1_000_003]


def build_payload(sender, length):
    return random.Random(sender * 7919 + length).randbytes(length)


def check_ring():
    for length in LENGTHS:
        for send in (world.Isend, world.Issend):
            request, received = send(build_payload(rank, length), right, tag=1), bytearray(length)
            world.Recv(received, left, tag=1)
            request.Wait()
            assert received == build_payload(left, length), length


def check_order():
    """Eager and rendezvous messages that arrive before their receives keep their order."""
    requests = [world.Isend(build_payload(rank, length), right, tag=2) for length in LENGTHS]
    world.Barrier()
    for length in LENGTHS:
        status = MPI.Status()
        message = world.Mprobe(MPI.ANY_SOURCE, tag=2, status=status)
        assert (status.source, status.Get_count()) == (left, length)
        received = bytearray(length)
        message.Recv(received)
        assert received == build_payload(left, length)
    MPI.Request.Waitall(requests)


def check_unexpected_messages():
    requests = [world.isend(number, right, tag=number) for number in range(2000)]
    assert [world.recv(source=left, tag=number) for number in reversed(range(2000))][::-1] == list(range(2000))
    MPI.Request.Waitall(requests)


def check_many_isends():
    """The barrier must not be blocked by sends that wait for their receives."""
    count, length = 17_000, 8200
    message, received = build_payload(0, length), bytearray(length)
    requests = [world.Isend(message, 1, tag=5) for _ in range(count if rank == 0 else 0)]
    world.Barrier()
    for _ in range(count if rank == 1 else 0):
        world.Recv(received, 0, tag=5)
        assert received == message
    MPI.Request.Waitall(requests)


def check_cancel_and_truncate():
    request, status = world.Irecv(bytearray(8), left, tag=3), MPI.Status()
    request.Cancel()
    request.Wait(status)
    assert status.Is_cancelled() and not world.Iprobe(left, tag=3)
    for length in (100, 100_000):
        request = world.Isend(bytes(length), right, tag=4)
        try:
            world.Recv(bytearray(10), left, tag=4)
            raise AssertionError("a receive into a 10-byte buffer was not truncated")
        except MPI.Exception as error:
            assert error.Get_error_class() == MPI.ERR_TRUNCATE
        request.Wait()


def check_collectives():
    assert world.bcast(build_payload(0, 300_000) if rank == 0 else None) == build_payload(0, 300_000)
    assert world.alltoall([(rank, to) for to in range(size)]) == [(sender, rank) for sender in range(size)]
    assert world.allgather(rank) == list(range(size))
    totals = array("q", range(rank, rank + 50_000))
    world.Allreduce(MPI.IN_PLACE, totals)
    assert list(totals) == [size * index + sum(range(size)) for index in range(50_000)]
    assert world.Split(rank % 2).allreduce(rank) == sum(range(rank % 2, size, 2))


def check_one_sided():
    memory = bytearray(100_000)
    window = MPI.Win.Create(memory, comm=world)
    window.Fence()
    sent = build_payload(rank, len(memory))
    window.Put(sent, right)
    window.Fence()
    assert memory == build_payload(left, len(memory))
    window.Free()


def check_threads():
    def exchange_messages(tag):
        for length in LENGTHS:
            received = bytearray(length)
            world.Sendrecv(build_payload(tag, length), right, tag, received, left, tag)
            assert received == build_payload(tag, length)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(exchange_messages, range(3)))


def check_wan_latency():
    """With two-sites.toml, the one-way latency between ranks 0 and 2 is 10 ms."""
    world.Barrier()
    start = MPI.Wtime()
    if rank == 0:
        world.send(None, 2)
        world.recv(source=2)
        assert MPI.Wtime() - start >= 0.020
    elif rank == 2:
        world.send(world.recv(source=0), 0)


def check_killed_rank():
    if rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    world.recv(source=1)


for name in sys.argv[1:]:
    globals()[f"check_{name}"]()
    world.Barrier()
