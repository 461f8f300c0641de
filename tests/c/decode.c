// Steps through a decoder of tests/python/decoders.py whose capacity is 8, and prints the outputs
// of each step on a line.

#include "expect.h"

static kernym_session *session;
static kernym_cache *cache;

static kernym_status step(int64_t batch, int64_t tokens, int64_t *ids) {
  size_t length;
  OK(kernym_cache_length(cache, &length));
  int64_t mask[32];
  float y[1024];
  for (int i = 0; i < 32; i++) mask[i] = 1;
  kernym_tensor inputs[] = {
      {ids, batch * tokens * sizeof *ids, KERNYM_I64, false, 2, {batch, tokens}},
      {mask, sizeof mask, KERNYM_I64, false, 2, {batch, (int64_t)length + tokens}}};
  kernym_tensor output = {.data = y, .bytes = sizeof y};
  kernym_call call = {.inputs = inputs, .input_count = 2, .outputs = &output, .output_count = 1};
  REFUSED(kernym_session_run(session, &call), "`cache` is null");
  call.cache = cache;
  kernym_status status = kernym_session_run(session, &call);
  if (status == KERNYM_OK) {
    OK(kernym_session_size_outputs(session, &call));
    for (size_t i = 0; i < output.bytes / sizeof *y; i++) printf("%.9g ", y[i]);
    printf("\n");
  }
  return status;
}

int main(int argc, char **argv) {
  kernym_model *model;
  kernym_info info;
  kernym_monitor *monitor;
  kernym_times *times;
  EXPECT(argc == 2);
  OK(kernym_model_load(argv[1], NULL, &model));
  OK(kernym_model_info(model, &info));
  EXPECT(info.capacity == 8 && info.input_count == 2 && info.output_count == 1);
  OK(kernym_session_create(model, &session));
  OK(kernym_cache_create(&cache));
  OK(kernym_monitor_start(&monitor));

  OK(kernym_set_phase("prompt"));
  OK(step(1, 5, (int64_t[]){1, 2, 3, 4, 5}));
  OK(kernym_monitor_read(monitor, true, &times));
  EXPECT(times->layer_count > 0 && !strcmp(times->layers[0].phase, "prompt"));
  EXPECT(times->layers[0].runs == 1 && times->layers[0].total_us > 0);
  kernym_times_free(times);
  OK(kernym_set_phase(NULL));

  FAILS(step(1, 4, (int64_t[]){1, 2, 3, 4}), KERNYM_CACHE_FULL, "5 of its 8");
  FAILS(step(1, 1, (int64_t[]){999}), KERNYM_FAULT, "out of range");
  OK(step(1, 1, (int64_t[]){6}));
  OK(kernym_cache_truncate(cache, 3));
  REFUSED(kernym_cache_reorder(cache, (size_t[]){1}, 1), "no sequence 1");
  OK(kernym_cache_reorder(cache, (size_t[]){0, 0}, 2));
  OK(step(2, 1, (int64_t[]){7, 8}));

  OK(kernym_cache_reset(cache));
  kernym_tensor held = {(int64_t[]){9, 10}, 16, KERNYM_I64, false, 2, {1, 2}};
  REFUSED(kernym_cache_hold(cache, model, "past_k", &held), "no input \"past_k\"");
  OK(kernym_cache_hold(cache, model, "ids", &held));
  OK(step(1, 2, NULL));

  kernym_monitor_free(monitor);
  kernym_cache_free(cache);
  kernym_session_free(session);
  kernym_model_free(model);
  return 0;
}
