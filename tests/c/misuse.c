// Every mistake that the library can see is an error, after which its objects still work.
// The artifact takes x: f32[1..100, 16], and gives y: f32[rows, 8].

#include <pthread.h>

#include "expect.h"

static float x[100 * 16], y[100 * 8], alone[4][100 * 8];
static kernym_tensor input, output;
static kernym_call call;

static void restore(void) {
  input = (kernym_tensor){x, sizeof x, KERNYM_F32, false, 2, {3, 16}};
  output = (kernym_tensor){.data = y, .bytes = sizeof y};
  call = (kernym_call){.inputs = &input, .input_count = 1, .outputs = &output, .output_count = 1};
}

#define RUN_FAILS(change, status, words)                     \
  do {                                                       \
    restore();                                               \
    change;                                                  \
    FAILS(kernym_session_run(session, &call), status, words); \
    restore();                                               \
    OK(kernym_session_run(session, &call));                  \
  } while (0)

static void null_pointers(const char *folder, kernym_model *model, kernym_session *session) {
  kernym_model *no_model = model;
  kernym_session *no_session;
  kernym_cache *cache;
  kernym_monitor *monitor;
  kernym_times *times;
  kernym_info info;
  size_t length;
  OK(kernym_cache_create(&cache));
  OK(kernym_monitor_start(&monitor));
  restore();

  REFUSED(kernym_model_load(NULL, NULL, &no_model), "`folder` is null");
  EXPECT(no_model == NULL);
  REFUSED(kernym_model_load(folder, NULL, NULL), "`model` is null");
  REFUSED(kernym_model_info(NULL, &info), "`model` is null");
  REFUSED(kernym_model_info(model, NULL), "`info` is null");
  REFUSED(kernym_session_create(NULL, &no_session), "`model` is null");
  REFUSED(kernym_session_create(model, NULL), "`session` is null");
  REFUSED(kernym_session_size_outputs(NULL, &call), "`session` is null");
  REFUSED(kernym_session_size_outputs(session, NULL), "`call` is null");
  REFUSED(kernym_session_run(NULL, &call), "`session` is null");
  REFUSED(kernym_session_run(session, NULL), "`call` is null");
  REFUSED(kernym_cache_create(NULL), "`cache` is null");
  REFUSED(kernym_cache_length(NULL, &length), "`cache` is null");
  REFUSED(kernym_cache_length(cache, NULL), "`length` is null");
  REFUSED(kernym_cache_truncate(NULL, 0), "`cache` is null");
  REFUSED(kernym_cache_reset(NULL), "`cache` is null");
  REFUSED(kernym_cache_reorder(NULL, &length, 1), "`cache` is null");
  REFUSED(kernym_cache_reorder(cache, NULL, 1), "`sources` is null");
  REFUSED(kernym_cache_hold(NULL, model, "x", &input), "`cache` is null");
  REFUSED(kernym_cache_hold(cache, NULL, "x", &input), "`model` is null");
  REFUSED(kernym_cache_hold(cache, model, NULL, &input), "`name` is null");
  REFUSED(kernym_cache_hold(cache, model, "x", NULL), "`tensor` is null");
  REFUSED(kernym_monitor_start(NULL), "`monitor` is null");
  REFUSED(kernym_monitor_read(NULL, false, &times), "`monitor` is null");
  REFUSED(kernym_monitor_read(monitor, false, NULL), "`times` is null");
  RUN_FAILS(call.inputs = NULL, KERNYM_INVALID_ARGUMENT, "`inputs` is null");
  RUN_FAILS(call.outputs = NULL, KERNYM_INVALID_ARGUMENT, "`outputs` is null");
  RUN_FAILS(input.data = NULL, KERNYM_INVALID_ARGUMENT, "the data of \"x\" is null");
  RUN_FAILS(output.data = NULL, KERNYM_INVALID_ARGUMENT, "the data of \"y\" is null");
  RUN_FAILS(call.cache = cache, KERNYM_INVALID_ARGUMENT, "compiled without one");

  kernym_cache_free(cache);
  kernym_monitor_free(monitor);
  kernym_model_free(NULL);
  kernym_session_free(NULL);
  kernym_cache_free(NULL);
  kernym_monitor_free(NULL);
  kernym_times_free(NULL);
}

static void wrong_tensors(kernym_session *session) {
  RUN_FAILS(call.input_count = 2, KERNYM_INVALID_ARGUMENT, "the model's inputs are [\"x\"]");
  RUN_FAILS(call.output_count = 0, KERNYM_INVALID_ARGUMENT, "`output_count` is 0");
  RUN_FAILS(input.dtype = 99, KERNYM_INVALID_ARGUMENT, "the model takes 1 (f32)");
  RUN_FAILS(input.bytes = 191, KERNYM_INVALID_ARGUMENT, "needs 192 bytes");
  RUN_FAILS(output.bytes = 95, KERNYM_INVALID_ARGUMENT, "needs 96 bytes");
  RUN_FAILS(input.on_gpu = true, KERNYM_INVALID_ARGUMENT, "the model is for the CPU");
  RUN_FAILS(output.data = x + 47, KERNYM_INVALID_ARGUMENT, "overlaps \"x\"");
  RUN_FAILS(call.outputs = &input, KERNYM_INVALID_ARGUMENT, "`inputs` and `outputs` overlap");
  RUN_FAILS(input.rank = 1, KERNYM_INVALID_SHAPE, "\"x\"");
  RUN_FAILS(input.rank = 1000, KERNYM_INVALID_SHAPE, "1000 axes");
  RUN_FAILS(input.shape[0] = -1, KERNYM_INVALID_SHAPE, "[-1, 16]");
  RUN_FAILS(input.shape[0] = 101, KERNYM_INVALID_SHAPE, "rows");
  RUN_FAILS(input.shape[0] = INT64_MAX, KERNYM_INVALID_SHAPE, "rows");
  RUN_FAILS(input.shape[1] = 17, KERNYM_INVALID_SHAPE, "17");
}

// Runs on buffers of exactly the right size, and fails in a way of its own between the runs.
static void *share(void *session) {
  static _Atomic int started;
  int64_t rows = 10 + started++;
  kernym_tensor own[2] = {{malloc(rows * 64), rows * 64, KERNYM_F32, false, 2, {rows, 16}},
                          {.data = malloc(rows * 32), .bytes = rows * 32}};
  kernym_call good = {&own[0], 1, &own[1], 1, NULL, NULL, NULL, NULL}, bad = good;
  char words[32];
  bad.input_count = rows;
  sprintf(words, "`input_count` is %d,", (int)rows);
  memcpy(own[0].data, x, own[0].bytes);
  for (int run = 0; run < 200; run++) {
    memset(own[1].data, 0, own[1].bytes);
    REFUSED(kernym_session_run(session, &bad), words);
    OK(kernym_session_run(session, &good));
    EXPECT(own[1].shape[0] == rows && !memcmp(own[1].data, alone[rows - 10], own[1].bytes));
  }
  free(own[0].data);
  free(own[1].data);
  return NULL;
}

int main(int argc, char **argv) {
  kernym_model *model;
  kernym_session *session;
  kernym_info info;
  kernym_options options = {.size = 4};
  EXPECT(argc == 3 && !strcmp(kernym_version(), argv[2]) && !*kernym_last_error());
  REFUSED(kernym_model_load(argv[1], &options, &model), "`options->size` is 4");
  options = (kernym_options){.size = sizeof options, .threads = 2};
  OK(kernym_model_load(argv[1], &options, &model));
  OK(kernym_model_info(model, &info));
  EXPECT(info.inputs[0].shape[0] == KERNYM_OPEN && info.inputs[0].shape[1] == 16);
  EXPECT(info.dim_count == 1 && !strcmp(info.dims[0].name, "rows") && info.dims[0].high == 100);
  EXPECT(info.symbol_count == 2 && strstr(info.symbols[0], "head_compute_") && !info.on_gpu);
  OK(kernym_session_create(model, &session));
  for (int i = 0; i < 100 * 16; i++) x[i] = i % 7;

  null_pointers(argv[1], model, session);
  kernym_model_free(model);
  wrong_tensors(session);

  pthread_t threads[4];
  for (int i = 0; i < 4; i++) {
    input.shape[0] = 10 + i;
    output.data = alone[i];
    OK(kernym_session_run(session, &call));
  }
  for (int i = 0; i < 4; i++) pthread_create(&threads[i], NULL, share, session);
  for (int i = 0; i < 4; i++) pthread_join(threads[i], NULL);
  kernym_session_free(session);
  return 0;
}
