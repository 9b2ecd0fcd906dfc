// LayerNorm, Tanimoto and Dice problems on any device, checked against the formulas in double.
#pragma once

#include <gtest/gtest.h>

#include <cmath>
#include <random>
#include <vector>

#include "foldnorm/overlap_loss.h"
#include "foldnorm/row_norm.h"
#include "foldnorm/tanimoto.h"

namespace foldnorm::testing {

inline std::vector<float> random_floats(std::int64_t count, unsigned seed) {
  std::mt19937 random(seed);
  std::normal_distribution<float> normal(0.5F, 1.0F);
  std::vector<float> values(count);
  for (float& value : values) value = normal(random);
  return values;
}

inline void expect_accurate(const std::vector<float>& found, const std::vector<double>& exact) {
  ASSERT_EQ(found.size(), exact.size());
  double error = 0;
  double size = 0;
  for (std::size_t i = 0; i < exact.size(); ++i) {
    error += std::pow(found[i] - exact[i], 2);
    size += std::pow(exact[i], 2);
  }
  EXPECT_LE(std::sqrt(error), 2e-6 * std::sqrt(size));
}

// A Buffer holds floats on the context's device. It is built from a vector, and has data() and
// read().
template <class Buffer, class Args>
void run_with_workspace(const Args& args, const Context& context) {
  const std::size_t bytes = workspace_bytes(args, context);
  Buffer workspace(std::vector<float>((bytes + 3) / 4, NAN));
  run(args, context, {reinterpret_cast<std::byte*>(workspace.data()), bytes});
  static_cast<void>(workspace.read());  // waits for the device before the memory goes
}

template <class Buffer>
void check_layer_norm(std::int64_t rows, std::int64_t width, const Context& context) {
  const auto x = random_floats(rows * width, 1);
  const auto dy = random_floats(rows * width, 2);
  const auto w = random_floats(width, 3);
  std::vector<double> y(x.size());
  std::vector<double> dx(x.size());
  std::vector<double> dw(width);
  for (std::int64_t first = 0; first < rows * width; first += width) {
    const auto mean_of = [&](auto term) {
      double sum = 0;
      for (std::int64_t i = 0; i < width; ++i) sum += term(first + i, w[i]);
      return sum / static_cast<double>(width);
    };
    const double mean = mean_of([&](auto at, double) { return x[at]; });
    const double rstd =
        1 / std::sqrt(mean_of([&](auto at, double) { return std::pow(x[at] - mean, 2); }) + 1e-5);
    const auto z = [&](auto at) { return (x[at] - mean) * rstd; };
    const double mean_g = mean_of([&](auto at, double gain) { return dy[at] * gain; });
    const double mean_gz = mean_of([&](auto at, double gain) { return dy[at] * gain * z(at); });
    for (std::int64_t i = 0, at = first; i < width; ++i, ++at) {
      y[at] = z(at) * w[i];
      dx[at] = (double{dy[at]} * w[i] - mean_g - z(at) * mean_gz) * rstd;
      dw[i] += dy[at] * z(at);
    }
  }

  const auto unwritten = [](std::size_t count) { return std::vector<float>(count, NAN); };
  Buffer input(x), grad_output(dy), weight(w);
  Buffer output(unwritten(x.size())), grad_input(unwritten(x.size())),
      grad_weight(unwritten(width));
  Buffer mean(unwritten(rows)), rstd(unwritten(rows));
  run_with_workspace<Buffer>(RowNormForward{.rows = rows,
                                            .width = width,
                                            .input = {input.data(), DType::float32, width},
                                            .weight = {weight.data()},
                                            .output = {output.data(), DType::float32, width},
                                            .mean = mean.data(),
                                            .rstd = rstd.data()},
                             context);
  run_with_workspace<Buffer>(
      RowNormBackward{.rows = rows,
                      .width = width,
                      .input = {input.data(), DType::float32, width},
                      .grad_output = {grad_output.data(), DType::float32, width},
                      .weight = {weight.data()},
                      .mean = mean.data(),
                      .rstd = rstd.data(),
                      .grad_input = {grad_input.data(), DType::float32, width},
                      .grad_weight = {grad_weight.data()}},
      context);
  expect_accurate(output.read(), y);
  expect_accurate(grad_input.read(), dx);
  expect_accurate(grad_weight.read(), dw);
}

template <class Buffer>
void check_tanimoto(std::int64_t rows, std::int64_t width, const Context& context) {
  const auto x = random_floats(rows * width, 4);
  const auto y = random_floats(width, 5);  // one query for all rows
  std::vector<double> exact(rows);
  for (std::int64_t row = 0; row < rows; ++row) {
    double dot = 0;
    double squares = 0;
    for (std::int64_t i = 0; i < width; ++i) {
      dot += double{x[row * width + i]} * y[i];
      squares += std::pow(x[row * width + i], 2) + std::pow(y[i], 2);
    }
    exact[row] = (dot + 1e-6) / (squares - dot + 1e-6);
  }
  Buffer first(x), second(y), similarity(std::vector<float>(rows, NAN));
  run_with_workspace<Buffer>(TanimotoForward{.rows = rows,
                                             .width = width,
                                             .x = {first.data(), DType::float32, width},
                                             .y = {second.data(), DType::float32, 0},
                                             .similarity = similarity.data()},
                             context);
  expect_accurate(similarity.read(), exact);

  // The same rows as columns, with the sums of each in turn.
  Buffer sums(std::vector<float>(3 * rows, NAN));
  run_with_workspace<Buffer>(
      ColumnTanimotoForward{.length = width,
                            .width = rows,
                            .x = {first.data(), DType::float32, {0, 1, width}},
                            .y = {second.data(), DType::float32, {0, 1, 0}},
                            .sums = sums.data()},
      context);
  const std::vector<float>& found = sums.read();
  std::vector<float> ratios(rows);
  for (std::int64_t row = 0; row < rows; ++row)
    ratios[row] = found[3 * row] / (found[3 * row + 1] + found[3 * row + 2] - found[3 * row]);
  expect_accurate(ratios, exact);
}

// One sample and soft masks, whose classes are adjacent while the logits' are not.
template <class Buffer>
void check_dice_loss(int classes, std::int64_t positions, const Context& context) {
  const auto x = random_floats(classes * positions, 6);
  auto t = random_floats(classes * positions, 7);
  for (float& each : t) each = std::abs(each) / 6;
  const auto p = [&](int c, std::int64_t i) {
    return 1 / (1 + std::exp(-double{x[c * positions + i]}));
  };
  std::vector<double> losses(classes);
  std::vector<double> dx(x.size());
  for (int c = 0; c < classes; ++c) {
    double above = 1e-6;
    double below = 1e-6;
    for (std::int64_t i = 0; i < positions; ++i) {
      above += 2 * p(c, i) * t[i * classes + c];
      below += p(c, i) + t[i * classes + c];
    }
    losses[c] = 1 - above / below;
    for (std::int64_t i = 0; i < positions; ++i)
      dx[c * positions + i] =
          (above / below - 2 * t[i * classes + c]) / below * p(c, i) * (1 - p(c, i));
  }

  Buffer logits(x), masks(t), ones(std::vector<float>(classes, 1));
  Buffer loss(std::vector<float>(classes, NAN)), sums(std::vector<float>(3 * classes, NAN));
  Buffer gradient(std::vector<float>(x.size(), NAN));
  const OverlapLoss problem = {
      .samples = 1,
      .classes = classes,
      .positions = positions,
      .input = {logits.data(), DType::float32, {0, positions, 1}},
      .target = {masks.data(), TargetType::float32, {0, 1, classes}, false},
      .activation = Activation::sigmoid,
      .overlap = Overlap::dice,
      .reduction = Reduction::none};
  run_with_workspace<Buffer>(OverlapLossForward{problem, loss.data(), sums.data()}, context);
  run_with_workspace<Buffer>(
      OverlapLossBackward{
          problem, sums.data(), ones.data(), {gradient.data(), DType::float32, {0, positions, 1}}},
      context);
  expect_accurate(loss.read(), losses);
  expect_accurate(gradient.read(), dx);
}

template <class Buffer>
void check_operators(const Context& context) {
  for (const auto& [rows, width] :
       {std::pair{5, 13}, {300, 96}, {700, 1027}, {16, 16384}, {2, 600'001}}) {
    SCOPED_TRACE(::testing::Message() << rows << " x " << width);
    check_layer_norm<Buffer>(rows, width, context);
    check_tanimoto<Buffer>(rows, width, context);
    check_dice_loss<Buffer>(std::min(rows, kMaxLossClasses), width, context);
  }
}

}  // namespace foldnorm::testing
