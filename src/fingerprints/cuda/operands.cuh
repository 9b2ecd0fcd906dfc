// Where a scan keeps its queries and targets, and how they meet. fingerprints/plan/plan.h has the
// terms.
#pragma once

#include "common/cuda/launch.cuh"
#include "fingerprints/cuda/loads.cuh"

namespace foldnorm::cuda {

using plan::kGroupQueries;
using plan::kWarp;

// Rules out a pair in two instructions: common * gain - target_part >= least, all times 2^-60. The
// count is read as a denormal float, which needs no conversion.
struct Filter {
  static constexpr float kUnit = 0x1p-60F;

  float gain;
  float least;

  template <class Metric>
  static __device__ __forceinline__ Filter reaching(const Metric& metric, float score,
                                                    int of_query) {
    const float share = metric.least_share(score);
    if (share == 0) return {0, -INFINITY};
    return {0x1p89F / share, metric.query_part(of_query) * kUnit};
  }
};

// A block's queries in shared memory.
class QueryBlock {
 public:
  __device__ __forceinline__ QueryBlock(const FingerprintPairs& pairs, const plan::Scan& scan)
      : first(blockIdx.x * scan.groups * kGroupQueries),
        count(min(scan.groups * kGroupQueries, static_cast<int>(pairs.queries.count) - first)),
        steps_(2 * scan.chunks),
        room_(scan.groups * kGroupQueries) {}

  // For each step of 256 bits and each lane, the four registers of an MMA's first operand.
  [[nodiscard]] __device__ __forceinline__ uint4* operands(int query) const {
    return reinterpret_cast<uint4*>(shared_memory()) + query / kGroupQueries * steps_ * kWarp;
  }
  [[nodiscard]] __device__ __forceinline__ Rank* bounds() const {
    return reinterpret_cast<Rank*>(operands(room_));
  }
  [[nodiscard]] __device__ __forceinline__ Filter* filters() const {
    return reinterpret_cast<Filter*>(bounds() + room_);
  }
  [[nodiscard]] __device__ __forceinline__ int* bits() const {
    return reinterpret_cast<int*>(filters() + room_);
  }
  [[nodiscard]] __device__ __forceinline__ int* end() const { return bits() + room_; }

  template <class Sink>
  __device__ __forceinline__ void load(const FingerprintPairs& pairs, const Sink& sink) const {
    const int lane = threadIdx.x % kWarp;
    for (int group = threadIdx.x / kWarp * kGroupQueries; group < count; group += blockDim.x / 2) {
      const auto row = [&](int in_group) { return first + min(group + in_group, count - 1); };
      int counts[2] = {};
      with_load(pairs.queries, pairs.bytes, row(lane % kGroupQueries), [&](auto load) {
#pragma unroll 2
        for (int step = 0; step < steps_; step += 2) {
          const uint4 low = load(row(lane / 4), step / 2);
          const uint4 high = load(row(lane / 4 + 8), step / 2);
          operands(group)[step * kWarp + lane] = {low.x, high.x, low.y, high.y};
          operands(group)[(step + 1) * kWarp + lane] = {low.z, high.z, low.w, high.w};
          counts[0] += bits_in(low);
          counts[1] += bits_in(high);
        }
      });
      unrolled<2>([&](int half) { counts[half] = sum_of_quarters(counts[half]); });
      if (lane % 4 >= 2) continue;
      const int query = group + lane / 4 + lane % 2 * 8;
      const int own = lane % 2 == 0 ? counts[0] : counts[1];
      bits()[query] = own;
      if constexpr (Sink::kFilters) {
        const Rank bound = query < count ? sink.bound(first + query) : 0;
        bounds()[query] = bound;
        filters()[query] = query < count ? Filter::reaching(sink.metric, score_in(bound), own)
                                         : Filter{0, INFINITY};
      }
    }
    __syncthreads();
  }

  const int first;
  const int count;

 private:
  const unsigned steps_;
  const unsigned room_;
};

// A warp's targets. Lanes 4r to 4r + 3 hold row r of every eight, as an MMA's second operand.
template <int kHeld>
class TargetTile {
 public:
  static constexpr int kTargets = plan::tile_targets(kHeld);
  static constexpr int kEights = kTargets / 8;

  __device__ __forceinline__ TargetTile(const FingerprintPairs& pairs, const plan::Scan& scan,
                                        unsigned first)
      : chunks_(scan.chunks) {
    const unsigned lane = threadIdx.x % kWarp;
    exists = lane < kTargets && first + lane < scan.sample_size;
    position = min(first + lane % kTargets, scan.sample_size - 1U);
    target = position * scan.sample_stride + __umulhi(scrambled(position), scan.sample_stride);
    int rows[kEights];
    unrolled<kEights>([&](int j) { rows[j] = __shfl_sync(kWholeWarp, target, 8 * j + lane / 4); });
    with_load(pairs.targets, pairs.bytes, target, [&](auto load) {
      unrolled<kEights * kHeld>(
          [&](int i) { words_[i / kHeld][i % kHeld] = load(rows[i / kHeld], i % kHeld); });
    });
    bits = in_own_lane([&](int j, int chunk) { return bits_in(words_[j][chunk]); });
  }

  // Element i of common[j] is of query lane / 4 + i / 2 * 8 and target 8j + lane % 4 * 2 + i % 2.
  __device__ __forceinline__ void meet_group(const uint4* operands,
                                             int (&common)[kEights][4]) const {
    for_each_chunk([&](int chunk) {
      const uint4 first = operands[2 * chunk * kWarp];
      const uint4 second = operands[(2 * chunk + 1) * kWarp];
      unrolled<kEights>(
          [&](int j) { count(common[j], first, words_[j][chunk].x, words_[j][chunk].y); });
      unrolled<kEights>(
          [&](int j) { count(common[j], second, words_[j][chunk].z, words_[j][chunk].w); });
    });
  }

  // The common bits of one query and this lane's target.
  __device__ __forceinline__ int meet_query(const uint4* operands, int in_group) const {
    const unsigned* query =
        reinterpret_cast<const unsigned*>(operands + in_group % 8 * 4 + threadIdx.x % 4) +
        in_group / 8;
    return in_own_lane([&](int j, int chunk) {
      const unsigned* own = query + chunk * 8 * kWarp;
      const uint4 words = words_[j][chunk];
      return bits_in({words.x & own[0], words.y & own[2], words.z & own[4 * kWarp],
                      words.w & own[4 * kWarp + 2]});
    });
  }

  // Of this lane's target.
  bool exists;
  int position;
  int target;
  int bits;

 private:
  // So that no regular order of the targets makes a sample unlike the whole.
  static __device__ __forceinline__ unsigned scrambled(unsigned x) {
    x = (x + 1) * 0x9e3779b1U;
    x = (x ^ x >> 15) * 0x85ebca77U;
    return (x ^ x >> 13) * 0xc2b2ae3dU;
  }

  static __device__ __forceinline__ void count([[maybe_unused]] int (&sums)[4],
                                               [[maybe_unused]] uint4 queries,
                                               [[maybe_unused]] unsigned low,
                                               [[maybe_unused]] unsigned high) {
#if __CUDA_ARCH__ >= 800 && __CUDA_ARCH__ < 1000  // later cards emulate it, so no plan asks
    asm("mma.sync.aligned.m16n8k256.row.col.s32.b1.b1.s32.and.popc "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
        : "r"(queries.x), "r"(queries.y), "r"(queries.z), "r"(queries.w), "r"(low), "r"(high));
#endif
  }

  template <class Body>
  __device__ __forceinline__ void for_each_chunk(Body body) const {
#pragma unroll
    for (int chunk = 0; chunk < kHeld; ++chunk) {
      if (kHeld > 4 && chunk > kHeld / 2 && chunk % 2 == 0 && chunk >= chunks_) break;
      body(chunk);
    }
  }

  // Sums part(eight, chunk) over each target's lanes and chunks.
  template <class Part>
  __device__ __forceinline__ int in_own_lane(Part part) const {
    int sums[kEights] = {};
    for_each_chunk(
        [&](int chunk) { unrolled<kEights>([&](int j) { sums[j] += part(j, chunk); }); });
    const int lane = threadIdx.x % kWarp;
    int offered = 0;
    unrolled<kEights>([&](int j) {
      const int sum = sum_of_quarters(sums[j]);
      if (lane % 4 == j) offered = sum;
    });
    return __shfl_sync(kWholeWarp, offered, lane % 8 * 4 + lane / 8);
  }

  int chunks_;
  uint4 words_[kEights][kHeld];
};

}  // namespace foldnorm::cuda
