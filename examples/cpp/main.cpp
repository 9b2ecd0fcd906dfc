// LayerNorm and a fingerprint search on the CPU, without PyTorch. On a GPU, the pointers are the
// device's, and the context names the device and a stream.
#include <foldnorm/fingerprints.h>
#include <foldnorm/row_norm.h>

#include <cstdio>
#include <exception>
#include <vector>

int main() try {
  const foldnorm::Context context;
  std::vector<std::byte> scratch;
  const auto workspace = [&](std::size_t bytes) {
    scratch.resize(bytes);
    return foldnorm::Workspace(scratch);
  };

  const std::vector<float> input = {1, 2, 3, 4, 10, 10, 30, 30};
  std::vector<float> output(input.size());
  const foldnorm::RowNormForward norm = {.rows = 2,
                                         .width = 4,
                                         .input = {.data = input.data(), .stride = 4},
                                         .output = {.data = output.data(), .stride = 4}};
  foldnorm::run_with(norm, context, workspace);
  for (const float value : output) std::printf("%.3f ", value);

  const std::vector<std::uint8_t> query = {0b0111};
  const std::vector<std::uint8_t> targets = {0b1000, 0b1111, 0b0001};
  float score = 0;
  std::int64_t index = 0;
  const foldnorm::FingerprintPairs pairs = {
      .bytes = 1, .queries = {query.data(), 1, 1}, .targets = {targets.data(), 3, 1}};
  foldnorm::run_with(foldnorm::FingerprintTopK{pairs, 1, &score, &index}, context, workspace);
  std::printf("\nnearest: target %d, score %.2f\n", static_cast<int>(index), score);
} catch (const std::exception& error) {
  std::printf("%s\n", error.what());
  return 1;
}
