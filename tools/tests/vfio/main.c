// Runs the test case whose function name is the argument. The cases expect two Myri-10G NICs.
#include "fixture.h"

#include <dlfcn.h>
#include <sys/resource.h>

int main(int argc, char **argv) {
    CHECK(argc == 2);
    void (*run_case)(void) = dlsym(RTLD_DEFAULT, argv[1]);
    CHECK(run_case && setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0}) == 0);
    alarm(120);
    run_case();
    return 0;
}
