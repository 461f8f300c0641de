// libkernym loads and runs the artifacts that `kernym compile` writes.
//
// A function that can fail returns a kernym_status, and kernym_last_error() then says why. A null
// pointer is an error, unless the function says otherwise. Any function may be called from any
// thread, but an object must not be freed while another thread uses it.

#ifndef KERNYM_H
#define KERNYM_H

// scripts/header generates this file from c/src.

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// In the shape of a port, an axis whose length can change from call to call.
#define KERNYM_OPEN -1

// The most axes that an input or an output can have.
#define KERNYM_MAX_RANK 16

// What a call came to. Later versions may add codes.
typedef enum kernym_status {
  // It succeeded.
  KERNYM_OK = 0,
  // A pointer is null, a count or a type is wrong, or a buffer is too small or overlaps another.
  KERNYM_INVALID_ARGUMENT = 1,
  // The model cannot run at these shapes, or at a size that the data gives.
  KERNYM_INVALID_SHAPE = 2,
  // A file could not be read.
  KERNYM_IO_ERROR = 3,
  // The artifact is damaged.
  KERNYM_DAMAGED = 4,
  // The artifact needs a later library, another processor, another GPU or a CUDA driver.
  KERNYM_UNSUPPORTED = 5,
  // There is not enough memory, or no more threads can be started.
  KERNYM_OUT_OF_RESOURCES = 6,
  // A kernel met a value that it cannot work with, such as an index that is out of range.
  KERNYM_FAULT = 7,
  // The new positions do not fit in the cache, which is as it was.
  KERNYM_CACHE_FULL = 8,
  // The CUDA driver reported an error.
  KERNYM_CUDA_ERROR = 9,
  // Any other failure, such as a profiling tool that cannot be loaded.
  KERNYM_FAILED = 10,
  // A bug in kernym. The session and the cache that were in use can only be freed.
  KERNYM_INTERNAL_ERROR = 11,
} kernym_status;

// The keys and values of one batch of sequences, which live from run to run in the target's
// memory. Any session of a model can use it. Its first run decides its batch size.
typedef struct kernym_cache kernym_cache;

// An artifact's code and weights in memory, which all its sessions share.
typedef struct kernym_model kernym_model;

// Times every model that runs in this library, on any thread, until it is freed.
typedef struct kernym_monitor kernym_monitor;

// The working memory and the threads of one run at a time. Threads that share a session take
// turns, so give each its own to run at once.
typedef struct kernym_session kernym_session;

// The type of a tensor's elements. The numbers are those of ONNX. An element of 4 or 2 bits has a
// byte to itself, and is in its low bits.
typedef uint32_t kernym_dtype;

// A dense, row-major tensor in the caller's memory.
typedef struct kernym_tensor {
  // Where it starts. It may be null if the tensor has no elements.
  void *data;
  // The size of the memory at `data`, which may be more than the tensor needs.
  size_t bytes;
  // The type of its elements.
  kernym_dtype dtype;
  // Whether `data` is in the memory of the model's GPU.
  bool on_gpu;
  // How many axes it has.
  size_t rank;
  // The length of each axis.
  int64_t shape[KERNYM_MAX_RANK];
} kernym_tensor;

// How to run a model. Zero is the default of every field, so start from
// `kernym_options options = {sizeof options};`.
typedef struct kernym_options {
  // `sizeof(kernym_options)`, which lets later versions add fields.
  size_t size;
  // CPU: how many threads compute for each session, the caller included. The default is one for
  // each core.
  size_t threads;
  // CUDA: which of the visible GPUs to run on.
  size_t gpu;
  // CUDA: how many independent branches may run at once. The default is 1.
  size_t streams;
  // A folder in which to keep assembled CUDA kernels, and the copies of CPU kernels and weights
  // that are mapped. By default the artifact's own files are mapped, so they must not be
  // overwritten in place while the model is loaded.
  const char *cache_dir;
  // CUDA: launches kernel by kernel, and not as a graph.
  bool no_graph;
  // CUDA: makes a fault fail a device-side assertion, so that a run on a stream need not wait.
  bool device_asserts;
  // CUDA: runs under a profiler such as nsys just as it does with none.
  bool real_run;
  // Starts the numbers of the model's random operators.
  uint64_t seed;
} kernym_options;

// An input or an output of a model.
typedef struct kernym_port {
  // The model's name for it.
  const char *name;
  // The type of its elements.
  kernym_dtype dtype;
  // How many axes it has.
  size_t rank;
  // The length of each axis, or `KERNYM_OPEN`.
  int64_t shape[KERNYM_MAX_RANK];
} kernym_port;

// A dimension whose size each call chooses, through the shapes of its inputs.
typedef struct kernym_dim {
  // The model's name for it.
  const char *name;
  // Its least size.
  size_t low;
  // Its greatest size.
  size_t high;
} kernym_dim;

// What a model takes and gives. Its arrays and strings are valid until the model is freed.
typedef struct kernym_info {
  // The inputs, without those that a cache gives.
  const struct kernym_port *inputs;
  size_t input_count;
  // The outputs, without those that a cache keeps.
  const struct kernym_port *outputs;
  size_t output_count;
  // The open dimensions.
  const struct kernym_dim *dims;
  size_t dim_count;
  // The symbols of the kernels, in launch order.
  const char *const *symbols;
  size_t symbol_count;
  // How many positions a cache can hold, or 0 if the model was compiled without one.
  size_t capacity;
  // Whether it was compiled for a GPU.
  bool on_gpu;
} kernym_info;

// The times of one layer in one phase. Percentiles are within 1.6%.
typedef struct kernym_layer_time {
  // The module's path.
  const char *layer;
  // The label from `kernym_set_phase`, or null.
  const char *phase;
  uint64_t runs;
  double total_us;
  double median_us;
  double p99_us;
  double max_us;
} kernym_layer_time;

// One reading of a monitor: phase by phase, with the slowest median first.
typedef struct kernym_times {
  const struct kernym_layer_time *layers;
  size_t layer_count;
} kernym_times;

// The arguments of one run.
typedef struct kernym_call {
  // One for each of the model's inputs, in its order. One that the cache holds is ignored.
  const struct kernym_tensor *inputs;
  size_t input_count;
  // One for each output. A run reads `data`, `bytes` and `on_gpu`, and sets the other fields.
  struct kernym_tensor *outputs;
  size_t output_count;
  // The state of a model that was compiled with a capacity. For any other model it is null.
  struct kernym_cache *cache;
  // CUDA: a `cudaStream_t` of the GPU's primary context to run on. If it is null, the run has
  // finished when it returns. For the default stream, pass `cudaStreamLegacy`.
  void *stream;
  // If it is not null, it gives the memory for each output whose `data` is null, once the shapes
  // are known. The run stores that in `data` and `bytes`. It must not call this library.
  void *(*allocate)(void *context, size_t output, size_t bytes);
  // The first argument of `allocate`.
  void *context;
} kernym_call;

#define KERNYM_F32 1

#define KERNYM_U8 2

#define KERNYM_I8 3

#define KERNYM_U16 4

#define KERNYM_I16 5

#define KERNYM_I32 6

#define KERNYM_I64 7

#define KERNYM_BOOL 9

#define KERNYM_F16 10

#define KERNYM_F64 11

#define KERNYM_U32 12

#define KERNYM_U64 13

#define KERNYM_BF16 16

#define KERNYM_F8E4M3FN 17

#define KERNYM_F8E4M3FNUZ 18

#define KERNYM_F8E5M2 19

#define KERNYM_F8E5M2FNUZ 20

#define KERNYM_U4 21

#define KERNYM_I4 22

#define KERNYM_F4E2M1 23

#define KERNYM_F8E8M0 24

#define KERNYM_U2 25

#define KERNYM_I2 26

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// The version of the library that is loaded, such as "0.1.0".
const char *kernym_version(void);

// Makes an empty cache.
enum kernym_status kernym_cache_create(struct kernym_cache **cache);

// Gives the number of positions that the cache holds.
enum kernym_status kernym_cache_length(const struct kernym_cache *cache, size_t *length);

// Forgets the positions from `length` on.
enum kernym_status kernym_cache_truncate(struct kernym_cache *cache, size_t length);

// Forgets every position, and every input that it holds.
enum kernym_status kernym_cache_reset(struct kernym_cache *cache);

// Makes each of `count` sequences a copy of the one that `sources` names, as beam search needs.
enum kernym_status kernym_cache_reorder(struct kernym_cache *cache,
                                        const size_t *sources,
                                        size_t count);

// Keeps a copy of `tensor` as the input called `name`, for every run until a reset. This suits an
// encoder-decoder's cross-attention. Any work that writes the tensor must have finished.
enum kernym_status kernym_cache_hold(struct kernym_cache *cache,
                                     const struct kernym_model *model,
                                     const char *name,
                                     const struct kernym_tensor *tensor);

// Frees a cache, or does nothing if it is null.
void kernym_cache_free(struct kernym_cache *cache);

// Checks and loads the artifact in `folder`. `options` may be null. An artifact holds machine
// code, so load only those that you trust as you would a program.
enum kernym_status kernym_model_load(const char *folder,
                                     const struct kernym_options *options,
                                     struct kernym_model **model);

// Describes a model.
enum kernym_status kernym_model_info(const struct kernym_model *model, struct kernym_info *info);

// Frees a model, or does nothing if it is null. Its sessions can still run.
void kernym_model_free(struct kernym_model *model);

// Starts to time the runs that begin from now on.
enum kernym_status kernym_monitor_start(struct kernym_monitor **monitor);

// Gives the times of the runs that have ended. With `reset`, the monitor then starts again from
// nothing, so that each run is in exactly one reading.
enum kernym_status kernym_monitor_read(struct kernym_monitor *monitor,
                                       bool reset,
                                       struct kernym_times **times);

// Frees a reading, or does nothing if it is null.
void kernym_times_free(struct kernym_times *times);

// Stops and frees a monitor, or does nothing if it is null.
void kernym_monitor_free(struct kernym_monitor *monitor);

// Labels the runs that this thread starts from now on, such as "prompt" or "decode", so that
// monitors keep them apart. Null removes the label.
enum kernym_status kernym_set_phase(const char *phase);

// Makes a session. Its memory is allocated by its first run, and grows with the sizes.
enum kernym_status kernym_session_create(const struct kernym_model *model,
                                         struct kernym_session **session);

// Sets the `dtype`, `rank`, `shape` and `bytes` of each of the call's outputs, so that you can
// allocate them. Of the inputs it reads only the types and the shapes, so it fails if the
// outputs' shapes depend on data.
enum kernym_status kernym_session_size_outputs(struct kernym_session *session,
                                               const struct kernym_call *call);

// Runs the model on the call's tensors, in place if they are in the target's memory.
//
// On a stream it may return before the run has finished. Until then the tensors must stay
// allocated, and nothing else may write to them or read an output.
enum kernym_status kernym_session_run(struct kernym_session *session,
                                      const struct kernym_call *call);

// Frees a session, or does nothing if it is null.
void kernym_session_free(struct kernym_session *session);

// Why this thread's last failed call failed, or "" if none has. The text is valid until another
// call fails on this thread.
const char *kernym_last_error(void);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* KERNYM_H */
