/* An OpenCL driver with one GPU, which fails in the way that BROKEN_DRIVER names. It computes nothing. */
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include <signal.h>

static int is(const char* fault) { return !strcmp(getenv("BROKEN_DRIVER"), fault); }

__attribute__((constructor)) static void load(void)
{
    if (is("crashes when loaded")) raise(SIGKILL);
    if (is("exits when loaded")) exit(0);
    while (is("hangs when loaded")) pause();
}

static int answer(const void* value, size_t size, void* room, size_t* needed)
{
    if (room) memcpy(room, value, size);
    if (needed) *needed = size;
    return 0;
}
#define TEXT(text) answer(text, sizeof text, room, needed)
#define NUMBER(type, value) answer(&(type){value}, sizeof(type), room, needed)

static void* functions[200];
static void* platform = functions;
static void* device = functions;

int clGetPlatformInfo(void* which, unsigned name, size_t size, void* room, size_t* needed)
{
    return name == 0x901 ? TEXT("OpenCL 1.2 broken") : name == 0x904 ? TEXT("cl_khr_icd") : TEXT("Broken");
}

static int list_devices(void* which, unsigned long type, unsigned most, void** devices, unsigned* count)
{
    if (devices) *devices = &device;
    if (count) *count = 1;
    return 0;
}

static int describe_device(void* which, unsigned name, size_t size, void* room, size_t* needed)
{
    switch (name) {
    case 0x1000: return NUMBER(unsigned long, 4);                      /* A GPU, */
    case 0x1010: return NUMBER(unsigned long, 1ul << 32);              /* with room for anything. */
    case 0x101B: return NUMBER(unsigned long, 0x3F);                   /* It has NaN, and rounds to nearest. */
    case 0x1031: return NUMBER(void*, &platform);
    case 0x102B: case 0x102C: case 0x102D: case 0x1030: return TEXT("Broken");
    case 0x102F: return TEXT("OpenCL 1.2 broken");
    case 0x103D: return TEXT("OpenCL C 1.2 broken");
    }
    return answer(&(unsigned long){256}, size && size < 8 ? size : 8, room, needed);
}

static void* make_context(void* properties, unsigned count, void* devices, void* notify, void* data, int* status)
{
    if (is("crashes when used")) raise(SIGKILL);
    *status = -5;
    return is("refuses a context") ? NULL : &device;
}

static void* make_object(void) { return &device; }
static void* make_kernel(void) { return is("refuses a kernel") ? NULL : &device; }

static int nothing(void) { return 0; }

int clIcdGetPlatformIDsKHR(unsigned most, void** platforms, unsigned* count)
{
    for (int k = 0; k < 200; k++) functions[k] = nothing;
    functions[1] = clGetPlatformInfo, functions[2] = list_devices, functions[3] = describe_device;
    functions[4] = make_context, functions[34] = make_kernel;
    functions[9] = functions[14] = functions[26] = make_object; /* A queue, a buffer and a program. */
    if (platforms) *platforms = &platform;
    if (count) *count = 1;
    return 0;
}

void* clGetExtensionFunctionAddress(const char* name)
{
    return !strcmp(name, "clIcdGetPlatformIDsKHR") ? (void*)clIcdGetPlatformIDsKHR
         : !strcmp(name, "clGetPlatformInfo") ? (void*)clGetPlatformInfo : NULL;
}
