// A stand-in for libcuda.so that shows one GPU as two, each with a context of its own.
//
// A module, a stream or an event works only in the context that made it, so code that mixes the two
// GPUs up fails as it would on a machine that has two. Every other function is the driver's own.
#define _GNU_SOURCE
#include <dlfcn.h>

#define DRIVER(name) ((int (*)())dlsym(dlopen("libcuda.so.1", RTLD_LAZY), #name))

static void *second_context;

int cuDeviceGetCount(int *count) { return *count = 2, 0; }

int cuDeviceGet(int *device, int number) { return *device = number, 0; }

int cuDeviceGetName(char *name, int length, int device) {
    return DRIVER(cuDeviceGetName)(name, length, 0);
}

int cuDeviceGetAttribute(int *value, int attribute, int device) {
    return DRIVER(cuDeviceGetAttribute)(value, attribute, 0);
}

int cuDevicePrimaryCtxRetain(void **context, int device) {
    if (device == 0) return DRIVER(cuDevicePrimaryCtxRetain)(context, 0);
    int error = DRIVER(cuCtxCreate_v2)(&second_context, 0, 0);
    return error ? error : DRIVER(cuCtxPopCurrent_v2)(context);
}

int cuDevicePrimaryCtxRelease_v2(int device) {
    if (device == 0) return DRIVER(cuDevicePrimaryCtxRelease_v2)(0);
    return DRIVER(cuCtxDestroy_v2)(second_context);
}
