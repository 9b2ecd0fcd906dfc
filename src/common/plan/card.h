// What a plan may know about the GPU.
#pragma once

#include <array>
#include <cstdint>

namespace foldnorm::plan {

inline constexpr int kWarp = 32;
inline constexpr int kPackBytes = 16;   // the widest access that a thread can make
inline constexpr int kAllBanks = 128;   // bytes of shared memory, after which its banks repeat
inline constexpr int kMaxCluster = 16;  // the hardware's limit; a card may allow less
// Every card with clusters runs these. Larger ones must be asked for, and wait longer for a place.
inline constexpr int kPortableCluster = 8;

struct Card {
  int sms = 0;
  int resident_threads = 2048;     // on each of them
  int shared_bytes = 0;            // the most that one block can have, and about what an SM has
  int cache_bytes = 0;             // L2
  bool runs_grid_at_once = false;  // cooperative launch
  int max_cluster = 1;             // 1: no clusters
  bool overlaps_launches = false;  // programmatic dependent launch
  bool has_quick_bit_mma = false;  // a 1-bit MMA with AND that is not emulated
  bool has_bfloat16_mma = false;
  // By cluster size: how many run at once with one block on each SM. A cluster cannot
  // span two groups of SMs, so some sizes leave part of the card idle.
  std::array<int, kMaxCluster + 1> resident_clusters = {};
};

// What is left of a card to code for an architecture such as 86. PTX for an older card runs on a
// newer one, but without the newer one's instructions.
constexpr Card for_architecture(Card card, int architecture) {
  if (architecture < 90) {
    card.max_cluster = 1;
    card.overlaps_launches = false;
  }
  if (architecture < 80) card.has_quick_bit_mma = false;
  return card;
}

// Some SMs of a card. They may lie in any of its groups, so no cluster is sure to fit.
constexpr Card part_of(Card card, int sms) {
  card.sms = sms;
  card.resident_clusters = {0, sms};
  card.max_cluster = 1;
  return card;
}

}  // namespace foldnorm::plan
