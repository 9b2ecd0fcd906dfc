// Parses the text of an FPS file, given in blocks of any size. Python has opened and decoded it.
#pragma once

#include <array>
#include <charconv>
#include <cstdint>
#include <memory>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "foldnorm/fingerprints.h"

namespace foldnorm::binding {

// Listener has header(key, value) and id(text). It and the parser throw std::invalid_argument, with
// a cause that lies in line().
template <class Listener>
class FpsParser {
 public:
  static constexpr std::size_t kMaxLineBytes = 1 << 20;
  static constexpr std::int64_t kMaxBits = std::int64_t{8} * kMaxFingerprintBytes;
  // Of headers, comments and blank lines. The first has room for a few of the longest lines. The
  // second is a few real headers, so that any number of files with one record each can be joined.
  static constexpr std::size_t kMaxOtherBytes = 4 * kMaxLineBytes;
  static constexpr std::size_t kOtherBytesPerRecord = 1024;

  // A line counts once it has ended.
  void feed(std::string_view text) {
    while (!text.empty()) {
      const std::size_t end = text.find('\n');
      const std::string_view part = text.substr(0, end);
      if (unfinished_.size() + part.size() > kMaxLineBytes)
        refuse("the line is longer than " + std::to_string(kMaxLineBytes) + " bytes");
      if (end == std::string_view::npos || !unfinished_.empty()) unfinished_ += part;
      if (end == std::string_view::npos) return;
      parse(unfinished_.empty() ? part : unfinished_);
      unfinished_.clear();
      text.remove_prefix(end + 1);
      ++line_;
    }
  }

  [[nodiscard]] std::int64_t line() const { return line_; }
  [[nodiscard]] std::int64_t bits() const { return bits_; }

  Listener listener;
  std::vector<std::uint8_t> packed;

 private:
  [[noreturn]] static void refuse(const std::string& cause) { throw std::invalid_argument(cause); }

  static bool is_blank(char c) { return c == ' ' || c == '\t'; }

  static std::string_view trimmed(std::string_view text) {
    while (!text.empty() && is_blank(text.front())) text.remove_prefix(1);
    while (!text.empty() && is_blank(text.back())) text.remove_suffix(1);
    return text;
  }

  static int digit_of(char c) {
    static constexpr auto kDigits = [] {
      std::array<std::int8_t, 256> digits = {};
      digits.fill(-1);
      for (std::int8_t i = 0; i < 16; ++i)
        digits["0123456789abcdef"[i]] = digits["0123456789ABCDEF"[i]] = i;
      return digits;
    }();
    return kDigits[static_cast<unsigned char>(c)];
  }

  void parse(std::string_view line) {
    const std::size_t bytes = line.size() + 1;
    constexpr std::string_view kByteOrderMark = "\xef\xbb\xbf";  // also where files were joined
    if (line.starts_with(kByteOrderMark)) line.remove_prefix(kByteOrderMark.size());
    const bool lacks_first_field = line.starts_with('\t');
    line = trimmed(line);
    if (line.empty()) return count_other_line(bytes);
    if (line.front() == '#') {
      count_other_line(bytes);
      return parse_header(line.substr(1));
    }
    if (lacks_first_field) refuse("the record starts with a tab, and has no fingerprint");
    parse_record(line);
    ++records_;
  }

  void count_other_line(std::size_t bytes) {
    other_bytes_ += bytes;
    if (other_bytes_ > kMaxOtherBytes + kOtherBytesPerRecord * records_) {
      refuse("headers, comments and blank lines are over their limit of " +
             std::to_string(kMaxOtherBytes) + " bytes, plus " +
             std::to_string(kOtherBytesPerRecord) + " for each record");
    }
  }

  void parse_header(std::string_view line) {
    const std::size_t equals = line.find('=');
    if (equals == std::string_view::npos) {
      if (line.size() == 4 && line.starts_with("FP") && digit_of(line[3]) >= 0 && line != "FPS1")
        refuse("the format is " + std::string(line) + ", and only FPS1 can be read");
      return;
    }
    const std::string_view key = trimmed(line.substr(0, equals));
    const std::string_view value = trimmed(line.substr(equals + 1));
    if (key == "num_bits") declare_bits(value);
    listener.header(key, value);
  }

  void declare_bits(std::string_view value) {
    std::int64_t bits = 0;
    const char* end = std::to_address(value.end());
    const auto parsed = std::from_chars(std::to_address(value.begin()), end, bits);
    if (parsed.ec != std::errc() || parsed.ptr != end || bits < 1 || bits > kMaxBits)
      refuse("num_bits must be a whole number from 1 to " + std::to_string(kMaxBits));
    if (bits_ != 0 && bits != bits_)
      refuse("num_bits is " + std::to_string(bits) + ", but " + origin_of_bits());
    if (bits_ == 0) bits_line_ = line_;
    bits_ = bits;
  }

  [[nodiscard]] std::string origin_of_bits() const {
    return "line " + std::to_string(bits_line_) + " gave " + std::to_string(bits_) + " bits";
  }

  void parse_record(std::string_view line) {
    if (bits_ == 0) {
      bits_ = 4 * static_cast<std::int64_t>(checked_digits(line));
      bits_line_ = line_;
      if (bits_ > kMaxBits) {
        refuse("the fingerprint has " + std::to_string(bits_) + " bits, and the limit is " +
               std::to_string(kMaxBits));
      }
    }
    const std::size_t bytes = (bits_ + 7) / 8;
    if (line.size() < 2 * bytes || (line.size() > 2 * bytes && !is_blank(line[2 * bytes])))
      refuse_length(line, bytes);
    packed.resize(packed.size() + bytes);
    std::uint8_t* row = packed.data() + packed.size() - bytes;
    int all_digits = 0;
    for (std::size_t i = 0; i < bytes; ++i) {
      const int high = digit_of(line[2 * i]);
      const int low = digit_of(line[2 * i + 1]);
      all_digits |= high | low;
      row[i] = static_cast<std::uint8_t>(high * 16 + low);
    }
    if (all_digits < 0) refuse_length(line, bytes);
    if (bits_ % 8 != 0 && row[bytes - 1] >> bits_ % 8 != 0)
      refuse("a bit is set beyond the last, as " + origin_of_bits());

    std::string_view rest = line.substr(2 * bytes);
    while (rest.starts_with(' ')) rest.remove_prefix(1);
    if (rest.starts_with('\t')) rest.remove_prefix(1);
    listener.id(trimmed(rest.substr(0, rest.find('\t'))));
  }

  // The number of the record's hex digits, if they could be a fingerprint.
  static std::size_t checked_digits(std::string_view line) {
    std::size_t count = 0;
    while (count < line.size() && digit_of(line[count]) >= 0) ++count;
    if (count < line.size() && !is_blank(line[count])) {
      const auto byte = static_cast<unsigned char>(line[count]);
      const bool is_printable = byte > ' ' && byte < 127;
      refuse(
          "character " + std::to_string(count + 1) + " of the fingerprint is " +
          (is_printable ? std::string{'\'', line[count], '\''} : "byte " + std::to_string(byte)) +
          ", and not a hex digit");
    }
    if (count % 2 != 0)
      refuse("the fingerprint has an odd number of hex digits, " + std::to_string(count));
    return count;
  }

  [[noreturn]] void refuse_length(std::string_view line, std::size_t bytes) const {
    refuse("the fingerprint has " + std::to_string(checked_digits(line)) +
           " hex digits, but needs " + std::to_string(2 * bytes) + ", as " + origin_of_bits());
  }

  std::string unfinished_;
  std::int64_t line_ = 1;
  std::int64_t bits_ = 0;  // 0 until a header or a record gives them
  std::int64_t bits_line_ = 0;
  std::size_t records_ = 0;
  std::size_t other_bytes_ = 0;
};

}  // namespace foldnorm::binding
