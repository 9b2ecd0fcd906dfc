#include "loss/cpu/diagnosis.h"

#include <iomanip>
#include <sstream>
#include <stdexcept>

#include "common/cpu/runs.h"
#include "loss/formulas.h"

namespace foldnorm::cpu {
namespace {

using FOLDNORM_ISA::index_in;
using FOLDNORM_ISA::load;

template <class... Parts>
[[noreturn]] void refuse(const Parts&... parts) {
  std::ostringstream text;
  ((text << "foldnorm: ") << ... << parts);
  throw std::invalid_argument(text.str());
}

std::int64_t integer_at(const LossTarget& target, std::int64_t index) {
  std::int64_t value = 0;
  with_integer(target.type, [&](auto type) {
    // NOLINTNEXTLINE(bugprone-signed-char-misuse): an int8 is a number
    value = static_cast<const decltype(type)*>(target.data)[index];
  });
  return value;
}

// A long double holds every int64.
long double label_at(const LossTarget& target, std::int64_t index) {
  if (is_floating(target.type)) return static_cast<const float*>(target.data)[index];
  return integer_at(target, index);
}

bool is_ignored(const LossTarget& target, long double label) {
  return target.ignores && label == target.ignored;
}

void check_probability(const char* name, float value, std::int64_t sample, const char* advice) {
  if (std::abs(value - 0.5F) > kMostFromHalf)
    refuse(name, " has the value ", value, " in sample ", sample, ", but must be from 0 to 1. ",
           advice);
}

void check_element(const OverlapLoss& problem, float ignored, std::int64_t sample, int c,
                   std::int64_t position) {
  const LossTarget& target = problem.target;
  const std::int64_t index = index_in(target, sample, target.is_labels ? 0 : c, position);
  if (target.is_labels) {
    if (is_ignored(target, label_at(target, index))) return;
  } else {
    const float t = is_floating(target.type)
                        ? load<float>(target.data, static_cast<DType>(target.type), index)
                        : static_cast<float>(integer_at(target, index));
    if (t == ignored) return;
    check_probability("target", t, sample,
                      "Divide a mask by its largest value, or pass that as ignore_index");
  }
  if (problem.activation != Activation::none) return;
  const ConstVolume& input = problem.input;
  check_probability("input",
                    load<float>(input.data, input.dtype, index_in(input, sample, c, position)),
                    sample, "Logits need an activation, 'sigmoid' or 'softmax'");
}

}  // namespace

void check_labels(const OverlapLoss& problem) {
  const LossTarget& target = problem.target;
  for (std::int64_t sample = 0; sample < problem.samples; ++sample) {
    for (std::int64_t position = 0; position < problem.positions; ++position) {
      const long double label = label_at(target, index_in(target, sample, 0, position));
      const bool is_whole = std::trunc(label) == label;
      if ((is_whole && label >= 0 && label < problem.classes) || is_ignored(target, label))
        continue;
      refuse("target has the label ", std::setprecision(is_whole ? 20 : 8), label, " in sample ",
             sample, ", but a label must be ", is_whole ? "" : "a whole number ", "from 0 to ",
             problem.classes - 1, ", or ignore_index");
    }
  }
}

void check_values(const OverlapLoss& problem) {
  const int first_class = problem.include_background ? 0 : 1;
  const float ignored = LabelCodes(problem).ignored_value;
  const float* class_weight = problem.cross_entropy.class_weight;
  for (int c = problem.cross_entropy.is_added ? 0 : first_class; c < problem.classes; ++c) {
    if (class_weight != nullptr && class_weight[c] < 0)
      refuse("class_weight is ", class_weight[c], " for class ", c, ", but must not be negative");
    if (problem.weight != nullptr && c >= first_class && problem.weight[c - first_class] < 0)
      refuse("weight is ", problem.weight[c - first_class], " for class ", c,
             ", but must not be negative");
    for (std::int64_t sample = 0; sample < problem.samples; ++sample) {
      for (std::int64_t position = 0; position < problem.positions; ++position)
        check_element(problem, ignored, sample, c, position);
    }
  }
}

}  // namespace foldnorm::cpu
