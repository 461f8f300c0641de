// Stands in front of the CUDA driver for cost_of_names.py, and gives every kernel of one body the
// same function. The loader finds all other calls in the driver, which this library depends on.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <string.h>

// Defines KERNELS: each symbol, with the number of its body.
#include "kernels.h"

#define COUNT (sizeof kernels / sizeof *kernels)

static const struct {
    const char *symbol;
    int body;
} kernels[] = {KERNELS};
static void *functions[COUNT];

int cuModuleGetFunction(void **function, void *module, const char *symbol) {
    int (*find)(void **, void *, const char *) = dlsym(RTLD_NEXT, "cuModuleGetFunction");
    int status = find(function, module, symbol);
    for (size_t n = 0; status == 0 && n < COUNT; n++) {
        if (strcmp(kernels[n].symbol, symbol) == 0) {
            void **shared = &functions[kernels[n].body];
            *function = *shared = *shared ? *shared : *function;
        }
    }
    return status;
}
