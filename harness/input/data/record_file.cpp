#include "harness/input/data/record_file.h"

#include "harness/io/errors.h"

namespace twinstep {
namespace {

// The columns whose cells hold JSON.
constexpr std::array kListColumns{"input_ids", "labels", "attention_mask", "messages"};

bool is_utf8(const std::string& text) {
  try {
    return !Json(text).dump().empty();
  } catch (const Json::type_error&) {
    return false;
  }
}

}  // namespace

RecordFile::RecordFile(const Path& path) : file_(path) {
  const std::string_view start = file_.upcoming();
  const size_t first = start.find_first_not_of(" \t\r\n");
  if (first == std::string_view::npos) return;
  if (start[first] == '[') {
    format_ = Format::array;
  } else if (std::string_view("`#/").find(start[first]) != std::string_view::npos &&
             start.find("\n{\"") != std::string_view::npos) {
    throw InputError("{}: a comment or a code fence stands before the JSON; remove it",
                     path.string());
  } else if (start[first] != '{') {
    format_ = Format::table;
    table_.emplace(file_);
  } else if (const size_t next = start.find_first_not_of(" \t\r", first + 1);
             next != std::string_view::npos && start[next] == '\n') {
    format_ = Format::objects;
  }
}

bool RecordFile::read(Json& record) {
  if (format_ == Format::table) return read_row(record);
  file_.skip_space();
  if (format_ == Format::array ? !step_to_element() : file_.peek() == TextFile::kEnd) return false;
  line_ = file_.line_number();
  offset_ = file_.offset();
  if (format_ == Format::lines) {
    file_.read_line(text_);
  } else {
    read_bracketed();
  }
  record = parse_json(text_, where());
  return true;
}

bool RecordFile::read_row(Json& record) {
  Cells cells;
  if (!table_ || !table_->read_row(cells)) return false;
  record = Json::object();
  for (size_t i = 0; i < cells.size(); ++i) {
    const std::string& name = table_->header()[i];
    if (name.empty()) continue;  // as pandas' index
    if (record.contains(name))
      throw InputError("{}: two columns are called {}; rename one", where(), name);
    if (!is_utf8(cells[i]) || !is_utf8(name)) {
      throw InputError("{}: this is not UTF-8; save the file as UTF-8", where());
    }
    if (std::ranges::count(kListColumns, name) == 0) {
      record[name] = cells[i];
    } else {
      record[name] = cells[i].starts_with('[') ? parse_json(cells[i], where() + ": " + name)
                     : cells[i].empty()        ? Json()
                                               : Json(cells[i]);
    }
  }
  return true;
}

// Skips the bracket or comma before an array's next element. False at the end of the array.
bool RecordFile::step_to_element() {
  const bool first = !std::exchange(in_array_, true);
  int mark = file_.get();
  file_.skip_space();
  if (first && file_.peek() == ']') mark = file_.get();
  if (mark == (first ? '[' : ',')) return true;
  file_.skip_space();
  if (mark == ']' && file_.peek() == TextFile::kEnd) return false;
  throw InputError("{}: not valid JSON ({}); correct it or write it again",
                   file_.locate(file_.line_number()),
                   mark == ']'              ? "there is more after the array"
                   : mark == TextFile::kEnd ? "the array is cut off"
                                            : "a comma is missing between two records");
}

// Reads one JSON value by matching its brackets. The parser finds any other error later.
void RecordFile::read_bracketed() {
  if (file_.peek() != '{') {
    throw InputError("{}: a record must be one JSON object, {{...}}", where());
  }
  text_.clear();
  int64_t depth = 0;
  bool quoted = false;
  bool escaped = false;
  do {
    const int byte = file_.get();
    if (byte == TextFile::kEnd) return;
    text_ += static_cast<char>(byte);
    file_.require_within_limit(text_.size(), line_);
    if (byte == '"' && !escaped) quoted = !quoted;
    escaped = quoted && byte == '\\' && !escaped;
    if (!quoted) depth += byte == '{' ? 1 : byte == '}' ? -1 : 0;
  } while (depth > 0);
}

}  // namespace twinstep
