#include "common/plan/forced.h"

#include <algorithm>
#include <charconv>
#include <stdexcept>
#include <string>

namespace foldnorm::plan {
namespace {

struct Choice {
  std::string_view name;
  std::optional<int> Forced::* field;
  int least;
  int most;
  bool is_of_card = false;
};

constexpr Choice kChoices[] = {
    {"staged", &Forced::staged, 0, 1},
    {"general", &Forced::general, 0, 1},
    {"packs", &Forced::packs, 1, 32},
    {"threads", &Forced::threads, 1, 1024},
    {"teams", &Forced::teams, 1, 1024},
    {"pieces", &Forced::pieces, 1, 1 << 20},
    {"split", &Forced::split, 0, 1},
    {"stages", &Forced::stages, 1, 4},
    {"waves", &Forced::waves, 1, 1 << 16},
    {"row_blocks", &Forced::row_blocks, 1, 65535},
    {"columns", &Forced::columns, 0, 1},
    {"lanes", &Forced::lanes, 1, 512},
    {"reversed", &Forced::reversed, 0, 1},
    {"preloads", &Forced::preloads, 0, 1},
    {"even", &Forced::even, 0, 1},
    {"relay", &Forced::relay, 0, 1},
    {"rows", &Forced::rows, 0, 1},
    {"singles", &Forced::singles, 0, 1},
    {"ahead", &Forced::ahead, 0, 16},
    {"shifted", &Forced::shifted, 0, 1},
    {"tiled", &Forced::tiled, 0, 1},
    {"rounds", &Forced::rounds, 1, 64},
    {"held", &Forced::held, 0, 1},
    {"held_map", &Forced::held_map, 0, 1},
    {"channels", &Forced::channels, 1, 2048},
    {"tile", &Forced::tile, 1, 256},
    {"small", &Forced::small, 0, 1},
    {"mma", &Forced::mma, 0, 1},
    {"growth", &Forced::growth, 2, 4096},
    {"crowded", &Forced::crowded, 0, 1},
    {"turns", &Forced::turns, 1, 1024},
    {"hopper", &Forced::hopper, 0, 1, true},
    {"ampere", &Forced::ampere, 0, 1, true},
    {"sms", &Forced::sms, 1, 1024, true},
    {"shared", &Forced::shared, 64, 1024, true},
};

void apply(std::string_view word, Forced& forced) {
  const std::size_t equals = word.find('=');
  const auto* choice = std::ranges::find(kChoices, word.substr(0, equals), &Choice::name);
  if (choice == std::end(kChoices) || equals == std::string_view::npos) {
    throw std::invalid_argument("forced plan: '" + std::string(word) + "' is no known name=value");
  }
  int value = 0;
  const char* end = word.data() + word.size();
  const auto parsed = std::from_chars(word.data() + equals + 1, end, value);
  if (parsed.ec != std::errc() || parsed.ptr != end || value < choice->least ||
      value > choice->most) {
    throw std::invalid_argument("forced plan: '" + std::string(word) + "' needs a value from " +
                                std::to_string(choice->least) + " to " +
                                std::to_string(choice->most));
  }
  forced.*(choice->field) = value;
  if (!choice->is_of_card) ++forced.count;
}

}  // namespace

Forced Forced::parse(std::string_view text) {
  Forced forced;
  while (!text.empty()) {
    const std::size_t length = std::min(text.find(' '), text.size());
    if (length > 0) apply(text.substr(0, length), forced);
    text.remove_prefix(std::min(length + 1, text.size()));
  }
  return forced;
}

Card Forced::restrict(Card card) const {
  if (hopper == 0) card = for_architecture(card, 80);
  if (ampere == 0) {
    card = for_architecture(card, 75);
    card.has_bfloat16_mma = false;
  }
  if (sms) card = part_of(card, std::min(*sms, card.multiprocessors));
  if (shared) card.shared_bytes = std::min(*shared << 10, card.shared_bytes);
  return card;
}

}  // namespace foldnorm::plan
