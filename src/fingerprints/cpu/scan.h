// Counts the common bits of a block of queries, which stays in L1, and a run of targets.
//
// A Sink has a metric; share(query in the block), a least_share() below which it wants no pair; and
// take(query in the block, target, counts), which may raise that.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

#ifdef __AVX512VPOPCNTDQ__
#include <immintrin.h>
#endif

#include "fingerprints/formulas.h"
#include "fingerprints/plan/cpu.h"

namespace foldnorm::cpu::FOLDNORM_ISA {

using Word = std::uint64_t;
inline constexpr int kWordBytes = sizeof(Word);

#ifdef __AVX512VPOPCNTDQ__
inline constexpr int kTaskQueries = plan::kCpuMostQueries;
#else
inline constexpr int kTaskQueries = 128;  // the bits of a vector that every processor has
#endif

struct ScanTask {
  const FingerprintPairs& pairs;
  std::int64_t first_query;
  int queries;
  std::int64_t first_target;
  std::int64_t end_target;

  [[nodiscard]] const unsigned char* query(int i) const {
    return row_of(pairs.queries, first_query + i);
  }

  // The hardware's prefetch stops at the end of each page.
  [[nodiscard]] const unsigned char* target(std::int64_t row) const {
    constexpr int kAhead = 4096;
    constexpr int kLine = 64;
    const unsigned char* own = row_of(pairs.targets, row);
    for (int i = 0; i < pairs.bytes; i += kLine) __builtin_prefetch(own + kAhead + i);
    return own;
  }
};

// With zeros past the end of the row.
inline Word word_at(const unsigned char* row, int bytes, int offset) {
  Word word = 0;
  if (offset + kWordBytes <= bytes) {
    std::memcpy(&word, row + offset, kWordBytes);
  } else if (bytes >= kWordBytes) {
    std::memcpy(&word, row + bytes - kWordBytes, kWordBytes);
    word >>= 8 * (offset + kWordBytes - bytes);
  } else {
    for (int i = bytes - 1; i >= 0; --i) word = word << 8 | row[i];
  }
  return word;
}

#ifdef __AVX512VPOPCNTDQ__
inline int common_bits(const unsigned char* a, const unsigned char* b, int bytes) {
  __m512i sums = {};
  int i = 0;
  for (; i + 64 <= bytes; i += 64)
    sums += _mm512_popcnt_epi64(_mm512_loadu_si512(a + i) & _mm512_loadu_si512(b + i));
  if (i < bytes) {
    const __mmask64 rest = (Word{1} << (bytes - i)) - 1;
    sums += _mm512_popcnt_epi64(_mm512_maskz_loadu_epi8(rest, a + i) &
                                _mm512_maskz_loadu_epi8(rest, b + i));
  }
  return static_cast<int>(_mm512_reduce_add_epi64(sums));
}
#else
inline int common_bits(const unsigned char* a, const unsigned char* b, int bytes) {
  int sum = 0;
  int i = 0;
#pragma GCC unroll 8
  for (; i < bytes / kWordBytes * kWordBytes; i += kWordBytes)
    sum += __builtin_popcountll(word_at(a + i, kWordBytes, 0) & word_at(b + i, kWordBytes, 0));
  return i < bytes ? sum + __builtin_popcountll(word_at(a, bytes, i) & word_at(b, bytes, i)) : sum;
}
#endif

using QueryBits = std::array<int, plan::kCpuMostQueries>;

// Pair by pair, but for the targets that met(row, its count of bits) has dealt with.
template <class Sink, class Met>
void scan_pair_by_pair(const ScanTask& task, const QueryBits& of_queries, Sink& sink, Met met) {
  const int bytes = task.pairs.bytes;
  std::array<float, kTaskQueries> parts;
  for (int i = 0; i < task.queries; ++i) parts[i] = sink.metric.query_part(of_queries[i]);
  for (std::int64_t row = task.first_target; row < task.end_target; ++row) {
    const unsigned char* target = task.target(row);
    const int of_target = common_bits(target, target, bytes);
    if (met(row, of_target)) continue;
    const float part = sink.metric.target_part(of_target);
    for (int i = 0; i < task.queries; ++i) {
      const float least = sink.share(i) * (parts[i] + part);
      if (static_cast<float>(std::min(of_queries[i], of_target)) < least) continue;
      const int common = common_bits(task.query(i), target, bytes);
      if (static_cast<float>(common) >= least)
        sink.take(i, row, sink.metric.counts(common, of_queries[i], of_target));
    }
  }
}

#ifdef __AVX512VPOPCNTDQ__
// Sixteen queries side by side, so that no sum crosses lanes. They are in the order of their counts
// of bits, so that a target's own count can rule out all sixteen.
class QueryLanes {
 public:
  static constexpr int kLanes = plan::kCpuQueryLanes;

  QueryLanes(const ScanTask& task, const QueryBits& of_queries)
      : task_(task), words_(ceil_div(task.pairs.bytes, 4)) {
    const int padded = ceil_div(task.queries, kLanes) * kLanes;
    for (int i = 0; i < task.queries; ++i) order_[i] = i;
    std::sort(order_.begin(), order_.begin() + task.queries,
              [&](int a, int b) { return of_queries[a] < of_queries[b]; });
    for (int lane = 0; lane < padded; ++lane) {
      const int query = order_[lane] = order_[std::min(lane, task.queries - 1)];
      bits_[lane] = static_cast<float>(of_queries[query]);
      for (int i = 0; i < words_; ++i) {
        transposed_[(lane / kLanes * words_ + i) * kLanes + lane % kLanes] =
            static_cast<std::uint32_t>(
                word_at(task.query(query), task.pairs.bytes, i / 2 * kWordBytes) >> i % 2 * 32);
      }
    }
  }

  template <class Sink>
  void scan(Sink& sink) {
    for (int lane = 0; lane < task_.queries; ++lane) {
      shares_[lane] = sink.share(order_[lane]);
      parts_[lane] = sink.metric.query_part(static_cast<int>(bits_[lane]));
    }
    for (std::int64_t row = task_.first_target; row < task_.end_target; ++row) {
      const int of_target = take_target(task_.target(row));
      const __m512 as_floats = _mm512_set1_ps(static_cast<float>(of_target));
      const __m512 part = _mm512_set1_ps(sink.metric.target_part(of_target));
      for (int first = 0; first < task_.queries; first += kLanes) {
        const __m512 of_queries = _mm512_loadu_ps(&bits_[first]);
        const __m512 least =
            _mm512_loadu_ps(&shares_[first]) * (_mm512_loadu_ps(&parts_[first]) + part);
        unsigned open = (1U << std::min(task_.queries - first, kLanes)) - 1;
        open &= _mm512_cmp_ps_mask(_mm512_min_ps(of_queries, as_floats), least, _CMP_GE_OQ);
        if (open == 0) continue;
        const __m512 common = _mm512_cvtepi32_ps(common_with(first));
        for (open &= _mm512_cmp_ps_mask(common, least, _CMP_GE_OQ); open != 0; open &= open - 1) {
          const int in_vector = __builtin_ctz(open);
          const int lane = first + in_vector;
          sink.take(order_[lane], row,
                    sink.metric.counts(static_cast<int>(common[in_vector]),
                                       static_cast<int>(bits_[lane]), of_target));
          shares_[lane] = sink.share(order_[lane]);
        }
      }
    }
  }

 private:
  // Keeps only its words that have a bit set: 60% of them in a Morgan fingerprint.
  int take_target(const unsigned char* target) {
    const int bytes = task_.pairs.bytes;
    __m512i places = _mm512_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
    kept_ = 0;
    for (int i = 0; i < bytes; i += 64) {
      const __mmask64 inside = bytes - i >= 64 ? ~Word{0} : (Word{1} << (bytes - i)) - 1;
      const __m512i words = _mm512_maskz_loadu_epi8(inside, target + i);
      const __mmask16 set = _mm512_test_epi32_mask(words, words);
      _mm512_storeu_si512(&kept_words_[kept_], _mm512_maskz_compress_epi32(set, words));
      _mm512_storeu_si512(&kept_places_[kept_],
                          _mm512_slli_epi32(_mm512_maskz_compress_epi32(set, places), 4));
      places = _mm512_add_epi32(places, _mm512_set1_epi32(kLanes));
      kept_ += __builtin_popcount(set);
    }
    // To a multiple of four, with words that count nothing.
    _mm_storeu_si128(reinterpret_cast<__m128i*>(&kept_words_[kept_]), __m128i{});
    _mm_storeu_si128(reinterpret_cast<__m128i*>(&kept_places_[kept_]), __m128i{});
    return common_bits(target, target, bytes);
  }

  [[nodiscard]] __m512i common_with(int first_lane) const {
    const std::uint32_t* queries = &transposed_[std::int64_t{first_lane} * words_];
    __m512i sums = {};
    for (int first = 0; first < kept_; first += 4) {
      for (int i = first; i < first + 4; ++i) {
        const __m512i both =
            _mm512_load_si512(queries + kept_places_[i]) & _mm512_set1_epi32(kept_words_[i]);
        sums = _mm512_add_epi32(sums, _mm512_popcnt_epi32(both));
      }
    }
    return sums;
  }

  static constexpr int kMostKept = kMaxFingerprintBytes / 4 + kLanes;

  const ScanTask& task_;
  int words_;
  int kept_ = 0;
  std::array<int, plan::kCpuMostQueries> order_ = {};
  std::array<float, plan::kCpuMostQueries> bits_ = {};
  std::array<float, plan::kCpuMostQueries> parts_ = {};
  std::array<float, plan::kCpuMostQueries> shares_ = {};
  std::array<int, kMostKept> kept_words_;
  std::array<std::uint32_t, kMostKept> kept_places_;
  alignas(64) std::array<std::uint32_t, plan::kCpuQueryBytes / 4> transposed_;
};
#else
// For each bit, which of the queries have it. A sparse target adds up only its own bits' columns,
// where popcount would go through every word of every query.
class BitColumns {
 public:
  static constexpr int kQueries = kTaskQueries;
  static constexpr int kMostBytes = plan::kCpuQueryBytes / kQueries;

  // The most bits that a target can have for this to be quicker.
  static int most_bits(const ScanTask& task) {
    // Times with AVX2, in words of popcount.
    constexpr int kPair = 5;
    constexpr int kTarget = 600;
    constexpr int kColumn = 6;
    constexpr int kLeastTargets = 8;  // to pay for making the columns
    if (task.pairs.bytes > kMostBytes || task.end_target - task.first_target < kLeastTargets)
      return 0;
    const int by_popcount = task.queries * (kPair + ceil_div(task.pairs.bytes, kWordBytes));
    return std::clamp((by_popcount - kTarget) / kColumn, 0, 255);  // counts are bytes
  }

  template <class Sink>
  BitColumns(const ScanTask& task, const QueryBits& of_queries, const Sink& sink)
      : task_(task), of_queries_(of_queries) {
    std::fill_n(columns_.begin(), 8 * task.pairs.bytes, Column{});
    shares_.fill(1);
    parts_.fill(INFINITY);  // a query that is not there never passes
    for (int i = 0; i < task.queries; ++i) {
      for_each_bit(task.query(i), task.pairs.bytes,
                   [&](int bit) { columns_[bit][i % kLanes] |= 1 << i / kLanes; });
      shares_[i] = sink.share(i);
      parts_[i] = sink.metric.query_part(of_queries[i]);
    }
  }

  // Inlined, it slows the loop over dense targets.
  template <class Sink>
  [[gnu::noinline]] void meet(std::int64_t row, int of_target, Sink& sink) {
    std::array<Column, 8> sums = {};
    for_each_bit(row_of(task_.pairs.targets, row), task_.pairs.bytes, [&](int bit) {
      for (int plane = 0; plane < 8; ++plane) {
        const auto mask = static_cast<std::uint8_t>(1 << plane);
        sums[plane] -= (columns_[bit] & mask) == mask;  // true is -1
      }
    });
    const auto common = std::bit_cast<std::array<std::uint8_t, kQueries> >(sums);
    const float part = sink.metric.target_part(of_target);
    std::array<unsigned char, kQueries> passes;
    for (int i = 0; i < kQueries; ++i)
      passes[i] = static_cast<float>(common[i]) >= shares_[i] * (parts_[i] + part);
    for_each_bit(passes.data(), kQueries, [&](int bit) {
      const int i = bit / 8;
      sink.take(i, row, sink.metric.counts(common[i], of_queries_[i], of_target));
      shares_[i] = sink.share(i);
    });
  }

 private:
  static constexpr int kLanes = kQueries / 8;
  // Query i is bit i / kLanes of byte i % kLanes.
  using Column [[gnu::vector_size(kLanes)]] = std::uint8_t;

  template <class Body>
  static void for_each_bit(const unsigned char* row, int bytes, Body body) {
    for (int i = 0; i < bytes; i += kWordBytes) {
      for (Word word = word_at(row, bytes, i); word != 0; word &= word - 1)
        body(8 * i + std::countr_zero(word));
    }
  }

  const ScanTask& task_;
  const QueryBits& of_queries_;
  std::array<float, kQueries> shares_;
  std::array<float, kQueries> parts_;
  std::array<Column, 8 * kMostBytes> columns_;
};
#endif

template <class Sink>
void scan(const ScanTask& task, Sink& sink) {
  QueryBits of_queries;
  for (int i = 0; i < task.queries; ++i)
    of_queries[i] = common_bits(task.query(i), task.query(i), task.pairs.bytes);
#ifdef __AVX512VPOPCNTDQ__
  constexpr int kFewestForLanes = 4;  // sixteen lanes take about as long as that many single pairs
  if (task.queries >= kFewestForLanes) return QueryLanes(task, of_queries).scan(sink);
#else
  if (const int most_bits = BitColumns::most_bits(task); most_bits > 0) {
    BitColumns columns(task, of_queries, sink);
    return scan_pair_by_pair(task, of_queries, sink, [&](std::int64_t row, int bits) {
      if (bits <= most_bits) columns.meet(row, bits, sink);
      return bits <= most_bits;
    });
  }
#endif
  scan_pair_by_pair(task, of_queries, sink, [](std::int64_t, int) { return false; });
}

}  // namespace foldnorm::cpu::FOLDNORM_ISA
