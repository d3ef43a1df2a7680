/* Every call on the CPU gets only the stack that the manual asks for, with guard pages below it. */
#include <signal.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "cpu/product/microkernel.h"

#include "harness.h"

/* Emulated instructions keep their vectors on the stack. */
enum { STACK_BYTES = 72 << 10, EMULATED_STACK_BYTES = 112 << 10, GUARD_BYTES = 256 << 10 };

static char *guard;

static void report(int number) {
    static const char MESSAGE[] = "FAILED with a fault, which may be the stack's overflow: ";
    if (write(STDOUT_FILENO, MESSAGE, sizeof MESSAGE - 1) > 0 &&
        write(STDOUT_FILENO, running, strlen(running)) > 0)
        raise(number);
}

/* The stack must have grown past where the guard goes. */
__attribute__((noinline)) static void prepare(void) {
    static char of_signals[1 << 17];
    volatile char deep[1 << 20];
    for (int64_t at = sizeof deep - 1; at >= 0; at -= 1024) deep[at] = 0;
    sigaltstack(&(stack_t){.ss_sp = of_signals, .ss_size = sizeof of_signals}, NULL);
    sigaction(SIGSEGV,
              &(struct sigaction){.sa_handler = report, .sa_flags = SA_ONSTACK | SA_RESETHAND},
              NULL);
}

void limit_stack(void) {
    static bool is_prepared;
    if (!LIMITS_STACK || on_gpu) return;
    if (!is_prepared) prepare();
    is_prepared = true;
    char *end = (char *)__builtin_frame_address(0) -
                (mk_cpu_emulated_microkernels ? EMULATED_STACK_BYTES : STACK_BYTES);
    guard = end - (uintptr_t)end % (uintptr_t)sysconf(_SC_PAGESIZE) - GUARD_BYTES;
    REQUIRE(mprotect(guard, GUARD_BYTES, PROT_NONE) == 0);
}

void free_stack(void) {
    if (guard) REQUIRE(mprotect(guard, GUARD_BYTES, PROT_READ | PROT_WRITE) == 0);
    guard = NULL;
}
