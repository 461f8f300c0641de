// A Kokkos tool and an NVTX profiler that log what they are told, one line for each call.

#include <assert.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define LOG(format, ...) fprintf(stderr, format "\n", ##__VA_ARGS__)
typedef struct { char name[64]; } Space;
typedef struct { void (*fence)(uint32_t); void *padding[31]; } Actions;

static Actions actions;
static uint64_t open_kernel, kernels;

void kokkosp_init_library(int sequence, uint64_t version) { LOG("init %d %lu", sequence, version); }
void kokkosp_finalize_library(void) { LOG("finalize"); }
void kokkosp_provide_tool_programming_interface(uint32_t count, Actions given) { actions = given; }
void kokkosp_parse_args(int count, char **words) { LOG("args %d %s", count, words[count - 1]); }

void kokkosp_request_tool_settings(uint32_t count, _Bool *global_fencing) {
    if (getenv("TOOL_DECLINES_FENCES")) *global_fencing = 0;
}

void kokkosp_begin_parallel_for(const char *name, uint32_t device, uint64_t *handle) {
    assert(!open_kernel);
    if (getenv("TOOL_ASKS_FOR_FENCES")) actions.fence(0);
    *handle = open_kernel = ++kernels;
    LOG("kernel %s %08x", name, device);
}

void kokkosp_end_parallel_for(uint64_t handle) {
    assert(handle == open_kernel);
    open_kernel = 0;
    LOG("end kernel");
}

void kokkosp_begin_fence(const char *name, uint32_t device, uint64_t *handle) {
    *handle = 77;
    LOG("fence %s %08x", strrchr(name, ':') + 2, device);
}

void kokkosp_end_fence(uint64_t handle) { assert(handle == 77); LOG("end fence"); }
void kokkosp_push_profile_region(const char *name) { LOG("region %s", name); }
void kokkosp_pop_profile_region(void) { LOG("end region"); }
void kokkosp_end_deep_copy(void) { LOG("end copy"); }

void kokkosp_allocate_data(Space space, const char *label, void *data, uint64_t bytes) {
    LOG("allocate %s %s %lu", space.name, label, bytes);
}

void kokkosp_deallocate_data(Space space, const char *label, void *data, uint64_t bytes) {
    LOG("free %s %s %lu", space.name, label, bytes);
}

void kokkosp_begin_deep_copy(Space to, const char *to_label, void *to_data, Space from,
                             const char *from_label, void *from_data, uint64_t bytes) {
    LOG("copy %s %s <- %s %s %lu", to.name, to_label, from.name, from_label, bytes);
}

static int push(const char *label) { return LOG("range %s", label); }
static int pop(void) { return LOG("end range"); }

int InitializeInjectionNvtx2(const void *(*export_table)(uint32_t)) {
    const struct { size_t size; int (*table)(int, void ****, unsigned *); } *client = export_table(1);
    void ***table;
    unsigned size;
    if (!client->table(1, &table, &size) || size <= 11) return 0;
    *table[9] = push, *table[11] = pop;
    return 1;
}
