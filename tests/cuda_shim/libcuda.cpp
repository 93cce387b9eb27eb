// Loaded as libcuda.so.1. cuda-bindings asks it for every driver function, and it passes the question to driver.py.
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

struct Index { unsigned x, y, z; };
typedef void (*Body)(void** parameters);

extern "C" {
void* (*shim_lookup)(const char* name);
__thread Index threadIdx, blockIdx;
Index blockDim, gridDim;

int cuGetProcAddress_v2(const char* name, void** function, int, unsigned long long, int* status)
{
    *function = shim_lookup(name);
    if (status) *status = *function ? 0 : 1;
    return 0;
}
}

enum { MAX_THREADS = 1024, END_OF_KERNEL = -1 };
static pthread_barrier_t barrier;
static int lines[2][MAX_THREADS];  // Two sets: a fast thread reaches the next barrier while others check this one.
static __thread int phase;
static Body body;
static void** parameters;

extern "C" void shim_barrier(int line)
{
    phase ^= 1;
    lines[phase][threadIdx.x] = line;
    pthread_barrier_wait(&barrier);
    if (lines[phase][0] != line) {
        fprintf(stderr, "the threads of a block wait at different barriers: lines %d and %d\n", lines[phase][0], line);
        abort();
    }
}

// Blocks run one after another, since their __shared__ arrays are statics. CUDA promises no order: the last goes first.
static void* run_thread(void* index)
{
    threadIdx.x = (unsigned)(size_t)index;
    for (blockIdx.x = gridDim.x; blockIdx.x-- > 0;) {
        body(parameters);
        shim_barrier(END_OF_KERNEL);
    }
    return 0;
}

extern "C" void shim_run(Body kernel, void** arguments, unsigned blocks, unsigned threads)
{
    pthread_t running[MAX_THREADS];
    body = kernel, parameters = arguments, gridDim = {blocks, 1, 1}, blockDim = {threads, 1, 1};
    pthread_barrier_init(&barrier, 0, threads);
    for (size_t index = 0; index < threads; index++)
        if (pthread_create(&running[index], 0, run_thread, (void*)index)) abort();
    for (size_t index = 0; index < threads; index++) pthread_join(running[index], 0);
    pthread_barrier_destroy(&barrier);
}
