// Runs an artifact on inputs of ones, and prints its outputs and its time by layer.
//
//   cc run.c $(pkg-config --cflags --libs kernym) -o run
//   ./run ARTIFACT [SIZE]
//
// Every open axis gets the length SIZE.

#include <inttypes.h>
#include <kernym.h>
#include <stdio.h>
#include <stdlib.h>

static void check(kernym_status status) {
  if (status != KERNYM_OK) {
    fprintf(stderr, "error %d: %s\n", status, kernym_last_error());
    exit(2);
  }
}

static kernym_tensor ones(const kernym_port *port, int64_t size) {
  if (port->dtype != KERNYM_F32 && port->dtype != KERNYM_I64) {
    fprintf(stderr, "this example fills only f32 and i64, and %s is neither\n", port->name);
    exit(2);
  }
  kernym_tensor tensor = {.dtype = port->dtype, .rank = port->rank};
  size_t count = 1;
  for (size_t axis = 0; axis < port->rank; axis++) {
    tensor.shape[axis] = port->shape[axis] == KERNYM_OPEN ? size : port->shape[axis];
    count *= (size_t)tensor.shape[axis];
  }
  tensor.bytes = count * (port->dtype == KERNYM_F32 ? sizeof(float) : sizeof(int64_t));
  tensor.data = malloc(tensor.bytes);
  for (size_t i = 0; tensor.data && i < count; i++) {
    if (port->dtype == KERNYM_F32) ((float *)tensor.data)[i] = 1;
    else ((int64_t *)tensor.data)[i] = 1;
  }
  return tensor;
}

static void print_output(const char *name, const kernym_tensor *tensor) {
  printf("%s [", name);
  for (size_t axis = 0; axis < tensor->rank; axis++)
    printf("%s%" PRId64, axis ? ", " : "", tensor->shape[axis]);
  printf("]");
  for (size_t i = 0; tensor->dtype == KERNYM_F32 && i < 4 && i < tensor->bytes / sizeof(float); i++)
    printf(" %g", ((const float *)tensor->data)[i]);
  printf("\n");
}

int main(int argc, char **argv) {
  if (argc < 2) {
    fprintf(stderr, "usage: run ARTIFACT [SIZE]\n");
    return 2;
  }
  kernym_model *model;
  kernym_session *session;
  kernym_info info;
  check(kernym_model_load(argv[1], NULL, &model));
  check(kernym_model_info(model, &info));
  check(kernym_session_create(model, &session));

  kernym_tensor *inputs = calloc(info.input_count + info.output_count, sizeof *inputs);
  kernym_tensor *outputs = inputs + info.input_count;
  for (size_t i = 0; i < info.input_count; i++)
    inputs[i] = ones(&info.inputs[i], argc > 2 ? atoi(argv[2]) : 1);
  kernym_call call = {.inputs = inputs, .input_count = info.input_count,
                      .outputs = outputs, .output_count = info.output_count};
  check(kernym_session_size_outputs(session, &call));
  for (size_t i = 0; i < info.output_count; i++) outputs[i].data = malloc(outputs[i].bytes);

  kernym_monitor *monitor;
  kernym_times *times;
  check(kernym_monitor_start(&monitor));
  for (int run = 0; run < 10; run++) check(kernym_session_run(session, &call));
  check(kernym_monitor_read(monitor, false, &times));

  for (size_t i = 0; i < info.output_count; i++) print_output(info.outputs[i].name, &outputs[i]);
  for (size_t i = 0; i < times->layer_count; i++)
    printf("%10.1f us  %s\n", times->layers[i].median_us, times->layers[i].layer);

  for (size_t i = 0; i < info.input_count + info.output_count; i++) free(inputs[i].data);
  free(inputs);
  kernym_times_free(times);
  kernym_monitor_free(monitor);
  kernym_session_free(session);
  kernym_model_free(model);
  return 0;
}
