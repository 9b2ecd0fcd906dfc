// Chooses the channels of a block of an image norm.
#pragma once

#include <algorithm>
#include <bit>

#include "common/plan/largest_divisor.h"
#include "image_norm/plan/forced.h"
#include "image_norm/plan/pass.h"

namespace foldnorm::plan {

inline constexpr int kSectorBytes = 32;
// Of a layer that is split. Wider rows would leave each thread too few of them.
inline constexpr int kMostSplitChannels = 128;

// Whether most of a second read would come from L2.
inline bool stays_in_cache(const ImageTraffic& traffic, const Card& card) {
  return 4 * traffic.elements() * size_of(traffic.problem.input.dtype) <=
         3 * std::int64_t{card.cache_bytes};
}

// In registers, a thread would hold too few of their elements, and take up to twice as long.
inline bool has_many_short_planes(const ImageTraffic& traffic, const Card& card) {
  return traffic.is_planar() && traffic.problem.positions < 64 &&
         traffic.elements() > std::int64_t{8192} * card.sms;
}

// What both kinds of piece choose alike.
class Layers {
 protected:
  Layers(const ImageTraffic& traffic, const Card& card, const ImageForced& forced)
      : traffic(traffic), problem(traffic.problem), card(card), forced(forced) {
    require(problem.channels % forced.channels.value_or(1) == 0, "a layer divides the channels");
  }

  [[nodiscard]] int grain_of(int channels) const {
    return forced.scalar == 1 ? 0 : traffic.grain(channels);
  }

  [[nodiscard]] int most_channels(int channels) const {
    return kMaxImageThreads * kGrains[grain_of(channels)].channels;
  }

  // As many groups as make up `filling` channels, or else as few as read well.
  [[nodiscard]] int whole_layer(std::int64_t filling, int unit) const {
    if (forced.channels) return *forced.channels;
    const int group = traffic.group_channels();
    const int most = most_channels(problem.channels);
    const auto suits = [&](int groups) { return reads_well(groups * group, unit); };
    if (const int groups = largest_divisor(
            problem.groups, std::min<std::int64_t>(filling, most / 4) / group, suits))
      return groups * group;
    for (int groups = 1; groups <= std::min(problem.groups, most / group); ++groups) {
      if (problem.groups % groups == 0 && suits(groups)) return groups * group;
    }
    return std::max(largest_divisor(problem.groups, most / group), 1) * group;
  }

  [[nodiscard]] int split_layer(std::int64_t filling) const {
    if (forced.channels) return *forced.channels;
    const int group = traffic.group_channels();
    const std::int64_t most = std::clamp<std::int64_t>(
        filling, traffic.is_planar() ? 1 : 2 * kLineBytes / size_of(problem.input.dtype),
        kMostSplitChannels);
    const auto fits_groups = [&](int channels) {
      return channels % group == 0 || group % channels == 0;
    };
    const auto suits = [&](int channels) {
      return fits_groups(channels) && reads_well(channels, kSectorBytes);
    };
    // Rows of a power of two leave no lane idle, which gains up to a sixth if memory is no limit.
    const auto fills_warps = [&](int channels) {
      return channels >= kWarp && std::has_single_bit<unsigned>(channels) && suits(channels);
    };
    if (!traffic.is_planar() && stays_in_cache(traffic, card)) {
      if (const int channels = largest_divisor(problem.channels, most, fills_warps))
        return channels;
    }
    if (const int channels = largest_divisor(problem.channels, most, suits)) return channels;
    if (const int channels = largest_divisor(problem.channels, most, [&](int each) {
          return fits_groups(each) && reads_well(each, kPackBytes);
        })) {
      return channels;
    }
    if (const int channels = largest_divisor(problem.channels, kMaxImageThreads, suits))
      return channels;
    return largest_divisor(problem.channels, kMaxImageThreads, fits_groups);
  }

  // Tiles of planes start on sectors.
  [[nodiscard]] int tile_positions(std::int64_t least, int multiple_of_rows) const {
    const int multiple = traffic.is_planar() ? kSectorBytes / 2 : multiple_of_rows;
    return static_cast<int>(std::min(round_up(least, multiple), problem.positions));
  }

  [[nodiscard]] std::optional<ImagePass> if_it_fits(const ImageCut& cut) const {
    if (cut.channels / kGrains[cut.grain].channels * cut.walkers > kMaxImageThreads)
      return std::nullopt;
    const ImagePass pass = image_pass(traffic, cut);
    if (pass.shared_bytes > card.shared_bytes || pass.cluster > card.max_cluster)
      return std::nullopt;
    return pass;
  }

  const ImageTraffic& traffic;
  const ImageNorm& problem;
  const Card& card;
  const ImageForced& forced;

 private:
  // Channels-last rows should be two sectors or more, and a whole number of `unit` bytes.
  [[nodiscard]] bool reads_well(int channels, int unit) const {
    const int bytes = channels * size_of(problem.input.dtype);
    return traffic.is_planar() || channels == problem.channels ||
           (bytes % unit == 0 && bytes >= 2 * kSectorBytes);
  }
};

}  // namespace foldnorm::plan
