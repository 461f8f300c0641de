// Runs on the caller's GPU memory and stream, in order with the caller's own work, and compares
// with the CPU. The artifacts take x: f32[1..100, 16], and give y: f32[rows, 8].

#include <cuda_runtime.h>
#include <math.h>

#include "expect.h"

// It is slow, so a run that did not wait for it would read the earlier values.
__global__ void fill(float *x, int rows) {
  for (long long start = clock64(); clock64() - start < 20000000;) {}
  for (int i = 0; i < rows * 16; i++) x[i] = (i + rows) % 7;
}

static void run(kernym_session *session, float *x, float *y, int64_t rows, cudaStream_t stream) {
  bool on_gpu = stream != NULL;
  kernym_tensor input = {x, (size_t)rows * 64, KERNYM_F32, on_gpu, 2, {rows, 16}};
  kernym_tensor output = {y, (size_t)rows * 32, 0, on_gpu, 0, {}};
  kernym_call call = {&input, 1, &output, 1, NULL, stream, NULL, NULL};
  OK(kernym_session_run(session, &call));
}

int main(int argc, char **argv) {
  kernym_session *sessions[2];
  EXPECT(argc == 3);
  for (int i = 0; i < 2; i++) {
    kernym_model *model;
    OK(kernym_model_load(argv[1 + i], NULL, &model));
    OK(kernym_session_create(model, &sessions[i]));
    kernym_model_free(model);
  }
  float x[1600], expected[800], found[800], *gpu_x, *gpu_y;
  cudaStream_t own;
  EXPECT(!cudaStreamCreateWithFlags(&own, cudaStreamNonBlocking));
  EXPECT(!cudaMalloc(&gpu_x, sizeof x) && !cudaMalloc(&gpu_y, sizeof found));
  const int lengths[] = {70, 3, 100, 1};
  for (int rows : lengths) {
    cudaStream_t stream = rows % 2 ? cudaStreamLegacy : own;
    fill<<<1, 1, 0, stream>>>(gpu_x, rows);
    run(sessions[1], gpu_x, gpu_y, rows, stream);
    EXPECT(!cudaMemcpyAsync(found, gpu_y, rows * 32, cudaMemcpyDeviceToHost, stream));
    EXPECT(!cudaStreamSynchronize(stream));
    for (int i = 0; i < rows * 16; i++) x[i] = (i + rows) % 7;
    run(sessions[0], x, expected, rows, NULL);
    for (int i = 0; i < rows * 8; i++) EXPECT(fabsf(found[i] - expected[i]) < 1e-4f);
  }
  for (kernym_session *session : sessions) kernym_session_free(session);
  return 0;
}
