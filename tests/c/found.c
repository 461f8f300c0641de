// Outputs whose shapes depend on data. The artifact takes x: f32[4], and gives nonzero(x).

#include "expect.h"

static void *allocate(void *context, size_t output, size_t bytes) {
  EXPECT(output == 0);
  return *(bool *)context ? malloc(bytes) : NULL;
}

int main(int argc, char **argv) {
  EXPECT(argc == 2);
  kernym_model *model;
  kernym_session *session;
  OK(kernym_model_load(argv[1], NULL, &model));
  OK(kernym_session_create(model, &session));
  float x[4] = {0, 5, 7, 1};
  int64_t room[4];
  kernym_tensor input = {x, sizeof x, KERNYM_F32, false, 1, {4}}, output = {.data = room};
  kernym_call call = {.inputs = &input, .input_count = 1, .outputs = &output, .output_count = 1};
  REFUSED(kernym_session_size_outputs(session, &call), "depend on data");

  output.bytes = 2 * sizeof *room;
  REFUSED(kernym_session_run(session, &call), "needs 24 bytes");
  EXPECT(output.rank == 2 && output.shape[1] == 3);
  output.bytes = sizeof room;
  OK(kernym_session_run(session, &call));
  EXPECT(room[0] == 1 && room[2] == 3);

  bool has_memory = false;
  call.allocate = allocate, call.context = &has_memory, output.data = NULL;
  FAILS(kernym_session_run(session, &call), KERNYM_OUT_OF_RESOURCES, "gave no memory");
  has_memory = true, x[1] = 0;
  OK(kernym_session_run(session, &call));
  EXPECT(output.bytes == 16 && output.shape[1] == 2 && ((int64_t *)output.data)[0] == 2);
  free(output.data);

  output.data = NULL, x[2] = x[3] = 0;
  OK(kernym_session_run(session, &call));
  EXPECT(output.shape[1] == 0 && output.data == NULL);
  kernym_session_free(session);
  kernym_model_free(model);
}
