/* Times two MPI ranks under realistic conditions: heap buffers, one call for each message, and a producer and a
 * consumer that access every cache line of the payload. Prints one "name value unit" line for each result. */
#include <mpi.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

#define MIN_SECONDS 0.3
enum { WORDS_PER_LINE = 8, MAX_IN_FLIGHT = 64, POOL_BYTES = 4 << 20 };

static int rank;
static uint64_t *pool;
/* Both ranks count the messages, so each knows the value that the next one carries. */
static uint64_t message_count;

static void produce_message(uint64_t *words, int bytes) {
    message_count++;
    for (int index = 0; index < bytes / 8; index += WORDS_PER_LINE) words[index] = message_count;
}

static void consume_message(const uint64_t *words, int bytes) {
    uint64_t mismatched_bits = 0;
    message_count++;
    for (int index = 0; index < bytes / 8; index += WORDS_PER_LINE) mismatched_bits |= words[index] ^ message_count;
    if (mismatched_bits == 0) return;
    fprintf(stderr, "message %llu of %d bytes is corrupted\n", (unsigned long long)message_count, bytes);
    MPI_Abort(MPI_COMM_WORLD, 1);
}

/* Each of the next three functions runs one iteration and returns the number of operations in it. */

static int exchange_messages(int bytes) {
    for (int source = 0; source < 2; source++) {
        if (source == rank) {
            produce_message(pool, bytes);
            MPI_Send(pool, bytes, MPI_BYTE, 1 - source, 0, MPI_COMM_WORLD);
        } else {
            MPI_Recv(pool, bytes, MPI_BYTE, source, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
            consume_message(pool, bytes);
        }
    }
    return 2;
}

static int stream_messages(int bytes) {
    MPI_Request requests[MAX_IN_FLIGHT];
    int count = 0;
    for (; count < MAX_IN_FLIGHT && (count + 1) * bytes <= POOL_BYTES; count++) {
        uint64_t *words = pool + count * bytes / 8;
        if (rank == 1) {
            MPI_Irecv(words, bytes, MPI_BYTE, 0, 0, MPI_COMM_WORLD, requests + count);
        } else {
            produce_message(words, bytes);
            MPI_Isend(words, bytes, MPI_BYTE, 1, 0, MPI_COMM_WORLD, requests + count);
        }
    }
    MPI_Waitall(count, requests, MPI_STATUSES_IGNORE);
    for (int index = 0; rank == 1 && index < count; index++) consume_message(pool + index * bytes / 8, bytes);
    /* The receiver's acknowledgement keeps the sender from starting the next iteration early. */
    MPI_Bcast(&count, 1, MPI_INT, 1, MPI_COMM_WORLD);
    return count;
}

static int reduce_words(int bytes) {
    MPI_Allreduce(MPI_IN_PLACE, pool, bytes / 8, MPI_UINT64_T, MPI_SUM, MPI_COMM_WORLD);
    return 1;
}

/* Returns the seconds that one operation takes. The runs that are too short serve as the warm-up. */
static double time_operation(int (*run_iteration)(int), int bytes) {
    double seconds = 0;
    long operation_count = 0;
    for (long iteration_count = 1; seconds < MIN_SECONDS; iteration_count *= 2) {
        double start = MPI_Wtime();
        operation_count = 0;
        for (long iteration = 0; iteration < iteration_count; iteration++) operation_count += run_iteration(bytes);
        seconds = MPI_Wtime() - start;
        MPI_Allreduce(MPI_IN_PLACE, &seconds, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    }
    return seconds / operation_count;
}

static void print_result(const char *name, int bytes, double value, const char *unit) {
    if (rank == 0) printf("%s-%d %.4g %s\n", name, bytes, value, unit);
}

int main(int argc, char **argv) {
    int size;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    pool = calloc(1, POOL_BYTES);
    if (size != 2 || pool == NULL) {
        fprintf(stderr, "this program needs 2 ranks and %d bytes of memory; it has %d ranks\n", POOL_BYTES, size);
        MPI_Abort(MPI_COMM_WORLD, 2);
    }
    print_result("latency", 8, 1e6 * time_operation(exchange_messages, 8), "us");
    print_result("latency", 16 << 10, 1e6 * time_operation(exchange_messages, 16 << 10), "us");
    print_result("rate", 8, 1e-6 / time_operation(stream_messages, 8), "Mmsg/s");
    for (int bytes = 16 << 10; bytes <= 1 << 20; bytes *= 4) {
        print_result("bandwidth", bytes, 1e-9 * bytes / time_operation(stream_messages, bytes), "GB/s");
    }
    print_result("all-reduce", 1 << 20, 1e6 * time_operation(reduce_words, 1 << 20), "us");
    MPI_Finalize();
}
