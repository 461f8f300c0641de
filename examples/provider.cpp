// Runs examples/tiny_encoder.onnx in ONNX Runtime's C++ interface, with kernym as its provider.
//
//   c++ -std=c++17 provider.cpp -I ONNXRUNTIME/include -L ONNXRUNTIME/lib -lonnxruntime -o provider
//   ./provider PROVIDER_LIBRARY examples/tiny_encoder.onnx

#include <onnxruntime_cxx_api.h>

#include <iostream>
#include <vector>

static void use_kernym(Ort::Env &env, Ort::SessionOptions &options, const char *library) {
  env.RegisterExecutionProviderLibrary("kernym", library);
  for (Ort::ConstEpDevice device : env.GetEpDevices()) {
    if (std::string(device.EpName()) == "KernymExecutionProvider" &&
        device.Device().Type() == OrtHardwareDeviceType_CPU) {
      std::unordered_map<std::string, std::string> own = {{"dim", "tokens=1..64"}};
      options.AppendExecutionProvider_V2(env, {device}, own);
    }
  }
}

int main(int argc, char **argv) try {
  if (argc != 3) throw std::runtime_error("usage: provider PROVIDER_LIBRARY MODEL");
  Ort::Env env;
  Ort::SessionOptions options;
  use_kernym(env, options, argv[1]);
  Ort::Session session(env, argv[2], options);

  std::vector<int64_t> ids = {1, 2, 3, 4}, mask = {1, 1, 1, 1}, shape = {1, 4};
  auto host = Ort::MemoryInfo::CreateCpu(OrtDeviceAllocator, OrtMemTypeDefault);
  Ort::Value inputs[] = {Ort::Value::CreateTensor(host, ids.data(), 4, shape.data(), 2),
                         Ort::Value::CreateTensor(host, mask.data(), 4, shape.data(), 2)};
  const char *input_names[] = {"ids", "mask"}, *output_names[] = {"hidden"};
  auto outputs = session.Run(Ort::RunOptions(), input_names, inputs, 2, output_names, 1);
  for (int i = 0; i < 4; i++) std::cout << outputs[0].GetTensorData<float>()[i] << "\n";
} catch (const std::exception &error) {
  std::cerr << error.what() << "\n";
  return 2;
}
