/* tests/emulator/threads.c: runs a kernel's threads as fibers, one at a time.
 *
 * ThreadSanitizer is told that each fiber is a thread and that only barriers order them, so it
 * reports a missing barrier even when the results happen to be right. */
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <sanitizer/common_interface_defs.h>
#include <sanitizer/tsan_interface.h>

#include "tests/emulator/internal.h"

#pragma weak __sanitizer_start_switch_fiber
#pragma weak __sanitizer_finish_switch_fiber
#pragma weak __tsan_acquire
#pragma weak __tsan_release
#pragma weak __tsan_create_fiber
#pragma weak __tsan_get_current_fiber
#pragma weak __tsan_switch_to_fiber

enum { WARP = 32, MAX_THREADS = 1024, MAX_CALL_BYTES = 256 };
enum { STACK_BYTES = 256 << 10, GUARD_BYTES = 64 << 10 };

typedef enum { AT_BARRIER, AT_SHUFFLE, FINISHED } fiber_state;

typedef struct {
    fiber_state state;
    int line; /* in the kernel's source, of what it waits at; 0 once finished */
    unsigned source_lane;
    uint64_t offered, received;
    void *tsan;
    const void *stack;
    size_t stack_bytes;
#ifdef __x86_64__
    void *registers;
#else
    ucontext_t registers;
#endif
} fiber;

typedef struct {
    unsigned blocks, threads;
    void (*body)(const void *call);
    max_align_t call[MAX_CALL_BYTES / sizeof(max_align_t)];
} launch;

tw_emulator_indices tw_emulator_place;

static fiber fibers[MAX_THREADS], scheduler;
static const launch *running;
static bool reverse;

/* Addresses through which ThreadSanitizer learns of order. Barriers alternate between two, since a
 * thread may reach the next one before another has left this one. */
static char block_start, block_end, barriers[2];
static unsigned barrier_count;

static void release(void *token)
{
    if (__tsan_release)
        __tsan_release(token);
}

static void acquire(void *token)
{
    if (__tsan_acquire)
        __tsan_acquire(token);
}

#ifdef __x86_64__
/* swapcontext() makes a system call, which would be nine tenths of the emulator's time. */
void tw_emulator_swap(void **save, void **load);
__asm__(".pushsection .text\n"
        "tw_emulator_swap:\n"
        "push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15\n"
        "mov %rsp, (%rdi); mov (%rsi), %rsp\n"
        "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp; ret\n"
        ".popsection");

static void prepare_registers(fiber *thread, char *stack, void (*entry)(void))
{
    /* Staggered, so that the stacks' tops do not share cache sets. */
    void **top = (void **)(stack + STACK_BYTES - (thread - fibers) % 64 * 64);
    memcpy(top - 2, &entry, sizeof entry);
    thread->registers = top - 8;
}
#else
#define tw_emulator_swap swapcontext

static void prepare_registers(fiber *thread, char *stack, void (*entry)(void))
{
    getcontext(&thread->registers);
    thread->registers.uc_stack = (stack_t){.ss_sp = stack, .ss_size = STACK_BYTES};
    makecontext(&thread->registers, entry, 0);
    /* Otherwise AddressSanitizer clears the stack's red zones at every switch. */
    thread->registers.uc_stack = (stack_t){0};
}
#endif

static void switch_fiber(fiber *from, fiber *to)
{
    void *fake_stack = NULL;
    if (__tsan_switch_to_fiber)
        __tsan_switch_to_fiber(to->tsan, __tsan_switch_to_fiber_no_sync);
    if (__sanitizer_start_switch_fiber)
        __sanitizer_start_switch_fiber(&fake_stack, to->stack, to->stack_bytes);
    tw_emulator_swap(&from->registers, &to->registers);
    if (__sanitizer_finish_switch_fiber)
        __sanitizer_finish_switch_fiber(fake_stack, &to->stack, &to->stack_bytes);
}

static void pause_at(fiber_state state, int line)
{
    fiber *self = &fibers[tw_emulator_place.thread.x];
    self->state = state;
    self->line = line;
    switch_fiber(self, &scheduler);
}

void tw_emulator_barrier(int line)
{
    char *token = &barriers[barrier_count % 2];
    release(token);
    pause_at(AT_BARRIER, line);
    acquire(token);
}

uint64_t tw_emulator_shuffle(uint32_t mask, uint64_t value, unsigned source_lane, int line)
{
    if (mask != UINT32_MAX)
        tw_emulator_die("line %d: only shuffles of a whole warp are emulated", line);
    fiber *self = &fibers[tw_emulator_place.thread.x];
    self->offered = value;
    self->source_lane = source_lane;
    pause_at(AT_SHUFFLE, line);
    return self->received;
}

static void fiber_main(void)
{
    if (__sanitizer_finish_switch_fiber)
        __sanitizer_finish_switch_fiber(NULL, &scheduler.stack, &scheduler.stack_bytes);
    for (;;) {
        acquire(&block_start);
        running->body(running->call);
        release(&block_end);
        pause_at(FINISHED, 0);
    }
}

static void create_fiber(fiber *thread)
{
    char *stack = mmap(NULL, STACK_BYTES, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_STACK, -1, 0);
    if (stack == MAP_FAILED || mprotect(stack, GUARD_BYTES, PROT_NONE) != 0)
        tw_emulator_die("no host memory for a thread's stack");
    thread->stack = stack;
    thread->stack_bytes = STACK_BYTES;
    if (__tsan_create_fiber)
        thread->tsan = __tsan_create_fiber(0);
    prepare_registers(thread, stack, fiber_main);
}

static unsigned in_order(unsigned i, unsigned count)
{
    return reverse ? count - 1 - i : i;
}

static void require_same_place(const fiber *threads, unsigned count)
{
    for (unsigned i = 1; i < count; i++)
        if (threads[i].state != threads[0].state || threads[i].line != threads[0].line)
            tw_emulator_die("block %u: threads wait at lines %d and %d (0: returned)",
                            tw_emulator_place.block.x, threads[0].line, threads[i].line);
}

/* A warp runs alone as far as the next barrier, so that shuffles never hide a missing one. */
static void run_warp(unsigned first)
{
    fiber *lanes = &fibers[first];
    for (;;) {
        for (unsigned i = 0; i < WARP; i++) {
            tw_emulator_place.thread.x = first + in_order(i, WARP);
            switch_fiber(&scheduler, &fibers[tw_emulator_place.thread.x]);
        }
        require_same_place(lanes, WARP);
        if (lanes[0].state != AT_SHUFFLE)
            return;
        for (unsigned i = 0; i < WARP; i++)
            lanes[i].received = lanes[lanes[i].source_lane].offered;
    }
}

static void run_block(unsigned threads)
{
    release(&block_start);
    do {
        for (unsigned i = 0; i < threads / WARP; i++)
            run_warp(in_order(i, threads / WARP) * WARP);
        require_same_place(fibers, threads);
        barrier_count++;
    } while (fibers[0].state != FINISHED);
    acquire(&block_end);
}

static bool run_grid(void *argument)
{
    const char *order = getenv("TW_EMULATOR_ORDER");
    reverse = order && strcmp(order, "reverse") == 0;
    running = argument;
    if (__tsan_get_current_fiber)
        scheduler.tsan = __tsan_get_current_fiber();
    for (unsigned i = 0; i < running->threads; i++)
        if (!fibers[i].stack)
            create_fiber(&fibers[i]);
    for (unsigned i = 0; i < running->blocks; i++) {
        tw_emulator_place.block.x = in_order(i, running->blocks);
        run_block(running->threads);
    }
    return true;
}

cudaError_t tw_emulator_launch(cudaStream_t stream, unsigned blocks, unsigned threads,
                               void (*body)(const void *call), const void *call, size_t call_bytes)
{
    TW_EMULATOR_LOCKED;
    if (blocks == 0 || blocks > INT32_MAX || threads == 0 || threads > MAX_THREADS)
        return cudaErrorInvalidConfiguration;
    if (threads % WARP != 0 || call_bytes > MAX_CALL_BYTES)
        tw_emulator_die("only whole warps and %d bytes of arguments are emulated", MAX_CALL_BYTES);
    launch work = {.blocks = blocks, .threads = threads, .body = body};
    memcpy(work.call, call, call_bytes);
    tw_emulator_totals.launches++;
    return tw_emulator_enqueue(stream, run_grid, &work, sizeof work);
}
