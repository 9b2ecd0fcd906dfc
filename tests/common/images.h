// Images to plan for.
#pragma once

#include <gtest/gtest.h>

#include "common/cards.h"
#include "foldnorm/image_norm.h"

namespace foldnorm::plan {

// Calls body(a problem without groups) for many shapes, layouts, dtypes and alignments.
template <class Body>
void for_each_image(Body body) {
  for (const std::int64_t samples : {1, 2, 64, 70'000}) {
    for (const int channels : {1, 3, 32, 96, 320, 510, 800, 2048, 2053, 2560, 70'000}) {
      for (const std::int64_t positions : {1, 3, 49, 64, 196, 3136, 4099, 1 << 20}) {
        if (samples * channels * positions > std::int64_t{1} << 35) continue;
        for (int kind = 0; kind < 8; ++kind) {
          const DType dtype = (kind & 1) != 0 ? DType::float32 : DType::bfloat16;
          const Strides strides = (kind & 2) != 0 ? Strides{channels * positions, 1, channels}
                                                  : Strides{channels * positions, positions, 1};
          SCOPED_TRACE(testing::Message()
                       << samples << "x" << channels << "x" << positions << ", kind " << kind);
          body(ImageNorm{.samples = samples,
                         .channels = channels,
                         .positions = positions,
                         .input = {memory.data() + (kind & 4), dtype, strides}});
        }
      }
    }
  }
}

}  // namespace foldnorm::plan
