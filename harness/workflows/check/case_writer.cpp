#include "harness/workflows/check/case_writer.h"

#include "harness/io/errors.h"
#include "harness/io/process/places.h"
#include "harness/result/result_json.h"

namespace twinstep {
namespace {

constexpr double kMostCaseSeconds = 300;
constexpr const char* kStartOfCase =
    "import sys; sys.path.insert(0, sys.argv[1]); import twinstep; del sys.path[0]; "
    "from twinstep.case.making import main; main(*sys.argv[2:])";

Json excerpt_json(const Comparison& comparison) {
  Json json{{"tensor", comparison.tensor}, {"stage", name_of(comparison.stage)}};
  for (const Element& each : comparison.excerpt) {
    json["elements"].push_back(each.index);
    json["expected"].push_back(number_to_json(each.expected));
    json["actual"].push_back(number_to_json(each.actual));
  }
  return json;
}

// A module's failure has no values of its own, but the whole model's has.
Json failure_json(const Divergence& failure, const Comparisons& step) {
  Json json = failure;
  const Comparison* shown = &failure.comparison;
  for (const Comparison& each : step) {
    if (shown->excerpt.empty() && !each.passes()) shown = &each;
  }
  json["excerpt"] = shown->excerpt.empty() ? Json() : excerpt_json(*shown);
  return json;
}

}  // namespace

void require_room_for_case(const Path& folder) {
  std::error_code error;
  if (exists(folder, error) && (!is_directory(folder) || !is_empty(folder)))
    throw InputError("--case {}: name a new or empty folder", folder.string());
}

CaseWriter::CaseWriter(const Path& folder, const Path& material, const Divergence& failure,
                       const Comparisons& step, bool protects)
    : folder_(folder) {
  if (!exists(material / "python")) return;
  const Path file = scratch_.path() / "failure.json";
  write_atomically(file, {to_text(failure_json(failure, step))});
  if (protects) protection_ = std::make_unique<FileProtection>(std::vector<Path>{});
  process_.emplace(
      std::vector<std::string>{read_text(material / "python"), "-B", "-c", kStartOfCase,
                               shipped_recorder().parent_path(), material, scratch_.path()},
      std::vector<std::string>{}, scratch_, protection_.get());
}

std::optional<std::string> CaseWriter::wait_for(double seconds) {
  if (!process_) return "no case was written, since the step was not kept";
  if (!process_->wait_for(seconds)) return std::nullopt;
  const Path note = scratch_.path() / "note.txt";
  if (!exists(note)) return "no case was written, since the program that makes it failed";
  if (!exists(scratch_.path() / "case")) return "no case was written, since " + read_text(note);
  std::error_code error;
  std::filesystem::create_directories(folder_, error);
  if (!error) std::filesystem::copy(scratch_.path() / "case", folder_, error);
  if (error) return fmt::format("no case was written to {}: {}", folder_.string(), error.message());
  return fmt::format("{} {}", (folder_ / "repro.py").string(), read_text(note));
}

std::string CaseWriter::finish() {
  return wait_for(kMostCaseSeconds).value_or("no case was written, since that took too long");
}

}  // namespace twinstep
