// Loaded as libcuda.so.1. cuda-bindings asks it for every driver function, and it passes the question to driver.py.
//
// A block's threads are coroutines. Each runs as far as it can before the next one starts, so a missing barrier gives a
// wrong result on every run.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#include "mma.h"

struct Index { unsigned x, y, z; };
typedef void (*Body)(void** parameters, int is_first);

extern "C" {
void* (*shim_lookup)(const char* name);
Index threadIdx, blockIdx, blockDim, gridDim;
long shim_products;  // The matrix instructions that warps have run.

int cuGetProcAddress_v2(const char* name, void** function, int, unsigned long long, int* status)
{
    // cuda-bindings 12.9.0 asks for this function too, and puts all later questions to the answer.
    *function = strcmp(name, "cuGetProcAddress") ? shim_lookup(name) : (void*)cuGetProcAddress_v2;
    if (status) *status = *function ? 0 : 1;
    return 0;
}
}

enum { MAX_THREADS = 1024, STACK_BYTES = 1 << 19, END_OF_KERNEL = -1 };

struct Thread {
    void* resume[5];
    char* stack;
    int line, vote;  // Where it waits.
    Fragments* fragments;  // If that is at a matrix instruction.
    int shuffle_distance;  // If it is at a shuffle.
    long long shuffled;
};

static Thread threads[MAX_THREADS];
static void* scheduler[5];
static Body body;
static void** parameters;
static int is_first, verdict;

static void require(bool condition, const char* rule)
{
    if (condition) return;
    fprintf(stderr, "thread %u of block %u breaks a rule: %s\n", threadIdx.x, blockIdx.x, rule);
    abort();
}

// Unlike swapcontext, these make no system call.
__attribute__((noipa)) static void jump(void** to) { __builtin_longjmp(to, 1); }
__attribute__((noipa)) static void pass(void** from, void** to) { if (!__builtin_setjmp(from)) jump(to); }

static void wait_at(int line, int vote, Fragments* fragments)
{
    Thread& thread = threads[threadIdx.x];
    thread.line = line, thread.vote = vote, thread.fragments = fragments;
    pass(thread.resume, scheduler);
}

extern "C" int shim_barrier(int line, int vote) { return wait_at(line, vote, 0), verdict; }
extern "C" void shim_mma(int line, Fragments* fragments) { wait_at(line, 0, fragments); }

extern "C" void shim_shuffle(int line, void* value, int bytes, int distance)
{
    Thread& thread = threads[threadIdx.x];
    memcpy(&thread.shuffled, value, bytes);
    thread.shuffle_distance = distance;
    wait_at(line, 0, 0);
    thread.shuffle_distance = 0;
    memcpy(value, &thread.shuffled, bytes);
}

static void shuffle(Thread* warp)
{
    long long before[WARP];
    for (int lane = 0; lane < WARP; lane++) before[lane] = warp[lane].shuffled;
    for (int lane = 0; lane < WARP; lane++) warp[lane].shuffled = before[lane ^ warp[lane].shuffle_distance];
}

static void live()
{
    for (;;) {
        wait_at(END_OF_KERNEL, 0, 0);
        const int was_first = is_first;
        is_first = 0;
        body(parameters, was_first);
    }
}

__attribute__((noipa)) static void start(unsigned index)
{
    static ucontext_t context;
    getcontext(&context);
    context.uc_stack.ss_sp = threads[index].stack = (char*)malloc(STACK_BYTES), context.uc_stack.ss_size = STACK_BYTES;
    makecontext(&context, live, 0);
    threadIdx.x = index;
    if (!__builtin_setjmp(scheduler)) setcontext(&context);
}

// To its next barrier.
static void run_warp(unsigned first, unsigned lanes, bool backwards)
{
    for (;;) {
        for (unsigned turn = 0; turn < lanes; turn++) {
            threadIdx.x = first + (backwards ? lanes - 1 - turn : turn);
            pass(scheduler, threads[threadIdx.x].resume);
        }
        Fragments* all[WARP];
        for (unsigned lane = 0; lane < lanes; lane++) {
            all[lane] = threads[first + lane].fragments;
            const bool is_alike = threads[first + lane].line == threads[first].line && !all[lane] == !all[0];
            require(is_alike, "the threads of a warp wait at the same barrier, shuffle or matrix instruction");
        }
        if (threads[first].shuffle_distance) {
            require(lanes == WARP, "a shuffle has a whole warp");
            shuffle(threads + first);
            continue;
        }
        if (!all[0]) return;
        require(lanes == WARP, "a matrix instruction has a whole warp");
        multiply(all);
        shim_products++;
    }
}

// Blocks run one after another, since their __shared__ arrays are statics. CUDA promises no order: the last goes first.
extern "C" void shim_run(Body kernel, void** arguments, unsigned blocks, unsigned count)
{
    body = kernel, parameters = arguments, gridDim = {blocks, 1, 1}, blockDim = {count, 1, 1};
    for (unsigned index = 0; index < count; index++)
        if (!threads[index].stack) start(index);
    const unsigned warps = (count + WARP - 1) / WARP;
    for (blockIdx.x = blocks; blockIdx.x-- > 0;) {
        is_first = 1;
        bool backwards = blockIdx.x % 2;
        do {
            for (unsigned turn = 0; turn < warps; turn++) {
                const unsigned first = WARP * (backwards ? warps - 1 - turn : turn);
                run_warp(first, count - first < WARP ? count - first : WARP, backwards);
            }
            backwards = !backwards, verdict = 0;
            for (unsigned index = 0; index < count; index++) {
                require(threads[index].line == threads[0].line, "the threads of a block wait at the same barrier");
                verdict |= threads[index].vote != 0;
            }
        } while (threads[0].line != END_OF_KERNEL);
    }
}

extern "C" void shim_place(int matrix, int type, int lane, int element, int* place)
{
    const Place found = place_of(Matrix(matrix), Type(type), lane, element);
    place[0] = found.row, place[1] = found.column;
}
