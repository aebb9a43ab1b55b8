#pragma once

#include "harness/result/result.h"

namespace twinstep {

using Table = std::vector<std::vector<std::string>>;

/// Rows of cells, printed in columns. Columns listed in `right_aligned` hold numbers.
std::string format_table(const Table& rows, const std::vector<size_t>& right_aligned = {});

/// Lines of at most 100 columns. The first begins with `head`, and the others with as many spaces.
std::string wrapped(const std::string& text, const std::string& head);

/// A line "note: ..." for each.
std::string format_notices(const std::vector<std::string>& notices);

/// 1234567 as "1,234,567".
std::string with_commas(const std::string& digits);
inline std::string with_commas(int64_t number) { return with_commas(std::to_string(number)); }

/// With an SI prefix: 161000000 and "B" as "161 MB".
std::string in_units(double value, const std::string& unit);

/// "3.41 s", "12.5 ms".
std::string format_seconds(double seconds);
/// "2.31x [2.10, 2.54]".
std::string format_speedup(const Speedup& speedup);

/// Valid UTF-8 without control characters, but for line breaks.
std::string printable(const std::string& text);

}  // namespace twinstep
