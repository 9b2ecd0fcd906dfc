#pragma once

#include <algorithm>
#include <cstdint>

namespace foldnorm::plan {

// Of `number`, up to `most`, for which holds(divisor); or else 0.
template <class Holds>
int largest_divisor(int number, std::int64_t most, Holds holds) {
  for (int divisor = static_cast<int>(std::min<std::int64_t>(number, most)); divisor > 0;
       --divisor) {
    if (number % divisor == 0 && holds(divisor)) return divisor;
  }
  return 0;
}

inline int largest_divisor(int number, std::int64_t most) {
  return largest_divisor(number, most, [](int) { return true; });
}

}  // namespace foldnorm::plan
