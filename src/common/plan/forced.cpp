#include "common/plan/forced.h"

#include <algorithm>
#include <charconv>
#include <stdexcept>
#include <string>

namespace foldnorm::plan {
namespace {

std::vector<std::string_view> words_of(std::string_view text) {
  std::vector<std::string_view> words;
  while (!text.empty()) {
    const std::size_t length = std::min(text.find(' '), text.size());
    if (length > 0) words.push_back(text.substr(0, length));
    text.remove_prefix(std::min(length + 1, text.size()));
  }
  return words;
}

[[noreturn]] void refuse(std::string_view word, const std::string& why) {
  throw std::invalid_argument("forced plan: '" + std::string(word) + "' " + why);
}

}  // namespace

Forced::Forced(std::string_view text) : words_(words_of(text)) {
  taken_ = 0;  // a lesser card leaves the plan free
}

void Forced::refuse_unknown_words() const {
  if (!words_.empty()) refuse(words_.front(), "is no name=value of this operator's");
}

Forced::Choice Forced::take_from_words(std::string_view name, int least, int most) {
  const std::string start = std::string(name) + "=";
  const auto is_named = [&](std::string_view word) { return word.starts_with(start); };
  Choice choice;
  for (const std::string_view word : words_) {
    if (!is_named(word)) continue;
    int value = 0;
    const char* end = word.data() + word.size();
    const auto parsed = std::from_chars(word.data() + start.size(), end, value);
    if (parsed.ec != std::errc() || parsed.ptr != end || value < least || value > most)
      refuse(word, "needs a value from " + std::to_string(least) + " to " + std::to_string(most));
    choice = value;
    ++taken_;
  }
  std::erase_if(words_, is_named);
  return choice;
}

Card Forced::restrict(Card card) const {
  if (hopper_ == 0) card = for_architecture(card, 80);
  if (ampere_ == 0) {
    card = for_architecture(card, 75);
    card.has_bfloat16_mma = false;
  }
  if (sms_) card = part_of(card, std::min(*sms_, card.sms));
  if (shared_) card.shared_bytes = std::min(*shared_ << 10, card.shared_bytes);
  return card;
}

}  // namespace foldnorm::plan
