// Serves requests of different lengths on four threads, which share one model.
//
//   kernym compile examples/softmax.kn --dim rows=1 --dim columns=1..1000 -o softmax.kernym
//   cmake -S examples/cpp -B build -DCMAKE_PREFIX_PATH=PREFIX && cmake --build build
//   build/serve softmax.kernym

#include <kernym.h>

#include <future>
#include <iostream>
#include <memory>
#include <numeric>
#include <stdexcept>
#include <vector>

using Model = std::unique_ptr<kernym_model, decltype(&kernym_model_free)>;
using Session = std::unique_ptr<kernym_session, decltype(&kernym_session_free)>;

static void check(kernym_status status) {
  if (status != KERNYM_OK) throw std::runtime_error(kernym_last_error());
}

static Model load(const char *folder) {
  kernym_options options{};
  options.size = sizeof options;
  options.threads = 1;  // The server's own threads fill the cores.
  kernym_model *model;
  check(kernym_model_load(folder, &options, &model));
  return {model, kernym_model_free};
}

static Session start(const Model &model) {
  kernym_session *session;
  check(kernym_session_create(model.get(), &session));
  return {session, kernym_session_free};
}

static std::vector<float> softmax(const Session &session, std::vector<float> row) {
  auto columns = static_cast<int64_t>(row.size());
  kernym_tensor input{row.data(), row.size() * sizeof(float), KERNYM_F32, false, 2, {1, columns}};
  kernym_tensor output{};
  kernym_call call{};
  call.inputs = &input, call.input_count = 1;
  call.outputs = &output, call.output_count = 1;
  check(kernym_session_size_outputs(session.get(), &call));
  std::vector<float> result(output.bytes / sizeof(float));
  output.data = result.data();
  check(kernym_session_run(session.get(), &call));
  return result;
}

// Gives the sum of all its results.
static double work(const Model &model, size_t worker) {
  Session session = start(model);
  double total = 0;
  for (size_t request = 0; request < 100; request++) {
    std::vector<float> row(1 + 9 * request + worker);
    std::iota(row.begin(), row.end(), 0.0f);
    std::vector<float> result = softmax(session, row);
    total = std::accumulate(result.begin(), result.end(), total);
  }
  return total;
}

int main(int argc, char **argv) try {
  if (argc != 2) throw std::runtime_error("usage: serve ARTIFACT");
  Model model = load(argv[1]);
  std::vector<std::future<double>> workers;
  for (size_t worker = 0; worker < 4; worker++)
    workers.push_back(std::async(std::launch::async, work, std::cref(model), worker));
  for (auto &worker : workers) std::cout << "100 rows add up to " << worker.get() << "\n";
} catch (const std::exception &error) {
  std::cerr << error.what() << "\n";
  return 2;
}
