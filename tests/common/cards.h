// Cards to plan for, without having them.
#pragma once

#include <cstddef>

#include "common/plan/card.h"

namespace foldnorm::plan {

constexpr Card without_clusters(int sms, int shared_kib) {
  Card card = {.sms = sms,
               .shared_bytes = shared_kib << 10,
               .cache_bytes = 32 << 20,
               .runs_grid_at_once = true,
               .has_quick_bit_mma = shared_kib > 64};
  card.resident_clusters[1] = sms;
  return card;
}

constexpr Card with_clusters(int groups, int in_group, int shared_kib, int max_cluster) {
  Card card = without_clusters(groups * in_group, shared_kib);
  card.max_cluster = max_cluster;
  card.overlaps_launches = true;
  for (int size = 2; size <= max_cluster; ++size)
    card.resident_clusters[size] = groups * (in_group / size);
  return card;
}

// Like an H100, an RTX 5090, an A100, an RTX 4090, a T4, a small slice of an H100, and the
// smallest green context.
inline constexpr std::array kCards = {with_clusters(8, 16, 227, 16),
                                      with_clusters(11, 16, 99, 8),
                                      without_clusters(108, 163),
                                      without_clusters(128, 99),
                                      without_clusters(40, 64),
                                      with_clusters(1, 16, 227, 16),
                                      part_of(with_clusters(8, 16, 227, 16), 2)};

alignas(kPackBytes) inline std::array<std::byte, 64> memory;  // plans look only at addresses

}  // namespace foldnorm::plan
