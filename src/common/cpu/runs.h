// Moves runs of elements of any dtype and stride to and from floats, for kernels that then work in
// L1.
#pragma once

#include "common/cpu/rows.h"
#include "common/cpu/wide.h"

namespace foldnorm::cpu::FOLDNORM_ISA {

template <class AnyVolume>
FOLDNORM_INLINE std::int64_t index_in(const AnyVolume& volume, std::int64_t i, std::int64_t j,
                                      std::int64_t k) {
  const Strides& strides = volume.strides;
  return i * strides[0] + j * strides[1] + k * strides[2];
}

// Elements first, first + stride, and so on.
struct Run {
  std::int64_t first;
  std::int64_t stride;
  std::int64_t count;
};

inline void read_run(const void* from, DType dtype, Run run, float* to) {
  with_dtype(dtype, [&](auto tag) FOLDNORM_LAMBDA {
    constexpr DType D = decltype(tag)::value;
    if (run.stride == 1) {
      for_each_column({0, run.count}, [&]<class V>(V, std::int64_t i) FOLDNORM_LAMBDA {
        store(to, DType::float32, i, load<V>(from, D, run.first + i));
      });
    } else {
      for (std::int64_t i = 0; i < run.count; ++i)
        to[i] = load<float>(from, D, run.first + i * run.stride);
    }
  });
}

inline void write_run(void* to, DType dtype, Run run, const float* from) {
  with_dtype(dtype, [&](auto tag) FOLDNORM_LAMBDA {
    constexpr DType D = decltype(tag)::value;
    if (run.stride == 1) {
      for_each_column({0, run.count}, [&]<class V>(V, std::int64_t i) FOLDNORM_LAMBDA {
        store(to, D, run.first + i, floats_at<V>(from, i));
      });
    } else {
      for (std::int64_t i = 0; i < run.count; ++i)
        store(to, D, run.first + i * run.stride, from[i]);
    }
  });
}

template <int N>
FOLDNORM_INLINE Sums<N> total_of(const Sums<N>* partials, std::int64_t count) {
  WideSums<N> total = {};
  for (std::int64_t i = 0; i < count; ++i) total.add(partials[i]);
  return total.rounded();
}

}  // namespace foldnorm::cpu::FOLDNORM_ISA
