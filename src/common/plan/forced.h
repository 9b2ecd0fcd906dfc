// Choices that a test or a tuning sweep takes away from a plan, as in "packs=2 threads=128".
//
// Each family lists its own in its plan/forced.h. Only plans include those, so that a new choice
// rebuilds no kernel.
#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "common/plan/card.h"

namespace foldnorm::plan {

class Forced {
 public:
  using Choice = std::optional<int>;

  // Throws std::invalid_argument for a value that is out of range.
  Forced(std::string_view text = {});

  // Throws std::invalid_argument for a word that no choice has taken.
  void refuse_unknown_words() const;

  [[nodiscard]] bool leaves_all_free() const { return taken_ == 0; }
  [[nodiscard]] Card restrict(Card card) const;

 protected:
  Choice take(std::string_view name, int least, int most) {
    return words_.empty() ? std::nullopt : take_from_words(name, least, most);
  }

  Choice flag(std::string_view name) { return take(name, 0, 1); }

 private:
  Choice take_from_words(std::string_view name, int least, int most);

  std::vector<std::string_view> words_;  // that are not taken yet
  int taken_ = 0;                        // by the family's choices

  // These plan for a lesser card than the one that runs the plan, in every family.
  Choice hopper_ = flag("hopper");  // 0: as before sm_90, without clusters and overlapping launches
  Choice ampere_ = flag("ampere");  // 0: as before sm_80, without the 1-bit and bfloat16 MMAs too
  Choice sms_ = take("sms", 1, 1024);         // without clusters
  Choice shared_ = take("shared", 64, 1024);  // KiB of shared memory
};

}  // namespace foldnorm::plan
