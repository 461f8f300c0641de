// A mock of the CUDA driver that computes nothing. It keeps each thread's current context, and ends
// the process if a call that needs the primary context is made without it.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static int primary, other;
static __thread void *current;

static int bound(const char *call) {
    if (current == &primary) return 0;
    fprintf(stderr, "%s was called without the primary context\n", call);
    abort();
}

int cuInit() { return 0; }
int cuDriverGetVersion(int *version) { *version = 12080; return 0; }
int cuDeviceGetCount(int *count) { *count = 1; return 0; }
int cuThreadExchangeStreamCaptureMode() { return 0; }
int cuDeviceGet(int *device) { *device = 0; return 0; }
int cuDeviceGetName(char *name) { strcpy(name, "stand-in"); return 0; }
int cuDeviceGetAttribute(int *value, int attribute) {
    enum { MAX_SHARED_MEMORY_PER_MULTIPROCESSOR = 81 };
    *value = attribute == MAX_SHARED_MEMORY_PER_MULTIPROCESSOR ? 100 << 10 : 8;
    return 0;
}
int cuDevicePrimaryCtxRetain(void **context) { *context = &primary; return 0; }
int cuDevicePrimaryCtxRelease_v2() { return 0; }
int cuCtxCreate_v4(void **context) { *context = current = &other; return 0; }
int cuCtxDestroy_v2() { current = 0; return 0; }
int cuCtxGetCurrent(void **context) { *context = current; return 0; }
int cuCtxSetCurrent(void *context) { current = context; return 0; }

int cuMemAlloc_v2(void **base, size_t bytes) { *base = calloc(bytes, 1); return bound(__func__); }
int cuLinkComplete(void *linker, void **image, size_t *bytes) {
    *image = &primary, *bytes = 1;
    return bound(__func__);
}
int cuLinkCreate_v2(int count, void *options, void *values, void **linker) {
    *linker = &primary;
    return bound(__func__);
}

// Tests read and write these.
_Atomic long functions_found, instantiated, threads_launched, refuses_other_functions;

// A node's handle is its position. Its parameters start with these fields.
typedef struct { void *function; unsigned grid[3], block[3]; } Node;
typedef struct { long count; Node nodes[64]; } Graph;

int cuModuleGetFunction(void **function) {
    *function = malloc(1), functions_found++;
    return bound(__func__);
}
int cuGraphCreate(Graph **graph) { *graph = calloc(1, sizeof(Graph)); return bound(__func__); }
int cuGraphAddKernelNode_v2(long *node, Graph *graph, void *after, size_t count, Node *launch) {
    graph->nodes[*node = graph->count++] = *launch;
    return bound(__func__);
}
int cuGraphInstantiateWithFlags(Graph **executable, Graph *graph) {
    *executable = memcpy(malloc(sizeof(Graph)), graph, sizeof(Graph)), instantiated++;
    return bound(__func__);
}
int cuGraphExecKernelNodeSetParams_v2(Graph *executable, long node, Node *launch) {
    if (refuses_other_functions && executable->nodes[node].function != launch->function) return 1;
    executable->nodes[node] = *launch;
    return bound(__func__);
}
int cuGraphLaunch(Graph *executable) {
    for (Node *node = executable->nodes; node < executable->nodes + executable->count; node++)
        threads_launched += node->grid[0] * node->block[0];
    return bound(__func__);
}
int cuGetErrorName() { return 1; }
int cuGetErrorString() { return 1; }

#define COPIES(name) int name(void *to, void *from, size_t n) { memcpy(to, from, n); return bound(#name); }
#define MAKES(name) int name(void **handle) { *handle = &primary; return bound(#name); }
#define USES(name) int name() { return bound(#name); }
COPIES(cuMemcpyAsync) COPIES(cuMemcpyHtoDAsync_v2) COPIES(cuMemcpyDtoHAsync_v2)
MAKES(cuStreamCreate) MAKES(cuEventCreate) MAKES(cuModuleLoadDataEx)
USES(cuMemFree_v2) USES(cuStreamDestroy_v2) USES(cuEventDestroy_v2) USES(cuModuleUnload)
USES(cuGraphDestroy) USES(cuGraphExecDestroy) USES(cuLinkDestroy) USES(cuLinkAddData_v2)
USES(cuFuncSetAttribute) USES(cuGraphAddDependencies_v2)
USES(cuLaunchKernel) USES(cuEventRecord) USES(cuEventSynchronize) USES(cuStreamWaitEvent)
USES(cuStreamSynchronize) USES(cuCtxSynchronize) USES(cuProfilerStart) USES(cuProfilerStop)
